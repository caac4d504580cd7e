"""The page that compares two rows, held to `lidbench compare`."""

import html
import json
import re
import shlex
from itertools import combinations

import polars as pl
import pytest

from lidbench.leaderboard.comparison.compare import compare
from lidbench.leaderboard.record import storage
from lidbench.leaderboard.site import build, pairs

from .synthetic import clip_table, make_run

SKILLS = {"poor": 0.8, "it's fair": 1.6, "good": 1.9, "also-good": 1.95, "best": 2.4}
CARDS = "#pair .verdict"


def pair_pages(runs, out):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "_write_figures", lambda *_: [])
        patch.setattr(build, "write_row_pages", lambda *_: None)
        build.build_site([runs], out)
    return {path.name.split("-")[1]: path for path in out.glob("compare-*.html")}


def figures_of(path):
    return json.loads(html.unescape(re.search("data-figures='(.*?)'", path.read_text())[1]))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    splits = {"test": clip_table(), "few": clip_table(60, 3, split="few")}
    for name, skill in SKILLS.items():
        for seed in (1, 2) if "good" in name else (1,):
            make_run(folder, name, skill, splits=splits, seed=seed)
    return folder


@pytest.fixture(scope="module")
def pages(runs, tmp_path_factory):
    return pair_pages(runs, tmp_path_factory.mktemp("site"))


def numbers(text):
    return [float(each) for each in re.findall(r"-?\d+\.\d+", text.replace("−", "-"))]


def test_every_pair_has_the_figures_of_the_command(runs, pages):
    figures, verdicts = figures_of(pages["test"]), set()
    for (a, first), (b, second) in combinations(enumerate(figures["rows"]), 2):
        told = compare(f"{runs}/{first['name']}", f"{runs}/{second['name']}")["test"]
        *shown, p, verdict = figures["pairs"][a][b - a - 1].split("|")
        expected = [100 * each for each in (told["difference"], *told["interval"])]
        assert numbers(" ".join(shown)) == pytest.approx(expected, abs=0.0501)
        assert numbers(p)[0] == pytest.approx(max(told["p"], 0.001), abs=0.005)
        assert (verdict != "0") == (told["p"] < 0.05)
        verdicts.add(verdict)
    assert verdicts == {"0", "1", "2"}


def test_any_two_rows_are_compared_from_disk(page, runs, pages):
    page.resize(390)
    page.open(pages["test"].with_name("index.html"))
    page.follow("a", "Compare two rows")
    page.choose("label:first-child select", "poor")
    page.choose("label:last-child select", "it's fair")
    page.until("document.querySelector('#pair h2').innerText === args[0]", "it's fair")
    _, _, *names = shlex.split(page.texts("pre")[0])
    assert names == ["it's fair", "poor"]
    told = compare(*(f"{runs}/{name}" for name in names))["test"]
    expected = [100 * each for each in (told["difference"], *told["interval"])]
    difference, _, *interval = numbers(page.texts(CARDS)[2])
    assert [difference, *interval] == pytest.approx(expected, abs=0.0501)
    assert page.texts("#pair h2")[2] == "A is better: the gap is real"
    assert not page.scrolls_sideways

    recalls = {name: recall_from_scores(runs, name) for name in names}
    lines = [line.split() for line in page.texts("#languages tbody tr")]
    shown = [numbers(line[-1])[0] for line in lines]
    gaps = [100 * (recalls[names[0]][line[0]] - recalls[names[1]][line[0]]) for line in lines]
    assert len(shown) == 5 and shown == pytest.approx(gaps, abs=0.051)
    assert shown == sorted(shown, key=abs, reverse=True)

    before = page.texts(CARDS)
    page.follow("header a", "Published")
    page.back()
    assert page.texts(CARDS) == before
    page.choose("label:last-child select", "poor")
    page.until("document.getElementById('pair').hidden")
    assert page.texts(".warning") == ["Choose two different rows."]


def recall_from_scores(runs, name):
    folder = next(f for f in runs.iterdir() if storage.read_result(f)["upstream"]["name"] == name)
    is_right = (pl.col("language") == pl.col("predicted")).mean().alias("recall")
    return dict(storage.read_scores(folder, "test").group_by("language").agg(is_right).rows())


def test_too_few_voices_give_no_verdict(page, pages):
    page.open(pages["few"])
    assert page.texts("#pair h2")[2] == "Too few voices to tell"


def test_a_long_ranking_states_its_limit_and_a_new_run_renews_the_page(tmp_path, monkeypatch):
    monkeypatch.setattr(pairs, "MAX_PAIRED_ROWS", 2)
    for name, skill in (("a", 1), ("b", 2)):
        make_run(tmp_path / "runs", name, skill)
    assert "are listed" not in pair_pages(tmp_path / "runs", tmp_path)["test"].read_text()
    make_run(tmp_path / "runs", "c", 3)
    path = pair_pages(tmp_path / "runs", tmp_path)["test"]
    assert "The first 2 of the ranking's 3 rows are listed" in path.read_text()
    assert [row["name"] for row in figures_of(path)["rows"]] == ["c", "b"]
    assert list(map(len, figures_of(path)["pairs"])) == [1, 0]


def test_the_command_finds_a_system_that_was_trained_on_two_corpora(tmp_path):
    radio = {"data.name": "radio", "data.splits.train.fingerprint": "r"}
    for name, facts in ("a", {}), ("b", {}), ("a", radio):
        make_run(tmp_path / "runs", name, facts=facts)
    rows = figures_of(pair_pages(tmp_path / "runs", tmp_path)["test"])["rows"]
    told = compare(*(f"{tmp_path}/runs/{shlex.split(row['quoted'])[0]}" for row in rows))["test"]
    assert [f"{100 * told[side]:.1f}" for side in "ab"] == [row["value"] for row in rows]


def test_a_metric_with_no_test_has_no_comparison(tmp_path):
    for name in ("a", "b"):
        make_run(tmp_path / "runs", name, facts={"task.metrics": {"eer": "lower"}})
    assert not pair_pages(tmp_path / "runs", tmp_path)
    assert "Compare two rows" not in (tmp_path / "index.html").read_text()
