"""How far a sound's harmonics slide together, which a voice's keep doing."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft
from scipy.ndimage import uniform_filter1d

from ..audio import SAMPLE_RATE

FRAMES_PER_SECOND = 100
STEADY_FRAMES = 25

_WINDOW = np.hanning(641)[:-1].astype(np.float32)  # 40 ms
_FFT_SAMPLES = 1024
_MAGNITUDE_FLOOR = 1e-5  # below the noise of 16-bit audio
_SLIDE_FRAMES = 3


def framed(wave: np.ndarray) -> np.ndarray:
    """A view whose row i is centred on the middle of frame i."""
    hop = SAMPLE_RATE // FRAMES_PER_SECOND
    padded = np.pad(wave.astype(np.float32, copy=False), (len(_WINDOW) - hop) // 2, "reflect")
    return sliding_window_view(padded, len(_WINDOW))[::hop]


def magnitudes_of(frames: np.ndarray, band_bins: slice) -> np.ndarray:
    """A bin is 15.6 Hz wide."""
    spectra = np.asarray(fft.rfft(frames * _WINDOW, _FFT_SAMPLES))
    return np.abs(spectra[:, band_bins]) + _MAGNITUDE_FLOOR


def peaks_of(magnitudes: np.ndarray, envelope_bins: int) -> np.ndarray:
    """Divided by the spectral envelope."""
    return magnitudes / uniform_filter1d(magnitudes, envelope_bins, axis=1)


def slide_of(peaks: np.ndarray) -> np.ndarray:
    """Per frame, the harmonics' common movement in frequency: positive up, negative down."""
    moving = peaks - uniform_filter1d(peaks, STEADY_FRAMES, axis=0)
    # The slope, at zero shift, of the correlation between the previous spectrum and the next.
    before, after = moving[:-2], moving[2:]
    slope = before[:, :-1] * after[:, 1:] - before[:, 1:] * after[:, :-1]
    return np.pad(2 * slope.mean(axis=1), 1)


def glide_of(slide: np.ndarray) -> np.ndarray:
    """The short signed mean cancels chance matches before the sign is dropped."""
    return np.abs(uniform_filter1d(slide, _SLIDE_FRAMES))
