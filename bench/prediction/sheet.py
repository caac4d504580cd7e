"""The CSV of predictions. It grows as they come, and a repeated command goes on from it."""

import os
from collections.abc import Hashable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ... import UserError
from ..._utils.files import atomic, names_path
from ..._utils.spreadsheets import csv_lines, unguarded
from ..._utils.wording import printable
from ...tasks.audio.paths import file_of
from ...tasks.manifest.tables import read_table
from .model import ERROR, NO_SPEECH, OK, UNKNOWN, Model, Verdict

Row = dict[str, Any]
_CLIP = ("path", "start", "end", "id", "label")
_FIRST = (*_CLIP, "status", "language", "probability", "text", "error")
_ALWAYS = ("path", "status", "language", "probability", "error")
_LAST = ("audio_key", "run")
_PREFIX = "p_"
_DONE = (OK, NO_SPEECH, UNKNOWN)


class Sheet:
    """A row for each span of a file, which is filled in again only if it failed or has changed.

    So whatever the user has added or corrected stays.
    """

    def __init__(self, path: Path, model: Model) -> None:
        self._path, self._model = path, model
        self._columns = {_PREFIX + language: language for language in model.languages}
        self._header: list[str] = []
        self._is_here = path.parent.resolve() == Path.cwd()
        rows = self._read() if path.exists() and path.stat().st_size else []
        self._rows = {self._place(row) or number: row for number, row in enumerate(rows)}
        self._earlier = {row["audio_key"]: row for row in rows if row["status"] in _DONE}

    def verdict_on(self, audio_key: str | None) -> Verdict | None:
        """The model's, if the file still holds it whole."""
        with suppress(KeyError, ValueError):
            row = self._earlier[audio_key]
            shares = {name: _number(row[column]) for column, name in self._columns.items()}
            language = row["language"] or None
            if language and shares[language] != _number(row["probability"]):
                return None  # the user has corrected it
            ranked = dict(sorted(shares.items(), key=lambda pair: -pair[1]))
            text = {"text": row["text"]} if self._model.writes_text else {}
            return {"status": row["status"], "language": language, "probabilities": ranked, **text}
        return None

    def add(self, verdicts: Sequence[Verdict], audio_keys: Sequence[str | None]) -> None:
        rows = list(map(self._put, verdicts, audio_keys))
        if {name for row in rows for name in row} <= {*self._header}:
            with self._path.open("a", encoding="utf-8", newline="") as file:
                file.write(csv_lines(map(row.get, self._header) for row in rows))
        else:
            self._write()

    def finish(self, verdicts: Sequence[Verdict], audio_keys: Sequence[str | None]) -> None:
        """The command's clips come last, in their order. A bad file that has gone is forgotten."""
        rows = self._rows.items()
        self._rows = {
            place: row
            for place, row in rows
            if row["status"] != ERROR or names_path(file_of(str(self._path.parent / row["path"])))
        }
        for verdict, audio_key in zip(verdicts, audio_keys, strict=True):
            self._put(verdict, audio_key)
        self._write()

    def _put(self, verdict: Verdict, audio_key: str | None) -> Row:
        shares = verdict["probabilities"]
        found = verdict | {"probability": shares.get(verdict["language"])}
        row = dict.fromkeys(_ALWAYS) | {name: found[name] for name in _FIRST if name in found}
        row |= {column: shares.get(language) for column, language in self._columns.items()}
        row |= {"audio_key": audio_key, "run": self._model.id}
        if not self._is_here:  # a manifest's paths start at its folder
            row["path"] = str(Path(verdict["path"]).absolute())
        old = self._rows.pop(place := self._place(row), {})
        is_current = old.get("audio_key") == audio_key and old.get("status", ERROR) != ERROR
        self._rows[place] = row | old if is_current else old | row
        return self._rows[place]

    def _place(self, row: Row) -> Hashable:
        """The same for a row that was read as for one to be written. None if it has none."""
        file = os.path.normpath(self._path.absolute().parent / printable(row["path"]))
        with suppress(ValueError):
            span = (round(_number(row.get(side) or 0), 4) for side in ("start", "end"))
            return (file, *span) if row["path"] else None
        return None

    def _write(self) -> None:
        names = dict.fromkeys(name for row in self._rows.values() for name in row)
        further = [name for name in names if name not in (*_FIRST, *_LAST)]
        self._header = [*(name for name in _FIRST if name in names), *further, *_LAST]
        lines = [self._header, *(map(row.get, self._header) for row in self._rows.values())]
        with atomic(self._path) as scratch:
            scratch.write_text(csv_lines(lines), encoding="utf-8", newline="")

    def _read(self) -> list[Row]:
        needed, run = {"path", "status", "language", *_LAST}, self._model.id
        table = read_table(self._path, needed.issubset).drop("origin")
        if not needed.issubset(table.columns):
            raise UserError(f"{self._path} exists, and holds no predictions. Name another file.")
        rows = [{name: unguarded(cell) for name, cell in row.items()} for row in table.to_dicts()]
        is_cut = rows and not self._path.read_bytes().endswith(b"\n")
        if is_cut and run.startswith(rows[-1]["run"], 0, -1):
            rows.pop()  # it was being written when the disk filled up
        if others := {row["run"] for row in rows} - {run, ""}:
            raise UserError(
                f"{self._path} holds the predictions of another run or other options "
                f"({min(others)}, and now {run}). Name another file, or delete this one."
            )
        return rows


def _number(cell: Any) -> float:
    return float(str(cell).replace(",", "."))
