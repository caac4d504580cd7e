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

from ... import UserError
from .. import audio
from .lookalikes import lookalikes, open_roles
from .roles import Choices, find_roles
from .spans import probed

# Only the top of a table is read: enough to tell what it is.
_HEAD_BYTES, _HEAD_ROWS = 1 << 20, 20_000
_MAX_TABLES_IN_A_FOLDER = 100
_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".list", ".jsonl", ".json", ".parquet", ".xlsx", "")
_AUDIO_SUFFIX = rf"(?i)({'|'.join(map(re.escape, sorted(audio.SUFFIXES)))})(#channel=\d+)?$"


class SideTable(NamedTuple):
    path: Path
    clips: pl.DataFrame
    """The clip that each row lists."""
    columns: list[pl.Series]
    """Its cells, without the column that names the audio."""

    @property
    def has_languages(self) -> bool:
        return "language" in find_roles([column.name for column in self.columns], {})


def side_tables(clips: pl.DataFrame, root: Path, used: Iterable[Path]) -> Iterator[SideTable]:
    """Those in `root`, or in or just above the audio's folders, that are not among the `used`."""
    paths = [Path(path) for path in probed(clips.select("path"))["path"]]
    near = {folder for path in paths for folder in path.parents[:2] if folder not in root.parents}
    files = sorted({file for folder in {root, *near} for file in _files(folder)} - set(used))
    if not files:
        return
    keys = pl.concat(
        clips.select(key=_stem(pl.col(name)), row=pl.int_range(pl.len())) for name in ("path", "id")
    ).unique("key", keep="first")
    for file in files:
        table = _read_head(file)
        rows = [_listed_rows(column, keys) for column in table]
        best = max(range(len(rows)), key=lambda position: rows[position].count(), default=None)
        if best is not None and rows[best].count() >= max(2, min(len(table), len(clips)) / 2):
            cells = table.drop_in_place(table.columns[best])
            # A bare list, such as test.txt, says what it does by its name.
            table = table if table.width else cells.is_not_null().alias(file.stem).to_frame()
            columns = table.filter(rows[best].is_not_null()).get_columns()
            yield SideTable(file, clips[rows[best].drop_nulls()], columns)


def refuse_tables(clips: pl.DataFrame, tables: Iterable[SideTable], choices: Choices) -> None:
    """Stop if one of the `tables` seems to give a role that `clips` lacks."""
    roles = open_roles(clips, choices)
    for table in tables:
        for found in lookalikes(table.clips, table.columns, roles):
            # A start alone is how a table of provenance says where a clip was cut from.
            if list(found.headings) != ["start"]:
                raise UserError(
                    f"{table.path} lists this audio, and its {found.columns} may give "
                    f"{found.what}, which nothing else does. Put that into a manifest, or add "
                    f"{found.refusal} to do without."
                )


def _files(folder: Path) -> list[Path]:
    with suppress(OSError, ValueError), os.scandir(folder) as entries:
        tables = (
            entry.path
            for entry in entries
            if os.path.splitext(entry.name)[1].lower() in _SUFFIXES  # noqa: PTH122 - for speed
            if not entry.name.startswith(".") and entry.is_file()
        )
        # Where each clip has a transcript's file, the table is among the largest.
        largest = sorted(islice(tables, 10_000), key=os.path.getsize, reverse=True)
        return list(map(Path, largest[:_MAX_TABLES_IN_A_FOLDER]))
    return []


def _stem(names: pl.Expr) -> pl.Expr:
    return names.str.replace(r"^.*[/\\]", "").str.replace(_AUDIO_SUFFIX, "")


def _listed_rows(column: pl.Series, keys: pl.DataFrame) -> pl.Series:
    """The clip that each cell names. A small number is a name only with an audio suffix."""
    cell = pl.col("cell").str.strip_chars()
    key = pl.when(~cell.str.contains(r"^\d{0,5}$")).then(_stem(cell))
    cells = column.alias("cell").to_frame().select(key=key)
    return cells.join(keys, on="key", how="left", maintain_order="left")["row"]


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
        records = [json.loads(found) for found in re.findall(r"\{[^{}]*\}", text)[:_HEAD_ROWS]]
        if len(records) == 1:  # from each file's name to its label
            return ["", path.stem], list(records[0].items())
        return list(records[0]), [list(map(record.get, records[0])) for record in records]
    separator = max(",\t;|", key=text.count)
    if 2 * text.count(separator) < text.count("\n"):
        separator, text = " ", re.sub(" +", " ", text)
    rows = list(islice(filter(any, csv.reader(io.StringIO(text), delimiter=separator)), _HEAD_ROWS))
    width = len(rows[len(rows) // 2])
    header = next(row for row in rows if len(row) >= width)  # below any title
    if separator != " " and not any(re.search(_AUDIO_SUFFIX, cell) for cell in header):
        return header, rows[rows.index(header) + 1 :]
    return [f"{path.stem} {number}" for number in range(1, width + 1)], rows
