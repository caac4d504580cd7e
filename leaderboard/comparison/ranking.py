"""The rows on one test split, in order, and what the tests allow to be said of them."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

import numpy as np
import polars as pl

from ...tasks.metrics import metric_named, statistics
from ...tasks.metrics.baselines import BASELINES, train_counts
from ..record import storage
from ..record.identity import replicates_key
from ..record.schema import Result, SplitFacts, clean_split, heard_in_training
from ..record.summary import GROUP_NAME, Summary
from .choices import plainness
from .estimates import estimate_of, interval_of
from .naming import Name, upstream_name
from .rows import Row, choice_key, dev_loss
from .runs import Run, Split, SplitKey

ZERO_SHOT, IMPORTED = "zero-shot", "imported"
_LEAKS = ("speakers_seen_in_train", "heard_clips", "repeated_clips")
_BEYOND_BUDGET = "beyond the training budget"


@dataclass(frozen=True)
class Gap:
    """How far one row is behind the leader, as a positive number."""

    size: float
    margin: float
    """What the size must exceed to be real. Like p, it is corrected for testing every pair."""
    p: float


@dataclass(frozen=True, eq=False)
class Scored:
    """A row on one test split."""

    row: Row
    key: SplitKey

    @property
    def label(self) -> Name:
        return self.row.name

    @property
    def name(self) -> str:
        return str(self.label)

    @property
    def runs(self) -> list[Run]:
        """One for each seed that has this split."""
        return self.row.scored[self.key]

    @property
    def result(self) -> Result:
        return self.runs[0].result

    @property
    def splits(self) -> list[Split]:
        return [run.splits[self.key] for run in self.runs]

    @property
    def kind(self) -> str:
        return self.result["system"]["kind"]

    @property
    def is_imported(self) -> bool:
        """Also of a fusion with such a member."""
        return any(result["system"]["kind"] == IMPORTED for result in self.runs[0].systems)

    @property
    def seconds(self) -> float | None:
        """What another tool's scores cost is unknown."""
        times = (run.result["cost"]["seconds"] for run in self.runs)
        return None if self.is_imported else fmean(times)

    @property
    def macs_per_second(self) -> float | None:
        counts = (run.result["cost"].get("macs_per_second") for run in self.runs)
        return fmean(known) if (known := [n for n in counts if n is not None]) else None

    @property
    def parameters(self) -> int | None:
        return None if self.is_imported else self.result.get("upstream", {}).get("parameters", 0)

    @property
    def counted_parameters(self) -> int | None:
        """In the layers and head that are used, if the run counted them."""
        counts = (run.result["cost"].get("used_parameters") for run in self.runs)
        return next(filter(None, counts), None)

    @property
    def used_parameters(self) -> int | None:
        """The upstream's, if none were counted."""
        return self.counted_parameters or self.parameters

    @property
    def licence(self) -> str | None:
        return self.result.get("upstream", {}).get("licence")

    @property
    def is_baseline(self) -> bool:
        return self.kind == "baseline"

    @property
    def lacking_languages(self) -> list[str]:
        """Those of this split that a ready-made classifier cannot answer."""
        lacks = self.result.get("classifier", {}).get("lacks", [])
        return [name for name in lacks if name in self.splits[0].clips_by_language]

    @property
    def recall(self) -> dict[str, float]:
        """By language, as a mean over seeds."""
        seeds = [split.recall for split in self.splits]
        names = (name for name in seeds[0] if all(name in seed for seed in seeds))
        return {name: fmean(seed[name] for seed in seeds) for name in names}

    @property
    def is_second_choice(self) -> bool:
        """Whether the run that dev chose lacks this split, so that another stands in."""
        return choice_key(self.result) != choice_key(self.row.result)

    @property
    def seeds_share_a_subset(self) -> bool:
        """Whether a budget left audio out, and yet several seeds all trained on the same."""
        drawn = {run.result["data"]["splits"]["train"]["fingerprint"] for run in self.runs}
        has_budget = _BEYOND_BUDGET in self.result["data"]["excluded"]
        return has_budget and len(drawn) == 1 < len(self.runs)

    @cached_property
    def pretrained_on_test(self) -> list[str]:
        """The upstream's pretraining corpora that this split's clips come from."""

        def spelling(corpus: str) -> str:
            return re.sub(r"[\W_]", "", corpus.casefold())

        data = self.result["data"]
        names = data["name"].split("+")
        if len(names) == 2 and len({facts["domain"] for facts in data["splits"].values()}) > 1:
            singing, speech = names
            names = [speech if data["splits"][self.key.name]["domain"] == "speech" else singing]
        tested_on = set(map(spelling, [*names, *self.splits[0].summary["sources"]]))
        pretrained_on = self.result.get("upstream", {}).get("pretrained_on", [])
        return [name for name in pretrained_on if spelling(name) in tested_on]

    def read_group_names(self) -> pl.Series:
        """By which a voice is found in another split."""
        return storage.read_summary(self.runs[0].folder, self.result, self.key.name)[1][GROUP_NAME]

    def mean(self, metric: str) -> float | None:
        values = [split.metrics[metric] for split in self.splits if metric in split.metrics]
        return fmean(values) if len(values) == len(self.runs) else None


@dataclass(frozen=True, eq=False)
class Entry(Scored):
    """A row's place in one ranking."""

    value: float
    estimate: statistics.Estimate | None
    rank: int
    rank_range: tuple[int, int]
    gap: Gap | None

    @cached_property
    def interval(self) -> tuple[float, float] | None:
        return interval_of(self.estimate)


@dataclass(frozen=True, eq=False)
class Ranking:
    id: str
    split: str
    label: str
    """The split's name, and what tells it from another of that name in its benchmark."""
    metric: str
    higher_is_better: bool
    facts: SplitFacts
    summary: Summary
    entries: list[Entry]
    """From best to worst. There are none where only baselines were run."""
    baselines: dict[str, float]
    """The metric's value for systems that ignore the audio, by name."""
    out_of_set: float | None
    """The number of clips in untrained languages."""
    beats: np.ndarray
    """At [a, b], whether entry a is ahead of entry b by a real gap."""

    @cached_property
    def by_row(self) -> dict[Row, Entry]:
        return {entry.row: entry for entry in self.entries}

    @property
    def key(self) -> SplitKey:
        return SplitKey(self.split, self.facts["fingerprint"], self.summary["grouping"])

    @property
    def condition(self) -> str | None:
        return self.facts.get("condition")

    @property
    def clean_split(self) -> str:
        return clean_split(self.split, self.facts)

    @property
    def is_unaudited(self) -> bool:
        """Whether no run could check what the split shares with train."""
        return self.facts.get("is_unaudited", False)

    @property
    def heard(self) -> str | None:
        return heard_in_training(self.facts)

    @property
    def is_tested(self) -> bool:
        """Whether a gap could have been called real here."""
        has_estimates = all(entry.estimate for entry in self.entries)
        return has_estimates and not self.summary["too_few"]

    @property
    def has_pairs(self) -> bool:
        """Whether it has two rows, and an interval for their difference."""
        return len(self.entries) > 1 and self.entries[1].gap is not None

    @property
    def contenders(self) -> list[Entry]:
        """The rows that could be first. If there is only one, it has won."""
        return [entry for entry in self.entries if entry.rank_range[0] == 1]

    @property
    def rival(self) -> Entry | None:
        """The row that the leader's gap is told against."""
        return next(iter(self.contenders[1:] or self.entries[1:]), None)

    @cached_property
    def grid(self) -> list[Entry]:
        """The leader and its upstream's other settings, from the best on dev to the worst.

        Losses compare only on the same dev clips, or on speaker folds in place of those.
        """

        def kind(entry: Entry) -> tuple:
            return entry.row.front_end, replicates_key(entry.result["data"])

        def has_loss(entry: Entry) -> bool:
            return not entry.row.is_fused and math.isfinite(dev_loss(entry.runs))

        if not self.entries or not has_loss(self.entries[0]):
            return []
        leader = kind(self.entries[0])
        alike = [entry for entry in self.entries if has_loss(entry) and kind(entry) == leader]
        alike.sort(key=lambda entry: (plainness(entry.result), dev_loss(entry.runs)))
        return alike if alike[1:] else []


def rank(ranking_id: str, label: str, scored: Sequence[Scored]) -> Ranking:
    """`scored` share their split's key, and all have the task's first metric."""
    name, split = scored[0].key.name, scored[0].splits[0]
    metric, direction = next(iter(scored[0].result["task"]["metrics"].items()))
    facts = max(
        (each.result["data"]["splits"][name] for each in scored),
        key=lambda facts: [*(facts.get(name, 0) for name in _LEAKS), not facts.get("is_unaudited")],
    )
    is_higher, ranked = direction == "higher", [each for each in scored if not each.is_baseline]
    entries, beats = _entries(ranked, metric, -1 if is_higher else 1)
    more = _baselines(scored, metric), split.metrics.get("out_of_set"), beats
    return Ranking(ranking_id, name, label, metric, is_higher, facts, split.summary, entries, *more)


def _baselines(scored: Sequence[Scored], metric: str) -> dict[str, float]:
    """Those of baseline runs, and the built-in ones from their expected confusion matrices."""
    lines = {each.name: each.mean(metric) or 0.0 for each in scored if each.is_baseline}
    data, clips = scored[0].result["data"], scored[0].splits[0].clips_by_language
    counts, tested = train_counts(data), [clips.get(name, 0) for name in data["languages"]]
    answers = {name: p(counts) for name, p in BASELINES.items()} if counts.any() else {}
    if not data["splits"]["train"]["clips"]:  # so there is no majority
        answers = {"chance": BASELINES["chance"](counts)}
    if (value := metric_named(metric).baseline) and any(tested):
        lines |= {name: float(value(np.outer(tested, p))) for name, p in answers.items()}
    return dict(sorted(lines.items()))


def _entries(scored: list[Scored], metric: str, sign: int) -> tuple[list[Entry], np.ndarray]:
    """Sorted by `sign` times the metric; and `Ranking.beats`."""
    scored = sorted(
        scored, key=lambda s: (sign * (s.mean(metric) or 0.0), upstream_name(s.result), s.row.id)
    )
    values, size = [each.mean(metric) or 0.0 for each in scored], len(scored)
    keys = np.round(sign * np.array(values), 12)
    ranks = (keys.searchsorted(keys) + 1).tolist()

    found = [estimate for each in scored if (estimate := estimate_of(each.splits, metric))]
    estimates, gaps, ranges = [None] * size, [None] * size, [(1, size)] * size
    beats = np.zeros((size, size), bool)
    if len(found) == size > 0:
        estimates, tests = found, statistics.differences(found, is_corrected=True)
        ranges, beats = statistics.rank_ranges(tests.p), np.triu(tests.p < statistics.ALPHA, 1)
        behind = np.array([np.abs(tests.difference[0]), tests.margin[0], tests.p[0]]).T.tolist()
        gaps = [None, *(Gap(*numbers) for numbers in behind[1:])]
    columns = zip(scored, values, estimates, ranks, ranges, gaps, strict=True)
    return [Entry(each.row, each.key, *place) for each, *place in columns], beats
