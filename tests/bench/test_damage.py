"""A damaged run is never done, and a cache may vanish at any moment."""

import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from helpers import contents, log_probabilities, spy

from lidbench import UserError
from lidbench._utils.files import home
from lidbench.bench import attribute, fuse, predict, run, sweep
from lidbench.bench.execution import local
from lidbench.bench.features import extraction, space, store
from lidbench.bench.features.cache import FeatureCache
from lidbench.bench.runs import integrity
from lidbench.bench.runs.status import statuses
from lidbench.bench.systems.network_runner import NetworkRunner

QUICK = {"upstream": spy("Spectra"), "train.epochs": 2, "train.batch_size": 8}


def change_a_byte(path):
    """A digit, so that text still parses. The size and the modification time stay."""
    before, content = path.stat(), bytearray(path.read_bytes())
    at = max(map(content.rfind, (b"2", b"3")))
    content[at] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


HARMS = {
    "cut": lambda path: os.truncate(path, 100),
    "emptied": lambda path: os.truncate(path, 0),
    "deleted": Path.unlink,
    "changed": change_a_byte,
}


def states():
    return sorted(cell["state"] for cell in statuses(Path("runs")))


def lasting(folder):
    """Its files, but for those that hold times."""
    timed = ("result.json", "checksums.json")
    return {path: raw for path, raw in contents(folder).items() if path.name not in timed}


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    monkeypatch.setattr(local, "call_in_workers", lambda function, *_: function() or 0)


@pytest.mark.parametrize("harm", HARMS.values(), ids=HARMS)
@pytest.mark.slow(after=1)
def test_a_run_with_any_file_damaged_is_pending_and_redone_alone(toy, harm):
    keys = QUICK | {"data": toy, "seed": [1, 2]}
    folder, other = (Path(result["run_dir"]) for result in sweep(keys)["runs"])
    whole, untouched = lasting(folder), contents(other)
    assert len(whole) == 6
    for name in (*whole, "result.json"):
        harm(folder / name)
        assert states() == ["done", "pending"], name
        assert [result["run_dir"] for result in sweep(keys)["runs"]] == [str(folder), str(other)]
        assert (states(), lasting(folder)) == (["done", "done"], whole), name
    assert contents(other) == untouched


@pytest.mark.parametrize("is_asked", [True, False])
def test_a_damaged_attribution_is_redone_without_training(toy, is_asked, monkeypatch):
    keys = QUICK | {"data": toy, "attribute": is_asked}
    path = Path(run(keys)["run_dir"], "attribution.json")
    if not is_asked:
        attribute(path.parent)
    whole = path.read_bytes()
    monkeypatch.delattr(NetworkRunner, "fit")
    for harm in HARMS.values():
        harm(path)
        assert states() == ["pending"]
        run(keys)
        assert (states(), path.read_bytes()) == (["done"], whole)


def test_a_fusion_with_a_damaged_file_or_member_is_made_again(toy):
    members = [run(QUICK, data=toy, seed=seed)["run_dir"] for seed in (1, 2)]
    folder = Path(fuse(*members)["run_dir"])
    whole = lasting(folder)
    for name in ("weights.safetensors", "members/2/weights.safetensors", "scores/test.parquet"):
        for harm in HARMS.values():
            harm(folder / name)
            assert (fuse(*members)["run_dir"], lasting(folder)) == (str(folder), whole)
    attribute(folder / "members" / "1")
    assert integrity.is_whole(folder)
    change_a_byte(Path(members[0], "weights.safetensors"))
    for use in (lambda: fuse(members[0]), lambda: predict(members[0], toy.parent / "eng")):
        with pytest.raises(UserError, match=r"weights\.safetensors is damaged"):
            use()


@pytest.mark.parametrize("name", ["weights.safetensors", "scores/dev.parquet", "result.json"])
def test_a_run_without_checksums_is_still_checked_for_its_form(name):
    folder = Path(shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1/linear", "old"))
    assert integrity.is_whole(folder)
    os.truncate(folder / name, (folder / name).stat().st_size - 9)
    assert integrity.damaged_files(folder) >= {name}


def test_a_finished_sweep_reads_its_runs_again_only_if_they_were_touched(toy, monkeypatch):
    keys, read, checksum = QUICK | {"data": toy}, [], integrity.file_checksum
    (first,) = sweep(keys)["runs"]
    integrity._damaged.cache_clear()  # as in a new process
    monkeypatch.setattr(integrity, "file_checksum", lambda p: read.append(p) or checksum(p))
    assert (sweep(keys)["runs"], states(), read) == ([first], ["done"], [])
    (weights := Path(first["run_dir"], "weights.safetensors")).touch()
    assert (sweep(keys)["runs"], read.count(weights)) == ([first], 1)


def scores_of(outcome):
    assert not outcome["failed"]
    return np.stack(list(map(log_probabilities, outcome["runs"])))


@pytest.fixture
def grid(toy, monkeypatch):
    """A pooled cell and two on frames, from stores of several shards."""
    monkeypatch.setattr(store, "_SHARD_SECONDS", 0)
    keys = QUICK | {"data": toy, "include": [{"head": spy("Dropped"), "seed": [1, 2]}]}
    return keys, scores_of(sweep(keys, out="unbroken", cache={"dir": "unbroken"}))


@pytest.mark.parametrize(
    ("owner", "step", "part"),
    [
        (space, "lease", ""),
        (FeatureCache, "claim", "features"),
        (extraction, "frozen_states", ""),
        (store.Store, "flush", "features/*"),
        (NetworkRunner, "start", ""),
        (NetworkRunner, "fit", "features/*/*.npy"),
        (NetworkRunner, "start", "features/*/*.table"),
        (NetworkRunner, "score", ""),
    ],
)
@pytest.mark.slow(after=2)
def test_a_cache_deleted_at_any_step_is_extracted_again(grid, monkeypatch, owner, step, part):
    def delete_then_do(*arguments):
        calls.append(step)
        for path in (home().glob(part) if part else [home()]) if len(calls) == 2 else ():
            # The writer may add a file meanwhile.
            shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()
        return do(*arguments)

    (keys, expected), calls, do = grid, [], getattr(owner, step)
    monkeypatch.setattr(owner, step, delete_then_do)
    outcome = sweep(keys)
    assert np.array_equal(scores_of(outcome), expected) and len(calls) >= 2
    assert [r["training"]["feed"] for r in outcome["runs"]] == ["pooled", "frames", "frames"]
    assert space.prune(home()) and not list(home().glob("features/*/*.npy"))  # none is orphaned


def test_a_cache_that_is_deleted_over_and_over_changes_no_score(grid):
    def delete():
        while not stop.wait(0.01):
            shutil.rmtree(home(), ignore_errors=True)

    (keys, expected), stop = grid, threading.Event()
    (thread := threading.Thread(target=delete)).start()
    try:
        assert np.array_equal(scores_of(sweep(keys)), expected)
    finally:
        stop.set()
        thread.join()
