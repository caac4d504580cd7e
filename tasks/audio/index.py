"""Adds each clip's audio fingerprint and span in samples, decoding a file only when it is new."""

import functools
import time
from collections.abc import Sequence
from pathlib import Path

import polars as pl

from ... import UserError
from ..._utils.files import stamp
from ..._utils.progress import progress
from ..._utils.threads import map_ahead, map_in_processes, num_cores
from ..._utils.wording import some
from .. import audio
from ..manifest.tables import refuse
from . import SAMPLE_RATE, cache
from .errors import AudioError
from .paths import file_of, missing_or_empty
from .sketch import Sketch

AUDIO_KEY = ("content", "start_sample", "end_sample")
"""The columns that identify a stretch of audio, wherever its file lies."""

LOST = "_lost_seconds"
"""The column of how much of a clip's file is too damaged to decode."""

BAD_AUDIO = "Some audio is missing or unreadable"
FIX_AUDIO = "Fix these files or delete their rows. Relative paths start at the manifest's folder."

# Annotations are rounded and codecs pad, so an `end` may overshoot the file by this much.
_END_TOLERANCE_SECONDS = 0.5
_SAVE_INTERVAL_SECONDS = 30
_FILES_FOR_PROCESSES = 1000  # fewer are done before the processes would have started
_SCHEMA = {"path": pl.String, "content": pl.String, "num_samples": pl.Int64, LOST: pl.Float64}
# The stamp of each (path, content) that this process has indexed; hashed, as there are millions.
_indexed: dict[int, int] = {}


def index_audio(clips: pl.DataFrame, cache_dir: Path, hint: str = "") -> pl.DataFrame:
    """Add the columns of `AUDIO_KEY`, `seconds` and `LOST`. Raises if any audio is unusable."""
    # Decoding a large corpus takes hours, so what is missing or empty is named first.
    paths = clips["path"].unique()
    bad = _with_faults(clips, {path: fault for path in paths if (fault := missing_or_empty(path))})
    if bad.is_empty():
        clips, bad = index_usable_audio(clips, cache_dir)
    refuse(bad, BAD_AUDIO, FIX_AUDIO + hint, show="fault")
    return clips


def index_usable_audio(clips: pl.DataFrame, cache_dir: Path) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Like `index_audio`, but returns the unusable clips second, with a `fault` column."""
    paths = clips["path"].unique().sort().to_list()
    stamps = [stamp(file_of(path)) for path in paths]
    keys = list(cache.file_keys(paths, stamps))
    infos, errors = _inspect_files(dict(zip(keys, paths, strict=True)), cache_dir)
    rows, faults = [], {}
    for path, file_stamp, key in zip(paths, stamps, keys, strict=True):
        if info := infos.get(key):
            rows.append((path, info.content, info.num_samples, info.lost_seconds))
            _indexed[hash((path, info.content))] = hash(file_stamp)
        else:
            faults[path] = errors[key]
    files = pl.DataFrame(rows, _SCHEMA, orient="row")
    return _with_sample_spans(clips, files), _with_faults(clips, faults)


def damage_notes(clips: pl.DataFrame) -> list[str]:
    """A sentence on the time that decoding lost in these indexed clips' files, if there is any."""
    damaged = clips.filter(pl.col(LOST) > 0).unique("path").sort("path")["path", LOST].rows()
    names = [f"{Path(path).name} ({seconds:.2f} s)" for path, seconds in damaged]
    return [f"Damage cost {len(names):,} file(s) some audio: {some(names, 3)}."] if names else []


def sketches(paths: Sequence[str], cache_dir: Path) -> dict[str, Sketch]:
    """Of files that have been indexed. One that the cache has lost is made again."""
    keys = list(cache.file_keys(paths, [stamp(file_of(path)) for path in paths]))
    places, inspect = cache.sketch_places(cache_dir, keys), functools.cache(audio.inspect)

    def sketch(path: str, key: str) -> Sketch:
        size, place = places.get(key) or (inspect(path).num_samples, None)
        return Sketch(
            size, lambda: (place and cache.read_sketch(cache_dir, place)) or inspect(path).sketch
        )

    return {path: sketch(path, key) for path, key in zip(paths, keys, strict=True)}


def check_unchanged(path: str, content: str) -> None:
    """Raise if a file has other audio than when it was indexed. Call it after reading."""
    key = hash((path, content))
    if key in _indexed and (now := hash(stamp(file_of(path)))) != _indexed[key]:
        if audio.inspect(path).content != content:
            raise UserError(f"{path} was replaced while it was in use. Repeat the command.")
        _indexed[key] = now


def _with_faults(clips: pl.DataFrame, faults: dict[str, str]) -> pl.DataFrame:
    rows = [(path, f"{path}: {fault}") for path, fault in faults.items()]
    table = pl.DataFrame(rows, {"path": pl.String, "fault": pl.String}, orient="row")
    return clips.drop("fault", strict=False).join(table, on="path", maintain_order="left")


def _with_sample_spans(clips: pl.DataFrame, files: pl.DataFrame) -> pl.DataFrame:
    start, end = ((pl.col(name) * SAMPLE_RATE).round().cast(pl.Int64) for name in ("start", "end"))
    clips = clips.join(files, on="path", maintain_order="left").with_columns(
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


def _inspect_files(
    paths: dict[str, str], cache_dir: Path
) -> tuple[dict[str, audio.AudioInfo], dict[str, str]]:
    """The usable files' fingerprints and lengths, and the others' faults, all by cache key."""
    infos, errors = cache.load(cache_dir, paths), {}
    new = {key: path for key, path in paths.items() if key not in infos}
    unsaved, saved_at = {}, time.monotonic()
    if len(new) >= _FILES_FOR_PROCESSES and num_cores() > 1:
        outcomes = map_in_processes(audio.info_or_error, list(new.values()))
    else:
        outcomes = map_ahead(audio.info_or_error, new.values(), num_cores())
    with progress("Checking audio", len(new)) as advance:
        for key, outcome in zip(new, outcomes, strict=True):
            if isinstance(outcome, AudioError):
                errors[key] = outcome.fault
            else:
                infos[key], unsaved[key] = outcome._replace(sketch=b""), outcome
            if time.monotonic() - saved_at > _SAVE_INTERVAL_SECONDS:
                cache.save(cache_dir, unsaved)
                unsaved, saved_at = {}, time.monotonic()
            advance(1)
    cache.save(cache_dir, unsaved)
    return infos, errors
