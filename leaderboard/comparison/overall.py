"""One score across tasks, in the manner of SUPERB: Fbank is 0, the best everywhere is 1000."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, combinations
from operator import and_
from statistics import fmean
from typing import NamedTuple

import numpy as np
import polars as pl

from ...tasks.metrics import statistics
from ..record.schema import chooses_on_heard_voices
from .board import Benchmark, Board
from .choices import plainness
from .ranking import IMPORTED, ZERO_SHOT, Entry, Ranking
from .rows import Row, dev_loss, grouped

BASELINE = "fbank"
_LISTED = 3


class Column(NamedTuple):
    task: str
    higher_is_better: bool
    values: Mapping[str, float]
    """By system."""

    def best(self, pool: Sequence[str]) -> float:
        return (max if self.higher_is_better else min)(self.values[system] for system in pool)


@dataclass(frozen=True)
class Overall:
    """By front-end. `scores` holds the pool, best first, and is empty if `why_none` is given."""

    left_out: dict[str, str]
    """Splits that do not count, and why."""
    why_none: str | None = None
    counted: list[str] = field(default_factory=list)
    scores: dict[str, float] = field(default_factory=dict)
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    """On the scale that the observed Fbank and best values fix, so they may pass 0 and 1000."""
    rank_ranges: dict[str, tuple[int, int]] = field(default_factory=dict)
    mean_ranks: dict[str, float] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)
    """That of the row with which it enters, unless that differs between splits."""
    incomplete: dict[str, list[str]] = field(default_factory=dict)
    """What each front-end outside the pool lacks."""


@dataclass(frozen=True, eq=False)
class _Split:
    name: str
    task: str
    ranking: Ranking
    entries: dict[str, Entry]
    """By front-end."""
    beat_baseline: frozenset[str]

    @property
    def column(self) -> Column:
        values = {system: entry.value for system, entry in self.entries.items()}
        return Column(self.task, self.ranking.higher_is_better, values)


def superb_scores(
    columns: Sequence[Column], pool: Sequence[str], baseline: str
) -> dict[str, float]:
    """Scale each column from the baseline to the pool's best; average within, then over, tasks."""

    def share(column: Column, system: str) -> float:
        floor = column.values[baseline]
        return (column.values[system] - floor) / (column.best(pool) - floor)

    tasks = grouped(columns, lambda column: column.task).values()
    return {
        system: 1000 * fmean(fmean(share(column, system) for column in task) for task in tasks) + 0
        for system in pool
    }


def overall(board: Board) -> Overall:
    """Over the splits on which some front-end is shown to be better than Fbank."""
    baseline, splits, left_out = _baseline(board), [], {}
    for benchmark in _one_per_task(board, baseline):
        for ranking in benchmark.rankings:
            name, entries = f"{benchmark.title}: {ranking.label}", front_ends(ranking.entries)
            if why := _why_not(benchmark, ranking, entries, baseline):
                left_out[name] = why
            elif winners := _beat_baseline(entries, baseline):
                splits.append(_Split(name, benchmark.id, ranking, entries, winners))
            else:
                left_out[name] = f"no front-end is shown to be better than {BASELINE} on it"
    if not splits:
        return Overall(left_out, _why_none(left_out))

    pool = max(_pools(splits), key=lambda p: ((len(p) - 1) * len(_counted(splits, p)), len(p)))
    counted, pool = _counted(splits, pool), sorted(pool)
    for split in (split for split in splits if split not in counted):
        left_out[split.name] = _why_not_for_pool(split, pool)
    others = sorted({system for split in splits for system in split.entries}.difference(pool))
    scores = superb_scores([split.column for split in counted], pool, baseline)
    scores = dict(sorted(scores.items(), key=lambda item: -item[1]))
    estimates = _estimates(counted, scores, baseline)
    ranges = statistics.rank_ranges(statistics.differences(estimates, is_corrected=True).p)
    return Overall(
        left_out,
        counted=[split.name for split in counted],
        scores=scores,
        intervals=dict(zip(scores, map(statistics.interval, estimates), strict=True)),
        rank_ranges=dict(zip(scores, ranges, strict=True)),
        mean_ranks=_mean_ranks(counted, list(scores)),
        names={s: shown_name(s, [split.entries[s] for split in counted]) for s in scores},
        incomplete={s: [c.name for c in counted if s not in c.entries] for s in others},
    )


def front_ends(entries: Sequence[Entry]) -> dict[str, Entry]:
    """Each front-end's entry that is best on dev."""
    plain = (entry for entry in entries if stands_for_front_end(entry.row))
    return {
        name: min(alike, key=lambda entry: _preference(entry.row))
        for name, alike in grouped(plain, lambda entry: front_end_name(entry.row)).items()
    }


def shown_name(front_end: str, entries: Sequence[Entry]) -> str:
    """A bare upstream means its default settings, so a mix of rows must not go by it."""
    names = {entry.name for entry in entries}
    return names.pop() if len(names) == 1 else f"{front_end} (settings vary)"


def front_end_name(row: Row) -> str:
    """A front-end: an upstream, and how it was tuned. Its own classifier is kept apart from it."""
    if row.is_fused:
        return "fused or calibrated"
    if row.result["system"]["kind"] == ZERO_SHOT:
        return f"{row.front_end} head={ZERO_SHOT}"
    tuning = row.settings.get("tuning")
    return f"{row.front_end} tuning={tuning}" if tuning else row.front_end


def stands_for_front_end(row: Row) -> bool:
    """A fusion does not, nor a classifier that was trained elsewhere and has no dev loss."""
    return not row.is_fused and row.result["system"]["kind"] not in (ZERO_SHOT, IMPORTED)


def _preference(row: Row) -> tuple:
    """A loss on heard voices is lower and says less. Where all are, the plainest settings win."""
    is_heard = chooses_on_heard_voices(row.result["data"])
    return is_heard, plainness(row.result), dev_loss(row.runs), row.id


def _baseline(board: Board) -> str:
    """Where different code goes by Fbank's name, the one that is on most splits."""
    uses = Counter(
        system
        for benchmark in board.benchmarks
        for ranking in benchmark.rankings
        for system, entry in front_ends(ranking.entries).items()
        if entry.label.title == BASELINE and system == entry.row.front_end
    )
    return max(sorted(uses), key=uses.__getitem__, default=BASELINE)


def _one_per_task(board: Board, baseline: str) -> Iterator[Benchmark]:
    def merit(benchmark: Benchmark) -> tuple[bool, int]:
        systems = {front_end_name(row) for row in benchmark.rows if stands_for_front_end(row)}
        return baseline in systems, len(systems)

    return (max(family, key=merit) for family in board.families)


def _why_not(
    benchmark: Benchmark, ranking: Ranking, entries: Mapping[str, Entry], baseline: str
) -> str | None:
    if _only_heard_voices(ranking) and any(
        other.facts["domain"] == ranking.facts["domain"] and not _only_heard_voices(other)
        for other in benchmark.common
    ):
        return "all its voices are in train and another split has new ones"
    if baseline not in entries:
        return f"it has no {BASELINE} row"
    if len(entries) == 1:
        return f"it has no front-end but {BASELINE}"
    if too_few := ranking.summary["too_few"]:
        return f"it has only {too_few}, too few to tell systems apart"
    return None if ranking.is_tested else "its metric has no test"


def _why_none(left_out: Mapping[str, str]) -> str:
    reasons = [f"Not counted: {name}, as {why}." for name, why in left_out.items()]
    more = f" Also not counted: {len(reasons) - _LISTED} more." if reasons[_LISTED:] else ""
    return " ".join(reasons[:_LISTED]) + more


def _beat_baseline(entries: Mapping[str, Entry], baseline: str) -> frozenset[str]:
    """Corrected for these front-ends alone, so that further settings of them change nothing."""
    estimates = [entry.estimate for entry in entries.values() if entry.estimate]
    p = statistics.differences(estimates).p[list(entries).index(baseline)] * (len(entries) - 1)
    return frozenset(
        system
        for (system, entry), own in zip(entries.items(), p, strict=True)
        if own < statistics.ALPHA and entry.rank < entries[baseline].rank
    )


def _pools(splits: Sequence[_Split]) -> list[frozenset[str]]:
    """The sets of front-ends that have some splits in common."""
    own = sorted({frozenset(s.entries) for s in splits}, key=lambda s: (-len(s), sorted(s)))
    return [*own, *accumulate(own, and_), *(a & b for a, b in combinations(own, 2))]


def _counted(splits: Sequence[_Split], pool: frozenset[str]) -> list[_Split]:
    """Two versions of one test set count once."""
    usable = (s for s in splits if pool <= s.entries.keys() and pool & s.beat_baseline)
    return [alike[0] for alike in grouped(usable, lambda s: (s.task, s.ranking.split)).values()]


def _why_not_for_pool(split: _Split, pool: Sequence[str]) -> str:
    if lacking := [system for system in pool if system not in split.entries]:
        return f"it lacks {len(lacking)} of the pool's {len(pool)} front-ends"
    if split.beat_baseline.isdisjoint(pool):
        return f"nothing in the pool is shown to be better than {BASELINE} on it"
    return "another version of it counts"


def _weights(splits: Sequence[_Split]) -> np.ndarray:
    """Equal within each task, and over tasks."""
    uses = Counter(split.task for split in splits)
    return np.array([1 / (uses[split.task] * len(uses)) for split in splits])


def _estimates(
    splits: Sequence[_Split], scores: Mapping[str, float], baseline: str
) -> list[statistics.Estimate]:
    """On a fixed scale a score is a weighted sum. A voice in several splits is one group."""
    columns = [split.column for split in splits]
    spans = [column.best(list(scores)) - column.values[baseline] for column in columns]
    weights = 1000 * _weights(splits) / spans
    index = group_numbers([split.entries[baseline] for split in splits])
    estimates = []
    for system, score in scores.items():
        parts = [found for split in splits if (found := split.entries[system].estimate)]
        estimates.append(statistics.weighted_sum(score, parts, weights, index))
    return estimates


def group_numbers(entries: Sequence[Entry]) -> np.ndarray:
    """Of the groups of these entries' splits, end to end. A voice in several has one number."""
    names = pl.concat([entry.read_group_names() for entry in entries])
    return names.rank("dense").to_numpy().astype(int) - 1


def _mean_ranks(splits: Sequence[_Split], pool: Sequence[str]) -> dict[str, float]:
    """Within the pool. Equal values share the mean of their places."""
    places = [
        pl.Series([split.entries[s].rank for s in pool]).rank().to_numpy() for split in splits
    ]
    return dict(zip(pool, (_weights(splits) @ np.array(places)).tolist(), strict=True))


def _only_heard_voices(ranking: Ranking) -> bool:
    """Even Fbank nearly solves such a split, so scaling from it would magnify a clip or two."""
    facts = ranking.facts
    has_heard_all_voices = 0 < facts["speakers"] == facts["speakers_seen_in_train"]
    return has_heard_all_voices or facts.get("heard_clips") == facts["clips"]
