"""oneDNN's x86 kernels, through torch's private operators.

On x86, torch gives float32 matmuls to MKL, which on AMD processors is half as fast as oneDNN.
Each function falls back to plain torch on other hardware, or if its kernel fails the self-test.
"""

import platform
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.compiler import is_exporting
from torch.nn import functional

from .selftest import Random, SelfTest, Trial

IS_PRESENT = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
TYPICAL_ROWS = 1024
_SMALL_PRODUCT = 16**3


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies bf16 itself; emulation is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return device.type == "cpu" and any(capabilities.get(k) for k in ("avx512_bf16", "amx_bf16"))


def has_int8(device: torch.device) -> bool:
    """Without VNNI, sums of int8 products saturate."""
    capabilities = torch.cpu.get_capabilities()
    has_vnni = any(capabilities.get(name) for name in ("avx512_vnni", "avx_vnni"))
    return IS_PRESENT and device.type == "cpu" and has_vnni


def is_native(tensor: Tensor) -> bool:
    """Whether oneDNN has fast kernels for the tensor's device and dtype."""
    native = tensor.dtype == torch.bfloat16 and tensor.is_cpu and has_bf16(tensor.device)
    return IS_PRESENT and tensor.is_cpu and (native or tensor.dtype == torch.float32)


def _uses(kernel: str, tensor: Tensor) -> bool:
    return is_native(tensor) and not is_exporting() and SELF_TEST.passes(kernel, tensor.dtype)


def pack(weight: Tensor) -> Tensor:
    """Prepack a fixed weight for `linear`. A row's result then ignores the other rows."""
    return _pack(weight) if _uses("matmul", weight) else weight


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None, gelu: bool = False) -> Tensor:
    if weight.is_mkldnn:
        return _matmul(rows, weight, bias, gelu)
    is_fp32 = rows.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if is_fp32 and _uses("matmul", rows):
        dense = weight if weight.T.is_contiguous() else weight.contiguous()  # either order will do
        rows = _Linear.apply(rows.flatten(0, -2), dense, bias).unflatten(0, rows.shape[:-1])
    else:
        rows = functional.linear(rows, weight, bias)
    return functional.gelu(rows) if gelu else rows


def bmm(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """Batched products, without a gradient."""
    # torch would choose the kernel for smaller ones by how many there are.
    is_large = left.shape[1] * left.shape[2] * right.shape[2] > _SMALL_PRODUCT
    is_served = is_large and left.dtype == torch.float32 and _uses("batched matmul", left)
    return _bmm(left, right, out) if is_served else torch.bmm(left, right, out=out)


def pack_conv(weight: Tensor, stride: int, groups: int) -> Tensor:
    """Prepack a fixed `(outputs, inputs, kernel)` weight for `conv`."""
    return _pack_conv(weight, stride, groups) if _uses("convolution", weight) else weight


def conv(
    image: Tensor, weight: Tensor, bias: Tensor, stride: int, groups: int, gelu: bool
) -> Tensor:
    """Convolve along the last axis of a channels-last image."""
    if weight.is_mkldnn:
        return torch.ops.mkldnn._convolution_pointwise(
            image, weight, bias, [0, 0], [1, stride], [1, 1], groups, *_fused(gelu)
        )
    weight = weight[:, :, None]
    if weight.shape[1] > 1:
        weight = weight.contiguous(memory_format=torch.channels_last)
    else:  # oneDNN's channels-last bf16 kernel would never return
        image = image.contiguous()
    image = functional.conv2d(image, weight, bias, (1, stride), groups=groups)
    return functional.gelu(image) if gelu else image


def softmax(logits: Tensor) -> Tensor:
    if logits.requires_grad or not _uses("softmax", logits):
        return logits.softmax(dim=-1)
    return _softmax(logits)


def int8_matmul(weight: Tensor, scales: Tensor, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """A function for `rows @ weight.T * scales` in `dtype`. It may overwrite its int8 `rows`."""
    if SELF_TEST.passes("int8 matmul", dtype):
        return _int8_matmul(weight, scales, dtype)
    weight = weight.float()
    return lambda rows: (linear(rows.float(), weight) * scales).to(dtype)


def _pack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), TYPICAL_ROWS)


def _pack_conv(weight: Tensor, stride: int, groups: int) -> Tensor:
    size = [1, groups * weight.shape[1], 1, TYPICAL_ROWS]
    return torch.ops.mkldnn._reorder_convolution_weight(
        weight.detach()[:, :, None].contiguous(), [0, 0], [1, stride], [1, 1], groups, size
    )


def _bmm(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """torch gives these to oneDNN only with leave to round to bf16, which only AMX makes use of."""
    switch: Any = torch.backends.mkldnn.matmul  # pyright: ignore[reportAttributeAccessIssue]
    before, switch.fp32_precision = switch.fp32_precision, "bf16"
    try:
        return torch.bmm(left, right, out=out)
    finally:
        switch.fp32_precision = before


def _softmax(logits: Tensor) -> Tensor:
    return logits.to_mkldnn().softmax(dim=-1).to_dense()


def _int8_matmul(weight: Tensor, scales: Tensor, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    packed = torch.ops.onednn.qlinear_prepack(weight, [TYPICAL_ROWS, weight.shape[1]])
    zeros = torch.zeros(len(weight), dtype=torch.long)

    def multiply(rows: Tensor) -> Tensor:
        unsigned = rows.view(torch.uint8).add_(128)  # only these have fast kernels
        return torch.ops.onednn.qlinear_pointwise(
            unsigned, 1.0, 128, packed, scales, zeros, None, 1.0, 0, dtype, *_fused(False)
        )

    return multiply


def _fused(gelu: bool) -> tuple[str, list, str]:
    return ("gelu", [], "none") if gelu else ("none", [], "")


def _matmul(left: Tensor, right: Tensor, bias: Tensor | None = None, gelu: bool = False) -> Tensor:
    """`left @ right.T + bias`, without a gradient."""
    return torch.ops.mkldnn._linear_pointwise(left, right, bias, *_fused(gelu))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        return _matmul(rows, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:  # pyright: ignore[reportIncompatibleMethodOverride]
        (grad,), (rows, weight) = grads, ctx.saved_tensors
        for_rows, for_weight, for_bias = ctx.needs_input_grad
        return (
            _matmul(grad, weight.T) if for_rows else None,
            _matmul(grad.T, rows.T) if for_weight else None,
            grad.sum(0) if for_bias else None,
        )


def _try_matmul(random: Random) -> Iterator[tuple[Tensor, Tensor]]:
    rows, weight, bias = random(37, 64), random(48, 64) / 8, random(48)
    expected = functional.linear(rows.double(), weight.double(), bias.double())
    yield _matmul(rows, _pack(weight), bias), expected
    yield _matmul(rows[None], _pack(weight), bias, gelu=True), functional.gelu(expected)[None]
    if rows.dtype == torch.float32:  # the layouts of training
        yield _matmul(rows, weight, bias), expected
        yield _matmul(weight.T, weight.T), weight.T.double() @ weight.double()


def _try_bmm(random: Random) -> Iterator[tuple[Tensor, Tensor]]:
    weights, rows, errors = random(3, 30, 256), random(3, 32, 256), random(3, 30, 32)
    for left, right in (weights, rows.mT), (errors, rows):
        yield _bmm(left, right), left.double() @ right.double()


def _try_conv(random: Random) -> Iterator[tuple[Tensor, Tensor]]:
    for stride, groups, gelu in (2, 1, False), (1, 2, True):
        image = random(1, 1, 37, 32).permute(0, 3, 1, 2)
        weight, bias = random(32, 32 // groups, 3) / 8, random(32)
        operands = image.double(), weight[:, :, None].double(), bias.double()
        expected = functional.conv2d(*operands, (1, stride), groups=groups)
        found = conv(image, _pack_conv(weight, stride, groups), bias, stride, groups, gelu)
        yield found, functional.gelu(expected) if gelu else expected


def _try_softmax(random: Random) -> Iterator[tuple[Tensor, Tensor]]:
    logits = random(2, 5, 37)
    yield _softmax(logits), logits.double().softmax(dim=-1)


def _try_int8(random: Random) -> Iterator[tuple[Tensor, Tensor]]:
    rows, weight = ((126 * random(size, 64).tanh()).to(torch.int8) for size in (37, 48))
    scales = random(48).abs()
    expected = rows.double() @ weight.double().T * scales
    yield _int8_matmul(weight, scales.float(), scales.dtype)(rows), expected


def _trials() -> dict[tuple[str, torch.dtype], Trial]:
    """Of the kernels that this processor can run."""
    cpu = torch.device("cpu")
    trials: dict[str, Trial] = {
        "matmul": _try_matmul,
        "convolution": _try_conv,
        "softmax": _try_softmax,
    }
    trials |= {"int8 matmul": _try_int8} if has_int8(cpu) else {}
    dtypes = [torch.float32, torch.bfloat16] if has_bf16(cpu) else [torch.float32]
    found = {(kernel, dtype): trial for kernel, trial in trials.items() for dtype in dtypes}
    if has_bf16(cpu) and not torch.cpu.get_capabilities().get("amx_bf16"):
        found["batched matmul", torch.float32] = _try_bmm
    return found


SELF_TEST = SelfTest(_trials)
