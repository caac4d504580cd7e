"""ML-SUPERB's downstream model: SpecAugment, a convolutional front and two Transformer blocks."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from .masking import warp_and_mask

_FEATURES, _WIDTH, _HEADS, _HIDDEN, _BLOCKS = 80, 256, 8, 1024, 2
_DROPOUT, _NORM_EPSILON = 0.1, 1e-12
MIN_FRAMES = 7


def output_frames(num_frames: int) -> int:
    """After two unpadded convolutions of size 3, the first with a stride of 2."""
    return (max(num_frames, MIN_FRAMES) - 1) // 2 - 2


class Ctc(nn.Module):
    """Maps each `(frames, width)` clip to `(output_frames, tokens)` logits."""

    def __init__(self, width: int, num_tokens: int) -> None:
        super().__init__()
        self.project = nn.Identity() if width == _FEATURES else nn.Linear(width, _FEATURES)
        first = nn.Conv2d(1, _WIDTH, 3, stride=2)
        # DDP warns unless a weight is laid out like its gradient.
        first.weight.data = first.weight.data.to(memory_format=torch.channels_last)
        self.convolve = nn.Sequential(
            first,
            nn.ReLU(inplace=True),
            nn.Conv2d(_WIDTH, _WIDTH, 3),
            nn.ReLU(inplace=True),
        )
        self.flatten = nn.Linear(_WIDTH * output_frames(_FEATURES), _WIDTH)
        self.dropout = nn.Dropout(_DROPOUT)
        self.blocks = nn.ModuleList(_Block() for _ in range(_BLOCKS))
        self.norm = nn.LayerNorm(_WIDTH, _NORM_EPSILON)
        self.output = nn.Linear(_WIDTH, num_tokens)

    def forward(self, clips: list[Tensor]) -> list[Tensor]:
        clips = list(map(warp_and_mask, clips)) if self.training else clips
        lengths = [output_frames(len(clip)) for clip in clips]
        # Shorter clips are filled up with their mean, as the convolutions could not take them.
        centred = [
            functional.pad(clip - clip.mean(dim=0), (0, 0, 0, max(0, MIN_FRAMES - len(clip))))
            for clip in clips
        ]
        images = self.project(pad_sequence(centred, batch_first=True))[..., None]
        # With channels last in memory the convolutions are fastest and need no transposing after.
        frames = self.flatten(self.convolve(images.permute(0, 3, 1, 2)).movedim(1, 3).flatten(2))
        steps = torch.arange(frames.shape[1], device=frames.device)
        frames = self.dropout(frames * math.sqrt(_WIDTH) + _sinusoids(steps))
        is_real = steps < torch.tensor(lengths, device=frames.device)[:, None]
        for block in self.blocks:
            frames = block(frames, is_real[:, None, None])
        return list(self.output(self.norm(frames[is_real])).split(lengths))


class _Block(nn.Module):
    """Unlike torch's own layer, every weight starts as a plain linear layer's, as in ESPnet."""

    def __init__(self) -> None:
        super().__init__()
        self.before_attention = nn.Sequential(
            nn.LayerNorm(_WIDTH, _NORM_EPSILON), nn.Linear(_WIDTH, 3 * _WIDTH)
        )
        self.after_attention = nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.Dropout(_DROPOUT))
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(_WIDTH, _NORM_EPSILON),
            nn.Linear(_WIDTH, _HIDDEN),
            nn.ReLU(),
            nn.Dropout(_DROPOUT),
            nn.Linear(_HIDDEN, _WIDTH),
            nn.Dropout(_DROPOUT),
        )

    def forward(self, frames: Tensor, is_real: Tensor) -> Tensor:
        parts = self.before_attention(frames).unflatten(2, (3, _HEADS, -1))
        query, key, value = parts.permute(2, 0, 3, 1, 4)
        dropout = _DROPOUT if self.training else 0.0
        attended = functional.scaled_dot_product_attention(query, key, value, is_real, dropout)
        frames = frames + self.after_attention(attended.transpose(1, 2).flatten(2))
        return frames + self.feed_forward(frames)


def _sinusoids(steps: Tensor) -> Tensor:
    angles = steps[:, None] * 1e-4 ** (torch.arange(0, _WIDTH, 2, device=steps.device) / _WIDTH)
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)
