"""A head's clips as one `(frames, channels)` matrix, and each frame's neighbours in its clip."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...upstreams.devices import send
from ...upstreams.fast import lone, packing
from ...upstreams.fast.packing import LinearMap, bags


class Packing(packing.Packing):
    """With the windows of time-delay layers, whose tables all layers of a head share."""

    def __init__(self, lengths: Sequence[int] | np.ndarray, device: torch.device) -> None:
        super().__init__(lengths, device)
        self._windows: dict[tuple[int, int], Gather] = {}

    def windows(self, frames: Tensor, kernel: int, dilation: int) -> Tensor:
        """Unfold: each frame with its context, with reflect padding at the ends of its clip."""
        if kernel == 1:
            return frames
        if (kernel, dilation) not in self._windows:
            offsets = dilation * (np.arange(kernel) - kernel // 2)
            self._windows[kernel, dilation] = Gather(self._reflected(offsets), self.device)
        return self._windows[kernel, dilation](frames)

    def _reflected(self, offsets: np.ndarray) -> np.ndarray:
        rows = np.arange(len(self.steps)) + offsets[:, None]
        last = (self.lengths - 1).repeat(self.lengths)
        edge = np.flatnonzero(np.minimum(self.steps, last - self.steps) < offsets[-1])
        steps, last = self.steps[edge], last[edge]
        rows[:, edge] = edge - steps + _reflection(steps + offsets[:, None], last)
        return rows


class Lone(lone.Lone, Packing):
    def windows(self, frames: Tensor, kernel: int, dilation: int) -> Tensor:
        if kernel == 1:
            return frames
        offsets = dilation * (torch.arange(kernel, device=self.device) - kernel // 2)
        steps = torch.arange(self.num_rows, device=self.device)[:, None] + offsets
        rows = _reflection(steps, self.counts - 1).flatten()
        return frames.index_select(0, rows).view(-1, kernel * frames.shape[1])


def _reflection(steps: Any, last: Any) -> Any:
    """Into 0 to `last`. It is periodic, which extends it to clips shorter than a window."""
    return last - abs(last - steps % (2 * last).clip(1))


def pack(clips: Sequence[Tensor], dim: int = 0) -> tuple[Tensor, Packing]:
    """`dim` is that of the frames."""
    lengths, device = [clip.shape[dim] for clip in clips], clips[0].device
    is_lone = torch.compiler.is_exporting() and len(clips) == 1
    packed = Lone(lengths[0], device) if is_lone else Packing(lengths, device)
    return torch.cat(list(clips), dim), packed


class Gather:
    """Gives each frame the frames at its `rows`, which are `(taps, frames)`.

    They stand side by side, or are summed with `weights`, which are shaped like `rows`.
    """

    def __init__(
        self, rows: np.ndarray, device: torch.device, weights: Tensor | None = None
    ) -> None:
        self._host_rows, self._rows = rows, send(rows.T.flatten(), device)
        self._weights = None if weights is None else send(weights.T.flatten(), device)

    def __call__(self, frames: Tensor) -> Tensor:
        return LinearMap.apply(frames, self._gather, self._give_back)

    def _gather(self, frames: Tensor) -> Tensor:
        if self._weights is None:
            return frames.index_select(0, self._rows).view(len(frames), -1)
        starts = torch.arange(0, len(self._rows), len(self._host_rows), device=frames.device)
        return bags(frames, self._rows, starts, weights=self._weights)

    def _give_back(self, grad: Tensor) -> Tensor:
        taps, starts = self._readers
        if self._weights is None:
            return bags(grad.reshape(len(taps), -1), taps, starts)
        return bags(grad, taps // len(self._host_rows), starts, weights=self._weights[taps])

    @cached_property
    def _readers(self) -> tuple[Tensor, Tensor]:
        """The taps in the order of the frames that they read, and where each frame's begin."""
        counts = np.bincount(self._host_rows.ravel(), minlength=self._host_rows.shape[1])
        return self._rows.argsort(stable=True), send(counts.cumsum() - counts, self._rows.device)
