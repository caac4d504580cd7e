"""What the readers share: listing folders, reading line lists, naming splits."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import polars as pl
import soundfile

from ... import UserError
from ..._utils.files import read_text, stamp
from .. import audio
from ..manifest.corpus import Listing
from ..manifest.spelling import SPLIT_OF_WORD, split_in_name

Row = dict[str, Any]

_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


def make_listing(
    name: str,
    rows: list[Row] | pl.DataFrame,
    source: Path | str,
    official: bool = False,
    excluded: Mapping[str, int] | None = None,
    notes: Sequence[str] = (),
) -> Listing:
    """A reader's rows, which have absolute paths. They will be checked as a manifest's are."""
    excluded = {reason: count for reason, count in (excluded or {}).items() if count}
    if not len(rows):
        counts = "".join(f"; {reason}: {count:,}" for reason, count in excluded.items())
        raise UserError(f"{source} has no usable clips{counts}. Check that it is complete.")
    table = pl.DataFrame(rows, infer_schema_length=None) if isinstance(rows, list) else rows
    table = table.with_columns(pl.col(pl.Null).cast(pl.String))
    return Listing(name.lower(), table, str(source), official, excluded, notes)


def _entries(folder: Path | str) -> Iterator[os.DirEntry[str]]:
    """What a folder holds, without the hidden files that archivers and file systems add."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if not entry.name.startswith(".") and entry.name not in ("__MACOSX", "lost+found"):
                yield entry


def subfolders(folder: Path, depth: int = 1) -> list[Path]:
    """The folders exactly `depth` levels down."""
    if depth == 0:
        return [folder]
    children = sorted(entry.path for entry in _entries(folder) if entry.is_dir())
    return [found for child in children for found in subfolders(Path(child), depth - 1)]


def folders_containing(root: Path, names: Iterable[str], max_depth: int) -> list[Path]:
    """The shallowest folders, from `root` down, that have a file with one of these names."""
    for depth in range(max_depth + 1):
        candidates = subfolders(root, depth)
        if found := [f for f in candidates if any((f / name).is_file() for name in names)]:
            return found
    return []


def files_under(
    folder: Path | str, suffixes: frozenset[str] = audio.SUFFIXES, above: tuple[str, ...] = ()
) -> Iterator[str]:
    """Audio files at any depth, in no fixed order. Links are followed, except in circles."""
    real = os.path.realpath(folder)
    if real in above or not Path(real).is_dir():
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from files_under(entry.path, suffixes, (*above, real))
        elif entry.name[entry.name.rfind(".") :].lower() in suffixes:
            if not entry.path.isascii() and _UNDECODED_BYTE.search(entry.path):
                raise UserError(f"The name {os.fsencode(entry.path)} is not UTF-8. Rename it.")
            yield entry.path


def numbered_lines(path: Path, root: Path) -> Iterator[tuple[str, str]]:
    """`("FILE line N", text)` for each line that is neither blank nor a comment."""
    name = path.relative_to(root)
    for number, line in enumerate(read_text(path).split("\n"), 1):
        line = line.lstrip("\ufeff")  # lists joined end to end keep their byte-order marks
        if line.strip() and not line.lstrip().startswith("# "):
            yield f"{name} line {number}", line


def read_state(path: Path) -> dict[str, Any]:
    """A JSON file that an earlier call wrote, or nothing if this is the first."""
    return json.loads(read_text(path)) if path.exists() else {}


def file_stamp(path: Path) -> list[Any]:
    """A cache key for what is derived from a file: its path, size and times."""
    return [str(path), *(stamp(path) or ())]


def length_seconds(path: str) -> float:
    """A file's duration: from its header if libsndfile reads that, else by decoding it."""
    try:
        with soundfile.SoundFile(path) as file:
            return file.frames / file.samplerate
    except soundfile.LibsndfileError:
        return audio.inspect(path).num_samples / audio.SAMPLE_RATE


def split_names(names: Iterable[str], source: Path | str) -> dict[str, str | None]:
    """The split that each part of a corpus stands for, from names such as `train_10min`.

    None means that splits are still to be made. Further training sets beside `train`, which are
    mostly its subsets or perturbed copies, are absent from the result.
    """
    standard = {name: split_in_name(name) for name in sorted(names)}
    if not any(standard.values()) or list(standard.values()) == ["train"]:
        return dict.fromkeys(standard)
    splits: dict[str, str | None] = {name: re.sub(r"[^\w.-]+", "_", name) for name in standard}
    for wanted in ("train", "dev"):
        parts = [name for name in standard if standard[name] == wanted]
        chosen = [name for name in parts if name.lower() in SPLIT_OF_WORD] or parts
        if wanted == "train":
            if len(chosen) > 1:
                raise UserError(
                    f"{source} has several training sets: {', '.join(chosen)}. "
                    "Call the one to use 'train', or merge them under that name."
                )
            splits = {name: split for name, split in splits.items() if name not in parts}
        splits.update(dict.fromkeys(chosen, wanted))
    return splits
