"""Finding run folders and reading them with care: they may be anyone's, and damaged."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import polars as pl

from ... import UserError
from ..._utils.files import read_text
from ...tasks.metrics.baselines import train_counts
from ...tasks.metrics.classification import of_recalls
from ..record import layout, storage
from ..record.schema import Attribution, Result, is_one_for_each_state
from ..record.summary import GROUP_CLIPS, Summary

_FAULTS = (*storage.JSON_FAULTS, pl.exceptions.PolarsError)


class SplitKey(NamedTuple):
    """Runs can be ranked together on a split if they share all of this."""

    name: str
    fingerprint: str
    grouping: str


@dataclass(frozen=True)
class Split:
    """What ranking needs of one run on one split."""

    metrics: dict[str, float]
    left_out: np.ndarray | None
    """The ranking metric without each group; None if it has no jackknife."""
    group_clips: np.ndarray
    summary: Summary
    """Without the lists that only a row's page shows."""
    clips_by_language: dict[str, int]
    """Empty if no language is predicted."""
    recall: dict[str, float]
    """By language."""

    @property
    def weakest(self) -> str | None:
        """The language with the lowest recall."""
        return min(sorted(self.recall), key=self.recall.__getitem__, default=None)


@dataclass(frozen=True, eq=False)
class Run:
    folder: Path
    result: Result
    """Without `metrics`, whose confusion counts would fill the memory of a large board."""
    splits: dict[SplitKey, Split]
    attribution: Attribution | None
    members: list[Result]
    """Of a fusion; their `metrics` hold single numbers only."""

    @property
    def systems(self) -> list[Result]:
        """A fusion's members, or else the run itself."""
        return self.members or [self.result]

    @property
    def seed(self) -> Any:
        return self.result["config"].get("seed")


def load_runs(folders: Sequence[Path]) -> tuple[list[Run], dict[Path, str]]:
    """Every whole run under `folders`, and a message for each damaged one."""
    runs, skipped = [], {}
    for folder in run_folders(folders):
        try:
            result = storage.read_result(folder)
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


def run_folders(folders: Sequence[Path]) -> Iterator[Path]:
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
    members = [storage.read_result(layout.member_dir(folder, n + 1)) for n in range(count)]
    for member in members:
        member["metrics"] = {split: single_numbers(own) for split, own in member["metrics"].items()}
    return members


def single_numbers(metrics: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in metrics.items() if isinstance(value, int | float)}


def _read_splits(folder: Path, result: Result) -> dict[SplitKey, Split]:
    metric = storage.ranking_metric(result)
    names = [name for name in result["metrics"] if name not in storage.UNRANKED_SPLITS]
    try:
        train_counts(result["data"])  # The audit has no type that would have caught damage.
        splits = dict(_read_split(folder, result, name) for name in names)
    except _FAULTS as error:
        raise storage.damaged(folder, error) from error
    if not any(metric in split.metrics for split in splits.values()):
        raise UserError(
            f"{folder} has no '{metric}' on any test split, so it cannot be ranked. "
            "Repeat the run with test clips in the trained languages."
        )
    return splits


def _read_split(folder: Path, result: Result, name: str) -> tuple[SplitKey, Split]:
    stored, metric = result["metrics"][name], storage.ranking_metric(result)
    summary, groups = storage.read_summary(folder, result, name)
    msgspec.convert(stored.get(metric), float | None)
    clips = {language: sum(row.values()) for language, row in stored.get("confusion", {}).items()}
    if clips and not sum(clips.values()) == stored["n"] == summary["clips"]:
        raise ValueError(f"the scores and metrics of '{name}' count different clips")
    left_out = groups[metric].to_numpy() if metric in groups else None
    sizes = groups[GROUP_CLIPS].to_numpy() if summary["clips"] else np.zeros(0)
    if (len(sizes), sizes.sum()) != (summary["groups"], summary["clips"]):
        raise ValueError(f"the summary of '{name}' has the wrong number of groups")
    key = SplitKey(name, result["data"]["splits"][name]["fingerprint"], summary["grouping"])
    summary.update(breakdowns=[], pairs=[], mistakes=[])
    recall = msgspec.convert(stored.get("recall", {}), dict[str, float])
    numbers = single_numbers(stored) | of_recalls(recall)  # which older runs lack
    return key, Split(numbers, left_out, sizes, summary, clips, recall)


def _read_attribution(path: Path) -> Attribution | None:
    if not path.is_file():
        return None
    found = msgspec.json.decode(read_text(path), type=Attribution)
    if not is_one_for_each_state(found):
        raise ValueError("it does not hold one number for each state")
    return found
