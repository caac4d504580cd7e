"""Ctrl-C on the command line."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

# Time to store what has been extracted and to remove scratch files.
_GRACE_SECONDS = 3
_SHOW_CURSOR = "\x1b[?25h"


@contextmanager
def interruptible() -> Iterator[None]:
    """Make Ctrl-C end the process soon and quietly, whatever libraries do with the exception.

    Some swallow it, raise another in its place, or wait for their threads. Exiting early is safe,
    as all that lidbench writes survives a kill.
    """
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield  # such as a background job, which ignores it
        return
    pressed = threading.Event()

    def on_interrupt(*_: object) -> None:
        if pressed.is_set():
            _exit()
        pressed.set()
        sys.unraisablehook = lambda _: None
        raise KeyboardInterrupt

    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    threading.Thread(target=_exit_after_grace, args=[reader], daemon=True).start()
    wakeup = signal.set_wakeup_fd(writer)
    signal.signal(signal.SIGINT, on_interrupt)
    try:
        yield
    finally:
        if pressed.is_set():
            _exit()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.set_wakeup_fd(wakeup)
        os.close(writer)


def _exit_after_grace(pipe: int) -> None:
    """The pipe tells of a signal at once, even while the main thread is deep in a library."""
    while number := os.read(pipe, 1):
        if number[0] == signal.SIGINT:
            time.sleep(_GRACE_SECONDS)
            _exit()
    os.close(pipe)


def _exit() -> NoReturn:
    message = "\nInterrupted. What was finished is kept, and the same command resumes.\n"
    try:
        os.write(2, (_SHOW_CURSOR * os.isatty(2) + message).encode())
    finally:  # in a pipeline, Ctrl-C has also ended the reader
        os._exit(128 + signal.SIGINT)
