"""The alignment graph: lyrics as left-to-right CTC states, with transition costs."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from .emissions import BLANK, GAP, PAUSE, Emissions

# Plain CTC has free self-loops, and so spreads a line's words over an instrumental break.
_SELF_LOOP_COST_PER_SECOND = 2.5
_PAUSE_COST_IN_LINE, _PAUSE_COST_AFTER_LINE = 16.0, 2.0


class Graph(NamedTuple):
    """A pause, and then for each word its letters with blanks between, a gap and a pause."""

    columns: np.ndarray
    costs: np.ndarray
    """`(3, states)`: of entering a state from itself, the one before, and the one before that."""

    @property
    def pauses(self) -> np.ndarray:
        """Word i lies between pauses i and i + 1."""
        return np.flatnonzero(self.columns == PAUSE)

    def between(self, first_state: int, last_state: int) -> "Graph":
        own = slice(first_state, last_state + 1)
        return Graph(self.columns[own], self.costs[:, own])

    def without_leading_pause(self) -> "Graph":
        """The same graph without the self-loop of its first pause."""
        costs = self.costs.copy()
        costs[0, 0] = np.inf
        return Graph(self.columns, costs)


def build_graph(spellings: Sequence[str], lines: Sequence[int], emissions: Emissions) -> Graph:
    self_loop, never = _SELF_LOOP_COST_PER_SECOND / emissions.frames_per_second, np.inf
    states = [(PAUSE, 0.0, never, never)]
    for spelling, line, next_line in zip(spellings, lines, [*lines[1:], None], strict=True):
        for position, letter in enumerate(spelling):
            if position:
                states.append((BLANK, self_loop, 0, never))
            is_doubled = position > 0 and letter == spelling[position - 1]
            states.append((emissions.columns[letter], 0, 0, never if is_doubled else 0))
        pausing = _PAUSE_COST_IN_LINE if line == next_line else _PAUSE_COST_AFTER_LINE
        states += [(GAP, self_loop, 0, never), (PAUSE, 0, pausing, never)]
    table = np.array(states, np.float32).T
    return Graph(table[0].astype(np.intp), np.ascontiguousarray(table[1:]))


def min_frames(spelling: str) -> int:
    """A frame for each letter, for the blank in a doubled one, and for the gap."""
    return len(spelling) + sum(a == b for a, b in pairwise(spelling)) + 1
