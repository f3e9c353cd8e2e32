"""Checks of callers' arguments. A number may also come as a one-element tensor or from NumPy."""

from __future__ import annotations

import math
import warnings
from typing import Any

import torch

ROUNDING = 1e-4  # a probability that was summed in float32 can pass 1 by this


def amount(name: str, value: Any) -> float:
    number = _number(name, value)
    if not 0 <= number < math.inf:
        raise ValueError(f"{name} must be finite and at least 0, not {number:g}")
    return number


def positive(name: str, value: Any) -> float:
    number = _number(name, value)
    if not 0 < number < math.inf:
        raise ValueError(f"{name} must be finite and above 0, not {number:g}")
    return number


def limit(name: str, value: Any) -> float:
    """None is no limit."""
    return math.inf if value is None else positive(name, value)


def patience(timeout: Any) -> float:
    return math.inf if timeout is None else amount("timeout", timeout)


def share(name: str, value: Any) -> float:
    number = _number(name, value)
    if not -ROUNDING <= number <= 1 + ROUNDING:
        raise ValueError(f"{name} must be from 0 to 1, not {number:g}")
    return min(max(number, 0.0), 1.0)


def quality(value: Any) -> float | None:
    """None for NaN, which a model can produce at any time and which would spoil every average."""
    number = _number("quality", value)
    if math.isnan(number):
        warnings.warn("A quality of NaN was ignored", RuntimeWarning, stacklevel=3)
        return None
    return share("quality", number)


def function(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function, not {value!r}")


def _number(name: str, value: Any) -> float:
    if not isinstance(value, (str, bytes)):
        try:
            return float(value.item() if torch.is_tensor(value) else value)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            pass
    raise TypeError(f"{name} must be a number, not {value!r}")
