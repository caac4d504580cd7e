"""Synchronised batch norm that, unlike `nn.SyncBatchNorm`, also runs on CPUs."""

from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor, nn
from torch.nn import functional

# A channel that varies less than this over the batch is constant.
CONSTANT_VARIANCE = 1e-8
# Far above any gradient of ordinary training. A batch of only two or three distinct frames
# amplifies its gradient at every layer, and would otherwise pass 1e30.
GRADIENT_LIMIT = 1e6


class BatchNorm(nn.BatchNorm1d):
    """Normalises (rows, channels). Ranks may hold different numbers of rows.

    In training every rank must run each forward and backward pass; evaluation is local.
    """

    def forward(self, input: Tensor) -> Tensor:
        mean, variance = self.running_mean, self.running_var
        assert mean is not None and variance is not None and self.momentum is not None
        if not self.training or (len(input) == 1 and not _has_other_ranks()):
            # A lone row has no variance. The copies keep later updates out of its backward pass.
            return functional.batch_norm(
                input, mean.clone(), variance.clone(), self.weight, self.bias, eps=self.eps
            )
        with torch.no_grad():
            count, batch_mean, batch_variance = _batch_statistics(input, mean.dtype)
            mean.lerp_(batch_mean, self.momentum)
            variance.lerp_(batch_variance * (count / (count - 1)), self.momentum)
        return _Normalise.apply(
            input, self.weight, self.bias, count, batch_mean, batch_variance, self.eps
        )


def _has_other_ranks() -> bool:
    return distributed.is_initialized() and distributed.get_world_size() > 1


def _batch_statistics(rows: Tensor, dtype: torch.dtype) -> tuple[Tensor | int, Tensor, Tensor]:
    """The number of rows, and their mean and biased variance, over all ranks."""
    # The kernel returns the precision of the running statistics it is handed.
    unused = rows.new_zeros(2, rows.shape[1], dtype=dtype)
    mean, variance = torch.batch_norm_update_stats(rows, unused[0], unused[1], 0.0)
    if not _has_other_ranks():
        return len(rows), mean, variance
    mean = mean.double()
    sums = len(rows) * torch.stack([torch.ones_like(mean), mean, variance + mean.square()])
    distributed.all_reduce(sums)
    mean, mean_square = sums[1:] / sums[0]
    variance = (mean_square - mean.square()).clamp(min=0)
    return sums[0].to(dtype), mean.to(dtype), variance.to(dtype)


class _Normalise(torch.autograd.Function):
    """Applies the batch's own statistics, and differentiates through them."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weight: Tensor,
        bias: Tensor,
        count: Tensor | int,
        mean: Tensor,
        variance: Tensor,
        eps: float,
    ) -> Tensor:
        ctx.save_for_backward(rows, weight, mean, variance)
        ctx.count, ctx.eps = count, eps
        return functional.batch_norm(rows, mean, variance, weight, bias, eps=eps)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, mean, variance = ctx.saved_tensors
        inverse_std = (variance + ctx.eps).rsqrt()
        # A constant channel would multiply its gradient by 1/sqrt(eps) at every layer, which
        # overflows on a silent batch. It passes none.
        weight = weight * (variance > CONSTANT_VARIANCE)
        grad_rows, grad_weight, grad_bias = torch.ops.aten.native_batch_norm_backward(
            grads[0].contiguous(), rows, weight, None, None, mean, inverse_std, True, ctx.eps,
            [True, True, True],
        )  # fmt: skip
        if _has_other_ranks():
            # The kernel subtracted this rank's two gradient means; swap in those of all ranks.
            own = torch.stack([grad_weight, grad_bias])
            total = own.clone()
            distributed.all_reduce(total)
            slope, offset = (own / len(rows) - total / ctx.count) * weight * inverse_std
            grad_rows += functional.batch_norm(rows, mean, variance, slope, offset, eps=ctx.eps)
        grad_rows.clamp_(-GRADIENT_LIMIT, GRADIENT_LIMIT)
        return grad_rows, grad_weight, grad_bias, None, None, None, None
