"""Reading text, atomic writes, file stamps and fingerprints."""

import json
import os
import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import platformdirs
import xxhash

from .. import UserError

Stamp = tuple[int, int, int]
Outcome = TypeVar("Outcome")
_REMOVALS = 20
_SCRATCH = re.compile(r"\.(.+)\.[0-9a-f]{8}\.partial")


def home() -> Path:
    """The folder of the feature cache and of fetched corpora."""
    return Path(os.environ.get("LIDBENCH_HOME") or platformdirs.user_cache_dir("lidbench"))


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path} line {line} is not UTF-8 text. Save the file as UTF-8.") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def stamp(path: Path | str) -> Stamp | None:
    """A file's size, mtime and ctime, which also moves when a copy restores the old mtime."""
    try:
        return stamp_of(os.stat(path))  # noqa: PTH116 - pathlib is slow for a million files
    except (OSError, ValueError):
        return None


def stamp_of(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def names_path(text: str) -> bool:
    """Whether something typed names a file or folder. Unlike pathlib, it takes any text."""
    return stamp(os.path.expanduser(text)) is not None  # noqa: PTH111


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` once the block has finished writing it.

    A refusal by the system, such as a full disk, is an OSError that names `path`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield scratch
        with scratch.open("r+b") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    except Exception as error:
        if number := _errno_of_write(error, scratch):
            raise OSError(number, os.strerror(number), str(path)) from error
        raise
    finally:
        with suppress(OSError):
            scratch.unlink()


def _errno_of_write(error: Exception, scratch: Path) -> int | None:
    """The errno of a failed write, which torch wraps and polars and safetensors only quote."""
    cause = error.__context__ if isinstance(error, RuntimeError) else error
    if isinstance(cause, OSError) and cause.errno:
        return cause.errno if str(cause.filename or scratch) == str(scratch) else None
    quoted = re.search(r"\(os error (\d+)\)", str(error))
    return int(quoted[1]) if quoted else None


def despite_removal(action: Callable[[], Outcome]) -> Outcome:
    """Do it again if someone deletes the folder in which it works, as a cache's may be."""
    for _ in range(_REMOVALS):
        with suppress(FileNotFoundError, FileExistsError):
            return action()
    return action()


def final_name(path: Path) -> str:
    """A file's own name, or for the scratch file of an `atomic` write the one that it is to get."""
    return found[1] if (found := _SCRATCH.fullmatch(path.name)) else path.name


def remove_scratch(folder: Path, name: str = "*") -> None:
    """Remove the scratch files of killed `atomic` writes. No writer may still be running."""
    for scratch in folder.glob(f".{name}.*.partial"):
        if final_name(scratch) != scratch.name:
            scratch.unlink(missing_ok=True)


def read_json(path: Path) -> dict[str, Any]:
    """A file of our own. It counts as empty if it is missing or damaged."""
    with suppress(OSError, ValueError, TypeError, RecursionError):
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    return {}


def write_json(path: Path, document: Any) -> None:
    with atomic(path) as scratch:
        # With an indent of its own, `json` is ten times slower.
        text = json.dumps(document, ensure_ascii=False, allow_nan=False)
        scratch.write_text(msgspec.json.format(text, indent=1) + "\n", encoding="utf-8")


def digest(document: Any) -> str:
    """A short fingerprint of JSON-like data, the same on every machine."""
    return xxhash.xxh3_64_hexdigest(json.dumps(document, sort_keys=True).encode())
