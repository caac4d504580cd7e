"""The fusion of finished runs' scores, or the calibration of one run's, as a system."""

import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import polars as pl

from .... import UserError
from ...._utils.files import digest
from ...._utils.progress import say
from ....leaderboard.comparison.naming import fusion_name
from ....leaderboard.comparison.rows import upstream_name
from ....leaderboard.record import layout, storage
from ....leaderboard.record.schema import (
    COUNTS,
    PHASES,
    DataFacts,
    FusionFacts,
    Result,
    UpstreamFacts,
    chooses_on_heard_voices,
)
from ....tasks.metrics.scores import LOG_PROBABILITY_PREFIX, Scores
from ....tasks.protocol.folds import voice_numbers
from ....tasks.protocol.task_data import TaskData
from ...config.settings import Settings
from ...heads.logistic import label_smoothing
from ...objectives.clips import log_priors
from ...runs.integrity import CHECKSUMS_FILE, check_weights
from ..base import System
from .members import FOLDS, Member, read_members, upstream_of
from .model import Fuser, equal_weights, fit_fuser

_TRUE_IF_ANY = ("saw_language_labels", "has_undisclosed_data")


class Fusion(System):
    """It is fitted on its members' stored scores of the speaker folds, or else of dev."""

    kind = "fused"

    def __init__(self, members: Sequence[Member]) -> None:
        self._members, self._results = members, [member.result for member in members]
        self.name = str(fusion_name([upstream_name(result) for result in self._results]))
        # Manifests of the same clips may differ in naming speakers; the most telling is kept.
        self.base = max(members, key=lambda m: m.dev_facts["speakers_seen_in_train"])
        self.data = TaskData.without_clips(self._data_facts(), None)
        # A fusion is worth nothing without its members, so their cost is its own.
        costs: list[Any] = [result["cost"] for result in self._results]
        known = [name for name in (*PHASES, *COUNTS) if all(name in cost for cost in costs)]
        totals = {name: sum(cost[name] for cost in costs) for name in known}
        self.cost = defaultdict(float, totals)

    @classmethod
    def stored(cls, result: Result) -> "Fusion":
        """As it was fitted, with the splits that the copies of its members have now."""
        run_dir, count = Path(result["run_dir"]), len(result.get("fusion", {}).get("members", []))
        folders = [layout.member_dir(run_dir, number + 1) for number in range(count)]
        fusion = cls(sorted(read_members(folders), key=lambda each: folders.index(each.folder)))
        fusion._fuser = Fuser.load(run_dir / layout.WEIGHTS_FILE)
        return fusion

    def _data_facts(self) -> dict[str, Any]:
        """Without what belongs to one member, such as its augmentation or a further test set."""
        data, others = self.base.result["data"], [result["data"] for result in self._results]
        own = ["augmentation"] if FOLDS in self.base.tables else ["augmentation", "folds"]
        return {key: value for key, value in data.items() if key not in own} | {
            "languages": sorted(data["languages"]),
            "splits": {s: data["splits"][s] for s in ("train", *self.base.splits)},
            "notes": [note for note in data["notes"] if all(note in d["notes"] for d in others)],
        }

    def fit(self) -> None:
        part = FOLDS if FOLDS in self.base.tables else "dev"
        table, languages = self.base.tables[part], self.data.languages
        in_set = table["language"].is_in(languages).to_numpy()
        if not in_set.any():
            raise UserError(
                f"The dev split of {self.base.folder} has no clip in a trained language, so there "
                "is nothing to fit on. Add some, and repeat the runs."
            )
        dev = Scores(table.filter(in_set), languages)
        scores = [member.scores[part][in_set] for member in self._members]
        is_heard = chooses_on_heard_voices(cast(DataFacts, self.data.facts))
        shares_voices = is_heard or (False if table["speaker"].count() else None)
        fit = equal_weights if self._is_cautious else fit_fuser
        self._fitted = fit(scores, dev.truth, voice_numbers(dev.table), is_heard)
        self._fuser = self._fitted.fuser
        weights, offsets = (part.tolist() for part in self._fuser.mix)
        if not any(weights):
            raise UserError(
                f"On dev, {self.name} does no better than chance, so every weight would be 0. "
                "Use better systems, or a larger dev."
            )
        members = zip(self._results, weights, self._fitted.relevances, strict=True)
        self._facts: FusionFacts = {
            "members": [
                {"id": r["id"], "upstream": upstream_name(r), "weight": w, "relevance": n}
                for r, w, n in members
            ],
            "offsets": dict(zip(languages, offsets, strict=True)),
            "label_smoothing": label_smoothing(len(dev.truth)),
            "dev_shares_training_voices": shares_voices,
            "has_equal_weights": self._is_cautious,
            "dev_lacks": sorted(set(languages) - set(dev.table["language"])),
            "withheld_sharpening": self._fitted.withheld_sharpening,
        }

    @property
    def _is_cautious(self) -> bool:
        """Whether weights could only learn the voices, and nobody insists on this dev."""
        dev = self.base.dev_facts
        is_heard = (
            FOLDS not in self.base.tables and 2 * dev["speakers_seen_in_train"] > dev["speakers"]
        )
        insists = all(result["config"].get("dev") == "given" for result in self._results)
        insists |= self.data.facts["audit"].get("has_official_dev", False)
        return "lacks_new_voices" in self.data.facts or (is_heard and not insists)

    def score(self, split: str) -> pl.DataFrame:
        clips = self.base.tables[split].drop("predicted", f"^{LOG_PROBABILITY_PREFIX}.*$")
        fused = self._fuser([member.scores[split] for member in self._members])
        return storage.with_scores(clips, fused, self.data.languages)

    def save(self, run_dir: Path) -> None:
        for number, member in enumerate(self._members, start=1):
            _copy(member, layout.member_dir(run_dir, number))
        self._fuser.save(run_dir / layout.WEIGHTS_FILE)

    def facts(self) -> dict[str, Any]:
        own = sum(tensor.size for tensor in self._fuser.tensors.values())
        theirs = sum(r.get("training", {}).get("trained_parameters", 0) for r in self._results)
        training = {"dev_loss": self._fitted.dev_loss, "trained_parameters": own + theirs}
        return {"upstream": self._upstream_facts(), "training": training, "fusion": self._facts}

    def _upstream_facts(self) -> UpstreamFacts:
        upstreams = list(map(upstream_of, self._results))
        distinct = {upstream["fingerprint"]: upstream for upstream in upstreams}.values()
        weighty = [upstream for upstream in distinct if upstream["parameters"]] or distinct
        stated = {key: [each.get(key) for each in distinct] for key in _TRUE_IF_ANY}
        known = {key: any(own) for key, own in stated.items() if any(own) or None not in own}
        facts: Any = known | {
            "name": self.name,
            "fingerprint": digest([upstream["fingerprint"] for upstream in upstreams]),
            "licence": joined(upstream["licence"] or "not stated" for upstream in weighty),
            "pretrained_on": sorted({name for each in distinct for name in each["pretrained_on"]}),
            "parameters": sum(upstream["parameters"] for upstream in distinct),
            "precision": joined(upstream["precision"] for upstream in upstreams),
        }
        return facts


class RestoredFusion(System):
    """With all its members in memory. A key that starts with `members.2.` is for that one."""

    kind = "fused"

    def __init__(
        self, result: Result, overrides: Settings, restore: Callable[[Path, Settings], System]
    ) -> None:
        self.data = TaskData.without_clips(result["data"], None)
        run_dir, by_member = Path(result["run_dir"]), member_overrides(result, overrides)
        self._fuser = Fuser.load(run_dir / layout.WEIGHTS_FILE)
        self._members: list[tuple[System, np.ndarray]] = []
        for number, ((prefix, name), own) in enumerate(by_member.items(), start=1):
            folder = layout.member_dir(run_dir, number)
            try:
                member = restore(folder, own)
            except UserError as error:
                raise UserError(
                    f"{error}\nThis came from member {number} ({name}); "
                    f"a key for it alone is written {prefix}KEY=VALUE."
                ) from error
            priors = log_priors(storage.read_result(folder), member.data.languages)
            self._members.append((member, priors))

    def clip_scores(self, clips: pl.DataFrame, max_seconds: float | None = None) -> np.ndarray:
        scores = []
        for member, priors in self._members:
            likelihoods = member.clip_scores(clips, max_seconds) - priors
            scores.append(likelihoods[:, np.argsort(member.data.languages)])
        return self._fuser(scores)


def member_overrides(result: Result, overrides: Settings) -> dict[tuple[str, str], Settings]:
    """The keys that are meant for each member, by its prefix and its upstream's name."""
    members = result.get("fusion", {}).get("members", [])
    names = {f"members.{n}.": each["upstream"] for n, each in enumerate(members, 1)}
    shared = {key: value for key, value in overrides.items() if not key.startswith(tuple(names))}
    for key in shared:
        if key.startswith("members.") or (key in ("upstream", "head") and len(members) > 1):
            listed = [f"{prefix}KEY for {name}" for prefix, name in names.items()]
            raise UserError.listing(f"{key}= names no member of this fusion", listed, "Use one.")
    return {
        (prefix, name): shared
        | {key.removeprefix(prefix): v for key, v in overrides.items() if key.startswith(prefix)}
        for prefix, name in names.items()
    }


def joined(texts: Iterable[str]) -> str:
    return "; ".join(sorted(set(texts)))


def _copy(member: Member, target: Path) -> None:
    """Only what a run itself wrote, and without its permissions, which may be read-only."""
    folder, splits = member.folder, member.result["metrics"]
    check_weights(folder)
    checked = [folder / layout.RESULT_FILE, *(layout.scores_path(folder, s) for s in member.splits)]
    others = [
        folder / layout.CONFIG_FILE,
        folder / layout.WEIGHTS_FILE,
        folder / layout.FOLDS_FILE,
        folder / layout.AMENDMENTS_FILE,
        folder / CHECKSUMS_FILE,
    ]
    others += [
        p for s in splits for p in (layout.scores_path(folder, s), *layout.summary_paths(folder, s))
    ]
    # A link could bring any file of this machine into a folder that is meant for sharing.
    inside = [path for path in others if path.is_file() and path.resolve().is_relative_to(folder)]
    if "training" in member.result and folder / layout.WEIGHTS_FILE not in inside:
        say(
            f"{folder} has no {layout.WEIGHTS_FILE}, or only a link to one elsewhere: "
            "the fusion is ranked, but cannot predict."
        )
    for path in {*checked, *inside}:
        copy = target / path.relative_to(folder)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
