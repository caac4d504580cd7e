"""Attention within each clip of a batch, planned once for all blocks."""

from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from . import cuda, unfused
from .buckets import ALIGNMENT, Bucket, PaddedBuckets, Runs
from .packing import concatenated, rounded_up

# A bias has a value for each logit, so long clips take their queries in slices.
_CPU_QUERY_FRAMES, _MOST_BIASED_LOGITS = 512, 1 << 29
# On a GPU, a larger bias is not kept for the backward pass, as it would outweigh the activations.
_MOST_KEPT_LOGITS = 1 << 25


def distances(lengths: list[int], device: torch.device) -> Tensor:
    """Those that a bias needs, from the furthest key ahead to the furthest behind."""
    reach = rounded_up(max(lengths), ALIGNMENT)
    return torch.arange(reach - 1, -reach, -1, device=device)


class Attention:
    """If it `joins` clips, it takes a few calls for any number of them.

    A relative bias adds to each logit its query's gate times a value for the distance to its key.
    Those values are `by_distance`, which is `(heads, distances)`.
    """

    def __init__(
        self,
        lengths: list[int],
        device: torch.device,
        dtype: torch.dtype,
        joins: bool,
        dropout_rate: float = 0.0,
        by_distance: Tensor | None = None,
    ) -> None:
        self._lengths, self._device, self._dtype, self._joins = lengths, device, dtype, joins
        self._rate, self._by_distance = dropout_rate, by_distance
        self._is_ragged = joins and len(set(lengths)) > 1
        if by_distance is not None and by_distance.requires_grad:
            _ = self._offsets  # outside any block, whose recomputation would not repeat it

    def __call__(self, heads: Tensor, gates: Tensor | None = None) -> Tensor:
        """From `(frames, 3, heads, width)` to `(frames, heads * width)`.

        A bias needs `(heads, frames)` gates.
        """
        is_plain = gates is None and not self._rate
        if self._is_ragged and is_plain and cuda.has_packed_attention(heads):
            return cuda.packed_attention(heads, self._bounds, max(self._lengths)).flatten(1)
        layout, parts = self._layout, []
        is_unfused = not self._joins and unfused.is_faster(heads, self._rate)
        all_gates = None if gates is None else layout.split(gates, dim=1)
        for n, (bucket, own) in enumerate(zip(layout.buckets, layout.split(heads), strict=True)):
            own, own_gates = own.unflatten(0, bucket[:2]), all_gates[n] if all_gates else None
            if is_unfused:
                mixed = unfused.attend(own, own_gates, self._by_distance, self._rate)
            else:
                mixed = self._fused(own, own_gates, n)
            parts.append(mixed.reshape(bucket.num_clips * bucket.length, -1))
        return layout.join(parts)

    def _fused(self, heads: Tensor, gates: Tensor | None, number: int) -> Tensor:
        """From `(clips, frames, 3, heads, width)` to `(clips, frames, heads, width)`."""
        bucket = self._layout.buckets[number]
        queries, keys, values = (part.transpose(1, 2) for part in heads.unbind(2))
        if gates is None:
            return _attend(queries, keys, values, bucket.key_mask, self._rate).transpose(1, 2)
        attend: Any = partial(_attend_with_bias, key_mask=bucket.key_mask, rate=self._rate)
        is_large = gates.numel() * bucket.length > _MOST_KEPT_LOGITS
        if self._joins and is_large and heads.requires_grad:
            attend = partial(checkpoint, attend, use_reentrant=False)
        gates = gates.view(-1, *bucket[:2], 1).transpose(0, 1)
        offsets = self._offsets[number]
        step = offsets[0].shape[1]
        sliced = (t.split(step, dim=2) if len(offsets) > 1 else [t] for t in (queries, gates))
        parts = [attend(*own, keys, values) for own in zip(*sliced, offsets, strict=True)]
        return concatenated([part.transpose(1, 2) for part in parts], dim=1)

    @cached_property
    def _bounds(self) -> Tensor:
        return cuda.clip_bounds(self._lengths, self._device)

    @cached_property
    def _layout(self) -> Runs:
        if self._is_ragged:
            return PaddedBuckets(self._lengths, self._device, self._dtype)
        return Runs(self._lengths)

    @cached_property
    def _offsets(self) -> list[list[Tensor]]:
        return [self._offsets_of(bucket) for bucket in self._layout.buckets]

    def _offsets_of(self, bucket: Bucket) -> list[Tensor]:
        """`(heads, queries, keys)` for each slice of queries; all are windows of one table."""
        assert self._by_distance is not None
        (num_heads, num_distances), length = self._by_distance.shape, bucket.length
        num_keys, step = length, _CPU_QUERY_FRAMES
        if self._joins:
            num_keys = rounded_up(length, ALIGNMENT)
            step = max(1, _MOST_BIASED_LOGITS // (bucket.num_clips * num_heads * num_keys))
        starts = range(0, length, step := min(step, length))
        last, first = starts[-1], (num_distances + 1) // 2 - num_keys
        values = functional.pad(self._by_distance[:, first:], (0, step))
        table = values.unfold(1, num_keys + last, 1)[:, :step].contiguous().flip(2)
        return [table[:, : length - start].narrow(2, last - start, num_keys) for start in starts]


def lone_offsets(by_distance: Tensor, length: int) -> Tensor:
    """`(heads, queries, keys)`, for `attend_lone`."""
    steps = torch.arange(length, device=by_distance.device)
    return by_distance[:, by_distance.shape[1] // 2 + steps[:, None] - steps]


def attend_lone(heads: Tensor, gates: Tensor | None, offsets: Tensor | None) -> Tensor:
    """`Attention` within one clip, which can be traced at any length."""
    queries, keys, values = heads.permute(1, 2, 0, 3).unbind()
    logits = queries * heads.shape[3] ** -0.5 @ keys.mT
    if gates is not None and offsets is not None:
        logits = logits + gates[..., None] * offsets
    return (logits.softmax(dim=2) @ values).transpose(0, 1).flatten(1)


def _attend_with_bias(
    queries: Tensor,
    gates: Tensor,
    offsets: Tensor,
    keys: Tensor,
    values: Tensor,
    key_mask: Tensor | None,
    rate: float,
) -> Tensor:
    bias = gates * offsets if key_mask is None else torch.addcmul(key_mask, gates, offsets)
    if bias.shape[3] > keys.shape[2]:
        bias = bias[..., : keys.shape[2]]
    return _attend(queries, keys, values, bias, rate)


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, rate: float
) -> Tensor:
    with cuda.without_cudnn_attention() if queries.is_cuda else nullcontext():
        return functional.scaled_dot_product_attention(queries, keys, values, mask, rate)
