"""This process's memory: keeping it for reuse, and watching its peak."""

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
    """glibc gives each large tensor back to the system, so every batch would fault it in anew.

    Only for processes of our own: it holds for all that runs in them.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        for setting, value in _MALLOC_SETTINGS.items():
            libc.mallopt(setting, value)
        threading.Thread(target=_trim_now_and_then, args=[libc], daemon=True).start()


def _trim_now_and_then(libc: ctypes.CDLL) -> None:
    """Over hours, gaps that nothing fits any more would add up."""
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
