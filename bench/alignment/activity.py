"""Vocal activity from energy. In a mixture it finds only silence; in separated vocals, rests."""

import numpy as np

from ...tasks.audio import SAMPLE_RATE
from ...tasks.vocals import FRAMES_PER_SECOND, to_spans

Span = tuple[float, float]

_QUIET_DB = 35
_SILENCE_DB = -90
_MERGED_PAUSE_SECONDS, _MERGED_SECONDS, _LONGEST_SECONDS = 0.8, 6, 20


def levels_db(wave: np.ndarray) -> np.ndarray:
    """The power of each whole 10 ms."""
    hop = SAMPLE_RATE // FRAMES_PER_SECOND
    frames = wave[: len(wave) // hop * hop].reshape(-1, hop)
    return 10 * np.log10(np.square(frames).mean(axis=1) + 1e-12)


def active_spans(levels: np.ndarray) -> list[Span]:
    """Where the level is near that of the recording's loud parts."""
    audible = levels[levels > _SILENCE_DB]
    return to_spans(levels > np.percentile(audible, 95) - _QUIET_DB) if len(audible) else []


def regions(levels: np.ndarray) -> list[Span]:
    """Active spans as utterances: short ones are joined, long ones cut where they are quietest."""
    found: list[Span] = []
    for start, end in active_spans(levels):
        is_near = found and start - found[-1][1] < _MERGED_PAUSE_SECONDS
        if is_near and end - found[-1][0] <= _MERGED_SECONDS:
            start = found.pop()[0]
        while end - start > _LONGEST_SECONDS:
            limits = start + _MERGED_SECONDS, min(start + _LONGEST_SECONDS, end - _MERGED_SECONDS)
            first, last = (round(seconds * FRAMES_PER_SECOND) for seconds in limits)
            cut = (first + int(levels[first:last].argmin())) / FRAMES_PER_SECOND
            found.append((start, cut))
            start = cut
        found.append((start, end))
    return found
