"""From a command's arguments (YAML files, `key=value`, mappings, keywords) to its settings."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from ... import UserError
from ..._utils.files import read_text
from ...leaderboard.record.layout import CONFIG_FILE, RESULT_FILE
from .settings import Settings, flatten

_PACKAGED = Path(__file__).with_name("presets")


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
    from .resolution import check_keys, stored_settings
    from .schema import Role
    from .trust import check_trusted

    settings = stored_settings(_read(path), path)
    if not trust:
        in_force = {key: value for key, value in settings.items() if key not in typed}
        for name, key in check_keys(in_force).items():
            if key.role in (Role.LOCAL, Role.PRIVATE):
                raise UserError(
                    f"{path} sets {name}, which lidbench leaves to whoever repeats a run. "
                    "Delete that line, or read the file and repeat the command with --trust."
                )
        check_trusted(in_force)
    # A run's own config finds that run again, wherever its folder now lies.
    return {"out": str(path.parent.resolve().parent)} | settings
