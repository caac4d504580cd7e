"""The Gaussian back-end: one system's scores become log-likelihoods, by a shared covariance."""

from typing import NamedTuple

import numpy as np


class Backend(NamedTuple):
    matrix: np.ndarray
    bias: np.ndarray

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        return centred(centred(scores) @ self.matrix + self.bias)


class Prior(NamedTuple):
    """Round Gaussians, each on its own language's axis. Their back-end only rescales scores."""

    means: np.ndarray
    variance: float


def fit_prior(scores: np.ndarray, truth: np.ndarray) -> Prior:
    points, size = centred(scores), scores.shape[1]
    axes = centred(np.eye(size))
    reach = max(0.0, points[np.arange(len(truth)), truth].mean() / axes[0, 0])
    residuals = points - reach * axes[truth]
    # One imagined clip with the spread of all keeps a perfect system's variance above zero.
    scatter = np.square(residuals).sum() + (np.square(points).sum(axis=1).mean() or 1.0)
    return Prior(reach * axes, scatter / (len(truth) + 1) / (size - 1))


def fit_backend(scores: np.ndarray, truth: np.ndarray, prior: Prior, relevance: float) -> Backend:
    """The MAP estimate in which the prior counts as `relevance` clips of every language."""
    points, size = centred(scores), scores.shape[1]
    sums = relevance * prior.means
    np.add.at(sums, truth, points)
    means = sums / (np.bincount(truth, minlength=size) + relevance)[:, None]
    residuals = points - means[truth]
    scatter = residuals.T @ residuals + relevance * size * prior.variance * np.eye(size)
    matrix = np.linalg.solve(scatter / (len(truth) + relevance * size), means.T)
    return Backend(matrix, -0.5 * np.einsum("ld,dl->l", means, matrix))


def centred(scores: np.ndarray) -> np.ndarray:
    """What is added to all of a clip's scores says nothing about its language."""
    return scores - scores.mean(axis=1, keepdims=True)
