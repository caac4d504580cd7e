"""Temperature scaling: one factor, fitted on dev, that turns scores into log-likelihoods."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_LOG_RANGE = 12.0
_BISECTIONS = 40


def balanced_weights(labels: Tensor) -> Tensor:
    """Sample weights that sum to one, with the same total for every class that occurs."""
    weights = 1 / labels.bincount()[labels].double()
    return weights / weights.sum()


class Scale(nn.Module):
    factor: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("factor", torch.ones(()))

    def forward(self, scores: Tensor) -> Tensor:
        return (self.factor * (scores - scores.mean(dim=1, keepdim=True))).float()

    def fit(self, scores: Tensor, labels: Tensor) -> float:
        """Minimise the cross-entropy with a positive factor, which changes no decision; return it.

        By Laplace's rule, n clips without an error still leave a chance of 1 / (n + 2) of one.
        Targets smoothed by that much keep the factor finite on a separable dev.
        """
        scores = scores.double() - scores.double().mean(dim=1, keepdim=True)
        num_clips, num_classes = scores.shape
        one_hot, smoothing = functional.one_hot(labels, num_classes).double(), 1 / (num_clips + 2)
        targets = one_hot * (1 - smoothing) + (1 - one_hot) * smoothing / (num_classes - 1)
        weights = balanced_weights(labels)

        # The loss is convex in the factor, so its slope changes sign once.
        low, high = scores.new_tensor(-_LOG_RANGE), scores.new_tensor(_LOG_RANGE)
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            errors = (middle.exp() * scores).softmax(dim=1) - targets
            is_rising = weights @ (errors * scores).sum(dim=1) >= 0
            low, high = (low, middle) if is_rising else (middle, high)
        self.factor.copy_(low.exp())
        losses = functional.cross_entropy(low.exp() * scores, targets, reduction="none")
        return float(weights @ losses)
