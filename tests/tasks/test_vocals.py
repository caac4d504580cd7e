"""The vocal detector on synthetic music, on speech and on songs with word timings."""

import csv
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby, pairwise

import numpy as np
import pytest
from helpers import DEMO, SHARED_CORPORA, needs_shared, tone
from sklearn.metrics import balanced_accuracy_score

from lidbench.tasks import audio, vocals
from lidbench.tasks.vocals import detect_vocals

RATE = audio.SAMPLE_RATE


def harmonics(pitch_hz):
    phase = 2 * np.pi * np.cumsum(pitch_hz) / RATE
    return 0.1 * sum(np.sin(number * phase) / number for number in range(1, 13))


def band(seconds):
    """A chord that changes every two seconds, and a drum."""
    time = np.arange(seconds * RATE) / RATE
    root_hz = np.array([131, 175, 196])[(time // 2).astype(int) % 3]
    drum = np.random.default_rng(0).normal(size=len(time)) * np.exp(-30 * (time % 0.5))
    return sum(harmonics(root_hz * ratio) for ratio in (1, 1.26, 1.5)) / 2 + 0.1 * drum


def voice(seconds):
    return harmonics(260 * (1 + 0.03 * np.sin(2 * np.pi * 5.5 * np.arange(seconds * RATE) / RATE)))


@pytest.fixture(scope="module")
def song():
    wave = band(24)
    wave[4 * RATE : 11 * RATE] += voice(7)
    wave[18 * RATE :] += voice(6)
    return wave.astype(np.float32)


@pytest.mark.parametrize("gain", [1, 0.01, 30_000])
def test_finds_a_voice_over_a_band_at_any_gain(song, gain):
    np.testing.assert_allclose(detect_vocals(gain * song), [(4, 11), (18, 24)], atol=0.5)


def test_finds_a_short_verse_in_long_silence():
    wave = np.pad(voice(4), 30 * RATE)
    np.testing.assert_allclose(detect_vocals(wave), [(30, 34)], atol=0.5)


@pytest.mark.parametrize(
    "wave",
    [
        np.zeros(5 * RATE),
        np.full(5 * RATE, 0.3),
        tone(440, 5),
        band(10),
        np.random.default_rng(0).normal(0, 0.1, 30 * RATE),
    ],
    ids=["silence", "constant", "tone", "band", "noise"],
)
@pytest.mark.filterwarnings("error")
def test_no_voice_gives_no_spans(wave):
    assert detect_vocals(wave) == []


@pytest.mark.parametrize("num_samples", [0, 1, 399, 7999, 8000, 8159, 160_000, 160_161])
def test_spans_stay_inside_audio_of_any_length(num_samples):
    expected = [(0, num_samples // 160 / 100)] if num_samples >= RATE / 2 else []
    assert detect_vocals(voice(11)[:num_samples]) == expected


def test_speech_counts_as_vocal():
    wave = np.concatenate([audio.read(path) for path in sorted((DEMO / "audio").iterdir())[::17]])
    assert sum(end - start for start, end in detect_vocals(wave)) > 0.8 * len(wave) / RATE


def test_blocks_leave_no_seams(song, monkeypatch):
    in_blocks = vocals.glide_and_level(song)
    monkeypatch.setattr(vocals, "_BLOCK_FRAMES", len(song))
    np.testing.assert_allclose(in_blocks, vocals.glide_and_level(song), atol=1e-7)


def test_threads_agree_and_the_input_is_only_read(song):
    wave = song.copy()
    wave.flags.writeable = False
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(detect_vocals, [wave] * 4)) == [detect_vocals(song)] * 4


@pytest.mark.parametrize("seed", range(20))
def test_short_pauses_close_and_short_runs_go(seed):
    random = np.random.default_rng(seed)
    sung = np.repeat(random.random(seed) < 0.5, random.choice([1, 49, 50, 120], seed))
    runs = []
    for value, frames in groupby(range(len(sung)), sung.__getitem__):
        first, *rest = frames
        if value:
            start = runs.pop()[0] if runs and first - runs[-1][1] < 50 else first
            runs.append((start, first + len(rest) + 1))
    assert vocals.to_spans(sung) == [(a / 100, b / 100) for a, b in runs if b - a >= 50]


@needs_shared
def test_agrees_with_the_word_timings_of_the_dev_songs():
    def rows(name):
        return csv.DictReader((SHARED_CORPORA / "singing" / name).read_text("utf-8").splitlines())

    truth, found = [], []
    for row in rows("manifest.csv"):
        if row["split"] == "dev":
            wave = audio.read(SHARED_CORPORA / "singing" / row["path"])
            words = [(float(word["start"]), float(word["end"])) for word in rows(row["words"])]
            words += [(a[1], b[0]) for a, b in pairwise(words) if b[0] - a[1] < 0.5]  # breaths
            time = np.arange(0, len(wave) / RATE, 0.1)[:, None]
            for marks, spans in ((truth, words), (found, detect_vocals(wave))):
                starts, ends = np.transpose(spans)
                marks.extend(((starts <= time) & (time < ends)).any(axis=1))
    assert balanced_accuracy_score(truth, found) > 0.8
