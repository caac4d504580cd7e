"""The matrix products over all frames of a batch, where a frame head spends most of its time."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def frame_linear(frames: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear` on (frames, channels).

    On x86, torch gives float32 products to MKL, which on AMD processors is half as fast as oneDNN.
    """
    if (
        frames.is_cpu
        and frames.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    ):
        dense = weight if weight.T.is_contiguous() else weight.contiguous()  # either order will do
        return _OneDnnLinear.apply(frames, dense, bias)
    return functional.linear(frames, weight, bias)


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right.T + bias`, without a gradient."""
    return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, frames: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(frames, weight)
        return _product(frames, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,), (frames, weight) = grads, ctx.saved_tensors
        for_frames, for_weight, for_bias = ctx.needs_input_grad
        return (
            _product(grad, weight.T) if for_frames else None,
            _product(grad.T, frames.T) if for_weight else None,
            grad.sum(0) if for_bias else None,
        )
