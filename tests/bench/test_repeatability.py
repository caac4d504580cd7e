"""What a run sees and learns follows from its seed alone."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import log_probabilities, spy
from safetensors.torch import load_file
from tiny_models import save_tiny

from lidbench.bench import run
from lidbench.bench.training import loop
from lidbench.tasks.protocol.windows import Windows
from lidbench.upstreams.upstream import Upstream

QUICK = {"upstream": spy("Spectra"), "train.epochs": 3, "train.batch_size": 8}
LOGGING_HEAD = """
import os, torch

class Logging(torch.nn.Module):
    def __init__(self, width, num_classes):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Dropout(0.3), torch.nn.Linear(width, num_classes)
        )

    def forward(self, clips):
        if self.training:
            with open(os.environ["BATCH_LOG"], "a+") as log:
                log.seek(0)
                if len(log.readlines()) == int(os.environ.get("STOP_AFTER", -1)):
                    raise KeyboardInterrupt
                print([clip.sum().item() for clip in clips], file=log)
        return self.layers(torch.stack([clip.mean(dim=0) for clip in clips]))
"""


def weights(run_dir):
    return load_file(Path(run_dir, "weights.safetensors"))


@pytest.fixture
def heard(monkeypatch):
    """Returns the batches of waves that upstreams have had since it was last asked."""
    batches, forward = [], Upstream.forward

    def listening(self, waves, states=None):
        if states is not None:  # not the probe
            batches.append([hash(wave.numpy().tobytes()) for wave in waves])
        return forward(self, waves, states)

    def take():
        taken, batches[:] = batches[:], []
        return taken

    monkeypatch.setattr(Upstream, "forward", listening)
    return take


@pytest.mark.slow
def test_a_run_resumed_in_a_new_process_repeats_the_batches_steps_and_weights(toy, monkeypatch):
    Path("logging_head.py").write_text(LOGGING_HEAD)
    keys = QUICK | {"data": toy, "head": "logging_head.py:Logging", "window.train_seconds": 0.5}
    keys |= {"augmentation.specaugment": True}
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop, "_CHECKPOINT_SHARE", 1e9)
    monkeypatch.setenv("BATCH_LOG", "unbroken.log")
    unbroken = run(keys, out="unbroken")
    monkeypatch.setenv("BATCH_LOG", "resumed.log")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setenv("STOP_AFTER", "7")  # within the second epoch
        run(keys)
    arguments = [f"{key}={value}" for key, value in keys.items()]
    subprocess.run([sys.executable, "-m", "lidbench", "run", *arguments], check=True)

    assert Path("resumed.log").read_text() == Path("unbroken.log").read_text()
    resumed = weights(Path("runs", Path(unbroken["run_dir"]).name))
    torch.testing.assert_close(resumed, weights(unbroken["run_dir"]), atol=0, rtol=0)


def test_the_number_of_decoding_threads_changes_no_batch(toy, heard, monkeypatch):
    keys = QUICK | {"data": toy, "feed": "live", "window.train_seconds": 0.5, "augment": "2fold"}

    batches = []
    for number, stream in enumerate([Windows.stream, lambda self, rows: map(self.read, rows)]):
        monkeypatch.setattr(Windows, "stream", stream)
        run(keys, out=f"threads-{number}")
        batches.append(heard())
    assert batches[0] == batches[1]
    assert len(batches[0]) > 3 * 6


def test_seeds_order_the_batches_differently_though_s3prl_reseeds(toy, heard):
    keys = QUICK | {"data": toy, "upstream": "s3prl:fbank", "feed": "live", "train.epochs": 1}
    orders = []
    for seed in (1, 2):
        run(keys, seed=seed)
        orders.append([wave for batch in heard()[:3] for wave in batch])
    assert orders[0] != orders[1]
    assert sorted(orders[0]) == sorted(orders[1])


def test_a_second_head_reads_stored_states_until_the_weights_change(toy, tmp_path, heard):
    keys = QUICK | {"data": toy, "upstream": save_tiny(tmp_path / "m"), "precision": "fp32"}
    run(keys, head=spy("Dropped"))
    assert heard()
    stored = run(keys, head="linear", feed="frames")
    assert heard() == []
    live = run(keys, head="linear", feed="live", out="live")
    np.testing.assert_allclose(log_probabilities(stored), log_probabilities(live), atol=1e-5)
    heard()

    save_tiny(tmp_path / "m", seed=1)
    assert run(keys, head="linear", feed="frames")["id"] != stored["id"]
    assert sum(map(len, heard())) == 39
