"""The language of any audio, by the path that scored the run's test clips."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from .. import UserError
from ..tasks import audio
from ..tasks.index import index_audio
from ..tasks.manifest import COLUMNS
from ..tasks.progress import progress
from ..tasks.windows import Windows
from .features.feeds import LiveFeed
from .resolution import MAX_WINDOW_SECONDS
from .runs.restore import Restored, restore
from .settings import flatten
from .training.scoring import score


def predict(
    run: str | Path,
    audio: str | Path | Sequence[str | Path],
    timeline_seconds: float | None = None,
    trust: bool = False,
    **keys: Any,
) -> list[dict[str, Any]]:
    """`path`, `language` and `probabilities` for each file, and for each audio file in a folder.

    With `timeline_seconds`, each also gets a `timeline` of stretches at most that long.
    """
    if timeline_seconds is not None and not 0.1 <= timeline_seconds <= MAX_WINDOW_SECONDS:
        raise UserError(f"Give the timeline a step of 0.1 to {MAX_WINDOW_SECONDS} seconds.")
    paths = audio_files([audio] if isinstance(audio, str | Path) else audio)
    restored = restore(Path(run), flatten(keys), trust)
    languages = restored.result["data"]["languages"]
    clips = index_files(paths, restored.config.cache_dir)

    windows = Windows.covering(clips, restored.config.window.eval_seconds)
    clip_scores = windows.combine(np.arange(len(windows)), _score(restored, windows))
    predictions = [
        {"path": str(path), **_verdict(scores, languages)}
        for path, scores in zip(paths, clip_scores, strict=True)
    ]
    if timeline_seconds is not None:
        steps = Windows.covering(clips, timeline_seconds)
        for row, scores in enumerate(_score(restored, steps)):
            start, end = steps.start_sample[row], steps.end_sample[row]
            step = {"start": _seconds(start), "end": _seconds(end), **_verdict(scores, languages)}
            predictions[steps.clip[row]].setdefault("timeline", []).append(step)
    return predictions


def audio_files(sources: Sequence[str | Path]) -> list[Path]:
    paths = []
    for source in (Path(source).expanduser() for source in sources):
        if not source.exists():
            raise UserError(f"There is no file or folder {source}. Check the path.")
        found = [source]
        if source.is_dir():
            # Hidden files include the `._song.wav` companions that macOS leaves on other disks.
            visible = (path for path in source.rglob("[!.]*") if path.is_file())
            found = sorted(path for path in visible if path.suffix.lower() in audio.SUFFIXES)
        if not found:
            raise UserError(f"{source} holds no audio files. Name the files, or another folder.")
        paths += found
    if not paths:
        raise UserError("No audio was given. Name files or folders.")
    return paths


def index_files(paths: list[Path], cache_dir: Path) -> pl.DataFrame:
    names = [str(path) for path in paths]
    clips = pl.DataFrame({"id": names, "path": [str(path.absolute()) for path in paths]})
    empty = {name: pl.lit(None, pl.Float64) for name in COLUMNS if name not in clips.columns}
    return index_audio(clips.with_columns(origin="id", **empty), cache_dir)


def _score(restored: Restored, windows: Windows) -> np.ndarray:
    system = restored.learner.system
    feed = LiveFeed(windows, system.indices, restored.upstream)
    with progress("Predicting", len(windows)) as advance:
        return score(feed, [system], np.arange(len(windows)), advance)[0].log_probabilities


def _verdict(log_probabilities: np.ndarray, languages: list[str]) -> dict[str, Any]:
    order = np.argsort(-log_probabilities, kind="stable")
    probabilities = {languages[i]: float(np.exp(log_probabilities[i])) for i in order}
    return {"language": languages[order[0]], "probabilities": probabilities}


def _seconds(sample: int) -> float:
    return round(int(sample) / audio.SAMPLE_RATE, 3)
