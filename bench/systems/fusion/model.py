"""A back-end for each system and their mix: fitting on dev, applying, saving and loading."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from .... import UserError
from ....tasks.metrics.scores import LOWEST_LOG_PROBABILITY
from .gaussian import Backend, centred, fit_backend, fit_prior
from .logistic import Mix, clip_shares, fit_mix, smoothed_targets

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
    """Of clips that their back-ends had not seen."""
    withheld_sharpening: float | None
    """The factor by which dev would have raised a calibrated system's confidence."""


def fit_fuser(
    scores: Sequence[np.ndarray], truth: np.ndarray, groups: np.ndarray, heard_voices: bool
) -> Fitted:
    """`groups` numbers each clip's voice or recording.

    The mix is fitted on scores from back-ends that had not seen the clip's group. On a back-end's
    own clips, even random scores look informative.
    """
    folds = _folds(truth, groups)
    backends, relevances, held_out = zip(
        *(_adapt(own, truth, folds) for own in scores), strict=True
    )
    likelihoods = np.stack(held_out)
    is_useful = np.array([_beats_chance(own, truth) for own in held_out])
    if is_useful.any():
        likelihoods[~is_useful] = 0  # which leaves their weights at 0
    mix = fit_mix(likelihoods, truth, _offset_deviation(likelihoods, truth, folds))
    withheld = None
    if heard_voices and len(scores) == 1:
        # Voices heard in training can show that a system is too sure, never that it is too shy.
        before, after = (np.linalg.norm(centred(own)) for own in (scores[0], mix(likelihoods)))
        if after > before > 0:
            withheld = float(after / before)
            mix = Mix(mix.weights / withheld, mix.offsets / withheld)
    dev_loss = float(-mix(likelihoods)[np.arange(len(truth)), truth].mean())
    return Fitted(Fuser(list(backends), mix), list(relevances), dev_loss, withheld)


def _folds(truth: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Deal the groups out language by language, so that every fold keeps most of each."""
    _, first_clip, group = np.unique(groups, return_index=True, return_inverse=True)
    turn = truth[first_clip].argsort(kind="stable").argsort()
    return turn[group] % _FOLDS


def _adapt(
    scores: np.ndarray, truth: np.ndarray, folds: np.ndarray
) -> tuple[Backend, int, np.ndarray]:
    """A system's back-end, the relevance chosen for it, and its held-out scores."""
    prior = fit_prior(scores, truth)

    def held_out(relevance: int) -> np.ndarray:
        likelihoods = np.empty_like(scores)
        for fold in np.unique(folds):
            rest = folds != fold
            backend = fit_backend(scores[rest], truth[rest], prior, relevance)
            likelihoods[~rest] = backend(scores[~rest])
        return likelihoods

    candidates = (_scaled(held_out(relevance), truth) for relevance in _RELEVANCES)
    relevance = _RELEVANCES[_first_good(candidates, truth)]
    return fit_backend(scores, truth, prior, relevance), relevance, held_out(relevance)


def _scaled(likelihoods: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """One system's log-probabilities at its best weight."""
    return fit_mix(likelihoods[None], truth, offset_deviation=0)(likelihoods[None])


def _beats_chance(likelihoods: np.ndarray, truth: np.ndarray) -> bool:
    chance = np.full_like(likelihoods, -np.log(likelihoods.shape[1]))
    return _first_good([chance, _scaled(likelihoods, truth)], truth, standard_errors=2) == 1


def _offset_deviation(likelihoods: np.ndarray, truth: np.ndarray, folds: np.ndarray) -> float:
    """Offsets from a few clips a language are mostly noise, so they too must prove themselves."""

    def held_out(deviation: float) -> np.ndarray:
        fused = np.empty_like(likelihoods[0])
        for fold in np.unique(folds):
            rest = folds != fold
            mix = fit_mix(likelihoods[:, rest], truth[rest], deviation)
            fused[~rest] = mix(likelihoods[:, ~rest])
        return fused

    if len(truth) == 1:
        return 0.0
    return _OFFSET_DEVIATIONS[_first_good(map(held_out, _OFFSET_DEVIATIONS), truth)]


def _first_good(
    candidates: Iterable[np.ndarray], truth: np.ndarray, standard_errors: int = 1
) -> int:
    """Which log-probabilities are the first to come within so many errors of the best."""
    losses = np.stack(
        [-(smoothed_targets(truth, each.shape[1]) * each).sum(axis=1) for each in candidates]
    )
    shares = clip_shares(truth)
    excess = losses - losses[(losses @ shares).argmin()]
    mean = excess @ shares
    margin = standard_errors * np.linalg.norm(shares * (excess - mean[:, None]), axis=1)
    return int((mean <= margin).argmax())
