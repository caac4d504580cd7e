"""Further training windows: corrupted copies that are made whenever they are read."""

from dataclasses import dataclass
from typing import NamedTuple

FOLDS = {"none": (), "2fold": ("superimposed",), "5fold": ("reverb", "noise", "music", "babble")}
SPEED_PERCENTS = {"speed-0.9": 90, "speed-1.1": 110}

FOLDER_KEYS = ("augmentation.musan", "augmentation.rooms")
"""Config keys that say where sources lie. The data's facts say what they hold."""


class Span(NamedTuple):
    content: str
    start_sample: int
    end_sample: int

    def overlaps(self, other: "Span") -> bool:
        start = max(self.start_sample, other.start_sample)
        return self.content == other.content and start < min(self.end_sample, other.end_sample)


@dataclass(frozen=True)
class AugmentationSpec:
    augment: str = "none"
    musan: str | None = None
    rooms: str | None = None
    speed: bool = False
    telephone: bool = False
    seed: int = 0

    @property
    def copies(self) -> list[str]:
        """Each is made from the clean window, so it is the same whichever others are asked for."""
        speeds = list(SPEED_PERCENTS) if self.speed else []
        return [*FOLDS[self.augment], *speeds, *(["telephone"] if self.telephone else [])]
