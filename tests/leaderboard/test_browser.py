import shutil
import subprocess
from itertools import product

import pytest

from lidbench.leaderboard.site import build
from lidbench.leaderboard.site.build import build_site

from .synthetic import add_attribution, clip_table, make_run, scores_predicting

HOSTILE = ["</script><script>alert(1)</script>", "=cmd", "_&% $x$ 語"]
LONG = "my_lab_wav2vec2_conformer_large_multilingual_checkpoint_"
UPSTREAMS = ["fbank", "whisper-base", "whisper-base-trim", f"{LONG}10000", f"{LONG}20000"]
SETTINGS = [{}, {"head": "lda"}, {"layers": "last"}, {"head": "ecapa", "tuning": "lora"}]
CUT = """[...document.querySelectorAll("table.ranking")].filter(table =>
  table.parentElement.scrollWidth > table.parentElement.clientWidth
  || [...table.querySelectorAll("td")].some(cell => cell.scrollWidth > cell.clientWidth + 1
    && !cell.matches(".plot"))).length"""


@pytest.fixture(scope="module")
def index(demo, tmp_path_factory):
    return build_site([demo], tmp_path_factory.mktemp("site")).page


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    runs, languages = tmp_path_factory.mktemp("runs"), ["<b>", "=x", "a&b"]
    for skill, name in zip((4, 2, 1), HOSTILE, strict=True):
        facts = {"data.name": HOSTILE[0], "data.notes": HOSTILE}
        skills = {"test": skill, "other": 1, **{f"test@{n}s": 5 - skill for n in range(1, 7)}}
        run_dir = make_run(runs, name, skills, languages=languages, facts=facts)
        add_attribution(run_dir, 25, 9, languages)
    return build_site([runs], tmp_path_factory.mktemp("site")).page.parent


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """Twenty rows with long names and many columns; of the charts, only the heat map."""
    runs, charts = tmp_path_factory.mktemp("runs"), build.charts.benchmark_charts
    metrics = dict.fromkeys(("accuracy", "macro_f1", "uar"), "higher") | {"cavg": "lower"}
    for n, (upstream, settings) in enumerate(product(UPSTREAMS, SETTINGS)):
        facts = {
            "task.metrics": metrics,
            "cost.macs_per_second": 7e9,
            "cost.seconds": 1 + n * 7 % 20,
        }
        facts["upstream.licence"] = "MIT" if "whisper" in upstream else "Apache-2.0"
        run_dir = make_run(runs, upstream, 1 + n / 10, facts=facts, **settings)
    add_attribution(run_dir, 25, 9)
    with pytest.MonkeyPatch.context() as patch:
        only = lambda *of: [chart for chart in charts(*of) if chart.name == "layers"]  # noqa: E731
        patch.setattr(build.charts, "benchmark_charts", only)
        return build_site([runs], tmp_path_factory.mktemp("site")).page


def column(page, heading):
    """The cells that are shown under a heading of the first table."""
    return page.run(
        """(table => {
          const at = [...table.rows[0].cells].findIndex(cell => cell.textContent === args[0]);
          const shown = [...table.tBodies[0].rows].filter(row => row.checkVisibility());
          return shown.map(row => row.cells[at].textContent.trim());
        })(document.querySelector("table.ranking"))""",
        heading,
    )


def sort_by(page, heading):
    page.press("table.ranking thead button", heading)


def test_sort_filter_and_open_a_row(page, index):
    page.open(index)
    sort_by(page, "Params")
    assert column(page, "Params") == ["0", "8.21M", "20.6M", "94.4M"]
    sort_by(page, "Params")
    assert column(page, "Params") == ["94.4M", "20.6M", "8.21M", "0"]
    page.fill("input", "WHISPER apache")
    assert column(page, "System") == ["whisper-base", "whisper-tiny"]
    page.follow("table.ranking a", "whisper-tiny")
    assert page.texts("h1") == ["whisper-tiny"]
    assert {"Confusion matrix", "By language", "Loss by epoch"} <= set(page.texts("h3"))
    assert "lidbench run" in page.texts("pre")[0]


def test_back_restores_the_view(page, crowded):
    page.open(crowded)
    sort_by(page, "Time")
    sort_by(page, "Time")
    page.click(".more", "Show all 20")
    for query, count in (("", 20), ("whisper", 8)):
        page.fill("input", query)
        page.click("header a", "Method")  # a new history entry, on the same page
        before = column(page, "System")
        assert len(before) == count
        page.run("document.querySelector('tbody tr:not([hidden]) a').scrollIntoView()")
        scrolled = page.run("scrollY")
        page.follow("table.ranking tbody a")
        page.back()
        page.until("Math.abs(scrollY - args[0]) < 2", scrolled)
        # Some browsers keep the whole page for Back, and others load it again.
        for _ in ("as Back left it", "loaded again"):
            assert column(page, "System") == before
            assert page.run("document.querySelector('input').value") == query
            page.reload()


def test_the_filter_takes_several_values_and_defaults(page, crowded):
    def rows(upstreams, settings):
        return {
            " ".join([UPSTREAMS[u], *(f"{key}={value}" for key, value in SETTINGS[s].items())])
            for u, s in product(upstreams, settings)
        }

    page.open(crowded)
    page.click(".more", "Show all")
    every = range(4)
    for query, expected in {
        "fbank whisper-base": rows([0, 1, 2], every),
        "whisper-base, whisper-base-trim": rows([1, 2], every),
        "whisper trim": rows([2], every),
        "weighted": rows(range(5), [0, 1, 3]),
        "linear": rows(range(5), [0, 2]),
        "frozen": rows(range(5), [0, 1, 2]),
        "fbank 20000 lda head=linear weighted": rows([0, 4], [0, 1]),
        "fbank MIT": set(),
        "fbank nothing": set(),
    }.items():
        page.fill("input", query)
        assert set(column(page, "System")) == expected, query
    assert page.texts("[role=status]") == ["0 of 20 rows match “fbank nothing”."]


def test_the_button_stays_in_view_after_show_fewer(page, crowded):
    page.resize(390)
    page.open(crowded)
    page.run("document.body.style.overflowAnchor = 'none'")  # as in Safari
    page.press(".more", "Show all")
    page.run("document.activeElement.scrollIntoView()")
    page.press(".more", "Show fewer")
    assert page.run("document.activeElement.textContent") == "Show all 20"
    assert 0 < page.run("document.activeElement.getBoundingClientRect().top / innerHeight") < 1


def test_long_names_cut_nothing_on_a_phone_or_a_laptop(page, crowded):
    for width in (1200, 390):
        page.resize(width)
        page.open(crowded)
        assert not page.scrolls_sideways and not page.run(CUT)
    digits = (
        "[...document.querySelectorAll('.wide text')].map(t => t.getBoundingClientRect().height)"
    )
    assert min(page.run(digits)) > 10
    label = "getComputedStyle(document.querySelector('.ranking td.lead'), '::before').content"
    assert page.run(label) in ('"Accuracy (%)"', "attr(data-label)")
    page.click("summary", "What the columns mean")
    meanings = dict(zip(page.texts(".meanings dt"), page.texts(".meanings dd"), strict=True))
    assert "Recall" in meanings["UAR (%)"] and "Lower is better" in meanings["Cavg"]


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="pdftotext is not on the PATH")
def test_paper_gets_every_row_and_column(page, crowded):
    page.open(crowded)
    text = subprocess.check_output(["pdftotext", "-layout", "-", "-"], input=page.pdf()).decode()
    assert (text.count("MIT"), text.count("Apache")) == (8, 12)


def test_published_amounts_sort_by_size(page, index):
    page.open(index.with_name("published.html"))
    page.press("[aria-label$='(Table 4)'] button", "Training data")
    amounts = page.run(
        "[...document.querySelectorAll(args[0])].map(cell => cell.textContent)",
        "[aria-label$='(Table 4)'] td:nth-child(2)",
    )
    assert amounts[::2] == ["5 h", "50 h", "3,209 h"]


def test_each_metric_is_under_its_heading_and_sorts_best_first(page, tmp_path):
    clips = clip_table(10, language=["eng"] * 8 + ["fra"] * 2)
    metrics = {"accuracy": "higher", "macro_f1": "higher", "uar": "higher", "cavg": "lower"}
    for name, predicted in (("lazy", ["eng"] * 10), ("keen", ["eng"] * 5 + ["fra"] * 5)):
        scores = {"test": scores_predicting(predicted)}
        facts = {"task.metrics": metrics}
        make_run(tmp_path / "runs", name, splits={"test": clips}, scores=scores, facts=facts)
    page.open(build_site([tmp_path / "runs"], tmp_path / "site").page)
    assert column(page, "Accuracy (%)") == ["80.0", "70.0"]
    assert column(page, "Macro F1 (%)") == ["44.4", "67.0"]  # (16/18 + 0)/2, (10/13 + 4/7)/2
    assert column(page, "UAR (%)") == ["50.0", "81.2"]  # (1 + 0)/2, (5/8 + 1)/2
    assert column(page, "Cavg") == ["0.500", "0.188"]
    for heading, best in (("Cavg", "keen"), ("Accuracy", "lazy"), ("Macro F1", "keen")):
        sort_by(page, heading)
        assert column(page, "System")[0] == best


def test_names_stay_text_and_fit_a_phone(page, hostile):
    others = [
        hostile / "published.html",
        *(min(hostile.glob(f"{kind}-*")) for kind in ("compare", "ranking")),
    ]
    page.resize(360)
    for path in [*(hostile / "rows").iterdir(), *others, hostile / "index.html"]:
        page.open(path)
        assert page.run("document.scripts.length") == 1
        assert not page.scrolls_sideways
    assert column(page, "System") == HOSTILE
    assert set(HOSTILE[1:]) <= set(page.texts("svg text"))


def test_the_theme_follows_the_system_and_the_switch(page, index):
    page.prefer_dark()
    page.open(index)
    background = "getComputedStyle(document.body).backgroundColor"
    assert page.run(background) == "rgb(18, 21, 26)"
    page.click("#theme")
    assert page.run(background) == "rgb(255, 255, 255)"
