"""Charts join only like with like, and their captions claim only what the tests support."""

import json
import re

import pytest

from lidbench.leaderboard.comparison.board import load_board
from lidbench.leaderboard.site import build
from lidbench.leaderboard.site.charts import benchmark_charts

from .synthetic import FITTED, add_attribution, clip_table, make_run, scores_predicting

SPLITS = {"test": clip_table(), "test_ood": clip_table(split="ood")}
HEARD = {"data.splits.test.speakers_seen_in_train": 30}


def charts_of(folder):
    board = load_board([folder])
    charts = benchmark_charts(board.benchmarks[0], board)
    return {re.sub(r"-[0-9a-f]{8}$", "", chart.name): chart for chart in charts if not chart.part}


def values_of(folder):
    entries = load_board([folder]).benchmarks[0].rankings[0].entries
    return {entry.name: 100 * entry.value for entry in entries}


def lines_of(chart):
    return {series.label: [point.value for point in series.points] for series in chart.series}


def row_page(folder, monkeypatch):
    monkeypatch.setattr(build, "_write_figures", lambda *_: [])
    build.build_site([folder / "runs"], folder / "site")
    (page,) = (folder / "site" / "rows").glob("*.html")
    return page.read_text()


def attribute_splits(run_dir):
    add_attribution(run_dir, states=3, peak=1)
    found = json.loads((path := run_dir / "attribution.json").read_text())
    own = {key: found[key] for key in ("clips", "completeness_error", "ablation", "probes")}
    found["by_split"] = {
        split: own | {"integrated_gradients": values, "by_language": {}, "heard": heard}
        for split, values, heard in (("test_ood", [-1, 0, 3], None), ("test", [3, 1, 0], "voices"))
    }
    found["speaker_probe"] = {
        "accuracies": [0.9, 0.6, 0.1],
        "chance": 0.2,
        "speakers": 9,
        "clips": 45,
    }
    path.write_text(json.dumps(found))


def test_a_line_across_heads_keeps_its_layers_and_other_settings(tmp_path):
    make_run(tmp_path, "a", 3.0)
    make_run(tmp_path, "a", 2.0, layers="3")
    make_run(tmp_path, "a", 1.5, layers="3", head="xvector")
    make_run(tmp_path, "a", 4.0, layers="3", head="xvector", pca=8)
    for head in "linear", "xvector":
        make_run(tmp_path, "b", 0.3, head=head)
    make_run(tmp_path, "c", 1.0)
    make_run(tmp_path, "c", 1.0, head="xvector", train={"lr": 0.01, "epochs": 5})
    chart, values = charts_of(tmp_path)["heads"], values_of(tmp_path)
    assert lines_of(chart) == {
        "a layers=3": [values["a layers=3"], values["a head=xvector layers=3"]],
        "b": [values["b"], values["b head=xvector"]],
    }
    assert chart.caption.startswith("Yes")
    assert "2 of 3 front-ends" in chart.caption


def test_a_fitted_head_joins_the_trained_one_on_its_own_default_layer(tmp_path):
    for name in "ab":
        make_run(tmp_path, name, 3.0)
        make_run(tmp_path, name, 2.0, layers="last", train={"lr": 0.01, "epochs": 5})
        settings = {"system.settings": {"task": "lid", "head": "gmm"}}
        make_run(tmp_path, name, 1.0, layers="last", head="gmm", facts=FITTED | settings)
    assert set(lines_of(charts_of(tmp_path)["heads"])) == {
        f"{name} layers=last train.epochs=5" for name in "ab"
    }


@pytest.mark.parametrize(
    ("skills", "voices", "answer"),
    [
        ((3, 1, 1, 3), 30, "No: 1 of 1 pair of front-ends change places."),
        ((3, 1, 2, 2), 30, "No two are shown to change places. 1 of 1 pair"),
        ((3, 1, 1, 3), 2, "Not known, with only 2"),
    ],
)
def test_only_tested_gaps_change_or_keep_places(skills, voices, answer, tmp_path):
    cells = ((name, head) for head in ("linear", "ecapa") for name in "ab")
    for (name, head), skill in zip(cells, skills, strict=True):
        make_run(tmp_path, name, skill, head=head, splits={"test": clip_table(speakers=voices)})
    assert charts_of(tmp_path)["heads"].caption.startswith(answer)


def test_a_swap_by_one_clip_is_no_change_of_places(tmp_path):
    truth = clip_table()["language"].to_list()
    for name, head, wrong in (
        ("a", "linear", 3),
        ("b", "linear", 4),
        ("a", "ecapa", 4),
        ("b", "ecapa", 3),
    ):
        scores = {"test": scores_predicting(truth[1 : wrong + 1] + truth[wrong:])}
        make_run(tmp_path, name, head=head, scores=scores)
    chart = charts_of(tmp_path)["heads"]
    (a, b) = lines_of(chart).values()
    assert (a[0] - b[0]) * (a[1] - b[1]) < 0
    assert chart.caption.startswith("No two are shown to change places.")


def test_a_line_across_splits_is_one_row(tmp_path):
    make_run(tmp_path, "a", 1.0, splits=SPLITS)
    make_run(tmp_path, "a", 5.0, layers="3")
    make_run(tmp_path, "b", 2.0)
    ((label, (on_test, _)),) = lines_of(charts_of(tmp_path)["domains"]).items()
    assert (label, on_test) == ("a", values_of(tmp_path)["a"])


def test_a_line_across_training_sets_keeps_every_other_setting(tmp_path):
    small = {"data.splits.train.fingerprint": "small", "data.splits.train.minutes": 5}
    for name, keys in ("a", {}), ("b", {"augment": "5fold"}):
        make_run(tmp_path, name, 1.0, facts=small, train={"lr": 0.01, "minutes": 1})
        make_run(tmp_path, name, 2.0, **keys)
    board = load_board([tmp_path])
    (chart,) = (chart for chart in benchmark_charts(board.benchmarks[0], board) if chart.part)
    assert list(lines_of(chart)) == ["a"]
    assert "more updates" in chart.caption


def test_cost_and_size_are_counts_and_rows_without_one_keep_their_times(tmp_path):
    for layers, count in ("1", 10**6), ("9", 10**8):
        facts = {"cost.macs_per_second": 10 * count, "cost.used_parameters": count}
        make_run(tmp_path, "a", layers=layers, facts=facts)
    charts = charts_of(tmp_path)
    places = {name: sorted(s.points[0].x for s in chart.series) for name, chart in charts.items()}
    assert places == {"cost": [7, 9], "size": [6, 8]}
    assert {series.label for series in charts["cost"].series} == {"a layers=1", "a layers=9"}
    make_run(tmp_path, "old")
    charts = charts_of(tmp_path)
    assert [len(chart.series) for chart in charts.values()] == [2, 3, 3]
    assert "the whole upstream stands in for 1 row" in charts["size"].caption
    assert "for want of a count: 1 row" in charts["cost"].cut


def test_heat_maps_are_by_split_and_mark_an_older_pooled_file(tmp_path):
    attribute_splits(make_run(tmp_path, "new", splits=SPLITS, facts=HEARD))
    add_attribution(old := make_run(tmp_path, "old", 1.0, splits=SPLITS, facts=HEARD), 3, 1)
    pooled = json.loads((old / "attribution.json").read_text()) | {"splits": list(SPLITS)}
    (old / "attribution.json").write_text(json.dumps(pooled))
    charts = charts_of(tmp_path)
    new, (old_name, *_) = charts["layers"].rows
    assert new == ("new", [0, 1, 2], [-0.25, 0, 0.75])
    assert old_name == "old (splits pooled, zero baseline)"
    assert charts["layers-test"].rows == [("new", [0, 1, 2], [0.75, 0.25, 0])]
    assert charts["voices"].rows == [("new", [0, 1, 2], pytest.approx([0.875, 0.5, 0]))]


def test_a_rows_page_shows_its_splits_folds_choices_edges_and_counts(tmp_path, monkeypatch):
    facts = HEARD | {"data.folds": "f", "cost.macs_per_second": 2e9, "cost.used_parameters": 5000}
    for layers, skill in ("2", 1.0), ("3", 2.0):
        keys = {"layers": layers, "candidates": ["layers=2", "layers=3"]}
        attribute_splits(
            make_run(tmp_path / "runs", "a", skill, splits=SPLITS, facts=facts, **keys)
        )
    page = row_page(tmp_path, monkeypatch)
    assert re.findall(r'"row">(layers=\d)', page) == ["layers=3", "layers=2"]
    assert re.findall(r"hidden state on (\w+)", page) == ["test_ood", "test"]
    for text in (
        "Speaker probe (%)",
        "chance is 20.0%",
        "Loss on speaker folds",
        "losses of the speaker folds",
        "layers=3 is the highest of the 2 tried",
        "with select=layers,",
        "<dd>5k</dd>",
    ):
        assert text in page


def test_an_older_rows_page_keeps_its_attribution_and_its_dev(tmp_path, monkeypatch):
    facts = {"data.splits.dev.speakers_seen_in_train": 30}
    splits = {"test": clip_table(), "dev": clip_table(split="dev")}
    add_attribution(make_run(tmp_path / "runs", "a", splits=splits, facts=facts), 3, 1)
    page = row_page(tmp_path, monkeypatch)
    assert "starts from zero" in page
    assert "Language probe (%)" in page
    assert "dev=given" in re.search("<code>(.*)</code>", page, re.DOTALL)[1]
