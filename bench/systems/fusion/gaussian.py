"""The Gaussian back-end: one system's scores become log-likelihoods, by a shared covariance."""

from typing import NamedTuple

import numpy as np


class Backend(NamedTuple):
    matrix: np.ndarray
    bias: np.ndarray

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        return centred(centred(scores) @ self.matrix + self.bias)


class Prior(NamedTuple):
    """Isotropic Gaussians, each on its language's axis. Their back-end only rescales scores."""

    means: np.ndarray
    variance: float


def fit_prior(scores: np.ndarray, labels: np.ndarray) -> Prior:
    points, size = centred(scores), scores.shape[1]
    axes = centred(np.eye(size))
    distance = max(0.0, points[np.arange(len(labels)), labels].mean() / axes[0, 0])
    residuals = points - distance * axes[labels]
    # One pseudo-clip with the total variance keeps a perfect system's variance above zero.
    scatter = np.square(residuals).sum() + (np.square(points).sum(axis=1).mean() or 1.0)
    return Prior(distance * axes, scatter / (len(labels) + 1) / (size - 1))


def fit_backend(scores: np.ndarray, labels: np.ndarray, prior: Prior, relevance: float) -> Backend:
    """The MAP estimate in which the prior counts as `relevance` clips of every language."""
    points, size = centred(scores), scores.shape[1]
    sums = relevance * prior.means
    np.add.at(sums, labels, points)
    means = sums / (np.bincount(labels, minlength=size) + relevance)[:, None]
    residuals = points - means[labels]
    scatter = residuals.T @ residuals + relevance * size * prior.variance * np.eye(size)
    matrix = np.linalg.solve(scatter / (len(labels) + relevance * size), means.T)
    return Backend(matrix, -0.5 * np.einsum("ld,dl->l", means, matrix))


def centred(scores: np.ndarray) -> np.ndarray:
    """Subtract each clip's mean score, which says nothing about its language."""
    return scores - scores.mean(axis=1, keepdims=True)
