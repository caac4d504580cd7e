"""A sketch of a file's sound, about 100 bytes a second: its spectral peaks and its levels.

The peaks are those of audio search (Wang, ISMIR 2003). They outlast lossy coding, resampling and a
change of level, and steady sounds such as silence, hiss and tones have none.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import soxr

_RATE = 8000  # all that a telephone copy keeps
_WINDOW_SAMPLES, _HOP_SAMPLES = 512, 128
FRAME_SECONDS = _HOP_SAMPLES / _RATE
_BINS = np.arange(10, 192)  # 156 to 3,000 Hz
_WINDOW = np.hanning(_WINDOW_SAMPLES).astype(np.float32)
_TILT = np.sqrt(_BINS).astype(np.float32)  # or the lowest harmonics would have most peaks
# A peak is the largest this far around. Fewer bins would let in a voice's harmonics, which are
# alike in all speech of that pitch.
_REACH_FRAMES, _REACH_BINS = 2, 24
# It is also within 35 dB of the loudest in half a second, and 12 dB above what its bin mostly has.
_LOUDEST_FRAMES, _BELOW_LOUDEST, _ABOVE_USUAL = 31, 10 ** (-35 / 20), 10 ** (12 / 20)
_CHUNK_SECONDS = 15  # longer spectrograms no longer fit the processor's cache
_LOWEST_LEVEL_DB, _STEPS_PER_DB = -127.5, 2
_LEVELS = 10 ** ((np.arange(256) / _STEPS_PER_DB + _LOWEST_LEVEL_DB) / 20)


class Sketch(NamedTuple):
    num_samples: int
    """Of the file, at 16 kHz."""
    read: Callable[[], bytes]
    """What a `Sketcher` made of it. A large corpus's sketches are not all held in memory."""

    def peaks(self) -> np.ndarray:
        """Each is its frame times 256 plus its bin, in order."""
        content = self.read()
        return np.frombuffer(content, "<i4", int.from_bytes(content[:4]), 4)

    def levels(self) -> np.ndarray:
        """The RMS of each 32 ms."""
        content = self.read()
        steps = np.frombuffer(content, np.uint8, offset=4 + 4 * int.from_bytes(content[:4]))
        return _LEVELS[steps]


class Sketcher:
    """Takes a file's mono blocks one after the other, and holds little of them."""

    def __init__(self, rate: int) -> None:
        self._resampler = soxr.ResampleStream(rate, _RATE, 1, quality="LQ")
        self._chunk_samples = _CHUNK_SECONDS * rate
        self._blocks, self._num_waiting = [], 0
        self._rest, self._num_frames = np.zeros(0, np.float32), 0
        self._peaks, self._levels = bytearray(), bytearray()

    def add(self, block: np.ndarray) -> None:
        self._blocks.append(block)
        self._num_waiting += len(block)
        if self._num_waiting >= self._chunk_samples:
            self._take_blocks(is_last=False)

    def to_bytes(self) -> bytes:
        self._take_blocks(is_last=True)
        return (len(self._peaks) // 4).to_bytes(4) + self._peaks + self._levels

    def _take_blocks(self, is_last: bool) -> None:
        wave = np.concatenate([np.zeros(0, np.float32), *self._blocks])
        wave = np.concatenate([self._rest, self._resampler.resample_chunk(wave, is_last)])
        self._blocks, self._num_waiting = [], 0
        overlap, size = _WINDOW_SAMPLES - _HOP_SAMPLES, 2 * _HOP_SAMPLES
        if is_last:
            wave = np.pad(wave, (0, overlap + -len(wave) % size))
        used = (len(wave) - overlap) // size * size
        if used > 0:
            frames, bins = _peaks(wave[: used + overlap])
            self._peaks += ((frames + self._num_frames) << 8 | bins).astype("<i4").tobytes()
            decibels = 10 * np.log10(wave[:used].reshape(-1, size).var(axis=1) + 1e-20)
            steps = np.rint((decibels - _LOWEST_LEVEL_DB) * _STEPS_PER_DB)
            self._levels += steps.clip(0, 255).astype(np.uint8).tobytes()
            self._num_frames += used // _HOP_SAMPLES
        self._rest = wave[max(0, used) :]


def _peaks(wave: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    from scipy.fft import rfft  # slow to import, and only new audio needs it

    frames = np.lib.stride_tricks.sliding_window_view(wave, _WINDOW_SAMPLES)[::_HOP_SAMPLES]
    spectra = np.abs(np.asarray(rfft(frames * _WINDOW))[:, _BINS[0] : _BINS[-1] + 1])
    spectra *= _TILT
    by_bin = np.ascontiguousarray(_running_max(spectra, _REACH_FRAMES).T)
    largest = _running_max(by_bin, _REACH_BINS).T
    loudest = _running_max(by_bin.max(axis=0), _LOUDEST_FRAMES - _REACH_FRAMES)
    usual = np.exp(np.log(spectra[::4] + (1e-4 * loudest.max() + 1e-12)).mean(axis=0))
    frame, column = np.divmod(np.flatnonzero(spectra == largest), len(_BINS))
    floor = np.maximum(_BELOW_LOUDEST * loudest[frame], _ABOVE_USUAL * usual[column])
    is_peak = spectra[frame, column] > floor
    return frame[is_peak], _BINS[column[is_peak]]


def _running_max(values: np.ndarray, reach: int) -> np.ndarray:
    """Along the first axis, by doubling. scipy's filter takes several times as long."""
    padded = np.zeros((len(values) + 2 * reach, *values.shape[1:]), values.dtype)
    padded[reach:-reach] = values
    width = 1
    while step := min(width, 2 * reach + 1 - width):
        padded, width = np.maximum(padded[:-step], padded[step:]), width + step
    return padded
