"""The wav2vec2, HuBERT and WavLM families on the fast path."""

from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .encoder import AttentionBias, Block, Dropouts, PackedEncoder

# The first convolution's output is 6.5 MB a second; tiles of this size keep it in a CPU's cache.
_CPU_TILE_FRAMES = 100


class PackedWav2Vec2(PackedEncoder):
    def __init__(self, model: Any, standardise: bool, epsilon: float = 1e-7) -> None:
        config = model.config
        rates = config.hidden_dropout, config.attention_dropout, config.activation_dropout
        super().__init__(model, config.do_stable_layer_norm, Dropouts(*rates))
        self._standardise, self._epsilon = standardise, epsilon
        self._hop_samples, self.min_samples = 1, 1
        for kernel, stride in zip(config.conv_kernel, config.conv_stride, strict=True):
            self.min_samples += (kernel - 1) * self._hop_samples
            self._hop_samples *= stride

    @staticmethod
    def supports(config: Any) -> bool:
        return (
            config.model_type in ("wav2vec2", "hubert", "wavlm")
            and config.hidden_act == config.feat_extract_activation == "gelu"
            and not getattr(config, "conv_pos_batch_norm", False)
        )

    @property
    def stack(self) -> Any:
        return self.model.encoder

    @property
    def cnn(self) -> list[nn.Module]:
        return [self.model.feature_extractor]

    def roles(self, layer: Any) -> Block:
        return Block(
            layer.attention,
            layer.layer_norm,
            layer.feed_forward.intermediate_dense,
            layer.feed_forward.output_dense,
            layer.final_layer_norm,
            getattr(layer, "adapter_layer", None),
        )

    def embed(self, waves: list[Tensor]) -> tuple[Tensor, list[int]]:
        # A GPU gains from stacking equally long clips; a CPU's cache does not hold them.
        runs = groupby(enumerate(waves), lambda item: item[0] if item[1].is_cpu else len(item[1]))
        stacked = (torch.stack([wave for _, wave in run]) for _, run in runs)
        clips = [clip for batch in stacked for clip in self._convolve(batch)]
        lengths = [len(clip) for clip in clips]

        projection = self.model.feature_projection
        frames = torch.cat(clips).float()
        if hasattr(projection, "layer_norm"):
            frames = projection.layer_norm(frames)
        frames = projection.dropout(self.products.linear(frames, projection.projection)).float()
        frames = frames + self._positions(frames, lengths)
        return (frames if self.pre_norm else self.stack.layer_norm(frames)), lengths

    def _convolve(self, waves: Tensor) -> Tensor:
        """`(clips, samples)` to `(clips, frames, channels)`, a tile of frames at a time."""
        if self._standardise:
            variance, mean = torch.var_mean(waves, dim=1, correction=0, keepdim=True)
            waves = (waves - mean) * (variance + self._epsilon).rsqrt()
        first, *others = self.model.feature_extractor.conv_layers
        kernel, stride = first.conv.kernel_size[0], first.conv.stride[0]
        weight, bias = _first_layer_weights(first, waves.unfold(1, kernel, stride))

        num_frames = (waves.shape[1] - self.min_samples) // self._hop_samples + 1
        tile_frames = _CPU_TILE_FRAMES if waves.is_cpu else num_frames
        tile_samples = (tile_frames - 1) * self._hop_samples + self.min_samples
        tiles = []
        for start in range(0, num_frames * self._hop_samples, tile_frames * self._hop_samples):
            windows = waves[:, start : start + tile_samples].unfold(1, kernel, stride)
            # Always fp32: bf16 would quantise the waveform itself to 8 bits.
            frames = _activate(first, torch.baddbmm(bias, windows, weight))
            for layer in others:
                is_normed = hasattr(layer, "layer_norm")
                frames = self.products.conv(frames, layer.conv, gelu=not is_normed)
                frames = _activate(layer, frames) if is_normed else frames
            tiles.append(frames)
        return torch.cat(tiles, dim=1)

    def _positions(self, frames: Tensor, lengths: list[int]) -> Tensor:
        """One convolution for the batch: the zeros between clips are each clip's own padding."""
        conv, dtype = self.stack.pos_conv_embed.conv, self.products.dtype
        gap = frames.new_zeros(conv.padding[0], frames.shape[1], dtype=dtype)
        clips = frames.to(dtype).split(lengths)
        spaced = torch.cat([gap, *(part for clip in clips for part in (clip, gap))])
        # As a channels-last image, which the packed frames already are.
        weight = conv.weight[:, :, None].to(dtype, memory_format=torch.channels_last)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            convolved = functional.conv2d(
                spaced[None, None].permute(0, 3, 1, 2),
                weight,
                conv.bias.to(dtype),
                groups=conv.groups,
            )[0, :, 0].T
        sizes = [size for length in lengths for size in (length, len(gap))]
        sizes[-1] = len(convolved) - sum(sizes[:-1])
        return functional.gelu(torch.cat(convolved.split(sizes)[::2]).float())

    def attention_bias(self, block: Block, frames: Tensor, longest: int) -> AttentionBias | None:
        """WavLM's relative position bias, which each query frame scales by its own gate."""
        attention, first = block.attention, self.stack.layers[0].attention
        if not hasattr(first, "rel_attn_embed"):
            return None
        logits = attention.gru_rel_pos_linear(frames.unflatten(1, (attention.num_heads, -1)))
        update, reset = logits.unflatten(2, (2, 4)).sum(3).sigmoid().unbind(2)
        gates = (update * (reset * attention.gru_rel_pos_const.flatten() - 1) + 2).T
        distances = torch.arange(1 - longest, longest, device=frames.device)
        by_distance = first.rel_attn_embed(first._relative_positions_bucket(distances)).T
        gates, by_distance = (t.to(self.products.dtype).contiguous() for t in (gates, by_distance))

        def bias(rows: slice, length: int, queries: slice) -> Tensor:
            # Query q's row is a sliding window over the distances, starting at -q.
            first_query, end_query, _ = queries.indices(length)
            span = by_distance[:, longest - end_query : longest - first_query + length - 1]
            clip_gates = gates[:, rows].unflatten(1, (-1, length)).transpose(0, 1)
            return clip_gates[:, :, queries, None] * span.unfold(1, length, 1).flip(1)

        return bias


def _first_layer_weights(layer: Any, windows: Tensor) -> tuple[Tensor, Tensor]:
    """Per-clip weights `(clips, kernel, channels)` and biases, with any group norm folded in.

    That norm needs each channel's mean and variance over the whole clip. Both follow from the
    small covariance matrix of the input windows, so the output never has to exist all at once.
    """
    weight, bias, norm = layer.conv.weight[:, 0].T, layer.conv.bias, layer.layer_norm
    if not isinstance(norm, nn.GroupNorm):
        bias = weight.new_zeros(weight.shape[1]) if bias is None else bias
        return weight.expand(len(windows), -1, -1), bias
    windows, weight = windows.double(), weight.double()
    mean = windows.mean(dim=1, keepdim=True)
    centred = windows - mean
    covariance = centred.mT @ centred / windows.shape[1]
    variance = (weight * (covariance @ weight)).sum(dim=1, keepdim=True)
    weight = weight * norm.weight * (variance + norm.eps).rsqrt()
    return weight.float(), (norm.bias - mean @ weight).float()


def _activate(layer: Any, frames: Tensor) -> Tensor:
    if isinstance(layer.layer_norm, nn.LayerNorm):
        frames = layer.layer_norm(frames.float())
    return functional.gelu(frames)
