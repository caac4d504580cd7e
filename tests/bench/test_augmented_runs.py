import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import log_probabilities, spy, tone, write_audio

from lidbench.bench import attribute, downstream, predict, run, sweep
from lidbench.bench.config.arguments import gather
from lidbench.bench.config.resolution import resolve
from lidbench.bench.heads.masking import spec_augment
from lidbench.bench.runs.identity import system_facts
from lidbench.leaderboard.comparison.rows import to_rows
from lidbench.leaderboard.comparison.runs import load_runs

QUICK = {"upstream": spy("Spectra"), "train.epochs": 2, "train.batch_size": 8}
TRAIN_CLIPS, OTHER_CLIPS = 24, 15


@pytest.mark.slow
def test_folds_and_seeds_share_features_and_one_ranking(toy, seen):
    outcome = sweep(QUICK, data=toy, augment="none,2fold,5fold", seed="1,2")
    assert len(seen()) == (1 + 1 + 4) * TRAIN_CLIPS + OTHER_CLIPS
    assert len({log_probabilities(result).tobytes() for result in outcome["runs"]}) == 6
    assert len({row["ranking"] for row in outcome["rankings"]}) == 1
    assert [len(row.runs) for row in to_rows(load_runs([Path("runs")])[0])] == [2, 2, 2]
    recorded = {len(r["data"].get("augmentation", {}).get("copies", [])) for r in outcome["runs"]}
    assert recorded == {0, 1, 4}


def test_the_three_feeds_see_the_same_copies(toy):
    keys = {"augment": "2fold", "augmentation": {"speed": True, "telephone": True}}
    keys |= {"train.sampler": "upsample", "precision": "fp32"}
    pooled, *others = (
        log_probabilities(run(QUICK, keys, data=toy, feed=feed, out=feed))
        for feed in ("pooled", "frames", "live")
    )
    for scores in others:
        np.testing.assert_allclose(scores, pooled, atol=1e-4)


def test_a_run_and_its_row_follow_the_sources_audio_not_their_place(toy, tmp_path):
    def run_with(folder, **keys):
        folders = {"musan": f"{folder}/musan", "rooms": f"{folder}/rooms"}
        return run(QUICK, data=toy, augment="2fold", augmentation=folders, **keys)

    write_audio(tmp_path / "a/musan/noise/hum.wav", tone(5000, 1))
    write_audio(tmp_path / "a/musan/noise/zero.wav", np.zeros(16_000))
    write_audio(tmp_path / "a/rooms/room.wav", 0.5 ** np.arange(1, 50))
    first = run_with("a")
    assert first["config"]["augmentation"]["rooms"] == str(tmp_path / "a/rooms")
    assert np.isfinite(log_probabilities(first)).all()

    shutil.move("a", "b")
    assert run_with("b")["id"] == first["id"]
    run_with("b", seed=2)
    write_audio(tmp_path / "b/musan/noise/hum.wav", tone(6000, 1))
    assert run_with("b")["id"] != first["id"]
    assert sorted(
        [run.seed for run in row.runs] for row in to_rows(load_runs([Path("runs")])[0])
    ) == [[1], [1, 2]]

    # The first run's folders are gone by now.
    assert len(attribute(first["run_dir"])["probes"]) == 3
    probabilities = predict(first["run_dir"], toy.parent / "deu/test0.wav")[0]["probabilities"]
    found = [probabilities[language] for language in first["data"]["languages"]]
    np.testing.assert_allclose(found, np.exp(log_probabilities(first)[0]), atol=1e-4)


def test_attribution_reads_no_copies(toy, seen):
    keys = QUICK | {"data": toy, "feed": "live", "augmentation.speed": True}
    result = run(keys)
    clean_lengths = {round((0.5 + 0.07 * number) * 16_000) for number in range(8)}
    assert set(seen()) > clean_lengths
    assert run(keys, attribute=True)["id"] == result["id"]
    assert set(seen()) == clean_lengths


@pytest.mark.parametrize(
    ("base", "idle"),
    [
        ({}, {"musan": "a", "rooms": "b", "seed": 3, "speed": False, "specaugment": False}),
        ({"augmentation.telephone": True}, {"seed": 3}),
        ({"augment": "5fold"}, {"seed": 0, "telephone": False}),
        ({"head": "gmm"}, {"specaugment": True}),
    ],
)
def test_keys_without_effect_make_no_second_run(base, idle):
    base = base | {"data": "corpus.csv", "upstream": "fbank"}
    plain, spelled = resolve(gather([base], {})), resolve(gather([base], {"augmentation": idle}))
    assert (system_facts(plain), plain.data_spec) == (system_facts(spelled), spelled.data_spec)


def test_specaugment_hides_two_stretches_and_two_bands_behind_the_mean():
    torch.manual_seed(0)
    clip = torch.randn(200, 80)
    original, hidden_frames, hidden_features = clip.clone(), [], []
    for masked in spec_augment([clip] * 100):
        hidden = masked != clip
        frames, features = hidden.all(dim=1), hidden.all(dim=0)
        assert torch.equal(hidden, frames[:, None] | features)
        torch.testing.assert_close(masked[hidden], clip.mean(dim=0).expand_as(clip)[hidden])
        for mask in frames, features:
            assert (np.diff(mask.int(), prepend=0) == 1).sum() <= 2
        hidden_frames.append(frames.sum())
        hidden_features.append(features.sum())
    assert 20 < max(hidden_frames) <= 40
    assert 12 < max(hidden_features) <= 24
    assert torch.equal(clip, original)
    assert torch.equal(spec_augment([clip[:1, :1]])[0], clip[:1, :1])


def test_specaugment_masks_only_training_batches_and_follows_the_seed(toy, monkeypatch):
    masked = []
    monkeypatch.setattr(downstream, "spec_augment", lambda c: masked.extend(c) or spec_augment(c))
    keys = QUICK | {"data": toy, "augmentation.specaugment": True}
    result = run(keys)
    predict(result["run_dir"], toy.parent / "deu/test0.wav")
    assert (result["training"]["feed"], len(masked)) == ("frames", 2 * TRAIN_CLIPS)
    assert np.array_equal(log_probabilities(result), log_probabilities(run(keys, out="again")))
    plain = run(QUICK, data=toy, feed="frames")
    assert not np.allclose(log_probabilities(result), log_probabilities(plain), atol=1e-4)
