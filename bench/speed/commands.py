"""Commands timed as whole processes: `predict`, and those that should answer at once."""

from statistics import median

import soundfile

from ..._utils.progress import duration, say
from ...tasks.audio import SAMPLE_RATE
from .timing import Row, row, run_lidbench, run_python
from .workload import Workload

_ROUNDS, _PREDICTED_SECONDS = 3, 1200
# Given file names, the pipeline would start FFmpeg for each. This is quicker, and needs none.
_PIPELINE = """
import pathlib, sys, soundfile, transformers
checkpoint, folder, device = sys.argv[1:]
transformers.logging.set_verbosity_error()
classify = transformers.pipeline("audio-classification", checkpoint, device=device, dtype="float32")
paths = sorted(pathlib.Path(folder).iterdir(), key=lambda path: path.stat().st_size)
waves = (soundfile.read(path, dtype="float32")[0] for path in paths)
list(classify(waves, batch_size=1 if device == "cpu" else 8))
"""


def time_predict(work: Workload) -> list[Row]:
    run, folder = work.cold_run("linear"), work.scratch / "audio"
    folder.mkdir(exist_ok=True)
    samples, rows = work.data.windows.num_samples, work.shuffled_rows
    rows = rows[samples[rows].cumsum() <= _PREDICTED_SECONDS * SAMPLE_RATE]
    for number, wave in enumerate(work.waves(rows)):
        soundfile.write(folder / f"{number}.flac", wave.numpy(), SAMPLE_RATE)
    say(f"Timing `predict` and the pipeline on {len(rows)} files.")
    keys = f"device={work.config.device}", f"cache.dir={run.out}"
    ours = run_lidbench("predict", run.result["run_dir"], folder, *keys, "--json").seconds
    theirs = run_python("-c", _PIPELINE, work.checkpoint, folder, work.device).seconds
    method = (
        f"Predict: whole processes on {len(rows)} FLAC files "
        f"({duration(samples[rows].sum() / SAMPLE_RATE)}). The pipeline has the same backbone in "
        "fp32, with an untrained classifier."
    )
    return [row("predict on a folder", ours, "transformers pipeline", theirs, "s", method)]


def time_quick_commands(work: Workload) -> list[Row]:
    run, rows = work.cold_run("linear"), []
    commands = {
        "--help": ["--help"],
        "status": ["status", run.out],
        "upstream list": ["upstream", "list"],
        "a finished run again": run.arguments,
    }
    method = f"Commands: whole processes, median of {_ROUNDS}."
    for job, arguments in commands.items():
        seconds = median(run_lidbench(*arguments).seconds for _ in range(_ROUNDS))
        rows.append(row(job, seconds, None, None, "s", method))
    return rows
