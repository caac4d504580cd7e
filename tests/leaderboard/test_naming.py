import shutil
from pathlib import Path

import pytest

from lidbench.leaderboard.comparison.board import load_board
from lidbench.leaderboard.comparison.finding import run_folder
from lidbench.leaderboard.site.build import build_site
from lidbench.leaderboard.site.commands import command
from lidbench.leaderboard.site.exports import ranked_rows

from .synthetic import FITTED, clip_table, make_run

FIXTURES = Path(__file__).parents[1] / "fixtures"
USUAL = {"lr": 0.01, "batch_size": 32}


def names(folder):
    return {row["name"]: row["seeds"] for row in ranked_rows(load_board([folder]))}


def test_a_name_is_what_differs_from_the_defaults_whatever_joins_the_board(tmp_path):
    slid = {"task": "slid", "train": USUAL | {"epochs": 10}, "layer_norm": False}
    runs = {
        "a": {"layer_norm": True, "window": {"train_seconds": 20.0}},
        "a layers=3": {"layers": "3"},
        "a head=xvector": {"head": "xvector"},
        "a train.epochs=30": {"train": USUAL | {"epochs": 30}},
        "a tuning=full": {"tuning": "full", "train": USUAL | {"batch_size": 8}},
        "a train.batch_size=8": {"train": USUAL | {"batch_size": 8}},
        "a layer_norm=false": {"layer_norm": False},
        "a window.train_seconds=3": {"window": {"train_seconds": 3.0}},
        "a augment=5fold augmentation.speed=true": {
            "augmentation": {"speed": True},
            "augment": "5fold",
        },
        "b head=ivector head_options.rank=200 backend=lr": {
            "backend": "lr", "head_options": {"rank": "200"}, "head": "ivector", "facts": FITTED,
            "train": {},
        },
        "c": slid | {"head": "ecapa", "window": {"train_seconds": 3.0, "vocals": True}},
        "c head=linear": slid,
        "mfcc": {"layer_norm": False, "facts": {"upstream.source": "builtin:mfcc"}},
    }  # fmt: skip
    so_far = {}
    for name, config in runs.items():
        make_run(tmp_path, name.split()[0], **{"train": USUAL} | config)
        assert names(tmp_path) == (so_far := so_far | {name: 1})


def test_runs_of_format_1_are_named_by_the_same_rule():
    assert {"fbank train.epochs=30", "mfcc head=gmm head_options.gaussians=2"} <= {*names(FIXTURES)}
    assert "fbank,fbank-mlsuperb train.epochs=3 select=upstream" in names(FIXTURES)


@pytest.mark.parametrize(("speakers", "kept"), [(30, "a dev=given"), (5, "a")])
def test_a_dev_that_folds_would_replace_is_named(tmp_path, speakers, kept):
    dev = {"fingerprint": "d", "clips": 9, "minutes": 1, "domain": "speech", "speakers": speakers}
    facts = {"data.splits.dev": dev | {"speakers_seen_in_train": speakers}}
    facts["data.splits.train.speakers"] = speakers
    make_run(tmp_path, "a", train=USUAL, facts=facts)
    make_run(tmp_path, "b", train=USUAL, facts=facts | {"data.folds": "f"})
    assert set(names(tmp_path)) == {kept, "b"}


def test_a_selection_names_its_candidates_without_their_folders(tmp_path):
    make_run(tmp_path, "a", train=USUAL, candidates=["hf:/home/me/b", "a"])
    make_run(tmp_path, "s2", train=USUAL, candidates=["s10", "s1", "s2", "s9"])
    make_run(tmp_path, "c", train=USUAL)
    assert set(names(tmp_path)) == {"a,b select=upstream", "s1..s10 select=upstream", "c"}


@pytest.mark.parametrize("endings", [("a" * 12, "b" * 12), ("a" * 12, "a" * 12 + "-2")])
def test_only_namesakes_get_a_mark_which_their_folders_have(tmp_path, endings):
    folders = [tmp_path / f"lid-a-linear-{ending}" for ending in endings]
    for folder in folders:
        facts = {"upstream.fingerprint": folder.name}
        shutil.move(make_run(tmp_path, "a", train=USUAL, facts=facts), folder)
    make_run(tmp_path, "b", train=USUAL)
    make_run(tmp_path, "b", train=USUAL, task="lid-1h", splits={"test": clip_table(200)})
    marked = sorted(names(tmp_path).keys() - {"b"})
    assert [run_folder(f"{tmp_path}/{name}") for name in marked] == folders
    assert all(n.removeprefix("a id=") in f.name for n, f in zip(marked, folders, strict=True))


def test_a_plugin_head_is_known_by_its_code_and_not_its_folder(tmp_path):
    for seed, folder, code in ((1, "/home/a", "x"), (2, "/srv/b c", "x"), (3, "/home/a", "y")):
        facts = {"system.fingerprint": code}
        make_run(tmp_path, "a", head=f"{folder}/mine.py:Head", seed=seed, facts=facts)
    assert sorted(names(tmp_path).values()) == [1, 2]


def test_a_fitted_head_has_a_page_and_a_command_but_no_learning_rate(tmp_path):
    options = {"head_options": {"gaussians": "64"}, "augmentation": {"musan": "/data/musan"}}
    make_run(
        tmp_path / "runs", "a@6+b@4", head="gmm", facts=FITTED, units=None, train={}, **options
    )
    site = build_site([tmp_path / "runs"], tmp_path / "site")
    (page,) = (tmp_path / "site" / "rows").iterdir()
    assert site.rows[0]["lr"] is None
    assert "Loss by epoch" not in page.read_text()
    words = command(load_board([tmp_path / "runs"]).benchmarks[0].rows[0]).text.split()
    assert {"upstream=a@6+b@4", "head_options.gaussians=64"} < {*words}
    assert "augmentation.musan=PATH_2/musan" in words
    assert not [word for word in words if word.startswith(("units", "train."))]


def test_a_fitted_head_is_given_its_budget_and_none_of_format_1s_placeholders(tmp_path):
    facts = FITTED | {"config.train": {"minutes": 5, "epochs": 1}}
    make_run(tmp_path, head="gmm", facts=facts, train={"minutes": 5})
    words = command(load_board([tmp_path]).benchmarks[0].rows[0]).text.split()
    assert [word for word in words if word.startswith("train.")] == ["train.minutes=5"]


def test_the_command_keeps_a_neutral_value_that_may_override_the_tasks_default(tmp_path):
    make_run(tmp_path, facts={"config.train": {"lr": 0.01, "epochs": 20, "average": 1}})
    assert "train.average=1" in command(load_board([tmp_path]).benchmarks[0].rows[0]).text.split()
