"""A split's own metrics by language, by clip length and by each column of its manifest."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypedDict, TypeVar

import numpy as np
import polars as pl

from ...tasks.metrics import METRICS, metric_named
from ...tasks.metrics.scores import Scores
from ...tasks.metrics.statistics import wilson

Value = TypeVar("Value", float, np.ndarray)
LANGUAGE, LENGTH, ACCURACY = "language", "clip length", "accuracy"

_MAX_SLICES = 30
_NUM_RANGES = 5
_MAX_WORDS_AMONG_NUMBERS = 5  # such as `NA` or `unknown`
_NOT_GIVEN = "(not given)"
_LENGTH_BREAKS_SECONDS = (1, 3, 10, 30)
_LENGTH_LABELS = ("under 1 s", "1 to 3 s", "3 to 10 s", "10 to 30 s", "30 s or more")
_NAMES = ("speaker", "source", "track")
_OUR_TEXT = ("id", LANGUAGE, "predicted", "path", "content", "audio_key", "text", "lyrics", "words")
# By a number that only CTC, or only a lyrics task, gives. Elsewhere these names are the manifest's.
_OUR_TEXT_BESIDE = {
    "too_long": ("output", "reference", "hypothesis"),
    "resident_gb": ("annotation", "transcript"),
}


class Slice(TypedDict):
    value: str
    clips: int
    means: dict[str, float]
    """Of each `Measure`, in order."""
    at_best: float
    """The better end of the first measure's 95% interval."""


class Breakdown(TypedDict):
    column: str
    values: int
    """How many there are; `slices` keeps the weakest of a long list, but every language."""
    slices: list[Slice]


class Measure(NamedTuple):
    """A metric that is a weighted mean over clips, and so holds for any part of a split."""

    name: str
    values: np.ndarray
    weights: np.ndarray


def measures_of(scores: Scores, headline: Iterable[str]) -> list[Measure]:
    """The `headline` metrics come first, and otherwise accuracy comes last."""
    table, ones = scores.table, pl.ones(len(scores.table), eager=True)
    names = [*headline, *filter(scores.has, METRICS), ACCURACY]
    found = []
    for name in dict.fromkeys(names):
        if name == ACCURACY and scores.classifies:
            found.append(Measure(name, scores.correct.astype(float), ones.to_numpy()))
        elif scores.has(name):
            columns = table[name], table.get_column(f"{name}_weight", default=ones)
            found.append(
                Measure(name, *(own.cast(float).fill_null(0).to_numpy() for own in columns))
            )
    return found


def goodness(name: str, value: Value) -> Value:
    """A metric's value with the sign by which more is better."""
    return value if metric_named(name).better == "higher" else -value


def breakdowns(scores: Scores, measures: Sequence[Measure]) -> list[Breakdown]:
    """The first is by language. A column that sorts the clips into no groups has none."""
    table, ours = scores.table, set(_OUR_TEXT)
    ours.update(*(names for sign, names in _OUR_TEXT_BESIDE.items() if scores.has(sign)))
    bins = np.digitize(table["seconds"].to_numpy(), _LENGTH_BREAKS_SECONDS)
    found = [(LENGTH, _slices(bins, _LENGTH_LABELS, measures))]
    for column in table.select(pl.col(pl.String)).iter_columns():
        if column.name not in ours:
            found.append((column.name, _column_slices(column.fill_null(_NOT_GIVEN), measures)))
    languages = _weakest_first(table[LANGUAGE], measures)
    return [Breakdown(column=LANGUAGE, values=len(languages), slices=languages)] + [
        Breakdown(column=name, values=len(slices), slices=slices[:_MAX_SLICES])
        for name, slices in found
        if len(slices) > 1
    ]


def _column_slices(column: pl.Series, measures: Sequence[Measure]) -> list[Slice]:
    numbers = column.cast(pl.Float64, strict=False)
    is_number = numbers.is_finite().fill_null(False)
    numbers, words = numbers.filter(is_number), column.filter(~is_number)
    is_quantity = column.name not in _NAMES and words.n_unique() <= _MAX_WORDS_AMONG_NUMBERS
    if is_quantity and numbers.n_unique() > _MAX_SLICES:
        index, at = np.zeros(len(column), int), is_number.to_numpy()
        index[at], labels = _ranges(numbers)
        index[~at] = len(labels) + _positions(words)
        return _slices(index, [*labels, *words.unique().sort()], measures)
    return _weakest_first(column, measures) if column.n_unique() < len(column) else []


def _ranges(numbers: pl.Series) -> tuple[np.ndarray, list[str]]:
    """Each number's range, and their labels. They hold about equally many, and split no tie."""
    middles = numbers.rank("average") - 0.5
    index = _positions((middles * _NUM_RANGES / len(numbers)).floor())
    parts = [numbers.to_numpy()[index == each] for each in range(index.max() + 1)]
    # Two digits of the smallest step between ranges: none for years, and some for seconds.
    step = np.diff([part.min() for part in parts]).min()
    decimals = max(0, 1 - math.floor(math.log10(step)))

    def label(part: np.ndarray) -> str:
        ends = (round(float(end), decimals) + 0.0 for end in (part.min(), part.max()))
        texts = (np.format_float_positional(end, trim="-").replace("-", "−") for end in ends)
        return " to ".join(dict.fromkeys(texts))

    return index, list(map(label, parts))


def _weakest_first(column: pl.Series, measures: Sequence[Measure]) -> list[Slice]:
    """By the interval's better end, so that one wrong clip does not outrank a failing accent."""
    slices = _slices(_positions(column), column.unique().sort(), measures)
    return sorted(slices, key=lambda part: goodness(measures[0].name, part["at_best"]))


def _positions(column: pl.Series) -> np.ndarray:
    """Of each value among the sorted distinct ones."""
    return column.rank("dense").to_numpy().astype(np.int64) - 1


def _slices(index: np.ndarray, labels: Iterable[str], measures: Sequence[Measure]) -> list[Slice]:
    first, sizes = measures[0], np.bincount(index)
    sums = {
        name: (np.bincount(index, values * weights), np.bincount(index, weights))
        for name, values, weights in measures
    }
    margin = goodness(first.name, 1.96 * float(first.values.std()))

    def part(at: int, label: str) -> Slice:
        means = {name: float(total[at] / (size[at] or 1)) for name, (total, size) in sums.items()}
        mean, clips = means[first.name], int(sizes[at])
        at_best = wilson(mean, clips)[1] if first.name == ACCURACY else mean + margin / clips**0.5
        return Slice(value=label, clips=clips, means=means, at_best=float(at_best))

    return [
        part(at, label) for at, label in zip(range(len(sizes)), labels, strict=False) if sizes[at]
    ]
