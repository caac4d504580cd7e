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
from ..._utils.files import atomic
from ...leaderboard.record import layout, storage
from ...leaderboard.record.schema import DataFacts, TaskFacts, TrainingFacts, UpstreamFacts
from ...tasks.definitions import TASKS
from ...tasks.protocol.task_data import TaskData
from ..config.settings import LOCAL_KEYS, UNRECORDED_KEYS
from ..features.feeds import Feed
from ..objectives.classification import objective_of
from ..training.learner import Learner
from .cell import Cell
from .recipe import departures
from .variants import variant

_LIBRARIES = ("torch", "transformers", "lightning", "numpy", "soundfile", "soxr", "av")


def write_results(
    cell: Cell,
    learner: Learner,
    feed: Feed,
    data: TaskData,
    rows: np.ndarray,
    outputs: np.ndarray,
    scoring_seconds: float,
    upstream_audio_seconds: float,
) -> None:
    """`outputs` are the objective's decisions on the windows `rows`."""
    objective, scores = objective_of(data), {}
    for split in data.scored_splits:
        own = np.isin(rows, data.rows(split))
        scores[split] = objective.score_table(rows[own], outputs[own])
    in_dev = np.isin(rows, data.rows("dev"))
    dev_loss = objective.dev_figures(rows[in_dev], outputs[in_dev])["dev_loss"]

    config = write_config_and_weights(cell, learner.best_weights)
    upstream = feed.upstream.facts() | cell.description
    upstream |= {"variant": variant(cell, feed.upstream), "candidates": cell.candidates_fingerprint}
    progress = learner.progress
    result: storage.Result = {
        "format": storage.FORMAT,
        "id": cell.id,
        "run_dir": str(cell.run_dir),
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "config": config,
        "task": _task_facts(cell, data),
        "upstream": cast(UpstreamFacts, upstream),
        "data": cast(DataFacts, data.facts),
        "training": _training_facts(cell, learner, feed, dev_loss),
        "metrics": {split: objective.metrics(table) for split, table in scores.items()},
        "cost": {
            "seconds": round(feed.extraction_seconds + progress.seconds + scoring_seconds, 3),
            "extraction_seconds": round(feed.extraction_seconds, 3),
            "training_seconds": round(progress.seconds, 3),
            "scoring_seconds": round(scoring_seconds, 3),
            "upstream_audio_seconds": round(upstream_audio_seconds, 3),
        },
        "environment": {"versions": versions(), "hardware": hardware(feed.upstream.device)},
    }
    storage.write_run(cell.run_dir, result, scores)


def _task_facts(cell: Cell, data: TaskData) -> TaskFacts:
    task, decision = TASKS[cell.config.task], "ctc" if data.target else "pooled"
    facts: TaskFacts = {"name": task.name, "decision": decision, "metrics": task.metrics}
    if found := departures(cell.config, data.facts.get("is_ml_superb", False)):
        facts["departures"] = found
    return facts


def _training_facts(cell: Cell, learner: Learner, feed: Feed, dev_loss: float) -> TrainingFacts:
    system, progress = learner.system, learner.progress
    facts: TrainingFacts = {
        "feed": feed.name,
        "best_epoch": progress.best_epochs(1)[0] if progress.history else 0,
        "dev_loss": dev_loss,
        "history": progress.history,
        "layer_weights": dict(
            zip(map(str, system.indices), system.layer_weights.tolist(), strict=True)
        ),
        "trained_parameters": learner.num_trained_parameters,
        "head_precision": system.head_precision,
        "head_fingerprint": cell.head.fingerprint,
    }
    if cell.config.target:
        facts["too_long"] = len(progress.too_long)
    if count := cell.config.train.average:
        facts["averaged_epochs"] = sorted(progress.best_epochs(count))
    return facts


def write_config_and_weights(cell: Cell, weights: dict[str, torch.Tensor]) -> dict[str, Any]:
    """Returns the config as a result records it."""
    config = {k: v for k, v in asdict(cell.config).items() if k not in UNRECORDED_KEYS}
    with atomic(cell.run_dir / layout.CONFIG_FILE) as scratch:
        portable = {key: value for key, value in config.items() if key not in LOCAL_KEYS}
        scratch.write_text(yaml.safe_dump(portable, sort_keys=False, allow_unicode=True), "utf-8")
    with atomic(cell.run_dir / layout.WEIGHTS_FILE) as scratch:
        save_file(weights, scratch)
        # safetensors writes for its owner alone; a run is read by whoever may read its config.
        scratch.chmod((cell.run_dir / layout.CONFIG_FILE).stat().st_mode)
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
