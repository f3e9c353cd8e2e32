"""Measuring memory, knowing when it has run out, and giving it back."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import re
import time
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

MIB = 2**20
COLLECT_TRIES = 1000
WRAPPING_DEPTH = 4  # how far into tuples, dicts and objects a model is looked for

# Only the CUDA allocator's error has a class of its own. The rest are plain RuntimeErrors.
_OUT_OF_MEMORY = re.compile(
    r"\bout of memory|DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc"
    r"|CU(BLAS|DNN|SOLVER|SPARSE)_STATUS_ALLOC_FAILED|CUFFT_ALLOC_FAILED"
)


def causes(error: BaseException) -> list[BaseException]:
    """The error, and those that it was raised from."""
    found = [error]
    while (cause := found[-1].__cause__) is not None and cause not in found:
        found.append(cause)
    return found


def is_out_of_memory(error: BaseException) -> bool:
    return any(
        isinstance(cause, (MemoryError, torch.cuda.OutOfMemoryError))
        or (isinstance(cause, RuntimeError) and _OUT_OF_MEMORY.search(str(cause)))
        for cause in causes(error)
    )


def collect() -> None:
    """gc.collect() does nothing, and returns 0, while another thread is collecting."""
    for _ in range(COLLECT_TRIES):
        bait: list[object] = []
        bait.append(bait)
        del bait
        if gc.collect():
            return
        time.sleep(0.002)


def give_back() -> None:
    """Returns to the system what nothing refers to. Both allocators would otherwise keep it."""
    collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    with contextlib.suppress(OSError, AttributeError, TypeError):  # only glibc has this
        ctypes.CDLL(None).malloc_trim(0)


def parts(value: Any, depth: int = WRAPPING_DEPTH) -> Iterator[nn.Module | torch.Tensor]:
    """The outermost modules and tensors in a model, a (model, tokenizer) pair, a pipeline..."""
    if isinstance(value, (nn.Module, torch.Tensor)):
        yield value
    elif depth and not isinstance(value, (type, types.ModuleType)):
        if isinstance(value, Mapping):
            inner = list(value.values())
        elif isinstance(value, (list, tuple)):
            inner = list(value)
        else:
            inner = list(getattr(value, "__dict__", {}).values())
        for item in inner:
            yield from parts(item, depth - 1)


def size_mib(value: Any) -> float:
    """Of the tensors in `value`, on whatever device. Tied weights and views count once."""
    spans: dict[object, int] = {}
    for part in parts(value):
        held = [*part.parameters(), *part.buffers()] if isinstance(part, nn.Module) else [part]
        for tensor in held:
            if tensor.is_meta:
                continue
            try:
                storage = tensor.untyped_storage()
                spans[tensor.device, storage.data_ptr()] = storage.nbytes()
            except RuntimeError:  # a sparse or wrapped tensor, which counts as if dense
                spans[id(tensor)] = tensor.numel() * tensor.element_size()
    return sum(spans.values()) / MIB
