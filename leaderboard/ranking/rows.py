"""From runs to rows: seeds are replicates, and dev chooses between learning rates."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any, TypeVar

from ..._utils.files import digest
from ...tasks.augmentation import FOLDER_KEYS
from ..record.storage import LOGISTICS_KEYS, Result
from .privacy import without_folders
from .runs import Run

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)

CHOSEN_ON_DEV = ("train.lr", "train.upstream_lr")

UNSAID = {
    "tuning": "frozen",
    "fusion": "append",
    "augment": "none",
    "precision": "auto",
    "train.accumulate": 1,
    "train.warmup_epochs": 0,
    "train.checkpointing": False,
    "train.cnn": False,
    "train.sampler": "shuffle",
    "window.vocals": False,
}
"""Values that go without saying, and are the same experiment as a config without the key."""
GRADIENT_KEYS = frozenset(
    {"train.epochs", "train.batch_size", "train.accumulate"}
    | {"train.sampler", "train.language_exponent", "train.source_exponent"}
)


@dataclass(frozen=True, eq=False)
class Row:
    """One system on one data set."""

    id: str
    runs: list[Run]
    """One per seed."""
    trials: list[list[Run]]
    """The runs of every choice that was tried, by seeds and then dev loss; the first is `runs`."""
    front_end: str
    """The upstream's name, marked if other weights or code on the board go by it too."""

    @property
    def result(self) -> Result:
        return self.runs[0].result

    @property
    def upstream(self) -> str:
        return without_folders(self.result["upstream"]["name"])

    @property
    def is_fused(self) -> bool:
        return "fusion" in self.result

    @property
    def is_fused_on_training_voices(self) -> bool:
        return "fusion" in self.result and bool(self.result["fusion"]["dev_shares_training_voices"])

    @cached_property
    def settings(self) -> dict[str, Any]:
        return settings(self.result)

    @property
    def seeds(self) -> list[Any]:
        return [run.result["config"].get("seed") for run in self.runs]

    @property
    def seconds(self) -> float:
        return fmean(run.result["cost"]["seconds"] for run in self.runs)

    def mean(self, split: str, metric: str) -> float | None:
        values = [run.splits[split].metrics.get(metric) for run in self.runs]
        return None if None in values else fmean(value or 0 for value in values)


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def to_rows(runs: Sequence[Run]) -> list[Row]:
    namesakes = grouped((run.result for run in runs), _front_end_name)
    ambiguous = {
        name for name, alike in namesakes.items() if len(set(map(_front_end_key, alike))) > 1
    }
    rows = []
    for identity, alike in sorted(grouped(runs, _identity).items()):
        choices = sorted(grouped(alike, _choice).items())
        # A mean over fewer seeds may have had the luckier ones, or lost those that failed.
        trials = [_one_per_seed(tried) for _, tried in choices]
        trials.sort(key=lambda trial: (-len(trial), dev_loss(trial)))
        name = _front_end_name(result := trials[0][0].result)
        mark = f" ({_front_end_key(result)[:6]})" if name in ambiguous else ""
        rows.append(Row(identity, trials[0], trials, name + mark))
    return rows


def dev_loss(runs: list[Run]) -> float:
    return fmean(run.result["training"]["dev_loss"] for run in runs)


def flat_config(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested groups as the dotted keys of the command line."""
    flat = {}
    for key, value in config.items():
        nested = isinstance(value, dict)
        flat |= flat_config(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat


def is_fitted(result: Result) -> bool:
    """In one go, with no epochs and no learning rate."""
    return not result["training"]["history"]


def settings(result: Result) -> dict[str, Any]:
    """The config keys that, beside the upstream, make one row differ from another."""
    apart = {"upstream", "members", "seed", *CHOSEN_ON_DEV, *LOGISTICS_KEYS}
    apart |= GRADIENT_KEYS if is_fitted(result) else set()
    config = flat_config(result["config"])
    learns_no_mix = is_fitted(result) or config.get("pca") or config.get("units")
    takes_last = learns_no_mix and result["upstream"]["states"] > 1
    defaults = UNSAID | {"layers": "last" if takes_last else "weighted"}
    return {
        key: value
        for key, value in config.items()
        if apart.isdisjoint([key, key.partition(".")[0]])
        and value not in (None, [], defaults.get(key))
    }


def setting_text(value: Any) -> str:
    """A value as it is typed after `key=`."""
    if isinstance(value, list):
        return f"[{','.join(map(setting_text, value))}]"
    return without_folders(value if isinstance(value, str) else json.dumps(value))


def system_key(result: Result) -> str:
    """What a run is, apart from its corpus, its seed and all that dev chooses."""
    # Like corpora, the sources of augmentation are known by their audio.
    own = {key: value for key, value in settings(result).items() if key not in FOLDER_KEYS}
    return digest(
        [
            # A plugin head is known by its code, wherever its file lies.
            own | {"head": setting_text(result["config"].get("head"))},
            result["training"]["head_fingerprint"],
            result["data"].get("augmentation"),
            _front_end_key(result),
        ]
    )


def _front_end_key(result: Result) -> str:
    upstream = result["upstream"]
    if candidates := result["config"].get("candidates"):
        return digest([candidates, upstream.get("candidates")])
    return digest([upstream["fingerprint"], upstream.get("variant", 0)])


def _front_end_name(result: Result) -> str:
    candidates = result["config"].get("candidates")
    return (
        f"best of {len(candidates)} on dev"
        if candidates
        else without_folders(result["upstream"]["name"])
    )


def choice_key(result: Result) -> str:
    config = {} if is_fitted(result) else flat_config(result["config"])
    return digest([result["upstream"]["fingerprint"], *map(config.get, CHOSEN_ON_DEV)])


def _identity(run: Run) -> str:
    result = run.result
    return digest(
        [
            result["task"],
            sorted(map(system_key, run.members)) or system_key(result),
            {name: facts["fingerprint"] for name, facts in result["data"]["splits"].items()},
            {name: split.summary["grouping"] for name, split in run.splits.items()},
        ]
    )


def _choice(run: Run) -> str:
    return digest(list(map(choice_key, run.members or [run.result])))


def _one_per_seed(runs: list[Run]) -> list[Run]:
    """A copy or a repeat of a seed is no further evidence. One with attribution, or the newest."""
    by_seed = grouped(runs, lambda run: str(run.result["config"].get("seed")))
    return [
        max(by_seed[seed], key=lambda run: (run.attribution is not None, run.result["created"]))
        for seed in sorted(by_seed, key=lambda seed: (len(seed), seed))
    ]
