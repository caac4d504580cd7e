"""`head=zero-shot`: a checkpoint's own classifier, which learns nothing from the corpus."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from scipy.special import log_softmax

from ... import UserError
from ..._utils.progress import progress
from ...leaderboard.record.identity import signature
from ...leaderboard.record.schema import ClassifierFacts, Result
from ...leaderboard.record.storage import read_folds, write_folds
from ...tasks.protocol.task_data import TaskData
from ...tasks.protocol.windows import Windows
from ...upstreams.upstream import Upstream
from ..config.keys import Config
from ..features.feeds import Batch, Feed
from ..objectives.clips import prediction, score_table
from ..objectives.scoring import run_over
from .base import System
from .zero_shot_answers import Answers

STATES = (0,)
_ANSWERS = ("corpus", "all")
_OF_STATES = ("states", "width", "frames_per_second")


class Classifier(NamedTuple):
    upstream: Upstream
    """Its one state and frame hold the log-probabilities of the `labels`."""
    labels: list[str]
    fingerprint: str
    """That of the checkpoint as an ordinary upstream, by which runs know it."""


class ZeroShot(System):
    """`ZeroShotRunner` gives it its classifier, and scores several at a time."""

    kind = "zero-shot"

    def __init__(
        self, config: Config, data: TaskData, answers: str = "corpus", labels: str = ""
    ) -> None:
        super().__init__(config, data)
        if answers.lower() not in _ANSWERS:
            raise UserError.unknown("head_options.answers", answers, _ANSWERS)
        self._from_all, self._by_hand = answers.lower() == "all", labels
        self.fold_scores: pl.DataFrame | None = None

    def attach(self, classifier: Classifier) -> None:
        self._classifier = classifier
        self.answers = Answers(
            self.data.languages, classifier.labels, self._from_all, self._by_hand
        )

    def save(self, run_dir: Path) -> None:
        if self.fold_scores is not None:
            write_folds(run_dir, self.fold_scores)

    def load(self, result: Result) -> None:
        if self.data.folds:  # it may be saved into another folder
            self.fold_scores = read_folds(Path(result["run_dir"]))

    def facts(self) -> dict[str, Any]:
        upstream, labels, fingerprint = self._classifier
        own = {key: value for key, value in upstream.facts().items() if key not in _OF_STATES}
        classifier = ClassifierFacts(
            lacks=self.answers.lacks, languages=len(labels), answers_from_all=self._from_all
        )
        return {"upstream": own | {"fingerprint": fingerprint}, "classifier": classifier}

    def signatures(self) -> dict[str, list[float]]:
        probe = self._classifier.upstream.probe[0].numpy()
        return {"upstream": signature(probe), "head": signature(self.answers(probe))}

    def step(self, batch: Batch) -> np.ndarray:
        """`(windows, answers.names)`."""
        return self.answers(batch.states.select(STATES, norm=False)[0].cpu().numpy())

    def table(self, rows: np.ndarray, outputs: np.ndarray) -> pl.DataFrame:
        """Only `predicted` may name a language outside the corpus; the scores are of its own."""
        best = self.data.windows.combine(rows, outputs).argmax(axis=1)
        table = score_table(self.data, rows, outputs[:, : len(self.data.languages)])
        return table.with_columns(predicted=pl.Series(self.answers.names).gather(best))

    def log_probabilities(self, windows: Windows, rows: np.ndarray) -> np.ndarray:
        return log_softmax(self._outputs(windows, rows)[:, : len(self.data.languages)], axis=1)

    def predict(self, clips: pl.DataFrame, max_seconds: float | None = None) -> list[dict]:
        windows = self.windows(clips, max_seconds)
        rows = np.arange(len(windows))
        scores = windows.combine(rows, self._outputs(windows, rows)[:, self._is_answerable])
        return list(map(partial(prediction, languages=self.answerable), scores))

    @property
    def answerable(self) -> list[str]:
        return np.array(self.answers.names)[self._is_answerable].tolist()

    @property
    def _is_answerable(self) -> np.ndarray:
        return self.answers.is_known | (not self._from_all)

    def _outputs(self, windows: Windows, rows: np.ndarray) -> np.ndarray:
        feed = Feed(windows, STATES, self._classifier.upstream)
        with progress("Predicting", len(rows)) as advance:
            return run_over(feed, rows, [self.step], advance)[0].values


def fold_rows(data: TaskData) -> np.ndarray:
    """The windows that trained systems score on the speaker folds."""
    held_out = [fold.rows("dev") for fold in data.folds]
    return np.sort(np.concatenate(held_out)) if held_out else np.zeros(0, np.int64)


def scored_part(data: TaskData) -> TaskData:
    """Without the windows of train, but for those on which a fusion will be fitted."""
    if not len(data.windows):
        return data
    is_kept = np.ones(len(data.windows), bool)
    is_kept[data.rows("train")], is_kept[fold_rows(data)] = False, True
    return replace(data, windows=data.windows.without_copies(np.flatnonzero(is_kept)))
