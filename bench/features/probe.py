"""An upstream's output on the fixed clip, kept to notice changes that no fingerprint can see."""

from pathlib import Path

import numpy as np
import torch

from ...tasks.files import atomic
from ...upstreams.contract import relative_errors
from ...upstreams.upstream import Upstream

_STRIDE_FRAMES = 16


def save_probe(path: Path, upstream: Upstream) -> None:
    with atomic(path) as scratch, scratch.open("wb") as file:
        np.save(file, upstream.probe[:, ::_STRIDE_FRAMES].numpy())


def same_probe(path: Path, upstream: Upstream, tolerance: float) -> bool:
    try:
        stored = torch.from_numpy(np.load(path))
    except (OSError, ValueError, EOFError):
        return False
    probe = upstream.probe[:, ::_STRIDE_FRAMES]
    return stored.shape == probe.shape and bool(relative_errors(probe, stored).max() < tolerance)
