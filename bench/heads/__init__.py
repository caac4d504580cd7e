"""Heads turn mixed states into logits.

A head is a `torch.nn.Module` built as `Head(width, num_classes)`, whose
`forward(clips: list[Tensor]) -> Tensor` maps one `(frames, width)` tensor per clip to
`(clips, num_classes)`. Setting `pools_first = True` promises that its output depends only on each
clip's mean frame, which lets it train from the pooled feed.

A head with a method `fit(train: Batches, dev: Batches)` is fitted by that instead of by gradient,
and keeps what it learns in its state dict. `head_options` are its further keyword arguments. One
that takes `streams` is told which columns of its frames come from which upstream.
"""

import inspect
import math
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ... import UserError
from ..config.keys import Config

if TYPE_CHECKING:
    from torch import Tensor

    from ...upstreams.contract import Stream

Batches = Callable[[], Iterable[tuple[list["Tensor"], "Tensor"]]]
"""Each call is one pass over a split, in the same order: clips' frames, and their classes."""


class HeadKind(NamedTuple):
    name: str
    source: str
    lr: float = 1e-3
    pools_first: bool = False
    is_fitted: bool = False
    """By its own `fit`, not by gradient."""
    fingerprint: str | None = None
    """Of a plugin's code."""

    def build(self, streams: Sequence["Stream"], num_classes: int, options: dict[str, str]) -> Any:
        head_class = self._load()
        arguments = _arguments(head_class, options)
        if "streams" in inspect.signature(head_class).parameters:
            arguments["streams"] = streams
        return head_class(sum(stream.width for stream in streams), num_classes, **arguments)

    def _load(self) -> Any:
        return pkgutil.resolve_name(self.source) if self.name in HEADS else _import(self.source)[0]


HEADS = {
    kind.name: kind
    for kind in (
        HeadKind("linear", f"{__name__}.linear:Linear", lr=1e-2, pools_first=True),
        HeadKind("xvector", f"{__name__}.xvector:XVector"),
        HeadKind("ecapa", f"{__name__}.ecapa:Ecapa"),
        HeadKind("ctc", f"{__name__}.ctc:Ctc"),
        HeadKind("gmm", f"{__name__}.classical.gmm:Gmm", is_fitted=True),
        HeadKind("ivector", f"{__name__}.classical.ivector:IVector", is_fitted=True),
        HeadKind("gsv", f"{__name__}.classical.gsv:Gsv", is_fitted=True),
        HeadKind("prlm", f"{__name__}.classical.prlm:Prlm", is_fitted=True),
    )
}


def head_of(config: Config) -> HeadKind:
    """The config's head, with its options checked."""
    if config.scores_lyrics:
        from .lyrics import models_fingerprint

        return HeadKind("recogniser", "", is_fitted=True, fingerprint=models_fingerprint(config))
    kind = HEADS.get(config.head) or _plugin(config.head)
    if config.head_options:
        from ...upstreams.contract import Stream
        from ...upstreams.seeding import seeded

        _arguments(kind._load(), config.head_options)
        if kind.name in HEADS:  # these check their values when they are built
            with seeded(0):
                kind.build([Stream(8, blank=0)], 2, config.head_options)
    if kind.is_fitted and not (config.frozen and config.devices == 1):
        raise UserError(f"{kind.name} is fitted, not trained. Use tuning=frozen and devices=1.")
    needs_frames = config.pca or config.units or config.augmentation.specaugment
    return kind._replace(pools_first=False) if needs_frames else kind


def option_names(head: str) -> list[str]:
    return list(_defaults((HEADS.get(head) or _plugin(head))._load()))


def _plugin(source: str) -> HeadKind:
    head_class, fingerprint = _import(source)
    return HeadKind(
        Path(source).name,
        source,
        pools_first=getattr(head_class, "pools_first", False),
        is_fitted=hasattr(head_class, "fit"),
        fingerprint=fingerprint,
    )


def _import(source: str) -> tuple[Any, str]:
    from ...upstreams.sources.plugin import import_plugin

    return import_plugin(source, Path.cwd())


def _defaults(head_class: Any) -> dict[str, Any]:
    parameters = list(inspect.signature(head_class).parameters.values())[2:]
    return {p.name: p.default for p in parameters if p.name != "streams"}


def _arguments(head_class: Any, options: dict[str, str]) -> dict[str, Any]:
    """Options are text; each takes the type of its parameter's default."""
    defaults, arguments = _defaults(head_class), {}
    for name, text in options.items():
        if name not in defaults:
            raise UserError.unknown(
                f"option of {head_class.__name__}:", name, defaults or ["(none)"]
            )
        kind = type(defaults[name])
        try:
            arguments[name] = _PARSERS.get(kind, _number_or_text)(text)
        except (ValueError, KeyError):
            raise UserError(
                f"head_options.{name}={text} is not valid. Give a {kind.__name__}."
            ) from None
    return arguments


def _number_or_text(text: str) -> int | float | str:
    for parse in (int, float):
        with suppress(ValueError):
            if math.isfinite(number := parse(text)):  # `nan` is a language
                return number
    return text


_PARSERS: dict[type, Callable[[str], Any]] = {
    int: int,
    float: float,
    str: str,
    bool: lambda text: {"true": True, "false": False}[text.lower()],
}
