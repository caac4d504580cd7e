"""Which rows may be compared, and how they rank."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ... import UserError
from ..._utils.files import digest
from ...tasks.metrics import statistics
from ..record.layout import RESULT_FILE
from ..record.schema import SplitFacts
from ..record.storage import Result, ranking_metric
from ..record.summary import Summary
from .naming import Name, row_names
from .privacy import corpus_name, without_folders
from .rows import Row, grouped, to_rows
from .runs import load_runs


@dataclass(frozen=True)
class Gap:
    """How far one row is behind the leader, as a positive number."""

    size: float
    margin: float
    """Half the width of the 95% interval of this one gap."""
    p: float
    """Corrected for testing every pair of the ranking."""


@dataclass(frozen=True)
class Entry:
    """A row's place in one ranking."""

    row: Row
    label: Name
    """With the settings that differ within the ranking."""
    value: float
    interval: tuple[float, float] | None
    rank: int
    rank_range: tuple[int, int]
    gap: Gap | None
    pretrained_on_test: list[str]

    @property
    def name(self) -> str:
        return str(self.label)


@dataclass(frozen=True, eq=False)
class Ranking:
    id: str
    split: str
    metric: str
    higher_is_better: bool
    facts: SplitFacts
    summary: Summary
    entries: list[Entry]
    """From best to worst."""


@dataclass(frozen=True, eq=False)
class Contest:
    """The rows of one task, decision rule and training set, ranked on each test split."""

    id: str
    title: str
    rows: list[Row]
    rankings: list[Ranking]

    @property
    def result(self) -> Result:
        """A run whose task and training data are those of all."""
        return self.rows[0].result

    @property
    def notes(self) -> list[str]:
        """Those that hold for every row, unlike one on a row's augmentation."""
        own = [row.result["data"]["notes"] for row in self.rows]
        return [note for note in own[0] if all(note in notes for notes in own)]

    @property
    def departs(self) -> bool:
        """From the task's official recipe."""
        return bool(self.result["task"].get("departures"))

    @property
    def new_voices_first(self) -> list[Ranking]:
        """On voices heard in training a system can score without knowing the language."""
        return sorted(self.rankings, key=lambda r: r.facts["speakers_seen_in_train"] > 0)

    @property
    def train_minutes(self) -> float:
        return self.result["data"]["splits"]["train"]["minutes"]


@dataclass(frozen=True)
class Board:
    families: list[list[Contest]]
    """Contests that differ only in their training set; first, the one with most unfused rows."""
    skipped: dict[Path, str]
    """A message for each damaged run folder or attribution file."""

    @property
    def contests(self) -> list[Contest]:
        return [contest for family in self.families for contest in family]


def load_board(folders: Sequence[Path]) -> Board:
    runs, skipped = load_runs(folders)
    by_key = grouped(to_rows(runs), lambda row: _contest_key(row.result))
    titles = _titles({key: rows[0].result for key, rows in by_key.items()})
    contests = [_contest(key, titles[key], rows) for key, rows in by_key.items()]
    contests.sort(key=lambda c: (-sum(not row.is_fused for row in c.rows), -c.train_minutes, c.id))
    if not contests:
        where = ", ".join(map(str, folders))
        if skipped:
            fault = f"No run under {where} can be ranked"
            raise UserError.listing(fault, list(skipped.values()), "Add a whole run.")
        raise UserError(
            f"There is no {RESULT_FILE} under {where}. "
            "Finish a run first, or give the folder that holds your runs."
        )
    families = grouped(contests, _family_key).values()
    return Board(sorted(families, key=lambda family: family[0].title), skipped)


def slug(text: str) -> str:
    """A safe part of a file name or an anchor."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:40].strip("-") or "x"


def _contest_key(result: Result) -> str:
    task, train = result["task"], result["data"]["splits"]["train"]
    ranked_by = next(iter(task["metrics"].items()))
    return digest([task["name"], task["decision"], ranked_by, train["fingerprint"], *_kind(result)])


def _kind(result: Result) -> list[str]:
    """What else keeps runs of one task apart."""
    mono, departs = result["config"].get("mono"), result["task"].get("departures")
    return [*([str(mono)] if mono else []), *(["modified recipe"] if departs else [])]


def _family_key(contest: Contest) -> tuple[str, ...]:
    task, first = contest.result["task"], contest.rankings[0]
    kind = _kind(contest.result)
    return task["name"], task["decision"], first.metric, first.facts["fingerprint"], *kind


def _titles(results: dict[str, Result]) -> dict[str, str]:
    """Task and corpus, and as much else as tells the contests apart."""

    def plain(key: str) -> str:
        task, corpus = results[key]["task"]["name"], corpus_name(results[key])
        return without_folders(", ".join([f"{task} on {corpus}", *_kind(results[key])]))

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


def _contest(key: str, title: str, rows: list[Row]) -> Contest:
    def comparable(member: tuple[str, Row]) -> tuple[str, str, str]:
        split, row = member
        grouping = row.runs[0].splits[split].summary["grouping"]
        return split, row.result["data"]["splits"][split]["fingerprint"], grouping

    metric = ranking_metric(rows[0].result)
    members = [(split, row) for row in rows for split in row.runs[0].splits]
    members = [(split, row) for split, row in members if row.mean(split, metric) is not None]
    rankings = [
        _ranking(f"{slug(same[0])}-{digest([key, same])[:8]}", same[0], [row for _, row in group])
        for same, group in grouped(members, comparable).items()
    ]
    rankings.sort(key=lambda r: (r.split != "test", r.split, -len(r.entries), r.id))
    return Contest(f"{slug(rows[0].result['task']['name'])}-{key[:8]}", title, rows, rankings)


def _ranking(ranking_id: str, split: str, rows: list[Row]) -> Ranking:
    metric, direction = next(iter(rows[0].result["task"]["metrics"].items()))
    sign = -1 if direction == "higher" else 1
    values = {row: row.mean(split, metric) or 0.0 for row in rows}
    rows = sorted(rows, key=lambda row: (sign * values[row], row.upstream, row.id))
    keys = np.round([sign * values[row] for row in rows], 12)
    ranks = (keys.searchsorted(keys) + 1).tolist()

    estimates = [found for row in rows if (found := _estimate(row, split, metric))]
    intervals, gaps, ranges = [None] * len(rows), [None] * len(rows), [(1, len(rows))] * len(rows)
    if len(estimates) == len(rows):
        tests = statistics.differences(estimates)
        p = statistics.holm(tests.p)
        # No metric is negative, though Student's interval on a few songs can be.
        intervals = ((max(0.0, low), high) for low, high in map(statistics.interval, estimates))
        ranges = statistics.rank_ranges(p)
        behind = np.array([np.abs(tests.difference[0]), tests.margin[0], p[0]]).T.tolist()
        gaps = [None, *(Gap(*numbers) for numbers in behind[1:])]
    columns = zip(rows, row_names(rows), intervals, ranks, ranges, gaps, strict=True)
    entries = [
        Entry(row, shown, values[row], interval, rank, span, gap, _pretrained_on(row, split))
        for row, shown, interval, rank, span, gap in columns
    ]
    facts = max(
        (row.result["data"]["splits"][split] for row in rows),
        key=lambda facts: facts["speakers_seen_in_train"],
    )
    summary = rows[0].runs[0].splits[split].summary
    return Ranking(ranking_id, split, metric, direction == "higher", facts, summary, entries)


def _estimate(row: Row, split: str, metric: str) -> statistics.Estimate | None:
    splits = [run.splits[split] for run in row.runs]
    left_out = [each.left_out for each in splits if each.left_out is not None]
    if len(left_out) < len(splits) or (
        len(left_out[0]) < 2 and metric not in statistics.PROPORTIONS
    ):
        return None
    values = [each.metrics[metric] for each in splits]
    return statistics.estimate(metric, values, left_out, splits[0].summary["clips"])


def _pretrained_on(row: Row, split: str) -> list[str]:
    """The upstream's pretraining corpora that this split's clips come from."""

    def spelling(corpus: str) -> str:
        return re.sub(r"[\W_]", "", corpus.casefold())

    data = row.result["data"]
    names = data["name"].split("+")
    if len(names) == 2 and len({facts["domain"] for facts in data["splits"].values()}) > 1:
        singing, speech = names
        names = [speech if data["splits"][split]["domain"] == "speech" else singing]
    tested_on = set(map(spelling, [*names, *row.runs[0].splits[split].summary["sources"]]))
    return [name for name in row.result["upstream"]["pretrained_on"] if spelling(name) in tested_on]
