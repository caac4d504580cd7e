"""The three feeds. Each gives the same `States` for the same windows, at different cost."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..._utils.threads import map_ahead
from ...tasks.audio import SAMPLE_RATE
from ...tasks.protocol.windows import Windows
from ...upstreams.contract import batches_within
from ...upstreams.upstream import Upstream
from .extraction import DECODING_THREADS
from .states import States, encode
from .store import Store, StoreReader

_POOLED_IN_MEMORY_BYTES = 2 << 30
_SCORING_BYTES = 1 << 30


class Batch:
    """Some windows. Their waves and their states are had only when they are asked for."""

    def __init__(self, feed: "Feed", rows: np.ndarray) -> None:
        self.feed, self.rows = feed, rows

    @cached_property
    def waves(self) -> list[Tensor]:
        return list(map(torch.from_numpy, self.feed.windows.read(self.rows)))

    @cached_property
    def states(self) -> States:
        return self.encode(self.waves)

    def encode(self, waves: Sequence[Tensor]) -> States:
        """Run the upstream on these windows' waves, which the caller may have altered."""
        feed = self.feed
        feed.audio_seconds += sum(map(len, waves)) / SAMPLE_RATE
        if feed.upstream.training:
            return States.of(feed.upstream(waves, feed.indices), feed.indices)
        ids = feed.windows.clip_ids(self.rows).to_list()
        return States.of(encode(feed.upstream, waves, feed.indices, ids), feed.indices)


class Feed:
    """The live feed: from the audio through the upstream, with gradients while that trains."""

    name = "live"
    extraction_seconds = 0.0
    """What the stored features cost, whenever they were computed."""
    audio_seconds = 0.0
    """What has gone through the upstream for this feed."""

    def __init__(self, windows: Windows, indices: Sequence[int], upstream: Upstream) -> None:
        self.windows, self.indices, self.upstream = windows, list(indices), upstream

    @property
    def scoring_samples(self) -> int:
        """How much audio to score at once."""
        upstream = self.upstream
        bytes_per_second = 4 * len(self.indices) * upstream.width * upstream.frames_per_second
        return min(3 * upstream.batch_samples, int(_SCORING_BYTES / bytes_per_second * SAMPLE_RATE))

    def scoring_batches(self, rows: np.ndarray) -> list[np.ndarray]:
        sizes = self.windows.num_samples[rows].tolist()
        return [rows[batch] for batch in batches_within(sizes, self.scoring_samples)]

    def stream(self, batches: Iterable[np.ndarray]) -> Iterator[Batch]:
        """A `Batch` for each array of window rows. Files are read ahead."""

        def decoded(rows: np.ndarray) -> Batch:
            batch = Batch(self, rows)
            _ = batch.waves
            return batch

        return map_ahead(decoded, batches, DECODING_THREADS)


class FramesFeed(Feed):
    """Stored frames, memory-mapped."""

    name = "frames"

    def __init__(
        self, windows: Windows, indices: Sequence[int], upstream: Upstream, store: Store
    ) -> None:
        super().__init__(windows, indices, upstream)
        places = store.locate(windows.keys())
        self.extraction_seconds = float(places["cost_seconds"].sum())
        self._reader = StoreReader(store, places, indices)

    def stream(self, batches: Iterable[np.ndarray]) -> Iterator[Batch]:
        for rows, values in map_ahead(lambda rows: (rows, self._reader.read(rows)), batches, 1):
            yield self._batch(rows, values.to(self.upstream.device))

    def _batch(self, rows: np.ndarray, values: Tensor) -> Batch:
        batch = Batch(self, rows)
        batch.states = self._states(rows, values)
        return batch

    def _states(self, rows: np.ndarray, values: Tensor) -> States:
        return States(values, self._reader.num_rows[rows].tolist(), self.indices)


class PooledFeed(FramesFeed):
    """Stored means, which look to a head like clips of one frame."""

    name = "pooled"

    def __init__(
        self, windows: Windows, indices: Sequence[int], upstream: Upstream, store: Store
    ) -> None:
        super().__init__(windows, indices, upstream, store)
        self._in_memory = None
        if 8 * len(windows) * len(indices) * upstream.width < _POOLED_IN_MEMORY_BYTES:
            values = self._reader.read(np.arange(len(windows))).to(upstream.device)
            self._in_memory = values.unflatten(1, (-1, 2))

    @property
    def scoring_samples(self) -> int:
        return 100 * self.upstream.batch_samples

    def stream(self, batches: Iterable[np.ndarray]) -> Iterator[Batch]:
        if self._in_memory is None:
            yield from super().stream(batches)
            return
        for rows in batches:
            positions = torch.from_numpy(rows).to(self._in_memory.device)
            yield self._batch(rows, self._in_memory.index_select(1, positions).flatten(1, 2))

    def _states(self, rows: np.ndarray, values: Tensor) -> States:
        raw, normed = values[:, 0::2].contiguous(), values[:, 1::2].contiguous()
        return States(raw, [1] * len(rows), self.indices, normed)
