"""Lists of values, and the rules that pick cells for `exclude` and `fuse`."""

import math
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from ... import UserError, upstreams
from ...upstreams.registry import anchored, expand
from ..config.keys import Config
from ..config.resolution import check_keys
from ..config.schema import Key
from ..config.settings import Settings, flatten

CORPUS_KEYS = ("data", "speech")

Rule = dict[str, list]
"""The values that each key may have."""


def values_of(key: str, value: str | list | None) -> list:
    if isinstance(value, list):
        return value
    if value is None or "," not in value or Path(value).expanduser().exists():
        return [value]
    is_bracketed = value.startswith("[") and value.endswith("]")
    values: list[str] = []
    for item in filter(None, map(str.strip, (value[1:-1] if is_bracketed else value).split(","))):
        # In `hf:org/name:de,fr` the comma separates the data set's configs.
        continues = key in CORPUS_KEYS and values and values[-1].count(":") == 2
        if continues and "/" not in item and not Path(item).exists():
            values[-1] += f",{item}"
        else:
            values.append(item)
    return [None if item == "null" else item for item in values]


def take_rules(settings: Settings, name: str) -> list[Settings]:
    """A list of mappings under `name`, or one given as `name.key=value`."""
    listed = settings.pop(name, None) or []
    keys = [key for key in settings if key.startswith(f"{name}.")]
    single = {key.removeprefix(f"{name}."): settings.pop(key) for key in keys}
    if not isinstance(listed, list) or not all(isinstance(rule, dict) and rule for rule in listed):
        raise UserError(f"'{name}' takes a list of settings, such as '- {{upstream: fbank}}'.")
    return [*listed, single] if single else listed


def take_fusions(settings: Settings) -> list[list[Rule]]:
    """Each entry under `fuse` is a rule or a list of rules, and takes the cells that match any."""
    entries = settings.pop("fuse", None) or []
    nested = (
        [entries]
        if isinstance(entries, str)
        else [e if isinstance(e, list) else [e] for e in entries]
    )
    return [list(map(to_rule, take_rules({"fuse": rules}, "fuse"))) for rules in nested]


def to_rule(settings: Settings) -> Rule:
    return {
        name: [text and _checked(key, text) for text in values_of(name, settings[name])]
        for name, key in check_keys(settings).items()
    }


def _checked(key: Key, text: str) -> str:
    return key.parse(text) if key.choices else text


def matches(rule: Rule, config: Config, typed: Settings) -> bool:
    """Whether every key of the rule lists the cell's value, as typed or by default."""
    values = flatten(asdict(config)) | typed

    def is_listed(key: str, listed: list) -> bool:
        if key == "upstream" and config.upstream:
            sources = expand(*filter(None, listed))
            own = {config.upstream, config.upstream.rpartition("#")[0]}
            named = upstreams.resolve(config.upstream).name in listed
            return named or any(anchored(name).partition("#")[0] in own for name in sources)
        return _comparable(values.get(key)) in map(_comparable, listed)

    return all(is_listed(key, listed) for key, listed in rule.items())


def _comparable(value: object) -> object:
    with suppress(ValueError):
        if math.isfinite(number := float(str(value))):  # `nan` is a language
            return number
    return str(value).lower()
