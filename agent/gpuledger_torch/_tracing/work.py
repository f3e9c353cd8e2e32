"""The arithmetic and the memory traffic of torch's operations."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch

from gpuledger_torch._tracing.placement import tensors_in

# The position of the left factor, whose last dimension is the one summed over.
MATMULS = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "_int_mm", "_scaled_mm", "_grouped_mm"), 0),
    **dict.fromkeys(("addmm", "baddbmm", "addmv", "addmm_", "baddbmm_"), 1),
}
CPU_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
NO_KERNEL = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"),
    *("_unsafe_view", "unsafe_split", "_local_scalar_dense"),
}
FIRST_IS_NOT_READ = {
    *("copy_", "fill_", "zero_", "bernoulli_", "normal_", "uniform_", "nll_loss_backward"),
    *("zeros_like", "ones_like", "full_like", "rand_like", "randn_like"),
    *("new_zeros", "new_ones", "new_full"),
}
LOOKUPS = {"embedding", "gather", "index", "index_select", "nll_loss_forward"}


@dataclass
class Work:
    flops: int = 0
    attention_flops: int = 0
    convolution_flops: int = 0
    moved_bytes: int = 0
    kernels: int = 0

    def count(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        name = op.overloadpacket.__name__
        written = _written(op, args, kwargs, result)
        if name in NO_KERNEL or op.is_view or torch.Tag.inplace_view in op.tags or not written:
            return
        if name == CPU_ATTENTION:
            self.count_attention(*args[:3], backward=False)
            return
        if name == f"{CPU_ATTENTION}_backward":
            self.count_attention(*args[1:4], backward=True)
            return
        self.kernels += 1
        if name in MATMULS:
            self.flops += _matmul_flops(name, args, result)
            return
        if name in ("convolution", "convolution_backward"):
            flops = _convolution_flops(name, args, result)
            self.flops += flops
            self.convolution_flops += flops
        read = tensors_in((args[name in FIRST_IS_NOT_READ :], kwargs))
        if name in LOOKUPS:  # they read only what they pick
            read[:1] = written
        self.moved_bytes += sum(_touched_bytes(tensor) for tensor in read + written)

    def count_attention(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *, backward: bool
    ) -> None:
        scores = math.prod(query.shape[:-1]) * key.shape[-2]
        flops = 2 * scores * (query.shape[-1] + value.shape[-1]) * (2 if backward else 1)
        self.flops += flops
        self.attention_flops += flops
        self.kernels += 1


def _written(op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> list[torch.Tensor]:
    """The results, or for an operation that returns none, the arguments that it changes."""
    if result is not None:
        return tensors_in(result)
    changed = [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(op._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]
    return tensors_in(changed)


def _touched_bytes(tensor: torch.Tensor) -> int:
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride()) if stride)
    return math.prod(sizes) * tensor.element_size()


def _matmul_flops(name: str, args: Any, result: torch.Tensor) -> int:
    left, right = args[MATMULS[name] :][:2]
    if name == "_grouped_mm" and left.dim() == right.dim() == 2:  # the groups share out the sum
        return int(2 * left.numel() * right.shape[-1])
    return int(2 * result.numel() * left.shape[-1])


def _convolution_flops(name: str, args: Any, result: Any) -> int:
    if name == "convolution":
        source, weight, output, transposed, times = args[0], args[1], result, args[6], 1
    else:  # once for each of the input's and the weight's gradients that is wanted
        output, source, weight = args[:3]
        transposed, times = args[7], sum(args[10][:2])
    return int(2 * (source if transposed else output).numel() * math.prod(weight.shape[1:]) * times)
