"""Copies of a model or a batch in which every tensor is fake."""

from __future__ import annotations

import copy
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from gpuledger_torch._tracing.errors import TraceError

NOT_COPIED = (type, types.ModuleType, types.FunctionType)


def fake_copy(original: Any, mode: FakeTensorMode, dtype: torch.dtype | None) -> Any:
    """A tensor that is held twice is copied once, so tied weights stay tied."""
    fakes = {id(tensor): fake_of(tensor, mode, dtype) for tensor in held_by(original)}
    return copy.deepcopy(original, fakes)


def fake_of(
    tensor: torch.Tensor, mode: FakeTensorMode, dtype: torch.dtype | None = None
) -> torch.Tensor:
    if nn.parameter.is_lazy(tensor):
        raise TraceError("A lazy module has no shape yet. Run it once, or give its sizes.")
    if dtype is None or not tensor.is_floating_point():
        dtype = tensor.dtype
    with mode:
        # Of a slice of a whole data set, only the slice would go to the GPU.
        layout = torch.empty_like(
            torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device="cpu")
        )
        if isinstance(tensor, nn.Parameter):
            return nn.Parameter(layout, tensor.requires_grad)
        return layout.requires_grad_(tensor.requires_grad and tensor.is_leaf)


def held_by(value: Any, seen: set[int] | None = None) -> Iterator[torch.Tensor]:
    """Each tensor in an object's containers and attributes, once."""
    seen = set() if seen is None else seen
    if id(value) in seen or isinstance(value, NOT_COPIED):
        return
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        yield value
        return
    parts = list(getattr(value, "__dict__", {}).values())
    if isinstance(value, Mapping):
        parts[:0] = value.values()
    elif isinstance(value, (list, tuple, set)):
        parts[:0] = value
    for part in parts:
        yield from held_by(part, seen)
