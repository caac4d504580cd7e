"""Time-delay layers and pooling on packed frames.

A batch is one (frames, channels) matrix, clip after clip, so there is no padding to mask and a
convolution is a matrix product.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...upstreams.fast import onednn
from .batch_norm import BatchNorm

VARIANCE_FLOOR = 1e-12
# On a CPU, pooling works on about this many values at once, so that its passes stay in cache.
CPU_BLOCK_VALUES = 1 << 17


class Packing:
    """The clip boundaries of a packed `(frames, channels)` matrix."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        self.lengths = lengths
        self._device = device
        # Neighbouring clips of one length form a run, which is a (clips, frames, channels) view.
        self._runs = [(len(list(run)), length) for length, run in groupby(lengths)]
        self._window_rows: dict[tuple[int, int], Tensor] = {}

    def windows(self, frames: Tensor, kernel: int, dilation: int) -> Tensor:
        """Unfold: each frame with its context, with reflect padding at the ends of its clip."""
        if kernel == 1:
            return frames
        if (kernel, dilation) not in self._window_rows:
            self._window_rows[kernel, dilation] = self._reflected_rows(kernel, dilation)
        return frames.index_select(0, self._window_rows[kernel, dilation]).view(len(frames), -1)

    def _reflected_rows(self, kernel: int, dilation: int) -> Tensor:
        lengths = torch.tensor(self.lengths)
        first = (lengths.cumsum(0) - lengths).repeat_interleave(lengths)[:, None]
        last = (lengths - 1).repeat_interleave(lengths)[:, None]
        offsets = dilation * (torch.arange(kernel) - kernel // 2)
        # Reflection is periodic, which extends it to clips shorter than the window.
        phase = (torch.arange(len(first))[:, None] - first + offsets) % (2 * last).clamp(min=1)
        return (first + last - (last - phase).abs()).flatten().to(self._device)

    def runs(self, frames: Tensor) -> list[Tensor]:
        """Views of packed frames, one (clips, frames, channels) per run."""
        sizes = [clips * length for clips, length in self._runs]
        parts = frames.split(sizes) if len(sizes) > 1 else [frames]
        return [part.unflatten(0, shape) for part, shape in zip(parts, self._runs, strict=True)]

    def per_run(self, vectors: Tensor) -> tuple[Tensor, ...]:
        """Views of one vector per clip that broadcast against `runs`."""
        return vectors[:, None].split([clips for clips, _ in self._runs])

    def blocks(self, frames: list[Tensor], vectors: list[Tensor]) -> Iterator[list[Tensor]]:
        """Matching views of packed matrices and of per-clip vectors, whole clips at a time."""
        for views in zip(*map(self.runs, frames), *map(self.per_run, vectors), strict=True):
            clips, length, channels = views[0].shape
            if self._device.type != "cpu":
                yield list(views)
                continue
            clip_step = max(1, CPU_BLOCK_VALUES // (length * channels))
            channel_step = max(64, CPU_BLOCK_VALUES // length // 64 * 64)
            for clip in range(0, clips, clip_step):
                for channel in range(0, channels, channel_step):
                    yield [
                        view[clip : clip + clip_step, :, channel : channel + channel_step]
                        for view in views
                    ]


def pack(clips: list[Tensor]) -> tuple[Tensor, Packing]:
    """The clips' frames as one matrix, in the autocast dtype if autocast is on."""
    device = clips[0].device
    if torch.is_autocast_enabled(device.type):
        clips = [clip.to(torch.get_autocast_dtype(device.type)) for clip in clips]
    return torch.cat(clips), Packing([len(clip) for clip in clips], device)


def join_runs(runs: list[Tensor]) -> Tensor:
    """The inverse of `Packing.runs`."""
    parts = [run.flatten(0, 1) for run in runs]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def full_precision(tensor: Tensor) -> torch.autocast:
    """Suspends autocast, for the layers after pooling: they cost little and set the scores."""
    return torch.autocast(tensor.device.type, enabled=False)


class TdnnLayer(nn.Module):
    """Convolution over time, (leaky) ReLU, batch norm."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int = 1, dilation: int = 1, leak: float = 0.0
    ) -> None:
        super().__init__()
        self.kernel, self.dilation, self.leak = kernel, dilation, leak
        self.linear = nn.Linear(kernel * inputs, outputs)
        self.norm = BatchNorm(outputs)

    def forward(self, frames: Tensor, packing: Packing) -> Tensor:
        windows = packing.windows(frames, self.kernel, self.dilation)
        frames = onednn.linear(windows, self.linear.weight, self.linear.bias)
        return self.norm(functional.leaky_relu_(frames, self.leak) if self.leak else frames.relu_())


def pool(frames: Tensor, packing: Packing, scores: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each clip's mean and biased variance over time, in at least float32.

    With `scores`, shaped like `frames`, each channel is weighted by their softmax over time.
    """
    matrices = [frames] if scores is None else [frames, scores]
    return _Moments.apply(packing, *matrices)


def floored_std(variance: Tensor) -> Tensor:
    """A square root whose gradient is finite on a constant clip."""
    return variance.clamp(min=VARIANCE_FLOOR).sqrt()


class _Moments(torch.autograd.Function):
    """Statistics pooling that saves only its inputs; autograd would save four float32 copies."""

    @staticmethod
    def forward(ctx: Any, packing: Packing, *matrices: Tensor) -> tuple[Tensor, Tensor]:
        dtype = torch.promote_types(matrices[0].dtype, torch.float32)
        shape = len(packing.lengths), matrices[0].shape[1]
        means, variances = (matrices[0].new_empty(shape, dtype=dtype) for _ in range(2))
        for frames, *scores, mean, variance in packing.blocks(list(matrices), [means, variances]):
            values = frames.to(dtype, copy=True)
            weights = scores[0].softmax(1, dtype=dtype) if scores else None
            mean.copy_(_average(values, weights))
            variance.copy_(_average(values.sub_(mean).square_(), weights))
        ctx.packing = packing
        ctx.save_for_backward(means, variances, *matrices)
        return means, variances

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        means, variances, *matrices = ctx.saved_tensors
        results = [torch.empty_like(matrix) for matrix in matrices]
        for *views, mean, variance, grad_mean, grad_variance in ctx.packing.blocks(
            matrices + results, [means, variances, *grads]
        ):
            centred = views[0].to(mean.dtype, copy=True).sub_(mean)
            if len(matrices) == 1:
                _, grad_frames = views
                share = 1 / centred.shape[1]
                grad_frames.copy_(centred.mul_(2 * share * grad_variance).add_(share * grad_mean))
                continue
            _, scores, grad_frames, grad_scores = views
            weights = scores.softmax(1, dtype=mean.dtype)
            slope = torch.addcmul(grad_mean, centred, grad_variance)
            grad_frames.copy_(torch.addcmul(slope, centred, grad_variance).mul_(weights))
            grad_scores.copy_(slope.mul_(centred).sub_(grad_variance * variance).mul_(weights))
        return None, *results


def _average(values: Tensor, weights: Tensor | None) -> Tensor:
    if weights is None:
        return values.mean(1, keepdim=True)
    return (values * weights).sum(1, keepdim=True)
