"""`launcher=local`: a worker process for each GPU, or for each share of the CPU's cores."""

import os
import signal
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial
from queue import Queue

from filelock import FileLock

from ... import UserError
from ..._utils.errors import RunError
from ..._utils.progress import say
from ..._utils.threads import num_cores
from ..._utils.workers import call_in_workers
from ..config.keys import Config
from ..features.space import Pin, unpin
from ..runs.cell import Cell
from .plan import Job, Plan, Stage, by_upstream

# One process uses about this many cores well; beyond it, separate cells scale better.
_CORES_PER_WORKER = 8
# A cancelled Slurm job, or one warned of its time limit, is no fault of its cells.
_SLURM_SIGNALS = (signal.SIGTERM, signal.SIGUSR2)


def launch(plan: Plan) -> None:
    stages = plan.stages()
    if not stages:
        return
    pool = _Pool(_environments(plan.config, sum(len(stage.training) for stage in stages)))
    with ThreadPoolExecutor(pool.size) as threads:
        try:
            for future in [threads.submit(pool.run_stage, stage) for stage in stages]:
                # Once polars has hooked Ctrl-C, that no longer ends a wait without a time limit.
                while wait([future], timeout=0.1).not_done:
                    pass
                future.result()
        finally:
            pool.stop.set()


def check_finished(plan: Plan) -> None:
    """Learn the signatures of cells whose code may have changed since their runs were made."""
    for cells in by_upstream(cell for cell in plan.cells if cell.needs_signatures):
        if not call_in_workers(partial(_note_signatures, cells), 1, {}, threading.Event()):
            for cell in cells:
                cell.signatures = cell.status_file.read()["checked"]["signatures"]
        elif plan.config.launcher == "slurm":  # it may need what only the compute nodes have
            say(f"{cells[0].status_file.label} cannot run here, so its runs are kept unchecked.")
        else:
            for cell in cells:
                cell.error = RunError("It no longer runs. `lidbench run` on this cell shows why.")
                cell.status_file.fail(cell.error)
                plan.cells.remove(cell)


def _note_signatures(cells: Sequence[Cell]) -> None:
    from .job import measure_signatures  # only the worker needs torch

    is_login_node = cells[0].config.launcher == "slurm"
    measure_signatures(cells, device="cpu" if is_login_node else cells[0].config.device)
    for cell in cells:
        cell.note_signatures()


def run_job(job: Job) -> None:
    """Run one job afresh, whatever an earlier try or the extraction recorded for its cells."""
    for cell in job.cells:
        cell.register()
    config = job.cells[0].config
    _Pool(_environments(config, 1), _SLURM_SIGNALS).run(job)
    if not _open(job.peers):
        unpin(config.cache_dir, Stage(list(job.peers)).pin)


def _environments(config: Config, num_jobs: int) -> list[dict[str, str]]:
    """What each worker may use, as environment variables."""
    gpus = _visible_gpus(config)
    if gpus and len(gpus) < config.devices:
        raise UserError(f"devices={config.devices}, but there are {len(gpus)} GPUs. Lower it.")
    capacity = len(gpus) // config.devices if gpus else max(1, num_cores() // _CORES_PER_WORKER)
    size = min(config.workers or capacity, num_jobs)
    environments = []
    for worker in range(size):
        threads = max(1, num_cores() // (size * config.devices))
        environment = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads))}
        if gpus and config.device in ("auto", "cuda"):
            first = worker % capacity * config.devices
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[first : first + config.devices])
        if size * config.devices > 1:
            environment["TTY_COMPATIBLE"] = "0"  # several bars would overwrite each other
        environments.append(environment)
    return environments


def _visible_gpus(config: Config) -> list[str]:
    if config.device == "cpu":
        return []
    import torch

    count = torch.cuda.device_count()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
    return listed[: count if config.device in ("auto", "cuda") else min(count, config.devices)]


class _Pool:
    def __init__(
        self, environments: list[dict[str, str]], stop_signals: Sequence[int] = ()
    ) -> None:
        self._stop_statuses = {s for n in (signal.SIGINT, *stop_signals) for s in (-n, 128 + n)}
        self.size, self.stop = len(environments), threading.Event()
        self._free: Queue[dict[str, str]] = Queue()
        for environment in environments:
            self._free.put(environment)

    def run_stage(self, stage: Stage) -> None:
        jobs = stage.training
        if self.size == 1 or len(jobs) == 1:
            self.run(Job(stage.cells, stage.cells))  # one process loads the upstream once
            return
        holder = stage.cells[0].status_file.folder / f"{stage.pin}-{os.getpid()}.lock"
        with FileLock(holder):
            if stage.extraction:
                self._call(replace(stage.extraction, pin=Pin(stage.pin, holder)))
            with ThreadPoolExecutor(self.size) as threads:
                list(threads.map(self.run, jobs))
        holder.unlink(missing_ok=True)

    def run(self, job: Job) -> None:
        """If the worker dies, the cells it was on are tried alone and the rest go on."""
        cells = _open(job.cells)
        if not cells:
            return
        status = self._call(replace(job, cells=cells))
        if status in self._stop_statuses:
            self.stop.set()
        if self.stop.is_set():
            return
        left = _open(cells)
        suspects = [cell for cell in left if cell.status_file.recorded_state == "running"]
        if len(suspects) > 1:
            for cell in suspects:
                cell.status_file.record("pending")
                self.run(Job([cell], [cell]))
        elif suspects or left == cells:  # with neither, the worker could not even start
            for cell in suspects or left:
                cell.status_file.fail(RunError(_death(status)))
        self.run(replace(job, cells=left))

    def _call(self, job: Job) -> int:
        environment = self._free.get()
        try:
            num_ranks = job.peers[0].config.devices if job.cells else 1
            return (
                1 if self.stop.is_set() else call_in_workers(job, num_ranks, environment, self.stop)
            )
        finally:
            self._free.put(environment)


def _open(cells: Sequence[Cell]) -> list[Cell]:
    return [
        cell for cell in cells if not cell.is_done and cell.status_file.recorded_state != "failed"
    ]


def _death(status: int) -> str:
    if status == -signal.SIGKILL:
        return "The worker was killed, most likely for memory. Try a lower train.batch_size."
    cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
    return f"The worker crashed ({cause}). `lidbench run` on this cell shows its output."
