import pytest

from lidbench.leaderboard.site.build import build_site

from .synthetic import add_attribution, clip_table, make_run, scores_predicting

HOSTILE = ["</script><script>alert(1)</script>", "=cmd", "_&% $x$ 語"]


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
    others = [hostile / "published.html", min(hostile.glob("ranking-*.html"))]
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
