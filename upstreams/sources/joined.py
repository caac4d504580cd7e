"""`A@6+B`: one state of each of several upstreams, side by side."""

from collections.abc import Callable
from dataclasses import replace
from itertools import chain, repeat
from typing import TYPE_CHECKING, Any

from .. import sources
from ..card import Card
from .located import Located, fingerprint

if TYPE_CHECKING:
    from torch import nn

_NO_REVISION = "none"


def locate(card: Card) -> Located:
    """The revision is the parts' own, joined by +, so that a saved run can pin them all."""
    pins = chain(card.revision.split("+") if card.revision else [], repeat(_NO_REVISION))
    found = [
        sources.locate(part.card if pin == _NO_REVISION else replace(part.card, revision=pin))
        for part, pin in zip(card.parts, pins, strict=False)
    ]
    chosen = [(one.fingerprint, part.state) for one, part in zip(found, card.parts, strict=True)]

    def build(load: Callable[[Located], Any]) -> "nn.Module":
        from ..joined import Joined

        distinct = {one.fingerprint: one for one in found}
        loaded = {key: load(one) for key, one in distinct.items()}
        return Joined([(loaded[key], state) for key, state in chosen])

    revisions = [one.revision for one in found]
    revision = "+".join(one or _NO_REVISION for one in revisions) if any(revisions) else None
    return Located(card, fingerprint(chosen), build, revision)
