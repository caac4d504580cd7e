"""Every command and example in the manual is run, page by page and in order, as a reader would.

The files that they name are stand-ins, Hub checkpoints are tiny, and training is cut short.
"""

import glob
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
import webbrowser
from pathlib import Path
from types import SimpleNamespace

import polars as pl
import pytest
import torch
import typer
import yaml
from helpers import log_probabilities, tone, toy_manifest
from sklearn.metrics import top_k_accuracy_score
from stand_ins import ENCODER, provide, write_text
from tiny_models import save_recogniser, save_tiny

from lidbench import tasks
from lidbench.bench import run, sweep
from lidbench.bench.api import experiments as api
from lidbench.bench.cli import app, main
from lidbench.bench.config.arguments import gather, packaged_configs
from lidbench.bench.config.keys import KEYS
from lidbench.bench.config.manual import with_tables
from lidbench.bench.config.settings import inherited
from lidbench.bench.execution import local
from lidbench.bench.execution.grid import expand_grid
from lidbench.tasks.manifest.reader import read_manifest
from lidbench.upstreams import load, registry
from lidbench.upstreams.sources import hub

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXTENDING = ROOT / "docs" / "extending.md"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
UNFENCED = re.compile(r"`(lidbench\s[^`]*)`|^ {4}((?:lidbench|python|make) .*)$", re.MULTILINE)

# All that is not run as written. Each is still parsed, and other tests cover what is left out.
ONLY_PARSED = {
    "lidbench data fetch": "it downloads FLEURS",
    "lidbench speed": "it times whole runs",
}
LEFT_OUT = {
    " --download": "it asks YouTube",
    " separate=htdemucs": "it downloads Demucs' weights",
}
ONLY_PLANNED = {
    "lidbench sweep ml-superb": "it has 64 cells",
    "launcher: slurm": "it needs a cluster",
}
SLOW_PAGES = ("ml-superb.md", "sweeps.md")
WAVE = torch.from_numpy(tone(300, 1))
SHORTER = {"train.epochs": "1", "train.batches_per_epoch": "4"}
SMALLER = {"head_options.gaussians": "4", "head_options.dimensions": "4"}


def examples_of(page):
    """(kind, text) pairs in the page's order. Absolute paths become relative ones."""
    parts = FENCED.split(re.sub(r"(?<=[ =])/(?=\w)", "", page.read_text(encoding="utf-8")))
    for prose, kind, block in zip(parts[::3], [*parts[1::3], ""], [*parts[2::3], ""], strict=True):
        for mention, indented in UNFENCED.findall(prose):
            yield ("mention", " ".join(mention.split())) if mention else ("sh", indented)
        if kind == "sh":
            yield from ((kind, line) for line in block.replace("\\\n", "").splitlines() if line)
        elif block:
            yield kind, block


def command_named(words):
    command = typer.main.get_command(app)
    while words and hasattr(command, "commands") and not words[0].startswith("-"):
        command, words = command.commands[words[0]], words[1:]
    return command, words


def run_mention(text):
    """In prose a command may lack its arguments, or have `NAME` or `...` in their place."""
    command, words = command_named(shlex.split(text)[1:])
    options = {"--help", *(option for parameter in command.params for option in parameter.opts)}
    assert {word for word in words if word.startswith("--")} <= options
    if text.startswith("lidbench sweep NAME"):
        return  # test_packaged_configs_in_the_manual_resolve has each of them
    if any(not word.startswith("--") for word in words):
        run_shell(text.replace(" NAME", " fbank").replace(" ...", ""))


def run_shell(line):
    match words := shlex.split(re.sub(r"^([A-Z_]+=\S+ )+", "", line), comments=True):
        case []:
            pass
        case ["lidbench", *_]:
            run_lidbench(line, words[1:])
        case ["make", target]:
            assert f"\n{target}:" in (ROOT / "Makefile").read_text(encoding="utf-8")
        case ["pip", "install", *requirements]:
            assert not requirements[0].startswith("lidbench"), "the project is not on PyPI"
            extras = re.findall(r"\[(\w+)\]", line)
            assert set(extras) <= set(PROJECT["optional-dependencies"])
        case ["python", script, *_]:
            compile((ROOT / script).read_bytes(), script, "exec")  # benchmarks need real corpora
        case _:
            pytest.fail("This kind of command is neither run nor accounted for.")


def run_lidbench(line, words):
    command, arguments = command_named(words)
    command.make_context("lidbench", [*arguments])
    if any(text in line for text in ONLY_PARSED):
        return
    provide(line)
    words = [word for word in words if f" {word}" not in LEFT_OUT]
    if any(text in line for text in ONLY_PLANNED) and "--dry-run" not in words:
        words.append("--fetch-only")
    expanded = [found for word in words for found in glob.glob(word) or [word]]  # noqa: PTH207
    with pytest.raises(SystemExit, match=r"^0$"):
        main(expanded)


def run_python(code):
    """A module that an example defines is then used as a head or an upstream."""
    provide(f"{code}\nmy_encoder.py")
    given = {"wave": WAVE, "MyEncoder": runpy.run_path("my_encoder.py")["MyEncoder"]}
    exec(code, given)
    for name in re.findall(r"^class (\w+)", code, re.MULTILINE):
        write_text(Path(f"{name}.py"), code)
        plugin = {"head" if "num_classes" in code else "upstream": f"{name}.py:{name}"}
        assert run(data="manifest.csv", **{"upstream": "fbank"} | plugin)["metrics"]["test"]["n"]


def run_yaml(text):
    provide(text)
    keys = yaml.safe_load(text)
    if "source" in keys:
        write_text(Path("card/my_encoder.py"), ENCODER)
        write_text(Path("card/example.yaml"), text)
        assert load("card/example.yaml")([WAVE])[0].ndim == 3
        return
    write_text(Path("example.yaml"), text)
    needed = {"data": "manifest.csv", "upstream": "fbank"}
    missing = {key: value for key, value in needed.items() if key not in keys}
    fetch_only = any(marker in text for marker in ONLY_PLANNED)
    assert not sweep("example.yaml", fetch_only=fetch_only, **missing).get("failed")


def run_csv(text):
    write_text(Path("example.csv"), text)
    assert len(read_manifest(Path("example.csv")).clips) == len(text.splitlines()) - 1


def run_toml(text):
    assert list(tomllib.loads(text)["project"]["entry-points"]) == [registry.ENTRY_POINT_GROUP]


def run_text(text):
    """Diagrams and output are not run, so they may hold no command."""
    assert not re.search(r"^\W*lidbench ", text, re.MULTILINE)


RUNNERS = {
    "mention": run_mention,
    "sh": run_shell,
    "python": run_python,
    "yaml": run_yaml,
    "csv": run_csv,
    "toml": run_toml,
    "text": run_text,
}


def shortened(*arguments):
    """The settings must be valid as written before any is replaced."""
    settings = gather(*arguments)
    if expand_grid(settings).configs[0][0].task_spec.annotations:
        return settings
    return settings | inherited(SHORTER | {key: SMALLER[key] for key in SMALLER if key in settings})


def in_this_process(function, *_):
    function()
    return 0


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    save_tiny(folder / "whisper", "whisper")
    save_recogniser(folder / "other", num_hidden_layers=12)
    return folder


@pytest.fixture
def reader(checkpoints, monkeypatch):
    def tiny(card, target):
        return checkpoints / ("whisper" if "whisper" in target else "other"), None

    provide("manifest.csv")
    monkeypatch.setattr(hub, "on_disk", tiny)
    monkeypatch.setattr(local, "call_in_workers", in_this_process)
    monkeypatch.setattr(api, "gather", shortened)
    monkeypatch.setattr(tasks, "DEMO_MANIFEST", toy_manifest(Path("demo").absolute()))
    monkeypatch.setitem(sys.modules, "pyopenjtalk", SimpleNamespace(g2p=" ".join))
    monkeypatch.setattr(webbrowser, "open", lambda address: True)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.name in SLOW_PAGES))
        for page in PAGES
        if page != EXTENDING
    ],
)
def test_the_examples_run(page, reader, subtests):
    for kind, text in examples_of(page):
        with subtests.test(text):
            assert kind in RUNNERS, "Name the block's language."
            RUNNERS[kind](text)


def test_the_extending_page_adds_each_part_with_one_file(toy, tmp_path):
    """Its files go into a copy of the package, which its commands then use."""
    package = tmp_path / "copy" / "lidbench"
    for folder in ("_utils", "bench", "leaderboard", "tasks", "upstreams"):
        shutil.copytree(ROOT / folder, package / folder, ignore=shutil.ignore_patterns("demo"))
    for name in ("__init__.py", "__main__.py"):
        shutil.copy(ROOT / name, package)
    shutil.copytree(toy.parent, tmp_path, dirs_exist_ok=True)
    commands = []
    for kind, text in examples_of(EXTENDING):
        if kind == "python":
            name = text.partition("\n")[0].removeprefix("# ")
            if name == "bench/config/training_keys.py":  # its line goes at the end of `Train`
                marker, source = "\n\n@dataclass\nclass Aam", (package / name).read_text()
                text = source.replace(marker, text.partition("    ...\n")[2] + marker)
            write_text(package / name if "/" in name else Path(name), text)
        elif kind == "sh" and text.startswith("lidbench"):
            commands.append([*shlex.split(text)[1:], "--json"])
    script = f"""from lidbench.bench.cli import app
for words in {commands}:
    assert not app(words, standalone_mode=False)
    print("\\0")"""
    environment = os.environ | {"PYTHONPATH": str(package.parent)}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    metric, task, head, objective, system, key, board = map(json.loads, printed.split("\0")[:-1])

    scores = pl.read_parquet(Path(metric["run_dir"], "scores", "test.parquet"))
    expected = top_k_accuracy_score(scores["language"], log_probabilities(metric), k=2)
    assert metric["metrics"]["test"]["top_2_accuracy"] == pytest.approx(expected)
    assert task["task"]["metrics"] == {"top_2_accuracy": "higher", "cavg": "lower"}
    assert task["config"]["window"]["eval_seconds"] == 3
    assert head["metrics"]["test"]["accuracy"] == objective["metrics"]["test"]["accuracy"] == 1
    assert objective["training"]["feed"] == "live"
    assert (system["system"]["kind"], "training" in system) == ("training-free", False)
    assert key["system"]["settings"]["train.label_smoothing"] == 0.1
    assert key["id"] != metric["id"]
    assert {row["metric"] for row in board["rankings"]} == {"accuracy", "top_2_accuracy"}
    assert len(board["rankings"]) == 6


def test_no_exception_outlives_its_example():
    examples = "\n".join(text for page in PAGES for _, text in examples_of(page))
    assert [text for text in ONLY_PARSED | LEFT_OUT | ONLY_PLANNED if text not in examples] == []


@pytest.mark.parametrize("name", packaged_configs())
def test_packaged_configs_in_the_manual_resolve(name):
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert f"`{name}`" in manual or re.search(rf"lidbench (sweep |run )?{name}\b", manual)
    needs = {name: {"upstream": "mhubert-147"} for name in ("ml-superb", "best")}
    needs["slingua-table5"] = {"speech": "speech.csv"}
    assert expand_grid(gather([name], {"data": "corpus.csv"} | needs.get(name, {}))).configs


def test_every_key_is_in_the_manual_the_help_and_the_docstrings(capsys):
    text = (ROOT / "docs" / "configuration.md").read_text(encoding="utf-8")
    assert text == with_tables(text), "Run `make docs`."
    with pytest.raises(SystemExit):
        main(["run", "--help"])
    places = text, capsys.readouterr().out, run.__doc__, sweep.__doc__
    assert [name for name in KEYS for place in places if name not in place] == []


def anchors_of(page):
    prose = FENCED.sub("", page.read_text(encoding="utf-8"))
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    links = [
        (page, (page.parent / target).resolve() if target else page, anchor)
        for page in PAGES
        for target, anchor in re.findall(
            r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
        )
    ]
    assert [
        (page.name, target.name, anchor)
        for page, target, anchor in links
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ] == []
    assert set(PAGES[1:]) <= {target for page, target, _ in links if page == PAGES[0]}
