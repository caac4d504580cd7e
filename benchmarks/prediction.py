"""Measure `no_speech`, `unknown`, segments and a warm call.

    python benchmarks/prediction.py voice MANIFEST SPLIT...   # also takes a corpus of songs
    python benchmarks/prediction.py unknown RUN SPLIT...      # a run that lacks some languages
    python benchmarks/prediction.py segments RUN MANIFEST SPLIT
    python benchmarks/prediction.py call RUN CHECKPOINT       # the run's upstream, as a Hub name

`voice` adds 200 seeded sounds of each kind, of 1 to 20 s and 1 to 40 dB below full scale. Noise
is of four colours, and may be band-limited, modulated or in bursts. Hum has up to 40 harmonics.
Chords are held or change up to four times a second.

`unknown` sets two thresholds for each rule: on dev, as `predict` does, and on the split's own
known languages, so that the rules are compared at exactly 5% false rejections.

`segments` splices 30 recordings of 60 s, from turns of 5 to 15 s. They draw on 2, 3 or all
languages in turn. A turn's pauses count as its language, and there is no collar.
"""

import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

import numpy as np
import polars as pl
import soundfile
from scipy import signal

from lidbench.bench.speed.timing import seconds_of
from lidbench.leaderboard.record.storage import read_result, read_scores, scores_of
from lidbench.tasks import audio
from lidbench.tasks.audio import SAMPLE_RATE
from lidbench.tasks.manifest.reader import read_manifest
from lidbench.tasks.metrics.diarisation import pooled
from lidbench.tasks.protocol.windows import holding
from lidbench.tasks.rttm import Recording, Turn, write_rttm
from lidbench.tasks.vocals.presence import have_voices

Random = np.random.Generator


def silence(random: Random, time: np.ndarray) -> np.ndarray:
    return random.integers(-1, 2, len(time)) / 32768 * random.integers(2)


def noise(random: Random, time: np.ndarray) -> np.ndarray:
    hertz = np.fft.rfftfreq(len(time), 1 / SAMPLE_RATE).clip(10)
    spectrum = np.fft.rfft(random.normal(size=len(time))) * hertz ** (random.integers(-2, 2) / 2)
    wave, low = np.fft.irfft(spectrum, len(time)), random.uniform(100, 1900)
    band = signal.butter(
        4, [low, low * random.uniform(1.3, 4)], "band", fs=SAMPLE_RATE, output="sos"
    )
    swell = 1 + 0.9 * np.sin(2 * np.pi * random.uniform(0.2, 6) * time)
    bursts = np.exp(-(time % random.uniform(0.2, 1)) * random.uniform(5, 60))
    return [wave, wave, signal.sosfilt(band, wave), wave * swell, wave * bursts][random.integers(5)]


def note(hertz: float, time: np.ndarray, harmonics: int, fall: float) -> np.ndarray:
    numbers = np.arange(1, min(harmonics, int(7900 / hertz)) + 1)
    return numbers**-fall @ np.sin(2 * np.pi * hertz * numbers[:, None] * time)


def hum(random: Random, time: np.ndarray) -> np.ndarray:
    hertz = random.choice([50, 60, 100, 120, random.uniform(80, 1000)])
    wave = note(hertz, time, random.choice([1, 3, 6, 12, 40]), random.uniform(0, 2))
    return wave / wave.std() + random.choice([0, 0.003, 0.03, 0.3]) * random.normal(size=len(time))


def chords(random: Random, time: np.ndarray) -> np.ndarray:
    size = int(random.choice([0.25, 0.5, 1, 2, 60]) * SAMPLE_RATE)
    timbre, decay, parts = (
        (random.choice([1, 3, 6, 12]), random.uniform(0.7, 2)),
        random.choice([0, 2, 6]),
        [],
    )
    for start in range(0, len(time), size):
        own = time[: min(size, len(time) - start)]
        semitones = (
            random.integers(28)
            + np.array([0, random.choice([3, 4]), 7, 10])[: random.choice([3, 4])]
        )
        parts.append(
            sum(note(110 * 2 ** (n / 12), own, *timbre) for n in semitones) * np.exp(-decay * own)
        )
    wave = np.concatenate(parts)
    return wave / wave.std() + random.choice([0, 0.003, 0.03]) * random.normal(size=len(time))


def sound(kind: Callable[[Random, np.ndarray], np.ndarray], seed: int) -> np.ndarray:
    random = np.random.default_rng(seed)
    wave = kind(random, np.arange(random.choice([1, 3, 5, 10, 20]) * SAMPLE_RATE) / SAMPLE_RATE)
    gain = 1 if kind is silence else 10 ** (-random.uniform(1, 40) / 20) / abs(wave).max()
    return (gain * wave).astype(np.float32)


def voice(manifest: str, *splits: str) -> None:
    clips = read_manifest(Path(manifest)).clips
    sets = {split: map(audio.read, clips.filter(split=split)["path"]) for split in splits}
    for kind in (silence, noise, hum, chords):
        sets[kind.__name__] = map(sound, [kind] * 200, range(200))
    for name, waves in sets.items():
        found = [have_voices(holding([wave]))[0] for wave in waves]
        print(f"{name}: {len(found) - sum(found)} of {len(found)} are no_speech")


def unknown(run: str, *splits: str) -> None:
    from lidbench.bench.prediction.rejection import DEFAULT_SHARE, Rejection

    result = read_result(Path(run))
    rejection = Rejection(result, result["data"]["languages"], DEFAULT_SHARE)
    dev = scores_of(result, read_scores(Path(run), "dev")).closed_set()
    for split in splits:
        scores = scores_of(result, read_scores(Path(run), split))
        is_known = scores.truth >= 0
        rules = {
            "top probability": (
                scores.logp.max(axis=1),
                np.quantile(dev.logp.max(axis=1), DEFAULT_SHARE),
            ),
            "familiarity": (
                rejection.familiarity(scores.log_likelihoods),
                rejection.threshold,
            ),
        }
        for rule, (values, on_dev) in rules.items():
            known, new = values[is_known], values[~is_known]
            exact = np.quantile(known, DEFAULT_SHARE)
            print(
                f"{split}, {rule}: at 5% false rejections, {np.mean(new < exact):.1%} "
                f"of {len(new)} clips; at dev's threshold, {np.mean(new < on_dev):.1%} "
                f"with {np.mean(known < on_dev):.1%} false rejections"
            )


def spliced(clips: pl.DataFrame, number: int) -> Iterator[tuple[Turn, np.ndarray]]:
    random, languages = np.random.default_rng(number), clips["language"].unique().sort().to_list()
    pool = random.permutation(languages)[: [2, 3, None][number % 3]].tolist()
    start, language = 0.0, None
    while start < 60:
        language = str(random.choice([each for each in pool if each != language]))
        left, wave = 60 - start, np.zeros(0, np.float32)
        size = round((left if left <= 15 else random.uniform(5, min(15, left - 5))) * SAMPLE_RATE)
        for path in np.resize(random.permutation(clips.filter(language=language)["path"]), 30):
            wave = wave if len(wave) >= size else np.append(wave, audio.read(path))
        yield Turn(start, end := round(start + size / SAMPLE_RATE, 3), language), wave[:size]
        start = end


def segments(run: str, manifest: str, split: str) -> None:
    from lidbench.bench import predict

    clips, turns = read_manifest(Path(manifest)).clips.filter(split=split), {}
    with tempfile.TemporaryDirectory() as folder:
        for number in range(30):
            turns[Recording(str(number))], waves = zip(*spliced(clips, number), strict=True)
            soundfile.write(f"{folder}/{number}.flac", np.concatenate(waves), SAMPLE_RATE)
        write_rttm(reference := Path(folder, ".rttm"), turns)
        for name, step in (("timeline", 10), ("segments", None)):
            verdicts = predict(run, folder, step, reference=reference)
            error = pooled(verdict["diarisation"] for verdict in verdicts)
            print(name, *(f"{key} {value:.3f}" for key, value in error.items()))


def call(run: str, checkpoint: str) -> None:
    import transformers

    from lidbench.bench import load_run
    from lidbench.upstreams.card import PROBE_FILE

    wave, model = np.resize(audio.read(PROBE_FILE), 3 * SAMPLE_RATE), load_run(run)
    pipeline = transformers.pipeline("audio-classification", checkpoint, dtype="float32")
    rounds = [(seconds_of(model, wave, SAMPLE_RATE), seconds_of(pipeline, wave)) for _ in range(25)]
    ours, theirs = (median(side[5:]) for side in zip(*rounds, strict=True))
    print(
        f"load_run {1000 * ours:.0f} ms, pipeline {1000 * theirs:.0f} ms: {theirs / ours:.1f} times"
    )


if __name__ == "__main__":
    {job.__name__: job for job in (voice, unknown, segments, call)}[sys.argv[1]](*sys.argv[2:])
