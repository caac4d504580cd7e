"""Ties each clip to its audio's content and length, decoding a file only when it is new."""

import os
import time
from pathlib import Path

import polars as pl

from . import audio
from .audio import SAMPLE_RATE, AudioError
from .files import atomic, digest
from .manifest import refuse
from .progress import progress
from .threads import map_ahead, num_cores

AUDIO_KEY = ("content", "start_sample", "end_sample")
"""The columns that identify a stretch of audio, wherever its file lies."""

# Annotations are rounded and codecs pad, so an `end` may overshoot the file by this much.
_END_TOLERANCE_SECONDS = 0.5
_SAVE_INTERVAL_SECONDS = 60
_SCHEMA = {"path": pl.String, "stamp": pl.String, "content": pl.String, "num_samples": pl.Int64}


def index_audio(clips: pl.DataFrame, cache_dir: Path) -> pl.DataFrame:
    """Add `AUDIO_KEY` and `seconds`, or list every clip whose audio cannot be used."""
    files, faults = _inspect_files(clips["path"].unique().sort().to_list(), cache_dir)
    refuse(
        clips.filter(pl.col("path").is_in(list(faults))).with_columns(
            fault=pl.col("path").replace({path: f"{path}: {why}" for path, why in faults.items()})
        ),
        "Some audio is missing or unreadable",
        "Fix these files or delete their rows. Relative paths start at the manifest's folder.",
        show="fault",
    )
    start, end = (
        (pl.col(name) * SAMPLE_RATE).clip(upper_bound=2**62).round().cast(pl.Int64)
        for name in ("start", "end")
    )
    clips = clips.join(files.drop("stamp"), on="path", maintain_order="left").with_columns(
        start_sample=start.fill_null(0), end_sample=pl.min_horizontal(end, "num_samples")
    )
    overshoots = end > pl.col("num_samples") + _END_TOLERANCE_SECONDS * SAMPLE_RATE
    num_samples = pl.col("end_sample") - pl.col("start_sample")
    refuse(
        clips.filter(overshoots | (num_samples <= 0)).with_columns(
            fault=pl.format("the file lasts {} s", (pl.col("num_samples") / SAMPLE_RATE).round(2))
        ),
        "These spans lie outside their files",
        "Give 'start' and 'end' in seconds.",
        show="fault",
    )
    return clips.drop("num_samples").with_columns(seconds=num_samples / SAMPLE_RATE)


def _stamp(path: str) -> str:
    """Changes whenever the file does: ctime also moves when a copy restores the old mtime."""
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return "missing"
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def _inspect(path: str) -> audio.AudioInfo | AudioError:
    try:
        return audio.inspect(path)
    except AudioError as error:
        return error


def _inspect_files(paths: list[str], cache_dir: Path) -> tuple[pl.DataFrame, dict[str, str]]:
    index_path = cache_dir / "audio" / f"{digest(os.path.commonpath(paths))}.parquet"
    try:
        known = pl.read_parquet(index_path, glob=False)
    except (FileNotFoundError, pl.exceptions.PolarsError):
        known = pl.DataFrame(schema=_SCHEMA)
    wanted = pl.DataFrame({"path": paths, "stamp": [_stamp(path) for path in paths]})
    new = wanted.join(known, on=["path", "stamp"], how="anti")
    rows, faults = [], {}

    def save() -> pl.DataFrame:
        merged = pl.concat([known, pl.DataFrame(rows, _SCHEMA, orient="row")])
        merged = merged.unique("path", keep="last")
        with atomic(index_path) as scratch:
            merged.write_parquet(scratch)
        return merged

    saved = time.monotonic()
    with progress("Checking audio", len(new)) as advance:
        outcomes = map_ahead(_inspect, new["path"], num_cores())
        for (path, stamp), outcome in zip(new.iter_rows(), outcomes, strict=True):
            if isinstance(outcome, AudioError):
                faults[path] = outcome.fault
            else:
                rows.append((path, stamp, *outcome))
            if time.monotonic() - saved > _SAVE_INTERVAL_SECONDS:
                save()
                saved = time.monotonic()
            advance(1)
    return wanted.join(save() if rows else known, on=["path", "stamp"]), faults
