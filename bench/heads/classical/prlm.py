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
from .batches import cached_on_disk, concatenate
from .ngrams import Counts, Tokeniser
from .options import check_choice, check_positive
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
        max_order = max(n for n in range(63) if base**n * num_classes < 2**63)
        if order > max_order:
            raise UserError(
                f"head_options.order={order} is too high for {base - 2:,} tokens. "
                f"Give at most {max_order}."
            )
        build = _CLASSIFIERS[classifier]
        self.models = nn.ModuleList(build(tokeniser, num_classes) for tokeniser in self.tokenisers)
        self.scale = Scale()

    def fit(self, train: Batches, dev: Batches) -> None:
        with (
            cached_on_disk((self._count(clips), y) for clips, y in train()) as train_counts,
            cached_on_disk((self._count(clips), y) for clips, y in dev()) as dev_counts,
            progress("Fitting n-gram models", len(self.models)) as advance,
        ):
            for index, model in enumerate(self.models):
                fit: Callable = model.fit  # pyright: ignore[reportAssignmentType]
                fit(partial(_select, train_counts, index), partial(_select, dev_counts, index))
                advance(1)
            self.scale.fit(*concatenate((self._score(counts), y) for counts, y in dev_counts()))

    def forward(self, clips: list[Tensor]) -> Tensor:
        return self.scale(self._score(self._count(clips)))

    def _count(self, clips: list[Tensor]) -> list[Counts]:
        widths = [tokeniser.stream.width for tokeniser in self.tokenisers]
        by_stream = zip(*(clip.split(widths, dim=1) for clip in clips), strict=True)
        return [t.count(list(part)) for t, part in zip(self.tokenisers, by_stream, strict=True)]

    def _score(self, counts: list[Counts]) -> Tensor:
        scores = [model(part) for model, part in zip(self.models, counts, strict=True)]
        return torch.stack(scores).sum(dim=0)


def _select(split: Callable, index: int) -> Iterator[tuple[Counts, Tensor]]:
    """One tokeniser's counts and the labels, batch by batch."""
    return ((counts[index], labels) for counts, labels in split())
