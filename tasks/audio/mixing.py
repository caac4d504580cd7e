"""How a file's channels become one, so that nothing that a listener would hear cancels out."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

GLIMPSE_SECONDS = 0.1
_LOUD_POWER = 1e-4  # -40 dB
_FAINT_POWER = 1e-8
_NUM_LOUD, _NUM_FAINT = 8, 256
_MIN_CANCELLATION = 3  # in power; two equally loud channels must correlate below -0.5
_MAX_LFE_SLOPE = 0.01  # the power of a channel's steps over its own: below 700 Hz at 44.1 kHz
_SURROUND_CHANNELS = (6, 7, 8)


def mix_weights(glimpses: Iterable[np.ndarray], vorbis_order: bool) -> np.ndarray | None:
    """A weight for each channel, or None for their mean, from as few glimpses as settle it."""
    covariance = step_power = np.zeros(())
    weights, num_loud, num_faint = None, 0, 0
    for block in glimpses:
        if block.shape[1] < 2 or not np.isfinite(block).all():
            continue
        local = np.cov(block)
        covariance, step_power = covariance + local, step_power + np.diff(block).var(axis=1)
        num_loud += local.max() > _LOUD_POWER
        num_faint += local.max() > _FAINT_POWER
        weights = _weights(covariance, step_power, vorbis_order)
        # Leaving the mean takes more evidence than keeping it.
        if num_loud >= _NUM_LOUD * (1 if weights is None else 3) or num_faint >= _NUM_FAINT:
            break
    return weights


def glimpse_starts(seconds: float) -> Iterator[float]:
    """The start of every glimpse in a file, in an order whose first few already span it."""
    count = math.ceil(seconds / GLIMPSE_SECONDS)
    num_bits = count.bit_length()
    for number in range(1 << num_bits):
        if (index := int(f"{number:0{num_bits}b}"[::-1], 2)) < count:
            yield index * GLIMPSE_SECONDS


def _weights(
    covariance: np.ndarray, step_power: np.ndarray, vorbis_order: bool
) -> np.ndarray | None:
    power = covariance.diagonal()
    weights = mean = np.full(len(power), 1 / len(power))
    left, right, centre, lfe = (0, 2, 1, -1) if vorbis_order else (0, 1, 2, 3)
    # Microphone arrays have these counts too, but no channel that holds only rumble.
    if len(power) in _SURROUND_CHANNELS and (
        step_power[lfe] < _MAX_LFE_SLOPE * power[lfe] or power[lfe] < _FAINT_POWER
    ):
        weights = np.full(len(power), 0.5**1.5)  # the mean of a player's stereo downmix
        weights[[left, right, centre, lfe]] = 0.5, 0.5, 0.5**0.5, 0
    signs = np.where(covariance[np.argmax(power * weights)] < 0, -1, 1)
    aligned = weights * signs * signs[0]
    if aligned @ covariance @ aligned > _MIN_CANCELLATION * (weights @ covariance @ weights):
        weights = aligned
    return None if weights is mean else weights.astype(np.float32)
