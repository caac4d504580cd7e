"""Singing voice detection from pitch glides.

Most instruments hold a note and drums have no pitch, but a voice keeps sliding, and all of its
harmonics slide together. docs/vocals.md compares this cue with others.
"""

import numpy as np
from scipy.ndimage import uniform_filter1d

from ..audio import SAMPLE_RATE
from .glides import FRAMES_PER_SECOND as FRAMES_PER_SECOND
from .glides import STEADY_FRAMES, framed, glide_of, magnitudes_of, peaks_of, slide_of

# Part of cache keys and results: give it a new number whenever the spans would change.
DETECTOR = "pitch-glide-1"
# The two settings chosen by benchmarks/vocal_detectors.py.
LEVEL_EXPONENT = 0.125
THRESHOLD = 0.04

_BAND_BINS = slice(16, 256)  # 250 Hz to 4 kHz
_ENVELOPE_BINS = 15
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
    frames, margin = framed(wave), STEADY_FRAMES // 2 + 1
    slide, power = np.empty((2, len(frames)))
    for start in range(0, len(frames), _BLOCK_FRAMES):
        first, end = max(0, start - margin), start + _BLOCK_FRAMES
        magnitudes = magnitudes_of(frames[first : end + margin], _BAND_BINS)
        inside = slice(start - first, end - first)
        slide[start:end] = slide_of(peaks_of(magnitudes, _ENVELOPE_BINS))[inside]
        power[start:end] = np.square(magnitudes[inside]).sum(axis=1)
    glide = uniform_filter1d(glide_of(slide), FRAMES_PER_SECOND)
    level = np.exp(uniform_filter1d(np.log(power), FRAMES_PER_SECOND))
    return glide, np.minimum(level / np.percentile(level, 90), 1)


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
