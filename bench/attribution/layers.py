"""Four views of which states matter: integrated gradients, weights, ablation and probes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl
import torch
from torch import Tensor

from ... import UserError
from ..._utils.progress import progress
from ...leaderboard.record.storage import Attribution
from ...tasks.protocol.splits import subset
from ...tasks.protocol.task_data import TaskData
from ..features.feeds import Feed
from ..heads.downstream import System
from ..objectives.ctc import Transcription
from ..training.scoring import scoring_batches
from . import gradients
from .probes import probe_accuracy

# A head on frames costs dozens of passes over each clip, so it is explained on a fixed sample.
_SAMPLE_MINUTES = {"cpu": 5.0, "cuda": 300.0}
_POOLED_SAMPLE_MINUTES = 1200.0
_PROBE_MINUTES_PER_LANGUAGE = 10.0


class _PerClip(NamedTuple):
    means: Tensor
    """`(clips, states, width)`."""
    ablated: Tensor
    """`(clips, 1 + states, classes)`: the logits with every state, then without each.

    For CTC, in place of the logits, what it got right and out of how much.
    """
    attributions: Tensor | None
    differences: Tensor | None


def attribute_layers(
    system: System, feed: Feed, data: TaskData, minutes: float | None = None
) -> Attribution:
    """Explain `system` on at most about `minutes` of each test split's in-set clips."""
    if minutes is None:
        sample = _SAMPLE_MINUTES[feed.upstream.device.type]
        minutes = _POOLED_SAMPLE_MINUTES if system.pools_first else sample
    splits = [split for split in data.scored_splits if split != "dev"] or ["dev"]
    samples = [_sample(data, split, hours=minutes / 60) for split in splits]
    clips = np.sort(np.concatenate(samples))
    if not len(clips):
        raise UserError("No test clip is in a trained language, so there is nothing to attribute.")
    labels = torch.from_numpy(data.labels[clips])
    with gradients.exact(system):
        found = _explain(system, feed, data, clips)
    if data.target:
        accuracies = torch.div(*found.ablated.double().sum(dim=0).T)
    else:
        accuracies = (found.ablated.argmax(dim=2) == labels[:, None]).double().mean(dim=0)

    domain_of = {split: facts["domain"] for split, facts in data.facts["splits"].items()}
    table = data.clips[clips]
    return {
        "states": list(system.indices),
        "splits": splits,
        "clips": len(clips),
        "target": gradients.CTC_TARGET if data.target else gradients.TARGET,
        "baseline": gradients.BASELINE,
        "integrated_gradients": None
        if found.attributions is None
        else found.attributions.mean(0).tolist(),
        "completeness_error": _completeness_error(found),
        "by_language": _mean_by(table["language"], found.attributions),
        "by_domain": _mean_by(table["split"].replace(domain_of), found.attributions),
        "weights": system.layer_weights.tolist(),
        "ablation": (accuracies[0] - accuracies[1:]).tolist(),
        "probes": _probes(system, feed, data, (found.means, labels)),
    }


def _probes(system: System, feed: Feed, data: TaskData, test: tuple[Tensor, Tensor]) -> list[float]:
    def examples(split: str) -> tuple[Tensor, Tensor]:
        clips = _sample(data, split, minutes=_PROBE_MINUTES_PER_LANGUAGE)
        return _means(system, feed, clips), torch.from_numpy(data.labels[clips])

    splits = examples("train"), examples("dev"), test
    return [
        probe_accuracy(len(data.languages), *((means[:, state], y) for means, y in splits))
        for state in range(len(system.indices))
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


def _batches(
    system: System, feed: Feed, clips: np.ndarray, description: str
) -> Iterator[tuple[np.ndarray, Tensor, list[int]]]:
    """The clean window rows of `clips` in batches, with their states and lengths."""
    rows = np.flatnonzero(np.isin(feed.windows.clip, clips) & feed.windows.is_clean)
    batches = scoring_batches(feed, rows)
    with progress(description, len(rows)) as advance:
        for batch, states in zip(batches, feed.stream(batches), strict=True):
            yield batch, states.select(system.indices, system.norm), states.lengths
            advance(len(batch))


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


def _time_means(values: Tensor, lengths: list[int]) -> Tensor:
    return torch.stack([window.mean(dim=1) for window in values.split(lengths, dim=1)])


def _means(system: System, feed: Feed, clips: np.ndarray) -> Tensor:
    means = _ClipMeans(feed, clips)
    for rows, values, lengths in _batches(system, feed, clips, "Fitting probes"):
        means.add(rows, _time_means(values, lengths))
    return means.result()


def _explain(system: System, feed: Feed, data: TaskData, clips: np.ndarray) -> _PerClip:
    """A clip's logits are its windows' mean, so its attributions are their mean too."""
    means, ablated, attributions, differences = (_ClipMeans(feed, clips) for _ in range(4))
    is_differentiable, ctc = True, data.target and Transcription(data, data.target)
    for rows, values, lengths in _batches(system, feed, clips, "Attributing"):
        terms = gradients.terms_of(system, values)
        means.add(rows, _time_means(values, lengths))
        if ctc:
            labels = ctc.targets(rows)
            credit = [
                ctc.credit(system.emit(mix, lengths), rows) for mix in _ablated(system, terms)
            ]
            ablated.add(rows, torch.stack(credit, dim=1))
        else:
            labels = torch.from_numpy(data.labels[feed.windows.clip[rows]]).to(terms.device)
            ablated.add(rows, _ablated_logits(system, terms, lengths))
        integral = (
            gradients.over_states(system, terms, lengths, labels) if is_differentiable else None
        )
        is_differentiable = integral is not None
        if integral:
            attributions.add(rows, integral.attributions)
            differences.add(rows, integral.differences)
    if not is_differentiable:
        return _PerClip(means.result(), ablated.result(), None, None)
    return _PerClip(means.result(), ablated.result(), attributions.result(), differences.result())


@torch.no_grad()
def _ablated_logits(system: System, terms: Tensor, lengths: list[int]) -> Tensor:
    if len(terms) == 1:  # without its only state a system knows nothing
        logits = system.classify(terms[0], lengths)
        return torch.stack([logits, torch.zeros_like(logits)], dim=1)
    return torch.stack([system.classify(mix, lengths) for mix in _ablated(system, terms)], dim=1)


def _ablated(system: System, terms: Tensor) -> Iterator[Tensor]:
    """The whole mix, then that without each state, with the others' weights summing to one."""
    yield terms.sum(dim=0)
    for kept in 1 - torch.eye(len(terms), device=terms.device):
        yield torch.tensordot(kept / (kept @ system.layer_weights).clamp_min(1e-12), terms, 1)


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
