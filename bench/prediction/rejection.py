"""Telling a language that a system does not know, from nothing but its scores."""

from pathlib import Path

import numpy as np
from scipy.linalg import solve_triangular

from ... import UserError
from ..._utils.progress import say
from ...leaderboard.record.schema import Result, chooses_on_heard_voices
from ...leaderboard.record.storage import read_folds, read_scores, scores_of
from ...tasks.metrics.scores import Scores
from ..systems.fusion.members import FOLDS
from ..systems.fusion.system import Fusion

DEFAULT_SHARE = 0.05
_PARTS = 5
_RIDGE = 0.1  # of the mean variance
_FLOOR, _PRIOR_CLIPS = 0.01, 10


class Familiarity:
    """How far the best score stands above the clip's mean, times how typical the rest are.

    A German clip also scores Dutch above Thai. Typical is the whitened cosine to such a profile.
    """

    def __init__(self, scores: np.ndarray, truth: np.ndarray) -> None:
        centred, count = _centred(scores), scores.shape[1]
        # As if each language had one more clip, which scores all the others alike.
        sums = _centred(np.eye(count)) * abs(centred[np.arange(len(truth)), truth].mean())
        np.add.at(sums, truth, centred)
        profiles = sums / (np.bincount(truth, minlength=count)[:, None] + 1)
        residuals = centred - profiles[truth]
        covariance = residuals.T @ residuals / len(truth)
        covariance += (_RIDGE * covariance.diagonal().mean() + 1e-12) * np.eye(count)
        self._root = np.linalg.cholesky(covariance)
        self._profiles, self._usual = self._directions(profiles), np.zeros(count)
        # Some languages are always scored less surely, and would bear all false rejections.
        values, answers = self(scores), scores.argmax(axis=1)
        surplus = np.bincount(answers, values - values.mean(), count)
        self._usual = surplus / (np.bincount(answers, minlength=count) + _PRIOR_CLIPS)

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        centred, answers = _centred(scores), scores.argmax(axis=1)
        cosines = (self._directions(centred) * self._profiles[answers]).sum(axis=1)
        return (
            np.log(centred.max(axis=1).clip(_FLOOR) * cosines.clip(_FLOOR)) - self._usual[answers]
        )

    def _directions(self, centred: np.ndarray) -> np.ndarray:
        whitened = solve_triangular(self._root, centred.T, lower=True).T
        return whitened / (np.linalg.norm(whitened, axis=1, keepdims=True) + 1e-12)


class Rejection:
    """Rejects what is less familiar than all but a share of the run's held-out clips."""

    def __init__(self, result: Result, names: list[str], given_share: float | None) -> None:
        share = DEFAULT_SHARE if given_share is None else given_share
        if not 0 <= share < 1:
            raise UserError(f"--reject {share:g} is out of range. Give a share, such as 0.05.")
        self.familiarity, self.threshold = None, -np.inf
        try:
            if share and names[1:]:
                self._fit(*_held_out(result, names, insists=given_share is not None), share)
        except _NoThreshold as why:
            say(f"No clip will be called unknown, as {why}.")

    def __call__(self, log_likelihoods: np.ndarray) -> np.ndarray:
        if self.familiarity is None:
            return np.zeros(len(log_likelihoods), bool)
        return self.familiarity(log_likelihoods) < self.threshold

    def _fit(self, scores: np.ndarray, truth: np.ndarray, share: float) -> None:
        # A new clip falls below the k-th lowest of n with a chance of k / (n + 1).
        if len(truth) < _PARTS or (rank := int(share * (len(truth) + 1))) < 1:
            raise _NoThreshold(f"{len(truth)} held-out clips are too few to set a threshold on")
        values, parts = np.empty(len(truth)), truth.argsort(kind="stable").argsort() % _PARTS
        for own in (parts == part for part in range(_PARTS)):
            familiarity = Familiarity(scores[~own], truth[~own])
            values[own] = familiarity(scores[own])
        self.familiarity, self.threshold = Familiarity(scores, truth), np.sort(values)[rank - 1]


class _NoThreshold(Exception):
    pass


def _held_out(result: Result, names: list[str], insists: bool) -> tuple[np.ndarray, np.ndarray]:
    """The log-likelihoods and labels of the clips of new voices on which the run made choices."""
    run_dir, languages = Path(result["run_dir"]), result["data"]["languages"]
    if "dev" not in result["metrics"]:
        raise _NoThreshold("the run has no dev split to set a threshold on")
    if chooses_on_heard_voices(result["data"]) and not insists:
        raise _NoThreshold(f"dev has no new voices. For its own, add --reject {DEFAULT_SHARE}")
    try:
        if "folds" not in result["data"]:
            found = scores_of(result, read_scores(run_dir, "dev"))
        elif "fusion" in result:
            found = Scores(Fusion.stored(result).score(FOLDS), languages)
        else:
            found = Scores(read_folds(run_dir), languages)
    except (UserError, OSError) as error:
        raise _NoThreshold("the run's scores of dev cannot be read") from error
    if found.log_probabilities is None or not {*names} <= {*languages}:
        raise _NoThreshold("the run keeps no score of each of its languages on dev")
    columns = [languages.index(name) for name in names]
    truth = Scores(found.table, names).truth
    return found.log_likelihoods[truth >= 0][:, columns], truth[truth >= 0]


def _centred(scores: np.ndarray) -> np.ndarray:
    return scores - scores.mean(axis=1, keepdims=True)
