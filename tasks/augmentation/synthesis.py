"""Synthetic noise and music, which stand in for MUSAN's. Their levels are arbitrary."""

import numpy as np
from scipy import fft

from ..audio import SAMPLE_RATE

_NOISE_SECONDS = 0.5, 8
_BEAT_SECONDS = 0.35, 0.8
_MAJOR_SCALE = np.array([0, 2, 4, 5, 7, 9, 11])
# Each voice's octave above the key note and its notes per bar: bass, two of harmony, melody.
_VOICES = (0, 4), (1, 1), (1, 2), (2, 8)
_CYCLE_SAMPLES = 2048
_MAX_HARMONICS = 12


def generated_noise(generator: np.random.Generator, max_samples: int) -> np.ndarray:
    """One event: white to brown noise with a few resonances, steady or fluctuating."""
    num_samples = min(max_samples, int(generator.uniform(*_NOISE_SECONDS) * SAMPLE_RATE))
    size = fft.next_fast_len(num_samples, real=True) or num_samples
    octaves = np.log2(np.maximum(fft.rfftfreq(size, 1 / SAMPLE_RATE), 60)).astype(np.float32)
    gains_db = -generator.uniform(0, 6) * (octaves - octaves[0])
    for centre, width, peak_db in generator.uniform((7, 0.05, 0), (12.5, 1, 20), (3, 3)).tolist():
        gains_db += peak_db / (1 + ((octaves - centre) / width) ** 2)
    white = generator.standard_normal(2 * len(octaves), np.float32).view(np.complex64)
    noise = np.asarray(fft.irfft(white * np.exp(gains_db * (np.log(10) / 20).item()), size))

    samples_per_swing = int(SAMPLE_RATE / 2 ** generator.uniform(0, 4))
    swings = generator.lognormal(0, generator.uniform(0, 1), num_samples // samples_per_swing + 2)
    ramp = np.linspace(0, 1, samples_per_swing, endpoint=False, dtype=np.float32)
    swings = swings.astype(np.float32)[:, None]
    envelope = (swings[:-1] + np.diff(swings, axis=0) * ramp).ravel()
    return noise[:num_samples] * envelope[:num_samples]


def generated_music(generator: np.random.Generator, max_samples: int) -> np.ndarray:
    """Four voices and a drum play one chord of a major key in each bar."""
    half_beat_samples = int(generator.uniform(*_BEAT_SECONDS) * SAMPLE_RATE / 2)
    bar_samples, tonic_hz = 8 * half_beat_samples, 55 * 2 ** generator.uniform(0, 1)
    chords = generator.integers(7, size=-(-max_samples // bar_samples))
    hits = generator.standard_normal((8 * len(chords), half_beat_samples), np.float32)
    hits *= generator.uniform(0, 1) * _envelope(half_beat_samples, decay_seconds=0.03)
    music = hits.ravel()
    for octave, notes_per_bar in _VOICES:
        roots = np.repeat(chords, notes_per_bar)
        degrees = (roots + 2 * generator.integers(3, size=len(roots))) % 7
        pitches_hz = tonic_hz * 2 ** (octave + _MAJOR_SCALE[degrees] / 12)
        music += _notes(generator, pitches_hz, bar_samples // notes_per_bar).ravel()
    return music[:max_samples]


def _notes(generator: np.random.Generator, pitches_hz: np.ndarray, note_samples: int) -> np.ndarray:
    """One row for each note, all on one random instrument."""
    harmonics = np.arange(1, 1 + min(_MAX_HARMONICS, int(SAMPLE_RATE / 2 / pitches_hz.max())))
    strengths = generator.uniform(0.2, 1, len(harmonics)) / harmonics ** generator.uniform(0.5, 2)
    cycle = np.asarray(fft.irfft(np.append(0, -1j * strengths), _CYCLE_SAMPLES, norm="forward"))
    steps = (pitches_hz * _CYCLE_SAMPLES / SAMPLE_RATE).astype(np.float32)
    phases = np.outer(steps, np.arange(note_samples, dtype=np.float32)).astype(np.int32)
    notes = cycle.astype(np.float32).take(phases & (_CYCLE_SAMPLES - 1))
    return notes * _envelope(note_samples, decay_seconds=generator.uniform(0.15, 2))


def _envelope(num_samples: int, decay_seconds: float) -> np.ndarray:
    seconds = np.arange(num_samples, dtype=np.float32) / SAMPLE_RATE
    without_clicks = np.minimum(1, np.minimum(seconds, seconds[::-1]) / 0.005)
    return without_clicks * np.exp(-seconds / decay_seconds)
