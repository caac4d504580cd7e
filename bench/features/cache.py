"""Finds or makes the store for some features, within the cache budget."""

from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ..._utils.files import despite_removal, digest
from ...tasks.audio import SAMPLE_RATE
from ...tasks.protocol.task_data import TaskData
from ...upstreams.upstream import Upstream
from . import space
from .probe import same_probe
from .states import storage_dtype
from .store import Store

# Above the fp32 rounding that differs between machines, and far below any change of code.
_PROBE_TOLERANCE = 1e-3


class StoreSpec(NamedTuple):
    """The features that a store must hold."""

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

    def claim(self, spec: StoreSpec) -> Store | None:
        """A store that has, or has room for, all of the spec's windows; else None."""
        if not self.is_writable:
            return self._as_it_is(spec)
        return despite_removal(lambda: self._claim(spec))

    def _claim(self, spec: StoreSpec) -> Store | None:
        with space.lock(self._cache_dir):
            # Checksums wait until the lock is free: a damaged shard is replaced in its own space.
            store, new_bytes = self.look_up(spec, verify=False)
            if store and not space.is_writable(store.folder):
                if whole := self._as_it_is(spec):
                    return whole
                store, new_bytes = self.look_up(spec)
            if store:
                new_bytes += self._promised_bytes.get(store.folder, 0)
            keep = store.folder if store else None
            if new_bytes and not space.make_room(self._cache_dir, new_bytes, self._max_bytes, keep):
                return None
            store = store or self._create(spec)
            if store.folder not in self._open:
                self.enter_context(space.lease(store.folder, self._pin))
            self._promised_bytes[store.folder] = new_bytes
            if new_bytes:
                space.reserve(store.folder, space.size_of(store.folder) + new_bytes)
            return self._open.setdefault(store.folder, store)

    @cached_property
    def is_writable(self) -> bool:
        return space.can_write(self._cache_dir)

    def _as_it_is(self, spec: StoreSpec) -> Store | None:
        """Without writing anything, so only a store that lacks nothing will do."""
        store, new_bytes = self.look_up(spec)
        return self._open.setdefault(store.folder, store) if store and not new_bytes else None

    def look_up(self, spec: StoreSpec, verify: bool = True) -> tuple[Store | None, int]:
        """The store that would serve a spec, if there is one, and the bytes still to be added."""
        windows, keys = spec.data.windows, spec.data.windows.keys()
        best = None, self.bytes_for(spec.kind, spec.indices, windows.num_samples)
        for store in self._stores_holding(spec):
            missing = store.missing(keys, verify)
            if not missing.any():
                return store, 0
            new_bytes = self.bytes_for(spec.kind, store.indices, windows.num_samples[missing])
            if store.folder in self._open:
                new_bytes = min(new_bytes, best[1])  # this job fills it anyway
            # Topping up a store of more states pays as long as it adds less than a new one.
            if new_bytes <= best[1] and space.is_writable(store.folder):
                best = store, new_bytes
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

    def _stores_holding(self, spec: StoreSpec) -> list[Store]:
        return [
            Store(folder, facts)
            for folder, facts, *_ in space.list_stores(self._cache_dir)
            if (facts.get("key"), facts.get("kind")) == (self._key, spec.kind)
            and set(spec.indices) <= set(facts["states"])
            and same_probe(folder / space.PROBE_FILE, self._upstream, _PROBE_TOLERANCE)
        ]

    def _create(self, spec: StoreSpec) -> Store:
        facts = {
            "key": self._key,
            "upstream": self._upstream.name,
            "precision": self._upstream.precision,
            "kind": spec.kind,
            "states": spec.indices,
        }
        store = Store(space.new_folder(self._cache_dir, facts), facts)
        store.establish(self._upstream)
        return store
