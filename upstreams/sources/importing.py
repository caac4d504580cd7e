"""Importing a user's code so that what runs is what is on disk, and is nobody else's."""

import builtins
import importlib
import itertools
import marshal
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import cache_from_source, module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from .imports import Dependencies, find_top_level, installed_version

_BYTECODE_HEADER_BYTES = 16
_package_numbers = itertools.count()
_seen: dict[str, tuple[object, str]] = {}
"""For each ordinary module: its spec, which a reload replaces, and its source when first met."""
_added_paths: list[str] = []


class PrivatePackage:
    """A plugin file and its neighbours, imported under a prefix of their own.

    Two plugins may each have a `model.py`, and one may be edited while its old version still
    runs. Each file is read once, for both its fingerprint and its code, and no bytecode is kept.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._prefix = path, f"_lidbench_plugin_{next(_package_numbers)}"
        self._sources: dict[Path, bytes] = {}
        root = next(folder for folder in path.parents if not (folder / "__init__.py").is_file())
        self._folders = list(dict.fromkeys(map(str, [root, path.parent])))
        parts = path.relative_to(root).with_suffix("").parts
        # A dot in a file's name would be taken for a package.
        self._name = ".".join(part.replace(".", "-") for part in parts).removesuffix(".__init__")
        self.builtins = vars(builtins) | {"__import__": self._import}

    def load(self) -> tuple[ModuleType, Dependencies]:
        spec = ModuleSpec(self._prefix, None, is_package=True)
        spec.submodule_search_locations = self._folders
        sys.modules[self._prefix] = module_from_spec(spec)
        sys.meta_path.insert(0, self)
        module = _import_with(f"{self._prefix}.{self._name}", self._folders)
        dependencies = Dependencies(lambda name: self._own(name) or find_top_level(name), self.read)
        dependencies.add_file(self._name, self._path)
        return module, dependencies

    def read(self, path: Path) -> bytes:
        if path not in self._sources:
            self._sources[path] = path.read_bytes()
        return self._sources[path]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        if not name.startswith(f"{self._prefix}."):
            return None
        spec = PathFinder.find_spec(name, path)
        if name == f"{self._prefix}.{self._name}" and self._path.stem != "__init__":
            spec = spec_from_file_location(name, self._path)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _PrivateLoader(name, spec.loader.path, self)
        return spec

    def _own(self, name: str) -> ModuleSpec | None:
        """A neighbour wins over an installed package, as it would for a script."""
        if name == "lidbench" or name in sys.stdlib_module_names:
            return None
        spec = PathFinder.find_spec(name, self._folders)
        # Except for a bare folder such as `wandb/`, and for `whisper.py` importing whisper.
        if spec and spec.origin in (None, str(self._path)):
            other = find_top_level(name)
            return (
                None if other and other.origin != spec.origin and installed_version(other) else spec
            )
        return spec

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        top_level = name.partition(".")[0]
        if level or not self._own(top_level):
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{self._prefix}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{self._prefix}.{top_level}"]


class _PrivateLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, package: PrivatePackage) -> None:
        super().__init__(name, path)
        self._package = package

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self._package.read(Path(self.path)), self.path)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._package.builtins
        super().exec_module(module)


def load_by_name(name: str, folder: Path) -> tuple[ModuleType, Dependencies]:
    """An ordinary import, which also looks in `folder`."""
    module = _import_with(name, [str(folder)])
    dependencies = Dependencies(own_package=name.partition(".")[0])
    dependencies.add([name])
    return module, dependencies


def outdated_files(dependencies: Dependencies) -> list[Path]:
    """The files that were edited after an ordinary import had run them."""
    outdated = []
    for name, path in dependencies.files.items():
        digest, module = dependencies.digests[path], _loaded(name, path)
        if module and not isinstance(module.__loader__, SourceFileLoader):
            continue
        spec, first_digest = _seen.get(name, (None, None))
        if not module or module.__spec__ is not spec:
            first_digest = "" if _drop_stale_bytecode(name, path) else digest
            if module:
                _seen[name] = module.__spec__, first_digest
        if module and first_digest != digest:
            outdated.append(path)
    return outdated


def forget(dependencies: Dependencies) -> None:
    """Make the next import run these files again."""
    for name, path in dependencies.files.items():
        if path.suffix == ".py" and _loaded(name, path):
            del sys.modules[name]
            package, _, child = name.rpartition(".")
            with suppress(KeyError):
                del vars(sys.modules[package])[child]
            with suppress(OSError):
                Path(cache_from_source(str(path))).unlink()


def _loaded(name: str, path: Path) -> ModuleType | None:
    module = sys.modules.get(name)
    return module if getattr(module, "__file__", None) == str(path) else None


def _drop_stale_bytecode(name: str, path: Path) -> bool:
    """Whether the last import ran other code than the file now holds.

    That is so after any later edit, and also after an earlier one of the same size within the
    same second, because Python then trusts its bytecode.
    """
    bytecode, loader = Path(cache_from_source(str(path))), SourceFileLoader(name, str(path))
    with suppress(SyntaxError, OSError, EOFError, ValueError):
        if sys.dont_write_bytecode:  # then it may be older than the last import
            ran = loader.get_code(name)
        else:
            ran = marshal.loads(bytecode.read_bytes()[_BYTECODE_HEADER_BYTES:])
        if ran != loader.source_to_code(path.read_bytes(), str(path)):
            bytecode.unlink()
            return True
    return False


def _import_with(name: str, folders: list[str]) -> ModuleType:
    """Import with `folders` on the path, ahead of whatever other plugins have put there."""
    for loaded_name, module in list(sys.modules.items()) if _added_paths else []:
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if file and _import_root(loaded_name, file) in _added_paths:
            del sys.modules[loaded_name]
    own_paths = [entry for entry in sys.path if entry not in _added_paths]
    others = [entry for entry in sys.path if entry in _added_paths]
    sys.path[:] = dict.fromkeys([*own_paths, *folders, *others])
    importlib.invalidate_caches()
    try:
        return importlib.import_module(name)
    finally:
        known = {*_added_paths, *(str(Path(entry).absolute()) for entry in own_paths)}
        _added_paths.extend(entry for entry in sys.path if str(Path(entry).absolute()) not in known)


def _import_root(name: str, file: str) -> str | None:
    """The entry of `sys.path` through which a Python file was found."""
    stem = file.removesuffix(".py").removesuffix("/__init__")
    tail = "/" + name.replace(".", "/")
    return stem.removesuffix(tail) if stem.endswith(tail) else None
