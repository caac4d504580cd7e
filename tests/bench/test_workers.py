"""Which local workers start, with which GPUs and cores."""

import os
import signal
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import log_probabilities, spy

from lidbench._utils.errors import RunError
from lidbench.bench import run, sweep
from lidbench.bench.execution import local
from lidbench.bench.execution.plan import Extraction
from lidbench.bench.runs.status import statuses

QUICK = {"upstream": spy("Spectra"), "train.epochs": 1}
TOY_CLIPS, TOY_HOURS = 39, 26.0 / 3600


@pytest.fixture
def started(monkeypatch):
    """On a machine of 24 cores, of whose GPUs the user has 2, 5 and 7. No worker does anything."""
    calls = defaultdict(list)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5,7")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(local, "num_cores", lambda: 24)
    monkeypatch.setattr("lidbench.bench.execution.job.run_cells", lambda *_: None)

    def call(work, num_ranks, environment, stop):
        assert environment["OMP_NUM_THREADS"] == environment["LIDBENCH_CORES"]
        own = environment.get("CUDA_VISIBLE_DEVICES"), int(environment["LIDBENCH_CORES"])
        calls[type(work).__name__].append(own)
        return 1

    monkeypatch.setattr(local, "call_in_workers", call)
    return calls


@pytest.mark.parametrize("start", [run, sweep])
@pytest.mark.parametrize(
    ("keys", "shares", "extractors"),
    [
        ({}, 50, [("2", 8), ("5", 8), ("7", 8)]),
        ({}, 1.5, [("2", 12), ("5", 12)]),
        ({}, 0.9, []),
        ({"workers": 2}, 50, [("2", 12), ("5", 12)]),
        ({"device": "cuda:1"}, 50, []),
        ({"device": "cpu"}, 50, []),
        ({"feed": "live"}, 50, []),
    ],
)
def test_a_corpus_is_extracted_by_the_given_gpus_that_it_repays(
    toy, started, monkeypatch, start, keys, shares, extractors
):
    monkeypatch.setattr(local, "_HOURS_PER_GPU", TOY_HOURS / shares)
    with suppress(RunError):  # nothing was trained
        start(QUICK, keys, data=toy)
    assert sorted(started["Extraction"]) == extractors
    assert [cores for _, cores in started["Job"]] == [24] * (start is sweep)


def test_stored_features_start_no_worker_unless_they_lack_the_layers(toy, request, monkeypatch):
    run(QUICK, data=toy, layers=1)
    started = request.getfixturevalue("started")
    monkeypatch.setattr(local, "_HOURS_PER_GPU", TOY_HOURS / 50)
    sweep(QUICK, data=toy, layers="0,1", seed=2)
    assert not started["Extraction"]
    sweep(QUICK, data=toy, layers="weighted,0", seed=2)
    assert len(started["Extraction"]) == 3


def test_seeds_of_a_linear_head_share_a_job_and_those_of_others_spread(toy, started):
    sweep(QUICK, data=toy, seed="1,2,3", layers="0,1")
    assert len(started.pop("Job")) == 1
    sweep(QUICK, data=toy, seed="1,2,3", head=spy("Dropped"))
    assert sorted(started["Job"]) == [("2", 8), ("5", 8), ("7", 8)]


@pytest.mark.fresh_workers
def test_an_extractors_death_fails_no_cell(toy, seen, monkeypatch, capsys):
    monkeypatch.setattr(local, "_HOURS_PER_CPU_WORKER", TOY_HOURS / 2)
    monkeypatch.setenv("SPY_KILL_AT_CLIP", "25")
    shared = run(QUICK, data=toy, workers=2)
    assert signal.SIGKILL.name in capsys.readouterr().err
    monkeypatch.delenv("SPY_KILL_AT_CLIP")
    alone = run(QUICK, data=toy, out="alone", cache={"dir": "alone"})
    assert np.array_equal(log_probabilities(shared), log_probabilities(alone))


def test_an_extractors_error_fails_no_cell_and_its_cells_show_as_running(toy, seen, monkeypatch):
    states = []

    def broken(*_):
        states.extend(cell["state"] for cell in statuses(Path("runs")))
        raise OSError(5, os.strerror(5))

    def call(work, *_):
        if not isinstance(work, Extraction):
            return work() or 0
        with monkeypatch.context() as patch, pytest.raises(OSError, match="Input/output"):
            patch.setattr("lidbench.bench.systems.feed_runner.FeedRunner.prepare", broken)
            work()
        return 1

    monkeypatch.setattr(local, "call_in_workers", call)
    monkeypatch.setattr(local._Pool, "run_all", lambda _, calls: [each() for each in calls])
    outcome = sweep(QUICK, data=toy, head=spy("Dropped"), seed="1,2", workers=2)
    assert (len(outcome["runs"]), states, len(seen())) == (2, ["running"] * 2, TOY_CLIPS)
