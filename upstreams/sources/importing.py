"""Importing a plugin as it is on disk now, apart from other plugins."""

import builtins
import importlib
import itertools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec, resolve_name, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from .located import fingerprint
from .modules import find_specs, is_installed, is_stale, unload, user_modules, with_their_packages


class _Imported(NamedTuple):
    module: ModuleType
    fingerprint: str
    sources: dict[Path, bytes]
    imports: set[str]
    """The ordinary modules that it imports. Like `sources`, it grows as its functions run."""


_imported: dict[tuple[str, Path], _Imported] = {}
_package_numbers = itertools.count()
_plugin_paths: list[str] = []
"""The entries of `sys.path` that are there for a plugin."""


def import_current(home: str, folder: Path) -> tuple[ModuleType, str]:
    """The module that `file.py` or a dotted name gives, and the fingerprint of its sources."""
    imported = _imported.pop((home, folder), None)
    if not (imported and _is_current(imported, home)):
        imported = _import(home, folder)
        if not _is_current(imported, home):  # it met a module that was loaded before an edit
            imported = _import(home, folder)
    _imported[home, folder] = imported
    return imported.module, imported.fingerprint


def _is_current(imported: _Imported, home: str) -> bool:
    """Whether no file has changed. If an ordinary module has, this unloads the plugin's."""
    ordinary = with_their_packages(user_modules(imported.imports, _own_package(home)))
    if stale := list(filter(is_stale, ordinary + _from_plugin_paths())):
        unload(stale + ordinary)
    sources = imported.sources.items()
    return not stale and all(path.is_file() and path.read_bytes() == old for path, old in sources)


def _import(home: str, folder: Path) -> _Imported:
    if home.endswith(".py"):
        package = _PrivatePackage((folder / Path(home).expanduser()).resolve())
        with _on_path(package.folders):
            module = package.load(package.plugin_name)
        imports, sources = package.other_imports, package.sources
    else:
        with _on_path([str(folder.absolute())]):
            module = importlib.import_module(home)
        imports, sources = {home}, {}
    ordinary = user_modules(imports, _own_package(home))
    sources.update({path: path.read_bytes() for path in ordinary.values()})
    return _Imported(module, fingerprint(list(sources.values())), sources, imports)


def _own_package(home: str) -> str:
    """It counts by its source even if installed, since a reinstall may keep the version."""
    return "" if home.endswith(".py") else home.partition(".")[0]


class _PrivatePackage:
    """A plugin file and its neighbours, imported under a name of their own.

    Two plugins may each have a `model.py`, and one may be edited while its old version still
    runs. Each file is read once, for both its fingerprint and its code.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._prefix = path, f"_lidbench_plugin_{next(_package_numbers)}"
        self.sources: dict[Path, bytes] = {}
        self.other_imports: set[str] = set()
        root = next(folder for folder in path.parents if not (folder / "__init__.py").is_file())
        self.folders = list(dict.fromkeys(map(str, [root, path.parent])))
        # A dot in a file's name would be taken for a package.
        parts = [part.replace(".", "-") for part in path.relative_to(root).with_suffix("").parts]
        self.plugin_name = ".".join([self._prefix, *parts]).removesuffix(".__init__")
        spec = ModuleSpec(self._prefix, None, is_package=True)
        spec.submodule_search_locations = self.folders
        sys.modules[self._prefix] = module_from_spec(spec)

    def load(self, name: str) -> ModuleType:
        parent_name, _, child = name.rpartition(".")
        parent = self.load(parent_name) if parent_name else None
        if name in sys.modules:  # perhaps through its package, just now
            return sys.modules[name]
        spec = PathFinder.find_spec(name, getattr(parent, "__path__", []))
        if name == self.plugin_name:
            spec = spec_from_file_location(name, self._path)
        if not (spec and isinstance(spec.loader, SourceFileLoader)):
            return importlib.import_module(name)  # a bare folder, compiled code, or an error
        path, module = Path(spec.loader.path), module_from_spec(spec)
        source = self.sources.setdefault(path, path.read_bytes())
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
        sys.modules[name] = module
        try:
            exec(spec.loader.source_to_code(source, str(path)), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
        setattr(parent, child, sys.modules[name])
        return sys.modules[name]

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        """What an import statement calls in the package's files."""
        top_level = name.partition(".")[0]
        if level:
            name = resolve_name("." * level + name, globals["__package__"])
        elif self._is_neighbour(top_level):
            name = f"{self._prefix}.{name}"
        else:
            self.other_imports.update([name, *(f"{name}.{child}" for child in fromlist or ())])
            return builtins.__import__(name, globals, locals, fromlist)
        module = self.load(name)
        for child in getattr(module, "__all__", ()) if fromlist == ("*",) else fromlist or ():
            places = getattr(module, "__path__", [])
            if not hasattr(module, child) and PathFinder.find_spec(child, places):
                self.load(f"{name}.{child}")
        return module if fromlist else self.load(f"{self._prefix}.{top_level}")

    def _is_neighbour(self, name: str) -> bool:
        """A neighbour wins over an installed package, as it would for a script."""
        if name == "lidbench" or name in sys.stdlib_module_names:
            return False
        spec = PathFinder.find_spec(name, self.folders)
        # Except for a bare folder such as `wandb/`, and for `whisper.py` importing whisper.
        if spec and spec.origin in (None, str(self._path)):
            (other,) = find_specs(name)
            return not (other and other.origin != spec.origin and is_installed(other))
        return spec is not None


@contextmanager
def _on_path(folders: list[str]) -> Iterator[None]:
    """Put `folders` on `sys.path` for good, ahead of other plugins' folders and loaded modules.

    Pickles and `importlib.import_module` find a plugin's neighbours there.
    """
    unload(_from_plugin_paths())
    usual = [entry for entry in sys.path if entry not in _plugin_paths]
    sys.path[:] = dict.fromkeys([*usual, *folders, *sys.path])
    importlib.invalidate_caches()
    try:
        yield
    finally:
        known = {*_plugin_paths, *(str(Path(entry).absolute()) for entry in usual)}
        added = [entry for entry in sys.path if str(Path(entry).absolute()) not in known]
        _plugin_paths.extend(added)


def _from_plugin_paths() -> list[str]:
    """The loaded modules that were found through those entries of `sys.path`."""
    names = []
    for name, module in list(sys.modules.items()) if _plugin_paths else []:
        file = str(vars(module).get("__file__")) if isinstance(module, ModuleType) else ""
        stem = file.removesuffix(".py").removesuffix("/__init__")
        root = stem.removesuffix("/" + name.replace(".", "/"))
        if root != stem and root in _plugin_paths:
            names.append(name)
    return names
