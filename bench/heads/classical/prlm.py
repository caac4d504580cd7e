"""Phone recognition followed by language modelling. With several tokenisers it is PPRLM."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from .... import UserError
from ...._utils.progress import progress
from ....upstreams.contract import Stream
from .. import Batches
from ..scale import Scale
from .ngrams import Counts, Tokeniser
from .options import check_choice, check_positive
from .passes import Replay, joined, spooled
from .phonotactics import NgramSvm, WittenBell

_CLASSIFIERS = {"lm": WittenBell, "svm": NgramSvm}


class Prlm(nn.Module):
    def __init__(
        self,
        width: int,
        num_classes: int,
        order: int = 3,
        counts: str = "best",
        classifier: str = "lm",
        streams: Sequence[Stream] = (),
    ) -> None:
        super().__init__()
        check_positive(order=order)
        check_choice("counts", counts, ("best", "expected"))
        check_choice("classifier", classifier, _CLASSIFIERS)
        self.tokenisers = [
            Tokeniser(stream, order, counts == "expected") for stream in streams or [Stream(width)]
        ]
        base = max(tokeniser.base for tokeniser in self.tokenisers)
        highest = max(n for n in range(63) if base**n * num_classes < 2**63)
        if order > highest:
            raise UserError(
                f"head_options.order={order} is too high for {base - 2:,} tokens. "
                f"Give at most {highest}."
            )
        build = _CLASSIFIERS[classifier]
        self.models = nn.ModuleList(build(tokeniser, num_classes) for tokeniser in self.tokenisers)
        self.scale = Scale()

    def fit(self, train: Batches, dev: Batches) -> None:
        device = self.scale.factor.device
        with (
            spooled(self._records(train), device) as train_records,
            spooled(self._records(dev), device) as dev_records,
            progress("Fitting n-gram models", len(self.models)) as advance,
        ):
            for index, model in enumerate(self.models):
                fit: Callable = model.fit  # pyright: ignore[reportAssignmentType]
                fit(partial(_counted, train_records, index), partial(_counted, dev_records, index))
                advance(1)
            scored = ((self._summed(_counts_of(record)), record[0]) for record in dev_records())
            self.scale.fit(*joined(scored))

    def forward(self, clips: list[Tensor]) -> Tensor:
        return self.scale(self._summed(self._count(clips)))

    def _count(self, clips: list[Tensor]) -> list[Counts]:
        widths = [tokeniser.stream.width for tokeniser in self.tokenisers]
        by_stream = zip(*(clip.split(widths, dim=1) for clip in clips), strict=True)
        return [t.count(list(own)) for t, own in zip(self.tokenisers, by_stream, strict=True)]

    def _summed(self, counts: list[Counts]) -> Tensor:
        scores = [model(own) for model, own in zip(self.models, counts, strict=True)]
        return torch.stack(scores).sum(dim=0)

    def _records(self, batches: Batches) -> Iterator[list[Tensor]]:
        """For each batch, its classes and then the fields of each tokeniser's counts."""
        for clips, labels in batches():
            yield [labels, *(field for counts in self._count(clips) for field in counts)]


def _counts_of(record: Sequence[Tensor]) -> list[Counts]:
    size = len(Counts._fields)
    return [Counts(*record[start : start + size]) for start in range(1, len(record), size)]


def _counted(records: Replay, index: int) -> Iterator[tuple[Counts, Tensor]]:
    return ((_counts_of(record)[index], record[0]) for record in records())
