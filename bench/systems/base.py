"""The interface of every system: fit it once, then score it on anything."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from ... import UserError
from ..._utils.errors import reason
from ..._utils.progress import say
from ...leaderboard.record.identity import signature
from ...leaderboard.record.schema import Result
from ...tasks.audio import inspect
from ...tasks.protocol.task_data import TaskData
from ...tasks.protocol.windows import Windows
from ...upstreams.card import PROBE_FILE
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

    @property
    def answerable(self) -> list[str]:
        """The languages to which `predict` gives probabilities."""
        return self.data.languages

    def signatures(self) -> dict[str, list[float]]:
        """What each part computes on a fixed input, before anything is fitted or loaded."""
        try:
            return {"head": self.head_signature()}
        except Exception as error:  # a plugin need not work on that input, or before it is fitted
            if self.config.head_spec.is_plugin:
                say(
                    f"{self.config.head_spec.name} fails on the fixed input ({reason(error)}), so "
                    "a change to a file that it reads shows only if a head option names the file."
                )
            return {"head": []}

    def head_signature(self) -> list[float]:
        """Seeds are replicates of one system, so the seed must not show in it."""
        probe, audio = copy(self), inspect(PROBE_FILE)
        probe.config = copy(self.config)
        probe.config.seed = 0
        clip = {"id": "probe", "path": str(PROBE_FILE), "content": audio.content}
        clips = pl.DataFrame([clip | {"start_sample": 0, "end_sample": audio.num_samples}])
        return signature(probe.clip_scores(clips, max_seconds=1))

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
