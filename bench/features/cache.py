"""Finds or makes the store that can serve a need, within the cache budget."""

from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ..._utils.files import digest
from ...tasks.audio import SAMPLE_RATE
from ...tasks.protocol.task_data import TaskData
from ...upstreams.upstream import Upstream
from . import space
from .probe import same_probe, save_probe
from .states import storage_dtype
from .store import Store

# Above the fp32 rounding that differs between machines, and far below any change of code.
_PROBE_TOLERANCE = 1e-3


class Need(NamedTuple):
    kind: str
    """`pooled` or `frames`."""
    indices: tuple[int, ...]
    data: TaskData


class FeatureCache(ExitStack):
    """One upstream's view of the cache. Its stores are safe from eviction until it is closed."""

    def __init__(
        self, cache_dir: Path, max_gb: float, upstream: Upstream, pin: space.Pin | None = None
    ) -> None:
        super().__init__()
        self._cache_dir, self._max_bytes, self._pin = cache_dir, max_gb * 1e9, pin
        self._upstream = upstream
        self._key = digest([upstream.located.fingerprint, upstream.precision])
        self._open: dict[Path, Store] = {}
        self._promised_bytes: dict[Path, int] = {}

    def claim(self, need: Need) -> Store | None:
        """A store that has, or has room for, all of the need's windows; else None."""
        if not self.is_writable:
            return self._as_it_is(need)
        with space.lock(self._cache_dir):
            # Checksums wait until the lock is free: a damaged shard is replaced in its own space.
            store, new_bytes = self.look_up(need, verify=False)
            if store and not space.is_writable(store.folder):
                if whole := self._as_it_is(need):
                    return whole
                store, new_bytes = self.look_up(need)
            if store:
                new_bytes += self._promised_bytes.get(store.folder, 0)
            keep = store.folder if store else None
            if new_bytes and not space.make_room(self._cache_dir, new_bytes, self._max_bytes, keep):
                return None
            store = store or self._create(need)
            if store.folder not in self._open:
                self.enter_context(space.lease(store.folder, self._pin))
            self._promised_bytes[store.folder] = new_bytes
            if new_bytes:
                space.reserve(store.folder, space.size_of(store.folder) + new_bytes)
            return self._open.setdefault(store.folder, store)

    @cached_property
    def is_writable(self) -> bool:
        return space.can_write(self._cache_dir)

    def _as_it_is(self, need: Need) -> Store | None:
        """Without writing anything, so only a store that lacks nothing will do."""
        store, new_bytes = self.look_up(need)
        return self._open.setdefault(store.folder, store) if store and not new_bytes else None

    def look_up(self, need: Need, verify: bool = True) -> tuple[Store | None, int]:
        """The store that would serve a need, if there is one, and the bytes still to be added."""
        windows, keys = need.data.windows, need.data.windows.keys()
        best = None, self.bytes_for(need.kind, need.indices, windows.num_samples)
        for store in self._stores_holding(need):
            missing = store.missing(keys, verify)
            if not missing.any():
                return store, 0
            # Filling a store of more states would compute layers that nobody asked for.
            suits = store.folder in self._open or (
                store.indices == list(need.indices) and not best[0]
            )
            if suits and space.is_writable(store.folder):
                best = store, self.bytes_for(need.kind, store.indices, windows.num_samples[missing])
        return best

    def bytes_for(
        self, kind: str, indices: tuple[int, ...] | list[int], num_samples: np.ndarray
    ) -> int:
        row_bytes = len(indices) * self._upstream.width
        if kind == "pooled":
            return 2 * len(num_samples) * row_bytes * torch.float32.itemsize
        frames = num_samples.sum() / SAMPLE_RATE * self._upstream.frames_per_second + len(
            num_samples
        )
        return int(frames * row_bytes * storage_dtype(self._upstream).itemsize)

    def _stores_holding(self, need: Need) -> list[Store]:
        return [
            Store(folder, facts)
            for folder, facts, *_ in space.list_stores(self._cache_dir)
            if (facts.get("key"), facts.get("kind")) == (self._key, need.kind)
            and set(need.indices) <= set(facts["states"])
            and same_probe(folder / space.PROBE_FILE, self._upstream, _PROBE_TOLERANCE)
        ]

    def _create(self, need: Need) -> Store:
        facts = {
            "key": self._key,
            "upstream": self._upstream.name,
            "precision": self._upstream.precision,
            "kind": need.kind,
            "states": need.indices,
        }
        folder = space.create(self._cache_dir, facts)
        save_probe(folder / space.PROBE_FILE, self._upstream)
        return Store(folder, facts)
