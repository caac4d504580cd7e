"""One upstream's stored features: immutable shards, addressed by audio content and span.

A shard is `NAME.npy`, shaped `(states, rows, width)`, and `NAME.table`, which says whose rows
they are. The table is written second, so a shard without one was never finished. Both end in a
checksum.
"""

import io
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch
from numpy.lib import format as npy
from torch import Tensor

from ..._utils.checksums import checksummed, is_intact, read_intact
from ..._utils.files import despite_removal, remove_scratch, stamp
from ..._utils.progress import progress, say
from ..._utils.threads import map_ahead, num_cores
from ...tasks.audio.index import AUDIO_KEY
from ...upstreams.upstream import Upstream
from . import space
from .probe import save_probe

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
}
# Each shard is read for its checksum once in a process, and again only if its file changes.
_verdicts: dict[tuple[Path, tuple[int, ...] | None], bool] = {}

Packed = tuple[Tensor, list[int]]
"""Some windows' rows as `(states, rows, width)`, and how many of them each window has."""


class Store:
    def __init__(self, folder: Path, facts: dict[str, Any]) -> None:
        self.folder, self._facts = folder, facts
        self.kind: str = facts["kind"]
        self.indices: list[int] = list(facts["states"])
        self._pending: list[tuple[tuple, Tensor, float]] = []
        self._pending_bytes, self._flushed = 0, time.monotonic()

    def establish(self, upstream: Upstream) -> None:
        """Write what makes the folder a store, if it is new or someone has deleted that."""
        with suppress(FileNotFoundError, FileExistsError):  # deleted again; the next call mends it
            space.mark(self.folder, self._facts)
            if not (probe := self.folder / space.PROBE_FILE).exists():
                save_probe(probe, upstream)

    def locate(self, keys: pl.DataFrame, verify: bool = True) -> pl.DataFrame:
        """Each key's place in a shard, in the same order; `shard` is null where it has none.

        Windows of damaged shards count as missing. Without `verify`, only known damage does.
        """
        tables = [pl.DataFrame(schema=_INDEX_SCHEMA)]
        tables += [pl.read_parquet(table) for table in self._tables().values()]
        index = pl.concat(tables).unique(AUDIO_KEY, keep="first")
        places = keys.join(index, on=AUDIO_KEY, how="left", maintain_order="left")
        if verify and not self._verify(places["shard"].drop_nulls().unique().to_list()):
            return self.locate(keys)
        return places

    def missing(self, keys: pl.DataFrame, verify: bool = True) -> np.ndarray:
        return self.locate(keys, verify)["shard"].is_null().to_numpy()

    def remove_unusable(self) -> None:
        """Delete unfinished and damaged shards. The caller must hold the write lock."""
        usable = self._tables()
        with suppress(FileNotFoundError):
            remove_scratch(self.folder)
            for path in self.folder.iterdir():
                if space.SHARD_FILE.fullmatch(path.name) and path.stem not in usable:
                    path.unlink()

    def _tables(self) -> dict[str, bytes]:
        """The tables of the shards that are finished and not known to be damaged."""
        tables = {}
        for path in despite_removal(lambda: sorted(self.folder.glob("*.table"))):
            shard = self._shard_version(path.stem)
            if shard[1] and _verdicts.get(shard, True) and (table := read_intact(path)):
                tables[path.stem] = table
        return tables

    def _shard_version(self, name: str) -> tuple[Path, tuple[int, ...] | None]:
        path = self.folder / f"{name}.npy"
        return path, stamp(path)

    def _verify(self, names: list[str]) -> bool:
        shards = [self._shard_version(name) for name in names]
        if new := [shard for shard in shards if shard not in _verdicts]:
            verdicts = map_ahead(is_intact, [path for path, _ in new], num_cores())
            with progress("Checking stored features", len(new)) as advance:
                for shard, verdict in zip(new, verdicts, strict=True):
                    _verdicts[shard] = verdict
                    if not verdict:
                        say(f"{shard[0]} is damaged, so its features are computed again.")
                    advance(1)
        return all(_verdicts[shard] for shard in shards)

    def add(self, key: tuple, values: Tensor, cost_seconds: float) -> None:
        self._pending.append((key, values.cpu(), cost_seconds))
        self._pending_bytes += values.nbytes

    def flush_if_due(self) -> None:
        if self._pending_bytes > _SHARD_BYTES or time.monotonic() - self._flushed > _SHARD_SECONDS:
            self.flush()

    def flush(self) -> None:
        pending, self._pending = self._pending, []
        self._pending_bytes, self._flushed = 0, time.monotonic()
        if pending:
            with suppress(FileNotFoundError, FileExistsError):  # the feed misses it, and asks again
                self._write_shard(pending)

    def _write_shard(self, pending: list[tuple[tuple, Tensor, float]]) -> None:
        name = uuid.uuid4().hex[:16]
        values = torch.cat([values for _, values, _ in pending], dim=1).contiguous()
        # numpy has no bf16, so those bits travel as int16.
        bits = (values.view(torch.int16) if values.dtype == torch.bfloat16 else values).numpy()
        with checksummed(self.folder / f"{name}.npy") as file:
            # np.save would copy the array in parts for a file that is not the system's own.
            npy.write_array_header_1_0(file, npy.header_data_from_array_1_0(bits))
            file.write(bits.data)
        _verdicts[self._shard_version(name)] = True
        rows, first_row = [], 0
        for key, window, cost_seconds in pending:
            rows.append((*key, first_row, window.shape[1], cost_seconds, name))
            first_row += window.shape[1]
        pl.DataFrame(rows, _INDEX_SCHEMA, orient="row").write_parquet(table := io.BytesIO())
        with checksummed(self.folder / f"{name}.table") as file:
            file.write(table.getvalue())


class StoreReader:
    """Reads windows that `Store.locate` found, through memory maps."""

    def __init__(self, store: Store, places: pl.DataFrame, indices: Sequence[int]) -> None:
        self._num_rows = places["num_rows"].fill_null(0).to_numpy()
        self._first_row, self._shard = places["first_row"].fill_null(0).to_numpy(), places["shard"]
        positions = [store.indices.index(index) for index in indices]
        self._positions = slice(None) if list(indices) == store.indices else positions
        self._open = lru_cache(_OPEN_SHARDS)(
            lambda name: np.asarray(np.load(store.folder / f"{name}.npy", mmap_mode="r"))
        )

    def read(self, rows: np.ndarray) -> Packed | None:
        """None if any of the windows is not, or no longer, in the store."""
        names, lengths = self._shard.gather(rows), self._num_rows[rows].tolist()
        if names.has_nulls():
            return None
        places = zip(names, self._first_row[rows], lengths, strict=True)
        try:
            parts = [self._open(name)[self._positions, at : at + n] for name, at, n in places]
        except (OSError, ValueError, EOFError):
            return None
        values = torch.from_numpy(np.concatenate(parts, axis=1))
        return values.view(torch.bfloat16) if values.dtype == torch.int16 else values, lengths
