"""Writing a clip's language tag, its text or both, trained with CTC."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
import torch
from torch import Tensor

from ...leaderboard.record import storage
from ...tasks.metrics.error_rates import ctc_metrics, errors
from ...tasks.protocol.task_data import TaskData
from ...tasks.protocol.transcripts import REFERENCE, UNKNOWN, Target
from ..features.states import States
from ..heads.downstream import System
from ..training.scoring import Loss
from .ctc_decoding import decode, is_too_long, losses

_OUTPUT = np.dtype([("loss", float), ("too_long", bool), ("tokens", object)])


class Transcription:
    """An `Objective`. Clips are never windowed, so a window is a clip or a copy of one."""

    def __init__(self, data: TaskData, target: Target) -> None:
        self._data, self._target, self._tokens = data, target, data.facts["tokens"]
        self._index = {token: position for position, token in enumerate(self._tokens)}

    @cached_property
    def _texts(self) -> list[tuple[str, str]]:
        clips = self._data.clips
        references = clips[REFERENCE] if self._target.has_text else [""] * len(clips)
        return list(zip(clips["language"], references, strict=True))

    def targets(self, rows: np.ndarray) -> list[Tensor]:
        written = (self._target.tokens(*self._texts[i]) for i in self._data.windows.clip[rows])
        unknown = self._index[UNKNOWN]
        return [torch.tensor([self._index.get(t, unknown) for t in own]) for own in written]

    def loss(self, system: System, states: States, rows: np.ndarray) -> Loss:
        clips, targets = _emitted(system, states), self.targets(rows)
        too_long = list(map(is_too_long, targets, map(len, clips)))
        return Loss(losses(clips, targets).sum(), rows[too_long].tolist())

    def assess(self, system: System, states: States, rows: np.ndarray) -> np.ndarray:
        return self._assessed(_emitted(system, states), rows)

    def decide(self, system: System, states: States, rows: np.ndarray) -> np.ndarray:
        clips = _emitted(system, states)
        outputs = self._assessed(clips, rows)
        for position, clip in enumerate(clips):
            outputs["tokens"][position] = self._decoded(clip)
        return outputs

    def _assessed(self, clips: Sequence[Tensor], rows: np.ndarray) -> np.ndarray:
        outputs, targets = np.zeros(len(rows), _OUTPUT), self.targets(rows)
        outputs["loss"] = losses(clips, targets).cpu().numpy()
        outputs["too_long"] = list(map(is_too_long, targets, map(len, clips)))
        return outputs

    def _decoded(self, clip: Tensor) -> list[str]:
        return [self._tokens[index] for index in decode(clip)]

    def dev_figures(self, rows: np.ndarray, outputs: np.ndarray) -> dict[str, float]:
        known = self._data.labels[self._data.windows.clip[rows]] >= 0
        return {"dev_loss": float(outputs["loss"][known].mean())}

    def credit(self, clips: Sequence[Tensor], rows: np.ndarray) -> Tensor:
        """`(clips, 2)`: what is right, out of how much. Characters if there is text, else tags."""
        counts = []
        for clip, row in zip(clips, self._data.windows.clip[rows], strict=True):
            language, reference = self._texts[row]
            predicted, text = self._target.read(self._decoded(clip))
            wrong, total = int(predicted != language), 1
            if self._target.has_text:
                wrong, total = errors(self._target, reference, text)
            counts.append([total - wrong, total])
        return torch.tensor(counts)

    def score_table(self, rows: np.ndarray, outputs: np.ndarray) -> pl.DataFrame:
        target, clips = self._target, self._data.clips[self._data.windows.clip[rows]]
        languages, texts = zip(*map(target.read, outputs["tokens"]), strict=True)
        separator = " " if target.in_phones else ""
        columns = {
            "output": pl.Series([separator.join(tokens) for tokens in outputs["tokens"]]),
            "loss": pl.Series(outputs["loss"].tolist()),
            "too_long": pl.Series(outputs["too_long"].tolist()),
        }
        if target.has_tag:
            columns["predicted"] = pl.Series(languages, dtype=pl.String)
        if target.has_text:
            pairs = zip(clips[REFERENCE], texts, strict=True)
            edits, lengths = np.array([errors(target, *pair) for pair in pairs]).T
            columns |= {"reference": clips[REFERENCE], "hypothesis": pl.Series(texts)}
            columns |= {"cer": pl.Series(edits / lengths), "cer_weight": pl.Series(lengths)}
        return storage.clip_table(clips.drop(REFERENCE, strict=False)).with_columns(**columns)

    def metrics(self, table: pl.DataFrame) -> dict[str, Any]:
        return ctc_metrics(table, self._target, self._data.languages)


def _emitted(system: System, states: States) -> list[Tensor]:
    return system.emit(system.mixed(states), states.lengths)
