"""Singing voice detection from pitch glides.

Most instruments hold a note and drums have no pitch, but a voice keeps sliding, and all of its
harmonics slide together. docs/vocals.md compares this cue with others.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft
from scipy.ndimage import uniform_filter1d

from ..audio import SAMPLE_RATE

# Part of cache keys and results: give it a new number whenever the spans would change.
DETECTOR = "pitch-glide-1"
FRAMES_PER_SECOND = 100
# The two settings chosen by benchmarks/vocal_detectors.py.
LEVEL_EXPONENT = 0.125
THRESHOLD = 0.04

_WINDOW = np.hanning(641)[:-1].astype(np.float32)  # 40 ms
_FFT_SAMPLES = 1024
_BAND_BINS = slice(16, 256)  # 250 Hz to 4 kHz
_ENVELOPE_BINS = 15
_MAGNITUDE_FLOOR = 1e-5  # below the noise of 16-bit audio
_STEADY_FRAMES = 25
_SLIDE_FRAMES = 3
_SHORTEST_FRAMES = 50  # of a span, and of a pause between two
_BLOCK_FRAMES = 1000


def detect_vocals(wave: np.ndarray) -> list[tuple[float, float]]:
    """The sung (start, end) spans of a 16 kHz mono song, in seconds and in order.

    Level is judged against the song's own loud parts, so pass minutes rather than seconds.
    Audio shorter than half a second has no spans.
    """
    if len(wave) * FRAMES_PER_SECOND < _SHORTEST_FRAMES * SAMPLE_RATE:
        return []
    glide, level = glide_and_level(wave)
    return to_spans(glide * level**LEVEL_EXPONENT > THRESHOLD)


def glide_and_level(wave: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Per frame, averaged over a second: the pitch glide, and the relative vocal-band power."""
    hop = SAMPLE_RATE // FRAMES_PER_SECOND
    # Window i is centred on the middle of frame i.
    padded = np.pad(wave.astype(np.float32, copy=False), (len(_WINDOW) - hop) // 2, "reflect")
    windows = sliding_window_view(padded, len(_WINDOW))[::hop]
    slide, power = np.empty((2, len(windows)))
    margin = _STEADY_FRAMES // 2 + 1
    for start in range(0, len(windows), _BLOCK_FRAMES):
        first, end = max(0, start - margin), start + _BLOCK_FRAMES
        spectra = np.asarray(fft.rfft(windows[first : end + margin] * _WINDOW, _FFT_SAMPLES))
        magnitudes = np.abs(spectra[:, _BAND_BINS]) + _MAGNITUDE_FLOOR
        inside = slice(start - first, end - first)
        slide[start:end] = _slide(magnitudes)[inside]
        power[start:end] = np.square(magnitudes[inside]).sum(axis=1)
    # The short signed mean cancels chance matches before the sign is dropped.
    glide = uniform_filter1d(np.abs(uniform_filter1d(slide, _SLIDE_FRAMES)), FRAMES_PER_SECOND)
    level = np.exp(uniform_filter1d(np.log(power), FRAMES_PER_SECOND))
    return glide, np.minimum(level / np.percentile(level, 90), 1)


def _slide(magnitudes: np.ndarray) -> np.ndarray:
    """Per frame, the harmonics' common movement in frequency: positive up, negative down."""
    peaks = magnitudes / uniform_filter1d(magnitudes, _ENVELOPE_BINS, axis=1)
    peaks -= uniform_filter1d(peaks, _STEADY_FRAMES, axis=0)
    # The slope, at zero shift, of the correlation between the previous spectrum and the next.
    before, after = peaks[:-2], peaks[2:]
    slope = before[:, :-1] * after[:, 1:] - before[:, 1:] * after[:, :-1]
    return np.pad(2 * slope.mean(axis=1), 1)


def to_spans(sung: np.ndarray) -> list[tuple[float, float]]:
    """Runs of true frames in seconds, after closing short pauses and dropping short runs."""
    edges = np.flatnonzero(np.diff(sung, prepend=False, append=False))
    brief = np.flatnonzero(edges[2::2] - edges[1:-1:2] < _SHORTEST_FRAMES)
    runs = np.delete(edges, np.concatenate([2 * brief + 1, 2 * brief + 2])).reshape(-1, 2)
    return [
        (start / FRAMES_PER_SECOND, end / FRAMES_PER_SECOND)
        for start, end in runs.tolist()
        if end - start >= _SHORTEST_FRAMES
    ]
