"""Where an upstream's code and weights come from. Each kind of source is imported on use."""

import importlib

from ... import UserError
from ..card import Card
from .located import Located

_MODULE_OF_SCHEME = {"hf": "hub", "builtin": "builtin"}


def locate(card: Card) -> Located:
    """Find an upstream's files, downloading them if need be, and fingerprint them."""
    scheme, _, target = card.source.partition(":")
    if scheme not in _MODULE_OF_SCHEME:
        raise UserError.unknown("kind of upstream", scheme, _MODULE_OF_SCHEME)
    return importlib.import_module(f".{_MODULE_OF_SCHEME[scheme]}", __name__).locate(card, target)
