"""oneDNN's x86 kernels. Each function gives torch's own result, and runs torch's own elsewhere.

On x86, torch gives float32 products to MKL, which on AMD processors is half as fast as oneDNN.
"""

import platform
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

IS_PRESENT = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
TYPICAL_ROWS = 1024


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies bf16 itself; emulation is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return device.type == "cpu" and any(capabilities.get(k) for k in ("avx512_bf16", "amx_bf16"))


def takes(tensor: Tensor) -> bool:
    native = tensor.dtype == torch.bfloat16 and tensor.is_cpu and has_bf16(tensor.device)
    return IS_PRESENT and tensor.is_cpu and (native or tensor.dtype == torch.float32)


def pack(weight: Tensor) -> Tensor:
    """A fixed weight for `linear`, laid out so that a row's result ignores the other rows."""
    if not takes(weight):
        return weight
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), TYPICAL_ROWS)


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None, gelu: bool = False) -> Tensor:
    if weight.is_mkldnn:
        return _product(rows, weight, bias, gelu)
    if rows.dtype == torch.float32 and takes(rows) and not torch.is_autocast_enabled("cpu"):
        dense = weight if weight.T.is_contiguous() else weight.contiguous()  # either order will do
        rows = _Linear.apply(rows.flatten(0, -2), dense, bias).unflatten(0, rows.shape[:-1])
    else:
        rows = functional.linear(rows, weight, bias)
    return functional.gelu(rows) if gelu else rows


def pack_conv(weight: Tensor, stride: int, groups: int) -> Tensor:
    """A fixed `(outputs, inputs, kernel)` weight, which oneDNN `takes`, for `conv`."""
    size = [1, groups * weight.shape[1], 1, TYPICAL_ROWS]
    return torch.ops.mkldnn._reorder_convolution_weight(
        weight.detach()[:, :, None].contiguous(), [0, 0], [1, stride], [1, 1], groups, size
    )


def conv(
    image: Tensor, weight: Tensor, bias: Tensor, stride: int, groups: int, gelu: bool
) -> Tensor:
    """Along the last axis of a channels-last image."""
    if weight.is_mkldnn:
        return torch.ops.mkldnn._convolution_pointwise(
            image, weight, bias, [0, 0], [1, stride], [1, 1], groups, *_fused(gelu)
        )
    weight = weight[:, :, None]
    if weight.shape[1] > 1:
        weight = weight.contiguous(memory_format=torch.channels_last)
    else:  # oneDNN's channels-last bf16 kernel would never return
        image = image.contiguous()
    with _whole_mantissa() if image.is_cuda else nullcontext():
        image = functional.conv2d(image, weight, bias, (1, stride), groups=groups)
    return functional.gelu(image) if gelu else image


@contextmanager
def _whole_mantissa() -> Iterator[None]:
    """By default cuDNN keeps only 10 bits of fp32."""
    settings = cast(Any, torch.backends.cudnn).conv
    before, settings.fp32_precision = settings.fp32_precision, "ieee"
    try:
        yield
    finally:
        settings.fp32_precision = before


def softmax(logits: Tensor) -> Tensor:
    if logits.requires_grad or not takes(logits):
        return logits.softmax(dim=-1)
    return logits.to_mkldnn().softmax(dim=-1).to_dense()


def _fused(gelu: bool) -> tuple[str, list, str]:
    return ("gelu", [], "none") if gelu else ("none", [], "")


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None, gelu: bool = False) -> Tensor:
    """`left @ right.T + bias`, without a gradient."""
    return torch.ops.mkldnn._linear_pointwise(left, right, bias, *_fused(gelu))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        return _product(rows, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:  # pyright: ignore[reportIncompatibleMethodOverride]
        (grad,), (rows, weight) = grads, ctx.saved_tensors
        for_rows, for_weight, for_bias = ctx.needs_input_grad
        return (
            _product(grad, weight.T) if for_rows else None,
            _product(grad.T, rows.T) if for_weight else None,
            grad.sum(0) if for_bias else None,
        )
