"""The tables of a Kaldi folder, and the labels that they give to its utterances."""

import re
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ... import UserError
from .common import Row, numbered_lines

_COLUMNS = {"lang": "language", "lid": "language", "spk": "speaker"}
_REQUIRED = ("speaker", "language")  # in this order, since a speaker may have a language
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


def read_table(path: Path, root: Path) -> Table:
    """By each line's first word. A file that is not there is empty."""
    table: Table = {}
    for origin, line in numbered_lines(path, root) if path.is_file() else ():
        key, *rest = line.split(maxsplit=1)
        _add(table, key, Line("".join(rest).strip(), origin))
    return table


def refuse(lines: list[Line], fault: str, next_step: str) -> None:
    if lines:
        items = [f"{line.origin}: {line.rest[:200]}" for line in lines]
        raise UserError.listing(fault, items, next_step)


def add_labels(
    rows: list[Row], recordings: list[str], folder: Path, root: Path, excluded: Counter[str]
) -> dict[str, list[str]]:
    """Give each row a column for every table like `utt2lang`; return each column's tables."""
    found = _label_tables(folder, root)
    used = {}
    for column in sorted(found, key=lambda column: (column != "speaker", column)):
        tables = sorted(found[column], key=lambda labels: _UNITS.index(labels.unit))
        used[column] = [labels.file.name for labels in tables]
        name = f"{column}_" if rows and column in rows[0] else column
        for row, recording in zip(rows, recordings, strict=True):
            keys = {"utt": row["id"], "spk": row.get("speaker"), "reco": recording}
            row[name] = _label(keys, tables)
        if column in _REQUIRED:
            refuse(
                [Line(row["id"], row["origin"]) for row in rows if row[name] is None],
                f"These utterances are not in {' or '.join(used[column])}",
                "Add them there, or delete them here.",
            )
    known = {*recordings, *(row["id"] for row in rows)}
    for labels in [labels for labels in found.get("language", ()) if labels.unit == "utt"][:1]:
        excluded["utterances of utt2lang with no audio"] += len(labels.table.keys() - known)
    return used


def _add(table: Table, key: str, line: Line) -> None:
    if key in table:
        raise UserError(
            f"{line.origin} repeats '{key}' of {table[key].origin}. Delete one of the two."
        )
    table[key] = line


def _label_tables(folder: Path, root: Path) -> dict[str, list[_Labels]]:
    found = defaultdict(list)
    for file in sorted(folder.glob("*2*"), reverse=True):  # utt2spk before spk2utt
        unit, _, label = file.name.partition("2")
        is_inverse = unit in _COLUMNS and label in _UNITS
        unit, label = (label, unit) if is_inverse else (unit, label)
        if unit not in _UNITS or not label.isidentifier() or _NO_LABELS.fullmatch(label):
            continue
        column = _COLUMNS.get(label, label)
        # Recipes keep all sorts of things under such names, and only single labels are of use.
        with suppress(*[] if column in _REQUIRED else [UserError]):
            if table := _read_labels(file, root, is_inverse):
                found[column].append(_Labels(file, unit.replace("wav", "reco"), table))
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


def _label(keys: dict[str, str | None], tables: list[_Labels]) -> str | None:
    """That of the finest unit that has one. A table of utterances may list recordings instead."""
    for unit, key in keys.items():
        own = (labels for labels in tables if labels.unit in (unit, unit.replace("reco", "utt")))
        if lines := [labels.table[key] for labels in own if key in labels.table and key]:
            for other in (line for line in lines if line.rest != lines[0].rest):
                raise UserError(
                    f"{lines[0].origin} labels '{key}' as {lines[0].rest}, but {other.origin} as "
                    f"{other.rest}. Correct one, or delete the table that is out of date."
                )
            return lines[0].rest
    return None
