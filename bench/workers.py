"""Running a function in fresh processes, so that its crash cannot take the caller along."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import cloudpickle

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
    with tempfile.TemporaryDirectory(prefix="lidbench-") as folder:
        task = Path(folder, "task")
        task.write_bytes(cloudpickle.dumps((sys.path, cloudpickle.dumps(function))))
        processes = [
            subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, task],
                env=os.environ | dict(environment) | _rank_variables(rank, num_ranks, folder),
                stdin=subprocess.PIPE,
                stdout=2,  # stdout is for the caller's result alone, whatever a plugin prints
            )
            for rank in range(num_ranks)
        ]
        try:
            while not stop.is_set():
                statuses = [process.poll() for process in processes]
                if any(statuses) or None not in statuses:
                    return next(filter(None, statuses), 0)
                time.sleep(_POLL_SECONDS)
            return 1
        finally:
            for process in processes:
                process.kill()
                process.communicate()


def _rank_variables(rank: int, num_ranks: int, folder: str) -> dict[str, str]:
    if num_ranks == 1:
        return {}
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


if __name__ == "__main__":
    threading.Thread(target=_exit_with_caller, args=[0], daemon=True).start()
    sys.path[:], pickled = cloudpickle.loads(Path(sys.argv[1]).read_bytes())
    try:
        cloudpickle.loads(pickled)()
    except KeyboardInterrupt:
        sys.exit(130)
