"""A linear probe on each state alone: ridge regression onto the languages, in closed form."""

import torch
from torch import Tensor
from torch.nn import functional

# As multiples of the number of examples, on standardised features.
_PENALTIES = (1e-3, 1e-2, 1e-1, 1.0, 10.0)


def fit_probe(train: Tensor, labels: Tensor, num_classes: int) -> list[tuple[Tensor, Tensor]]:
    """The weights and bias for each penalty, from one state's `(examples, width)` means."""
    train = train.double()
    scale, mean = torch.std_mean(train, dim=0, correction=0)
    scale = scale.clamp_min(1e-8)
    targets = functional.one_hot(labels, num_classes).double()
    left, singular, right = torch.linalg.svd((train - mean) / scale, full_matrices=False)
    projected = left.T @ (targets - targets.mean(dim=0))
    probes = []
    for penalty in _PENALTIES:
        shrunk = singular / (singular**2 + penalty * len(train))
        weight = right.T @ (shrunk[:, None] * projected) / scale[:, None]
        probes.append((weight, targets.mean(dim=0) - mean @ weight))
    return probes


def probe_accuracy(
    num_classes: int,
    train: tuple[Tensor, Tensor],
    dev: tuple[Tensor, Tensor],
    test: tuple[Tensor, Tensor],
) -> float:
    """Each split is its means and labels. The penalty is the one with the least error on dev."""

    def outputs(probe: tuple[Tensor, Tensor], means: Tensor) -> Tensor:
        return means.double() @ probe[0] + probe[1]

    dev_targets = functional.one_hot(dev[1], num_classes)
    best = min(
        fit_probe(*train, num_classes),
        key=lambda probe: float((outputs(probe, dev[0]) - dev_targets).square().sum()),
    )
    return float((outputs(best, test[0]).argmax(dim=1) == test[1]).double().mean())
