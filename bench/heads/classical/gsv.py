"""Gaussian supervectors: each clip's MAP-adapted means, classified by a linear SVM."""

from torch import Tensor, nn

from .. import Batches
from ..backends import Svm
from .batches import collect
from .ubm import AdaptableUbm


class Gsv(nn.Module):
    def __init__(
        self, width: int, num_classes: int, gaussians: int = 256, relevance: float = 16.0
    ) -> None:
        super().__init__()
        self.ubm = AdaptableUbm(width, gaussians, relevance)
        self.classifier = Svm(gaussians * width, num_classes)

    def fit(self, train: Batches, dev: Batches) -> None:
        self.ubm.fit(train)
        self.classifier.fit(collect(self.supervectors, train), collect(self.supervectors, dev))

    def supervectors(self, clips: list[Tensor]) -> Tensor:
        """Half the squared distance of two bounds the KL divergence of their mixtures."""
        offsets = self.ubm.map_offsets(*self.ubm.statistics(clips))
        return (offsets * self.ubm.weights.sqrt()[:, None]).flatten(1)

    def forward(self, clips: list[Tensor]) -> Tensor:
        return self.classifier(self.supervectors(clips))
