"""What plugin heads, objectives and systems can do."""

from pathlib import Path

import numpy as np
import pytest
from helpers import log_probabilities, spy, toy_rows, write_rows
from sklearn.dummy import DummyClassifier

from lidbench import UserError
from lidbench.bench import attribute, fuse, predict, run, sweep
from lidbench.bench.cli import main
from lidbench.bench.ctc.recogniser import open_recogniser
from lidbench.bench.execution import local
from lidbench.leaderboard.comparison.compare import compare

QUICK = {"upstream": spy("Spectra"), "train.epochs": 3, "train.batch_size": 8}
PLUGINS = """import torch
from lidbench.bench.heads.ctc import Ctc
from lidbench.bench.objectives.classification import Classification

class SameCtc(Ctc):
    objective = "ctc"

class PooledCtc(torch.nn.Linear):
    objective = "ctc"
    def forward(self, clips):
        return super().forward(torch.stack([clip.mean(dim=0) for clip in clips]))

class OnStates(torch.nn.Module):
    all_states, lr = True, 0.05
    def __init__(self, width, num_classes, num_states):
        super().__init__()
        self.linear = torch.nn.Linear(num_states * width, num_classes)
    def embed(self, clips):
        return torch.stack([clip.mean(dim=1).flatten() for clip in clips])
    def forward(self, clips):
        return self.linear(self.embed(clips))

class Cheating(torch.nn.Linear):
    def forward(self, clips, labels=None):
        assert (labels is not None) == self.training
        logits = super().forward(torch.stack([clip.mean(dim=0) for clip in clips]))
        return logits if labels is None else logits + 99 * torch.eye(3).to(logits)[labels]

class Silencing(Classification):
    alters_input = True
    def loss(self, model, batch):
        batch = type(batch)(batch.feed, batch.rows)
        batch.states = batch.encode([0 * wave[:1601] for wave in batch.waves])
        return super().loss(model, batch)

class Deaf(torch.nn.Linear):
    objective = Silencing
    def forward(self, clips):
        return super().forward(torch.stack([clip.mean(dim=0) for clip in clips]))
"""


@pytest.fixture(autouse=True)
def plugins(own_folders, monkeypatch):
    Path("mine.py").write_text(PLUGINS)
    monkeypatch.setattr(local, "call_in_workers", lambda job, *_: job() or 0)


def test_a_plugin_with_the_ctc_objective_does_all_that_the_built_in_head_does(tmp_path):
    rows = [row | {"text": row["language"]} for row in toy_rows(tmp_path)]
    keys = {"task": "ml-superb-asr-lid-10min", "data": write_rows(tmp_path / "m.csv", rows)}
    keys |= {"upstream": "fbank", "train.epochs": 1, "train.batches_per_epoch": 4}
    built_in, plugin = run(keys), run(keys, head="mine.py:SameCtc")
    assert (plugin["metrics"], plugin["training"]) == (built_in["metrics"], built_in["training"])
    clip = tmp_path / rows[0]["path"]
    assert predict(plugin["run_dir"], clip) == predict(built_in["run_dir"], clip)
    assert open_recogniser(Path(plugin["run_dir"])).tokens == plugin["data"]["tokens"]
    with pytest.raises(UserError, match=r"one \(frames, \d+\) tensor"):
        run(keys, head="mine.py:PooledCtc")


def test_a_head_may_take_all_states(toy):
    keys = QUICK | {"data": toy, "head": "mine.py:OnStates"}
    result = run(keys, augmentation={"specaugment": True}, backend="gaussian")
    assert (result["metrics"]["test"]["accuracy"], result["config"]["train"]["lr"]) == (1, 0.05)
    assert "layer_weights" not in result["training"]
    result = run(keys)
    found = attribute(result["run_dir"])
    assert np.argmax(found["ablation"]) == np.argmax(found["integrated_gradients"]) == 1
    clip = toy.parent / "eng" / "test0.wav"
    assert attribute(result["run_dir"], audio=clip)["completeness_error"] < 0.01
    with pytest.raises(UserError, match="pca= works only"):
        run(keys, pca=2)


@pytest.mark.parametrize("keys", [{}, {"upstream": "fbank+mfcc", "fusion": "separate"}])
def test_a_head_gets_the_labels_in_training_and_never_when_it_is_scored(keys, toy):
    history = run(QUICK | keys, data=toy, head="mine.py:Cheating")["training"]["history"]
    assert history[0]["train_loss"] < 1e-6 and history[0]["dev_loss"] > 0.1


def test_an_objective_may_alter_the_upstream_input_and_leaves_other_cells_alone(toy, seen):
    alone = run(QUICK, data=toy, feed="live", out="alone")
    seen()
    deaf = run(QUICK, data=toy, head="mine.py:Deaf")
    lengths = seen()
    assert (deaf["training"]["feed"], lengths.count(1601)) == ("live", 3 * 24)
    assert len(lengths) == 3 * 24 + 4 * 6 + 9  # no clean pass over train
    together = sweep(QUICK, data=toy, head="mine.py:Deaf,linear", feed="live", out="together")
    for one, other in zip(together["runs"], (deaf, alone), strict=True):
        assert np.array_equal(log_probabilities(one), log_probabilities(other))


def test_majority_agrees_with_scikit_learn_and_states_no_training(tmp_path):
    rows = [r for n, r in enumerate(toy_rows(tmp_path)) if n % 13 > 2 or r["language"] == "eng"]
    result = run(data=write_rows(tmp_path / "m.csv", rows), head="majority")
    train = [row["language"] for row in rows if row["split"] == "train"]
    expected = DummyClassifier().fit(train, train).predict_log_proba([0] * 9)
    np.testing.assert_allclose(log_probabilities(result), expected, rtol=1e-6)
    assert result["system"]["kind"] == "baseline" and not {"upstream", "training"} & result.keys()
    assert predict(result["run_dir"], tmp_path / rows[0]["path"])[0]["language"] == "eng"
    with pytest.raises(UserError, match="no states of its own"):
        attribute(result["run_dir"])


def test_chance_guesses_evenly_over_seeds_and_can_be_compared_and_fused(toy):
    runs = [run(data=toy, head="chance", seed=seed) for seed in range(20)]
    accuracies = [result["metrics"]["test"]["accuracy"] for result in runs]
    assert np.mean(accuracies) == pytest.approx(1 / 3, abs=0.1) and len(set(accuracies)) > 2
    np.testing.assert_allclose(log_probabilities(runs[0]), -np.log(3), atol=1e-4)
    folders = [Path(result["run_dir"]) for result in (run(QUICK, data=toy, layers=1), runs[0])]
    assert compare(*folders)["test"]["b"] == accuracies[0]
    assert sorted(m["weight"] > 0 for m in fuse(*folders)["fusion"]["members"]) == [False, True]


def test_baselines_are_lines_in_a_ranking_and_not_rows(toy, capsys):
    keys = [f"data={toy}", "upstream=fbank,fbank-mlsuperb", "head=linear,chance,majority"]
    for words in (["--dry-run"], ["train.epochs=2"]):
        with pytest.raises(SystemExit, match=r"^0$"):
            main(["sweep", *keys, *words])
    printed = capsys.readouterr().out
    assert "Baselines: chance 33.3, majority 33.3" in printed and "4 done" in printed
    assert len(sweep(*keys, "train.epochs=2")["rankings"]) == 2
