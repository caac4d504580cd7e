"""Against a real Slurm, which `make test-slurm` starts."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import log_probabilities, spy

from lidbench import UserError
from lidbench.bench import run, sweep
from lidbench.bench.runs.status import statuses
from lidbench.leaderboard.record.storage import read_result

pytestmark = pytest.mark.skipif(
    "LIDBENCH_TEST_CLUSTER" not in os.environ, reason="`make test-slurm` runs these"
)


def wait_for(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, subprocess.getoutput("squeue; tail runs/.slurm/*.err")
        time.sleep(1)


def test_a_sweep_survives_requeues_a_failed_cell_and_a_closed_terminal(toy, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    Path("sweep.yaml").write_text(f"""
        data: {toy}
        upstream: whisper-tiny-trim
        head: {spy("Stalling")}
        seed: [1, 2]
        train: {{epochs: 3, batch_size: 8}}
        include:
          - {{head: {spy("Raising")}, seed: 3}}
          - {{head: linear, upstream: fbank, seed: 1}}
        launcher: slurm
        slurm:
          partition: test
          minutes: 2
          memory_gb: 1
          cpus: 1
          setup: ['echo "${{SLURM_JOB_NAME}}" >> {Path.cwd()}/started']
    """)
    command = [sys.executable, "-m", "lidbench", "sweep", "sweep.yaml", "--json"]
    submitted = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert len(submitted["pending"]) == 4

    with pytest.raises(UserError, match="still in the queue"):
        sweep("sweep.yaml")

    # One job is taken away as by pre-emption; the other runs into its time limit.
    wait_for(lambda: len(list(Path().glob("stalled-*"))) == 2, 180)
    assert [cell["state"] for cell in statuses(Path("runs"))].count("running") >= 2
    victim = min(Path().glob("stalled-*")).name.removeprefix("stalled-")
    subprocess.run(["scontrol", "requeue", victim], check=True)
    wait_for(lambda: not subprocess.getoutput("squeue --noheader"), 420)

    cells = statuses(Path("runs"))
    assert [cell["state"] for cell in cells] == ["done", "done", "done", "failed"]
    assert "planted fault" in cells[-1]["reason"]
    assert Path(submitted["leaderboard"]).is_file()
    started = Path("started").read_text().split()
    assert (started.count("lidbench-train-whisper-tiny-trim"), started[-1]) == (
        5,
        "lidbench-leaderboard",
    )
    for cell in cells[:3]:
        alone = run(Path(cell["run_dir"], "config.yaml"), out="alone")
        requeued = read_result(Path(cell["run_dir"]))
        np.testing.assert_allclose(log_probabilities(requeued), log_probabilities(alone), atol=1e-2)


def test_a_refusal_by_slurm_is_explained(toy):
    with pytest.raises(UserError, match=r"(?is)partition.*slurm\.\*"):
        sweep(data=toy, upstream="fbank", launcher="slurm", slurm={"partition": "nowhere"})
