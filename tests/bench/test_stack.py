"""Linear probes that train together, against each one alone and against autograd."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import log_probabilities, spy, together, toy_rows, write_rows
from safetensors.torch import load_file
from simulated_gpu import simulated_gpu

from lidbench.bench import run
from lidbench.bench.training import loop
from lidbench.bench.training.stack import Stack
from lidbench.leaderboard.record.storage import read_result

GRID = {"layers": [0, 1, "weighted"], "train.lr": [0.003, 0.1], "seed": [1, 2]}
RECIPES = {
    "plain": {"train.epochs": 3},
    "penalised": {"train.epochs": 2, "train.weight_decay": 0.1, "train.clip_norm": 0.05},
    "accumulated": {"train.epochs": 3, "train.accumulate": 2, "train.average": 2},
    "raw and upsampled": {"train.epochs": 2, "layer_norm": False, "train.sampler": "upsample"},
    "sorted": {"train.epochs": 3, "train.sampler": "sorted", "train.batch_size": 5},
}


@pytest.fixture
def keys(toy):
    return {"data": toy, "upstream": spy("Spectra"), "train.batch_size": 8}


def results(cells):
    assert [cell.error for cell in cells] == [None] * len(cells)
    return [read_result(cell.run_dir) for cell in cells]


def weights(result):
    return load_file(Path(result["run_dir"], "weights.safetensors"))


def assert_same(found, expected, tolerance=0.0):
    torch.testing.assert_close(weights(found), weights(expected), atol=tolerance, rtol=tolerance)
    np.testing.assert_allclose(
        log_probabilities(found), log_probabilities(expected), atol=tolerance, rtol=tolerance
    )
    histories = (result["training"]["history"] for result in (found, expected))
    for one, other in zip(*histories, strict=True):
        assert one == pytest.approx(other, abs=tolerance, rel=tolerance)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.slow(after=2)
def test_a_stack_learns_what_autograd_and_adam_do(recipe, keys, monkeypatch):
    keys |= {"layers": [1, "weighted"], "train.lr": 0.03, "seed": [1, 2]} | RECIPES[recipe]
    stacked = results(together(keys, "stacked"))
    monkeypatch.setattr(loop, "_teams", lambda learners, _: list(map(loop.Solo, learners)))
    for result in stacked:
        own = {key: result["config"][key] for key in ("layers", "seed")}
        assert_same(result, run(keys | own), tolerance=1e-4)


def test_each_cell_ends_when_and_as_it_does_alone(keys, monkeypatch):
    sizes, learn = set(), Stack.learn
    monkeypatch.setattr(Stack, "learn", lambda s, *a: sizes.add(len(s.learners)) or learn(s, *a))
    found = results(together(keys | GRID | {"train.epochs": [2, 5]}, "together"))
    assert sizes == {16, 8, 4}  # single states and mixes, before and after the second epoch
    for result in found[::5]:
        config = result["config"]
        train = {key: config["train"][key] for key in ("lr", "epochs")}
        assert_same(result, run(keys, layers=config["layers"], seed=config["seed"], train=train))


def test_speaker_folds_choose_as_they_do_alone(keys, tmp_path):
    rows = [row | {"speaker": row["speaker"].replace("dev", "train")} for row in toy_rows(tmp_path)]
    keys |= {"data": write_rows(tmp_path / "m.csv", rows), "train.epochs": 4}
    found = results(together(keys | {"train.lr": [0.01, 1], "seed": [1, 2]}, "together"))
    assert "folds" in found[-1]["data"]
    assert_same(found[-1], run(keys, seed=2, train={"lr": 1}))


def test_a_stack_resumes_though_only_some_of_its_checkpoints_were_saved(keys, monkeypatch):
    keys |= GRID | {"train.epochs": 2}
    saved, save = [], loop.save

    def save_and_stop(learner, path):
        saved.append(save(learner, path))
        if len(saved) == 12 + 5:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "CHECKPOINT_SECONDS", 0)
        patch.setattr(loop, "_CHECKPOINT_SHARE", 1e9)
        patch.setattr(loop, "save", save_and_stop)
        together(keys, "resumed")
    for pair in zip(*(results(together(keys, out)) for out in ("resumed", "whole")), strict=True):
        assert_same(*pair)


def test_a_cell_that_diverges_fails_alone(keys):
    keys |= {"train.epochs": 2, "layers": 1, "seed": 2}
    cells = together(keys | {"train.lr": [0.01, 3e37], "seed": [1, 2]}, "together")
    failed = [cell for cell in cells if cell.error]
    assert [cell.config.train.lr for cell in failed] == [3e37] * 2
    assert "The loss became" in str(failed[1].error)
    with pytest.raises(Exception, match="The loss became") as alone:
        run(keys, train={"lr": 3e37})
    assert str(failed[1].error) == str(alone.value) != str(failed[0].error)  # its own clips
    assert_same(results([cell for cell in cells if not cell.error])[1], run(keys))


def test_on_a_gpu_further_states_and_seeds_cost_no_launch_and_score_as_on_a_cpu(keys, monkeypatch):
    keys |= {"train.epochs": 2, "layers": [0, 1, 2], "seed": [1, 2, 3]}
    launches, learn = {}, Stack.learn

    def counted(stack, *arguments):
        with gpu.counting() as counts:
            learn(stack, *arguments)
        launches[len(stack.learners)] = counts.launches, counts.syncs

    with monkeypatch.context() as patch, simulated_gpu() as gpu:
        patch.setattr(Stack, "learn", counted)
        there = results(together(keys, "gpu"))
        run(keys, layers=1, seed=1)
    assert launches[9] == launches[1] and launches[9][0] > 0 == launches[9][1]
    for pair in zip(there, results(together(keys, "cpu")), strict=True):
        assert_same(*pair, tolerance=1e-4)
