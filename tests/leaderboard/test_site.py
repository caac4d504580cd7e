import csv
import html
import json
import re
import shlex
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
import soundfile
from helpers import tone, write_audio

from lidbench import UserError
from lidbench.bench.cli.leaderboard import show_site
from lidbench.leaderboard.comparison.board import load_board
from lidbench.leaderboard.record import storage
from lidbench.leaderboard.site import build as site
from lidbench.leaderboard.site.build import build_site
from lidbench.leaderboard.site.charts import benchmark_charts
from lidbench.tasks import audio

from .synthetic import add_attribution, clip_table, make_run, scores_predicting
from .test_overall import ml_superb_runs


@pytest.fixture(scope="module")
def built(demo, tmp_path_factory):
    return build_site([demo], tmp_path_factory.mktemp("site")).page.parent


def files_of(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("[!.]*.*")}


def only_row_page(out):
    (page,) = (out / "rows").iterdir()
    return page.read_text()


def test_the_first_screen_says_who_wins(built):
    unseen, card = re.findall(r"<article.*?</article>", (built / "index.html").read_text(), re.S)
    assert "test_ood" in unseen
    leader, second = json.loads((built / "leaderboard.json").read_text())["rows"][:2]
    assert f">{leader['name']}<" in card
    assert f"{100 * second['gap_to_leader']:.1f} ±" in card
    assert "The gap is real" in card
    assert "Voices seen in training" in card


def test_a_gap_within_the_noise_is_not_called(tmp_path):
    make_run(tmp_path / "runs", "a", 2.0)
    make_run(tmp_path / "runs", "b", 2.05)
    page = build_site([tmp_path / "runs"], tmp_path / "site").page.read_text()
    assert "Too close to call" in page
    assert "The gap is real" not in page


def test_links_resolve_and_no_file_names_a_disk(built, demo):
    for path in files_of(built):
        text = path.read_text()
        assert "/home/" not in text and str(demo) not in text
        if path.suffix == ".svg":
            assert ElementTree.fromstring(text).tag.endswith("svg")
        for target, anchor in re.findall(r' href="([^":#]+)#?([^":]*)"', text):
            assert not anchor or f'id="{anchor}"' in (path.parent / target).read_text()
            assert (path.parent / target).is_file()


def test_caveats_are_shown_and_published_figures_kept_apart(built):
    page = (built / "index.html").read_text()
    for text in ("these voices only", "12 left out: longer than 20 s", "Dev was carved from train"):
        assert text in page
    assert "983.5" in (built / "published.html").read_text()
    assert "MMS-1B" not in page + (built / "leaderboard.csv").read_text()


def test_every_chart_appears_once_its_runs_exist(tmp_path):
    splits = {"test": clip_table(), "test_ood": clip_table(split="ood")}
    for name, with_linear, with_ecapa in (("a", 3, 1), ("b", 1, 3)):
        run_dir = make_run(tmp_path / "runs", name, with_linear, splits=splits)
        add_attribution(run_dir, states=13, peak=4)
        make_run(tmp_path / "runs", name, with_ecapa, splits=splits, head="ecapa")
        facts = {"data.splits.train.fingerprint": "small", "data.splits.train.minutes": 5}
        make_run(tmp_path / "runs", name, facts=facts)
    page = build_site([tmp_path / "runs"], tmp_path / "site").page.read_text()
    charts = re.findall(r'href="figures/lid-\w+-([a-z]+)', page)
    assert charts == ["cost", "size", "domains", "heads", "layers", "scale"]
    assert "1 of 1 pair of front-ends change places" in page


def test_one_failing_accent_shows_under_a_high_mean(tmp_path):
    accent = np.where(np.arange(600) % 31 == 0, "indian", "other")
    clips = clip_table(600, accent=accent, snr=[f"{n / 7:.2f}" for n in range(600)])
    predicted = np.where(accent == "indian", np.roll(clips["language"], 1), clips["language"])
    scores = {"test": scores_predicting(predicted)}
    make_run(tmp_path / "runs", splits={"test": clips}, scores=scores)
    assert build_site([tmp_path / "runs"], tmp_path / "site").rows[0]["value"] > 0.96
    page = only_row_page(tmp_path / "site")
    assert "accent indian: 0.0% of 20 clips." in page
    assert all(f"By {column}" in page for column in ("clip length", "speaker", "snr"))


def test_the_command_holds_the_chosen_config_as_text(tmp_path):
    train = {"lr": 0.003, "sizes": [1, 2], "minutes": None}
    make_run(tmp_path / "runs", "it's $(x)", train=train, layer_norm=True)
    build_site([tmp_path / "runs"], tmp_path / "site")
    command = re.search("<code>(.*)</code>", only_row_page(tmp_path / "site"), re.DOTALL)[1]
    assert shlex.split(html.unescape(command).replace("\\\n", "")) == [
        "lidbench", "run", "task=lid", "data=PATH_1/manifest.csv", "upstream=it's $(x)",
        "head=linear", "seed=1", "train.lr=0.003",
        "train.sizes=[1,2]", "layer_norm=true",
    ]  # fmt: skip


def test_names_stay_text_in_the_exports(tmp_path):
    for skill, name in enumerate(["a_&%|b", "=cmd", "</script>"]):
        make_run(tmp_path / "runs", name, 1.0 + skill)
    out = build_site([tmp_path / "runs"], tmp_path / "site").page.parent
    with (out / "leaderboard.csv").open(newline="") as file:
        assert [row["name"] for row in csv.DictReader(file)] == ["</script>", "'=cmd", "a_&%|b"]
    latex, markdown = ((out / f"leaderboard.{kind}").read_text() for kind in ("tex", "md"))
    assert r"& a\_\&\%\textbar{}b &" in latex and r"\textless{}/script\textgreater{}" in latex
    assert r"| a\_\&%\|b |" in markdown and r"\</script\>" in markdown


def test_a_rebuild_reads_no_scores_and_keeps_other_rows_pages(tmp_path, monkeypatch):
    runs, out = tmp_path / "runs", tmp_path / "site"
    first = make_run(runs, "a")
    build_site([runs], out)
    (page,), before = (out / "rows").iterdir(), files_of(out)
    make_run(runs, "b", 4)
    monkeypatch.delattr(storage, "read_scores")
    assert len(build_site([runs], out).rows) == 2
    assert files_of(out)[page] == before[page]
    add_attribution(first, states=5, peak=2)
    build_site([runs], out)
    assert "Completeness error" in page.read_text()


def test_only_files_that_lidbench_wrote_are_replaced_or_deleted(tmp_path):
    runs, out = tmp_path / "runs", tmp_path / "site"
    make_run(runs, "a")
    gone = make_run(runs, "b")
    (out / "rows").mkdir(parents=True)
    for name in ("index.html", "rows/mine.html"):
        (out / name).write_text("mine")
    with pytest.raises(UserError, match=r"index\.html was not written by this version"):
        build_site([runs], out)
    assert [path.read_text() for path in files_of(out)] == ["mine", "mine"]
    (out / "index.html").unlink()
    build_site([runs], out)
    shutil.rmtree(gone)
    build_site([runs], out)
    assert len(list((out / "rows").iterdir())) == 2
    assert (out / "rows" / "mine.html").read_text() == "mine"


def test_an_interrupted_build_is_finished_by_the_next(tmp_path, monkeypatch):
    make_run(tmp_path / "runs")
    with monkeypatch.context() as patch, pytest.raises(NameError):
        patch.delattr(site, "_write_figures")
        build_site([tmp_path / "runs"], tmp_path / "site")
    assert build_site([tmp_path / "runs"], tmp_path / "site").page.is_file()


def test_audio_is_published_only_on_request_and_only_if_it_was_scored(tmp_path):
    paths = [str(write_audio(tmp_path / f"{n}.wav", tone(300, 1, seed=n))) for n in range(3)]
    clips = clip_table(3, path=paths, content=[audio.inspect(path).content for path in paths])
    scores = {"test": scores_predicting(["spa"] * 3)}
    make_run(tmp_path / "runs", splits={"test": clips}, scores=scores)
    write_audio(tmp_path / "0.wav", tone(900, 1))
    out = tmp_path / "site"
    build_site([tmp_path / "runs"], out, embed_audio=True)
    assert only_row_page(out).count("<audio") == 2
    assert [len(soundfile.read(path)[0]) for path in (out / "audio").iterdir()] == [8000, 8000]
    build_site([tmp_path / "runs"], out)
    assert "<audio" not in only_row_page(out)
    assert not list((out / "audio").iterdir())


def test_a_large_board_moves_its_tasks_to_their_own_pages(tmp_path, monkeypatch):
    for number in range(7):
        make_run(tmp_path / "runs", f"model-{number}")
    monkeypatch.setattr(site, "_INDEX_BUDGET_BYTES", 10_000)
    index = build_site([tmp_path / "runs"], tmp_path / "site").page.read_text()
    (task_page,) = (tmp_path / "site").glob("task-*.html")
    assert f'href="{task_page.name}"' in index
    assert [text.count('<td class="rank"') for text in (index, task_page.read_text())] == [5, 7]
    assert "the first 5 of 7 rows" in index and 'data-first="' not in index
    assert re.findall(r"<article.*?</article>", index, re.S)[0] in task_page.read_text()
    assert 'href="leaderboard.csv"' in task_page.read_text()


def test_the_ml_superb_table_is_linked_to_and_links_its_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(site, "_write_figures", lambda *_: [])
    ml_superb_runs(tmp_path / "runs", {"own": 0.2})
    page = build_site([tmp_path / "runs"], tmp_path / "site").page.read_text()
    before, _, table = page.partition('id="ml-superb-suite-1"')
    assert 'href="#ml-superb-suite-1"' in before
    links = re.findall(r'href="(rows/[^"]+)">([^<]+)', table.partition("</table>")[0])
    assert [task for _, task in links] == ["asr", "lid", "asr-lid"]
    for target, task in links:
        assert f"ml-superb-{task}-10min" in (tmp_path / "site" / target).read_text()


def test_the_terminal_shows_new_voices_first(demo, built, capsys):
    show_site(build_site([demo], built).document)
    titles = re.findall(r"(?m)^lid on prompts: (test.*)", capsys.readouterr().out)
    assert [title.strip() for title in titles] == ["test_ood", "test (voices seen in training)"]


def test_a_metric_without_clip_values_or_a_split_without_trained_languages(tmp_path):
    splits = {"test": clip_table(), "unknown": clip_table(20, languages=["yor"], split="u")}
    for name, skill in (("good", 3), ("poor", 1)):
        facts = {"task.metrics": {"eer": "lower"}}
        make_run(tmp_path / "runs", name, skill, splits=splits, facts=facts)
    made = build_site([tmp_path / "runs"], tmp_path / "site")
    assert [(row["name"], row["low"]) for row in made.rows] == [("good", None), ("poor", None)]
    assert "no interval or test" in made.page.read_text()


def test_building_imports_no_torch(demo, built):
    script = (
        "import sys; from pathlib import Path; from lidbench.leaderboard.site import build_site;"
        "build_site([Path(sys.argv[1])], Path(sys.argv[2])); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, demo, built]).strip() == b"False"


def test_a_scale_curve_keeps_one_head(tmp_path):
    small = {"data.splits.train.fingerprint": "small", "data.splits.train.minutes": 5}
    make_run(tmp_path, "a", 1.0, facts=small)
    make_run(tmp_path, "a", 1.5)
    make_run(tmp_path, "a", 9.0, head="ecapa")
    board = load_board([tmp_path])
    (curve,) = list(benchmark_charts(board.benchmarks[0], board))[-1].series
    assert len(curve.points) == 2
    assert curve.points[0].value < curve.points[1].value < 90


def test_an_exact_tie_headlines_no_one(tmp_path):
    for name in ("a", "b"):
        make_run(tmp_path / "runs", name, 20.0)
    page = build_site([tmp_path / "runs"], tmp_path / "site").page.read_text()
    assert "<h2>A tie of 2</h2>" in page
