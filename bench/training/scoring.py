"""Scoring windows: the one path for dev selection, test splits and `predict`."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ...upstreams.contract import batches_within
from ..features.feeds import Feed
from ..features.states import States
from ..heads.downstream import System
from . import ranks


class Loss(NamedTuple):
    total: torch.Tensor
    """Summed over a batch's windows."""
    too_long: Sequence[int] = ()
    """The windows that add nothing to it, as their target needs more frames than they have."""


class Scores(NamedTuple):
    outputs: np.ndarray
    """One entry for each window, in the order of the rows asked for."""
    head_seconds: float


def scoring_batches(feed: Feed, rows: np.ndarray) -> list[np.ndarray]:
    sizes = feed.windows.num_samples[rows].tolist()
    return [rows[batch] for batch in batches_within(sizes, feed.scoring_samples)]


def class_scores(system: System, states: States, rows: np.ndarray) -> np.ndarray:
    """Log-probabilities, `(windows, classes)`."""
    return system(states).log_softmax(dim=1).cpu().numpy()


@torch.no_grad()
def score(
    feed: Feed,
    systems: Sequence[System],
    rows: np.ndarray,
    advance: Callable[[float], None] = lambda _: None,
    read: Callable[[System, States, np.ndarray], np.ndarray] = class_scores,
) -> list[Scores]:
    """Score the same windows with several systems in eval mode, each on exactly one rank."""
    batches = scoring_batches(feed, rows)
    own = batches[ranks.index() :: ranks.count()]
    outputs: list[list[np.ndarray]] = [[] for _ in systems]
    seconds = [0.0] * len(systems)
    for batch, states in zip(own, feed.stream(own), strict=True):
        for position, system in enumerate(systems):
            started = time.perf_counter()
            outputs[position].append(read(system, states, batch))
            seconds[position] += time.perf_counter() - started
        advance(len(states.lengths) * ranks.count())
    by_rank = ranks.gather(outputs)
    places = [divmod(number, ranks.count()) for number in range(len(batches))]
    return [
        Scores(np.concatenate([by_rank[rank][position][turn] for turn, rank in places]), spent)
        for position, spent in enumerate(seconds)
    ]
