"""The tables of a Kaldi folder, and the labels that they give to its utterances."""

import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

from ... import UserError
from ..manifest.labels import standard
from ..manifest.roles import find_roles
from .common import Row, numbered_lines

_COLUMNS = {"lang": "language", "lid": "language", "spk": "speaker"}
_REQUIRED = ("speaker", "language")
_PROSE = ("text", "lyrics", "words")
_UNITS = ("utt", "spk", "reco", "wav")  # the finest first
_NO_LABELS = re.compile(r"utt|reco|wav|dur\w*|len\w*|uniq|num_\w+|file_and_channel")


class Line(NamedTuple):
    rest: str
    origin: str


Table = dict[str, Line]


class _Labels(NamedTuple):
    file: Path
    unit: str
    table: Table
    """The label of each utterance, speaker or recording."""


def read_table(path: Path, root: Path, may_repeat: bool = False) -> Table:
    """By each line's first word. A file that is not there is empty."""
    table: Table = {}
    for origin, line in numbered_lines(path, root) if path.is_file() else ():
        key, *others = line.split(maxsplit=1)
        rest = "".join(others).strip()
        if may_repeat and (earlier := table.pop(key, None)) and earlier.rest != rest:
            rest = f"{earlier.rest} {rest}"
        _add(table, key, Line(rest, origin))
    return table


def refuse(lines: list[Line], fault: str, next_step: str) -> None:
    if lines:
        items = [f"{line.origin}: {line.rest[:200]}" for line in lines]
        raise UserError.listing(fault, items, next_step)


def add_labels(
    rows: list[Row],
    recordings: list[str],
    found: dict[str, list[_Labels]],
    excluded: Counter[str],
    notes: list[str],
) -> None:
    """Give each row a column for every table like `utt2lang`."""
    keys = [[("utt", row["id"]), ("reco", r)] for row, r in zip(rows, recordings, strict=True)]
    voices = {t.file: [_label(own, [t]) for own in keys] for t in found.get("speaker", ())}
    for own, *names in zip(keys, *voices.values(), strict=True):
        own[1:1] = [("spk", name) for name in dict.fromkeys(names) if name]
    for column in sorted(found, key=lambda column: (column != "language", column)):
        tables = sorted(found[column], key=lambda labels: _UNITS.index(labels.unit))
        for labels in list(tables) if column == "speaker" else ():
            if repeated := _what_speakers_repeat(voices[labels.file], rows):
                tables.remove(labels)
                notes.append(f"{labels.file} only repeats {repeated}, so it names no speakers.")
        name = f"{column}_" if rows and column in rows[0] else column
        for row, own in zip(rows, keys, strict=True):
            row[name] = _label(own, tables)
        if tables and column in _REQUIRED:
            refuse(
                [Line(row["id"], row["origin"]) for row in rows if row[name] is None],
                f"These utterances are not in {' or '.join(t.file.name for t in tables)}",
                "Add them there, or delete them here.",
            )
    known = {*recordings, *(row["id"] for row in rows)}
    for labels in [labels for labels in found.get("language", ()) if labels.unit == "utt"][:1]:
        excluded["utterances of utt2lang with no audio"] += len(labels.table.keys() - known)


def _what_speakers_repeat(speakers: list[str | None], rows: list[Row]) -> str | None:
    """Kaldi's scripts need a utt2spk, so recipes without speakers fill it with something else."""
    if speakers == [row["id"] for row in rows]:
        return "the utterances' ids"
    pairs = set(zip(speakers, (row.get("language") for row in rows), strict=True))
    is_copy = all(len({x and (standard(x) or x.casefold()) for x in pair}) == 1 for pair in pairs)
    return "the languages" if is_copy else None


def _add(table: Table, key: str, line: Line) -> None:
    if key in table:
        raise UserError(
            f"{line.origin} repeats '{key}' of {table[key].origin}. Delete one of the two."
        )
    table[key] = line


def label_tables(folder: Path, root: Path, notes: list[str]) -> dict[str, list[_Labels]]:
    """By the column that they give. A fault stops the run if that column has a role."""
    found = defaultdict(list)
    for file in sorted(folder.glob("*2*"), reverse=True):  # utt2spk before spk2utt
        unit, _, label = file.name.partition("2")
        is_inverse = unit in _COLUMNS and label in _UNITS
        unit, label = (label, unit) if is_inverse else (unit, label)
        if unit not in _UNITS or not label.isidentifier() or _NO_LABELS.fullmatch(label):
            continue
        column = _COLUMNS.get(label, label)
        is_strict = column not in _PROSE and bool(find_roles([column], {}))
        name = file.relative_to(root)
        try:
            table = (
                _read_labels(file, root, is_inverse)
                if is_strict
                else read_table(file, root, may_repeat=True)
            )
        except UserError as error:
            if is_strict:
                raise
            notes.append(f"{name} is not read: {error}")
            continue
        if table:
            found[column].append(_Labels(name, unit.replace("wav", "reco"), table))
    return found


def _read_labels(file: Path, root: Path, is_inverse: bool) -> Table:
    table = read_table(file, root)
    if not is_inverse:
        refuse(
            [line for line in table.values() if len(line.rest.split()) != 1],
            f"These lines of {file.name} are not an utterance and one label",
            "Put a space between the two, and none inside the label.",
        )
        return table
    inverse: Table = {}
    for label, line in table.items():
        for key in line.rest.split():
            _add(inverse, key, Line(label, line.origin))
    return inverse


def _label(keys: list[tuple[str, str]], tables: list[_Labels]) -> str | None:
    """That of the finest unit that has one. A table of utterances may list recordings instead."""
    for unit, key in keys:
        own = (labels for labels in tables if labels.unit in (unit, unit.replace("reco", "utt")))
        if lines := [labels.table[key] for labels in own if key in labels.table]:
            for other in (line for line in lines if line.rest != lines[0].rest):
                raise UserError(
                    f"{lines[0].origin} labels '{key}' as {lines[0].rest}, but {other.origin} as "
                    f"{other.rest}. Correct one, or delete the table that is out of date."
                )
            return lines[0].rest
    return None
