"""The parts of a system that are fitted over passes through train, not trained by gradient."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from ...tasks.protocol.task_data import TaskData
from ...upstreams.seeding import seeded
from ..features.feeds import Feed
from ..heads.downstream import System
from .learner import Learner
from .scoring import scoring_batches


def fit_transforms(learner: Learner, feed: Feed, data: TaskData) -> None:
    """Each transform is fitted on the output of those before it."""
    system = learner.system

    def frames(depth: int) -> Iterator[Tensor]:
        for states in feed.stream(scoring_batches(feed, data.rows("train"))):
            yield system.transforms[:depth](system.mixed(states))

    with _fitting(learner):
        for depth, transform in enumerate(system.transforms):
            fit: Callable = transform.fit  # pyright: ignore[reportAssignmentType]
            fit(partial(frames, depth))


def fit_head(learner: Learner, feed: Feed, data: TaskData) -> None:
    with _fitting(learner):
        splits = (partial(_batches, learner.system, feed, data, s) for s in ("train", "dev"))
        learner.system.head.fit(*splits)
    learner.best_weights = learner.trained_weights()


def fit_backend(learner: Learner, feed: Feed, data: TaskData) -> None:
    """Replace a trained head's classifier by a back-end on its embeddings."""
    system = learner.system
    if system.backend is None:
        return

    def embeddings(split: str) -> tuple[Tensor, Tensor]:
        batches = [(system.embed(clips), y) for clips, y in _batches(system, feed, data, split)]
        return torch.cat([vectors for vectors, _ in batches]), torch.cat([y for _, y in batches])

    with _fitting(learner):
        system.backend.fit(embeddings("train"), embeddings("dev"))
    system.uses_backend = True
    learner.best_weights = learner.trained_weights()


def _batches(
    system: System, feed: Feed, data: TaskData, split: str
) -> Iterator[tuple[list[Tensor], Tensor]]:
    labels, rows = data.labels[data.windows.clip], data.rows(split)
    batches = scoring_batches(feed, rows[labels[rows] >= 0])
    for batch, states in zip(batches, feed.stream(batches), strict=True):
        clips = system.head_input(system.mixed(states), states.lengths)
        yield clips, torch.from_numpy(labels[batch]).to(clips[0].device)


@contextmanager
def _fitting(learner: Learner) -> Iterator[None]:
    started = time.perf_counter()
    with torch.no_grad(), seeded(learner.config.seed):
        yield
    learner.progress.seconds += time.perf_counter() - started
