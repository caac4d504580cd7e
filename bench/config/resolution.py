"""From settings to a checked, complete `Config`, before anything is read or downloaded."""

import math
import pkgutil
import re
from contextlib import suppress
from dataclasses import asdict
from functools import reduce
from pathlib import Path
from typing import cast

from omegaconf import MISSING, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ... import UserError, __version__, upstreams
from ..._utils.files import home
from ...leaderboard.record.layout import RESULT_FILE
from ...tasks.augmentation import FOLDS
from ...tasks.definitions import TASKS
from ...tasks.protocol.task_data import MAX_WINDOW_SECONDS
from ...tasks.protocol.transcripts import MONO_RUNS
from ...upstreams.card import defaults_of
from ...upstreams.registry import absolute, anchored
from ..heads import HEADS, HeadKind
from .combinations import MeaninglessError, check_combination, check_recogniser
from .keys import Align, Augmentation, Config, Window
from .settings import Settings, flatten

_BLANK = flatten(asdict(Config()))
LIST_KEYS = frozenset(key for key, value in _BLANK.items() if isinstance(value, list))

_CHOICES = {
    "task": list(TASKS),
    "augment": list(FOLDS),
    "fusion": ["append", "separate"],
    "backend": ["lr", "gaussian", "svm"],
    "precision": ["auto", "fp32", "bf16", "int8"],
    "feed": ["auto", "pooled", "frames", "live"],
    "launcher": ["local", "slurm"],
    "train.sampler": ["shuffle", "upsample", "sorted"],
    "wandb.mode": ["disabled", "offline", "online"],
}
_PATTERNS = {
    "layers": (r"weighted|last|\d+", ["weighted", "last", "a state's index such as 6"]),
    "tuning": (r"frozen|full|lora|top-[1-9]\d*", ["frozen", "full", "lora", "top-N such as top-4"]),
    "device": (r"auto|cpu|cuda(:\d+)?", ["auto", "cpu", "cuda", "cuda:0"]),
}
_POSITIVE = (1e-12, math.inf)
_RANGES = {
    **dict.fromkeys(["train.lr", "train.upstream_lr", "train.minutes", "train.hours"], _POSITIVE),
    **dict.fromkeys(["train.epochs", "train.batch_size", "train.accumulate"], (1, math.inf)),
    **dict.fromkeys(["train.lora_rank", "devices", "workers", "slurm.minutes"], (1, math.inf)),
    **dict.fromkeys(["slurm.cpus", "slurm.array_limit"], (1, math.inf)),
    **dict.fromkeys(["train.warmup_epochs", "cache.max_gb", "slurm.gpus"], (0, math.inf)),
    **dict.fromkeys(["train.language_exponent", "train.source_exponent"], (0, 1)),
    **dict.fromkeys(["window.train_seconds", "window.eval_seconds"], (0.1, MAX_WINDOW_SECONDS)),
    **dict.fromkeys(["seed", "augmentation.seed"], (0, 2**32 - 1)),
    **dict.fromkeys(["train.batches_per_epoch", "train.average"], (1, math.inf)),
    "train.weight_decay": (0, math.inf),
    "train.clip_norm": _POSITIVE,
    "pca": (1, math.inf),
    "units": (2, 10_000),
}
_FINETUNING = {
    "train.batch_size": 8,
    "train.upstream_lr": 2e-5,
    "train.warmup_epochs": 0,
    "train.checkpointing": False,
}
_LORA = {"train.upstream_lr": 3e-4, "train.lora_rank": 16}
_LYRICS_KEYS = {"task", "data", "upstream", "precision", "align", "skip_bad_audio"}
_LYRICS_KEYS |= {"device", "out", "launcher", "workers", "cache", "wandb", "slurm"}
_UPSAMPLING = {"train.language_exponent": 0.7, "train.source_exponent": 0.9}


def check_keys(settings: Settings) -> None:
    if "members" in settings:
        raise UserError("This is a fusion's config. Repeat it with `lidbench fuse` on its members.")
    for key in settings:
        if not _is_key(key):
            grouped = [known for known in _BLANK if known.endswith(f".{key}")]
            raise UserError.unknown(
                "key", key, grouped or [*_BLANK, "test_sets.NAME", "head_options.NAME"]
            )


def stored_settings(settings: Settings, where: Path) -> Settings:
    """A run's settings, which a version of lidbench with more or fewer keys may have written."""
    given = {key: value for key, value in settings.items() if value not in (None, [])}
    if "members" not in given and (unknown := [key for key in given if not _is_key(key)]):
        raise UserError(
            f"{where} sets {', '.join(unknown)}, which lidbench {__version__} does not have. "
            f"Use the version that made the run, which its {RESULT_FILE} names."
        )
    check_keys(given)
    return given


def _is_key(key: str) -> bool:
    return key in _BLANK or bool(re.fullmatch(r"(test_sets|head_options)\.\w[\w-]*", key))


def resolve(settings: Settings) -> Config:
    check_keys(settings)
    given: Settings = {
        key: spelled(key, value) for key, value in settings.items() if value is not None
    }
    for key, example in (("data", "corpus/manifest.csv"), ("upstream", "fbank")):
        if key not in given:
            raise UserError(f"No {key} was given. Add, for example, {key}={example}.")
    card = upstreams.resolve(given["upstream"])
    config = _typed(_defaults(given, card) | given)
    _check_lyrics(config, given, card)
    _drop_unused(config)
    _check_ranges(config)
    check_combination(config, card)
    if card.has_one_state:
        config.layers = "weighted"  # of one state, every mix is the same
    _anchor_paths(config)
    return config


def spelled(key: str, value: str | list) -> str | list:
    """Check a value that must be one of a few, in any letter case."""
    if key in LIST_KEYS:
        if isinstance(value, str):
            return value.strip("[]").split(",") if key == "candidates" else [value]
        return value
    if not isinstance(value, str) or ("," in value and key in _CHOICES | _PATTERNS | _RANGES):
        raise UserError(f"{key}={value} is a list. Use `lidbench sweep` to try several values.")
    lower = value.lower()
    if key in _CHOICES and lower not in _CHOICES[key]:
        raise UserError.unknown(key, value, _CHOICES[key])
    if key in _PATTERNS and not re.fullmatch(_PATTERNS[key][0], lower):
        raise UserError.unknown(key, value, _PATTERNS[key][1])
    if key == "head" and ":" not in value and lower not in HEADS:
        raise UserError.unknown(key, value, HEADS)
    return lower if key in _CHOICES | _PATTERNS or (key == "head" and lower in HEADS) else value


def _defaults(given: Settings, card: upstreams.Card) -> Settings:
    task = TASKS[given.get("task", Config.task)]
    name, tuning = given.get("head", task.defaults["head"]), given.get("tuning", Config.tuning)
    head = HEADS.get(name, HeadKind(name, name))
    defaults = {"train.lr": head.lr, "train.batch_size": 32, "cache.dir": str(home())}
    defaults |= _FINETUNING if tuning != "frozen" else {}
    defaults |= {"train.cnn": False} if tuning == "full" else {}
    defaults |= _UPSAMPLING
    defaults |= task.defaults | (task.baseline_defaults if card.is_signal_processing else {})
    defaults |= task.ctc_defaults if name == "ctc" else {}
    if head.is_fitted or "pca" in given or "units" in given:
        defaults["layers"] = "last"  # nothing would learn the weights of a mix
    if card.stays_unnormed:
        defaults["layer_norm"] = False
    return defaults | (_LORA if tuning == "lora" else {})


def _typed(values: Settings) -> Config:
    node, plain = OmegaConf.structured(Config), dict(values)
    # A shell's own ${VARIABLE} reaches the job script as typed, so OmegaConf never sees it.
    setup = plain.pop("slurm.setup", [])
    if not all(isinstance(line, str) for line in setup):
        raise UserError("slurm.setup takes lines of text. Put each line in quotes.")
    for key, value in plain.items():
        if "${" in str(value) or MISSING in (value if isinstance(value, list) else [value]):
            raise UserError(f"{key}={value}: values are not interpolated. Write the value itself.")
        try:
            OmegaConf.update(node, key, value)
        except OmegaConfBaseException as error:
            fault = str(error).partition("\n")[0]
            raise UserError(f"{key}={value} is not valid: {fault}.") from error
    config = cast(Config, OmegaConf.to_object(node))
    config.slurm.setup = list(setup)
    return config


def _drop_unused(config: Config) -> None:
    """Blank what has no effect, so that it makes no second run or leaderboard row."""
    train, config.skip_bad_audio = config.train, config.skip_bad_audio or None
    if config.frozen:
        train.upstream_lr = train.warmup_epochs = train.checkpointing = None
    if config.tuning != "full":
        train.cnn = None
    if config.tuning != "lora":
        train.lora_rank = None
    if train.sampler != "upsample":
        train.language_exponent = train.source_exponent = None
    if train.sampler != "sorted":
        train.batches_per_epoch = None
    if config.head == "ctc":
        config.window, config.augmentation.specaugment = Window(), None  # it has its own masks
    if config.mono and config.mono.lower() in MONO_RUNS:
        config.mono = config.mono.lower()
    config.augmentation = Augmentation(**{k: v for k, v in vars(config.augmentation).items() if v})
    if config.augment == "none":
        config.augmentation.musan = config.augmentation.rooms = config.augmentation.seed = None
    if config.fusion == "append":
        config.fusion = None  # joined upstreams are appended anyway
    if config.head in HEADS and HEADS[config.head].is_fitted:
        config.augmentation.specaugment = None
        train.epochs, train.lr, train.batch_size, train.accumulate = 1, 1.0, 32, 1
        train.sampler, train.language_exponent, train.source_exponent = "shuffle", None, None
        train.batches_per_epoch = train.weight_decay = train.clip_norm = train.average = None
    if config.layers.isdigit():
        config.layers = str(int(config.layers))
    if config.head_options and config.head in HEADS:  # a plugin's defaults take running its code
        config.head_options = _unlike_defaults(HEADS[config.head], config.head_options)


def _unlike_defaults(head: HeadKind, options: dict[str, str]) -> dict[str, str]:
    """In one spelling each. Unknown and invalid options stay, for the head to refuse."""
    defaults, kept = defaults_of(pkgutil.resolve_name(head.source)), {}
    for name, text in options.items():
        default, value = defaults.get(name), text
        if isinstance(default, int | float):
            with suppress(ValueError):
                value = type(default)(text)
        if value != default:
            kept[name] = value if isinstance(value, str) else str(value).removesuffix(".0")
    return kept


def _check_lyrics(config: Config, given: Settings, card: upstreams.Card) -> None:
    if not config.scores_lyrics:
        if config.align != Align():
            raise MeaninglessError(f"task={config.task} takes no align. keys. Leave them out.")
        return
    if config.align.run and config.precision != "auto":
        raise MeaninglessError("align.run is used at its own precision. Leave out precision=.")
    if not config.align.run:
        check_recogniser(card)
    kept = {key: value for key, value in given.items() if key.partition(".")[0] in _LYRICS_KEYS}
    neutral = _typed(_defaults(kept, card) | kept)
    for key in sorted(given.keys() - kept.keys()):
        if flatten(asdict(config))[key] != flatten(asdict(neutral)).get(key):
            raise MeaninglessError(f"task={config.task} trains nothing. Leave out {key}=.")


def _check_ranges(config: Config) -> None:
    for key, (lowest, highest) in _RANGES.items():
        value = cast(float | None, reduce(getattr, key.split("."), config))
        if value is not None and not (lowest <= value <= highest and math.isfinite(value)):
            wanted = "above 0" if (lowest, highest) == _POSITIVE else f"at least {lowest}"
            limit = f" and at most {highest:,}" if highest < math.inf else ""
            raise UserError(f"{key}={value} is out of range. Give a number {wanted}{limit}.")


def _anchor_paths(config: Config) -> None:
    """Make paths absolute, so that a run's config.yaml works from any folder."""
    config.out, config.cache.dir = absolute(config.out), absolute(config.cache.dir)
    config.upstream, config.head = anchored(config.upstream), anchored(config.head)
    config.data = _corpus(config.data)
    config.speech = config.speech and _corpus(config.speech)
    config.test_sets = {name: _corpus(source) for name, source in config.test_sets.items()}
    config.align.run = config.align.run and absolute(config.align.run)
    config.align.separate = config.align.separate and _corpus(config.align.separate)
    augmentation = config.augmentation
    augmentation.musan = augmentation.musan and absolute(augmentation.musan)
    augmentation.rooms = augmentation.rooms and absolute(augmentation.rooms)


def _corpus(source: str) -> str:
    return absolute(source) if Path(source).expanduser().exists() else anchored(source)
