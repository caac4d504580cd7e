"""Discrete units by k-means, separately for each stream. Only fitting needs faiss."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .... import UserError
from ....upstreams.contract import Stream
from ...heads.classical.batches import uniform_sample
from . import Frames

LARGE_INVENTORY = 1000
"""From here on, wide streams are clustered as mHuBERT-147's were, after OPQ."""
_OPQ_WIDTH, _OPQ_BLOCKS = 64, 16
_FRAMES_PER_UNIT = 256  # faiss itself uses no more
_SAMPLE_BYTES = 1 << 30


class Units(nn.Module):
    """Each stream's frame becomes the one-hot vector of its nearest centroid."""

    def __init__(self, streams: Sequence[Stream], num_units: int, seed: int) -> None:
        super().__init__()
        self._widths = [stream.width for stream in streams]
        self._num_units, self._seed = num_units, seed
        self.streams = [Stream(num_units)] * len(streams)
        self._parts = [_Codebook(width, num_units) for width in self._widths]
        self.parts = nn.ModuleList(self._parts)

    def forward(self, frames: Tensor) -> Tensor:
        columns = frames.split(self._widths, dim=1)
        labels = torch.stack([part(x) for part, x in zip(self._parts, columns, strict=True)], 1)
        one_hot = frames.new_zeros(*labels.shape, self._num_units)
        return one_hot.scatter_(2, labels[..., None], 1.0).flatten(1)

    def fit(self, frames: Frames) -> None:
        width, generator = sum(self._widths), np.random.default_rng(self._seed)
        max_size = max(_SAMPLE_BYTES // (4 * width), self._num_units)
        size = min(_FRAMES_PER_UNIT * self._num_units, max_size)
        sample = uniform_sample(frames(), size, width, generator)
        if len(sample) < self._num_units:
            raise UserError(
                f"units={self._num_units} needs at least as many frames, and train has "
                f"{len(sample):,}. Lower units, or train on more audio."
            )
        columns = np.split(sample, np.cumsum(self._widths)[:-1], axis=1)
        for part, x in zip(self._parts, columns, strict=True):
            part.fit(np.ascontiguousarray(x), int(generator.integers(2**31)))


class _Codebook(nn.Module):
    rotation: Tensor | None
    centroids: Tensor

    def __init__(self, width: int, num_units: int) -> None:
        super().__init__()
        reduces = num_units >= LARGE_INVENTORY and width > _OPQ_WIDTH
        self.register_buffer("rotation", torch.zeros(width, _OPQ_WIDTH) if reduces else None)
        self.register_buffer("centroids", torch.zeros(num_units, _OPQ_WIDTH if reduces else width))

    def forward(self, frames: Tensor) -> Tensor:
        frames = frames if self.rotation is None else frames @ self.rotation
        # Far from the origin, fp32 products would round the differences between distances away.
        origin = self.centroids.mean(dim=0)
        frames, centroids = frames - origin, self.centroids - origin
        return torch.addmm(centroids.square().sum(dim=1), frames, centroids.T, alpha=-2).argmin(1)

    def fit(self, sample: np.ndarray, seed: int) -> None:
        import faiss

        faiss.omp_set_num_threads(torch.get_num_threads())
        num_units, width = len(self.centroids), sample.shape[1]
        if self.rotation is None:
            kmeans = faiss.Kmeans(width, num_units, seed=seed, min_points_per_centroid=1)
            origin = sample.mean(axis=0)
            kmeans.train(sample - origin)
            centroids = kmeans.centroids + origin
        else:
            index = train_index(sample, num_units, seed)
            opq: Any = faiss.downcast_VectorTransform(index.chain.at(0))
            self.rotation.copy_(torch.from_numpy(faiss.vector_to_array(opq.A)).view(-1, width).T)
            centroids = faiss.extract_index_ivf(index).quantizer.reconstruct_n(0, num_units)
        self.centroids.copy_(torch.as_tensor(centroids))


def train_index(sample: np.ndarray, num_units: int, seed: int) -> Any:
    """mHuBERT-147's faiss index, with `num_units` lists where it has 1000."""
    import faiss

    width, blocks = _OPQ_WIDTH, _OPQ_BLOCKS
    recipe = f"OPQ{blocks}_{width},IVF{num_units}_HNSW32,PQ{blocks}x4fsr"
    index: Any = faiss.index_factory(sample.shape[1], recipe)
    lists = faiss.extract_index_ivf(index)
    # OPQ's own quantiser has the same shape, but takes no seed and keeps warning of small samples.
    quantiser = faiss.ProductQuantizer(width, blocks, 8)
    opq: Any = faiss.downcast_VectorTransform(index.chain.at(0))
    opq.pq = quantiser
    for settings in (lists.cp, quantiser.cp):
        settings.seed, settings.min_points_per_centroid = seed, 1
    index.train(sample)
    opq.pq = None
    return index
