"""Work in the background. Threads mostly do: decoding and file reads release the GIL."""

import os
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

Item = TypeVar("Item")
Output = TypeVar("Output")
_BATCH_ITEMS, _ITEMS_FOR_A_WORKER, _IDLE_SECONDS = 32, 250, 20


def num_cores() -> int:
    """The cores that this process may use, which on a cluster are fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_ahead(
    function: Callable[[Item], Output], items: Iterable[Item], num_threads: int
) -> Iterator[Output]:
    """`map` on a thread pool, in order, prefetching about two items for each thread."""
    pool = ThreadPoolExecutor(num_threads)
    try:
        yield from _in_order(pool, function, items, 2 * num_threads)
    finally:
        pool.shutdown(cancel_futures=True)


def map_in_processes(function: Callable[[Item], Output], items: Sequence[Item]) -> Iterator[Output]:
    """`map` on every core, for many short calls among which threads would fight for the GIL."""
    # Unlike multiprocessing's pool, this one does not run the caller's script again.
    from joblib.externals.loky import ProcessPoolExecutor

    batches = (items[n : n + _BATCH_ITEMS] for n in range(0, len(items), _BATCH_ITEMS))
    num_workers = min(num_cores(), 1 + len(items) // _ITEMS_FOR_A_WORKER)
    # Ctrl-C is the caller's to handle, and a worker whose caller was killed ends when it idles.
    pool: Any = ProcessPoolExecutor(
        num_workers,
        timeout=_IDLE_SECONDS,
        initializer=signal.signal,
        initargs=(signal.SIGINT, signal.SIG_IGN),
        env={"OMP_NUM_THREADS": "1"},
    )
    try:
        for batch in _in_order(pool, partial(_map, function), batches, 4 * num_workers):
            yield from batch
    finally:
        pool.shutdown(kill_workers=True)


def _map(function: Callable[[Item], Output], items: Iterable[Item]) -> list[Output]:
    return list(map(function, items))


def _in_order(
    pool: Executor, function: Callable[[Item], Output], items: Iterable[Item], ahead: int
) -> Iterator[Output]:
    pending: deque[Future[Output]] = deque()
    for item in items:
        pending.append(pool.submit(function, item))
        if len(pending) > ahead:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
