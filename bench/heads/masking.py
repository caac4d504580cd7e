"""SpecAugment on the head's input: time masks, feature masks and time warping."""

import torch
from torch import Tensor
from torch.nn import functional

_NUM_MASKS = 2
_MAX_TIME_SHARE, _MAX_FEATURE_SHARE = 0.1, 0.15
_WARP_FRAMES = 5


def spec_augment(clips: list[Tensor]) -> list[Tensor]:
    """Masked values become the clip's mean, since features such as log energies are not centred."""
    masked = []
    for clip in clips:
        num_frames, width = clip.shape
        frames = _random_mask(num_frames, _NUM_MASKS, int(num_frames * _MAX_TIME_SHARE) + 1)
        features = _random_mask(width, _NUM_MASKS, int(width * _MAX_FEATURE_SHARE) + 1)
        mask = (frames[:, None] | features).to(clip.device)
        masked.append(torch.where(mask, clip.mean(dim=0), clip))
    return masked


def warp_and_mask(clip: Tensor) -> Tensor:
    """ML-SUPERB's SpecAugment: a time warp, then 10 time and 2 feature masks filled with zero."""
    if len(clip) > 2 * _WARP_FRAMES:
        centre = int(torch.randint(_WARP_FRAMES, len(clip) - _WARP_FRAMES, ()))
        moved = centre + int(torch.randint(1 - _WARP_FRAMES, _WARP_FRAMES + 1, ()))
        parts = _resize(clip[:centre], moved), _resize(clip[centre:], len(clip) - moved)
        clip = torch.cat(parts)
    frames = _random_mask(len(clip), 10, max(1, int(0.05 * len(clip))))
    features = _random_mask(clip.shape[1], 2, 27)
    return clip.masked_fill((frames[:, None] | features).to(clip.device), 0)


def _resize(frames: Tensor, length: int) -> Tensor:
    size = length, frames.shape[1]
    return functional.interpolate(frames[None, None], size, mode="bicubic")[0, 0]


def _random_mask(size: int, count: int, widths_below: int) -> Tensor:
    widths = torch.randint(widths_below, (count, 1))
    starts = (torch.rand(count, 1) * (size - widths + 1)).long()
    positions = torch.arange(size)
    return ((positions >= starts) & (positions < starts + widths)).any(dim=0)
