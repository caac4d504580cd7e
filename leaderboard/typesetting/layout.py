"""Where a table's names are wrapped, and its columns and rows split, so that it fits in LaTeX."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, groupby
from typing import NamedTuple

from .tables import Cell, Table
from .tex_text import BOLD_WIDENING, ems
from .wrapping import shortened, wrapped

GAP_PT, INDENT_EMS, LEADING = 8, 1, 1.2
_SPREAD_PT = 8
"""The most that `\\scriptsize` comes to."""
_RULES_PT = 30
"""Around a heading, a body and a foot, and up to the next part."""
_NAME_SHARES = (0.25, 0.35, 0.45, 0.6)
_HEADING_EMS, _GROUP_EMS, _MAX_LINES = 6.5, 9.0, 8

Lines = list[str]


class Row(NamedTuple):
    cells: Sequence[Cell]
    name: Lines
    is_foot: bool


class Part(NamedTuple):
    """One `tabular`."""

    columns: list[int]
    headings: list[Lines]
    groups: list[tuple[int, Lines]]
    """The number of columns under each."""
    rows: list[Row]
    size_pt: int

    @property
    def height_pt(self) -> float:
        lines = max(map(len, self.headings)) + max(len(lines) for _, lines in self.groups)
        return _RULES_PT + LEADING * self.size_pt * (lines + sum(len(r.name) for r in self.rows))


@dataclass(frozen=True)
class Layout:
    table: Table
    width_pt: float
    size_pt: int
    wraps_headings: bool
    name_share: float = _NAME_SHARES[0]
    """Of the width, which names keep however many columns wait."""

    @property
    def is_whole(self) -> bool:
        """Whether all columns stand side by side, and no name is wrapped."""
        return self._span(self._numbers) + self._names_width <= self._room

    def parts(self, height_pt: float = math.inf) -> Iterator[Part]:
        """None is higher than this, unless it has one row. Those of some rows stand together."""
        panels = list(self._panels())
        room = self._room - max(map(self._span, panels)) - INDENT_EMS
        cells = [row[self.table.name_column] for row in self.table.rows]
        room -= max((ems(cell.marks) for cell in cells), default=0)
        room = math.inf if self.is_whole else room
        names = shortened((cell.text for cell in cells), room, _MAX_LINES, ems)
        rows = [
            Row(row, wrapped(names[cell.text], room, ems), number >= len(self.table.body))
            for number, (row, cell) in enumerate(zip(self.table.rows, cells, strict=True))
        ]
        heads = list(map(self._head, panels))
        spare_pt = height_pt - max(head.height_pt for head in heads)
        for some in _even_chunks(rows, max(1, spare_pt / LEADING / self.size_pt)):
            yield from (head._replace(rows=some) for head in heads)

    @property
    def _numbers(self) -> range:
        return range(self.table.name_column + 1, len(self.table.headings))

    @property
    def _gap(self) -> float:
        """Like all widths below, in ems."""
        return GAP_PT / self.size_pt

    @property
    def _room(self) -> float:
        before = self._widths[: self.table.name_column]
        return self.width_pt / self.size_pt - sum(width + self._gap for width in before)

    @property
    def _names_width(self) -> float:
        return self._widths[self.table.name_column]

    @cached_property
    def _widths(self) -> list[float]:
        widths = []
        for number, heading in enumerate(self.table.headings):
            cells = [row[number] for row in self.table.rows]
            text = max((ems(c.marks + c.text) * BOLD_WIDENING**c.is_bold for c in cells), default=0)
            spread = max((ems(c.spread) for c in cells if c.spread), default=0)
            body = text + spread * _SPREAD_PT / self.size_pt
            most = max(body, _HEADING_EMS) if self.wraps_headings else math.inf
            widths.append(max(body, *map(ems, wrapped(self._short[heading.text], most, ems))))
        return widths

    @cached_property
    def _short(self) -> dict[str, str]:
        """The texts of headings and groups."""
        groups, texts = ([h[part] for h in self.table.headings] for part in (1, 0))
        short = shortened(groups, _GROUP_EMS, _MAX_LINES, ems)
        return short | shortened(texts, _HEADING_EMS, _MAX_LINES, ems)

    def _groups(self, columns: Sequence[int]) -> Iterator[tuple[str, list[int], float]]:
        """Each group's text, columns and width."""
        for group, alike in groupby(columns, lambda number: self.table.headings[number].group):
            own, text = list(alike), self._short[group]
            least = min(ems(text), _GROUP_EMS if self.wraps_headings else math.inf)
            yield text, own, max(least, sum(self._widths[n] + self._gap for n in own) - self._gap)

    def _span(self, columns: Sequence[int]) -> float:
        return sum(width + self._gap for *_, width in self._groups(columns))

    def _panels(self) -> Iterator[list[int]]:
        """The columns that stand side by side. A group is parted only if it cannot stand alone."""
        names = min(self._names_width + INDENT_EMS, self.name_share * self.width_pt / self.size_pt)
        room, panel = math.inf if self.is_whole else self._room - names, []
        for _, group, _ in self._groups(self._numbers):
            for unit in [group] if self._span(group) <= room else [[number] for number in group]:
                if panel and self._span(panel + unit) > room:
                    yield panel
                    panel = []
                panel = panel + unit
        yield panel

    def _head(self, panel: list[int]) -> Part:
        columns = [*range(self.table.name_column + 1), *panel]
        widths = {n: self._widths[n] for n in columns}
        if not self.is_whole:
            names = self.table.name_column
            widths[names] = min(widths[names], _HEADING_EMS)
        texts = {n: self._short[self.table.headings[n].text] for n in columns}
        headings = [wrapped(texts[n], widths[n], ems) for n in columns]
        groups = [
            (len(own), wrapped(text, width, ems) if text else [])
            for text, own, width in self._groups(columns)
        ]
        return Part(columns, headings, groups, [], self.size_pt)


def laid_out(table: Table, widths_pt: Sequence[float]) -> Layout:
    """In the first of these widths that holds it whole, in 9 pt type or else 8.

    Failing that in the last, where the names get the share that makes the table lowest.
    """

    def cost(layout: Layout) -> tuple[int, float]:
        parts = list(layout.parts())
        cut_names = sum("…" in "".join(row.name) for row in parts[0].rows)
        return cut_names, sum(part.height_pt for part in parts)

    layouts = [
        Layout(table, width_pt, *style)
        for width_pt in widths_pt
        for style in ((9, False), (8, False), (8, True))
    ]
    whole = next((layout for layout in layouts if layout.is_whole), None)
    return whole or min((replace(layouts[-1], name_share=s) for s in _NAME_SHARES), key=cost)


def _even_chunks(rows: list[Row], max_lines: float) -> list[list[Row]]:
    """As few as will do, so cut that the last is not left with a row or two."""

    def chunks(most: float) -> list[list[Row]]:
        found, lines = [[]], 0
        for row in rows:
            if found[-1] and lines + len(row.name) > most:
                found, lines = [*found, []], 0
            found[-1].append(row)
            lines += len(row.name)
        return found

    fewest = len(chunks(max_lines))
    least = sum(len(row.name) for row in rows) // fewest
    return next(own for most in count(least) if len(own := chunks(most)) <= fewest)
