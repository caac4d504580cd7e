"""The most memory that this process holds while a block runs."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psutil

_INTERVAL_SECONDS = 0.005


@contextmanager
def watched_memory() -> Iterator[Callable[[], int]]:
    """Yield a function that gives the peak resident bytes so far.

    It is sampled, since the system's own peak would be that of loading the model.
    """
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
