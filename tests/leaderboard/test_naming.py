from lidbench.leaderboard.comparison.board import load_board
from lidbench.leaderboard.site.build import build_site
from lidbench.leaderboard.site.details import command
from lidbench.leaderboard.site.exports import ranked_rows

from .synthetic import ABSENT, FITTED, make_run


def names(folder):
    return {row["name"]: row["seeds"] for row in ranked_rows(load_board([folder]))}


def test_names_leave_out_defaults_and_what_follows_from_head_or_tuning(tmp_path):
    usual = {"lr": 0.01, "epochs": 20, "batch_size": 32}
    make_run(tmp_path, "a", train=usual)
    make_run(tmp_path, "a", train=usual, augment="none", augmentation={"speed": None}, seed=2)
    make_run(tmp_path, "a", train=usual, augment="5fold", augmentation={"speed": True, "seed": 3})
    make_run(tmp_path, "a", train=usual | {"batch_size": 8}, tuning="full")
    make_run(
        tmp_path,
        "a@6+b@4",
        facts={"upstream.states": 1},
        train=usual,
        fusion="separate",
        pca=40,
        head_options={"pca": "9"},
    )
    make_run(
        tmp_path,
        "b",
        head="ivector",
        head_options={"rank": "200"},
        facts=FITTED,
        train={},
        backend="lr",
    )
    assert names(tmp_path) == {
        "a head=linear": 2,
        "a head=linear augment=5fold speed=true augmentation.seed=3": 1,
        "a tuning=full head=linear": 1,
        "a@6+b@4 head=linear fusion=separate pca=40 head_options.pca=9": 1,
        "b head=ivector rank=200 backend=lr": 1,
    }


def test_the_norm_of_an_upstream_and_a_value_given_to_all_go_without_saying(tmp_path):
    make_run(tmp_path, "a", layer_norm=True, precision="fp32")
    make_run(tmp_path, "a", layer_norm=True, precision="fp32", layers="3")
    facts = {"system.settings.precision": ABSENT}
    make_run(tmp_path, "b", layer_norm=False, precision="fp32", facts=facts)
    assert set(names(tmp_path)) == {"a", "a layers=3", "b"}


def test_a_selection_names_its_candidates_without_their_folders(tmp_path):
    make_run(tmp_path, "a", candidates=["a", "hf:/home/me/b"])
    make_run(tmp_path, "c")
    assert set(names(tmp_path)) == {"a candidates=[a,b]", "c"}


def test_epochs_that_differ_are_named(tmp_path):
    for epochs in (5, 20):
        make_run(tmp_path, "a", train={"epochs": epochs})
    assert set(names(tmp_path)) == {"a train.epochs=5", "a train.epochs=20"}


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
    words = command(load_board([tmp_path / "runs"]).benchmarks[0].rows[0]).split()
    assert {"upstream=a@6+b@4", "head_options.gaussians=64", "augmentation.musan=musan"} < {*words}
    assert not [word for word in words if word.startswith(("units", "train."))]


def test_a_fitted_head_is_given_its_budget_and_none_of_format_1s_placeholders(tmp_path):
    facts = FITTED | {"config.train": {"minutes": 5, "epochs": 1}}
    make_run(tmp_path, head="gmm", facts=facts, train={"minutes": 5})
    words = command(load_board([tmp_path]).benchmarks[0].rows[0]).split()
    assert [word for word in words if word.startswith("train.")] == ["train.minutes=5"]


def test_the_command_keeps_a_neutral_value_that_may_override_the_tasks_default(tmp_path):
    make_run(tmp_path, facts={"config.train": {"lr": 0.01, "epochs": 20, "average": 1}})
    assert "train.average=1" in command(load_board([tmp_path]).benchmarks[0].rows[0]).split()
