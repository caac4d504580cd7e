"""Transformer blocks on packed frames, shared by every family on the fast path."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from .products import Products

# An attention bias takes heads x queries x frames of memory, so long clips go in slices.
_BIASED_QUERY_FRAMES = 512

AttentionBias = Callable[[slice, int, slice], Tensor]
"""Given the packed rows of equally long clips, that length and some of their query frames,
the `(clips, heads, queries, frames)` term to add to the attention logits."""


class Block(NamedTuple):
    """One block's modules by role, whatever the family calls them."""

    attention: Any
    attention_norm: nn.Module
    expand: nn.Module
    contract: nn.Module
    feed_forward_norm: nn.Module
    adapter: nn.Module | None = None


class Dropouts(NamedTuple):
    hidden: float
    attention: float
    activation: float


class PackedEncoder(nn.Module):
    """States follow SUPERB: the input of each block, then the encoder's output.

    Subclasses give the first state and name their modules. The residual stream and the norms stay
    fp32 whatever the precision of the products.
    """

    def __init__(self, model: Any, pre_norm: bool, dropouts: Dropouts) -> None:
        super().__init__()
        self.model, self.pre_norm, self._dropouts = model, pre_norm, dropouts
        self.products = Products(torch.float32)
        self.checkpointing = False

    @property
    def stack(self) -> Any:
        """The module that holds the blocks (`layers`) and the outer `layer_norm`."""
        raise NotImplementedError

    @property
    def cnn(self) -> list[nn.Module]:
        """The convolutions that turn the signal into frames."""
        raise NotImplementedError

    def embed(self, waves: list[Tensor]) -> tuple[Tensor, list[int]]:
        """The first block's input for all clips, packed, and each clip's number of frames."""
        raise NotImplementedError

    def roles(self, layer: Any) -> Block:
        raise NotImplementedError

    def attention_bias(self, block: Block, frames: Tensor, longest: int) -> AttentionBias | None:
        return None

    def forward(self, waves: list[Tensor], states: Sequence[int] | None = None) -> list[Tensor]:
        layers = self.stack.layers
        states = range(len(layers) + 1) if states is None else states
        frames, lengths = self.embed(waves)
        computed = {0: self._dropout(frames, self._dropouts.hidden)}
        frames = computed[0]
        for depth, layer in enumerate(layers[: max(states)], 1):
            if self.checkpointing and torch.is_grad_enabled():
                frames: Any = checkpoint(self._block, layer, frames, lengths, use_reentrant=False)
            else:
                frames = self._block(layer, frames, lengths)
            if depth in states:
                is_output = self.pre_norm and depth == len(layers)
                computed[depth] = self.stack.layer_norm(frames) if is_output else frames
        return list(torch.stack([computed[state] for state in states]).split(lengths, dim=1))

    def _block(self, layer: nn.Module, frames: Tensor, lengths: list[int]) -> Tensor:
        block = self.roles(layer)
        if self.pre_norm:
            frames = frames + self._attention(block, block.attention_norm(frames), lengths)
            frames = frames + self._feed_forward(block, block.feed_forward_norm(frames))
            return frames if block.adapter is None else frames + block.adapter(frames)
        frames = block.attention_norm(frames + self._attention(block, frames, lengths))
        return block.feed_forward_norm(frames + self._feed_forward(block, frames))

    def _feed_forward(self, block: Block, frames: Tensor) -> Tensor:
        wide = self.products.linear(frames, block.expand, gelu=True)
        wide = self._dropout(wide, self._dropouts.activation)
        return self._dropout(self.products.linear(wide, block.contract), self._dropouts.hidden)

    def _attention(self, block: Block, frames: Tensor, lengths: list[int]) -> Tensor:
        attention = block.attention
        joined = self.products.linear(frames, attention.q_proj, attention.k_proj, attention.v_proj)
        bias = self.attention_bias(block, frames, max(lengths))
        runs = [(length, len(list(run))) for length, run in groupby(lengths)]
        outputs, start = [], 0
        pieces = joined.split([length * count for length, count in runs])
        for (length, count), piece in zip(runs, pieces, strict=True):
            heads = piece.view(count, length, 3, attention.num_heads, -1).permute(2, 0, 3, 1, 4)
            outputs.append(self._attend(heads, bias, slice(start, start + len(piece))))
            start += len(piece)
        mixed = self.products.linear(torch.cat(outputs), attention.out_proj)
        return self._dropout(mixed, self._dropouts.hidden)

    def _attend(self, heads: Tensor, bias: AttentionBias | None, rows: slice) -> Tensor:
        """Attention within equally long clips; `heads` is `(3, clips, heads, frames, width)`."""
        queries, keys, values = heads.unbind()
        length = queries.shape[2]
        step = length if bias is None else _BIASED_QUERY_FRAMES
        parts = [
            functional.scaled_dot_product_attention(
                queries[:, :, part],
                keys,
                values,
                attn_mask=bias(rows, length, part) if bias else None,
                dropout_p=self._dropouts.attention if self.training else 0.0,
            ).transpose(1, 2)
            for part in (slice(first, first + step) for first in range(0, length, step))
        ]
        attended = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
        return attended.reshape(rows.stop - rows.start, -1)

    def _dropout(self, frames: Tensor, rate: float) -> Tensor:
        return functional.dropout(frames, rate, self.training)
