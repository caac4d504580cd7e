"""Where values lie on a chart's axes, and which style a front-end is drawn in."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..comparison.board import Board
from ..comparison.estimates import Interval
from ..comparison.overall import BASELINE, front_end_name
from ..comparison.ranking import Ranking, Scored
from . import lines, wording
from .shapes import Point, Series

Axis = tuple[Callable[[float], float], list[tuple[float, str]]]
"""Where a value lies, and the ticks."""

MAX_STYLES = 7
_STEPS = (1, 2, 5)
TIME_TICKS = {
    **{step * 10.0**power: f"{step * 10.0**power:g} s" for power in (-2, -1, 0) for step in _STEPS},
    **{seconds: f"{seconds} s" for seconds in (10, 20)},
    **{60 * minutes: f"{minutes} min" for minutes in (1, 2, 5, 10, 20)},
    **{3600 * s * 10**power: f"{s * 10**power:,} h" for power in range(5) for s in _STEPS},
}
SIZE_TICKS = {s * 10**p: wording.parameters(s * 10**p) for p in range(12) for s in _STEPS}
_LOG_RATIO = 16  # of the largest value to the smallest, below which an axis stays linear
_AXIS_CHARACTERS = 36


class Cost(NamedTuple):
    label: str
    marks: Mapping[float, str]
    of: Callable[[Scored], float | None]
    cautions: Callable[[Sequence[Scored]], list[str]] = lambda _: []
    """Sentences on the counts of the rows that are drawn."""


def _uncounted(drawn: Sequence[Scored]) -> list[str]:
    rows = {each.row for each in drawn if not each.counted_parameters}
    count = wording.counted(len(rows), "row")
    return [f"For want of a count, the whole upstream stands in for {count}."] if rows else []


COSTS = {
    "cost": Cost("MACs per audio second", SIZE_TICKS, lambda scored: scored.macs_per_second),
    "size": Cost("Parameters used", SIZE_TICKS, lambda scored: scored.used_parameters, _uncounted),
    "time": Cost("Time for one run", TIME_TICKS, lambda scored: scored.seconds),
}


def styles(ranking: Ranking, board: Board) -> dict[str, int]:
    """The best front-ends get a style each, where possible the one they have in other tasks."""

    def best(of: Ranking) -> list[str]:
        names = dict.fromkeys(front_end_name(entry.row) for entry in of.entries)
        return [name for name in names if name != BASELINE][: MAX_STYLES - 1]

    earlier = [name for family in board.families for name in best(family[0].new_voices_first[0])]
    order = list(dict.fromkeys(earlier + best(ranking)))
    found = {BASELINE: 0}
    for name in sorted(best(ranking), key=order.index):
        wishes = [order.index(name) + 1, *range(MAX_STYLES)]
        found[name] = next(s for s in wishes if s < MAX_STYLES and s not in found.values())
    return found


def scale(metric: str) -> int:
    return 100 if wording.metric(metric).in_percent else 1


def point(x: float, value: float, ends: Interval, metric: str) -> Point:
    return Point(x, *(scale(metric) * each for each in (value, *(ends or (value, value)))))


def joined(drawn: Sequence[lines.Line], ranking: Ranking, styles: dict[str, int]) -> list[Series]:
    return [
        Series(
            label,
            styles.get(name),
            sorted(point(x, e.value, e.interval, ranking.metric) for x, e in entries.items()),
        )
        for name, label, entries in drawn
    ]


def log_axis(values: Sequence[float], marks: Mapping[float, str]) -> Axis:
    """With up to five ticks. Zero gets a place of its own on the left."""
    positive = [value for value in values if value > 0] or [1]
    low = max((mark for mark in marks if mark <= min(positive)), default=min(marks))
    high = min((mark for mark in marks if mark >= max(positive)), default=max(marks))
    inside = [mark for mark in marks if low <= mark <= high]
    ticks = [(math.log10(mark), marks[mark]) for mark in inside[:: math.ceil(len(inside) / 5)]]
    zero = math.log10(low) - max(0.3, math.log10(high / low) / 3)
    if min(values) <= 0:
        ticks.insert(0, (zero, "none"))
    return lambda value: math.log10(value) if value > 0 else zero, ticks


def tried_axis(values: Sequence[float], characters: int = _AXIS_CHARACTERS) -> Axis:
    """Linear or logarithmic, whichever spaces the values more evenly. Those that fit are ticks."""
    values = sorted(set(values))

    def unevenness(place: Callable[[float], float]) -> float:
        gaps = np.diff(list(map(place, values)))
        return round(gaps.std() / gaps.mean(), 6)

    is_wide = values[2:] and 0 < _LOG_RATIO * values[0] <= values[-1]
    place = min(float, math.log10, key=unevenness) if is_wide else float
    labels = {place(value): _tick_label(value) for value in values}
    room = (max(labels) - min(labels)) * (1 + max(map(len, labels.values()))) / characters
    ticks = []
    for x, label in labels.items():
        if not ticks or x - ticks[-1][0] >= room * 0.999:
            ticks.append((x, label))
    return place, ticks


def _tick_label(value: float) -> str:
    return wording.parameters(value) if value >= 1e4 else f"{value:g}".replace("-", "−")
