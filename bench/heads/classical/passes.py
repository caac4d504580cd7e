"""Ways to take what a fit needs from one pass over a split."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from tempfile import TemporaryFile

import numpy as np
import torch
from torch import Tensor

from .. import Batches

Replay = Callable[[], Iterator[Sequence[Tensor]]]


def collect(function: Callable[[list[Tensor]], Tensor], batches: Batches) -> tuple[Tensor, Tensor]:
    """The rows that `function` gives for all clips, and their classes."""
    return joined((function(clips), labels) for clips, labels in batches())


def joined(pairs: Iterable[Sequence[Tensor]]) -> tuple[Tensor, Tensor]:
    firsts, seconds = zip(*pairs, strict=True)
    return torch.cat(firsts), torch.cat(seconds)


def regrouped(records: Iterable[Sequence[Tensor]], min_rows: int) -> Iterator[list[Tensor]]:
    """Join consecutive records field by field, until each but the last has `min_rows`."""
    held: list[Sequence[Tensor]] = []
    for record in records:
        held.append(record)
        if sum(len(fields[0]) for fields in held) >= min_rows:
            yield [torch.cat(field) for field in zip(*held, strict=True)]
            held = []
    if held:
        yield [torch.cat(field) for field in zip(*held, strict=True)]


@contextmanager
def spooled(records: Iterable[Sequence[Tensor]], device: torch.device) -> Iterator[Replay]:
    """Keep records in a temporary file, so that they can be read many times in bounded memory."""
    with TemporaryFile() as file:
        sizes = []
        for record in records:
            sizes.append(len(record))
            for tensor in record:
                np.save(file, tensor.cpu().numpy())

        def replay() -> Iterator[Sequence[Tensor]]:
            file.seek(0)
            for size in sizes:
                yield [torch.from_numpy(np.load(file)).to(device) for _ in range(size)]

        yield replay
