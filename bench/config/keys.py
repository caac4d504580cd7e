"""Every key of a run. A key may depend on those above it, and is None where it does not apply."""

from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ... import upstreams
from ...tasks.augmentation import FOLDS, AugmentationSpec
from ...tasks.definitions import TASKS, Task
from ...tasks.definitions.defaults import COMMON
from ...tasks.protocol.task_data import MAX_WINDOW_SECONDS, DataSpec
from ...tasks.protocol.transcripts import Target
from ...upstreams.options import with_options
from ..heads import HEAD_NAMES, HeadSpec, find_head
from . import conditions as when
from . import spelling
from .execution_keys import Cache, Slurm, Wandb, local, private
from .schema import Role, key, keys_of
from .training_keys import Aam, Train

# `neutral=None` marks the keys that a row's settings state even at their defaults.
seconds = partial(key, at_least=0.1, at_most=MAX_WINDOW_SECONDS, neutral=None)
folder = partial(key, applies=when.CORRUPTED, normalise=spelling.path)
corpus = partial(key, role=Role.INPUT, normalise=spelling.source)


@dataclass
class Window:
    train_seconds: float = seconds(
        "The longest training window. Longer clips are cut into equal parts",
        COMMON["window.train_seconds"],
        applies=when.TRAINING_WINDOWS,
    )
    eval_seconds: float = seconds(
        "The same for dev and test", COMMON["window.eval_seconds"], applies=when.CLASSIFIER
    )
    vocals: bool = key(
        "Train on fixed-length chunks of the sung parts", False, applies=when.TRAINING_WINDOWS
    )


@dataclass
class Augmentation:
    musan: str | None = folder("A folder of noises, music and babble")
    rooms: str | None = folder("A folder of room responses")
    speed: bool = key("Add copies at 0.9 and 1.1 times the speed", False, applies=when.NETWORK)
    telephone: bool = key("Add a telephone copy", False, applies=when.NETWORK)
    specaugment: bool = key(
        "Mask spans of the head's input", False, applies=when.TRAINED_CLASSIFIER
    )
    seed: int = key(
        "Seeds the corruption, so that runs with different `seed`s share features",
        0,
        at_least=0,
        at_most=2**32 - 1,
        applies=when.CORRUPTED,
    )


@dataclass
class Align:
    segment: bool = key(
        "Align a song's lyrics in segments",
        COMMON["align.segment"],
        applies=when.LYRICS,
        neutral=None,
    )
    separate: str | None = key(
        "A Demucs model that isolates the vocals", needs=when.LYRICS, normalise=spelling.source
    )
    run: str | None = key(
        "A CTC run to use as the recogniser",
        needs=when.LYRICS,
        normalise=spelling.run,
    )


@dataclass
class Config:
    task: str = key(
        "The [protocol](tasks.md), with its own defaults",
        "lid",
        choices=list(TASKS),
        neutral=None,
    )
    mono: str | None = key(
        "Which [monolingual run or language](ml-superb.md)",
        needs=when.MONOLINGUAL,
        normalise=spelling.mono,
    )
    data: str = corpus("A [manifest](data.md), a [corpus folder](corpora.md) or `hf:org/name`")
    speech: str | None = corpus("The speech corpus of `ulid`", applies=when.TRAIN_SPLIT)
    test_sets: dict[str, str] = key(
        "A further corpus, scored as the split `NAME`",
        lambda c: {},
        applies=when.TRAIN_SPLIT,
        role=Role.EVALUATION,
        normalise=spelling.sources,
    )
    label_map: dict[str, str] = key(
        "Renames a [test set's label](evaluation.md#other-labels), as in `label_map.radio.zh=cmn`",
        lambda c: {},
        applies=when.TEST_SETS,
        role=Role.EVALUATION,
    )
    conditions: list[str] = key(
        "Also score each test split [cropped or corrupted](evaluation.md#conditions)",
        lambda c: [],
        applies=when.TRAIN_SPLIT,
        role=Role.EVALUATION,
        normalise=spelling.conditions,
    )
    columns: dict[str, str] = key(
        "The [column that serves as `NAME`](data.md#which-column-is-what), or `none`",
        lambda c: {},
        role=Role.INPUT,
    )
    skip_bad_audio: bool = key(
        "Leave out [bad audio](data.md#bad-audio) instead of stopping",
        False,
        role=Role.EVALUATION,
    )
    head: str = key(
        "The [model on the states](training.md#heads)",
        COMMON["head"],
        choices=HEAD_NAMES,
        form=("file.py:Class", ".*:.*"),
        neutral=None,
        normalise=spelling.plugin,
    )
    head_options: dict[str, str] = key(
        "An argument of the head",
        lambda c: {},
        normalise=spelling.head_options,
    )
    dev: str = key(
        "Whether [speaker folds](choices.md) may replace a flawed dev split",
        "auto",
        choices=["auto", "given"],
        applies=when.FED,
        role=Role.INPUT,
    )
    backend: str | None = key(
        "Replaces the trained head's classifier",
        choices=["lr", "gaussian", "svm"],
        needs=when.EMBEDDING,
    )
    upstream: str = key(
        "A [packaged model](upstreams.md), or [your own](plugins.md)",
        applies=when.UPSTREAM,
        role=Role.INPUT,
        normalise=spelling.plugin,
    )
    upstream_options: dict[str, str] = key(
        "An [option of the upstream](plugins.md#options-as-keys)",
        lambda c: {},
        applies=when.UPSTREAM,
        normalise=spelling.upstream_options,
    )
    own_classifier: bool = key(
        "The checkpoint's [own classifier](best.md#the-heads), if any, joins the head",
        False,
        applies=when.MAY_HAVE_CLASSIFIER,
    )
    candidates: list[str] = key(
        "Set by [`select=`](sweeps.md#letting-dev-choose)",
        lambda c: [],
        applies=when.UPSTREAM,
        role=Role.EVALUATION,
        normalise=spelling.names,
    )
    tuning: str = key(
        "Which of the upstream's [weights train](training.md#finetuning)",
        "frozen",
        choices=["frozen", "full", "lora"],
        form=("top-N, blocks-A-B", r"top-[1-9]\d*|blocks-[1-9]\d*-[1-9]\d*"),
        applies=when.NETWORK,
        normalise=spelling.lower,
    )
    pca: int | None = key(
        "[Reduce frames](features.md) to this many dimensions",
        at_least=1,
        applies=when.NETWORK,
        needs=when.MIXED,
    )
    units: int | None = key(
        "Quantise frames to this many k-means units",
        at_least=2,
        at_most=10_000,
        applies=when.NETWORK,
        needs=when.MIXED,
    )
    layers: str = key(
        "The states to use; several are summed with learned weights. In a sweep, `all` tries each "
        "state alone",
        "weighted",
        unless=(when.FITTED_INPUT, "last"),
        choices=["weighted", "last"],
        form=("N, A-B", r"\d+(-\d+)?"),
        applies=when.NETWORK,
        normalise=spelling.layers,
    )
    layer_norm: bool = key(
        "Standardise each state's frames before the sum",
        COMMON["layer_norm"],
        unless=(when.UNNORMED, False),
        applies=when.NETWORK,
        neutral=None,
    )
    fusion: str = key(
        "Whether [joined upstreams](features.md) enter the head as one input or as several",
        "append",
        choices=["append", "separate"],
        applies=when.NETWORK,
        needs=when.FRAME_CLASSIFIER,
    )
    augment: str = key(
        "[Corrupted copies](augmentation.md) of train",
        "none",
        choices=list(FOLDS),
        applies=when.NETWORK,
    )
    augmentation: Augmentation = field(default_factory=Augmentation)
    precision: str = key(
        "The [number format](gpus.md#number-formats) of the upstream and of large heads",
        "auto",
        choices=["auto", "fp32", "tf32", "bf16", "fp16", "int8"],
        applies=when.UPSTREAM,
        normalise=spelling.precision,
    )
    seed: int = key(
        "Seeds training and the subset under `train.minutes` or `train.hours`, but not the splits",
        1,
        at_least=0,
        at_most=2**32 - 1,
        applies=when.TRAIN_SPLIT,
        role=Role.INPUT,
    )
    train: Train = field(default_factory=Train)
    aam: Aam = field(default_factory=Aam)
    window: Window = field(default_factory=Window)
    align: Align = field(default_factory=Align)
    feed: str = key(
        "[How states reach the head](feeds.md)",
        "auto",
        choices=["auto", "pooled", "frames", "live"],
        applies=when.FED,
        role=Role.EXECUTION,
    )
    attribute: bool = key(
        "Also compute [layer attribution](attribution.md)",
        False,
        applies=when.NETWORK,
        role=Role.EXECUTION,
    )
    out: str = local("Where run folders go", "runs", normalise=spelling.path)
    device: str = local(
        "`auto` prefers a [GPU](gpus.md)",
        "auto",
        choices=["auto", "cpu", "cuda", "mps"],
        form=("cuda:N", r"cuda:\d+"),
        normalise=spelling.lower,
    )
    devices: int = local("GPUs, or CPU processes, that train one run together", 1, at_least=1)
    cache: Cache = field(default_factory=Cache)
    launcher: str = private(
        "[Where jobs run](clusters.md#slurm)",
        "local",
        choices=["local", "slurm"],
    )
    workers: int | None = private(
        "[Local processes](clusters.md#one-machine) that work at once",
        shown_default="one per GPU, or per 8 cores",
        at_least=1,
        applies=when.HERE,
    )
    wandb: Wandb = field(default_factory=Wandb)
    slurm: Slurm = field(default_factory=Slurm)

    @property
    def task_spec(self) -> Task:
        return TASKS[self.task]

    @cached_property
    def head_spec(self) -> HeadSpec:
        return find_head(self.head)

    @cached_property
    def named_card(self) -> upstreams.Card | None:
        """Without `upstream_options`."""
        return upstreams.resolve(self.upstream) if self.upstream else None

    @cached_property
    def encoder_card(self) -> upstreams.Card | None:
        """With them, and without the checkpoint's classifier."""
        return self.named_card and with_options(self.named_card, self.upstream_options)

    @cached_property
    def card(self) -> upstreams.Card | None:
        card = self.encoder_card
        return card.with_classifier() if card and self.own_classifier else card

    @property
    def upstream_key(self) -> tuple:
        """Cells with equal keys load the same upstream."""
        options = sorted((self.upstream_options or {}).items())
        return self.upstream, bool(self.own_classifier), *options

    @property
    def frozen(self) -> bool:
        return self.tuning in (None, "frozen")

    @property
    def alters_input(self) -> bool:
        """Whether training changes the waves anew in each step, so that no states can be stored."""
        return self.head_spec.alters_input or bool(self.train.crop_seconds)

    @property
    def pools_first(self) -> bool:
        """Whether nothing between the upstream and the head's mean needs single frames."""
        needs_frames = self.pca or self.units or self.augmentation.specaugment
        return self.head_spec.pools_first and not needs_frames

    @property
    def pools_deviations(self) -> bool:
        return self.pools_first and self.head_spec.pools_deviations

    @property
    def slurm_gpus(self) -> int:
        """Those of each Slurm job that extracts or trains."""
        slurm = self.slurm
        if slurm.gres_gpus or slurm.gpus is not None:
            return slurm.gres_gpus or slurm.gpus or 0
        return self.devices if slurm.gpu_type or self.device.startswith("cuda") else 0

    @property
    def cache_dir(self) -> Path:
        return Path(self.cache.dir)

    @property
    def target(self) -> Target | None:
        task, is_ctc = self.task_spec, self.head_spec.writes_tokens
        return Target(task.writes_tag, task.writes_text, self.mono) if is_ctc else None

    @property
    def data_spec(self) -> DataSpec:
        def given(group: Any) -> dict[str, Any]:
            return {name: v for name, v in vars(group).items() if v and name != "specaugment"}

        is_budgeted = self.train.minutes or self.train.hours or self.task_spec.track_minutes
        return DataSpec(
            self.task,
            self.data,
            self.speech,
            tuple(sorted((self.test_sets or {}).items())),
            self.train.minutes,
            self.train.hours,
            **given(self.window),
            augmentation=AugmentationSpec(self.augment or "none", **given(self.augmentation)),
            target=self.target,
            skip_bad_audio=self.skip_bad_audio,
            columns=tuple(sorted(self.columns.items())),
            makes_folds=self.dev == "auto",
            seed=self.seed if is_budgeted else 1,
            label_map=tuple(sorted((self.label_map or {}).items())),
            conditions=tuple(self.conditions or ()),
            needs_train=self.head_spec.needs_train,
        )

    @property
    def schedule_shape(self) -> tuple:
        """Cells with equal shapes draw batches of the same data alike, each by its own seed."""
        train = self.train
        sampling = train.sampler, train.language_exponent, train.source_exponent
        sizes = train.batch_size, train.accumulate, train.batches_per_epoch
        sizes += (train.updates, train.planned_epochs) if train.depends_on_length else ()
        rates = train.lr_warmup, train.lr_start, train.lr_decay, train.lr_end
        return self.data_spec, sizes, sampling, rates, train.crop_seconds

    @property
    def schedule_key(self) -> tuple:
        """Cells with equal keys see the same batches, so they can share one pass."""
        return self.schedule_shape, self.seed


KEYS = {declared.name: declared for declared in keys_of(Config)}
