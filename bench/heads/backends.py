"""Linear classifiers of one vector per clip. All classes have the same prior."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from .scale import Scale, balanced_weights

Labelled = tuple[Tensor, Tensor]
"""Vectors as `(clips, width)`, and their classes."""
Affine = tuple[Tensor, Tensor]
"""Weights as `(classes, width)`, and a bias for each class."""

PENALTIES = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5)
_SOLVER_STEPS = 200
_LEAST_VARIANCE = 1e-8


def shrunk_covariance(centred: Tensor) -> Tensor:
    """Oracle approximating shrinkage: invertible even with fewer vectors than dimensions."""
    num_vectors, width = centred.shape
    covariance = centred.double().T @ centred.double() / num_vectors
    variance, mean_square = covariance.diagonal().mean(), covariance.square().mean()
    excess = (num_vectors + 1) * (mean_square - variance**2 / width)
    shrinkage = ((mean_square + variance**2) / excess).clamp(max=1) if excess > 0 else 1.0
    covariance *= 1 - shrinkage
    covariance.diagonal().add_(shrinkage * variance + _LEAST_VARIANCE)
    return covariance


def gaussian_classifier(vectors: Tensor, labels: Tensor, num_classes: int) -> Affine:
    """Log-likelihoods, up to a constant per clip, under Gaussians that share one covariance."""
    members = functional.one_hot(labels, num_classes).double()
    means = members.T @ vectors.double() / members.sum(dim=0).clamp(min=1)[:, None]
    weight = torch.linalg.solve(shrunk_covariance(vectors - means[labels]), means.T).T
    return weight, -(weight * means).sum(dim=1) / 2


class Backend(nn.Module):
    """Centring, whitening where the method has it, length norm, a linear map and a scale."""

    whitens = True
    mean: Tensor
    whitening: Tensor
    weight: Tensor
    bias: Tensor

    def __init__(self, width: int, num_classes: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        if self.whitens:
            self.register_buffer("whitening", torch.eye(width))
        self.register_buffer("weight", torch.zeros(num_classes, width))
        self.register_buffer("bias", torch.zeros(num_classes))
        self.scale = Scale()

    def forward(self, vectors: Tensor) -> Tensor:
        return self.scale(functional.linear(self.normalised(vectors), self.weight, self.bias))

    def normalised(self, vectors: Tensor) -> Tensor:
        vectors = vectors.float() - self.mean
        if self.whitens:
            vectors = vectors @ self.whitening
        # In place, because supervectors may fill much of the memory.
        return vectors.div_(vectors.detach().norm(dim=1, keepdim=True).clamp(min=1e-12))

    @torch.no_grad()
    def fit(self, train: Labelled, dev: Labelled) -> None:
        """Dev chooses among the classifiers fitted on train, and sets the scale."""
        (vectors, labels), (dev_vectors, dev_labels) = train, dev
        self.mean.copy_(vectors.mean(dim=0))
        if self.whitens:
            variances, axes = torch.linalg.eigh(shrunk_covariance(vectors - self.mean))
            self.whitening.copy_(axes * variances.rsqrt() @ axes.T)
        dev_vectors = self.normalised(dev_vectors)

        def adopt(classifier: Affine) -> float:
            self.weight.copy_(classifier[0])
            self.bias.copy_(classifier[1])
            scores = functional.linear(dev_vectors, self.weight, self.bias)
            return self.scale.fit(scores, dev_labels)

        adopt(min(self.candidates(self.normalised(vectors), labels), key=adopt))

    def candidates(self, vectors: Tensor, labels: Tensor) -> Iterable[Affine]:
        raise NotImplementedError


class Gaussian(Backend):
    def candidates(self, vectors: Tensor, labels: Tensor) -> Iterable[Affine]:
        return [gaussian_classifier(vectors, labels, len(self.bias))]


class _Penalised(Backend):
    """Minimises the class-balanced mean of `losses` plus penalty / 2 * |weight|^2."""

    def losses(self, scores: Tensor, labels: Tensor) -> Tensor:
        raise NotImplementedError

    def candidates(self, vectors: Tensor, labels: Tensor) -> Iterator[Affine]:
        classifier = torch.zeros_like(self.weight), torch.zeros_like(self.bias)
        for penalty in PENALTIES:
            classifier = self._solve(vectors, labels, penalty, classifier)
            yield classifier

    def _solve(self, vectors: Tensor, labels: Tensor, penalty: float, start: Affine) -> Affine:
        weight, bias = (tensor.clone().requires_grad_() for tensor in start)
        shares = balanced_weights(labels)
        solver = torch.optim.LBFGS(
            [weight, bias], max_iter=_SOLVER_STEPS, history_size=10, line_search_fn="strong_wolfe"
        )

        def objective() -> Tensor:
            solver.zero_grad()
            losses = self.losses(functional.linear(vectors, weight, bias).double(), labels)
            loss = shares @ losses + penalty / 2 * weight.double().square().sum()
            loss.backward()
            return loss.detach()

        solver.step(objective)
        return weight.detach(), bias.detach()


class LogisticRegression(_Penalised):
    def losses(self, scores: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(scores, labels, reduction="none")


class Svm(_Penalised):
    """One against the rest, with the squared hinge. Its input is too wide to whiten."""

    whitens = False

    def losses(self, scores: Tensor, labels: Tensor) -> Tensor:
        signs = 2 * functional.one_hot(labels, scores.shape[1]) - 1
        return (1 - signs * scores).relu().square().sum(dim=1)


BACKENDS: dict[str, type[Backend]] = {"lr": LogisticRegression, "gaussian": Gaussian, "svm": Svm}
