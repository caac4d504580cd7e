"""The batches of a whole training run, as a pure function of the data, settings and seed."""

from collections.abc import Iterator
from functools import partial
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from ... import UserError
from ...tasks.protocol.sampling import TwoLevelSampler, shuffled
from ...tasks.protocol.task_data import TaskData
from .. import ranks
from ..config.keys import Config


class Step(NamedTuple):
    number: int
    """Counted over all epochs."""
    epoch: int
    rows: np.ndarray
    """This rank's windows."""
    loss_scale: float
    """Makes the summed loss a mean over the whole update, across steps and ranks."""
    updates: bool
    ends_epoch: bool


class Schedule:
    def __init__(self, data: TaskData, config: Config) -> None:
        train = config.train
        self._rows, self._seed, self._accumulate = data.rows("train"), config.seed, train.accumulate
        if len(self._rows) < train.accumulate * ranks.count():
            raise UserError(f"Train has only {len(self._rows)} windows. Lower train.accumulate.")
        # Equal updates, so that no small last one gives a noisy gradient or batch norm.
        num_updates = -(-len(self._rows) // (train.batch_size * train.accumulate))
        self._num_updates = min(num_updates, len(self._rows) // (train.accumulate * ranks.count()))
        self.steps_per_epoch = self._num_updates * train.accumulate
        self._order = partial(shuffled, len(self._rows))
        if train.language_exponent is not None and train.source_exponent is not None:
            clips = data.windows.clip[self._rows]
            sources = data.clips["source"].fill_null("").rank("dense").to_numpy()[clips]
            exponents = train.language_exponent, train.source_exponent
            self._order = TwoLevelSampler(data.labels[clips], sources.astype(np.int64), *exponents)

    def steps(self, first_step: int, num_epochs: int) -> Iterator[Step]:
        rank, num_ranks = ranks.index(), ranks.count()
        for epoch in range(first_step // self.steps_per_epoch, num_epochs):
            number, last = epoch * self.steps_per_epoch, (epoch + 1) * self.steps_per_epoch - 1
            order = self._rows[self._order(self._seed, epoch)]
            for update in np.array_split(order, self._num_updates):
                for part, rows in enumerate(np.array_split(update, self._accumulate), 1):
                    if number >= first_step:
                        own_rows = np.ascontiguousarray(rows[rank::num_ranks])
                        scale, updates = num_ranks / len(update), part == self._accumulate
                        yield Step(number, epoch, own_rows, scale, updates, number == last)
                    number += 1


class SortedSchedule:
    """ESPnet's batches: fixed, of clips alike in length, and shuffled anew for each pass.

    An epoch is a number of batches, and goes on where the one before stopped.
    """

    def __init__(self, data: TaskData, config: Config) -> None:
        train, rows = config.train, data.rows("train")
        if len(rows) < ranks.count():
            raise UserError(f"Train has only {len(rows)} windows. Lower devices.")
        rows = rows[np.argsort(-data.windows.num_samples[rows], kind="stable")]
        self._batches = np.array_split(rows, max(1, len(rows) // train.batch_size))
        self._seed, self._accumulate = config.seed, train.accumulate
        one_pass = -(-len(self._batches) // train.accumulate) * train.accumulate
        self.steps_per_epoch = train.batches_per_epoch or one_pass

    def steps(self, first_step: int, num_epochs: int) -> Iterator[Step]:
        rank, num_ranks, size = ranks.index(), ranks.count(), len(self._batches)
        order = (i for turn in count(first_step // size) for i in shuffled(size, self._seed, turn))
        numbers = range(first_step, num_epochs * self.steps_per_epoch)
        for number, index in zip(numbers, islice(order, first_step % size, None), strict=False):
            rows, (epoch, place) = self._batches[index], divmod(number, self.steps_per_epoch)
            own_rows = np.ascontiguousarray(rows[rank::num_ranks])
            scale = num_ranks / (len(rows) * self._accumulate)
            updates, is_last = (
                (place + 1) % self._accumulate == 0,
                place + 1 == self.steps_per_epoch,
            )
            yield Step(number, epoch, own_rows, scale, updates, is_last)


def schedule_of(data: TaskData, config: Config) -> Schedule | SortedSchedule:
    return (SortedSchedule if config.train.sampler == "sorted" else Schedule)(data, config)
