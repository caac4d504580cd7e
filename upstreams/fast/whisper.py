"""Whisper's encoder on the fast path, padded to 30 s as published or at the clip's length."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..devices import send
from . import onednn
from .encoder import Block, Dropouts, PackedEncoder
from .framing import framed, mirrored, power_spectra, zero_padded
from .lone import Lone
from .packing import Packing, concatenated, groups, ranges


class PackedWhisper(PackedEncoder):
    window: Tensor
    filters: Tensor

    def __init__(self, encoder: Any, extractor: Any, trim: bool) -> None:
        config = encoder.config
        rates = config.dropout, config.attention_dropout, config.activation_dropout
        super().__init__(encoder, True, Dropouts(*rates))
        self._hop_samples = extractor.hop_length
        # Whisper has positions for 30 s.
        self.part_samples = context_samples = 2 * config.max_source_positions * extractor.hop_length
        self.min_samples = extractor.n_fft
        self.padded_samples = 0 if trim else context_samples
        filters = torch.from_numpy(extractor.mel_filters).float()
        self.register_buffer("window", torch.hann_window(extractor.n_fft), persistent=False)
        self.register_buffer("filters", filters, persistent=False)

    @property
    def stack(self) -> Any:
        return self.model

    def cnn(self) -> list[nn.Module]:
        return [self.model.conv1, self.model.conv2]

    def fixed_modules(self) -> list[nn.Module]:
        return [self.model.embed_positions]  # sinusoids

    def block_modules(self, layer: Any) -> Block:
        norms = layer.self_attn_layer_norm, layer.final_layer_norm
        return Block(layer.self_attn, norms[0], layer.fc1, layer.fc2, norms[1])

    def of_clips(
        self, stacked: Tensor, lengths: list[int], parts: Sequence[Sequence[Tensor]]
    ) -> tuple[Tensor, list[int]]:
        counts = [self._num_frames(part) for clip in parts for part in clip]
        if counts != lengths:
            kept = ranges(Packing(lengths, stacked.device).starts, counts)
            stacked = stacked.index_select(1, send(kept, stacked.device))
        remaining = iter(counts)
        return stacked, [sum(islice(remaining, len(clip))) for clip in parts]

    def of_lone(self, stacked: Tensor, wave: Tensor) -> Tensor:
        return stacked[:, : self._num_frames(wave)] if self.padded_samples else stacked

    def _num_frames(self, wave: Tensor) -> int:
        return (wave.shape[0] // self._hop_samples + 1) // 2

    def embed(self, waves: list[Tensor]) -> tuple[Tensor, list[int]]:
        parts, lengths = [], []
        for group in groups(waves, self.matmuls.joins_clips(waves[0].device)):
            sizes = [max(len(wave), self.padded_samples) for wave in group]
            centred = mirrored(zero_padded(group, sizes).split(sizes), len(self.window) // 2)
            # Whisper leaves out the last frame.
            shortened = [wave[: -self._hop_samples] for wave in centred]
            windows, clips = framed(shortened, len(self.window), self._hop_samples)
            frames = self._log_mel(windows, clips)
            for conv in self.cnn():
                frames, clips = self.matmuls.padded_conv(frames, clips, conv)
            places = send(clips.steps, clips.device)
            parts.append(frames + self.model.embed_positions.weight.index_select(0, places))
            lengths += clips.lengths.tolist()
        return concatenated(parts), lengths

    def embed_lone(self, wave: Tensor) -> Tensor:
        if self.padded_samples:
            wave = functional.pad(wave, (0, self.padded_samples - wave.shape[0]))
        (centred,) = mirrored([wave], len(self.window) // 2)
        windows = centred[: -self._hop_samples].unfold(0, len(self.window), self._hop_samples)
        channels = self._log_mel(windows, Lone(windows.shape[0], wave.device)).T[None]
        for conv in self.cnn():
            channels = functional.gelu(conv(channels))
        return channels[0].T + self.model.embed_positions.weight[: channels.shape[2]]

    def _log_mel(self, windows: Tensor, clips: Packing) -> Tensor:
        power = power_spectra(windows * self.window, len(self.window))
        log_mel = onednn.linear(power, self.filters.T).clamp_min(1e-10).log10()
        peaks = clips.maxima(log_mel.amax(dim=1, keepdim=True))
        return (torch.maximum(log_mel, clips.spread(peaks - 8)) + 4) / 4
