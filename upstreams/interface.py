"""What `Upstream` and finetuning ask of a module, whatever its kind."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .. import UserError
from .contract import shape_fault
from .counting import Count
from .devices import send
from .fast.cuda import without_cudnn_attention
from .precisions import HALF_TYPES


class Calibration(NamedTuple):
    """What the fixed clip showed."""

    probe: Tensor
    counts: list[Count | None]
    """What it takes to compute each state."""
    precision: str
    precision_error: float | None


class Encoder(nn.Module):
    """The defaults for finetuning follow the conventions that a plugin is asked to keep."""

    is_packed = False
    """Whether it is on the fast path: it needs no padding, runs in lanes and has an int8 form."""
    calibration: Calibration | None = None
    """Set by an encoder that need not run the fixed clip to know."""
    cnn_names: Sequence[str] = ("feature_extractor",)
    part_samples: int | None = None
    """It encodes a longer clip in equal parts, as `tensor_split` cuts them."""

    def encode(self, waves: list[Tensor], states: Sequence[int] | None) -> list[Tensor]:
        """One fp32 `(states, frames, width)` tensor per clip, for all states or those named."""
        raise NotImplementedError

    def encode_lone(self, wave: Tensor, states: Sequence[int]) -> Tensor:
        """The same for one part, in plain fp32, in a way that can be traced at any length."""
        return self.encode([wave], states)[0]

    def set_precision(self, precision: str, device: torch.device, is_plain: bool) -> None:
        """If `is_plain`, it keeps no converted weights, and joins no clips for the device."""
        raise NotImplementedError

    def blocks(self) -> list[nn.Module]:
        lists = [part for part in self.modules() if isinstance(part, nn.ModuleList)]
        return list(max(lists, key=num_parameters, default=[]))

    def cnn(self) -> list[nn.Module]:
        """The convolutions that turn the signal into frames."""
        return [
            part for path, part in self.named_modules() if path.split(".")[-1] in self.cnn_names
        ]

    def final_norms(self) -> list[nn.Module]:
        """What follows the last block, and trains with it."""
        return []

    def fixed_modules(self) -> list[nn.Module]:
        """Those whose weights are constants, and never train."""
        return []

    def enable_checkpointing(self) -> None:
        """Recompute each block's activations in the backward pass."""
        for block in self.blocks():
            forward: Any = partial(
                checkpoint, block.forward, use_reentrant=False, context_fn=_in_both_passes
            )
            block.forward = forward


class PlainEncoder(Encoder):
    """Adapts any module that follows the upstream contract. Its 16 bits are autocast."""

    def __init__(self, module: nn.Module, name: str) -> None:
        super().__init__()
        self.module, self._name, self._half_type = module, name, None
        self.cnn_names = getattr(module, "cnn_names", self.cnn_names)

    def encode(self, waves: list[Tensor], states: Sequence[int] | None) -> list[Tensor]:
        with (
            torch.autocast(waves[0].device.type, self._half_type, self._half_type is not None),
            without_cudnn_attention(),
        ):
            clips = self.module(waves)
        if fault := shape_fault(clips, len(waves)):
            raise UserError(
                f"{self._name} returned {fault}. Its forward must return a list with one "
                "(states, frames, width) tensor for each clip."
            )
        if states is not None and list(states) != list(range(len(clips[0]))):
            indices = send(list(states), clips[0].device)
            clips = [clip.index_select(0, indices) for clip in clips]
        return [clip.float() for clip in clips]

    def set_precision(self, precision: str, device: torch.device, is_plain: bool) -> None:
        self._half_type = HALF_TYPES.get(precision)


def _in_both_passes() -> tuple[Any, Any]:
    """A recomputation fails if it takes another attention kernel than the forward pass did."""
    return without_cudnn_attention(), without_cudnn_attention()


def num_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
