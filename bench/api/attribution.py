"""`attribute`, starting from a run folder."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ... import UserError
from ..._utils.files import write_json
from ...leaderboard.record.layout import ATTRIBUTION_FILE, MEMBERS_FOLDER
from ...leaderboard.record.storage import Attribution, read_result
from ...tasks.audio import SAMPLE_RATE
from ...tasks.augmentation import AugmentationSpec
from ...tasks.protocol.task_data import prepare
from ...tasks.protocol.windows import Windows
from ..attribution import gradients
from ..attribution.layers import attribute_layers
from ..config.settings import flatten
from ..ctc.transcription import whole_or_parts
from ..features.cache import FeatureCache
from ..features.feeds import LiveFeed
from ..features.planning import Demand, need_of, open_feed
from ..objectives.ctc_decoding import decode
from ..runs.restore import Restored, restore
from ..training.scoring import score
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
    if "fusion" in read_result(Path(run)):
        raise UserError(
            f"{run} fuses or calibrates scores, so it has no states of its own. Attribute one of "
            f"its members instead; copies are in {Path(run, MEMBERS_FOLDER)}."
        )
    restored = restore(Path(run), flatten(keys), trust)
    if audio is not None:
        return _over_time(restored, Path(audio))
    config, system = restored.config, restored.learner.system
    # Only clean windows are explained, so the sources of augmentation need not be here.
    data = prepare(replace(config.data_spec, augmentation=AugmentationSpec()), config.cache_dir)
    splits = (facts["splits"] for facts in (data.facts, restored.result["data"]))
    now, then = ({name: split["fingerprint"] for name, split in own.items()} for own in splits)
    if now != then:
        raise UserError(
            f"{config.data} no longer holds the clips that this run used. Name them with data=."
        )
    demand = Demand(config, system.pools_first, system.indices, data)
    with FeatureCache(config.cache_dir, config.cache.max_gb, restored.upstream) as cache:
        # Only a sample is needed, so features are used if they are there but are not extracted.
        need = need_of(demand)
        store = cache.claim(need) if need and cache.look_up(need)[1] == 0 else None
        feed = open_feed(restored.upstream, [demand], store)
        attribution = attribute_layers(system, feed, data, minutes)
    write_json(Path(run) / ATTRIBUTION_FILE, attribution)
    return attribution


def _over_time(restored: Restored, path: Path) -> dict[str, Any]:
    """Each frame's part in the predicted language's score; together they make up the clip's."""
    system, clips = restored.learner.system, index_files([path], restored.config.cache_dir)
    target, facts = restored.config.target, restored.result["data"]
    seconds = restored.config.window.eval_seconds
    windows = whole_or_parts(clips) if target else Windows.covering(clips, seconds)
    feed, rows = LiveFeed(windows, system.indices, restored.upstream), np.arange(len(windows))
    labels: list[gradients.Labels]
    if target:
        with torch.no_grad():
            parts = (system.emit(system.mixed(s), s.lengths)[0] for s in feed.stream(rows[:, None]))
            written = list(map(decode, parts))
        labels = [[torch.tensor(indices, dtype=torch.long)] for indices in written]
        tokens = facts.get("tokens", [])
        language, text = target.read([tokens[index] for part in written for index in part])
        verdict = {"language": language} | ({"text": text} if target.has_text else {})
    else:
        predicted = int(windows.combine(rows, score(feed, [system], rows)[0].outputs).argmax())
        labels = [torch.tensor([predicted], device=restored.upstream.device)] * len(rows)
        verdict = {"language": facts["languages"][predicted]}
    frames, difference = [], 0.0
    with gradients.exact(system):
        for row, states in enumerate(feed.stream(rows[:, None])):
            terms = gradients.terms_of(system, states.select(system.indices, system.norm))
            if (integral := gradients.over_frames(system, terms, labels[row])) is None:
                raise UserError("No gradient passes through this run's head, so time has none.")
            shares = (integral.attributions[0] / len(windows)).tolist()
            bounds = windows.start_sample[row], windows.end_sample[row]
            edges = (np.linspace(*bounds, len(shares) + 1) / SAMPLE_RATE).round(3).tolist()
            frames += [
                {"start": start, "end": end, "attribution": share}
                for start, end, share in zip(edges, edges[1:], shares, strict=False)
            ]
            difference += float(integral.differences) / len(windows)
    total = sum(frame["attribution"] for frame in frames)
    return {
        "path": str(path),
        **verdict,
        "target": (gradients.CTC_TARGET if target else gradients.TARGET).replace(
            "true", "predicted"
        ),
        "baseline": gradients.BASELINE,
        "completeness_error": abs(total - difference) / max(abs(difference), 1e-12),
        "frames": frames,
    }
