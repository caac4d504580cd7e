import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from helpers import log_probabilities, spy, toy_rows, write_rows
from tiny_models import NO_DROPOUT, PRE_NORM, save_tiny

from lidbench import UserError
from lidbench.bench import run
from lidbench.bench.downstream import Downstream
from lidbench.bench.training import learner as learner_module
from lidbench.upstreams.upstream import Upstream

ONE_STEP = {"epochs": 1, "batch_size": 24, "upstream_lr": 1e-2}
MODELS = {
    "wav2vec2": ("wav2vec2", {}),
    "wavlm": ("wavlm", PRE_NORM),
    "whisper": ("whisper", {}),
    "conformer": ("wav2vec2-bert", {"output_hidden_size": 32}),
}


@pytest.fixture
def changed(monkeypatch):
    """Returns the names of all the upstream's tensors, and of those that the last run changed."""
    watched, build = {}, learner_module.Learner.__init__

    def building(self, config, upstream, *others):
        build(self, config, upstream, *others)
        watched.update(
            upstream=upstream, before={k: v.clone() for k, v in upstream.state_dict().items()}
        )

    def names():
        after = watched["upstream"].state_dict()
        return set(after), {k for k, v in watched["before"].items() if not torch.equal(v, after[k])}

    monkeypatch.setattr(learner_module.Learner, "__init__", building)
    return names


@pytest.mark.parametrize(
    ("model", "keys", "promised"),
    [
        ("wav2vec2", {"tuning": "frozen", "feed": "live"}, "nothing"),
        ("wav2vec2", {"tuning": "full"}, r"feature_projection|encoder\."),
        ("wav2vec2", {"tuning": "full", "train.cnn": True, "train.checkpointing": True}, "."),
        (
            "wav2vec2",
            {"tuning": "top-1", "layers": "last"},
            r"layers\.1\.(?!conv|layer_norm)|encoder\.layers\.1",
        ),
        ("wavlm", {"tuning": "full", "train.cnn": True}, "."),
        ("wavlm", {"tuning": "top-1"}, r"encoder\.(layers\.1|layer_norm)"),
        ("wavlm", {"tuning": "blocks-2-2"}, r"encoder\.(layers\.1|layer_norm)"),
        ("whisper", {"tuning": "blocks-1-1"}, r"layers\.0"),
        # LoRA's B starts at zero, so its A gets a gradient only from the second step on.
        ("wavlm", {"tuning": "lora"}, r"[qv]_proj\.lora_B"),
        ("whisper", {"tuning": "full"}, r"layers\.|layer_norm"),
        ("whisper", {"tuning": "lora", "layers": "last"}, r"[qv]_proj\.lora_B"),
        ("conformer", {"tuning": "top-1", "train.checkpointing": True}, r"layers\.1\."),
        ("conformer", {"tuning": "lora"}, r"linear_[qv]\.lora_B"),
    ],
)
@pytest.mark.slow(after=7)
def test_one_step_changes_exactly_the_promised_tensors(
    model, keys, promised, toy, tmp_path, changed
):
    upstream = save_tiny(tmp_path / "m", MODELS[model][0], **MODELS[model][1])
    train = ONE_STEP | ({"upstream_lr": None} if promised == "nothing" else {"head_first": False})
    run(keys, data=toy, upstream=upstream, train=train, window={"train_seconds": 1})
    everything, moved = changed()
    assert moved == {name for name in everything if re.search(promised, name)}


def test_modes_follow_the_phase_and_the_warm_up(toy, tmp_path, monkeypatch):
    modes, forward, classify = [], Upstream.forward, Downstream.forward

    def encoding(self, *arguments):
        modes[:] = [*modes, [self.training]]
        return forward(self, *arguments)

    def classifying(self, *arguments):
        modes[-1].append(self.training)
        return classify(self, *arguments)

    monkeypatch.setattr(Upstream, "forward", encoding)
    monkeypatch.setattr(Downstream, "forward", classifying)
    keys = {"data": toy, "upstream": save_tiny(tmp_path / "m"), "train.batch_size": 24}
    keys |= {"head": spy("Dropped")}
    scoring, head_only, both = [False, False], [False, True], [True, True]
    for tuning, warmup, second in (("frozen", 0, head_only), ("full", 1, both)):
        modes.clear()
        run(keys, tuning=tuning, feed="live", train={"epochs": 2, "warmup_epochs": warmup})
        assert [m[:2] for m in modes if m[1:]] == [head_only, scoring, second, *[scoring] * 3]


def test_recomputing_activations_changes_no_score(toy, tmp_path):
    keys = {"data": toy, "upstream": save_tiny(tmp_path / "m"), "tuning": "full", "train.epochs": 2}
    kept, recomputed = (run(keys, train={"checkpointing": flag}) for flag in (False, True))
    np.testing.assert_allclose(log_probabilities(kept), log_probabilities(recomputed), atol=1e-5)


@pytest.mark.parametrize("tuning", ["full", "lora"])
@pytest.mark.slow
def test_a_finetuned_run_predicts_the_same_in_a_new_process(tuning, toy, tmp_path):
    train = {"epochs": 3, "upstream_lr": 1e-2}
    result = run(data=toy, upstream=save_tiny(tmp_path / "m"), tuning=tuning, train=train)
    paths = pl.read_parquet(Path(result["run_dir"], "scores", "test.parquet"))["path"]
    command = [sys.executable, "-m", "lidbench", "predict", result["run_dir"], *paths, "--json"]
    found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    again = [[p["probabilities"][name] for name in result["data"]["languages"]] for p in found]
    np.testing.assert_allclose(np.log(again), log_probabilities(result), atol=1e-4)


@pytest.mark.parametrize("system", ["finetuned", "ecapa"])
def test_two_ranks_give_the_scores_of_one(system, tmp_path):
    rows = toy_rows(tmp_path, sizes=[("train", 7), ("dev", 2), ("test", 3)])[:-2]
    keys = {"data": write_rows(tmp_path / "m.csv", rows), "precision": "fp32", "train.epochs": 2}
    if system == "ecapa":
        keys |= {
            "upstream": "fbank",
            "head": spy("SmallEcapa"),
            "train.batch_size": 8,
            "train.lr": 1e-5,
        }
    else:
        upstream = save_tiny(tmp_path / "model", **NO_DROPOUT)
        keys |= {
            "upstream": upstream,
            "tuning": "top-1",
            "train.accumulate": 2,
            "train.warmup_epochs": 1,
        }
    one, two = run(keys, out="one"), run(keys, out="two", devices=2)
    table = pl.read_parquet(Path(two["run_dir"], "scores", "test.parquet"))
    assert table["id"].n_unique() == len(table) == 7
    np.testing.assert_allclose(log_probabilities(two), log_probabilities(one), atol=2e-3)
    assert two["metrics"]["test"]["confusion"] == one["metrics"]["test"]["confusion"]
    losses = [[epoch["train_loss"] for epoch in r["training"]["history"]] for r in (one, two)]
    np.testing.assert_allclose(*losses, rtol=1e-3)


@pytest.mark.parametrize(("tuning", "message"), [("top-9", "at most top-2"), ("lora", "q_proj")])
def test_a_tuning_that_cannot_apply_is_refused(tuning, message, toy, tmp_path):
    upstream = save_tiny(tmp_path / "m") if tuning == "top-9" else spy("Spectra")
    with pytest.raises(UserError, match=message):
        run(data=toy, upstream=upstream, tuning=tuning)
