"""A metric over a trial's seeds: on a test split, or on what made its choices."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import polars as pl

from ... import UserError
from ...tasks.metrics import jackknife, metric_named, statistics
from ..record import storage
from .runs import Run, Split

Interval = tuple[float, float] | None

_FAULTS = (UserError, OSError, pl.exceptions.PolarsError, *storage.JSON_FAULTS)


class _Seed(NamedTuple):
    value: float
    left_out: np.ndarray
    names: pl.Series
    sizes: np.ndarray


_seeds: WeakKeyDictionary[Run, _Seed | None] = WeakKeyDictionary()


def estimate_of(splits: Sequence[Split], metric: str) -> statistics.Estimate | None:
    """From each seed's figures on one split."""
    by_seed = [(s.metrics[metric], s.left_out) for s in splits if s.left_out is not None]
    is_whole = len(by_seed) == len(splits)
    return estimate_over(by_seed, splits[0].group_clips, metric) if is_whole else None


def interval_of(estimate: statistics.Estimate | None) -> Interval:
    if not estimate:
        return None
    low, high = statistics.interval(estimate)
    # No metric is negative, though Student's interval on a few songs can be.
    return max(0.0, low), high


def held_out(runs: Sequence[Run]) -> tuple[list[float], statistics.Estimate | None] | None:
    """Each seed's ranking metric on the speaker folds, or else dev; None unless all have them.

    With folds, the stored dev figure is of heard voices and chose nothing, so it is not used.
    """
    for run in runs:
        if run not in _seeds:
            _seeds[run] = _read(run)
    seeds = [seed for run in runs if (seed := _seeds[run])]
    if len(seeds) < len(runs):
        return None
    # Under a budget, each seed's folds hold the voices of its own subset.
    names = pl.concat([seed.names for seed in seeds]).unique().sort()
    by_seed, sizes = [], np.zeros(len(names))
    for seed in seeds:
        at, left_out = names.search_sorted(seed.names).to_numpy(), np.full(len(names), seed.value)
        left_out[at] = seed.left_out
        sizes[at] += seed.sizes / len(seeds)
        by_seed.append((seed.value, left_out))
    metric = storage.ranking_metric(runs[0].result)
    return [seed.value for seed in seeds], estimate_over(by_seed, sizes, metric)


def estimate_over(
    by_seed: Sequence[statistics.Jackknife], sizes: np.ndarray, metric: str
) -> statistics.Estimate | None:
    """From each seed's jackknife over groups of these sizes."""
    is_proportion = metric_named(metric).is_proportion
    has_interval = len(sizes) > 1 or is_proportion
    return statistics.estimate(by_seed, sizes, is_proportion) if has_interval else None


def _read(run: Run) -> _Seed | None:
    with suppress(*_FAULTS):
        if "folds" not in run.result["data"]:
            table = storage.read_scores(run.folder, "dev")
        else:
            table = storage.read_folds(run.folder)
        scores = storage.scores_of(run.result, table).closed_set()
        groups = scores.groups()
        if found := jackknife(storage.ranking_metric(run.result), scores, groups.index):
            return _Seed(*found, groups.names, groups.sizes)
    return None
