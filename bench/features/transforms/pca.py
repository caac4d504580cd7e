"""Principal components, separately for each stream."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .... import UserError
from ....upstreams.contract import Stream
from . import Frames


class Pca(nn.Module):
    """Centres each stream and projects it on its first principal components, without whitening."""

    def __init__(self, streams: Sequence[Stream], num_components: int) -> None:
        super().__init__()
        self._widths = [stream.width for stream in streams]
        self.streams = [Stream(min(num_components, width)) for width in self._widths]
        self._parts = [_Projection(width, min(num_components, width)) for width in self._widths]
        self.parts = nn.ModuleList(self._parts)

    def forward(self, frames: Tensor) -> Tensor:
        columns = frames.split(self._widths, dim=1)
        return torch.cat([part(x) for part, x in zip(self._parts, columns, strict=True)], dim=1)

    def fit(self, frames: Frames) -> None:
        sums = [torch.zeros_like(part.mean, dtype=torch.float64) for part in self._parts]
        products = [total.new_zeros(len(total), len(total)) for total in sums]
        count = 0
        for batch in frames():
            count += len(batch)
            columns = batch.double().split(self._widths, dim=1)
            for total, product, x in zip(sums, products, columns, strict=True):
                total += x.sum(dim=0)
                product.addmm_(x.T, x)
        if count <= (needed := max(stream.width for stream in self.streams)):
            raise UserError(
                f"pca needs more than {needed:,} frames, and train has {count:,}. "
                "Lower pca, or train on more audio."
            )
        for part, total, product in zip(self._parts, sums, products, strict=True):
            mean = total / count
            part.fit(mean, product / count - mean.outer(mean))


class _Projection(nn.Module):
    mean: Tensor
    basis: Tensor

    def __init__(self, width: int, num_components: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("basis", torch.zeros(width, num_components))

    def forward(self, frames: Tensor) -> Tensor:
        return (frames - self.mean) @ self.basis

    def fit(self, mean: Tensor, covariance: Tensor) -> None:
        basis = torch.linalg.eigh(covariance)[1].flip(1)[:, : self.basis.shape[1]]
        # An eigenvector's sign is the solver's choice; its largest entry is made positive.
        largest = basis.gather(0, basis.abs().argmax(dim=0, keepdim=True))
        self.mean.copy_(mean)
        self.basis.copy_(basis * largest.sign())
