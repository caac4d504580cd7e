"""Whether anyone speaks or sings, whatever the level.

Noise has no harmonics that last, and those of hum and of chords neither glide nor soon change.
"""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.ndimage import maximum_filter1d, minimum_filter1d, uniform_filter1d

from ..audio import SAMPLE_RATE
from ..protocol.windows import Windows
from .glides import FRAMES_PER_SECOND, framed, glide_of, magnitudes_of, peaks_of, slide_of

STEPS_PER_SECOND = 4
THRESHOLD = 0.016
"""benchmarks/prediction.py measures it. It was chosen on train and dev."""

_BAND_BINS = slice(5, 64)  # 80 Hz to 1 kHz, where harmonics outlast noise and rooms best
_ENVELOPE_BINS = 25
_APART_FRAMES = 4  # the nearest windows that share no sample
_NEXT_SYLLABLE_FRAMES, _SMOOTHED_FRAMES, _PHRASE_FRAMES = 24, 9, 75
_LASTING_COSINE = 0.3
_STEP_FRAMES, _PIECE_STEPS = FRAMES_PER_SECOND // STEPS_PER_SECOND, 32
# A gap between voices counts from 4 s on, less a margin of 0.5 s at each side.
_REACH_STEPS, _MARGIN_STEPS = 8, 2


class Steps(NamedTuple):
    """A clip in steps of about a quarter of a second."""

    edges: np.ndarray
    """In samples of its file."""
    is_voiced: np.ndarray
    """Pauses count as voiced."""
    log_levels: np.ndarray

    @property
    def spans(self) -> np.ndarray:
        """The start and end sample of each voiced stretch."""
        changes = np.flatnonzero(np.diff(self.is_voiced, prepend=False, append=False))
        return self.edges[changes].reshape(-1, 2)


def listen(clips: pl.DataFrame) -> Iterator[Steps]:
    """For each clip, of which a few seconds are held at a time."""
    pieces = Windows.covering(clips, _PIECE_STEPS / STEPS_PER_SECOND)
    found = map(_steps_of, pieces.waves(np.arange(len(pieces))), pieces.start_sample)
    for count, end in zip(np.bincount(pieces.clip), clips["end_sample"], strict=True):
        starts, has_voice, log_levels = map(np.concatenate, zip(*islice(found, count), strict=True))
        widened = maximum_filter1d(has_voice, 2 * _REACH_STEPS + 1)
        is_voiced = minimum_filter1d(widened, 2 * (_REACH_STEPS - _MARGIN_STEPS) + 1)
        yield Steps(np.append(starts, end), is_voiced, log_levels)


def have_voices(clips: pl.DataFrame) -> np.ndarray:
    return np.array([steps.is_voiced.any() for steps in listen(clips)])


def _steps_of(wave: np.ndarray, start_sample: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    voice = voice_levels(wave)
    count = max(1, round(len(voice) / _STEP_FRAMES))
    samples, frames = (np.arange(count) * len(each) // count for each in (wave, voice))
    power = np.add.reduceat(np.square(wave - wave.mean()), samples) * count / len(wave)
    has_voice = np.maximum.reduceat(voice, frames) > THRESHOLD
    return start_sample + samples, has_voice, np.log(power + 1e-10) / 2


def voice_levels(wave: np.ndarray) -> np.ndarray:
    """For each 10 ms of a 16 kHz wave. Above `THRESHOLD`, a voice is heard about then."""
    if (num_frames := len(wave) * FRAMES_PER_SECOND // SAMPLE_RATE) <= _NEXT_SYLLABLE_FRAMES:
        return np.zeros(max(1, num_frames))
    peaks = peaks_of(magnitudes_of(framed(wave), _BAND_BINS), _ENVELOPE_BINS)
    ripples = peaks - 1
    ripples /= np.linalg.norm(ripples, axis=1, keepdims=True) + 1e-6
    lasting = _likeness(ripples, _APART_FRAMES).clip(0, _LASTING_COSINE)
    changing = 1 - _likeness(ripples, _NEXT_SYLLABLE_FRAMES).clip(0) ** 2
    return uniform_filter1d(glide_of(slide_of(peaks)) * lasting * changing, _PHRASE_FRAMES)


def _likeness(ripples: np.ndarray, lag_frames: int) -> np.ndarray:
    cosines = (ripples[:-lag_frames] * ripples[lag_frames:]).sum(axis=1)
    return uniform_filter1d(np.pad(cosines, lag_frames // 2, "edge"), _SMOOTHED_FRAMES)
