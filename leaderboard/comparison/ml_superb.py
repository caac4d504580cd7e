"""ML-SUPERB's seven figures of each front-end, and its SUPERB score in two pools."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from ...tasks.protocol.transcripts import MONO_RUNS
from .board import Board
from .overall import Column, front_ends, shown_name, superb_scores
from .paths import corpus_name
from .ranking import Entry, Ranking
from .rows import grouped
from .titles import told_apart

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
_Slot = tuple[Figure, str | None]
"""A figure, and for the monolingual one its run."""
_Clips = dict[_Slot, Ranking]
"""The ranking, and so the training and test clips, that each figure is taken from."""


@dataclass(frozen=True)
class Standing:
    system: str
    """The front-end."""
    name: str
    """That of its rows, if they have one name."""
    figures: Figures
    published_score: float | None
    local_score: float | None
    rows: dict[str, str]
    """By task, the id of its row; of the monolingual runs, one."""


@dataclass(frozen=True)
class Suite:
    """One track of one corpus, with the same clips for all."""

    title: str
    track: str
    corpus: str
    is_official: bool
    standings: list[Standing]
    published_pool: list[str]
    """Each system is scored in a pool of these and itself."""
    local_pool: list[str]


def suites(board: Board, published: list[dict[str, Any]]) -> list[Suite]:
    found: dict[tuple[str, str, bool], list[tuple[_Slot, Ranking]]] = defaultdict(list)
    for benchmark in board.benchmarks:
        result = benchmark.result
        named = _TASK.fullmatch(result["task"]["name"])
        if not named or result["task"]["decision"] != "ctc":
            continue
        found[named[2], corpus_name(result), not result["task"].get("departures")] += [
            ((figure, result["config"].get("mono")), ranking)
            for figure in FIGURES
            for ranking in benchmark.rankings
            if (figure.task, figure.split) == (named[1], ranking.split)
        ]
    keys = sorted(found, key=lambda key: (not key[2], key[1], key[0]))
    versions = [(key, clips) for key in keys for clips in _versions(found[key])]
    return [
        _suite(title, *key, clips, published)
        for title, (key, clips) in zip(_titles(versions), versions, strict=True)
    ]


def _versions(rankings: list[tuple[_Slot, Ranking]]) -> list[_Clips]:
    """Corpora of one name may hold other clips. What one front-end ran on one goes together."""
    held: dict[tuple, _Clips] = defaultdict(dict)
    for slot, ranking in rankings:
        for system, entry in front_ends(ranking.entries).items():
            owner = (system, str(entry.result["config"].get("data")))
            while slot in held[owner]:  # the corpus changed in place
                owner += ("again",)
            held[owner][slot] = ranking
    versions: list[_Clips] = []
    for own in sorted(held.values(), key=len, reverse=True):
        fitting = [v for v in versions if all(v.get(slot, r) is r for slot, r in own.items())]
        if fitting:
            max(fitting, key=lambda version: len(version.keys() & own)).update(own)
        else:
            versions.append(dict(own))
    return versions


def _titles(versions: list[tuple[tuple[str, str, bool], _Clips]]) -> list[str]:
    def plain(number: int) -> str:
        track, corpus, is_official = versions[number][0]
        return f"ML-SUPERB, {track} track" + f": modified recipe on {corpus}" * (not is_official)

    def size(number: int) -> str:
        return f"{max(r.facts['clips'] for r in versions[number][1].values()):,} test clips"

    details = (lambda n: f"on {versions[n][0][1]}", size, lambda n: f"clip set {n + 1}")
    titles = {
        number: ", ".join([title, *more])
        for title, numbers in grouped(range(len(versions)), plain).items()
        for number, more in told_apart(numbers, details).items()
    }
    return [titles[number] for number in range(len(versions))]


def _figures(entries: dict[_Slot, Entry]) -> Figures:
    """The monolingual figure needs all 13 runs: a mean within each language, then over them."""
    values = {(f.label, run): entry.mean(f.metric) for (f, run), entry in entries.items()}
    found = {key: value for key, value in values.items() if value is not None}
    figures: Figures = {figure.label: found.get((figure.label, None)) for figure in FIGURES}
    label = FIGURES[0].label
    if all((label, run) in found for run in MONO_RUNS):
        languages = grouped(MONO_RUNS, lambda run: run[:3]).values()
        figures[label] = fmean(fmean(found[label, run] for run in runs) for runs in languages)
    return figures


def _suite(
    title: str,
    track: str,
    corpus: str,
    is_official: bool,
    clips: _Clips,
    published: list[dict[str, Any]],
) -> Suite:
    entries: dict[str, dict[_Slot, Entry]] = defaultdict(dict)
    for slot, ranking in clips.items():
        for system, entry in front_ends(ranking.entries).items():
            entries[system][slot] = entry
    systems = {system: _figures(own) for system, own in entries.items()}
    names = {system: shown_name(system, list(own.values())) for system, own in entries.items()}
    complete = {name: own for name, own in systems.items() if None not in own.values()}
    local = _scores(complete, BASELINE)
    pool = published_pool(published, track) if is_official else {}

    def beside_published(name: str) -> float | None:
        # Under the empty name, a system cannot displace a published namesake.
        joined = pool | {"": complete[name]} if name in complete else {}
        return _scores(joined, _PUBLISHED_BASELINE).get("")

    def row_ids(name: str) -> dict[str, str]:
        ids = {figure: entry.row.id for (figure, _), entry in entries[name].items()}
        return {f.task: ids[f] for f in FIGURES if f in ids}

    def order(standing: Standing) -> tuple[bool, float]:
        score = standing.local_score if local else standing.published_score
        return standing.system not in complete, math.inf if score is None else -score

    standings = [
        Standing(name, names[name], own, beside_published(name), local.get(name), row_ids(name))
        for name, own in sorted(systems.items())
    ]
    standings.sort(key=order)
    return Suite(title, track, corpus, is_official, standings, list(pool), sorted(local))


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
