"""Run folders as lidbench 0.1.0 wrote them from the demo corpus. Later versions must open them.

`linear` is fbank with a linear head; `fused` joins it with a narrow ECAPA-TDNN. Only the folders in
their paths were renamed. `format-1-kinds` has the other kinds, on `helpers.small_corpus`.
 Never make them again: a new format gets a fixture of its own.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from helpers import DEMO, contents, small_corpus, tone, write_audio, write_rows
from tiny_models import save_recogniser

from lidbench import UserError
from lidbench.bench import attribute, fuse, run
from lidbench.bench.api.prediction import predict
from lidbench.bench.config.arguments import gather
from lidbench.bench.downstream import Downstream
from lidbench.bench.training.loop import Trainer
from lidbench.leaderboard.comparison.compare import compare
from lidbench.leaderboard.record import storage
from lidbench.leaderboard.site.build import build_site

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"
LINEAR, FUSED = FIXTURES / "linear", FIXTURES / "fused"
CLIP = DEMO / "audio" / "eng_bb887bb6fb.opus"
KINDS = FIXTURES.with_name("format-1-kinds")


def test_the_leaderboard_gives_the_stored_figures(tmp_path):
    site = build_site([FIXTURES, FUSED / "members"], tmp_path / "site")
    assert not site.skipped
    assert site.rows[0]["fused"]
    ranked = [(row["value"], row["seeds"]) for row in site.rows if row["split"] == "test"]
    assert ranked == [(1, 1), (27 / 28, 1), (25 / 28, 1)]


def test_compare_gives_the_stored_figures():
    found = compare(LINEAR, FUSED)
    assert found["test"]["difference"] == pytest.approx(-1 / 28)
    assert found["test_unseen_voices"]["difference"] == pytest.approx(3 / 46)


@pytest.mark.parametrize("run_dir", [LINEAR, FUSED], ids=lambda path: path.name)
def test_predict_gives_the_stored_scores(run_dir):
    stored = storage.read_scores(run_dir, "test_unseen_voices")[::12]
    paths = [path.replace("/corpora/demo", str(DEMO)) for path in stored["path"]]
    for row, found in zip(stored.iter_rows(named=True), predict(run_dir, paths), strict=True):
        assert found["language"] == row["predicted"]
        for language, probability in found["probabilities"].items():
            assert probability == pytest.approx(np.exp(row[f"logp_{language}"]), abs=0.02)


def test_its_config_finds_the_run_again(tmp_path):
    stored = storage.read_result(LINEAR)
    folder = shutil.copytree(LINEAR, tmp_path / "runs" / f"lid-fbank-linear-{stored['id'][:12]}")
    again = run(folder / "config.yaml", data=DEMO / "manifest.csv")
    assert again == stored | {"run_dir": str(folder)}


@pytest.fixture
def kinds(tmp_path):
    """Further format-1 runs in `runs`, and their corpus: the first second of a few demo clips."""
    shutil.copytree(KINDS, "runs", ignore=shutil.ignore_patterns("*.py", "__pycache__"))
    shutil.copy(KINDS / "plugin.py", ".")
    return small_corpus(tmp_path)


def with_ids(manifest):
    """So that the data's fingerprint holds no path."""
    pl.read_csv(manifest).with_row_index("id").write_csv(manifest)
    return manifest


def radio():
    paths = [write_audio(Path(f"{hertz}.wav"), tone(hertz, 1)) for hertz in (300, 900)]
    return write_rows(Path("radio.csv"), [{"path": path, "language": "eng"} for path in paths])


def test_every_kind_is_ranked_with_its_stored_figures_and_only_true_facts(kinds):
    rows = build_site([Path("runs")], Path("site")).rows
    stored = {
        path.parent.name: json.loads(path.read_bytes()) for path in KINDS.glob("*/result.json")
    }
    selected = min(
        (stored.pop(f"selected-{name}") for name in ("fbank", "fbank-mlsuperb")),
        key=lambda result: result["training"]["dev_loss"],
    )
    values = [
        r["metrics"]["test"][next(iter(r["task"]["metrics"]))] for r in (*stored.values(), selected)
    ]
    assert sorted(row["value"] for row in rows) == sorted(values)
    found = {name: storage.read_result(KINDS / name) for name in stored}
    assert {name: result["system"]["kind"] for name, result in found.items()} == {
        "fitted": "fitted", "plugin": "trained", "lyrics": "recogniser"
    }  # fmt: skip
    assert "training" not in found["lyrics"] and "history" not in found["fitted"]["training"]


@pytest.mark.parametrize("name", ["fitted", "selected-fbank"])
def test_each_kind_is_found_again_under_any_folder_name(name, kinds):
    before = contents("runs")
    again = run(Path("runs", name, "config.yaml"), data=kinds)
    stored = storage.read_result(KINDS / name)
    assert (again["id"], again["system"]["key"]) == (stored["id"], stored["system"]["key"])
    assert again["cost"]["training_seconds"] == stored["cost"]["training_seconds"]
    assert before.items() <= contents("runs").items()


def test_the_config_of_a_lyrics_run_repeats_it_into_the_same_row(kinds):
    save_recogniser(Path("recogniser"))
    again = run("runs/lyrics/config.yaml", data=kinds, upstream="hf:recogniser")
    stored = storage.read_result(KINDS / "lyrics")["metrics"]["test"]["mean_error"]
    assert again["metrics"]["test"]["mean_error"] == pytest.approx(stored)
    rows = build_site([Path("runs")], Path("site")).rows
    assert [row["seeds"] for row in rows if row["metric"] == "mean_error"] == [1]
    for folder in ("runs/lyrics", again["run_dir"]):
        with pytest.raises(UserError, match="tells no languages apart"):
            predict(folder, CLIP, upstream="hf:recogniser")


def test_a_further_test_set_trains_nothing_changes_no_file_and_leaves_one_row(monkeypatch):
    folder, before = shutil.copytree(LINEAR, "runs/linear"), contents(LINEAR)
    monkeypatch.delattr(Trainer, "fit")
    keys = {"data": DEMO / "manifest.csv", "test_sets.radio": radio()}
    added = run(Path(folder, "config.yaml"), **keys)
    assert (added["format"], contents(folder)) == (2, before)
    assert added["training"] == storage.read_result(LINEAR)["training"]
    assert added["metrics"]["test"]["accuracy"] == 27 / 28
    ranked = build_site([Path("runs")], Path("site")).rows
    assert sorted((row["split"], row["name"], row["seeds"]) for row in ranked) == [
        (split, "fbank train.epochs=30", 1) for split in ("radio", "test", "test_unseen_voices")
    ]


def test_weights_that_no_longer_fit_the_features_are_not_scored_again(kinds, monkeypatch):
    forward = Downstream.mixed
    monkeypatch.setattr(Downstream, "mixed", lambda *arguments: forward(*arguments).flip(1))
    before = contents("runs")
    with pytest.raises(UserError, match="now give a dev loss"):
        run("runs/selected-fbank/config.yaml", data=kinds, test_sets={"radio": radio()})
    assert contents("runs") == before


def test_a_singing_run_takes_a_test_set_and_a_seed_into_its_row(kinds, monkeypatch):
    shutil.rmtree("runs")
    folder = shutil.copytree(FIXTURES.with_name("format-1-slid"), "runs/slid")
    keys = Path(folder, "config.yaml"), {"data": with_ids(kinds), "test_sets.radio": radio()}
    run(*keys, seed=2)
    monkeypatch.delattr(Trainer, "fit")
    run(*keys)
    assert [row["seeds"] for row in build_site([Path("runs")], Path("site")).rows] == [2, 2]


def test_a_plugin_is_checked_against_its_stored_dev_scores(kinds):
    path = Path("runs/plugin/scores/dev.parquet")
    table = pl.read_parquet(path).with_columns(
        pl.col("path").str.replace("/corpora/demo", str(DEMO))
    )
    table.write_parquet(path)
    keys = {"upstream": "plugin.py:Bands", "head": "plugin.py:Peak"}
    assert sum(predict("runs/plugin", CLIP, **keys)[0]["probabilities"].values()) == pytest.approx(
        1
    )
    assert attribute("runs/plugin", data=kinds, **keys)["states"] == [0, 1]
    Path("plugin.py").write_text(Path("plugin.py").read_text().replace("amax", "amin"))
    with pytest.raises(UserError, match="changed"):
        predict("runs/plugin", CLIP, **keys)


def test_old_and_new_runs_are_seeds_of_one_row_and_can_be_fused(kinds):
    new = run("runs/fitted/config.yaml", data=kinds, seed=2)
    rows = build_site([Path("runs")], Path("site")).rows
    assert [row["seeds"] for row in rows if row["upstream"] == "mfcc"] == [2]
    assert len(fuse("runs/fitted", new["run_dir"])["fusion"]["members"]) == 2


def changed(change):
    folder = Path(shutil.copytree(LINEAR, "runs/changed"))
    result = json.loads((folder / "result.json").read_text())
    change(result)
    (folder / "result.json").write_text(json.dumps(result))
    config = {
        key: value
        for key, value in result["config"].items()
        if key not in ("out", "cache", "device", "devices")
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    return folder


def test_keys_that_one_version_lacks_do_no_harm_while_unset():
    def change(result):
        del result["config"]["test_sets"], result["config"]["align"]
        result["config"] |= {"dropped": None, "later": {"list": []}}
        result["later"] = 1

    folder = changed(change)
    assert predict(folder, CLIP) == predict(LINEAR, CLIP)
    configs = [gather([each / "config.yaml"], {"out": "runs"}) for each in (folder, LINEAR)]
    assert configs[0] == configs[1]
    assert len(build_site([folder, LINEAR], Path("site")).rows) == 2  # one row on two splits


def test_a_set_key_of_another_version_is_ranked_apart_and_not_ignored():
    folder = changed(lambda result: result["config"].update(later=3))
    for use in (lambda: predict(folder, CLIP), lambda: run(folder / "config.yaml")):
        with pytest.raises(UserError, match=r"sets later, which lidbench \S+ does not have"):
            use()
    names = {row["name"] for row in build_site([folder, LINEAR], Path("site")).rows}
    assert names == {"fbank train.epochs=30", "fbank later=3 train.epochs=30"}


def test_a_newer_format_asks_for_an_upgrade():
    folder = changed(lambda result: result.update(format=3, metrics=None))
    for use in (lambda: predict(folder, CLIP), lambda: compare(LINEAR, folder)):
        with pytest.raises(UserError, match=r"format 3.*Upgrade lidbench"):
            use()
    (skipped,) = build_site([folder, LINEAR], Path("site")).skipped
    assert "Upgrade lidbench" in skipped
