"""The charts that have a row for each system, on a canvas."""

import numpy as np
from matplotlib.patches import Rectangle

from .canvas import EDGE_PT, THEME, Canvas
from .shapes import Forest, HeatMap

# A phone's width, and the most that the page shows unshrunk on one.
_NARROW_PT, _WIDE_PT = 268, 432
_CELL_PT, _DIGITS_PT, _MAX_NUMBERED_STATES = 17, 8, 25
_FOREST_PT, _FOREST_NAMES_PT = 504, 230


def draw_heat_map(canvas: Canvas, chart: HeatMap) -> None:
    """A name stands above its cells, so that they have the whole width."""
    axes, depth = canvas.axes, 1 + max(state for _, states, _ in chart.rows for state in states)
    width_pt = min(max(_NARROW_PT, _CELL_PT * depth + 2 * EDGE_PT), _WIDE_PT)
    strongest = max(abs(share) for *_, shares in chart.rows for share in shares) or 1
    labels = canvas.labels((name for name, *_ in chart.rows), width_pt - 2 * EDGE_PT, 2)
    is_numbered, y = depth <= _MAX_NUMBERED_STATES, 0
    for lines, (_, states, shares) in zip(labels, chart.rows, strict=True):
        for line in lines:
            y += canvas.line_pt
            axes.text(-0.47, y, line, in_layout=False)
        y += 4
        for state, share in zip(states, shares, strict=True):
            strength, against = abs(share) / strongest, round(100 * share) < 0
            colour = THEME["series-2" if against else "accent"]
            cell = Rectangle((state - 0.47, y), 0.94, _CELL_PT, linewidth=0, in_layout=False)
            cell.set(facecolor=(colour, 0.05 + 0.95 * strength), clip_on=False)
            axes.add_artist(cell)
            if is_numbered:
                ink = THEME["paper" if strength > 0.7 else "ink"]
                centre = state, y + _CELL_PT / 2
                style = {"ha": "center", "va": "center_baseline", "size": _DIGITS_PT, "c": ink}
                axes.text(*centre, _percent(share), in_layout=False, **style)
        y += _CELL_PT + 1
    axes.set_xticks(range(0, depth, 1 if is_numbered else 4 * (1 + depth // 80)))
    axes.set(xlim=(-0.5, depth - 0.5), ylim=(y, 0), yticks=[], xlabel="Hidden state")
    axes.tick_params(axis="x", labeltop=bool(chart.rows[4:]), labelsize=_DIGITS_PT)
    axes.spines["bottom"].set_visible(False)
    scale = f"The darkest cell is {_percent(strongest)}." * (not is_numbered)
    height_pt = y + canvas.line_pt * (3.2 + 1.2 * bool(chart.rows[4:]))
    canvas.finish(width_pt, height_pt, note=f"{chart.cut} {scale}".strip())


def draw_forest(canvas: Canvas, chart: Forest) -> None:
    axes = canvas.axes
    _, value, low, high = np.array([point for _, point in chart.rows]).reshape(-1, 4).T
    y = np.arange(len(value))
    axes.hlines(y, low, high, color=THEME["accent"], linewidth=1.5)
    axes.plot(value, y, "o", color=THEME["accent"], markersize=5)
    legend = []
    for number, (name, x) in enumerate(chart.baselines):
        # Dashes of different lengths keep two lines in one place apart.
        look = {"color": THEME["muted"], "linewidth": 1, "linestyle": (0, (2 + 4 * number, 3))}
        axes.axvline(x, **look)
        legend.append((name, look))
    labels = canvas.labels((name for name, _ in chart.rows), _FOREST_NAMES_PT, 2)
    axes.set_yticks(y, ["\n".join(lines) for lines in labels])
    room_pt = _FOREST_PT - _FOREST_NAMES_PT - 2 * canvas.size_pt
    label, title = canvas.wrapped(chart.label, room_pt), canvas.labels([chart.title], room_pt, 3)[0]
    axes.set(ylim=(max(len(y), 1) - 0.5, -0.5), xlabel="\n".join(label))
    axes.set_title("\n".join(title), size=canvas.size_pt)
    axes.tick_params(axis="y", labelcolor=THEME["ink"])
    axes.grid(axis="x")
    lines = 3 + len(label) + len(title) + len(y) * (0.4 + max(map(len, labels), default=0))
    canvas.finish(_FOREST_PT, lines * canvas.line_pt, legend, chart.cut)


def _percent(share: float) -> str:
    return f"{round(100 * share)}".replace("-", "−")
