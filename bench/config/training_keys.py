"""The keys of training by gradient."""

import sys
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...tasks.definitions.defaults import COMMON, FINETUNING, HEAD_FIRST
from . import conditions as when
from .schema import Role, key

EPOCHS, TUNING_EPOCHS = 30, 10

# `neutral=None` marks the keys that a row's settings state even at their defaults.
trained = partial(key, applies=when.TRAINED)
finetuned = partial(key, applies=when.FINETUNED)
rate = partial(key, above=0, role=Role.CHOSEN_ON_DEV, neutral=None)
exponent = partial(key, at_least=0, at_most=1, applies=when.UPSAMPLED, neutral=None)


def _off_unless_head_first(name: str, meaning: str, **declaration: Any) -> Any:
    return trained(
        meaning,
        lambda c: HEAD_FIRST[name] * bool(c.train.head_first),
        shown_default=f"0; {HEAD_FIRST[name]} with `train.head_first`",
        at_least=0,
        neutral=0,
        **declaration,
    )


@dataclass
class Train:
    epochs: int | None = trained(
        "Dev loss picks the epoch that is kept",
        shown_default=f"{EPOCHS}, and [more while dev improves](training.md#how-long-it-trains); "
        f"{TUNING_EPOCHS} with `train.head_first`",
        at_least=1,
        neutral=None,
    )
    updates: int | None = trained("A fixed number of updates, divided among the epochs", at_least=1)
    batch_size: int = trained(
        "Windows per step, over all devices",
        lambda c: (COMMON if c.frozen else FINETUNING)["train.batch_size"],
        shown_default="32; 8 when finetuning",
        at_least=1,
        neutral=None,
    )
    accumulate: int = trained("Steps per update", 1, at_least=1)
    lr: float = rate(
        "Adam's learning rate for the head and layer weights",
        lambda c: c.head_spec.lr,
        shown_default="0.001; 0.01 for `linear`",
        applies=when.TRAINED,
    )
    beta2: float = trained("Adam's second decay", 0.999, at_least=0, at_most=0.999999)
    weight_decay: float = trained("Adam's L2 penalty", 0.0, at_least=0)
    clip_norm: float | None = trained("The gradient's largest norm", above=0)
    average: int = trained("Average the weights of this many best epochs", 1, at_least=1)
    upstream_lr: float = rate(
        "The upstream's learning rate", 2e-5, unless=(when.LORA, 3e-4), applies=when.FINETUNED
    )
    warmup_epochs: int = finetuned(
        "In finetuning, the first epochs, in which only the head trains", 0, at_least=0
    )
    head_first: bool = finetuned(
        "[Start finetuning](training.md#finetuning) from the trained frozen system",
        FINETUNING["train.head_first"],
        unless=(when.WARMING_UP, False),
        neutral=False,
    )
    tuned_share: float = key(
        "With `train.head_first`, the share of the change in the weights that is kept",
        0.5,
        above=0,
        at_most=1,
        applies=when.HEAD_FIRST,
    )
    lr_warmup: float = _off_unless_head_first(
        "train.lr_warmup",
        "The [rates rise](training.md#the-recipe) for this share of the updates, or for this many "
        "if it is 1 or more",
    )
    lr_start: float = key(
        "They rise from this share of their peak",
        0.0,
        at_least=0,
        at_most=1,
        applies=when.RISING,
    )
    lr_decay: float = _off_unless_head_first(
        "train.lr_decay", "The rates fall for this last share of updates", at_most=1
    )
    lr_end: float = key(
        "They fall to this share of their peak", 0.05, above=0, at_most=1, applies=when.FALLING
    )
    patience: int = trained(
        "Stop after this many epochs without a better dev loss. 0 never does", 0, at_least=0
    )
    stop_after: int | None = trained(
        "[Stop and score](training.md#stopping-and-going-on) after this epoch",
        at_least=1,
    )
    crop_seconds: float | None = key(
        "Train on random crops of this length",
        at_least=0.1,
        applies=when.TRAINED_CLASSIFIER,
    )
    checkpointing: bool = finetuned("Recompute activations to save memory", False)
    cnn: bool = key("Finetune the upstream's CNN too", False, applies=when.FULL)
    lora_rank: int = key(
        "LoRA's rank and alpha",
        COMMON["train.lora_rank"],
        at_least=1,
        applies=when.LORA,
        neutral=None,
    )
    minutes: float | None = key("Training audio per language", above=0, applies=when.TRAIN_SPLIT)
    hours: float | None = key("Training audio in all", above=0, applies=when.TRAIN_SPLIT)
    sampler: str = trained(
        "`upsample` draws languages, then sources, as mHuBERT-147 does; `sorted` batches clips of "
        "like length",
        "shuffle",
        choices=["shuffle", "upsample", "sorted"],
    )
    language_exponent: float = exponent(
        "In upsampling, 1 draws languages in proportion, 0 uniformly",
        COMMON["train.language_exponent"],
    )
    source_exponent: float = exponent(
        "The same for a language's sources", COMMON["train.source_exponent"]
    )
    batches_per_epoch: int | None = key(
        "An epoch's length with the `sorted` sampler",
        unless=(when.BUDGETED, None),  # the budget replaces a task's default
        shown_default="one pass",
        at_least=1,
        applies=when.SORTED,
    )

    @property
    def planned_epochs(self) -> int:
        usual = TUNING_EPOCHS if self.head_first else EPOCHS
        return min(self.epochs or usual, self.updates or sys.maxsize)

    @property
    def depends_on_length(self) -> bool:
        """Whether a longer plan would change the first epochs too."""
        is_share = 0 < (self.lr_warmup or 0) < 1
        return bool(self.updates or is_share or self.lr_decay or self.head_first)

    @property
    def is_open_ended(self) -> bool:
        return not (self.epochs or self.depends_on_length)


@dataclass
class Aam:
    margin: float | None = key(
        "An [additive angular margin](training.md#angular-margin), in radians",
        at_least=0,
        at_most=1,
        needs=when.TRAINED_CLASSIFIER,
    )
    scale: float = key("The margin's factor on the cosines", 30.0, above=0, applies=when.AAM)
    subcentres: int = key(
        "The margin's centres for each language", 1, at_least=1, at_most=64, applies=when.AAM
    )
