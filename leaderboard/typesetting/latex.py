"""Tables as floats for `\\input` into a document of one column or two."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from .layout import GAP_PT, LEADING, Lines, Part, Row, laid_out
from .spelling import Spelling
from .tables import Cell, Heading, Table
from .tex_text import can_print, ems, escaped, prose
from .widths import COLUMN_PT, PAGE_PT
from .wrapping import shortened, wrapped

_PAGE_HEIGHT_PT = 535
"""The text of `article` is the lowest of the usual styles."""
_CAPTION_PT, _CAPTION_SKIPS_PT, _NOTE_PT, _MAX_NOTE_LINES = 12, 24, 8, 30
_WIDEST_COLUMN_PT = 260
# LaTeX gives up if about 20 floats follow each other with no page between.
_WAITING_FLOATS = 12


class _Block(NamedTuple):
    lines: list[str]
    height_pt: float


def spelling(tables: Sequence[Table]) -> Spelling:
    return Spelling((text for table in tables for text in table.texts()), can_print)


def latex(tables: Sequence[Table], width_pt: float | None = None) -> str:
    """Without a width, a table takes a column if that holds it whole, and else a page."""
    spell, floats = spelling(tables), []
    lines = [r"% Needs \usepackage{booktabs}."]
    lines += [_comment(f"{new} stands for {word}") for word, new in spell.changes.items()]
    for table in tables:
        if table.headings:
            floats += _floats(
                _spelt(table, spell), [width_pt] if width_pt else [COLUMN_PT, PAGE_PT]
            )
        else:
            lines.append(_comment(" ".join([table.whole_caption, *table.notes])))
    for number, own in enumerate(floats):
        lines.append("")
        if number > 0 and number % _WAITING_FLOATS == 0:
            lines.append(r"\clearpage")
        lines += own
    return "\n".join(lines) + "\n"


def _comment(text: str) -> str:
    return f"% {escaped(text)}"


def _spelt(table: Table, spell: Spelling) -> Table:
    def rows(own: Sequence[Sequence[Cell]]) -> list[list[Cell]]:
        return [[c._replace(text=spell(c.text), marks=spell(c.marks)) for c in row] for row in own]

    return replace(
        table,
        title=spell(table.title),
        caption=spell(table.caption),
        headings=[Heading(*map(spell, heading)) for heading in table.headings],
        body=rows(table.body),
        foot=rows(table.foot),
        notes=list(map(spell, table.notes)),
    )


def _floats(table: Table, widths_pt: Sequence[float]) -> Iterator[list[str]]:
    layout = laid_out(table, widths_pt)
    caption_pt = _height_pt(f"Table 99: {table.whole_caption}", layout.width_pt, _CAPTION_PT)
    room_pt = _PAGE_HEIGHT_PT - caption_pt - _CAPTION_SKIPS_PT
    notes = list(_notes(table.notes, layout.width_pt))
    # Short notes stay under the last rows, and get no float of their own.
    notes_pt = min(sum(note.height_pt for note in notes), room_pt / 4)
    parts = [
        _Block([*_tabular(part, table.name_column), r"\par\medskip"], part.height_pt)
        for part in layout.parts(room_pt - notes_pt)
    ]
    name = "table*" if layout.width_pt > _WIDEST_COLUMN_PT else "table"
    for number, blocks in enumerate(_packed([*parts, *notes], room_pt)):
        caption = rf"\caption{{{prose(table.whole_caption)}}}\label{{{table.label}}}"
        continued = rf"\caption{{Table~\ref{{{table.label}}}, continued.}}"
        yield [
            rf"\begin{{{name}}}[tp]",
            continued if number else caption,
            rf"\smallskip\centering{_size(layout.size_pt)}",
            rf"\setlength{{\tabcolsep}}{{{GAP_PT / 2:g}pt}}\renewcommand{{\arraystretch}}{{1}}",
            *(line for block in blocks for line in block.lines),
            rf"\end{{{name}}}",
        ]


def _size(size_pt: int) -> str:
    return rf"\fontsize{{{size_pt}}}{{{LEADING * size_pt:g}}}\selectfont"


def _height_pt(text: str, width_pt: float, size_pt: int) -> float:
    return len(wrapped(text, width_pt / size_pt, ems)) * LEADING * size_pt


def _notes(notes: Sequence[str], width_pt: float) -> Iterator[_Block]:
    """In paragraphs, each of which fits in a float."""
    short, paragraphs = shortened(notes, width_pt / _NOTE_PT, _MAX_NOTE_LINES, ems), []
    lines = 0
    for note in short.values():
        own = len(wrapped(note, width_pt / _NOTE_PT, ems))
        if paragraphs and lines + own <= _MAX_NOTE_LINES:
            paragraphs[-1], lines = f"{paragraphs[-1]} {note}", lines + own
        else:
            paragraphs, lines = [*paragraphs, note], own
    for text in paragraphs:
        line = rf"{{\raggedright{_size(_NOTE_PT)} {prose(text)}\par}}"
        yield _Block([line], _height_pt(text, width_pt, _NOTE_PT))


def _packed(blocks: Sequence[_Block], height_pt: float) -> list[list[_Block]]:
    floats: list[list[_Block]] = [[]]
    for block in blocks:
        if floats[-1] and sum(own.height_pt for own in [*floats[-1], block]) > height_pt:
            floats.append([])
        floats[-1].append(block)
    return floats


def _tabular(part: Part, name_column: int) -> Iterator[str]:
    aligned = ["lr"[number > name_column] for number in part.columns]
    yield rf"\begin{{tabular}}{{@{{}}{''.join(aligned)}@{{}}}}"
    yield r"\toprule"
    if any(lines for _, lines in part.groups):
        yield from _group_lines(part)
    yield _line(
        [_stacked(own, "b", side) for own, side in zip(part.headings, aligned, strict=True)]
    )
    spreads = {
        n: max((r.cells[n].spread for r in part.rows), key=len, default="") for n in part.columns
    }
    for number, row in enumerate(part.rows):
        if number == 0 or row.is_foot != part.rows[number - 1].is_foot:
            yield r"\midrule"
        yield _line(
            [
                _name(row, n) if n == name_column else _number(row.cells[n], spreads[n])
                for n in part.columns
            ]
        )
    yield r"\bottomrule"
    yield r"\end{tabular}"


def _group_lines(part: Part) -> Iterator[str]:
    cells, rules, start = [], "", 1
    for count, lines in part.groups:
        end = start + count - 1
        is_last = end == len(part.columns)
        side = "@{}" * (start == 1) + "c" + "@{}" * is_last
        cells.append(rf"\multicolumn{{{count}}}{{{side}}}{{{_stacked(lines, 'b', 'c')}}}")
        rules += rf"\cmidrule({'l' if is_last else 'lr'}){{{start}-{end}}}" * bool(lines)
        start = end + 1
    yield from (_line(cells), rules)


def _line(cells: Sequence[str]) -> str:
    # A rule would take a bracket that opens the next line as its own argument.
    return "{}" * cells[0].startswith("(") + " & ".join(cells) + r" \\"


def _stacked(lines: Lines, anchor: str, side: str, indent: str = "", ending: str = "") -> str:
    text = rf"\\{indent}".join(map(escaped, lines)) + ending
    return (
        rf"\begin{{tabular}}[{anchor}]{{@{{}}{side}@{{}}}}{text}\end{{tabular}}"
        if lines[1:]
        else text
    )


def _name(row: Row, column: int) -> str:
    return _stacked(row.name, "t", "l", r"\quad ", _raised(row.cells[column].marks))


def _number(cell: Cell, widest_spread: str) -> str:
    """Marks go first and a missing spread leaves its room, so that the digits line up."""
    text = rf"\textbf{{{escaped(cell.text)}}}" if cell.is_bold else escaped(cell.text)
    spread = rf"\,{{\scriptsize {escaped((cell.spread or widest_spread).replace('± ', '±'))}}}"
    spread = spread if cell.spread else rf"\hphantom{{{spread}}}" * bool(widest_spread)
    return _raised(cell.marks) + text + spread


def _raised(marks: str) -> str:
    return rf"\textsuperscript{{{escaped(marks)}}}" if marks else ""
