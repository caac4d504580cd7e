"""Weights & Biases, off unless asked for. A run is sent once its folder is safely written."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..leaderboard.record import Result, read_result
from ..tasks.files import digest
from ..tasks.progress import say
from .errors import reason
from .runs.cell import Cell


def track(cells: Sequence[Cell]) -> None:
    """One W&B run for each cell that has not been sent yet, grouped by their `out` folder."""
    for cell in cells:
        wandb = cell.config.wandb
        sent = cell.slot.folder / f"{cell.id}.wandb-{digest(vars(wandb))}"
        if wandb.mode == "disabled" or sent.exists():
            continue
        try:
            _send(cell, read_result(cell.run_dir))
        except Exception as error:  # whatever W&B does, the results stand
            say(f"W&B failed ({reason(error)}). The results are saved; the same command retries.")
            return
        sent.touch()


def _send(cell: Cell, result: Result) -> None:
    # Crash reports would leave the machine even when the run is offline.
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    settings, out = cell.config.wandb, Path(cell.config.out)
    mode: Any = settings.mode
    with wandb.init(
        mode=mode,
        project=settings.project,
        entity=settings.entity,
        group=out.name,
        name=cell.slot.label,
        config=result["config"] | {"run_id": result["id"]},
        dir=out,
        reinit="create_new",
        # This process did not train, so its console, code and system figures would mislead.
        settings=wandb.Settings(
            silent=True, console="off", disable_git=True, x_disable_stats=True, x_disable_meta=True
        ),
    ) as run:
        for epoch in result["training"]["history"]:
            run.log(dict(epoch), step=epoch["epoch"])
        for split, metrics in result["metrics"].items():
            numbers = {name: v for name, v in metrics.items() if isinstance(v, int | float)}
            run.summary.update({f"{split}/{name}": value for name, value in numbers.items()})
            counts: Any = [
                [true, predicted, count]
                for true, row in metrics.get("confusion", {}).items()
                for predicted, count in row.items()
            ]
            table = wandb.Table(["Actual", "Predicted", "nPredictions"], counts)
            fields = {name: name for name in ("Actual", "Predicted", "nPredictions")}
            chart = wandb.plot_table("wandb/confusion_matrix/v1", table, fields, {"title": split})
            run.log({f"{split}/confusion": chart})
        run.summary.update({f"cost/{name}": value for name, value in result["cost"].items()})
