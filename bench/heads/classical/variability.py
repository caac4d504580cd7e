"""The total variability model: a clip's means are the UBM's plus `loadings @ w`, w ~ N(0, I)."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ....upstreams.fast import onednn

_BLOCK_GAUSSIANS = 32
_INITIAL_SPREAD = 0.1
_DAMPING = 1e-6


class TotalVariability(nn.Module):
    """The i-vector extractor, on `Ubm.statistics`. Symmetric matrices are kept as triangles."""

    loadings: Tensor
    _triangle: Tensor
    _mirror: Tensor

    def __init__(self, gaussians: int, width: int, dimensions: int) -> None:
        super().__init__()
        loadings = torch.randn(gaussians, width, dimensions) * _INITIAL_SPREAD / dimensions**0.5
        self.register_buffer("loadings", loadings)
        rows, columns = torch.tril_indices(dimensions, dimensions)
        mirror = torch.empty(dimensions, dimensions, dtype=torch.long)
        mirror[rows, columns] = mirror[columns, rows] = torch.arange(len(rows))
        self.register_buffer("_triangle", rows * dimensions + columns, persistent=False)
        self.register_buffer("_mirror", mirror, persistent=False)
        # Each Gaussian's `loadings.T @ loadings`: too large to save, too slow to make per batch.
        self.register_buffer("_grams", None, persistent=False)
        self.register_load_state_dict_post_hook(TotalVariability._clear_grams)

    def forward(self, counts: Tensor, sums: Tensor) -> Tensor:
        """The i-vectors: the posterior means of w."""
        factors, projections = self._posterior(counts, sums)
        return torch.cholesky_solve(projections, factors)[..., 0].float()

    def em_step(self, statistics: Iterable[Sequence[Tensor]]) -> None:
        """One EM iteration on batches of counts and sums."""
        gaussians, width, dimensions = self.loadings.shape
        moments = self.loadings.new_zeros(gaussians, len(self._triangle))
        correlations = self.loadings.new_zeros(gaussians * width, dimensions)
        prior = self.loadings.new_zeros(dimensions, dimensions, dtype=torch.float64)
        num_clips = 0
        for counts, sums in statistics:
            factors, projections = self._posterior(counts, sums)
            covariances = torch.cholesky_inverse(factors)
            means = covariances @ projections
            squares = covariances.baddbmm_(means, means.mT)
            moments.addmm_(counts.T, self._packed(squares.float()))
            correlations.addmm_(sums.flatten(1).T, means[..., 0].float())
            prior += squares.sum(dim=0)
            num_clips += len(counts)

        self._clear_grams()
        # Minimum divergence: fit w's covariance too and fold it in, which speeds up convergence.
        rotation = torch.linalg.cholesky(prior / num_clips)
        fields = self.loadings, moments, correlations.view_as(self.loadings)
        for block in zip(*(field.split(_BLOCK_GAUSSIANS) for field in fields), strict=True):
            block[0].copy_(self._m_step(*block) @ rotation)

    def _m_step(self, loadings: Tensor, moments: Tensor, correlations: Tensor) -> Tensor:
        """Damping towards the old loadings keeps unused Gaussians solvable, and EM monotone."""
        matrices = self._unpacked(moments)
        diagonals = matrices.diagonal(dim1=1, dim2=2)
        damping = _DAMPING * (1 + diagonals.sum(dim=1, keepdim=True))
        diagonals += damping
        targets = correlations + damping[..., None] * loadings
        return torch.cholesky_solve(targets.mT, torch.linalg.cholesky(matrices)).mT

    def _posterior(self, counts: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
        """The Cholesky factor of each clip's precision of w, and that precision times its mean."""
        if self._grams is None:
            self._grams = self.loadings.new_empty(len(self._triangle), len(self.loadings))
            for start in range(0, len(self.loadings), _BLOCK_GAUSSIANS):
                block = self.loadings[start : start + _BLOCK_GAUSSIANS]
                self._grams[:, start : start + len(block)] = self._packed(block.mT @ block).T
        precisions = self._unpacked(onednn.linear(counts, self._grams))
        precisions.diagonal(dim1=1, dim2=2).add_(1)
        projections = sums.flatten(1) @ self.loadings.flatten(0, 1)
        return torch.linalg.cholesky(precisions), projections.double()[..., None]

    def _clear_grams(self, *_: Any) -> None:
        self._grams: Tensor | None = None

    def _packed(self, matrices: Tensor) -> Tensor:
        return matrices.flatten(1)[:, self._triangle]

    def _unpacked(self, triangles: Tensor) -> Tensor:
        return triangles[:, self._mirror].double()
