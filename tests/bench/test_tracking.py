import os
import sys
from pathlib import Path

import pytest
from helpers import spy

from lidbench.bench import run, sweep
from lidbench.bench.execution import local
from lidbench.bench.runs.status import statuses


@pytest.fixture
def keys(toy, monkeypatch):
    monkeypatch.setattr(local, "call_in_workers", lambda job, *_: job() or 0)
    return {"data": toy, "upstream": spy("Spectra"), "train.epochs": 1, "wandb.mode": "offline"}


def test_three_cells_are_three_runs_whatever_run_the_environment_names(keys, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_RUN_ID", "earlier")
    monkeypatch.setenv("WANDB_RESUME", "must")
    wandb.teardown()  # it reads the environment once
    try:
        sweep(keys, seed="1,2,3")
    finally:
        wandb.teardown()
    logs = list(Path("runs/wandb").glob("offline-run-*/run-*.wandb"))
    assert len({log.name for log in logs}) == 3
    assert not list(Path("runs/wandb").glob("*/files/requirements.txt"))
    assert os.environ["WANDB_RUN_ID"] == "earlier"


def test_without_wandb_the_leaderboard_is_built_and_nothing_counts_as_sent(keys, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "wandb", None)
        assert Path(sweep(keys)["leaderboard"]).is_file()
    assert [cell["state"] for cell in statuses(Path("runs"))] == ["done"]
    run(keys)
    assert len(list(Path("runs/wandb").glob("offline-run-*"))) == 1
