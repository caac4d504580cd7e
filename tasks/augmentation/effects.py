"""What can be done to a wave. Silence stays silence, and nothing is clipped."""

from typing import TypeVar

import numpy as np
import soxr
from scipy import signal

from ..audio import SAMPLE_RATE

Count = TypeVar("Count", int, np.ndarray)

_TELEPHONE_RATE = 8000
_TELEPHONE_BAND = signal.butter(4, [300, 3400], "bandpass", fs=_TELEPHONE_RATE, output="sos")
_MU, _MU_LAW_STEPS = 255, 127
# A reflection can be louder than the direct sound, so the peak alone would come too late.
_DIRECT_SHARE_OF_PEAK = 0.3


def at_level(wave: np.ndarray, level: float) -> np.ndarray:
    """A level is a standard deviation, so that a DC offset counts for nothing."""
    own_level = float(wave.std())
    return wave * (level / own_level) if own_level else np.zeros_like(wave)


def at_snr(noise: np.ndarray, wave: np.ndarray, snr_db: float) -> np.ndarray:
    """`noise` as it must be added to `wave` for that signal-to-noise ratio."""
    return at_level(noise - noise.mean(), float(wave.std()) * 10 ** (-snr_db / 20))


def reverberate(wave: np.ndarray, response: np.ndarray) -> np.ndarray:
    """As long and as loud as `wave`, with the direct sound where it was."""
    sizes = np.abs(response)
    delay = np.argmax(sizes >= _DIRECT_SHARE_OF_PEAK * sizes.max())
    heard = signal.fftconvolve(wave, response)[delay : delay + len(wave)]
    return at_level(heard, float(wave.std()))


def samples_at_speed(num_samples: Count, percent: int | Count) -> Count:
    return (100 * num_samples + percent // 2) // percent


def change_speed(wave: np.ndarray, percent: int) -> np.ndarray:
    """Tempo and pitch change together, as on a tape."""
    return _resampled(wave, percent, 100, samples_at_speed(len(wave), percent))


def telephone(wave: np.ndarray) -> np.ndarray:
    """300 to 3,400 Hz, sampled at 8 kHz in 8-bit mu-law with the peak at full scale."""
    narrow = _resampled(wave, SAMPLE_RATE, _TELEPHONE_RATE, (len(wave) + 1) // 2)
    narrow = np.asarray(signal.sosfilt(_TELEPHONE_BAND, narrow), np.float32)
    unit = float(np.abs(narrow).max()) / _MU or 1.0
    step = float(np.log1p(_MU)) / _MU_LAW_STEPS
    codes = np.round(np.log1p(np.abs(narrow) / unit) / step)
    decoded = np.copysign(np.expm1(codes * step) * unit, narrow)
    return _resampled(decoded, _TELEPHONE_RATE, SAMPLE_RATE, len(wave))


def _resampled(wave: np.ndarray, rate: int, new_rate: int, num_samples: int) -> np.ndarray:
    """The padding makes the length ours to decide, not the resampler's rounding."""
    return soxr.resample(np.pad(wave, (0, 4)), rate, new_rate)[:num_samples]
