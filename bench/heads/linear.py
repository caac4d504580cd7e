"""The linear probe."""

import torch
from torch import Tensor, nn


class Linear(nn.Module):
    """The mean over time, then one linear layer."""

    def __init__(self, width: int, num_classes: int) -> None:
        super().__init__()
        self.classifier = nn.Linear(width, num_classes)

    def forward(self, clips: list[Tensor]) -> Tensor:
        frames = torch.cat(clips)
        if len(frames) > len(clips):
            frames = torch.stack([clip.mean(dim=0) for clip in clips])
        return self.classifier(frames)
