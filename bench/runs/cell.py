"""A run that is about to be made, and what identifies it."""

import re
import shutil
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ..._utils.files import digest, remove_scratch, write_json
from ...leaderboard.record.layout import ATTRIBUTION_FILE, RESULT_FILE
from ...leaderboard.record.storage import LOGISTICS_KEYS, read_result
from ...tasks.augmentation import FOLDER_KEYS
from ...upstreams import Card
from ...upstreams.sources import is_plugin
from ..config.keys import Config
from ..config.settings import flatten
from ..heads import HeadKind
from .status import Slot, is_whole


@dataclass(frozen=True, eq=False)
class Cell:
    config: Config
    slot: Slot
    card: Card
    head: HeadKind
    upstream_fingerprint: str
    data_fingerprint: str
    candidates_fingerprint: str | None = None
    """Of all the upstreams among which dev chooses, since their names alone may recur."""

    @cached_property
    def id(self) -> str:
        """Covers what the experiment is, and not where its files lie or how it is executed."""
        named = {"upstream": self.card.name, "head": self.head.name}
        contents = self.upstream_fingerprint, self.head.fingerprint, self.data_fingerprint
        if self.candidates_fingerprint:
            contents += (self.candidates_fingerprint,)
        return digest([experiment(self.config) | named, contents])

    @cached_property
    def run_dir(self) -> Path:
        name = "-".join([self.config.task, self.card.name, self.head.name.rpartition(":")[2]])
        slug = re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII)[:100]
        return Path(self.config.out, f"{slug}-{self.id[:12]}")

    @property
    def checkpoints(self) -> Path:
        """A folder with one for each variant of the upstream, so none resumes from another's."""
        return self.slot.folder / self.id

    def remove_scratch(self) -> None:
        """What a killed process was writing for this cell. Call with the cell's lock held."""
        remove_scratch(self.checkpoints)
        for folder in (self.run_dir, *self.run_dir.glob("*/")):
            remove_scratch(folder)

    def remove_checkpoints(self) -> None:
        shutil.rmtree(self.checkpoints, ignore_errors=True)

    @property
    def lock_path(self) -> Path:
        return self.slot.folder / f"{self.id}.lock"

    @property
    def description(self) -> dict[str, Any]:
        """What the card says about the upstream without affecting its states."""
        keys = ("name", "licence", "languages", "pretrained_on")
        return {key: getattr(self.card, key) for key in keys}

    def enter(self) -> None:
        """Register the cell, and bring a finished run's description in line with its card."""
        self.slot.enter(self.run_dir, self.lock_path, self.is_done)
        if self.is_trained:
            self.remove_checkpoints()  # left by a kill just after the result was written
            result = read_result(self.run_dir)
            described = result["upstream"] | self.description
            if described != result["upstream"]:
                write_json(self.run_dir / RESULT_FILE, result | {"upstream": described})

    @property
    def may_vary(self) -> bool:
        """Whether only running the upstream shows that it still is what it was."""
        cards = [part.card for part in self.card.parts] if self.card.parts else [self.card]
        return any(map(is_plugin, cards)) and not self.config.scores_lyrics

    @property
    def is_trained(self) -> bool:
        return is_whole(self.run_dir)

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
    spec = asdict(config.data_spec)
    del spec["skip_bad_audio"]  # `experiment` has it where it is set, so older cells keep their key
    key = digest([experiment(config), spec])
    return Slot(Path(config.out), key, label)
