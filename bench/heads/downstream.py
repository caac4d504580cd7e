"""What sits on top of an upstream: the layer mix and the head."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ... import UserError
from ...upstreams.contract import Stream
from ...upstreams.fast.onednn import has_bf16
from ...upstreams.upstream import Upstream
from ..config.keys import Config
from ..features.states import States
from ..features.transforms import build_transforms
from . import HeadKind
from .backends import BACKENDS
from .masking import spec_augment
from .shared import SharedHead


def state_indices(layers: str, upstream: Upstream) -> tuple[int, ...]:
    last = upstream.num_states - 1
    if layers == "weighted":
        return tuple(range(last + 1))
    index = last if layers == "last" else int(layers)
    if index > last:
        raise UserError(f"layers={layers}: {upstream.name} has states 0 to {last}. Choose one.")
    return (index,)


class System(nn.Module):
    """A softmax-weighted sum of states as in SUPERB, any fitted transforms, then the head.

    Whatever is fitted needs its input to stay as it was, so the weights then remain equal.
    """

    def __init__(
        self, config: Config, head: HeadKind, upstream: Upstream, num_classes: int
    ) -> None:
        super().__init__()
        self.indices, self.norm = state_indices(config.layers, upstream), config.layer_norm
        self.pools_first, self._head_name = head.pools_first, head.name
        self._is_fitted = head.is_fitted
        self._num_classes, self._masks = num_classes, bool(config.augmentation.specaugment)

        transforms, streams = build_transforms(config, upstream.streams)
        self.transforms = nn.Sequential(*transforms)
        learns_mix = not (transforms or head.is_fitted)
        self.mix = nn.Parameter(torch.zeros(len(self.indices)), requires_grad=learns_mix)
        build = partial(head.build, num_classes=num_classes, options=config.head_options)
        self.head: Any = (
            SharedHead(streams, build) if config.fusion == "separate" else build(streams)
        )
        self.backend = self._backend(config.backend, streams) if config.backend else None
        self.uses_backend = False
        """Set once the back-end is fitted; until then the head's own classifier trains."""
        wants_bf16 = config.precision != "fp32" and has_bf16(upstream.device)
        is_heavy = not (head.pools_first or head.is_fitted)
        self.head_precision = "bf16" if wants_bf16 and is_heavy else "fp32"

    @torch.no_grad()
    def _backend(self, name: str, streams: list[Stream]) -> Any:
        if not hasattr(self.head, "embed"):
            raise UserError(f"backend={name} needs a head with an embedding, such as xvector.")
        frames = torch.zeros(20, sum(stream.width for stream in streams))
        return BACKENDS[name](self.head.eval().embed([frames]).shape[1], self._num_classes)

    @property
    def layer_weights(self) -> Tensor:
        return self.mix.softmax(dim=0)

    def forward(self, states: States) -> Tensor:
        return self.classify(self.mixed(states), states.lengths)

    def mixed(self, states: States) -> Tensor:
        """Packed as `(frames of all windows, width)`."""
        values = states.select(self.indices, self.norm)
        return values[0] if len(values) == 1 else torch.tensordot(self.layer_weights, values, 1)

    def head_input(self, mixed: Tensor, lengths: list[int]) -> list[Tensor]:
        clips = list(self.transforms(mixed).split(lengths))
        return spec_augment(clips) if self._masks and self.training else clips

    def embed(self, clips: list[Tensor]) -> Tensor:
        with self._products(clips):
            return self.head.embed(clips).float()

    def classify(self, mixed: Tensor, lengths: list[int]) -> Tensor:
        clips = self.head_input(mixed, lengths)
        if self.backend is not None and self.uses_backend:
            return self.backend(self.embed(clips)).float()
        with self._products(clips), torch.no_grad() if self._is_fitted else nullcontext():
            logits = self.head(clips)
        expected = (len(lengths), self._num_classes)
        if (shape := getattr(logits, "shape", type(logits).__name__)) != expected:
            raise UserError(
                f"The head {self._head_name} returned {shape}. It must return one row of logits "
                f"for each clip: a tensor of shape {expected}."
            )
        return logits.float()

    def emit(self, mixed: Tensor, lengths: list[int]) -> list[Tensor]:
        """A CTC head's log-probabilities, `(frames, tokens)` for each clip."""
        clips = self.head_input(mixed, lengths)
        with self._products(clips):
            emitted = self.head(clips)
        return [logits.float().log_softmax(dim=1) for logits in emitted]

    def _products(self, clips: list[Tensor]) -> torch.autocast:
        return torch.autocast(clips[0].device.type, torch.bfloat16, self.head_precision == "bf16")
