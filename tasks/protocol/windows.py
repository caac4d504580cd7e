"""Windows: the segments of clips that an upstream is given, the same for every feed."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl
import xxhash

from ..._utils.processes import Offloaded
from ..audio import SAMPLE_RATE
from ..audio.index import AUDIO_KEY
from ..augmentation import Span
from ..augmentation.conditions import Condition
from . import decoding
from .decoding import Piece, Recipe, Rows

if TYPE_CHECKING:
    from ..augmentation.copies import Copies
    from ..augmentation.corruption import Corruption

CLEAN = -1
WAVE = "wave"


@dataclass(frozen=True)
class Windows:
    clips: pl.DataFrame
    clip: np.ndarray
    """Each window's row in `clips`."""
    start_sample: np.ndarray
    end_sample: np.ndarray
    """The span in the clip's file, before any change of speed."""
    copy: np.ndarray
    """`CLEAN`, or which of `copies` the window is."""
    copies: "Copies | None" = None
    conditions: Mapping[str, Condition] = field(default_factory=dict)
    """By split. The `clips` are cropped already."""

    @classmethod
    def clean(cls, clips: pl.DataFrame, cuts: "Cuts") -> "Windows":
        kind = _InMemory if clips.schema.get(WAVE) == pl.Object else cls
        return kind(clips, *cuts, np.full(len(cuts[0]), CLEAN, np.int8))

    @classmethod
    def covering(cls, clips: pl.DataFrame, max_seconds: float) -> "Windows":
        """Cut every clip into equal windows that cover each sample once."""
        spans = clips["start_sample", "end_sample"].with_row_index("clip")
        return cls.clean(clips, cover(spans, max_seconds))

    def with_copies(self, rows: np.ndarray, copies: "Copies") -> "Windows":
        """These windows, followed by every augmented copy of those in `rows`."""
        numbers = np.arange(len(copies.names), dtype=np.int8)
        original = np.concatenate([np.arange(len(self)), np.tile(rows, len(numbers))])
        cuts = self.clip[original], self.start_sample[original], self.end_sample[original]
        copy = np.append(self.copy, numbers.repeat(len(rows)))
        return Windows(self.clips, *cuts, copy, copies, self.conditions)

    def without_copies(self, rows: np.ndarray) -> "Windows":
        """Just the windows in `rows`, which are no copies."""
        cuts = self.clip[rows], self.start_sample[rows], self.end_sample[rows]
        return replace(Windows.clean(self.clips, cuts), conditions=self.conditions)

    def __len__(self) -> int:
        return len(self.clip)

    @property
    def is_clean(self) -> np.ndarray:
        return self.copy == CLEAN

    @cached_property
    def num_samples(self) -> np.ndarray:
        """Each window's length after any speed perturbation."""
        counts, is_copy = self.end_sample - self.start_sample, ~self.is_clean
        if self.copies:
            counts[is_copy] = self.copies.num_samples(self.copy[is_copy], counts[is_copy])
        return counts

    @cached_property
    def _corruptions(self) -> dict[str, "Corruption"]:
        if not self.conditions:
            return {}
        from ..augmentation.corruption import Corruption  # its filters are slow to import

        every = {split: Corruption(each) for split, each in self.conditions.items()}
        return {split: corruption for split, corruption in every.items() if corruption.steps}

    def keys(self) -> pl.DataFrame:
        """Each window's cache key: its audio's fingerprint and span, and any corruption."""
        content = self.clips["content"]
        if keys := {split: each.key for split, each in self._corruptions.items()}:
            key = pl.col("split").replace_strict(keys, default=None)
            corrupted = pl.concat_str("content", key, "start_sample", "end_sample", separator="+")
            content = self.clips.select(pl.coalesce(corrupted, "content")).to_series()
        content = content.gather(self.clip)
        if self.copies:
            suffixes = pl.Series(["", *(f"+{key}" for key in self.copies.keys)])
            content += suffixes.gather(self.copy - CLEAN)
        columns = content, self.start_sample, self.end_sample
        return pl.DataFrame(dict(zip(AUDIO_KEY, columns, strict=True)))

    def read(self, rows: Rows) -> list[np.ndarray]:
        return decoding.read(self._recipes(rows))

    def stream(
        self, batches: Iterable[Rows], reader: Offloaded | None = None
    ) -> Iterator[list[np.ndarray]]:
        """The waves of each array of rows, in order, decoded ahead on all the cores given.

        What the rows of about `decoding.STRETCH_SAMPLES` share of a file is decoded once.
        """
        return decoding.stream(batches, self._recipes, reader)

    def waves(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """One at a time, decoded ahead."""
        return chain.from_iterable(self.stream(np.array_split(rows, len(rows) // 16 + 1)))

    def _recipes(self, rows: Rows) -> list[Recipe]:
        rows = np.asarray(rows, np.int64)
        own = (each[rows].tolist() for each in (self.start_sample, self.end_sample, self.copy))
        names = "path", "content", *(("split", *AUDIO_KEY[1:]) if self._corruptions else ())
        clips = pl.Series(self.clip[rows], dtype=pl.UInt32)
        of_clips = (self.clips[name].gather(clips).to_list() for name in names)
        return list(map(self._recipe, *own, *of_clips))

    def _recipe(
        self, start: int, end: int, copy: int, path: str, content: str, *of_clip: Any
    ) -> Recipe:
        window = Span(content, start, end)
        if of_clip and (corruption := self._corruptions.get(of_clip[0])):
            clip = Span(content, *of_clip[1:])
            parts = corruption.parts(clip, window)
            kept = slice(start - parts[0].start_sample, end - parts[0].start_sample)
            return Recipe(tuple(Piece(path, part, corruption.make, clip) for part in parts), kept)
        effect = self.copies.make if self.copies and copy != CLEAN else None
        return Recipe((Piece(path, window, effect, copy),), slice(None))

    def clip_ids(self, rows: np.ndarray) -> pl.Series:
        return self.clips["id"].gather(self.clip[rows])

    def means(self, rows: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The clips of some windows, in order, and each one's mean of its windows' values."""
        order = np.argsort(self.clip[rows], kind="stable")
        clips, means = self.clip[rows][order], np.asarray(values)[order].astype(np.float64)
        is_first = np.ones(len(clips) + 1, bool)
        is_first[1:-1] = np.diff(clips)
        if not is_first.all():
            edges = np.flatnonzero(is_first)
            means = (np.add.reduceat(means, edges[:-1]).T / np.diff(edges)).T
        return clips[is_first[:-1]], means

    def combine(self, rows: np.ndarray, log_probabilities: np.ndarray) -> np.ndarray:
        """One score per clip, in clip order: its windows' mean log-probabilities, renormalised."""
        _, means = self.means(rows, log_probabilities)
        means -= means.max(axis=1, keepdims=True)
        return means - np.log(np.exp(means).sum(axis=1, keepdims=True))


class _InMemory(Windows):
    """Of clips that `holding` made."""

    def read(self, rows: Rows) -> list[np.ndarray]:
        waves, rows = self.clips[WAVE], np.asarray(rows)
        spans = (each[rows].tolist() for each in (self.clip, self.start_sample, self.end_sample))
        return [waves[clip][start:end].copy() for clip, start, end in zip(*spans, strict=True)]

    def stream(
        self, batches: Iterable[Rows], reader: Offloaded | None = None
    ) -> Iterator[list[np.ndarray]]:
        return map(self.read, batches)


def holding(waves: Sequence[np.ndarray]) -> pl.DataFrame:
    """Clips that hold these 16 kHz waves, and have no file."""
    return pl.DataFrame(
        {
            "id": [f"wave {number + 1}" for number in range(len(waves))],
            WAVE: pl.Series(waves, dtype=pl.Object),
            "content": [xxhash.xxh3_128_hexdigest(wave.tobytes()) for wave in waves],
            "start_sample": [0] * len(waves),
            "end_sample": list(map(len, waves)),
        }
    )


def as_clips(clips: pl.DataFrame, cuts: "Cuts") -> pl.DataFrame:
    """A clip for each of some parts of clips."""
    return clips[cuts[0]].with_columns(start_sample=cuts[1], end_sample=cuts[2])


Cuts = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Clip rows, start samples and end samples."""


def cover(spans: pl.DataFrame, max_seconds: float) -> Cuts:
    """Cut each span into the fewest equal windows of at most `max_seconds`."""
    clip, start, end = _columns(spans, "clip", "start_sample", "end_sample")
    counts = -((start - end) // round(max_seconds * SAMPLE_RATE))
    span, position = _expand(counts)
    start, length, counts = start[span], (end - start)[span], counts[span]
    return (
        clip[span],
        start + length * position // counts,
        start + length * (position + 1) // counts,
    )


def chunk(spans: pl.DataFrame, seconds: float) -> Cuts:
    """Chunks of exactly `seconds`, spread evenly over each span from `first` to `last` sample.

    A chunk may reach beyond a short span but never beyond its clip, so a short clip stays whole.
    """
    clip, first, last, start, end = _columns(
        spans, "clip", "first", "last", "start_sample", "end_sample"
    )
    size = round(seconds * SAMPLE_RATE)
    counts = np.maximum(1, (last - first + size // 2) // size)
    span, position = _expand(counts)
    slack, counts = (last - first - size)[span], counts[span]
    offset = np.where(counts == 1, slack // 2, slack * position // np.maximum(1, counts - 1))
    starts = np.maximum(start[span], np.minimum(first[span] + offset, end[span] - size))
    return clip[span], starts, np.minimum(starts + size, end[span])


def _columns(table: pl.DataFrame, *names: str) -> list[np.ndarray]:
    return [table[name].cast(pl.Int64).to_numpy() for name in names]


def _expand(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each of `counts.sum()` items, its span and its position within that span."""
    span = np.repeat(np.arange(len(counts)), counts)
    return span, np.arange(len(span)) - (np.cumsum(counts) - counts)[span]
