"""Finds Lhotse's manifests of cuts, recordings and supervisions, and reads their records."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from ... import UserError
from ..manifest.spelling import SPLIT_OF_WORD, split_in_name
from .common import subfolders

Record = dict[str, Any]

_SUFFIX = r"(\.\d+)?\.jsonl?(\.gz)?$"
_MARKS = {
    "cuts": rb'"type":\s*"\w*Cut"',
    "supervisions": rb'"recording_id"',
    "recordings": rb'"sources"',
}
_HEAD_BYTES = 1 << 20


class Manifest(NamedTuple):
    file: Path
    kind: str
    part: str
    """`train` for `cuts_train`, `fleurs-de_cuts_train`, `train_cuts` and `train/cuts`."""

    @property
    def stem(self) -> tuple[Path, str]:
        """What the recordings and supervisions that were written together have in common."""
        return self.file.parent, re.sub(rf"{'|'.join(_MARKS)}|{_SUFFIX}", "", self.file.name)

    @property
    def words(self) -> set[str]:
        """What the name says beside the kind and the split: `cv`, `de` for `cv-de_cuts_train`."""
        return set(re.findall(r"[^\W_]+", self.stem[1].lower())) - SPLIT_OF_WORD.keys()


def manifests_in(folder: Path) -> list[Manifest]:
    """Those of the folder, or else of its subfolders for splits."""
    if found := _in_folder(folder):
        return found
    splits = (child for child in subfolders(folder) if split_in_name(child.name))
    return [m._replace(part=child.name) for child in splits for m in _in_folder(child)]


def manifest_at(file: Path) -> Manifest | None:
    if not re.search(_SUFFIX, file.name):
        return None
    with _opened(file) as opened:
        head = next(filter(bytes.strip, opened), b"")
        head += b"" if _is_lines(file) else opened.read(_HEAD_BYTES)
    for kind, mark in _MARKS.items():
        if (kind == "cuts" or kind in file.name) and re.search(mark, head):
            return _manifest(file, kind)
    return None


def records(file: Path) -> Iterator[tuple[str, Any]]:
    """Each with the place that it has in the file."""
    with _opened(file) as opened:
        if _is_lines(file):
            for number, line in enumerate(opened, 1):
                if line.strip():
                    origin = f"{file.name} line {number}"
                    yield origin, _parsed(line, origin)
        else:
            whole = _parsed(opened.read(), file.name)
            for number, record in enumerate(whole if isinstance(whole, list) else [whole], 1):
                yield f"{file.name} item {number}", record


def _in_folder(folder: Path) -> list[Manifest]:
    named = sorted(file for kind in _MARKS for file in folder.glob(f"*{kind}*.json*"))
    files = (file for file in dict.fromkeys(named) if re.match(rf"[^.].*{_SUFFIX}", file.name))
    return [manifest for file in files if (manifest := _by_name(file) or manifest_at(file))]


def _by_name(file: Path) -> Manifest | None:
    """So that a split whose first line is spoilt is not passed over."""
    kinds = ("cuts", "supervisions") if _is_lines(file) else ("supervisions",)
    return next((_manifest(file, kind) for kind in kinds if kind in file.name), None)


def _manifest(file: Path, kind: str) -> Manifest:
    before, _, after = re.sub(_SUFFIX, "", file.name).partition(kind)
    return Manifest(file, kind, after.strip("._-") or before.strip("._-"))


def _is_lines(file: Path) -> bool:
    return file.name.removesuffix(".gz").endswith(".jsonl")


def _parsed(text: bytes, origin: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{origin} is not JSON ({error}). Write it again with Lhotse.") from error


@contextmanager
def _opened(file: Path) -> Iterator[IO[bytes] | gzip.GzipFile]:
    try:
        with gzip.open(file) if file.suffix == ".gz" else file.open("rb") as opened:
            yield opened
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {file} ({error}). Write or copy it again.") from error
