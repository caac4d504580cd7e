"""Reads CSV, TSV, JSON Lines and Parquet into text cells, with each row's line for messages."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import polars as pl

from ... import UserError
from ..._utils.files import read_text
from .. import audio
from ..limits import MAX_COLUMNS, MAX_ROWS

_SEPARATORS = ",\t;|"
_HEADER_SEARCH_ROWS = 50

Row = tuple[int, list[str]]


def read_table(path: Path, is_header: Callable[[list[str]], bool]) -> pl.DataFrame:
    """Read CSV, TSV, JSON Lines or Parquet; an added `origin` column says where each row was.

    `is_header` finds the header below any title rows, and with it the separator.
    """
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods", ".numbers"):
        raise UserError(f"{path} is a spreadsheet workbook. Save its sheet as CSV (UTF-8).")
    if suffix in (".tar", ".tgz", ".zip", ".7z", ".rar", ".gz", ".bz2", ".xz", ".zst"):
        raise UserError(
            f"{path} is a compressed file or an archive. Unpack it, and name what it holds."
        )
    if suffix in audio.SUFFIXES:
        raise UserError(f"{path} is audio. Name a manifest that lists it, or its corpus's folder.")
    if suffix == ".parquet":
        return _read_parquet(path)
    text = read_text(path)
    if "\0" in text:
        raise UserError(f"{path} is not UTF-8 text: it holds zero bytes. Save it as UTF-8.")
    check_size(path, text.count("\n", 0, -1))  # a header is no row
    if suffix in (".jsonl", ".ndjson", ".json"):
        return _read_json_lines(path, text)
    return _read_delimited(path, text, is_header)


def read_columns(path: Path, required: tuple[str, ...], next_step: str) -> pl.DataFrame:
    """A table whose column names are as `snake_case` gives them, and include `required`."""
    table = read_table(path, lambda cells: set(required) <= set(map(snake_case, cells)))
    table = pl.DataFrame({snake_case(column.name): column for column in table})
    for name in (name for name in required if name not in table.columns):
        raise UserError(f"{path} has no '{name}' column. {next_step}")
    return table


def snake_case(heading: str) -> str:
    """`start_time` for `Start Time`, `start-time` and `Start time (s)`."""
    words = re.sub(r"[\s_()\[\]-]+", "_", heading.strip().lower()).rstrip("_")
    return heading if heading.endswith("_") else re.sub(r"_(s|secs?|seconds)$", "", words)


def refuse(rows: pl.DataFrame, fault: str, next_step: str, show: str | None = None) -> None:
    """Raise a `UserError` if there are any `rows`, listing their origins and `show` cells."""
    if len(rows):
        where = pl.format("{}: {}", "origin", show) if show else pl.col("origin")
        raise UserError.listing(fault, rows.select(where).to_series().to_list(), next_step)


def check_size(path: Path | str, num_rows: int) -> None:
    if num_rows > MAX_ROWS:
        raise UserError(f"{path} has {num_rows:,} rows; the limit is {MAX_ROWS:,}. Use a subset.")


def _check_width(path: Path, num_columns: int) -> None:
    if num_columns > MAX_COLUMNS:
        raise UserError(
            f"{path} has {num_columns:,} columns; the limit is {MAX_COLUMNS:,}. Remove some."
        )


def _origins(path: Path, unit: str, numbers: list[int] | range) -> pl.Series:
    return f"{path.name} {unit} " + pl.Series("origin", numbers, pl.Int64).cast(pl.String)


def _with_origins(table: pl.DataFrame, origins: pl.Series) -> pl.DataFrame:
    # A user's own `origin` column is kept, under another name.
    own = {name: f"{name}_" for name in table.columns if re.fullmatch("(?i)origin_*", name)}
    return table.rename(own).with_columns(origin=origins)


def unnested(table: pl.DataFrame) -> pl.DataFrame:
    """Each field of a struct as a column, such as `meta.speaker`."""
    while structs := [name for name, kind in table.schema.items() if kind == pl.Struct]:
        table = table.unnest(structs, separator=".")
    return table


def _read_parquet(path: Path) -> pl.DataFrame:
    try:
        rows = pl.scan_parquet(path, glob=False)
        check_size(path, rows.select(pl.len()).collect().item())
        table = rows.collect()
    except (OSError, pl.exceptions.PolarsError) as error:
        raise UserError(f"Cannot read {path} as Parquet ({error}). Export it again.") from error
    table = unnested(table)
    cells = {
        column.name: [_as_text(cell) for cell in column.to_list()]
        for column in table
        if column.dtype != pl.Binary
    }
    table = pl.DataFrame(cells, schema=dict.fromkeys(cells, pl.String))
    return _with_origins(table, _origins(path, "row", range(1, len(table) + 1)))


def _read_json_lines(path: Path, text: str) -> pl.DataFrame:
    numbers, records = [], []
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
            if "\\ud" in line.lower():  # half of a surrogate pair is no text
                json.dumps(record, ensure_ascii=False).encode()
            records.append(dict(_cells(record)))
        except (ValueError, AttributeError, RecursionError) as error:
            raise UserError(
                f"{path} line {number} is not a JSON object. Write one whole object on each line."
            ) from error
        numbers.append(number)
    schema = {key: pl.String for record in records for key in record}
    _check_width(path, len(schema))
    if not schema:
        return pl.DataFrame(schema={"origin": pl.String})
    return _with_origins(pl.DataFrame(records, schema=schema), _origins(path, "line", numbers))


def _cells(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str | None]]:
    """A nested field is a column of its own, such as `meta.speaker`."""
    for key, cell in record.items():
        if isinstance(cell, dict):
            yield from _cells(cell, f"{prefix}{key}.")
        else:
            yield prefix + key, _as_text(cell)


def _as_text(cell: Any) -> str | None:
    if cell is None or cell != cell:  # NaN is how pandas writes an empty cell
        return None
    return json.dumps(cell, default=str) if isinstance(cell, list | dict) else str(cell)


def _read_delimited(path: Path, text: str, is_header: Callable[[list[str]], bool]) -> pl.DataFrame:
    open_quotes = []
    for separator in _SEPARATORS:
        rows = _split_rows(path, text, separator)
        top = islice(rows, _HEADER_SEARCH_ROWS)
        try:
            if header := next((cells for _, cells in top if is_header(cells)), None):
                break
        except UserError as error:  # with the wrong separator, quotes in text look unclosed
            open_quotes.append(error)
    else:
        if open_quotes:
            raise open_quotes[0]
        # The caller knows which columns it needs, and names them beside those that are there.
        first_line = text.strip().partition("\n")[0]
        names = [name[:40] for name in re.split(f"[{_SEPARATORS}]", first_line)[:20] if name]
        return pl.DataFrame(schema=dict.fromkeys([*names, "origin"], pl.String))

    _check_width(path, sum(map(bool, header)))
    # pandas leaves its first column, the row numbers, without a name.
    unnamed = {
        n: f"column {n + 1}" for n, name in enumerate(header[:MAX_COLUMNS]) if n and not name
    }
    named = {position: name for position, name in enumerate(header) if name} | unnamed
    if len(set(named.values())) < len(named):
        repeated = next(name for name in named.values() if [*named.values()].count(name) > 1)
        raise UserError(f"{path} has two columns named '{repeated}'. Rename or remove one.")
    numbers, records = [], []
    for number, cells in rows:
        if cells == header:  # files joined end to end repeat it
            continue
        if any(cells[len(header) :]):
            raise UserError(
                f"{path} line {number} has {len(cells)} cells but the header has {len(header)}. "
                f"Put double quotes around cells that contain {separator!r}."
            )
        records.append([cells[position] if position < len(cells) else "" for position in named])
        numbers.append(number)
    table = pl.DataFrame(records, schema=dict.fromkeys(named.values(), pl.String), orient="row")
    table = table.drop(name for name in unnamed.values() if (table[name] == "").all())
    return _with_origins(table, _origins(path, "line", numbers))


def _split_rows(path: Path, text: str, separator: str) -> Iterator[Row]:
    """Rows that hold anything but a comment, with their line numbers and stripped cells."""
    rows = _tab_rows(text) if separator == "\t" else _quoted_rows(path, text, separator)
    for number, cells in rows:
        cells = [cell.strip() for cell in cells]
        if cells:  # files joined end to end keep their byte-order marks
            cells[0] = cells[0].removeprefix("\ufeff")
        if any(cells[1:]) or (any(cells) and not cells[0].startswith("#")):
            yield number, cells


def _tab_rows(text: str) -> Iterator[Row]:
    """Tab-separated corpora do not escape quotes, so only a wholly quoted cell is unquoted."""
    for number, line in enumerate(text.split("\n"), 1):
        cells = line.split("\t")
        yield number, [c[1:-1].replace('""', '"') if _is_quoted(c) else c for c in cells]


def _is_quoted(cell: str) -> bool:
    return len(cell) > 1 and cell[0] == cell[-1] == '"' and '"' not in cell[1:-1].replace('""', "")


def _quoted_rows(path: Path, text: str, separator: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    number = 1
    try:
        for cells in reader:
            if reader.line_num > number and _has_unclosed_quote(cells, separator):
                raise csv.Error
            yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        size, limit = len(text.split("\n", number)[number - 1]), csv.field_size_limit()
        if size > limit:
            raise UserError(
                f"{path} line {number} has {size:,} characters, and the limit for a cell is "
                f"{limit:,}. Shorten it."
            ) from error
        raise UserError(
            f"{path} line {number} opens a double quote that runs over the rows below it. "
            "Close the quote, or double it if it is part of the text."
        ) from error


def _has_unclosed_quote(cells: list[str], separator: str) -> bool:
    """Whether a cell's later lines look like manifest rows: a file name beside a separator."""
    file_cell = rf"\w\.[A-Za-z]\w{{1,3}}\"?({re.escape(separator)}|$)"
    later_lines = (line for cell in cells for line in cell.split("\n")[1:])
    return any(separator in line and re.search(file_cell, line) for line in later_lines)
