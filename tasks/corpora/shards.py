"""The samples of WebDataset shards: tar files in which `a.wav` lies beside its labels."""

import json
import re
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

import pyarrow as pa

from ... import UserError
from .. import audio
from .common import files_under
from .output import write_once

SUFFIX = re.compile(r"([-_.]?\d+(-of-\d+)?)?\.(tar|tar\.gz|tgz)$")
"""With the shard's number."""

_COLUMNS = {"txt": "text", "lab": "text", "cls": "label"}
_MAX_FIELD_BYTES = 1 << 20


def shard_files(source: Path) -> list[Path]:
    suffixes = frozenset({".tar", ".gz", ".tgz"})
    found = [str(source)] if source.is_file() else files_under(source, suffixes)
    return sorted(Path(path) for path in found if SUFFIX.search(path))


def is_shard(path: Path) -> bool:
    """Whether its first sample is audio with more than a transcript, unlike a plain archive's."""
    with suppress(UserError):
        for sound, fields in _samples(path):
            return sound is not None and bool(fields.keys() - {"id", "text"})
    return False


def shard_table(path: Path, files: Path) -> pa.Table:
    """A row of text for each sample, with its audio written out."""
    rows = []
    for sound, fields in _samples(path):
        written = sound and str(write_once(files / "audio", *sound))
        rows.append(fields | {"audio": {"bytes": None, "path": written}})
    names = dict.fromkeys(name for row in rows for name in row if name != "audio")
    stored = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    schema = pa.schema({**dict.fromkeys(names, pa.string()), "audio": stored})
    return pa.Table.from_pylist(rows, schema)


def _samples(path: Path) -> Iterator[tuple[tuple[bytes, str] | None, dict[str, Any]]]:
    """Each sample's audio with its suffix, and its other fields."""
    for key, members in groupby(_members(path), key=lambda member: member[0]):
        sounds, fields = [], {}
        for _, field, content in members:
            if (suffix := f".{field.rpartition('.')[2]}".lower()) in audio.SUFFIXES:
                sounds.append((content, suffix))
            elif len(content) <= _MAX_FIELD_BYTES:
                fields |= _cells(field, content, f"{path}: {key}.{field}")
        if len(sounds) > 1:
            raise UserError(f"{path} has several audio files for '{key}'. Keep one of them.")
        yield next(iter(sounds), None), {"id": key} | fields


def _members(path: Path) -> Iterator[tuple[str, str, bytes]]:
    """Key, field and content. The key ends at the first dot of a member's own name."""
    try:
        with tarfile.open(path, "r|*", errors="replace") as members:
            for member in members:
                named = re.fullmatch(r"((?:.*/)?[^./]+)\.([^/]+)", member.name)
                if named and member.isfile() and (content := members.extractfile(member)):
                    yield named[1].removeprefix("./"), named[2], content.read()
            # tarfile ends quietly at any block that is no header. Only zeros may follow that one.
            rest = members.fileobj.read(_MAX_FIELD_BYTES)
            if len(rest) < tarfile.BLOCKSIZE or any(rest):
                raise tarfile.ReadError("its members are not followed by tar's end blocks alone")
    except (tarfile.TarError, zlib.error, EOFError) as error:
        raise UserError(f"The archive {path} is damaged ({error}). Copy it again.") from error


def _cells(field: str, content: bytes, origin: str) -> dict[str, str]:
    if field.endswith("json"):
        try:
            found = json.loads(content)
            return _flat(found, "" if isinstance(found, dict) else field.partition(".")[0])
        except (ValueError, RecursionError) as error:
            raise UserError(f"{origin} is not JSON ({error}). Write the shard again.") from error
    with suppress(UnicodeDecodeError):  # features and pictures are no cells
        return {_COLUMNS.get(field, field.removesuffix(".txt")): content.decode("utf-8-sig")}
    return {}


def _flat(value: Any, name: str) -> dict[str, str]:
    """Plain values under names such as `meta.speaker`. A list of one stands for its item."""
    if isinstance(value, dict):
        inner = (_flat(item, f"{name}.{key}" if name else key) for key, item in value.items())
        return {column: cell for cells in inner for column, cell in cells.items()}
    if isinstance(value, list) and len(value) == 1:
        return _flat(value[0], name)
    return {name: str(value)} if isinstance(value, str | int | float) else {}
