"""Integrated gradients through the layer mix and the head; the upstream is never run again.

The inputs that Captum integrates are gates that scale the mix's terms, from 0 to 1. A gate's
attribution is the sum over all that it scales, without a gradient the size of the states.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from captum.attr import IntegratedGradients
from torch import Tensor

from ..heads.downstream import System
from ..objectives.ctc_decoding import losses

TARGET = "the true language's logit minus the mean logit"
CTC_TARGET = "the log-likelihood of the true tokens"
BASELINE = "all states set to zero"
# Steps double until the error is below half of the 1% that is promised.
_TOLERANCE = 0.005
_FIRST_STEPS, _MOST_STEPS = 4, 512

Labels = Tensor | list[Tensor]
"""Each window's class, or for a CTC head its tokens."""


class Integral(NamedTuple):
    attributions: Tensor
    """`(windows, gates)`."""
    differences: Tensor
    """Each window's target, minus the target at the baseline."""
    num_steps: int


@contextmanager
def exact(system: System) -> Iterator[None]:
    """bf16's rounding alone would use up the completeness budget; no weight needs a gradient."""
    precision, trained = system.head_precision, [p for p in system.parameters() if p.requires_grad]
    system.head_precision = "fp32"
    system.requires_grad_(False)
    # cuDNN refuses a recurrent backward pass in eval mode, and train mode would add dropout.
    had_cudnn = torch.backends.cudnn.enabled
    if any(isinstance(part, torch.nn.RNNBase) for part in system.modules()):
        torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = had_cudnn
        system.head_precision = precision
        for parameter in trained:
            parameter.requires_grad_(True)


def terms_of(system: System, values: Tensor) -> Tensor:
    """Each state's weighted part of the mix, `(states, frames, width)`."""
    return system.layer_weights.detach()[:, None, None] * values


def over_states(
    system: System, terms: Tensor, lengths: list[int], labels: Labels
) -> Integral | None:
    """None if no gradient passes through the head."""
    window_of_frame = torch.repeat_interleave(torch.tensor(lengths)).to(terms.device)

    def mix(gates: Tensor) -> Tensor:
        return torch.einsum("fs,sfw->fw", gates[window_of_frame], terms)

    return _integrate(system, mix, lengths, labels, len(terms))


def over_frames(system: System, terms: Tensor, label: Labels) -> Integral | None:
    """For the frames of one window."""
    mixed = terms.sum(dim=0)
    return _integrate(system, lambda gates: gates.T * mixed, [len(mixed)], label, len(mixed))


def _integrate(
    system: System,
    mix: Callable[[Tensor], Tensor],
    lengths: list[int],
    labels: Labels,
    num_gates: int,
) -> Integral | None:
    def target(gates: Tensor) -> Tensor:
        if isinstance(labels, list):
            return -losses(system.emit(mix(gates), lengths), labels)
        logits = system.classify(mix(gates), lengths)
        return logits.gather(1, labels[:, None])[:, 0] - logits.mean(dim=1)

    ones = torch.ones(len(lengths), num_gates, device=system.mix.device)
    with torch.enable_grad():
        at_input = target(ones.clone().requires_grad_())
    if not at_input.requires_grad:
        return None
    at_input = at_input.detach()
    with torch.no_grad():
        differences = at_input - target(torch.zeros_like(ones))

    def cubed(roots: Tensor) -> Tensor:
        """The same straight path, walked slowly at first, where heads change fastest."""
        return target(roots**3)

    num_steps = _FIRST_STEPS
    while True:
        # One step at a time, so memory does not depend on their number.
        attributions = (
            IntegratedGradients(cubed)
            .attribute(
                ones, torch.zeros_like(ones), n_steps=num_steps, internal_batch_size=len(ones)
            )
            .detach()
        )
        error = (attributions.sum(dim=1) - differences).abs().sum()
        if error <= _TOLERANCE * differences.abs().sum() or num_steps >= _MOST_STEPS:
            return Integral(attributions, differences, num_steps)
        num_steps *= 2
