"""Plain descriptions of charts. static/js/charts.js turns them into Plotly figures."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import msgspec


@dataclass
class Series:
    name: str
    x: Sequence[Any]
    y: Sequence[float | None]
    """None is a gap."""
    style: str = "line"
    """`line`, `area`, `dashed`, `steps`, `dashed-steps`, `bar`, `band`, which fills from `low` up
    to `y`, or `rises` or `falls`, which are lone arrowheads."""
    colour: str = ""
    """The name of a CSS colour variable. By default, the next of the palette."""
    links: Sequence[str] = ()
    low: Sequence[float] = ()
    hatched: Sequence[bool] | bool = False
    """For what is estimated, beside what is billed: an area, or each of some bars."""


@dataclass
class Chart:
    id: str
    title: str
    unit: str
    series: list[Series]
    x_range: Sequence[Any] = ()
    y_max: float | None = None
    legend: bool = True
    levels: dict[str, float] = field(default_factory=dict)
    """Labelled horizontal lines."""
    by_step: bool = False
    """Its x is a count of steps, not a time."""
    from_zero: bool = True
    marks: Sequence[int] = ()
    """Where on x something went wrong."""
    counts: bool = False
    """Its y is in whole numbers, from zero."""

    @property
    def is_empty(self) -> bool:
        return all(value is None for series in self.series for value in series.y)

    @property
    def json(self) -> str:
        return msgspec.json.encode(self).decode()


def label_of(moment: datetime) -> str:
    """A UTC time as Plotly reads it."""
    return f"{moment:%Y-%m-%d %H:%M:%S}"
