"""From a run folder back to its system."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ... import UserError, upstreams
from ..._utils.progress import say
from ...leaderboard.comparison.finding import run_folder
from ...leaderboard.record.identity import same_signatures
from ...leaderboard.record.layout import MEMBERS_FOLDER
from ...leaderboard.record.schema import Result
from ...leaderboard.record.storage import read_result, read_scores, with_sample_spans
from ...tasks.audio.paths import file_of
from ...tasks.augmentation import AugmentationSpec
from ...tasks.metrics.scores import Scores
from ...tasks.protocol.task_data import DataSpec, TaskData
from ...upstreams.precisions import runs_on
from ..config.keys import KEYS, Config
from ..config.resolution import resolve, stored_settings
from ..config.settings import Settings, flatten, only
from ..config.trust import check_trusted
from ..config.unused import check_idle, check_used
from ..ranks import choose_device
from ..runs.identity import code_fingerprint, has_plugin, system_facts
from ..runs.integrity import check_weights
from .base import System
from .fusion.system import RestoredFusion
from .network import Network
from .runner import Runner

# Where the run's author kept things says nothing about this machine.
_LOCAL_KEYS = ("device", "devices", "feed", "cache.dir", "cache.max_gb")
_RELOCATABLE_KEYS = ("upstream", "head", "data", "speech")
_RELOCATABLE_ENTRIES = ("test_sets.", "head_options.", "upstream_options.")
_CORPUS_KEYS = ("data", "speech", "test_sets", "feed", "cache.max_gb")
_CHANGED = (
    "The {part} is not the one that this run was trained with: its weights, code or files have "
    "changed. Name the original with {part}= or {part}_options.NAME=, or train again."
)


def restore(
    run: str | Path, overrides: Settings, trust: bool, reads_corpus: bool = False
) -> System:
    """From a run's folder or a system's name.

    `overrides` may say where the run's files lie now, and which device, precision and cache to use.
    """
    run_dir = run_folder(run)
    result = read_result(run_dir)
    check_weights(run_dir)
    if "fusion" in result:  # it is made of runs, and has no config of its own
        return RestoredFusion(result, overrides, partial(restore, trust=trust))
    check_idle(overrides, ["devices"], "nothing is trained")
    check_idle(overrides, () if reads_corpus else _CORPUS_KEYS, "only the given audio is read")
    # The config keeps the precision that it was fitted in, which is part of its identity.
    overrides = dict(overrides)
    precision = (typed := overrides.pop("precision", None)) and KEYS["precision"].parse(typed)
    config = stored_config(result, overrides, trust)
    if precision and not config.card:
        raise UserError("precision= is not used, as this run has no upstream. Leave it out.")
    data = TaskData.without_clips(result["data"], config.target)
    system = load_system(runner_for(result, config, precision), result, config, data)
    if precision == "fp32" and isinstance(system, Network):
        system.model.head_precision = "fp32"
    return system


def restore_network(
    run: str | Path, overrides: Settings, trust: bool, reads_corpus: bool
) -> Network:
    """The same for a system that has states. A fusion is refused before its members are loaded."""
    members = run_folder(run) / MEMBERS_FOLDER
    system = None if members.is_dir() else restore(run, overrides, trust, reads_corpus)
    if isinstance(system, Network):
        return system
    kind, instead = (
        (system.kind, "a trained run") if system else ("fused", f"one of its members, in {members}")
    )
    raise UserError(f"{run} is a {kind} run, with no states of its own. Give {instead}.")


def stored_config(
    result: Result, overrides: Settings, trust: bool, more_keys: Sequence[str] = ()
) -> Config:
    """`more_keys` may be overridden too. One like `test_sets.NAME` stands for any entry."""
    stored = stored_settings(flatten(result["config"]), Path(result["run_dir"]))
    entries = [key for key in stored if key.startswith(_RELOCATABLE_ENTRIES)]
    entries += [key for key in overrides if f"{key.partition('.')[0]}.NAME" in more_keys]
    only(overrides, [*_LOCAL_KEYS, *_RELOCATABLE_KEYS, *entries, *more_keys])
    stored = {k: v for k, v in stored.items() if k not in (*_LOCAL_KEYS, *overrides)}
    if not trust:
        check_trusted(stored, overrides)  # what the user names needs no asking
    config = resolve(stored | overrides)
    config.head_spec.check(config.head_options)
    check_used([(overrides, config)])
    return config


def stored_spec(config: Config, data: Mapping[str, Any]) -> DataSpec:
    """The run's clean clips, for which the sources of augmentation need not be here."""
    spec = config.data_spec.with_test_sets(config.test_sets or ())  # some may be taken back
    spec = replace(spec, augmentation=AugmentationSpec(), conditions=())
    # In lidbench 0.1.0, every seed drew the first subset.
    return spec if "first_draw" in data["splits"]["train"] else replace(spec, seed=1)


def runner_for(result: Result, config: Config, precision: str | None = None) -> Runner:
    """With the run's upstream and revision. By default in its precision, if the device has that."""
    card, upstream = config.card, result.get("upstream", {})
    pinned = card and replace(card, revision=upstream.get("revision") or card.revision)
    located = pinned and upstreams.locate(pinned)
    is_checked = located and config.head_spec.is_fed and not _is_older_plugin(result, config)
    if located and is_checked and located.fingerprint != upstream.get("fingerprint"):
        raise UserError(_CHANGED.format(part="upstream"))
    own = upstream.get("precision", "fp32")
    own = own if runs_on(own, choose_device(config.device)) else "fp32"
    return config.head_spec.load_runner()(located, precision or own, config.device)


def load_system(runner: Runner, result: Result, config: Config, data: TaskData) -> System:
    """Refuses code that no longer computes what the run was fitted with."""
    is_older_plugin, facts = _is_older_plugin(result, config), result["system"]
    if not is_older_plugin and system_facts(config)["fingerprint"] != facts["fingerprint"]:
        raise UserError(_CHANGED.format(part="head"))
    system = runner.build(config, data)
    if stored := facts.get("signatures"):
        may_differ = has_plugin(config) or facts.get("code") != code_fingerprint()
        for part, now in system.signatures().items() if may_differ else ():
            if not same_signatures({part: now}, stored):
                raise UserError(_CHANGED.format(part=part.split()[-1]))
    system.load(result)
    if is_older_plugin:
        _check_dev_scores(system, result)
    return system


def _is_older_plugin(result: Result, config: Config) -> bool:
    """lidbench 0.1.0 took plugins' fingerprints in another way."""
    return result["format"] == 1 and has_plugin(config)


def _check_dev_scores(system: System, result: Result) -> None:
    """A few dev clips must get the probabilities that the run has stored for them."""
    table = read_scores(Path(result["run_dir"]), "dev")
    table = table.gather_every(max(1, len(table) // 4))
    stored = Scores(table, system.data.languages).log_probabilities
    if stored is None or not all(Path(file_of(path)).is_file() for path in table["path"]):
        say("This run's plugin cannot be checked here. Make sure that it is unchanged.")
        return
    clips = with_sample_spans(table)
    if np.abs(np.exp(system.clip_scores(clips)) - np.exp(stored)).max() > 0.05:
        raise UserError(
            _CHANGED.format(part="head" if system.config.head_spec.is_plugin else "upstream")
        )
