"""Tells a clip with sound in it from one that holds only silence, hiss or hum."""

import numpy as np

FRAME_SAMPLES = 512
"""32 ms at 16 kHz."""

_DIGITAL_SILENCE = 1e-6
_SILENT_LEVEL, _FAINT_LEVEL, _LOUD_LEVEL = 1e-4, 1e-3, 0.03  # -80, -60 and -30 dB
# Speech in heavy noise peaks at 1.7 times its floor, hiss and hum at up to 1.5, and rumble at 2.9.
_MIN_RANGE, _MIN_FAINT_RANGE = 1.6, 3


def frame_levels(wave: np.ndarray) -> np.ndarray:
    """The RMS about its mean of each whole frame of a 16 kHz wave, or of all of a shorter one."""
    size = max(1, min(FRAME_SAMPLES, len(wave)))
    return wave[: len(wave) // size * size].reshape(-1, size).std(axis=1)


def levels_have_sound(levels: np.ndarray) -> bool:
    """Whether the RMS levels of successive frames are loud, or rise and fall as speech does."""
    levels = np.asarray(levels, np.float64)
    levels = levels[levels > _DIGITAL_SILENCE]  # padding would pass for a pause
    if len(levels) >= 3:  # and a click for a word
        a, b, c = levels[:-2], levels[1:-1], levels[2:]
        levels = np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))  # their median
    peak = levels.max(initial=0)
    if not _SILENT_LEVEL < peak < _LOUD_LEVEL:
        return bool(peak >= _LOUD_LEVEL)
    min_range = _MIN_RANGE if peak > _FAINT_LEVEL else _MIN_FAINT_RANGE
    return bool(peak > min_range * np.percentile(levels, 10))


def has_sound(wave: np.ndarray) -> bool:
    return levels_have_sound(frame_levels(wave))


def is_silent(wave: np.ndarray) -> bool:
    """Within three steps of 16-bit audio, which dither stays below."""
    return bool(np.abs(wave).max() <= _SILENT_LEVEL)


def is_blank(wave: np.ndarray) -> bool:
    """Whether a wave is silent, a second or more without sound, or pure tones."""
    if is_silent(wave) or (len(wave) >= 31 * FRAME_SAMPLES and not has_sound(wave)):
        return True
    power = np.sort(np.abs(np.fft.rfft((wave - wave.mean()) * np.hanning(len(wave)))) ** 2)
    return bool(power[: -len(power) // 50].sum() < 1e-3 * power.sum())
