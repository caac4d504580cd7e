"""An upstream with a head on it, trained by gradient or fitted."""

from collections.abc import Sequence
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
from ...leaderboard.record.schema import PHASES, Result, TrainingFacts
from ...leaderboard.record.storage import read_folds, write_folds
from ...tasks.protocol.task_data import TaskData
from ...tasks.protocol.windows import Windows
from ...upstreams.upstream import Upstream
from ..config.keys import Config
from ..features.feeds import Feed
from ..objectives.clips import without_priors
from ..objectives.scoring import run_over
from ..training.choices import scales, take_choices
from ..training.learner import Learner
from .base import System
from .signatures import head_signature


class Network(System):
    """`NetworkRunner` fits and scores these, several at a time."""

    def __init__(
        self, config: Config, data: TaskData, upstream: Upstream, original: Learner | None = None
    ) -> None:
        super().__init__(config, data)
        self.kind, self.upstream = config.head_spec.kind, upstream
        self.learner = Learner(config, upstream, data, original)
        self.model, self.objective = self.learner.downstream, self.learner.objective
        self.feed = self.live_feed(data.windows)
        self.dev_loss = float("nan")
        self.fold_scores: pl.DataFrame | None = None
        for scale in scales(self.learner):
            scale.is_cautious = data.facts.get("lacks_new_voices", False)

    def on_fold(self, fold: TaskData) -> "Network":
        """An unfitted copy, which shares the upstream and the feed."""
        copy = Network(self.config, fold, self.upstream, self.learner)
        copy.feed = self.feed
        return copy

    def take_choices(self, copies: Sequence["Network"], tables: Sequence[pl.DataFrame]) -> None:
        """From its fitted copies on the folds, and their scores of the held-out clips."""
        take_choices(self.learner, [copy.learner for copy in copies])
        losses, sizes = [copy.dev_loss for copy in copies], list(map(len, tables))
        self.dev_loss = float(np.average(losses, weights=sizes))
        if len(self.learner.best_epochs) == 1 and self.model.backend is None:
            # Alone, each fold may have kept another epoch.
            self.dev_loss = self.learner.best_figures["dev_loss"]
        self.fold_scores = pl.concat(
            without_priors(table, copy.priors) for copy, table in zip(copies, tables, strict=True)
        )
        for copy in copies:
            self.cost["training_seconds"] += sum(copy.cost[phase] for phase in PHASES)
            self.cost["upstream_audio_seconds"] += copy.cost["upstream_audio_seconds"]

    @property
    def priors(self) -> dict[str, float]:
        """Empty if they are equal, as in fitted heads and back-ends."""
        is_trained = self.kind == "trained" and self.model.backend is None
        shares = self.objective.priors(self.config.train.language_exponent) if is_trained else None
        if shares is None or not np.ptp(shares):
            return {}
        return dict(zip(self.data.languages, shares.tolist(), strict=True))

    def live_feed(self, windows: Windows) -> Feed:
        return Feed(windows, self.model.indices, self.upstream)

    def save(self, run_dir: Path) -> None:
        with atomic(run_dir / WEIGHTS_FILE) as scratch:
            scratch.write_bytes(save(self.learner.trained_weights()))
        self.objective.save(run_dir)
        if self.fold_scores is not None:
            write_folds(run_dir, self.fold_scores)

    def load(self, result: Result) -> None:
        run_dir = Path(result["run_dir"])
        self.learner.load_run(run_dir)
        if self.data.folds:  # it may be saved into another folder
            self.fold_scores = read_folds(run_dir)
        training = result.get("training", {})
        self.objective.scale = training.get("scale", 1.0)
        if training.get("head_precision") == "fp32":
            self.model.head_precision = "fp32"

    def facts(self) -> dict[str, Any]:
        model, learner = self.model, self.learner
        training: TrainingFacts = {
            "dev_loss": self.dev_loss,
            "trained_parameters": learner.num_trained_parameters,
            "feed": self.feed.name,
            "head_precision": model.head_precision,
        }
        if not model.spec.all_states:
            weights = zip(model.indices, model.layer_weights.tolist(), strict=True)
            training["layer_weights"] = {str(index): weight for index, weight in weights}
        if self.objective.scale != 1:
            training["scale"] = self.objective.scale
        if best := learner.best_epochs:
            if priors := self.priors:
                training["priors"] = priors
            training["history"], training["best_epoch"] = learner.history, best[0]
            if self.config.train.average > 1:
                training["averaged_epochs"] = sorted(best)
        if self.objective.writes_tokens:
            training["too_long"] = len(learner.progress.too_long)
        return {"upstream": self.upstream.facts(), "training": training}

    @property
    def decision(self) -> str:
        return self.objective.decision

    @property
    def answerable(self) -> list[str]:
        target = self.data.target
        return self.data.languages if target is None or target.has_tag else []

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
