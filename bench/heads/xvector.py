"""The x-vector network (Snyder et al., 2018), with SpeechBrain's structure."""

import torch
from torch import Tensor, nn

from .batch_norm import BatchNorm
from .tdnn import TdnnLayer, floored_std, full_precision, pack, pool

LEAK = 0.01


class XVector(nn.Module):
    """Five time-delay layers, mean and standard deviation, two dense layers and a classifier."""

    def __init__(
        self,
        width: int,
        num_classes: int,
        *,
        channels: int = 512,
        pooled_channels: int = 1500,
        embedding_size: int = 512,
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            [
                TdnnLayer(width, channels, kernel=5, leak=LEAK),
                TdnnLayer(channels, channels, kernel=3, dilation=2, leak=LEAK),
                TdnnLayer(channels, channels, kernel=3, dilation=3, leak=LEAK),
                TdnnLayer(channels, channels, leak=LEAK),
                TdnnLayer(channels, pooled_channels, leak=LEAK),
            ]
        )
        self.embedding = nn.Linear(2 * pooled_channels, embedding_size)
        self.classifier = nn.Sequential(
            nn.LeakyReLU(LEAK),
            BatchNorm(embedding_size),
            nn.Linear(embedding_size, embedding_size),
            nn.LeakyReLU(LEAK),
            BatchNorm(embedding_size),
            nn.Linear(embedding_size, num_classes),
        )

    def embed(self, clips: list[Tensor]) -> Tensor:
        """Map (frames, width) clips to (clips, embedding_size)."""
        frames, packing = pack(clips)
        for layer in self.layers:
            frames = layer(frames, packing)
        mean, variance = pool(frames, packing)
        unbiasing = mean.new_tensor([[length / max(length - 1, 1)] for length in packing.lengths])
        with full_precision(mean):
            return self.embedding(torch.cat([mean, floored_std(variance * unbiasing)], dim=1))

    def forward(self, clips: list[Tensor]) -> Tensor:
        embeddings = self.embed(clips)
        with full_precision(embeddings):
            return self.classifier(embeddings)
