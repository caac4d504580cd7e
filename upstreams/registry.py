"""From a name to a card. Nothing is imported or downloaded here."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from .. import UserError
from .card import Card, read_card

_registered: dict[str, Card] = {}


def register(name: str, source: str | Callable[..., Any], **facts: Any) -> None:
    """Give a name to a source, or to a class or function that builds the module.

    `facts` are the other keys of a card, such as `licence` and `options`.
    """
    if name in _packaged():
        raise UserError(f"'{name}' is a packaged upstream. Register yours under another name.")
    if isinstance(source, str):
        _registered[name] = Card(name, source, **facts)
    else:
        _registered[name] = Card(name, f"python:{name}", factory=source, **facts)


def cards() -> dict[str, Card]:
    return _packaged() | _registered


def resolve(name: str) -> Card:
    known = cards()
    by_lower_case = {known_name.lower(): card for known_name, card in known.items()}
    if card := known.get(name) or by_lower_case.get(name.lower()):
        return card
    if name.lower().endswith((".yaml", ".yml")):
        return read_card(Path(name).expanduser())
    if ":" in name:
        return Card(_short_name(name), name)
    if "/" in name:
        raise UserError(f"Unknown upstream '{name}'. For a Hub id or a folder, write hf:{name}.")
    raise UserError.unknown("upstream", name, known)


def _short_name(source: str) -> str:
    """A name for tables, which holds no local path."""
    scheme, _, target = source.rpartition(":")
    if scheme.endswith(".py"):
        return target
    path = Path(target).expanduser()
    return path.absolute().name if path.exists() else source.removeprefix("hf:")


@cache
def _packaged() -> dict[str, Card]:
    paths = sorted((Path(__file__).parent / "cards").glob("*.yaml"))
    return {card.name: card for card in map(read_card, paths)}
