"""Matrix products: the one place where precision and hardware-specific kernels are chosen."""

import platform
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
_TYPICAL_ROWS = 1024


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies bf16 itself; emulation is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return device.type == "cpu" and any(capabilities.get(k) for k in ("avx512_bf16", "amx_bf16"))


class Products:
    """Applies linear layers in `dtype`; the weights themselves stay fp32.

    Where no gradient is needed, each layer's weights are converted once and, on x86, laid out for
    oneDNN, whose rows do not depend on how many others share the product.
    """

    def __init__(self, dtype: torch.dtype, keep_weights: bool = True) -> None:
        self.dtype, self._keep_weights = dtype, keep_weights
        self._kept: dict[nn.Module, tuple[list[tuple[int, int]], Tensor, Tensor]] = {}

    def __reduce__(self) -> tuple[type, tuple[torch.dtype, bool]]:
        # oneDNN's layouts can be neither copied nor pickled.
        return Products, (self.dtype, self._keep_weights)

    def linear(self, rows: Tensor, *layers: nn.Module, gelu: bool = False) -> Tensor:
        """Apply `layers` side by side to the last axis of `rows`."""
        rows = rows.to(self.dtype)
        parameters = [parameter for layer in layers for parameter in layer.parameters()]
        learns = torch.is_grad_enabled() and any(t.requires_grad for t in (rows, *parameters))
        if learns or not self._keep_weights:
            # Fused optimisers change weights without marking them, so a kept copy would go stale.
            self._kept.pop(layers[0], None)
            weight, bias = self._join(layers)
        else:
            weight, bias = self._frozen(layers, parameters)
        if weight.is_mkldnn:
            fused = ("gelu", [], "none") if gelu else ("none", [], "")
            return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, *fused)
        rows = functional.linear(rows, weight, bias)
        return functional.gelu(rows) if gelu else rows

    def conv(self, frames: Tensor, conv: Any, gelu: bool = False) -> Tensor:
        """An unpadded convolution of `(..., time, channels)`, as a product over its windows."""
        windows = frames.to(self.dtype).unfold(-2, conv.kernel_size[0], conv.stride[0])
        return self.linear(windows.transpose(-1, -2).flatten(-2).contiguous(), conv, gelu=gelu)

    def _join(self, layers: tuple[nn.Module, ...]) -> tuple[Tensor, Tensor]:
        weights, biases = zip(*map(_matrix, layers), strict=True)
        weights = [weight.to(self.dtype) for weight in weights]
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        return weight, torch.cat(biases).to(self.dtype)

    @torch.no_grad()
    def _frozen(
        self, layers: tuple[nn.Module, ...], parameters: list[nn.Parameter]
    ) -> tuple[Tensor, Tensor]:
        stamp = [(parameter.data_ptr(), parameter._version) for parameter in parameters]
        kept = self._kept.get(layers[0])
        if kept is None or kept[0] != stamp:
            weight, bias = self._join(layers)
            native = self.dtype == torch.float32 or has_bf16(weight.device)
            if _HAS_ONEDNN and weight.is_cpu and native:
                weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _TYPICAL_ROWS)
            kept = self._kept[layers[0]] = stamp, weight, bias
        return kept[1:]


def _matrix(layer: Any) -> tuple[Tensor, Tensor]:
    weight = layer.weight
    if hasattr(layer, "get_delta_weight"):  # wrapped by peft for LoRA
        weight = weight + sum(layer.get_delta_weight(name) for name in layer.active_adapters)
    if weight.ndim == 3:
        weight = weight.transpose(1, 2).flatten(1)
    return weight, weight.new_zeros(len(weight)) if layer.bias is None else layer.bias
