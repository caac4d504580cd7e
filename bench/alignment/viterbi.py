"""The best path through a chain, without a table of frames by states.

Scores are kept once a block. The way back computes each block again, near the path only.
"""

from typing import NamedTuple

import numpy as np

from .chain import Chain

_BLOCK_FRAMES = 1000
# About 4,000 words. Longer lyrics are searched around an even pace, which keeps time linear.
_BAND_STATES = 40_000
_LONGEST_SKIP_STATES = 4000


class Skips(NamedTuple):
    """What it costs to leave words out, from one pause to a later one."""

    once: float
    per_state: float


def best_path(scores: np.ndarray, chain: Chain, skips: Skips | None = None) -> np.ndarray | None:
    """Each frame's state, from the first pause to the last gap or pause; None if there is none."""
    num_frames, num_states = len(scores), len(chain.columns)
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
        search = _Search(chain.between(low, low + len(band) - 1), skips)
        band[:] = search.run(scores[start : start + _BLOCK_FRAMES], band, keeps_all=False)[0, 2:]

    state = num_states - 2 + int(totals[-2:].argmax())
    if totals[state] == -np.inf:
        return None
    path = np.empty(num_frames, np.intp)
    for start, low, band in reversed(blocks):
        first = max(low, state - 2 * _BLOCK_FRAMES - (_LONGEST_SKIP_STATES if skips else 0))
        search = _Search(chain.between(first, state), skips)
        block = scores[start : start + _BLOCK_FRAMES]
        table = search.run(block, band[first - low : state - low + 1], keeps_all=True)
        if table[-1, -1] == -np.inf:
            return None
        states = first + search.trace(block, table)
        state, path[start : start + len(block)] = int(states[0]), states[1:]
    return path


class _Search:
    """Rows of totals start with two states that cannot be reached, so that slices line up."""

    def __init__(self, chain: Chain, skips: Skips | None) -> None:
        self._chain, self._skips = chain, skips
        self._pauses = chain.pauses + 2
        self._tolls = self._pauses * (skips.per_state if skips else 0.0)

    def run(self, scores: np.ndarray, totals: np.ndarray, keeps_all: bool) -> np.ndarray:
        """The totals before the first frame and after each, or only after the last."""
        table = np.full((len(scores) * keeps_all + 1, len(totals) + 2), -np.inf, np.float32)
        table[0, 2:] = totals
        stay, step, jump = self._chain.costs
        for frame, row in enumerate(scores):
            before, after = table[frame * keeps_all], table[(frame + 1) * keeps_all]
            best = before[2:] - stay
            np.maximum(best, before[1:-1] - step, out=best)
            np.maximum(best, before[:-2] - jump, out=best)
            np.add(best, row.take(self._chain.columns), out=after[2:])
            if self._skips:
                own = after[self._pauses]
                skipped = np.maximum.accumulate(own + self._tolls) - self._tolls - self._skips.once
                after[self._pauses] = np.maximum(own, skipped)
        return table

    def trace(self, scores: np.ndarray, table: np.ndarray) -> np.ndarray:
        """The state of each row of the table, on the way to its last state."""
        columns, costs = self._chain
        states = np.empty(len(table), np.intp)
        state = len(columns) - 1
        for frame in reversed(range(len(scores))):
            states[frame + 1] = state
            ways = table[frame, state : state + 3][::-1] - costs[:, state]
            if table[frame + 1, state + 2] > ways.max() + scores[frame, columns[state]]:
                earlier = self._pauses < state + 2
                sources = (table[frame + 1, self._pauses] + self._tolls)[earlier]
                state = int(self._pauses[sources.argmax()]) - 2
                ways = table[frame, state : state + 3][::-1] - costs[:, state]
            state -= int(ways.argmax())
        states[0] = state
        return states
