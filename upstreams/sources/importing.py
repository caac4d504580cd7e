"""Importing a plugin as it is on disk now, apart from other plugins."""

import builtins
import importlib
import re
import sys
from collections.abc import Collection
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec, resolve_name, spec_from_file_location
from itertools import accumulate, count, product
from pathlib import Path
from types import ModuleType
from typing import Any

from .located import fingerprint
from .modules import find_specs, is_installed, plugin_folders, user_modules

_imported: dict[tuple[str, Path], tuple[ModuleType, str, dict[Path, bytes]]] = {}
_PRIVATE, _package_numbers = "_lidbench_plugin_", count()
_MODULE_FILES = (".py", "/__init__.py")


def import_current(home: str, folder: Path) -> tuple[ModuleType, str]:
    """The module that `file.py` or a dotted name gives, and the fingerprint of its sources."""
    if (home, folder) in _imported:
        module, code, sources = _imported[home, folder]
        if all(path.is_file() and path.read_bytes() == old for path, old in sources.items()):
            return module, code
        _unload(sources)
    if home.endswith(".py"):
        package = _PrivatePackage((folder / Path(home).expanduser()).resolve())
        _add_to_path(package.folders)
        module, sources = package.load(package.plugin_name), package.sources
        _add_named_neighbours(sources, package.folders)
        others = user_modules(package.other_imports)
    else:
        _add_to_path([str(folder.absolute())])
        module, sources = importlib.import_module(home), {}
        # Its own package counts even if installed, since a reinstall may keep the version.
        others = user_modules([home], own_package=home.partition(".")[0])
    sources |= {path: path.read_bytes() for path in others.values()}
    _imported[home, folder] = module, fingerprint(list(sources.values())), sources
    return _imported[home, folder][:2]


def _add_named_neighbours(sources: dict[Path, bytes], folders: list[str]) -> None:
    """An import inside a function may run only in training, where no signature sees it."""
    files = list(sources)
    for file in files:
        for line in re.findall(r"(?m)^\s*(?:from|import) (.*)", sources[file].decode("latin-1")):
            words = [word for word in re.findall(r"\w+", line) if word != "import"]
            names = [*words, *accumulate(words, "{}/{}".format)] * ("lidbench" not in words)
            for folder, name, end in product([file.parent, *folders], names, _MODULE_FILES):
                if (path := Path(folder, name[:200] + end)) not in sources and path.is_file():
                    sources[path] = path.read_bytes()
                    files.append(path)


def _add_to_path(folders: list[str]) -> None:
    """Pickles and `importlib` find neighbours there, and no longer an earlier plugin's."""
    earlier = [entry for entry in plugin_folders if entry in sys.path]
    usual = [entry for entry in sys.path if entry not in earlier]
    plugin_folders.update(folder for folder in folders if folder not in usual)
    sys.path[:] = dict.fromkeys([*usual, *folders, *earlier])
    importlib.invalidate_caches()
    others = [folder for folder in earlier if folder not in folders]
    taken = [name for name in list(sys.modules) if "." not in name and name != "lidbench"]
    found = (PathFinder.find_spec(n, folders) and PathFinder.find_spec(n, others) for n in taken)
    _unload({Path(spec.origin) for spec in found if spec and spec.origin})


def _unload(files: Collection[Path]) -> None:
    """Make the next import run the packages of these files again."""
    specs = [
        getattr(module, "__dict__", {}).get("__spec__") for module in sys.modules.copy().values()
    ]
    stale = [spec for spec in specs if spec and spec.origin and Path(spec.origin) in files]
    for spec in (spec for spec in stale if spec.cached):
        with suppress(OSError):  # it would outlive an edit of the same size and second
            Path(spec.cached).unlink()
    # An earlier version of a private package may still be running.
    packages = {spec.name.partition(".")[0] for spec in stale if not spec.name.startswith(_PRIVATE)}
    for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
        del sys.modules[name]


class _PrivatePackage:
    """A plugin file and its neighbours, imported under a name of their own.

    Two plugins may each have a `model.py`, and one may be edited while its old version still
    runs. Each file is read once, for both its fingerprint and its code.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._prefix = path, f"{_PRIVATE}{next(_package_numbers)}"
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
