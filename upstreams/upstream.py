"""A loaded upstream: any module behind the same guarantees, with its shape measured."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .. import UserError
from .contract import (
    BF16_ERROR_LIMIT,
    SAMPLE_RATE,
    Stream,
    batches_within,
    probe_wave,
    relative_errors,
)
from .fast.encoder import PackedEncoder
from .fast.int8 import has_int8
from .fast.lanes import in_lanes, num_lanes
from .fast.onednn import has_bf16
from .fast.products import Products
from .joined import Joined
from .seeding import seeded
from .sources import Located

PRECISIONS = ("auto", "fp32", "bf16", "int8")
# Enough frames for efficient products; on a CPU, few enough that activations stay in cache.
_LANE_BATCH_SECONDS, _GPU_BATCH_SECONDS = 20, 320
# For modules that state no `min_samples`: enough for the usual windows and frame stacking.
_DEFAULT_MIN_SAMPLES = 1600
BATCH_MATE_TOLERANCE = 1e-4


class Upstream(nn.Module):
    """Takes any number of clips of any length; a clip's states depend on that clip alone."""

    def __init__(self, located: Located, precision: str = "auto", device: str = "cpu") -> None:
        super().__init__()
        if precision not in PRECISIONS:
            raise UserError.unknown("precision", precision, PRECISIONS)
        self.located = located
        # Some libraries reseed the global generators while building, and random weights must
        # come out the same in every process.
        with seeded(0):
            load_part = partial(Upstream, precision=precision, device=device)
            self.module = located.build(load_part) if located.card.parts else located.build()
            self.num_parameters = sum(parameter.numel() for parameter in self.parameters())
            self.register_buffer("_anchor", torch.zeros(0), persistent=False)
            self.requires_grad_(False).eval().to(device)
            with torch.no_grad():
                self._measure(precision)

    @property
    def name(self) -> str:
        return self.located.card.name

    @property
    def device(self) -> torch.device:
        return self.get_buffer("_anchor").device

    @property
    def streams(self) -> list[Stream]:
        return list(getattr(self.module, "streams", [Stream(self.width)]))

    @property
    def batch_samples(self) -> int:
        """How much audio keeps the device busy."""
        return self._lane_samples * self._num_lanes

    def batches(self, num_samples: Sequence[int]) -> list[slice]:
        """Runs of consecutive clips to pass together; even long clips give each lane one."""
        return batches_within(num_samples, self.batch_samples, self._num_lanes)

    @property
    def _num_lanes(self) -> int:
        has_lanes = self.device.type == "cpu" and isinstance(self.module, PackedEncoder)
        return num_lanes() if has_lanes else 1

    @property
    def _lane_samples(self) -> int:
        is_cpu = self.device.type == "cpu"
        return SAMPLE_RATE * (_LANE_BATCH_SECONDS if is_cpu else _GPU_BATCH_SECONDS)

    def forward(self, waves: Sequence[Tensor], states: Sequence[int] | None = None) -> list[Tensor]:
        """One fp32 `(states, frames, width)` tensor per clip, for all states or those named."""
        if states is not None and not (states and set(states) <= set(range(self.num_states))):
            raise UserError(
                f"{self.name} has states 0 to {self.num_states - 1}. Name some of them."
            )
        waves = [self._prepare(wave) for wave in waves]
        sizes = [max(len(wave), getattr(self.module, "padded_samples", 0)) for wave in waves]

        def encode(positions: Sequence[int]) -> list[Tensor]:
            own = [waves[position] for position in positions]
            budget = 0 if self.one_at_a_time else self._lane_samples
            batches = batches_within([sizes[position] for position in positions], budget)
            return [clip for batch in batches for clip in self._encode(own[batch], states)]

        if not (waves and isinstance(self.module, PackedEncoder)):
            return encode(range(len(waves)))
        if torch.is_grad_enabled() and any(t.requires_grad for t in (*waves, *self.parameters())):
            # All activations are kept anyway, and each further pass would convert every weight.
            return self._encode(waves, states)
        with torch.no_grad():
            # In train mode, lanes would draw their dropout in no fixed order.
            is_shared = self._num_lanes > 1 and not self.training
            return in_lanes(encode, sizes) if is_shared else encode(range(len(waves)))

    def facts(self) -> dict[str, Any]:
        """What a result records about its upstream."""
        card = self.located.card
        return {
            "name": card.name,
            "source": card.source,
            "revision": self.located.revision,
            "fingerprint": self.located.fingerprint,
            "licence": card.licence,
            "languages": card.languages,
            "pretrained_on": card.pretrained_on,
            "parameters": self.num_parameters,
            "states": self.num_states,
            "width": self.width,
            "frames_per_second": self.frames_per_second,
            "precision": self.precision,
            "bf16_error": None,
        } | {"int8_error" if self.precision == "int8" else "bf16_error": self.precision_error}

    def _prepare(self, wave: Tensor) -> Tensor:
        wave = torch.as_tensor(wave)
        if wave.ndim != 1 or not wave.is_floating_point():
            raise UserError(
                f"{self.name} got a {wave.dtype} clip of shape {tuple(wave.shape)}. "
                "Pass a list of one-dimensional float tensors: 16 kHz mono, within -1 and 1."
            )
        shortfall = min_samples(self.module) - len(wave)
        # Padding always copies, so a module that works in place cannot alter the caller's clip.
        return functional.pad(wave.to(self.device, torch.float32), (0, max(0, shortfall)))

    def _encode(self, waves: list[Tensor], states: Sequence[int] | None) -> list[Tensor]:
        if isinstance(self.module, Joined):
            return self.module(waves)
        packed = isinstance(self.module, PackedEncoder)
        mixed = self.precision == "bf16" and not packed
        with torch.autocast(self.device.type, torch.bfloat16, enabled=mixed):
            if packed:
                return self.module(waves, states)
            clips = self.module(waves)
        if fault := shape_fault(clips, len(waves)):
            raise UserError(
                f"{self.name} returned {fault}. Its forward must return a list with one "
                "(states, frames, width) tensor for each clip."
            )
        return [(clip if states is None else clip[list(states)]).float() for clip in clips]

    def _use(self, precision: str, keep_weights: bool = True) -> None:
        self.precision = precision
        if isinstance(self.module, PackedEncoder):
            is_int8 = precision == "int8"
            is_bf16 = precision == "bf16" or (is_int8 and has_bf16(self.device))
            dtype = torch.bfloat16 if is_bf16 else torch.float32
            self.module.products = Products(dtype, keep_weights, is_int8)

    def _measure(self, precision: str) -> None:
        wave = probe_wave()
        self.one_at_a_time = False
        if isinstance(self.module, Joined):
            reference = self.module.probe
        else:
            self._use("fp32", keep_weights=False)
            (reference,) = self([wave])
        self.num_states, num_frames, self.width = reference.shape
        self.frames_per_second = round(num_frames * SAMPLE_RATE / len(wave), 1)
        self.probe = reference.cpu()
        """The fp32 states of the fixed clip."""
        if isinstance(self.module, Joined):
            self._follow([part for part in self.module.states_of if part.num_parameters])
            return
        if not isinstance(self.module, PackedEncoder):
            self.one_at_a_time = self._depends_on_batch(wave, reference)

        self.precision_error: float | None = None
        """How far the fixed clip's states were from fp32 in the precision that was tried."""
        tried = precision if precision != "auto" else "bf16" if has_bf16(self.device) else "fp32"
        # Without weights there are no products worth speeding up.
        if tried != "fp32" and self.num_parameters:
            if tried == "int8":
                self._check_int8()
            self._use(tried)
            error = self.precision_error = self._error_on(wave, reference)
            if error is None and precision != "auto":
                raise UserError(f"{self.name} does not work in {tried}. Use precision=fp32.")
            if error is not None and (precision != "auto" or error <= BF16_ERROR_LIMIT):
                return
        self._use("fp32")

    def _check_int8(self) -> None:
        if not has_int8(self.device):
            raise UserError("precision=int8 needs an x86 CPU with VNNI. Use precision=auto.")
        if not isinstance(self.module, PackedEncoder):
            raise UserError(
                f"{self.name} runs its own forward, which has no int8 form. Use precision=auto."
            )

    def _follow(self, parts: list["Upstream"]) -> None:
        """One precision for all parts, since that is what a result and a cache key record."""
        errors = [part.precision_error for part in parts if part.precision_error is not None]
        self.precision_error = max(errors, default=None)
        precisions = {part.precision for part in parts}
        self.precision = precisions.pop() if len(precisions) == 1 else "fp32"
        for part in parts:
            if part.precision != self.precision:
                part._use(self.precision)

    def _depends_on_batch(self, wave: Tensor, reference: Tensor) -> bool:
        try:
            _, beside, _ = self([10 * wave.flip(0).repeat(2), wave, wave[: len(wave) // 4]])
        except (RuntimeError, ValueError):  # the module cannot take clips of unequal length
            return True
        return beside.shape != reference.shape or bool(
            relative_errors(beside, reference).max() > BATCH_MATE_TOLERANCE
        )

    def _error_on(self, wave: Tensor, reference: Tensor) -> float | None:
        try:
            error = relative_errors(self([wave])[0], reference).mean()
        except (RuntimeError, TypeError):  # the module uses an operation that bf16 lacks
            return None
        return float(error) if error.isfinite() else None


def runs_on(precision: str, device: torch.device) -> bool:
    return {"bf16": has_bf16(device), "int8": has_int8(device)}.get(precision, True)


def min_samples(module: nn.Module) -> int:
    return getattr(module, "min_samples", _DEFAULT_MIN_SAMPLES)


def shape_fault(clips: object, num_waves: int) -> str | None:
    """How a module's output breaks the contract, if it does."""
    if not isinstance(clips, list | tuple):
        return f"a {type(clips).__name__}"
    if len(clips) != num_waves:
        return f"{len(clips)} results for {num_waves} clips"
    for clip in clips:
        if not isinstance(clip, Tensor):
            return f"a list of {type(clip).__name__}"
        if clip.ndim != 3 or 0 in clip.shape:
            return f"a tensor of shape {tuple(clip.shape)}"
    return None
