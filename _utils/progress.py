"""Messages and progress bars, all on stderr."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress, TimeElapsedColumn

_LOG_INTERVAL_SECONDS = 30

console = Console(stderr=True, markup=False, highlight=False, emoji=False)


_listeners: list[Callable[[str], None]] = []
_whole: ContextVar[Callable[[float], None] | None] = ContextVar("whole", default=None)


def say(message: str) -> None:
    console.print(message, soft_wrap=True)
    for listener in _listeners:
        listener(message)


say_once = cache(say)


@contextmanager
def copied_to(listener: Callable[[str], None]) -> Iterator[None]:
    """Also hand every message to `listener`, such as a cell's log."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@contextmanager
def part_of(advance: Callable[[float], None] = lambda _: None, amount: float = 0) -> Iterator[None]:
    """Work that shows no bars of its own. It moves a larger task's bar by `amount` in all."""
    left = amount

    def by_share(share: float) -> None:
        nonlocal left
        step = min(left, share * amount)
        left -= step
        advance(step)

    token = _whole.set(by_share)
    try:
        yield
    finally:
        _whole.reset(token)
    by_share(1)


@contextmanager
def progress(description: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yield `advance(amount)`. A terminal gets a bar with the time left; a log file gets lines."""
    if by_share := _whole.get():
        yield lambda amount: by_share(amount / (total or 1))
        return
    bar = Progress(
        TimeElapsedColumn(),
        *Progress.get_default_columns(),
        "left",
        console=console,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
    task = bar.add_task(escape(description), total=total)
    started = logged = time.monotonic()
    done = 0.0

    def advance(amount: float) -> None:
        nonlocal done, logged
        done += amount
        now = time.monotonic()
        if not bar.disable:
            bar.update(task, completed=done)
        elif done and now - logged > _LOG_INTERVAL_SECONDS:
            logged = now
            seconds_left = (now - started) * (total - done) / done
            say(f"{description}: {done / total:.0%}, {duration(seconds_left)} left")

    with bar:
        yield advance


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
