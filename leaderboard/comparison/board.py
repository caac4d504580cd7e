"""Which rows may be compared, and how they rank."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from pathlib import Path
from statistics import fmean

import numpy as np

from ... import UserError
from ..._utils.files import digest
from ...tasks.metrics import metric_named, statistics
from ...tasks.metrics.baselines import BASELINES, train_counts
from ..record.layout import RESULT_FILE
from ..record.schema import Result, SplitFacts, heard_in_training
from ..record.storage import ranking_metric
from ..record.summary import Summary
from .naming import Name, row_names
from .paths import corpus_name
from .rows import Row, benchmark_key, grouped, task_variant, to_rows, upstream_name
from .runs import Run, Split, SplitKey, load_runs

_LEAKS = ("speakers_seen_in_train", "heard_clips", "repeated_clips")


@dataclass(frozen=True)
class Gap:
    """How far one row is behind the leader, as a positive number."""

    size: float
    margin: float
    """Half the width of the 95% interval of this one gap."""
    p: float
    """Corrected for testing every pair of the ranking."""


@dataclass(frozen=True)
class Scored:
    """A row on one test split."""

    row: Row
    key: SplitKey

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
    def seconds(self) -> float:
        return fmean(run.result["cost"]["seconds"] for run in self.runs)

    @property
    def parameters(self) -> int:
        return self.result.get("upstream", {}).get("parameters", 0)

    @property
    def licence(self) -> str | None:
        return self.result.get("upstream", {}).get("licence")

    def mean(self, metric: str) -> float | None:
        values = [split.metrics[metric] for split in self.splits if metric in split.metrics]
        return fmean(values) if len(values) == len(self.runs) else None


@dataclass(frozen=True)
class Entry(Scored):
    """A row's place in one ranking."""

    label: Name
    """With the settings that differ within the ranking."""
    value: float
    interval: tuple[float, float] | None
    rank: int
    rank_range: tuple[int, int]
    gap: Gap | None

    @property
    def name(self) -> str:
        return str(self.label)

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


@dataclass(frozen=True, eq=False)
class Ranking:
    id: str
    split: str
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

    @property
    def heard(self) -> str | None:
        return heard_in_training(self.facts)


@dataclass(frozen=True, eq=False)
class Benchmark:
    """The rows of one task, decision rule and training set, ranked on each test split."""

    id: str
    title: str
    result: Result
    """A run whose task and training data are those of all."""
    rows: list[Row]
    rankings: list[Ranking]

    @property
    def notes(self) -> list[str]:
        """Those that hold for every row, unlike one on a row's augmentation."""
        first, *others = (
            [*result["data"].get("account", ()), *result["data"]["notes"]]
            for result in (self.result, *(row.result for row in self.rows))
        )
        return [note for note in first if all(note in notes for notes in others)]

    @cached_property
    def common(self) -> list[Ranking]:
        """Without the splits that were added to only a few of the rows, or of their front-ends."""
        sizes = np.array(
            [(len(r.entries), len({e.row.front_end for e in r.entries})) for r in self.rankings]
        )
        is_common = (2 * sizes > sizes.max(axis=0)).all(axis=1)
        return list(compress(self.rankings, is_common)) or self.rankings

    @property
    def new_voices_first(self) -> list[Ranking]:
        """On voices heard in training a system can score without knowing the language."""
        return sorted(
            self.rankings,
            key=lambda r: (r not in self.common, bool(r.heard)),
        )

    @property
    def train_minutes(self) -> float:
        return self.result["data"]["splits"]["train"]["minutes"]


@dataclass(frozen=True)
class Board:
    families: list[list[Benchmark]]
    """Benchmarks that differ only in their training set; first, the one with most unfused rows."""
    skipped: dict[Path, str]
    """A message for each damaged run folder or attribution file."""

    @property
    def benchmarks(self) -> list[Benchmark]:
        return [benchmark for family in self.families for benchmark in family]


def load_board(folders: Sequence[Path]) -> Board:
    runs, skipped = load_runs(folders)
    by_key = grouped(to_rows(runs), lambda row: benchmark_key(row.result))
    titles = _titles({key: rows[0].result for key, rows in by_key.items()})
    benchmarks = [_benchmark(key, titles[key], rows) for key, rows in by_key.items()]
    benchmarks.sort(
        key=lambda c: (-sum(not row.is_fused for row in c.rows), -c.train_minutes, c.id)
    )
    if not benchmarks:
        where = ", ".join(map(str, folders))
        if skipped:
            fault = f"No run under {where} can be ranked"
            raise UserError.listing(fault, list(skipped.values()), "Add a whole run.")
        raise UserError(
            f"There is no {RESULT_FILE} under {where}. "
            "Finish a run first, or give the folder that holds your runs."
        )
    families = grouped(benchmarks, _family_key).values()
    return Board(sorted(families, key=lambda family: family[0].title), skipped)


def slug(text: str) -> str:
    """A safe part of a file name or an anchor."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:40].strip("-") or "x"


def _family_key(benchmark: Benchmark) -> tuple[str, ...]:
    task, first = benchmark.result["task"], benchmark.common[0]
    kind = task_variant(benchmark.result)
    return task["name"], task["decision"], first.metric, first.facts["fingerprint"], *kind


def _titles(results: dict[str, Result]) -> dict[str, str]:
    """Task and corpus, and as much else as tells the benchmarks apart."""

    def plain(key: str) -> str:
        task, corpus = results[key]["task"]["name"], corpus_name(results[key])
        return ", ".join([f"{task} on {corpus}", *task_variant(results[key])])

    titles = {}
    for title, keys in grouped(results, plain).items():
        details = [
            {key: f"{results[key]['task']['decision']} decision" for key in keys},
            {key: _train_size(results[key]) for key in keys},
        ]
        details = [detail for detail in details if len(set(detail.values())) > 1]
        titles |= {key: ", ".join([title, *(detail[key] for detail in details)]) for key in keys}
    uses = Counter(titles.values())
    return {
        key: title if uses[title] == 1 else f"{title}, training set {key[:6]}"
        for key, title in titles.items()
    }


def _train_size(result: Result) -> str:
    minutes = result["data"]["splits"]["train"]["minutes"]
    return f"{minutes:.3g} min" if minutes < 120 else f"{round(minutes / 60, 1):,g} h"


def _benchmark(key: str, title: str, rows: list[Row]) -> Benchmark:
    ranked = [row for row in rows if not _is_baseline(row)]
    result = (ranked or rows)[0].result
    scored = [Scored(row, split) for row in rows for split in row.scored]
    scored = [each for each in scored if each.mean(ranking_metric(result)) is not None]
    rankings = [
        _ranking(f"{slug(split.name)}-{digest([key, split])[:8]}", alike)
        for split, alike in grouped(scored, lambda each: each.key).items()
    ]
    rankings.sort(key=lambda r: (r.split != "test", r.split, -len(r.entries), r.id))
    return Benchmark(f"{slug(result['task']['name'])}-{key[:8]}", title, result, ranked, rankings)


def _is_baseline(row: Row) -> bool:
    return row.result["system"]["kind"] == "baseline"


def _ranking(ranking_id: str, scored: list[Scored]) -> Ranking:
    name, split = scored[0].key.name, scored[0].splits[0]
    metric, direction = next(iter(scored[0].result["task"]["metrics"].items()))
    facts = max(
        (each.result["data"]["splits"][name] for each in scored),
        key=lambda facts: [facts.get(name, 0) for name in _LEAKS],
    )
    is_higher, ranked = direction == "higher", [s for s in scored if not _is_baseline(s.row)]
    entries = _entries(ranked, metric, -1 if is_higher else 1) if ranked else []
    lines, out_of_set = _baselines(scored, metric), split.metrics.get("out_of_set")
    return Ranking(
        ranking_id, name, metric, is_higher, facts, split.summary, entries, lines, out_of_set
    )


def _baselines(scored: list[Scored], metric: str) -> dict[str, float]:
    """Those of baseline runs, and the built-in ones from their expected confusion matrices."""
    runs = [each for each in scored if _is_baseline(each.row)]
    names = row_names({each.row.id: each.runs[0] for each in runs})
    lines = {str(name): each.mean(metric) or 0.0 for name, each in zip(names, runs, strict=True)}
    data, clips = scored[0].result["data"], scored[0].splits[0].clips_by_language
    counts, tested = train_counts(data), [clips.get(name, 0) for name in data["languages"]]
    if (value := metric_named(metric).baseline) and counts.any() and any(tested):
        lines |= {name: float(value(np.outer(tested, p(counts)))) for name, p in BASELINES.items()}
    return dict(sorted(lines.items()))


def _entries(scored: list[Scored], metric: str, sign: int) -> list[Entry]:
    """Sorted by `sign` times the metric."""
    scored = sorted(
        scored, key=lambda s: (sign * (s.mean(metric) or 0.0), upstream_name(s.result), s.row.id)
    )
    values, size = [each.mean(metric) or 0.0 for each in scored], len(scored)
    keys = np.round(sign * np.array(values), 12)
    ranks = (keys.searchsorted(keys) + 1).tolist()

    estimates = [found for each in scored if (found := _estimate(each.splits, metric))]
    intervals, gaps, ranges = [None] * size, [None] * size, [(1, size)] * size
    if len(estimates) == size:
        tests = statistics.differences(estimates)
        p = statistics.holm(tests.p)
        # No metric is negative, though Student's interval on a few songs can be.
        intervals = ((max(0.0, low), high) for low, high in map(statistics.interval, estimates))
        ranges = statistics.rank_ranges(p)
        behind = np.array([np.abs(tests.difference[0]), tests.margin[0], p[0]]).T.tolist()
        gaps = [None, *(Gap(*numbers) for numbers in behind[1:])]
    names = row_names({each.row.id: each.runs[0] for each in scored})
    columns = zip(scored, names, values, intervals, ranks, ranges, gaps, strict=True)
    return [Entry(each.row, each.key, *place) for each, *place in columns]


def _estimate(splits: list[Split], metric: str) -> statistics.Estimate | None:
    by_seed = [(s.metrics[metric], s.left_out) for s in splits if s.left_out is not None]
    summary, is_proportion = splits[0].summary, metric_named(metric).is_proportion
    if len(by_seed) < len(splits) or (summary["groups"] < 2 and not is_proportion):
        return None
    return statistics.estimate(by_seed, summary["clips"], is_proportion)
