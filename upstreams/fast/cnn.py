"""The convolutions that turn waves into frames in wav2vec2, HuBERT and WavLM."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ..devices import send
from .framing import zero_padded
from .matmuls import Matmuls
from .packing import Packing, concatenated, rounded_up

# The first convolution's output is 6.5 MB a second; tiles of this size keep it in a CPU's cache.
_CPU_TILE_FRAMES = 100
# More than a batch, and few enough that 32 bits index that output.
_GPU_TILE_FRAMES = 40_000
# A kernel is compiled for each length it meets, so the last tile grows to a multiple of this.
_FRAME_MULTIPLE = 4

Tiles = Callable[[slice], Tensor]
"""Gives the first layer's output for a range of its windows."""


class Cnn(nn.Module):
    """Runs once over a group of waves, each of which starts at a multiple of the hop.

    A clip's frames then see its samples alone, and the frames between two clips are dropped.
    The layers are passed in, as they belong to transformers' model.
    """

    basis: Tensor
    """The principal axes of the first layer's filters."""

    def __init__(self, layers: Any, standardise: bool, epsilon: float) -> None:
        super().__init__()
        self._standardises, self._epsilon = standardise, epsilon
        self._hop_samples, self.min_samples = 1, 1
        for layer in layers:
            self.min_samples += (layer.conv.kernel_size[0] - 1) * self._hop_samples
            self._hop_samples *= layer.conv.stride[0]
        filters = _centred_filters(layers[0].conv).detach().nan_to_num()
        self.register_buffer("basis", torch.linalg.svd(filters).U.contiguous(), persistent=False)

    def num_frames(self, wave: Tensor) -> int:
        return (len(wave) - self.min_samples) // self._hop_samples + 1

    def forward(self, waves: list[Tensor], layers: Any, matmuls: Matmuls) -> Tensor:
        """`(frames of all clips, channels)`."""
        (first, *others), hop, device = layers, self._hop_samples, waves[0].device
        (kernel,), (stride,) = first.conv.kernel_size, first.conv.stride
        num_samples, lengths = np.array(list(map(len, waves))), list(map(self.num_frames, waves))
        num_hops = -(-num_samples // hop)
        num_hops[-1] += _FRAME_MULTIPLE - 1
        slots = Packing(num_hops, device)
        samples = zero_padded(waves, (num_hops * hop).tolist())
        if self._standardises:
            samples = self._standardised(samples.view(-1, hop, 1), slots, num_samples).flatten()

        windows = functional.pad(samples, (0, kernel - 1)).unfold(0, kernel, stride)
        if isinstance(first.layer_norm, nn.GroupNorm):
            num_windows = (num_samples - kernel) // stride + 1
            windows = windows.unflatten(0, (-1, hop // stride))
            first_layer = _normed_over_time(first, windows, slots, num_windows, matmuls)
        else:
            first_layer = _normed_over_channels(first, windows, self.basis, matmuls)

        num_frames = rounded_up(int(slots.starts[-1]) + lengths[-1], _FRAME_MULTIPLE)
        step = _GPU_TILE_FRAMES if matmuls.joins_clips(device) else _CPU_TILE_FRAMES
        tiles = []
        for start in range(0, num_frames, step):
            end_sample = (min(start + step, num_frames) - 1) * hop + self.min_samples
            frames = first_layer(slice(start * hop // stride, (end_sample - kernel) // stride + 1))
            for layer in others:
                norm = getattr(layer, "layer_norm", None)
                frames = matmuls.conv(frames, layer.conv, gelu=norm is None)
                frames = frames if norm is None else functional.gelu(matmuls.norm(frames, norm))
            tiles.append(frames)
        return Packing(lengths, device).take(concatenated(tiles), slots.starts)

    def lone(self, wave: Tensor, layers: Any) -> Tensor:
        """The same for one wave, through the layers' own forward, which can be traced."""
        if self._standardises:
            wave = wave - wave.mean()
            wave = wave * (wave.square().mean() + self._epsilon).rsqrt()
        return nn.Sequential(*layers)(wave[None, None])[0].T

    def _standardised(self, samples: Tensor, slots: Packing, counts: np.ndarray) -> Tensor:
        centred, divisors = _centred(samples, slots, counts)
        variances = slots.sums(centred.square().sum(dim=1)) / divisors
        return centred * slots.spread((variances + self._epsilon).rsqrt())[:, None]


def _centred(values: Tensor, slots: Packing, counts: np.ndarray) -> tuple[Tensor, Tensor]:
    """Each clip's first `counts` values less their mean, and zeros after; and those counts.

    `values` are `(hops, values in a hop, width)`.
    """
    device, in_a_hop = values.device, values.shape[1]
    remaining = np.repeat(counts, slots.lengths) - in_a_hop * slots.steps
    is_real = (torch.arange(in_a_hop, device=device) < send(remaining[:, None], device))[..., None]
    divisors = send(counts[:, None], device)
    means = slots.sums(values.where(is_real, 0).sum(dim=1)) / divisors
    return (values - slots.spread(means)[:, None]).where(is_real, 0), divisors


def _normed_over_time(
    layer: Any, windows: Tensor, slots: Packing, counts: np.ndarray, matmuls: Matmuls
) -> Tiles:
    """With a group norm, which takes each clip's own statistics for each channel."""
    weight, norm = layer.conv.weight[:, 0].T, layer.layer_norm
    centred, divisors = _centred(windows, slots, counts)
    rows = centred.flatten(0, 1)
    if matmuls.joins_clips(rows.device):
        frames = matmuls.first_conv(rows, weight, gelu=False).unflatten(0, centred.shape[:2])
        squares = torch.linalg.vector_norm(frames, dim=1, dtype=torch.float32).square()
        scales = norm.weight * (slots.sums(squares) / divisors + norm.eps).rsqrt()
        scales = slots.spread(scales.to(frames.dtype))[:, None]
        frames = torch.addcmul(norm.bias.to(frames.dtype), frames, scales).flatten(0, 1)
        return lambda tile: functional.gelu(frames[tile])
    # Tiles need the variances beforehand. A small covariance matrix gives them, but only in
    # float64, which some devices lack.
    exact, taps = ((t if t.is_meta else t.cpu()).double() for t in (rows, weight))
    variances = (taps * (exact.T @ exact / int(counts[0]) @ taps)).sum(dim=0)
    scales = norm.weight * (variances + norm.eps).rsqrt().float().to(rows.device)
    return _folded(rows, weight * scales, norm.bias, matmuls)


def _normed_over_channels(layer: Any, windows: Tensor, basis: Tensor, matmuls: Matmuls) -> Tiles:
    """With a layer norm, whose variances follow from the filters' covariance."""
    weight, norm = _centred_filters(layer.conv), layer.layer_norm
    if layer.conv.bias is not None:
        windows = functional.pad(windows, (0, 1), value=1.0)
    # In this basis the covariance is nearly diagonal, so no large terms cancel in fp32.
    turned, filters = windows @ basis, basis.T @ weight
    covariance = filters @ filters.T / filters.shape[1]
    variances = (turned @ covariance * turned).sum(dim=1, keepdim=True)
    windows = windows * (variances + norm.eps).rsqrt()
    return _folded(windows, weight * norm.weight, norm.bias, matmuls)


def _folded(windows: Tensor, weight: Tensor, bias: Tensor, matmuls: Matmuls) -> Tiles:
    """With the norm in its factors, the output, 100 times the wave's size, is written once."""
    windows, weight = functional.pad(windows, (0, 1), value=1.0), torch.cat([weight, bias[None]])
    return lambda tile: matmuls.first_conv(windows[tile], weight)


def _centred_filters(conv: Any) -> Tensor:
    """`(taps and any bias, channels)`, less their mean over the channels."""
    weight = conv.weight[:, 0].T
    weight = weight if conv.bias is None else torch.cat([weight, conv.bias[None]])
    return weight - weight.mean(dim=1, keepdim=True)
