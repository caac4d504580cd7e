"""Finding run folders and reading them with care: they may be anyone's, and damaged."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, cast, get_args, get_origin, get_type_hints, is_typeddict

import numpy as np
import polars as pl

from ... import UserError
from ..._utils.files import read_text
from ..record import layout, storage
from ..record.storage import Attribution, Result
from ..record.summary import Summary

_FAULTS = (ValueError, KeyError, TypeError, AttributeError, pl.exceptions.PolarsError)


@dataclass(frozen=True)
class Split:
    """What ranking needs of one run on one split."""

    metrics: dict[str, float]
    left_out: np.ndarray | None
    """The ranking metric without each group; None if it has no jackknife."""
    summary: Summary
    """Without the lists that only a row's page shows."""


@dataclass(frozen=True)
class Run:
    folder: Path
    result: Result
    """Without `metrics`, whose confusion counts would fill the memory of a large board."""
    splits: dict[str, Split]
    attribution: Attribution | None
    members: list[Result]
    """Of a fusion; their `metrics` hold single numbers only."""


def load_runs(folders: Sequence[Path]) -> tuple[list[Run], dict[Path, str]]:
    """Every whole run under `folders`, and a message for each damaged one."""
    runs, skipped = [], {}
    for folder in _run_folders(folders):
        try:
            result = read_checked_result(folder)
            splits, members = _read_splits(folder, result), read_members(folder, result)
        except UserError as error:
            skipped[folder] = str(error)
            continue
        try:
            attribution = _read_attribution(folder / layout.ATTRIBUTION_FILE)
        except (UserError, *_FAULTS) as error:
            attribution = None
            skipped[folder / layout.ATTRIBUTION_FILE] = (
                f"{folder / layout.ATTRIBUTION_FILE} is damaged ({error}). "
                "The run is ranked without it; repeat `lidbench attribute`."
            )
        result["metrics"] = {}
        runs.append(Run(folder, result, splits, attribution, members))
    return runs, skipped


def read_checked_result(folder: Path) -> Result:
    result = storage.read_result(folder)
    try:
        _check(result, Result, "result")
        directions = set(result["task"]["metrics"].values())
        if not directions or not directions <= {"higher", "lower"}:
            raise ValueError("task.metrics must say 'higher' or 'lower'")
        if "fusion" in result and not result["fusion"]["members"]:
            raise ValueError("fusion.members is empty")
        if missing := {"train", *result["metrics"]} - result["data"]["splits"].keys():
            raise ValueError(f"data.splits lacks {min(missing)}")
    except ValueError as error:
        raise _damaged(folder / layout.RESULT_FILE, error) from error
    return result


def _run_folders(folders: Sequence[Path]) -> Iterator[Path]:
    visited = set()
    for top in folders:
        if not top.is_dir():
            raise UserError(f"{top} is not a folder. Give the folder that holds your runs.")
        for folder, subfolders, files in os.walk(top, followlinks=True):
            real = os.path.realpath(folder)
            is_new, is_run = real not in visited, layout.RESULT_FILE in files
            visited.add(real)
            inside = subfolders if is_new and not is_run else []
            subfolders[:] = sorted(name for name in inside if not name.startswith("."))
            if is_new and is_run:
                yield Path(folder)


def read_members(folder: Path, result: Result) -> list[Result]:
    """The results of the runs that a fusion holds; none for any other run."""
    count = len(result["fusion"]["members"]) if "fusion" in result else 0
    members = [read_checked_result(layout.member_dir(folder, n + 1)) for n in range(count)]
    for member in members:
        member["metrics"] = {split: _numbers(own) for split, own in member["metrics"].items()}
    return members


def _numbers(metrics: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in metrics.items() if _is_number(value)}


def _read_splits(folder: Path, result: Result) -> dict[str, Split]:
    metric = storage.ranking_metric(result)
    names = [name for name in result["metrics"] if name not in storage.UNRANKED_SPLITS]
    splits = {name: _read_split(folder, result, name) for name in names}
    if not any(metric in split.metrics for split in splits.values()):
        raise UserError(
            f"{folder} has no '{metric}' on any test split, so it cannot be ranked. "
            "Repeat the run with test clips in the trained languages."
        )
    return splits


def _read_split(folder: Path, result: Result, name: str) -> Split:
    stored, metric = result["metrics"][name], storage.ranking_metric(result)
    try:
        summary, left_out = storage.read_summary(folder, result, name)
        _check(summary, Summary, "summary")
        _check(stored.get(metric), float | None, metric)
        if "confusion" in stored:
            counted = sum(sum(row.values()) for row in stored["confusion"].values())
            if not counted == stored["n"] == summary["clips"]:
                raise ValueError(f"the scores and metrics of '{name}' count different clips")
        jackknife = left_out.get_column(metric, default=None)
        if jackknife is not None and len(jackknife) != summary["groups"]:
            raise ValueError(f"the summary of '{name}' has the wrong number of groups")
    except _FAULTS as error:
        raise _damaged(folder, error) from error
    return Split(
        _numbers(stored),
        None if jackknife is None else jackknife.to_numpy(),
        {**summary, "breakdowns": [], "pairs": [], "mistakes": []},
    )


def _read_attribution(path: Path) -> Attribution | None:
    if not path.is_file():
        return None
    found = json.loads(read_text(path))
    _check(found, Attribution, "attribution")
    series = [found[key] for key in ("integrated_gradients", "weights", "ablation", "probes")]
    series += [*found["by_language"].values(), *found["by_domain"].values()]
    if not found["states"] or any(len(each) != len(found["states"]) for each in series if each):
        raise ValueError("it does not hold one number for each state")
    return cast(Attribution, found)


def _damaged(path: Path, error: Exception) -> UserError:
    fault = f"{error} is missing" if isinstance(error, KeyError) else error
    return UserError(f"{path} is damaged ({fault}). Delete the run's folder and repeat the run.")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


_fields = cache(get_type_hints)


def _check(value: Any, kind: Any, where: str) -> None:
    """Raise ValueError unless JSON `value` has the annotated type `kind`."""
    origin = get_origin(kind)
    if kind is Any:
        return
    if origin is UnionType:
        if value is not None:
            _check(value, get_args(kind)[0], where)
    elif is_typeddict(kind) and isinstance(value, dict):
        for name, field in _fields(kind).items():
            if name in value:
                _check(value[name], field, f"{where}.{name}")
            elif name in kind.__required_keys__:
                raise ValueError(f"{where}.{name} is missing")
    elif origin is not None and isinstance(value, origin):
        item_kind = get_args(kind)[-1]
        for item in value.values() if isinstance(value, dict) else value:
            _check(item, item_kind, where)
    elif not (_is_number(value) if kind is float else type(value) is kind):
        raise ValueError(f"{where} cannot be {value!r:.40}")
