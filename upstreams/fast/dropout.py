"""Dropout. On a CPU torch's own spends a quarter of a finetuning step on drawing its masks."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_LEVELS = 1 << 16


def dropout(values: Tensor, rate: float) -> Tensor:
    num_dropped = round(rate * _LEVELS)
    if not (values.is_cpu and 0 < num_dropped < _LEVELS):
        return functional.dropout(values, rate)
    # Seeded by torch, so that whatever seeds or restores its generator holds here too.
    generator = np.random.SFC64(int(torch.randint(1 << 62, (), device="cpu")))
    levels = generator.random_raw(-(-values.numel() // 4)).view(np.uint16)[: values.numel()]
    kept = torch.from_numpy(levels >= num_dropped).view(values.shape)
    return (values * kept.view(torch.uint8)).mul_(_LEVELS / (_LEVELS - num_dropped))
