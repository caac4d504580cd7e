"""ML-SUPERB's seven figures of each front-end, and its SUPERB score in two pools."""

import re
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from ...tasks.protocol.transcripts import MONO_RUNS
from .board import Board
from .overall import Column, front_ends, superb_scores
from .paths import corpus_name
from .rows import grouped

BASELINE, _PUBLISHED_BASELINE = "fbank-mlsuperb", "FBANK"
_TASK = re.compile(r"ml-superb-(.+)-(10min|1h)")
_TRACKS = ("10min", "1h")


class Figure(NamedTuple):
    label: str
    """As in the published tables."""
    task: str
    split: str
    metric: str


FIGURES = (
    Figure("Mono CER", "mono", "test", "cer"),
    Figure("ASR CER", "asr", "test", "cer"),
    Figure("ASR few-shot CER", "asr", "test_few_shot", "cer"),
    Figure("LID accuracy", "lid", "test", "accuracy"),
    Figure("Joint accuracy", "asr-lid", "test", "accuracy"),
    Figure("Joint CER", "asr-lid", "test", "cer"),
    Figure("Joint few-shot CER", "asr-lid", "test_few_shot", "cer"),
)
Figures = dict[str, float | None]
"""By label, as fractions."""
_Found = dict[tuple[str, str | None], float]
"""By a figure's label, and for the monolingual one by run."""


@dataclass(frozen=True)
class Standing:
    system: str
    figures: Figures
    published_score: float | None
    local_score: float | None


@dataclass(frozen=True)
class Suite:
    """One track of one corpus."""

    track: str
    corpus: str
    is_official: bool
    standings: list[Standing]
    published_pool: list[str]
    """Each system is scored in a pool of these and itself."""
    local_pool: list[str]


def suites(board: Board, published: list[dict[str, Any]]) -> list[Suite]:
    found: dict[tuple[str, str, bool], dict[str, _Found]] = defaultdict(lambda: defaultdict(dict))
    for benchmark, *_ in board.families:
        result = benchmark.result
        named = _TASK.fullmatch(result["task"]["name"])
        if not named or result["task"]["decision"] != "ctc":
            continue
        own = found[named[2], corpus_name(result), not result["task"].get("departures")]
        for figure in (figure for figure in FIGURES if figure.task == named[1]):
            ranking = next((r for r in benchmark.rankings if r.split == figure.split), None)
            for system, entry in front_ends(ranking.entries if ranking else []).items():
                if (value := entry.mean(figure.metric)) is not None:
                    own[system].setdefault((figure.label, result["config"].get("mono")), value)
    return [
        _suite(*key, {name: _figures(own) for name, own in found[key].items()}, published)
        for key in sorted(found, key=lambda key: (not key[2], key[1], key[0]))
        if found[key]
    ]


def _figures(found: _Found) -> Figures:
    """The monolingual figure needs all 13 runs: a mean within each language, then over them."""
    figures: Figures = {figure.label: found.get((figure.label, None)) for figure in FIGURES}
    label = FIGURES[0].label
    if all((label, run) in found for run in MONO_RUNS):
        languages = grouped(MONO_RUNS, lambda run: run[:3]).values()
        figures[label] = fmean(fmean(found[label, run] for run in runs) for runs in languages)
    return figures


def _suite(
    track: str,
    corpus: str,
    is_official: bool,
    systems: dict[str, Figures],
    published: list[dict[str, Any]],
) -> Suite:
    complete = {name: own for name, own in systems.items() if None not in own.values()}
    local = _scores(complete, BASELINE)
    pool = published_pool(published, track) if is_official else {}

    def beside_published(name: str) -> float | None:
        # Under the empty name, a system cannot displace a published namesake.
        joined = pool | {"": complete[name]} if name in complete else {}
        return _scores(joined, _PUBLISHED_BASELINE).get("")

    standings = [
        Standing(name, own, beside_published(name), local.get(name))
        for name, own in sorted(systems.items())
    ]
    standings.sort(
        key=lambda s: (s.system not in complete, -(s.local_score or s.published_score or 0))
    )
    return Suite(track, corpus, is_official, standings, list(pool), sorted(local))


def published_pool(published: list[dict[str, Any]], track: str) -> dict[str, Figures]:
    source = next(source for source in published if source["title"] == "ML-SUPERB")
    table = source["tables"][_TRACKS.index(track)]
    rows = [dict(zip(table["columns"], row, strict=True)) for row in table["rows"]]
    return {
        row["Model"]: {figure.label: row[figure.label] / 100 for figure in FIGURES}
        for row in rows
        if row["Score"] is not None
    }


def _scores(pool: dict[str, Figures], baseline: str) -> dict[str, float]:
    """None without the baseline, or if nothing beats it on some figure, which has no scale then."""
    if baseline not in pool:
        return {}
    columns = [
        Column(f.task, f.metric == "accuracy", {n: own[f.label] or 0 for n, own in pool.items()})
        for f in FIGURES
    ]
    if any(column.best(list(pool)) == column.values[baseline] for column in columns):
        return {}
    return superb_scores(columns, list(pool), baseline)
