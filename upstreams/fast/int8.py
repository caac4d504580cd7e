"""Linear layers in int8, with a scale for each frame and for each output.

A few huge channels would use up the eight bits. Frames and weights are first rotated by the same
Hadamard matrix, which spreads each channel over many and leaves their product as it was.
"""

from functools import cache
from math import gcd

import torch
from torch import Tensor
from torch.nn import functional

from . import onednn

_ROTATED_CHANNELS = 32


class Int8Linear:
    def __init__(self, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> None:
        self._size, self._bias = gcd(weight.shape[1], _ROTATED_CHANNELS), bias.to(dtype)
        levels, scales = self._quantise(weight)
        self._matmul = onednn.int8_matmul(levels, scales.flatten() / self._size, dtype)

    def __call__(self, rows: Tensor, gelu: bool) -> Tensor:
        levels, scales = self._quantise(rows)
        sums = self._matmul(levels)
        rows = torch.addcmul(self._bias, sums, scales, out=sums)
        return functional.gelu(rows) if gelu else rows

    def _quantise(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        rotation = _hadamard(self._size, rows.dtype)
        rotated = onednn.linear(rows.reshape(-1, self._size), rotation).view(rows.shape)
        # 126 leaves room for bf16's rounding of the scale.
        scales = rotated.abs().amax(dim=-1, keepdim=True).clamp_min(1e-20) / 126
        return rotated.div_(scales).round_().to(torch.int8), scales


@cache
def _hadamard(size: int, dtype: torch.dtype) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(matrix, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    return onednn.pack(matrix.to(dtype))
