"""A card describes an upstream as data: where it comes from and what it was trained on."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import yaml

from .. import UserError


@dataclass(frozen=True)
class Card:
    name: str
    source: str
    """`hf:ID_OR_DIR`, `s3prl:NAME`, `fairseq:PATH`, `builtin:NAME` or `file.py:Class`."""
    revision: str | None = None
    """A Hub commit, tag or branch."""
    options: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for the source, such as a plugin's constructor."""
    summary: str | None = None
    licence: str | None = None
    languages: str | None = None
    pretrained_on: list[str] = field(default_factory=list)
    folder: Path = field(default_factory=Path.cwd)
    """Where relative paths in `source` start."""
    factory: Callable[..., Any] | None = None
    """What `register` was given in place of a source."""


CARD_KEYS = [key.name for key in fields(Card) if key.name not in ("folder", "factory")]


def read_card(path: Path) -> Card:
    try:
        text = path.read_text(encoding="utf-8-sig")
        # The base loader keeps `no` (Norwegian) and all-digit revisions as the text they are.
        facts, typed = yaml.load(text, yaml.BaseLoader), yaml.safe_load(text)
    except (OSError, UnicodeDecodeError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read the card {path}: {error}") from error
    if not isinstance(facts, dict):
        raise UserError(f"{path} is not a card. It needs at least a line such as 'source: hf:ID'.")

    card: dict[str, Any] = {"name": path.stem}
    for typed_key, value in facts.items():
        key = typed_key.lower().replace("license", "licence")
        if key not in CARD_KEYS:
            raise UserError.unknown(f"key in {path}:", typed_key, CARD_KEYS)
        if typed.get(typed_key) is not None:
            card[key] = typed[typed_key] if key == "options" else value
    if not isinstance(card.get("source"), str):
        raise UserError(f"{path} has no source. Add a line such as 'source: hf:ID'.")
    if not isinstance(card.get("options", {}), dict):
        raise UserError(
            f"'options' in {path} must be a mapping, such as 'options: {{trim: true}}'."
        )
    if isinstance(card.get("languages"), list):
        card["languages"] = ", ".join(card["languages"])
    if isinstance(card.get("pretrained_on"), str):
        card["pretrained_on"] = [name.strip() for name in card["pretrained_on"].split(",")]
    return Card(**card, folder=path.absolute().parent)
