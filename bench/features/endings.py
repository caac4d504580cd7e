"""The cache's folder of the checkpoints with which runs ended. They have a budget of their own."""

import re
from contextlib import suppress
from pathlib import Path

from ..._utils.files import final_name, stamp

_FOLDER = "endings"
_FILE = re.compile(r"[0-9a-f]{16}\.checkpoint")
_SHARE_OF_BUDGET = 0.2


def path_of(cache_dir: Path, key: str) -> Path:
    return cache_dir / _FOLDER / f"{key}.checkpoint"


def room_bytes(max_gb: float) -> float:
    return _SHARE_OF_BUDGET * max_gb * 1e9


def sizes(cache_dir: Path) -> dict[Path, int]:
    """In bytes, the newest first. What a killed write has left counts too."""
    paths = (path for path in (cache_dir / _FOLDER).glob("*") if _FILE.fullmatch(final_name(path)))
    stamps = {path: found for path in paths if (found := stamp(path))}
    return {path: stamps[path][0] for path in sorted(stamps, key=lambda path: -stamps[path][1])}


def prune(cache_dir: Path, keep_bytes: float) -> int:
    """Remove the oldest, down to `keep_bytes`. Gives the bytes that were freed."""
    freed_bytes = 0
    for path, num_bytes in sizes(cache_dir).items():
        if (keep_bytes := keep_bytes - num_bytes) < 0:
            with suppress(OSError):  # it is gone, or the cache is read-only
                path.unlink()
                freed_bytes += num_bytes
    return freed_bytes
