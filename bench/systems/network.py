"""An upstream with a head on it, trained by gradient or fitted."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from safetensors.torch import save

from ..._utils.files import atomic
from ..._utils.progress import progress
from ...leaderboard.record.identity import FITTED_HEAD, signature
from ...leaderboard.record.layout import WEIGHTS_FILE
from ...leaderboard.record.schema import Result, TrainingFacts
from ...tasks.protocol.task_data import TaskData
from ...tasks.protocol.windows import Windows
from ...upstreams.upstream import Upstream
from ..config.keys import Config
from ..features.feeds import Feed
from ..objectives.scoring import run_over
from ..training.learner import Learner
from .base import System
from .signatures import head_signature


class Network(System):
    """`NetworkRunner` fits and scores these, several at a time."""

    def __init__(self, config: Config, data: TaskData, upstream: Upstream) -> None:
        super().__init__(config, data)
        self.kind, self.upstream = config.head_spec.kind, upstream
        self.learner = Learner(config, upstream, data)
        self.model, self.objective = self.learner.downstream, self.learner.objective
        self.feed = self.live_feed(data.windows)
        self.dev_loss = float("nan")

    def live_feed(self, windows: Windows) -> Feed:
        return Feed(windows, self.model.indices, self.upstream)

    def save(self, run_dir: Path) -> None:
        with atomic(run_dir / WEIGHTS_FILE) as scratch:
            scratch.write_bytes(save(self.learner.trained_weights()))
        self.objective.save(run_dir)

    def load(self, result: Result) -> None:
        self.learner.load_run(Path(result["run_dir"]))
        if result.get("training", {}).get("head_precision") == "fp32":
            self.model.head_precision = "fp32"

    def facts(self) -> dict[str, Any]:
        model, progress = self.model, self.learner.progress
        training: TrainingFacts = {
            "dev_loss": self.dev_loss,
            "trained_parameters": self.learner.num_trained_parameters,
            "feed": self.feed.name,
            "head_precision": model.head_precision,
        }
        if not model.spec.all_states:
            weights = zip(model.indices, model.layer_weights.tolist(), strict=True)
            training["layer_weights"] = {str(index): weight for index, weight in weights}
        if progress.history:
            best = progress.best_epochs(self.config.train.average)
            training["history"], training["best_epoch"] = progress.history, best[0]
            if self.config.train.average > 1:
                training["averaged_epochs"] = sorted(best)
        if self.objective.writes_tokens:
            training["too_long"] = len(progress.too_long)
        return {"upstream": self.upstream.facts(), "training": training}

    @property
    def decision(self) -> str:
        return self.objective.decision

    def signatures(self) -> dict[str, list[float]]:
        part = FITTED_HEAD if self.kind == "fitted" else "head"
        upstream = signature(self.upstream.probe[:, ::8])
        return {"upstream": upstream, part: super().signatures()["head"]}

    def head_signature(self) -> list[float]:
        return head_signature(self.model, self.config.head_options)

    def log_probabilities(self, windows: Windows, rows: np.ndarray) -> np.ndarray:
        with progress("Predicting", len(rows)) as advance:
            step = partial(self.objective.predict, self.model)
            return run_over(self.live_feed(windows), rows, [step], advance)[0].values

    def predict(self, clips: pl.DataFrame, max_seconds: float | None = None) -> list[dict]:
        feed = self.live_feed(self.windows(clips, max_seconds))
        return self.objective.label_clips(self.model, feed)[0]
