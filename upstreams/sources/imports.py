"""Which of the user's files and which installed packages a piece of code depends on.

Imports are read from the source, so those inside functions count before they have run.
"""

import ast
import importlib.util
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

import xxhash

from ... import __version__

_DYNAMIC_IMPORTS = {"import_module", "__import__", "spec_from_file_location", "run_path"}


def find_top_level(name: str) -> ModuleSpec | None:
    try:
        return importlib.util.find_spec(name)
    except ValueError:  # made at run time, as `__main__` is
        return None


def find_child(parent: ModuleSpec, name: str) -> ModuleSpec | None:
    """A package's module, found without running the package."""
    return PathFinder.find_spec(name, list(parent.submodule_search_locations or []))


def installed_version(spec: ModuleSpec) -> str | None:
    """The version of a package that an installer put in place; None for the user's own code."""
    if spec.name == "lidbench":
        return __version__
    places = [spec.origin] if spec.origin else spec.submodule_search_locations or []
    if not any({"site-packages", "dist-packages"} & set(Path(place).parts) for place in places):
        return None
    try:
        versions = [metadata.version(spec.name)]
    except metadata.PackageNotFoundError:
        versions = sorted(map(metadata.version, _distributions().get(spec.name, [])))
    # CPU and CUDA builds of one release are the same code.
    return " ".join(version.partition("+")[0] for version in versions) or None


_distributions = cache(metadata.packages_distributions)


class Dependencies:
    """Collects everything that the modules added to it import, however indirectly."""

    def __init__(
        self,
        find: Callable[[str], ModuleSpec | None] = find_top_level,
        read: Callable[[Path], bytes] = Path.read_bytes,
        own_package: str | None = None,
    ) -> None:
        """`own_package` counts by its source even if installed: a reinstall keeps the version."""
        self._find, self._read, self._own_package = find, read, own_package
        self.files: dict[str, Path] = {}
        self.digests: dict[Path, str] = {}
        self.versions: dict[str, str] = {}

    def facts(self) -> list[object]:
        """Names and contents, without locations."""
        return [{name: self.digests[path] for name, path in self.files.items()}, self.versions]

    def add(self, names: Iterable[str]) -> None:
        waiting, seen = list(names), set()
        while waiting:
            if (name := waiting.pop()) not in seen:
                seen.add(name)
                for module, spec in self._user_modules(name):
                    waiting += self._add_module(module, spec)

    def add_file(self, name: str, path: Path) -> None:
        """Add a module that no import would find."""
        self.add([*self._add_module(name, ModuleSpec(name, None, origin=str(path))), name])

    def _user_modules(self, name: str) -> Iterator[tuple[str, ModuleSpec]]:
        """The modules that importing `name` runs: its packages, then itself."""
        module, *children = name.split(".")
        if module in ("", "__main__", *self.versions) or module in sys.stdlib_module_names:
            return
        spec = self._find(module)
        if spec and module != self._own_package and (version := installed_version(spec)):
            self.versions[module] = version
            return
        while spec:
            yield module, spec
            if not children:
                return
            child = children.pop(0)
            if child == "*":
                for found in pkgutil.iter_modules(spec.submodule_search_locations or []):
                    yield from self._user_modules(f"{module}.{found.name}")
                return
            module, spec = f"{module}.{child}", find_child(spec, child)

    def _add_module(self, name: str, spec: ModuleSpec) -> list[str]:
        if name in self.files or not spec.origin or not (path := Path(spec.origin)).is_file():
            return []
        source = self._read(path)
        self.files[name], self.digests[path] = path, xxhash.xxh3_64_hexdigest(source)
        if path.suffix != ".py":
            return []
        package = name.split(".")[: None if path.name == "__init__.py" else -1]
        with suppress(SyntaxError, ValueError):  # importing it reports that, if it ever runs
            nodes = ast.walk(ast.parse(source))
            return [found for node in nodes for found in _imported(node, package, path.parent)]
        return []


def _imported(node: ast.AST, package: Sequence[str], folder: Path) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        parts = [*package[: len(package) + 1 - node.level]] if node.level else []
        parts += [node.module] if node.module else []
        return [".".join([*parts, alias.name]) for alias in node.names]
    if not isinstance(node, ast.Call):
        return []
    called = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
    if called not in _DYNAMIC_IMPORTS:
        return []
    # A computed name may be any module beside this one, or in a package that the call spells.
    texts = [getattr(part, "value", None) for part in ast.walk(node)]
    spelled = [text.strip(".") for text in texts if isinstance(text, str)]
    if node.args and isinstance(node.args[0], ast.Constant) and "import" in str(called):
        return [*spelled, *(".".join([*package, name]) for name in spelled)]
    beside = [".".join([*package, path.stem]) for path in folder.glob("*.py")]
    return [*beside, *(f"{name.rpartition('.')[0] or name}.*" for name in spelled)]
