"""How a config key is declared. `keys.py` declares them; parsing, identity and help follow."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from enum import Enum
from functools import reduce
from types import UnionType
from typing import Any, NamedTuple, get_args, get_origin

from ... import UserError

_SWITCHES = dict.fromkeys(["true", "yes", "y", "on", "1"], True)
_SWITCHES |= dict.fromkeys(["false", "no", "n", "off", "0"], False)
_PARSERS = {int: int, float: float, bool: lambda text: _SWITCHES[text.lower()]}
_WANTED = {int: "a whole number", float: "a number", bool: "true or false"}
_THE_DEFAULT: Any = object()


class Role(Enum):
    SETTING = "Part of a system's identity. Runs that differ in it are different rows."
    CHOSEN_ON_DEV = "Part of it too, but the leaderboard shows the value with the best dev loss."
    INPUT = "Enters identity in a way of its own: by content, or as a replicate."
    EVALUATION = "Says what a system is scored on, or how it is shown."
    EXECUTION = "Says how a run is executed."
    LOCAL = "The same, and not in config.yaml: whoever repeats a run has their own machine."
    PRIVATE = "The same, and in no file of a run: a cluster's set-up may well hold tokens."

    @property
    def can_be_swept(self) -> bool:
        return self not in (Role.EXECUTION, Role.LOCAL, Role.PRIVATE)


class Condition(NamedTuple):
    text: str
    holds: Callable[[Any], object]
    """Of the `Config`, in which the keys declared so far have their values."""


@dataclass(frozen=True)
class Key:
    meaning: str
    """Markdown, with links into the manual."""
    default: Any = None
    """A value, or a function of the config. The task's defaults come before it."""
    unless: tuple[Condition, Any] | None = None
    """A default that comes even before the task's."""
    shown_default: str = ""
    choices: Sequence[str] = ()
    form: tuple[str, ...] = ()
    """Of further values: how it is shown, and its regular expression."""
    at_least: float = -math.inf
    above: float = -math.inf
    at_most: float = math.inf
    applies: Condition | None = None
    """Elsewhere the key is None, and a value that was given is refused or said: see `unused`."""
    needs: Condition | None = None
    """Elsewhere a value that is not the default is refused."""
    role: Role = Role.SETTING
    neutral: Any = _THE_DEFAULT
    """The value that identity leaves out, so that older runs match. It must never change."""
    normalise: Callable[[Any, Any], Any] = lambda config, value: value
    """Gives one spelling to values that mean the same."""
    name: str = ""
    type: Any = str

    @property
    def label(self) -> str:
        return f"{self.name}.NAME" if self.type is dict else self.name

    def get(self, config: Any) -> Any:
        return reduce(getattr, self.name.split("."), config)

    def set(self, config: Any, value: Any) -> None:
        *groups, name = self.name.split(".")
        setattr(reduce(getattr, groups, config), name, value)

    def default_in(self, config: Any, preset: dict[str, Any]) -> Any:
        if self.unless and self.unless[0].holds(config):
            return self.unless[1]
        default = preset.get(self.name, self.default)
        return default(config) if callable(default) else default

    def is_neutral(self, config: Any, value: Any) -> bool:
        neutral = self.default_in(config, {}) if self.neutral is _THE_DEFAULT else self.neutral
        return value is None or (neutral is not None and value == self.normalise(config, neutral))

    def parse(self, text: Any) -> Any:
        """From what was typed, in any letter case, to a checked value."""
        if self.type is list:
            if not all(isinstance(line, str) for line in text):
                raise UserError(f"{self.name} takes lines of text. Put each line in quotes.")
            return [text] if isinstance(text, str) else list(map(str, text))
        is_free_text = not self.choices and self.type not in _PARSERS
        if not isinstance(text, str) or ("," in text and ":" not in text and not is_free_text):
            raise UserError(
                f"{self.name}={text} is a list. Use `lidbench sweep` to try several values."
            )
        if self.type in _PARSERS:
            return self._parse_number(text)
        if text.lower() in self.choices:
            return text.lower()
        if is_free_text or (self.form and re.fullmatch(self.form[1], text, re.IGNORECASE)):
            return text
        raise UserError.unknown(self.name, text, [*self.choices, *self.form[:1]])

    def _parse_number(self, text: str) -> float:
        try:
            value = _PARSERS[self.type](text)
        except (ValueError, KeyError):
            raise UserError(f"{self.name}={text} is not valid. Give {self.allowed}.") from None
        if not (self.at_least <= value <= self.at_most and self.above < value < math.inf):
            raise UserError(f"{self.name}={text} is out of range. Give {self.allowed}.")
        return value

    @property
    def allowed(self) -> str:
        bounds = {"above": self.above, "at least": self.at_least, "at most": self.at_most}
        limits = " and ".join(f"{word} {n:,}" for word, n in bounds.items() if math.isfinite(n))
        return ", ".join(filter(None, [_WANTED.get(self.type), limits]))


def key(meaning: str, default: Any = None, **declaration: Any) -> Any:
    """A dataclass field with its `Key`. Its annotation gives the type."""
    metadata = {"key": Key(meaning, default, **declaration)}
    return field(default=None if callable(default) else default, metadata=metadata)


def keys_of(group: Any, prefix: str = "") -> Iterator[Key]:
    for each in fields(group):
        kind = get_args(each.type)[0] if isinstance(each.type, UnionType) else each.type
        if is_dataclass(kind):
            yield from keys_of(kind, f"{each.name}.")
        else:
            declared = each.metadata["key"]
            yield replace(declared, name=prefix + each.name, type=get_origin(kind) or kind)
