"""Adds each clip's audio fingerprint and span in samples, decoding a file only when it is new."""

import functools
from collections.abc import Sequence
from pathlib import Path

import polars as pl

from ..._utils.files import stamp
from ..._utils.wording import some
from .. import audio
from ..manifest.tables import refuse
from . import SAMPLE_RATE, cache
from .errors import ReplacedError
from .inspecting import NewFile, inspect_files
from .paths import file_of
from .sketch import Sketch
from .versions import Version, versions

AUDIO_KEY = ("content", "start_sample", "end_sample")
"""The columns that identify a stretch of audio, wherever its file lies."""

LOST = "_lost_seconds"
"""The column of how much of a clip's file is too damaged to decode."""

FAULT = "_fault"
"""The column of why a clip cannot be used."""

BAD_AUDIO = "Some audio is missing or unreadable"
FIX_AUDIO = "Fix these files or delete their rows. Relative paths start at the manifest's folder."

# Annotations are rounded and codecs pad, so an `end` may overshoot the file by this much.
_END_TOLERANCE_SECONDS = 0.5
_SCHEMA = {"path": pl.String, "content": pl.String, "num_samples": pl.Int64, LOST: pl.Float64}
# What this process has indexed: the stamp of each (path, content), and the cache key of each path.
# They are hashed, as there are millions.
_indexed: dict[int, int] = {}
_keys: dict[int, bytes] = {}


def index_audio(clips: pl.DataFrame, cache_dir: Path, hint: str = "") -> pl.DataFrame:
    """Add the columns of `AUDIO_KEY`, `seconds` and `LOST`. Raises if any audio is unusable."""
    files, faults = _present_files(clips)
    if not faults:  # decoding a large corpus takes hours, so what is missing or empty comes first
        table, faults = _index_files(files, cache_dir)
        if not faults:
            return _with_sample_spans(clips, table)
    refuse(_with_faults(clips, faults), BAD_AUDIO, FIX_AUDIO + hint, show="fault")
    return clips


def index_usable_audio(clips: pl.DataFrame, cache_dir: Path) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Like `index_audio`, but returns the unusable clips second, with a `fault` column."""
    files, absent = _present_files(clips)
    table, faults = _index_files(files, cache_dir)
    return _with_sample_spans(clips, table), _with_faults(clips, absent | faults)


def index_each(clips: pl.DataFrame, cache_dir: Path) -> pl.DataFrame:
    """Like `index_audio`, but keeps every clip. The unusable ones have a `FAULT`."""
    files, absent = _present_files(clips)
    table, faults = _index_files(files, cache_dir)
    clips = _spanned(clips.join(table, on="path", how="left", maintain_order="left"))
    of_file = pl.col("path").replace_strict(absent | faults, default=None, return_dtype=pl.String)
    of_span = pl.format("its span lies outside it: {}", FAULT)
    return clips.with_columns(pl.coalesce(of_file, of_span).alias(FAULT))


def provisionally_indexed(clips: pl.DataFrame) -> pl.DataFrame:
    """The columns of `index_audio`, as if every file were unique and every clip lasted a second."""
    start = pl.col("start").fill_null(0).mul(SAMPLE_RATE).cast(pl.Int64)
    spans = {"start_sample": start, "end_sample": start + SAMPLE_RATE}
    return clips.with_columns(content="path", **{LOST: 0.0}, **spans, seconds=1.0)


def damage_notes(clips: pl.DataFrame) -> list[str]:
    """A sentence on the time that decoding lost in these indexed clips' files, if there is any."""
    damaged = clips.filter(pl.col(LOST) > 0).unique("path").sort("path")["path", LOST].rows()
    names = [f"{Path(path).name} ({seconds:.2f} s)" for path, seconds in damaged]
    return [f"Damage cost {len(names):,} file(s) some audio: {some(names, 3)}."] if names else []


def sketches(paths: Sequence[str], cache_dir: Path) -> dict[str, Sketch]:
    """Of files that have been indexed. One that the cache has lost is made again."""
    keys = [_keys.get(hash(path), b"").hex() or next(versions([path])).key for path in paths]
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
            raise ReplacedError(path)
        _indexed[key] = now


def _present_files(clips: pl.DataFrame) -> tuple[dict[str, Version], dict[str, str]]:
    """By path: the files that hold something, and the others' faults."""
    paths, files, faults = clips["path"].unique().sort().to_list(), {}, {}
    for path, version in zip(paths, versions(paths), strict=True):
        if version.fault:
            faults[path] = version.fault
        else:
            files[path] = version
    return files, faults


def _index_files(files: dict[str, Version], cache_dir: Path) -> tuple[pl.DataFrame, dict[str, str]]:
    """A row for each usable file, and the others' faults by path."""
    infos = cache.load(cache_dir, (version.key for version in files.values()))
    new = {v.key: NewFile(path, v.num_bytes) for path, v in files.items() if v.key not in infos}
    decoded, errors = inspect_files(new, cache_dir)
    infos |= decoded
    rows, faults = [], {}
    for path, version in files.items():
        if info := infos.get(version.key):
            rows.append((path, info.content, info.num_samples, info.lost_seconds))
            _indexed[hash((path, info.content))] = version.stamp_hash
            _keys[hash(path)] = bytes.fromhex(version.key)
        else:
            faults[path] = errors[version.key]
    return pl.DataFrame(rows, _SCHEMA, orient="row"), faults


def _with_faults(clips: pl.DataFrame, faults: dict[str, str]) -> pl.DataFrame:
    rows = [(path, f"{path}: {fault}") for path, fault in faults.items()]
    table = pl.DataFrame(rows, {"path": pl.String, "fault": pl.String}, orient="row")
    return clips.drop("fault", strict=False).join(table, on="path", maintain_order="left")


def _with_sample_spans(clips: pl.DataFrame, files: pl.DataFrame) -> pl.DataFrame:
    spanned = _spanned(clips.join(files, on="path", maintain_order="left"))
    hint = "Give 'start' and 'end' in seconds."
    refuse(spanned.drop_nulls(FAULT), "These spans lie outside their files", hint, FAULT)
    return spanned.drop(FAULT)


def _spanned(clips: pl.DataFrame) -> pl.DataFrame:
    """From the files' `num_samples` to the clips' spans, and the `FAULT` of those outside."""
    start, end = ((pl.col(name) * SAMPLE_RATE).round().cast(pl.Int64) for name in ("start", "end"))
    clips = clips.with_columns(
        start_sample=start.fill_null(0), end_sample=pl.min_horizontal(end, "num_samples")
    )
    overshoots = end > pl.col("num_samples") + _END_TOLERANCE_SECONDS * SAMPLE_RATE
    num_samples = pl.col("end_sample") - pl.col("start_sample")
    lasts = pl.format("the file lasts {} s", (pl.col("num_samples") / SAMPLE_RATE).round(2))
    return clips.with_columns(
        pl.when(overshoots | (num_samples <= 0)).then(lasts).alias(FAULT),
        seconds=num_samples / SAMPLE_RATE,
    ).drop("num_samples")
