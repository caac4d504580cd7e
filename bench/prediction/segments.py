"""When each language is spoken: the likeliest path through the scores of overlapping windows.

Short windows place the changes, but often mistake one language for a near one. So the turns of a
first path are scored whole, and a second path follows mostly those scores.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import polars as pl
from scipy.ndimage import maximum_filter1d, minimum_filter1d

from ...tasks.audio import SAMPLE_RATE, seconds_of
from ...tasks.protocol.windows import Windows, as_clips
from ...tasks.vocals import presence

Score = Callable[[pl.DataFrame], np.ndarray]
"""From clips to their `(clips, languages)` log-probabilities."""

_STEPS_PER_SECOND = 4
_STEP_SAMPLES = SAMPLE_RATE // _STEPS_PER_SECOND
_WINDOW_STEPS, _HOP_STEPS, _PIECE_STEPS = 12, 4, 32
# A gap between voices is kept from 4 s on, less a margin of 0.5 s at each side.
_REACH_STEPS, _MARGIN_STEPS = 8, 2
# What a change costs, in nats times seconds: in the quietest pause, and at the loudest moment.
_CHANGE_COSTS = 11, 16
_TURN_WEIGHT = 0.8


def find_segments(
    clip: pl.DataFrame, score: Score, names: Sequence[str], needs_voice: bool
) -> list[dict[str, Any]]:
    """`clip` is a table of one row. Times are in seconds of its file."""
    start, end = clip["start_sample", "end_sample"].row(0)
    edges = np.append(
        np.arange(start, max(start + 1, end - _STEP_SAMPLES // 2), _STEP_SAMPLES), end
    )
    is_voiced, levels = _listen(clip, edges)
    if not len(steps := np.flatnonzero(_bridged(is_voiced | (not needs_voice)))):
        return []

    def scores_of(firsts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Of spans of `steps` that have no gap."""
        cuts = np.zeros(len(firsts), int), edges[steps[firsts]], edges[steps[ends - 1] + 1]
        return score(as_clips(clip, cuts))

    spans = steps - np.arange(len(steps))  # the same number all along a stretch of voice
    local, costs = _window_scores(spans, scores_of), _change_costs(levels[steps], spans)
    firsts, ends = _runs(spans, _best_path(local, costs))
    of_turns = scores_of(firsts, ends).repeat(ends - firsts, axis=0)
    path = _best_path((1 - _TURN_WEIGHT) * local + _TURN_WEIGHT * of_turns, costs)
    firsts, ends = _runs(spans, path)
    turns = (
        edges[steps[firsts]].tolist(),
        edges[steps[ends - 1] + 1].tolist(),
        path[firsts].tolist(),
    )
    return [
        {"start": seconds_of(start), "end": seconds_of(end), "language": names[language]}
        for start, end, language in zip(*turns, strict=True)
    ]


def _listen(clip: pl.DataFrame, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each step between the `edges`: whether it has a voice, and its log level."""
    num_steps = len(edges) - 1
    bounds = np.linspace(0, num_steps, -(-num_steps // _PIECE_STEPS) + 1).astype(int)
    cuts = np.zeros(len(bounds) - 1, int), edges[bounds[:-1]], edges[bounds[1:]]
    pieces, is_voiced, levels = Windows.clean(clip, cuts), [], []
    for wave, count in zip(pieces.waves(np.arange(len(pieces))), np.diff(bounds), strict=True):
        voice = np.array_split(presence.voice_levels(wave), count)
        is_voiced += [own.max(initial=0) > presence.THRESHOLD for own in voice]
        levels += [own.std() for own in np.array_split(wave, count)]
    return np.array(is_voiced), np.log(np.array(levels) + 1e-5)


def _bridged(is_voiced: np.ndarray) -> np.ndarray:
    widened = maximum_filter1d(is_voiced, 2 * _REACH_STEPS + 1)
    return minimum_filter1d(widened, 2 * (_REACH_STEPS - _MARGIN_STEPS) + 1)


def _window_scores(spans: np.ndarray, scores_of: Callable[..., np.ndarray]) -> np.ndarray:
    """For each step, interpolated between the windows around it."""
    firsts, ends = _runs(spans)
    counts = np.maximum(1, (ends - firsts) // _HOP_STEPS)
    firsts, ends, places = firsts.repeat(counts), ends.repeat(counts), np.arange(counts.sum())
    places -= (counts.cumsum() - counts).repeat(counts)
    middles = firsts + (ends - firsts) * (2 * places + 1) // (2 * counts.repeat(counts))
    reach = _WINDOW_STEPS // 2
    scores = scores_of(np.maximum(firsts, middles - reach), np.minimum(ends, middles + reach))
    times = np.arange(len(spans)) + 0.5
    return np.stack([np.interp(times, middles, own) for own in scores.T], axis=1)


def _change_costs(levels: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """Between each step and the next. Across a gap it is low."""
    ranks = (levels[:-1] + levels[1:]).argsort().argsort()
    costs = np.interp(ranks, [0, len(levels)], _CHANGE_COSTS) * _STEPS_PER_SECOND
    return np.where(np.diff(spans), costs / 4, costs)


def _best_path(scores: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """Viterbi, where all changes at a step cost the same."""
    best, stays, leaders = scores[0], np.empty(scores.shape, bool), np.empty(len(scores), int)
    for step in range(1, len(scores)):
        leaders[step] = best.argmax()
        by_change = best[leaders[step]] - costs[step - 1]
        stays[step] = best >= by_change
        best = np.maximum(best, by_change) + scores[step]
    path = np.full(len(scores), best.argmax())
    for step in range(len(scores) - 1, 0, -1):
        path[step - 1] = path[step] if stays[step, path[step]] else leaders[step]
    return path


def _runs(*labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first step and the end of each run in which no label changes."""
    changes = np.flatnonzero(np.diff(labels).any(axis=0)) + 1
    return np.append(0, changes), np.append(changes, len(labels[0]))
