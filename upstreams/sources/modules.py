"""Ordinary Python modules: finding them, and telling the user's own."""

import importlib.util
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import FunctionType, ModuleType

_NEVER_THE_USERS = {"lidbench", "__main__", "__mp_main__", *sys.stdlib_module_names}
plugin_folders: set[str] = set()
"""The entries of `sys.path` that are there for a plugin."""


def find_specs(name: str, folder: Path | None = None) -> list[ModuleSpec | None]:
    """One spec for each part of a dotted name, without running any. `folder` is searched last."""
    top_level, *children = name.split(".")
    places = [entry for entry in sys.path if entry not in plugin_folders]
    spec = PathFinder.find_spec(top_level, [*places, str(folder)] if folder else places)
    with suppress(ValueError):  # made at run time, as `__main__` is
        spec = spec if spec and spec.origin else importlib.util.find_spec(top_level) or spec
    specs = [spec]
    for child in children:
        inside = specs[-1] and specs[-1].submodule_search_locations
        specs.append(PathFinder.find_spec(child, list(inside or [])))
    return specs


def is_installed(spec: ModuleSpec) -> bool:
    places = [spec.origin] if spec.origin else spec.submodule_search_locations or []
    return any({"site-packages", "dist-packages"} & set(Path(place).parts) for place in places)


def user_modules(names: Iterable[str], own_package: str = "") -> dict[str, Path]:
    """The user's files among these loaded modules, their packages and what their globals come from.

    `own_package` counts even if it is installed.
    """
    files, waiting = {}, list(names)
    while waiting:
        name = waiting.pop()
        module, top_level = sys.modules.get(name), name.partition(".")[0]
        # The globals of a lazy module, which is a subclass, depend on who has used it.
        if name in files or top_level in _NEVER_THE_USERS or type(module) is not ModuleType:
            continue
        if not (spec := module.__spec__) or (top_level != own_package and is_installed(spec)):
            continue
        waiting.append(name.rpartition(".")[0])
        if not (spec.origin and Path(spec.origin).is_file()):
            continue
        files[name] = Path(spec.origin)
        for value in vars(module).values():
            if isinstance(value, type | FunctionType):
                waiting.append(str(value.__module__))
            # A package gains a submodule whenever anyone imports it.
            elif isinstance(value, ModuleType) and not value.__name__.startswith(f"{name}."):
                waiting.append(value.__name__)
    return dict(sorted(files.items()))
