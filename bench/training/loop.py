"""The Lightning loop. It trains one or several learners from a single stream of batches.

Lightning sees all epochs as one, because the schedule, not the loader, decides what comes next:
that makes resuming at any update, and any number of ranks, give the same batches.
"""

import logging
import math
import signal
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import tee
from pathlib import Path
from typing import Any, cast

import lightning
import numpy as np
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from ..._utils.errors import RunError
from ..._utils.progress import progress
from ...leaderboard.record.schema import Epoch
from ...tasks.protocol.task_data import TaskData
from ...upstreams.seeding import seed_torch, seeded
from ..features.feeds import Feed
from ..features.states import States
from ..objectives.classification import objective_of
from . import ranks
from .learner import Learner
from .schedule import Step, schedule_of
from .scoring import score

CHECKPOINT_SECONDS = 20.0
# Saving a large model is slow; it may take at most this share of the time.
_CHECKPOINT_SHARE = 0.05


def train(learners: dict[Learner, Path], feed: Feed, data: TaskData) -> None:
    """Train learners that share a schedule, each resuming from and saving to its own path.

    Afterwards each holds its best epoch's weights in eval mode, or its `error`.
    """
    for learner, path in learners.items():
        learner.resume(path)
    config = next(iter(learners)).config
    schedule = schedule_of(data, config)
    first_step = min(learner.progress.next_step for learner in learners)
    num_epochs = max(learner.config.train.epochs for learner in learners)
    num_steps = num_epochs * schedule.steps_per_epoch - first_step
    device = feed.upstream.device
    if num_steps:
        with seeded(config.seed), _unobtrusive(), progress("Training", num_steps) as advance:
            loop = _Loop(learners, feed, data, schedule.steps(first_step, num_epochs), advance)
            trainer = _trainer(device, next(iter(learners.values())).parent)
            trainer.fit(loop, train_dataloaders=range(num_steps))
    for learner in learners:
        learner.to(device).set_mode(training=False)  # Lightning ends by moving all to the CPU
        if learner.error is None:
            learner.load_weights(learner.best_weights)


def _trainer(device: torch.device, folder: Path) -> lightning.Trainer:
    num_ranks = ranks.count()
    first_gpu = (device.index or 0) - ranks.index()
    # During a head's warm-up the upstream's parameters get no gradient.
    ddp = DDPStrategy(find_unused_parameters=True, broadcast_buffers=False)
    return lightning.Trainer(
        accelerator=device.type,
        devices=list(range(first_gpu, first_gpu + num_ranks))
        if device.type == "cuda"
        else num_ranks,
        strategy=ddp if num_ranks > 1 else "auto",
        # Without this, Lightning would take over Slurm's signals and count its tasks as ranks.
        plugins=[LightningEnvironment()],
        # In a Slurm job it resumes from any hpc_ckpt file here, by default the current folder.
        default_root_dir=folder,
        max_epochs=1,
        barebones=True,
        use_distributed_sampler=False,
    )


class _Loop(lightning.LightningModule):
    def __init__(
        self,
        learners: dict[Learner, Path],
        feed: Feed,
        data: TaskData,
        steps: Iterator[Step],
        advance: Callable[[float], None],
    ) -> None:
        super().__init__()
        # Each learner's backward pass runs on its own, so memory does not grow with their number.
        self.automatic_optimization = False
        self.learners = nn.ModuleList(learners)
        self._paths, self._feed, self._data, self._advance = learners, feed, data, advance
        self._steps, read_ahead = tee(steps)
        self._states = feed.stream(step.rows for step in read_ahead)
        self._objective = objective_of(data)
        self._dev_rows = data.rows("dev")
        self._epoch_in_training: int | None = None
        self._next_checkpoint = time.monotonic() + CHECKPOINT_SECONDS

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        return [learner.optimizer for learner in self._paths]

    def training_step(self, *_: Any) -> None:
        step = next(self._steps)
        active = [
            learner
            for learner in self._paths
            if learner.error is None
            and learner.progress.next_step == step.number
            and step.epoch < learner.config.train.epochs
        ]
        if self._epoch_in_training != step.epoch:
            self._epoch_in_training = step.epoch
            for learner in self._paths:
                learner.set_mode(training=True, epoch=step.epoch)
        # Dropout follows from the step alone: not from earlier steps, nor from other learners.
        seed = next(iter(self._paths)).config.seed
        step_seed = int(
            np.random.SeedSequence([seed, step.number, ranks.index()]).generate_state(1)[0]
        )
        with _charged_to(active):
            seed_torch(step_seed)
            states = next(self._states)
        for learner in active:
            with _charged_to([learner]), self._isolated(learner):
                seed_torch(step_seed + 1)
                self._learn(learner, step, states)
        if step.ends_epoch:
            self._select_on_dev([learner for learner in active if learner.error is None], step)
        if step.updates:
            self._checkpoint_if_due()
        self.trainer.should_stop = all(learner.error for learner in self._paths)
        self._advance(1)

    def _learn(self, learner: Learner, step: Step, states: States) -> None:
        total, too_long = self._objective.loss(learner.system, states, step.rows)
        loss = total * step.loss_scale
        learner.progress.too_long.update(too_long)
        if not math.isfinite(value := loss.item()):
            clips = ", ".join(self._data.windows.clip_ids(step.rows).unique(maintain_order=True))
            raise RunError(
                f"The loss became {value} in epoch {step.epoch + 1}, on the clips {clips}. "
                "Try a lower train.lr or train.upstream_lr."
            )
        strategy = self.trainer.strategy
        holds_back = isinstance(strategy, DDPStrategy) and not step.updates
        with strategy.block_backward_sync() if holds_back else nullcontext():  # pyright: ignore[reportAttributeAccessIssue]
            self.manual_backward(loss)
        if step.updates:
            learner.update()
        learner.progress.epoch_loss += value
        learner.progress.next_step += 1

    def _select_on_dev(self, learners: list[Learner], step: Step) -> None:
        objective, rows = self._objective, self._dev_rows
        for learner in learners:
            learner.set_mode(training=False)
        started = time.perf_counter()
        systems = [learner.system for learner in learners]
        scored = score(self._feed, systems, rows, read=objective.assess)
        shared_seconds = time.perf_counter() - started - sum(s.head_seconds for s in scored)
        for learner, scores in zip(learners, scored, strict=True):
            learner.progress.seconds += shared_seconds + scores.head_seconds
            with self._isolated(learner):
                _end_epoch(learner, step, objective.dev_figures(rows, scores.outputs))

    @contextmanager
    def _isolated(self, learner: Learner) -> Iterator[None]:
        """One learner's failure leaves the others training."""
        try:
            yield
        except Exception as error:
            if ranks.count() > 1:
                raise  # the other ranks would wait for this one for ever
            learner.error = error

    def _checkpoint_if_due(self) -> None:
        started = time.monotonic()
        if started < self._next_checkpoint or ranks.index():
            return
        for learner, path in self._paths.items():
            if learner.error is None:
                learner.save(path)
        finished = time.monotonic()
        self._next_checkpoint = finished + max(
            CHECKPOINT_SECONDS, (finished - started) / _CHECKPOINT_SHARE
        )


def _end_epoch(learner: Learner, step: Step, figures: dict[str, float]) -> None:
    progress = learner.progress
    dev_loss = figures["dev_loss"]
    if not math.isfinite(dev_loss):
        raise RunError(f"The dev loss became {dev_loss}. Try a lower train.lr.")
    num_updates = (step.number + 1) / (step.epoch + 1) / learner.config.train.accumulate
    train_loss = float(np.mean(ranks.gather(progress.epoch_loss)) / num_updates)
    epoch = {"epoch": step.epoch + 1, "train_loss": train_loss, **figures}
    progress.history.append(cast(Epoch, epoch))
    progress.epoch_loss = 0.0
    progress.too_long = set().union(*ranks.gather(progress.too_long))
    learner.keep_if_among_best()


@contextmanager
def _charged_to(learners: list[Learner]) -> Iterator[None]:
    """Each learner's cost is what it would have taken alone, so shared work counts for all."""
    started = time.perf_counter()
    yield
    for learner in learners:
        learner.progress.seconds += time.perf_counter() - started


@contextmanager
def _unobtrusive() -> Iterator[None]:
    """Silence Lightning's advice, and undo its handling of Ctrl-C, which exits the interpreter."""
    loggers = [logging.getLogger(f"lightning.{name}") for name in ("pytorch", "fabric")]
    levels, on_interrupt = [logger.level for logger in loggers], signal.getsignal(signal.SIGINT)
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="lightning")
            yield
    except SystemExit as stop:
        if isinstance(stop.__context__, KeyboardInterrupt):
            signal.signal(signal.SIGINT, on_interrupt)
            raise KeyboardInterrupt from None
        # On SIGTERM Lightning exits with status 0, which would pass for success.
        raise SystemExit(stop.code or 128 + signal.SIGTERM) from None
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
