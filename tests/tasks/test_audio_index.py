"""A file is decoded once, whichever manifest or process names it."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import tone, write_audio, write_rows

from lidbench.tasks import audio
from lidbench.tasks.audio import inspecting
from lidbench.tasks.audio.index import index_audio
from lidbench.tasks.manifest.reader import read_manifest

INDEX_A_MANIFEST = """import sys, pathlib
from lidbench.tasks.audio.index import index_audio
from lidbench.tasks.manifest.reader import read_manifest
index_audio(read_manifest(pathlib.Path(sys.argv[1])).clips, pathlib.Path(sys.argv[2]))
"""


@pytest.fixture
def names(tmp_path):
    names = [f"corpus/{language}/{n}.wav" for language in ("de", "fr") for n in range(30)]
    for seed, name in enumerate(names):
        write_audio(tmp_path / name, tone(300, 0.02, seed=seed))
    return names


@pytest.fixture
def index(tmp_path, monkeypatch):
    """Gives the files' fingerprints and lengths, and the names of those that were decoded."""
    decoded, inspect = [], audio.inspect
    monkeypatch.setattr(audio, "inspect", lambda path: decoded.append(path) or inspect(path))

    def index(paths, manifest="m.csv"):
        decoded.clear()
        clips = read_manifest(manifest_of(paths, tmp_path / manifest)).clips
        indexed = index_audio(clips, tmp_path / "cache").select("content", "end_sample")
        return indexed.rows(), [Path(path).name for path in decoded]

    return index


def manifest_of(paths, manifest):
    manifest.parent.mkdir(exist_ok=True)
    return write_rows(manifest, [{"path": path, "language": "en"} for path in paths])


def test_a_subset_or_superset_with_another_common_folder_decodes_only_new_files(names, index):
    german, decoded = index(names[:30])
    assert len(decoded) == 30
    assert index(names[:1]) == (german[:1], [])
    both, decoded = index(names[:31])
    assert (both[:30], decoded) == (german, ["0.wav"])


def test_other_paths_to_a_file_decode_nothing(names, index, tmp_path):
    expected, _ = index(names)
    (tmp_path / "linked").symlink_to(tmp_path / "corpus" / "de")
    (tmp_path / "link.wav").symlink_to(tmp_path / names[2])
    paths = [f"../{names[0]}", "../linked/1.wav", "../link.wav", tmp_path / names[3]]
    assert index(paths, "subsets/m.csv") == (expected[:4], [])


def test_audio_is_decoded_again_once_it_changes(names, index, tmp_path):
    (first, second), _ = index(names[:2])
    before = (tmp_path / names[0]).stat()
    write_audio(tmp_path / names[0], tone(301, 0.02))
    os.utime(tmp_path / names[0], ns=(before.st_atime_ns, before.st_mtime_ns))
    (changed, same), decoded = index(names[:2])
    assert (changed != first, same, decoded) == (True, second, ["0.wav"])


@pytest.mark.slow
def test_no_flipped_bit_or_cut_in_the_index_is_believed(names, index, tmp_path):
    expected, _ = index(names[:1])
    (path,) = (tmp_path / "cache" / "audio").glob("??")
    whole = path.read_bytes()
    for position in range(len(whole)):
        flipped = bytearray(whole)
        flipped[position] ^= 1 << position % 8
        for damaged in (flipped, whole[:position]):
            path.write_bytes(damaged)
            assert index(names[:1])[0] == expected
            assert index(names[:1]) == (expected, [])


def test_processes_that_index_at_once_lose_nothing(names, index, tmp_path):
    manifests = [manifest_of(names[n::3], tmp_path / f"{n}.csv") for n in range(3)]
    command = [sys.executable, "-c", INDEX_A_MANIFEST]
    processes = [subprocess.Popen([*command, path, tmp_path / "cache"]) for path in manifests]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert index(names)[1] == []


def test_a_cache_that_cannot_be_written_stops_nothing(names, index, tmp_path, capsys):
    (tmp_path / "cache").write_text("a file, which even root cannot write into")
    assert len(index(names)[0]) == len(names)
    assert capsys.readouterr().err.count("Cannot write to") == 1


def test_an_interrupted_check_keeps_what_it_has_decoded(names, index, monkeypatch):
    def stop_halfway(path):
        if next(calls) >= 30:
            raise KeyboardInterrupt
        return inspect(path)

    inspect, calls = audio.inspect, itertools.count()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(inspecting, "num_cores", lambda: 1)
        patch.setattr(audio, "inspect", stop_halfway)
        index(names)
    assert 30 <= len(index(names)[1]) < 36  # a few may have shared the last batch
