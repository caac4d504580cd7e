"""What sits on top of an upstream: the layer mix and the head."""

import torch
from torch import Tensor, nn

from ... import UserError
from ...upstreams.fast.products import has_bf16
from ...upstreams.upstream import Upstream
from ..config import Config
from ..features.states import States
from ..heads import HeadKind


def state_indices(layers: str, upstream: Upstream) -> tuple[int, ...]:
    last = upstream.num_states - 1
    if layers == "weighted":
        return tuple(range(last + 1))
    index = last if layers == "last" else int(layers)
    if index > last:
        raise UserError(f"layers={layers}: {upstream.name} has states 0 to {last}. Choose one.")
    return (index,)


class System(nn.Module):
    """A softmax-weighted sum of states, as in SUPERB, then the head. One state has weight 1."""

    def __init__(
        self, config: Config, head: HeadKind, upstream: Upstream, num_classes: int
    ) -> None:
        super().__init__()
        self.indices, self.norm = state_indices(config.layers, upstream), config.layer_norm
        self.mix = nn.Parameter(torch.zeros(len(self.indices)))
        self.head = head.load()(upstream.width, num_classes)
        self.pools_first = head.pools_first
        self._head_name, self._num_classes = head.name, num_classes
        wants_bf16 = config.precision != "fp32" and has_bf16(upstream.device)
        self.head_precision = "bf16" if wants_bf16 and not head.pools_first else "fp32"

    @property
    def layer_weights(self) -> Tensor:
        return self.mix.softmax(dim=0)

    def forward(self, states: States) -> Tensor:
        values = states.select(self.indices, self.norm)
        mixed = values[0] if len(values) == 1 else torch.tensordot(self.layer_weights, values, 1)
        return self.classify(mixed, states.lengths)

    def classify(self, mixed: Tensor, lengths: list[int]) -> Tensor:
        """Logits from mixed frames, packed as `(frames of all windows, width)`."""
        with torch.autocast(mixed.device.type, torch.bfloat16, self.head_precision == "bf16"):
            logits = self.head(list(mixed.split(lengths)))
        expected = (len(lengths), self._num_classes)
        if (shape := getattr(logits, "shape", type(logits).__name__)) != expected:
            raise UserError(
                f"The head {self._head_name} returned {shape}. It must return one row of logits "
                f"for each clip: a tensor of shape {expected}."
            )
        return logits.float()
