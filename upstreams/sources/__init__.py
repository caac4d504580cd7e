"""Where an upstream's code and weights come from. Each kind of source is imported on use."""

import importlib
from types import ModuleType

from ..card import Card
from .located import Located

MODULE_OF_SCHEME = {"hf": "hub", "builtin": "builtin", "fairseq": "fairseq", "s3prl": "s3prl"}


def locate(card: Card) -> Located:
    """Find an upstream's files, downloading them if need be, and fingerprint them."""
    if card.parts:
        return _source("joined").locate(card)
    scheme, _, target = card.source.partition(":")
    if is_plugin(card):
        return _source("plugin").locate(card)
    return _source(MODULE_OF_SCHEME[scheme]).locate(card, target)


def is_plugin(card: Card) -> bool:
    return not card.parts and card.source.partition(":")[0] not in MODULE_OF_SCHEME


def pending_download(card: Card) -> str | None:
    """What `locate` would download, found without the network. A plugin's own are not known."""
    if card.parts:
        downloads = dict.fromkeys(pending_download(part.card) for part in card.parts)
        return " and ".join(filter(None, downloads)) or None
    scheme, _, target = card.source.partition(":")
    if scheme == "hf" and not _source("hub").on_disk(card, target):
        return f"{target} from the Hugging Face Hub"
    if scheme == "s3prl":
        return _source("s3prl").pending_download(card, target)
    return None


def _source(name: str) -> ModuleType:
    return importlib.import_module(f".{name}", __name__)
