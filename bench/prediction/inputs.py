"""From the files, folders and manifests that a user names to a table of clips."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

import polars as pl

from ... import UserError
from ..._utils.files import home, names_path
from ..._utils.progress import say
from ..._utils.wording import some
from ...tasks import audio
from ...tasks.audio.index import BAD_AUDIO, FAULT, damage_notes, index_each
from ...tasks.audio.paths import file_of
from ...tasks.manifest.clips import COLUMNS
from ...tasks.manifest.reader import read_unlabelled
from ...tasks.manifest.roles import Choices, parse_choices
from ..config.settings import Settings

NAME = "_name"
"""The column of each clip's path as it is shown: as typed, or else absolute."""
GIVEN_ID = "_id"

Sources = str | Path | Sequence[str | Path]
_TABLES = {".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx", ".xls"}
_SCHEMA = dict.fromkeys(COLUMNS, pl.String) | {"start": pl.Float64, "end": pl.Float64}


def as_paths(sources: Sources) -> list[Path]:
    typed = [sources] if isinstance(sources, str | Path) else list(sources)
    for source in (source for source in typed if not names_path(file_of(str(source)))):
        raise UserError(f"There is no file or folder {source}. Check the path.")
    if not typed:
        raise UserError("No audio was given. Name files, folders or manifests.")
    return [Path(source).expanduser() for source in typed]


def take_columns(keys: Settings) -> Choices:
    """Remove the `columns.ROLE` from some keys."""
    names = [key for key in keys if key.startswith("columns.")]
    return parse_choices({key.removeprefix("columns."): keys.pop(key) for key in names})


def list_clips(sources: Sequence[Path], columns: Choices) -> pl.DataFrame:
    """With a manifest's `COLUMNS` and others, `NAME` and `FAULT`. No audio is decoded."""
    if columns and not any(map(_is_manifest, sources)):
        raise UserError(f"columns.{min(columns)}= is not used without a manifest. Leave it out.")
    tables = []
    for is_manifest, own in groupby(sources, _is_manifest):
        if is_manifest:
            listed = (read_unlabelled(path, columns).drop("origin") for path in own)
            tables += [clips.with_columns(pl.col("path").alias(NAME)) for clips in listed]
        else:
            rows = [_row(*found) for source in own for found in _files(source)]
            tables.append(pl.DataFrame(rows, ["path", NAME, FAULT], orient="row"))
    empty = pl.DataFrame(schema=_SCHEMA | dict.fromkeys([NAME, FAULT], pl.String))
    return pl.concat([empty, *tables], how="diagonal_relaxed")


def indexed(clips: pl.DataFrame, keys: Settings) -> pl.DataFrame:
    """With each clip's span in samples, or its `FAULT`. Every clip has an `id` for messages."""
    found = index_each(clips, Path(keys.get("cache.dir") or home()).expanduser())
    for note in damage_notes(found):
        say(note)
    shown = {"id": pl.coalesce("id", NAME), GIVEN_ID: "id"}
    return found.with_columns(clips[FAULT].fill_null(found[FAULT]), **shown)


def readable(
    sources: Sequence[Path], keys: Settings, columns: Choices | None = None
) -> pl.DataFrame:
    """The indexed clips, of which none may be unusable."""
    clips = indexed(list_clips(sources, columns or {}), keys)
    if faults := [f"{name}: {fault}" for name, fault in clips[NAME, FAULT].drop_nulls().rows()]:
        raise UserError.listing(BAD_AUDIO, faults, "Fix them, or leave them out.")
    return clips


def _is_manifest(source: Path) -> bool:
    return source.suffix.lower() in _TABLES and not source.is_dir()


def _files(source: Path) -> list[tuple[Path, str | None]]:
    """Each with its fault, if listing it has shown one."""
    if not source.is_dir():
        return [(source, None)]
    found, others = [], Counter[str]()
    for path, fault in _walk(source):
        if fault or path.suffix.lower() in audio.SUFFIXES:
            found.append((path, fault))
        else:
            others[path.suffix.lower() or "no suffix"] += 1
    if not found:
        raise UserError(f"{source} holds no audio files. Name the files, or another folder.")
    if others:
        kinds = some([suffix for suffix, _ in others.most_common()], 8)
        say(f"{others.total():,} file(s) in {source} are not taken for audio: {kinds}.")
    return sorted(found, key=lambda pair: pair[0])


def _walk(top: Path) -> Iterator[tuple[Path, str | None]]:
    """Hidden files include the `._song.wav` companions that macOS leaves on other disks."""
    errors: list[OSError] = []
    visited = set()
    for folder, subfolders, files in os.walk(top, onerror=errors.append, followlinks=True):
        is_new = (real := os.path.realpath(folder)) not in visited
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if is_new and name[0] != ".")
        yield from ((Path(folder, name), None) for name in files if is_new and name[0] != ".")
    yield from ((Path(e.filename), f"it cannot be listed ({e.strerror})") for e in errors)


def _row(path: Path, fault: str | None) -> tuple[str, str, str | None]:
    whole, name = (
        os.fsencode(p).decode(errors="backslashreplace") for p in (path.absolute(), path)
    )
    return whole, name, fault if whole == str(path.absolute()) else "its name is not UTF-8 text"
