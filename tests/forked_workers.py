"""Workers that are forked from a process which has done the imports, at a tenth of the cost.

They are still processes of their own, and get their work in the same way.
"""

import multiprocessing
import os
import sys
import threading
from multiprocessing.connection import Connection

from lidbench._utils import workers

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "lidbench.bench.api.experiments",
        "lidbench.bench.systems.network_runner",
        "lidbench.upstreams.checkpoint",
        "transformers.models.wav2vec2.modeling_wav2vec2",
    ]
)
_LOCK = threading.Lock()  # multiprocessing polls all its children at each start
_start_afresh = workers._start


def start(usual_environment, environment, stack):
    """In place of `workers._start`."""
    if _read_on_import(environment) != _read_on_import(usual_environment):
        return _start_afresh(environment, stack)
    with _LOCK:
        process = _Forked(environment)
    stack.callback(workers._end, process)
    return process


def _read_on_import(environment):
    return {
        name: value for name, value in environment.items() if name.startswith(("HF_", "PYTHON"))
    }


class _Forked:
    """As much of a `Popen` as is used."""

    def __init__(self, environment):
        reading, writing = os.pipe()
        with Connection(reading) as stdin, Connection(os.dup(2)) as stderr:
            self._process = _CONTEXT.Process(target=_serve, args=(environment, stdin, stderr))
            self._process.start()
        self.stdin = os.fdopen(writing, "wb")

    def poll(self):
        with _LOCK:
            return self._process.exitcode

    def kill(self):
        self._process.kill()

    def communicate(self):
        with _LOCK:
            self._process.join()
        self.stdin.close()


def _serve(environment, stdin, stderr):
    import torch

    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(int(environment.get("OMP_NUM_THREADS", torch.get_num_threads())))
    for number, connection in enumerate([stdin, stderr, stderr]):
        os.dup2(connection.fileno(), number)
    sys.stdin = os.fdopen(0, closefd=False)
    workers._serve()
