import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import soundfile
from helpers import write_audio

from lidbench.leaderboard.comparison.board import load_board
from lidbench.leaderboard.record import layout, storage
from lidbench.leaderboard.record.summary import summarise_split
from lidbench.leaderboard.site.commands import command
from lidbench.leaderboard.site.output import site_folder
from lidbench.leaderboard.site.row_pages import write_row_pages
from lidbench.tasks import DEMO_MANIFEST, audio
from lidbench.tasks.metrics import compute_metrics
from lidbench.tasks.metrics.error_rates import error_columns
from lidbench.tasks.metrics.scores import Scores
from lidbench.tasks.protocol.transcripts import Target

from .synthetic import (
    FITTED,
    IMPORTED,
    LANGUAGES,
    ZERO_SHOT,
    add_attribution,
    clip_table,
    make_run,
    scores_predicting,
)

FIXTURES = Path(__file__).parents[1] / "fixtures"
LONG_COLUMN = "the_microphone_as_noted_by_the_field_team_in_2019_"
LONG_NAMES = [f"Southwestern Tlaxiaco Highland Mixtec {n:02}" for n in range(99)] + ["other"]
ARABIC = "العربية"
ODD_NAMES = ["/Xam", "//Ani", ARABIC, "other"]
# Of the 10 letters of each reference, so many are written wrong.
WRONG_LETTERS = {"eng": 0, "fra": 1, "ita": 1, "rus": 2, "spa": 9}


def pages_of(runs, out, embed_audio=False):
    """By the title of each row. The rest of the site is not drawn."""
    board = load_board(runs)
    assert not board.skipped
    with site_folder(out) as folder:
        for benchmark in board.benchmarks:
            write_row_pages(folder, benchmark, embed_audio)
    rows = [row for benchmark in board.benchmarks for row in benchmark.rows]
    return {row.name.title: out / "rows" / f"{row.id}.html" for row in rows}


def answering(folder, name, clips, predicted, languages=LANGUAGES, **more):
    scores = {"test": scores_predicting(predicted, languages)}
    return make_run(
        folder, name, splits={"test": clips}, scores=scores, languages=languages, **more
    )


def rescore(run_dir, table, metrics=None):
    result = storage.read_result(run_dir)
    result["task"]["metrics"] = metrics or result["task"]["metrics"]
    result["metrics"] = {"test": compute_metrics(table, LANGUAGES)}
    storage.write_run(run_dir, result, {"test": table})


def ctc_run(folder, name, metrics, has_tag):
    """The joint task's head takes Russian for English."""
    facts = {"training.averaged_epochs": [9, 11, 12]}
    run_dir = make_run(folder, name, task=name, head="ctc", facts=facts)
    table = storage.read_scores(run_dir, "test").drop("^logp_.*$", "predicted")
    reference = pl.Series(["ABCDEFGHIJ"] * len(table))
    written = pl.Series(
        ["Z" * n + "ABCDEFGHIJ"[n:] for n in map(WRONG_LETTERS.get, table["language"])]
    )
    output = written
    if has_tag:
        table = table.with_columns(predicted=pl.col("language").replace("rus", "eng"))
        output = "[" + table["predicted"] + "] " + written
    texts = {"text": reference, "reference": reference, "hypothesis": written, "output": output}
    errors = error_columns(Target(has_tag, has_text=True), reference, output)
    rescore(run_dir, table.with_columns(**texts, **errors, loss=1.0, too_long=False), metrics)
    add_attribution(run_dir, 3, 1)


def with_classifier_state(run_dir):
    add_attribution(run_dir, 3, 1)
    path = run_dir / layout.ATTRIBUTION_FILE
    own = {"classifier_states": [2], "weights": [], "integrated_gradients": None}
    path.write_text(json.dumps(json.loads(path.read_text()) | own | {"by_language": {}}))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    runs, clips = tmp_path_factory.mktemp("runs"), clip_table()
    # French and Italian go to Russian nine times in ten, and one speaker has one clip, a wrong one.
    is_lost = clips["language"].is_in(["fra", "ita"]).to_numpy() & (np.arange(300) < 270)
    predicted = np.where(is_lost, "rus", clips["language"])
    predicted[0] = "spa"
    lonely = clips.with_columns(mood=pl.Series(["rare"] + ["usual"] * 299))
    add_attribution(answering(runs, "trained", lonely, predicted), states=1, peak=0)
    make_run(runs, "tuned", tuning="full", facts={"training.best_epoch": 0})
    with_classifier_state(make_run(runs, "best", head="codebook", facts=FITTED, train={}))
    make_run(runs, "ready-made", head="zero-shot", facts=ZERO_SHOT, train={})
    facts = IMPORTED | {"config.imported": "answers.csv", "system.settings.name": "tool"}
    decisions = make_run(runs, None, facts=facts, train={})
    table = storage.read_scores(decisions, "test").drop("^logp_.*$")
    rescore(decisions, table.with_columns(pl.col("predicted").replace("spa", "glg")))
    ctc_run(runs, "asr", {"cer": "lower"}, has_tag=False)
    ctc_run(runs, "joint", {"cer": "lower", "accuracy": "higher"}, has_tag=True)
    ctc_run(runs, "second", {"language_cer": "lower", "language_accuracy": "higher"}, has_tag=True)

    many = clip_table(600, 100, LONG_NAMES, **{LONG_COLUMN: ["x" * 60, "y", "z"] * 200})
    wrong = np.where(np.arange(600) < 300, np.roll(many["language"], 37), many["language"])
    answering(runs, "many", many, wrong, LONG_NAMES, task="many")
    odd = clip_table(40, 4, ODD_NAMES)
    predicted = odd["language"].replace({ARABIC: "/Xam", "//Ani": ARABIC})
    answering(runs, "odd", odd, predicted, ODD_NAMES, task="odd")
    old = [FIXTURES / "format-1-kinds" / kind for kind in ("fitted", "lyrics")]
    return pages_of([runs, *old, FIXTURES / "format-1/fused"], tmp_path_factory.mktemp("site"))


def opened(page, path):
    page.open(path)
    return page.texts("main")[0]


def table(page, title):
    """Its headings and the rows that are shown."""
    return page.texts(f'[aria-label="{title}"] tr')


def test_a_trained_row_names_its_real_confusions_and_weak_languages(page, site):
    text = opened(page, site["trained"])
    assert table(page, "Commonest confusions")[1:] == [
        "fra rus 90.0 60",
        "ita rus 90.0 60",
        "eng spa 1.7 60",
    ]
    (weak,) = page.texts(".warning")
    assert weak.startswith("Weak spots. language fra: 10.0% of 60 clips; language ita: 10.0% of")
    assert "Trained parameters 3.86k" in text and "Loss by epoch" in text
    assert "Chosen on" not in text and "Attribution" not in text
    assert "the frozen system was kept" in opened(page, site["tuned"])


def test_a_fitted_row_counts_what_was_fitted(page, site):
    text = opened(page, site["mfcc"])
    assert page.texts("h1")[0].startswith("mfcc head=gmm")
    # Of 13 dimensions and 2 Gaussians: 5 languages' offsets, the UBM, its input's norm, a scale.
    assert f"Fitted parameters {5 * 2 * 13 + 2 * (1 + 13 + 13) + 2 * 13 + 1}" in text
    assert not re.search(r"Train(ed|ing)|\b0 parameters|[Ee]poch", text)
    text = opened(page, site["best"])
    states = table(page, "Attribution by hidden state on test")
    assert [row.split()[0] for row in states] == ["State", "0", "1", "Classifier"]
    assert "Learned weight" not in text and "Fitted parameters" not in text  # it has no weights


def test_a_ctc_row_is_told_in_cer(page, site):
    text = opened(page, site["asr"])
    assert table(page, "By language")[:3] == [
        "Language Clips CER (%)",
        "spa 60 90.0",
        "rus 60 20.0",
    ]
    assert "spa 90.0 ABCDEFGHIJ ZZZZZZZZZJ" in table(page, "Worst clips")[1]
    assert table(page, "By speaker")[1].endswith(" 10 90.0")
    assert "language spa: CER 90.0% on 60 clips" in text and "Rise in CER" in text
    assert "ccuracy" not in text and "By hypothesis" not in text
    assert page.run("document.querySelectorAll('.kept').length") == 3


def test_a_joint_row_has_both_of_its_metrics(page, site):
    page.open(site["joint"])
    # The space after the tag counts, so 9 and 2 errors are of 11 characters.
    assert table(page, "By language")[:3] == [
        "Language Clips CER (%) Recall (%) Precision (%) Taken for",
        "spa 60 81.8 100.0 100.0",
        "rus 60 18.2 0.0 – eng 100.0%",
    ]
    assert table(page, "By speaker")[0] == "Value Clips CER (%) Accuracy (%)"
    assert "language rus: 0.0% of 60 clips; language spa: CER 81.8%" in page.texts(".warning")[0]
    page.open(site["second"])
    assert table(page, "By language")[1] == "spa 60 90.0 81.8 100.0 100.0"


def test_a_lyrics_row_has_its_songs_and_no_training(page, site):
    text = opened(page, site["recogniser"])
    songs = storage.read_scores(FIXTURES / "format-1-kinds/lyrics", "test")
    worst = songs.sort("mean_error").row(-1, named=True)
    shown = table(page, "By song")[1:]
    assert len(shown) == len(songs)
    assert shown[0].startswith(f"{Path(worst['id']).name} rus {worst['mean_error']:.3f}")
    assert table(page, "By language")[1] == "rus 2 0.140 0.200 66.7"  # as its result states
    assert not re.search(r"Chosen|loss|seed|state of|head= |By annotation", text)


def test_rows_that_were_made_elsewhere_claim_no_training(page, site):
    text = opened(page, site["ready-made"])
    assert "knows 99 languages" in text and page.texts("h2")[1:] == ["Cost", "Reproduce"]
    assert not re.search(r"Train(ed|ing)|loss|1 seed", text)
    text = opened(page, site["tool"])
    assert "decisions without probabilities" in text and "knows" not in text
    assert table(page, "Commonest confusions")[1].startswith("spa (outside)")
    assert table(page, "Longest clips that were wrong")[0] == "Clip True Predicted Seconds"
    assert "lidbench import PATH_1/answers.csv" in text and page.texts("h2")[1:] == ["Reproduce"]


def test_a_fused_row_has_its_members_and_chose_no_rate(page, site):
    text = opened(page, site["fusion"])
    assert (
        table(page, "Members and their weights")[2] == "fbank train.epochs=30 1 0.203 95.7 96.4 6.5"
    )
    # Two back-ends of 5 by 5 with biases, two weights and five offsets.
    assert f"Fitted parameters {2 * (25 + 5) + 2 + 5}" in text and "Chosen on" not in text
    assert "language fra: 0.0% of 23 clips" in text  # on a split where nothing is right


def test_names_are_shown_as_typed(page, site):
    page.open(site["odd"])
    assert page.texts(".matrix tbody th") == page.texts(".matrix thead th")[1:] == sorted(ODD_NAMES)
    # From left to right, a line has the name, the digits, and then the percent sign.
    places = page.run(
        """(() => {
          const cell = [...document.querySelectorAll('td.name')]
            .find(each => each.textContent.includes(args[0]) && each.querySelector('small'));
          const digits = cell.querySelector('small').firstChild, range = new Range();
          range.selectNode(cell.firstChild);
          const name = range.getBoundingClientRect().left;
          return [name, ...[0, digits.length - 1].map(at => {
            range.setStart(digits, at); range.setEnd(digits, at + 1);
            return range.getBoundingClientRect().left;
          })];
        })()""",
        ARABIC,
    )
    assert places == sorted(places)


def test_a_hundred_long_names_and_a_long_column_fit_a_phone(page, site):
    page.resize(390)
    text = opened(page, site["many"])
    assert f"By {LONG_COLUMN}" in text and len(LONG_COLUMN) == 50
    assert not page.scrolls_sideways
    columns = page.texts(".matrix thead th")[1:]
    assert len(set(columns)) == 25 and set(columns) - set(LONG_NAMES) == {"all the rest"}
    are_on_top = page.run(
        """(() => {
          const cell = document.querySelector('.matrix tbody').rows[20].cells[18];
          cell.scrollIntoView({block: 'end', inline: 'end'});
          const heads = [cell.parentNode.cells[0], cell.closest('table').rows[0].cells[18]];
          return [cell, ...heads].map(each => {
            const box = each.getBoundingClientRect();
            const corners = [[box.left + 2, box.top + 2], [box.right - 2, box.bottom - 2]];
            return corners.every(corner => each.contains(document.elementFromPoint(...corner)));
          });
        })()"""
    )
    assert are_on_top == [True] * 3
    lines_by_word = page.run(
        """[...document.querySelectorAll('tbody th, td.name, .matrix thead span')].flatMap(cell =>
          [...(cell.firstChild?.data ?? '').matchAll(/Southwestern|Tlaxiaco/g)].map(word => {
            const range = new Range();
            range.setStart(cell.firstChild, word.index);
            range.setEnd(cell.firstChild, word.index + word[0].length);
            return range.getClientRects().length;
          }))"""
    )
    assert max(lines_by_word) == 1


def test_a_weak_spot_needs_more_than_one_clip(tmp_path):
    clips = clip_table(mood=["rare"] + ["usual"] * 299)
    answering(tmp_path / "runs", "a", clips, ["spa", *clips["language"][1:]])
    text = pages_of([tmp_path / "runs"], tmp_path / "site")["a"].read_text()
    assert "By mood" in text and "Weak spots" not in text


def test_columns_of_numbers_become_readable_ranges():
    number = np.arange(300)
    columns = {
        "year": 1970 + number // 6,
        "age": [None if n < 30 else "NA" if n < 50 else str(20 + n % 50) for n in number],
        "duration": (1 + number / 100).round(2),
        "votes": np.maximum(0, number - 259),
        "output": ["left", "right"] * 150,
    }
    clips = clip_table(**columns).cast(dict.fromkeys(columns, pl.String))
    scores = storage.score_table(clips, scores_predicting(clips["language"]), LANGUAGES)
    found = summarise_split(Scores(scores, LANGUAGES), ["accuracy"])[0]["breakdowns"]
    assert [each["column"] for each in found] == ["language", "clip length", "speaker", *columns]
    year, age, duration, votes, _ = (
        {s["value"]: s["clips"] for s in b["slices"]} for b in found[3:]
    )
    assert year == {f"{start} to {start + 9}": 60 for start in range(1970, 2020, 10)}
    assert age == {f"{n} to {n + 9}": 50 for n in range(20, 70, 10)} | {"(not given)": 30, "NA": 20}
    assert next(iter(duration)) == "1 to 1.59"
    assert votes == {"0": 260, "1 to 40": 40}


def test_an_older_summary_is_worked_out_again_and_left_as_it_is(tmp_path):
    run_dir = shutil.copytree(FIXTURES / "format-1-kinds/lyrics", tmp_path / "runs" / "old")
    before = {path: path.read_bytes() for path in run_dir.rglob("*.*")}
    assert "By song" in pages_of([run_dir], tmp_path / "site")["recogniser"].read_text()
    assert before == {path: path.read_bytes() for path in run_dir.rglob("*.*")}


def test_a_song_whose_lyrics_do_not_fit_is_marked(tmp_path):
    run_dir = shutil.copytree(FIXTURES / "format-1-kinds/lyrics", tmp_path / "runs" / "old")
    songs = storage.read_scores(run_dir, "test").with_columns(fits=pl.int_range(10) > 1)
    songs.write_parquet(layout.scores_path(run_dir, "test"))
    text = pages_of([run_dir], tmp_path / "site")["recogniser"].read_text()
    assert text.count("Lyrics in doubt") == 2


def test_a_cautious_or_lone_candidate_was_not_chosen_on_dev(tmp_path):
    keys = {"candidates": ["layers=2", "layers=3"], "facts": {"data.lacks_new_voices": True}}
    for name, layers in (("both", "2"), ("both", "3"), ("lone", "2")):
        make_run(tmp_path / "runs", name, layers=layers, **keys)
    pages = pages_of([tmp_path / "runs"], tmp_path / "site")
    both, lone = (pages[name].read_text() for name in ("both", "lone"))
    assert "What was tried" in both and "only layers=2 has a run here" in lone
    assert "Chosen on" not in both + lone


def arguments_of(folder):
    """As a shell passes them on."""
    text = command(load_board([folder]).benchmarks[0].rows[0]).text
    script = f"lidbench() {{ printf '%s\\n' \"$@\"; }}; {text}"
    return subprocess.check_output(["sh", "-c", script], text=True).splitlines()


def test_the_command_tells_its_places_apart_and_covers_every_split(tmp_path):
    keys = {"data": "/a/songs/manifest.csv", "speech": "/a/talks/manifest.csv"}
    add_attribution(make_run(tmp_path, "hf:/a/model", **keys), 3, 1)
    later = {"test_sets": {"radio": "/a/talks/radio.csv"}, "label_map": {"radio./Xam": "eng"}}
    facts = {f"config.{key}": value for key, value in later.items()}
    make_run(tmp_path, "hf:/a/model", splits={"radio": clip_table(split="r")}, facts=facts, **keys)
    assert set(arguments_of(tmp_path)) >= {
        "data=PATH_1/manifest.csv", "speech=PATH_2/manifest.csv", "upstream=hf:PATH_3",
        "test_sets.radio=PATH_2/radio.csv", "label_map.radio./Xam=eng", "attribute=true",
    }  # fmt: skip


def test_the_command_finds_the_demo_of_whoever_runs_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    make_run(tmp_path, data="/home/someone/site-packages/lidbench/tasks/demo/manifest.csv")
    assert f"data={DEMO_MANIFEST}" in arguments_of(tmp_path)


@pytest.mark.parametrize(
    ("domain", "span"), [("singing", "0:30 to 0:45"), ("speech", "0:00 to 0:15")]
)
def test_a_song_is_cut_where_it_is_sung_and_any_cut_is_stated(tmp_path, domain, span):
    time = np.arange(50 * 16000) / 16000
    is_sung = (time >= 30) & (time < 45)
    phase = 2 * np.pi * np.cumsum(300 + 25 * np.sin(2 * np.pi * 3 * time) * is_sung) / 16000
    wave = sum(np.sin(n * phase) for n in range(1, 9)) * np.where(is_sung, 0.08, 0.04)
    wave += np.random.default_rng(0).normal(0, 0.002, len(wave))
    path = str(write_audio(tmp_path / "song.wav", wave))
    own = {"path": [path] * 2, "content": [audio.inspect(path).content, "gone"]}
    clips = clip_table(2, **own, end_sample=[len(wave)] * 2, seconds=[50.0] * 2)
    answering(tmp_path / "runs", "a", clips, ["spa"] * 2, facts={"data.splits.test.domain": domain})
    text = pages_of([tmp_path / "runs"], tmp_path / "site", embed_audio=True)["a"].read_text()
    assert f"{span} of 0:50" in text and "Not on the machine" in text
    (file,) = (tmp_path / "site" / "audio").iterdir()
    start = int(span[2:4]) * 16000
    excerpt = soundfile.read(file)[0]
    assert np.corrcoef(excerpt, wave[start : start + 15 * 16000])[0, 1] > 0.9
