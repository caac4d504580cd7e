"""Watching a run, scoring it when interrupted, and going on with more epochs."""

import re
import sys
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
from helpers import log_probabilities, spy, together, toy_rows, write_rows

from lidbench._utils.files import home
from lidbench.bench import run
from lidbench.bench.cli import main
from lidbench.bench.features import endings
from lidbench.bench.runs.status import statuses
from lidbench.bench.systems import epoch_lines
from lidbench.bench.training import loop

STEPS_PER_EPOCH = 3


@pytest.fixture
def keys(toy, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop, "_CHECKPOINT_SHARE", 1e9)
    monkeypatch.setattr(epoch_lines, "_INTERVAL_SECONDS", 0)
    return {"data": toy, "upstream": spy("Spectra"), "head": spy("Dropped"), "train.batch_size": 8}


@pytest.fixture
def steps(monkeypatch):
    """The numbers of the steps taken. `steps.at[n]` is called before step n."""
    found, take = SimpleNamespace(taken=[], at={}), loop.Trainer.training_step

    def taking(self, step, batches):
        found.at.pop(step.number, lambda: None)()
        found.taken.append(step.number)
        take(self, step, batches)

    monkeypatch.setattr(loop.Trainer, "training_step", taking)
    return found


def interrupt():
    raise KeyboardInterrupt


def assert_same(one, other):
    assert one["training"]["history"] == other["training"]["history"]
    assert np.array_equal(log_probabilities(one), log_probabilities(other))


def test_each_epoch_has_a_line_that_status_repeats(keys, steps, capsys):
    seen = []
    steps.at[2 * STEPS_PER_EPOCH] = lambda: seen.extend(statuses(Path("runs")))
    history = run(keys, train={"epochs": 3})["training"]["history"]
    lines = re.findall("^Epoch.*", capsys.readouterr().err, re.MULTILINE)
    assert lines == [
        f"Epoch {n}/3: train loss {e['train_loss']:.3f}, dev loss {e['dev_loss']:.3f}, "
        f"accuracy {e['dev_accuracy']:.1%}"
        for n, e in enumerate(history, 1)
    ]
    assert [(cell["state"], cell["progress"]) for cell in seen] == [("running", lines[1])]
    assert statuses(Path("runs"))[0]["progress"] is None


@pytest.mark.parametrize("recipe", [{}, {"train.epochs": 9, "train.lr_decay": 0.9}])
def test_an_interrupted_run_is_scored_as_status_says_and_still_resumes(recipe, keys, steps, capsys):
    keys |= recipe | ({} if recipe else {"train.patience": 1, "train.lr": 0.1})
    steps.at[2 * STEPS_PER_EPOCH + 1] = interrupt
    with pytest.raises(KeyboardInterrupt):
        run(keys)
    with pytest.raises(SystemExit):
        main(["status"])
    shown = capsys.readouterr().out
    assert "Epoch 2/" in shown
    steps.taken.clear()
    scored = run(keys, re.findall(r"train\.stop_after=\d+", shown)[0])
    assert not steps.taken
    assert_same(scored, run(keys, "train.stop_after=2", out="unbroken"))
    steps.taken.clear()
    whole = run(keys)
    assert steps.taken[0] == 2 * STEPS_PER_EPOCH + 1
    assert whole["training"]["history"][:2] == scored["training"]["history"]


def test_a_checkpoint_beyond_the_end_is_not_taken(keys, steps):
    steps.at[4 * STEPS_PER_EPOCH] = interrupt
    with pytest.raises(KeyboardInterrupt):
        run(keys, train={"epochs": 9})
    assert_same(*(run(keys, train={"epochs": 2}, out=out) for out in ("runs", "fresh")))


@pytest.mark.parametrize(
    ("recipe", "goes_on"),
    [
        ({}, True),
        ({"head": "linear"}, True),
        ({"train.lr_warmup": 4, "train.average": 2}, True),
        ({"train.lr_warmup": 0.5}, False),
        ({"train.lr_decay": 0.5}, False),
        ({"cache.max_gb": 0}, False),
    ],
)
@pytest.mark.slow(after=3)
def test_more_epochs_go_on_where_the_rates_allow(recipe, goes_on, keys, steps):
    shorter = run(keys | recipe, train={"epochs": 2})
    steps.taken.clear()
    longer = run(keys | recipe, train={"epochs": 5})
    assert steps.taken == list(range(2 * STEPS_PER_EPOCH * goes_on, 5 * STEPS_PER_EPOCH))
    assert longer["run_dir"] != shorter["run_dir"]
    assert_same(longer, run(keys | recipe, train={"epochs": 5}, out="unbroken"))


@pytest.mark.parametrize("rate", [0.003, 0.3])
def test_more_epochs_on_speaker_folds_give_the_unbroken_run(rate, keys, steps, tmp_path):
    rows = [row | {"speaker": row["speaker"].replace("dev", "train")} for row in toy_rows(tmp_path)]
    keys |= {"data": write_rows(tmp_path / "m.csv", rows), "train.lr": rate}
    run(keys, train={"epochs": 3})
    counts, results = [], []
    for out in ("runs", "unbroken"):
        steps.taken.clear()
        results.append(run(keys, train={"epochs": 6}, out=out))
        counts.append(len(steps.taken))
    assert "folds" in results[0]["data"]
    assert counts[0] < counts[1]
    assert_same(*results)


def test_endings_keep_to_their_budget_and_are_pruned(keys):
    together(keys | {"seed": [1, 2, 3], "train.epochs": 1}, "runs")
    newest, *_ = sizes = endings.sizes(home())
    assert len(sizes) == 3
    endings.prune(home(), 1.5 * sizes[newest])
    assert list(endings.sizes(home())) == [newest]
    newest.with_name(f".{newest.name}.0123abcd.partial").write_text("of a killed write")
    with pytest.raises(SystemExit):
        main(["cache", "prune"])
    assert not list(newest.parent.iterdir())


@pytest.fixture
def server(monkeypatch):
    """Stands in for W&B, which resumes a run at the step after its last."""
    state = SimpleNamespace(logs={}, finished=[], grew=threading.Condition(), fails_at=None)

    def init(id, config, **_):
        logs, run = state.logs.setdefault(id, []), MagicMock()
        run.step = 1 + len(logs) if logs else 0

        def log(figures, step=None, commit=True):
            if step and step == state.fails_at:
                state.fails_at = None
                raise ConnectionError("planted fault")
            with state.grew:
                logs.extend([figures] if step else [])
                state.grew.notify_all()

        assert "wandb" not in config
        run.log, run.finish = log, lambda exit_code=0: state.finished.append((id, exit_code))
        return run

    def wait_for(count):
        with state.grew:
            assert state.grew.wait_for(lambda: sum(map(len, state.logs.values())) == count, 20)

    state.wait_for = wait_for
    monkeypatch.setitem(sys.modules, "wandb", MagicMock(init=init))
    return state


def test_wandb_has_each_epoch_once_as_it_ends_and_after_a_resume(keys, steps, server):
    keys |= {"train.epochs": 4, "wandb.mode": "online"}
    steps.at[2 * STEPS_PER_EPOCH + 1] = lambda: (server.wait_for(2), interrupt())
    with pytest.raises(KeyboardInterrupt):
        run(keys)
    history = run(keys)["training"]["history"]
    ((run_id, logs),) = server.logs.items()
    assert logs == history
    assert server.finished == [(run_id, 1), (run_id, 0)]


def test_a_wandb_failure_in_training_loses_nothing(keys, server):
    server.fails_at = 2
    history = run(keys, {"train.epochs": 4, "wandb.mode": "online"})["training"]["history"]
    ((run_id, _),) = server.finished
    assert server.logs[run_id] == history
