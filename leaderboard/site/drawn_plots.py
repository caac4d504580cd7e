"""A `Plot` on a canvas: every series in a look of its own, and no label over another."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from .axes import MAX_STYLES
from .canvas import THEME, Canvas, Entry
from .shapes import Plot, Series

# With the filled and the hollow one of each, no two looks differ in colour alone.
_MARKERS = (*"XosD^vP", *"p*<>d", (4, 1, 0), (6, 1, 0))
_DASHES = ("-", "--", ":", "-.")
MAX_NAMED = len(_DASHES) * MAX_STYLES
_MAX_WHISKERS = 40
_VALUE_AXIS_EMS = 5
"""The room of the scores' ticks and label."""
_MAX_TICK_LINES = 4
_COLUMN_LINES = 44
"""Of type, in a figure that a page still holds."""


def draw_plot(canvas: Canvas, chart: Plot, width_pt: float, height_pt: float) -> None:
    """Named places that cannot stand side by side go down the figure, which grows to hold them."""
    looks = _looks(chart.series)
    places = [x for x, _ in chart.ticks] + [p.x for series in chart.series for p in series.points]
    span = (max(places) - min(places)) or 1
    margin = 0.5 if chart.has_names else span * 0.07
    ends = min(places) - margin, max(places) + margin
    room_pt = width_pt - _VALUE_AXIS_EMS * canvas.size_pt
    unit_pt = room_pt / (ends[1] - ends[0])
    ticks = (
        _abreast(canvas, chart, unit_pt) if chart.has_names else _thinned(canvas, chart, unit_pt)
    )
    axes, is_down = canvas.axes, ticks is None
    along, across = (axes.yaxis, axes.xaxis) if is_down else (axes.xaxis, axes.yaxis)
    if ticks is None:
        names = (name.replace("\n", " · ") for _, name in chart.ticks)
        spare_lines = max(1, _COLUMN_LINES / len(chart.ticks))
        labels = canvas.labels(names, 0.48 * width_pt, min(3, int(spare_lines)))
        ticks = {x: lines for (x, _), lines in zip(chart.ticks, labels, strict=True)}
        slot_pt = max(canvas.line_pt * (max(map(len, labels)) + 0.3), 4 * min(len(looks), 8))
        slot_pt = min(slot_pt, spare_lines * canvas.line_pt)
        height_pt = max(height_pt, 4 * canvas.line_pt + slot_pt * len(ticks))
        room_pt = 0.4 * width_pt
        axes.set_ylim(ends[1], ends[0])
    else:
        height_pt += canvas.line_pt * (max(map(len, ticks.values())) - 1)
        axes.set_xlim(*ends)
    legend = _draw_series(canvas, chart, looks, is_down)
    along.set_ticks(list(ticks), ["\n".join(lines) for lines in ticks.values()])
    side_pt = height_pt - 3 * canvas.line_pt
    along.set_label_text("\n".join(canvas.wrapped(chart.x_label, side_pt if is_down else room_pt)))
    across.set_label_text("\n".join(canvas.wrapped(chart.y_label, room_pt if is_down else side_pt)))
    axes.locator_params("x" if is_down else "y", nbins=5 if is_down else 6, steps=[1, 2, 5, 10])
    across.grid()
    canvas.finish(width_pt, height_pt, legend, chart.cut)


def _looks(series: Sequence[Series]) -> dict[int, int]:
    """By the series' number. A style's first series has it, and later ones keep its colour."""
    firsts = {own.style: number for number, own in reversed(list(enumerate(series)))}
    looks = {number: style for style, number in firsts.items() if style is not None}
    spare = sorted(range(MAX_NAMED), key=lambda look: look % MAX_STYLES == 0)  # grey comes last
    spare = [look for look in spare if look not in looks.values()]
    for number, own in enumerate(series):
        if spare and number not in looks:
            looks[number] = min(spare, key=lambda look: look % MAX_STYLES != own.style)
            spare.remove(looks[number])
    return dict(sorted(looks.items()))


def _keywords(look: int | None, chart: Plot, size_pt: float) -> dict[str, Any]:
    scale = size_pt / 9.5
    if look is None:
        line = "-" if chart.joined else ""
        return {"color": THEME["faint"], "marker": ".", "ls": line, "lw": 0.5, "zorder": 1}
    variant, style = divmod(look, MAX_STYLES)
    return {
        "color": THEME[f"series-{style}"],
        "marker": _MARKERS[(style + 3 * (variant % 2)) % MAX_STYLES + MAX_STYLES * (variant // 2)],
        "fillstyle": "none" if variant % 2 else "full",
        "markersize": scale * (4.5 if chart.has_bands else 5.5) * (1 + 0.2 * (variant // 2)),
        "ls": _DASHES[variant] if chart.joined else "",
        "lw": scale * 1.4,
    }


def _draw_series(canvas: Canvas, chart: Plot, looks: dict[int, int], is_down: bool) -> list[Entry]:
    axes, legend = canvas.axes, []
    has_whiskers = sum(len(chart.series[number].points) for number in looks) <= _MAX_WHISKERS
    # Side by side, so that no interval hides another.
    step = min(0.12, 0.7 / len(looks)) * chart.has_names
    shifts = {number: step * (n - (len(looks) - 1) / 2) for n, number in enumerate(looks)}
    for number, series in enumerate(chart.series):
        look = _keywords(looks.get(number), chart, canvas.size_pt)
        x, value, low, high = np.array(series.points).T
        is_apart, is_ringed = np.isin(x, chart.apart), x == series.ring
        x = x + shifts.get(number, 0) + is_apart * _shift_apart(chart, number)
        unjoined: dict[str, Any] = {**look, "ls": ""}
        for part, own in (~is_apart, look), (is_apart, unjoined):
            if part.any():
                at = (value[part], x[part]) if is_down else (x[part], value[part])
                axes.plot(*at, gid=(gid := f"series_{len(canvas.tips)}"), in_layout=False, **own)
                canvas.tips[gid] = series.label
        if number not in looks:
            continue
        legend.append((series.label, look))
        has_band = ~is_apart & (chart.has_bands and (~is_apart).sum() > 1)
        if has_band.any():
            band = x[has_band], low[has_band], high[has_band]
            axes.fill_between(*band, color=look["color"], linewidth=0, alpha=0.14)
        if (has_whiskers or chart.has_bands or not chart.joined) and not has_band.all():
            whiskers = x[~has_band], low[~has_band], high[~has_band]
            draw = axes.hlines if is_down else axes.vlines
            draw(*whiskers, color=look["color"], linewidth=1, alpha=0.6)
        if is_ringed.any():
            at = (value[is_ringed], x[is_ringed]) if is_down else (x[is_ringed], value[is_ringed])
            axes.plot(*at, "o", c=look["color"], markersize=11, fillstyle="none")
    if unnamed := len(chart.series) - len(looks):
        legend.append((f"{unnamed:,} more, not named here", _keywords(None, chart, canvas.size_pt)))
    return legend if chart.series[1:] or chart.series[0].label else []


def _shift_apart(chart: Plot, number: int) -> float:
    span = chart.ticks[-1][0] - chart.ticks[0][0]
    return span * min(0.02, 0.1 / len(chart.series)) * (number - (len(chart.series) - 1) / 2)


def _abreast(canvas: Canvas, chart: Plot, slot_pt: float) -> dict[float, list[str]] | None:
    """The lines of each place's name; None if that would break a word."""
    room_pt = slot_pt - canvas.size_pt / 2
    ticks = {x: canvas.wrapped(name, room_pt) for x, name in chart.ticks}
    is_whole = all(canvas.width_of(w) <= room_pt for _, name in chart.ticks for w in name.split())
    return ticks if is_whole and max(map(len, ticks.values())) <= _MAX_TICK_LINES else None


def _thinned(canvas: Canvas, chart: Plot, unit_pt: float) -> dict[float, list[str]]:
    """Every so many ticks, from the last, which may be a word."""

    def is_clear(ticks: Sequence[tuple[float, str]]) -> bool:
        return all(
            (right - left) * unit_pt >= canvas.width_of(f"{first}  {second}") / 2
            for (left, first), (right, second) in pairwise(ticks)
        )

    words = [tick for tick in chart.ticks if tick[0] in chart.apart]
    numbers = sorted(tick for tick in chart.ticks if tick not in words)
    options = (numbers[::-step][::-1] for step in range(1, len(numbers) + 1))
    return {x: [text] for x, text in [*next(filter(is_clear, options), []), *words]}
