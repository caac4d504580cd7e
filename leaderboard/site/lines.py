"""Which rows a chart may join by a line, and what the tests say of the lines' order."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from ...tasks.metrics import statistics
from ..comparison.naming import Name
from ..comparison.overall import front_end_name
from ..comparison.ranking import Entry
from ..comparison.rows import choice_key, dev_loss, grouped
from ..comparison.stops import BUDGET_KEYS
from ..record.schema import chooses_on_heard_voices

Placed = tuple[float, Entry]
Recipe = Mapping[str, Hashable]
"""What must not change along a line. An entry fits any value of a key that it does not state."""

_HEAD_KEYS = ("head", "head_options", "backend")


class Line(NamedTuple):
    front_end: str
    label: str
    entries: dict[float, Entry]
    """By place on the axis."""


class Orders(NamedTuple):
    """Numbers of pairs of lines that share two places or more."""

    kept: int
    """One is shown to be ahead at all of them."""
    reversed: int
    """Each is shown to be ahead somewhere."""
    unknown: int


def head_name(entry: Entry) -> str:
    own = {k: v for k, v in entry.label.settings.items() if k.partition(".")[0] in _HEAD_KEYS}
    return str(Name(own.pop("head", str(entry.row.settings.get("head"))), own))


def across_heads(placed: Sequence[Placed]) -> list[Line]:
    def recipe(entry: Entry) -> Recipe:
        named = _settings(entry, _HEAD_KEYS)
        training = tuple((key, named.pop(key)) for key in list(named) if _is_of_gradients(key))
        # Heads differ in their default layers, which a name leaves unsaid.
        has_layers = entry.result.get("upstream", {}).get("states", 0) > 1
        layers = named.pop("layers", entry.result["config"].get("layers") if has_layers else None)
        is_trained = entry.result["system"]["kind"] == "trained"
        own = {"named": tuple(named.items()), "layers": str(layers)}
        return own | ({"training": training} if is_trained else {})

    return _lines(placed, recipe, _HEAD_KEYS)


def across_splits(placed: Sequence[Placed]) -> list[Line]:
    return _lines(placed, lambda entry: {"row": entry.row, "run": choice_key(entry.result)}, ())


def orders(lines: Sequence[Line]) -> Orders:
    """At each place, all entries must be of one tested ranking."""
    shared, ahead = (np.zeros((len(lines), len(lines)), int) for _ in range(2))
    for x in {x for line in lines for x in line.entries}:
        here = {n: line.entries[x] for n, line in enumerate(lines) if x in line.entries}
        estimates = [entry.estimate for entry in here.values() if entry.estimate]
        ranks, pairs = np.array([entry.rank for entry in here.values()]), np.ix_([*here], [*here])
        shared[pairs] += 1
        if len(estimates) == len(here) > 1:
            is_real = statistics.differences(estimates, is_corrected=True).p < statistics.ALPHA
            ahead[pairs] += is_real & (ranks[:, None] < ranks)
    is_pair = np.triu(shared > 1, 1)
    kept = int((is_pair & (np.maximum(ahead, ahead.T) == shared)).sum())
    swapped = int((is_pair & (np.minimum(ahead, ahead.T) > 0)).sum())
    return Orders(kept, swapped, int(is_pair.sum()) - kept - swapped)


def _is_of_gradients(key: str) -> bool:
    return key.startswith("train.") and key not in BUDGET_KEYS


def _settings(entry: Entry, without: Sequence[str]) -> dict[str, str]:
    return {
        key: value
        for key, value in entry.label.settings.items()
        if {key, key.partition(".")[0]}.isdisjoint([*without, "id"])
    }


def _lines(
    placed: Sequence[Placed], recipe: Callable[[Entry], Recipe], varied: Sequence[str]
) -> list[Line]:
    """For each front-end, its recipe that was run at most places, if at two or more."""
    lines, plain = [], (item for item in placed if not item[1].row.is_fused)
    for front_end, members in grouped(plain, lambda item: front_end_name(item[1].row)).items():
        alike = grouped(members, lambda item: frozenset(recipe(item[1]).items()))
        options = (
            _one_per_place([item for other in alike if other <= own for item in alike[other]])
            for own in alike
        )
        entries = min(options, key=lambda each: (-len(each), _shortfall(list(each.values()))))
        if len(entries) > 1:
            fullest = max(entries.values(), key=lambda entry: len(_settings(entry, varied)))
            settings = _settings(fullest, varied) if varied else fullest.label.settings
            lines.append(Line(front_end, str(Name(fullest.label.title, settings)), entries))
    return lines


def _one_per_place(members: Sequence[Placed]) -> dict[float, Entry]:
    return {
        x: min((entry for _, entry in here), key=lambda entry: _shortfall([entry]))
        for x, here in grouped(members, lambda item: item[0]).items()
    }


def _shortfall(entries: Sequence[Entry]) -> tuple:
    """Dev loss decides only where it is on new voices; elsewhere the plainest settings do."""
    is_heard = any(chooses_on_heard_voices(entry.result["data"]) for entry in entries)
    settings = sum(len(entry.label.settings) for entry in entries)
    loss = fmean(dev_loss(entry.runs) for entry in entries)
    return is_heard, settings * is_heard, loss, [entry.row.id for entry in entries]
