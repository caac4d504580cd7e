"""The ML-SUPERB tasks, from a corpus in the release's layout to the leaderboard."""

import json
import re
import shutil
from itertools import islice
from pathlib import Path

import jiwer
import numpy as np
import polars as pl
import pytest
import torch
import yaml
from helpers import spy, tone, toy_rows, write_audio, write_rows
from safetensors.torch import load_file
from torch.testing import assert_close
from typer.testing import CliRunner

from lidbench import UserError
from lidbench.bench import attribute, fuse, predict, run, sweep
from lidbench.bench.attribution import gradients
from lidbench.bench.cli import app
from lidbench.bench.config.arguments import gather
from lidbench.bench.config.recipe import departures
from lidbench.bench.config.resolution import resolve
from lidbench.bench.ctc.recogniser import open_recogniser
from lidbench.bench.execution.grid import expand_grid
from lidbench.bench.training import loop
from lidbench.bench.training.learner import Learner
from lidbench.bench.training.schedule import schedule_of
from lidbench.leaderboard.comparison.board import load_board
from lidbench.leaderboard.comparison.compare import compare
from lidbench.leaderboard.comparison.ml_superb import FIGURES, published_pool
from lidbench.leaderboard.record.storage import read_result, read_scores, write_run
from lidbench.leaderboard.site import build as site
from lidbench.tasks.audio import read
from lidbench.tasks.protocol.task_data import prepare
from lidbench.tasks.protocol.transcripts import MONO_RUNS

SHORT = {"epochs": 1, "batches_per_epoch": 2, "accumulate": 2, "batch_size": 2}
LISTS = {"10min_train": [1, 97], "1h_train": [1, 97, 2], "10min_dev": [3], "10min_test": [4, 5]}
FOLDERS = {"mls/eng": 300, "nchlt/eng": 400, "fleurs/cmn": 900, "fleurs/lit": 2100}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    root = tmp_path_factory.mktemp("release")
    for folder, hertz in FOLDERS.items():
        path, prefix = root / "eighth_version" / folder, folder.replace("/", "_")
        for name, numbers in LISTS.items():
            lines = []
            for number in numbers:
                clip, text = f"{prefix}_{number:06}", "你好" if "cmn" in folder else "a-b c."
                write_audio(
                    path / f"wav/{clip}.wav", tone(hertz, 0.4 + number % 9 / 50, seed=number)
                )
                lines.append(f"{clip}\tx\t{text * (9 if number in (1, 5) else 1)}\n")
            (path / f"transcript_{name}.txt").write_text("".join(lines), encoding="utf-8")
    return root


def short_run(data, task, upstream="fbank-mlsuperb", train=None, **keys):
    return run(data=data, task=task, upstream=upstream, train=SHORT | (train or {}), **keys)


@pytest.fixture(scope="module")
def runs(release, tmp_path_factory):
    out, found = tmp_path_factory.mktemp("runs"), {}
    for kind in ("lid", "asr", "asr-lid", "mono"):
        for track in ("10min", "1h"):
            keys = {"mono": {"10min": "eng2", "1h": "cmn"}[track]} if kind == "mono" else {}
            keys |= {"out": out, "cache": {"dir": out / ".cache"}}
            found[f"{kind}-{track}"] = short_run(release, f"ml-superb-{kind}-{track}", **keys)
    return found


@pytest.mark.slow
def test_each_task_is_its_own_experiment(runs):
    assert len({result["run_dir"] for result in runs.values()}) == 8
    sizes = {name: result["data"]["splits"]["train"]["clips"] for name, result in runs.items()}
    assert list(sizes.values()) == [7, 10, 7, 10, 7, 10, 2, 3]
    tokens = {name: result["data"]["tokens"][2:-1] for name, result in runs.items()}
    assert tokens["lid-10min"] == ["[cmn]", "[eng]", "[lit]"]
    assert tokens["asr-1h"] == [*" ABC你好"]
    assert set(tokens["asr-lid-1h"]) == {*tokens["lid-1h"], *tokens["asr-1h"]}
    assert tokens["mono-1h"] == ["ao3", "h", "i3", "n"]
    for name, result in runs.items():
        assert ("cer" in result["metrics"]["test"]) == (not name.startswith("lid"))
        assert ("accuracy" in result["metrics"]["test"]) == ("lid" in name)
        assert ("test_few_shot" in result["metrics"]) == ("mono" not in name)
    sources = [
        read_scores(Path(runs["mono-10min"]["run_dir"]), s)["source"] for s in ("dev", "test")
    ]
    assert [set(column) for column in sources] == [{"nchlt"}, {"nchlt", "mls"}]


def test_too_long_targets_get_no_loss_and_are_counted_and_scored(runs):
    result = runs["asr-10min"]
    table = read_scores(Path(result["run_dir"]), "test")
    assert table["too_long"].to_list() == [clip.endswith("5") for clip in table["id"]]
    assert (table["loss"] == 0).to_list() == table["too_long"].to_list()
    assert result["metrics"]["test"]["too_long"] == 3
    assert runs["mono-10min"]["training"]["too_long"] == 1
    expected = jiwer.cer(table["reference"].to_list(), table["hypothesis"].to_list())
    assert result["metrics"]["test"]["cer"] == pytest.approx(expected)


def test_the_packaged_sweep_follows_the_recipe():
    grid = expand_grid(gather(["ml-superb", "data=x", "upstream=mhubert-147"], {}))
    configs = [config for config, _ in grid.configs]
    assert (len(configs), grid.left_out) == (64, [])
    assert {config.mono for config in configs} == {None, *MONO_RUNS}
    for config in configs:
        train = config.train
        batches = 15_000 if config.mono else 300_000 if "10min" in config.task else 600_000
        assert train.epochs * train.batches_per_epoch == batches
        assert (train.lr, train.batch_size, train.accumulate, train.average) == (1e-4, 8, 4, 5)
        assert (config.layer_norm, departures(config, True)) == (False, [])


@pytest.mark.parametrize(
    "key", ["train.lr=0.01", "train.epochs=3", "layers=last", "augment=2fold", "layer_norm=True"]
)
def test_only_the_rate_may_change(key):
    config = resolve(gather(["data=x", "upstream=mms-300m", "task=ml-superb-asr-1h", key], {}))
    assert departures(config, True) == [key] * ("lr" not in key)


def test_a_part_of_the_release_is_not_the_release(release, runs, monkeypatch):
    assert "the data is not the ML-SUPERB release" in runs["lid-10min"]["task"]["departures"]
    monkeypatch.setattr("lidbench.tasks.protocol.clips._ML_SUPERB_LANGUAGES", 2)
    whole = short_run(release, "ml-superb-lid-10min")
    assert not any("release" in departure for departure in whole["task"]["departures"])


def test_sorted_batches_cover_train_and_resume_anywhere(release, tmp_path):
    keys = {"data": release, "upstream": "fbank", "task": "ml-superb-lid-1h"}
    config = resolve(gather([], keys | {"train": SHORT | {"batches_per_epoch": 4}}))
    data = prepare(config.data_spec, tmp_path)
    steps = list(islice(schedule_of(data, config).steps(), 12))
    assert sorted(np.concatenate([step.rows for step in steps[5:10]])) == list(data.rows("train"))
    spans = sorted(sorted(data.windows.num_samples[step.rows]) for step in steps[:5])
    assert np.all(np.diff(np.concatenate(spans)) >= 0)
    assert [(s.updates, s.ends_epoch) for s in steps[4:8]] == [(0, 0), (1, 0), (0, 0), (1, 1)]
    assert {step.loss_scale for step in steps} == {1 / 4}
    resumed = islice(schedule_of(data, config).steps(7), 5)
    assert [list(step.rows) for step in resumed] == [list(step.rows) for step in steps[7:]]


def test_the_best_epochs_are_averaged_across_an_interruption(release, monkeypatch):
    keep, epochs = Learner.keep_if_among_best, []

    def watched(learner):
        epochs.append(learner.trained_weights())
        keep(learner)

    def interrupted(self):
        if len(epochs) == 2:
            self._checkpoint()
            raise RuntimeError("cut off")

    keys = {"train": {"epochs": 3, "average": 2, "lr": 1e-2}}
    monkeypatch.setattr(Learner, "keep_if_among_best", watched)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="cut off"):
        patch.setattr(loop.Trainer, "_checkpoint_if_due", interrupted)
        short_run(release, "ml-superb-lid-10min", **keys)
    result = short_run(release, "ml-superb-lid-10min", **keys)
    best = sorted(np.argsort([epoch["dev_loss"] for epoch in result["training"]["history"]])[:2])
    assert (len(epochs), result["training"]["averaged_epochs"]) == (3, [n + 1 for n in best])
    mean = {name: (epochs[best[0]][name] + epochs[best[1]][name]) / 2 for name in epochs[0]}
    assert_close(load_file(Path(result["run_dir"], "weights.safetensors")), mean)
    unbroken = short_run(release, "ml-superb-lid-10min", out="again", feed="live", **keys)
    assert unbroken["training"]["history"] == result["training"]["history"]


def test_one_vector_a_clip_completes_and_pooled_is_ranked_apart(release):
    ctc = short_run(release, "ml-superb-lid-10min", spy("OneVector"))
    unset = {"batches_per_epoch": None}
    pooled = short_run(release, "ml-superb-lid-10min", spy("OneVector"), unset, head="linear")
    assert "the head is not ctc" in pooled["task"]["departures"]
    benchmarks = load_board([Path("runs")]).benchmarks
    assert sorted(benchmark.result["task"]["decision"] for benchmark in benchmarks) == [
        "ctc",
        "pooled",
    ]
    assert compare(Path(ctc["run_dir"]), Path(pooled["run_dir"]))["test"]["n"] == 6
    with pytest.raises(UserError, match="not trained with CTC"):
        open_recogniser(Path(pooled["run_dir"]), False, {})
    with pytest.raises(UserError, match="no scores to fuse"):
        fuse(ctc["run_dir"])


def test_predict_and_the_recogniser_repeat_the_scores(runs):
    folder = Path(runs["asr-lid-1h"]["run_dir"])
    table = read_scores(folder, "test")[:2]
    found = predict(folder, table["path"].to_list(), timeline_seconds=0.3)
    assert [(f["text"], f["language"]) for f in found] == table["hypothesis", "predicted"].rows()
    assert sum(found[0]["probabilities"].values()) == pytest.approx(1)
    assert len(found[0]["timeline"]) == 2
    recogniser = open_recogniser(folder, False, {})
    (frames,) = recogniser([torch.from_numpy(read(table["path"][0], 0, 6400))])
    assert (frames.shape, recogniser.tokens[recogniser.blank]) == ((8, 12), "<blank>")
    assert_close(frames.exp().sum(dim=1), torch.ones(8))
    shown = CliRunner().invoke(app, ["predict", runs["asr-1h"]["run_dir"], table["path"][0]])
    assert shown.stdout.split()[:2] == ["audio", "text"]


def test_attribution_is_complete(release, monkeypatch):
    monkeypatch.setattr(gradients, "_TOLERANCE", 0.05)  # an untrained head needs hundreds of steps
    result = short_run(release, "ml-superb-mono-10min", spy("Spectra"), mono="lit")
    found = attribute(result["run_dir"])
    assert found["completeness_error"] < 0.05
    assert any(found["integrated_gradients"])
    assert len(found["ablation"]) == len(found["states"]) > 1
    over_time = attribute(result["run_dir"], next(release.rglob("*lit_000004.wav")))
    assert over_time["completeness_error"] < 0.05
    assert "text" in over_time


def test_a_manifest_is_taken_whole_and_its_faults_are_named(tmp_path):
    rows = toy_rows(tmp_path, (("train", 2), ("dev", 1), ("test", 1)))
    path = write_rows(tmp_path / "m.csv", rows)

    def data(*keys):
        config = resolve(gather([f"data={path}", "upstream=fbank", *keys], {}))
        return prepare(config.data_spec, tmp_path)

    with pytest.raises(UserError, match="no 'text' column"):
        data("task=ml-superb-asr-1h")
    write_audio(tmp_path / rows[0]["path"], tone(300, 45))
    write_rows(path, [row | {"text": "hi" if n != 1 else "[noise]"} for n, row in enumerate(rows)])
    found = data("task=ml-superb-asr-1h", "train.minutes=0.1")
    assert (len(found.windows), found.windows.num_samples.max()) == (11, 45 * 16_000)
    assert found.facts["excluded"] == {"clips with no transcript": 1}
    assert data("task=ml-superb-mono-1h", "mono=French").languages == ["fra"]
    for keys, message in [
        (["task=ml-superb-mono-1h"], "needs mono="),
        (["task=ml-superb-mono-1h", "mono=eng1"], "source 'mls'"),
        (["task=ml-superb-mono-1h", "mono=swa"], "Unknown language"),
        (["task=ml-superb-asr-1h", "head=linear"], "writes no text"),
        (["task=ml-superb-asr-1h", "train.batches_per_epoch=6"], "multiple of train.accumulate"),
    ]:
        with pytest.raises(UserError, match=message):
            data(*keys)


def test_a_dry_run_counts_the_recipes_batches(release):
    keys = {"data": release, "upstream": "fbank-mlsuperb", "task": "ml-superb-asr-10min"}
    assert sweep(dry_run=True, **keys)["estimated_seconds"] > 300


def test_published_figures_come_out_under_their_headings(runs, tmp_path, monkeypatch):
    published = yaml.safe_load(Path(site.__file__).with_name("published.yaml").read_bytes())
    pool = published_pool(published, "10min")
    for system, figures in {"fbank-mlsuperb": pool["FBANK"], "own": pool["mHuBERT-147"]}.items():
        for task, mono in [
            *((t, None) for t in ("lid", "asr", "asr-lid")),
            *(("mono", m) for m in MONO_RUNS),
        ]:
            source, folder = runs[f"{task}-10min"]["run_dir"], tmp_path / f"r/{system}{task}{mono}"
            shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
            result = json.loads((folder / "result.json").read_bytes())
            del result["task"]["departures"]
            result["upstream"] |= {"name": "own", "fingerprint": "own"} if system == "own" else {}
            result["config"]["mono"], result["system"]["key"] = mono, folder.name
            # These cancel only if runs are first averaged within their language.
            shift = {"eng1": 0.09, "rus": -0.03}.get(mono, 0)
            for figure in (figure for figure in FIGURES if figure.task == task):
                result["metrics"][figure.split][figure.metric] = figures[figure.label] + shift
            (folder / "result.json").write_text(json.dumps(result))
    monkeypatch.setattr(site, "_write_figures", lambda *_: [])
    built = site.build_site([tmp_path / "r", Path(runs["asr-10min"]["run_dir"])], tmp_path / "site")

    official, modified = built.ml_superb
    assert [s["published_score"] for s in modified["standings"]] == [None]
    assert official["local_pool"] == ["fbank-mlsuperb", "own"]
    page = built.page.read_text(encoding="utf-8")
    table = page.partition('id="ml-superb-suite-1"')[2].partition("</table>")[0]
    headings = re.findall(r'data-first="(\w+)"><button[^>]*>([^<]+)', table)[1:]
    assert list(zip(headings, re.findall(r"<td[^>]*>([^<]+)", table), strict=False)) == [
        (("ascending", "Mono CER (%)"), "34.2"),
        (("ascending", "ASR CER (%)"), "23.6"),
        (("ascending", "ASR few-shot CER (%)"), "33.2"),
        (("descending", "LID accuracy (%)"), "85.3"),
        (("descending", "Joint accuracy (%)"), "81.4"),
        (("ascending", "Joint CER (%)"), "26.2"),
        (("ascending", "Joint few-shot CER (%)"), "34.9"),
        (("descending", "Score, published pool"), "949.8"),
        (("descending", "Score, local pool"), "1000.0"),
    ]
    leaders = pl.DataFrame(built.rows, infer_schema_length=None).filter(
        rank=1, upstream="fbank-mlsuperb"
    )
    assert set(leaders.filter(split="test")["title"]) == {
        "ml-superb-asr-10min on ml-superb, modified recipe"
    }
    assert "Modified recipe" in page


def test_an_older_joint_cer_is_recounted_when_it_is_read(release):
    keys = {"task": "ml-superb-asr-lid-10min", "data": release, "upstream": "fbank", "train": SHORT}
    new = Path(run(**keys)["run_dir"])
    old, result = Path(shutil.copytree(new, "old/run")), read_result(new)
    right = result["metrics"]["test"]["cer"]
    table = read_scores(new, "test")
    assert table["cer_weight"].equals(table["reference"].str.len_chars() + 1)
    table = table.with_columns(cer=pl.lit(0.25), cer_weight=pl.col("cer_weight") - 1)
    result["metrics"]["test"]["cer"] = 0.25
    del result["metrics"]["test"]["reference_units"]
    write_run(old, result, {"test": table})

    assert read_result(old)["metrics"]["test"]["cer"] == right != 0.25
    assert compare(old, new)["test"]["difference"] == 0
    rows = [site.build_site([f], Path(f"site-{f.name}")).rows for f in (old, new)]
    before, after = ([(row["value"], row["low"], row["high"]) for row in own] for own in rows)
    assert before == after
