"""The curves of swept keys, on what made the choices and on test, as charts and as plain data."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ..._utils.files import digest
from ..comparison.board import Benchmark, Board, slug
from ..comparison.choices import chooser
from ..comparison.curves import Curve, Sweep, sweeps
from ..comparison.ranking import Ranking
from ..comparison.runs import SplitKey
from ..comparison.stops import BUDGET, Score, Stop, score
from ..record.schema import chooses_on_heard_voices
from . import axes, wording
from .shapes import Plot, Series

_MAX_KEYS, _MAX_SPLITS = 6, 3


class _Panel(NamedTuple):
    """A sweep on one test split or, without a `ranking`, on what made its choices."""

    sweep: Sweep
    ranking: Ranking | None
    readings: list[tuple[Curve, list[Score]]]

    @property
    def stops(self) -> list[Stop]:
        return [reading.stop for _, own in self.readings for reading in own]

    @property
    def label(self) -> str:
        choosers = {chooser(stop.runs[0].result).lower() for stop in self.stops}
        return self.ranking.label if self.ranking else " or ".join(sorted(choosers))


def curve_charts(benchmark: Benchmark, board: Board, styles: dict[str, int]) -> Iterator[Plot]:
    metric, found = benchmark.rankings[0].metric, sweeps(benchmark, board)
    for sweep in found[:_MAX_KEYS]:
        places = [stop.x for curve in sweep.curves for stop in curve.stops]
        own_styles = _own_styles(sweep, styles)
        name, x_label = f"along-{slug(sweep.key)}-{digest(sweep.key)[:4]}", sweep.key
        title, unit = f"{wording.metric(metric).label} against {sweep.key}", 1
        place, ticks = axes.tried_axis(places)
        x_label += " (log scale)" * (place is not float)
        if sweep.key == BUDGET:
            name, title, x_label = "scale", "How much training data?", "Training audio (log scale)"
            unit, (place, ticks) = 60, axes.log_axis([60 * x for x in places], axes.TIME_TICKS)
        panels, undrawn_splits = _panels(benchmark, sweep)
        undrawn_keys = [other.key for other in found[_MAX_KEYS:]] if sweep is found[0] else []
        for panel in panels:
            series = [
                Series(
                    curve.label,
                    own_styles[sweep.curves.index(curve)],
                    [
                        axes.point(place(unit * each.stop.x), each.value, each.interval, metric)
                        for each in readings
                    ],
                    place(unit * chosen.x) if (chosen := curve.chosen) else None,
                )
                for curve, readings in panel.readings
            ]
            yield Plot(
                f"{name}-{panel.ranking.id if panel.ranking else 'dev'}",
                f"{title} ({panel.label})",
                _caption(panel, undrawn_keys, undrawn_splits),
                *(x_label, wording.heading(metric), ticks, series, True),
                has_bands=True,
                part=name,
                cut=_cut(sweep),
            )


def curve_records(board: Board) -> list[dict[str, Any]]:
    """One for each line of those charts."""
    return [
        {
            "title": wording.printable(benchmark.title),
            "key": sweep.key,
            "name": wording.printable(curve.label),
            "on": wording.printable(panel.label),
            "ranking": panel.ranking and panel.ranking.id,
            "metric": benchmark.rankings[0].metric,
            "chosen": (chosen := curve.chosen) and chosen.x,
            "points": [
                {"x": each.stop.x, "value": each.value, "interval": each.interval}
                for each in readings
            ],
        }
        for benchmark in board.benchmarks
        for sweep in sweeps(benchmark, board)[:_MAX_KEYS]
        for panel in _panels(benchmark, sweep)[0]
        for curve, readings in panel.readings
    ]


def _panels(benchmark: Benchmark, sweep: Sweep) -> tuple[list[_Panel], list[str]]:
    """Those that are drawn, and the labels of the test splits that are not."""
    panels, metric = [], benchmark.rankings[0].metric
    for ranking in (None, *benchmark.new_voices_first):
        readings = [
            (curve, list(filter(None, (_score(stop, ranking, metric) for stop in curve.stops))))
            for curve in sweep.curves
        ]
        if readings := [(curve, own) for curve, own in readings if own[1:]]:
            panels.append(_Panel(sweep, ranking, readings))
    undrawn = [panel for panel in panels if panel.ranking][_MAX_SPLITS:]
    return [panel for panel in panels if panel not in undrawn], [panel.label for panel in undrawn]


def _score(stop: Stop, ranking: Ranking | None, metric: str) -> Score | None:
    return score(stop, ranking and _same_clips(stop, ranking.key), metric)


def _same_clips(stop: Stop, split: SplitKey) -> SplitKey:
    """A row of another training set may have them under another fingerprint."""
    alike = [
        own for own in stop.row.scored if (own.name, own.grouping) == (split.name, split.grouping)
    ]
    return alike[0] if alike and split not in alike else split


def _own_styles(sweep: Sweep, styles: dict[str, int]) -> list[int]:
    """A front-end's first curve has its style, and the others take those that are left."""
    unused = dict(styles)
    own = [unused.pop(curve.front_end, None) for curve in sweep.curves]
    spare = [style for style in [*range(1, axes.MAX_STYLES), 0] if style not in own]
    spare.sort(key=lambda style: style in styles.values())
    return [spare.pop(0) if style is None else style for style in own]


def _caption(panel: _Panel, undrawn_keys: list[str], undrawn_splits: list[str]) -> str:
    sweep, results = panel.sweep, [stop.runs[0].result for stop in panel.stops]
    has_rings = any(curve.chosen for curve, _ in panel.readings)
    if panel.ranking:
        sentences = ["This only describes. A value chosen from it would be chosen on test."]
        if heard := panel.ranking.heard:
            sentences.append(f"Training has heard some of its {heard}.")
    elif any(chooses_on_heard_voices(result["data"]) for result in results):
        sentences = ["Dev has the training voices, so it may favour a value that knows the voice."]
    else:
        sentences = ["Choices are made on these clips."]
    if has_rings:
        sentences.append("A ring marks the lowest dev loss.")
    if sweep.key == BUDGET:
        if not panel.ranking and any("folds" in result["data"] for result in results):
            sentences.append("Each training set has folds of its own.")
        if any(map(_counts_epochs, panel.stops)):
            sentences.append("Without train.updates, more audio also means more updates.")
    if sweep.total > len(sweep.curves):
        sentences.append("The longest curves are drawn, and of those the best on dev.")
    if undrawn_splits and panel.ranking:
        sentences.append(
            f"Drawn are {_MAX_SPLITS} of {_MAX_SPLITS + len(undrawn_splits)} test splits; "
            f"lidbench plot can draw {wording.listed(undrawn_splits)}."
        )
    if undrawn_keys:
        sentences.append(f"Also swept, but not drawn: {', '.join(undrawn_keys)}.")
    return " ".join(sentences)


def _cut(sweep: Sweep) -> str:
    drawn = len(sweep.curves)
    return f"Drawn are {drawn} of {sweep.total:,} curves." * (sweep.total > drawn)


def _counts_epochs(stop: Stop) -> bool:
    has_budget = {"train.updates", "train.batches_per_epoch"} & stop.row.settings.keys()
    return stop.row.result["system"]["kind"] == "trained" and not has_budget
