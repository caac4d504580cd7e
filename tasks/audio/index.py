"""Ties each clip to its audio's content and length, decoding a file only when it is new."""

import io
import os
import time
from pathlib import Path

import polars as pl

from ... import UserError
from ..._utils.checksums import read_intact, write_cache
from ..._utils.files import digest, stamp
from ..._utils.progress import progress
from ..._utils.threads import map_ahead, num_cores
from .. import audio
from ..manifest.tables import refuse
from . import SAMPLE_RATE
from .decoders import AudioError, absence

AUDIO_KEY = ("content", "start_sample", "end_sample")
"""The columns that identify a stretch of audio, wherever its file lies."""

BAD_AUDIO = "Some audio is missing or unreadable"
FIX_AUDIO = "Fix these files or delete their rows. Relative paths start at the manifest's folder."

# Annotations are rounded and codecs pad, so an `end` may overshoot the file by this much.
_END_TOLERANCE_SECONDS = 0.5
_SAVE_INTERVAL_SECONDS = 60
_SCHEMA = {"path": pl.String, "stamp": pl.String, "content": pl.String, "num_samples": pl.Int64}
# The stamp of each (path, content) that this process has indexed; hashed, as there are millions.
_indexed: dict[int, int] = {}


def index_audio(clips: pl.DataFrame, cache_dir: Path, hint: str = "") -> pl.DataFrame:
    """Add `AUDIO_KEY` and `seconds`, or list the clips whose audio cannot be used."""
    # Decoding a large corpus takes hours, so what is missing or empty is named first.
    paths = clips["path"].unique()
    bad = _with_faults(clips, {path: fault for path in paths if (fault := absence(path))})
    if bad.is_empty():
        clips, bad = sort_out_audio(clips, cache_dir)
    refuse(bad, BAD_AUDIO, FIX_AUDIO + hint, show="fault")
    return clips


def sort_out_audio(clips: pl.DataFrame, cache_dir: Path) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The clips with usable audio, as `index_audio` gives them, and the others with a `fault`."""
    files, faults = _inspect_files(clips["path"].unique().sort().to_list(), cache_dir)
    rows = files.select("path", "content", "stamp").iter_rows()
    _indexed.update((hash((path, content)), hash(then)) for path, content, then in rows)
    return _with_samples(clips, files), _with_faults(clips, faults)


def check_unchanged(path: str, content: str) -> None:
    """Call after reading, so that new audio is never stored or scored under the old key."""
    key = hash((path, content))
    if key in _indexed and (now := hash(_stamp(path))) != _indexed[key]:
        if audio.inspect(path).content != content:
            raise UserError(f"{path} was replaced while it was in use. Repeat the command.")
        _indexed[key] = now


def _with_faults(clips: pl.DataFrame, faults: dict[str, str]) -> pl.DataFrame:
    rows = [(path, f"{path}: {fault}") for path, fault in faults.items()]
    table = pl.DataFrame(rows, {"path": pl.String, "fault": pl.String}, orient="row")
    return clips.drop("fault", strict=False).join(table, on="path", maintain_order="left")


def _with_samples(clips: pl.DataFrame, files: pl.DataFrame) -> pl.DataFrame:
    start, end = ((pl.col(name) * SAMPLE_RATE).round().cast(pl.Int64) for name in ("start", "end"))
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
    return str(stamp(Path(path)))


def _inspect(path: str) -> audio.AudioInfo | AudioError:
    try:
        return audio.inspect(path)
    except AudioError as error:
        return error


def _inspect_files(paths: list[str], cache_dir: Path) -> tuple[pl.DataFrame, dict[str, str]]:
    index_path = cache_dir / "audio" / f"{digest(os.path.commonpath(paths))}.index"
    kept = read_intact(index_path)
    known = pl.read_parquet(kept) if kept else pl.DataFrame(schema=_SCHEMA)
    wanted = pl.DataFrame({"path": paths, "stamp": [_stamp(path) for path in paths]})
    new = wanted.join(known, on=["path", "stamp"], how="anti")
    rows, faults = [], {}

    def save() -> pl.DataFrame:
        merged = pl.concat([known, pl.DataFrame(rows, _SCHEMA, orient="row")])
        merged = merged.unique("path", keep="last")
        merged.write_parquet(buffer := io.BytesIO())
        write_cache(index_path, buffer.getvalue())
        return merged

    saved = time.monotonic()
    with progress("Checking audio", len(new)) as advance:
        outcomes = map_ahead(_inspect, new["path"], num_cores())
        for (path, now), outcome in zip(new.iter_rows(), outcomes, strict=True):
            if isinstance(outcome, AudioError):
                faults[path] = outcome.fault
            else:
                rows.append((path, now, *outcome))
            if time.monotonic() - saved > _SAVE_INTERVAL_SECONDS:
                save()
                saved = time.monotonic()
            advance(1)
    return wanted.join(save() if rows else known, on=["path", "stamp"]), faults
