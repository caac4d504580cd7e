"""The cache's disk space: what the stores hold, who is using them, and what can go.

A process that uses a store holds a lock in its `leases` folder, which the system frees if the
process dies. A pin keeps a store between the jobs of one sweep.
"""

import json
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from ..locks import is_locked

STORE_FILE = "lidbench-store.json"

# A sweep that was abandoned in the queue must not hold its stores for ever.
_PIN_SECONDS = 7 * 24 * 3600
_RESERVED_FILE = "reserved"
_DISK_MARGIN_BYTES = 1 << 30


class Holding(NamedTuple):
    folder: Path
    facts: dict[str, Any]
    bytes: int
    last_used: float


class Pin(NamedTuple):
    name: str
    holder: Path | None = None
    """A lock that keeps the pin alive. Jobs in a queue hold none, so theirs expires instead."""


def lock(cache_dir: Path) -> FileLock:
    """Held while stores are created, sized or removed."""
    (cache_dir / "features").mkdir(parents=True, exist_ok=True)
    return FileLock(cache_dir / "features" / ".lock")


def holdings(cache_dir: Path) -> list[Holding]:
    """The stores that lidbench wrote, least recently used first."""
    found = []
    for marker in (cache_dir / "features").glob(f"*/{STORE_FILE}"):
        with suppress(OSError, ValueError):
            facts = json.loads(marker.read_bytes())
            found.append(
                Holding(marker.parent, facts, size_of(marker.parent), marker.stat().st_mtime)
            )
    return sorted(found, key=lambda holding: holding.last_used)


def size_of(folder: Path) -> int:
    total = 0
    for entry in os.scandir(folder):
        with suppress(FileNotFoundError):  # a scratch file that has just been renamed
            total += entry.stat().st_size
    return total


@contextmanager
def lease(folder: Path, pin: Pin | None = None) -> Iterator[None]:
    (folder / "leases").mkdir(exist_ok=True)
    (folder / STORE_FILE).touch()
    if pin:
        (folder / "leases" / f"{pin.name}.pin").write_text(str(pin.holder or ""), "utf-8")
    path = folder / "leases" / f"{uuid.uuid4().hex}.lock"
    try:
        with FileLock(path):
            yield
    finally:
        path.unlink(missing_ok=True)


def unpin(cache_dir: Path, pin: str) -> None:
    for path in (cache_dir / "features").glob(f"*/leases/{pin}.pin"):
        path.unlink(missing_ok=True)


def in_use(folder: Path, pins: bool = True) -> bool:
    pinned = pins and any(map(_is_alive, folder.glob("leases/*.pin")))
    return pinned or any(map(is_locked, folder.glob("leases/*.lock")))


def _is_alive(pin: Path) -> bool:
    with suppress(FileNotFoundError):
        if holder := pin.read_text("utf-8"):
            return Path(holder).exists() and is_locked(Path(holder))
        return time.time() - pin.stat().st_mtime < _PIN_SECONDS
    return False


def reserve(folder: Path, total_bytes: int) -> None:
    """Count a store at the size it is about to reach, for as long as it is in use."""
    (folder / _RESERVED_FILE).write_text(str(total_bytes))


def make_room(cache_dir: Path, new_bytes: int, max_bytes: float, keep: Path | None) -> bool:
    """Evict idle stores, oldest first, until `new_bytes` fit. If they cannot, evict nothing."""
    idle, used_bytes, promised_bytes = [], 0, 0
    for holding in holdings(cache_dir):
        used_bytes += holding.bytes
        if holding.folder == keep:
            continue
        if not in_use(holding.folder):
            idle.append(holding)
        elif (reserved := holding.folder / _RESERVED_FILE).exists():
            promised_bytes += max(0, int(reserved.read_text() or 0) - holding.bytes)
    free_bytes = shutil.disk_usage(cache_dir).free - _DISK_MARGIN_BYTES
    excess_bytes = new_bytes + promised_bytes - min(max_bytes - used_bytes, free_bytes)
    if excess_bytes > sum(holding.bytes for holding in idle):
        return False
    for holding in idle:
        if excess_bytes > 0:
            _remove(holding.folder)
            excess_bytes -= holding.bytes
    return True


def prune(cache_dir: Path, keep_bytes: float = 0) -> list[Holding]:
    """Remove stores that no running process uses, oldest first, down to `keep_bytes`."""
    with lock(cache_dir):
        stores, removed = holdings(cache_dir), []
        total_bytes = sum(holding.bytes for holding in stores)
        for holding in stores:
            if total_bytes > keep_bytes and not in_use(holding.folder, pins=False):
                _remove(holding.folder)
                removed.append(holding)
                total_bytes -= holding.bytes
        return removed


def _remove(folder: Path) -> None:
    # Shards go first: if this is cut short, what remains is still known as ours and still valid.
    for shard in folder.glob("*.parquet"):
        shard.unlink()
        shard.with_suffix(".npy").unlink(missing_ok=True)
    shutil.rmtree(folder)
