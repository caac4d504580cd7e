"""Scores along a swept key whose values have an order, where all else stays the same."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from statistics import fmean
from typing import NamedTuple

import numpy as np

from ..record.identity import is_upstream_option, replicates_key
from ..record.schema import chooses_on_heard_voices, flat_config
from .board import Benchmark, Board
from .naming import RATES, Name, selection, value_text
from .overall import front_end_name
from .rows import Row, dev_loss, grouped
from .runs import Run, Split, SplitKey

BUDGET = "train.minutes"
"""Stands for the minutes that were trained on, whichever key set them."""
BUDGET_KEYS = (BUDGET, "train.hours")
MAX_CURVES = 7
_NUMBER = re.compile(r"\d+(?:\.\d+)?")
_STEP = re.compile(r"(?i)(step|iter(ation)?|update)s?[-_=]?$")


class Stop(NamedTuple):
    """One value of the key."""

    value: str
    row: Row
    runs: list[Run]
    """One for each seed of the trial."""
    x: float = math.nan

    def splits(self, like: SplitKey) -> list[Split]:
        """Each seed's figures on those clips. A later test set may lie in another folder."""
        own = {run.result["system"]["key"] for run in self.runs}
        found = {
            system: split
            for run in [*self.row.all_runs, *self.runs]
            for key, split in run.splits.items()
            if (system := run.result["system"]["key"]) in own
            and (key.name, key.grouping) == (like.name, like.grouping)
        }
        return list(found.values())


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
    defaults = {
        (*parts_of(row), key): value
        for row in rows
        for key, value in row.result["system"].get("defaults", {}).items()
    }
    for key in keys:
        stops = (stops_in(row, key, defaults.get((*parts_of(row), key))) for row in rows)
        found.append(_sweep(key, list(chain(*stops))))
    return [sweep for sweep in found if sweep.curves]


def dev_choice(stops: Sequence[Stop]) -> Stop | None:
    """The lowest dev loss among those that are of new voices, if there are two and they compare."""
    fair = [
        stop
        for stop in stops
        if math.isfinite(dev_loss(stop.runs))
        and not chooses_on_heard_voices(stop.runs[0].result["data"])
    ]
    if not fair[1:] or len({replicates_key(stop.runs[0].result["data"]) for stop in fair}) > 1:
        return None
    # Within a row the choice has been made, and it also weighs the number of seeds.
    made = [stop for stop in fair if stop.runs is stop.row.runs]
    return min(made or fair, key=lambda stop: dev_loss(stop.runs))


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


def parts_of(row: Row) -> tuple[str, str | None]:
    return row.name.title, row.settings.get("head")


def stops_in(row: Row, key: str, default: str | None) -> Iterator[Stop]:
    """Within a row, the other selected keys keep their choice, and dev chooses each rate anew."""
    if key in row.chosen:
        fixed = selection(row.result).keys() - {key}
        for runs, tried in zip(row.trials, row.tried, strict=True):
            if key in tried and all(tried.get(k) == row.chosen.get(k) for k in fixed):
                yield Stop(tried[key], row, runs)
    elif key == "upstream":
        yield Stop(row.name.title, row, row.runs)
    elif key not in RATES:  # a name leaves out a value that is the default
        value = row.name.settings.get(key) or flat_config(row.result["config"]).get(key, default)
        states = row.result.get("upstream", {}).get("states")
        is_last_state = (key, value) == ("layers", "last") and states
        yield Stop(value_text((states or 0) - 1 if is_last_state else value), row, row.runs)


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


def other_settings(row: Row, key: str) -> dict[str, str]:
    """The settings in a row's name that stay the same along the key."""
    varied = (*BUDGET_KEYS, key, "id", *["select"] * (key in row.chosen))
    return {name: value for name, value in row.name.settings.items() if name not in varied}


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
        if key in row.chosen:  # its name lists every candidate of the keys that stay fixed
            settings |= {name: row.chosen[name] for name in settings.keys() & row.chosen}
        if key == "upstream" or found[1:]:
            settings[key] = span
        yield Curve(front_end_name(row), str(Name(settings.pop("upstream"), settings)), own)


def _shortfall(curve: Curve) -> tuple:
    """Dev loss decides only where it is on new voices; elsewhere the plainest settings do."""
    is_heard = any(chooses_on_heard_voices(stop.row.result["data"]) for stop in curve.stops)
    settings = len(curve.stops[0].row.name.settings) * is_heard
    loss = fmean(dev_loss(stop.runs) for stop in curve.stops)
    return -len(curve.stops), is_heard, settings, loss, curve.label
