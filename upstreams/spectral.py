"""Front-ends that are signal processing alone."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers.audio_utils import mel_filter_bank

from .. import UserError
from .contract import SAMPLE_RATE
from .fast import packing
from .fast.framing import framed, mirrored, power_spectra
from .fast.lone import Lone
from .fast.packing import Packing
from .interface import Encoder

_FFT_SAMPLES = 512
_LONGEST_WINDOW_MS = 1000 * _FFT_SAMPLES // SAMPLE_RATE
NORMALISATIONS = ("none", "mean", "mean-variance")
# Kaldi's defaults, for samples on a 16-bit scale.
_KALDI_SCALE, _PREEMPHASIS, _LOWEST_HZ, _LIFTER = 32768, 0.97, 20, 22
_KALDI_FLOOR = torch.finfo(torch.float32).eps
_SDC_SHIFT_FRAMES, _SDC_BLOCKS = 3, 7
_SMALLEST_DEVIATION = 1e-2


class _FrontEnd(Encoder):
    window: Tensor
    filters: Tensor
    _hop_samples: int

    def encode(self, waves: list[Tensor], states: Sequence[int] | None) -> list[Tensor]:
        with torch.autocast(waves[0].device.type, enabled=False):
            return self(waves)

    def encode_lone(self, wave: Tensor, states: Sequence[int]) -> Tensor:
        frames = self._extended([wave])[0].unfold(0, len(self.window), self._hop_samples)
        clip = Lone(frames.shape[0], wave.device)
        return self._across_frames(self._of_each_frame(frames), clip)[None]

    def set_precision(self, precision: str, device: torch.device, is_plain: bool) -> None:
        """It has no weights, and stays fp32."""

    def forward(self, waves: list[Tensor]) -> list[Tensor]:
        device, size = waves[0].device, len(self.window)
        parts, lengths = [], []
        for group in packing.groups(waves, packing.joins_clips(device)):
            frames, clips = framed(self._extended(group), size, self._hop_samples)
            parts.append(self._of_each_frame(frames))
            lengths += clips.lengths.tolist()
        features = self._across_frames(packing.concatenated(parts), Packing(lengths, device))
        return list(features[None].split(lengths, dim=1))

    def _extended(self, waves: list[Tensor]) -> list[Tensor]:
        return waves

    def _of_each_frame(self, frames: Tensor) -> Tensor:
        return self._energies(frames).clamp_min(1e-10).log()

    def _across_frames(self, features: Tensor, clips: Packing) -> Tensor:
        return features

    def _energies(self, frames: Tensor) -> Tensor:
        return power_spectra(frames * self.window, 2 * (len(self.filters) - 1)) @ self.filters


class Fbank(_FrontEnd):
    """Log-mel energies as in the Slingua paper: 80 filters, 20 ms Hamming windows, 10 ms hop."""

    def __init__(self, num_filters: int = 80, window_ms: int = 20, hop_ms: int = 10) -> None:
        super().__init__()
        if not (1 <= num_filters <= 256 and 1 <= window_ms <= _LONGEST_WINDOW_MS and hop_ms >= 1):
            raise UserError(
                f"Fbank cannot have {num_filters} filters and windows of {window_ms} ms every "
                f"{hop_ms} ms. Give 1 to 256 filters, a window of 1 to {_LONGEST_WINDOW_MS} ms, "
                "which its FFT holds, and a hop of at least 1 ms."
            )
        self.min_samples = window_ms * SAMPLE_RATE // 1000
        self._hop_samples = hop_ms * SAMPLE_RATE // 1000
        filters = mel_filter_bank(_FFT_SAMPLES // 2 + 1, num_filters, 0, 8000, SAMPLE_RATE)
        self.register_buffer("window", torch.hamming_window(self.min_samples), persistent=False)
        self.register_buffer("filters", torch.from_numpy(filters).float(), persistent=False)


class MlSuperbFbank(_FrontEnd):
    """ESPnet's log-mel energies as ML-SUPERB sets them: centred frames, Slaney's filters."""

    _window_samples, _hop_samples = 1024, 320
    min_samples = _window_samples // 2 + 1  # the ends are mirrored

    def __init__(self) -> None:
        super().__init__()
        filters = mel_filter_bank(
            self._window_samples // 2 + 1, 80, 0, 8000, SAMPLE_RATE, "slaney", "slaney"
        )
        self.register_buffer("window", torch.hann_window(self._window_samples), persistent=False)
        self.register_buffer("filters", torch.from_numpy(filters).float(), persistent=False)

    def _extended(self, waves: list[Tensor]) -> list[Tensor]:
        return mirrored(waves, self._window_samples // 2)


class Mfcc(_FrontEnd):
    """Kaldi's MFCCs without dither: 25 ms Povey windows, 10 ms hop, the log energy first."""

    cosines: Tensor
    min_samples, _hop_samples = 400, 160

    def __init__(
        self,
        num_cepstra: int = 13,
        num_filters: int = 23,
        sdc: bool = False,
        normalise: str = "none",
    ) -> None:
        super().__init__()
        if normalise not in NORMALISATIONS:
            raise UserError.unknown("value of normalise:", normalise, NORMALISATIONS)
        are_whole = isinstance(num_cepstra, int) and isinstance(num_filters, int)
        if not (are_whole and 1 <= num_cepstra <= num_filters <= 120):
            raise UserError(
                f"Cannot take {num_cepstra} cepstra from {num_filters} filters. Give whole "
                "numbers, with num_cepstra at most num_filters, and that at most 120."
            )
        self._sdc, self._normalise = sdc, normalise
        filters = mel_filter_bank(
            _FFT_SAMPLES // 2 + 1,
            num_filters,
            _LOWEST_HZ,
            SAMPLE_RATE // 2,
            SAMPLE_RATE,
            mel_scale="kaldi",
            triangularize_in_mel_space=True,
        )
        orders = torch.arange(1, num_cepstra, dtype=torch.float64)
        angles = torch.outer(torch.arange(num_filters) + 0.5, orders) * math.pi / num_filters
        lifter = 1 + _LIFTER / 2 * torch.sin(math.pi * orders / _LIFTER)
        for name, values in {
            "window": torch.hann_window(self.min_samples, periodic=False) ** 0.85,
            "filters": torch.from_numpy(filters),
            "cosines": math.sqrt(2 / num_filters) * angles.cos() * lifter,
        }.items():
            self.register_buffer(name, values.float(), persistent=False)

    def _across_frames(self, features: Tensor, clips: Packing) -> Tensor:
        features = _with_shifted_deltas(features, clips) if self._sdc else features
        return self._normalised(features, clips)

    def _of_each_frame(self, frames: Tensor) -> Tensor:
        frames = frames - frames.mean(dim=1, keepdim=True)
        log_energy = _kaldi_log(frames.square().sum(dim=1, keepdim=True))
        frames = frames - _PREEMPHASIS * torch.cat([frames[:, :1], frames[:, :-1]], dim=1)
        return torch.cat([log_energy, _kaldi_log(self._energies(frames)) @ self.cosines], dim=1)

    def _normalised(self, frames: Tensor, clips: Packing) -> Tensor:
        if self._normalise == "none":
            return frames
        frames = frames - clips.spread(clips.means(frames))
        if self._normalise == "mean":
            return frames
        variances = clips.means(frames.square()).clamp_min(_SMALLEST_DEVIATION**2)
        return frames / clips.spread(variances.sqrt())


def _kaldi_log(energies: Tensor) -> Tensor:
    return (_KALDI_SCALE**2 * energies).clamp_min(_KALDI_FLOOR).log()


def _with_shifted_deltas(cepstra: Tensor, clips: Packing) -> Tensor:
    """The cepstra, then their slopes at 0, 3, ... 18 frames ahead; a clip's ends are repeated."""
    device, num_frames = cepstra.device, cepstra.shape[0]
    first, last = clips.spread(clips.ends).split(1, dim=1)
    shifts = _SDC_SHIFT_FRAMES * torch.arange(_SDC_BLOCKS, device=device)
    centres = torch.arange(num_frames, device=device)[:, None] + shifts
    rows = ((centres + step).clamp(first, last).flatten() for step in (1, -1))
    after, before = (cepstra.index_select(0, own).view(num_frames, -1) for own in rows)
    return torch.cat([cepstra, (after - before) / 2], dim=1)
