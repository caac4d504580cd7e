"""The three feeds. Each gives the same `States` for the same windows, at different cost."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ..._utils.threads import map_ahead
from ...tasks.audio import SAMPLE_RATE
from ...tasks.protocol.windows import Windows
from ...upstreams.upstream import Upstream
from .extraction import DECODING_THREADS
from .states import States, encode
from .store import Store, StoreReader

_POOLED_IN_MEMORY_BYTES = 2 << 30
_SCORING_BYTES = 1 << 30


class Feed:
    name: str
    extraction_seconds = 0.0
    """What the stored features cost, whenever they were computed."""

    def __init__(self, windows: Windows, indices: Sequence[int], upstream: Upstream) -> None:
        self.windows, self.indices, self.upstream = windows, list(indices), upstream

    @property
    def scoring_samples(self) -> int:
        """How much audio to score at once."""
        upstream = self.upstream
        bytes_per_second = 4 * len(self.indices) * upstream.width * upstream.frames_per_second
        return min(3 * upstream.batch_samples, int(_SCORING_BYTES / bytes_per_second * SAMPLE_RATE))

    def stream(self, batches: Iterable[np.ndarray]) -> Iterator[States]:
        """The states of each batch of window rows, computed only when asked for."""
        raise NotImplementedError


class LiveFeed(Feed):
    """From the audio, through the upstream; with gradients while that is being trained."""

    name = "live"
    audio_samples = 0

    def stream(self, batches: Iterable[np.ndarray]) -> Iterator[States]:
        decoded = map_ahead(lambda rows: (rows, self.windows.read(rows)), batches, DECODING_THREADS)
        for rows, waves in decoded:
            self.audio_samples += sum(map(len, waves))
            if self.upstream.training:
                clips = self.upstream([torch.from_numpy(wave) for wave in waves], self.indices)
            else:
                ids = self.windows.clip_ids(rows).to_list()
                clips = encode(self.upstream, waves, self.indices, ids)
            yield States.of(clips, self.indices)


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

    def stream(self, batches: Iterable[np.ndarray]) -> Iterator[States]:
        for rows, values in map_ahead(lambda rows: (rows, self._reader.read(rows)), batches, 1):
            yield self._states(rows, values.to(self.upstream.device))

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

    def stream(self, batches: Iterable[np.ndarray]) -> Iterator[States]:
        if self._in_memory is None:
            yield from super().stream(batches)
            return
        for rows in batches:
            positions = torch.from_numpy(rows).to(self._in_memory.device)
            yield self._states(rows, self._in_memory.index_select(1, positions).flatten(1, 2))

    def _states(self, rows: np.ndarray, values: Tensor) -> States:
        raw, normed = values[:, 0::2].contiguous(), values[:, 1::2].contiguous()
        return States(raw, [1] * len(rows), self.indices, normed)
