"""Transformer blocks on packed frames, shared by every family on the fast path."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ..interface import Encoder
from ..precisions import HALF_TYPES
from .attention import Attention, attend_lone, lone_offsets
from .dropout import dropout
from .matmuls import Matmuls
from .onednn import has_bf16

# On a GPU, a larger output of GELU is not kept for the backward pass: it is quick to compute again.
_MOST_KEPT_VALUES = 1 << 26

Attend = Callable[[Tensor, Tensor | None], Tensor]
"""From a block's heads and any gates to the mixed values, as `Attention` does it."""


class Block(NamedTuple):
    """One block's modules by role, whatever the family calls them."""

    attention: Any
    attention_norm: nn.Module
    expand: Any
    contract: nn.Module
    feed_forward_norm: nn.Module
    adapter: nn.Module | None = None


class Dropouts(NamedTuple):
    hidden: float
    attention: float
    activation: float


class PackedEncoder(Encoder):
    """States follow SUPERB: the input of each block, then the encoder's output.

    Subclasses give the first state and name their modules. The residual stream stays fp32
    whatever the precision of the matmuls.
    """

    is_packed = True
    min_samples: int
    padded_samples = 0

    def __init__(self, model: Any, pre_norm: bool, dropouts: Dropouts) -> None:
        super().__init__()
        self.model, self.pre_norm, self._dropouts = model, pre_norm, dropouts
        self.matmuls = Matmuls(torch.float32)
        self._checkpointing = False

    @property
    def stack(self) -> Any:
        """The module that holds the blocks (`layers`) and the outer `layer_norm`."""
        raise NotImplementedError

    def embed(self, waves: list[Tensor]) -> tuple[Tensor, list[int]]:
        """The first block's input for all clips, packed, and each clip's number of frames."""
        raise NotImplementedError

    def embed_lone(self, wave: Tensor) -> Tensor:
        """The same for one wave, through transformers' own layers."""
        raise NotImplementedError

    def block_modules(self, layer: Any) -> Block:
        raise NotImplementedError

    def bias_by_distance(self, lengths: list[int], device: torch.device) -> Tensor | None:
        """The values of a relative bias, as `Attention` takes them."""
        return None

    def bias_gates(self, attention: Any, frames: Tensor) -> Tensor | None:
        """`(heads, frames)`: what each query scales the relative bias by."""
        return None

    def encode(self, waves: list[Tensor], states: Sequence[int] | None) -> list[Tensor]:
        with torch.autocast(waves[0].device.type, enabled=False):
            return self(waves, states)

    def set_precision(self, precision: str, device: torch.device, is_plain: bool) -> None:
        is_int8 = precision == "int8"
        precision = "bf16" if is_int8 and has_bf16(device) else precision
        self.matmuls = Matmuls(HALF_TYPES.get(precision, torch.float32), is_plain, is_int8)

    def blocks(self) -> list[nn.Module]:
        return list(self.stack.layers)

    def final_norms(self) -> list[nn.Module]:
        return [self.stack.layer_norm] if self.pre_norm else []

    def enable_checkpointing(self) -> None:
        self._checkpointing = True

    def parts_of(self, wave: Tensor) -> Sequence[Tensor]:
        """A clip in parts that are short enough to be taken `whole`."""
        num_parts = -(-len(wave) // self.part_samples) if self.part_samples else 1
        return wave.tensor_split(num_parts) if num_parts > 1 else [wave]

    def of_clips(
        self, stacked: Tensor, lengths: list[int], parts: Sequence[Sequence[Tensor]]
    ) -> tuple[Tensor, list[int]]:
        """From what `whole` gives for the clips' parts to the clips' own frames and lengths."""
        return stacked, lengths

    def of_lone(self, stacked: Tensor, wave: Tensor) -> Tensor:
        """The same for what `whole_lone` gives."""
        return stacked

    def forward(self, waves: list[Tensor], states: Sequence[int] | None = None) -> list[Tensor]:
        parts = [self.parts_of(wave) for wave in waves]
        whole = self.whole([part for clip in parts for part in clip], states)
        stacked, lengths = self.of_clips(*whole, parts)
        return list(stacked.split(lengths, dim=1))

    def whole(self, waves: list[Tensor], states: Sequence[int] | None) -> tuple[Tensor, list[int]]:
        """`(states, frames of all waves, width)`, padding included, and each wave's share."""
        states = range(len(self.stack.layers) + 1) if states is None else states
        frames, lengths = self.embed(waves)
        device, rate = frames.device, self._dropouts.attention if self.training else 0.0
        joins, bias = self.matmuls.joins_clips(device), self.bias_by_distance(lengths, device)
        attend = Attention(lengths, device, self.matmuls.dtype, joins, rate, bias)
        if torch.is_grad_enabled():
            return self._stacked(frames, attend, states), lengths
        stacked = frames.new_empty(len(states), *frames.shape)
        places = list(zip(states, stacked, strict=True))
        computed = enumerate(islice(self._states(frames, attend, dict(places)), max(states) + 1))
        for depth, state in computed:
            for place in (place for own, place in places if own == depth and place is not state):
                place.copy_(state)
        return stacked, lengths

    def encode_lone(self, wave: Tensor, states: Sequence[int]) -> Tensor:
        return self.of_lone(self.whole_lone(wave, states), wave)

    def whole_lone(self, wave: Tensor, states: Sequence[int]) -> Tensor:
        frames = self.embed_lone(wave)
        length = frames.shape[0]
        bias = self.bias_by_distance([length], frames.device)
        offsets = None if bias is None else lone_offsets(bias, length)
        return self._stacked(frames, partial(attend_lone, offsets=offsets), states)

    def _stacked(self, frames: Tensor, attend: Attend, states: Sequence[int]) -> Tensor:
        computed = enumerate(islice(self._states(frames, attend, {}), max(states) + 1))
        wanted = {depth: state for depth, state in computed if depth in states}
        return torch.stack([wanted[depth] for depth in states])

    def _states(self, frames: Any, attend: Attend, places: dict[int, Tensor]) -> Iterator[Tensor]:
        """A state may be computed straight into its place, which saves a copy."""
        layers = self.stack.layers
        frames = self._dropout(frames, self._dropouts.hidden)
        yield frames
        for depth, layer in enumerate(layers, start=1):
            is_normed = self.pre_norm and depth == len(layers)
            if self._checkpointing and torch.is_grad_enabled():
                frames = checkpoint(self._block, layer, frames, attend, use_reentrant=False)
            else:
                frames = self._block(
                    layer, frames, attend, None if is_normed else places.get(depth)
                )
            yield self.stack.layer_norm(frames) if is_normed else frames

    def _block(
        self, layer: nn.Module, frames: Tensor, attend: Attend, place: Tensor | None = None
    ) -> Tensor:
        block, norm = self.block_modules(layer), self.matmuls.norm
        if not self.pre_norm:
            frames = block.attention_norm(frames + self._attention(block, frames, attend))
            return block.feed_forward_norm(frames + self._feed_forward(block, frames))
        frames = frames + self._attention(block, norm(frames, block.attention_norm), attend)
        change = self._feed_forward(block, norm(frames, block.feed_forward_norm))
        if block.adapter is not None:
            frames = frames + change
            change = block.adapter(frames)
        return torch.add(frames, change, out=place)

    def _feed_forward(self, block: Block, frames: Tensor) -> Tensor:
        learns_on_gpu = frames.requires_grad and self.matmuls.joins_clips(frames.device)
        if learns_on_gpu and len(frames) * block.expand.out_features > _MOST_KEPT_VALUES:
            wide = self.matmuls.linear(frames, block.expand)
            narrow: Any = checkpoint(
                lambda wide: self._contract(block, functional.gelu(wide)), wide, use_reentrant=False
            )
        else:
            narrow = self._contract(block, self.matmuls.linear(frames, block.expand, gelu=True))
        return self._dropout(narrow, self._dropouts.hidden)

    def _contract(self, block: Block, wide: Tensor) -> Tensor:
        return self.matmuls.linear(self._dropout(wide, self._dropouts.activation), block.contract)

    def _attention(self, block: Block, frames: Tensor, attend: Attend) -> Tensor:
        attention, frames = block.attention, frames.to(self.matmuls.dtype)
        joined = self.matmuls.linear(frames, attention.q_proj, attention.k_proj, attention.v_proj)
        heads = joined.view(-1, 3, attention.num_heads, attention.head_dim)
        mixed = attend(heads, self.bias_gates(attention, frames))
        return self._dropout(self.matmuls.linear(mixed, attention.out_proj), self._dropouts.hidden)

    def _dropout(self, frames: Tensor, rate: float) -> Tensor:
        return dropout(frames, rate) if self.training and rate else frames
