"""What the cards, the exports and the terminal say, and that they agree."""

import json
import re

import numpy as np
import pytest
from scipy.special import log_softmax

from lidbench.bench.cli.leaderboard import leaderboard
from lidbench.leaderboard.comparison.board import load_board
from lidbench.leaderboard.record import layout, storage
from lidbench.leaderboard.site import build
from lidbench.leaderboard.site.exports import ranked_rows
from lidbench.tasks.metrics import compute_metrics

from .synthetic import clip_table, make_run

WITH_DEV = {"test": clip_table(), "dev": clip_table(split="dev")}
HEARD = {"data.splits.dev.speakers_seen_in_train": 30}


@pytest.fixture
def shown(tmp_path, capsys, monkeypatch):
    """The texts of the board of `tmp_path`, and its records."""
    monkeypatch.setattr(build, "_write_figures", lambda *_: [])
    monkeypatch.setattr(build, "write_row_pages", lambda *_: None)

    def texts():
        leaderboard([tmp_path], out := tmp_path / ".site")
        page = (out / "index.html").read_text()
        cards = re.findall(r"<article.*?</article>", page, re.DOTALL)
        return {
            "page": page,
            "cards": [" ".join(re.sub("<.*?>", " ", card).split()) for card in cards],
            "terminal": capsys.readouterr().out,
            "markdown": (out / "leaderboard.md").read_text(),
            "rows": json.loads((out / "leaderboard.json").read_text())["rows"],
        }

    return texts


def everywhere(texts):
    return [texts["cards"][0], texts["terminal"], texts["markdown"], texts["rows"][0]["verdict"]]


@pytest.mark.parametrize(
    ("clips", "why"),
    [(clip_table(300, 2), "With only 2 speakers"),
     (clip_table(300, 0, ["eng", "fra"]), "No speakers are named")],
)  # fmt: skip
def test_too_few_units_name_no_winner_and_say_why(tmp_path, shown, clips, why):
    for name, skill in (("good", 4), ("poor", 0.5)):
        make_run(tmp_path, name, skill, splits={"test": clips})
    texts = shown()
    for text in everywhere(texts):
        assert "No winner" in text and why in text and "gap is real" not in text
    assert [(row["rank_best"], row["rank_worst"]) for row in texts["rows"]] == [(1, 2)] * 2


def test_the_card_agrees_with_the_ranks_and_with_itself(tmp_path, shown):
    for number, skill in enumerate(np.linspace(1.2, 2.2, 24)):
        make_run(tmp_path, f"m{number}", skill)
    texts = shown()
    (card,), could_win = texts["cards"], sum(row["rank_best"] == 1 for row in texts["rows"])
    assert 1 < could_win < 24
    assert "Too close to call" in card and f"{could_win} rows could be first" in card
    for row in texts["rows"][1:]:
        assert (row["gap_margin"] < row["gap_to_leader"]) == (row["p_against_leader"] < 0.05)


def test_a_grids_winner_on_test_is_told_from_devs_choice(tmp_path, shown):
    for layer, skill, loss in ((1, 1, 0.9), (2, 2, 0.2), (3, 3, 0.5)):
        make_run(tmp_path, "a", skill, layers=layer, facts={"training.dev_loss": loss})
    make_run(tmp_path, "b", 1, facts={"training.dev_loss": 0.1})
    make_run(tmp_path, "a", 1, layers=4, facts={"training.dev_loss": 0.1, "data.folds": "f"})
    texts = shown()
    assert all("3 settings of a; dev would choose a layers=2," in t for t in everywhere(texts))
    assert [row["name"] for row in texts["rows"] if row["best_on_dev"]] == ["a layers=2"]


@pytest.mark.parametrize(
    ("facts", "said"),
    [(HEARD, "Chosen on heard voices"), (HEARD | {"data.folds": "f"}, "made on speaker folds"),
     (HEARD | {"data.lacks_new_voices": True}, "choices are cautious")],
)  # fmt: skip
def test_the_card_says_on_which_voices_choices_were_made(tmp_path, shown, facts, said):
    make_run(tmp_path, splits=WITH_DEV, facts=facts)
    texts = shown()
    assert said in texts["cards"][0]
    assert texts["rows"][0]["chosen_on_heard_voices"] == (facts == HEARD)


@pytest.mark.parametrize("draws", [False, True])
def test_seeds_on_one_subset_of_a_budget_are_flagged(tmp_path, shown, draws):
    for seed in (1, 2, 3):
        facts = {"data.excluded": {"beyond the training budget": 9}}
        train = {"fingerprint": f"draw{seed}", "first_draw": "draw1", "minutes": 10 + seed / 10}
        facts |= {f"data.splits.train.{key}": value for key, value in train.items() if draws}
        make_run(tmp_path, seed=seed, facts=facts)
    texts = shown()
    assert [(row["title"], row["seeds"]) for row in texts["rows"]] == [("lid on prompts", 3)]
    assert ("One training subset" in texts["cards"][0]) != draws


def test_marks_and_operations_reach_every_table(tmp_path, shown):
    facts = {"upstream.saw_language_labels": True, "upstream.has_undisclosed_data": True}
    make_run(tmp_path, "whisper", 3, facts=facts | {"cost.macs_per_second": 1.234e9})
    splits = {"test": clip_table(), "radio": clip_table(split="radio")}
    make_run(tmp_path, "old", train={"lr": 0.1}, facts={"training.dev_loss": 0.1})
    make_run(tmp_path, "old", train={"lr": 0.01}, splits=splits)
    texts = shown()
    for text in (texts["terminal"], texts["markdown"], re.sub("<.*?>", "", texts["page"])):
        assert "whisper §¶" in text and "§ Its upstream was trained with language labels" in text
        assert "old ^°" in text and "° The run that dev chose lacks this split" in text
        assert "GMAC/s" in text and "1.23" in text
        assert "mean rank" in text.lower() or "No overall score" in text
    assert [row["macs_per_second"] for row in texts["rows"]] == [1.234e9, None, None]


def test_two_versions_of_a_split_say_how_they_differ(tmp_path, shown):
    for clips in (clip_table(600), clip_table(598), clip_table(600, 0)):
        make_run(tmp_path, f"m{len(clips)}{clips['speaker'][0]}", splits={"test": clips})
    texts = shown()
    labels = ["598 clips", "600 clips, by 30 speakers", "600 clips, by 5 languages"]
    for label in (f"test ({label})" for label in labels):
        assert sum(label in card for card in texts["cards"]) == 1
        assert label in texts["terminal"] and label in texts["markdown"]


def test_a_split_shows_its_own_languages_and_its_baselines(tmp_path, shown):
    make_run(tmp_path, splits={"test": clip_table(languages=["eng", "fra"])})
    texts = shown()
    assert "300 clips · 2 languages" in texts["page"] and "5 trained languages" in texts["page"]
    assert "Baselines: chance 20.0, majority 50.0" in texts["terminal"]


def test_a_run_that_skipped_a_bad_dev_clip_is_ranked_apart(tmp_path):
    make_run(tmp_path, "a", splits=WITH_DEV)
    splits = WITH_DEV | {"dev": WITH_DEV["dev"][1:]}
    make_run(tmp_path, "b", splits=splits, facts={"data.excluded": {"dev clips with bad audio": 1}})
    titles = {row["name"]: row["title"] for row in ranked_rows(load_board([tmp_path]))}
    assert titles == {"a": "lid on prompts", "b": "lid on prompts, without 1 bad clip"}


def test_a_larger_training_set_with_fewer_runs_gets_a_card(tmp_path, shown):
    for name in "ab":
        make_run(tmp_path, name)
    facts = {"data.splits.train.fingerprint": "large", "data.splits.train.minutes": 6000}
    make_run(tmp_path, "theirs", facts=facts)
    assert ["100 h" in card and "theirs" in card for card in shown()["cards"]] == [False, True]


def test_a_summary_that_resampled_clips_is_worked_out_again(tmp_path):
    for name in ("new", "old"):
        run_dir = make_run(tmp_path, name, splits={"test": clip_table(300, 9)})
    before, path = ranked_rows(load_board([tmp_path])), layout.summary_paths(run_dir, "test")[0]
    old = json.loads(path.read_text()) | {"unit": "clips", "groups": 300, "grouping": "clips"}
    del old["version"]
    path.write_text(json.dumps(old))
    assert ranked_rows(load_board([tmp_path])) == before


def test_training_priors_are_taken_out_of_detection_scores(tmp_path):
    languages, priors = ("eng", "fra"), {"eng": 100 / 101, "fra": 1 / 101}
    clips = clip_table(4000, languages=languages)
    evidence = np.where(clips["language"] == "eng", 1.78, -1.78)
    evidence = 1.78 * (evidence + np.random.default_rng(0).normal(size=4000))
    likelihoods = np.column_stack([evidence, -evidence])
    flat, skewed = (
        log_softmax(likelihoods + np.log(shares), axis=1) for shares in (1, [*priors.values()])
    )
    tables = [storage.score_table(clips, scores, languages) for scores in (flat, skewed)]
    right, wrong = (compute_metrics(table, languages) for table in tables)
    found = compute_metrics(tables[1], languages, priors)
    assert wrong["cavg"] > 1.5 * right["cavg"]
    for name in ("cavg", "min_cavg", "cprimary", "eer", "cllr", "multiclass_cllr"):
        assert found[name] == pytest.approx(right[name], rel=1e-4)
    assert (found["accuracy"], found["ece"]) == (wrong["accuracy"], wrong["ece"])

    keys = {"splits": {"test": clips}, "scores": {"test": skewed}, "languages": languages}
    run_dir = make_run(tmp_path, facts={"training.priors": priors}, **keys)
    (pair,) = storage.read_summary(run_dir, storage.read_result(run_dir), "test")[0]["pairs"]
    assert pair["actual"] == pytest.approx(right["cavg"])
