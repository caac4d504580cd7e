"""A step of full finetuning beside s3prl's, each in a process of its own to show its memory."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ... import upstreams
from ..._utils.memory import keep_freed_memory, watched_memory
from ..._utils.progress import say
from ..config.keys import Config
from ..config.resolution import resolve
from ..features.states import States
from ..heads import head_of
from ..training.learner import Learner
from ..training.ranks import choose_device
from .s3prl_step import BATCH_SIZE, S3prlStep
from .subject import Subject
from .timing import Row, in_fresh_process, row, seconds_of

_BATCHES = 3


def time_finetuning(subject: Subject) -> list[Row]:
    say("Timing steps of full finetuning.")
    config = resolve(subject.settings | {"tuning": "full", "train.warmup_epochs": "0"})
    batches = [[w.numpy() for w in b] for b in subject.sorted_batches(_BATCHES, BATCH_SIZE)]
    num_classes = len(subject.data.languages)
    steps = (
        partial(_Step, config, num_classes),
        partial(S3prlStep, subject.checkpoint, config, num_classes),
    )
    ours, theirs = (in_fresh_process(partial(_cost, step, batches)) for step in steps)
    method = (
        f"Finetuning: forward, backward and Adam on {len(batches)} length-sorted batches of "
        f"{BATCH_SIZE}, after the longest to warm up. The CNN is frozen in both; otherwise each "
        "has its defaults, so s3prl is fp32. Memory is the peak of the process or the GPU."
    )
    return [
        row("full finetuning step", ours[0], "s3prl", theirs[0], "s", method),
        row("full finetuning memory", ours[1], "s3prl", theirs[1], "GB", method),
    ]


class _Step:
    def __init__(self, config: Config, num_classes: int) -> None:
        keep_freed_memory()
        device = str(choose_device(config.device))
        self._upstream = upstreams.load(config.upstream, config.precision, device)
        self._learner = Learner(config, head_of(config), self._upstream, num_classes)
        self._learner.set_mode(training=True)

    def __call__(self, waves: list[Tensor]) -> None:
        system = self._learner.system
        logits = system(States.of(self._upstream(waves, system.indices), system.indices))
        logits.log_softmax(dim=1)[:, 0].mean().neg().backward()
        self._learner.update()


def _cost(
    build: Callable[[], Callable[[list[Tensor]], None]], arrays: list[list[np.ndarray]]
) -> tuple[float, float]:
    """Seconds a step, and peak gigabytes."""
    step, batches = build(), [list(map(torch.from_numpy, batch)) for batch in arrays]
    with watched_memory() as resident_bytes:
        step(batches[-1])
        seconds = seconds_of(lambda: [step(batch) for batch in batches])
    peak_bytes = max(
        map(torch.cuda.max_memory_allocated, range(torch.cuda.device_count())), default=0
    )
    return seconds / len(batches), (peak_bytes or resident_bytes()) / 1e9
