"""Four views of which states matter: integrated gradients, weights, ablation and probes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl
import torch
from torch import Tensor

from ... import UserError
from ..._utils.progress import progress
from ...leaderboard.record.schema import Attribution
from ...tasks.protocol.splits import subset
from ...tasks.protocol.task_data import TaskData
from ..downstream import Downstream
from ..features.feeds import Batch, Feed
from ..features.states import States
from ..objectives.base import Objective
from . import gradients
from .probes import probe_accuracy

# A head on frames costs dozens of passes over each clip, so it is explained on a fixed sample.
_CPU_SAMPLE_MINUTES, _GPU_SAMPLE_MINUTES = 5.0, 300.0
_POOLED_SAMPLE_MINUTES = 1200.0
_PROBE_MINUTES_PER_LANGUAGE = 10.0


class _PerClip(NamedTuple):
    means: Tensor
    """`(clips, states, width)`."""
    ablated: Tensor
    """`(clips, 1 + states, credit)`: the objective's credit with all states, then without each."""
    attributions: Tensor | None
    differences: Tensor | None


def attribute_layers(
    model: Downstream, objective: Objective, feed: Feed, minutes: float | None = None
) -> Attribution:
    """Explain `model` on at most about `minutes` of each test split's in-set clips."""
    data, sample = objective.data, _CPU_SAMPLE_MINUTES if model.mix.is_cpu else _GPU_SAMPLE_MINUTES
    minutes = minutes or (_POOLED_SAMPLE_MINUTES if model.pools_first else sample)
    splits = [split for split in data.scored_splits if split != "dev"] or ["dev"]
    samples = [_sample(data, split, hours=minutes / 60) for split in splits]
    clips = np.sort(np.concatenate(samples))
    if not len(clips):
        raise UserError("No test clip is in a trained language, so there is nothing to attribute.")
    labels = torch.from_numpy(data.labels[clips])
    with gradients.exact(model):
        found = _explain(model, objective, feed, clips)
    accuracies = objective.accuracy(found.ablated, clips)

    domain_of = {split: facts["domain"] for split, facts in data.facts["splits"].items()}
    table = data.clips[clips]
    return {
        "states": list(model.indices),
        "splits": splits,
        "clips": len(clips),
        "target": objective.explains.format("true"),
        "baseline": gradients.BASELINE,
        "integrated_gradients": None
        if found.attributions is None
        else found.attributions.mean(0).tolist(),
        "completeness_error": _completeness_error(found),
        "by_language": _mean_by(table["language"], found.attributions),
        "by_domain": _mean_by(table["split"].replace(domain_of), found.attributions),
        "weights": model.layer_weights.tolist(),
        "ablation": (accuracies[0] - accuracies[1:]).tolist(),
        "probes": _probes(model, feed, data, (found.means, labels)),
    }


def _probes(
    model: Downstream, feed: Feed, data: TaskData, test: tuple[Tensor, Tensor]
) -> list[float]:
    def examples(split: str) -> tuple[Tensor, Tensor]:
        clips = _sample(data, split, minutes=_PROBE_MINUTES_PER_LANGUAGE)
        return _means(model, feed, clips), torch.from_numpy(data.labels[clips])

    splits = examples("train"), examples("dev"), test
    return [
        probe_accuracy(len(data.languages), *((means[:, state], y) for means, y in splits))
        for state in range(len(model.indices))
    ]


def _sample(
    data: TaskData, split: str, minutes: float | None = None, hours: float | None = None
) -> np.ndarray:
    """Rows of `data.clips`, spread over the trained languages and their speakers."""
    clips = data.clips.select(
        "split", "language", "speaker", "content", "start_sample", "end_sample", "seconds"
    )
    clips = clips.with_row_index().filter(pl.col("language").is_in(data.languages), split=split)
    return subset(clips, minutes, hours)["index"].to_numpy().astype(np.int64)


def _batches(feed: Feed, clips: np.ndarray, description: str) -> Iterator[Batch]:
    """The clean windows of `clips`."""
    rows = np.flatnonzero(np.isin(feed.windows.clip, clips) & feed.windows.is_clean)
    with progress(description, len(rows)) as advance:
        for batch in feed.stream(feed.scoring_batches(rows)):
            yield batch
            advance(len(batch.rows))


class _ClipMeans:
    """Averages a quantity of each window over the windows of each clip."""

    def __init__(self, feed: Feed, clips: np.ndarray) -> None:
        self._clip_of_window, self._clips = feed.windows.clip, clips
        self._sums: Tensor | None = None
        self._counts = torch.zeros(len(clips))

    def add(self, rows: np.ndarray, values: Tensor) -> None:
        positions = torch.from_numpy(np.searchsorted(self._clips, self._clip_of_window[rows]))
        if self._sums is None:
            self._sums = torch.zeros(len(self._clips), *values.shape[1:])
        self._sums.index_add_(0, positions, values.detach().float().cpu())
        self._counts.index_add_(0, positions, torch.ones(len(rows)))

    def result(self) -> Tensor:
        assert self._sums is not None
        return (self._sums.transpose(0, -1) / self._counts).transpose(0, -1)


def _time_means(model: Downstream, states: States) -> Tensor:
    windows = states.select(model.indices, model.norm).split(states.lengths, dim=1)
    return torch.stack([window.mean(dim=1) for window in windows])


def _means(model: Downstream, feed: Feed, clips: np.ndarray) -> Tensor:
    means = _ClipMeans(feed, clips)
    for batch in _batches(feed, clips, "Fitting probes"):
        means.add(batch.rows, _time_means(model, batch.states))
    return means.result()


def _explain(model: Downstream, objective: Objective, feed: Feed, clips: np.ndarray) -> _PerClip:
    """A clip's logits are its windows' mean, so its attributions are their mean too."""
    means, ablated, attributions, differences = (_ClipMeans(feed, clips) for _ in range(4))
    is_differentiable = True
    for batch in _batches(feed, clips, "Attributing"):
        rows, states = batch.rows, batch.states
        means.add(rows, _time_means(model, states))
        outputs = (
            model.from_mix(model.mixed(states, g), states.lengths) for g in _ablations(model)
        )
        ablated.add(rows, torch.stack([objective.credit(each, rows) for each in outputs], dim=1))
        targets = objective.targets(rows)
        integral = is_differentiable and gradients.over_states(model, objective, states, targets)
        is_differentiable = bool(integral)
        if integral:
            attributions.add(rows, integral.attributions)
            differences.add(rows, integral.differences)
    if not is_differentiable:
        return _PerClip(means.result(), ablated.result(), None, None)
    return _PerClip(means.result(), ablated.result(), attributions.result(), differences.result())


def _ablations(model: Downstream) -> Iterator[Tensor | None]:
    """No gates, then those that leave out each state. A mix's other weights still sum to one."""
    yield None
    for kept in 1 - torch.eye(len(model.mix), device=model.mix.device):
        yield kept / (1 if model.spec.all_states else (kept @ model.layer_weights).clamp_min(1e-12))


def _completeness_error(found: _PerClip) -> float | None:
    if found.attributions is None or found.differences is None:
        return None
    error = (found.attributions.sum(dim=1) - found.differences).abs().sum()
    return float(error / found.differences.abs().sum().clamp_min(1e-12))


def _mean_by(groups: pl.Series, attributions: Tensor | None) -> dict[str, list[float]]:
    if attributions is None:
        return {}
    return {
        name: attributions[torch.from_numpy((groups == name).to_numpy(writable=True))]
        .mean(0)
        .tolist()
        for name in sorted(groups.unique())
    }
