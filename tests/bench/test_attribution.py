import json
from pathlib import Path

import numpy as np
import pytest
import torch
from captum.attr import IntegratedGradients
from helpers import spy, tone, write_audio
from tiny_models import save_tiny

from lidbench.bench import attribute, run
from lidbench.bench.attribution import gradients, probes
from lidbench.bench.features.states import States
from lidbench.bench.objectives.classification import Classification
from lidbench.bench.systems.restore import restore

QUICK = {"upstream": spy("Spectra"), "train.epochs": 10, "train.batch_size": 8, "train.lr": 0.01}


@pytest.mark.parametrize("head", ["linear", spy("SmallEcapa")])
def test_attributions_are_complete_and_find_the_planted_state(head, toy):
    folder = run(QUICK, data=toy, head=head, window={"eval_seconds": 0.4})["run_dir"]
    found = attribute(folder)
    assert found["completeness_error"] < 0.01
    for view in ("integrated_gradients", "ablation", "probes"):
        assert np.argmax(found[view]) == 1, view
    by_language = np.mean(list(found["by_language"].values()), axis=0)
    np.testing.assert_allclose(by_language, found["by_domain"]["speech"], atol=1e-5)
    assert json.loads(Path(folder, "attribution.json").read_text()) == found


def test_a_finetuned_run_is_attributed_alike_during_and_after_it(toy, tmp_path):
    upstream = save_tiny(tmp_path / "m")
    result = run(data=toy, upstream=upstream, tuning="lora", train={"epochs": 2}, attribute=True)
    during = json.loads(Path(result["run_dir"], "attribution.json").read_text())
    after = attribute(result["run_dir"])
    assert after["integrated_gradients"] == pytest.approx(during["integrated_gradients"], abs=1e-5)
    assert after["completeness_error"] < 0.01


@pytest.mark.parametrize("head", [spy("Stepped"), "gmm", "gsv", "ivector"])
def test_a_head_without_gradients_gets_ablation_alone(head, toy):
    keys = QUICK if ":" in head else {"upstream": QUICK["upstream"], "head_options.gaussians": 2}
    found = attribute(run(keys, data=toy, head=head, layers="weighted")["run_dir"])
    assert (found["integrated_gradients"], found["completeness_error"]) == (None, None)
    assert np.argmax(found["ablation"]) == 1


@pytest.fixture
def model(toy):
    folder = run(QUICK, data=toy, head=spy("Dropped"), layer_norm=False)["run_dir"]
    return restore(Path(folder), {"device": "cpu"}, trust=True).model


def integral(model, values):
    states, labels = States(values, [12, 8], model.indices), torch.tensor([0, 2])
    with gradients.exact(model):
        return gradients.over_states(model, Classification(None), states, labels).attributions


def test_gates_give_what_captum_gives_on_the_states_themselves(model):
    values = torch.randn(3, 20, 12, generator=torch.Generator().manual_seed(0))

    def target(states):
        logits = model.head([torch.tensordot(model.layer_weights, states[0], 1)])
        return logits[:, 0] - logits.mean(dim=1)

    with gradients.exact(model):
        direct = IntegratedGradients(target).attribute(values[None, :, :12], internal_batch_size=1)
    np.testing.assert_allclose(integral(model, values)[0], direct.sum((0, 2, 3)), atol=5e-3)


def test_scaling_a_state_and_compensating_in_the_mix_keeps_its_share(model):
    values = torch.randn(3, 20, 12, generator=torch.Generator().manual_seed(0))
    before, weights = integral(model, values), model.layer_weights.detach().clone()
    scales = torch.tensor([1.0, 100.0, 1.0])
    with torch.no_grad():
        model.mix -= scales.log()
        # The softmax renormalises the other weights too, which the head's first layer undoes.
        model.head.frames[0].weight *= (weights / scales).sum()
    assert model.layer_weights[1] < weights[1] / 10
    np.testing.assert_allclose(integral(model, values * scales[:, None, None]), before, atol=1e-4)


def test_the_largest_forward_batch_does_not_grow_with_the_steps(model, monkeypatch):
    sizes = []
    model.head.register_forward_pre_hook(lambda _, inputs: sizes.append(sum(map(len, inputs[0]))))
    monkeypatch.setattr(gradients, "_FIRST_STEPS", 256)
    integral(model, torch.randn(3, 20, 12))
    assert (len(sizes) > 256, max(sizes)) == (True, 20)


def test_attribution_over_time_finds_where_the_language_is(toy, tmp_path):
    folder = run(QUICK, data=toy, layer_norm=False, layers=1, window={"eval_seconds": 1})["run_dir"]
    wave = np.concatenate([np.zeros(16_000), tone(2100, 1.5), np.zeros(8000)])
    found = attribute(folder, audio=write_audio(tmp_path / "a.wav", wave))
    inside = [f["attribution"] for f in found["frames"] if 1 <= f["start"] < 2.5]
    assert (found["language"], found["frames"][-1]["end"]) == ("fra", 3)
    assert sum(inside) == pytest.approx(sum(f["attribution"] for f in found["frames"]))
    assert min(inside) > 0
    assert found["completeness_error"] < 0.01


def test_the_probe_is_the_closed_form_ridge_with_the_least_dev_error():
    random, labels = np.random.default_rng(0), np.arange(3060) % 3
    means = (np.eye(3, 60)[labels] + random.normal(size=(3060, 60))) * random.uniform(1, 50, 60) + 2
    train, dev, test = slice(60), slice(60, 360), slice(360, None)
    x, y = (means - means[train].mean(0)) / means[train].std(0), np.eye(3)[labels] - 1 / 3
    outputs = [
        x @ np.linalg.solve(x[train].T @ x[train] + 60 * p * np.eye(60), x[train].T @ y[train])
        for p in probes._PENALTIES
    ]
    best = min(outputs, key=lambda output: np.square(output - y)[dev].sum())
    splits = (
        (torch.tensor(means[rows]), torch.tensor(labels[rows])) for rows in (train, dev, test)
    )
    assert probes.probe_accuracy(3, *splits) == (best.argmax(1) == labels)[test].mean()
