"""Viterbi search with checkpoints, so that the whole trellis is never in memory.

The forward pass saves its scores once a block. Backtracking recomputes each block near the path.
"""

from typing import NamedTuple

import numpy as np

from .graph import Graph

_BLOCK_FRAMES = 1000
# About 4,000 words. Longer lyrics are searched around an even pace, which keeps time linear.
_BAND_STATES = 40_000
_LONGEST_SKIP_STATES = 4000


class SkipCosts(NamedTuple):
    """What it costs to leave words out, from one pause to a later one."""

    once: float
    per_state: float


def best_path(
    scores: np.ndarray, graph: Graph, skips: SkipCosts | None = None
) -> np.ndarray | None:
    """Each frame's state, from the first pause to the last gap or pause; None if there is none."""
    num_frames, num_states = len(scores), len(graph.columns)
    totals = np.full(num_states, -np.inf, np.float32)
    totals[0] = 0
    blocks = []
    for start in range(0, num_frames, _BLOCK_FRAMES):
        centre = num_states * min(start + _BLOCK_FRAMES // 2, num_frames) // num_frames
        low = max(0, min(centre - _BAND_STATES // 2, num_states - _BAND_STATES)) if start else 0
        band = totals[low : low + _BAND_STATES]
        if band.max() == -np.inf:
            return None
        band -= band.max()  # or float32 would round the small costs away
        blocks.append((start, low, band.copy()))
        trellis = _Trellis(graph.between(low, low + len(band) - 1), skips)
        block = scores[start : start + _BLOCK_FRAMES]
        band[:] = trellis.forward(block, band, keep_all=False)[0, 2:]

    state = num_states - 2 + int(totals[-2:].argmax())
    if totals[state] == -np.inf:
        return None
    path = np.empty(num_frames, np.intp)
    for start, low, band in reversed(blocks):
        first = max(low, state - 2 * _BLOCK_FRAMES - (_LONGEST_SKIP_STATES if skips else 0))
        trellis = _Trellis(graph.between(first, state), skips)
        block = scores[start : start + _BLOCK_FRAMES]
        table = trellis.forward(block, band[first - low : state - low + 1], keep_all=True)
        if table[-1, -1] == -np.inf:
            return None
        states = first + trellis.backtrack(block, table)
        state, path[start : start + len(block)] = int(states[0]), states[1:]
    return path


class _Trellis:
    """One block of the search. Its rows start with two unreachable states, so slices line up."""

    def __init__(self, graph: Graph, skips: SkipCosts | None) -> None:
        self._graph, self._skips = graph, skips
        self._pauses = graph.pauses + 2
        # A skip's cost per state is the difference of this between its two pauses.
        self._ramp = self._pauses * (skips.per_state if skips else 0.0)

    def forward(self, scores: np.ndarray, totals: np.ndarray, keep_all: bool) -> np.ndarray:
        """The totals before the first frame and after each, or only after the last."""
        table = np.full((len(scores) * keep_all + 1, len(totals) + 2), -np.inf, np.float32)
        table[0, 2:] = totals
        stay, step, jump = self._graph.costs
        for frame, row in enumerate(scores):
            before, after = table[frame * keep_all], table[(frame + 1) * keep_all]
            best = before[2:] - stay
            np.maximum(best, before[1:-1] - step, out=best)
            np.maximum(best, before[:-2] - jump, out=best)
            np.add(best, row.take(self._graph.columns), out=after[2:])
            if self._skips:
                own = after[self._pauses]
                skipped = np.maximum.accumulate(own + self._ramp) - self._ramp - self._skips.once
                after[self._pauses] = np.maximum(own, skipped)
        return table

    def backtrack(self, scores: np.ndarray, table: np.ndarray) -> np.ndarray:
        """Backtrack from the last state, giving the state at each row of the table."""
        columns, costs = self._graph
        states = np.empty(len(table), np.intp)
        state = len(columns) - 1
        for frame in reversed(range(len(scores))):
            states[frame + 1] = state
            ways = table[frame, state : state + 3][::-1] - costs[:, state]
            if table[frame + 1, state + 2] > ways.max() + scores[frame, columns[state]]:
                earlier = self._pauses < state + 2
                sources = (table[frame + 1, self._pauses] + self._ramp)[earlier]
                state = int(self._pauses[sources.argmax()]) - 2
                ways = table[frame, state : state + 3][::-1] - costs[:, state]
            state -= int(ways.argmax())
        states[0] = state
        return states
