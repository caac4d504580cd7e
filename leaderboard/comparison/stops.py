"""A row at each value of a key, and its score there. Tables, plots and curves share this."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any, NamedTuple

from ...tasks.metrics import metric_named, statistics
from ..record import storage
from ..record.identity import replicates_key
from ..record.schema import chooses_on_heard_voices, flat_config
from ..record.summary import summarise_split
from .estimates import Interval, estimate_of, estimate_over, held_out, interval_of
from .naming import RATES, selection, value_text
from .rows import Row, dev_loss
from .runs import Run, SplitKey

BUDGET = "train.minutes"
"""Stands for the minutes that were trained on, whichever key set them."""
BUDGET_KEYS = (BUDGET, "train.hours")

Defaults = Mapping[tuple[str, str | None, str], Any]
"""By upstream, head and option."""


class Stop(NamedTuple):
    """One value of the key. Without a key the value is empty, and it is the whole row."""

    value: str
    row: Row
    runs: list[Run]
    """One for each seed of the trial."""
    x: float = math.nan

    def runs_on(self, split: SplitKey) -> list[Run]:
        """One for each seed. A later test set may lie in another folder."""
        if not self.value:
            return self.row.scored.get(split, [])
        systems = {run.result["system"]["key"] for run in self.runs}
        runs = (run for run in [*self.row.all_runs, *self.runs] if split in run.splits)
        by_system = {run.result["system"]["key"]: run for run in runs}
        return [run for system, run in by_system.items() if system in systems]


@dataclass(frozen=True, eq=False)
class Score:
    """One metric of a stop, on a test split or on what made its choices."""

    stop: Stop
    by_seed: list[float]
    estimate: statistics.Estimate | None

    @property
    def value(self) -> float:
        return fmean(self.by_seed)

    @property
    def deviation(self) -> float | None:
        """The sample standard deviation over seeds."""
        return stdev(self.by_seed) if self.by_seed[1:] else None

    @property
    def interval(self) -> Interval:
        return interval_of(self.estimate)


def score(stop: Stop, split: SplitKey | None, metric: str) -> Score | None:
    """Without a split it is on dev or the speaker folds, which have only the ranking metric."""
    is_ranked = metric == storage.ranking_metric(stop.row.result)
    if not split:
        return Score(stop, *found) if is_ranked and (found := held_out(stop.runs)) else None
    runs = stop.runs_on(split)
    splits = [run.splits[split] for run in runs]
    if not splits or any(metric not in own.metrics for own in splits):
        return None
    estimate = estimate_of(splits, metric) if is_ranked else _estimate(runs, split, metric)
    return Score(stop, [own.metrics[metric] for own in splits], estimate)


def option_defaults(rows: Iterable[Row]) -> Defaults:
    """A run records an option's default only if it sets another value."""
    return {
        (*_parts(row), key): value
        for row in rows
        for key, value in row.result["system"].get("defaults", {}).items()
    }


def stops_in(row: Row, key: str, defaults: Defaults) -> Iterator[Stop]:
    """Within a row, the other selected keys keep their choice, and dev chooses each rate anew."""
    if key in row.chosen:
        fixed = selection(row.result).keys() - {key}
        for runs, tried in zip(row.trials, row.tried, strict=True):
            if key in tried and all(tried.get(k) == row.chosen.get(k) for k in fixed):
                yield Stop(tried[key], row, runs)
    elif key == "upstream":
        yield Stop(row.name.title, row, row.runs)
    elif key not in RATES:  # a name leaves out a value that is the default
        default = defaults.get((*_parts(row), key))
        value = row.name.settings.get(key) or flat_config(row.result["config"]).get(key, default)
        states = row.result.get("upstream", {}).get("states")
        is_last_state = (key, value) == ("layers", "last") and states
        yield Stop(value_text((states or 0) - 1 if is_last_state else value), row, row.runs)


def other_settings(row: Row, key: str) -> dict[str, str]:
    """The settings in a row's name that stay the same along the key."""
    varied = (*BUDGET_KEYS, key, "id")
    settings = {name: value for name, value in row.name.settings.items() if name not in varied}
    if key in row.chosen:  # its name lists every candidate of the keys that stay fixed
        settings.pop("select", None)
        settings |= {name: row.chosen[name] for name in settings.keys() & row.chosen}
    return settings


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


def _parts(row: Row) -> tuple[str, str | None]:
    return row.name.title, row.settings.get("head")


def _estimate(runs: Sequence[Run], split: SplitKey, metric: str) -> statistics.Estimate | None:
    """For another metric than the board has read."""
    if not metric_named(metric).jackknife:
        return None
    by_seed = []
    for run in runs:
        groups = storage.read_summary(run.folder, run.result, split.name)[1]
        if metric not in groups:
            table = storage.read_scores(run.folder, split.name)
            groups = summarise_split(storage.scores_of(run.result, table), [metric])[1]
        if metric not in groups:
            return None
        by_seed.append((run.splits[split].metrics[metric], groups[metric].to_numpy()))
    return estimate_over(by_seed, runs[0].splits[split].group_clips, metric)
