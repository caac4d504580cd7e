"""The table across test sets, and rows that were made elsewhere."""

import csv
import json
import statistics

import polars as pl
import pytest
from sklearn.metrics import recall_score

from lidbench.bench.cli.leaderboard import show_site
from lidbench.leaderboard.comparison.board import load_board
from lidbench.leaderboard.comparison.overall import overall
from lidbench.leaderboard.record.storage import read_scores
from lidbench.leaderboard.record.summary import summarise_split
from lidbench.leaderboard.site import build
from lidbench.leaderboard.site.charts import benchmark_charts
from lidbench.leaderboard.site.corpora import corpora_table
from lidbench.tasks.metrics.scores import Scores

from .synthetic import ABSENT, CLASSIFIER, IMPORTED, LANGUAGES, ZERO_SHOT, clip_table, make_run

SPLITS = {"test": clip_table(), "radio": clip_table(90, languages=LANGUAGES[:3], split="radio")}


@pytest.fixture
def site_of(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "_write_figures", lambda *_: [])
    return lambda: build.build_site([tmp_path / "runs"], tmp_path / "site")


@pytest.mark.parametrize("is_older", [False, True])
def test_the_figures_agree_with_scikit_learn(is_older, tmp_path):
    names = [f"metrics.{s}.{name}" for s in SPLITS for name in ("worst_recall", "recall_spread")]
    run_dir = make_run(tmp_path, splits=SPLITS, facts=dict.fromkeys(names * is_older, ABSENT))
    accuracies, recalls = [], {}
    for split in SPLITS:
        truth, given = read_scores(run_dir, split).select("language", "predicted")
        labels = sorted(set(truth))
        found = recall_score(truth, given, labels=labels, average=None)
        recalls[split] = dict(zip(labels, found, strict=True))
        accuracies.append((truth == given).mean())
    table = corpora_table(load_board([tmp_path]).benchmarks[0])
    (row,) = table["rows"]
    assert row["interval"][0] < row["mean"] == pytest.approx(statistics.mean(accuracies))
    worst = min((value, [name], s) for s, own in recalls.items() for name, value in own.items())
    assert (row["worst_recall"], row["worst_languages"], row["worst_split"]) == worst
    spread = statistics.mean(statistics.stdev(own.values()) for own in recalls.values())
    assert row["recall_spread"] == pytest.approx(spread)
    assert "test has 5 and radio has 3; 3 are in all" in table["notes"][1]


def test_a_mean_needs_every_common_set_and_takes_no_rare_one_or_condition(tmp_path, site_of):
    make_run(tmp_path / "runs", "a", {"test": 2, "radio": 2, "rare": 0, "test@1s": 0})
    make_run(tmp_path / "runs", "b", {"test": 1, "radio": 1})
    make_run(tmp_path / "runs", "c", {"test": 9})
    (table,) = json.loads((site_of().page.parent / "leaderboard.json").read_text())[
        "across_corpora"
    ]
    counted = {each["name"]: each["is_counted"] for each in table["sets"]}
    assert counted == {"test": True, "radio": True, "rare": False}
    with (tmp_path / "site" / "across-corpora.csv").open() as file:
        a, b, c = csv.DictReader(file)
    assert float(a["mean"]) == pytest.approx((float(a["test.value"]) + float(a["radio.value"])) / 2)
    assert (b["name"], c["name"], c["mean"], c["worst_recall"]) == ("b", "c", "", "")


def test_a_set_that_only_the_best_rows_have_still_gives_a_table(tmp_path):
    for name in "abcde":
        make_run(tmp_path, name, {"test": 2} | ({"radio": 1} if name in "ab" else {}))
    table = corpora_table(load_board([tmp_path]).benchmarks[0])
    assert sorted(row["name"] for row in table["rows"] if row["mean"]) == ["a", "b"]


def test_ready_made_rows_are_ranked_but_stand_for_no_front_end(tmp_path):
    for name, skill in ("fbank", 0.5), ("a", 2), ("b", 1.5):
        make_run(tmp_path, name, skill)
    before = overall(load_board([tmp_path]))
    make_run(tmp_path, "a", 4, head="zero-shot", facts=ZERO_SHOT)
    make_run(tmp_path, "c", 3, head="zero-shot", facts=ZERO_SHOT)
    make_run(tmp_path, "tool", 3.5, name="tool", facts=IMPORTED)
    board = load_board([tmp_path])
    (ranking,) = board.benchmarks[0].rankings
    assert (overall(board), ranking.entries[0].name, ranking.grid) == (
        before,
        "a head=zero-shot",
        [],
    )
    cost = next(benchmark_charts(board.benchmarks[0], board))
    labels = {series.label for series in cost.series}
    assert labels == {"fbank", "a", "b", "a head=zero-shot", "c head=zero-shot"}


def test_a_corpus_of_test_clips_alone_shows_its_ready_made_rows(tmp_path, site_of, capsys):
    empty = {f"data.splits.train.{name}": 0 for name in ("clips", "minutes", "speakers")}
    empty |= {"data.audit": {}, "data.splits.test.is_unaudited": True}
    lacking = {"classifier": CLASSIFIER | {"lacks": ["ita", "not tested"]}}
    make_run(tmp_path / "runs", "a", 3, head="zero-shot", facts=ZERO_SHOT | empty | lacking)
    make_run(tmp_path / "runs", "tool", 1, name="tool", facts=IMPORTED | empty)
    site = site_of()
    fields = ("name", "zero_shot", "imported", "lacks_languages", "seconds", "unaudited")
    assert [[row[field] for field in fields] for row in site.rows] == [
        ["a head=zero-shot", True, False, True, 20, True],
        ["tool", False, True, False, None, True],
    ]
    assert {line["name"]: line["value"] for line in site.baselines} == pytest.approx(
        {"chance": 0.2}
    )
    assert "Not audited" in site.page.read_text()
    pages = "".join(path.read_text() for path in (tmp_path / "site" / "rows").iterdir())
    assert "It cannot answer ita, whose clips count as errors" in pages
    assert "lidbench import PATH_1/" in pages and pages.count('id="training"') == 1
    show_site(site.document)
    assert "« Imported from another tool" in capsys.readouterr().out


def test_an_answer_outside_the_corpus_is_given_no_other_languages_confidence(tmp_path):
    table = read_scores(make_run(tmp_path, skill=1), "test")
    outside = table.with_columns(pl.col("predicted").replace("eng", "fin"))
    summary, _ = summarise_split(Scores(outside, LANGUAGES), ["accuracy"])
    answers = {mistake["predicted"] for mistake in summary["mistakes"]}
    assert answers and answers <= set(LANGUAGES)


def test_one_audit_speaks_for_all_rows_of_a_training_set(tmp_path):
    make_run(tmp_path, "a", facts={"data.splits.test.is_unaudited": True})
    make_run(tmp_path, "b")
    assert not load_board([tmp_path]).benchmarks[0].rankings[0].is_unaudited
