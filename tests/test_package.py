import ast
import re
import shutil
import subprocess
import sys
import zipfile
from dataclasses import asdict
from pathlib import Path

import pytest

from lidbench.bench.config import Config
from lidbench.bench.settings import flatten

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {
    "upstreams": set(),
    "tasks": set(),
    "leaderboard": {"tasks"},
    "bench": {"upstreams", "tasks", "leaderboard"},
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


def test_every_key_is_documented():
    text = (ROOT / "docs" / "configuration.md").read_text(encoding="utf-8")
    assert [key for key in flatten(asdict(Config())) if f"`{key}`" not in text] == []


def test_links_in_the_manual_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [
        page.parent / target
        for page in pages
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    ]
    assert links
    assert [link for link in links if not link.exists()] == []
