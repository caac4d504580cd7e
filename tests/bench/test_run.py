import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from helpers import log_probabilities, spy, tone, toy_rows, write_audio, write_rows
from safetensors.torch import load_file
from sklearn.metrics import accuracy_score, f1_score
from tiny_models import save_tiny

from lidbench import UserError
from lidbench._utils.errors import RunError
from lidbench._utils.files import home
from lidbench.bench import predict, run
from lidbench.bench.features import space
from lidbench.tasks import DEMO_MANIFEST

QUICK = {"upstream": spy("Spectra"), "train.epochs": 3, "train.batch_size": 8}
TOY_CLIPS = 39


def test_real_speech_gives_a_whole_run_folder():
    result = run(data=DEMO_MANIFEST, upstream="fbank")
    folder = Path(result["run_dir"])
    assert json.loads((folder / "result.json").read_text(encoding="utf-8")) == result
    assert result["metrics"]["test"]["accuracy"] > 0.8
    losses = [epoch["dev_loss"] for epoch in result["training"]["history"]]
    assert result["training"]["best_epoch"] == 1 + np.argmin(losses)

    for split in ("dev", "test_unseen_voices"):
        table = pl.read_parquet(folder / "scores" / f"{split}.parquet")
        truth, predicted = table["language"].to_list(), table["predicted"].to_list()
        macro_f1 = f1_score(truth, predicted, labels=sorted(set(truth)), average="macro")
        assert result["metrics"][split]["accuracy"] == pytest.approx(
            accuracy_score(truth, predicted)
        )
        assert result["metrics"][split]["macro_f1"] == pytest.approx(macro_f1)
        np.testing.assert_allclose(np.exp(log_probabilities(result, split)).sum(1), 1, atol=1e-5)

    repeated = run(folder / "config.yaml", out="elsewhere")
    assert repeated["id"] == result["id"]
    assert np.array_equal(log_probabilities(repeated), log_probabilities(result))


def test_the_stored_weights_are_those_of_the_best_dev_epoch(toy):
    result = run(QUICK, data=toy, train={"epochs": 12, "lr": 3.0}, layers=0)
    assert result["training"]["best_epoch"] < 12
    table = pl.read_parquet(Path(result["run_dir"], "scores", "dev.parquet"))
    loss = -np.mean([row[f"logp_{row['language']}"] for row in table.to_dicts()])
    assert loss == pytest.approx(result["training"]["dev_loss"], rel=1e-4)


def test_test_labels_decide_nothing(tmp_path):
    rows = toy_rows(tmp_path)
    honest = run(QUICK, data=write_rows(tmp_path / "a.csv", rows))
    wrong = [row | {"language": "eng"} if row["split"] == "test" else row for row in rows]
    misled = run(QUICK, data=write_rows(tmp_path / "b.csv", wrong))
    assert np.array_equal(log_probabilities(honest), log_probabilities(misled))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("layer_norm", [True, False])
@pytest.mark.slow(after=2)
def test_the_three_feeds_give_the_same_scores(toy, tmp_path, precision, layer_norm):
    keys = {"upstream": save_tiny(tmp_path / "m"), "precision": precision, "layer_norm": layer_norm}
    feeds = ["pooled", "frames", "live"]
    results = [run(QUICK | keys, data=toy, feed=feed, out=feed) for feed in feeds]
    assert [result["training"]["feed"] for result in results] == feeds
    for result in results[1:]:
        np.testing.assert_allclose(
            log_probabilities(result), log_probabilities(results[0]), atol=1e-3
        )


def test_features_are_computed_once_whatever_the_head_settings(toy, seen):
    first = run(QUICK, data=toy)
    assert len(seen()) == TOY_CLIPS
    for change in (
        {"train.lr": 0.1},
        {"seed": 2},
        {"layers": 1},
        {"train.minutes": 0.05},
    ):
        later = run(QUICK | change, data=toy)
        assert later["id"] != first["id"]
        assert (seen(), later["cost"]["upstream_audio_seconds"]) == ([], 0)
        assert later["cost"]["extraction_seconds"] > 0
    assert run(QUICK, data=toy) == first


def test_only_changed_audio_and_damaged_shards_are_computed_again(tmp_path, seen):
    rows = toy_rows(tmp_path)
    manifest = write_rows(tmp_path / "m.csv", rows)
    first = run(QUICK, data=manifest)
    seen()
    write_audio(tmp_path / rows[0]["path"], tone(300, 0.3))
    second = run(QUICK, data=manifest)
    assert (seen(), second["id"] == first["id"]) == ([4800], False)

    shard = max((home() / "features").glob("*/*.npy"), key=lambda path: path.stat().st_size)
    num_clips = len(np.load(shard)) // 3  # a row for each state
    shard.write_bytes(shard.read_bytes()[:-100])
    third = run(QUICK, data=manifest, out="again")
    assert len(seen()) in (num_clips, num_clips - 1)  # it may have held the replaced clip
    assert np.array_equal(log_probabilities(second), log_probabilities(third))


def test_a_change_that_only_the_probe_shows_is_not_served_stale_features(
    toy, tmp_path, monkeypatch
):
    (tmp_path / "moody.py").write_text(
        "import os, torch\n"
        "class Moody(torch.nn.Module):\n"
        "    def forward(self, waves):\n"
        "        return [w.unfold(0, 8, 320)[None] + float(os.environ['MOOD']) for w in waves]\n"
    )
    ids = set()
    for mood in ("1", "2"):
        monkeypatch.setenv("MOOD", mood)
        result = run(QUICK, data=toy, upstream="moody.py:Moody")
        assert result["cost"]["upstream_audio_seconds"] > 0
        ids.add(result["id"])
    assert len(ids) == 2


def test_a_damaged_run_is_repeated_and_an_edited_card_reaches_a_finished_one(toy):
    Path("card.yaml").write_text("source: builtin:fbank\n")
    first = run(QUICK, data=toy, upstream="card.yaml")
    for name in ("result.json", "weights.safetensors", "scores/test.parquet"):
        Path(first["run_dir"], name).unlink()
        assert run(QUICK, data=toy, upstream="card.yaml")["metrics"] == first["metrics"]
        assert Path(first["run_dir"], name).exists()
    Path("card.yaml").write_text("source: builtin:fbank\nlicence: MIT\n")
    described = run(QUICK, data=toy, upstream="card.yaml")
    assert (described["id"], described["upstream"]["licence"]) == (first["id"], "MIT")


def test_frames_that_do_not_fit_are_fed_live_to_the_same_scores(toy):
    keys = QUICK | {"data": toy, "head": spy("Dropped")}
    live, stored = run(keys, cache={"max_gb": 1e-5}, out="live"), run(keys, out="stored")
    assert [result["training"]["feed"] for result in (live, stored)] == ["live", "frames"]
    assert np.array_equal(log_probabilities(live), log_probabilities(stored))
    with pytest.raises(UserError, match=r"cache\.max_gb"):
        run(keys, cache={"max_gb": 1e-5, "dir": "small"}, feed="frames", out="forced")


def test_the_budget_evicts_the_oldest_idle_store_and_prune_spares_foreign_files(toy):
    keys = QUICK | {"data": toy, "head": spy("Dropped"), "train.epochs": 1}
    run(keys)
    (first,) = space.list_stores(home())
    budget = {"max_gb": 1.1 * first.num_bytes / 1e9}
    with space.lease(first.folder):
        assert run(keys, upstream="fbank", cache=budget)["training"]["feed"] == "live"
        assert space.prune(home()) == []
    run(keys, upstream=spy("OneVector"), cache={"max_gb": first.num_bytes / 1e9})
    assert [holding.facts["upstream"] for holding in space.list_stores(home())] == ["OneVector"]

    foreign = write_audio(home() / "features" / "mine" / "a.wav", tone(300, 0.1))
    assert len(space.prune(home())) == 1
    assert (space.list_stores(home()), foreign.exists()) == ([], True)


def test_non_finite_states_name_the_clip_and_state_and_are_not_stored(toy):
    with pytest.raises(RunError, match=r"state 2 for the clip '\w+/train7\.wav'"):
        run(QUICK, data=toy, upstream=spy("NanOnLongClips"))
    shards = home().glob("features/*/*.npy")
    assert all(np.isfinite(np.load(shard).view(np.float32)).all() for shard in shards)


def test_huge_states_survive_the_store(toy, tmp_path):
    (tmp_path / "huge.yaml").write_text(f"source: {spy('Spectra')}\noptions: {{scale: 1.0e+6}}\n")
    result = run(QUICK, data=toy, upstream="huge.yaml", feed="frames", train={"epochs": 10})
    assert result["metrics"]["test"]["accuracy"] == 1


def test_a_non_finite_loss_lists_the_batch(toy):
    with pytest.raises(
        RunError, match=r"loss became nan in epoch 1, on the clips \w+/train\d\.wav, "
    ):
        run(QUICK, data=toy, head=spy("Diverging"))


@pytest.mark.parametrize("head", ["linear", "xvector"])
def test_very_short_and_silent_clips_get_finite_scores(tmp_path, head):
    rows = toy_rows(tmp_path)
    for split in ("train", "test"):
        for number, wave in enumerate([np.zeros(1), np.zeros(399), np.zeros(400), np.zeros(8000)]):
            write_audio(tmp_path / f"{split}{number}.wav", wave)
            rows.append({"path": f"{split}{number}.wav", "language": "eng", "split": split})
    manifest = write_rows(tmp_path / "m.csv", rows)
    result = run(QUICK, data=manifest, upstream=save_tiny(tmp_path / "m"), head=head)
    assert result["metrics"]["test"]["n"] == 13
    assert np.isfinite(log_probabilities(result)).all()


def test_a_long_file_is_windowed_into_one_score_and_an_untrained_language_is_counted(
    tmp_path, seen
):
    rows = toy_rows(tmp_path)
    write_audio(tmp_path / "long.wav", np.tile(tone(900, 10, seed=99), 180))
    rows[-1]["language"] = "yor"
    rows.append({"path": "long.wav", "language": "eng", "split": "test"})
    result = run(QUICK, data=write_rows(tmp_path / "m.csv", rows), train={"epochs": 10})
    assert [length for length in seen() if length > 20_000] == [20 * 16_000] * 90
    metrics = result["metrics"]["test"]
    assert (metrics["n"], metrics["out_of_set"], metrics["accuracy"]) == (9, 1, 1)


def test_an_upstream_with_one_state_and_one_frame_runs(toy):
    for head in ("linear", spy("SmallEcapa")):
        result = run(QUICK, data=toy, upstream=spy("OneVector"), head=head, train={"epochs": 10})
        assert result["metrics"]["test"]["accuracy"] == 1


def test_seeds_give_different_heads_and_leave_the_global_one_alone(toy):
    before = torch.get_rng_state()
    folders = [
        run(QUICK, data=toy, upstream="s3prl:fbank", seed=seed)["run_dir"] for seed in (1, 2)
    ]
    heads = [load_file(Path(folder, "weights.safetensors")) for folder in folders]
    assert not torch.equal(*(head["system.head.classifier.weight"] for head in heads))
    assert torch.equal(before, torch.get_rng_state())


def test_accumulation_equals_a_larger_batch(toy):
    whole = run(QUICK, data=toy, train={"batch_size": 12})
    parts = run(QUICK, data=toy, train={"batch_size": 4, "accumulate": 3})
    np.testing.assert_allclose(log_probabilities(whole), log_probabilities(parts), atol=1e-5)


def test_upsampling_changes_the_batches(toy):
    plain, upsampled = (
        run(QUICK, data=toy, train={"sampler": name}) for name in ("shuffle", "upsample")
    )
    assert not np.allclose(log_probabilities(plain), log_probabilities(upsampled))


def test_predict_repeats_the_stored_scores_from_a_moved_folder(toy, tmp_path):
    result = run(QUICK, data=toy, head=spy("Dropped"), window={"eval_seconds": 0.3})
    stored = pl.read_parquet(Path(result["run_dir"], "scores", "test.parquet"))
    moved = shutil.move(result["run_dir"], tmp_path / "moved")
    found = {Path(p["path"]): p for p in predict(moved, toy.parent)}
    assert len(found) == TOY_CLIPS
    for row in stored.to_dicts():
        assert found[Path(row["path"])]["language"] == row["predicted"]
        for language, probability in found[Path(row["path"])]["probabilities"].items():
            assert np.log(probability) == pytest.approx(row[f"logp_{language}"], abs=1e-4)


def test_the_timeline_follows_a_change_of_language(toy, tmp_path):
    result = run(QUICK, data=toy, train={"epochs": 10})
    song = write_audio(tmp_path / "song.wav", np.concatenate([tone(300, 4), tone(2100, 2)]))
    (found,) = predict(result["run_dir"], song, timeline_seconds=2)
    timeline = [(step["start"], step["end"], step["language"]) for step in found["timeline"]]
    assert timeline == [(0, 2, "deu"), (2, 4, "deu"), (4, 6, "fra")]


def test_predict_asks_before_running_a_stranger_plugin_and_notices_an_edit(toy, tmp_path):
    plugin = Path(shutil.copy(spy("").rstrip(":"), tmp_path / "theirs.py"))
    folder = run(QUICK, data=toy, upstream="theirs.py:Spectra")["run_dir"]
    clip = toy.parent / "eng" / "test0.wav"
    shutil.rmtree(home() / "trusted")
    with pytest.raises(UserError, match="--trust"):
        predict(folder, clip)
    assert predict(folder, clip, trust=True) == predict(folder, clip, upstream="theirs.py:Spectra")
    plugin.write_text(plugin.read_text().replace("1 + bands", "2 + bands"))
    with pytest.raises(UserError, match="have changed"):
        predict(folder, clip, trust=True)
