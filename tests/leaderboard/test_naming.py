import pytest

from lidbench.leaderboard.ranking.board import load_board
from lidbench.leaderboard.ranking.privacy import without_folders
from lidbench.leaderboard.site.build import build_site
from lidbench.leaderboard.site.details import command
from lidbench.leaderboard.site.exports import ranked_rows

from .synthetic import make_run

FITTED = {"training.history": [], "training.best_epoch": 0}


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
        layers="last",
        head_options={"rank": "200"},
        facts=FITTED,
        backend="lr",
    )
    assert names(tmp_path) == {
        "a head=linear": 2,
        "a head=linear augment=5fold speed=true augmentation.seed=3": 1,
        "a tuning=full head=linear": 1,
        "a@6+b@4 head=linear fusion=separate pca=40 head_options.pca=9": 1,
        "b head=ivector rank=200 backend=lr": 1,
    }


def test_the_layers_of_a_fitted_head_and_the_norm_of_an_upstream_go_without_saying(tmp_path):
    make_run(tmp_path, "a", head="gmm", facts=FITTED, layers="last", layer_norm=True)
    make_run(tmp_path, "a", head="gmm", facts=FITTED, layers="weighted", layer_norm=True)
    make_run(tmp_path, "b", head="gmm", facts=FITTED | {"upstream.states": 1}, layer_norm=False)
    assert set(names(tmp_path)) == {"a", "a layers=weighted", "b"}


def test_epochs_that_differ_are_named(tmp_path):
    for epochs in (5, 20):
        make_run(tmp_path, "a", train={"epochs": epochs})
    assert set(names(tmp_path)) == {"a train.epochs=5", "a train.epochs=20"}


def test_a_plugin_head_is_known_by_its_code_and_not_its_folder(tmp_path):
    for seed, folder, code in ((1, "/home/a", "x"), (2, "/srv/b c", "x"), (3, "/home/a", "y")):
        facts = {"training.head_fingerprint": code}
        make_run(tmp_path, "a", head=f"{folder}/mine.py:Head", seed=seed, facts=facts)
    assert sorted(names(tmp_path).values()) == [1, 2]


@pytest.mark.parametrize(
    ("text", "public"),
    [
        ("hf:/home/me/a@6+hf:/home/me/my models/b@4", "hf:a@6+hf:b@4"),
        ("/home/me/a.py:A@6+hf:org/b+fbank", "a.py:A@6+hf:org/b+fbank"),
        ("fbank+/home/my c++/a.py:A", "fbank+a.py:A"),
    ],
)
def test_each_of_several_upstreams_loses_its_folder(text, public):
    assert without_folders(text) == public


def test_a_fitted_head_has_a_page_and_a_command_but_no_learning_rate(tmp_path):
    options = {"head_options": {"gaussians": "64"}, "augmentation": {"musan": "/data/musan"}}
    make_run(tmp_path / "runs", "a@6+b@4", head="gmm", facts=FITTED, units=None, **options)
    site = build_site([tmp_path / "runs"], tmp_path / "site")
    (page,) = (tmp_path / "site" / "rows").iterdir()
    assert site.rows[0]["lr"] is None
    assert "Loss by epoch" not in page.read_text()
    words = command(load_board([tmp_path / "runs"]).contests[0].rows[0]).split()
    assert {"upstream=a@6+b@4", "head_options.gaussians=64", "augmentation.musan=musan"} < {*words}
    assert not [word for word in words if word.startswith(("units", "train."))]
