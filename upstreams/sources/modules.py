"""Ordinary Python modules: finding them, telling the user's own, and noticing edits."""

import importlib.util
import marshal
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import FunctionType, ModuleType

_PYC_HEADER_BYTES = 16
_NEVER_THE_USERS = {"lidbench", "__main__", "__mp_main__", *sys.stdlib_module_names}
_imported_sources: dict[str, tuple[ModuleSpec | None, bytes | None]] = {}
"""For each module: its spec, which a reload replaces, and the source that it ran."""


def find_specs(name: str, folder: Path | None = None) -> list[ModuleSpec | None]:
    """One spec for each part of a dotted name, without running any. `folder` is searched last."""
    top_level, *children = name.split(".")
    try:
        spec = importlib.util.find_spec(top_level)
    except ValueError:  # made at run time, as `__main__` is
        spec = None
    specs = [spec or PathFinder.find_spec(top_level, [str(folder)] if folder else [])]
    for child in children:
        places = specs[-1] and specs[-1].submodule_search_locations
        specs.append(PathFinder.find_spec(child, list(places or [])))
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


def is_stale(name: str) -> bool:
    """Whether a loaded module ran other code than its file now holds."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if not (spec and isinstance(spec.loader, SourceFileLoader) and Path(spec.origin).is_file()):
        return False
    source = Path(spec.origin).read_bytes()
    if _imported_sources.get(name, [None])[0] is not spec:
        _imported_sources[name] = spec, None if _pyc_differs(spec.loader, source) else source
    if _imported_sources[name][1] == source:
        return False
    # Python would trust it after an edit that kept the file's size and second.
    with suppress(OSError):
        Path(spec.cached).unlink()
    return True


def _pyc_differs(loader: SourceFileLoader, source: bytes) -> bool:
    """The .pyc file is the only record of what an earlier import ran."""
    with suppress(SyntaxError, OSError, EOFError, ValueError):
        if sys.dont_write_bytecode:  # then it may be older than that import
            ran = loader.get_code(loader.name)
        else:
            pyc = Path(importlib.util.cache_from_source(loader.path))
            ran = marshal.loads(pyc.read_bytes()[_PYC_HEADER_BYTES:])
        return ran != loader.source_to_code(source, loader.path)
    return False


def with_their_packages(names: Iterable[str]) -> list[str]:
    """All loaded modules of the top-level packages that these belong to."""
    packages = {name.partition(".")[0] for name in names} - _NEVER_THE_USERS
    return [name for name in list(sys.modules) if name.partition(".")[0] in packages]


def unload(names: Iterable[str]) -> None:
    """Make the next import run these modules again. Half a package would not work."""
    for name in with_their_packages(names):
        del sys.modules[name]
