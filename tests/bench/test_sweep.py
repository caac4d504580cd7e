import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import log_probabilities, spy, toy_rows, write_rows

from lidbench._utils.files import home
from lidbench.bench import run, sweep
from lidbench.bench.features import space
from lidbench.bench.runs.status import statuses
from lidbench.upstreams import register

QUICK = {"upstream": spy("Spectra"), "train.epochs": 3, "train.batch_size": 8}
TOY_CLIPS, TOY_TRAIN, TOY_DEV, TOY_TEST = 39, 24, 6, 9


def assert_scores_as_alone(results):
    for result in results:
        alone = run(Path(result["run_dir"], "config.yaml"), out="alone", cache={"dir": "alone"})
        assert np.array_equal(log_probabilities(result), log_probabilities(alone))


def test_a_grid_extracts_once_and_each_cell_scores_as_alone(toy, seen):
    axes = {
        "layers": "weighted,1",
        "train.lr": [0.01, 0.1],
        "seed": "1,2",
        "head": ["linear", spy("Dropped")],
    }
    outcome = sweep(
        QUICK, axes, data=toy, wandb={"mode": "offline"}, exclude={"seed": 2, "layers": 1}
    )
    assert (len(outcome["runs"]), outcome["failed"], len(seen())) == (12, [], TOY_CLIPS)
    assert Path(outcome["leaderboard"]).is_file()
    assert sorted(row["seeds"] for row in outcome["rankings"]) == [1, 1, 2, 2]
    assert_scores_as_alone(outcome["runs"])
    seen()

    again = sweep(
        QUICK, axes, data=toy, wandb={"mode": "offline"}, exclude={"seed": 2, "layers": 1}
    )
    assert (again["runs"], seen()) == (outcome["runs"], [])
    logged = [read_wandb(path) for path in Path("runs/wandb").glob("offline-run-*/*.wandb")]
    assert {group for _, group, _ in logged} == {"runs"}
    assert sorted((run_id, summary["test/accuracy"]) for run_id, _, summary in logged) == sorted(
        (result["id"], result["metrics"]["test"]["accuracy"]) for result in outcome["runs"]
    )


def read_wandb(path):
    """Our run id, the group and the summary, from an offline run's LevelDB-format log."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, parts, summary = path.read_bytes(), 7, b"", {}
    while position + 7 <= len(data):
        if -position % 32768 in range(1, 7):
            position += -position % 32768
        size, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
        parts += data[position + 7 : position + 7 + size]
        position += 7 + size
        if kind in (1, 4):
            record, parts = Record.FromString(parts), b""
            if record.HasField("run"):
                started = record.run
            summary |= {item.key: json.loads(item.value_json) for item in record.summary.update}
    run_id = next(
        json.loads(item.value_json) for item in started.config.update if item.key == "run_id"
    )
    return run_id, started.run_group, summary


def test_a_sweep_fuses_the_cells_of_each_seed(toy):
    outcome = sweep(
        QUICK, data=toy, layers="0,1,2", seed="1,2", fuse=[[{"layers": 0}, {"layers": 1}]]
    )
    fused = [result for result in outcome["runs"] if "fusion" in result]
    assert [(r["config"]["seed"], len(r["fusion"]["members"])) for r in fused] == [(1, 2), (2, 2)]
    assert [row["seeds"] for row in outcome["rankings"] if row["fused"]] == [2]


def test_varieties_and_accents_stay_classes_of_their_own(tmp_path):
    names = {"deu": "pt_BR", "eng": "pt-PT", "fra": "Scottish"}
    rows = [row | {"language": names[row["language"]]} for row in toy_rows(tmp_path)]
    result = run(QUICK, data=write_rows(tmp_path / "m.csv", rows), train={"epochs": 10})
    assert result["metrics"]["test"]["recall"] == {"Scottish": 1, "pt-BR": 1, "pt-PT": 1}


def test_a_wandb_failure_loses_no_result(toy, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert run(QUICK, data=toy, wandb={"mode": "offline"})["metrics"]["test"]["n"] == TOY_TEST
    assert "W&B failed" in capsys.readouterr().err


def test_cells_share_one_live_pass_when_frames_do_not_fit(toy, seen):
    axes = {"head": spy("Dropped"), "layers": "weighted,last", "train.epochs": "2,3"}
    outcome = sweep(QUICK, axes, data=toy, cache={"max_gb": 0})
    assert {result["training"]["feed"] for result in outcome["runs"]} == {"live"}
    assert len(seen()) == 3 * (TOY_TRAIN + TOY_DEV) + TOY_DEV + TOY_TEST
    assert_scores_as_alone(outcome["runs"])


def test_one_cell_fault_or_crash_stops_no_other(toy, tmp_path):
    (tmp_path / "broken.py").write_text("import no_such_module\n")
    heads = [spy(name) for name in ("Raising", "Crashing", "Quitting", "Dropped")]
    outcome = sweep(
        QUICK, data=toy, head=heads, upstream=[spy("Spectra"), "broken.py:X"], feed="live"
    )
    assert [result["config"]["head"] for result in outcome["runs"]] == [spy("Dropped")]
    assert Path(outcome["leaderboard"]).is_file()
    failed = {cell["cell"]: cell for cell in statuses(Path("runs")) if cell["state"] == "failed"}
    assert len(failed) == len(outcome["failed"]) == 7
    name = "{} head=spies.py:{} train.batch_size=8 train.epochs=3".format
    assert "killed" in failed[name("Spectra", "Crashing")]["reason"]
    assert "no_such_module" in failed[name("X", "Dropped")]["reason"]
    assert "Traceback" in Path(failed[name("Spectra", "Raising")]["log"]).read_text()


def test_registered_classes_reach_several_workers_and_dev_picks_among_them(toy):
    class Scaled(torch.nn.Module):
        def __init__(self, signal):
            super().__init__()
            self.signal = signal

        def forward(self, waves):
            return [self.signal * torch.fft.rfft(w.unfold(0, 64, 320)).abs()[None] for w in waves]

    register("mute", Scaled, options={"signal": 0.0})
    register("loud", Scaled, options={"signal": 1.0})
    outcome = sweep(QUICK, data=toy, upstream="mute,loud", seed="1,2", select="upstream", workers=2)
    assert len(outcome["runs"]) == 4
    assert [(row["upstream"], row["seeds"]) for row in outcome["rankings"]] == [("loud", 2)]
    assert not any(space.in_use(holding.folder) for holding in space.list_stores(home()))


def test_dry_run_and_fetch_only_train_nothing(toy, seen, monkeypatch):
    axes = {"head": ["linear", spy("Dropped")], "upstream": [spy("Spectra"), "hf:lab/unfetched"]}
    forecast = sweep(QUICK, axes, data=toy, dry_run=True)
    assert [cell["feed"] for cell in forecast["cells"]] == [
        "pooled",
        "frames",
        "pooled",
        "frames if they fit, else live",
    ]
    assert forecast["downloads"] == ["lab/unfetched from the Hugging Face Hub"]
    assert forecast["estimated_seconds"] > 0
    assert not Path("runs").exists()

    fetched = sweep(QUICK, data=toy, fetch_only=True)
    assert (len(fetched["pending"]), fetched["runs"], seen(), space.list_stores(home())) == (
        1,
        [],
        [],
        [],
    )
    run(QUICK, data=toy)
    run(QUICK, data=toy, head=spy("Dropped"))
    written = sum(shard.stat().st_size for shard in home().glob("features/*/????????????????.npy"))
    assert forecast["disk_gb"] * 1e9 == pytest.approx(written, rel=0.1)


# Saves at every chance, in the workers too, so that a kill always finds something to resume.
EAGER_SAVING = """
import sys
if "lidbench._utils.workers" in sys.orig_argv:
    from lidbench.bench.features import store, writer
    from lidbench.bench.training import loop
    from lidbench.upstreams import batching
    store._SHARD_SECONDS, loop.CHECKPOINT_SECONDS, loop._CHECKPOINT_SHARE = 0, 0, 1e9
    batching._LANE_BATCH_SECONDS = 4
    write = writer.Writer.write
    writer.Writer.write = lambda self, *batch: (write(self, *batch), self.wait())
"""


def start_sweep(*arguments, **environment):
    command = [sys.executable, "-m", "lidbench", "sweep", *arguments, "--json"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | environment)


def test_kills_during_extraction_and_training_resume_to_the_unbroken_scores(
    toy, tmp_path, seen, monkeypatch
):
    (tmp_path / "sitecustomize.py").write_text(EAGER_SAVING)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("SPY_STEPS", str(tmp_path / "steps"))
    keys = QUICK | {"data": toy, "head": spy("Dropped")}

    with monkeypatch.context() as patch:
        patch.setenv("SPY_KILL_AT_CLIP", "30")
        assert "killed" in sweep(keys)["failed"][0]["reason"]
    before_kill = len(seen())
    with monkeypatch.context() as patch:
        patch.setenv("SPY_KILL_AT_STEP", "6")
        assert "killed" in sweep(keys)["failed"][0]["reason"]
    assert TOY_CLIPS < before_kill + len(seen()) < TOY_CLIPS + 10

    (resumed,) = sweep(keys)["runs"]
    assert (seen(), len((tmp_path / "steps").read_text().split())) == ([], 3 * 3 + 1)
    unbroken = run(keys, out="unbroken", cache={"dir": "unbroken"})
    assert np.array_equal(log_probabilities(resumed), log_probabilities(unbroken))
    assert resumed["training"]["history"] == unbroken["training"]["history"]


@pytest.mark.slow
def test_two_sweeps_share_one_cache_at_once(toy, seen):
    keys = [f"{key}={value}" for key, value in (QUICK | {"data": toy}).items()]
    processes = [start_sweep(*keys, f"seed=1,{seed}") for seed in (2, 3)]
    outcomes = [json.loads(process.communicate()[0]) for process in processes]
    assert [process.returncode for process in processes] == [0, 0]
    assert len(seen()) == TOY_CLIPS
    assert outcomes[0]["runs"][0] == outcomes[1]["runs"][0]
    assert_scores_as_alone(outcomes[0]["runs"] + outcomes[1]["runs"][1:])
