import html
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from helpers import log_probabilities, spy
from leaderboard.synthetic import LANGUAGES, clip_table, make_run

from lidbench import UserError
from lidbench._utils.files import home
from lidbench.bench import attribute, fuse, predict, run
from lidbench.bench.cli import main
from lidbench.leaderboard.comparison.board import load_board
from lidbench.leaderboard.comparison.overall import overall
from lidbench.leaderboard.site.build import build_site
from lidbench.leaderboard.site.exports import ranked_rows

SPLITS = {"dev": clip_table(150, split="dev"), "test": clip_table()}
HEARD = {"data.splits.dev.speakers_seen_in_train": 30}


def member(folder, upstream="fbank", skill=2.0, splits=SPLITS, **options):
    return make_run(folder, upstream, skill, splits=splits, **options)


def names(folder):
    return sorted((row["name"], row["seeds"]) for row in ranked_rows(load_board([folder])))


def test_a_fusion_is_ranked_beside_its_members_and_asked_for_again(tmp_path):
    a, b = member(tmp_path, "a", head="gmm"), member(tmp_path, "b")
    result = fuse(a, b)
    assert Path(result["run_dir"]).parent == tmp_path
    written = Path(result["run_dir"], "result.json").stat().st_mtime_ns
    assert fuse(b, a) == fuse(*Path(result["run_dir"], "members").iterdir()) == result
    assert Path(result["run_dir"], "result.json").stat().st_mtime_ns == written
    rows = ranked_rows(load_board([tmp_path]))
    assert [row["fused"] for row in rows] == [True, False, False]
    assert rows[0]["name"] == "fusion(a head=gmm, b)"
    assert result["cost"]["seconds"] > 40


def test_seeds_are_replicates_and_other_systems_are_other_rows(tmp_path):
    runs = {(n, s): member(tmp_path / "single", n, seed=s) for n in "ab" for s in (1, 2)}
    other = member(tmp_path / "single", "b", layers="4")
    for members in (
        *([runs["a", seed], runs["b", seed]] for seed in (1, 2)),
        [runs["a", 1], other],
        [runs["a", 1], runs["a", 2]],
        [runs["a", 1]],
    ):
        fuse(*members, out=tmp_path / "fused")
    assert names(tmp_path / "fused") == [
        ("calibrated(a)", 1),
        ("fusion(2 × a)", 1),
        ("fusion(a, b layers=4)", 1),
        ("fusion(a, b)", 2),
    ]


def test_fusions_leave_the_overall_score_alone(tmp_path):
    runs = [member(tmp_path, name, skill) for name, skill in (("fbank", 2), ("good", 3))]
    before = overall(load_board([tmp_path]))
    fuse(*runs)
    fuse(runs[0])
    assert overall(load_board([tmp_path])) == before
    assert before.scores == {"good": 1000, "fbank": 0}


def test_clips_and_languages_are_paired_by_name_and_test_labels_decide_nothing(tmp_path):
    a, b = member(tmp_path, "a"), member(tmp_path, "b")
    first = fuse(a, b)
    for path in (b / "scores").iterdir():
        table = pl.read_parquet(path).sample(fraction=1, shuffle=True, seed=0)
        table.with_columns(id=pl.int_range(pl.len()).cast(str)).write_parquet(path)
    stored = json.loads((b / "result.json").read_text())
    stored["data"]["languages"].reverse()
    (b / "result.json").write_text(json.dumps(stored))
    for path in (a / "scores/test.parquet", b / "scores/test.parquet"):
        pl.read_parquet(path).with_columns(language=pl.lit("eng")).write_parquet(path)
    second = fuse(a, b, out=tmp_path / "again")
    np.testing.assert_array_equal(log_probabilities(first), log_probabilities(second))


def test_untrained_languages_in_dev_are_left_out_and_missing_ones_are_named(tmp_path):
    splits = SPLITS | {"dev": clip_table(150, languages=(*LANGUAGES[1:], "xxx"), split="dev")}
    result = fuse(member(tmp_path, skill=4, splits=splits))
    assert result["fusion"]["dev_lacks"] == ["eng"]
    assert result["metrics"]["dev"]["out_of_set"] == 30
    assert result["metrics"]["test"]["recall"]["eng"] > 0.5


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"splits": SPLITS | {"dev": clip_table(149, split="dev")}}, r"dev clips .*150 and 149"),
        ({"splits": SPLITS | {"test": clip_table(200)}}, "their test clips differ"),
        ({"languages": LANGUAGES[:4]}, "first has these languages: spa"),
        ({"facts": {"data.splits.train.fingerprint": "x"}}, "their train clips differ"),
        ({"task": "slid"}, "lid in the first and slid"),
    ],
)
def test_runs_on_other_data_are_refused(tmp_path, other, message):
    with pytest.raises(UserError, match=message):
        fuse(member(tmp_path, "a"), member(tmp_path, "b", **other))


def test_other_mistakes_are_explained(tmp_path):
    a, cut, broken = (member(tmp_path, name) for name in "abc")
    scores = pl.read_parquet(a / "scores/dev.parquet")
    scores.head(9).write_parquet(cut / "scores/dev.parquet")
    scores.with_columns(logp_eng=np.nan).write_parquet(broken / "scores/dev.parquet")
    calibrated = fuse(a)["run_dir"]
    for attempt, message in (
        (fuse, "No run was given"),
        (lambda: fuse(tmp_path), "holds no finished run"),
        (lambda: fuse(a, a), "are one run"),
        (lambda: fuse(a, cut), "should cover the same clips"),
        (lambda: fuse(broken), "a log-probability for each language"),
        (lambda: fuse(a, seed=2), "Unknown key"),
        (lambda: fuse(calibrated, cut), "Fuse its members instead"),
        (lambda: attribute(calibrated), "Give one of its members"),
    ):
        with pytest.raises(UserError, match=message):
            attempt()


@pytest.mark.parametrize("heard", [True, False])
def test_a_dev_of_training_voices_is_marked_everywhere(tmp_path, capsys, heard):
    runs = [str(member(tmp_path / "single", n, facts=HEARD if heard else None)) for n in "ab"]

    def printed(*arguments):
        with pytest.raises(SystemExit, match="0"):
            main(list(arguments))
        return capsys.readouterr().out

    result = json.loads(printed("fuse", *runs, "out=runs", "--json"))
    assert result["fusion"]["dev_shares_training_voices"] is heard
    assert ("shares the training voices" in printed("fuse", *runs, "out=runs")) is heard
    assert ("shares the training voices" in printed("leaderboard")) is heard
    (page,) = Path("site/rows").iterdir()
    for path in (page, Path("site/index.html"), Path("site/leaderboard.md")):
        assert bool(re.search("shares (the )?training voices", path.read_text())) is heard
    for facts in result["fusion"]["members"]:
        assert f">{facts['weight']:.3f}<" in page.read_text()
    assert str(tmp_path) not in page.read_text()


def test_fusing_loads_no_torch_and_needs_no_audio_or_plugin(tmp_path):
    folder = member(tmp_path, "gone.py:Model", head="/nowhere/head.py:Head")
    code = (
        f"import sys, lidbench.bench as b; b.fuse({str(folder)!r}); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_a_moved_fusion_predicts_its_stored_scores(toy, tmp_path):
    plugin = Path(shutil.copy(spy("").rstrip(":"), tmp_path / "theirs.py"))
    quick = {"data": toy, "train": {"epochs": 2}}
    a = run(quick, upstream="fbank", window={"eval_seconds": 0.3})
    b = run(quick, upstream="theirs.py:Spectra")
    moved = Path(shutil.move(fuse(a["run_dir"], b["run_dir"])["run_dir"], tmp_path / "moved"))
    shutil.rmtree("runs")
    stored = pl.read_parquet(moved / "scores/test.parquet")
    found = predict(moved, stored["path"].to_list(), timeline_seconds=0.3)
    for row, prediction in zip(stored.to_dicts(), found, strict=True):
        for language, probability in prediction["probabilities"].items():
            assert np.log(probability) == pytest.approx(row[f"logp_{language}"], abs=1e-3)
        assert {step["language"] for step in prediction["timeline"]} == {row["predicted"]}
        assert prediction["timeline"][-1]["end"] == pytest.approx(row["seconds"], abs=1e-3)

    clip = stored["path"][0]
    shutil.rmtree(home() / "trusted")
    with pytest.raises(UserError, match=r"(?s)--trust.*member 1"):
        predict(moved, clip)
    trusted = predict(moved, clip, trust=True)
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    source = f"{shutil.move(plugin, elsewhere)}:Spectra"
    with pytest.raises(UserError, match="names no member"):
        predict(moved, clip, upstream=source)
    assert predict(moved, clip, members={1: {"upstream": source}}) == trusted


def test_the_command_on_the_page_repeats_the_fusion(toy, tmp_path):
    quick = {"data": toy, "upstream": "fbank", "train": {"epochs": 2}, "out": "first"}
    runs = [run(quick, seed=seed)["run_dir"] for seed in (1, 2)]
    result = fuse(*runs, out=tmp_path / "fused")
    build_site([tmp_path / "fused"], tmp_path / "site")
    (page,) = (tmp_path / "site/rows").iterdir()
    command = html.unescape(re.findall(r"(?s)<code>(lidbench.*?)</code>", page.read_text())[0])
    shutil.copytree(toy.parent, tmp_path / "PATH_1")
    for line in command.replace("\\\n", "").splitlines():
        # The shell reads each line; the command itself runs here, which spares the imports.
        script = f"lidbench() {{ printf '%s\\n' \"$@\"; }}; {line}"
        with pytest.raises(SystemExit, match="0"):
            main(subprocess.check_output(["sh", "-c", script], text=True).splitlines())
    (repeat,) = Path("runs").glob("lid-*")
    assert repeat.name == Path(result["run_dir"]).name
