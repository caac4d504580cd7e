"""Time and peak memory of every command, on the demo corpus and on ten times as much.

python benchmarks/scale.py [--upstream whisper-tiny-trim]
"""

import argparse
import csv
import json
import os
import tempfile
from pathlib import Path

import numpy as np
import soundfile

from lidbench.bench.speed.timing import Process, run_lidbench

DEMO = Path(__file__).parents[1] / "tasks" / "demo"
RATE = 16_000
SONG_SECONDS, LINE = 60, "please enter your number followed by the pound key"


def write_inputs(folder: Path, factor: int) -> None:
    """Each copy has its own speakers and loudness, so that no cache takes it for another."""
    with (DEMO / "manifest.csv").open(encoding="utf-8") as file:
        originals = list(csv.DictReader(file))
    rows, english = [], []
    for number, row in enumerate(originals):
        wave, _ = soundfile.read(DEMO / row["path"], dtype="float32")
        english += [wave] if row["language"] == "eng" else []
        for copy in range(factor):
            path = Path("audio", row["language"], f"{number}-{copy}.flac")
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            soundfile.write(folder / path, wave * (0.9 - copy / 50), RATE)
            rows.append(row | {"path": path, "speaker": f"{row['speaker']}-{copy}"})
    with (folder / "manifest.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    song = np.resize(np.concatenate(english), factor * SONG_SECONDS * RATE)
    soundfile.write(folder / "song.flac", song, RATE)
    (folder / "lyrics.txt").write_text(f"{LINE}\n" * 10 * factor, encoding="utf-8")


def costs(folder: Path, factor: int, upstream: str) -> dict[str, Process]:
    """Each command's finished process."""
    found, environment = {}, os.environ | {"LIDBENCH_HOME": str(folder / "home")}

    def timed(name: str, *arguments: str) -> dict:
        found[name] = run_lidbench(*arguments, "--json", cwd=folder, env=environment)
        return json.loads(found[name].stdout)

    own = "data=manifest.csv", f"upstream={upstream}"
    timed("data prepare", "data", "prepare", "folders", "audio", "--out", "prepared")
    timed("data check", "data", "check", "manifest.csv")
    first = timed("run", "run", *own)["run_dir"]
    timed("run, finished", "run", *own)
    timed("run, x-vector on stored frames", "run", *own, "head=xvector", "train.epochs=1")
    grid = "data=manifest.csv", f"upstream=fbank,{upstream}", "seed=2,3"
    timed("sweep --dry-run", "sweep", *grid, "--dry-run")
    second = timed("sweep, 4 cells", "sweep", *grid)["runs"][0]["run_dir"]
    timed("attribute", "attribute", first)
    timed("compare", "compare", first, second)
    timed("fuse", "fuse", first, second)
    timed("predict", "predict", first, "audio")
    timed("align", "align", "song.flac", "lyrics.txt")
    timed("cache info", "cache", "info")
    timed("cache prune", "cache", "prune")
    rates = ",".join(f"{n}e-4" for n in range(1, 4 * factor + 1))
    many = f"data={DEMO}", "upstream=fbank", f"train.lr={rates}", "out=many"
    timed("sweep, 4 or 40 cells", "sweep", *many)
    timed("status", "status", "many")
    timed("leaderboard", "leaderboard", "many")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--upstream", default="whisper-tiny-trim")
    upstream, by_size = parser.parse_args().upstream, []
    for factor in (1, 10):
        with tempfile.TemporaryDirectory(prefix="lidbench-") as folder:
            write_inputs(Path(folder), factor)
            by_size.append(costs(Path(folder), factor, upstream))
    print("| command | seconds | at 10x | GB | at 10x |\n|---|---|---|---|---|")
    for name, small in by_size[0].items():
        large = by_size[1][name]
        figures = f"{small.seconds:.1f} | {large.seconds:.1f} | "
        figures += f"{small.peak_gb:.2f} | {large.peak_gb:.2f}"
        print(f"| `{name}` | {figures} |")


if __name__ == "__main__":
    main()
