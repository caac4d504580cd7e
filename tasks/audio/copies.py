"""Finds the files that hold the same sound, however each was encoded, cut or levelled.

Groups of four spectral peaks are looked up in a sorted index, so no two files are compared unless
they share some. Then their other peaks must agree, and last their waves.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import combinations
from typing import NamedTuple

import numpy as np
import polars as pl

from ..._utils.threads import map_ahead, num_cores
from . import SAMPLE_RATE, read
from .sketch import FRAME_SECONDS, Sketch
from .sound import FRAME_SAMPLES

_HOP_SAMPLES = round(FRAME_SECONDS * SAMPLE_RATE)
# A group is a peak and three of the next five, or of the next six on the side that is not kept.
_INDEX_FAN, _SEARCH_FAN, _MAX_GROUP_FRAMES, _TIME_STEP_FRAMES = 5, 6, 100, 4
_POSITION_BITS = np.uint64(30)
_BATCH_PEAKS = 1 << 16
# These keep the work linear where one jingle opens every file.
_MAX_HITS_OF_A_GROUP, _PEAKS_FOR_A_CANDIDATE = 8, 64
_MIN_CANDIDATES, _SURE_VOTES = 4, 3
# In a copy most peaks agree, and by chance about one in fifty.
_STRETCH_PEAKS, _MIN_AGREEMENT, _MIN_SHARED_PEAKS, _WHOLE_SHARE = 15, 0.25, 5, 0.8
_MIN_COMPARED_SAMPLES, _COMPARED_SAMPLES = SAMPLE_RATE // 2, 3 * SAMPLE_RATE
_SEGMENT_SAMPLES = 512
_COMPARED_BINS = slice(6, 64)  # 190 to 2,000 Hz, where every codec keeps the wave's shape
_MIN_COHERENCE, _MIN_SHARED_POWER = 0.4, 0.7
_TONE_BINS, _MIN_ASIDE = 3, 0.005
_MIN_UNSTEADINESS, _MAX_PEAKS_OF_NOISE = 0.65, 5


class File(NamedTuple):
    path: str
    sketch: Sketch
    stage: int
    """A file is sought only among originals of an earlier stage."""


class Copy(NamedTuple):
    """Samples `first:last` of `path` are those that lie `shift` samples later in `original`."""

    path: str
    original: str
    first: int
    last: int
    shift: int


def find_copies(files: Sequence[File], originals: Sequence[File]) -> list[Copy]:
    """The index of `files` takes 5 MB for each hour of them. `originals` pass by in batches."""
    if not files or not originals:
        return []
    peaks = [file.sketch.peaks() for file in files]
    own = _Peaks.of(peaks, 0)
    if not len(index := _sorted_groups(own, _INDEX_FAN)):
        return []
    number_of = {file.path: number for number, file in enumerate(files)}
    twins = np.array([number_of.get(original.path, -1) for original in originals])
    stages, other_stages = (np.array([f.stage for f in side]) for side in (files, originals))
    budgets = _MIN_CANDIDATES + np.array(list(map(len, peaks))) // _PEAKS_FOR_A_CANDIDATE
    tables = []
    for found in map_ahead(partial(_votes, own, index), _batches(originals), num_cores()):
        file, other = found["file"].to_numpy(), found["other"].to_numpy()
        tables.append(found.filter((other_stages[other] < stages[file]) & (twins[other] != file)))
        if sum(map(len, tables)) > 2 * budgets.sum():
            tables = [_likeliest(tables, budgets)]
    suspects = (
        _suspect(files[file], peaks[file], originals[other], shift)
        for file, other, shift, _ in _likeliest(tables, budgets).iter_rows()
    )
    return list(filter(None, map_ahead(_confirmed, filter(None, suspects), num_cores())))


def _likeliest(tables: list[pl.DataFrame], budgets: np.ndarray) -> pl.DataFrame:
    table = pl.concat(tables).sort(
        "file", "votes", "other", "shift", descending=[False, True, False, False]
    )
    # So few votes are mostly chance, and are worth a look only among the first candidates.
    budget = (
        pl.when(pl.col("votes") < _SURE_VOTES)
        .then(_MIN_CANDIDATES)
        .otherwise(pl.Series(budgets[table["file"]]))
    )
    return table.filter(pl.int_range(pl.len()).over("file") < budget)


class _Peaks(NamedTuple):
    file: np.ndarray
    frame: np.ndarray
    bin: np.ndarray

    @classmethod
    def of(cls, files: list[np.ndarray], first_number: int) -> "_Peaks":
        peaks, numbers = np.concatenate(files), np.arange(len(files), dtype=np.int32) + first_number
        return cls(numbers.repeat(list(map(len, files))), peaks >> 8, peaks & 255)


def _batches(files: Sequence[File]) -> Iterator[_Peaks]:
    batch, num_peaks = [], 0
    for count, file in enumerate(files, 1):
        batch.append(file.sketch.peaks())
        if (num_peaks := num_peaks + len(batch[-1])) >= _BATCH_PEAKS or count == len(files):
            yield _Peaks.of(batch, count - len(batch))
            batch, num_peaks = [], 0


def _sorted_groups(peaks: _Peaks, fan: int) -> np.ndarray:
    """Each group's hash, with the position of its lowest peak in the last `_POSITION_BITS`."""
    groups = []
    for steps in combinations(range(1, fan + 1), 3):
        file, frame, reach = peaks.file, peaks.frame, steps[-1]
        is_near = frame[reach:] - frame[:-reach] < _MAX_GROUP_FRAMES
        first = np.flatnonzero(is_near & (file[reach:] == file[:-reach]))
        # By bin, as peaks of nearly one moment change their order in time from copy to copy.
        members = np.stack([peaks.bin[first + step] << 8 | step for step in (0, *steps)], axis=1)
        lowest, *others = first + (np.sort(members, axis=1).T & 255)
        code = peaks.bin[lowest].astype(np.int64)
        for other in others:
            delay = frame[other] - frame[lowest] + _MAX_GROUP_FRAMES + _TIME_STEP_FRAMES // 2
            code = code << 14 | peaks.bin[other] << 6 | delay // _TIME_STEP_FRAMES
        mixed = code.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> _POSITION_BITS
        groups.append(mixed << _POSITION_BITS | lowest.view(np.uint64))
    joined = np.concatenate(groups)
    joined.sort()
    return joined


def _votes(own: _Peaks, index: np.ndarray, others: _Peaks) -> pl.DataFrame:
    """For two files that share groups: each shift in frames, and how many peaks vote for it."""
    groups, mask = _sorted_groups(others, _SEARCH_FAN), (np.uint64(1) << _POSITION_BITS) - 1
    first = np.searchsorted(index, groups & ~mask).clip(max=len(index) - 1)
    groups, first = (part[index[first] ^ groups <= mask] for part in (groups, first))
    counts = np.searchsorted(index, groups | mask, "right") - first
    hit, turn = np.nonzero(np.arange(_MAX_HITS_OF_A_GROUP) < counts[:, None])
    # Where there are more, each group starts at another, so that every file gets some votes.
    slots = first[hit] + (hit * _MAX_HITS_OF_A_GROUP + turn) % counts[hit]
    here, there = index[slots] & mask, groups[hit] & mask
    shifts = others.frame[there] - own.frame[here]
    table = pl.DataFrame(
        {"file": own.file[here], "other": others.file[there], "shift": shifts, "peak": here}
    )
    # Twice, so that two shifts which differ by a frame fall together in one of the rounds.
    rounds = (
        table.group_by("file", "other", step=(pl.col("shift") + half) // 4).agg(
            pl.col("shift").median().round().cast(pl.Int64), votes=pl.n_unique("peak")
        )
        for half in (0, 2)
    )
    found = pl.concat(rounds).drop("step").sort("file", "other", "shift")
    steps = pl.col("shift").diff().over("file", "other")
    found = found.with_columns(place=(steps > 4).fill_null(True).cum_sum())
    return found.sort("place", "votes", "shift").unique("place", keep="last").drop("place")


class _Suspect(NamedTuple):
    """A copy that the peaks suggest, and the samples of it in which to compare the waves."""

    copy: Copy
    start: int
    end: int
    peaks_per_second: float


def _suspect(file: File, peaks: np.ndarray, original: File, shift_frames: int) -> _Suspect | None:
    shift = shift_frames * _HOP_SAMPLES
    first, last = max(0, -shift), min(file.sketch.num_samples, original.sketch.num_samples - shift)
    peaks = peaks[slice(*np.searchsorted(peaks, [n // _HOP_SAMPLES << 8 for n in (first, last)]))]
    agrees = _agreement(peaks + (shift_frames << 8), original.sketch.peaks())
    start, end = _longest_stretch(agrees) if agrees.sum() >= _MIN_SHARED_PEAKS else (0, 0)
    places = ((peaks[start:end][agrees[start:end]] >> 8) * np.int64(_HOP_SAMPLES)).tolist()
    if len(places) < _MIN_SHARED_PEAKS:
        return None
    # Where nearly all that both files have agrees, so do its quiet ends, which have no peaks.
    if end - start < _WHOLE_SHARE * len(peaks):
        first, last = max(first, places[0]), min(last, places[-1] + 4 * _HOP_SAMPLES)
    at = _loudest_start(file.sketch.levels(), first, last)
    copy = Copy(file.path, original.path, first, last, shift)
    rate = SAMPLE_RATE / max(last - first, 2 * _COMPARED_SAMPLES)  # a clip's ends have peaks too
    return _Suspect(copy, at, min(last, at + _COMPARED_SAMPLES), len(places) * rate)


def _loudest_start(levels: np.ndarray, first: int, last: int) -> int:
    """In a pause, two voices over one piece of music would be the same."""
    size = _COMPARED_SAMPLES // FRAME_SAMPLES
    energy = np.cumsum(levels[first // FRAME_SAMPLES : last // FRAME_SAMPLES] ** 2)
    windows = energy[size:] - energy[:-size]
    return first + (int(windows.argmax()) * FRAME_SAMPLES if len(windows) else 0)


def _confirmed(suspect: _Suspect) -> Copy | None:
    copy, start, end, peaks_per_second = suspect
    if end - start < _MIN_COMPARED_SAMPLES:
        return None
    wave = read(copy.path, start, end)
    lag, by_bin = coherence(wave, read(copy.original, start + copy.shift, end + copy.shift))
    power = np.abs(_spectra(wave)) ** 2 + 1e-30
    is_copy = (
        np.median(by_bin) >= _MIN_COHERENCE
        and np.average(by_bin, weights=power.mean(axis=0)) >= _MIN_SHARED_POWER
        and not _is_tone(power)
        # Loud music can be as steady as noise, but it has far more peaks.
        and (peaks_per_second > _MAX_PEAKS_OF_NOISE or not _is_steady(power))
    )
    return copy._replace(shift=copy.shift + lag) if is_copy else None


def _agreement(peaks: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Which of `peaks` are among `others`, give or take a frame and a bin."""
    nearby = peaks + np.array([[-256], [0], [256]])
    counts = np.searchsorted(others, nearby + 2) - np.searchsorted(others, nearby - 1)
    return counts.sum(axis=0) > 0


def _longest_stretch(agrees: np.ndarray) -> tuple[int, int]:
    window = np.ones(min(_STRETCH_PEAKS, len(agrees)))
    share = np.convolve(agrees, window, "same") / np.convolve(np.ones(len(agrees)), window, "same")
    edges = np.flatnonzero(np.diff(share >= _MIN_AGREEMENT, prepend=False, append=False))
    stretches = zip(edges[::2].tolist(), edges[1::2].tolist(), strict=True)
    return max(stretches, key=lambda stretch: stretch[1] - stretch[0], default=(0, 0))


def coherence(wave: np.ndarray, other: np.ndarray) -> tuple[int, np.ndarray]:
    """How many samples `other` lags, and the waves' coherence in each bin at that lag.

    It is near 1 if one is the other through any filter, and near 0 for two readings of one text.
    """
    reach, size = 2 * _HOP_SAMPLES, 1 << (len(wave) + _SEGMENT_SAMPLES).bit_length()
    cross = np.fft.rfft(other, size) * np.fft.rfft(wave, size).conj()
    correlation = np.fft.irfft(cross / (np.abs(cross) ** 0.5 + 1e-12))
    lag = int(np.abs(np.roll(correlation, reach)[: 2 * reach + 1]).argmax()) - reach
    a, b = _spectra(wave), _spectra(np.roll(other, -lag))
    powers = [(np.abs(spectra) ** 2).mean(axis=0) for spectra in (a, b)]
    # The floor keeps the bins around a tone, which hold only its leakage, from counting.
    one, two = (power + 1e-5 * power.max() + 1e-30 for power in powers)
    return lag, np.abs((a * b.conj()).mean(axis=0)) ** 2 / one / two


def _is_tone(power: np.ndarray) -> bool:
    """`power` is `(segments, bins)`. The tone may glide, or come and go."""
    is_aside = np.abs(np.arange(power.shape[1]) - power.argmax(axis=1)[:, None]) > _TONE_BINS
    return power[is_aside].sum() < _MIN_ASIDE * power.sum()


def _is_steady(power: np.ndarray) -> bool:
    """In noise, the log of a bin's mean is 0.58 above the mean of its log."""
    return np.log(power.mean(axis=0)).mean() - np.log(power).mean() < _MIN_UNSTEADINESS


def _spectra(wave: np.ndarray) -> np.ndarray:
    segments = np.lib.stride_tricks.sliding_window_view(wave, _SEGMENT_SAMPLES)
    windowed = segments[:: _SEGMENT_SAMPLES // 2] * np.hanning(_SEGMENT_SAMPLES)
    return np.fft.rfft(windowed)[:, _COMPARED_BINS]
