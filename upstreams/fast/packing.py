"""Clips whose rows follow each other in one matrix, and what is computed for each clip.

Nothing here launches a kernel for each clip or waits for the device. Sums are gathered, never
scattered, in the backward pass too: on a GPU, scattered terms would add up in a random order.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..devices import send

# One GPU thread adds up a channel of this many rows. Whole clips would leave most threads idle.
_TILE_ROWS = 32


def joins_clips(device: torch.device) -> bool:
    """Whether clips of unequal length share the kernels in which their frames meet."""
    return device.type != "cpu"


def groups(waves: list[Tensor], joins: bool) -> list[list[Tensor]]:
    return [waves] if joins else [[wave] for wave in waves]


def concatenated(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Unlike `torch.cat`, it does not copy a lone part."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


def rounded_up(size: int, multiple: int) -> int:
    # Exported, a division would round a negative size the other way.
    return (size + multiple - 1) // multiple * multiple


def ranges(starts: np.ndarray, lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    """From each start, as many consecutive numbers as its length."""
    ends = np.cumsum(lengths)
    return np.repeat(starts - (ends - lengths), lengths) + np.arange(ends[-1])


def padded_rows(starts: np.ndarray, lengths: np.ndarray, length: int) -> np.ndarray:
    """`(clips, length)` row numbers. A clip's own last row pads it, so no NaN of another's can."""
    return starts[:, None] + np.minimum(np.arange(length), lengths[:, None] - 1)


class _Tables(NamedTuple):
    lengths: Tensor
    clip_of_row: Tensor
    counting: Tensor
    """0, 1, ... for all rows."""
    tile_starts: Tensor
    first_tiles: Tensor


class Packing:
    """Where each clip's rows lie, in a matrix of `(rows of all clips, channels)`."""

    def __init__(self, lengths: Sequence[int] | np.ndarray, device: torch.device) -> None:
        self.lengths, self.device = np.asarray(lengths), device
        self.starts = self.lengths.cumsum() - self.lengths

    @cached_property
    def steps(self) -> np.ndarray:
        """Each row's number within its clip."""
        return ranges(np.zeros_like(self.starts), self.lengths)

    @property
    def counts(self) -> Tensor:
        """The lengths on the device, as a column."""
        return self._tables.lengths[:, None]

    @property
    def ends(self) -> Tensor:
        """`(clips, 2)`: each clip's first and last row."""
        return send(np.stack([self.starts, self.starts + self.lengths - 1], axis=1), self.device)

    @property
    def is_padding(self) -> Tensor:
        """`(clips, rows of the longest)`, for what `padded` gives."""
        return send(np.arange(self.lengths.max()) >= self.lengths[:, None], self.device)

    def padded(self, rows: Tensor) -> Tensor:
        """`(clips, rows of the longest, channels)`."""
        return rows.index_select(0, self._padded_rows).unflatten(0, (len(self.lengths), -1))

    def split(self, rows: Tensor) -> list[Tensor]:
        return list(rows.split(self.lengths.tolist()))

    def take(self, matrix: Tensor, starts: np.ndarray) -> Tensor:
        """The clips, packed, from a matrix in which they begin at `starts`."""
        if np.array_equal(starts, self.starts):
            return matrix[: self.lengths.sum()]
        return matrix.index_select(0, send(ranges(starts, self.lengths), self.device))

    def lay_out(self, rows: Tensor, starts: np.ndarray, num_rows: int) -> Tensor:
        """The inverse of `take`, with zeros between the clips."""
        zeros = rows.new_zeros(num_rows, rows.shape[1])
        return zeros.index_copy_(0, send(ranges(starts, self.lengths), self.device), rows)

    def sums(self, rows: Tensor) -> Tensor:
        """`(clips, channels)`, in at least float32."""
        dtype = rows.dtype
        return LinearMap.apply(rows, self._reduce, lambda grad: self._spread(grad.to(dtype)))

    def means(self, rows: Tensor) -> Tensor:
        return self.sums(rows) / self.counts

    def maxima(self, rows: Tensor) -> Tensor:
        """Without a gradient."""
        return self._reduce(rows, "max")

    def softmax(self, scores: Tensor, dtype: torch.dtype) -> Tensor:
        """Over each clip's rows, without a gradient."""
        weights = (scores.detach() - self._spread(self.maxima(scores).to(dtype))).exp_()
        return weights.div_(self._spread(self._reduce(weights)))

    def spread(self, values: Tensor) -> Tensor:
        """From one row for each clip to that row for each of the clip's."""
        return LinearMap.apply(values, self._spread, self._reduce)

    @cached_property
    def _tables(self) -> _Tables:
        clip_of_row = np.arange(len(self.lengths)).repeat(self.lengths)
        tile_starts = np.flatnonzero(self.steps % _TILE_ROWS == 0)
        tiles = tile_starts, tile_starts.searchsorted(self.starts)
        arrays = self.lengths, clip_of_row, np.arange(len(clip_of_row)), *tiles
        return _Tables(*send(np.concatenate(arrays), self.device).split(list(map(len, arrays))))

    @cached_property
    def _padded_rows(self) -> Tensor:
        return send(padded_rows(self.starts, self.lengths, self.lengths.max()).ravel(), self.device)

    def _spread(self, values: Tensor) -> Tensor:
        return values.index_select(0, self._tables.clip_of_row)

    def _reduce(self, rows: Tensor, mode: str = "sum") -> Tensor:
        tables = self._tables
        tiles = bags(rows, tables.counting, tables.tile_starts, mode)
        tiles = tiles.to(torch.promote_types(tiles.dtype, torch.float32))
        return bags(tiles, tables.counting[: len(tiles)], tables.first_tiles, mode)


def bags(
    values: Tensor, rows: Tensor, starts: Tensor, mode: str = "sum", weights: Tensor | None = None
) -> Tensor:
    """Reduces `values[rows]` from each start to the next, in one kernel, summing in float32."""
    values = values.detach().contiguous()
    return functional.embedding_bag(rows, values, starts, mode=mode, per_sample_weights=weights)


class LinearMap(torch.autograd.Function):
    """One whose backward pass is its given transpose."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, function: Callable, transpose: Callable) -> Tensor:
        ctx.transpose = transpose
        return function(values)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.transpose(grads[0]), None, None
