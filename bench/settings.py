"""Settings as users give them (a YAML file, `key=value`, keywords), flattened to dotted keys."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from .. import UserError
from ..leaderboard.layout import CONFIG_FILE, RESULT_FILE
from ..tasks.files import read_text

Settings = dict[str, Any]
"""Values are text, None or lists; `resolve` gives them their types."""

UNRECORDED_KEYS = ("slurm", "wandb", "launcher", "workers")
"""In no file of a run: run folders get shared, and a cluster's set-up may well hold tokens."""
LOCAL_KEYS = ("out", "cache", "device", "devices")
"""Not in a run's config.yaml: whoever repeats it does so in their own folders and hardware."""

_PACKAGED = Path(__file__).with_name("configs")


def gather(
    arguments: Sequence[str | Path | Mapping], keywords: Mapping[str, Any], trust: bool = False
) -> Settings:
    """Merge files first, then the other arguments in order, so that typed values win.

    A run folder's config may be anyone's: unless `trust`, it names no code that is new here.
    """
    paths: list[Path] = []
    typed: Settings = {}
    for argument in (*arguments, keywords):
        if isinstance(argument, Mapping):
            typed |= flatten(argument)
        elif isinstance(argument, str) and "=" in argument and not Path(argument).is_file():
            key, _, value = argument.partition("=")
            typed |= flatten({key: value})
        else:
            paths.append(_find(str(argument)))
    from_files: Settings = {}
    for path in paths:
        is_of_run = path.name == CONFIG_FILE and path.with_name(RESULT_FILE).exists()
        from_files |= _read_of_run(path, typed, trust) if is_of_run else _read(path)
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


def _find(name: str) -> Path:
    path, packaged = Path(name).expanduser(), packaged_configs()
    if path.is_file():
        return path
    if name.removesuffix(".yaml") not in packaged:
        raise UserError(
            f"'{name}' is not key=value, a YAML file or a packaged config ({', '.join(packaged)})."
        )
    return packaged[name.removesuffix(".yaml")]


def _read(path: Path) -> Settings:
    try:
        # The base loader leaves every value as text, so `no` and `1e-3` mean what they say.
        document = yaml.load(read_text(path), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(document, dict):
        raise UserError(f"{path} holds no settings. Write lines such as 'upstream: fbank'.")
    return flatten(document)


def _read_of_run(path: Path, typed: Settings, trust: bool) -> Settings:
    from .resolution import stored_settings
    from .runs.trust import check_trusted

    settings = stored_settings(_read(path), path)
    if not trust:
        in_force = {key: value for key, value in settings.items() if key not in typed}
        for key in in_force:
            if key.partition(".")[0] in (*UNRECORDED_KEYS, *LOCAL_KEYS):
                raise UserError(
                    f"{path} sets {key}, which lidbench leaves to whoever repeats a run. "
                    "Delete that line, or read the file and repeat the command with --trust."
                )
        check_trusted(in_force)
    # A run's own config finds that run again, wherever its folder now lies.
    return {"out": str(path.parent.resolve().parent)} | settings
