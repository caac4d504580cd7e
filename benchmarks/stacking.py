"""Times a sweep of linear probes on stored features, beside another checkout of lidbench.

    python benchmarks/stacking.py CORPUS --beside FOLDER [KEY=VALUE ...]

FOLDER holds the other checkout under the name `lidbench`. Each side first stores its features.
Then both run each state with three rates and three seeds, taking turns, in fresh processes.

On 2 cores of an AMD EPYC, 117 cells on 3.6 hours take 40 s, against 176 s when each has its own
optimiser. The fitting alone takes 16 s against 156 s. The rest is start-up, scoring and writing the
run folders.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

GRID = {
    "upstream": "wav2vec2-base-960h",
    "layers": "all",
    "train.lr": "0.0003,0.001,0.003",
    "seed": "0,1,2",
}
# Python imports it in the sweep's worker too, where it notes how long the fitting takes.
STOPWATCH = """
import os, sys, time
from importlib.machinery import SourceFileLoader

def exec_module(self, module, load=SourceFileLoader.exec_module):
    load(self, module)
    if module.__name__ == "lidbench.bench.systems.network_runner":
        def fit(runner, systems, untimed=module.NetworkRunner.fit):
            started = time.perf_counter()
            untimed(runner, systems)
            with open(os.environ["FITTING_LOG"], "a") as log:
                print(time.perf_counter() - started, file=log)
        module.NetworkRunner.fit = fit

SourceFileLoader.exec_module = exec_module
"""


def sweep(keys: dict[str, str], checkout: Path, folder: Path) -> tuple[float, float]:
    """The seconds of fitting, dev scoring in each epoch included, and of the whole command."""
    shutil.rmtree(folder / "runs", ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "sitecustomize.py").write_text(STOPWATCH)
    (log := folder / "fitting.log").write_text("")
    variables = {"PYTHONPATH": f"{folder}:{checkout}", "FITTING_LOG": str(log)}
    typed = map("=".join, (keys | {"out": "runs", "cache.dir": "cache"}).items())
    command = [sys.executable, "-m", "lidbench", "sweep", *typed]
    started = time.perf_counter()
    subprocess.run(command, cwd=folder, env=os.environ | variables, check=True, capture_output=True)
    return sum(map(float, log.read_text().split())), time.perf_counter() - started


def scores(folder: Path) -> dict[tuple, np.ndarray]:
    found = {}
    for path in folder.glob("runs/*/result.json"):
        config = json.loads(path.read_text())["config"]
        table = pl.read_parquet(path.parent / "scores" / "test.parquet").select("^logp_.*$")
        found[config["layers"], config["train"]["lr"], config["seed"]] = table.to_numpy()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("keys", nargs="*")
    parser.add_argument("--beside", type=Path, required=True)
    parser.add_argument("--folder", type=Path, help="keeps the features for another time")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_intermixed_args()
    keys = GRID | dict(
        key.split("=", 1) for key in [f"data={options.corpus.resolve()}", *options.keys]
    )
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.folder or Path(scratch)).resolve()
        sides = {folder / "this": Path(scratch), folder / "other": options.beside.resolve()}
        for own, checkout in sides.items():
            sweep(keys | {"layers": "weighted", "seed": "0", "train.epochs": "1"}, checkout, own)
        rounds = [
            [sweep(keys, checkout, own) for own, checkout in sides.items()]
            for _ in range(options.rounds)
        ]
        these, others = map(scores, sides)
    for part, name in enumerate(["fitting", "the command"]):
        this, other = (statistics.median(each[side][part] for each in rounds) for side in (0, 1))
        print(f"{name}: {this:.1f} s beside {other:.1f} s, {other / this:.1f}x")
    same = [(these[cell].argmax(1) == others[cell].argmax(1)).mean() for cell in these]
    print(f"{len(these)} cells; the same answer for {np.mean(same):.2%} of test clips")


if __name__ == "__main__":
    main()
