"""Feature fusion as separate inputs to one shared head."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ... import UserError
from ...upstreams.contract import Stream


class SharedHead(nn.Module):
    """Each stream has its own linear input layer to one head, whose outputs are averaged."""

    def __init__(self, streams: Sequence[Stream], build: Callable[[list[Stream]], Any]) -> None:
        super().__init__()
        self._widths = [stream.width for stream in streams]
        self.head = build([Stream(min(self._widths))])
        if hasattr(self.head, "fit"):
            raise UserError(
                "fusion=separate needs a head that trains by gradient, such as xvector."
            )
        self.inputs = nn.ModuleList(nn.Linear(width, min(self._widths)) for width in self._widths)

    def forward(self, clips: list[Tensor]) -> Tensor:
        return self._averaged(self.head, clips)

    def embed(self, clips: list[Tensor]) -> Tensor:
        return self._averaged(self.head.embed, clips)

    def _averaged(self, function: Callable[[list[Tensor]], Tensor], clips: list[Tensor]) -> Tensor:
        lengths, streams = (
            [len(clip) for clip in clips],
            torch.cat(clips).split(self._widths, dim=1),
        )
        # One call for all streams, so that batch norm learns the statistics that it will meet.
        inputs = [
            clip
            for layer, frames in zip(self.inputs, streams, strict=True)
            for clip in layer(frames).split(lengths)
        ]
        return function(inputs).unflatten(0, (len(streams), -1)).mean(dim=0)
