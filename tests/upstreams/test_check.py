"""`upstream check` passes sound modules and catches one planted fault of each kind."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from lidbench.upstreams import check as checking
from lidbench.upstreams import load
from lidbench.upstreams.check import check
from lidbench.upstreams.scaffold import new

PLUGIN = """\
import random, time
import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

class Planted(nn.Module):
    def __init__(self):
        super().__init__()
        self.cnn, self.layer, self.idle = nn.Conv1d(1, 4, 400, 320), nn.Linear(4, 4), nn.PReLU()
        {init}
    def forward(self, waves):
        {batch}
        return [self.encode(wave) for wave in waves]
    def encode(self, wave):
        x = self.cnn(wave[None]).T
        {frames}
        states = torch.stack([x, self.layer(x)])
        {states}
        return states
"""


def plant(init="", batch="", frames="", states=""):
    Path("planted.py").write_text(PLUGIN.format(**locals()))
    return "planted.py:Planted"


def failures(name):
    return {
        finding.name: finding for finding in check(name, precision="fp32") if not finding.passed
    }


BATCH_FAULTS = [
    "waves = list(pad_sequence(waves, batch_first=True))",
    "waves = [w / (torch.cat(waves).std() + 1) for w in waves]",
    "waves = [w[: min(map(len, waves))] for w in waves]",
    "waves = list(torch.stack(waves))",
]
FAULTS = [
    ("loads", {"init": "1 / 0"}, "line 11"),
    ("shapes", {"states": "states = states[0]"}, "a tensor of shape"),
    ("shapes", {"states": "states = states.mT"}, "second axis"),
    ("shapes", {"states": "states = states.transpose(0, 1)"}, "second axis"),
    ("shapes", {"batch": "waves = waves[:1]"}, "1 results for 2"),
    ("shapes", {"batch": "raise SystemExit"}, "line 13"),
    ("finite values", {"states": "if wave.max() >= 1: states[1] = torch.inf"}, "state 1"),
    ("short audio", {"frames": "x.unfold(0, 10, 1)"}, "line 17"),
    ("silent audio", {"frames": "x = x / wave.std()"}, "silence"),
    ("determinism", {"frames": "x = nn.functional.dropout(x)"}, "same clip"),
    ("determinism", {"init": "self.cnn.bias.data += np.random.default_rng().random()"}, "twice"),
    *[("batch mates", {"batch": fault}, "one clip at a time") for fault in BATCH_FAULTS],
    (
        "global seeds",
        {"init": "torch.manual_seed(0)"},
        "building it resets the global seed of torch",
    ),
    ("global seeds", {"batch": "np.random.seed(0)"}, "forward resets the global seed of numpy"),
    ("global seeds", {"batch": "random.seed(0)"}, "of random"),
    (
        "stable states",
        {"states": "states = states[: 2 - (self.training and random.random() < 0.2)]"},
        "train mode",
    ),
    ("stable states", {"states": "states = states[: 1 + (len(wave) > 9000)]"}, "on 0.5 s"),
    ("gradient flow", {"states": "states = states.detach()"}, "no gradient"),
    ("gradient flow", {"frames": "x = x.detach()"}, "cnn.weight"),
    ("gradient flow", {"frames": "x = x.detach() + 0 * x"}, "cnn.weight"),
    ("gradient flow", {"frames": "x = (x - x).sqrt() + x"}, "NaN"),
]


@pytest.mark.parametrize(("title", "fault", "detail"), FAULTS)
def test_a_planted_fault_fails_its_own_check_alone(title, fault, detail):
    failed = failures(plant(**fault))
    assert list(failed) == [title]
    assert detail in failed[title].detail
    assert failed[title].fix


def test_a_slow_plugin_is_reported(monkeypatch):
    monkeypatch.setattr(checking, "SLOWEST_TIMES_REAL_TIME", 100)
    assert list(failures(plant(batch="time.sleep(0.3 * (len(waves[-1]) > 80_000))"))) == ["speed"]


@pytest.mark.parametrize(
    "parts",
    [
        {},
        {"states": "states = states[1:].mean(1, keepdim=True)"},
        {"init": "self.min_samples = 4000", "frames": "x.unfold(0, 10, 1)"},
        {"frames": "x = nn.functional.dropout(x, training=self.training)"},
        {"batch": "with torch.random.fork_rng(): torch.manual_seed(0)"},
    ],
)
def test_sound_plugins_pass(parts):
    assert failures(plant(**parts)) == {}


def test_fbank_and_a_new_plugin_pass(tmp_path):
    assert failures("fbank") == failures(str(new("mine", tmp_path)[1])) == {}


@pytest.mark.parametrize("fault", BATCH_FAULTS)
def test_a_plugin_that_depends_on_its_batch_is_run_clip_by_clip(fault):
    upstream = load(plant(batch=fault), precision="fp32")
    waves = [torch.randn(samples) for samples in (3000, 9000)]
    assert_close(upstream(waves), [upstream([wave])[0] for wave in waves])
