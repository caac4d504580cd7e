"""From what a user typed, a run folder or a system's name, to its runs."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from ... import UserError
from ..._utils.files import names_path
from ..._utils.progress import say_once
from ..record.layout import RESULT_FILE
from ..record.schema import Result, flat_config
from ..record.storage import read_result
from .naming import (
    RATES,
    Name,
    alone,
    as_fused,
    canonical,
    marks,
    selection,
    system_name,
    value_text,
)
from .paths import corpus_name
from .rows import Row, dev_loss, grouped, to_rows
from .runs import Run, read_members, run_folders

RUNS = Path("runs")
_WITHIN_A_ROW = ("seed", *RATES)
_LISTED = 20

Left = set[tuple[str, str]]
"""The settings of a name that were not typed."""


class _Typed(NamedTuple):
    title: str
    settings: dict[str, str]
    members: str
    """What a fusion's name has in brackets."""


def run_folder(typed: str | Path) -> Path:
    """A folder as it is. For a name, that of the row's seed with the best dev loss."""
    if is_run_folder(typed):
        return Path(typed).expanduser()
    row = find_row(typed)
    best = min(row.runs, key=lambda run: dev_loss([run]))
    why = f", the best on dev of its {len(row.runs)} seeds" if row.runs[1:] else ""
    say_once(" ".join(filter(None, [f"{row.name} is {best.folder}{why}.", row.choice])))
    return best.folder


def is_run_folder(typed: str | Path) -> bool:
    return names_path(os.path.join(typed, RESULT_FILE))  # noqa: PTH118 - a name may be any text


def find_row(typed: str | Path) -> Row:
    """The row of `NAME` under `runs`, or of `FOLDER/NAME`. Its runs hold no scores.

    Settings may be left out, if the row with the fewest others has none that a rival lacks.
    """
    folder, text = _place(str(typed))
    runs = read_runs([folder] * folder.is_dir())
    asked, rows = _parse(text), to_rows(runs)
    # A selection's candidates are no rows on the board, but have names of their own.
    parts = to_rows([replace(r, result=alone(r.result)) for r in runs if selection(r.result)])
    whole, partial = _matches(asked, rows), _matches(asked, parts)
    is_exact = set() in partial.values() and set() not in whole.values()
    found = partial if is_exact or not whole else whole
    if not found:
        raise _unknown(str(typed), text, folder, rows)
    fewest = [row for row, left in found.items() if all(left <= other for other in found.values())]
    if len(fewest) != 1:
        fault = f"'{text}' fits several systems under {folder}"
        rivals = [row for row, left in found.items() if not any(o < left for o in found.values())]
        raise UserError.listing(
            fault, sorted(distinct_names(rivals)), "Give one of these, in quotes."
        )
    return fewest[0]


def read_runs(folders: Sequence[Path]) -> list[Run]:
    """Only the results, which is all that names and choices need."""
    runs = []
    for run_dir in run_folders(folders):
        with suppress(UserError):  # the leaderboard reports it
            result = read_result(run_dir)
            result["metrics"] = {}
            runs.append(Run(run_dir, result, {}, None, read_members(run_dir, result)))
    return runs


def _place(typed: str) -> tuple[Path, str]:
    """A name may hold a `/` of its own, as a Hub id does."""
    for slash in reversed([found.start() for found in re.finditer("/", typed)]):
        if names_path(typed[:slash]):
            folder = Path(typed[:slash]).expanduser()
            # A mistyped path must not start a search of a whole disk.
            if any(any(folder.glob("*/" * depth + RESULT_FILE)) for depth in (1, 2, 3)):
                return folder, typed[slash + 1 :]
            break
    return RUNS, typed


def _parse(text: str) -> _Typed:
    text, members = re.sub(r"\s*=\s*", "=", text.strip()), ""
    if fusion := re.fullmatch(r"(fusion|calibrated)\s*\((.*)\)(.*)", text, re.IGNORECASE):
        text, members = f"{fusion[1]} {fusion[3].strip()}", fusion[2]
    title, *pairs = re.split(r"\s+(?=[\w.-]+=)", f" {text}")
    settings = {_key(key): value for key, _, value in (pair.partition("=") for pair in pairs)}
    title = title.strip() or settings.pop("upstream", "") or settings.get("head", "")
    return _Typed(title, settings, members)


def _matches(asked: _Typed, rows: Sequence[Row]) -> dict[Row, Left]:
    settings = dict(asked.settings)
    mark = settings.pop("id", "").strip().lower()
    within = {key: settings.pop(key) for key in asked.settings if _known_as(key, _WITHIN_A_ROW)}
    found, own = {}, asked._replace(settings=settings)
    for row in rows:
        left = _left_of_fusion(own, row) if row.is_fused else _left_of(own, row.name, row.result)
        if left is None or not _has_mark(row, mark):
            continue
        if within:
            runs = [run for run in row.all_runs if _agrees(within, _values(run.result))]
            name = row.name.adding(within)
            found |= {replace(narrowed, name=name): left for narrowed in to_rows(runs)}
        else:
            found[row] = left
    exact = {row: left for row, left in found.items() if row.name.settings.get("id") == mark}
    return exact or found


def _has_mark(row: Row, mark: str) -> bool:
    own = [each for run in row.all_runs for each in marks(run.folder, run.result)]
    return any(each.startswith(mark) for each in [*own, row.name.settings.get("id", "")])


def _left_of(asked: _Typed, name: Name, result: Result) -> Left | None:
    """None unless all that was typed is true of this system, by its name or by default."""
    values = _values(result) | {key: [value] for key, value in name.settings.items()}
    if canonical(asked.title) != canonical(name.title) or not _agrees(asked.settings, values):
        return None
    typed = {"id", *(_known_as(key, values) for key in asked.settings)}
    return {(key, value) for key, value in name.settings.items() if key not in typed}


def _left_of_fusion(asked: _Typed, row: Row) -> Left | None:
    left = _left_of(asked, row.name, row.result)
    for separator in (r",\s+", ",") if left is not None else ():
        typed = sorted(_members(asked.members, separator), key=lambda each: -len(each.settings))
        members, all_left = as_fused(row.runs[0].members), set(left or ())
        for member in typed if len(typed) == len(members) else ():
            lefts = [_left_of(member, system_name(result), result) for result in members]
            if not (fits := [(len(own), n, own) for n, own in enumerate(lefts) if own is not None]):
                break
            _, number, own = min(fits)
            all_left |= {(f"{member.title} {key}", value) for key, value in own}
            del members[number]
        if not members:
            return all_left
    return None


def _members(text: str, separator: str) -> Iterator[_Typed]:
    for member in re.split(separator, text):
        count, name = re.findall(r"\A\s*(?:(\d{1,3})\s*(?:[×*]|x\s))?(.*)", member)[0]
        yield from [_parse(name)] * int(count or 1)


def _values(result: Result) -> dict[str, list[Any]]:
    """What each key may be said to be in this run."""
    values = {key: [value] for key, value in flat_config(result["config"]).items()}
    values["data"] = [*values.get("data", []), corpus_name(result)]
    values["dev"] = ["auto"] if "folds" in result["data"] else ["auto", "given"]
    return values


def _agrees(settings: dict[str, str], values: dict[str, list[Any]]) -> bool:
    def spellings(key: str) -> Iterator[Any]:
        for text in map(value_text, values.get(_known_as(key, values) or key, [None])):
            yield canonical(text)
            yield from [canonical(Path(text).name)] if text.startswith("/") else []

    return all(
        {canonical(text), canonical(os.path.abspath(text))} & set(spellings(key))  # noqa: PTH100
        for key, text in settings.items()
    )


def _known_as(typed: str, keys: Any) -> str | None:
    """`epochs` will do for `train.epochs`."""
    whole = (key for key in keys if _key(key) == typed)
    return next(whole, None) or next((k for k in keys if _key(k).endswith(f".{typed}")), None)


def _key(text: str) -> str:
    return text.lower().replace("-", "_")


def distinct_names(rows: Sequence[Row]) -> list[str]:
    """Their names, with as much else as it takes to find each among all of these rows.

    A name leaves out its task's defaults, so it may also fit another task's row of that upstream.
    """
    names = {row: row.name for row in rows}
    for key in ("data", "task", "mono"):
        for alike in grouped(rows, lambda row: canonical(row.name.title)).values():
            values = {row: value_text(_values(row.result).get(key, [None])[-1]) for row in alike}
            if len(set(values.values())) > 1:
                names |= {row: names[row].adding({key: values[row]}) for row in alike}
    uses = Counter(map(str, names.values()))
    for row, name in names.items():
        if uses[str(name)] > 1:
            oldest = row.all_runs[0]
            names[row] = name.adding({"id": marks(oldest.folder, oldest.result)[1]})
    return list(map(str, names.values()))


def _unknown(typed: str, text: str, folder: Path, rows: Sequence[Row]) -> UserError:
    fault = f"{typed} holds no finished run"
    if not rows:
        return UserError(
            f"{fault}, and there are no runs under {folder} to look it up in as a name. "
            f"Give a folder that has {RESULT_FILE}, or a system's name as FOLDER/NAME."
        )
    names = get_close_matches(text.lower(), {str(row.name) for row in rows}, _LISTED, cutoff=0)
    return UserError.listing(
        f"{fault}, and no system under {folder} is named '{text}'. The nearest are",
        names,
        "Give one of these in quotes, or a run's folder. Runs elsewhere are FOLDER/NAME.",
    )
