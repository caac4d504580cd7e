"""PCA, units and feature fusion: against scikit-learn and faiss, then in whole runs."""

import shutil
import sys
from pathlib import Path

import faiss
import numpy as np
import pytest
import torch
from helpers import log_probabilities, spy, tone, toy_rows, write_audio, write_rows
from safetensors.torch import load_file
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score
from torch.testing import assert_close

from lidbench import UserError
from lidbench._utils.files import home
from lidbench.bench import predict, run, sweep
from lidbench.bench.config.keys import Config
from lidbench.bench.features.transforms import build_transforms, check_fittable, units
from lidbench.bench.heads.shared import SharedHead
from lidbench.bench.heads.xvector import XVector
from lidbench.upstreams.contract import Stream

JOINED = {"upstream": f"{spy('Spectra')}@1+fbank", "train.epochs": 3, "train.batch_size": 8}


def fitted(frames, widths, **keys):
    (transform,), streams = build_transforms(Config(**keys), list(map(Stream, widths)))
    transform.fit(lambda: frames.split(97))
    return transform, streams


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_each_stream_has_scikit_learns_pca():
    frames = normal(1000, 11) @ normal(11, 11, seed=1) + 1000
    pca, streams = fitted(frames, [8, 3], pca=5)
    assert streams == [Stream(5), Stream(3)]
    expected = [
        PCA(size, svd_solver="full").fit_transform(own.double())
        for size, own in zip([5, 3], frames.split([8, 3], dim=1), strict=True)
    ]
    np.testing.assert_allclose(pca(frames), np.hstack(expected), atol=1e-3)


def test_units_find_each_streams_planted_clusters():
    truth = torch.randint(2, (2, 3000), generator=torch.Generator().manual_seed(0))
    frames = 100_000 + normal(3000, 7) + 10 * truth.T.repeat_interleave(torch.tensor([4, 3]), dim=1)
    transform, streams = fitted(frames, [4, 3], units=2)
    assert streams == [Stream(2), Stream(2)]
    one_hot = transform(frames).unflatten(1, (2, 2))
    assert one_hot.sum(dim=2).eq(1).all()
    for labels, planted in zip(one_hot.argmax(dim=2).T, truth, strict=True):
        assert adjusted_rand_score(planted, labels) == 1


def test_units_follow_the_seed():
    frames = normal(3000, 4)
    first, again, other = (fitted(frames, [4], units=8, seed=s)[0] for s in (1, 1, 2**32 - 1))
    assert torch.equal(first(frames), again(frames))
    assert not torch.equal(first(frames), other(frames))


def test_a_large_inventory_gives_the_labels_of_the_faiss_index(monkeypatch):
    indexes, train_index = [], units.train_index
    monkeypatch.setattr(
        units, "train_index", lambda *args: indexes.append(train_index(*args)) or indexes[0]
    )
    frames = normal(1500, 72) @ normal(72, 72, seed=1)
    transform, _ = fitted(frames[:1100], [72], units=1000)
    quantiser = faiss.downcast_index(faiss.extract_index_ivf(indexes[0]).quantizer)
    quantiser.hnsw.efSearch = 1000
    _, labels = quantiser.search(indexes[0].chain.at(0).apply(frames.numpy()), 1)
    assert (transform(frames).argmax(dim=1).numpy() == labels[:, 0]).mean() > 0.995


def test_the_sample_is_bounded_and_even():
    rows = torch.arange(100_000.0)[:, None]
    sample = units.uniform_sample(rows.split(7000), 5000, 1, np.random.default_rng(0))
    assert len(np.unique(sample)) == len(sample) == 5000
    assert np.abs(np.histogram(sample, 10, (0, 100_000))[0] - 500).max() < 80


@pytest.mark.parametrize("key", ["pca", "units"])
def test_too_few_frames_give_a_message(key):
    with pytest.raises(UserError, match=f"train has 9. Lower {key}"):
        fitted(normal(9, 20), [20], **{key: 10})


def test_a_shared_head_ignores_each_streams_scale_and_batch_mates():
    def small(streams):
        return XVector(streams[0].width, 3, channels=8, pooled_channels=8, embedding_size=6)

    head = SharedHead([Stream(5), Stream(2)], small)
    clips = [normal(length, 7, seed=length) for length in (30, 21, 44, 25)]
    scaled = [clip * torch.tensor([1] * 5 + [1000] * 2) for clip in clips]
    assert_close(head(scaled), head(clips), atol=1e-2, rtol=0)
    head(clips)[:, 0].square().sum().backward()
    assert all(layer[1].weight.grad.any() for layer in head.inputs)
    head.eval()
    assert head.embed(clips).shape == (4, 6)
    assert_close(head(clips)[1:2], head(clips[1:2]))
    assert not hasattr(SharedHead([Stream(5)], lambda streams: torch.nn.Identity()), "embed")


@pytest.mark.parametrize(
    "keys",
    [
        {"pca": 6, "units": 8, "attribute": True},
        {"pca": 6, "fusion": "separate", "head": spy("Dropped"), "train.lr": 0.03},
    ],
)
def test_a_saved_run_predicts_its_own_scores_without_faiss(keys, toy, monkeypatch):
    result = run(JOINED, keys, {"train.epochs": 12}, data=toy)
    assert result["metrics"]["test"]["accuracy"] > 0.8
    monkeypatch.setitem(sys.modules, "faiss", None)
    (prediction,) = predict(result["run_dir"], toy.parent / "deu" / "test0.wav")
    probabilities = [prediction["probabilities"][name] for name in result["data"]["languages"]]
    np.testing.assert_allclose(probabilities, np.exp(log_probabilities(result)[0]), atol=1e-3)

    shutil.rmtree(home() / "trusted")
    with pytest.raises(UserError, match=r"spies\.py:Spectra, which you have not run"):
        predict(result["run_dir"], toy.parent / "deu" / "test0.wav", head=result["config"]["head"])


def test_a_missing_faiss_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "faiss", None)
    check_fittable(Config(pca=4))
    with pytest.raises(UserError, match="pip install faiss-cpu"):
        check_fittable(Config(units=4))


def test_only_train_is_fitted_on(tmp_path):
    def fitted_weights():
        result = run(JOINED, data=write_rows(tmp_path / "m.csv", rows), pca=4, units=6)
        weights = load_file(next(Path(result["run_dir"]).glob("*.safetensors")))
        return {name: value for name, value in weights.items() if ".transforms." in name}

    rows = toy_rows(tmp_path)
    before = fitted_weights()
    for number, row in enumerate(rows):
        if row["split"] != "train":
            write_audio(tmp_path / row["path"], tone(5000, 0.9, seed=number))
    assert len(before) == 6
    assert_close(fitted_weights(), before, atol=0, rtol=0)


def test_joined_upstreams_run_in_sweep_workers(toy):
    outcome = sweep(JOINED, data=toy, pca="4,8")
    assert (outcome["failed"], len(outcome["runs"])) == ([], 2)
    assert "Spectra@1+fbank" in Path(outcome["leaderboard"]).read_text(encoding="utf-8")
