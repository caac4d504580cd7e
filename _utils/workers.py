"""Runs a function in subprocesses, so that a crash in it does not end the caller."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

import cloudpickle

from .errors import is_explained, reason
from .memory import keep_freed_memory

RENDEZVOUS_VARIABLE = "LIDBENCH_RENDEZVOUS"
NUM_RANKS_VARIABLE = "LIDBENCH_NUM_RANKS"  # Lightning deletes WORLD_SIZE when it has finished
_POLL_SECONDS = 0.05


def call_in_workers(
    function: Callable[[], object],
    num_ranks: int,
    environment: Mapping[str, str],
    stop: threading.Event,
) -> int:
    """Call `function` once on each rank. Return 0, or the exit status of the first that failed."""
    task = pickle.dumps((sys.path, cloudpickle.dumps(function)))
    with ExitStack() as stack:
        variables: list[dict[str, str]] = [{}]
        if num_ranks > 1:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="lidbench-"))
            variables = [_rank_variables(rank, num_ranks, folder) for rank in range(num_ranks)]
        processes = [_start({**os.environ, **environment, **own}, stack) for own in variables]
        for process in processes:
            assert process.stdin
            with suppress(BrokenPipeError):  # it has died, as its status will tell
                process.stdin.write(task)
                process.stdin.flush()
        while not stop.is_set():
            statuses = [process.poll() for process in processes]
            if any(statuses) or None not in statuses:
                return next(filter(None, statuses), 0)
            time.sleep(_POLL_SECONDS)
        return 1


def _start(environment: dict[str, str], stack: ExitStack) -> subprocess.Popen[bytes]:
    # The worker inherits the block, so Ctrl-C waits until it can end it without a traceback.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=2,  # stdout is for the caller's result alone, whatever a plugin prints
        )
        stack.callback(_end, process)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return process


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    with suppress(BrokenPipeError):
        process.communicate()


def _rank_variables(rank: int, num_ranks: int, folder: str) -> dict[str, str]:
    # All ranks are on this machine, so their sockets need not listen beyond it.
    loopback = "lo" if sys.platform == "linux" else "lo0"
    return {
        RENDEZVOUS_VARIABLE: str(Path(folder, "rendezvous")),
        "LOCAL_RANK": str(rank),
        NUM_RANKS_VARIABLE: str(num_ranks),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }


def _exit_with_caller(pipe: int) -> None:
    """The pipe closes when the caller dies, however it dies."""
    os.read(pipe, 1)
    os._exit(1)


def _serve() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    try:
        sys.path[:], pickled = pickle.load(sys.stdin.buffer)
    except (EOFError, pickle.UnpicklingError):  # the caller has died already
        sys.exit(1)
    threading.Thread(target=_exit_with_caller, args=[os.dup(0)], daemon=True).start()
    # A prompt, or a program that a plugin starts, would wait on the caller's pipe for ever.
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    keep_freed_memory()
    try:
        pickle.loads(pickled)()
    except Exception as error:
        if not is_explained(error):
            raise
        sys.exit(reason(error))


if __name__ == "__main__":
    _serve()
