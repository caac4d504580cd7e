"""`predict` and `load_run` on real speech: statuses, narrowing, files in and files out."""

import csv
import json
import os
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import soundfile
import soxr
import torch
from helpers import DEMO, write_audio, write_rows
from pyannote.database.util import load_rttm
from pyannote.metrics.diarization import DiarizationErrorRate
from scipy.special import softmax
from tiny_models import save_tiny

from lidbench import UserError
from lidbench.bench import embeddings, fuse, import_scores, load_run, predict, results, run
from lidbench.bench.cli import main
from lidbench.bench.prediction import batches
from lidbench.bench.prediction.model import Model
from lidbench.bench.prediction.rejection import Familiarity
from lidbench.tasks import audio
from lidbench.tasks.manifest.reader import read_manifest
from lidbench.tasks.protocol.windows import holding
from lidbench.upstreams import load
from lidbench.upstreams.fast.onednn import has_bf16

CLIPS = pl.read_csv(DEMO / "manifest.csv").with_columns(path=f"{DEMO}/" + pl.col("path"))
KNOWN = ["eng", "fra", "ita", "spa"]
HISS = np.random.default_rng(0).normal(0, 0.05, 32_000).astype(np.float32)


def paths(language, split="test"):
    return CLIPS.filter(language=language, split=split)["path"].to_list()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """It lacks Russian. Without a speaker column, its dev counts as new voices."""
    folder = tmp_path_factory.mktemp("trained")
    number = pl.int_range(pl.len()).over("language", "split")
    split = (
        pl.when(pl.col("split").eq("train") & (number < 8)).then(pl.lit("dev")).otherwise("split")
    )
    clips = CLIPS.filter(pl.col("language").is_in(KNOWN), pl.col("split") != "test_unseen_voices")
    clips.select("path", "language", split=split).write_csv(folder / "manifest.csv")
    keys = {"data": folder / "manifest.csv", "out": folder / "runs", "cache": {"dir": folder}}
    return run(upstream="fbank", head="lda", **keys)


@pytest.fixture(scope="module")
def folder(trained):
    return trained["run_dir"]


@pytest.fixture
def recordings():
    Path("in/deep").mkdir(parents=True)
    for number, language in enumerate(KNOWN):
        shutil.copy(paths(language)[0], f"in/{number}.opus")
    write_audio(Path("in/deep/hiss.WAV"), HISS, format="WAV")
    Path("in/deep/broken.mp3").write_text("no audio")
    return "in"


def lidbench(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return stop.value.code


def read_rows(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_a_folder_goes_on_past_bad_files_and_exits_with_1(folder, recordings, capsys):
    Path("in/empty.wav").touch()
    Path("in/gone.flac").symlink_to("nowhere")
    Path("in/loop").symlink_to(".")
    Path("in/._0.opus").write_text("a companion")
    Path("in/film.mov").touch()
    shutil.copy("in/0.opus", os.fsdecode(b"in/\xff.opus"))
    assert lidbench("predict", folder, recordings, "--json") == 1
    out, err = capsys.readouterr()
    found = {each["path"]: each for each in json.loads(out)}
    assert [found[f"in/{number}.opus"]["language"] for number in range(4)] == KNOWN
    hiss = found["in/deep/hiss.WAV"]
    assert (hiss["status"], hiss["language"], len(found)) == ("no_speech", None, 9)
    assert {path: each["error"][:16] for path, each in found.items() if "error" in each} == {
        "in/deep/broken.mp3": "it cannot be dec",
        "in/empty.wav": "it is empty",
        "in/gone.flac": "there is no such",
        "in/\\xff.opus": "its name is not ",
    }
    assert "4 of 9 clips have no verdict" in err and "not taken for audio: .mov" in err
    assert lidbench("predict", folder, "in/0.opus", "in/deep/hiss.WAV") == 0
    assert "no_speech" in capsys.readouterr().out


def test_a_file_that_goes_after_its_check_fails_alone(folder, recordings, monkeypatch):
    def verdicts(model, clips):
        Path("in/1.opus").unlink(missing_ok=True)
        return original(model, clips)

    original = Model.verdicts
    monkeypatch.setattr(Model, "verdicts", verdicts)
    assert [each["language"] for each in predict(folder, recordings)[:4]] == [
        "eng",
        None,
        *KNOWN[2:],
    ]


def test_the_stated_share_of_dev_is_unknown(folder):
    dev = pl.read_parquet(Path(folder, "scores", "dev.parquet"))["path"].to_list()

    def share(**options):
        return np.mean([each["status"] == "unknown" for each in predict(folder, dev, **options)])

    assert share(languages="en,fr", reject=0.5) == share(reject=0.5)
    assert share(reject=0) == 0 and share() <= 0.05 and 0.3 <= share(reject=0.5) <= 0.55


def test_familiarity_finds_a_new_language_that_is_sure_of_itself():
    """Each language scores its relatives in its own way. The new one is nearest to the first."""
    random = np.random.default_rng(0)
    profiles = np.where(np.eye(12), 8, random.normal(0, 3, (12, 12)).clip(max=4))
    truth = np.arange(600) % 12
    scores = profiles[truth] + random.normal(size=(600, 12))
    new = 8 * np.eye(12)[0] + random.normal(size=(300, 12))
    familiarity = Familiarity(scores[:300], truth[:300])
    rules = (familiarity, lambda x: softmax(x, axis=1).max(axis=1))
    ours, top = (np.mean(rule(new) < np.quantile(rule(scores[300:]), 0.05)) for rule in rules)
    assert ours > 0.4 and top < 0.05


def test_a_dev_of_heard_voices_sets_no_threshold_unless_asked(tmp_path, capsys):
    clips = CLIPS.filter(pl.col("language").is_in(["eng", "spa"]))
    clips.write_csv("heard.csv")
    heard = run(data="heard.csv", upstream="fbank", head="lda")["run_dir"]
    assert {each["status"] for each in predict(heard, paths("rus"))} == {"ok"}
    assert "dev has no new voices" in capsys.readouterr().err
    assert "unknown" in {each["status"] for each in predict(heard, paths("rus"), reject=0.3)}


def test_languages_and_priors_follow_bayes_rule(folder):
    wave = audio.read(paths("rus")[0])
    plain = load_run(folder)(wave, 16_000)["probabilities"]

    def expected(**weights):
        products = {name: plain[name] * weight for name, weight in weights.items()}
        return pytest.approx(
            {name: each / sum(products.values()) for name, each in products.items()}
        )

    def found(**options):
        verdict = load_run(folder, **options)(wave, 16_000)
        assert verdict["language"] == max(
            verdict["probabilities"], key=verdict["probabilities"].get
        )
        return verdict["probabilities"]

    for pair in (["eng", "fra"], ["ita", "spa"]):
        assert found(languages=pair) == expected(**dict.fromkeys(pair, 1))
    assert found(languages="FR, Spanish") == expected(fra=1, spa=1)
    assert found(priors="it=70%") == expected(ita=0.7, eng=0.1, fra=0.1, spa=0.1)
    assert found(languages="en,es", priors={"es": 0.2}) == expected(eng=0.8, spa=0.2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"languages": "en,ru"}, "Unknown language for this run: 'ru'"),
        ({"languages": ","}, "No language is allowed"),
        ({"priors": "en=0.6,fr=0.4"}, "leaves nothing for ita, spa"),
        ({"priors": "en=0.6,fr=0.2", "languages": "en,fr"}, "sum to 0.8"),
        ({"priors": "en=0.6", "languages": "it,fr"}, "not among the languages"),
        ({"priors": "en=3"}, "is no prior"),
        ({"reject": 5}, "out of range"),
        ({"out": "a.xlsx"}, r"must name a \.csv or \.rttm"),
        ({"out": "a.csv", "segments": True}, "one row for each clip"),
        ({"out": "a.csv", "confident": "./a.csv"}, "would overwrite"),
        ({"min_probability": 0.5}, "only used with"),
        ({"contradicted": "a.csv"}, "needs labels"),
        ({"columns": {"path": "file"}}, "not used without a manifest"),
    ],
)
def test_wrong_options_are_refused(folder, options, message):
    with pytest.raises(UserError, match=message):
        predict(folder, paths("eng")[0], **options)


def test_the_csv_grows_and_a_repeated_command_does_only_the_rest(folder, recordings, monkeypatch):
    def verdicts(model, clips):
        if len(heard) == 2 and not Path("stopped").exists():
            Path("stopped").touch()
            raise KeyboardInterrupt
        heard.extend(Path(path).name for path in clips["path"])
        return original(model, clips)

    whole = predict(folder, recordings, out="whole.csv")
    heard, original = [], Model.verdicts
    monkeypatch.setattr(Model, "verdicts", verdicts)
    monkeypatch.setattr(batches, "_MOST_SECONDS", 0.1)
    monkeypatch.setattr(batches, "_FIRST_SECONDS", 0.1)
    with pytest.raises(KeyboardInterrupt):
        predict(folder, recordings, out="out.csv")
    assert [row["language"] for row in read_rows("out.csv")] == KNOWN[:2]
    Path("out.csv").write_bytes(Path("out.csv").read_bytes()[:-9])  # as on a full disk
    resumed = predict(folder, recordings, out="out.csv")
    assert heard == ["0.opus", "1.opus", "1.opus", "2.opus", "3.opus", "hiss.WAV"]
    for ours, theirs in zip(resumed, whole, strict=True):
        assert ours == theirs | {"probabilities": pytest.approx(theirs["probabilities"], abs=1e-5)}
    rows = read_rows("out.csv")
    assert [row["status"] for row in rows] == [each["status"] for each in whole]
    assert float(rows[1]["probability"]) == float(rows[1]["p_fra"]) > 0.5

    # Saved from a spreadsheet, with a column of notes; one file mended, one changed, one gone.
    table = pl.read_csv("out.csv").with_columns(notes=pl.lit("mine"))
    table.write_csv("out.csv", separator=";", decimal_comma=True)
    shutil.copy(paths("spa")[1], "in/deep/broken.mp3")
    shutil.copy(paths("ita")[1], "in/0.opus")
    Path("in/3.opus").unlink()
    predict(folder, recordings, out="out.csv")
    assert heard[6:] == ["0.opus", "broken.mp3"]
    assert [(row["path"], row["language"], row["notes"]) for row in read_rows("out.csv")] == [
        ("in/3.opus", "spa", "mine"),
        ("in/0.opus", "ita", "mine"),
        ("in/1.opus", "fra", "mine"),
        ("in/2.opus", "ita", "mine"),
        ("in/deep/broken.mp3", "spa", "mine"),
        ("in/deep/hiss.WAV", "", "mine"),
    ]


def test_the_csv_mixes_no_runs_overwrites_nothing_and_holds_no_formula(folder):
    shutil.copy(paths("eng")[0], "=1+1.opus")
    for _ in range(2):
        predict(folder, "=1+1.opus", out="out.csv")
        assert [row["path"] for row in read_rows("out.csv")] == ["'=1+1.opus"]
    with pytest.raises(UserError, match="another run or other options"):
        predict(folder, "=1+1.opus", out="out.csv", languages="en,fr")
    before = write_rows(Path("mine.csv"), [{"path": "a.wav", "language": "deu"}]).read_bytes()
    with pytest.raises(UserError, match="holds no predictions"):
        predict(folder, "=1+1.opus", out="mine.csv")
    assert Path("mine.csv").read_bytes() == before


def test_what_the_user_wrote_into_the_csv_stays(folder, recordings):
    first = predict(folder, recordings, out="lists/out.csv")
    rows = [row | {"id": "mine", "text": "mine"} for row in read_rows("lists/out.csv")]
    rows[0]["language"], rows[1]["language"], rows[2]["status"] = "deu", "eng", "checked"
    rows.insert(0, dict.fromkeys(rows[0], "") | {"path": "a.wav", "start": "0:05"})
    write_rows(Path("lists/out.csv"), rows)
    again = predict(folder, Path(recordings).absolute(), out="lists/out.csv")
    assert [each["language"] for each in again] == [each["language"] for each in first]
    predict(folder, shutil.copy("in/3.opus", "copy.opus"), out="lists/out.csv")
    *kept, copy = read_rows("lists/out.csv")
    assert [{k: v for k, v in row.items() if v} for row in kept] == [
        {k: v for k, v in row.items() if v} for row in rows
    ]
    assert (copy["language"], Path("lists", copy["path"]).is_file()) == ("spa", True)


def test_long_silence_does_not_outvote_the_speech(folder):
    model, faint = load_run(folder), np.tile(HISS / 50, 12)
    speech = [np.concatenate(list(map(audio.read, paths(name))))[:160_000] for name in KNOWN[1:]]
    waves = [np.concatenate([faint, own, faint, own]) for own in speech]
    assert [verdict["language"] for verdict in model.batch(waves, 16_000)] == KNOWN[1:]
    assert {each["language"] for each in model._system.predict(holding(waves))} != {*KNOWN[1:]}
    (found,) = predict(folder, write_audio(Path("a.wav"), waves[0][: 27 * 16_000]), 0.2)
    assert [found["timeline"][n]["status"] == "no_speech" for n in (50, 125)] == [True, False]


def test_a_manifest_needs_only_paths_and_gives_spans(folder, capsys):
    first, second = (audio.read(paths(name)[0])[:24_000] for name in ("fra", "spa"))
    write_audio(Path("corpus/two.wav"), np.concatenate([first, second]))
    spans = "two.wav;0;1,5;a\ntwo.wav;1,5;3\ntwo.wav;7;9\nno.wav;0;1\n"
    Path("corpus/list.csv").write_text(f"My clips\n\nFile;Start;End;clip\n{spans}")
    found = predict(folder, "corpus/list.csv")
    assert [each["language"] for each in found] == ["fra", "spa", None, None]
    assert (found[1]["start"], found[1]["end"]) == (1.5, 3)
    assert "the file lasts 3.0 s" in found[2]["error"]


def test_planted_wrong_labels_come_first_and_stay_out_of_the_confident_manifest(folder):
    rows = [
        {"path": path, "language": name, "speaker": name + "1"}
        for name in KNOWN
        for path in paths(name)
    ]
    rows[0]["language"], rows[7]["language"], rows[8]["language"] = "Italian", "en", ""
    rows += [{"path": write_audio(Path("hiss.wav"), HISS), "language": "eng"}]
    rows += [{"path": paths("spa", "dev")[0], "language": "cat"}]
    files = {"confident": "sure/manifest.csv", "contradicted": "doubts.csv"}
    found = predict(folder, write_rows(Path("m.csv"), rows), min_probability=0.6, reject=0, **files)
    assert {row["path"] for row in read_rows("doubts.csv")} == {rows[0]["path"], rows[7]["path"]}
    sure = read_manifest(Path("sure/manifest.csv"))
    expected = [
        (each["path"], each["language"], row["speaker"])
        for number, (each, row) in enumerate(zip(found[:-2], rows, strict=False))
        if number not in (0, 7) and max(each["probabilities"].values()) >= 0.6
    ]
    assert sure.clips["path", "language", "speaker"].rows() == expected
    assert {row["language"] for row in read_rows("doubts.csv")} == {"Italian", "en"}
    with pytest.raises(UserError, match="would overwrite m"):
        predict(folder, "hiss.wav", confident="m.csv")
    assert rows[8]["path"] in sure.clips["path"] and "Model-labelled" in sure.notes[0]


def test_its_csv_can_be_imported(trained, folder):
    predict(folder, trained["config"]["data"], out="all.csv")
    imported = import_scores("all.csv", data=trained["config"]["data"], name="again")
    for metric in ("accuracy", "cllr"):
        assert imported["metrics"]["test"][metric] == pytest.approx(
            trained["metrics"]["test"][metric], abs=1e-3
        )


def test_segments_find_the_turns_and_the_gap_and_pyannote_agrees(folder, capsys):
    def turn(language, seconds):
        return np.concatenate(list(map(audio.read, paths(language))))[: seconds * 16_000]

    wave = np.concatenate([turn("eng", 7), turn("ita", 6), np.tile(HISS / 10, 4), turn("fra", 8)])
    write_audio(Path("a talk.wav"), wave)
    truth = [(0, 7, "English"), (7, 6, "it"), (21, 8, "fra")]
    lines = (
        f"SPEAKER a_talk 1 {start} {length} <NA> <NA> {name} <NA> <NA>\n"
        for start, length, name in truth
    )
    Path("truth.rttm").write_text("".join(lines))
    (found,) = predict(folder, "a talk.wav", out="found.rttm", reference="truth.rttm")
    assert [each["language"] for each in found["segments"]] == ["eng", "ita", "fra"]
    theirs = DiarizationErrorRate()(*(load_rttm(f"{n}.rttm")["a_talk"] for n in ("truth", "found")))
    error = found["diarisation"]
    assert error["der"] == error["language_error"] == pytest.approx(theirs) and theirs < 0.15
    model = load_run(folder)
    assert model.segments(soundfile.read("a talk.wav")[0], 16_000) == found["segments"]
    assert model.segments(HISS, 16_000) == model.segments(HISS[:1], 16_000) == []
    assert lidbench("predict", folder, "a talk.wav", "--reference", "truth.rttm") == 0
    assert f"{100 * theirs:.1f}" in capsys.readouterr().out


def test_an_array_in_any_form_gets_the_verdict_of_its_file(folder):
    model, wave = load_run(folder), soxr.resample(audio.read(paths("rus")[0]), 16_000, 44_100) / 2
    stereo = np.stack([wave, wave], axis=1)
    (expected,) = predict(folder, write_audio(Path("a.wav"), stereo, 44_100, subtype="FLOAT"))
    forms = [wave, stereo, stereo.T * [[1], [-1]], torch.tensor(wave)[None], wave.tolist()]
    forms.append((wave.astype(float) * 2**31).astype(np.int32))
    for found in [model(wave, 44_100), *model.batch(forms, 44_100)]:
        assert (found["status"], found["language"]) == (expected["status"], expected["language"])
        assert found["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-3)
    assert model(wave[:1], 44_100)["status"] == model(0 * wave, 8000)["status"] == "no_speech"
    faults = {
        "NaN": wave * np.nan,
        "reach": wave * 32768,
        "shape": wave[:0],
        "takes files": "a.wav",
    }
    for message, faulty in faults.items():
        with pytest.raises(UserError, match=message):
            model(faulty, 44_100)
    with pytest.raises(UserError, match="in Hz"):
        model(wave, 44.1)


def test_a_fusion_is_loaded_once_and_rejects_too(folder, monkeypatch):
    model = load_run(fuse(folder, out="fused")["run_dir"], reject=0.5)
    monkeypatch.setattr("lidbench.upstreams.locate", None)
    verdicts = model.batch(list(map(audio.read, paths("ita") + paths("rus"))), 16_000)
    assert {each["status"] for each in verdicts} == {"ok", "unknown"}


def test_embeddings_are_the_mean_states_beside_their_rows(trained, folder):
    vectors, rows = embeddings(folder, state=0, split="test")
    assert len(rows) == trained["metrics"]["test"]["n"] and set(rows["split"]) == {"test"}
    (states,) = load("fbank")([torch.from_numpy(audio.read(rows["path"][5]))])
    if trained["config"]["layer_norm"]:
        states = torch.nn.functional.layer_norm(states, states.shape[-1:])
    np.testing.assert_allclose(vectors[5], states[0].mean(dim=0), atol=1e-4)
    every, again = embeddings(folder, rows["path"].tolist(), state="all")
    np.testing.assert_allclose(every[:, 0], vectors, atol=1e-4)
    assert again["path"].tolist() == rows["path"].tolist()
    with pytest.raises(UserError, match="from 0 to 0"):
        embeddings(folder, state=3)


def test_the_heads_embedding_is_what_its_classifier_sees(toy):
    result = run(data=toy, upstream="fbank", head="mhfa", train={"epochs": 1})
    vectors, rows = embeddings(result["run_dir"], split="test")
    scores = pl.read_parquet(Path(result["run_dir"], "scores", "test.parquet"))
    head = load_run(result["run_dir"])._system.model.head
    logits = result["training"].get("scale", 1) * head.classifier(torch.from_numpy(vectors))
    assert rows["id"].tolist() == scores["id"].to_list()
    np.testing.assert_allclose(
        logits.log_softmax(1).detach(), scores.select("^logp_.*$"), atol=0.05
    )


def test_results_has_every_setting_seed_and_folder(toy):
    keys = {"data": toy, "upstream": "fbank"}
    made = [
        run(**keys, seed=seed, train={"epochs": 2, "lr": rate})
        for seed, rate in [(1, 0.01), (2, 0.01), (1, 1e-6), (2, 1e-6)]
    ]
    fused = fuse(made[0]["run_dir"])
    table = results().query("split == 'test'").set_index("folder")
    for result in made:
        row = table.loc[result["run_dir"]]
        assert (row["seed"], row["train.lr"]) == (
            result["config"]["seed"],
            result["config"]["train"]["lr"],
        )
        assert row["accuracy"] == result["metrics"]["test"]["accuracy"]
        assert (row["chosen"], row["upstream"], row["head"]) == (
            row["train.lr"] == 0.01,
            "fbank",
            "linear",
        )
    assert table["system"].nunique() == 2 and fused["run_dir"] in table.index
    with pytest.raises(UserError, match="No finished run"):
        results(toy.parent)


def test_a_run_made_in_bf16_predicts_in_fp32_on_request(toy, tmp_path):
    if not has_bf16(torch.device("cpu")):
        pytest.skip("this CPU has no bf16")
    keys = {"data": toy, "upstream": save_tiny(tmp_path / "m"), "train": {"epochs": 1}}
    made = run(**keys, head="mhfa", precision="bf16")["run_dir"]
    systems = [load_run(made, **more)._system for more in ({}, {"precision": "FP32"})]
    formats = [(each.upstream.precision, each.model.head_precision) for each in systems]
    assert formats == [("bf16", "bf16"), ("fp32", "fp32")]
