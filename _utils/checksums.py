"""Files that end in a checksum, so that damage is found before they are parsed."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from .files import atomic
from .progress import say_once

_CHECKSUM_BYTES = 8
# Small enough to be hashed while it is still in the processor's cache.
_BLOCK_BYTES = 1 << 19


class _HashingFile:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.flush, self.state = file, file.flush, xxhash.xxh3_64()

    def write(self, block: bytes | memoryview) -> int:
        self.state.update(block)
        return self._file.write(block)


@contextmanager
def checksummed(path: Path) -> Iterator[Any]:
    """Yield a binary file to write to, atomically. numpy and torch can still load it."""
    with atomic(path) as scratch, scratch.open("wb") as file:
        hashing = _HashingFile(file)
        yield hashing
        file.write(hashing.state.digest())


def is_intact(path: Path) -> bool:
    """Whether a checksummed file is there and unchanged. Holds little of it in memory."""
    state, buffer = xxhash.xxh3_64(), memoryview(bytearray(_BLOCK_BYTES))
    try:
        with path.open("rb") as file:
            left = path.stat().st_size - _CHECKSUM_BYTES
            while left > 0 and (count := file.readinto(buffer[:left])):
                state.update(buffer[:count])
                left -= count
            return file.read() == state.digest()
    except OSError:
        return False


def file_checksum(path: Path) -> str:
    """For a file whose checksum is kept elsewhere."""
    algorithm: Any = xxhash.xxh3_64
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def read_intact(path: Path) -> bytes | None:
    """A checksummed file's content, or None if it is missing or damaged."""
    try:
        raw = path.read_bytes()
    except OSError:
        return None
    content, checksum = raw[:-_CHECKSUM_BYTES], raw[-_CHECKSUM_BYTES:]
    return content if xxhash.xxh3_64_digest(content) == checksum else None


def cached(path: Path, compute: Callable[[], bytes]) -> bytes:
    """The content of a checksummed file, computed and saved first if it is missing or damaged."""
    if (content := read_intact(path)) is None:
        content = compute()
        with optional_write(path), checksummed(path) as file:
            file.write(content)
    return content


@contextmanager
def optional_write(path: Path) -> Iterator[None]:
    """For writing to a cache: if that is full or read-only, warn once and carry on."""
    try:
        yield
    except OSError as error:
        say_once(f"Cannot write to {path.parent} ({error.strerror}), so this work is not kept.")
