"""Curves join only what differs in one key with an order, and choose nothing on test."""

import json
import shutil

import pytest

from lidbench.leaderboard.comparison.board import load_board
from lidbench.leaderboard.comparison.curves import MAX_CURVES, ordered
from lidbench.leaderboard.site.charts import benchmark_charts
from lidbench.leaderboard.site.curves import curve_records

from .synthetic import clip_table, make_run


def curves_of(folder):
    return {(c["key"], c["name"], c["on"]): c for c in curve_records(load_board([folder]))}


def accuracy(run_dir, split):
    return json.loads((run_dir / "result.json").read_text())["metrics"][split]["accuracy"]


def column(curve, name):
    return [point[name] for point in curve["points"]]


@pytest.mark.parametrize(
    ("values", "numbers"),
    [
        (["10", "weighted", "2", "0"], [[0, 2, 10]]),
        (["0.01", "1e-05", "-3"], [[-3, 1e-5, 0.01]]),
        (["v2-step-1000.pt", "v2-step-200.pt", "best.pt"], [[200, 1000]]),
        (["checkpoint_3_4000", "checkpoint_1_500", "checkpoint_1_900"], [[500, 900, 4000]]),
        (["run1/10.pt", "run2/10.pt", "run1/30.pt", "run2/20.pt"], [[10, 30], [10, 20]]),
        (["run1/s-1.pt", "run1/s-2.pt", "run2/s-3.pt", "run2/s-4.pt"], [[1, 2], [3, 4]]),
        (["epoch=1-step=90-loss=0.90.ckpt", "epoch=2-step=180-loss=0.75.ckpt"], [[90, 180]]),
        (["e1-acc0.7.pt", "e2-acc0.5.pt"], [[1, 2]]),
        ([f"step-{n}-seed{s}" for n in (5, 10) for s in (1, 2)], [[5, 10], [5, 10]]),
        (["linear", "ecapa", "nan", "inf", "7", "07"], []),
        (["a id=123456", "a id=654321"], []),
    ],
)
def test_which_values_have_an_order(values, numbers):
    assert [list(series.values()) for series in ordered(values)] == numbers


def test_a_curve_varies_one_key_and_dev_places_its_ring(tmp_path):
    skills = {"2": {"test": 3, "dev": 1}, "10": {"test": 1, "dev": 2}}
    runs = [make_run(tmp_path, "a", skill, layers=layers) for layers, skill in skills.items()]
    make_run(tmp_path, "a", {"test": 2, "dev": 5}, layers="5", head="ecapa")
    make_run(tmp_path, "a", {"test": 2, "dev": 5}, layers="7", facts={"upstream.fingerprint": "b"})
    curves = curves_of(tmp_path)
    assert list(curves) == [("layers", "a", "dev"), ("layers", "a", "test")]
    for (*_, split), curve in curves.items():
        assert (column(curve, "x"), curve["chosen"]) == ([2, 10], 10)
        assert column(curve, "value") == pytest.approx([accuracy(run, split) for run in runs])
        assert all(p["interval"][0] < p["value"] < p["interval"][1] for p in curve["points"])


def test_a_selections_trials_form_a_curve_with_the_rate_chosen_at_each(tmp_path):
    runs = {
        (layers, lr): make_run(
            tmp_path, "a", {"test": 4 - dev, "dev": dev}, layers=layers, train={"lr": lr},
            candidates=["layers=1", "layers=2"],
        )
        for layers, lr, dev in (("1", 0.1, 1), ("1", 0.01, 2), ("2", 0.1, 3), ("2", 0.01, 0.5))
    }  # fmt: skip
    curves = curves_of(tmp_path)
    for key, trials in (
        (("layers", "a", "test"), [("1", 0.01), ("2", 0.1)]),
        (("train.lr", "a layers=2", "test"), [("2", 0.01), ("2", 0.1)]),
    ):
        assert column(curves[key], "value") == [accuracy(runs[each], "test") for each in trials]
    assert curves["layers", "a", "test"]["chosen"] == 2


def test_with_folds_their_scores_stand_in_for_those_of_heard_dev(tmp_path):
    folds = []
    for layers in "12":
        keys = {"layers": layers, "facts": {"data.folds": "f"}}
        run_dir = make_run(tmp_path / "runs", "a", {"test": 2, "dev": 9}, **keys)
        folds.append(make_run(tmp_path / "folds", "a", {"test": int(layers)}, layers=layers))
        shutil.copy(folds[-1] / "scores" / "test.parquet", run_dir / "folds.parquet")
    curve = curves_of(tmp_path / "runs")["layers", "a", "speaker folds"]
    assert column(curve, "value") == pytest.approx([accuracy(run, "test") for run in folds])
    (run_dir / "folds.parquet").write_text("damaged")
    assert list(curves_of(tmp_path / "runs")) == [("layers", "a", "test")]


def test_a_dev_of_heard_voices_places_no_ring(tmp_path):
    for layers in "12":
        facts = {"data.splits.dev.speakers_seen_in_train": 30}
        make_run(tmp_path, "a", {"test": 2, "dev": int(layers)}, layers=layers, facts=facts)
    assert [curve["chosen"] for curve in curves_of(tmp_path).values()] == [None, None]


def test_checkpoints_form_a_curve_as_options_or_as_upstreams(tmp_path):
    for step in 1000, 200:
        options, facts = {"ckpt": f"step-{step}.pt"}, {"upstream.fingerprint": str(step)}
        make_run(tmp_path, "lab", upstream_options=options, facts=facts)
        make_run(tmp_path, f"checkpoint-{step}")
    assert {key[:2]: column(curve, "x") for key, curve in curves_of(tmp_path).items()} == {
        ("upstream", "checkpoint-200..checkpoint-1000"): [200, 1000],
        ("upstream_options.ckpt", "lab"): [200, 1000],
    }


def test_two_trainings_give_two_curves_and_an_overwritten_checkpoint_its_new_score(tmp_path):
    def checkpoint(path, skill, created):
        facts = {"upstream.fingerprint": path + created, "created": created}
        facts["config.upstream_options"] = {"ckpt": path}
        options = {"ckpt": path.rpartition("/")[2]}
        return make_run(tmp_path, "lab", {"test": skill}, upstream_options=options, facts=facts)

    for path in "/a/step-1.pt", "/a/step-2.pt", "/b/step-30.pt", "/b/step-40.pt":
        checkpoint(path, 0, "2020")
    newest = checkpoint("/a/step-1.pt", 5, "2021")
    curves = {name: curve for (_, name, on), curve in curves_of(tmp_path).items() if on == "test"}
    assert {name: column(curve, "x") for name, curve in curves.items()} == {
        "lab (step-1.pt..step-2.pt)": [1, 2],
        "lab (step-30.pt..step-40.pt)": [30, 40],
    }
    assert column(curves["lab (step-1.pt..step-2.pt)"], "value")[0] == accuracy(newest, "test")


def test_a_grid_draws_few_curves_and_one_for_each_front_end(tmp_path):
    for layers in "12":
        make_run(tmp_path, "weak", 0.5, layers=layers)
        for pca in range(1, 9):
            make_run(tmp_path, "a", 2.0, layers=layers, pca=pca)
    board = load_board([tmp_path])
    chart = next(c for c in benchmark_charts(board.benchmarks[0], board) if "layers" in c.part)
    assert len({series.style for series in chart.series}) == len(chart.series) == MAX_CURVES
    assert "weak" in [series.label for series in chart.series]
    assert "7 of 9 curves" in chart.cut


def test_test_splits_that_get_no_curve_are_named(tmp_path):
    splits = {name: clip_table(50, 10, split=name) for name in ("test", "u", "v", "w", "x")}
    for layers in "12":
        make_run(tmp_path, "a", dict.fromkeys(splits, 2), splits=splits, layers=layers)
    board = load_board([tmp_path])
    captions = [c.caption for c in benchmark_charts(board.benchmarks[0], board) if c.part]
    assert len(captions) == 3
    assert all("3 of 5 test splits" in text and "w and x" in text for text in captions)
