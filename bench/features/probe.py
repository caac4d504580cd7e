"""An upstream's output on the fixed clip, kept to notice changes that no fingerprint can see."""

import io
from pathlib import Path

import numpy as np
import torch

from ..._utils.checksums import checksummed, read_intact
from ...upstreams.contract import relative_errors
from ...upstreams.upstream import Upstream

_STRIDE_FRAMES = 16


def save_probe(path: Path, upstream: Upstream) -> None:
    with checksummed(path) as file:
        np.save(file, upstream.probe[:, ::_STRIDE_FRAMES].numpy())


def same_probe(path: Path, upstream: Upstream, tolerance: float) -> bool:
    if not (content := read_intact(path)):
        return False
    stored = torch.from_numpy(np.load(io.BytesIO(content)))
    probe = upstream.probe[:, ::_STRIDE_FRAMES]
    return stored.shape == probe.shape and bool(relative_errors(probe, stored).max() < tolerance)
