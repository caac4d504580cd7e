"""Anchor-based alignment: decode the lyrics with skips, then force-align between anchors.

An anchor is a word in a run of words that were all recognised.
"""

from collections.abc import Sequence
from itertools import compress, pairwise
from typing import NamedTuple

import numpy as np

from .emissions import FIRST_LETTER, Emissions
from .graph import Graph, build_graph, min_frames
from .viterbi import SkipCosts, best_path

_SKIPS = SkipCosts(once=20.0, per_state=1.0)
_ANCHOR_WORDS = 5
_ANCHOR_DETECTED_SHARE = 0.6
_SEGMENT_WORDS = 12
_MIN_COMPARED_WORDS, _COMPARED_WORDS = 20, 1000


class Cut(NamedTuple):
    word: int
    frame: int


class WordSpans(NamedTuple):
    """Each word's first frame and the one after its last, and the bounds of the segments."""

    starts: np.ndarray
    ends: np.ndarray
    anchored: np.ndarray
    skipped: np.ndarray
    """The words of lines that decoding left out whole. They may last no time at all."""
    cuts: list[Cut]


def align_words(
    spellings: Sequence[str], lines: Sequence[int], emissions: Emissions, segmented: bool
) -> WordSpans | None:
    """Each word's frames, or None if the recording has too few frames for the words."""
    if sum(map(min_frames, spellings)) > len(emissions.scores):
        return None
    graph = build_graph(spellings, lines, emissions)
    end = Cut(len(spellings), len(emissions.scores))
    decoded = best_path(emissions.scores, graph, _SKIPS if segmented else None)
    if decoded is None:
        return None
    anchored, bounds = _anchors(decoded, graph, emissions), _bounds(decoded, graph)
    found = np.isin(graph.pauses[:-1] + 1, decoded)
    skipped = ~np.isin(lines, np.array(lines)[found]) & found.any()
    if not segmented:
        return WordSpans(bounds[0], bounds[1], anchored, skipped, [Cut(0, 0), end])

    # A line that is not sung would push its neighbours aside, so it gets only the time they leave.
    sung = np.flatnonzero(~skipped)
    spellings, lines = list(compress(spellings, ~skipped)), list(compress(lines, ~skipped))
    needed = np.cumsum([0, *map(min_frames, spellings)])
    cuts = _cuts(anchored[sung], bounds[0, sung], needed, Cut(len(sung), end.frame))
    forced = _force_align(build_graph(spellings, lines, emissions), emissions.scores, cuts)
    if forced is None:
        return None
    edges = np.r_[-1, np.column_stack([2 * sung, 2 * sung + 1]).ravel(), 2 * end.word]
    frames = np.interp(np.arange(2 * end.word), edges, np.r_[0, forced.T.ravel(), end.frame])
    starts, ends = frames.astype(int).reshape(-1, 2).T
    inner = [Cut(int(sung[cut.word]), cut.frame) for cut in cuts[1:-1]]
    return WordSpans(starts, ends, anchored, skipped, [Cut(0, 0), *inner, end])


def _force_align(graph: Graph, scores: np.ndarray, cuts: list[Cut]) -> np.ndarray | None:
    path, pauses = np.empty(len(scores), np.intp), graph.pauses
    for first, last in pairwise(cuts):
        own, low = slice(first.frame, last.frame), pauses[first.word]
        segment = graph.between(low, pauses[last.word])
        forced = best_path(scores[own], segment.without_leading_pause() if first.word else segment)
        if forced is None:
            return None
        path[own] = low + forced
    return _bounds(path, graph)


def _bounds(path: np.ndarray, graph: Graph) -> np.ndarray:
    """`(2, words)`. A word lasts through its gap, since a recogniser marks no held vowel."""
    return path.searchsorted(np.stack([graph.pauses[:-1] + 1, graph.pauses[1:]]))


def order_gain(
    spellings: Sequence[str], lines: Sequence[int], emissions: Emissions, spans: WordSpans
) -> float | None:
    """How much better, per letter, the first words fit than the same words in reverse order.

    Any text finds some of its letters in a song, but only its own lyrics find them in order.
    None where the words are too few or too repetitive to tell.
    """
    words, lines = spellings[:_COMPARED_WORDS], lines[:_COMPARED_WORDS]
    if sum(a != b for a, b in zip(words, words[::-1], strict=True)) < _MIN_COMPARED_WORDS:
        return None
    scores = emissions.scores[: spans.starts[len(words)] if spellings[len(words) :] else None]
    totals = []
    for step in (1, -1):
        graph = build_graph(words[::step], lines[::step], emissions)
        if (path := best_path(scores, graph)) is None:
            return None
        costs = graph.costs[np.diff(path, prepend=0), path]
        totals.append(float((scores[np.arange(len(path)), graph.columns[path]] - costs).sum()))
    return (totals[0] - totals[1]) / sum(map(len, words))


def _anchors(path: np.ndarray, graph: Graph, emissions: Emissions) -> np.ndarray:
    """Words in a run that was decoded whole, and of which enough letters were detected."""
    visited, detected = np.zeros((2, len(graph.columns)), bool)
    visited[path] = True
    detected[path[emissions.detected[np.arange(len(path)), graph.columns[path]]]] = True
    is_letter, firsts = graph.columns >= FIRST_LETTER, graph.pauses[:-1]
    if len(firsts) < _ANCHOR_WORDS:
        return np.zeros(len(firsts), bool)
    run = np.ones(_ANCHOR_WORDS)
    letters, decoded, recognised = (
        np.convolve(np.add.reduceat(is_letter & flags, firsts, dtype=int), run, "valid")
        for flags in (is_letter, visited, detected)
    )
    is_anchor_run = (decoded == letters) & (recognised >= _ANCHOR_DETECTED_SHARE * letters)
    return np.convolve(is_anchor_run, run) > 0


def _cuts(anchored: np.ndarray, starts: np.ndarray, needed: np.ndarray, end: Cut) -> list[Cut]:
    """Cut between two anchored words, wherever both sides keep the frames that they need."""

    def has_room(first: Cut, last: Cut) -> bool:
        return last.frame - first.frame >= needed[last.word] - needed[first.word]

    cuts = [Cut(0, 0)]
    for word in np.flatnonzero(anchored[:-1] & anchored[1:]) + 1:
        cut = Cut(int(word), int(starts[word]))
        is_long = word - cuts[-1].word >= _SEGMENT_WORDS
        if is_long and has_room(cuts[-1], cut) and has_room(cut, end):
            cuts.append(cut)
    return [*cuts, end]
