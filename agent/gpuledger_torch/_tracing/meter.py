"""Follows every operation, and every tensor's storage from its making to its end."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from gpuledger_torch._tracing.copies import fake_of
from gpuledger_torch._tracing.errors import NEEDS_GPU, TraceError
from gpuledger_torch._tracing.placement import tensors_in
from gpuledger_torch._tracing.work import Work

READ_NUMBER = torch.ops.aten._local_scalar_dense.default


class Phase(Work):
    peak_bytes = 0
    largest_bytes = 0
    is_update = False


class Meter(TorchDispatchMode):
    def __init__(self, fakes: FakeTensorMode, block_bytes: int) -> None:
        super().__init__()
        self.phase = Phase()
        self._fakes, self._block_bytes = fakes, block_bytes
        self._live_bytes = 0
        self._live: dict[int, weakref.ref[Any]] = {}
        self._stand_ins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def begin_phase(self, *, is_update: bool = False) -> Phase:
        self.phase = Phase()
        self.phase.is_update = is_update
        self.phase.peak_bytes = self._live_bytes
        return self.phase

    def hold(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if id(storage) not in self._live:
                self._allocate(storage)

    def _allocate(self, storage: torch.UntypedStorage) -> None:
        key, size = id(storage), -(-storage.nbytes() // self._block_bytes) * self._block_bytes

        def free(_: object) -> None:
            del self._live[key]
            self._live_bytes -= size

        self._live[key] = weakref.ref(storage, free)
        self._live_bytes += size
        self.phase.peak_bytes = max(self.phase.peak_bytes, self._live_bytes)
        self.phase.largest_bytes = max(self.phase.largest_bytes, storage.nbytes())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace in ("prim", "profiler"):
            return func(*args, **kwargs)
        if kwargs.get("device") is not None and kwargs["device"].type not in ("cpu", "meta"):
            raise TraceError(NEEDS_GPU)
        if func is READ_NUMBER and self.phase.is_update and args[0].is_floating_point():
            return 1.0  # optimizers scale by steps and norms, whose values change no size
        if func is not torch.ops.aten.lift_fresh.default:  # torch.tensor(), whose values are kept
            args, kwargs = tree_map_only(torch.Tensor, self._as_fake, (args, kwargs))
        result = func(*args, **kwargs)
        made = tensors_in(result)
        if any(tensor.layout != torch.strided for tensor in made):
            raise TraceError("A sparse tensor's size depends on its values. Trace a dense one.")
        self.hold(made)
        self.phase.count(func, args, kwargs, result)
        return result

    def _as_fake(self, tensor: torch.Tensor) -> torch.Tensor:
        """A real tensor from outside, such as class weights, is counted and never changed."""
        if isinstance(tensor, FakeTensor):
            return tensor
        if tensor.requires_grad and torch.is_grad_enabled():
            raise TraceError(
                "This uses a real trainable tensor. Compute with the model that compute_loss is "
                "given, and make all that is trained a part of it."
            )
        if id(tensor) not in self._stand_ins:
            # The real one is kept, so that its id is not used again.
            self._stand_ins[id(tensor)] = tensor, fake_of(tensor, self._fakes)
            self.hold(self._stand_ins[id(tensor)][1:])
        return self._stand_ins[id(tensor)][1]
