"""What a row's page says of the system itself: its size, its training and its states."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from ..comparison.ranking import Entry
from ..comparison.rows import Row
from ..comparison.runs import Run
from ..record.layout import WEIGHTS_FILE
from ..record.schema import Attribution
from .wording import counted, parameters

_MIX = "system.mix"  # it is stored, but stays as it began in a fitted system


class Curve(NamedTuple):
    """In a unit square."""

    lines: list[tuple[str, str]]
    """For each seed, the kind of loss and its polyline's points."""
    kept: list[float]
    first: int
    last: int
    top: float


def headline(entry: Entry) -> list[str]:
    """The facts under the row's name."""
    result, runs = entry.row.result, entry.row.runs
    upstream: Any = result.get("upstream", {})
    states, width = upstream.get("states"), upstream.get("width")
    is_ready_made = all("classifier" in system for system in runs[0].systems)
    num_seeds = 0 if is_ready_made else sum(run.seed is not None for run in runs)
    facts = [
        entry.row.is_fused and counted(len(runs[0].members), "member"),
        entry.parameters and f"{parameters(entry.parameters)} upstream parameters",
        "training" in result
        and states
        and width
        and f"{counted(states, 'state')} of width {width}",
        upstream and (upstream["licence"] or "licence not stated"),
        *_answers(entry),
        num_seeds and counted(num_seeds, "seed"),
    ]
    return [fact for fact in facts if fact]


def _answers(entry: Entry) -> list[str]:
    """Of a classifier made elsewhere. Decisions do not show how many languages it knows."""
    if not (classifier := entry.row.result.get("classifier")):
        return []
    if "ece" not in entry.splits[0].metrics:
        return ["decisions without probabilities"]
    among = "all of them" if classifier["answers_from_all"] else "the corpus's"
    return [f"knows {counted(classifier['languages'], 'language')}", f"answers from {among}"]


def fitted_parameters(run: Run) -> int | None:
    """The numbers that a fit stored, from the header of its weights. None if they are not there."""
    path = run.folder / WEIGHTS_FILE
    if path.is_file():
        with suppress(OSError, SafetensorError), safe_open(path, "numpy") as file:
            tensors = [file.get_slice(name) for name in file.keys() if name != _MIX]  # noqa: SIM118
            return sum(math.prod(t.get_shape()) for t in tensors if "F" in t.get_dtype())
    return None


def curve(row: Row) -> Curve | None:
    trainings = [run.result.get("training", {}) for run in row.runs]
    histories = [training["history"] for training in trainings if "history" in training]
    epochs = [step["epoch"] for history in histories for step in history]
    if len(set(epochs)) < 2:
        return None
    first, last, kinds = min(epochs), max(epochs), ("train_loss", "dev_loss")
    highest = max(step[kind] for history in histories for step in history for kind in kinds)
    top = _round_up(highest)

    def x(epoch: int) -> float:
        return (epoch - first) / (last - first)

    lines = [
        (kind, " ".join(f"{x(step['epoch']):.4f},{1 - step[kind] / top:.4f}" for step in history))
        for history in histories
        for kind in kinds
    ]
    kept = sorted({x(epoch) for epochs in kept_epochs(row) for epoch in epochs})
    return Curve(lines, kept, first, last, top)


def kept_epochs(row: Row) -> list[list[int]]:
    """For each seed that was trained, those whose weights, or their mean, are the system."""
    trainings = [run.result.get("training", {}) for run in row.runs]
    return [t.get("averaged_epochs", [t["best_epoch"]]) for t in trainings if "best_epoch" in t]


def attributed(runs: Sequence[Run]) -> Run | None:
    """The seed whose attribution is shown. That of a single state would say nothing."""
    found = [(run, own) for run in runs if (own := run.attribution) and own["states"][1:]]
    return min(found, key=lambda pair: "by_split" not in pair[1])[0] if found else None


def state_names(found: Attribution) -> list[str]:
    """A classifier of many languages spreads its answer over several states."""
    own = found.get("classifier_states", [])
    names = {
        state: f"Classifier, part {n}" if own[1:] else "Classifier"
        for n, state in enumerate(own, 1)
    }
    return [names.get(state, str(state)) for state in found["states"]]


def _round_up(value: float) -> float:
    """The next number with one significant digit."""
    digit, power = re.findall(r"(\d)\.\d+e(.+)", f"{value:e}")[0]
    return float(f"{int(digit) + 1}e{power}")
