"""The CSV of predictions. It grows as they come, and a repeated command goes on from it."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ... import UserError
from ..._utils.files import atomic
from ..._utils.spreadsheets import csv_lines, unguarded
from ...tasks.manifest.tables import read_table
from .model import NO_SPEECH, OK, UNKNOWN, Model, Verdict

Row = dict[str, Any]
_FIRST = (
    "path",
    "start",
    "end",
    "id",
    "label",
    "status",
    "language",
    "probability",
    "text",
    "error",
)
_ALWAYS = ("path", "status", "language", "probability", "error")
_LAST = ("audio_key", "run")
_PREFIX = "p_"
_DONE = (OK, NO_SPEECH, UNKNOWN)


def to_row(verdict: Verdict) -> Row:
    """A verdict's cells, without the languages' probabilities."""
    found = verdict | {"probability": verdict["probabilities"].get(verdict["language"])}
    return {name: found[name] for name in _FIRST if name in found}


class Sheet:
    """Rows of other clips, and columns that the user has added, are kept."""

    def __init__(self, path: Path, model: Model) -> None:
        self._path, self._run = path, model.id
        self._columns = {_PREFIX + language: language for language in model.languages}
        self._header: list[str] = []
        self._rows = self._read() if path.exists() and path.stat().st_size else []
        self._earlier = {row["audio_key"]: row for row in self._rows if row["status"] in _DONE}

    def verdict_on(self, audio_key: str | None) -> Verdict | None:
        """The one that the file holds whole."""
        with suppress(KeyError, ValueError):
            row = self._earlier[audio_key]
            shares = {
                name: float(row[column].replace(",", ".")) for column, name in self._columns.items()
            }
            ranked = dict(sorted(shares.items(), key=lambda pair: -pair[1]))
            verdict = {"status": row["status"], "language": row["language"] or None}
            text = {"text": row["text"]} if "text" in row else {}
            return verdict | {"probabilities": ranked} | text
        return None

    def add(self, verdicts: Sequence[Verdict], audio_keys: Sequence[str | None]) -> None:
        rows = list(map(self._row, verdicts, audio_keys))
        self._rows += rows
        if {name for row in rows for name in row} <= {*self._header}:
            with self._path.open("a", encoding="utf-8", newline="") as file:
                file.write(csv_lines(map(row.get, self._header) for row in rows))
        else:
            self._write(self._rows)

    def finish(self, verdicts: Sequence[Verdict], audio_keys: Sequence[str | None]) -> None:
        """Leave one row for each of the command's clips, in their order."""
        rows = list(map(self._row, verdicts, audio_keys))
        keys, places = set(audio_keys), set(map(_place, rows))
        by_place = {_place(row): row for row in reversed(self._rows)}
        done = (row for row in self._rows if row["status"] in _DONE)
        others = [row for row in done if row["audio_key"] not in keys and _place(row) not in places]
        earlier = (by_place.get(_place(row), {}) for row in rows)
        self._write([*others, *(old | row for old, row in zip(earlier, rows, strict=True))])

    def _row(self, verdict: Verdict, audio_key: str | None) -> Row:
        shares = {column: verdict["probabilities"].get(n) for column, n in self._columns.items()}
        cells = dict.fromkeys(_ALWAYS) | to_row(verdict) | shares
        return cells | {"audio_key": audio_key, "run": self._run}

    def _write(self, rows: Sequence[Row]) -> None:
        names = dict.fromkeys(name for row in rows for name in row)
        further = [name for name in names if name not in (*_FIRST, *_LAST)]
        self._header = [*(name for name in _FIRST if name in names), *further, *_LAST]
        with atomic(self._path) as scratch:
            text = csv_lines([self._header, *(map(row.get, self._header) for row in rows)])
            scratch.write_text(text, encoding="utf-8", newline="")

    def _read(self) -> list[Row]:
        needed = {"path", "status", "language", *_LAST}
        table = read_table(self._path, needed.issubset).drop("origin")
        if not needed.issubset(table.columns):
            raise UserError(f"{self._path} exists, and holds no predictions. Name another file.")
        rows = [
            {k: unguarded(cell) for k, cell in row.items()} for row in table.iter_rows(named=True)
        ]
        # A row whose last cell is cut short was being written when the disk filled up.
        if others := {row["run"] for row in rows if not self._run.startswith(row["run"])}:
            raise UserError(
                f"{self._path} holds the predictions of another run or other options "
                f"({min(others)}). Name another file, or delete this one."
            )
        return [row for row in rows if row["run"] == self._run]


def _place(row: Row) -> tuple[Any, ...]:
    """The same for a row that was read as for one that is to be written."""
    times = (str(row.get(side) or 0).replace(",", ".") for side in ("start", "end"))
    return row["path"], row.get("id") or None, *map(float, times)
