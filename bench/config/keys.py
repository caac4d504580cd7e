"""Every setting of a run, with its type and default. docs/configuration.md explains each."""

from dataclasses import dataclass, field
from pathlib import Path

from ...tasks.augmentation import AugmentationSpec
from ...tasks.definitions import TASKS
from ...tasks.protocol.task_data import DataSpec
from ...tasks.protocol.transcripts import Target

# Defaults of 0 and "" stand for "the task's or the head's own", which `resolve` fills in.


@dataclass
class Train:
    epochs: int = 0
    batch_size: int = 0
    accumulate: int = 1
    lr: float = 0.0
    upstream_lr: float | None = None
    warmup_epochs: int | None = None
    checkpointing: bool | None = None
    cnn: bool | None = None
    lora_rank: int | None = None
    minutes: float | None = None
    hours: float | None = None
    sampler: str = "shuffle"
    language_exponent: float | None = None
    source_exponent: float | None = None
    batches_per_epoch: int | None = None
    weight_decay: float | None = None
    clip_norm: float | None = None
    average: int | None = None


@dataclass
class Window:
    train_seconds: float = 20.0
    eval_seconds: float = 20.0
    vocals: bool = False


@dataclass
class Augmentation:
    musan: str | None = None
    rooms: str | None = None
    speed: bool | None = None
    telephone: bool | None = None
    specaugment: bool | None = None
    seed: int | None = None


@dataclass
class Align:
    segment: bool | None = None
    separate: str | None = None
    run: str | None = None


@dataclass
class Cache:
    dir: str = ""
    max_gb: float = 50.0


@dataclass
class Wandb:
    mode: str = "disabled"
    project: str = "lidbench"
    entity: str | None = None


@dataclass
class Slurm:
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    minutes: int = 240
    memory_gb: float | None = None
    cpus: int | None = None
    gpus: int | None = None
    setup: list[str] = field(default_factory=list)
    array_limit: int = 32
    max_requeues: int = 20
    wait: bool = False


@dataclass
class Config:
    task: str = "lid"
    data: str = ""
    speech: str | None = None
    mono: str | None = None
    test_sets: dict[str, str] = field(default_factory=dict)
    skip_bad_audio: bool | None = None
    upstream: str = ""
    layers: str = "weighted"
    layer_norm: bool = False
    tuning: str = "frozen"
    fusion: str | None = None
    pca: int | None = None
    units: int | None = None
    head: str = ""
    head_options: dict[str, str] = field(default_factory=dict)
    backend: str | None = None
    augment: str = "none"
    augmentation: Augmentation = field(default_factory=Augmentation)
    precision: str = "auto"
    seed: int = 1
    candidates: list[str] = field(default_factory=list)
    """With `select=upstream`: the upstreams among which the leaderboard chooses on dev."""
    train: Train = field(default_factory=Train)
    window: Window = field(default_factory=Window)
    align: Align = field(default_factory=Align)
    feed: str = "auto"
    attribute: bool = False
    device: str = "auto"
    devices: int = 1
    out: str = "runs"
    launcher: str = "local"
    workers: int | None = None
    cache: Cache = field(default_factory=Cache)
    wandb: Wandb = field(default_factory=Wandb)
    slurm: Slurm = field(default_factory=Slurm)

    @property
    def frozen(self) -> bool:
        return self.tuning == "frozen"

    @property
    def scores_lyrics(self) -> bool:
        return bool(TASKS[self.task].annotations)

    @property
    def cache_dir(self) -> Path:
        return Path(self.cache.dir)

    @property
    def target(self) -> Target | None:
        task = TASKS[self.task]
        return Target(task.writes_tag, task.writes_text, self.mono) if self.head == "ctc" else None

    @property
    def data_spec(self) -> DataSpec:
        options = {key: value for key, value in vars(self.augmentation).items() if value}
        options.pop("specaugment", None)  # it acts on features, in the system
        return DataSpec(
            self.task,
            self.data,
            self.speech,
            tuple(sorted(self.test_sets.items())),
            self.train.minutes,
            self.train.hours,
            **vars(self.window),
            augmentation=AugmentationSpec(self.augment, **options),
            target=self.target,
            skip_bad_audio=bool(self.skip_bad_audio),
        )

    @property
    def schedule_key(self) -> tuple:
        """Cells with equal keys see the same batches, so they can share one pass."""
        train = self.train
        sampling = train.sampler, train.language_exponent, train.source_exponent
        sizes = train.batch_size, train.accumulate, train.batches_per_epoch
        return self.data_spec, self.seed, sizes, sampling
