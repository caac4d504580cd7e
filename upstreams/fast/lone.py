"""A batch of one clip whose length is not known, as a model sees it while it is exported.

A `Packing` works out its tables on the host, which would fix the length in the traced graph. So
would `len(tensor)`, where `tensor.shape[0]` does not.
"""

import torch
from torch import Tensor

from .packing import Packing


class Lone(Packing):
    """It has those methods that inference calls, and its `lengths` are a tensor."""

    def __init__(self, num_rows: int, device: torch.device) -> None:
        self.num_rows, self.device = num_rows, device
        self.lengths = torch.full((1,), num_rows, device=device)  # pyright: ignore[reportAttributeAccessIssue]

    @property
    def counts(self) -> Tensor:
        return torch.as_tensor(self.lengths)[:, None]

    @property
    def ends(self) -> Tensor:
        return torch.cat([torch.zeros_like(self.counts), self.counts - 1], dim=1)

    @property
    def is_padding(self) -> Tensor:
        return torch.zeros(1, self.num_rows, dtype=torch.bool, device=self.device)

    def padded(self, rows: Tensor) -> Tensor:
        return rows[None]

    def sums(self, rows: Tensor) -> Tensor:
        return rows.sum(dim=0, keepdim=True)

    def maxima(self, rows: Tensor) -> Tensor:
        return rows.amax(dim=0, keepdim=True)

    def softmax(self, scores: Tensor, dtype: torch.dtype) -> Tensor:
        return scores.softmax(dim=0, dtype=dtype)

    def spread(self, values: Tensor) -> Tensor:
        return values.expand(self.num_rows, *values.shape[1:])
