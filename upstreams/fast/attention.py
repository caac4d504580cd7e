"""Attention within clips of one length."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from . import onednn
from .dropout import dropout

# How many logits exist at once: they stay in a CPU's cache, or bound a bias's memory on a GPU.
_CPU_LOGITS, _BIASED_QUERY_FRAMES = 1 << 20, 512


class RelativeBias(NamedTuple):
    """Adds to each logit its query's gate times a value for the distance to its key."""

    gates: Tensor
    """`(heads, frames of all clips)`."""
    by_distance: Tensor
    """`(heads, distances)`, from the furthest key ahead to the furthest behind."""

    def for_reversed_keys(self, length: int) -> Tensor:
        """`(heads, queries, keys)`. In this order each row is a window, so nothing is copied."""
        longest = (self.by_distance.shape[1] + 1) // 2
        return self.by_distance[:, longest - length : longest + length - 1].unfold(1, length, 1)


def attend(heads: Tensor, bias: RelativeBias | None, dropout_rate: float) -> Tensor:
    """From `(3, clips, heads, frames, width)` to `(clips, frames, heads, width)`."""
    queries, keys, values = heads.unbind()
    if bias:
        keys, values = keys.flip(2), values.flip(2)
    method = _unfused if _is_faster_unfused(heads, dropout_rate) else _fused
    return method(queries, keys, values, bias, dropout_rate).transpose(1, 2)


def _is_faster_unfused(heads: Tensor, dropout_rate: float) -> bool:
    """Without AMX, torch's fused CPU kernel takes twice as long in bf16 as plain matmuls.

    It does save memory for a backward pass, unless there is dropout.
    """
    is_bf16 = heads.dtype == torch.bfloat16 and onednn.is_native(heads)
    saves_memory = heads.requires_grad and not dropout_rate
    return is_bf16 and not saves_memory and not torch.cpu.get_capabilities().get("amx_bf16")


def _fused(
    queries: Tensor, keys: Tensor, values: Tensor, bias: RelativeBias | None, dropout_rate: float
) -> Tensor:
    if bias is None:
        return functional.scaled_dot_product_attention(
            queries, keys, values, dropout_p=dropout_rate
        )
    length = queries.shape[2]
    gates = bias.gates.unflatten(1, (-1, length)).transpose(0, 1)[..., None]
    sliced = queries, gates, bias.for_reversed_keys(length)
    parts = [
        functional.scaled_dot_product_attention(
            part, keys, values, gate * offsets.contiguous(), dropout_rate
        )
        for part, gate, offsets in zip(
            *(tensor.split(_BIASED_QUERY_FRAMES, dim=-2) for tensor in sliced), strict=True
        )
    ]
    return torch.cat(parts, dim=2)


def _unfused(
    queries: Tensor, keys: Tensor, values: Tensor, bias: RelativeBias | None, dropout_rate: float
) -> Tensor:
    num_clips, num_heads, length, width = queries.shape
    # Moving all keys alike changes no weight, and keeps the logits small enough for bf16.
    keys = keys.contiguous()
    keys = (keys - keys.mean(dim=2, keepdim=True)) * width**-0.5
    head_step, query_step = max(1, _CPU_LOGITS // length**2), max(1, _CPU_LOGITS // length)
    parts = []
    for clip, (own_queries, own_keys, own_values) in enumerate(
        zip(queries.contiguous(), keys, values.contiguous(), strict=True)
    ):
        for heads in (slice(first, first + head_step) for first in range(0, num_heads, head_step)):
            for rows in (
                slice(first, first + query_step) for first in range(0, length, query_step)
            ):
                logits = own_queries[heads, rows] @ own_keys[heads].mT
                if bias:
                    gates = bias.gates[heads, clip * length : (clip + 1) * length]
                    logits.addcmul_(
                        gates[:, rows, None], bias.for_reversed_keys(length)[heads, rows]
                    )
                weights = dropout(onednn.softmax(logits), dropout_rate)
                parts.append((weights @ own_values[heads]).flatten(0, 1))
    return torch.cat(parts).view(num_clips, num_heads, length, width)
