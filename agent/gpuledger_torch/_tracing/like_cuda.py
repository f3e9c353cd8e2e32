"""Makes fake CPU tensors take the kernels and the autocast rules that CUDA tensors would.

The rules are registered with torch's dispatcher, under a key that is on only in the tracing thread.
Unlike patches, they then also hold inside torch's own functions and while a checkpointed block is
computed again.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from gpuledger_torch._tracing.attention import attend

# No build of torch has kernels under this key, and it comes just before the CPU's autocast.
KEY_NAME = "AutocastIPU"
KEY = getattr(torch._C.DispatchKey, KEY_NAME)
CPU_AUTOCAST = torch._C.DispatchKey.AutocastCPU
aten = torch.ops.aten

# Where CUDA's autocast differs from the CPU's, after ATen/autocast_mode.h.
TAKE_FP32 = (
    *("acos", "asin", "cosh", "erfinv", "exp", "expm1", "log", "log10", "log1p", "log2"),
    *("reciprocal", "rsqrt", "sinh", "tan", "softplus", "logsumexp", "cosine_similarity"),
    *("pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar", "dist", "pdist", "renorm"),
    *("layer_norm", "native_layer_norm", "group_norm"),
    *("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d", "upsample_linear1d"),
    *("upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d"),
)
GIVE_FP32 = (
    *("softmax.int", "log_softmax.int", "sum", "sum.dim_IntList", "cumsum", "cumprod"),
    "linalg_vector_norm",
)
KEEP_DTYPE = (
    *("avg_pool3d", "max_pool3d", "adaptive_avg_pool3d", "adaptive_max_pool3d", "max_unpool2d"),
    *("reflection_pad1d", "reflection_pad2d", "replication_pad1d", "replication_pad2d"),
    *("replication_pad3d", "cat", "stack"),
)


@contextlib.contextmanager
def cuda_rules() -> Iterator[None]:
    _register()
    with torch._C._IncludeDispatchKeyGuard(KEY), torch._C._SetExcludeDispatchKeyGuard(KEY, False):
        yield


@functools.cache
def _register() -> tuple[torch.library.Library, ...]:
    """The cache keeps the libraries alive, and with them the rules."""
    others, library = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, KEY_NAME)
    rules: dict[str, Callable[..., Any]] = {
        **dict.fromkeys(TAKE_FP32, _take_fp32),
        **dict.fromkeys(GIVE_FP32, _give_fp32),
        **dict.fromkeys(KEEP_DTYPE, _run),
        "cross_entropy_loss": _in_parts,
        "dropout": _dropout,
        "lstm.input": _lstm,
        "rms_norm": _rms_norm,
        "scaled_dot_product_attention": _attention,
    }
    for name, rule in rules.items():
        packet, _, overload = name.partition(".")
        op = getattr(getattr(aten, packet), overload or "default")
        library.impl(name, functools.partial(rule, op), KEY_NAME)
    return others, library


def _run(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    exclude = torch._C._SetExcludeDispatchKeyGuard
    with exclude(KEY, True), exclude(CPU_AUTOCAST, True):
        return op(*args, **kwargs)


def _autocast(args: Any, dtype: torch.dtype) -> Any:
    if not torch.is_autocast_enabled("cpu"):
        return args
    return tree_map_only(torch.Tensor, lambda t: t.to(dtype) if _is_cast(t) else t, args)


def _is_cast(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype != torch.float64


def _take_fp32(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _run(op, *_autocast(args, torch.float32), **kwargs)


def _give_fp32(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    chosen = any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values()))
    if torch.is_autocast_enabled("cpu") and _is_cast(args[0]) and not chosen:
        kwargs["dtype"] = torch.float32
    return _run(op, *args, **kwargs)


def _in_parts(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """CUDA has no rule for the whole, so each of its parts follows its own."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def _dropout(op: Any, source: torch.Tensor, chance: float, train: bool) -> Any:
    if train and 0 < chance < 1:  # one kernel, and a mask of one byte an element
        return aten.native_dropout(source, chance, train)[0]
    return _run(op, source, chance, train)


def _lstm(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Step by step, since the CPU's fused kernel would hide both its matmuls and its memory."""
    was_enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        return _in_parts(op, *args, **kwargs)
    finally:
        torch._C._set_mkldnn_enabled(was_enabled)


def _rms_norm(op: Any, source: Any, shape: Any, weight: Any = None, eps: Any = None) -> Any:
    if torch._C._dispatch_has_kernel_for_dispatch_key("aten::rms_norm", "AutocastCUDA"):
        source, weight = _autocast((source, weight), torch.float32)
    if weight is None or weight.dtype == source.dtype:  # fused, and so it costs as a layer norm
        return _run(aten.layer_norm, source, shape, weight)
    return _run(op, source, shape, weight, eps)


def _attention(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    args = _autocast(args, torch.get_autocast_dtype("cpu"))
    with torch._C._SetExcludeDispatchKeyGuard(CPU_AUTOCAST, True):
        return attend(*args, **kwargs)
