"""Which dev clips repeat sound of train, and which test clips repeat sound of either."""

import io
from pathlib import Path
from typing import NamedTuple

import polars as pl

from .. import audio
from ..audio import SAMPLE_RATE, sound
from ..audio.cache import remembered
from ..audio.copies import File, find_copies
from ..audio.index import sketches
from ..audio.paths import CHANNEL_MARK

# Neighbouring spans touch, and their times are rounded.
_MIN_OVERLAP_SAMPLES = SAMPLE_RATE // 20
# Less than this much of a clip, or of its original, may be no more than a jingle.
_COPIED_SHARE, _COPIED_SAMPLES = 0.4, 30 * SAMPLE_RATE
_STAGE = pl.col("split").replace_strict({"train": 0, "dev": 1}, default=2).alias("stage")
_COPIES = {"content": pl.String, "seen": pl.String} | dict.fromkeys(
    ["first", "last", "shift", "file_samples", "seen_samples"], pl.Int64
)


class Leaks(NamedTuple):
    repeats: pl.DataFrame
    """Clips with their `origin`, `split` and `content`, and the `seen` content that they repeat."""
    heard: pl.DataFrame
    """The clips, but for those of train, whose recording is in train too, or a copy of it."""


def find_leaks(clips: pl.DataFrame, cache_dir: Path) -> Leaks:
    """`clips` are indexed, and have their splits."""
    spans = ("origin", "split", "path", "content", "start_sample", "end_sample")
    clips = clips.select(*spans, _STAGE).with_row_index("row")
    copies = _copies(clips, cache_dir)
    found = [
        _overlapping(_in_seen_files(clips.filter(stage=stage), copies), seen)
        for stage in (1, 2)
        for seen in [clips.filter(pl.col("stage") < stage)]
    ]
    repeats = pl.concat(found).sort("row", "seen").unique("row", keep="first", maintain_order=True)
    overlaps = repeats.select("content", "seen", "path", "first", "last").iter_rows()
    is_blank = pl.Series(
        [a == b and _is_blank(*span) for a, b, *span in overlaps], dtype=pl.Boolean
    )
    all_blank = repeats.filter(is_blank, pl.col("last") - pl.col("first") == pl.col("num_samples"))

    trained = clips.filter(stage=0)["content"].unique()
    shorter = pl.min_horizontal("file_samples", "seen_samples")
    shared = (pl.col("last") - pl.col("first")).sum().over("content", "seen")
    alike = copies.filter(shared >= _enough(shorter))["content", "seen"]
    pairs = pl.concat([alike, channels_of_one_file(clips)])
    alike = pairs.filter(pl.col("seen").is_in(trained.implode()))["content"]
    is_heard = pl.col("content").is_in(pl.concat([trained, alike]).implode())
    heard = clips.filter(is_heard, pl.col("stage") > 0).join(all_blank, on="row", how="anti")
    return Leaks(repeats.filter(~is_blank), heard)


def channels_of_one_file(clips: pl.DataFrame) -> pl.DataFrame:
    """The pairs of a `content` and a `seen` one that are two sides of a call, or the like."""
    if not clips["path"].str.contains(CHANNEL_MARK, literal=True).any():
        return clips.select("content", seen="content").clear()
    files = clips.select("content", file=pl.col("path").str.split(CHANNEL_MARK).list[0]).unique()
    pairs = files.join(files.rename({"content": "seen"}), on="file")
    return pairs.filter(pl.col("content") != pl.col("seen")).drop("file")


def _enough(num_samples: pl.Expr) -> pl.Expr:
    return (_COPIED_SHARE * num_samples).clip(0, _COPIED_SAMPLES)


def _copies(clips: pl.DataFrame, cache_dir: Path) -> pl.DataFrame:
    """The files that hold sound of another file, which is in an earlier split."""
    files = clips.group_by("content").agg(pl.min("path"), low=pl.min("stage"), high=pl.max("stage"))
    files = files.sort("content")

    def search() -> bytes:
        sketch_of, content_of = (
            sketches(files["path"].to_list(), cache_dir),
            dict(files["path", "content"].rows()),
        )

        def among(rows: pl.DataFrame) -> list[File]:
            return [File(path, sketch_of[path], stage) for path, stage in rows.iter_rows()]

        later, earlier = files.filter(pl.col("high") > 0), files.filter(pl.col("low") < 2)
        rows = [
            (
                content_of[path],
                content_of[original],
                *span,
                *(sketch_of[p].num_samples for p in (path, original)),
            )
            for path, original, *span in find_copies(
                among(later["path", "high"]), among(earlier["path", "low"])
            )
        ]
        return pl.DataFrame(rows, _COPIES, orient="row").write_csv().encode()

    found = remembered("copies", files.drop("path"), cache_dir, search)
    return pl.read_csv(io.BytesIO(found), schema=_COPIES)


def _in_seen_files(clips: pl.DataFrame, copies: pl.DataFrame) -> pl.DataFrame:
    """Each clip as a span of its own file, and of each `seen` file that it is a copy of."""

    def by_minute(table: pl.DataFrame, start: str, end: str) -> pl.DataFrame:
        first, last = (pl.col(name) // (60 * SAMPLE_RATE) for name in (start, end))
        return table.with_columns(minute=pl.int_ranges(first, last + 1)).explode("minute")

    clips = clips.with_columns(num_samples=pl.col("end_sample") - pl.col("start_sample"))
    start = pl.max_horizontal("start_sample", "first")
    end = pl.min_horizontal("end_sample", "last")
    enough = _enough(pl.min_horizontal("num_samples", "seen_samples"))
    copied = (
        by_minute(clips.join(copies, on="content", how="semi"), "start_sample", "end_sample")
        .join(by_minute(copies, "first", "last"), on=["content", "minute"])
        .filter(end > start)
        .unique(["row", "seen", "shift"])
        .filter((end - start).sum().over("row", "seen") >= enough)
        .with_columns(start_sample=start + pl.col("shift"), end_sample=end + pl.col("shift"))
    )
    own = clips.with_columns(seen="content")
    return pl.concat([own, copied.select(own.columns)])


def _overlapping(clips: pl.DataFrame, seen: pl.DataFrame) -> pl.DataFrame:
    """For each clip, the seen span that starts before its end and reaches furthest into it."""
    furthest_end = pl.col("end_sample").cum_max().over("content")
    spans = (
        seen.sort("start_sample")
        # What remains ends later the later it starts, so the last to start reaches furthest.
        .filter(pl.col("end_sample") == furthest_end)
        .select(
            seen="content",
            seen_start="start_sample",
            seen_end="end_sample",
            duplicate_of=pl.format("the same audio as {}", "origin"),
        )
    )
    margin = ((pl.col("end_sample") - pl.col("start_sample")) // 2).clip(1, _MIN_OVERLAP_SAMPLES)
    return (
        clips.with_columns(margin=margin, latest=pl.col("end_sample") - margin)
        .sort("latest")
        .join_asof(
            spans, left_on="latest", right_on="seen_start", by="seen", check_sortedness=False
        )
        .filter(pl.col("seen_end") >= pl.col("start_sample") + pl.col("margin"))
        .with_columns(
            first=pl.max_horizontal("start_sample", "seen_start"),
            last=pl.min_horizontal("end_sample", "seen_end"),
        )
    )


def _is_blank(path: str, start_sample: int, end_sample: int) -> bool:
    """Silence and tones are the same wherever they are made."""
    return all(map(sound.is_blank, audio.pieces(path, start_sample, end_sample)))
