"""Linear layers in int8, with a scale for each frame and for each output.

A few huge channels would use up the eight bits. Frames and weights are first turned by the same
Hadamard matrix, which spreads each channel over many and leaves their product as it was.
"""

from functools import cache
from math import gcd

import torch
from torch import Tensor
from torch.nn import functional

from . import onednn

_TURNED_CHANNELS = 32


def has_int8(device: torch.device) -> bool:
    """Without VNNI, sums of int8 products saturate."""
    capabilities = torch.cpu.get_capabilities()
    has_vnni = any(capabilities.get(name) for name in ("avx512_vnni", "avx_vnni"))
    return onednn.IS_PRESENT and device.type == "cpu" and has_vnni


class Int8Linear:
    def __init__(self, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> None:
        self._size, self._bias = gcd(weight.shape[1], _TURNED_CHANNELS), bias.to(dtype)
        levels, steps = self._quantised(weight)
        self._weight = torch.ops.onednn.qlinear_prepack(
            levels, [onednn.TYPICAL_ROWS, weight.shape[1]]
        )
        self._steps = steps.flatten() / self._size
        self._zeros = torch.zeros(len(weight), dtype=torch.long)

    def __call__(self, rows: Tensor, gelu: bool) -> Tensor:
        levels, steps = self._quantised(rows)
        # oneDNN has fast kernels only for unsigned frames.
        unsigned = levels.view(torch.uint8).add_(128)
        sums = torch.ops.onednn.qlinear_pointwise(
            unsigned, 1.0, 128, self._weight, self._steps, self._zeros, None, 1.0, 0, rows.dtype,
            "none", [], "",
        )  # fmt: skip
        rows = torch.addcmul(self._bias, sums, steps, out=sums)
        return functional.gelu(rows) if gelu else rows

    def _quantised(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        turn = _hadamard(self._size, rows.dtype)
        turned = onednn.linear(rows.reshape(-1, self._size), turn).view(rows.shape)
        # 126 leaves room for bf16's rounding of the step.
        steps = turned.abs().amax(dim=-1, keepdim=True).clamp_min(1e-20) / 126
        return turned.div_(steps).round_().to(torch.int8), steps


@cache
def _hadamard(size: int, dtype: torch.dtype) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(matrix, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    return onednn.pack(matrix.to(dtype))
