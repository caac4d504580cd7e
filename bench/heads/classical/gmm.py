"""GMM-UBM: each language is the background model with its means adapted by MAP."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from .. import Batches
from ..scale import Scale
from .batches import collect
from .ubm import AdaptableUbm


class Gmm(nn.Module):
    offsets: Tensor

    def __init__(
        self, width: int, num_classes: int, gaussians: int = 256, relevance: float = 16.0
    ) -> None:
        super().__init__()
        self.ubm = AdaptableUbm(width, gaussians, relevance)
        self.register_buffer("offsets", torch.zeros(num_classes, gaussians, width))
        self.scale = Scale()

    def fit(self, train: Batches, dev: Batches) -> None:
        self.ubm.fit(train)
        sums = torch.zeros_like(self.offsets, dtype=torch.float64)
        counts = sums.new_zeros(sums.shape[:2])
        for clips, labels in train():
            members = functional.one_hot(labels, len(sums)).T.double()
            for total, by_clip in zip((counts, sums), self.ubm.statistics(clips), strict=True):
                total += torch.tensordot(members, by_clip.double(), dims=1)
        self.offsets.copy_(self.ubm.map_offsets(counts, sums))
        self.scale.fit(*collect(self.log_likelihoods, dev))

    def log_likelihoods(self, clips: list[Tensor]) -> Tensor:
        return self.ubm.log_likelihoods(clips, self.offsets)

    def forward(self, clips: list[Tensor]) -> Tensor:
        return self.scale(self.log_likelihoods(clips))
