"""Settings as users type them, flattened to dotted keys."""

from collections.abc import Mapping, Sequence
from typing import Any

from ... import UserError

Settings = dict[str, Any]
"""Values are text, None or lists; `resolve` gives them their types."""


def only(settings: Settings, known: Sequence[str]) -> Settings:
    """For commands that take just a few of the keys."""
    for key in settings:
        if key not in known:
            raise UserError.unknown("key for this command:", key, known)
    return settings


def flatten(nested: Mapping, prefix: str = "") -> Settings:
    flat: Settings = {}
    for typed_key, value in nested.items():
        key = str(typed_key).strip()
        key = prefix + (key if "test_sets." in prefix + key else key.replace("-", "_")).lower()
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{key}.")
        else:
            flat[key] = _as_text(value)
    return flat


def _as_text(value: Any) -> Any:
    if isinstance(value, Mapping):
        return flatten(value)
    if isinstance(value, list | tuple | range):
        return [_as_text(item) for item in value]
    text = str(value).strip()
    return None if value is None or text in ("", "~", "null") else text
