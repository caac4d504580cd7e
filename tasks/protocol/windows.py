"""Windows: the segments of clips that an upstream is given, the same for every feed."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
from scipy.special import log_softmax

from .. import audio
from ..audio import SAMPLE_RATE
from ..audio.index import AUDIO_KEY, check_unchanged
from ..augmentation import Span

if TYPE_CHECKING:
    from ..augmentation.copies import Copies

CLEAN = -1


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

    @classmethod
    def clean(cls, clips: pl.DataFrame, cuts: "Cuts") -> "Windows":
        return cls(clips, *cuts, np.full(len(cuts[0]), CLEAN, np.int8))

    @classmethod
    def covering(cls, clips: pl.DataFrame, max_seconds: float) -> "Windows":
        """Cut every clip into equal windows that cover each sample once."""
        return cls.clean(clips, cover(clips.with_row_index("clip"), max_seconds))

    def with_copies(self, rows: np.ndarray, copies: "Copies") -> "Windows":
        """These windows, followed by every augmented copy of those in `rows`."""
        numbers = np.arange(len(copies.names), dtype=np.int8)
        original = np.concatenate([np.arange(len(self)), np.tile(rows, len(numbers))])
        cuts = self.clip[original], self.start_sample[original], self.end_sample[original]
        return Windows(self.clips, *cuts, np.append(self.copy, numbers.repeat(len(rows))), copies)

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
    def _files(self) -> list[tuple[str, str]]:
        return self.clips.select("path", "content").rows()

    def keys(self) -> pl.DataFrame:
        """Each window's cache key: its audio's fingerprint and span, and its augmentation."""
        content = self.clips["content"].gather(self.clip)
        if self.copies:
            suffixes = pl.Series(["", *(f"+{key}" for key in self.copies.keys)])
            content += suffixes.gather(self.copy - CLEAN)
        columns = content, self.start_sample, self.end_sample
        return pl.DataFrame(dict(zip(AUDIO_KEY, columns, strict=True)))

    def read(self, rows: Sequence[int] | np.ndarray) -> list[np.ndarray]:
        return [self._read(row) for row in rows]

    def _read(self, row: int) -> np.ndarray:
        path, content = self._files[self.clip[row]]
        start, end = int(self.start_sample[row]), int(self.end_sample[row])
        wave = audio.read(path, start, end)
        check_unchanged(path, content)
        if self.copies is None or self.copy[row] == CLEAN:
            return wave
        return self.copies.make(self.copy[row], wave, Span(content, start, end))

    def clip_ids(self, rows: np.ndarray) -> pl.Series:
        return self.clips["id"].gather(self.clip[rows])

    def combine(self, rows: np.ndarray, log_probabilities: np.ndarray) -> np.ndarray:
        """One score per clip, in clip order: its windows' mean log-probabilities, renormalised."""
        _, position, counts = np.unique(self.clip[rows], return_inverse=True, return_counts=True)
        sums = np.zeros((len(counts), log_probabilities.shape[1]))
        np.add.at(sums, position, log_probabilities)
        return log_softmax(sums / counts[:, None], axis=1)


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
