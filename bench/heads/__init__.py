"""Heads turn mixed states into logits.

A head is a `torch.nn.Module` built as `Head(width, num_classes)`, whose
`forward(clips: list[Tensor]) -> Tensor` maps one `(frames, width)` tensor per clip to
`(clips, num_classes)`. Setting `pools_first = True` promises that its output depends only on each
clip's mean frame, which lets it train from the pooled feed.
"""

import pkgutil
from pathlib import Path
from typing import Any, NamedTuple

from ... import UserError


class HeadKind(NamedTuple):
    name: str
    source: str
    lr: float = 1e-3
    pools_first: bool = False
    fingerprint: str | None = None
    """Of a plugin's code."""

    def load(self) -> Any:
        return pkgutil.resolve_name(self.source) if self.name in HEADS else _import(self.source)[0]


HEADS = {
    kind.name: kind
    for kind in (
        HeadKind("linear", f"{__name__}.linear:Linear", lr=1e-2, pools_first=True),
        HeadKind("xvector", f"{__name__}.xvector:XVector"),
        HeadKind("ecapa", f"{__name__}.ecapa:Ecapa"),
    )
}


def head_kind(name: str) -> HeadKind:
    if name in HEADS:
        return HEADS[name]
    if ":" not in name:
        raise UserError.unknown("head", name, HEADS)
    head_class, fingerprint = _import(name)
    pools_first = getattr(head_class, "pools_first", False)
    return HeadKind(Path(name).name, name, pools_first=pools_first, fingerprint=fingerprint)


def _import(source: str) -> tuple[Any, str]:
    from ...upstreams.sources.plugin import import_plugin

    return import_plugin(source, Path.cwd())
