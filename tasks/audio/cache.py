"""The fingerprints and lengths of the files decoded so far, kept on disk.

Each file is one checksummed line, appended to the one of 256 buckets that its key selects. So a
lookup reads little, processes need no lock, and a damaged line costs one file's decoding.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import xxhash

from ..._utils.checksums import optional_write
from ..._utils.files import Stamp
from . import AudioInfo
from .paths import split_channel

_KEY_DIGITS, _BUCKET_DIGITS = 32, 2
_VERSION = 2  # rises whenever `inspect` would say something else of the same file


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
    """The entries of those `keys` that have an intact one."""
    infos = {}
    for path, wanted in _buckets(cache_dir, keys).items():
        with suppress(OSError):
            text = path.read_bytes().decode(errors="replace")
            lines = {line[:_KEY_DIGITS]: line for line in text.split("\n")}
            for key in wanted:
                entry, _, checksum = lines.get(key, "").rpartition(" ")
                if checksum == _checksum(entry):
                    _, content, num_samples, lost_seconds = entry.split()
                    infos[key] = AudioInfo(content, int(num_samples), float(lost_seconds))
    return infos


def save(cache_dir: Path, infos: dict[str, AudioInfo]) -> None:
    for path, keys in _buckets(cache_dir, infos).items():
        entries = (" ".join(map(str, (key, *infos[key]))) for key in keys)
        with optional_write(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a") as bucket:
                # The line break comes first, in case the line before was left unfinished.
                bucket.write("".join(f"\n{entry} {_checksum(entry)}" for entry in entries))


def _buckets(cache_dir: Path, keys: Iterable[str]) -> dict[Path, list[str]]:
    groups = defaultdict(list)
    for key in keys:
        groups[key[:_BUCKET_DIGITS]].append(key)
    return {cache_dir / "audio" / name: group for name, group in groups.items()}


def _checksum(entry: str) -> str:
    return xxhash.xxh3_64_hexdigest(entry.encode())
