"""How many planted copies the audit finds, and what it adds to `data check`.

python benchmarks/leaks.py MANIFEST [--copies 100] [--factor 10] [--work FOLDER]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np
import polars as pl
import soxr

from lidbench.tasks import audio
from lidbench.tasks.audio.index import index_audio
from lidbench.tasks.manifest.reader import read_manifest
from lidbench.tasks.protocol.leaks import find_leaks

# The suffix, codec, rate, kbit/s and gain of each kind of copy.
KINDS = {
    "WAV": ("wav", "pcm_s16le", 16_000, 0, 1),
    "8 kHz": ("wav", "pcm_s16le", 8000, 0, 1),
    "44.1 kHz": ("wav", "pcm_s16le", 44_100, 0, 1),
    "12 dB quieter": ("wav", "pcm_s16le", 16_000, 0, 0.25),
    "MP3 64": ("mp3", "libmp3lame", 44_100, 64, 1),
    "Opus 16": ("opus", "libopus", 48_000, 16, 1),
    "all at once": ("opus", "libopus", 8000, 16, 0.25),
}
CHECK = "from lidbench.bench.cli import main; main()"
WITHOUT_AUDIT = """
from lidbench.tasks import audio
from lidbench.tasks.protocol import audit
class Deaf:
    __init__ = add = lambda *_: None
    to_bytes = lambda _: b""
def deaf_info(path):  # also in the processes that decode
    audio.Sketcher = Deaf
    return audio.inspect(path)
audio.info_or_error = deaf_info
audit._check_leaks = lambda *_: {"overlapping_train": {}, "heard_recordings": {}}
audit._check_sound = lambda *_: {}
"""


def encode(
    path: Path, wave: np.ndarray, codec: str, rate: int, kilobits: int, **options: str
) -> None:
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, rate=rate, layout="mono", options=options)
        stream.bit_rate = kilobits * 1000
        samples = soxr.resample(wave, audio.SAMPLE_RATE, rate)[None]
        frame = av.AudioFrame.from_ndarray(samples, format="flt", layout="mono")
        frame.sample_rate = rate
        file.mux([*stream.encode(frame), *stream.encode(None)])


def count_copies(clips: pl.DataFrame, count: int, folder: Path) -> None:
    """Each copy lacks up to 50 ms of its start, so that its frames are not the original's."""
    seen = clips.filter(pl.col("split").is_in(["train", "dev"]))
    generator, rows = np.random.default_rng(1), []
    for kind, (suffix, codec, rate, kilobits, gain) in KINDS.items():
        for row in generator.permutation(len(seen))[:count]:
            path = folder / f"{len(rows)}.{suffix}"
            wave = audio.read(seen["path"][int(row)], int(generator.integers(800)))
            encode(path, gain * wave, codec, rate, kilobits)
            rows.append({"path": str(path), "origin": kind, "split": "planted"})
    planted = pl.concat([clips, pl.DataFrame(rows)], how="diagonal")
    repeats, heard = find_leaks(index_audio(planted, folder / "cache"), folder / "cache")
    for kind in KINDS:
        print(f"{kind}: {len(repeats.filter(origin=kind))} of {min(count, len(seen))} found")
    print(f"Other clips reported: {len(heard.remove(split='planted'))}")


def enlarged(clips: pl.DataFrame, factor: int, folder: Path) -> Path:
    """The corpus at `factor` speeds, 3% apart, each of which the audit hears as other audio."""
    manifest, rows = folder / f"times-{factor}.csv", []
    for number, clip in enumerate([] if manifest.exists() else clips.to_dicts()):
        wave = audio.read(clip["path"])
        for step in range(factor):
            path = folder / f"{number}-{step}.opus"
            faster = soxr.resample(wave, 1.03 ** (step - factor // 2), 1)
            encode(path, faster, "libopus", audio.SAMPLE_RATE, 20, compression_level="0")
            rows.append({"path": str(path), "language": clip["language"], "split": clip["split"]})
    if rows:
        pl.DataFrame(rows).write_csv(manifest)
    return manifest


def time_checks(manifest: Path) -> None:
    for name, prelude in (("without the audit", WITHOUT_AUDIT), ("with it", "")):
        with tempfile.TemporaryDirectory() as home:
            command = [sys.executable, "-c", prelude + CHECK, "data", "check", str(manifest)]
            seconds = []
            for _ in range(4):
                began = time.perf_counter()
                subprocess.run(
                    command,
                    env=os.environ | {"LIDBENCH_HOME": home},
                    check=True,
                    capture_output=True,
                )
                seconds.append(time.perf_counter() - began)
        print(f"{manifest.name} {name}: first {seconds[0]:.1f} s, then {min(seconds[1:]):.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--copies", type=int, default=100, help="of each kind")
    parser.add_argument("--factor", type=int, default=10)
    parser.add_argument("--work", type=Path, help="keeps the enlarged corpus for the next time")
    options = parser.parse_args()
    clips = read_manifest(options.manifest).clips
    with tempfile.TemporaryDirectory() as scratch:
        if options.copies:
            count_copies(clips, options.copies, Path(scratch))
        work = options.work or Path(scratch, "enlarged")
        work.mkdir(parents=True, exist_ok=True)
        time_checks(options.manifest)
        time_checks(enlarged(clips, options.factor, work))


if __name__ == "__main__":
    main()
