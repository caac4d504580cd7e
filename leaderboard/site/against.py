"""Readings as one plot: a metric against a key's values, or against what a system costs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ... import UserError
from ..comparison.curves import ordered
from ..comparison.estimates import Interval
from ..comparison.ranking import Scored
from ..comparison.readings import Reading
from ..comparison.rivals import alternatives, dev_choices
from ..comparison.rows import grouped
from . import axes, captions, wording
from .captions import Spread
from .renaming import Renaming
from .shapes import PAPER_TYPE_PT, Plot, Series

_DIGIT_EMS, _OUTSIDE_EMS = 0.64, 5


class _Axis(NamedTuple):
    label: str
    places: Mapping[Reading, float]
    numbers: Mapping[Reading, float | None]
    ticks: list[tuple[float, str]]
    kind: dict[str, Any]
    """Fields of the `Plot`."""
    cautions: Sequence[str] = ()


def against(
    readings: Sequence[Reading], x: str, spread: Spread, width_pt: float, rename: Renaming
) -> tuple[Plot, list[dict[str, Any]]]:
    """And a record of each point."""
    if len(metrics := sorted({each.place.metric for each in readings})) > 1:
        raise UserError(
            f"These tasks are ranked by {wording.listed(metrics)}, which cannot share an axis. "
            "Choose one with --metric, or a task with --only task=NAME."
        )
    characters = int(0.85 * (width_pt / PAPER_TYPE_PT - _OUTSIDE_EMS) / _DIGIT_EMS)
    is_cost = x in axes.COSTS
    axis = (
        _cost_axis(readings, x, rename) if is_cost else _key_axis(readings, x, characters, rename)
    )
    drawn = [each for each in readings if each in axis.places]
    by_label = grouped(drawn, _labeller(drawn, rename))

    def order(label: str) -> tuple:
        """Single points go from the best. Lines go by name, and so keep their look across plots."""
        first = by_label[label][0]
        shortfall = -first.value if first.higher_is_better else first.value
        return -len(by_label[label]), shortfall * is_cost, label

    by_label = {label: by_label[label] for label in sorted(by_label, key=order)}
    key = None if is_cost else x
    groups = alternatives(drawn, key)
    chosen = dev_choices(groups)
    series = [
        Series(
            label,
            None,
            sorted(axes.point(axis.places[r], r.value, _ends(r, spread), metrics[0]) for r in own),
            next((axis.places[each] for each in own if each in chosen), None),
        )
        for label, own in by_label.items()
    ]
    heading = rename(wording.heading(metrics[0]))
    title = captions.title(heading, drawn, f"against {rename(x)}", rename)
    sentences = [captions.spread_sentence(drawn, spread, is_drawn=True)]
    sentences += captions.choice_sentences(groups, key and rename(key), "A ring")
    sentences += [*captions.cautions(drawn, rename), *axis.cautions]
    if lacking := len({each.stop.row for each in readings}) - len({r.stop.row for r in drawn}):
        sentences.append(f"Left out for want of a count: {wording.counted(lacking, 'row')}.")
    plot = Plot(x, title, " ".join(sentences), axis.label, heading, axis.ticks, series, **axis.kind)
    return plot, [
        captions.record(each) | {"x": axis.numbers[each], "dev_choice": each in chosen}
        for own in by_label.values()
        for each in sorted(own, key=axis.places.__getitem__)
    ]


def _labeller(readings: Sequence[Reading], rename: Renaming) -> Callable[[Reading], str]:
    """By what tells a line from the others."""
    names, tasks = captions.system_names(readings), captions.task_names(readings)
    parts = [names.__getitem__, lambda r: tasks[r.place.task], lambda r: r.place.split]
    varying = [part for part in parts if len(set(map(part, readings))) > 1]
    return lambda reading: wording.printable(rename.joined(part(reading) for part in varying))


def _ends(reading: Reading, spread: Spread) -> Interval:
    value, deviation = reading.value, reading.deviation or 0
    return reading.interval if spread == "interval" else (value - deviation, value + deviation)


def _cost_axis(readings: Sequence[Reading], name: str, rename: Renaming) -> _Axis:
    cost = axes.COSTS[name]
    scored = {r: r.scored or Scored(r.stop.row, next(iter(r.stop.row.scored))) for r in readings}
    counts = {each: count for each in readings if (count := cost.of(scored[each])) is not None}
    if not counts:
        raise UserError(f"None of these runs recorded its {name}. Plot against another key.")
    place, ticks = axes.log_axis(list(counts.values()), cost.marks)
    places = {each: place(count) for each, count in counts.items()}
    label, cautions = (
        f"{rename(cost.label)} (log scale)",
        cost.cautions([scored[r] for r in counts]),
    )
    return _Axis(label, places, counts, ticks, {"joined": False}, cautions)


def _key_axis(readings: Sequence[Reading], key: str, characters: int, rename: Renaming) -> _Axis:
    """Values with an order are joined. A few others stand to their right; more make all names."""
    values = captions.in_order(readings)
    numbers, *others = ordered(values) or [{}]
    words = {value: rename(captions.shown(value)) for value in values if value not in numbers}
    taken = sum(len(word) + 2 for word in words.values())
    if others or not numbers or taken > 0.6 * characters:
        ticks = [
            (float(n), wording.printable(rename(captions.shown(v)))) for n, v in enumerate(values)
        ]
        places = {each: values.index(each.stop.value) for each in readings}
        kind = {"joined": False, "has_names": True}
        return _Axis(wording.printable(rename(key)), places, dict.fromkeys(readings), ticks, kind)
    place, ticks = axes.tried_axis(list(numbers.values()), characters - taken)
    at = {value: place(number) for value, number in numbers.items()}
    end = max(at.values())
    step = (end - min(at.values())) / (characters - taken)
    end += step * len(ticks[-1][1]) / 2
    for value, word in words.items():
        at[value], end = end + step * (len(word) / 2 + 2), end + step * (len(word) + 2)
        ticks.append((at[value], wording.printable(word)))
    first, *_, last = numbers
    named = f": {first} to {last}" * any(c.isalpha() and c not in "eE" for c in first)
    return _Axis(
        wording.printable(rename(key) + named) + " (log scale)" * (place is not float),
        {each: at[each.stop.value] for each in readings},
        {each: numbers.get(each.stop.value) for each in readings},
        ticks,
        {"joined": True, "has_bands": True, "apart": [at[value] for value in words]},
    )
