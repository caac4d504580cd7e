"""Finished runs as a DataFrame."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from ... import UserError
from ..._utils.progress import say
from ...leaderboard.comparison.naming import upstream_name
from ...leaderboard.comparison.rows import Row, to_rows
from ...leaderboard.comparison.runs import Run, read_members, run_folders, single_numbers
from ...leaderboard.record.schema import flat_config
from ...leaderboard.record.storage import read_result


def results(*folders: str | Path | Sequence[str | Path]) -> pd.DataFrame:
    """One row for each run and split under some folders, by default `runs`. Rates are fractions.

    It has a column for each metric, config key and cost. `system` is the name on the leaderboard.
    `chosen` is false for a run that does not count there: a repeat, or one that lost on dev.
    """
    lists = ([each] if isinstance(each, str | Path) else each for each in folders or ["runs"])
    tops, runs = [Path(folder).expanduser() for own in lists for folder in own], []
    for run_dir in run_folders(tops):
        try:
            result = read_result(run_dir)
            result["metrics"] = {split: _numbers(own) for split, own in result["metrics"].items()}
            runs.append(Run(run_dir, result, {}, None, read_members(run_dir, result)))
        except UserError as error:
            say(str(error))
    if not runs:
        raise UserError(f"No finished run lies under {', '.join(map(str, tops))}. Check the path.")
    lines = [
        {"system": str(row.name), "seed": run.seed, "split": split, **figures, **_facts(row, run)}
        for row in to_rows(runs)
        for run in row.all_runs
        for split, figures in run.result["metrics"].items()
    ]
    return pd.DataFrame(lines)


def _numbers(metrics: dict[str, Any]) -> dict[str, float]:
    numbers = single_numbers(metrics)
    return {"clips": numbers.pop("n"), **numbers}


def _facts(row: Row, run: Run) -> dict[str, Any]:
    result = run.result
    settings = {
        key: ",".join(map(str, value)) if isinstance(value, list) else value  # pandas can group it
        for key, value in flat_config(result["config"]).items()
    }
    return {
        "dev_loss": result.get("training", {}).get("dev_loss"),
        "chosen": run in row.runs,
        "folder": result["run_dir"],
        "corpus": result["data"]["name"],
        **settings,
        "task": result["task"]["name"],
        "upstream": upstream_name(result) if "upstream" in result else None,
        **flat_config({"cost": result["cost"]}),
    }
