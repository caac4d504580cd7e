"""A run that is about to be made, and what identifies it."""

import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ...leaderboard.record import ATTRIBUTION_FILE, LOGISTICS_KEYS, RESULT_FILE
from ...tasks.augmentation import FOLDER_KEYS
from ...tasks.files import digest
from ...upstreams import Card
from ..config import Config
from ..heads import HeadKind
from ..settings import flatten
from .status import Slot


@dataclass(frozen=True, eq=False)
class Cell:
    config: Config
    slot: Slot
    card: Card
    head: HeadKind
    upstream_fingerprint: str
    data_fingerprint: str

    @property
    def id(self) -> str:
        """Covers what the experiment is, and not where its files lie or how it is executed."""
        named = {"upstream": self.card.name, "head": self.head.name}
        contents = self.upstream_fingerprint, self.head.fingerprint, self.data_fingerprint
        return digest([experiment(self.config) | named, contents])

    @property
    def run_dir(self) -> Path:
        name = "-".join([self.config.task, self.card.name, self.head.name.rpartition(":")[2]])
        slug = re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII)[:100]
        return Path(self.config.out, f"{slug}-{self.id[:12]}")

    @property
    def checkpoint_path(self) -> Path:
        return self.slot.folder / f"{self.id}.checkpoint"

    @property
    def lock_path(self) -> Path:
        return self.slot.folder / f"{self.id}.lock"

    @property
    def is_trained(self) -> bool:
        return (self.run_dir / RESULT_FILE).exists()

    @property
    def is_done(self) -> bool:
        lacks_attribution = self.config.attribute and not (self.run_dir / ATTRIBUTION_FILE).exists()
        return self.is_trained and not lacks_attribution


def experiment(config: Config) -> dict[str, Any]:
    """The settings that can change a score. Unset ones are left out, so new keys keep old ids."""
    settings = {key: value for key, value in asdict(config).items() if key not in LOGISTICS_KEYS}
    flat = flatten(settings) | dict.fromkeys(FOLDER_KEYS)  # the data's fingerprint covers these
    return {key: value for key, value in flat.items() if value not in (None, [])}


def slot_of(config: Config, label: str) -> Slot:
    key = digest([experiment(config), asdict(config.data_spec)])
    return Slot(Path(config.out), key, label)
