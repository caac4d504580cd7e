import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from captum.attr import IntegratedGradients
from helpers import TOY_PITCH_HZ, spy, tone, toy_manifest, toy_rows, write_audio, write_rows
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler
from sklearn.utils.class_weight import compute_sample_weight
from tiny_models import save_tiny
from torch import nn
from typer.testing import CliRunner

from lidbench.bench import attribute, run
from lidbench.bench.attribution import gradients, probes
from lidbench.bench.cli import app
from lidbench.bench.config.resolution import resolve
from lidbench.bench.features.states import States
from lidbench.bench.objectives.classification import Classification
from lidbench.bench.systems.restore import restore
from lidbench.leaderboard.record.schema import is_one_for_each_state
from lidbench.tasks.protocol.task_data import prepare
from lidbench.upstreams import register

QUICK = {"upstream": spy("Spectra"), "train.epochs": 10, "train.batch_size": 8, "train.lr": 0.01}


@pytest.mark.parametrize("head", ["linear", spy("SmallEcapa")])
@pytest.mark.slow(after=1)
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
        found = gradients.over_states(model, Classification(None), states, labels, values.mean(1))
    return found.attributions


def test_gates_give_what_captum_gives_on_the_states_themselves(model):
    values = torch.randn(3, 20, 12, generator=torch.Generator().manual_seed(0))

    def target(states):
        logits = model.head([torch.tensordot(model.layer_weights, states[0], 1)])
        return logits[:, 0] - logits.mean(dim=1)

    with gradients.exact(model):
        clip, means = values[None, :, :12], values.mean(1, keepdim=True).expand(1, -1, 12, -1)
        direct = IntegratedGradients(target).attribute(clip, means, internal_batch_size=1)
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
    wave = np.concatenate([tone(TOY_PITCH_HZ["eng"], 0.5), tone(TOY_PITCH_HZ["fra"], 2.5)])
    found = attribute(folder, audio=write_audio(tmp_path / "a.wav", wave))
    assert (found["language"], found["frames"][-1]["end"]) == ("fra", 3)
    assert all((f["attribution"] > 0) == (f["start"] >= 0.5) for f in found["frames"])
    assert found["completeness_error"] < 0.01


def test_over_time_the_mean_comes_from_the_corpus_or_the_run_and_else_zero_is_named(tmp_path):
    manifest = toy_manifest(tmp_path / "corpus")
    folder, clip = run(QUICK, data=manifest)["run_dir"], tmp_path / "a.wav"
    write_audio(clip, tone(2100, 1))

    def over_time():
        found = attribute(folder, audio=clip)
        return found["baseline"], [frame["attribution"] for frame in found["frames"]]

    baseline, from_corpus = over_time()
    assert baseline == gradients.BASELINE
    moved = manifest.parent.rename(tmp_path / "moved")
    assert over_time()[0] == "all states set to zero"
    assert over_time()[1] != pytest.approx(from_corpus, abs=1e-4)
    attribute(folder, data=moved / manifest.name)
    assert over_time() == (baseline, pytest.approx(from_corpus, abs=1e-6))


class Planted(nn.Module):
    """State 0 is constant, 1 the voice's low tone, and 2 the language's high one."""

    def forward(self, waves):
        return [self.states(wave) for wave in waves]

    def states(self, wave):
        bands = torch.fft.rfft(wave.unfold(0, 320, 320)).abs()
        parts = torch.arange(16.0).expand(len(bands), -1), bands[:, 4:20], bands[:, 40:56]
        return torch.stack(parts).log1p()


def planted_corpus(folder, dev_voices):
    """Each voice has one language. A new voice sounds like a trained one of the next language."""
    rows, random = [], np.random.default_rng(0)
    voices = {"train": (0, 1), "dev": dev_voices, "test": (0, 1), "test_new": (4, 5)}
    for number, language in enumerate(("deu", "eng", "fra")):
        for split, voice, take in ((s, v, t) for s in voices for v in voices[s] for t in range(4)):
            pitch = 2 * ((number + (voice > 1)) % 3) + voice % 2
            hertz = np.array([[250 + 100 * pitch], [2100 + 200 * number]])
            wave = 0.2 * np.sin(2 * np.pi * hertz * np.arange(8000) / 16_000).sum(axis=0)
            path = f"{language}-{split}-{voice}-{take}.wav"
            write_audio(folder / path, wave + random.normal(0, 0.05, 8000))
            speaker = f"{language}{voice}"
            rows.append({"path": path, "language": language, "split": split, "speaker": speaker})
    return write_rows(folder / "manifest.csv", rows)


def test_a_state_that_knows_the_voice_shows_as_such_and_a_constant_one_gets_nothing(tmp_path):
    register("planted", Planted)
    keys = QUICK | {"upstream": "planted", "data": planted_corpus(tmp_path, (0, 1))}
    folder = run(keys, attribute=True)["run_dir"]
    found = json.loads(Path(folder, "attribution.json").read_text())
    assert is_one_for_each_state(found)
    new, heard = found["by_split"].values()
    assert (list(found["by_split"]), found["splits"]) == (["test_new", "test"], ["test_new"])
    assert (new["heard"], heard["heard"], new.items() <= found.items()) == (None, "voices", True)
    assert heard["probes"][1:] + new["probes"][1:] == pytest.approx([1, 1, 0, 1], abs=0.1)
    assert new["integrated_gradients"][1] < 0 < heard["integrated_gradients"][1]
    for own in new, heard:
        assert own["ablation"][0] == 0
        assert max(abs(values[0]) for values in own["by_language"].values()) < 1e-5
    voices = found["speaker_probe"]
    constant, voice, language = np.array(voices["accuracies"]) - voices["chance"]
    assert (constant, language) == (pytest.approx(0), pytest.approx(0, abs=0.2))
    assert voice > 0.2


@pytest.mark.parametrize(
    ("dev_voices", "makes_folds", "count"), [((2, 3), True, 1), ((0, 1), True, 2), ((0,), False, 0)]
)
def test_a_penalty_is_judged_only_on_new_voices(dev_voices, makes_folds, count, tmp_path):
    config = resolve({"data": str(planted_corpus(tmp_path, dev_voices)), "upstream": "fbank"})
    data = prepare(replace(config.data_spec, makes_folds=makes_folds), tmp_path / "cache")
    folds = probes.folds_of_new_voices(data, np.arange(len(data.clips)))
    assert len(folds) == count
    for masks in folds:
        fitted, held = (data.clips.filter(mask) for mask in masks)
        assert set(fitted["speaker"]).isdisjoint(held["speaker"])
        assert set(fitted["split"]) | set(held["split"]) == {"train", "dev"}


@pytest.mark.parametrize("width", [20, 90])
def test_the_language_probe_is_scikit_learns_ridge_with_the_least_held_out_error(width):
    random, rows = np.random.default_rng(0), np.arange(3060)
    labels = (rows % 4).clip(max=2)
    means = 2 * np.eye(3, width)[labels] + random.normal(size=(3060, width))
    means = means * random.uniform(1, 50, width) + 2
    train, dev, test = rows < 60, (rows >= 60) & (rows < 360), rows >= 360
    x, y = StandardScaler().fit(means[train]).transform(means), np.eye(3)[labels]
    weights = compute_sample_weight("balanced", labels[train]) / 60
    outputs = {p: Ridge(p).fit(x[train], y[train], weights).predict(x) for p in probes._PENALTIES}
    best = min(outputs, key=lambda penalty: np.square(outputs[penalty] - y)[dev].sum())
    assert best < max(outputs)
    examples = torch.tensor(means), torch.tensor(labels)
    for folds, penalty in ([(train, dev)], best), ([], max(outputs)):
        probe = probes.LanguageProbe(3, examples, train, folds)
        expected = (outputs[penalty].argmax(1) == labels)[test].mean()
        assert probe.accuracy(*(each[test] for each in examples)) == pytest.approx(expected)


def test_the_speaker_probe_is_at_chance_on_a_state_that_knows_only_the_language():
    random = np.random.default_rng(0)
    voices = np.repeat(np.arange(600), random.integers(2, 6, 600))
    clips = pl.DataFrame({"language": voices // 6, "speaker": voices.astype(str)})
    language, voice = (random.normal(0, 9, (600, 8))[each] for each in (voices // 6, voices))
    means = np.stack([language, language + voice], axis=1) + random.normal(size=(len(voices), 2, 8))
    accuracies, chance = probes.speaker_probe(clips, torch.tensor(means))
    assert accuracies == pytest.approx([chance, 1], abs=0.025)


@pytest.mark.parametrize("speaker", [None, "one"])
def test_there_is_no_speaker_probe_without_two_named_voices_in_a_language(speaker, tmp_path):
    rows = [row | {"speaker": speaker} for row in toy_rows(tmp_path)]
    folder = run(QUICK, data=write_rows(tmp_path / "m.csv", rows))["run_dir"]
    shown = CliRunner().invoke(app, ["attribute", folder, "--trust"]).stdout
    assert "No speaker probe" in shown
    assert ("voices heard in training" in shown) == bool(speaker)
