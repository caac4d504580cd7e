"""From windows' log-probabilities over the languages to what is stored or told of each clip."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from ..._utils.errors import RunError
from ...leaderboard.record import storage
from ...tasks.metrics.scores import LOG_PROBABILITY_PREFIX
from ...tasks.protocol.task_data import TaskData


def score_table(data: TaskData, rows: np.ndarray, log_probabilities: np.ndarray) -> pl.DataFrame:
    """From the windows' `(rows, languages)` scores to one row for each clip."""
    scores = data.windows.combine(rows, log_probabilities)
    clips = data.clips[np.unique(data.windows.clip[rows])]
    if len(faulty := np.flatnonzero(~np.isfinite(scores.sum(axis=1)))):
        raise RunError(f"The head gave no finite score for '{clips['id'][int(faulty[0])]}'.")
    return storage.score_table(clips, scores, data.languages)


def without_priors(table: pl.DataFrame, priors: Mapping[str, float]) -> pl.DataFrame:
    """A score table whose `logp_` columns are log-likelihoods."""
    shifts = {LOG_PROBABILITY_PREFIX + name: math.log(share) for name, share in priors.items()}
    return table.with_columns(pl.col(column) - shift for column, shift in shifts.items())


def log_priors(result: Mapping[str, Any], languages: Sequence[str]) -> np.ndarray:
    """What a run's log-probabilities assume of these languages, up to a constant."""
    priors = result.get("training", {}).get("priors", {})
    return np.log([priors.get(language, 1) for language in languages])


def prediction(log_probabilities: np.ndarray, languages: Sequence[str]) -> dict[str, Any]:
    order = np.argsort(-log_probabilities, kind="stable")
    probabilities = {languages[i]: float(np.exp(log_probabilities[i])) for i in order}
    return {"language": languages[order[0]], "probabilities": probabilities}
