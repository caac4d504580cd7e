"""`table` and `plot`: the leaderboard's figures, sized for a paper."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast, get_args

from ... import UserError
from ..._utils.files import atomic
from ..._utils.progress import say
from ..._utils.spreadsheets import csv_text
from ..._utils.wording import printable, some
from ...leaderboard.comparison.board import load_board, slug
from ...leaderboard.comparison.finding import RUNS
from ...leaderboard.comparison.naming import value_text
from ...leaderboard.comparison.readings import Reading
from ...leaderboard.comparison.rows import grouped
from ...leaderboard.comparison.selection import selected
from ...leaderboard.site import axes, wording
from ...leaderboard.site.against import against
from ...leaderboard.site.captions import Spread
from ...leaderboard.site.renaming import Renaming
from ...leaderboard.site.side_by_side import SideBySide
from ...leaderboard.typesetting import latex, tables, widths
from ...leaderboard.typesetting.spelling import Spelling

Names = str | Sequence[str]
"""A list, or one text with commas."""


def table(
    *folders: str | Path,
    out: str | Path | None = None,
    rows: str | None = None,
    metrics: Names = (),
    splits: Names = (),
    only: Mapping[str, Any] | None = None,
    names: Mapping[str, str] | None = None,
    spread: str = "seeds",
    width: str | None = None,
    caption: str | None = None,
    label: str | None = None,
) -> dict[str, Any]:
    """Systems, or the values of the key `rows`, by test splits. `out` is a .tex, .md or .csv file.

    `only` keeps the rows that have one of some values, as in `{"head": ["linear", "lda"]}`.
    `names` renames rows and columns, as in `{"wavlm-base layers=6": "WavLM"}`.
    Gives the `caption`, `label`, `notes`, `cells`, and the table as `markdown`.
    """
    kind, width_pt = _kind(out, ("tex", "md", "csv")), widths.points(width) if width else None
    if label is not None and not re.fullmatch(r"[A-Za-z0-9:._/+-]+", label):
        raise UserError(f"LaTeX cannot take '{label}' as a label. Use letters, digits and :._/+-")
    unused = {"width": width, "label": label} if kind != "tex" else {}
    for name, value in (unused | ({"caption": caption} if kind == "csv" else {})).items():
        if value is not None:
            say(f"The {name} is not used, as the table is not written as LaTeX.")
    spread, rename = _spread(spread), Renaming(names)
    grid = SideBySide(_readings(folders, rows, splits, metrics, only), rename, rows, spread)
    made = grid.table(label or _label(Path(out or "results").stem))
    rename.check()
    if caption:  # a reader still has to be told what the spread and the bold are
        made = replace(made, title=caption, caption="", notes=[made.caption, *made.notes])
    markdown = printable(tables.markdown(made))
    if kind == "tex":
        _say_spelling(latex.spelling([made]))
    texts = {
        "tex": lambda: printable(latex.latex([made], width_pt)),
        "md": lambda: markdown,
        "csv": lambda: csv_text(grid.csv_rows()),
    }
    return {
        "file": _write(out, texts[kind]().encode()) if out and kind else None,
        "caption": made.whole_caption,
        "label": made.label,
        "notes": list(made.notes),
        "cells": grid.records(),
        "markdown": markdown,
    }


def plot(
    *folders: str | Path,
    x: str,
    out: str | Path,
    metric: str | None = None,
    splits: Names = (),
    only: Mapping[str, Any] | None = None,
    names: Mapping[str, str] | None = None,
    spread: str = "interval",
    width: str = "column",
) -> dict[str, Any]:
    """A metric against the key `x`, or against `cost`, `size` or `time`, as .pdf, .svg or .png.

    Without `splits`, it is on each task's first split with new voices.
    `names` renames legend entries, axes and named places on them.
    Gives a `caption` for the figure, and its `points`.
    """
    from ...leaderboard.site import drawing  # Importing matplotlib takes most of a second.

    kind, width_pt = _kind(out, ("pdf", "svg", "png")) or "", widths.points(width)
    spread, key = _spread(spread), None if x in axes.COSTS else x
    read = _readings(folders, key, splits, [metric] if metric else [], only)
    read, rename = read if splits else _on_first_splits(read), Renaming(names)
    chart, points = against(read, x, spread, width_pt, rename)
    rename.check()
    _say_spelling(drawing.spelling(chart))
    file = _write(out, drawing.for_paper(chart, kind, width_pt))
    return {"file": file, "caption": f"{chart.title}. {chart.caption}", "points": points}


def _readings(
    folders: Sequence[str | Path],
    key: str | None,
    splits: Names,
    metrics: Names,
    only: Mapping[str, Any] | None,
) -> list[Reading]:
    board = load_board([Path(folder).expanduser() for folder in folders] or [RUNS])
    for message in board.skipped.values():
        say(message)
    wanted = {name: _listed(values) for name, values in (only or {}).items()}
    read, left_out = selected(board, key, _listed(splits), _listed(metrics), wanted)
    _say_left_out(left_out, "the key, split or metric")
    return read


def _on_first_splits(readings: Sequence[Reading]) -> list[Reading]:
    firsts = [own[0].place for own in grouped(readings, lambda each: each.place.task).values()]
    kept = [each for each in readings if each.place in firsts]
    rows = {each.stop.row for each in readings} - {each.stop.row for each in kept}
    splits = " or ".join(dict.fromkeys(place.split for place in firsts))
    _say_left_out(sorted(str(row.name) for row in rows), f"the split {splits}")
    return kept


def _say_left_out(names: Sequence[str], lacking: str) -> None:
    if names:
        count, listed = wording.counted(len(names), "row"), some(names, 3, "; ")
        say(printable(f"Left out for want of {lacking}: {count} ({listed})."))


def _listed(values: Any) -> list[str]:
    if isinstance(values, str):
        values = re.split(r",(?![^\[]*\])", values)  # not within a list's brackets
    values = values if isinstance(values, Sequence) else [values]
    return list(dict.fromkeys(value_text(value).strip() for value in values))


def _label(stem: str) -> str:
    return f"tab:{slug(Spelling([stem], str.isascii)(stem))}"


def _kind(out: str | Path | None, kinds: Sequence[str]) -> str | None:
    if out is None:
        return None
    if (kind := Path(out).suffix[1:].lower()) not in kinds:
        endings = ", ".join(f".{kind}" for kind in kinds)
        raise UserError(f"Cannot tell the format of {out}. End its name in one of {endings}.")
    return kind


def _spread(name: str) -> Spread:
    if name not in get_args(Spread):
        raise UserError.unknown("spread", name, get_args(Spread))
    return cast(Spread, name)


def _say_spelling(spell: Spelling) -> None:
    if changes := [f"{word} as {new}" for word, new in spell.changes.items()]:
        say(printable(f"The font lacks some letters, so it spells {some(changes, 5)}."))


def _write(out: str | Path, content: bytes) -> str:
    path = Path(out).expanduser().absolute()
    with atomic(path) as scratch:
        scratch.write_bytes(content)
    return str(path)
