"""Weights & Biases, off unless asked for. A run is sent once its folder is safely written."""

import os
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..._utils.errors import reason
from ..._utils.files import digest
from ..._utils.progress import say
from ...leaderboard.record.schema import Result
from ...leaderboard.record.storage import read_result
from ..runs.cell import Cell

# By default W&B waits for ever for a connection that has gone.
_UPLOAD_SECONDS = 300


def track(cells: Sequence[Cell]) -> None:
    """One W&B run for each cell that has not been sent yet, grouped by their `out` folder."""
    for cell in cells:
        wandb = cell.config.wandb
        if wandb.mode == "disabled" or not cell.run_dir:
            continue
        result = read_result(cell.run_dir)
        sent = (
            cell.status_file.folder
            / f"{result['id']}.wandb-{digest([vars(wandb), result['data']])}"
        )
        if sent.exists():
            continue
        try:
            _send(cell, result)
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
        # WANDB_RUN_ID and WANDB_RESUME, left by other work, would merge all cells into one run.
        id=uuid.uuid4().hex[:12],
        resume="never",
        project=settings.project,
        entity=settings.entity,
        group=out.name,
        name=cell.status_file.label,
        config=result["config"] | {"run_id": result["id"]},
        dir=out,
        reinit="create_new",
        settings=wandb.Settings(
            silent=True,
            finish_timeout=_UPLOAD_SECONDS,
            finish_timeout_raises=True,
            # This process did not train, so its console, code and system figures would mislead.
            console="off",
            save_code=False,
            disable_git=True,
            x_disable_stats=True,
            x_disable_meta=True,
            x_save_requirements=False,
        ),
    ) as run:
        for epoch in result.get("training", {}).get("history", []):
            run.log(dict(epoch), step=epoch["epoch"])
        for split, metrics in result["metrics"].items():
            numbers = {name: v for name, v in metrics.items() if isinstance(v, int | float)}
            run.summary.update({f"{split}/{name}": value for name, value in numbers.items()})
            if confusion := metrics.get("confusion"):
                run.log({f"{split}/confusion": _confusion_chart(confusion, split)})
        run.summary.update({f"cost/{name}": value for name, value in result["cost"].items()})


def _confusion_chart(confusion: dict[str, dict[str, int]], title: str) -> Any:
    """W&B's own chart, which its `confusion_matrix` can only build from every clip's labels."""
    import wandb

    columns: Any = ["Actual", "Predicted", "nPredictions"]
    counts: Any = [[true, *answer] for true, row in confusion.items() for answer in row.items()]
    table, fields = wandb.Table(columns, counts), {name: name for name in columns}
    return wandb.plot_table("wandb/confusion_matrix/v1", table, fields, {"title": title})
