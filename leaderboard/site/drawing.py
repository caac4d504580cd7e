"""Charts as files, drawn by matplotlib: SVG for the site, and PDF, SVG or PNG for a paper."""

import html
import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import matplotlib.style

from ..typesetting.spelling import Spelling
from .canvas import THEME, Canvas, can_print
from .drawn_plots import draw_plot
from .drawn_rows import draw_forest, draw_heat_map
from .shapes import PAPER_TYPE_PT, Chart, Forest, HeatMap, Plot
from .wording import printable

_PAGE_TYPE_PT, _PAGE_PLOT_PT = 9.5, (295, 200)
_PNG_DPI = 300
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "lidbench",
    "pdf.fonttype": 42,  # TrueType, as publishers refuse Type 3
    "text.parse_math": False,
    "text.hinting": "none",
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans"],
    "text.color": THEME["ink"],
    "axes.edgecolor": THEME["faint"],
    "grid.color": THEME["rule"],
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    **{f"axes.spines.{side}": False for side in ("top", "right", "left")},
    **{f"{axis}tick.major.size": 0 for axis in "xy"},
    **{f"{axis}tick.major.pad": 5 for axis in "xy"},
}
# So that the same runs give the same bytes.
_NO_METADATA: dict[str, Any] = {
    "svg": dict.fromkeys(("Creator", "Date", "Format", "Type")),
    "pdf": {"CreationDate": None},
    "png": None,
}


def draw(chart: Chart) -> str:
    """An SVG file that stands alone, in the light theme."""
    with _canvas(_PAGE_TYPE_PT, THEME["muted"]) as canvas, warnings.catch_warnings():
        # The viewer supplies the fonts, so a glyph that matplotlib lacks is no fault.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        if isinstance(chart, Plot):
            draw_plot(canvas, chart, *_PAGE_PLOT_PT)
        elif isinstance(chart, HeatMap):
            draw_heat_map(canvas, chart)
        elif isinstance(chart, Forest):
            draw_forest(canvas, chart)
        return _saved(canvas, "svg", is_transparent=True).decode()


def spelling(chart: Plot) -> Spelling:
    names = [*(series.label for series in chart.series), *(name for _, name in chart.ticks)]
    return Spelling([*names, chart.x_label, chart.y_label], can_print)


def for_paper(chart: Plot, kind: str, width_pt: float) -> bytes:
    """At its final size, with only the letters that its font has."""
    spell = spelling(chart)
    chart = replace(
        chart,
        x_label=spell(chart.x_label),
        y_label=spell(chart.y_label),
        ticks=[(x, spell(name)) for x, name in chart.ticks],
        series=[series._replace(label=spell(series.label)) for series in chart.series],
    )
    with _canvas(PAPER_TYPE_PT, THEME["ink"]) as canvas:
        draw_plot(canvas, chart, width_pt, 110 + width_pt / 6)
        return _saved(canvas, kind, is_transparent=False)


def themed(svg: str) -> str:
    """The same drawing for use inside the page, following its colours."""
    svg = re.sub(r"<style.*?</style>", "", svg[svg.index("<svg") :], flags=re.DOTALL)
    svg = re.sub(r'<g id="\w+"', "<g", re.sub(r">\s+<", "><", svg))
    variables = {colour: f"var(--{name})" for name, colour in THEME.items()}
    return re.sub(r"(?<=: )#[0-9a-f]{6}", lambda colour: variables.get(colour[0], colour[0]), svg)


@contextmanager
def _canvas(size_pt: float, label_colour: str) -> Iterator[Canvas]:
    labels = dict.fromkeys((f"{of}.labelcolor" for of in ("axes", "xtick", "ytick")), label_colour)
    with matplotlib.style.context(["default", {**_STYLE, **labels, "font.size": size_pt}]):
        yield Canvas(size_pt)


def _saved(canvas: Canvas, kind: str, is_transparent: bool) -> bytes:
    def with_tip(group: re.Match[str]) -> str:
        return f"{group[0]}<title>{html.escape(canvas.tips[group[1]])}</title>"

    file, metadata = io.BytesIO(), _NO_METADATA[kind]
    canvas.figure.savefig(
        file, format=kind, dpi=_PNG_DPI, transparent=is_transparent, metadata=metadata
    )
    if kind != "svg":
        return file.getvalue()
    return printable(re.sub(r'<g id="(series_\d+)">', with_tip, file.getvalue().decode())).encode()
