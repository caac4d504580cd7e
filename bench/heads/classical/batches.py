"""Collecting, regrouping and caching what a head computes from a split's batches."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from tempfile import TemporaryFile
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from .. import Batches

Item = TypeVar("Item")


def collect(function: Callable[[list[Tensor]], Tensor], batches: Batches) -> tuple[Tensor, Tensor]:
    """The rows that `function` gives for all clips, and their labels."""
    return concatenate((function(clips), labels) for clips, labels in batches())


def concatenate(batches: Iterable[Sequence[Tensor]]) -> Any:
    """One tuple of tensors from many, field by field."""
    return tuple(map(torch.cat, zip(*batches, strict=True)))


def rebatch(batches: Iterable[Sequence[Tensor]], min_rows: int) -> Iterator[Sequence[Tensor]]:
    """Concatenate consecutive batches, until each but the last has `min_rows`."""
    pending: list[Sequence[Tensor]] = []
    for batch in batches:
        pending.append(batch)
        if sum(len(fields[0]) for fields in pending) >= min_rows:
            yield concatenate(pending)
            pending = []
    if pending:
        yield concatenate(pending)


@contextmanager
def cached_on_disk(items: Iterable[Item]) -> Iterator[Callable[[], Iterator[Item]]]:
    """Write the items to a temporary file. Each call of the result reads them back in order."""
    with TemporaryFile() as file:
        for item in items:
            _TensorPickler(file, protocol=5).dump(item)

        def read() -> Iterator[Item]:
            file.seek(0)
            while file.peek(1):
                yield pickle.load(file)

        yield read


class _TensorPickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        # torch's own pickling would write the whole storage of a view.
        if not isinstance(obj, Tensor):
            return NotImplemented
        return partial(torch.as_tensor, device=obj.device), (obj.cpu().numpy(),)


def uniform_sample(
    batches: Iterable[Tensor], size: int, width: int, generator: np.random.Generator
) -> np.ndarray:
    """At most `size` rows, each as likely as any other, in one pass (reservoir sampling)."""
    sample, seen = np.empty((size, width), np.float32), 0
    for batch in batches:
        positions = np.arange(seen, seen + len(batch))
        slots = np.where(positions < size, positions, generator.integers(positions + 1))
        sample[slots[slots < size]] = batch.cpu().numpy()[slots < size]
        seen += len(batch)
    return sample[:seen]
