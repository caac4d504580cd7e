import ast
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from graphlib import TopologicalSorter
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {
    "_utils": set(),
    "upstreams": {"_utils"},
    "tasks": {"_utils"},
    "leaderboard": {"_utils", "tasks"},
    "bench": {"_utils", "upstreams", "tasks", "leaderboard"},
}


def test_the_wheel_holds_every_module_and_data_file(tmp_path):
    unwanted = shutil.ignore_patterns("__pycache__")
    source = tmp_path / "source"
    source.mkdir()
    for path in (path for path in ROOT.iterdir() if path.is_file()):
        shutil.copy(path, source)
    for folder in MAY_IMPORT:
        shutil.copytree(ROOT / folder, source / folder, ignore=unwanted)
    expected = {
        f"lidbench/{path.relative_to(source).as_posix()}"
        for folder in MAY_IMPORT
        for path in (source / folder).rglob("*")
        if path.is_file()
    }
    command = [
        sys.executable,
        "-m",
        "build",
        "--wheel",
        "--no-isolation",
        "--outdir",
        tmp_path,
        source,
    ]
    subprocess.run(command, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        held = {name for name in wheel.namelist() if ".dist-info" not in name}
    assert held == expected | {"lidbench/__init__.py", "lidbench/__main__.py"}


def imports_of(path):
    """Dotted names; ours start below the root package."""
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            yield from (".".join(filter(None, [*base, node.module, a.name])) for a in node.names)


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_run_one_way(folder):
    names = [name for path in (ROOT / folder).rglob("*.py") for name in imports_of(path)]
    used = {name.removeprefix("lidbench.").partition(".")[0] for name in names}
    assert (used & set(MAY_IMPORT)) - {folder} == MAY_IMPORT[folder]
    assert ("torch" in used) == (folder in ("upstreams", "bench"))


def layers_of_bench():
    """Each module or folder of bench/, and the layer that the manual gives it."""
    text = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (\d+) \| ([^|]*)", text, re.MULTILINE)
    return {name: int(layer) for layer, names in rows for name in re.findall(r"`(\w+)", names)}


def test_imports_within_bench_never_go_up_a_layer_or_round_in_a_circle():
    layer, bench = layers_of_bench(), ROOT / "bench"
    paths = [path for path in bench.rglob("*.py") if path != bench / "__init__.py"]
    part_of = {path: path.relative_to(bench).with_suffix("").parts[0] for path in paths}
    assert set(layer) == set(part_of.values())
    imports = {
        (part, used, path)
        for path, part in part_of.items()
        for name in imports_of(path)
        for used in re.findall(r"^(?:lidbench\.)?bench\.(\w+)", name)
        if used != part
    }
    assert [(path, used) for part, used, path in imports if layer[used] > layer[part]] == []
    TopologicalSorter({part: {b for a, b, _ in imports if a == part} for part in layer}).prepare()


def test_every_imported_library_is_required_or_in_an_extra_for_users():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = [one for name, one in project["optional-dependencies"].items() if name != "dev"]

    def plain(requirement):
        return re.split(r"[^\w.-]", requirement)[0].lower().replace("_", "-")

    declared = {plain(name) for group in (project["dependencies"], *extras) for name in group}
    paths = [path for folder in MAY_IMPORT for path in (ROOT / folder).rglob("*.py")]
    imported = {name.partition(".")[0] for path in paths for name in imports_of(path)}
    imported -= {*sys.stdlib_module_names, *MAY_IMPORT, "UserError", "__version__"}
    providers = packages_distributions()
    provided_by = {name: set(map(plain, providers.get(name, [name]))) for name in imported}
    assert sorted(name for name in imported if not provided_by[name] & declared) == []
