"""From runs to rows: seeds are replicates, and dev chooses rates and selected keys."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, TypeVar

from ..._utils.files import digest
from ...tasks.augmentation import FOLDER_KEYS
from ..record.identity import (
    is_upstream_option,
    replicates_key,
    same_signatures,
    settings_key,
    training_set_key,
)
from ..record.schema import Result, flat_config
from . import choices
from .naming import Name, as_fused, marks, row_settings, run_name, selection, upstream_name
from .runs import Run, SplitKey

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True, eq=False)
class Row:
    """One system, with all its seeds and all the folders that hold them."""

    id: str
    trials: list[list[Run]]
    """One run per seed of every choice that was tried, the chosen one first."""
    scored: dict[SplitKey, list[Run]]
    """For each test split, one run per seed of the first choice that was scored on it."""
    front_end: str
    """The upstream's name and options, marked if other weights or code go by these too."""
    name: Name
    """It has an `id` only if another row of its task and training set has the same name."""
    all_runs: list[Run]
    """Repeats included, from the oldest."""
    tried: list[dict[str, str]]
    """For each of `trials`, its value of each key of `select=` and of each swept rate."""

    @property
    def runs(self) -> list[Run]:
        return self.trials[0]

    @property
    def result(self) -> Result:
        return self.runs[0].result

    @property
    def settings(self) -> dict[str, Any]:
        return self.result["system"]["settings"]

    @property
    def chosen(self) -> dict[str, str]:
        return self.tried[0]

    @property
    def is_cautious(self) -> bool:
        """Whether the keys of `select=` took their cautious values, for want of new voices."""
        return choices.is_cautious(self.result)

    @property
    def choice(self) -> str | None:
        """A sentence on what was chosen, and how."""

        def listed(keys: Iterable[str]) -> str:
            return " ".join(f"{key}={value}" for key, value in self.chosen.items() if key in keys)

        sentences, cautious = [], selection(self.result) if self.is_cautious else {}
        if values := listed(cautious):
            sentences.append(f"No voice can be held out, so the cautious {values} is taken.")
        if values := listed(self.chosen.keys() - cautious):
            sentences.append(f"{choices.chooser(self.result)} chose {values}.")
        return " ".join(sentences) or None

    @property
    def edges(self) -> list[str]:
        """A sentence for each sign that more values, or more epochs, should have been tried."""
        return list(choices.edges([run.result for run in self.runs], self.tried))

    @property
    def is_fused(self) -> bool:
        return "fusion" in self.result

    @property
    def is_fused_on_training_voices(self) -> bool:
        return "fusion" in self.result and bool(self.result["fusion"]["dev_shares_training_voices"])


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def to_rows(runs: Sequence[Run]) -> list[Row]:
    runs = sorted(runs, key=lambda run: run.result["created"])
    # A fusion's members may have joined a selection between two of its folders.
    oldest = {run.result["system"]["key"]: run for run in reversed(runs) if run.members}
    described = {run: oldest.get(run.result["system"]["key"], run) for run in runs}
    identities = {run: _identity(described[run]) for run in runs}
    variants = _variants(runs, lambda run: (identities[run], _candidate(run)))
    front_ends = _front_end_names(runs)

    rows = []
    for key, alike in sorted(grouped(runs, lambda run: (identities[run], variants[run])).items()):
        by_choice = grouped(alike, _choice)
        ranked = [by_choice[c] for c in sorted(by_choice, key=lambda c: (_merit(by_choice[c]), c))]
        trials = list(map(_one_per_seed, ranked))
        tried = choices.tried_values([seeds[0].result for seeds in trials])
        # `dev=given` goes unsaid if the default led to this very system.
        names = (run_name(described[run].result, described[run].members) for run in alike)
        name = min(names, key=lambda name: len(str(name)))
        front_end = front_ends[trials[0][0]]
        rows.append(Row(digest(key), trials, _scored(ranked), front_end, name, alike, tried))
    return with_ids(rows)


def narrowed(row: Row, key: str, values: Collection[str]) -> Row:
    """As if only these of its values had been tried for a selected key or a swept rate."""
    kept = [number for number, own in enumerate(row.tried) if own.get(key) in values]
    if len(kept) == len(row.tried):
        return row
    by_choice = grouped(row.all_runs, _choice)
    ranked = [by_choice[_choice(row.trials[number][0])] for number in kept]
    return replace(
        row,
        trials=[row.trials[number] for number in kept],
        scored=_scored(ranked),
        name=row.name.among(key, values),
        all_runs=[run for run in row.all_runs if any(run in own for own in ranked)],
        tried=[row.tried[number] for number in kept],
    )


def _scored(ranked: list[list[Run]]) -> dict[SplitKey, list[Run]]:
    """From all the runs of each choice, the chosen one first."""
    return {
        split: _one_per_seed([run for run in own if split in run.splits])
        for own in reversed(ranked)
        for split in dict.fromkeys(split for run in own for split in run.splits)
    }


def _merit(tried: list[Run]) -> tuple:
    """A mean over fewer seeds may have had the luckier ones, or lost those that failed."""
    seeds = _one_per_seed(tried)
    cautions = [choices.caution(result) for result in _systems(seeds[0])]
    return cautions, -len(seeds), dev_loss(seeds)


def with_ids(rows: list[Row]) -> list[Row]:
    """Two checkpoints, or two plugins in different folders, may still go by one name."""
    marked = {}
    for namesakes in grouped(rows, lambda r: (benchmark_key(r.result), str(r.name))).values():
        ids = _ids([row.all_runs[0] for row in namesakes]) if namesakes[1:] else ()
        for row, mark in zip(namesakes, ids, strict=False):
            marked[row] = replace(row, name=row.name.adding({"id": mark}))
    return [marked.get(row, row) for row in rows]


def _ids(runs: list[Run]) -> Sequence[str]:
    """The shortest kind of mark that tells these runs apart."""
    kinds = zip(*(marks(run.folder, run.result) for run in runs), strict=True)
    numbered = [f"{run.result['id'][:6]}.{number}" for number, run in enumerate(runs, 1)]
    return next((kind for kind in kinds if len(set(kind)) == len(runs)), numbered)


def dev_loss(runs: list[Run]) -> float:
    """Infinite for a system that has none, so that it is never preferred on dev."""
    return fmean(run.result.get("training", {}).get("dev_loss", math.inf) for run in runs)


def benchmark_key(result: Result) -> str:
    """Runs that share it are ranked together, on the test splits that they share."""
    task, train = result["task"], training_set_key(result["data"])
    ranked_by = next(iter(task["metrics"].items()))
    return digest([task["name"], task["decision"], ranked_by, train, *task_variant(result)])


def task_variant(result: Result) -> list[str]:
    """What else keeps runs of one task apart."""
    mono, departs = result["config"].get("mono"), result["task"].get("departures")
    return [*([str(mono)] if mono else []), *(["modified recipe"] if departs else [])]


def method_key(result: Result) -> str:
    """What a run is, apart from its corpus, its seed and all that dev chooses."""
    system, selected = result["system"], " ".join(selection(result))
    settings = settings_key(system)
    if selected:
        named = row_settings(result)
        settings = digest(sorted((k, v) for k, v in named.items() if k not in FOLDER_KEYS))
    # What the selected keys decide is covered, for all candidates together, by their fingerprint.
    code = None if "head" in selected else system["fingerprint"]
    augmentation = None if "augment" in selected else _augmentation(result)
    together = result.get("upstream", {}).get("candidates") if selected else None
    return digest([settings, code, augmentation, _front_end(result), *filter(None, [together])])


def choice_key(result: Result) -> str:
    """What dev chooses between runs of one system."""
    own = [settings_key(result["system"]), result["system"]["fingerprint"]]
    key = [_upstream_key(result), result["system"]["chosen_on_dev"]]
    return digest(key + own if selection(result) else key)


def _augmentation(result: Result) -> Any:
    """Without what follows from the training clips, of which each seed may draw its own."""
    facts = result["data"].get("augmentation")
    flat = flat_config(facts or {})
    own = tuple(key.removesuffix("origin") for key, value in flat.items() if value == "train")
    kept = {key: value for key, value in flat.items() if not key.startswith((*own, "fingerprint"))}
    return kept if own else facts


def _upstream_key(result: Result) -> str | None:
    return result.get("upstream", {}).get("fingerprint")


def _front_end(result: Result) -> str:
    selected = selection(result)
    if "upstream" in selected or any(map(is_upstream_option, selected)):
        names = sorted(selected.get("upstream", [upstream_name(result)]))
        return digest([names, result.get("upstream", {}).get("candidates")])
    return digest(_upstream_key(result))


def _front_end_names(runs: Sequence[Run]) -> dict[Run, str]:
    def plain(run: Run) -> str:
        name = run_name(run.result)
        own = {key: value for key, value in name.settings.items() if is_upstream_option(key)}
        if selected := [key for key in selection(run.result) if key in ("upstream", *own)]:
            own["select"] = ",".join(selected)
        return str(Name(name.title, own))

    names, variants = {}, _variants(runs, lambda run: _upstream_key(run.result), "upstream")
    for name, namesakes in grouped(runs, plain).items():
        kinds = list(grouped(namesakes, lambda r: (_front_end(r.result), variants[r])).values())
        for alike, mark in zip(kinds, _ids([alike[0] for alike in kinds]), strict=True):
            names |= dict.fromkeys(alike, f"{name} id={mark}" if kinds[1:] else name)
    return names


def _variants(
    runs: Sequence[Run], key: Callable[[Run], Hashable], part: str = ""
) -> dict[Run, int]:
    """Within each `key`, number the groups whose signatures, or one `part` of them, agree."""
    numbers, seen = {}, defaultdict(list)
    for run in runs:
        own = {
            f"{number} {name}": signature
            for number, result in enumerate(run.systems)
            for name, signature in result["system"].get("signatures", {}).items()
            if part in ("", name)
        }
        known = seen[key(run)]
        numbers[run] = next((n for n, k in enumerate(known) if same_signatures(k, own)), len(known))
        if numbers[run] == len(known):
            known.append({})
        known[numbers[run]] = own | known[numbers[run]]
    return numbers


def _systems(run: Run) -> list[Result]:
    return as_fused(run.members) or [run.result]


def _identity(run: Run) -> str:
    data = run.result["data"]
    # Penalties and fusion weights take other values where no voice is new, as selections do.
    has_penalties = run.result["system"]["kind"] != "trained" or run.result["config"].get("backend")
    is_cautious = bool(has_penalties or selection(run.result)) and data.get("lacks_new_voices")
    fitted_on = benchmark_key(run.result), replicates_key(data), bool(is_cautious)
    return digest([fitted_on, bool(run.members), sorted(map(method_key, _systems(run)))])


def _candidate(run: Run) -> tuple:
    return tuple((_upstream_key(own), settings_key(own["system"])) for own in run.systems)


def _choice(run: Run) -> str:
    return digest(list(map(choice_key, _systems(run))))


def _one_per_seed(runs: list[Run]) -> list[Run]:
    """A copy or a repeat of a seed is no further evidence. One with attribution, or the newest."""
    by_seed = grouped(runs, lambda run: str(run.seed))
    return [
        max(by_seed[seed], key=lambda run: (run.attribution is not None, run.result["created"]))
        for seed in sorted(by_seed, key=lambda seed: (len(seed), seed))
    ]
