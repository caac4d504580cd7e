"""Allocator settings, and measuring peak memory."""

import ctypes
import platform
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

_INTERVAL_SECONDS = 0.005
# mallopt's M_TRIM_THRESHOLD, M_MMAP_THRESHOLD and M_ARENA_MAX.
_MALLOC_SETTINGS = {-1: 1 << 30, -3: 1 << 30, -8: 1}
_TRIM_SECONDS = 120


@cache
def keep_freed_memory() -> None:
    """Make glibc reuse freed memory, where every batch would otherwise fault its tensors in anew.

    It affects the whole process, so call it only in lidbench's own.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        for setting, value in _MALLOC_SETTINGS.items():
            libc.mallopt(setting, value)
        threading.Thread(target=_trim_periodically, args=[libc], daemon=True).start()


def _trim_periodically(libc: ctypes.CDLL) -> None:
    """Return unused memory to the system, or fragmentation would add up over hours."""
    while True:
        time.sleep(_TRIM_SECONDS)
        libc.malloc_trim(0)


@contextmanager
def watched_memory() -> Iterator[Callable[[], int]]:
    """Yield a function that gives the peak resident bytes so far.

    It is sampled, since the system's own peak would be that of loading the model.
    """
    import psutil

    process, stop = psutil.Process(), threading.Event()
    peak = process.memory_info().rss

    def watch() -> None:
        nonlocal peak
        while not stop.wait(_INTERVAL_SECONDS):
            peak = max(peak, process.memory_info().rss)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield lambda: peak
    finally:
        stop.set()
        watcher.join()
