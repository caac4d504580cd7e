"""`predict` on a folder, beside transformers' audio-classification pipeline."""

import soundfile

from ..._utils.progress import duration, say
from ...tasks.audio import SAMPLE_RATE
from ...tasks.protocol.sampling import shuffled
from .subject import Subject
from .timing import Row, lidbench, python, row, seconds_of

_FOLDER_SECONDS = 1200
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


def time_prediction(subject: Subject) -> list[Row]:
    run, folder = subject.cold_run("linear"), subject.scratch / "audio"
    folder.mkdir(exist_ok=True)
    samples, rows = subject.data.windows.num_samples, shuffled(len(subject.data.windows), 0, 0)
    rows = rows[samples[rows].cumsum() <= _FOLDER_SECONDS * SAMPLE_RATE]
    for number, wave in enumerate(subject.waves(rows)):
        soundfile.write(folder / f"{number}.flac", wave.numpy(), SAMPLE_RATE)
    say(f"Timing `predict` and the pipeline on {len(rows)} files.")
    keys = f"device={subject.config.device}", f"cache.dir={run.config.cache_dir}"
    ours = seconds_of(lambda: lidbench("predict", run.folder, folder, *keys, "--json"))
    theirs = seconds_of(lambda: python("-c", _PIPELINE, subject.checkpoint, folder, subject.device))
    method = (
        f"Predict: whole processes on {len(rows)} FLAC files "
        f"({duration(samples[rows].sum() / SAMPLE_RATE)}). The pipeline has the same backbone in "
        "fp32, with an untrained classifier."
    )
    return [row("predict on a folder", ours, "transformers pipeline", theirs, "s", method)]
