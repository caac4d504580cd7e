"""Front-ends that are signal processing alone."""

import torch
from torch import Tensor, nn
from transformers.audio_utils import mel_filter_bank

from .contract import SAMPLE_RATE

_FFT_SAMPLES = 512


class Fbank(nn.Module):
    """Log-mel energies as in the Slingua paper: 80 filters, 20 ms Hamming windows, 10 ms hop."""

    window: Tensor
    filters: Tensor

    def __init__(self, num_filters: int = 80, window_ms: int = 20, hop_ms: int = 10) -> None:
        super().__init__()
        self.min_samples = window_ms * SAMPLE_RATE // 1000
        self._hop_samples = hop_ms * SAMPLE_RATE // 1000
        filters = mel_filter_bank(_FFT_SAMPLES // 2 + 1, num_filters, 0, 8000, SAMPLE_RATE)
        self.register_buffer("window", torch.hamming_window(self.min_samples), persistent=False)
        self.register_buffer("filters", torch.from_numpy(filters).float(), persistent=False)

    def forward(self, waves: list[Tensor]) -> list[Tensor]:
        return [self._log_mel(wave)[None] for wave in waves]

    def _log_mel(self, wave: Tensor) -> Tensor:
        frames = wave.unfold(0, self.min_samples, self._hop_samples) * self.window
        spectrum = torch.fft.rfft(frames, _FFT_SAMPLES)
        power = spectrum.real.square() + spectrum.imag.square()
        return (power @ self.filters).clamp_min(1e-10).log()
