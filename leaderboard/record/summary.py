"""What the site needs of a split, worked out when a run finishes so that it reads no scores."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NotRequired, TypedDict

import numpy as np
import polars as pl
import xxhash

from ...tasks.metrics import detection, jackknife
from ...tasks.metrics.lyrics import PEAK_MEMORY
from ...tasks.metrics.scores import PAIRED_BY, Scores
from .breakdowns import ACCURACY, Breakdown, Measure, breakdowns, goodness, measures_of

SUMMARY_VERSION = 3
"""A stored summary of any other version is stale, and is worked out again from the scores."""
GROUP_NAME, GROUP_CLIPS = "group name", "group clips"

NUM_ERRORS = 10
_MAX_SONGS = 500
_MAX_SOURCES = 200
_MAX_TEXT_CHARACTERS = 300
_OF_EVERY_CLIP = ("id", "language", "seconds", "path", "audio_key")


class Pair(TypedDict):
    languages: list[str]
    actual: float
    minimum: float


class Mistake(TypedDict):
    """A clip that went wrong; of a lyrics task, any song. It has the fields that its task gives."""

    id: str
    language: str
    seconds: float
    path: str
    audio_key: str
    means: dict[str, float]
    """Its value of each measure but accuracy."""
    predicted: NotRequired[str | None]
    confidence: NotRequired[float]
    reference: NotRequired[str]
    hypothesis: NotRequired[str]
    fits: NotRequired[bool | None]
    """Of a song: whether its lyrics seem to be what is sung, if that could be told."""


class Summary(TypedDict):
    clips: int
    languages: int
    unit: str
    groups: int
    too_few: str | None
    grouping: str
    """A fingerprint of the clips and their groups; runs that share it can be paired."""
    sources: list[str]
    breakdowns: list[Breakdown]
    pairs: list[Pair]
    mistakes: list[Mistake]
    """From the worst."""


def summarise_split(scores: Scores, metrics: Collection[str]) -> tuple[Summary, pl.DataFrame]:
    """The summary, and for each group its name, its size and what `metrics` come to without it."""
    # In an order that is the same for every run.
    scores = replace(scores, table=scores.table.sort(*PAIRED_BY, "id")).closed_set()
    table, groups = scores.table, scores.groups()
    grouping = xxhash.xxh3_64(groups.index.astype("<i8").tobytes())
    grouping.update("\n".join(table["audio_key"]).encode())
    summary = Summary(
        clips=len(table),
        languages=table["language"].n_unique(),
        unit=groups.unit,
        groups=len(groups.names),
        too_few=groups.too_few,
        grouping=grouping.hexdigest(),
        sources=table["source"].drop_nulls().unique().sort().head(_MAX_SOURCES).to_list(),
        breakdowns=[],
        pairs=[],
        mistakes=[],
    )
    if table.is_empty():
        return summary, pl.DataFrame()
    if measures := measures_of(scores, metrics):
        summary["breakdowns"] = breakdowns(scores, measures)
        summary["mistakes"] = _mistakes(scores, measures)
    if scores.log_probabilities is not None:
        summary["pairs"] = [
            Pair(languages=[scores.languages[i], scores.languages[j]], actual=cost, minimum=least)
            for i, j, cost, least in detection.pair_costs(scores.truth, scores.log_likelihoods)
        ]
    jackknives = {metric: jackknife(metric, scores, groups.index) for metric in metrics}
    left_out = {name: found[1] for name, found in jackknives.items() if found}
    return summary, pl.DataFrame({GROUP_NAME: groups.names, GROUP_CLIPS: groups.sizes, **left_out})


def _mistakes(scores: Scores, measures: Sequence[Measure]) -> list[Mistake]:
    """The most confident errors; without probabilities, the worst by the first measure."""
    table, first, are_songs = scores.table, measures[0], PEAK_MEMORY.applies(scores)
    columns = [*_OF_EVERY_CLIP, *["predicted"] * scores.classifies, *["fits"] * are_songs]
    clips = table.select(columns).with_row_index("row")
    if scores.has("too_long", "cer_weight"):
        clips = clips.hstack(table.select(_cut("reference"), _cut("hypothesis")))
    badness = -goodness(first.name, first.values)
    is_listed = ~scores.correct if first.name == ACCURACY else (first.values != 0) | are_songs
    if first.name == ACCURACY and scores.log_probabilities is not None:
        badness = np.exp(scores.logp.max(axis=1))
        clips = clips.with_columns(confidence=badness)
        is_listed &= scores.predicted >= 0  # an answer outside the languages has no probability
    order = np.lexsort((-table["seconds"].to_numpy(), -badness))
    worst = clips[order[is_listed[order]][: _MAX_SONGS if are_songs else NUM_ERRORS]]
    return [
        Mistake(
            **clip, means={m.name: float(m.values[row]) for m in measures if m.name != ACCURACY}
        )
        for row, clip in zip(worst["row"], worst.drop("row").iter_rows(named=True), strict=True)
    ]


def _cut(column: str) -> pl.Expr:
    text = pl.col(column)
    is_long = text.str.len_chars() > _MAX_TEXT_CHARACTERS
    return pl.when(is_long).then(text.str.head(_MAX_TEXT_CHARACTERS) + "…").otherwise(text)
