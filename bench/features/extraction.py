"""One pass through a frozen upstream fills every store that lacks some of the windows."""

import time
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np
import polars as pl

from ..._utils.locks import waiting_lock
from ..._utils.progress import duration, progress, say
from ..._utils.threads import map_ahead, num_cores
from ...tasks.audio import SAMPLE_RATE
from ...tasks.protocol.windows import Windows
from ...upstreams.upstream import Upstream
from .space import WRITE_LOCK
from .states import encode, pick, pool
from .store import Store

DECODING_THREADS = min(8, num_cores())


def extract(upstream: Upstream, windows: Windows, stores: Sequence[Store]) -> float:
    """Return the seconds of audio that had to go through the upstream."""
    keys = windows.keys()
    # A store that lacks nothing may be read-only.
    stores = [store for store in stores if store.missing(keys).any()]
    if not stores:
        return 0.0
    with ExitStack() as stack:
        for store in sorted(stores, key=lambda store: store.folder):
            stack.enter_context(waiting_lock(store.folder / WRITE_LOCK, "the same features"))
            store.remove_unusable()
            store.establish(upstream)
            stack.callback(store.establish, upstream)
            stack.callback(store.flush)
        is_first = keys.select(pl.struct(pl.all()).is_first_distinct()).to_series().to_numpy()
        lacking = {store: store.missing(keys) & is_first for store in stores}
        rows = np.flatnonzero(np.logical_or.reduce(list(lacking.values())))
        audio_seconds = windows.num_samples[rows].sum() / SAMPLE_RATE
        if len(rows):
            started = time.perf_counter()
            _fill(upstream, windows, keys, rows, lacking)
            speed = audio_seconds / (time.perf_counter() - started)
            say(f"Extracted {duration(audio_seconds)} of audio at {speed:,.0f} times real time.")
    return float(audio_seconds)


def _fill(
    upstream: Upstream,
    windows: Windows,
    keys: pl.DataFrame,
    rows: np.ndarray,
    lacking: dict[Store, np.ndarray],
) -> None:
    indices = sorted({i for store, lacks in lacking.items() if lacks.any() for i in store.indices})
    sizes = windows.num_samples[rows]
    batches = [rows[batch] for batch in upstream.batches(sizes.tolist())]
    decoded = map_ahead(windows.read, batches, DECODING_THREADS)
    with progress(f"Extracting {upstream.name}", sizes.sum()) as advance:
        clock = time.perf_counter()
        for batch, waves in zip(batches, decoded, strict=True):
            clips = encode(upstream, waves, indices, windows.clip_ids(batch).to_list())
            batch_samples = windows.num_samples[batch].sum()
            seconds_per_sample = (time.perf_counter() - clock) / batch_samples
            clock = time.perf_counter()
            for store, lacks in lacking.items():
                for row, clip in zip(batch, clips, strict=True):
                    if lacks[row]:
                        values = pick(clip, indices, store.indices)
                        values = pool(values) if store.kind == "pooled" else values
                        store.add(
                            keys.row(row), values, seconds_per_sample * windows.num_samples[row]
                        )
                store.flush_if_due()
                store.establish(upstream)
            advance(batch_samples)
