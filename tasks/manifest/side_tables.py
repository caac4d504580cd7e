"""Tables that lie beside a corpus's audio and list it, although the user did not name them."""

import csv
import io
import json
import os
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import polars as pl

from .. import audio
from ..audio.paths import CHANNEL_MARK
from .headings import noun
from .lookalikes import VOICES, UnsettledError, lookalikes, open_roles
from .roles import NONE, SPAN, Choices, find_roles
from .spans import probed

# Only the top of a table is read: enough to tell what it is.
_HEAD_BYTES, _HEAD_ROWS = 1 << 20, 20_000
_MAX_TABLES, _MAX_SUBFOLDERS = 200, 20
_TABLE = re.compile(r"(?i)^[^.]*$|\.(csv|tsv|txt|lst|list|jsonl?|parquet|xlsx|rttm)$")
_RTTM = ["type", "file", "number", "start", "duration", "spelling", "kind", "speaker"]
_AUDIO_SUFFIX = rf"(?i)({'|'.join(map(re.escape, sorted(audio.SUFFIXES)))})({CHANNEL_MARK}\d+)?$"


class SideTable(NamedTuple):
    path: Path
    clips: pl.DataFrame
    """The clip that each row lists."""
    columns: list[pl.Series]
    """Its cells, without the column that names the audio."""

    @property
    def has_languages(self) -> bool:
        return "language" in find_roles([column.name for column in self.columns], {})

    @property
    def is_manifest(self) -> bool:
        """Then the user had the choice, and named another."""
        return self.has_languages and noun(self.path.stem) not in VOICES

    @property
    def may_hold_classes(self) -> bool:
        """Unlike checksums and transcripts. A workbook's cells are not known."""
        is_class = (1 < column.n_unique() <= len(column) / 2 for column in self.columns)
        return self.path.suffix.lower() == ".xlsx" or any(is_class)


def side_tables(clips: pl.DataFrame, root: Path, used: Iterable[Path]) -> Iterator[SideTable]:
    """Those in or just below `root`, or in or just above the audio's folders, but the `used`."""
    paths = [Path(path) for path in probed(clips.select("path"))["path"]]
    near = {folder for path in paths for folder in path.parents[:2] if folder not in root.parents}
    below = islice((Path(entry) for entry in _entries(root) if entry.is_dir()), _MAX_SUBFOLDERS)
    entries = (entry for folder in {root, *below, *near} for entry in _entries(folder))
    files = {Path(entry) for entry in entries if _TABLE.search(entry.name) and entry.is_file()}
    if not (files := files - set(used)):
        return
    stems = [clips.select(_stem(pl.col(name))).to_series() for name in ("id", "path")]
    row_of = {stem: row for own in stems for row, stem in enumerate(own)}
    # A file that is named after a clip is its transcript.
    tables = sorted(file for file in files if file.stem not in row_of)
    for file in sorted(tables, key=lambda file: file.parent != root)[:_MAX_TABLES]:
        table = _read_head(file)
        rows = [_listed_rows(column, row_of, n == 0) for n, column in enumerate(table)]
        best = max(range(len(rows)), key=lambda position: rows[position].count(), default=None)
        if best is not None and rows[best].count() >= max(2, min(len(table), len(clips)) / 2):
            # A list such as test.txt says what it does by its name.
            name = rows[best].is_not_null().alias(file.stem.replace("*", "").lstrip("^") + " ")
            columns = table.drop(table.columns[best]).with_columns(name).filter(name).get_columns()
            yield SideTable(file, clips[rows[best].drop_nulls()], columns)


def refuse_tables(clips: pl.DataFrame, tables: Iterable[SideTable], choices: Choices) -> None:
    """Stop if one of the `tables` seems to give a role that `clips` lacks."""
    for table in (table for table in tables if not table.is_manifest):
        roles = open_roles(clips, choices)
        if any(noun(column.name) in ("word", "phone", "token") for column in table.columns):
            roles -= set(SPAN)  # the times of an alignment
        for found in lookalikes(table.clips, table.columns, roles):
            # A start alone is how a table of provenance says where a clip was cut from.
            if list(found.columns) != ["start"]:
                raise UnsettledError(
                    f"{table.path} lists this audio, and may give {found.what}, which nothing "
                    f"else does. Put that into a manifest, or add columns.{found.role}={NONE} to "
                    "do without.",
                    found.role,
                )


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with suppress(OSError, ValueError), os.scandir(folder) as entries:
        return [entry for entry in entries if not entry.name.startswith(".")]
    return []


def _stem(names: pl.Expr) -> pl.Expr:
    return names.str.replace(r"^.*[/\\]", "").str.replace(_AUDIO_SUFFIX, "")


def _listed_rows(column: pl.Series, row_of: dict[str, int], is_first: bool) -> pl.Series:
    """The clip that each cell names. A small number is a name only in the first column."""
    cell = pl.col("cell").str.strip_chars()
    stem = pl.when(~cell.str.contains(r"^\d{0,4}$") | is_first).then(_stem(cell))
    stems = column.alias("cell").to_frame().select(stem).to_series()
    return pl.Series(map(row_of.get, stems), dtype=pl.Int64)


def _read_head(path: Path) -> pl.DataFrame:
    """As text. What cannot be read as a table is none."""
    faults = OSError, ValueError, LookupError, csv.Error, RecursionError, zipfile.BadZipFile
    with suppress(*faults, pl.exceptions.PolarsError):
        headings, rows = _head(path)
        names = [re.sub(r"[*^]", "", str(name)) for name in headings]
        cells = {
            name: [str(row[n]) if n < len(row) and row[n] is not None else None for row in rows]
            for n, name in enumerate(names[:100])
        }
        return pl.DataFrame(cells, dict.fromkeys(cells, pl.String))
    return pl.DataFrame()


def _head(path: Path) -> tuple[list[str], list]:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        table = pl.scan_parquet(path, glob=False).select(pl.col(pl.String)).head(_HEAD_ROWS)
        return table.collect_schema().names(), table.collect().rows()
    if suffix == ".xlsx":
        with zipfile.ZipFile(path) as book, book.open("xl/sharedStrings.xml") as file:
            cells = re.findall(r">([^<>]+)</t>", file.read(_HEAD_BYTES).decode(errors="replace"))
        return [path.stem], [[cell] for cell in cells]
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        text = file.read(_HEAD_BYTES)
    if suffix.startswith(".json"):
        return _json_head(text, path.stem)
    if suffix == ".rttm":
        return _RTTM, [line.split() for line in text.splitlines()[:_HEAD_ROWS]]
    separator = max(",\t;|", key=text.count)
    if 2 * text.count(separator) < text.count("\n"):
        separator, text = " ", re.sub(" +", " ", text)
    rows = list(islice(filter(any, csv.reader(io.StringIO(text), delimiter=separator)), _HEAD_ROWS))
    width = len(rows[len(rows) // 2])
    header = next(row for row in rows if len(row) >= width)  # below any title
    if separator != " " and not any(re.search(_AUDIO_SUFFIX, cell) for cell in header):
        return header, rows[rows.index(header) + 1 :]
    return [f"{path.stem} {number}" for number in range(1, width + 1)], rows


def _json_head(text: str, name: str) -> tuple[list[str], list]:
    """Records; or a mapping from files to labels or records, or from labels to lists of files."""
    whole = None
    with suppress(ValueError):
        whole = json.loads(text)
    if isinstance(whole, dict):
        records = [
            {"": key, **(item if isinstance(item, dict) else {name: item})}
            for key, value in whole.items()
            for item in (value if isinstance(value, list) else [value])
        ]
    else:
        records = [json.loads(found) for found in re.findall(r"\{[^{}]*\}", text)]
    keys = list(records[0])
    return [key or "key" for key in keys], [list(map(r.get, keys)) for r in records[:_HEAD_ROWS]]
