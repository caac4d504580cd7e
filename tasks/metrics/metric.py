"""How a metric is declared. Every `Metric` that a module of this package holds is computed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl

from .scores import Scores
from .statistics import Jackknife, leave_one_out

Direction = Literal["higher", "lower"]


@dataclass(frozen=True)
class Metric:
    name: str
    label: str
    better: Direction
    meaning: str
    compute: Callable[[Scores], float | None]
    """From a split's clips in the trained languages."""
    applies: Callable[[Scores], bool]
    in_percent: bool = False
    jackknife: Callable[[Scores, np.ndarray], Jackknife] | None = None
    """From the clips and each one's group. Without it, the metric has no interval or test."""
    is_proportion: bool = False
    """A share of clips, which gets Wilson's interval and a continuity correction."""
    baseline: Callable[[np.ndarray], float] | None = None
    """The value of a system that ignores the audio, from its expected confusion matrix."""


def column_mean(
    name: str, label: str, better: Direction, meaning: str, in_percent: bool = False
) -> Metric:
    """The mean of the score column `name`, weighted by `<name>_weight` where that exists."""

    def terms(scores: Scores) -> tuple[pl.Series, pl.Series]:
        ones = pl.ones(len(scores.table), eager=True)
        weights = scores.table.get_column(f"{name}_weight", default=ones)
        return scores.table[name] * weights, weights

    def compute(scores: Scores) -> float | None:
        total, weight = (float(column.sum()) for column in terms(scores))
        return total / weight if weight else None

    def jackknife(scores: Scores, group: np.ndarray) -> Jackknife:
        return leave_one_out(group, 0 * group, *(column.to_numpy() for column in terms(scores)))

    return Metric(
        name, label, better, meaning, compute, lambda s: s.has(name), in_percent, jackknife
    )
