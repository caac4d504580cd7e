"""The lyrics tasks: score every song of a corpus, and write the run folder."""

import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, cast

import polars as pl

from ..._utils.memory import watched_memory
from ..._utils.progress import say
from ...leaderboard.record import storage
from ...tasks.audio import SAMPLE_RATE
from ...tasks.definitions import TASKS
from ...tasks.lyrics.songs import read_onsets
from ...tasks.lyrics.text import read_lyrics
from ...tasks.metrics.lyrics import onset_scores, transcript_scores
from ...tasks.protocol.task_data import TaskData
from ..alignment.acoustic import Checkpoint, Clip
from ..alignment.aligner import Aligner
from ..runs.cell import Cell
from ..runs.results import hardware, versions, write_config_and_weights
from ..training.ranks import choose_device


def score_songs(cell: Cell, data: TaskData) -> None:
    config, task = cell.config, TASKS[cell.config.task]
    device = choose_device(config.device)
    aligner = Aligner(config.align, config.upstream, config.precision, device, trust=False)
    score = score_alignment if "words" in task.annotations else score_transcript
    started, rows = time.perf_counter(), []
    for number, song in enumerate(data.clips.iter_rows(named=True), 1):
        say(f"Song {number} of {len(data.clips)}: {song['id']}")
        with watched_memory() as peak_bytes:
            rows.append(score(aligner, song) | {"resident_gb": peak_bytes() / 1e9})
    seconds = round(time.perf_counter() - started, 3)

    own = pl.DataFrame(rows, infer_schema_length=None)
    songs = data.clips.rename({name: f"{name}_" for name in own.columns}, strict=False).hstack(own)
    tables = {split: storage.clip_table(songs.filter(split=split)) for split in data.scored_splits}
    if isinstance(aligner.recogniser, Checkpoint):
        upstream = aligner.recogniser.upstream.facts()
    else:
        upstream = storage.read_result(Path(config.align.run or ""))["upstream"]
    # A transcript cut with the help of the reference must not be ranked with a blind one.
    is_guided = score is score_transcript and config.align.segment is not False
    decision = "lyrics-guided ctc" if is_guided else "ctc"
    result: storage.Result = {
        "format": storage.FORMAT,
        "id": cell.id,
        "run_dir": str(cell.run_dir),
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "config": write_config_and_weights(cell, {}),
        "task": {"name": task.name, "decision": decision, "metrics": task.metrics},
        "upstream": cast(storage.UpstreamFacts, {**upstream, **cell.description}),
        "data": cast(storage.DataFacts, data.facts),
        "training": {
            "feed": "live",
            "best_epoch": 0,
            "dev_loss": 0.0,
            "history": [],
            "layer_weights": {},
            "trained_parameters": 0,
            "head_precision": upstream["precision"],
            "head_fingerprint": cell.head.fingerprint,
        },
        "metrics": {split: _metrics(table, list(task.metrics)) for split, table in tables.items()},
        "cost": {
            "seconds": seconds,
            "extraction_seconds": 0.0,
            "training_seconds": 0.0,
            "scoring_seconds": seconds,
            "upstream_audio_seconds": round(aligner.model.heard_seconds, 3),
        },
        "environment": {"versions": versions(), "hardware": hardware(device)},
    }
    storage.write_run(cell.run_dir, result, tables)


def score_alignment(aligner: Aligner, song: dict[str, Any]) -> dict[str, Any]:
    lyrics, clip = read_lyrics(Path(song["lyrics"])), _clip(song)
    reference = read_onsets(Path(song["words"]), lyrics)
    alignment = aligner.align(clip, lyrics, song["language"])
    if alignment.fits is False:
        say(f"The lyrics of {song['id']} do not seem to be what is sung, but it is scored.")
    offset = clip.start_sample / SAMPLE_RATE
    onsets = [offset + alignment.words[index]["start"] for index in reference.words]
    return onset_scores(reference.seconds, onsets) | {"fits": alignment.fits, "onsets": onsets}


def score_transcript(aligner: Aligner, song: dict[str, Any]) -> dict[str, Any]:
    lyrics = read_lyrics(Path(song["lyrics"]))
    transcript = aligner.transcribe(_clip(song), lyrics, song["language"])
    reference = " ".join(word.text for word in lyrics)
    return transcript_scores(reference, transcript) | {"transcript": transcript}


def _clip(song: dict[str, Any]) -> Clip:
    return Clip(Path(song["path"]), song["start_sample"], song["end_sample"])


def _metrics(table: pl.DataFrame, names: list[str]) -> dict[str, Any]:
    def means(songs: pl.DataFrame) -> dict[str, Any]:
        found: dict[str, Any] = {"n": len(songs)}
        for name in (name for name in names if name in songs.columns):
            weights = songs.get_column(f"{name}_weight", default=pl.ones(len(songs), eager=True))
            found[name] = float((songs[name] * weights).sum()) / float(weights.sum())
        return found

    by_language = {
        name: means(table.filter(language=name)) for name in sorted(set(table["language"]))
    }
    return means(table) | {"peak_memory_gb": table["resident_gb"].max(), "by_language": by_language}
