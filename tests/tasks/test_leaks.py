"""The audit hears copies, and only copies."""

import json
from itertools import pairwise
from pathlib import Path

import av
import numpy as np
import polars as pl
import pytest
import scipy.signal
import soxr
from helpers import DEMO, SHARED_CORPORA, needs_shared, tone, write_audio, write_rows

from lidbench import UserError
from lidbench.bench import predict, run, sweep
from lidbench.tasks import audio
from lidbench.tasks.audio import copies, sketch
from lidbench.tasks.protocol.checking import check_corpus

RATE = audio.SAMPLE_RATE


def encode(path, wave, codec, rate, kilobits):
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, rate=rate, layout="mono")
        stream.bit_rate = kilobits * 1000
        samples = soxr.resample(wave, RATE, rate)[None]
        frame = av.AudioFrame.from_ndarray(samples, format="flt", layout="mono")
        frame.sample_rate = rate
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return path


def telephone(wave):
    band = scipy.signal.butter(4, [300, 3400], "bandpass", fs=RATE, output="sos")
    return soxr.resample(scipy.signal.sosfilt(band, wave), RATE, 8000)


def hiss(seconds, level, seed=0):
    return np.random.default_rng(seed).normal(0, level, round(seconds * RATE)).astype(np.float32)


COPIES = {
    "wav": lambda path, wave: write_audio(path("wav"), wave),
    "44.1 kHz": lambda path, wave: write_audio(
        path("flac"), soxr.resample(wave, RATE, 44100), 44100
    ),
    "telephone": lambda path, wave: write_audio(path("wav"), telephone(wave), 8000, subtype="ULAW"),
    "mp3": lambda path, wave: encode(path("mp3"), wave, "libmp3lame", 44100, 64),
    "opus": lambda path, wave: encode(path("opus"), wave, "libopus", 48000, 16),
    "aac": lambda path, wave: encode(path("aac"), wave, "aac", 22050, 32),
    "quieter and inverted": lambda path, wave: write_audio(path("wav"), wave / -30),
    "cut": lambda path, wave: write_audio(path("wav"), wave[len(wave) // 4 + 7 : -1234]),
    "padded": lambda path, wave: write_audio(path("wav"), np.pad(wave, (5 * RATE + 11, RATE))),
    "noisy": lambda path, wave: write_audio(
        path("wav"), wave + hiss(60, wave.std() / 10)[: len(wave)]
    ),
}


@pytest.fixture(scope="module")
def demo():
    """Six of the demo's longer training clips in each language."""
    rows = pl.read_csv(DEMO / "manifest.csv").filter(split="train").sort("path").to_dicts()
    rows = [row | {"path": DEMO / row["path"]} for row in rows]
    rows = [row for row in rows if row["path"].stat().st_size > 8000]
    kept = pl.DataFrame({"language": [row["language"] for row in rows]}).with_row_index()
    kept = kept.group_by("language").head(6)["index"].sort()
    return [{key: rows[n][key] for key in ("path", "language", "split")} for n in kept]


def with_dev(rows):
    return [row | {"split": "dev"} if n % 6 == 5 else row for n, row in enumerate(rows)]


def check(tmp_path, rows, official=False):
    (tmp_path / "m.corpus.json").write_text(json.dumps({"official": official}))
    return check_corpus(str(write_rows(tmp_path / "m.csv", rows)), tmp_path / "cache")


def as_test(path, language="eng", **span):
    return {"path": path, "language": language, "split": "test", **span}


@pytest.mark.parametrize("kind", COPIES)
def test_a_copy_in_test_stops_the_run_and_names_its_original(kind, demo, tmp_path):
    planted = [
        as_test(
            COPIES[kind](lambda suffix, n=n: tmp_path / f"{n}.{suffix}", audio.read(row["path"]))
        )
        for n, row in enumerate(demo[::5])
    ]
    with pytest.raises(UserError) as stop:
        check(tmp_path, [*with_dev(demo), *planted])
    lines = [f"m.csv line {32 + n}: the same audio as m.csv line {2 + 5 * n}" for n in range(6)]
    assert sorted(line.strip() for line in str(stop.value).split("\n")[1:-1]) == lines


def test_a_copy_is_found_where_it_lies_to_the_sample(demo, tmp_path):
    waves = [audio.read(row["path"]) for row in demo[:12]]
    long = write_audio(
        tmp_path / "long.wav", soxr.resample(np.concatenate(waves), RATE, 22050), 22050
    )

    def file(path, stage):
        info = audio.inspect(path)
        return copies.File(str(path), sketch.Sketch(info.num_samples, lambda: info.sketch), stage)

    found = copies.find_copies([file(row["path"], 1) for row in demo], [file(long, 0)])
    starts = np.cumsum([0, *map(len, waves[:-1])])
    assert [(Path(c.path), c.shift) for c in found] == [
        (row["path"], start) for row, start in zip(demo, starts, strict=False)
    ]


@pytest.mark.parametrize("seed", range(3))
def test_coherence_is_scipys(seed, demo):
    wave = audio.read(demo[seed]["path"])
    other = wave + hiss(60, wave.std() / 2, seed)[: len(wave)]
    _, expected = scipy.signal.coherence(wave, other, nperseg=512, detrend=False)
    lag, coherence = copies.coherence(wave, np.roll(other, 37 * seed))
    assert lag == 37 * seed
    np.testing.assert_allclose(coherence, expected[6:64], atol=0.05)


def test_silence_hiss_and_tones_are_no_copies(demo, tmp_path):
    time = np.arange(3 * RATE) / RATE
    beeps = 0.3 * np.sin(2 * np.pi * 440 * time) * np.sin(2 * np.pi * time).clip(0) ** 2
    chirp = 0.3 * scipy.signal.chirp(time, 200, 3, 2000)
    blanks = [np.zeros(RATE), hiss(3, 3e-4), 0.3 * np.sin(2 * np.pi * 1000 * time), beeps]
    rows = with_dev(demo)
    for n, wave in enumerate(blanks):
        rows.append(demo[0] | {"path": write_audio(tmp_path / f"{n}.wav", wave)})
        rows.append(as_test(write_audio(tmp_path / f"{n}.flac", wave)))
        rows.append(as_test(write_audio(tmp_path / f"{n}-quiet.wav", wave / 2)))
    for n, split in enumerate(("train", "test")):
        path = write_audio(tmp_path / f"chirp{n}.wav", chirp + hiss(3, 0.01, n))
        rows.append(demo[0] | {"path": path, "split": split})
    rows.append(demo[0] | {"path": write_audio(tmp_path / "low.wav", tone(300, 3))})
    rows.append(as_test(write_audio(tmp_path / "high.wav", tone(900, 3))))  # in the same noise
    facts = check(tmp_path, rows)
    assert facts["audit"]["overlapping_train"] == facts["audit"]["heard_recordings"] == {}
    assert facts["audit"]["without_sound"] == {"test": 4, "train": 2}
    assert "2 clip(s) of train have no sound: m.csv line 32, m.csv line 35." in facts["notes"]


def test_a_loud_and_steady_passage_hides_no_copy(demo, tmp_path):
    wave = np.concatenate([*(audio.read(row["path"]) for row in demo[:5]), hiss(5, 0.25)])
    rows = [demo[0] | {"path": write_audio(tmp_path / "a.wav", wave)}, *with_dev(demo[5:])]
    with pytest.raises(UserError, match="the same audio as"):
        check(tmp_path, [*rows, as_test(write_audio(tmp_path / "b.wav", wave / 2))])


def test_a_shared_jingle_is_no_copy(demo, tmp_path):
    jingle, *waves = (audio.read(row["path"]) for row in demo[:7])
    first, second = (np.concatenate([jingle[: 2 * RATE], *waves[n : n + 3]]) for n in (0, 3))
    rows = [*with_dev(demo[7:]), as_test(write_audio(tmp_path / "b.wav", second))]
    facts = check(tmp_path, [*rows, demo[0] | {"path": write_audio(tmp_path / "a.wav", first)}])
    assert facts["audit"]["overlapping_train"] == facts["audit"]["heard_recordings"] == {}


def test_nor_is_other_speech_over_the_same_background(demo, tmp_path):
    bed = np.concatenate([audio.read(row["path"]) for row in demo[:6]])[::-1]
    rows = with_dev(demo[18:])
    for n, row in enumerate(demo[6:18]):
        wave = audio.read(row["path"])
        path = write_audio(
            tmp_path / f"{n}.wav", wave + bed[: len(wave)] * wave.std() / bed.std() / 5
        )
        rows.append(as_test(path) if n % 2 else row | {"path": path})
    assert check(tmp_path, rows)["audit"]["overlapping_train"] == {}


def test_a_recording_in_another_order_is_a_copy(demo, tmp_path):
    waves = [audio.read(row["path"]) for row in demo[:10]]
    rows = [demo[0] | {"path": write_audio(tmp_path / "a.wav", np.concatenate(waves))}]
    rows.append(as_test(write_audio(tmp_path / "b.wav", np.concatenate(waves[::-1]))))
    with pytest.raises(UserError, match=r"line 3: the same audio as m\.csv line 2"):
        check(tmp_path, [*rows, *with_dev(demo[10:])])
    edges = np.cumsum([0, *map(len, waves[::-1])]) / RATE
    spans = [rows[1] | {"start": start, "end": end} for start, end in pairwise(edges)]
    found = check(tmp_path, [rows[0], *spans, *with_dev(demo[10:])], official=True)
    assert found["audit"]["overlapping_train"] == {"test": 10}


def test_the_other_side_of_a_call_is_heard(demo, tmp_path):
    sides = [audio.read(row["path"], 0, 2 * RATE) for row in demo[:2]]
    call = write_audio(tmp_path / "call.wav", np.stack(sides, axis=1))
    rows = [demo[0] | {"path": call, "channel": "A"}, as_test(call, channel="B")]
    found = check(tmp_path, [*rows, *with_dev(demo[2:])])["audit"]
    assert (found["overlapping_train"], found["heard_recordings"]) == ({}, {"test": 1})


@pytest.fixture
def recordings(demo, tmp_path):
    """A recording for each language, cut into adjacent spans."""
    rows = []
    for n in range(0, 30, 6):
        wave = np.concatenate([audio.read(row["path"]) for row in demo[n : n + 6]])
        path = write_audio(tmp_path / f"{n}.wav", wave)
        splits = ["train", "train", "train", "dev", "test", "test"]
        spans = [{"split": name, "start": 3 * k, "end": 3 * k + 3} for k, name in enumerate(splits)]
        rows += [demo[n] | {"path": path} | span for span in spans]
    return rows


def test_spans_of_a_copied_recording_are_heard_and_stop_where_they_overlap(recordings, tmp_path):
    wave = np.pad(audio.read(recordings[0]["path"]), (RATE, 0))
    copy = encode(tmp_path / "copy.mp3", wave, "libmp3lame", 44100, 64)
    seen = [row for row in recordings if row["split"] != "test"]
    facts = check(tmp_path, [*seen, as_test(copy, start=13, end=16)])
    assert facts["audit"]["heard_recordings"] == {"dev": 5, "test": 1}
    with pytest.raises(UserError, match=r"line 22: the same audio as m\.csv line 5"):
        check(tmp_path, [*seen, as_test(copy, start=12.5, end=16)])


@pytest.mark.slow
def test_shared_recordings_and_a_publishers_overlap_show_on_the_page(recordings, tmp_path):
    repeat = recordings[0] | {"split": "test"}
    facts = check(tmp_path, [*recordings, repeat], official=True)
    assert [facts["splits"]["test"][key] for key in ("heard_clips", "repeated_clips")] == [11, 1]
    found = sweep(data=str(tmp_path / "m.csv"), upstream="fbank", head="lda")
    page = Path(found["leaderboard"]).read_text("utf-8")
    assert "Recordings seen in training" in page and "1 clip also in training" in page


def test_predict_takes_a_channel_and_reports_lost_time(demo, tmp_path, capsys):
    trained = run(
        data=str(write_rows(tmp_path / "m.csv", with_dev(demo))),
        upstream="fbank",
        train={"epochs": 1},
    )
    sides = [audio.read(row["path"], 0, 2 * RATE) for row in (demo[0], demo[-2])]
    call = write_audio(tmp_path / "call.wav", np.stack(sides, axis=1))
    alone = [write_audio(tmp_path / f"{n}.wav", side) for n, side in enumerate(sides)]
    files = [f"{call}#channel=0", f"{call}#channel=1", *alone, damaged_mp3(demo, tmp_path)]
    heard = [clip["probabilities"] for clip in predict(trained["run_dir"], files)]
    assert heard[:2] == heard[2:4] and heard[0] != heard[1]
    assert "Damage cost 1 file(s) some audio: a.mp3" in capsys.readouterr().err


@pytest.mark.parametrize("speakers", [False, True])
def test_made_splits_keep_copies_together(speakers, demo, tmp_path):
    rows = []
    for n, row in enumerate(demo):
        copy = write_audio(tmp_path / f"{n}.wav", audio.read(row["path"]) / 2)
        rows += [{"path": path, "language": row["language"]} for path in (row["path"], copy)]
    rows = [row | {"speaker": f"s{n}"} for n, row in enumerate(rows)] if speakers else rows
    facts = check(tmp_path, rows)
    assert facts["audit"]["heard_recordings"] == {}
    assert [facts["splits"][split]["clips"] for split in ("train", "dev", "test")] == [40, 10, 10]


def test_a_second_check_decodes_nothing_and_a_lost_sketch_is_made_again(
    demo, tmp_path, monkeypatch
):
    rows = [*with_dev(demo), as_test(write_audio(tmp_path / "a.wav", audio.read(demo[0]["path"])))]
    first = check(tmp_path, rows, official=True)
    assert first["audit"]["overlapping_train"] == {"test": 1}
    with monkeypatch.context() as patch:
        patch.delattr("lidbench.tasks.audio.decoders.missing_or_empty")
        assert check(tmp_path, rows, official=True) == first
    for path in (tmp_path / "cache" / "audio").glob("*.*"):
        path.write_bytes(path.read_bytes()[::-1])
    assert check(tmp_path, rows, official=True) == first


def test_processes_find_what_threads_do(demo, tmp_path, monkeypatch):
    (tmp_path / "bad.wav").write_text("no audio")
    copy = write_audio(tmp_path / "a.wav", audio.read(demo[0]["path"]))
    rows = [*with_dev(demo), as_test(copy), as_test(tmp_path / "bad.wav")]
    (tmp_path / "m.corpus.json").write_text('{"official": true}')
    manifest = str(write_rows(tmp_path / "m.csv", rows))
    on_threads = check_corpus(manifest, tmp_path / "one", skip_bad_audio=True)
    monkeypatch.setattr("lidbench._utils.processes._BRIEF_SECONDS", -100)
    monkeypatch.setattr("lidbench.tasks.audio.inspecting.num_cores", lambda: 2)
    assert check_corpus(manifest, tmp_path / "other", skip_bad_audio=True) == on_threads
    assert (len(on_threads["bad_audio"]), on_threads["splits"]["test"]["repeated_clips"]) == (1, 1)


def test_comparisons_grow_with_the_files_and_not_with_their_pairs(demo, tmp_path, monkeypatch):
    wave, calls, compare = audio.read(demo[0]["path"]), [], copies.coherence
    monkeypatch.setattr(copies, "coherence", lambda *waves: calls.append(1) or compare(*waves))
    rows = with_dev(demo[1:])
    for n in range(60):
        path = write_audio(tmp_path / f"{n}.wav", wave * (0.3 + n / 100))
        rows.append(as_test(path) if n % 2 else demo[0] | {"path": path})
    assert check(tmp_path, rows, official=True)["audit"]["overlapping_train"] == {"test": 30}
    assert len(calls) <= 30 * 6


def damaged_mp3(demo, tmp_path):
    path = encode(tmp_path / "a.mp3", audio.read(demo[0]["path"]), "libmp3lame", 44100, 64)
    content = path.read_bytes()
    path.write_bytes(content[:9000] + bytes(range(209)) * 4 + content[9836:])
    return path


def test_lost_time_is_reported(demo, tmp_path):
    notes = check(tmp_path, [*with_dev(demo[1:]), as_test(damaged_mp3(demo, tmp_path))])["notes"]
    assert notes[0].startswith("Damage cost 1 file(s) some audio: a.mp3 (0.")


def test_the_demo_repeats_nothing(tmp_path):
    found = check_corpus(str(DEMO), tmp_path)["audit"]
    assert found["overlapping_train"] == found["heard_recordings"] == found["without_sound"] == {}


@needs_shared
@pytest.mark.slow
def test_people_who_read_the_same_prompts_are_no_copies(tmp_path):
    found = check_corpus(str(SHARED_CORPORA / "speech"), tmp_path)["audit"]
    assert found["overlapping_train"] == found["heard_recordings"] == found["without_sound"] == {}
