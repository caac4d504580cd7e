"""Audio that is in memory already, made into what reading a file would give."""

from numbers import Real
from typing import Any

import numpy as np
import soxr

from ... import UserError
from ..limits import MAX_FILE_HOURS
from . import SAMPLE_RATE, sample_fault
from .decoders import mono
from .mixing import GLIMPSE_SECONDS, glimpse_starts, mix_weights

_RATES = 1000, 768_000
_MAX_CHANNELS = 64


def from_array(wave: Any, sample_rate: float) -> np.ndarray:
    """16 kHz mono float32, from an array or tensor of samples with channels on either axis."""
    if not (isinstance(sample_rate, Real) and _RATES[0] <= sample_rate <= _RATES[1]):
        raise UserError(f"sample_rate={sample_rate!r} is not valid. Give it in Hz, such as 44100.")
    channels = _channels(_floats(wave))
    if channels.shape[1] > MAX_FILE_HOURS * 3600 * sample_rate:
        raise UserError(f"The wave lasts over {MAX_FILE_HOURS} hours, which is the limit. Cut it.")
    if fault := sample_fault(channels):
        raise UserError(f"The wave cannot be used: {fault}. Give floats within 1, or int16.")
    size, seconds = round(GLIMPSE_SECONDS * sample_rate), channels.shape[1] / sample_rate
    starts = (round(start * sample_rate) for start in glimpse_starts(seconds))
    glimpses = (channels[:, start : start + size] for start in starts)
    mixed = mono(channels, mix_weights(glimpses, False) if len(channels) > 1 else None)
    if sample_rate == SAMPLE_RATE:
        return mixed
    resampled = soxr.resample(mixed, sample_rate, SAMPLE_RATE)
    return resampled if len(resampled) else mixed[:1]


def _floats(wave: Any) -> np.ndarray:
    if hasattr(wave, "detach"):  # a tensor, which may be on a GPU, or in a type that NumPy lacks
        wave = (wave.float() if wave.is_floating_point() else wave).detach().cpu()
    try:
        samples = np.asarray(wave)
    except ValueError as error:
        raise UserError(
            "The wave's rows differ in length. Give several clips to `batch`."
        ) from error
    if samples.dtype in (np.int16, np.int32):
        return samples.astype(np.float32) / -np.iinfo(samples.dtype).min
    if samples.dtype.kind != "f":
        raise UserError(
            f"The wave is a {type(wave).__name__} of type {samples.dtype}. Give an array of "
            "floats, int16 or int32; `predict` takes files."
        )
    return samples.astype(np.float32, copy=False)


def _channels(samples: np.ndarray) -> np.ndarray:
    """`(channels, samples)`."""
    channels = np.atleast_2d(samples.squeeze())
    if not samples.ndim or channels.ndim > 2 or not 0 < min(channels.shape) <= _MAX_CHANNELS:
        raise UserError(
            f"The wave has the shape {samples.shape}. Give one clip's samples, or its channels."
        )
    return channels if len(channels) <= channels.shape[1] else channels.T
