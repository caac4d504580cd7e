"""How many operations a forward pass needs, and how many a second the hardware can do."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from ...upstreams.fast.matmuls import Matmuls
from ...upstreams.upstream import Upstream
from .timing import seconds_of

# Rows, inputs and outputs.
_SHAPES = {
    "cpu": [(2048, 768, 3072), (4096, 1024, 1024), (2048, 2048, 2048)],
    "cuda": [(8192, 8192, 8192)],
}
_REPEATS = 5


def operations(upstream: Upstream, waves: Sequence[Tensor]) -> int:
    """Of all products, convolutions and attention, counted on tensors that hold no values."""
    module: Any = upstream.module
    named = [*module.named_parameters(), *module.named_buffers()]
    hollow = {name: tensor.to("meta") for name, tensor in named}
    products, module.matmuls = module.matmuls, Matmuls(torch.float32, cache_weights=False)
    try:
        by_length = {}
        for length in {len(wave) for wave in waves}:
            clip = torch.empty(max(length, module.min_samples), device="meta")
            with FlopCounterMode(display=False) as counter:
                torch.func.functional_call(module, hollow, ([clip],))
            by_length[length] = counter.get_total_flops()
    finally:
        module.matmuls = products
    return sum(by_length[len(wave)] for wave in waves)


@torch.no_grad()
def peak_operations_per_second(upstream: Upstream) -> float:
    """The single fastest of several large products, with the weights laid out beforehand."""
    module: Any = upstream.module
    dtype, device = module.matmuls.dtype, upstream.device
    products, rates = Matmuls(dtype, int8=upstream.precision == "int8"), []
    for num_rows, inputs, outputs in _SHAPES[device.type]:
        layer = nn.Linear(inputs, outputs, device=device)
        rows = torch.randn(num_rows, inputs, dtype=dtype, device=device)
        for _ in range(_REPEATS):
            seconds = seconds_of(lambda rows=rows, layer=layer: products.linear(rows, layer))
            rates.append(2 * num_rows * inputs * outputs / seconds)
    return max(rates)
