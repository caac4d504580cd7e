"""The interface of every system: fit it once, then score it on anything."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from ... import UserError
from ...leaderboard.record.schema import Result
from ...tasks.protocol.task_data import TaskData
from ...tasks.protocol.windows import Windows
from ..config.keys import Config
from ..objectives.clips import prediction, score_table

# A recording is heard in parts this long where the config has no window, which bounds the memory.
_PART_SECONDS = 60


class System:
    """A system that needs no training defines only `log_probabilities`.

    Further arguments of its `__init__` are its `head_options`.
    """

    kind = "training-free"
    is_network = False
    uses_upstream = False

    def __init__(self, config: Config, data: TaskData) -> None:
        self.config, self.data = config, data
        self.cost: dict[str, float] = defaultdict(float)
        """By the names of `Cost`."""

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.cost[phase] += time.perf_counter() - started

    def fit(self) -> None:
        """Learn from the train and dev splits of `data`."""

    def save(self, run_dir: Path) -> None:
        """Write what `fit` has learned."""

    def load(self, result: Result) -> None:
        """Read that back from `result["run_dir"]`, in place of fitting."""

    def facts(self) -> dict[str, Any]:
        """The sections of a `Result` that are true of this system, such as `training`."""
        return {}

    @property
    def decision(self) -> str:
        """Its rule for an answer. Systems with different rules never share a ranking."""
        return "pooled"

    def signatures(self) -> dict[str, list[float]]:
        """For each part whose code may change, a summary of its output on a fixed input."""
        return {}

    def log_probabilities(self, windows: Windows, rows: np.ndarray) -> np.ndarray:
        """`(rows, languages)` for some windows. `windows.read(rows)` gives their waves."""
        raise UserError(f"A {self.kind} run tells no languages apart. Give a trained run.")

    def score(self, split: str) -> pl.DataFrame:
        """One row for each clip of a split of `data`."""
        rows = self.data.rows(split)
        return score_table(self.data, rows, self.log_probabilities(self.data.windows, rows))

    def windows(self, clips: pl.DataFrame, max_seconds: float | None = None) -> Windows:
        """By default, cut as the test clips were."""
        seconds = max_seconds or self.config.window.eval_seconds or _PART_SECONDS
        return Windows.covering(clips, seconds)

    def clip_scores(self, clips: pl.DataFrame, max_seconds: float | None = None) -> np.ndarray:
        windows = self.windows(clips, max_seconds)
        rows = np.arange(len(windows))
        return windows.combine(rows, self.log_probabilities(windows, rows))

    def predict(self, clips: pl.DataFrame, max_seconds: float | None = None) -> list[dict]:
        """`language` and `probabilities` for each of some unlabelled clips."""
        return [
            prediction(own, self.data.languages) for own in self.clip_scores(clips, max_seconds)
        ]
