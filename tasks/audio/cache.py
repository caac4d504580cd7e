"""What is known of the files decoded so far, kept on disk.

Each file is one checksummed line, appended to the one of 256 buckets that its key selects. So a
lookup reads little, processes need no lock, and a damaged line costs one file's decoding. The line
ends with the place of the file's sketch, in a pack of those that were saved together.
"""

import io
import os
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import polars as pl
import xxhash

from ..._utils.checksums import cached, optional_write
from ..._utils.files import Stamp
from . import AudioInfo
from .paths import split_channel

_KEY_DIGITS, _BUCKET_DIGITS = 32, 2
_VERSION = 5  # rises whenever something else would be found in the same files


def file_keys(paths: Iterable[str], stamps: Iterable[Stamp | None]) -> Iterator[str]:
    """A key for each version of each file, the same for every path or link that leads to it."""
    real_folder = cache(os.path.realpath)
    for (path, channel), stamp in zip(map(split_channel, paths), stamps, strict=True):
        folder, _, name = path.rpartition("/")
        if stamp is None:  # there is no file, and the path may be too malformed to resolve
            real = path
        elif os.path.islink(path):  # noqa: PTH114 - pathlib is slow for a million files
            real = os.path.realpath(path)
        else:
            real = f"{real_folder(folder)}/{name}"
        yield xxhash.xxh3_128_hexdigest(os.fsencode(f"{real} {stamp} {channel} {_VERSION}"))


def load(cache_dir: Path, keys: Iterable[str]) -> dict[str, AudioInfo]:
    """The entries of those `keys` that have an intact one, without their sketches."""
    return {
        key: AudioInfo(content, int(num_samples), float(lost_seconds))
        for key, content, num_samples, lost_seconds, _ in _entries(cache_dir, keys)
    }


def sketch_places(cache_dir: Path, keys: Iterable[str]) -> dict[str, tuple[int, str]]:
    """Each file's number of samples, and the place of its sketch."""
    return {key: (int(size), place) for key, _, size, _, place in _entries(cache_dir, keys)}


def read_sketch(cache_dir: Path, place: str) -> bytes | None:
    """None if it is missing or damaged."""
    pack, offset, size, checksum = place.split(":")
    with suppress(OSError), io.FileIO(f"{cache_dir}/audio/{pack}.sketches") as file:
        sketch = os.pread(file.fileno(), int(size), int(offset))
        return sketch if xxhash.xxh32_hexdigest(sketch) == checksum else None
    return None


def save(cache_dir: Path, infos: dict[str, AudioInfo]) -> None:
    pack, places, offset = cache_dir / "audio" / f"{uuid.uuid4().hex[:12]}.sketches", {}, 0
    for key, (*_, sketch) in infos.items():
        places[key] = f"{pack.stem}:{offset}:{len(sketch)}:{xxhash.xxh32_hexdigest(sketch)}"
        offset += len(sketch)
    if infos:
        with optional_write(pack):
            pack.parent.mkdir(parents=True, exist_ok=True)
            pack.write_bytes(b"".join(info.sketch for info in infos.values()))
    for path, keys in _buckets(cache_dir, infos).items():
        entries = (" ".join(map(str, (key, *infos[key][:-1], places[key]))) for key in keys)
        with optional_write(path), path.open("a") as bucket:
            # The line break comes first, in case the line before was left unfinished.
            bucket.write("".join(f"\n{entry} {_checksum(entry)}" for entry in entries))


def remembered(name: str, of: pl.DataFrame, cache_dir: Path, find: Callable[[], bytes]) -> bytes:
    """What `find` says of the audio that a table names by content, found only once."""
    key = xxhash.xxh3_128_hexdigest(f"{_VERSION}\n{of.write_csv()}".encode())
    return cached(cache_dir / "audio" / f"{key}.{name}", find)


def _entries(cache_dir: Path, keys: Iterable[str]) -> Iterator[list[str]]:
    for path, wanted in _buckets(cache_dir, keys).items():
        with suppress(OSError):
            text = path.read_bytes().decode(errors="replace")
            lines = {line[:_KEY_DIGITS]: line for line in text.split("\n")}
            for key in wanted:
                entry, _, checksum = lines.get(key, "").rpartition(" ")
                if checksum == _checksum(entry):
                    yield entry.split()


def _buckets(cache_dir: Path, keys: Iterable[str]) -> dict[Path, list[str]]:
    groups = defaultdict(list)
    for key in keys:
        groups[key[:_BUCKET_DIGITS]].append(key)
    return {cache_dir / "audio" / name: group for name, group in groups.items()}


def _checksum(entry: str) -> str:
    return xxhash.xxh3_64_hexdigest(entry.encode())
