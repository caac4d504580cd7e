"""A table as plain words, and as Markdown."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class Cell(NamedTuple):
    text: str
    is_bold: bool = False
    spread: str = ""
    """Follows a number in smaller type."""
    marks: str = ""
    """Symbols that the notes explain."""


class Heading(NamedTuple):
    text: str
    group: str = ""
    """Stands once above the neighbouring columns that share it."""

    def __str__(self) -> str:
        return ": ".join(filter(None, [self.group, self.text]))


@dataclass(frozen=True)
class Table:
    title: str
    caption: str = ""
    """Sentences that follow the title and say how to read the cells."""
    label: str = ""
    headings: Sequence[Heading] = ()
    body: Sequence[Sequence[Cell]] = ()
    foot: Sequence[Sequence[Cell]] = ()
    """Rows that are set apart, such as baselines."""
    notes: Sequence[str] = ()
    name_column: int = field(default=0, kw_only=True)
    """Numbers follow it. It and the columns before it are repeated where a table is split."""

    @property
    def rows(self) -> list[Sequence[Cell]]:
        return [*self.body, *self.foot]

    @property
    def whole_caption(self) -> str:
        stop = "." * (not self.title.endswith((".", "?", "!")))
        return f"{self.title}{stop} {self.caption}".strip()

    def texts(self) -> Iterator[str]:
        yield from (self.title, self.caption, *self.notes)
        yield from (text for heading in self.headings for text in heading)
        yield from (text for row in self.rows for cell in row for text in (cell.text, cell.marks))


def markdown(table: Table) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\`*_{}\[\]<>|&$~#]", r"\\\g<0>", " ".join(text.split()))

    def written(cell: Cell) -> str:
        text = f"**{escape(cell.text)}**" if cell.is_bold else escape(cell.text)
        return " ".join(filter(None, [text, cell.spread, escape(cell.marks)]))

    header = [escape(str(heading)) for heading in table.headings]
    rule = ["---:" if number > table.name_column else "---" for number in range(len(header))]
    rows = [header, rule, *(map(written, row) for row in table.rows)] if header else []
    grid = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    note = escape(" ".join([table.caption, *table.notes]))
    return "\n\n".join(filter(None, [f"## {escape(table.title)}", grid, note])) + "\n"
