"""Ctrl-C on the command line."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

# Time to store what has been extracted and to remove scratch files.
_GRACE_SECONDS = 3
_SHOW_CURSOR = "\x1b[?25h"


@contextmanager
def interruptible() -> Iterator[None]:
    """After Ctrl-C the process ends soon and quietly, whatever a library makes of the exception.

    Some swallow it, raise another in its place, or wait for their threads. Leaving early is safe,
    as all that lidbench writes survives a kill.
    """
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield  # such as a background job, which ignores it
        return
    deadline = threading.Timer(_GRACE_SECONDS, _leave)

    def on_interrupt(*_: object) -> None:
        if deadline.ident:
            _leave()
        sys.unraisablehook = lambda _: None
        deadline.start()
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, on_interrupt)
    try:
        yield
    finally:
        if deadline.ident:
            _leave()
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _leave() -> NoReturn:
    message = "\nInterrupted. What was finished is kept, and the same command resumes.\n"
    try:
        os.write(2, (_SHOW_CURSOR * os.isatty(2) + message).encode())
    finally:  # in a pipeline, Ctrl-C has also ended the reader
        os._exit(128 + signal.SIGINT)
