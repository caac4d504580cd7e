"""Checks the splits for shared speakers, sources that reveal the language, and leaked audio."""

from itertools import combinations
from typing import Any

import polars as pl

from .. import audio
from ..audio import SAMPLE_RATE
from ..manifest.tables import refuse

# Neighbouring spans touch, and their times are rounded.
_MIN_OVERLAP_SAMPLES = SAMPLE_RATE // 20


def audit(clips: pl.DataFrame, official_splits: set[str]) -> dict[str, Any]:
    sizes = clips.group_by("split", "language").agg(
        clips=pl.len(),
        minutes=(pl.sum("seconds") / 60).round(2),
        speakers=pl.col("speaker").drop_nulls().n_unique(),
    )
    speakers = {
        split: set(names.drop_nulls())
        for (split,), table in clips.partition_by("split", as_dict=True).items()
        for names in [table["speaker"]]
    }
    shared = [
        {"splits": [one, other], "speakers": len(both), "examples": sorted(both)[:5]}
        for one, other in combinations(sorted(speakers), 2)
        if (both := speakers[one] & speakers[other])
    ]
    return {
        "sizes": sizes.sort("split", "language").to_dicts(),
        "shared_speakers": shared,
        "source_predicts_language": _source_accuracy(clips),
        "overlapping_train": _check_overlaps(clips, official_splits),
    }


def _source_accuracy(clips: pl.DataFrame) -> dict[str, dict[str, float]]:
    """Per split, the accuracy of guessing the language from the source, and that of chance."""
    train = clips.filter(split="train")
    if train.is_empty() or clips["source"].is_null().all():
        return {}
    commonest = pl.col("language").mode().sort().first()
    overall = train.select(commonest).item()
    guesses = train.group_by("source").agg(_guess=commonest)
    scores = (
        clips.join(guesses, on="source", how="left")
        .group_by("split")
        .agg(
            accuracy=(pl.col("_guess").fill_null(overall) == pl.col("language")).mean(),
            chance=(pl.col("language") == overall).mean(),
        )
    )
    return {row.pop("split"): row for row in scores.sort("split").to_dicts()}


def _check_overlaps(clips: pl.DataFrame, official_splits: set[str]) -> dict[str, int]:
    """Count the dev clips that repeat audio of train, and the test clips that repeat either.

    A user's test split may have none.
    """
    train, dev = clips.filter(split="train"), clips.filter(split="dev")
    tests = clips.filter(~pl.col("split").is_in(["train", "dev"]))
    leaks = pl.concat([_overlapping(dev, train), _overlapping(tests, pl.concat([train, dev]))])
    spans = leaks.select("path", "first", "last").iter_rows()
    is_audible = [not audio.is_silent(*span) for span in spans]
    leaks = leaks.filter(pl.Series(is_audible, dtype=pl.Boolean))
    refuse(
        leaks.filter(~pl.col("split").is_in([*official_splits, "dev"])),
        "These test clips repeat audio that is in train or dev",
        "Remove one copy of each, or keep the whole recording in one split.",
        show="duplicate_of",
    )
    return dict(leaks.group_by("split").len().sort("split").iter_rows())


def _overlapping(clips: pl.DataFrame, seen: pl.DataFrame) -> pl.DataFrame:
    """For each clip, the seen span that starts before its end and reaches furthest into it."""
    furthest_end = pl.col("end_sample").cum_max().over("content")
    spans = (
        seen.sort("start_sample")
        # What remains ends later the later it starts, so the last to start reaches furthest.
        .filter(pl.col("end_sample") == furthest_end)
        .select(
            "content",
            seen_start="start_sample",
            seen_end="end_sample",
            duplicate_of=pl.format("the same audio as {}", "origin"),
        )
    )
    margin = ((pl.col("end_sample") - pl.col("start_sample")) // 2).clip(1, _MIN_OVERLAP_SAMPLES)
    return (
        clips.select(
            "origin", "split", "path", "content", "start_sample", "end_sample", margin=margin
        )
        .with_columns(latest=pl.col("end_sample") - pl.col("margin"))
        .sort("latest")
        .join_asof(
            spans, left_on="latest", right_on="seen_start", by="content", check_sortedness=False
        )
        .filter(pl.col("seen_end") >= pl.col("start_sample") + pl.col("margin"))
        .with_columns(
            first=pl.max_horizontal("start_sample", "seen_start"),
            last=pl.min_horizontal("end_sample", "seen_end"),
        )
    )
