"""Whether anyone speaks or sings, whatever the level.

Noise has no harmonics that last, and those of hum and of chords neither glide nor soon change.
"""

import numpy as np
import polars as pl
from scipy.ndimage import uniform_filter1d

from ..audio import SAMPLE_RATE
from ..protocol.windows import Windows
from .glides import FRAMES_PER_SECOND, framed, glide_of, magnitudes_of, peaks_of, slide_of

THRESHOLD = 0.016
"""benchmarks/prediction.py measures it. It was chosen on train and dev."""

_BAND_BINS = slice(5, 64)  # 80 Hz to 1 kHz, where harmonics outlast noise and rooms best
_ENVELOPE_BINS = 25
_APART_FRAMES = 4  # the nearest windows that share no sample
_NEXT_SYLLABLE_FRAMES, _SMOOTHED_FRAMES, _PHRASE_FRAMES = 24, 9, 75
_LASTING_COSINE = 0.3
_PIECE_SECONDS = 8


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


def have_voices(clips: pl.DataFrame) -> np.ndarray:
    """For each clip. Little is decoded beyond the first voice in it."""
    pieces, found = Windows.covering(clips, _PIECE_SECONDS), np.zeros(len(clips), bool)
    places = np.arange(len(pieces)) - np.searchsorted(pieces.clip, pieces.clip)
    turns = np.log2(places + 1).astype(int)
    for turn in np.unique(turns):
        rows = np.flatnonzero((turns == turn) & ~found[pieces.clip])
        for clip, wave in zip(pieces.clip[rows], pieces.waves(rows), strict=True):
            found[clip] = found[clip] or voice_levels(wave).max() > THRESHOLD
    return found
