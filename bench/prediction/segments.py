"""When each language is spoken: the likeliest path through the scores of overlapping windows.

Short windows place the changes, but often mistake one language for a near one. So the turns of a
first path are scored whole, and a second path follows mostly those scores.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import polars as pl

from ...tasks.audio import seconds_of
from ...tasks.protocol.windows import as_clips
from ...tasks.vocals.presence import STEPS_PER_SECOND, Steps

Score = Callable[[pl.DataFrame], np.ndarray]
"""From clips to their `(clips, languages)` log-probabilities."""

_WINDOW_STEPS, _HOP_STEPS = 3 * STEPS_PER_SECOND, STEPS_PER_SECOND
# What a change costs, in nats times seconds: in the quietest pause, and at the loudest moment.
_CHANGE_COSTS = 11, 16
_TURN_WEIGHT = 0.8


def find_segments(
    clip: pl.DataFrame, heard: Steps, score: Score, names: Sequence[str]
) -> list[dict[str, Any]]:
    """`clip` is a table of one row. Times are in seconds of its file."""
    edges, is_voiced, levels = heard
    if not len(steps := np.flatnonzero(is_voiced)):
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
    costs = np.interp(ranks, [0, len(levels)], _CHANGE_COSTS) * STEPS_PER_SECOND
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
