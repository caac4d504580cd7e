"""Whole runs on the simulated GPU, which must give the scores of the CPU."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import log_probabilities, spy, toy_manifest, toy_rows, write_rows
from simulated_gpu import APPLE, GPU, H100, T4, simulated_gpu
from tiny_models import NO_DROPOUT, PRE_NORM, save_recogniser, save_tiny

from lidbench.bench import attribute, predict, run
from lidbench.bench.attribution import gradients
from lidbench.bench.objectives.base import Loss
from lidbench.bench.objectives.classification import Classification
from lidbench.upstreams import load
from lidbench.upstreams.check import check
from lidbench.upstreams.scaffold import new

SMALL = {"channels": 16, "pooled_channels": 16, "embedding_size": 8}
TWO = {"gaussians": 2}
FITTED = {"train.epochs": None}
SYSTEMS = {
    "linear": {},
    "xvector": {"head": "xvector", "head_options": SMALL, "backend": "lr", "pca": 4},
    "ecapa": {"head": spy("SmallEcapa"), "augmentation.specaugment": True, "feed": "live"},
    "gmm": FITTED | {"head": "gmm", "head_options": TWO},
    "gsv": FITTED | {"head": "gsv", "head_options": TWO},
    "ivector": FITTED
    | {"head": "ivector", "head_options": TWO | {"dimensions": 2, "iterations": 2}},
    "prlm": FITTED | {"head": "prlm", "units": 4},
    "ctc": {"head": "ctc", "train.batches_per_epoch": 1, "train.accumulate": 1},
}
UPSTREAMS = {
    "wav2vec2": {},
    "wavlm": PRE_NORM,
    "whisper": {"max_source_positions": 100},
    "wav2vec2-bert": {"output_hidden_size": 32},
}


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    sizes = [("train", 2), ("dev", 1), ("test", 1)]
    data = toy_manifest(tmp_path_factory.mktemp("few"), sizes=sizes, seconds=0.3)
    return {"data": data, "precision": "fp32", "train.epochs": 1}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"), **PRE_NORM, **NO_DROPOUT)


@pytest.mark.parametrize("name", [*UPSTREAMS, "recogniser", "fbank-mlsuperb", "fbank+mfcc-sdc"])
def test_upstreams_give_the_same_states(name, tmp_path):
    if name in UPSTREAMS:
        name = save_tiny(tmp_path / "m", name, **UPSTREAMS[name])
    elif name == "recogniser":
        save_recogniser(tmp_path / "m")
        Path(name := "card.yaml").write_text("source: hf:m\noptions: {output: pllr}\n")
    generator = torch.Generator().manual_seed(0)
    waves = [torch.randn(length, generator=generator) for length in (8000, 8000, 300, 40_000)]
    expected = load(name, "fp32")(waves)
    with simulated_gpu():
        clips = load(name, "fp32", str(GPU))(waves)
        assert {clip.device for clip in clips} == {GPU}
        torch.testing.assert_close([clip.cpu() for clip in clips], expected, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("system", "model"), [*((system, H100) for system in SYSTEMS), ("xvector", APPLE)]
)
@pytest.mark.slow(after=3)
def test_heads_train_predict_and_are_attributed(system, model, keys, monkeypatch):
    keys = keys | {"upstream": spy("Spectra")} | SYSTEMS[system]
    clip = keys["data"].parent / "eng" / "test0.wav"
    monkeypatch.setattr(gradients, "_MOST_STEPS", 1)

    def outcome(out):
        folder = run(keys, out=out, cache={"dir": out})["run_dir"]
        found = attribute(folder, minutes=0.01)
        probabilities = predict(folder, clip)[0]["probabilities"]
        return [*(probabilities[name] for name in sorted(probabilities)), *found["weights"]]

    with simulated_gpu(model):
        there = outcome("gpu")
    assert there == pytest.approx(outcome("cpu"), abs=0.02)


@pytest.mark.parametrize(("tuning", "model"), [("full", H100), ("lora", H100), ("full", APPLE)])
def test_finetuning_gives_the_same_scores(tuning, model, keys, tmp_path):
    upstream = save_tiny(tmp_path / "m", "wavlm", **NO_DROPOUT)
    keys = keys | {"upstream": upstream, "tuning": tuning, "train.upstream_lr": 1e-3}
    keys |= {"train.head_first": False}
    with simulated_gpu(model) as gpu, gpu.counting() as counts:
        there = run(keys, out="gpu")
    assert counts.kernels["native_layer_norm_backward"]
    np.testing.assert_allclose(log_probabilities(there), log_probabilities(run(keys)), atol=1e-3)


@pytest.mark.parametrize(
    ("model", "precision", "more"),
    [
        (H100, "bf16", {}),
        (H100, "bf16", {"head": "xvector", "head_options": SMALL, "feed": "frames"}),
        (H100, "bf16", {"head": spy("SmallEcapa"), "feed": "live"}),
        (H100, "bf16", {"tuning": "full", "train.head_first": False}),
        (T4, "fp16", {"tuning": "full", "train.head_first": False}),
    ],
)
@pytest.mark.slow(after=2)
def test_default_runs_give_the_scores_of_fp32_within_rounding(model, precision, more, keys, tiny):
    keys = keys | {"upstream": tiny} | more
    clip = keys["data"].parent / "eng" / "test0.wav"
    with simulated_gpu(model):
        there = run(keys, precision="auto", out="gpu")
        predicted = predict(there["run_dir"], clip)[0]["probabilities"]
    assert (there["upstream"]["precision"], there["environment"]["hardware"]) == (
        precision,
        model.name,
    )
    found, expected = (np.exp(log_probabilities(each)) for each in (there, run(keys)))
    assert found.size
    np.testing.assert_allclose(found, expected, atol=0.015)
    assert predict(there["run_dir"], clip)[0]["probabilities"] == pytest.approx(
        predicted, abs=0.015
    )


def test_speaker_folds_give_the_same_scores(keys, tmp_path):
    rows = toy_rows(tmp_path, [("train", 4), ("dev", 1), ("test", 1)], seconds=0.3)
    rows = [row | {"speaker": row["speaker"].replace("dev", "train")} for row in rows]
    keys = keys | SYSTEMS["xvector"] | {"data": write_rows(tmp_path / "m.csv", rows)}
    here = run(keys, upstream="fbank")
    with simulated_gpu():
        there = run(keys, upstream="fbank", out="there", cache={"dir": "there"})
    assert "folds" in there["data"]
    np.testing.assert_allclose(log_probabilities(there), log_probabilities(here), atol=1e-2)


def test_a_new_plugin_passes_its_check(tmp_path):
    _, card = new("mine", tmp_path)
    with simulated_gpu():
        findings = check(str(card), str(GPU), "fp32")
    assert [finding for finding in findings if not finding.passed] == []


def test_fp16_finetuning_keeps_gradients_that_fp16_alone_would_lose(keys, tiny, monkeypatch):
    loss, step, reached = Classification.loss, torch.optim.Adam.step, []

    def watched(optimizer):
        _, upstream = optimizer.param_groups
        reached.append(np.mean([bool(p.grad.any()) for p in upstream["params"] if p.ndim == 2]))
        step(optimizer)

    monkeypatch.setattr(Classification, "loss", lambda *own: Loss(loss(*own).total * 1e-7))
    monkeypatch.setattr(torch.optim.Adam, "step", watched)
    with simulated_gpu(T4):
        run(keys, upstream=tiny, tuning="full", precision="fp16", train={"head_first": False})
    assert reached and min(reached) > 0.5
