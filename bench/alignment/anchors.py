"""Decode with the lyrics as the only language, trust long runs, and force what lies between."""

from collections.abc import Sequence
from itertools import compress, pairwise
from typing import NamedTuple

import numpy as np

from .chain import Chain, build_chain, fewest_frames
from .evidence import FIRST_LETTER, Evidence
from .viterbi import Skips, best_path

_SKIPS = Skips(once=20.0, per_state=1.0)
_ANCHOR_WORDS = 5
_ANCHOR_HEARD_SHARE = 0.6
_SEGMENT_WORDS = 12
_FEWEST_COMPARED_WORDS, _COMPARED_WORDS = 20, 1000


class Cut(NamedTuple):
    word: int
    frame: int


class Placed(NamedTuple):
    """Each word's first frame and the one after its last, and the bounds of the segments."""

    starts: np.ndarray
    ends: np.ndarray
    anchored: np.ndarray
    skipped: np.ndarray
    """The words of lines that decoding left out whole. They may last no time at all."""
    cuts: list[Cut]


def place_words(
    spellings: Sequence[str], lines: Sequence[int], evidence: Evidence, segmented: bool
) -> Placed | None:
    """None if the recording has too few frames for the words."""
    if sum(map(fewest_frames, spellings)) > len(evidence.scores):
        return None
    chain, end = build_chain(spellings, lines, evidence), Cut(len(spellings), len(evidence.scores))
    decoded = best_path(evidence.scores, chain, _SKIPS if segmented else None)
    if decoded is None:
        return None
    anchored, bounds = _anchors(decoded, chain, evidence), _bounds(decoded, chain)
    found = np.isin(chain.pauses[:-1] + 1, decoded)
    skipped = ~np.isin(lines, np.array(lines)[found]) & found.any()
    if not segmented:
        return Placed(bounds[0], bounds[1], anchored, skipped, [Cut(0, 0), end])

    # A line that is not sung would push its neighbours aside, so it gets only the time they leave.
    sung = np.flatnonzero(~skipped)
    spellings, lines = list(compress(spellings, ~skipped)), list(compress(lines, ~skipped))
    needed = np.cumsum([0, *map(fewest_frames, spellings)])
    cuts = _cuts(anchored[sung], bounds[0, sung], needed, Cut(len(sung), end.frame))
    forced = _force(build_chain(spellings, lines, evidence), evidence.scores, cuts)
    if forced is None:
        return None
    edges = np.r_[-1, np.column_stack([2 * sung, 2 * sung + 1]).ravel(), 2 * end.word]
    frames = np.interp(np.arange(2 * end.word), edges, np.r_[0, forced.T.ravel(), end.frame])
    starts, ends = frames.astype(int).reshape(-1, 2).T
    inner = [Cut(int(sung[cut.word]), cut.frame) for cut in cuts[1:-1]]
    return Placed(starts, ends, anchored, skipped, [Cut(0, 0), *inner, end])


def _force(chain: Chain, scores: np.ndarray, cuts: list[Cut]) -> np.ndarray | None:
    path, pauses = np.empty(len(scores), np.intp), chain.pauses
    for first, last in pairwise(cuts):
        own, low = slice(first.frame, last.frame), pauses[first.word]
        segment = chain.between(low, pauses[last.word])
        forced = best_path(scores[own], segment.starting_at_once() if first.word else segment)
        if forced is None:
            return None
        path[own] = low + forced
    return _bounds(path, chain)


def _bounds(path: np.ndarray, chain: Chain) -> np.ndarray:
    """`(2, words)`. A word lasts through its gap, since a recogniser marks no held vowel."""
    return path.searchsorted(np.stack([chain.pauses[:-1] + 1, chain.pauses[1:]]))


def order_gain(
    spellings: Sequence[str], lines: Sequence[int], evidence: Evidence, placed: Placed
) -> float | None:
    """How much better, per letter, the first words fit than the same words in reverse order.

    Any text finds some of its letters in a song, but only its own lyrics find them in order.
    None where the words are too few or too repetitive to tell.
    """
    words, lines = spellings[:_COMPARED_WORDS], lines[:_COMPARED_WORDS]
    if sum(a != b for a, b in zip(words, words[::-1], strict=True)) < _FEWEST_COMPARED_WORDS:
        return None
    scores = evidence.scores[: placed.starts[len(words)] if spellings[len(words) :] else None]
    totals = []
    for step in (1, -1):
        chain = build_chain(words[::step], lines[::step], evidence)
        if (path := best_path(scores, chain)) is None:
            return None
        costs = chain.costs[np.diff(path, prepend=0), path]
        totals.append(float((scores[np.arange(len(path)), chain.columns[path]] - costs).sum()))
    return (totals[0] - totals[1]) / sum(map(len, words))


def _anchors(path: np.ndarray, chain: Chain, evidence: Evidence) -> np.ndarray:
    """Words in a run that was decoded whole, and of which enough letters were heard."""
    visited, heard = np.zeros((2, len(chain.columns)), bool)
    visited[path] = True
    heard[path[evidence.heard[np.arange(len(path)), chain.columns[path]]]] = True
    is_letter, firsts = chain.columns >= FIRST_LETTER, chain.pauses[:-1]
    if len(firsts) < _ANCHOR_WORDS:
        return np.zeros(len(firsts), bool)
    run = np.ones(_ANCHOR_WORDS)
    letters, decoded, recognised = (
        np.convolve(np.add.reduceat(is_letter & flags, firsts, dtype=int), run, "valid")
        for flags in (is_letter, visited, heard)
    )
    return (
        np.convolve((decoded == letters) & (recognised >= _ANCHOR_HEARD_SHARE * letters), run) > 0
    )


def _cuts(anchored: np.ndarray, starts: np.ndarray, needed: np.ndarray, end: Cut) -> list[Cut]:
    """Cut between two anchored words, wherever both sides keep the frames that they need."""

    def has_room(first: Cut, last: Cut) -> bool:
        return last.frame - first.frame >= needed[last.word] - needed[first.word]

    cuts = [Cut(0, 0)]
    for word in np.flatnonzero(anchored[:-1] & anchored[1:]) + 1:
        cut = Cut(int(word), int(starts[word]))
        if (
            word - cuts[-1].word >= _SEGMENT_WORDS
            and has_room(cuts[-1], cut)
            and has_room(cut, end)
        ):
            cuts.append(cut)
    return [*cuts, end]
