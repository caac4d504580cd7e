"""One upstream's stored features: immutable shards, addressed by audio content and span.

A shard is `NAME.npy`, shaped `(states, rows, width)`, and `NAME.parquet`, which says whose rows
they are. The table is written second, so a shard without one was never finished.
"""

import json
import time
import uuid
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import polars as pl
import torch
from torch import Tensor

from ...tasks.files import atomic
from ...tasks.index import AUDIO_KEY
from .space import STORE_FILE

_SHARD_BYTES = 256 << 20
# The most work that a kill can lose.
_SHARD_SECONDS = 15
_OPEN_SHARDS = 128
_INDEX_SCHEMA = {
    "content": pl.String,
    "start_sample": pl.Int64,
    "end_sample": pl.Int64,
    "first_row": pl.Int64,
    "num_rows": pl.Int64,
    "cost_seconds": pl.Float64,
    "shard": pl.String,
    "shard_bytes": pl.Int64,
}


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.facts = json.loads((folder / STORE_FILE).read_bytes())
        self.kind: str = self.facts["kind"]
        self.indices: list[int] = self.facts["states"]
        self._pending: list[tuple[tuple, Tensor, float]] = []
        self._pending_bytes, self._flushed = 0, time.monotonic()

    def locate(self, keys: pl.DataFrame) -> pl.DataFrame:
        """Each key's place in a shard, in the same order; `shard` is null where it has none."""
        tables = [pl.DataFrame(schema=_INDEX_SCHEMA)]
        for path in sorted(self.folder.glob("*.parquet")):
            try:
                table = pl.read_parquet(path, glob=False)
                if path.with_suffix(".npy").stat().st_size == table["shard_bytes"][0]:
                    tables.append(table)
            except (OSError, pl.exceptions.PolarsError):
                continue  # a damaged shard's windows count as missing, and are computed again
        index = pl.concat(tables).unique(AUDIO_KEY, keep="first")
        return keys.join(index, on=AUDIO_KEY, how="left", maintain_order="left")

    def missing(self, keys: pl.DataFrame) -> np.ndarray:
        return self.locate(keys)["shard"].is_null().to_numpy()

    def add(self, key: tuple, values: Tensor, cost_seconds: float) -> None:
        self._pending.append((key, values.cpu(), cost_seconds))
        self._pending_bytes += values.nbytes

    def flush_if_due(self) -> None:
        if self._pending_bytes > _SHARD_BYTES or time.monotonic() - self._flushed > _SHARD_SECONDS:
            self.flush()

    def flush(self) -> None:
        pending, self._pending = self._pending, []
        self._pending_bytes, self._flushed = 0, time.monotonic()
        if not pending:
            return
        name = uuid.uuid4().hex[:16]
        values = torch.cat([values for _, values, _ in pending], dim=1)
        with atomic(self.folder / f"{name}.npy") as scratch, scratch.open("wb") as file:
            # numpy has no bf16, so those bits travel as int16.
            bits = values.view(torch.int16) if values.dtype == torch.bfloat16 else values
            np.save(file, bits.numpy())
            size = file.tell()
        rows, first_row = [], 0
        for key, window, cost_seconds in pending:
            rows.append((*key, first_row, window.shape[1], cost_seconds, name, size))
            first_row += window.shape[1]
        with atomic(self.folder / f"{name}.parquet") as scratch:
            pl.DataFrame(rows, _INDEX_SCHEMA, orient="row").write_parquet(scratch)


class StoreReader:
    """Reads windows that `Store.locate` found, through memory maps."""

    def __init__(self, store: Store, places: pl.DataFrame, indices: Sequence[int]) -> None:
        self.num_rows = places["num_rows"].to_numpy()
        self._first_row, self._shard = places["first_row"].to_numpy(), places["shard"]
        positions = [store.indices.index(index) for index in indices]
        self._positions = slice(None) if list(indices) == store.indices else positions
        self._open = lru_cache(_OPEN_SHARDS)(
            lambda name: np.asarray(np.load(store.folder / f"{name}.npy", mmap_mode="r"))
        )

    def read(self, rows: np.ndarray) -> Tensor:
        """The windows' rows, packed as `(states, rows, width)`."""
        places = zip(
            self._shard.gather(rows), self._first_row[rows], self.num_rows[rows], strict=True
        )
        parts = [self._open(name)[self._positions, first : first + n] for name, first, n in places]
        values = torch.from_numpy(np.concatenate(parts, axis=1))
        return values.view(torch.bfloat16) if values.dtype == torch.int16 else values
