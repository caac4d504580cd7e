"""Feature-level fusion: several upstreams' states as the columns of one."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from .. import UserError

if TYPE_CHECKING:
    from .upstream import Upstream


class Joined(nn.Module):
    """An upstream that gives several of the parts runs once."""

    min_samples = 1  # each part pads for itself

    def __init__(self, parts: Sequence[tuple["Upstream", int | None]]) -> None:
        super().__init__()
        self._parts: list[tuple[Upstream, int]] = []
        self.states_of: dict[Upstream, list[int]] = {}
        for upstream, state in parts:
            last = upstream.num_states - 1
            state = last if state is None else state
            if state > last:
                raise UserError(
                    f"{upstream.name}@{state}: {upstream.name} has states 0 to {last}. Choose one."
                )
            self._parts.append((upstream, state))
            self.states_of.setdefault(upstream, []).append(state)
        self.upstreams = nn.ModuleList(self.states_of)
        self.streams = [stream for upstream, _ in parts for stream in upstream.streams]

    @property
    def probe(self) -> Tensor:
        return _side_by_side([upstream.probe[state] for upstream, state in self._parts])

    def forward(self, waves: list[Tensor]) -> list[Tensor]:
        clips = {upstream: upstream(waves, states) for upstream, states in self.states_of.items()}
        columns = [
            [clip[self.states_of[upstream].index(state)] for clip in clips[upstream]]
            for upstream, state in self._parts
        ]
        return [_side_by_side(parts) for parts in zip(*columns, strict=True)]


def _side_by_side(parts: Sequence[Tensor]) -> Tensor:
    """All parts span the same clip, so each frame of the fastest takes the others' nearest."""
    num_frames = max(map(len, parts))
    doubled_centres = 2 * torch.arange(num_frames, device=parts[0].device) + 1
    stretched = [part[doubled_centres * len(part) // (2 * num_frames)] for part in parts]
    return torch.cat(stretched, dim=1)[None]
