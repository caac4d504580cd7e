"""From the waves of a group of clips to their packed windows and spectra."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..devices import send
from . import packing
from .packing import Packing, rounded_up

_LEAST_FFT_ROWS = 1024


def zero_padded(waves: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    """The waves in a row, each filled up to its size."""
    lacking = [size - len(wave) for wave, size in zip(waves, sizes, strict=True)]
    zeros = waves[0].new_zeros(sum(lacking)).split(lacking)
    return torch.cat([part for pair in zip(waves, zeros, strict=True) for part in pair])


def mirrored(waves: Sequence[Tensor], num_samples: int) -> list[Tensor]:
    """Each wave between reflections of its ends, as in a centred STFT."""
    if len(waves) == 1:
        return list(functional.pad(waves[0][None], (num_samples, num_samples), "reflect"))
    clips, steps = Packing([len(wave) for wave in waves], waves[0].device), np.arange(num_samples)
    firsts, lasts = clips.starts[:, None], (clips.starts + clips.lengths - 1)[:, None]
    places = send(np.stack([firsts + num_samples - steps, lasts - 1 - steps]), clips.device)
    before, after = packing.concatenated(waves)[places]
    joined = torch.cat([part for clip in zip(before, waves, after, strict=True) for part in clip])
    return list(joined.split([len(wave) + 2 * num_samples for wave in waves]))


def framed(waves: Sequence[Tensor], size: int, hop: int) -> tuple[Tensor, Packing]:
    """`(windows of all clips, size)`."""
    device, sizes = waves[0].device, [rounded_up(len(wave), hop) for wave in waves]
    clips = Packing([(len(wave) - size) // hop + 1 for wave in waves], device)
    if len(waves) == 1:
        return waves[0].unfold(0, size, hop), clips
    windows = zero_padded(waves, sizes).unfold(0, size, hop)
    slots = Packing([each // hop for each in sizes], device)
    return clips.take(windows, slots.starts), clips


def power_spectra(windows: Tensor, fft_samples: int) -> Tensor:
    num_rows, num_samples = windows.shape
    if torch.compiler.is_exporting():  # onnxruntime's DFT is far slower than its matmul
        basis = np.fft.rfft(np.eye(num_samples), fft_samples)
        real, imaginary = (
            send(part.astype("f"), windows.device) for part in (basis.real, basis.imag)
        )
        return (windows @ real).square() + (windows @ imaginary).square()
    if packing.joins_clips(windows.device):
        # cuFFT plans each number of rows anew, so it meets only four for each doubling.
        step = max(_LEAST_FFT_ROWS, 2 ** num_rows.bit_length() // 8)
        windows = functional.pad(windows, (0, fft_samples - num_samples, 0, -num_rows % step))
    spectra = torch.fft.rfft(windows, fft_samples)[:num_rows]
    return spectra.real.square() + spectra.imag.square()
