"""`launcher=slurm`: extraction jobs, then arrays of cells, then a job for the leaderboard."""

import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError
from submitit.helpers import Checkpointable, clean_env

from ... import UserError
from ..._utils.progress import say
from ..config.keys import Config
from ..runs.status import SLURM_FOLDER, queued_jobs
from .closing import close
from .local import run_job
from .plan import Plan

# What a user or a site sets on purpose, as opposed to what describes the current allocation.
_SETTING_VARIABLES = ("SBATCH_", "SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT")
_POLL_SECONDS = 5


class _Requeued(Checkpointable):
    """At the time limit or on pre-emption submitit queues the same call again, which resumes."""

    def __call__(self, function: Callable[[], object]) -> None:
        function()


def check_available(config: Config) -> None:
    for program in ("sbatch", "srun") if config.launcher == "slurm" else ():
        if not shutil.which(program):
            raise UserError(
                f"launcher=slurm needs {program}. Run this on a login node of the cluster."
            )


def launch(plan: Plan, closes: bool = True, wait: bool = False) -> list[str]:
    """Submit everything and return the job ids. Nothing depends on this process afterwards."""
    waiting = {cell.status_file.read().get("job") for cell in plan.cells if not cell.is_done}
    if queued := sorted(job for job in queued_jobs() or () if job in waiting):
        raise UserError(
            f"Cells of this sweep are still in the queue, as Slurm jobs {' '.join(queued)}. "
            f"Follow them with `lidbench status {plan.out}`, or scancel them first."
        )
    if plan.config.device == "auto" and plan.config.slurm.gpus is None:
        say("These jobs ask for no GPU. Add slurm.gpus=1 to use one.")
    submitted: list[Any] = []
    try:
        arrays = []
        for stage in plan.stages():
            config = stage.cells[0].config
            name, before = (config.card or config.head_spec).name, []
            if stage.extraction:
                before = _submit(plan, f"extract-{name}", [stage.extraction], [], submitted)
            jobs = stage.training
            # Inside its allocation, the local launcher gives a job its ranks and survives a crash.
            calls = [partial(run_job, job) for job in jobs]
            tasks = _submit(plan, f"train-{name}", calls, before, submitted)
            arrays += tasks
            for job, task in zip(jobs, tasks, strict=True):
                for cell in job.cells:
                    log = str(task.paths.stderr)
                    cell.status_file.note(job=_array_ids([task])[0], log=log)
        if closes:
            _submit(plan, "leaderboard", [partial(close, plan)], arrays, submitted, is_small=True)
    except (FailedJobError, FailedSubmissionError) as error:
        for job in submitted:
            job.cancel(check=False)
        raise UserError(
            f"Slurm refused the sweep: {str(error).strip()}\nCheck the slurm.* keys."
        ) from error
    ids = _array_ids(submitted)
    say(f"Submitted Slurm jobs {', '.join(ids)}. Follow them with: lidbench status {plan.out}")
    if wait:
        _wait_for(ids)
    return ids


def _wait_for(ids: list[str]) -> None:
    try:
        while (queue := queued_jobs()) is None or not queue.isdisjoint(ids):
            time.sleep(_POLL_SECONDS)
    except KeyboardInterrupt:
        say(f"The Slurm jobs go on. To stop them: scancel {' '.join(ids)}")
        raise


def _submit(
    plan: Plan,
    name: str,
    functions: Sequence[Callable[[], object]],
    after: list[Any],
    submitted: list[Any],
    is_small: bool = False,
) -> list[Any]:
    slurm = plan.config.slurm
    cpus, gpus = (1, 0) if is_small else (slurm.cpus, _num_gpus(plan.config))
    executor = submitit.SlurmExecutor(plan.out / SLURM_FOLDER, max_num_timeout=slurm.max_requeues)
    parameters = {
        "job_name": f"lidbench-{name}",
        "partition": slurm.partition,
        "account": slurm.account,
        "qos": slurm.qos,
        "time": slurm.minutes,
        "mem": slurm.memory_gb and f"{round(slurm.memory_gb * 1024)}M",
        "cpus_per_task": cpus,
        # In some Slurm versions srun does not inherit this from sbatch.
        "srun_args": cpus and [f"--cpus-per-task={cpus}"],
        "gpus_per_node": gpus or None,
        # submitit's default, "submitit", is refused where a cluster enforces its own keys.
        "wckey": None,
        "setup": slurm.setup,
        "array_parallelism": slurm.array_limit,
        # `afterany`, so that one failure stops neither the other cells nor the leaderboard.
        "dependency": ":".join(["afterany", *_array_ids(after)]) if after else None,
        "signal_delay_s": min(90, slurm.minutes * 15),
        "additional_parameters": {"requeue": True},
    }
    executor.update_parameters(**parameters)
    with _outside_any_allocation():
        jobs = executor.map_array(_Requeued(), functions)
    submitted += jobs
    return jobs


@contextmanager
def _outside_any_allocation() -> Iterator[None]:
    """Jobs sent from an interactive one would inherit its CPU binding and memory, and not start."""
    settings = {k: v for k, v in os.environ.items() if k.startswith(_SETTING_VARIABLES)}
    with clean_env():
        os.environ.update(settings)
        yield


def _num_gpus(config: Config) -> int:
    if config.slurm.gpus is not None:
        return config.slurm.gpus
    return config.devices if config.device.startswith("cuda") else 0


def _array_ids(jobs: list[Any]) -> list[str]:
    return list(dict.fromkeys(job.job_id.partition("_")[0] for job in jobs))
