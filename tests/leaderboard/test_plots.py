"""Figures name what they draw, keep their labels whole and apart, and suit a paper."""

import json
import re
import statistics
from itertools import combinations
from xml.etree import ElementTree

import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

from lidbench import UserError
from lidbench.bench.api.paper import plot
from lidbench.bench.cli import main
from lidbench.leaderboard.comparison.board import load_board
from lidbench.leaderboard.site import drawing
from lidbench.leaderboard.site.charts import benchmark_charts, ranking_chart
from lidbench.leaderboard.site.drawn_plots import MAX_NAMED
from lidbench.leaderboard.site.shapes import Forest, HeatMap, Plot, Point, Series

from .synthetic import add_attribution, clip_table, make_run

LONG = "my-lab/multilingual-encoder-large-v2-pretrained-on-everything-that-we-had-checkpoint-{}0000"
SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder, splits = tmp_path_factory.mktemp("swept"), {"test": clip_table(100, 20)}
    return folder, {
        (name, layers, seed): make_run(
            folder, name, 1 + n / 2, splits=splits, layers=layers, seed=seed,
            facts={"cost.macs_per_second": 10.0 ** (8 + n)},
        )
        for name in ("模型", LONG.format(1))
        for n, layers in enumerate(("0", "6", "12", "weighted"))
        for seed in (1, 2)
    }  # fmt: skip


@pytest.fixture
def canvases(monkeypatch):
    """Those that have been saved."""
    found, saved = [], drawing._saved

    def save(canvas, *args, **keywords):
        content = saved(canvas, *args, **keywords)
        found.append((canvas, boxes_of(canvas)))
        return content

    monkeypatch.setattr(drawing, "_saved", save)
    return found


def boxes_of(canvas):
    """Of each text that is drawn."""
    drawn, draw = [], Text.draw
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            Text, "draw", lambda text, renderer: (drawn.append(text), draw(text, renderer))
        )
        canvas.figure.set_dpi(144)
        FigureCanvasAgg(canvas.figure).draw()
    return {t: t.get_window_extent().padded(-1) for t in drawn if t.get_text() and t.get_visible()}


def check_texts(canvas, boxes):
    page = canvas.figure.bbox
    assert [t for t, b in boxes.items() if not all(page.contains(*c) for c in b.corners())] == []
    assert [(a, b) for a, b in combinations(boxes, 2) if boxes[a].overlaps(boxes[b])] == []
    assert min(text.get_fontsize() for text in boxes) >= 8


def texts_of(svg, tag="text"):
    return [element.text for element in ElementTree.fromstring(svg).iter(SVG + tag)]


@pytest.mark.filterwarnings("error")  # as of a missing glyph, or a layout that fails
@pytest.mark.parametrize(
    ("x", "width", "width_pt"),
    [("layers", "column", 218), ("upstream", "7cm", 198.4), ("cost", "wide", 453)],
)
def test_a_pdf_has_its_width_embedded_type_and_whole_labels(
    swept, canvases, tmp_path, x, width, width_pt
):
    plot(swept[0], x=x, width=width, out=tmp_path / "f.pdf")
    pdf = (tmp_path / "f.pdf").read_bytes()
    assert float(re.search(rb"/MediaBox \[ 0 0 (\S+)", pdf)[1]) == pytest.approx(width_pt, abs=0.1)
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf
    check_texts(*canvases[0])


def test_a_line_is_the_seeds_mean_and_does_not_reach_a_word(swept, canvases, tmp_path, capsys):
    (folder, runs), out = swept, tmp_path / "f.png"
    options = ["--x", "layers", "--only", "upstream=模型", "--spread", "seeds", "--json"]
    with pytest.raises(SystemExit, match="0"):
        main(["plot", str(folder), "--out", str(out), *options])
    points = json.loads(capsys.readouterr().out)["points"]
    assert [(p["at"], p["x"]) for p in points] == [
        ("0", 0),
        ("6", 6),
        ("12", 12),
        ("weighted", None),
    ]
    results = [[runs["模型", p["at"], seed] / "result.json" for seed in (1, 2)] for p in points]
    scores = [
        [100 * json.loads(f.read_text())["metrics"]["test"]["accuracy"] for f in own]
        for own in results
    ]
    axes = canvases[0][0].axes
    line, word, ring = axes.lines
    assert ring.get_xydata().tolist() == word.get_xydata().tolist()
    assert [p["at"] for p in points if p["dev_choice"]] == ["weighted"]
    assert [*line.get_ydata(), *word.get_ydata()] == pytest.approx(
        list(map(statistics.mean, scores))
    )
    band = axes.collections[0].get_paths()[0].vertices
    ends = band[band[:, 0] == 0, 1]
    assert ends.max() - ends.min() == pytest.approx(2 * statistics.stdev(scores[0]))
    assert word.get_linestyle() == "None" and out.read_bytes().startswith(b"\x89PNG")


def test_a_legend_entry_and_an_axis_are_renamed(swept, tmp_path):
    names = {"模型": "Ours", "layers": "Layer", "weighted": "all"}
    plot(swept[0], x="layers", names=names, out=tmp_path / "f.svg")
    assert set(names.values()) <= set(texts_of((tmp_path / "f.svg").read_text()))
    with pytest.raises(UserError, match="Cannot rename 'theirs'"):
        plot(swept[0], x="layers", names={"theirs": "Ours"}, out=tmp_path / "g.svg")
    assert not (tmp_path / "g.svg").exists()


def test_size_is_the_tables_and_a_count_that_no_run_has_is_refused(swept, tmp_path):
    made = plot(swept[0], x="size", out=tmp_path / "f.svg")
    assert {point["x"] for point in made["points"]} == {94_371_712}
    assert "the whole upstream stands in for 8 rows" in made["caption"]
    make_run(tmp_path)
    with pytest.raises(UserError, match="recorded its cost"):
        plot(tmp_path, x="cost", out=tmp_path / "f.pdf")


def test_every_point_names_its_row_and_no_two_in_the_legend_look_alike(canvases):
    names = [LONG.format(n) for n in range(MAX_NAMED + 2)]
    series = [Series(name, [1, None][n % 2], [Point(n, n, n, n)]) for n, name in enumerate(names)]
    svg = drawing.draw(Plot("cost", "", "", "x", "y", [(0, "0"), (9, "9")], series, False))
    canvas, boxes = canvases[0]
    looks = {(line.get_marker(), line.get_fillstyle()) for line in canvas.axes.lines[:MAX_NAMED]}
    assert len(looks) == MAX_NAMED and set(texts_of(svg, "title")) == set(names)
    assert "2 more, not named here" in texts_of(svg)
    assert all(f"-{n}0000" in "".join(texts_of(svg)) for n in range(MAX_NAMED))
    check_texts(canvas, boxes)


def test_five_splits_have_labels_of_their_own_and_a_true_title(tmp_path, canvases):
    names = "test", "test_radio_broadcasts", "test_telephone", "test_youtube", "test_ood"
    splits = {name: clip_table(50, 10, split=name) for name in names}
    for name in "ab":
        make_run(
            tmp_path, name, splits=splits, facts={"data.splits.test.speakers_seen_in_train": 9}
        )
    board = load_board([tmp_path])
    chart = next(c for c in benchmark_charts(board.benchmarks[0], board) if c.name == "domains")
    assert "domain" not in chart.title
    assert set(names) <= set(" ".join(texts_of(drawing.draw(chart))).split())
    check_texts(*canvases[0])


@pytest.mark.parametrize(("states", "width_px"), [(13, 358), (25, 576)])
def test_a_heat_map_needs_no_shrinking_and_tells_its_rows_apart(canvases, states, width_px):
    rows = [(f"{LONG * 2} {n}", [*range(states)], [-0.11] * states) for n in (81, 82)]
    svg = drawing.draw(HeatMap("layers", "", "", rows))
    assert float(re.search(r'width="([\d.]+)pt', svg)[1]) * 4 / 3 <= width_px
    assert all(any(text.endswith(end) for text in texts_of(svg)) for end in ("81", "82"))
    assert texts_of(svg).count("−11") == 2 * states


def test_a_figure_holds_every_row_or_says_that_it_does_not(tmp_path, monkeypatch, canvases):
    for name in "abc":
        add_attribution(make_run(tmp_path, name), 3, 1)
    monkeypatch.setattr("lidbench.leaderboard.site.heat_maps.MAX_ROWS", 2)
    monkeypatch.setattr("lidbench.leaderboard.site.charts.MAX_FOREST_ROWS", 2)
    board = load_board([tmp_path])
    benchmark = board.benchmarks[0]
    heat_map = next(c for c in benchmark_charts(benchmark, board) if c.name == "layers")
    for chart in heat_map, ranking_chart(benchmark, benchmark.rankings[0]):
        assert "The best 2 of 3 rows." in texts_of(drawing.draw(chart))
    rows = [(LONG.format(n), Point(0, n, n, n)) for n in range(48)]
    whole = "".join(
        texts_of(drawing.draw(Forest("", LONG, "", "Accuracy", rows, [("chance", 20)])))
    )
    assert all(f"-{n}0000" in whole for n in range(48))
    for canvas, boxes in canvases:
        check_texts(canvas, boxes)
