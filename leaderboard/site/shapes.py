"""The kinds of chart, as plain numbers and words; `drawing` turns them into files."""

from dataclasses import dataclass, field
from typing import NamedTuple

MAX_ROWS, MAX_FOREST_ROWS = 30, 100
PAPER_TYPE_PT = 8


class Point(NamedTuple):
    x: float
    value: float
    low: float
    high: float


class Series(NamedTuple):
    label: str
    style: int | None
    """0 is the baseline's; one without takes a look that is left, while there are any."""
    points: list[Point]
    ring: float | None = None
    """The place of the point that dev chooses."""


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    caption: str
    part: str = field(default="", kw_only=True)
    """The charts of one part stand together. Those of conditions have their clean ranking's id."""
    cut: str = field(default="", kw_only=True)
    """What is left out. The figure itself says so, as it may be shown without its caption."""


@dataclass(frozen=True)
class Plot(Chart):
    x_label: str
    y_label: str
    ticks: list[tuple[float, str]]
    series: list[Series]
    joined: bool
    has_bands: bool = False
    """Intervals are drawn as bands, for an axis on which the places between points exist."""
    has_names: bool = False
    """The ticks are names, at 0, 1, 2 and so on."""
    apart: list[float] = field(default_factory=list)
    """Places that no line reaches, such as that of a word among numbers."""


@dataclass(frozen=True)
class HeatMap(Chart):
    rows: list[tuple[str, list[int], list[float]]]
    """A name, its states and their shares."""


@dataclass(frozen=True)
class Forest(Chart):
    label: str
    rows: list[tuple[str, Point]]
    baselines: list[tuple[str, float]]


def best_of(shown: int, total: int, noun: str) -> str:
    """The `cut` of a chart that draws only its first rows."""
    return f"The best {shown} of {total:,} {noun}." * (total > shown)
