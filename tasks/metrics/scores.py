"""A score table as arrays, and what each speaker or recording adds to its metrics."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from . import detection
from .statistics import leave_one_out

LOG_PROBABILITY_PREFIX = "logp_"
MIN_GROUPS = 10
PAIRED_BY = ("audio_key", "language")
"""The columns that find one clip in the scores of another run."""

# A probability of zero would make Cllr infinite, which JSON cannot hold.
LOWEST_LOG_PROBABILITY = -1e4


@dataclass(frozen=True)
class Groups:
    """What an interval resamples."""

    index: np.ndarray
    """Each clip's group, numbered in order of appearance."""
    unit: str
    """`speakers`, `recordings` or `clips`."""
    too_few: str | None
    """Such as `3 speakers`, where clips are resampled for want of groups."""


@dataclass(frozen=True)
class Scores:
    table: pl.DataFrame
    languages: Sequence[str]

    @property
    def classifies(self) -> bool:
        return "predicted" in self.table.columns

    @cached_property
    def truth(self) -> np.ndarray:
        """Indices into `languages`; -1 for an untrained language."""
        return self._indices("language")

    @cached_property
    def predicted(self) -> np.ndarray:
        return self._indices("predicted")

    @cached_property
    def log_probabilities(self) -> np.ndarray | None:
        names = [LOG_PROBABILITY_PREFIX + language for language in self.languages]
        if not set(names) <= set(self.table.columns):
            return None
        values = self.table.select(names).to_numpy(order="c").astype(np.float64)
        return np.maximum(values, LOWEST_LOG_PROBABILITY)

    def ranked(self, trained: Sequence[str]) -> "Scores":
        """The clips that closed-set metrics cover, in an order that is the same for every run."""
        table = self.table
        if self.classifies:
            table = table.filter(pl.col("language").is_in(list(trained)))
        return Scores(table.sort(*PAIRED_BY, "id"), self.languages)

    def groups(self) -> Groups:
        named = self.table["speaker"].is_not_null().any()
        key = self.table.select(pl.coalesce("speaker", "content")).to_series()
        first_clip = key.to_frame("key").with_row_index().select(pl.col("index").min().over("key"))
        firsts, index = np.unique(first_clip.to_series().to_numpy(), return_inverse=True)
        unit, clips = "speakers" if named else "recordings", np.arange(len(index))
        if not named and len(firsts) == len(clips):
            return Groups(clips, "clips", None)
        if len(firsts) < MIN_GROUPS:
            return Groups(
                clips, "clips", f"{len(firsts)} {unit[:-1] if len(firsts) == 1 else unit}"
            )
        return Groups(index, unit, None)

    def jackknife(self, metric: str, group: np.ndarray) -> tuple[float, np.ndarray] | None:
        """A metric, and its value without each group; None if it is no mean over clips.

        A task's own metric is the mean of its column, weighted by `<metric>_weight` if present.
        """
        ones, pooled = np.ones(len(group)), np.zeros(len(group), int)
        if self.classifies:
            hit = self.truth == self.predicted
            if metric in ("accuracy", "uar"):
                return leave_one_out(group, self.truth if metric == "uar" else pooled, hit, ones)
            if metric == "macro_f1":
                # F1 = 2 hits / (true + predicted), so a clip counts towards two languages.
                made = self.predicted >= 0
                none = np.zeros(made.sum())
                return leave_one_out(
                    np.r_[group, group[made]],
                    np.r_[self.truth, self.predicted[made]],
                    np.r_[2 * hit, none],
                    np.r_[ones, none + 1],
                    members=np.r_[ones, none],
                )
            if (costs := self._detection_costs(metric)) is not None:
                return leave_one_out(group, self.truth, costs, ones)
        if metric in self.table.columns and self.table[metric].dtype.is_numeric():
            weights = self.table.get_column(f"{metric}_weight", default=pl.Series(ones)).to_numpy()
            return leave_one_out(group, pooled, self.table[metric].to_numpy() * weights, weights)
        return None

    def _detection_costs(self, metric: str) -> np.ndarray | None:
        of_trials = {"cavg": detection.clip_cavg, "cprimary": detection.clip_cprimary}
        if metric not in (*of_trials, "multiclass_cllr") or self.log_probabilities is None:
            return None
        if metric == "multiclass_cllr":
            return detection.clip_bits(self.truth, self.log_probabilities)
        if len(np.unique(self.truth)) < 2:
            return None
        return of_trials[metric](*detection.trials(self.truth, self.log_probabilities))

    def _indices(self, column: str) -> np.ndarray:
        index = {language: position for position, language in enumerate(self.languages)}
        indices = self.table[column].replace_strict(index, default=-1, return_dtype=pl.Int64)
        return indices.fill_null(-1).to_numpy()
