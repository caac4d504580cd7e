"""A system is known by what was fitted and on what, and a finished run is never overwritten."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import contents, log_probabilities, spy, tone, toy_rows, write_audio, write_rows
from tiny_models import save_tiny

from lidbench import UserError
from lidbench._utils.workers import call_in_workers
from lidbench.bench import fuse, predict, run, sweep
from lidbench.bench.config.keys import KEYS
from lidbench.bench.config.resolution import resolve
from lidbench.bench.execution import local, writing
from lidbench.bench.features import space
from lidbench.bench.heads import HEADS
from lidbench.bench.heads.classical.ubm import AdaptableUbm
from lidbench.bench.heads.linear import Linear
from lidbench.bench.runs import cell, lookup
from lidbench.bench.runs.status import statuses
from lidbench.bench.systems import restore
from lidbench.bench.systems.network_runner import NetworkRunner
from lidbench.leaderboard.site import build_site
from lidbench.upstreams import load, registry

QUICK = {"upstream": "fbank", "train.epochs": 3, "train.batch_size": 8}
UNTRAINED = {"train.epochs": None, "train.batch_size": None}
GMM = UNTRAINED | {"head": "gmm", "head_options.gaussians": 2}
MASKS = """import numpy as np, torch
class Masked(torch.nn.Module):
    def __init__(self, width, num_classes, mask="ones.npy"):
        super().__init__()
        self.register_buffer("mask", torch.from_numpy(np.load(mask)), persistent=False)
        self.linear = torch.nn.Linear(width, num_classes)
    def forward(self, clips):
        return self.linear(torch.stack([clip.mean(dim=0) for clip in clips]) * self.mask)
class ReadingHead(Masked):
    def forward(self, clips):
        return super().forward([clip * clip.new_tensor(np.load("mask.npy")) for clip in clips])
class ReadingUpstream(torch.nn.Module):
    def forward(self, waves):
        mask = waves[0].new_tensor(np.load("mask.npy"))
        return [(torch.fft.rfft(wave.unfold(0, 158, 320)).abs() * mask)[None] for wave in waves]
class Fitted(torch.nn.Module):
    def __init__(self, width, num_classes):
        super().__init__()
        self.register_buffer("means", torch.zeros(num_classes, width))
    def fit(self, train, dev):
        for clips, labels in train():
            self.means.index_add_(0, labels, torch.stack([clip.mean(dim=0) for clip in clips]))
    def forward(self, clips):
        return torch.stack([clip.mean(dim=0) for clip in clips]) @ self.means.T / 100
"""


@pytest.fixture(autouse=True)
def plugins_and_workers_here(own_folders, monkeypatch):
    Path("masks.py").write_text(MASKS)
    np.save("ones.npy", np.ones(80, np.float32))
    monkeypatch.setattr(local, "call_in_workers", lambda job, *_: job() or 0)


@pytest.fixture
def upgrade(monkeypatch):
    """Makes lidbench's source count as changed."""

    def upgrade(version):
        for module in (cell, lookup, writing, restore):
            monkeypatch.setattr(module, "code_fingerprint", lambda: version)

    return upgrade


def save_mask(num_kept):
    np.save("mask.npy", (np.arange(80) < num_kept).astype(np.float32))


def radio(name="radio", pitches=(300, 900)):
    paths = [write_audio(Path(name, f"{hz}.wav"), tone(hz, 0.61, seed=hz)) for hz in pitches]
    rows = [
        {"path": p.name, "language": lang} for p, lang in zip(paths, ["deu", "eng"], strict=True)
    ]
    return write_rows(Path(name, "manifest.csv"), rows)


def rows_of(*folders, split="test"):
    rows = build_site(list(map(Path, folders)), Path("site")).rows
    return [row for row in rows if row["split"] == split]


@pytest.mark.parametrize("part", ["linear", "gmm", "fbank"])
def test_an_upgrade_makes_a_new_run_only_if_it_changes_what_is_computed(
    part, toy, upgrade, monkeypatch
):
    keys = QUICK | {"data": toy} | (GMM if part == "gmm" else {})
    first, before = run(keys), contents("runs")
    upgrade("refactored")
    assert (run(keys), sweep(keys)["runs"], contents("runs")) == (first, [first], before)
    assert predict(first["run_dir"], toy.parent / "eng" / "test0.wav")

    upgrade("changed")
    if part == "fbank":
        fbank = type(load("fbank").module)
        forward = fbank.forward
        monkeypatch.setattr(fbank, "forward", lambda s, w: [c.relu() for c in forward(s, w)])
    else:
        owner, name = (Linear, "forward") if part == "linear" else (AdaptableUbm, "map_offsets")
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: method(*arguments).tanh() * 3)
    second = run(keys)
    assert second["id"] != first["id"] and before.items() <= contents("runs").items()
    assert sweep(keys)["runs"] == [second]
    assert [row["seeds"] for row in rows_of("runs")] == [1, 1]
    with pytest.raises(UserError, match="have changed"):
        predict(first["run_dir"], toy.parent / "eng" / "test0.wav")


def test_a_file_in_a_head_option_counts_by_its_content_wherever_it_lies(toy):
    keys = QUICK | {"data": toy, "head": "masks.py:Masked", "head_options.mask": "mask.npy"}
    save_mask(0)
    deaf = run(keys)
    save_mask(80)
    hearing = run(keys)
    assert deaf["metrics"]["test"]["accuracy"] == 1 / 3 < hearing["metrics"]["test"]["accuracy"]
    assert deaf["system"]["fingerprint"] != hearing["system"]["fingerprint"]
    Path("moved").mkdir()
    assert run(keys, head_options={"mask": shutil.move("mask.npy", "moved")}) == hearing


@pytest.mark.parametrize("part", ["upstream", "head"])
def test_a_plugin_that_reads_a_file_makes_a_row_for_each_and_overwrites_nothing(part, toy):
    keys = QUICK | {"data": toy, part: f"masks.py:Reading{part.title()}"}
    save_mask(80)
    first, before = run(keys, out="one"), contents("one")
    save_mask(1)
    other = run(keys, out="two", seed=2)
    assert [row["seeds"] for row in rows_of("one", "two")] == [1, 1]
    assert np.array_equal(*(log_probabilities(r) for r in (other, run(keys, out="one", seed=2))))
    assert sweep(keys, out="one")["runs"][0]["id"] != first["id"]
    assert before.items() <= contents("one").items()
    with pytest.raises(UserError, match=f"The {part} is not the one"):
        predict(first["run_dir"], toy.parent / "eng" / "test0.wav")
    save_mask(80)
    assert run(keys, out="one") == first


@pytest.mark.parametrize(
    "stated",
    [
        "train.average=1",
        "train.weight_decay=0",
        "skip_bad_audio=true",
        "precision=fp32",
        "fusion=append",
        "layers=last",
        "augmentation.seed=0",
        "feed=live",
    ],
)
def test_what_changes_nothing_gives_the_same_run(stated, toy):
    assert run(QUICK, data=toy) == run(QUICK, stated, data=toy)


def test_precision_counts_for_a_head_that_may_use_it(toy):
    keys = QUICK | {"data": toy, "head": spy("Dropped")}
    assert run(keys)["id"] != run(keys, precision="fp32")["id"]


def test_a_key_that_does_not_apply_is_not_recorded(toy):
    result = run(data=toy, upstream="fbank", head="masks.py:Fitted")
    assert result["config"]["train"]["epochs"] is None and "history" not in result["training"]


def test_a_moved_corpus_with_absolute_paths_gives_the_same_run(tmp_path):
    def manifest(folder):
        return write_rows(folder / "m.csv", [row | {"path": folder / row["path"]} for row in rows])

    rows = toy_rows(tmp_path / "here")
    first = run(QUICK, data=manifest(tmp_path / "here"))
    assert run(QUICK, data=manifest((tmp_path / "here").rename(tmp_path / "there"))) == first


def test_select_trains_nothing_changes_no_file_and_leaves_one_row(toy, monkeypatch):
    keys = QUICK | {"data": toy, "upstream": "fbank,fbank-mlsuperb", "seed": "1,2"}
    assert len(sweep(keys)["rankings"]) == 2
    before = contents("runs")
    monkeypatch.setattr(NetworkRunner, "prepare", None)
    selected = sweep(keys, select="upstream")
    assert ([row["seeds"] for row in selected["rankings"]], len(selected["runs"])) == ([2], 4)
    assert before.items() <= contents("runs").items()
    one = sweep(
        Path(selected["runs"][0]["run_dir"], "config.yaml"), candidates="fbank,fbank-mlsuperb"
    )
    assert (one["failed"], one["rankings"]) == ([], selected["rankings"])
    assert len(sweep(keys)["rankings"]) == 2


@pytest.mark.parametrize(
    "system",
    [
        {},
        GMM,
        {"tuning": "lora"},
        UNTRAINED | {"head": "majority", "upstream": None},
        {"head": "ctc", "train.batches_per_epoch": 1, "train.accumulate": 1},
    ],
    ids=str,
)
@pytest.mark.slow(after=2)
def test_a_further_test_set_is_added_to_the_run_as_if_it_had_been_there(
    system, toy, tmp_path, monkeypatch
):
    keys = QUICK | {"data": toy, "upstream": save_tiny(tmp_path / "m")} | system
    fresh = run(keys, test_sets={"radio": radio()}, out="fresh")
    first = run(keys)
    before = contents(first["run_dir"])
    monkeypatch.delattr(NetworkRunner, "fit")
    run(keys, test_sets={"tv": radio("tv", (310, 910))})
    added = run(keys, test_sets={"radio": "radio/manifest.csv"})
    assert (added["id"], added["run_dir"]) == (first["id"], first["run_dir"])
    assert added["metrics"] == fresh["metrics"] | {"tv": added["metrics"]["tv"]}
    after = contents(first["run_dir"])
    assert {path.name for path in before if before[path] != after[path]} == {
        "result.json",
        "config.yaml",
        "checksums.json",
    }
    assert run(keys) == run(Path(first["run_dir"], "config.yaml")) == added
    assert len(statuses(Path("runs"))) == 1


def test_a_run_without_a_test_split_is_ranked_once_it_gets_one(tmp_path):
    data = write_rows(tmp_path / "m.csv", toy_rows(tmp_path, sizes=[("train", 4), ("dev", 2)]))
    assert "not ranked" in str(run(QUICK, data=data)["data"]["notes"])
    assert "not ranked" not in str(run(QUICK, data=data, test_sets={"radio": radio()})["data"])
    assert len(rows_of("runs", split="radio")) == 1


def test_a_further_test_set_needs_only_its_own_features(toy, seen):
    keys = QUICK | {"data": toy, "upstream": spy("Spectra")}
    run(keys)
    seen()
    run(keys, test_sets={"radio": radio()}, cache={"dir": "empty"})
    assert seen() == [9760, 9760]


def test_a_sweep_with_a_further_test_set_keeps_its_rows_and_fusions(toy, monkeypatch):
    keys = QUICK | {"data": toy, "upstream": "fbank,fbank-mlsuperb", "seed": "1,2"}
    keys |= {"fuse": [{"head": "linear"}]}
    first = sweep(keys)["rankings"]
    monkeypatch.delattr(NetworkRunner, "fit")
    added = sweep(keys, test_sets={"radio": radio()})
    assert not added["failed"]
    for split in ("test", "radio"):
        rows = [(row["name"], row["seeds"]) for row in added["rankings"] if row["split"] == split]
        assert sorted(rows) == sorted((row["name"], 2) for row in first)


def test_select_and_a_test_set_leave_a_fusion_one_row(toy):
    keys = QUICK | {"data": toy, "upstream": "fbank,fbank-mlsuperb", "fuse": [{"head": "linear"}]}
    sweep(keys)
    rows = sweep(keys, select="upstream", test_sets={"radio": radio()})["rankings"]
    assert sorted((row["split"], row["fused"]) for row in rows) == [
        (split, fused) for split in ("radio", "test") for fused in (False, True)
    ]


def test_other_clips_under_a_known_name_get_a_folder_of_their_own_and_no_training(toy, monkeypatch):
    first, before = run(QUICK, data=toy, test_sets={"radio": radio()}), contents("runs")
    monkeypatch.delattr(NetworkRunner, "fit")
    others = [radio(name, (300 + n, 900 + n)) for n, name in enumerate("ab", 1)]
    outcome = sweep(QUICK, data=toy, test_sets={"radio": others})
    assert len({result["run_dir"] for result in (first, *outcome["runs"])}) == 3
    assert {result["id"] for result in outcome["runs"]} == {first["id"]}
    assert before.items() <= contents("runs").items()
    assert [row["seeds"] for row in rows_of("runs")] == [1]


def test_corrected_speakers_reach_the_scores_without_training(tmp_path, monkeypatch):
    rows = toy_rows(tmp_path)
    run(QUICK, data=write_rows(tmp_path / "m.csv", rows))
    monkeypatch.delattr(NetworkRunner, "fit")
    rows[-1]["speaker"] = rows[0]["speaker"]
    corrected = run(QUICK, data=write_rows(tmp_path / "m.csv", rows))
    assert corrected["data"]["splits"]["test"]["speakers_seen_in_train"] == 1


def test_runs_with_different_further_test_sets_are_fused_on_those_that_they_share(toy, capsys):
    runs = run(QUICK, data=toy, test_sets={"radio": radio()}), run(QUICK, data=toy, seed=2)
    fused = fuse(*(result["run_dir"] for result in runs))
    assert list(fused["metrics"]) == ["dev", "test"]
    assert "radio" in capsys.readouterr().err


def test_two_names_for_one_upstream_share_a_run(toy, capsys):
    Path("mine.yaml").write_text("source: builtin:fbank")
    outcome = sweep(QUICK, data=toy, upstream="fbank,mine.yaml")
    assert [result["upstream"]["name"] for result in outcome["runs"]] == ["fbank"]
    assert re.search("mine .*is the same system as fbank", capsys.readouterr().err)


def test_plugins_that_only_their_signatures_tell_apart_get_a_run_each_in_one_sweep(toy):
    for folder, bins in (("a", 80), ("b", 1)):
        Path(folder).mkdir()
        np.save(Path(folder, "masks.py.npy"), np.arange(80) < bins)
        Path(folder, "masks.py").write_text(MASKS.replace('"mask.npy"', '__file__ + ".npy"'))
    outcome = sweep(QUICK, data=toy, upstream="*/masks.py:ReadingUpstream")
    accuracies = {row["upstream"]: row["value"] for row in outcome["rankings"]}
    assert accuracies["a-ReadingUpstream"] > accuracies["b-ReadingUpstream"]


def test_an_edited_notebook_class_gets_a_new_run(toy, monkeypatch):

    def result(cell):
        exec(cell, namespace := {"__name__": "__main__"})
        registry.register("mine", namespace["ReadingUpstream"])
        return run(QUICK, data=toy, upstream="mine")

    save_mask(80)
    first = result(MASKS)
    assert result(MASKS.replace("abs()", "abs().sqrt()"))["id"] != first["id"]
    assert result(MASKS) == first


def test_a_signature_ignores_how_torch_draws_initial_weights(toy, monkeypatch):
    keys = QUICK | {"data": toy, "head": spy("Dropped")}
    first = run(keys)
    monkeypatch.setattr("torch.nn.init.kaiming_uniform_", lambda weight, a: weight.data.normal_())
    assert run(keys) == first


def test_a_fusion_follows_corrected_test_labels(tmp_path):
    def fused(rows):
        data = write_rows(tmp_path / "m.csv", rows)
        return fuse(*(run(QUICK, data=data, seed=seed)["run_dir"] for seed in (1, 2)))

    rows = toy_rows(tmp_path)
    first = fused(rows)["metrics"]["test"]["accuracy"]
    rows[-1]["language"] = "eng"
    assert (first, fused(rows)["metrics"]["test"]["accuracy"]) == (1, 8 / 9)


@pytest.mark.parametrize("select", ["upstream", None])
def test_a_sweep_of_some_candidates_leaves_an_earlier_selection_whole(select, toy, monkeypatch):
    keys = QUICK | {"data": toy, "select": "upstream"}
    (first,) = sweep(keys, upstream=["fbank", spy("Spectra")])["rankings"]
    run(QUICK, data=toy, upstream="fbank-mlsuperb")
    monkeypatch.delattr(NetworkRunner, "fit")
    winner = "fbank" if first["upstream"] == "fbank" else spy("Spectra")
    rows = sweep(keys, upstream=[winner, "fbank-mlsuperb"], select=select)["rankings"]
    earlier = [row["upstream"] for row in rows if "Spectra,fbank " in row["name"]]
    assert (earlier, len(rows)) == ([first["upstream"]], 2 if select else 3)


def test_a_system_that_reads_a_file_gets_a_new_run_and_one_that_breaks_fails(toy):
    Path("mine.py").write_text(
        "import numpy as np\nfrom lidbench.bench.systems.base import System\n"
        "class Mine(System):\n    def log_probabilities(self, windows, rows):\n"
        "        return np.tile(np.load('mask.npy')[:3], (len(rows), 1))\n"
    )
    ids = set()
    for num_kept in (1, 2, 1):
        save_mask(num_kept)
        ids.add(run(data=toy, head="mine.py:Mine")["id"])
    Path("mask.npy").unlink()
    assert (len(ids), len(sweep(data=toy, head="mine.py:Mine")["failed"])) == (2, 1)


def test_a_dry_run_sees_a_changed_plugin_and_a_sweep_fails_a_broken_one(toy, monkeypatch):
    keys = QUICK | {"data": toy, "upstream": "masks.py:ReadingUpstream"}
    save_mask(80)
    run(keys)
    save_mask(1)
    assert [cell["state"] for cell in sweep(keys, dry_run=True)["cells"]] == ["pending"]
    Path("mask.npy").unlink()
    monkeypatch.setattr(local, "call_in_workers", call_in_workers)
    outcome = sweep(keys)
    assert (outcome["runs"], len(outcome["failed"])) == ([], 1)


def test_the_values_that_identity_leaves_out_never_change():
    """To change a default, give the key its old one as `neutral`, or the head a `fingerprint`."""
    stored = json.loads(Path(__file__).parents[1].joinpath("fixtures/neutral.json").read_bytes())
    config = resolve({"data": "corpus.csv", "upstream": "wavlm-large"})
    for name, value in stored["keys"].items():
        assert KEYS[name].is_neutral(config, value), name
    for name, options in stored["head_options"].items():
        assert HEADS[name].fingerprint or options.items() <= HEADS[name].option_defaults().items()


def test_a_store_of_more_states_is_topped_up(tmp_path, seen):
    rows, keys = toy_rows(tmp_path), QUICK | {"upstream": spy("Spectra")}
    run(keys, data=write_rows(tmp_path / "most.csv", rows[2:]))
    seen()
    run(keys, data=write_rows(tmp_path / "all.csv", rows), layers=1)
    assert (len(seen()), len(space.list_stores(tmp_path / "home"))) == (2, 1)


def test_a_fitted_plugin_head_takes_the_last_state(toy):
    result = run(data=toy, upstream=spy("Spectra"), head="masks.py:Fitted")
    assert (result["system"]["kind"], result["training"]["layer_weights"]) == ("fitted", {"2": 1})
