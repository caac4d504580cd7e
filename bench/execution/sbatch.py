"""What a Slurm job asks for, and what it asks for instead where a site refuses that."""

import io
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from functools import partial
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError
from submitit.helpers import Checkpointable, clean_env

from ... import UserError
from ..._utils.progress import say
from ..._utils.threads import CORES_VARIABLE
from ..config.execution_keys import CPUS_PER_GPU, GB_PER_CPU, LEAST_GB
from ..config.keys import Config
from ..runs.status import SLURM_FOLDER

# What a user or a site sets on purpose, as opposed to what describes the current allocation.
_SETTING_VARIABLES = ("SBATCH_", "SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT")
# sbatch lets these win over a script's options, and a key is the more specific.
_VARIABLE_OF = {"mem": "SBATCH_MEM_PER_NODE"}
# A busy controller, which says nothing about what a job asks for.
_NO_ANSWER = re.compile("timed out|unable to contact", re.IGNORECASE)
_RETRY_SECONDS = (5, 30)

Resources = dict[str, Any]
"""Options of sbatch, as submitit names them."""


class RefusedError(UserError):
    """Slurm does not take a job."""


class _Requeued(Checkpointable):
    """At the time limit or on pre-emption submitit queues the same call again, which resumes."""

    def __call__(self, function: Callable[[], object]) -> None:
        # Not every site binds a job to the cores that it gave it.
        if cores := os.environ.get("SLURM_CPUS_PER_TASK"):
            os.environ[CORES_VARIABLE] = cores
        function()


def for_models(config: Config) -> list[Resources]:
    """What a job that extracts asks for, in the order in which it is tried."""
    return _with_gpus(config, config.slurm_gpus)


def for_training(config: Config) -> list[Resources]:
    """A cell uses `devices` GPUs, but some sites give only whole nodes."""
    used = config.devices if config.device in ("auto", "cuda") else config.slurm_gpus
    return _with_gpus(config, min(used, config.slurm_gpus)) + for_models(config)


def for_audio(config: Config) -> list[Resources]:
    """The same for a job that needs no GPU. It takes one rather than not run."""
    return _gpu_as_last_resort(config, _sizes(config, config.slurm.cpus, 1))


def for_closing(config: Config) -> list[Resources]:
    return _gpu_as_last_resort(config, [*_sizes(config, 1, 1), {"mem": f"{LEAST_GB * 1024}M"}])


def _gpu_as_last_resort(config: Config, sizes: list[Resources]) -> list[Resources]:
    slurm = config.slurm
    place = {"partition": slurm.cpu_partition} if slurm.cpu_partition else _place(config)
    fewest_gpus = _with_gpus(config, min(1, config.slurm_gpus))
    return [place | size for size in sizes] + fewest_gpus + for_models(config)


def _place(config: Config) -> Resources:
    slurm = config.slurm
    return {"partition": slurm.partition, "qos": slurm.qos, "constraint": slurm.constraint}


def _with_gpus(config: Config, count: int) -> list[Resources]:
    slurm = config.slurm
    typed = f"{slurm.gpu_type}:{count}" if slurm.gpu_type else count
    gpus = {"gres": ",".join(slurm.gres), "gpus_per_node": None if slurm.gres_gpus else typed}
    return [_place(config) | gpus | size for size in _sizes(config, slurm.cpus, max(1, count))]


def _sizes(config: Config, cpus: int | None, num_gpus: int) -> list[Resources]:
    """What the user gave stays. Our own defaults yield to a site with smaller nodes or rules."""
    full, half = (cpus or CPUS_PER_GPU * num_gpus // divisor for divisor in (1, 2))
    full_gb = max(LEAST_GB, GB_PER_CPU * full)
    sizes = [(full, full_gb), (half, full_gb / 2), (half, None), (cpus, None)]
    given_gb = config.slurm.memory_gb
    return [
        {"cpus_per_task": count, "mem": (given_gb or gb) and f"{round((given_gb or gb) * 1024)}M"}
        for count, gb in sizes
    ]


class Submitter:
    """Submits one sweep's jobs, and asks for nothing again that Slurm has refused."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._refused: list[Resources] = []
        self._taken: list[Resources] = []

    def submit(
        self,
        name: str,
        calls: Sequence[Callable[[], object]],
        choices: Sequence[Resources],
        after: Sequence[str] = (),
    ) -> list[Any]:
        """One job, or an array of one task for each call. `after` is as for `--dependency`."""
        refusals: list[tuple[Resources, str]] = []
        for choice in choices:
            resources = {option: value for option, value in choice.items() if value}
            if resources in self._refused + [tried for tried, _ in refusals]:
                continue
            try:
                jobs = _patiently(partial(self._sbatch, name, calls, resources, after))
            except RefusedError as error:
                if _NO_ANSWER.search(str(error)):
                    raise
                refusals.append((resources, str(error)))
                continue
            # Only now is it known that the resources were at fault, and not a full queue.
            self._refused += [tried for tried, _ in refusals]
            if refusals and resources not in self._taken:
                first, why = refusals[0]
                say(
                    f"Slurm refuses jobs with {_as_options(first)} ({why}). "
                    f"They ask for {_as_options(resources)} instead."
                )
            self._taken.append(resources)
            return jobs
        raise RefusedError(refusals[-1][1] if refusals else "It has refused all such jobs.")

    def _sbatch(
        self,
        name: str,
        calls: Sequence[Callable[[], object]],
        resources: Resources,
        after: Sequence[str],
    ) -> list[Any]:
        slurm, cpus = self._config.slurm, resources.get("cpus_per_task")
        folder = Path(self._config.out, SLURM_FOLDER)
        executor = submitit.SlurmExecutor(folder, max_num_timeout=slurm.max_requeues)
        options = resources | {"account": slurm.account}
        executor.update_parameters(
            **options,
            job_name=f"lidbench-{name}",
            time=slurm.minutes,
            # In some Slurm versions srun does not inherit this from sbatch.
            srun_args=cpus and [f"--cpus-per-task={cpus}"],
            # submitit's default, "submitit", is refused where a cluster enforces its own keys.
            wckey=None,
            setup=slurm.setup,
            array_parallelism=slurm.array_limit,
            dependency=",".join(after) or None,
            signal_delay_s=min(90, slurm.minutes * 15),
            additional_parameters={"requeue": True, "kill_on_invalid_dep": "yes"},
        )
        # A site's or a user's variable for memory wins over our default.
        given = [o for o, value in options.items() if value and (o != "mem" or slurm.memory_gb)]
        try:
            # submitit would print each refusal, which its error also holds.
            with _outside_any_allocation(given), redirect_stderr(io.StringIO()):
                return executor.map_array(_Requeued(), calls)
        except (FailedJobError, FailedSubmissionError) as error:
            lines = str(error).replace("sbatch: error:", "").strip().splitlines()
            raise RefusedError("; ".join(map(str.strip, lines))) from error


def _patiently(submit: Callable[[], list[Any]]) -> list[Any]:
    for seconds in _RETRY_SECONDS:
        try:
            return submit()
        except RefusedError as error:
            if not _NO_ANSWER.search(str(error)):
                raise
        time.sleep(seconds)
    return submit()


def _as_options(resources: Resources) -> str:
    options = (f"--{name.replace('_', '-')}={value}" for name, value in resources.items())
    return " ".join(options) or "the site's defaults"


@contextmanager
def _outside_any_allocation(options: Iterable[str]) -> Iterator[None]:
    """Jobs sent from an interactive one would inherit its CPU binding and memory, and not start."""
    settings = {k: v for k, v in os.environ.items() if k.startswith(_SETTING_VARIABLES)}
    overruled = {_VARIABLE_OF.get(option, f"SBATCH_{option.upper()}") for option in options}
    with clean_env(extra_names=list(overruled)):
        os.environ.update({k: v for k, v in settings.items() if k not in overruled})
        yield
