"""Attention as CUDA runs it: fused wherever the flash or the memory-efficient kernel applies."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from gpuledger_torch._tracing.meter import Meter


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, query.new_full((), -torch.inf))
    if _can_fuse(query, key, mask, grouped=kwargs.get("enable_gqa", False)):
        return _Fused.apply(query, key, value, mask)
    unfused = torch.ops.aten._scaled_dot_product_attention_math
    return unfused(query, key, value, mask, *args, **kwargs)[0]


def _can_fuse(
    query: torch.Tensor, key: torch.Tensor, mask: torch.Tensor | None, *, grouped: bool
) -> bool:
    if query.dim() != 4 or query.dtype == torch.float64 or query.shape[-1] != key.shape[-1]:
        return False
    if query.shape[:2] == key.shape[:2]:
        return True
    # Only the flash kernel shares keys between heads, and it takes neither a mask nor fp32.
    return grouped and mask is None and query.dtype != torch.float32


class _Fused(torch.autograd.Function):
    """Allocates what the kernels do. Their dropout is drawn again, and so keeps no mask."""

    @staticmethod
    def forward(ctx: Any, query: Any, key: Any, value: Any, mask: Any) -> Any:
        _count(query, key, value, backward=False)
        output = _heads_inside(query, value.shape[-1])
        log_sums = query.new_empty(query.shape[:-1], dtype=torch.float32)
        ctx.save_for_backward(query, key, value, mask, output, log_sums)
        return output

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        query, key, value, mask = ctx.saved_tensors[:4]
        _count(query, key, value, backward=True)
        gradients = [_heads_inside(tensor, tensor.shape[-1]) for tensor in (query, key, value)]
        of_mask = None
        if ctx.needs_input_grad[3]:
            of_mask = mask.new_empty((*query.shape[:-1], key.shape[-2]))
        query.new_empty(query.shape, dtype=torch.float32)  # where the query's gradient is summed
        return (*gradients, of_mask)


def _heads_inside(like: torch.Tensor, width: int) -> torch.Tensor:
    """The kernels' layout, in which joining the heads again needs no copy."""
    batch, heads, length, _ = like.shape
    strides = (length * heads * width, width, heads * width, 1)
    return like.new_empty_strided((batch, heads, length, width), strides)


def _count(query: Any, key: Any, value: Any, *, backward: bool) -> None:
    for mode in _get_current_dispatch_mode_stack():
        if isinstance(mode, Meter):
            mode.phase.count_attention(query, key, value, backward=backward)
