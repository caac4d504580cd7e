"""Statistics pooling of packed frames."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from .packing import Lone, Packing

VARIANCE_FLOOR = 1e-12
# On a CPU, pooling works on about this many values at once, so that its passes stay in cache.
CPU_BLOCK_VALUES = 1 << 17


def pool(frames: Tensor, packing: Packing, scores: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each clip's mean and biased variance over time, in at least float32.

    With `scores`, shaped like `frames`, each channel is weighted by their softmax over time.
    """
    if isinstance(packing, Lone):
        weights = None if scores is None else packing.softmax(scores, frames.dtype)
        mean = _average(packing, frames, weights)
        return mean, _average(packing, (frames - mean).square(), weights)
    matrices = [frames] if scores is None else [frames, scores]
    return _Moments.apply(packing, *matrices)


def floored_std(variance: Tensor) -> Tensor:
    """A square root whose gradient is finite on a constant clip."""
    return variance.clamp(min=VARIANCE_FLOOR).sqrt()


class _Even:
    """The methods of a `Packing`, for `(clips, frames, channels)` views of clips of one length."""

    def sums(self, values: Tensor) -> Tensor:
        return values.sum(1)

    def means(self, values: Tensor) -> Tensor:
        return values.mean(1)

    def spread(self, vectors: Tensor) -> Tensor:
        return vectors[:, None]

    def softmax(self, scores: Tensor, dtype: torch.dtype) -> Tensor:
        return scores.softmax(1, dtype=dtype)


def _blocks(
    packing: Packing, matrices: list[Tensor], vectors: list[Tensor]
) -> Iterator[tuple[_Even | Packing, list[Tensor]]]:
    """Matching views of packed matrices and of per-clip vectors, whole clips at a time."""
    runs = [(len(list(run)), length) for length, run in groupby(packing.lengths.tolist())]
    if packing.device.type != "cpu":
        if len(runs) > 1:
            yield packing, matrices + vectors
        else:
            yield _Even(), [matrix.unflatten(0, runs[0]) for matrix in matrices] + vectors
        return
    first, channels = 0, matrices[0].shape[1]
    for num_clips, length in runs:
        clip_step = max(1, CPU_BLOCK_VALUES // (length * channels))
        channel_step = max(64, CPU_BLOCK_VALUES // length // 64 * 64)
        for clip in range(first, first + num_clips, clip_step):
            count, start = min(clip_step, first + num_clips - clip), int(packing.starts[clip])
            views = [m[start : start + count * length].unflatten(0, (count, -1)) for m in matrices]
            views += [vector[clip : clip + count] for vector in vectors]
            for parts in zip(*(view.split(channel_step, -1) for view in views), strict=True):
                yield _Even(), list(parts)
        first += num_clips


class _Moments(torch.autograd.Function):
    """Saves only the frames and their weights; autograd would save four float32 copies."""

    @staticmethod
    def forward(ctx: Any, packing: Packing, *matrices: Tensor) -> tuple[Tensor, Tensor]:
        dtype = torch.promote_types(matrices[0].dtype, torch.float32)
        shape = len(packing.lengths), matrices[0].shape[1]
        results = [matrices[0].new_empty(shape, dtype=dtype) for _ in range(2)]
        all_weights = []
        for block, (frames, *scores, mean, variance) in _blocks(packing, list(matrices), results):
            weights = block.softmax(scores[0], dtype) if scores else None
            values = frames.to(dtype, copy=True)
            mean.copy_(_average(block, values, weights))
            variance.copy_(_average(block, values.sub_(block.spread(mean)).square_(), weights))
            if scores and any(ctx.needs_input_grad):
                all_weights.append(weights)
        ctx.packing = packing
        ctx.save_for_backward(matrices[0], *results, *all_weights)
        return results[0], results[1]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        matrix, means, variances, *all_weights = ctx.saved_tensors
        results = [torch.empty_like(matrix) for _ in range(2 if all_weights else 1)]
        if all_weights:
            vectors = [means, *grads, grads[1] * variances]
        else:
            vectors = [means, *(grad / ctx.packing.counts for grad in grads)]
        for number, (block, views) in enumerate(_blocks(ctx.packing, [matrix, *results], vectors)):
            frames, grad_frames, *grad_scores = views[: -len(vectors)]
            mean, grad_mean, grad_variance, *shift = views[-len(vectors) :]
            centred, grad_variance = frames - block.spread(mean), block.spread(grad_variance)
            slope = block.spread(grad_mean)
            if not all_weights:
                torch.addcmul(slope, centred, grad_variance, value=2, out=grad_frames)
                continue
            weights, slope = all_weights[number], torch.addcmul(slope, centred, grad_variance)
            torch.mul(torch.addcmul(slope, centred, grad_variance), weights, out=grad_frames)
            torch.mul(slope.mul_(centred).sub_(block.spread(shift[0])), weights, out=grad_scores[0])
        return None, *results


def _average(block: _Even | Packing, values: Tensor, weights: Tensor | None) -> Tensor:
    return block.means(values) if weights is None else block.sums(values * weights)
