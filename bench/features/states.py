"""A batch of hidden states, and the one way they are computed, so that all feeds agree."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..._utils.errors import RunError
from ...upstreams.devices import send
from ...upstreams.upstream import Upstream


class States:
    """Some states of several windows, packed as `(states, frames of all windows, width)`.

    No method does anything on the device for each window.
    """

    def __init__(self, raw: Tensor, lengths: list[int], indices: Sequence[int]) -> None:
        self.stored, self.lengths, self.indices = raw, lengths, list(indices)
        self._frames: dict[bool, Tensor] = {}
        self._means: dict[bool, Tensor] = {}

    @classmethod
    def of(cls, clips: Sequence[Tensor], indices: Sequence[int]) -> "States":
        return cls(torch.cat(list(clips), dim=1), [clip.shape[1] for clip in clips], indices)

    def select(self, indices: Sequence[int], norm: bool) -> Tensor:
        """`(states, frames of all windows, width)` in fp32."""
        if norm not in self._frames:
            self._frames[norm] = normalise(self.stored.float()) if norm else self.stored.float()
        return pick(self._frames[norm], self.indices, indices)

    def means(self, indices: Sequence[int], norm: bool) -> Tensor:
        """Each window's mean frame, as `(states, windows, width)` in fp32, rounded as if stored."""
        if norm not in self._means:
            self._means[norm] = self._rounded(
                self._over_time(self.select(self.indices, norm)), norm
            )
        return pick(self._means[norm], self.indices, indices)

    def moments(self, indices: Sequence[int], norm: bool) -> Tensor:
        """The same with the standard deviations as further columns."""
        frames, means = self.select(indices, norm), self.means(indices, norm)
        deviations = self._over_time((frames - self._spread(means)).square_()).sqrt_()
        return torch.cat([means, self._rounded(deviations, norm)], dim=2)

    def _spread(self, means: Tensor) -> Tensor:
        windows = send(np.arange(len(self.lengths)).repeat(self.lengths), means.device)
        return means.index_select(1, windows)

    def _over_time(self, frames: Tensor) -> Tensor:
        rows = torch.arange(frames.shape[0] * frames.shape[1], device=frames.device)
        firsts = np.arange(len(frames))[:, None] * frames.shape[1] + self._first_frames
        # It adds up each window's frames in their order, whatever else is in the batch.
        means = functional.embedding_bag(
            rows, frames.flatten(0, 1), send(firsts.ravel(), frames.device), mode="mean"
        )
        return means.unflatten(0, firsts.shape)

    def _rounded(self, pooled: Tensor, norm: bool) -> Tensor:
        return pooled.to(means_dtype(self.stored.dtype, norm)).float()

    def pooled(self, indices: Sequence[int], norm: bool) -> "Means":
        """The means, which look to a head like clips of one frame."""
        return Means(self.means(indices, norm), indices, norm)

    def by_window(self, indices: Sequence[int]) -> Tensor:
        """`(rows, width)`: the windows one after another, and within each its states."""
        values = pick(self.stored, self.indices, indices)
        firsts, lengths = np.stack([self._first_frames, self.lengths]).repeat(self.lengths, axis=1)
        in_first_state = np.arange(len(firsts)) + (len(values) - 1) * firsts
        start, step = send(np.stack([in_first_state, lengths]), values.device)
        places = start + torch.arange(len(values), device=values.device)[:, None] * step
        rows = values.flatten(0, 1)
        return torch.empty_like(rows).index_copy_(0, places.flatten(), rows)

    def finite(self) -> Tensor:
        """`(states, frames of all windows)`, for `check_finite`."""
        return self.stored.sum(dim=2).isfinite()

    @cached_property
    def _first_frames(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths


class LoneStates(States):
    """Those of one window, which can be traced at any length."""

    def __init__(self, raw: Tensor, indices: Sequence[int]) -> None:
        super().__init__(raw, [raw.shape[1]], indices)

    def _spread(self, means: Tensor) -> Tensor:
        return means

    def _over_time(self, frames: Tensor) -> Tensor:
        return frames.mean(dim=1, keepdim=True)


class Means(States):
    """Windows that are known only by their means, either of normed frames or of raw ones."""

    def __init__(self, means: Tensor, indices: Sequence[int], norm: bool) -> None:
        super().__init__(means, [1] * means.shape[1], indices)
        self._norm = norm

    def select(self, indices: Sequence[int], norm: bool) -> Tensor:
        return self.means(indices, norm)

    def means(self, indices: Sequence[int], norm: bool) -> Tensor:
        return pick(self._variants[norm], self.indices, indices)

    def pooled(self, indices: Sequence[int], norm: bool) -> "Means":
        is_same = (list(indices), norm) == (self.indices, self._norm)
        return self if is_same else super().pooled(indices, norm)

    def take(self, places: Tensor) -> Tensor:
        """Rows of `(windows x states, width)` in fp32. No others are converted."""
        return self.stored.transpose(0, 1).flatten(0, 1).index_select(0, places).float()

    @cached_property
    def _variants(self) -> dict[bool, Tensor]:
        values = self.stored.to(torch.float32, memory_format=torch.contiguous_format)
        return {self._norm: values.contiguous()}


class Moments(States):
    """Windows that are known only by their means and deviations.

    To a head they look like clips of two frames, which have just that mean and deviation.
    """

    def __init__(self, moments: Tensor, indices: Sequence[int]) -> None:
        super().__init__(moments.float(), [2] * moments.shape[1], indices)

    def select(self, indices: Sequence[int], norm: bool) -> Tensor:
        means, deviations = self.moments(indices, norm).chunk(2, dim=2)
        return torch.stack([means - deviations, means + deviations], dim=2).flatten(1, 2)

    def means(self, indices: Sequence[int], norm: bool) -> Tensor:
        return self.moments(indices, norm).chunk(2, dim=2)[0]

    def moments(self, indices: Sequence[int], norm: bool) -> Tensor:
        return pick(self.stored, self.indices, indices)


class Pooling(NamedTuple):
    """What a pooled feed has of each window."""

    norm: bool
    """Whether the frames were normed."""
    deviations: bool = False

    def width(self, of_states: int) -> int:
        return of_states * (1 + self.deviations)

    def apply(self, states: States, indices: Sequence[int]) -> Tensor:
        """`(windows, states, width)`, as it is stored."""
        pooled = (states.moments if self.deviations else states.means)(indices, self.norm)
        return pooled.transpose(0, 1).to(means_dtype(states.stored.dtype, self.norm)).contiguous()

    def states(self, stored: Tensor, indices: Sequence[int]) -> States:
        values = stored.transpose(0, 1)
        return Moments(values, indices) if self.deviations else Means(values, indices, self.norm)


def pick(values: Tensor, held: Sequence[int], wanted: Sequence[int]) -> Tensor:
    """Some of the states along the first axis; a view if they are neighbours."""
    if list(wanted) == held:
        return values
    positions = [held.index(index) for index in wanted]
    if positions == list(range(positions[0], positions[-1] + 1)):
        return values[positions[0] : positions[-1] + 1]
    return values.index_select(0, send(positions, values.device))


def normalise(states: Tensor) -> Tensor:
    """The per-state norm: each frame to zero mean and unit variance, with nothing learned."""
    return functional.layer_norm(states, states.shape[-1:])


def frames_dtype(upstream: Upstream) -> torch.dtype:
    """Products in 16 bits or fewer lose about as much as bf16, which cannot overflow like fp16."""
    return torch.float32 if upstream.precision in ("fp32", "tf32") else torch.bfloat16


def means_dtype(frames: torch.dtype, norm: bool) -> torch.dtype:
    """No normed value exceeds the root of the width, so fp16 is safe. Raw ones have no bound."""
    return torch.float16 if norm and frames != torch.float32 else torch.float32


@torch.no_grad()
def frozen_states(
    upstream: Upstream, waves: Sequence[np.ndarray | Tensor], indices: Sequence[int]
) -> States:
    """The waves' states without gradients, rounded as they are stored. They may not be finite."""
    states = States.of(upstream([torch.as_tensor(wave) for wave in waves], indices), indices)
    return States(states.stored.to(frames_dtype(upstream)), states.lengths, indices)


def check_finite(
    finite: Tensor, lengths: list[int], indices: Sequence[int], name: str, clip_ids: Sequence[str]
) -> None:
    """`finite` is a copy of `States.finite` on the host, and `name` is the upstream's."""
    if not (flags := finite.numpy()).all():
        frame, state = np.argwhere(~flags.T)[0]
        clip = clip_ids[int(np.searchsorted(np.cumsum(lengths), frame, side="right"))]
        raise RunError(
            f"{name} gave NaN or infinite values in state {indices[state]} for the clip "
            f"'{clip}'. Try precision=fp32, or `lidbench upstream check`."
        )


def encode(
    upstream: Upstream,
    waves: Sequence[np.ndarray | Tensor],
    indices: Sequence[int],
    clip_ids: Sequence[str],
) -> list[Tensor]:
    """Each wave's frozen states, checked at once, which waits for the device."""
    states = frozen_states(upstream, waves, indices)
    check_finite(states.finite().cpu(), states.lengths, indices, upstream.name, clip_ids)
    return list(states.stored.split(states.lengths, dim=1))
