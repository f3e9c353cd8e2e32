"""Failures of a trace, told by the user's line and what to do about it."""

from __future__ import annotations

import contextlib
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch

OURS, TORCH = Path(__file__).parents[1], Path(torch.__file__).parent
STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))

READS_VALUES = (
    "This reads a tensor's values, and a traced tensor has none. Leave logging and checks out "
    "while tracing, and choose between tensors with torch.where."
)
SHAPED_BY_VALUES = (
    "The shape of this result depends on a tensor's values, and a traced tensor has none. Keep "
    "the shape fixed while tracing, with torch.where, a mask to multiply by or ignore_index."
)
READS_MASK = (
    "torch reads this mask to see whether it is causal, and a traced tensor has no values. Say "
    "which with is_causal=, or for a decoder with tgt_is_causal=."
)
NEEDS_GPU = "This needs a GPU, and tracing uses none. Leave it out while tracing."
# By the name of the exception or a part of its message, since torch keeps the classes private.
ADVICE = {
    "DataDependentOutputException": READS_VALUES,
    "cannot be called on meta tensors": READS_VALUES,
    "Cannot copy out of meta tensor": READS_VALUES,
    "convert meta device type tensor": READS_VALUES,
    ".numpy() is not supported": READS_VALUES,
    "FakeTensor.__format__": READS_VALUES,
    "DynamicOutputShapeException": SHAPED_BY_VALUES,
    "not compiled with CUDA": NEEDS_GPU,
    "no NVIDIA driver": NEEDS_GPU,
}


class TraceError(RuntimeError):
    """A training step could not be traced."""


@contextlib.contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if _is_users(Path(frame.filename))]
        if isinstance(error, TraceError) and not theirs:
            raise
        message = _reason(error)
        if any(frame.name == "_detect_is_causal_mask" for frame in frames):
            message = READS_MASK
        if theirs:
            frame = theirs[-1]
            message += f"\n  {frame.filename}, line {frame.lineno}, in {frame.name}"
            message += f"\n    {frame.line}" if frame.line else ""
        elif isinstance(error, (ImportError, AttributeError)):
            message += f"\nTracing may not support torch {torch.__version__}. Try 2.11 or 2.13."
        raise TraceError(message) from error


def _reason(error: Exception) -> str:
    if isinstance(error, TraceError):
        return str(error)
    text = f"{type(error).__name__}: {error}"
    return next((advice for sign, advice in ADVICE.items() if sign in text), text)


def _is_users(path: Path) -> bool:
    if OURS in path.parents or TORCH in path.parents or path.name.startswith("<frozen"):
        return False
    return STANDARD_LIBRARY not in path.parents or "site-packages" in path.parts
