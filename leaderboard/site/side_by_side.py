"""Readings as one table: systems, or a key's values, by tasks, splits and metrics."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ...tasks.metrics.statistics import ALPHA
from ..comparison.readings import Place, Reading
from ..comparison.rivals import alternatives, best, dev_choices
from ..comparison.rows import grouped
from ..typesetting.tables import Cell, Heading, Table
from . import captions, marks, wording
from .captions import Spread
from .renaming import Renaming

_OF_THE_CHOICE = ("at_edge", "second_choice")
_DEV_CHOICE = "•"


class _Column(NamedTuple):
    place: Place
    system: str
    """Empty where systems are the rows."""


@dataclass(frozen=True)
class SideBySide:
    readings: Sequence[Reading]
    rename: Renaming
    key: str | None = None
    spread: Spread = "seeds"

    def table(self, label: str) -> Table:
        legend = marks.legend(list(self._flags.values()))
        body = [self._row(name, own, legend) for name, own in self._rows.items()]
        foot = [
            [
                Cell(self.rename(name)),
                *(Cell(self._baseline(name, column)) for column in self._columns),
            ]
            for name in self._baselines
        ]
        place = self.readings[0].place
        caption = [captions.spread_sentence(self.readings, self.spread, is_drawn=False)]
        if self._best:
            caption.append(
                "Bold marks a column's best and those not shown to be worse (paired test, "
                f"Holm's correction, p < {ALPHA:g})."
            )
        if lower := dict.fromkeys(r.place.metric for r in self.readings if not r.higher_is_better):
            which = wording.listed([wording.metric(name).label for name in lower])
            caption.append(f"Lower is better{f' for {which}' * self._varies('metric')}.")
        what = "Scores" if self._varies("metric") else wording.heading(place.metric)
        key = self.rename(self.key or "")
        notes = [
            *self._untested(),
            *captions.choice_sentences(self._alternatives, key, _DEV_CHOICE),
            *captions.cautions(self.readings, self.rename),
            *legend.lines,
        ]
        return Table(
            captions.title(what, self.readings, f"by {key}" * bool(key), self.rename),
            " ".join(filter(None, caption)),
            label,
            [Heading(key or self.rename("System")), *self._headings.values()],
            body,
            foot,
            notes,
        )

    def records(self) -> list[dict[str, Any]]:
        """One for each cell, row by row."""
        return [
            {"row": self.rename(name), "column": str(self._headings[column])}
            | captions.record(own[column])
            | {"best": own[column] in self._best, "dev_choice": own[column] in self._dev_choices}
            | self._flags[own[column]]
            for name, own in self._rows.items()
            for column in self._columns
            if column in own
        ]

    def csv_rows(self) -> list[dict[str, Any]]:
        fields = ("value", "sd", "low", "high", "seeds", "best", "dev_choice")
        blank = {
            f"{heading}.{field}": None for heading in self._headings.values() for field in fields
        }
        return [
            {self.rename(self.key or "") or "name": name}
            | blank
            | {f"{cell['column']}.{field}": cell[field] for cell in cells for field in fields}
            for name, cells in grouped(self.records(), lambda cell: cell["row"]).items()
        ]

    @cached_property
    def _places(self) -> list[Place]:
        return list(dict.fromkeys(each.place for each in self.readings))

    def _varies(self, field: str) -> bool:
        return len({getattr(place, field) for place in self._places}) > 1

    @cached_property
    def _columns(self) -> dict[_Column, list[Reading]]:
        names = captions.system_names(self.readings)
        found = grouped(self.readings, lambda r: _Column(r.place, names[r] * bool(self.key)))
        tasks = list(dict.fromkeys(place.task for place in self._places))
        sizes = Counter(column.system for column, own in found.items() for _ in own)
        order = sorted(found, key=lambda c: (tasks.index(c.place.task), -sizes[c.system], c.system))
        return {column: found[column] for column in order}

    @cached_property
    def _rows(self) -> dict[str, dict[_Column, Reading]]:
        """A key's values in their order, or systems from the best in the first column."""
        names, rows = captions.system_names(self.readings, are_rows=True), {}
        for column, own in self._columns.items():
            for each in sorted(own, key=lambda r: -r.value if r.higher_is_better else r.value):
                rows.setdefault(each.stop.value if self.key else names[each], {})[column] = each
        return (
            {captions.shown(v): rows[v] for v in captions.in_order(self.readings)}
            if self.key
            else rows
        )

    @cached_property
    def _best(self) -> set[Reading]:
        return {each for own in self._columns.values() for each in best(own)}

    @cached_property
    def _alternatives(self) -> list[list[Reading]]:
        return alternatives(self.readings, self.key)

    @cached_property
    def _dev_choices(self) -> set[Reading]:
        return dev_choices(self._alternatives)

    @cached_property
    def _headings(self) -> dict[_Column, Heading]:
        """The last thing that varies heads a column, and the others its group."""
        tasks = captions.task_names(self.readings)
        levels = {
            column: [tasks[place.task], column.system, place.split, wording.heading(place.metric)]
            for column in self._columns
            for place in [column.place]
        }
        varying = [n for n in range(4) if len({own[n] for own in levels.values()}) > 1] or [2]
        headings = {
            column: Heading(
                self.rename(own[varying[-1]]), self.rename.joined(own[n] for n in varying[:-1])
            )
            for column, own in levels.items()
        }
        alike = grouped(headings, headings.get)  # as two training sets' versions of a split are
        return {
            column: own._replace(text=f"{own.text} (clip set {column.place.grouping[:6]})")
            if alike[own][1:]
            else own
            for column, own in headings.items()
        }

    @cached_property
    def _flags(self) -> dict[Reading, dict[str, bool]]:
        """Dev has none of its own, and takes those that its system has on every test split."""
        flags = {each: _flags_of(each, self.key) for each in self.readings}
        for own in grouped(self.readings, lambda each: (each.stop.row, each.stop.value)).values():
            if on_test := [flags[each] for each in own if each.ranking]:
                shared = {field: all(found[field] for found in on_test) for field in on_test[0]}
                flags |= {each: shared for each in own if not each.ranking}
        return flags

    def _row(self, name: str, own: Mapping[_Column, Reading], legend: marks.Legend) -> list[Cell]:
        """A mark that all of its cells have follows its name."""
        fields = [mark.field for mark in marks.MARKS]
        shared = {field: all(self._flags[each][field] for each in own.values()) for field in fields}
        is_chosen = self._dev_choices.issuperset(own.values())

        def cell(reading: Reading | None) -> Cell:
            if not reading:
                return Cell("–")
            metric, rest = reading.place.metric, self._flags[reading]
            spread = ""
            if self.spread == "interval" and reading.interval:
                spread = f"({wording.span(reading.interval, metric)})"
            elif self.spread == "seeds" and reading.deviation is not None:
                spread = f"± {wording.number(reading.deviation, metric)}"
            symbols = legend.symbols({field: rest[field] > shared[field] for field in fields})
            if reading in self._dev_choices and not is_chosen:
                symbols += _DEV_CHOICE
            return Cell(
                wording.number(reading.value, metric), reading in self._best, spread, symbols
            )

        after_name = legend.symbols(shared) + _DEV_CHOICE * is_chosen
        return [Cell(self.rename(name), marks=after_name), *map(cell, map(own.get, self._columns))]

    @cached_property
    def _baselines(self) -> dict[str, dict[Place, float]]:
        found: dict[str, dict[Place, float]] = {}
        for each in self.readings:
            if each.ranking and each.ranking.metric == each.place.metric and not self.key:
                for name, value in each.ranking.baselines.items():
                    found.setdefault(name, {})[each.place] = value
        return found

    def _baseline(self, name: str, column: _Column) -> str:
        return wording.number(self._baselines[name].get(column.place), column.place.metric)

    def _untested(self) -> Iterator[str]:
        def why(reading: Reading) -> str:
            if not reading.ranking:
                return "on {}, which is never ranked"
            if too_few := reading.ranking.summary["too_few"]:
                return f"on {{}}, with only {too_few}"
            return f"for {wording.metric(reading.place.metric).label}, which has no test"

        plain = [own[0] for own in self._columns.values() if own[1:] and self._best.isdisjoint(own)]
        for reason, own in grouped(plain, why).items():
            splits = captions.split_names(own, self.readings, self.rename)
            yield f"No best is marked {reason.replace('{}', splits)}."


def _flags_of(reading: Reading, key: str | None) -> dict[str, bool]:
    found = marks.flags(reading.scored) if reading.scored else {}
    is_trial = key in reading.stop.row.chosen
    return {
        mark.field: bool(found.get(mark.field)) and not (is_trial and mark.field in _OF_THE_CHOICE)
        for mark in marks.MARKS
    }
