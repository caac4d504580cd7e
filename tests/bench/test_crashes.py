"""Kills, damaged files, disks that refuse, and Ctrl-C."""

import errno
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from helpers import log_probabilities, spy, tone, toy_manifest, write_audio
from safetensors.torch import save_file

from lidbench import UserError
from lidbench._utils.checksums import checksummed, is_intact, read_intact
from lidbench._utils.errors import reason
from lidbench._utils.files import atomic, home
from lidbench._utils.workers import call_in_workers
from lidbench.bench import attribute, run, sweep
from lidbench.bench.features import space
from lidbench.bench.runs.status import statuses
from lidbench.bench.training import loop

QUICK = {"upstream": spy("Spectra"), "head": spy("Dropped")}
QUICK |= {"train.epochs": 2, "train.batch_size": 8}
TOY_CLIPS = 39


def assert_same_scores(first, second):
    assert np.array_equal(log_probabilities(first), log_probabilities(second))


def flip(path, share=0.5):
    """One bit, keeping the size and the modification time."""
    before, content = path.stat(), bytearray(path.read_bytes())
    content[int(share * len(content))] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@contextmanager
def files_up_to(num_bytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (num_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@contextmanager
def read_only(folder):
    """Root ignores permissions, so it gets a mount."""
    do, undo = ["chmod", "-R", "a-w", folder], ["chmod", "-R", "u+w", folder]
    if os.geteuid() == 0:
        do, undo = ["mount", "--bind", "-o", "ro", folder, folder], ["umount", "--lazy", folder]
    if not shutil.which(do[0]) or subprocess.run(do).returncode:
        pytest.skip("this root may not mount")
    try:
        yield
    finally:
        subprocess.run(undo, check=True)


@pytest.fixture
def interrupted(monkeypatch):
    """Runs until the second checkpoint is saved, and gives that file."""

    def start(*arguments, **keys):
        saved, save = [], loop.save

        def save_and_stop(learner, path):
            save(learner, path)
            saved.append(path)
            if len(saved) == 2:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(loop, "CHECKPOINT_SECONDS", 0)
            patch.setattr(loop, "_CHECKPOINT_SHARE", 1e9)
            patch.setattr(loop, "save", save_and_stop)
            run(*arguments, **keys)
        return saved[0]

    return start


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@pytest.mark.slow
def test_a_sweep_killed_at_random_moments_resumes_to_the_unbroken_scores():
    script = Path(__file__).parents[2] / "benchmarks" / "kills.py"
    done = subprocess.run([sys.executable, script, "--kills=8"], capture_output=True, text=True)
    assert (done.returncode, "8 kills in" in done.stdout) == (0, True), done.stderr


def test_no_flipped_bit_or_cut_passes_a_checksum(tmp_path):
    generator, path = random.Random(0), tmp_path / "file"
    for size in (0, 1, 8, 1000, (1 << 19) - 8, 1 << 19, (1 << 20) + 3):
        content = generator.randbytes(size)
        with checksummed(path) as file:
            file.write(content)
        assert (is_intact(path), read_intact(path)) == (True, content)
        whole = path.read_bytes()
        for _ in range(10):
            path.write_bytes(whole)
            flip(path, generator.random())
            assert (is_intact(path), read_intact(path)) == (False, None)
            path.write_bytes(whole[: generator.randrange(len(whole))])
            assert (is_intact(path), read_intact(path)) == (False, None)


@pytest.mark.parametrize(
    ("pattern", "clips_again"),
    [
        ("features/*/????????????????.npy", "its own"),
        ("features/*/*.table", "its own"),
        ("features/*/parts/*", 0),
        ("features/*/probe.npy", TOY_CLIPS),
        ("features/*/lidbench-store.json", TOY_CLIPS),
        ("features/*/reserved", 0),
        ("audio/*", 0),
    ],
)
def test_a_flipped_bit_in_the_cache_changes_no_score(toy, seen, pattern, clips_again):
    first = run(QUICK, data=toy)
    seen()
    path = min(home().glob(pattern))
    if clips_again == "its own":
        clips_again = len(pl.read_ipc(read_intact(path.with_suffix(".table"))))
    flip(path)
    again = run(QUICK, data=toy, out="again")
    assert (again["id"], len(seen())) == (first["id"], clips_again)
    assert_same_scores(first, again)
    space.prune(home())
    assert [path.name for path in (home() / "features").iterdir()] == [".lock"]


def test_a_damaged_shard_is_not_attributed(toy):
    first = run(QUICK, data=toy)
    expected = attribute(first["run_dir"])["integrated_gradients"]
    for shard in home().glob("features/*/????????????????.npy"):
        shard.write_bytes(shard.read_bytes()[:200].ljust(shard.stat().st_size, b"\0"))
    assert attribute(first["run_dir"])["integrated_gradients"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_checkpoint_is_resumed_only_if_intact(toy, interrupted, capsys, is_damaged):
    checkpoint = interrupted(QUICK, data=toy)
    if is_damaged:
        flip(checkpoint, 0.7)
    resumed = run(QUICK, data=toy)
    assert ("is damaged" if is_damaged else "Resuming from step 2") in capsys.readouterr().err
    assert_same_scores(resumed, run(QUICK, data=toy, out="unbroken"))
    assert not checkpoint.parent.exists()


@pytest.mark.parametrize("text", ["", "[1]", '{"state": "dome"}', '{"state": "running"}'])
def test_a_damaged_status_file_is_pending_and_loses_no_run(toy, text):
    first = run(QUICK, data=toy, upstream="fbank")
    next(Path("runs/.cells").glob("*.json")).write_text(text)
    assert [cell["state"] for cell in statuses(Path("runs"))] == ["pending"]
    assert run(QUICK, data=toy, upstream="fbank") == first
    assert [cell["state"] for cell in statuses(Path("runs"))] == ["done"]


@pytest.mark.parametrize(
    "write",
    [
        lambda path: path.write_bytes(bytes(1 << 20)),
        lambda path: save_file({"a": torch.zeros(1 << 18)}, path),
        lambda path: pl.DataFrame(np.random.default_rng(0).random(1 << 17)).write_parquet(path),
    ],
)
def test_a_refused_write_names_its_file_and_keeps_the_old_one(tmp_path, write):
    (path := tmp_path / "file").write_text("old")
    with files_up_to(100_000), pytest.raises(OSError) as caught, atomic(path) as scratch:
        write(scratch)
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(path))
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


@pytest.mark.parametrize(
    ("head", "refused"),
    [(spy("Dropped"), ".npy"), ("xvector", ".checkpoint"), ("xvector", "weights.safetensors")],
)
def test_a_run_that_finds_no_space_says_where_and_resumes(toy, monkeypatch, head, refused):
    keys = QUICK | {"data": toy, "head": head, "train.epochs": 1}
    with monkeypatch.context() as patch, pytest.raises(OSError) as caught:
        patch.setattr(loop, "CHECKPOINT_SECONDS", 0 if refused == ".checkpoint" else 1e9)
        with files_up_to(30_000 if refused == ".npy" else 1_000_000):
            run(keys)
    (cell,) = statuses(Path("runs"))
    assert cell["reason"] == reason(caught.value)
    assert f"{refused}: File too large. Free some space" in cell["reason"]
    assert not [*Path().rglob("*.partial"), *Path().rglob("result.json")]
    assert_same_scores(run(keys), run(keys, out="unbroken", cache={"dir": "unbroken"}))


def test_a_read_only_cache_serves_what_it_has_and_the_rest_is_fed_live(toy, tmp_path, seen, capsys):
    first, other = run(QUICK, data=toy), toy_manifest(tmp_path / "other", seconds=0.4)
    seen()
    with read_only(home()):
        whole = run(QUICK, data=toy, out="whole")
        assert (whole["training"]["feed"], seen()) == ("frames", [])
        partial = run(QUICK, data=other)
        assert partial["training"]["feed"] == "live"
        assert "cannot be written. Name one that can with cache.dir=" in capsys.readouterr().err
        with pytest.raises(UserError, match="cannot be written"):
            run(QUICK, data=other, feed="frames", out="forced")
    assert_same_scores(first, whole)
    assert_same_scores(partial, run(QUICK, data=other, out="writable"))


def test_another_user_store_is_read_but_neither_filled_nor_removed(toy, tmp_path, seen):
    run(QUICK, data=toy)
    (theirs,) = space.list_stores(home())
    seen()
    with read_only(theirs.folder):
        assert (run(QUICK, data=toy, seed=2)["training"]["feed"], seen()) == ("frames", [])
        other = run(QUICK, data=toy_manifest(tmp_path / "other", seconds=0.4))
        assert other["training"]["feed"] == "frames"
        assert len(space.prune(home())) == 1
    assert space.list_stores(home()) == [theirs]


def test_finished_runs_are_had_from_a_read_only_folder(toy):
    first = run(QUICK, data=toy, upstream="fbank")
    with read_only(Path("runs").absolute()):
        assert run(QUICK, data=toy, upstream="fbank") == first
        assert statuses(Path("runs"))[0]["state"] == "done"


def replace_in_place(path):
    """As `cp -p` would, with other audio of the same size."""
    before = path.stat()
    write_audio(path, tone(1500, 0.5))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


def test_audio_replaced_between_a_kill_and_the_resume_starts_the_run_again(
    tmp_path, interrupted, seen
):
    manifest = toy_manifest(tmp_path / "corpus")
    interrupted(QUICK, data=manifest)
    seen()
    replace_in_place(manifest.parent / "eng" / "train0.wav")
    resumed = run(QUICK, data=manifest)
    assert seen() == [8000]
    assert_same_scores(resumed, run(QUICK, data=manifest, out="new", cache={"dir": "new"}))


def test_audio_replaced_during_a_run_never_enters_the_cache(toy, tmp_path, monkeypatch):
    manifest, claim = toy_manifest(tmp_path / "corpus"), space.make_room

    def replace_and_claim(*arguments):
        replace_in_place(manifest.parent / "eng" / "train0.wav")
        return claim(*arguments)

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"train0\.wav was repl"):
        patch.setattr(space, "make_room", replace_and_claim)
        run(QUICK, data=manifest)
    assert_same_scores(run(QUICK, data=toy), run(QUICK, data=toy, out="new", cache={"dir": "new"}))


MOODY = """import pathlib, torch
class Moody(torch.nn.Module):
    def forward(self, waves):
        mood = float(pathlib.Path("mood").read_text())
        return [wave.unfold(0, 8, 320)[None] + mood for wave in waves]
"""


def test_a_plugin_that_changed_through_a_file_is_neither_resumed_nor_returned(toy, interrupted):
    Path("moody.py").write_text(MOODY)
    keys = QUICK | {"data": toy, "upstream": "moody.py:Moody", "head": "linear"}
    Path("mood").write_text("1")
    interrupted(keys)
    Path("mood").write_text("2")
    assert_same_scores(run(keys), run(keys, out="second"))
    Path("mood").write_text("3")
    assert_same_scores(sweep(keys)["runs"][0], run(keys, out="third"))


def test_prune_removes_nothing_of_the_user(toy, tmp_path):
    assert (space.prune(tmp_path / "none"), (tmp_path / "none").exists()) == ([], False)
    run(QUICK, data=toy)
    ((folder, *_),) = space.list_stores(home())
    backup = shutil.copytree(folder, f"{folder}-backup")
    moved = shutil.copytree(folder, tmp_path / "moved")
    folder.with_name(folder.name[:-8] + "0" * 8).symlink_to(moved)
    unmarked = folder.with_name(folder.name[:-8] + "1" * 8) / f"{'a' * 16}.npy"
    inside = ["notes.parquet", "notes.npy", "mine.table", "sub/probe.npy", "leases/mine.lock"]
    for path in (unmarked, home() / "features.txt", *(folder / name for name in inside)):
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    outside = [*Path(backup).rglob("*"), *moved.rglob("*"), unmarked, home() / "features.txt"]

    assert [holding.folder for holding in space.prune(home())] == [folder]
    assert all(path.exists() for path in outside)
    left = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
    assert sorted(left) == sorted(inside)


STUBBORN = """import os, pathlib, time, torch
class Stubborn(torch.nn.Module):
    def forward(self, waves):
        pathlib.Path(f"{os.getpid()}.pid").touch()
        while True:
            try:
                time.sleep(60)
            except KeyboardInterrupt:
                pass
"""


@pytest.mark.parametrize("command", ["run", "sweep"])
@pytest.mark.slow(after=1)
def test_ctrl_c_ends_every_process_without_a_traceback(toy, command):
    Path("stubborn.py").write_text(STUBBORN)
    process = subprocess.Popen(
        [sys.executable, "-m", "lidbench", command, f"data={toy}", "upstream=stubborn.py:Stubborn"],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        while not list(Path().glob("*.pid")) and process.poll() is None:
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGINT)
        printed = process.communicate(timeout=20)[1]  # which also waits for the workers' stderr
    finally:
        process.kill()
    assert (process.returncode, "Traceback" in printed) == (130, False)
    assert printed.endswith("the same command resumes.\n")
    assert [cell["state"] for cell in statuses(Path("runs"))] == ["pending"]


def test_a_sweep_whose_site_was_edited_writes_another(toy, capsys):
    keys = QUICK | {"data": toy, "upstream": "fbank"}
    first = run(keys)
    page = Path(sweep(keys)["leaderboard"])
    page.write_text("mine")
    for _ in range(2):
        outcome = sweep(keys)
        assert Path(outcome["leaderboard"]) == Path("runs/site-2/index.html").absolute()
        assert outcome["runs"] == [first] and outcome["rankings"]
        assert "site-2" in capsys.readouterr().err
    assert page.read_text() == "mine"


def test_a_worker_that_reads_its_input_finds_none():
    stop = threading.Event()
    (limit := threading.Timer(20, stop.set)).start()
    status = call_in_workers(partial(subprocess.run, ["cat"], check=True), 1, {}, stop)
    limit.cancel()
    assert status == 0
