"""What a head can do and what it needs. A built-in head's spec is known without importing it."""

import inspect
import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ... import UserError
from .options import option_defaults, parse_options

if TYPE_CHECKING:
    from ...upstreams.contract import Stream

OBJECTIVES = {
    "classification": ".objectives.classification:Classification",
    "ctc": ".objectives.ctc:Ctc",
}
_RUNNER, _NETWORK_RUNNER = ".systems.runner:Runner", ".systems.network_runner:NetworkRunner"
_ATTRIBUTES = ("is_network", "lr", "pools_first", "pools_deviations", "all_states")
_ATTRIBUTES += ("needs_tokens", "uses_upstream")


@dataclass(frozen=True)
class HeadSpec:
    name: str
    source: str
    """A plugin's `file.py:Class`, or with a leading dot a class of `lidbench.bench`."""
    kind: str = "trained"
    """`trained` by gradient, `fitted` by its own `fit(train, dev)`, or that of a whole `System`."""
    is_network: bool = True
    """It is a module on an upstream's states, and not a whole `System`."""
    lr: float = 1e-3
    objective: str = "classification"
    """A name in `OBJECTIVES`. A class may give an `Objective` of its own instead."""
    pools_first: bool = False
    """Its output depends only on each clip's mean frame, so pooled features can feed it."""
    pools_deviations: bool = False
    """It pools first, but needs each clip's standard deviation over time as well."""
    stacks: bool = False
    """It is the linear probe, many of which train as one `training.stack.Stack`."""
    all_states: bool = False
    """It takes `(states, frames, width)` for each clip, in place of their weighted sum."""
    takes_classifier: bool = False
    """It can be given the checkpoint's `own_classifier`, whose states follow its `num_states`."""
    is_heavy: bool = False
    """Though fitted, it has products that are worth autocast, like a trained head on frames."""
    embeds: bool = False
    """It has `embed(clips)`, on which a back-end can be fitted."""
    exports: bool = True
    """False if it is known that its forward cannot be traced at any length."""
    needs_tokens: bool = False
    """Its frames must be posteriors or discrete units."""
    uses_upstream: bool = True
    needs_train: bool = True
    """False if it learns nothing from the corpus, which may then hold test clips alone."""
    runner: str | None = None
    """A whole system's own `FeedRunner`, if it takes an upstream's output as a network does."""
    writes_tokens: bool = False
    alters_input: bool = False
    """These two repeat attributes of its `Objective`, so that a config needs no torch."""
    probe_options: dict[str, str] = field(default_factory=dict)
    """They let a built-in head run quickly on the noise from which its signature is taken."""
    fingerprint: str | None = None
    """Of a plugin's code."""
    fault: str | None = None
    """Why a plugin could not be imported."""

    @property
    def is_plugin(self) -> bool:
        return not self.source.startswith(".")

    @property
    def is_fed(self) -> bool:
        """Whether a feed serves it. Cells with one `runner` can then share a loaded upstream."""
        return self.is_network or bool(self.runner)

    def load(self) -> Any:
        return _load(self.source)[0]

    def load_objective(self) -> Any:
        return _objective(getattr(self.load(), "objective", self.objective))

    def load_runner(self) -> Any:
        return _load(self.runner or (_NETWORK_RUNNER if self.is_network else _RUNNER))[0]

    def build(
        self,
        streams: Sequence["Stream"],
        num_classes: int,
        options: dict[str, str],
        num_states: int = 1,
        **more: Any,
    ) -> Any:
        """A head that takes `streams`, `num_states` or any of `more` is given them."""
        head_class, offered = self.load(), {"streams": streams, "num_states": num_states, **more}
        taken = offered.keys() & inspect.signature(head_class).parameters
        arguments = parse_options(head_class, options) | {name: offered[name] for name in taken}
        return head_class(sum(stream.width for stream in streams), num_classes, **arguments)

    def option_defaults(self) -> dict[str, Any]:
        return {} if self.fault else option_defaults(self.load())

    def check(self, options: dict[str, str]) -> None:
        """Refuse a broken plugin or wrong options before any work is done."""
        if self.fault:
            raise UserError(self.fault)
        if options:
            from ...upstreams.contract import Stream
            from ...upstreams.seeding import seeded

            parse_options(self.load(), options)
            if self.is_network and not self.is_plugin:  # these check their values when built
                with seeded(0):
                    self.build([Stream(8, blank=0)], 2, options)


def spec_of_class(name: str, source: str) -> HeadSpec:
    head, fingerprint = _load(source)
    objective = _objective(getattr(head, "objective", "classification"))
    is_system = not getattr(head, "is_network", True)
    return HeadSpec(
        name,
        source,
        head.kind if is_system else "fitted" if hasattr(head, "fit") else "trained",
        embeds=not (is_system or objective.writes_tokens),  # `embed` is looked for once it is built
        writes_tokens=objective.writes_tokens,
        alters_input=objective.alters_input,
        fingerprint=fingerprint,
        **{key: getattr(head, key) for key in _ATTRIBUTES if hasattr(head, key)},
    )


def _objective(objective: Any) -> Any:
    if not isinstance(objective, str):
        return objective
    if objective not in OBJECTIVES:
        raise UserError.unknown("objective", objective, OBJECTIVES)
    return _load(OBJECTIVES[objective])[0]


def _load(source: str) -> tuple[Any, str | None]:
    if source.startswith("."):
        return pkgutil.resolve_name(f"lidbench.bench{source}"), None
    from ...upstreams.sources.plugin import import_plugin

    return import_plugin(source, Path.cwd())
