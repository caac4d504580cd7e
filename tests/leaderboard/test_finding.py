"""Names in place of folders."""

import random
from functools import partial
from pathlib import Path

import pytest

from lidbench import UserError
from lidbench.leaderboard.comparison.compare import compare
from lidbench.leaderboard.comparison.finding import find_row, read_runs, run_folder
from lidbench.leaderboard.comparison.rows import to_rows
from lidbench.leaderboard.site import build_site

from .synthetic import clip_table, make_run

FIXTURES = Path(__file__).parents[1] / "fixtures"
RUNS = Path("runs")
add = partial(make_run, RUNS, train={"lr": 0.01})


def test_a_name_is_found_however_it_is_spelled():
    rng, folders = random.Random(0), {}
    keys = {"head": ["linear", "xvector"], "layers": ["weighted", "3"], "pca": [None, 40]}
    for _ in range(12):
        config = {key: rng.choice(values) for key, values in keys.items()}
        upstream = rng.choice(["a", "Lab/B", "a@6+b@4"])
        folders[add(upstream, **config)] = upstream, config
    for folder, (upstream, config) in folders.items():
        for _ in range(4):
            stated = [
                item for item in config.items() if item[1] != keys[item[0]][0] or rng.random() < 0.5
            ]
            pairs = [f"{key}{rng.choice(['=', ' = '])}{value}" for key, value in stated]
            text = rng.choice([" ", "  "]).join([upstream, *rng.sample(pairs, len(pairs))])
            place = rng.choice(["", "runs/", f"{RUNS.absolute()}/"])
            assert run_folder(place + rng.choice([str.upper, str.lower])(text)) == Path(
                place or RUNS, folder.name
            )


def test_every_row_of_every_old_kind_is_found_by_its_name():
    rows = to_rows(read_runs([FIXTURES]))
    assert any(row.is_fused for row in rows)
    for row in rows:
        assert find_row(f"{FIXTURES}/{row.name}").id == row.id
    assert run_folder(FIXTURES / "format-1/fbank task=lid").name == "linear"
    assert run_folder(FIXTURES / "format-1/Fusion(fbank,fbank head=ecapa)").name == "fused"


def test_a_name_is_the_seed_and_rate_that_are_best_on_dev_and_not_on_test(capsys):
    losses = {(1, 0.1): 0.5, (2, 0.1): 0.4, (1, 0.2): 0.3, (2, 0.2): 0.9}
    folders = {
        (seed, lr): add(
            "a", 5 * loss, seed=seed, train={"lr": lr}, facts={"training.dev_loss": loss}
        )
        for (seed, lr), loss in losses.items()
    }
    assert run_folder("a") == folders[2, 0.1]
    assert str(folders[2, 0.1]) in capsys.readouterr().err
    assert run_folder("a lr=2e-1") == folders[1, 0.2]
    assert run_folder("a seed=1 train.lr=0.1") == folders[1, 0.1]


def test_a_doubtful_name_lists_names_that_work():
    other = {"data.name": "radio", "data.splits.train.fingerprint": "r"}
    expected = {"a data=prompts": add("a"), "a data=radio": add("a", facts=other)}
    expected |= {"b layers=1": add("b", layers="1"), "b layers=2": add("b", layers="2")}
    expected |= {"d task=lid": add("d"), "d head=linear task=slid": add("d", task="slid")}
    listed = []
    for typed in ("a", "b", "d head=linear"):
        with pytest.raises(UserError, match="fits several") as error:
            run_folder(typed)
        listed += map(str.strip, str(error.value).splitlines()[1:-1])
    assert {name: run_folder(name) for name in listed} == expected
    for typed in ("c", "b layers=weighted", "b layers=1 nonsense=1", "b layers=1 seed=2", "runs/x"):
        with pytest.raises(UserError, match=r"(?s)no system under runs.*b layers=1"):
            run_folder(typed)


@pytest.mark.parametrize("typed", ["", "/", "/nowhere/a", "a\0", "=", "fusion(", "x" * 5000])
def test_any_text_is_refused_plainly(typed):
    add("a")
    with pytest.raises(UserError, match="holds no finished run"):
        run_folder(typed)


@pytest.mark.parametrize("speakers", [30, 0, 3])
def test_compare_gives_the_boards_figures_for_rows_and_one_seed_for_folders(speakers, capsys):
    splits = {"test": clip_table(speakers=speakers)}
    for seed in (1, 2, 3):
        a, b = add("a", 2.2, seed=seed, splits=splits), add("b", 2, seed=seed, splits=splits)
        facts = {"training.dev_loss": 9}
        add("b", 5, seed=seed, splits=splits, train={"lr": 1.0}, facts=facts)
    first, second = build_site([RUNS], Path("site")).rows  # one pair needs no correction
    found = compare(first["name"], second["name"])["test"]
    assert (found["names"], found["seeds"]) == ([first["name"], second["name"]], [3, 3])
    margin = found["interval"][1] - found["difference"]
    assert [found["a"], found["b"], found["difference"]] == pytest.approx(
        [first["value"], second["value"], second["gap_to_leader"]]
    )
    if speakers == 3:
        assert found["too_few"] == "3 speakers" and found["p"] > 0.05
    else:
        expected = [second["gap_margin"], second["p_against_leader"]]
        assert [margin, found["p"]] == pytest.approx(expected)
    assert compare(a, b)["test"]["seeds"] == [1, 1]
    assert f"{a} is one of 3 seeds. To compare them all, give runs/a." in capsys.readouterr().err
