"""`evaluate` gives the scores that a run would have had from the start, and changes no others."""

import json
import shutil
from pathlib import Path

import polars as pl
import pytest
from helpers import DEMO, TOY_PITCH_HZ, contents, spy, tone, toy_rows, write_audio, write_rows
from tiny_models import save_classifier, save_tiny

from lidbench import UserError
from lidbench.bench import attribute, evaluate, fuse, import_scores, predict, run, sweep
from lidbench.bench.cli import main
from lidbench.bench.execution import evaluation, local
from lidbench.bench.runs.integrity import damaged_files
from lidbench.bench.training.loop import Trainer
from lidbench.leaderboard.record.storage import read_result, read_scores
from lidbench.leaderboard.site.build import build_site

FIXTURES = Path(__file__).parents[1] / "fixtures"
QUICK = {"upstream": "fbank", "train.epochs": 2, "train.batch_size": 8}
UNTRAINED = {"train.epochs": None, "train.batch_size": None}
LATER = {"test_sets.radio": "radio.csv", "conditions": "0.3s,noise-0db"}


@pytest.fixture(autouse=True)
def corpora(own_folders, monkeypatch):
    """`old/manifest.csv` to train on, and `radio.csv`, which shares one voice with it."""
    monkeypatch.setattr(local, "call_in_workers", lambda job, *_: job() or 0)
    write_rows(Path("old/manifest.csv"), [row | {"text": "a"} for row in toy_rows(Path("old"))])
    pitches = [*TOY_PITCH_HZ.items(), ("swe", 1500)] * 2
    rows = [
        {"path": write_audio(Path(f"radio/{n}.wav"), tone(hertz + 90, 1.5 + n / 10, seed=500 + n))}
        | {"language": language, "speaker": f"r{n}" if n else "deu-train-0", "text": "a"}
        for n, (language, hertz) in enumerate(pitches)
    ]
    write_rows(Path("radio.csv"), rows)


def trained(**keys):
    return run(QUICK | {"data": "old/manifest.csv"} | keys)


def assert_same_scores(one, other):
    assert one["metrics"] == other["metrics"]
    assert one["data"]["splits"] == other["data"]["splits"]
    for split in one["metrics"]:
        mine, theirs = (read_scores(Path(r["run_dir"]), split) for r in (one, other))
        assert mine.equals(theirs.select(mine.columns))


KINDS = {
    "linear": {},
    "a budget, folds' keys and copies": {"train.minutes": 0.05, "seed": 2, "augment": "2fold"},
    "frames": {"head": spy("Dropped"), "window.eval_seconds": 0.7},
    "back-end": {"head": spy("SmallEcapa"), "backend": "gaussian", "pca": 8},
    "fitted": UNTRAINED | {"head": "gmm", "head_options.gaussians": 2},
    "baseline": UNTRAINED | {"head": "majority", "upstream": None},
    "zero-shot": UNTRAINED | {"head": "zero-shot", "upstream": "hf:classifier"},
    "finetuned": {"upstream": "hf:tiny", "tuning": "full", "train.upstream_lr": 0.01},
    "ctc": {"head": "ctc", "train.epochs": 1, "train.average": 1},
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow(after=3)
def test_every_kind_gets_the_scores_of_a_run_that_had_the_sets_from_the_start(kind, monkeypatch):
    save_tiny(Path("tiny"))
    save_classifier(Path("classifier"))
    early = trained(**KINDS[kind], **LATER, out="early", cache={"dir": "other cache"})
    before = trained(**KINDS[kind])
    files = contents("runs")
    monkeypatch.delattr(Trainer, "fit")
    (late,) = evaluate(before["run_dir"], **LATER)
    assert len(late["metrics"]) == 7 and late["data"]["splits"]["radio"]["speakers_seen_in_train"]
    assert_same_scores(late, early)
    assert (late["id"], late.get("training")) == (before["id"], before.get("training"))
    changed = {
        path.name for path, held in contents("runs").items() if files.get(path, held) != held
    }
    assert changed == {"result.json", "config.yaml", "checksums.json"}
    assert not damaged_files(Path(late["run_dir"]))

    files = contents("runs")
    assert evaluate("runs", **LATER) == [late] == [run(Path(late["run_dir"], "config.yaml"))]
    assert contents("runs") == files


@pytest.mark.parametrize("feed", ["auto", "live"])
@pytest.mark.slow(after=1)
def test_a_folder_takes_one_pass_and_keeps_its_rows(feed, seen):
    grid = {"data": "old/manifest.csv", "upstream": spy("Spectra"), "seed": "1,2"}
    sweep(QUICK | grid, layers="0,1", head=["linear", spy("Dropped")], train={"minutes": 0.05})
    rows, _ = build_site([Path("runs")], Path("site")).rows, seen()
    assert len(evaluate("runs", "test_sets.radio=radio.csv", feed=feed)) == 8
    assert sorted(seen()) == [24_000 + 1600 * n for n in range(8)]
    later = build_site([Path("runs")], Path("site")).rows
    assert sorted((r["split"], r["name"], r["seeds"]) for r in later) == sorted(
        (split, r["name"], 2) for r in rows for split in ("test", "radio")
    )


def test_a_name_stands_for_all_its_seeds_and_conditions_reach_earlier_test_sets():
    sweep(QUICK, data="old/manifest.csv", seed="1,2", layer_norm="true,false")
    named = evaluate("fbank layer_norm=false", test_sets={"radio": "radio.csv"})
    assert [r["config"]["layer_norm"] for r in named] == [False, False]
    splits = [sorted(r["metrics"]) for r in evaluate([Path("runs")], conditions=["1s"])]
    assert sorted(map(len, splits)) == [3, 3, 5, 5] and "radio@1s" in max(splits, key=len)


def test_attribution_keeps_to_the_clean_splits():
    folder = trained(conditions="0.3s", attribute=True)["run_dir"]
    assert list(json.loads(Path(folder, "attribution.json").read_bytes())["by_split"]) == ["test"]
    evaluate(folder, test_sets={"radio": "radio.csv"})
    assert sorted(attribute(folder)["by_split"]) == ["radio", "test"]


def test_runs_without_a_model_for_other_audio_are_left_out(capsys):
    own = trained()
    rows = pl.read_csv("old/manifest.csv").select("path", predicted="language")
    rows.write_csv("old/scores.csv")
    imported = import_scores("old/scores.csv", data="old/manifest.csv", name="theirs")
    assert [result["id"] for result in evaluate("runs", **LATER)] == [own["id"]]
    assert "Left out" in capsys.readouterr().err
    with pytest.raises(UserError, match="no model"):
        evaluate(imported["run_dir"], **LATER)


def test_a_fusion_is_evaluated_with_its_fitted_weights():
    gmm = KINDS["fitted"]
    early = fuse(*(trained(**k, **LATER, out="early")["run_dir"] for k in ({}, gmm)))
    fused = fuse(*(trained(**k)["run_dir"] for k in ({}, gmm)), out="fused")
    shutil.rmtree("runs")
    (late,) = evaluate("fused", **LATER)
    assert_same_scores(late, early)
    assert late["fusion"] == fused["fusion"]
    folder = Path(late["run_dir"])
    assert not any(map(damaged_files, [folder, *folder.glob("members/*")]))
    assert len(build_site([Path("fused")], Path("site")).rows) >= 2


@pytest.mark.parametrize("name", ["linear", "fused"])
@pytest.mark.parametrize("corpus", [{}, {"data": DEMO / "manifest.csv"}], ids=["alone", "corpus"])
def test_a_run_of_format_1_keeps_every_byte_and_gains_the_scores(name, corpus):
    folder = Path(shutil.copytree(FIXTURES / "format-1" / name, "runs/old"))
    files, before = contents("runs"), read_result(folder)
    keys = {"test_sets.radio": "radio.csv", "conditions": "1s"} | corpus
    (result,) = evaluate("runs", **keys)
    assert files.items() <= contents("runs").items() and not damaged_files(folder)
    assert before["metrics"].items() <= result["metrics"].items()
    assert before["data"]["splits"].items() <= result["data"]["splits"].items()
    assert all(result[key] == before[key] for key in ("id", "format", "system", "cost"))
    assert ("test@1s" in result["metrics"]) == bool(corpus)
    assert result["data"]["splits"]["radio@1s"].get("is_unaudited", False) == (not corpus)

    scores = read_scores(folder, "radio").sort("path")
    for row, alone in zip(scores.to_dicts(), predict(folder, "radio"), strict=True):
        assert row["predicted"] == next(iter(alone["probabilities"]))
    site = build_site([Path("runs")], Path("site"))
    assert not site.skipped and len({row["name"] for row in site.rows}) == 1
    assert {"radio", "test"} <= {row["split"] for row in site.rows}
    files = contents("runs")
    assert evaluate(folder, **keys) == [result] and contents("runs") == files


def test_a_moved_corpus_is_named_anew_or_done_without(capsys):
    folder = trained(**{"columns.source": "text"})["run_dir"]
    Path("old").rename("moved")
    with pytest.raises(UserError, match="say where with data="):
        evaluate(folder, conditions="1s")
    with pytest.raises(UserError, match="lacks the train and dev"):
        evaluate(folder, conditions="1s", data=DEMO / "manifest.csv")
    pl.read_csv("radio.csv").drop("text").write_csv("plain.csv")
    (result,) = evaluate(folder, test_sets={"blind": "plain.csv"})
    assert result["data"]["splits"]["blind"]["is_unaudited"]
    assert "not checked for voices" in capsys.readouterr().err
    (result,) = evaluate(folder, test_sets={"radio": "radio.csv"}, data="moved/manifest.csv")
    assert "is_unaudited" not in result["data"]["splits"]["radio"]
    assert result["metrics"]["blind"] == result["metrics"]["radio"]
    (result,) = evaluate(folder, "data=null", "test_sets.third=radio.csv")
    assert result["data"]["splits"]["third"]["is_unaudited"]


def test_a_changed_corpus_keeps_the_runs_languages_and_facts():
    before = trained()
    clips = pl.read_csv("old/manifest.csv")
    clips.filter((pl.col("language") != "deu") | (pl.col("split") == "test")).write_csv(
        "old/manifest.csv"
    )
    (result,) = evaluate("runs", **LATER)
    early = before["data"]
    assert (
        result["data"]["languages"] == early["languages"] and result["metrics"]["radio"]["n"] == 6
    )
    assert [s for s in result["data"]["audit"]["sizes"] if s["split"] != "radio"] == early["audit"][
        "sizes"
    ]
    splits = result["data"]["splits"]
    assert [name for name in splits if "is_unaudited" in splits[name]] == [
        "radio", "radio@0.3s", "radio@noise-0db"
    ]  # fmt: skip


def test_a_test_set_that_repeats_training_audio_is_refused():
    trained()
    write_rows(Path("leak.csv"), [{"path": "old/eng/train0.wav", "language": "eng"}])
    files = contents("runs")
    with pytest.raises(UserError, match="repeat audio that is in train"):
        evaluate("runs", test_sets={"leak": "leak.csv"})
    assert contents("runs") == files


def test_scores_are_never_replaced_and_a_label_map_is_kept_with_its_set():
    trained()
    (plain,) = evaluate("runs", test_sets={"radio": "radio.csv"})
    with pytest.raises(UserError, match="never replaced"):
        evaluate("runs", test_sets={"radio": "radio.csv"}, label_map={"radio": {"sv": "de"}})
    (mapped,) = evaluate("runs", "test_sets.sv=radio.csv", "label_map.sv.Swedish=de")
    assert (plain["metrics"]["radio"]["out_of_set"], mapped["metrics"]["sv"]["n"]) == (2, 8)
    evaluate("runs", test_sets={"third": "radio.csv"})
    (result,) = evaluate("runs", conditions="1s")
    assert [result["metrics"][f"{name}@1s"]["n"] for name in ("radio", "sv", "third")] == [6, 8, 6]


def test_columns_are_typed_for_the_new_set_and_kept_with_it():
    pl.read_csv("old/manifest.csv").rename({"language": "tongue"}).with_columns(
        who=pl.lit("x")
    ).write_csv("old/manifest.csv")
    folder = trained(columns={"language": "tongue"})["run_dir"]
    pl.read_csv("radio.csv").rename({"language": "idiom", "speaker": "who"}).write_csv("my.csv")
    write_rows(
        Path("leak.csv"), [{"path": shutil.copy("old/eng/train0.wav", "copy.wav"), "idiom": "eng"}]
    )
    with pytest.raises(UserError, match="repeat audio that is in train"):
        evaluate(folder, "test_sets.leak=leak.csv", "columns.language=idiom")
    with pytest.raises(UserError, match="column in columns"):
        evaluate(folder, "test_sets.radio=radio.csv", "columns.speaker=who")
    evaluate(folder, "test_sets.my-own=my.csv", "columns.language=idiom", "columns.speaker=who")
    (result,) = evaluate(folder, **LATER)
    splits = result["data"]["splits"]
    assert splits["my-own@0.3s"]["speakers_seen_in_train"] == 1 and "test@0.3s" in splits
    assert not any("is_unaudited" in facts for facts in splits.values())
    assert run(Path(folder, "config.yaml")) == result
    with pytest.raises(UserError, match="never replaced"):
        evaluate(folder, "test_sets.radio=radio.csv", "columns.speaker=none")
    with pytest.raises(UserError, match="test set in label_map"):
        evaluate(folder, "test_sets.tv=radio.csv", "label_map.radio.swe=deu")
    Path("my.csv").unlink()
    assert sorted(attribute(folder, **{"test_sets.my-own": None})["by_split"]) == ["radio", "test"]


def test_a_set_is_audited_once_the_corpus_is_at_hand():
    early = trained(**LATER, out="early")
    fuse(folder := trained()["run_dir"])
    write_rows(Path("leak.csv"), [{"path": "old/eng/dev0.wav", "language": "eng"}])
    with pytest.raises(UserError, match="repeat audio of the run's dev"):
        evaluate("runs", "data=null", "test_sets.leak=leak.csv")
    evaluate("runs", "data=null", **LATER)
    for result in evaluate("runs", test_sets={"radio": "radio.csv"}):
        assert result["data"]["splits"].items() <= early["data"]["splits"].items()
        assert result["data"]["splits"]["radio@0.3s"]["speakers_seen_in_train"] == 1
    assert trained(**LATER)["run_dir"] == folder


def test_of_two_sets_that_race_for_one_name_the_first_stands(monkeypatch):
    folder, write = trained()["run_dir"], evaluation._write
    pl.read_csv("radio.csv").head(3).write_csv("short.csv")

    def overtaken(target):
        monkeypatch.setattr(evaluation, "_write", write)
        evaluate(folder, test_sets={"x": "short.csv"})
        write(target)

    monkeypatch.setattr(evaluation, "_write", overtaken)
    with pytest.raises(UserError, match="never replaced"):
        evaluate(folder, test_sets={"x": "radio.csv"})
    result = read_result(Path(folder))
    assert result["data"]["splits"]["x"]["clips"] == result["metrics"]["x"]["n"] == 3


def test_a_condition_of_a_trial_that_dev_did_not_choose_stays_out_of_the_table():
    runs = sweep(QUICK, data="old/manifest.csv", **{"train.lr": "0.000001,0.05"})["runs"]
    runs.sort(key=lambda result: -result["training"]["dev_loss"])
    for result, cells in zip(runs, ([], [["1s"]]), strict=True):
        evaluate(result["run_dir"], conditions="1s")
        (table,) = build_site([Path("runs")], Path("site")).document["conditions"]
        assert [list(row["cells"]) for row in table["rows"]] == cells


def test_a_run_that_cannot_be_loaded_stops_no_other():
    broken, sound = trained(), trained(seed=2)
    Path(broken["run_dir"], "weights.safetensors").write_bytes(b"x")
    with pytest.raises(UserError, match=r"1 of 2 runs(.|\n)*is damaged"):
        evaluate("runs", **LATER)
    assert "radio" in read_result(Path(sound["run_dir"]))["metrics"]


def test_changed_weights_and_unknown_plugins_are_refused(monkeypatch, tmp_path):
    save_tiny(Path("tiny"))
    tuned, plugged = trained(upstream="hf:tiny"), trained(head=spy("Dropped"))
    save_tiny(Path("tiny"), "hubert")
    with pytest.raises(UserError, match="upstream is not the one"):
        evaluate(tuned["run_dir"], **LATER)
    monkeypatch.setenv("LIDBENCH_HOME", str(tmp_path / "another home"))
    with pytest.raises(UserError, match="--trust"):
        evaluate(plugged["run_dir"], **LATER)
    assert "radio" in evaluate(plugged["run_dir"], **LATER, trust=True)[0]["metrics"]


@pytest.mark.parametrize(
    ("words", "fault"),
    [
        (["runs"], "nothing new to score"),
        (["conditions=1s"], "No run was given"),
        (["radio", "conditions=1s"], "no result.json"),
        (["runs", "conditions=1s", "layers=0"], "key for this command"),
        (["runs", "conditions=1s", "members.1.head=x"], "no run is a fusion"),
        (["runs", "test_sets.dev=radio.csv"], "already has a split 'dev'"),
        (["runs", "test_sets.radio=none.csv"], "none.csv"),
        (["runs", "data=radio.csv"], "Add test_sets.NAME"),
    ],
)
def test_wrong_commands_are_explained(words, fault):
    trained()
    with pytest.raises(UserError, match=fault):
        evaluate(*words)


def test_the_command_prints_a_table_or_the_results(capsys):
    trained()
    for flags in ([], ["--json"]):
        capsys.readouterr()
        with pytest.raises(SystemExit, match="0"):
            main(["evaluate", "runs", "test_sets.radio=radio.csv", "conditions=1s", *flags])
        out = capsys.readouterr().out
        assert "radio@1s" in (json.loads(out)[0]["metrics"] if flags else out.split("\n")[2])
