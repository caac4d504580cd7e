"""The linear probe."""

from torch import Tensor, nn

from .packing import pack


class Linear(nn.Module):
    """The mean over time, then one linear layer."""

    def __init__(self, width: int, num_classes: int) -> None:
        super().__init__()
        self.classifier = nn.Linear(width, num_classes)

    def forward(self, clips: list[Tensor]) -> Tensor:
        frames, packing = pack(clips)
        is_pooled = frames.shape[0] == len(clips)
        return self.classifier(frames if is_pooled else packing.means(frames))
