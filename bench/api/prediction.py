"""The language of any audio, by the path that scored the run's test clips."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from ... import UserError
from ..._utils.progress import progress
from ...leaderboard.ranking.runs import read_checked_result
from ...leaderboard.record import layout
from ...leaderboard.record.schema import MemberFacts
from ...tasks import audio
from ...tasks.audio.index import BAD_AUDIO, index_usable_audio
from ...tasks.manifest.reader import COLUMNS
from ...tasks.protocol.task_data import MAX_WINDOW_SECONDS
from ...tasks.protocol.windows import Windows
from ..config.settings import Settings, flatten
from ..ctc.transcription import transcribe
from ..features.feeds import LiveFeed
from ..runs.restore import Restored, restore
from ..systems.fusion.model import Fuser
from ..training.scoring import score


class _Heard(NamedTuple):
    languages: list[str]
    scores: np.ndarray
    """The log-probabilities of each file, then of each step."""
    steps: list[tuple[int, int, int]]
    """The timeline's stretches: a file's index, a start sample and an end sample."""


def predict(
    run: str | Path,
    audio: str | Path | Sequence[str | Path],
    timeline_seconds: float | None = None,
    trust: bool = False,
    **keys: Any,
) -> list[dict[str, Any]]:
    """`path`, `language` and `probabilities` for each file, and for each audio file in a folder.

    With `timeline_seconds`, each also gets a `timeline` of stretches at most that long.
    A run that writes text adds `text`.
    """
    if timeline_seconds is not None and not 0.1 <= timeline_seconds <= MAX_WINDOW_SECONDS:
        raise UserError(f"Give the timeline a step of 0.1 to {MAX_WINDOW_SECONDS} seconds.")
    paths = audio_files([audio] if isinstance(audio, str | Path) else audio)
    run_dir, overrides = Path(run), flatten(keys)
    result = read_checked_result(run_dir)

    def hear(folder: Path, own_overrides: Settings) -> _Heard:
        return _hear(restore(folder, own_overrides, trust), paths, timeline_seconds)

    if "fusion" in result:
        heard = _hear_fused(run_dir, result["fusion"]["members"], overrides, hear)
    else:
        restored = restore(run_dir, overrides, trust)
        if target := restored.config.target:
            clips = index_files(paths, restored.config.cache_dir)
            return transcribe(restored, target, clips, timeline_seconds)
        heard = _hear(restored, paths, timeline_seconds)
    verdicts = (_verdict(scores, heard.languages) for scores in heard.scores)
    predictions: list[dict[str, Any]] = [{"path": str(path), **next(verdicts)} for path in paths]
    for (clip, start, end), verdict in zip(heard.steps, verdicts, strict=True):
        step = {"start": _seconds(start), "end": _seconds(end), **verdict}
        predictions[clip].setdefault("timeline", []).append(step)
    return predictions


def _hear(restored: Restored, paths: list[Path], timeline_seconds: float | None) -> _Heard:
    languages = restored.result["data"]["languages"]
    clips = index_files(paths, restored.config.cache_dir)
    windows = Windows.covering(clips, restored.config.window.eval_seconds)
    scores = windows.combine(np.arange(len(windows)), _score(restored, windows))
    if timeline_seconds is None:
        return _Heard(languages, scores, [])
    steps = Windows.covering(clips, timeline_seconds)
    spans = list(zip(steps.clip, steps.start_sample, steps.end_sample, strict=True))
    return _Heard(languages, np.vstack([scores, _score(restored, steps)]), spans)


def _hear_fused(
    run_dir: Path,
    members: list[MemberFacts],
    overrides: Settings,
    hear: Callable[[Path, Settings], _Heard],
) -> _Heard:
    """One member is in memory at a time. A key that starts with `members.2.` is for that one."""
    prefixes = [f"members.{number}." for number in range(1, len(members) + 1)]
    shared = {k: v for k, v in overrides.items() if not k.startswith(tuple(prefixes))}
    for key in shared:
        if key.startswith("members.") or (key in ("upstream", "head") and len(members) > 1):
            names = [f"{p}KEY for {m['upstream']}" for p, m in zip(prefixes, members, strict=True)]
            raise UserError.listing(f"{key}= names no member of this fusion", names, "Use one.")
    fuser, heard = Fuser.load(run_dir / layout.WEIGHTS_FILE), []
    for number, (prefix, member) in enumerate(zip(prefixes, members, strict=True), start=1):
        own = {k.removeprefix(prefix): v for k, v in overrides.items() if k.startswith(prefix)}
        try:
            heard.append(hear(layout.member_dir(run_dir, number), shared | own))
        except UserError as error:
            raise UserError(
                f"{error}\nThis came from member {number} ({member['upstream']}); "
                f"a key for it alone is written {prefix}KEY=VALUE."
            ) from error
    scores = [each.scores[:, np.argsort(each.languages)] for each in heard]
    return _Heard(sorted(heard[0].languages), fuser(scores), heard[0].steps)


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
    for path in (path for path in paths if re.search(r"[\ud800-\udfff]", str(path))):
        raise UserError(f"The name {str(path)!a} is not valid UTF-8 text. Rename the file.")
    if not paths:
        raise UserError("No audio was given. Name files or folders.")
    return paths


def index_files(paths: list[Path], cache_dir: Path) -> pl.DataFrame:
    names = [str(path) for path in paths]
    clips = pl.DataFrame({"id": names, "path": [str(path.absolute()) for path in paths]})
    empty = {name: pl.lit(None, pl.Float64) for name in COLUMNS if name not in clips.columns}
    clips, bad = index_usable_audio(clips.with_columns(origin="id", **empty), cache_dir)
    if not bad.is_empty():
        raise UserError.listing(BAD_AUDIO, bad["fault"].to_list(), "Fix them, or leave them out.")
    return clips


def _score(restored: Restored, windows: Windows) -> np.ndarray:
    system = restored.learner.system
    feed = LiveFeed(windows, system.indices, restored.upstream)
    with progress("Predicting", len(windows)) as advance:
        return score(feed, [system], np.arange(len(windows)), advance)[0].outputs


def _verdict(log_probabilities: np.ndarray, languages: list[str]) -> dict[str, Any]:
    order = np.argsort(-log_probabilities, kind="stable")
    probabilities = {languages[i]: float(np.exp(log_probabilities[i])) for i in order}
    return {"language": languages[order[0]], "probabilities": probabilities}


def _seconds(sample: int) -> float:
    return round(int(sample) / audio.SAMPLE_RATE, 3)
