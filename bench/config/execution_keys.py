"""The keys that say where a run keeps its files, reports and runs. None changes a result."""

import re
from dataclasses import dataclass
from functools import partial

from ..._utils.files import home
from . import conditions as when
from . import spelling
from .schema import Role, key

# What a Slurm job asks for by default. A GPU needs several cores that decode for it.
CPUS_PER_GPU, GB_PER_CPU, LEAST_GB = 8, 4, 16

local = partial(key, role=Role.LOCAL)
private = partial(key, role=Role.PRIVATE)
on_slurm = partial(private, applies=when.ON_SLURM)


@dataclass
class Cache:
    dir: str = local(
        "Holds stored features. Models go to `HF_HOME`",
        lambda c: str(home()),
        shown_default="`LIDBENCH_HOME`, else the user's cache folder",
        normalise=spelling.path,
    )
    max_gb: float = local(
        "The [budget](feeds.md#the-budget) for stored features",
        50.0,
        at_least=0,
    )


@dataclass
class Wandb:
    mode: str = private("Logging to W&B", "disabled", choices=["disabled", "offline", "online"])
    project: str = private("The W&B project", "lidbench", applies=when.TRACKED)
    entity: str | None = private("The W&B team or user", applies=when.TRACKED)


@dataclass
class Slurm:
    partition: str | None = on_slurm("As in `sbatch`")
    cpu_partition: str | None = on_slurm(
        "For jobs that need no GPU",
        shown_default="`slurm.partition`",
    )
    account: str | None = on_slurm("As in `sbatch`")
    qos: str | None = on_slurm("As in `sbatch`, except on `slurm.cpu_partition`")
    constraint: str | None = on_slurm("As in `sbatch`, except on `slurm.cpu_partition`")
    minutes: int = on_slurm("Each job's time limit, at which it is requeued", 240, at_least=1)
    max_requeues: int = on_slurm("How often a job may reach that limit", 20)
    memory_gb: float | None = on_slurm(
        "For each job", shown_default=f"{GB_PER_CPU} for each CPU, and at least {LEAST_GB}", above=0
    )
    cpus: int | None = on_slurm(
        "For each job", shown_default=f"{CPUS_PER_GPU} for each GPU, or without one", at_least=1
    )
    gpus: int | None = on_slurm(
        "For each job that extracts. Training takes `devices`",
        shown_default="`devices` with `device=cuda` or `slurm.gpu_type`, else 0",
        at_least=0,
    )
    gpu_type: str | None = on_slurm("The site's name for it, such as `a100`")
    gres: list[str] = on_slurm("As in `sbatch`, such as `gpu:a100:1`", lambda c: [])
    setup: list[str] = on_slurm("Shell lines that run before each job", lambda c: [])
    array_limit: int = on_slurm("Jobs of one upstream that run at once", 32, at_least=1)
    audio_hours: float | None = on_slurm(
        "The audio that is worth one more decoding or extraction job",
        shown_default="100 for each GPU; 5 to extract without one",
        above=0,
    )
    wait: bool = on_slurm("Wait until the jobs have ended", False)

    @property
    def gres_gpus(self) -> int:
        """How many GPUs `gres` asks for. Each of its entries is `name[:type][:count]`."""
        entries = (re.sub(r"^gres[:/]", "", e).split(":") for e in ",".join(self.gres).split(","))
        return sum(int(e[-1]) if e[-1].isdecimal() else 1 for e in entries if e[0] == "gpu")
