"""`builtin:NAME`: signal-processing front-ends, which have no weights."""

import pkgutil

from ... import UserError
from ..card import Card
from .located import Located, fingerprint

_CLASSES = {"fbank": "lidbench.upstreams.spectral:Fbank"}


def locate(card: Card, target: str) -> Located:
    if target not in _CLASSES:
        raise UserError.unknown("built-in upstream", target, _CLASSES)
    return Located(
        card,
        fingerprint([target, card.options]),
        lambda: pkgutil.resolve_name(_CLASSES[target])(**card.options),
    )
