"""SpecAugment on the head's input: stretches of time and bands of features are hidden."""

import torch
from torch import Tensor

_NUM_MASKS = 2
_MAX_TIME_SHARE, _MAX_FEATURE_SHARE = 0.1, 0.15


def spec_augment(clips: list[Tensor]) -> list[Tensor]:
    """Masked values become the clip's mean, since features such as log energies are not centred."""
    masked = []
    for clip in clips:
        frames, features = (
            _hidden(len(clip), _MAX_TIME_SHARE),
            _hidden(clip.shape[1], _MAX_FEATURE_SHARE),
        )
        hidden = (frames[:, None] | features).to(clip.device)
        masked.append(torch.where(hidden, clip.mean(dim=0), clip))
    return masked


def _hidden(size: int, max_share: float) -> Tensor:
    widths = torch.randint(int(size * max_share) + 1, (_NUM_MASKS, 1))
    starts = (torch.rand(_NUM_MASKS, 1) * (size - widths + 1)).long()
    positions = torch.arange(size)
    return ((positions >= starts) & (positions < starts + widths)).any(dim=0)
