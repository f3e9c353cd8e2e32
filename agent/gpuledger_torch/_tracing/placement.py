"""Keeps the user's code off the GPU, whatever device it asks for."""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors
from torch.utils._pytree import tree_leaves, tree_map_only

from gpuledger_torch._tracing.errors import TraceError

MOVES = (torch.Tensor.cuda, torch.Tensor.cpu, torch.Tensor.pin_memory)
# Constructors read these, as in a schedule of drop rates, and they never hold weights.
KEPT_REAL = (torch.arange, torch.linspace, torch.logspace, torch.tensor, torch.as_tensor)


class OnCpu(TorchFunctionMode):
    """Tensors are made on the CPU, and never move. Faking CUDA itself can abort the process."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func in MOVES:
            return args[0]
        if func is torch.Tensor.type and any("cuda" in str(kind) for kind in args[1:]):
            raise TraceError("A CUDA tensor type needs a GPU. Use .to(device, dtype).")
        if func is torch.Tensor.to:
            if len(args) > 1 and isinstance(args[1], (str, int, torch.device)):
                args = (args[0], args[0].device, *args[2:])
            elif len(args) > 1 and isinstance(args[1], torch.Tensor):
                args = (args[0], args[1].dtype, *args[2:])
            elif "device" in kwargs:
                kwargs["device"] = args[0].device
        elif kwargs.get("device") is not None or func in _device_constructors():
            kwargs["device"] = self.device_for(func)
            kwargs.pop("pin_memory", None)
        return self.call(func, args, kwargs)

    def device_for(self, func: Any) -> torch.device:
        return torch.device("cpu")

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)


class Weightless(OnCpu):
    """Tensors are made on the meta device, where more ways to build a model work than on fakes."""

    def device_for(self, func: Any) -> torch.device:
        return torch.device("cpu" if func in KEPT_REAL else "meta")

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if len({tensor.is_meta for tensor in tensors_in((args, kwargs))}) > 1:
            args, kwargs = tree_map_only(torch.Tensor, lambda t: t.to("meta"), (args, kwargs))
        return func(*args, **kwargs)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
