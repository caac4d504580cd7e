"""What a system is trained to do and scored on. The loop and the run folder know only this."""

from typing import Any, Protocol

import numpy as np
import polars as pl
import torch
from torch.nn import functional

from ..._utils.errors import RunError
from ...leaderboard.record import storage
from ...tasks.protocol.task_data import TaskData
from ..features.states import States
from ..heads.downstream import System
from ..training.scoring import Loss, class_scores
from .ctc import Transcription


class Objective(Protocol):
    """`rows` are windows. Outputs have one entry for each, and are joined across batches."""

    def loss(self, system: System, states: States, rows: np.ndarray) -> Loss: ...

    def assess(self, system: System, states: States, rows: np.ndarray) -> np.ndarray:
        """Outputs that suffice for `dev_figures`."""
        ...

    def decide(self, system: System, states: States, rows: np.ndarray) -> np.ndarray:
        """Outputs that suffice for `score_table` too."""
        ...

    def dev_figures(self, rows: np.ndarray, outputs: np.ndarray) -> dict[str, float]:
        """`dev_loss`, and whatever else an epoch's history shows."""
        ...

    def score_table(self, rows: np.ndarray, outputs: np.ndarray) -> pl.DataFrame:
        """One row for each clip of a split."""
        ...

    def metrics(self, table: pl.DataFrame) -> dict[str, Any]: ...


def objective_of(data: TaskData) -> Objective:
    return Transcription(data, data.target) if data.target else Classification(data)


class Classification:
    """One language for each clip, from its windows' mean log-probabilities."""

    def __init__(self, data: TaskData) -> None:
        self._data = data

    def loss(self, system: System, states: States, rows: np.ndarray) -> Loss:
        logits = system(states)
        labels = torch.from_numpy(self._data.labels[self._data.windows.clip[rows]])
        return Loss(functional.cross_entropy(logits, labels.to(logits.device), reduction="sum"))

    def assess(self, system: System, states: States, rows: np.ndarray) -> np.ndarray:
        return class_scores(system, states, rows)

    decide = assess

    def dev_figures(self, rows: np.ndarray, outputs: np.ndarray) -> dict[str, float]:
        labels = self._data.labels[np.unique(self._data.windows.clip[rows])]
        scores, labels = self._data.windows.combine(rows, outputs)[labels >= 0], labels[labels >= 0]
        return {
            "dev_loss": float(-scores[np.arange(len(labels)), labels].mean()),
            "dev_accuracy": float((scores.argmax(axis=1) == labels).mean()),
        }

    def score_table(self, rows: np.ndarray, outputs: np.ndarray) -> pl.DataFrame:
        data = self._data
        scores = data.windows.combine(rows, outputs)
        clips = data.clips[np.unique(data.windows.clip[rows])]
        if len(faulty := np.flatnonzero(~np.isfinite(scores.sum(axis=1)))):
            raise RunError(f"The head gave no finite score for '{clips['id'][int(faulty[0])]}'.")
        return storage.score_table(clips, scores, data.languages)

    def metrics(self, table: pl.DataFrame) -> dict[str, Any]:
        return storage.summarise(table, self._data.languages)
