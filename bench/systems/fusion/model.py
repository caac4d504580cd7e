"""Score fusion: a Gaussian back-end for each system, then logistic regression, fitted on dev."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from .... import UserError
from ....tasks.metrics.scores import LOWEST_LOG_PROBABILITY
from .gaussian import Backend, centred, fit_backend, fit_prior
from .logistic import Mix, balanced_weights, fit_mix, smoothed_targets

_FOLDS = 5
_RELEVANCES = (1_000_000, 256, 64, 16, 4, 1)
"""From a back-end that only rescales to one that follows dev."""
_OFFSET_DEVIATIONS = (0.0, 0.3, 1.0, 3.0)


class Fuser(NamedTuple):
    backends: list[Backend]
    mix: Mix

    def __call__(self, scores: Sequence[np.ndarray]) -> np.ndarray:
        """From each system's `(clips, languages)` log-probabilities to the fused ones."""
        pairs = zip(self.backends, np.maximum(scores, LOWEST_LOG_PROBABILITY), strict=True)
        return self.mix(np.stack([backend(own) for backend, own in pairs]))

    @property
    def tensors(self) -> dict[str, np.ndarray]:
        matrices, biases = (np.array(part) for part in zip(*self.backends, strict=True))
        return {"matrices": matrices, "biases": biases, **self.mix._asdict()}

    def save(self, path: Path) -> None:
        path.write_bytes(save(self.tensors))

    @classmethod
    def load(cls, path: Path) -> "Fuser":
        try:
            stored = load(path.read_bytes())
            backends = list(map(Backend, stored["matrices"], stored["biases"]))
            return cls(backends, Mix(stored["weights"], stored["offsets"]))
        except (OSError, SafetensorError, KeyError) as error:
            raise UserError(
                f"Cannot read {path} ({error}). Delete the run's folder and fuse again."
            ) from error


class Fitted(NamedTuple):
    fuser: Fuser
    relevances: list[int]
    dev_loss: float
    """Cross-validated over the back-ends."""
    withheld_sharpening: float | None
    """The factor by which dev would have raised a calibrated system's confidence."""


def fit_fuser(
    scores: Sequence[np.ndarray], labels: np.ndarray, groups: np.ndarray, dev_shares_speakers: bool
) -> Fitted:
    """Fit on dev. `groups` numbers each clip's speaker or recording.

    The mix is fitted on scores from back-ends that had not seen the clip's group. On a back-end's
    own clips, even random scores look informative.
    """
    folds = _folds(labels, groups)
    backends, relevances, held_out = zip(
        *(_tune_backend(own, labels, folds) for own in scores), strict=True
    )
    likelihoods = np.stack(held_out)
    is_useful = np.array([_beats_chance(own, labels) for own in held_out])
    if is_useful.any():
        likelihoods[~is_useful] = 0  # which leaves their weights at 0
    mix = fit_mix(likelihoods, labels, _offset_deviation(likelihoods, labels, folds))
    withheld = None
    if dev_shares_speakers and len(scores) == 1:
        # Speakers seen in train can show overconfidence, but never underconfidence.
        before, after = (np.linalg.norm(centred(own)) for own in (scores[0], mix(likelihoods)))
        if after > before > 0:
            withheld = float(after / before)
            mix = Mix(mix.weights / withheld, mix.offsets / withheld)
    dev_loss = float(-mix(likelihoods)[np.arange(len(labels)), labels].mean())
    return Fitted(Fuser(list(backends), mix), list(relevances), dev_loss, withheld)


def _folds(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Each clip's fold, grouped and stratified by language."""
    _, first_clip, group = np.unique(groups, return_index=True, return_inverse=True)
    turn = labels[first_clip].argsort(kind="stable").argsort()
    return turn[group] % _FOLDS


def _tune_backend(
    scores: np.ndarray, labels: np.ndarray, folds: np.ndarray
) -> tuple[Backend, int, np.ndarray]:
    """A system's back-end, the relevance chosen for it, and its held-out scores."""
    prior = fit_prior(scores, labels)

    def held_out(relevance: int) -> np.ndarray:
        likelihoods = np.empty_like(scores)
        for fold in np.unique(folds):
            rest = folds != fold
            backend = fit_backend(scores[rest], labels[rest], prior, relevance)
            likelihoods[~rest] = backend(scores[~rest])
        return likelihoods

    candidates = (_scaled(held_out(relevance), labels) for relevance in _RELEVANCES)
    relevance = _RELEVANCES[_first_near_best(candidates, labels)]
    return fit_backend(scores, labels, prior, relevance), relevance, held_out(relevance)


def _scaled(likelihoods: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """One system's log-probabilities at its best weight."""
    return fit_mix(likelihoods[None], labels, offset_deviation=0)(likelihoods[None])


def _beats_chance(likelihoods: np.ndarray, labels: np.ndarray) -> bool:
    chance = np.full_like(likelihoods, -np.log(likelihoods.shape[1]))
    return _first_near_best([chance, _scaled(likelihoods, labels)], labels, standard_errors=2) == 1


def _offset_deviation(likelihoods: np.ndarray, labels: np.ndarray, folds: np.ndarray) -> float:
    """Cross-validate the offsets' prior, since offsets from a few clips are mostly noise."""

    def held_out(deviation: float) -> np.ndarray:
        fused = np.empty_like(likelihoods[0])
        for fold in np.unique(folds):
            rest = folds != fold
            mix = fit_mix(likelihoods[:, rest], labels[rest], deviation)
            fused[~rest] = mix(likelihoods[:, ~rest])
        return fused

    if len(labels) == 1:
        return 0.0
    return _OFFSET_DEVIATIONS[_first_near_best(map(held_out, _OFFSET_DEVIATIONS), labels)]


def _first_near_best(
    candidates: Iterable[np.ndarray], labels: np.ndarray, standard_errors: int = 1
) -> int:
    """The index of the first candidate whose loss is within `standard_errors` of the lowest."""
    losses = np.stack(
        [-(smoothed_targets(labels, each.shape[1]) * each).sum(axis=1) for each in candidates]
    )
    weights = balanced_weights(labels)
    excess = losses - losses[(losses @ weights).argmin()]
    mean = excess @ weights
    margin = standard_errors * np.linalg.norm(weights * (excess - mean[:, None]), axis=1)
    return int((mean <= margin).argmax())
