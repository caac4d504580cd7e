"""Files of lidbench's own that end in a checksum, so that a damaged one never reaches a parser."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from .files import atomic
from .progress import say

_SEAL_BYTES = 8
# Small enough to be hashed while it is still in the processor's cache.
_BLOCK_BYTES = 1 << 19


class _HashingFile:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.flush, self.state = file, file.flush, xxhash.xxh3_64()

    def write(self, block: bytes | memoryview) -> int:
        self.state.update(block)
        return self._file.write(block)


@contextmanager
def sealed(path: Path) -> Iterator[Any]:
    """Yield a binary file to write to, atomically. numpy and torch can load it, seal and all."""
    with atomic(path) as scratch, scratch.open("wb") as file:
        hashing = _HashingFile(file)
        yield hashing
        file.write(hashing.state.digest())


def is_intact(path: Path) -> bool:
    """Whether a sealed file is there and unchanged. Holds little of it in memory."""
    state, buffer = xxhash.xxh3_64(), memoryview(bytearray(_BLOCK_BYTES))
    try:
        with path.open("rb") as file:
            left = path.stat().st_size - _SEAL_BYTES
            while left > 0 and (count := file.readinto(buffer[:left])):
                state.update(buffer[:count])
                left -= count
            return file.read() == state.digest()
    except OSError:
        return False


def recall(path: Path) -> bytes | None:
    """A sealed file's content, or None if it is missing or damaged."""
    try:
        raw = path.read_bytes()
    except OSError:
        return None
    content, seal = raw[:-_SEAL_BYTES], raw[-_SEAL_BYTES:]
    return content if xxhash.xxh3_64_digest(content) == seal else None


def remember(path: Path, content: bytes) -> None:
    """Seal what could be computed again. A cache that is full or read-only stops no run."""
    try:
        with sealed(path) as file:
            file.write(content)
    except OSError as error:
        _say_once(f"Cannot write to {path.parent} ({error.strerror}), so this work is not kept.")


_say_once = cache(say)
