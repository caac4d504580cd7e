"""Scores along a swept key whose values have an order, where all else stays the same."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from statistics import fmean

import numpy as np

from ..record.identity import is_upstream_option
from ..record.schema import chooses_on_heard_voices, flat_config
from .board import Benchmark, Board
from .naming import RATES, Name
from .overall import front_end_name
from .rows import Row, dev_loss, grouped
from .stops import BUDGET, BUDGET_KEYS, Stop, dev_choice, option_defaults, other_settings, stops_in

MAX_CURVES = 7
_NUMBER = re.compile(r"\d+(?:\.\d+)?")
_STEP = re.compile(r"(?i)(step|iter(ation)?|update)s?[-_=]?$")


@dataclass(frozen=True, eq=False)
class Curve:
    front_end: str
    label: str
    stops: list[Stop]
    """In order."""

    @property
    def span(self) -> str:
        return f"{self.stops[0].value}..{self.stops[-1].value}"

    @property
    def chosen(self) -> Stop | None:
        return dev_choice(self.stops)


@dataclass(frozen=True)
class Sweep:
    key: str
    curves: list[Curve]
    """One for each front-end before a second for any; the longest first, then the best on dev."""
    total: int
    """How many there are, of which `curves` keeps `MAX_CURVES`."""


def sweeps(benchmark: Benchmark, board: Board) -> list[Sweep]:
    """Training audio first, and rates last."""
    rows = _swept_rows(benchmark)
    keys = sorted({key for row in rows for key in (*row.name.settings, *row.chosen, "upstream")})
    keys = sorted((key for key in keys if key not in (*BUDGET_KEYS, "id")), key=RATES.__contains__)
    found = [_sweep(BUDGET, _budget_stops(benchmark, board))]
    defaults = option_defaults(rows)
    for key in keys:
        stops = (stops_in(row, key, defaults) for row in rows)
        found.append(_sweep(key, list(chain(*stops))))
    return [sweep for sweep in found if sweep.curves]


def ordered(values: Iterable[str]) -> list[dict[str, float]]:
    """The series among these values, each in order and with each value's number.

    A series differs only in numbers, as `3`, `1e-4` or `step-1000.pt` do from others of their
    form. The last number that varies orders it. An earlier one in the same file name may rise with
    it, as an epoch does with the step. Any other parts the series, as in `run2/step-1000.pt`.
    """
    parsed, series = {value: _parsed(value) for value in values}, []
    for alike in grouped(parsed, lambda value: parsed[value][0]).values():
        alike.sort(key=lambda value: parsed[value][1])
        steps = np.diff([parsed[value][1] for value in alike], axis=0)
        if not len(varying := np.flatnonzero(steps.any(axis=0))):
            continue
        last = varying[-1]
        folders = {value.rpartition("/")[0] for value in alike}
        is_one_run = len(folders) == 1 or len({value.rpartition("/")[2] for value in alike}) == 1
        rise_together = is_one_run and (steps >= 0).all() and steps[:, last].all()
        parts: dict[tuple, dict[float, str]] = defaultdict(dict)
        for value in alike:
            numbers = parsed[value][1]
            parts[() if rise_together else tuple(numbers[:last])][numbers[last]] = value
        series += [{v: x for x, v in part.items()} for part in parts.values() if len(part) > 1]
    return series


def _parsed(value: str) -> tuple[tuple[str, ...], list[float]]:
    """The text around the numbers, and the numbers: a step last, and no score that follows it."""
    if " id=" in value:  # its digits are a hash's
        return (value,), []
    with suppress(ValueError):
        if math.isfinite(number := float(value)):
            return ("", ""), [number]
    found = list(_NUMBER.finditer(value))
    while found[1:] and "." in found[-1][0] and any("." not in each[0] for each in found):
        found.pop()
    found.sort(key=lambda number: bool(_STEP.search(value[: number.start()])))
    numbers = [float(number[0]) for number in found]
    is_finite = all(map(math.isfinite, numbers))
    return (tuple(_NUMBER.split(value)), numbers) if is_finite else ((value,), [])


def _swept_rows(benchmark: Benchmark) -> list[Row]:
    return [row for row in benchmark.rows if "upstream" in row.result and not row.is_fused]


def _budget_stops(benchmark: Benchmark, board: Board) -> list[Stop]:
    """Over the benchmarks that have its languages and test clips, if it is the first of them."""

    def kinds(of: Benchmark) -> set[tuple[str, ...]]:
        data, decision = of.result["data"], of.result["task"]["decision"]
        own = data["name"], decision, *data["languages"]
        return {(*own, r.metric, r.split, r.summary["grouping"]) for r in of.rankings}

    own = kinds(benchmark)
    alike = [other for other in board.benchmarks if other is benchmark or own & kinds(other)]
    return [
        Stop(str(other.train_minutes), row, row.runs)
        for other in (alike if alike[0] is benchmark else ())
        for row in _swept_rows(other)
    ]


def _line(stop: Stop, key: str) -> Hashable:
    """Equal for the stops of one curve."""
    row = stop.row
    if key in row.chosen:
        return row
    # The weights must be the same too, unless the key is what changes them.
    upstream = row.front_end
    if is_upstream_option(key):  # checkpoints in two folders are of two trainings
        typed = str(flat_config(row.result["config"]).get(key) or "")
        upstream = row.name.title, typed.removesuffix(stop.value).rstrip("/")
    return (
        key == "upstream" or upstream,
        row.settings.get("head"),
        tuple(other_settings(row, key).items()),
    )


def _sweep(key: str, stops: Sequence[Stop]) -> Sweep:
    lines = grouped(stops, lambda stop: _line(stop, key)).values()
    curves = sorted((curve for line in lines for curve in _curves(key, line)), key=_shortfall)
    uses = Counter(curve.label for curve in curves)
    curves = [replace(c, label=f"{c.label} ({c.span})") if uses[c.label] > 1 else c for c in curves]
    seen, turns = Counter(), []
    for curve in curves:
        seen[curve.front_end] += 1
        turns.append(seen[curve.front_end])
    first = sorted(range(len(curves)), key=turns.__getitem__)[:MAX_CURVES]
    return Sweep(key, [curves[number] for number in first], len(curves))


def _curves(key: str, stops: Sequence[Stop]) -> Iterator[Curve]:
    """Where a value was run twice, as an overwritten checkpoint is, the newest row counts."""
    stops = sorted(stops, key=lambda stop: stop.row.all_runs[0].result["created"], reverse=True)
    by_value = {value: same[0] for value, same in grouped(stops, lambda s: s.value).items()}
    for series in (found := ordered(by_value)):
        own = [by_value[value]._replace(x=x) for value, x in series.items()]
        row, span = own[0].row, f"{own[0].value}..{own[-1].value}"
        settings = {"upstream": row.name.title} | other_settings(row, key)
        if key == "upstream" or found[1:]:
            settings[key] = span
        yield Curve(front_end_name(row), str(Name(settings.pop("upstream"), settings)), own)


def _shortfall(curve: Curve) -> tuple:
    """Dev loss decides only where it is on new voices; elsewhere the plainest settings do."""
    is_heard = any(chooses_on_heard_voices(stop.row.result["data"]) for stop in curve.stops)
    settings = len(curve.stops[0].row.name.settings) * is_heard
    loss = fmean(dev_loss(stop.runs) for stop in curve.stops)
    return -len(curve.stops), is_heard, settings, loss, curve.label
