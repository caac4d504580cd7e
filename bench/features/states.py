"""A batch of hidden states, and the one way they are computed, so that all feeds agree."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..._utils.errors import RunError
from ...upstreams.upstream import Upstream


class States:
    """Some states of several windows, packed as `(states, frames of all windows, width)`."""

    def __init__(
        self, raw: Tensor, lengths: list[int], indices: Sequence[int], normed: Tensor | None = None
    ) -> None:
        self.lengths = lengths
        self._raw, self._normed, self._indices = raw.float(), normed, list(indices)

    @classmethod
    def of(cls, clips: Sequence[Tensor], indices: Sequence[int]) -> "States":
        return cls(torch.cat(list(clips), dim=1), [clip.shape[1] for clip in clips], indices)

    def select(self, indices: Sequence[int], norm: bool) -> Tensor:
        if norm and self._normed is None:
            self._normed = normalise(self._raw)
        values = self._normed if norm and self._normed is not None else self._raw
        return pick(values, self._indices, indices)


def pick(values: Tensor, held: Sequence[int], wanted: Sequence[int]) -> Tensor:
    return values if list(wanted) == list(held) else values[[held.index(i) for i in wanted]]


def normalise(states: Tensor) -> Tensor:
    """The per-state norm: each frame to zero mean and unit variance, with nothing learned."""
    return functional.layer_norm(states, states.shape[-1:])


def pool(states: Tensor) -> Tensor:
    """One window as `(states, 2, width)`: the mean of its frames, and of its normed frames."""
    states = states.float()
    return torch.stack([states.mean(dim=1), normalise(states).mean(dim=1)], dim=1)


def storage_dtype(upstream: Upstream) -> torch.dtype:
    """bf16 states carry no more than bf16 holds; unlike fp16 it cannot overflow."""
    return torch.float32 if upstream.precision == "fp32" else torch.bfloat16


@torch.no_grad()
def encode(
    upstream: Upstream,
    waves: Sequence[np.ndarray | Tensor],
    indices: Sequence[int],
    clip_ids: Sequence[str],
) -> list[Tensor]:
    """Each wave's states without gradients, rounded as they are stored."""
    clips = upstream([torch.as_tensor(wave) for wave in waves], indices)
    finite = torch.stack([clip.sum(dim=(1, 2)) for clip in clips]).isfinite()
    if not finite.all():
        wave, state = (~finite).nonzero()[0].tolist()
        raise RunError(
            f"{upstream.name} gave NaN or infinite values in state {indices[state]} for the clip "
            f"'{clip_ids[wave]}'. Try precision=fp32, or `lidbench upstream check`."
        )
    return [clip.to(storage_dtype(upstream)) for clip in clips]
