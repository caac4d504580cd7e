"""Rates, crops, early stopping, margins and finetuning from the frozen system."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import import_speechbrain, log_probabilities, spy, together, toy_rows, write_rows
from safetensors.torch import load_file
from tiny_models import save_tiny
from torch.optim import lr_scheduler

from lidbench import UserError
from lidbench.bench import run, sweep
from lidbench.bench.config.arguments import gather
from lidbench.bench.config.resolution import resolve
from lidbench.bench.heads.aam import Aam, CosineClassifier
from lidbench.bench.heads.mhfa import Mhfa
from lidbench.bench.training import stopping
from lidbench.bench.training.learner import Learner
from lidbench.leaderboard.comparison.naming import system_name
from lidbench.upstreams import load

SPECTRA = {"upstream": spy("Spectra"), "train.batch_size": 8}


@pytest.fixture
def rates(monkeypatch):
    """Those of each group at each update that is not stacked."""
    found, update = [], Learner.update

    def updating(self, *arguments):
        update(self, *arguments)
        found.append([group["lr"] for group in self.optimizer.param_groups])

    monkeypatch.setattr(Learner, "update", updating)
    return found


@pytest.mark.parametrize("warmup", [0.25, 6])
def test_rates_are_those_of_torchs_schedulers_in_turn(warmup, toy, rates):
    train = {"updates": 24, "accumulate": 2, "lr": 0.01, "lr_warmup": warmup, "lr_start": 0.6}
    run(SPECTRA, data=toy, head=spy("Dropped"), train=train | {"lr_decay": 0.5, "lr_end": 0.1})
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.01)
    stages = [
        lr_scheduler.LinearLR(optimizer, 0.6, total_iters=6),
        lr_scheduler.ExponentialLR(optimizer, 0.1 ** (1 / 12)),
    ]
    expected = []
    for update in range(24):
        optimizer.step()
        stages[update >= 12].step()
        expected.append([optimizer.param_groups[0]["lr"]])
    np.testing.assert_allclose(rates, expected)


def test_a_stack_follows_the_rates_as_autograd_does(toy, monkeypatch):
    keys = SPECTRA | {"data": toy, "train.epochs": 4, "train.beta2": 0.9}
    keys |= {"train.lr_warmup": 0.3, "train.lr_decay": 0.5}
    stacked = run(keys, out="stacked")
    monkeypatch.setattr("lidbench.bench.training.loop.is_stacked", lambda config: False)
    np.testing.assert_allclose(*map(log_probabilities, (stacked, run(keys))), atol=1e-4)


def test_crops_differ_by_epoch_leave_dev_whole_and_follow_the_seed(toy, seen):
    keys = SPECTRA | {"data": toy, "train.epochs": 2, "train.crop_seconds": 0.6}
    result = run(keys)
    lengths = seen()
    assert result["training"]["feed"] == "live"
    # Of each language's 8 training clips, two are shorter than a crop.
    assert lengths.count(9600) == 2 * 3 * 6
    assert max(lengths) == round(0.64 * 16_000)  # the longest test clip
    (cell, _) = together(keys | {"train.lr": [0.01, 0.1]}, "shared")
    assert np.allclose(log_probabilities({"run_dir": cell.run_dir}), log_probabilities(result))
    with pytest.raises(UserError, match="cannot be stored"):
        run(keys, feed="pooled")


def test_a_crop_is_the_same_in_any_batch_and_starts_anywhere():
    from types import SimpleNamespace

    from lidbench.bench.training.schedule import Step

    def starts(number, rows):
        step = Step(number, 0, np.array(rows), [1], 1, True, False, 1, crop_samples=7)
        batch = SimpleNamespace(rows=rows, waves=[torch.arange(10)] * len(rows))
        assert {len(wave) for wave in step.cropped(batch).waves} == {7}
        return [int(wave[0]) for wave in batch.waves]

    assert {starts(number, [3])[0] for number in range(40)} == {0, 1, 2, 3}
    assert starts(5, list(range(20)))[10:] == starts(5, list(range(10, 20)))


def history(*losses, first=1, **figures):
    return [{"epoch": n, "dev_loss": loss, **figures} for n, loss in enumerate(losses, first)]


def test_patience_counts_the_epochs_since_the_best(toy):
    train = resolve({"data": "x", "upstream": "fbank", "train.patience": "2"}).train
    losses = 3, 2, 2.5, 1, 1.5, 1.2
    going = [stopping.goes_on(train, history(*losses[:n]), n) for n in range(1, 7)]
    assert going == [True] * 5 + [False]
    training = run(SPECTRA, data=toy, train={"lr": 30, "patience": 2})["training"]
    assert len(training["history"]) == training["best_epoch"] + 2 < 30


def test_on_folds_finetuning_must_beat_the_frozen_system_clearly():
    assert stopping.best_epochs(history(1.0, 0.95, 0.97, first=0, dev_error=0.1), 1) == [0]
    assert stopping.best_epochs(history(1.0, 0.8, 0.85, 1, first=0, dev_error=0.1), 1) == [2]


@pytest.mark.parametrize("has_folds", [False, True])
@pytest.mark.slow(after=1)
def test_finetuning_that_only_harms_leaves_the_frozen_system(has_folds, tmp_path, rates):
    rows = toy_rows(tmp_path)
    for row in rows if has_folds else ():
        row["speaker"] = row["speaker"].replace("dev", "train")
    keys = {"data": write_rows(tmp_path / "m.csv", rows), "upstream": save_tiny(tmp_path / "m")}
    frozen, tuned = run(keys), run(keys, tuning="top-1", train={"upstream_lr": 3})
    assert ("folds" in tuned["data"]) == has_folds
    assert tuned["training"]["best_epoch"] == 0
    assert [epoch["epoch"] for epoch in tuned["training"]["history"]] == [*range(11)]
    assert all(head == upstream for head, upstream in rates)
    ours, theirs = (log_probabilities(result) for result in (tuned, frozen))
    ours, theirs = (scores - scores.mean(axis=1, keepdims=True) for scores in (ours, theirs))
    np.testing.assert_allclose(ours / ours.std(), theirs / theirs.std(), atol=0.02)
    assert str(system_name(tuned)) == "m tuning=top-1"


def test_finetuning_keeps_and_scores_the_weights_halfway_from_the_frozen_ones(
    toy, tmp_path, monkeypatch
):
    monkeypatch.setattr(stopping, "best_epochs", lambda history, _: [history[-1]["epoch"]])
    keys = {"data": toy, "upstream": save_tiny(tmp_path / "m"), "precision": "fp32"}
    tuned = keys | {"tuning": "full", "train.epochs": 2, "train.upstream_lr": 1e-3}
    results = run(keys), run(tuned), run(tuned, {"train.tuned_share": 1})
    start, half, whole = (load_file(Path(r["run_dir"], "weights.safetensors")) for r in results)
    start |= load(keys["upstream"]).state_dict(prefix="upstream.")
    assert any(not whole[name].equal(start[name]) for name in whole if "upstream" in name)
    torch.testing.assert_close(half, {name: (start[name] + whole[name]) / 2 for name in whole})
    training = results[1]["training"]
    assert training["history"][-1]["dev_loss"] == pytest.approx(training["dev_loss"], abs=1e-4)


def test_a_dry_run_counts_the_frozen_start(toy, tmp_path):
    keys = {"data": toy, "upstream": save_tiny(tmp_path / "m")}
    frozen, tuned, at_once = (
        sweep(keys | more, dry_run=True)
        for more in ({}, {"tuning": "full"}, {"tuning": "full", "train.head_first": False})
    )
    assert tuned["disk_gb"] == frozen["disk_gb"] > at_once["disk_gb"] == 0
    assert tuned["cells"][0]["feed"] == "live"


def test_papers_and_released_configs_finetune_as_they_did(tmp_path):
    def recipe(*arguments, **keys):
        train = resolve(gather(arguments, {"data": "x", "upstream": "xls-r-300m"} | keys)).train
        return train.head_first, train.lr_warmup, train.lr_decay

    Path("old.yaml").write_text("tuning: full\ncandidates: []\n")
    tasks = [recipe(task=task, tuning="full") for task in ("slid", "ml-superb-lid-1h")]
    others = [recipe("old.yaml"), recipe(tuning="full", train={"warmup_epochs": 1})]
    assert tasks + others == [(False, 0, 0)] * 4
    assert recipe(tuning="full")[0]


@pytest.mark.parametrize("seed", range(3))
def test_the_margin_is_speechbrains_on_the_nearest_subcentre(seed):
    reference = import_speechbrain("nnet.losses").AdditiveAngularMargin(0.5, 30)
    torch.manual_seed(seed)
    layer, vectors = CosineClassifier(6, 4, 3, scale=30), torch.randn(50, 6)
    labels = torch.randint(4, (50,))
    cosines = torch.cosine_similarity(vectors[:, None], layer.weight[None], dim=2)
    cosines = cosines.view(50, 4, 3).amax(dim=2)
    expected = reference(cosines, torch.eye(4)[labels])
    found = Aam(0.5, 30, 3).with_margin(layer(vectors), labels)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4)


def test_a_wider_angle_never_scores_higher_and_has_a_gradient():
    logits = torch.linspace(0, math.pi, 200).cos()[:, None].mul(30).requires_grad_()
    widened = Aam(0.5, 30, 1).with_margin(logits, torch.zeros(200, dtype=torch.long))
    assert (widened.diff(dim=0) < 0).all()
    assert torch.autograd.grad(widened.sum(), logits)[0].isfinite().all()


@pytest.mark.parametrize("head", ["linear", "mhfa", spy("Dropped"), spy("SmallEcapa")])
def test_the_margin_raises_only_the_training_loss(head, toy):
    keys = SPECTRA | {"data": toy, "head": head, "train.epochs": 1, "train.lr": 1e-9}
    plain, wide = (run(keys, aam={"margin": margin, "subcentres": 2}) for margin in (0, 0.4))
    losses = [result["training"]["history"][0]["train_loss"] for result in (plain, wide)]
    assert losses[1] > losses[0] + 3
    np.testing.assert_allclose(*map(log_probabilities, (plain, wide)), atol=1e-2)


def test_mhfa_is_the_papers_formula_for_each_clip():
    torch.manual_seed(0)
    head = Mhfa(6, 3, num_states=4, heads=2, compressed=5, embedding_size=7)
    head.mixes.data.normal_()
    clips = [torch.randn(4, length, 6) for length in (9, 1, 4)]
    for clip, found in zip(clips, head.embed(clips), strict=True):
        keys, values = (sum(map(torch.mul, mix.softmax(0), clip)) for mix in head.mixes)
        attention = head.queries(head.keys(keys)).softmax(dim=0)
        pooled = [(own[:, None] * head.values(values)).sum(dim=0) for own in attention.T]
        torch.testing.assert_close(found, head.embedding(torch.cat(pooled)))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"train.lr_warmup": 0.6, "train.lr_decay": 0.6}, "more than all"),
        ({"tuning": "blocks-2-1"}, "Use blocks-1-2"),
        ({"tuning": "blocks-2-3"}, "at most blocks-1-2"),
        ({"aam.subcentres": 3}, "only with aam.margin"),
        ({"aam.margin": 0.2, "head": "ctc"}, "only with a classifier"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused(keys, message, toy, tmp_path):
    with pytest.raises(UserError, match=message):
        run(keys, data=toy, upstream=save_tiny(tmp_path / "m"))
