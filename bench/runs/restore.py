"""From a run folder back to the trained system."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ... import UserError, upstreams
from ...leaderboard.ranking.runs import read_checked_result
from ...leaderboard.record.storage import Result, num_outputs, scored_lyrics
from ...upstreams.upstream import Upstream, runs_on
from ..config.keys import Config
from ..config.resolution import resolve, stored_settings
from ..config.settings import Settings, flatten, only
from ..config.trust import check_trusted
from ..heads import head_of
from ..training.learner import Learner
from ..training.ranks import choose_device

# Where the run's author kept things says nothing about this machine.
_LOCAL_KEYS = ("device", "devices", "feed", "cache.dir", "cache.max_gb")
_RELOCATABLE_KEYS = ("upstream", "head", "data", "speech")


class Restored(NamedTuple):
    result: Result
    config: Config
    upstream: Upstream
    learner: Learner


def restore(run_dir: Path, overrides: Settings, trust: bool) -> Restored:
    """`overrides` may say where the run's files lie now, and which device and cache to use."""
    result = read_checked_result(run_dir)
    if scored_lyrics(result):
        raise UserError(f"{run_dir} scored lyrics and trained nothing. Give a trained run.")
    stored = stored_settings(flatten(result["config"]), run_dir)
    test_sets = [key for key in stored if key.startswith("test_sets.")]
    only(overrides, [*_LOCAL_KEYS, *_RELOCATABLE_KEYS, *test_sets])
    stored = {k: v for k, v in stored.items() if k not in (*_LOCAL_KEYS, *overrides)}
    if not trust:
        check_trusted(stored)  # what the user names needs no asking
    config = resolve(stored | overrides)

    facts, card = result["upstream"], upstreams.resolve(config.upstream)
    located = upstreams.locate(replace(card, revision=facts["revision"] or card.revision))
    head = head_of(config)
    for key, now, then in [
        ("upstream", located.fingerprint, facts["fingerprint"]),
        ("head", head.fingerprint, result["training"]["head_fingerprint"]),
    ]:
        if now != then:
            raise UserError(
                f"{getattr(config, key)} is not the {key} that this run was trained with: its "
                f"weights or code have changed. Name the original with {key}=, or train again."
            )
    device = choose_device(config.device)
    precision = facts["precision"] if runs_on(facts["precision"], device) else "fp32"
    upstream = Upstream(located, precision, str(device))
    learner = Learner(config, head, upstream, num_outputs(result["data"]))
    learner.load_run(run_dir)
    if result["training"]["head_precision"] == "fp32":
        learner.system.head_precision = "fp32"
    return Restored(result, config, upstream, learner)
