"""File locks, which the system frees when their process dies."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from ..tasks.progress import say


def is_locked(path: Path) -> bool:
    """Whether a living process holds this lock."""
    try:
        with FileLock(path, blocking=False):
            return False
    except Timeout:
        return True


@contextmanager
def waiting_lock(path: Path, what: str) -> Iterator[None]:
    lock = FileLock(path)
    try:
        lock.acquire(timeout=1)
    except Timeout:
        say(f"Waiting for another process that is computing {what}.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
