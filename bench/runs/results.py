"""Writing a trained cell's run folder."""

import platform
from dataclasses import asdict
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from typing import Any, cast

import numpy as np
import torch
import yaml
from safetensors.torch import save_file

from ... import __version__
from ...leaderboard import record
from ...tasks.definitions import TASKS
from ...tasks.files import atomic
from ...tasks.protocol import TaskData
from ..errors import RunError
from ..features.feeds import Feed
from ..training.learner import Learner
from .cell import Cell
from .variants import variant

_LIBRARIES = ("torch", "transformers", "lightning", "numpy", "soundfile", "soxr", "av")
# Run folders get shared, and a cluster's set-up commands may well hold tokens.
_UNRECORDED_KEYS = ("slurm", "wandb", "launcher", "workers")
# Whoever repeats a run from its config.yaml does so in their own folders and on their own hardware.
_LOCAL_KEYS = ("out", "cache", "device", "devices")


def write_results(
    cell: Cell,
    learner: Learner,
    feed: Feed,
    data: TaskData,
    rows: np.ndarray,
    log_probabilities: np.ndarray,
    scoring_seconds: float,
    upstream_audio_seconds: float,
) -> None:
    """`log_probabilities` are those of the windows `rows`."""
    clip_scores = data.windows.combine(rows, log_probabilities)
    clip_rows = np.unique(data.windows.clip[rows])
    clips, labels = data.clips[clip_rows], data.labels[clip_rows]
    if len(faulty := np.flatnonzero(~np.isfinite(clip_scores.sum(axis=1)))):
        raise RunError(f"The head gave no finite score for '{clips['id'][int(faulty[0])]}'.")
    in_dev = (clips["split"] == "dev").to_numpy() & (labels >= 0)
    dev_loss = float(-clip_scores[in_dev, labels[in_dev]].mean())
    scores = {}
    for split in data.scored_splits:
        own = (clips["split"] == split).to_numpy()
        scores[split] = record.score_table(clips.filter(own), clip_scores[own], data.languages)

    config = write_config_and_weights(cell, learner.best_weights)
    upstream = feed.upstream.facts() | cell.description
    upstream |= {"variant": variant(cell, feed.upstream), "candidates": cell.candidates_fingerprint}
    task, progress = TASKS[cell.config.task], learner.progress
    result: record.Result = {
        "format": record.FORMAT,
        "id": cell.id,
        "run_dir": str(cell.run_dir),
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "config": config,
        "task": {"name": task.name, "decision": task.decision, "metrics": task.metrics},
        "upstream": cast(record.UpstreamFacts, upstream),
        "data": cast(record.DataFacts, data.facts),
        "training": _training_facts(cell, learner, feed, dev_loss),
        "metrics": {
            split: record.summarise(table, data.languages) for split, table in scores.items()
        },
        "cost": {
            "seconds": round(feed.extraction_seconds + progress.seconds + scoring_seconds, 3),
            "extraction_seconds": round(feed.extraction_seconds, 3),
            "training_seconds": round(progress.seconds, 3),
            "scoring_seconds": round(scoring_seconds, 3),
            "upstream_audio_seconds": round(upstream_audio_seconds, 3),
        },
        "environment": {"versions": versions(), "hardware": hardware(feed.upstream.device)},
    }
    record.write_run(cell.run_dir, result, scores)


def _training_facts(
    cell: Cell, learner: Learner, feed: Feed, dev_loss: float
) -> record.TrainingFacts:
    system, progress = learner.system, learner.progress
    return {
        "feed": feed.name,
        "best_epoch": progress.best["epoch"] if progress.history else 0,
        "dev_loss": dev_loss,
        "history": progress.history,
        "layer_weights": dict(
            zip(map(str, system.indices), system.layer_weights.tolist(), strict=True)
        ),
        "trained_parameters": learner.num_trained_parameters,
        "head_precision": system.head_precision,
        "head_fingerprint": cell.head.fingerprint,
    }


def write_config_and_weights(cell: Cell, weights: dict[str, torch.Tensor]) -> dict[str, Any]:
    """Returns the config as a result records it."""
    config = {k: v for k, v in asdict(cell.config).items() if k not in _UNRECORDED_KEYS}
    with atomic(cell.run_dir / record.CONFIG_FILE) as scratch:
        portable = {key: value for key, value in config.items() if key not in _LOCAL_KEYS}
        scratch.write_text(yaml.safe_dump(portable, sort_keys=False, allow_unicode=True), "utf-8")
    with atomic(cell.run_dir / record.WEIGHTS_FILE) as scratch:
        save_file(weights, scratch)
        # safetensors writes for its owner alone; a run is read by whoever may read its config.
        scratch.chmod((cell.run_dir / record.CONFIG_FILE).stat().st_mode)
    return config


@cache
def versions() -> dict[str, Any]:
    own = {"lidbench": __version__, "python": platform.python_version()}
    return own | {name: version(name) for name in _LIBRARIES}


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return f"{name}, {torch.get_num_threads()} thread(s)"
