"""Settings as users give them (a YAML file, `key=value`, keywords), flattened to dotted keys."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from .. import UserError
from ..leaderboard.layout import RESULT_FILE
from ..tasks.files import read_text

Settings = dict[str, Any]
"""Values are text, None or lists; `resolve` gives them their types."""

_PACKAGED = Path(__file__).with_name("configs")


def gather(arguments: Sequence[str | Path | Mapping], keywords: Mapping[str, Any]) -> Settings:
    """Merge files first, then the other arguments in order, so that typed values win."""
    from_files: Settings = {}
    typed: Settings = {}
    for argument in (*arguments, keywords):
        if isinstance(argument, Mapping):
            typed |= flatten(argument)
        elif isinstance(argument, str) and "=" in argument and not Path(argument).is_file():
            key, _, value = argument.partition("=")
            typed |= flatten({key: value})
        else:
            from_files |= _read(str(argument))
    return from_files | typed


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


def packaged_configs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_PACKAGED.glob("*.yaml"))}


def _read(name: str) -> Settings:
    path, packaged = Path(name).expanduser(), packaged_configs()
    if not path.is_file():
        if name.removesuffix(".yaml") not in packaged:
            raise UserError(
                f"'{name}' is not key=value, a YAML file or a packaged config "
                f"({', '.join(packaged)})."
            )
        path = packaged[name.removesuffix(".yaml")]
    try:
        # The base loader leaves every value as text, so `no` and `1e-3` mean what they say.
        document = yaml.load(read_text(path), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(document, dict):
        raise UserError(f"{path} holds no settings. Write lines such as 'upstream: fbank'.")
    # A run's own config finds that run again, wherever its folder now lies.
    beside = (
        {"out": str(path.absolute().parents[1])} if path.with_name(RESULT_FILE).exists() else {}
    )
    return beside | flatten(document)
