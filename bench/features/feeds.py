"""The three feeds. Each gives the same `States` for the same windows, at different cost."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..._utils.progress import say
from ..._utils.threads import map_ahead
from ...tasks.audio import SAMPLE_RATE
from ...tasks.protocol.windows import Windows
from ...upstreams.contract import batches_within
from ...upstreams.upstream import Upstream
from .extraction import DECODING_THREADS, extract
from .states import States, encode, pool
from .store import Packed, Store, StoreReader

_POOLED_IN_MEMORY_BYTES = 2 << 30
_SCORING_BYTES = 1 << 30
_REFILLS = 3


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
        self._store, self._refills_left = store, _REFILLS
        self._open_reader()

    def _open_reader(self) -> None:
        places = self._store.locate(self.windows.keys())
        self.extraction_seconds = float(places["cost_seconds"].sum())
        self._reader = StoreReader(self._store, places, self.indices)

    def stream(self, batches: Iterable[np.ndarray]) -> Iterator[Batch]:
        for rows, packed in map_ahead(lambda rows: (rows, self._reader.read(rows)), batches, 1):
            values, lengths = packed or self._recover(rows)
            yield self._batch(rows, values.to(self.upstream.device), lengths)

    def _recover(self, rows: np.ndarray) -> Packed:
        """Extract again what was deleted. If that keeps happening, do without the store."""
        while not (packed := self._reader.read(rows)) and self._refills_left:
            self._refills_left -= 1
            say(f"Features have gone from {self._store.folder}, so they are extracted again.")
            with suppress(OSError):  # the store may be read-only
                self.audio_seconds += extract(self.upstream, self.windows, [self._store])
            self._open_reader()
        if packed:
            return packed
        clips = []
        for part in rows[:, None]:  # one at a time, as these may be all the windows
            self.audio_seconds += float(self.windows.num_samples[part].sum()) / SAMPLE_RATE
            ids = self.windows.clip_ids(part).to_list()
            states = encode(self.upstream, self.windows.read(part), self.indices, ids)
            clips += map(pool, states) if self._store.kind == "pooled" else states
        return torch.cat(clips, dim=1), [clip.shape[1] for clip in clips]

    def _batch(self, rows: np.ndarray, values: Tensor, lengths: list[int]) -> Batch:
        batch = Batch(self, rows)
        batch.states = self._states(values, lengths)
        return batch

    def _states(self, values: Tensor, lengths: list[int]) -> States:
        return States(values, lengths, self.indices)


class PooledFeed(FramesFeed):
    """Stored means, which look to a head like clips of one frame."""

    name = "pooled"

    def __init__(
        self, windows: Windows, indices: Sequence[int], upstream: Upstream, store: Store
    ) -> None:
        super().__init__(windows, indices, upstream, store)
        self._in_memory = None
        if 8 * len(windows) * len(indices) * upstream.width < _POOLED_IN_MEMORY_BYTES:
            rows = np.arange(len(windows))
            values, _ = self._reader.read(rows) or self._recover(rows)
            self._in_memory = values.to(upstream.device).unflatten(1, (-1, 2))

    @property
    def scoring_samples(self) -> int:
        return 100 * self.upstream.batch_samples

    def stream(self, batches: Iterable[np.ndarray]) -> Iterator[Batch]:
        if self._in_memory is None:
            yield from super().stream(batches)
            return
        for rows in batches:
            positions = torch.from_numpy(rows).to(self._in_memory.device)
            values = self._in_memory.index_select(1, positions).flatten(1, 2)
            yield self._batch(rows, values, [2] * len(rows))

    def _states(self, values: Tensor, lengths: list[int]) -> States:
        raw, normed = values[:, 0::2].contiguous(), values[:, 1::2].contiguous()
        return States(raw, [1] * len(lengths), self.indices, normed)
