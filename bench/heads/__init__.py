"""Heads turn hidden states into logits. docs/extending.md shows how to write one.

A head is a `torch.nn.Module` built as `Head(width, num_classes, **head_options)`. Its `forward`
maps one `(frames, width)` tensor for each clip to `(clips, num_classes)`. What else it can do or
needs is stated once: for a built-in head in `HEADS`, and for any other on its class.
"""

import pkgutil
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ... import UserError
from .spec import HeadSpec, spec_of_class

if TYPE_CHECKING:
    from torch import Tensor

Batches = Callable[[], Iterable[tuple[list["Tensor"], "Tensor"]]]
"""Each call is one pass over a split, in the same order: clips' frames, and their classes."""

_SMALL_TDNN = {"channels": "16", "pooled_channels": "16", "embedding_size": "8"}
_SMALL_UBM = {"gaussians": "2"}
_classical = partial(HeadSpec, kind="fitted", exports=False)

HEADS = {
    spec.name: spec
    for spec in (
        HeadSpec("linear", ".heads.linear:Linear", lr=1e-2, pools_first=True, stacks=True),
        HeadSpec("xvector", ".heads.xvector:XVector", embeds=True, probe_options=_SMALL_TDNN),
        HeadSpec("ecapa", ".heads.ecapa:Ecapa", embeds=True, probe_options=_SMALL_TDNN),
        HeadSpec("mhfa", ".heads.mhfa:Mhfa", all_states=True, embeds=True),
        HeadSpec("ctc", ".heads.ctc:Ctc", objective="ctc", writes_tokens=True),
        HeadSpec(
            "lda",
            ".heads.lda:Lda",
            "fitted",
            pools_first=True,
            pools_deviations=True,
            all_states=True,
            takes_classifier=True,
        ),
        HeadSpec(
            "codebook",
            ".heads.codebook:Codebook",
            "fitted",
            all_states=True,
            takes_classifier=True,
            is_heavy=True,
            probe_options={"units": "4"},
        ),
        _classical("gmm", ".heads.classical.gmm:Gmm", probe_options=_SMALL_UBM),
        _classical("gsv", ".heads.classical.gsv:Gsv", probe_options=_SMALL_UBM),
        _classical(
            "ivector",
            ".heads.classical.ivector:IVector",
            probe_options=_SMALL_UBM | {"dimensions": "2", "iterations": "2"},
        ),
        _classical(
            "prlm",
            ".heads.classical.prlm:Prlm",
            needs_tokens=True,
            probe_options={"counts": "best"},
        ),
        HeadSpec(
            "zero-shot",
            ".systems.zero_shot:ZeroShot",
            "zero-shot",
            is_network=False,
            pools_first=True,
            needs_train=False,
            runner=".systems.zero_shot_runner:ZeroShotRunner",
        ),
        # Its fingerprint gets a new number whenever the words' times would change.
        HeadSpec(
            "recogniser", ".systems.lyrics:Lyrics", "recogniser", False, fingerprint="anchors-1"
        ),
    )
}
_TRAINING_FREE = [
    module.name
    for module in pkgutil.iter_modules([str(Path(__file__).parents[1] / "systems/training_free")])
]
HEAD_NAMES = [*HEADS, *(name.replace("_", "-") for name in _TRAINING_FREE)]


def find_head(name: str) -> HeadSpec:
    """A broken plugin gets a spec with its `fault`, so that a sweep can go on without it."""
    if name in HEADS:
        return HEADS[name]
    if name in HEAD_NAMES:
        module, class_name = name.replace("-", "_"), name.title().replace("-", "")
        return spec_of_class(name, f".systems.training_free.{module}:{class_name}")
    try:
        return spec_of_class(Path(name).name, name)
    except UserError as error:
        return HeadSpec(Path(name).name, name, fault=str(error))
