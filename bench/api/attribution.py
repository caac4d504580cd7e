"""`attribute`, starting from a run folder."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ... import UserError
from ...leaderboard.record.layout import MEMBERS_FOLDER
from ...leaderboard.record.schema import Attribution
from ...tasks.augmentation import AugmentationSpec
from ...tasks.protocol.task_data import prepare
from ..attribution.layers import attribute_layers
from ..attribution.moments import attribute_moments
from ..config.settings import flatten
from ..features.cache import FeatureCache
from ..features.planning import FeedRequest, open_feed, store_spec
from ..runs.results import save_attribution
from ..systems.network import Network
from ..systems.restore import restore
from .prediction import index_files


def attribute(
    run: str | Path,
    audio: str | Path | None = None,
    minutes: float | None = None,
    trust: bool = False,
    **keys: Any,
) -> Attribution | dict[str, Any]:
    """Which states a run relies on, also saved in its folder; with `audio`, which moments of it."""
    if minutes is not None and not minutes > 0:
        raise UserError(f"--minutes {minutes} is out of range. Give a number above 0.")
    if minutes is not None and audio is not None:
        raise UserError("--minutes is not used with --audio, which takes the whole clip. Keep one.")
    overrides = flatten(keys)
    system = restore(Path(run), overrides, trust, reads_corpus=audio is None)
    if not isinstance(system, Network):
        members = Path(run, MEMBERS_FOLDER)
        instead = f"one of its members, in {members}" if members.is_dir() else "a trained run"
        raise UserError(f"{run} is a {system.kind} run, with no states of its own. Give {instead}.")
    config, model = system.config, system.model
    if audio is not None:
        feed = system.live_feed(system.windows(index_files([Path(audio)], overrides)))
        return {"path": str(audio)} | attribute_moments(model, system.objective, feed)

    # Only clean windows are explained, so the sources of augmentation need not be here.
    data = prepare(replace(config.data_spec, augmentation=AugmentationSpec()), config.cache_dir)
    stored = system.data.facts["splits"]
    for name, split in data.facts["splits"].items():
        if stored.get(name, {}).get("fingerprint") != split["fingerprint"]:
            raise UserError(
                f"{config.data} no longer holds the clips that this run used. Name them with data=."
            )
    request = FeedRequest(config, model.indices, data)
    with FeatureCache(config.cache_dir, config.cache.max_gb, system.upstream) as cache:
        # Only a sample is needed, so features are used if they are there but are not extracted.
        spec = store_spec(request)
        store = cache.claim(spec) if spec and cache.look_up(spec)[1] == 0 else None
        feed = open_feed(system.upstream, [request], store)
        attribution = attribute_layers(model, type(system.objective)(data), feed, minutes)
    save_attribution(Path(run), attribution)
    return attribution
