"""Feature fusion as separate inputs to one shared head."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...upstreams.contract import Stream
from .batch_norm import BatchNorm

_MAX_SHARED_WIDTH = 256


class SharedHead(nn.Module):
    """Each stream has its own norm and linear layer into one head, whose outputs are averaged."""

    def __init__(self, streams: Sequence[Stream], build: Callable[[list[Stream]], Any]) -> None:
        super().__init__()
        self._widths = [stream.width for stream in streams]
        shared_width = min(max(self._widths), _MAX_SHARED_WIDTH)
        self.head = build([Stream(shared_width)])
        # Unnormed, the stream with the largest values would drown the others in the head's norms.
        self.inputs = nn.ModuleList(
            nn.Sequential(BatchNorm(width), nn.Linear(width, shared_width))
            for width in self._widths
        )

    def forward(self, clips: list[Tensor], **labels: Tensor | None) -> Tensor:
        repeated = {k: y if y is None else y.repeat(len(self.inputs)) for k, y in labels.items()}
        return self._averaged(partial(self.head, **repeated), clips)

    @property
    def embed(self) -> Callable[[list[Tensor]], Tensor]:
        """A property, so that it is missing wherever the head's own is."""
        return partial(self._averaged, self.head.embed)

    def _averaged(self, function: Callable[[list[Tensor]], Tensor], clips: list[Tensor]) -> Tensor:
        lengths = [len(clip) for clip in clips]
        streams = torch.cat(clips).split(self._widths, dim=1)
        # One call for all streams, so that batch norm learns the statistics that it will meet.
        inputs = [
            clip
            for layer, frames in zip(self.inputs, streams, strict=True)
            for clip in layer(frames.contiguous()).split(lengths)
        ]
        return function(inputs).unflatten(0, (len(streams), -1)).mean(dim=0)
