"""The i-vector head: a UBM, a total variability model and a back-end."""

from torch import Tensor, nn

from ...._utils.progress import progress
from .. import Batches
from ..backends import BACKENDS
from .batches import cached_on_disk, collect, concatenate, rebatch
from .options import check_choice, check_positive
from .ubm import Ubm
from .variability import TotalVariability

_BLOCK_CLIPS = 128


class IVector(nn.Module):
    def __init__(
        self,
        width: int,
        num_classes: int,
        gaussians: int = 256,
        dimensions: int = 200,
        iterations: int = 10,
        classifier: str = "lr",
    ) -> None:
        super().__init__()
        check_positive(dimensions=dimensions, iterations=iterations)
        check_choice("classifier", classifier, BACKENDS)
        self.iterations = iterations
        self.ubm = Ubm(width, gaussians)
        self.variability = TotalVariability(gaussians, width, dimensions)
        self.classifier = BACKENDS[classifier](dimensions, num_classes)

    def fit(self, train: Batches, dev: Batches) -> None:
        self.ubm.fit(train)
        statistics = ((*self.ubm.statistics(clips), labels) for clips, labels in train())
        with cached_on_disk(rebatch(statistics, _BLOCK_CLIPS)) as blocks:
            with progress("Fitting the total variability", self.iterations) as advance:
                for _ in range(self.iterations):
                    self.variability.em_step(block[:2] for block in blocks())
                    advance(1)
            vectors = concatenate(
                (self.variability(counts, sums), y) for counts, sums, y in blocks()
            )
        self.classifier.fit(vectors, collect(self.ivectors, dev))

    def ivectors(self, clips: list[Tensor]) -> Tensor:
        return self.variability(*self.ubm.statistics(clips))

    def forward(self, clips: list[Tensor]) -> Tensor:
        return self.classifier(self.ivectors(clips))
