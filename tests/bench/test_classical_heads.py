from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from helpers import write_rows
from safetensors.torch import load, save
from torch.testing import assert_close

from lidbench import UserError
from lidbench.bench import predict, run
from lidbench.bench.heads import HEADS
from lidbench.tasks import DEMO_MANIFEST
from lidbench.upstreams.contract import Stream
from lidbench.upstreams.seeding import seeded

STREAMS = [Stream(6, blank=0)]
SYSTEMS = [
    ("gmm", {"gaussians": "6"}),
    ("gsv", {"gaussians": "6"}),
    ("ivector", {"gaussians": "6", "dimensions": "8"}),
    ("ivector", {"gaussians": "6", "dimensions": "8", "classifier": "gaussian"}),
    ("prlm", {}),
    ("prlm", {"counts": "expected"}),
    ("prlm", {"classifier": "svm", "counts": "expected"}),
]
each_system = pytest.mark.parametrize(("name", "options"), SYSTEMS)


def pllr(logits):
    return logits.softmax(dim=1).logit(eps=1e-6)


def corpus(num_clips, seed):
    """Each class favours one column."""
    labels = torch.arange(num_clips) % 3
    with seeded(seed):
        noise = [2 * torch.randn(60 + n, 6) for n in range(num_clips)]
    return [pllr(x + 2 * torch.eye(6)[y + 1]) for x, y in zip(noise, labels, strict=True)], labels


def fitted(name, options, train, dev):
    """The head, and how often it read each split."""
    passes = [0, 0]

    def batches(index, clips, labels):
        passes[index] += 1
        return [(clips[n : n + 7], labels[n : n + 7]) for n in range(0, len(clips), 7)]

    with torch.no_grad(), seeded(1):
        head = HEADS[name].build(STREAMS, 3, options)
        head.fit(lambda: batches(0, *train), lambda: batches(1, *dev))
    return head, passes


@each_system
def test_a_head_learns_repeats_and_survives_saving(name, options):
    train, dev, (clips, labels) = corpus(45, 0), corpus(15, 1), corpus(30, 2)
    head, passes = fitted(name, options, train, dev)
    assert passes == [1 if name == "prlm" else 2, 1]
    scores = head(clips)
    assert torch.nn.functional.cross_entropy(scores, labels) < 0.3
    assert_close(torch.cat([head([clip]) for clip in clips]), scores, atol=1e-4, rtol=0)
    assert torch.equal(fitted(name, options, train, dev)[0](clips), scores)
    fresh = HEADS[name].build(STREAMS, 3, options)
    fresh.load_state_dict(load(save(head.state_dict())))
    assert torch.equal(fresh(clips), scores)


@each_system
@pytest.mark.parametrize("is_constant", [False, True])
def test_scarce_and_degenerate_data_give_finite_scores(name, options, is_constant):
    silence = pllr(50 * torch.eye(6)[[0] * 2000])
    speech = corpus(1, 0)[0][0]
    clips = [silence, silence[:1]] if is_constant else [speech[:1], speech[1:3]]
    data = clips, torch.tensor([0, 1])  # and the third class has no clip
    head, _ = fitted(name, options, data, data)
    assert head([silence, silence[:1], speech, speech[:1], pllr(0 * speech)]).isfinite().all()


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("gmm", "gaussians", "0"),
        ("gmm", "relevance", "nan"),
        ("gsv", "relevance", "-1"),
        ("ivector", "dimensions", "-5"),
        ("ivector", "iterations", "0"),
        ("ivector", "classifier", "plda"),
        ("prlm", "order", "0"),
        ("prlm", "counts", "lattice"),
        ("prlm", "classifier", "lr"),
    ],
)
def test_a_wrong_option_is_named(name, option, value):
    with pytest.raises(UserError, match=f"head_options.{option}.*{value}"):
        HEADS[name].build(STREAMS, 3, {option: value})


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    """Half of the demo corpus. Steady tones would leave MAP adaptation nothing to move."""
    rows = pl.read_csv(DEMO_MANIFEST).gather_every(2).to_dicts()
    rows = [row | {"id": row["path"], "path": DEMO_MANIFEST.parent / row["path"]} for row in rows]
    return write_rows(tmp_path_factory.mktemp("speech") / "manifest.csv", rows)


@pytest.mark.parametrize(
    "keys",
    [
        {"head": "gmm", "head_options.gaussians": 8},
        {"head": "gsv", "head_options.gaussians": 8},
        {"head": "ivector", "head_options": {"gaussians": 8, "dimensions": 10}},
        {"head": "prlm", "units": 32},
        {"head": "prlm", "units": 32, "head_options.classifier": "svm"},
        {"head": "xvector", "backend": "gaussian", "train.epochs": 1, "train.minutes": 0.3},
    ],
    ids=lambda keys: keys["head"],
)
@pytest.mark.slow(after=3)
def test_a_run_predicts_its_stored_scores(speech, keys):
    result = run(keys, data=speech, upstream="fbank", layer_norm=False)
    assert result["metrics"]["dev"]["accuracy"] > 0.5
    row = pl.read_parquet(Path(result["run_dir"], "scores", "test.parquet")).row(0, named=True)
    [answer] = predict(result["run_dir"], [DEMO_MANIFEST.parent / row["id"]])
    for language, probability in answer["probabilities"].items():
        assert probability == pytest.approx(np.exp(row[f"logp_{language}"]), abs=1e-3)


def test_prlm_refuses_frames_that_are_not_tokens(toy):
    with pytest.raises(UserError, match=r"PLLR upstream.*units="):
        run(data=toy, upstream="fbank", head="prlm")
