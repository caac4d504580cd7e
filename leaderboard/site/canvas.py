"""A figure measured in points: its colours, its type and what stands under its axes."""

from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any
from unicodedata import bidirectional

import matplotlib
from matplotlib.figure import Figure
from matplotlib.font_manager import get_font
from matplotlib.ft2font import FT2Font, LoadFlags
from matplotlib.lines import Line2D

from ..typesetting.wrapping import shortened, wrapped

# The values of the page's light theme, by the CSS variable that replaces each on the page.
# The series are Okabe and Ito's colour-blind safe ones, and each also has its own marker.
THEME = {
    "ink": "#1b1f24",
    "muted": "#5b6470",
    "rule": "#e2e5e9",
    "paper": "#fffffe",
    "accent": "#0b63ad",
    "faint": "#b6bcc4",
    "series-0": "#6b7280",
    "series-1": "#0072b2",
    "series-2": "#d55e00",
    "series-3": "#009e73",
    "series-4": "#cc79a7",
    "series-5": "#e69f00",
    "series-6": "#56b4e9",
}
EDGE_PT = 3
_INCH_PT, _LEADING = 72, 1.25
_SAMPLE_EMS, _SAMPLE_GAP_EMS, _MISSING_GLYPH_EMS = 2.0, 0.6, 1.2
_LEGEND_LINES = 44

Entry = tuple[str, dict[str, Any] | None]
"""Of a legend: a name, and the keywords of its `Line2D` if it has one."""


class Canvas:
    def __init__(self, size_pt: float) -> None:
        self.size_pt, self.line_pt = size_pt, _LEADING * size_pt
        self.figure = Figure()
        self.axes = self.figure.add_subplot()
        self.tips: dict[str, str] = {}
        """What pointing at an artist shows in an SVG, by the artist's id."""

    def width_of(self, text: str) -> float:
        return self.size_pt * sum(map(_ems, text))

    def wrapped(self, text: str, width_pt: float) -> list[str]:
        """Its own line breaks are kept."""
        return [line for own in text.split("\n") for line in wrapped(own, width_pt, self.width_of)]

    def labels(self, names: Iterable[str], width_pt: float, max_lines: int) -> list[list[str]]:
        """The lines of each. Those of different names differ."""
        names = list(names)
        short = shortened(names, width_pt, max_lines, self.width_of)
        return [self.wrapped(short[name], width_pt) for name in names]

    def finish(
        self, width_pt: float, height_pt: float, legend: Sequence[Entry] = (), note: str = ""
    ) -> None:
        """Give the axes and their labels this room, and add that of the legend and note below."""
        room_pt, sample_pt = width_pt - 2 * EDGE_PT, (_SAMPLE_EMS + _SAMPLE_GAP_EMS) * self.size_pt
        names = [name for name, _ in legend]
        max_lines = min(4, max(2, _LEGEND_LINES // max(len(names), 1)))
        labels = self.labels(names, room_pt - sample_pt, max_lines)
        column_pt = sample_pt + max(map(self.width_of, names), default=0) + self.size_pt
        columns = max(1, min(len(legend), int((room_pt + self.size_pt) / column_pt)))
        left_pt = max(EDGE_PT, (width_pt - columns * column_pt + self.size_pt) / 2)
        depths = range(0, len(legend), columns)
        notes = self.wrapped(note, room_pt) if note else []
        count = sum(len(labels[first]) for first in depths) + len(notes)
        below_pt = y = count * self.line_pt + EDGE_PT * bool(count)
        for first in depths:
            for column, (_, look) in enumerate(legend[first : first + columns]):
                x = left_pt + column * column_pt
                self._sample(x, y, look)
                self._write(x + sample_pt, y, labels[first + column], "ink")
            y -= len(labels[first]) * self.line_pt
        self._write(EDGE_PT, y, notes, "muted")
        total_pt = height_pt + below_pt
        self.figure.set_size_inches(width_pt / _INCH_PT, total_pt / _INCH_PT)
        rect = 0, below_pt / total_pt, 1, height_pt / total_pt
        self.figure.set_layout_engine("constrained", rect=rect)

    def _sample(self, x: float, top: float, look: dict[str, Any] | None) -> None:
        xs = [(x + share * _SAMPLE_EMS * self.size_pt) / _INCH_PT for share in (0, 0.5, 1)]
        ys = [(top - self.line_pt / 2) / _INCH_PT] * 3
        if look:
            inches = self.figure.dpi_scale_trans
            self.figure.add_artist(Line2D(xs, ys, markevery=[1], transform=inches, **look))

    def _write(self, x: float, top: float, lines: Sequence[str], colour: str) -> None:
        for number, line in enumerate(lines):
            at = x / _INCH_PT, (top - (number + 0.75) * self.line_pt) / _INCH_PT
            self.figure.text(*at, line, color=THEME[colour], transform=self.figure.dpi_scale_trans)


def can_print(character: str) -> bool:
    """Not every matplotlib joins and orders the scripts that run from right to left."""
    is_ordered = bidirectional(character) not in ("R", "AL", "AN")
    return is_ordered and bool(_font().get_char_index(ord(character)))


def _font() -> FT2Font:
    """The one that comes with matplotlib, so that a figure is the same on every machine."""
    return get_font(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))


@cache
def _ems(character: str) -> float:
    font = _font()
    if not font.get_char_index(ord(character)):
        return _MISSING_GLYPH_EMS
    font.set_size(100, _INCH_PT)
    return font.load_char(ord(character), LoadFlags.NO_HINTING).linearHoriAdvance / 2**16 / 100
