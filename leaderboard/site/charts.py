"""Which charts a benchmark gets, as plain numbers and words; `drawing` turns them into SVG."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np

from ..comparison.board import Benchmark, Board, Entry, Ranking
from ..comparison.overall import BASELINE, front_ends, system_name
from ..comparison.rows import Row, dev_loss, grouped, setting_text
from . import wording

_MAX_STYLES = 7
_MAX_ROWS = 30
_STEPS = (1, 2, 5)
_TIME_TICKS = {
    **{step * 10.0**power: f"{step * 10.0**power:g} s" for power in (-2, -1, 0) for step in _STEPS},
    **{seconds: f"{seconds} s" for seconds in (10, 20)},
    **{60 * minutes: f"{minutes} min" for minutes in (1, 2, 5, 10, 20)},
    **{3600 * s * 10**power: f"{s * 10**power:,} h" for power in range(5) for s in _STEPS},
}
_SIZE_TICKS = {s * 10**p: wording.parameters(s * 10**p) for p in range(12) for s in _STEPS}


class Point(NamedTuple):
    x: float
    value: float
    low: float
    high: float


class Series(NamedTuple):
    label: str
    style: int | None
    """0 is the baseline's; None is for the crowd that gets no style of its own."""
    points: list[Point]


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    caption: str


@dataclass(frozen=True)
class Plot(Chart):
    x_label: str
    y_label: str
    ticks: list[tuple[float, str]]
    series: list[Series]
    joined: bool


@dataclass(frozen=True)
class HeatMap(Chart):
    rows: list[tuple[str, list[int], list[float]]]
    """A name, its states and their shares."""


@dataclass(frozen=True)
class Forest(Chart):
    label: str
    rows: list[tuple[str, Point]]
    baselines: list[tuple[str, float]]


def benchmark_charts(benchmark: Benchmark, board: Board) -> Iterator[Chart]:
    main = benchmark.new_voices_first[0]
    styles = _styles(main, board)
    is_main = any(family[0] is benchmark for family in board.families)
    if is_main and len(main.entries) > 1:
        yield from _cost_and_size(main, styles)
        yield from _across_splits(benchmark, styles)
    yield from _across_heads(main, styles)
    yield from _across_training_sets(benchmark, board, styles)
    yield from _attribution(main)


def ranking_chart(benchmark: Benchmark, ranking: Ranking) -> Forest:
    rows = [(entry.name, _point(0, entry, ranking)) for entry in ranking.entries[:_MAX_ROWS]]
    label = f"{wording.heading(ranking.metric)}, with its 95% interval"
    lines = [(name, _scale(ranking) * value) for name, value in ranking.baselines.items()]
    return Forest(ranking.id, f"{benchmark.title}: {ranking.split}", "", label, rows, lines)


def shares(attributions: Sequence[float]) -> list[float]:
    """Signed parts of the summed absolute attribution."""
    return (np.array(attributions) / (np.abs(attributions).sum() or 1)).tolist()


def mean_shares(row: Row) -> tuple[list[int], list[float]] | None:
    """A row's states and their shares of the integrated gradients, over its attributed seeds."""
    found = [run.attribution for run in row.runs if run.attribution]
    per_seed = [
        shares(each["integrated_gradients"])
        for each in found
        if each["integrated_gradients"] and each["states"] == found[0]["states"]
    ]
    return (found[0]["states"], np.mean(per_seed, axis=0).tolist()) if per_seed else None


def _styles(ranking: Ranking, board: Board) -> dict[str, int]:
    """The best front-ends get a style each, where possible the one they have in other tasks."""

    def best(of: Ranking) -> list[str]:
        names = dict.fromkeys(system_name(entry.row) for entry in of.entries)
        return [name for name in names if name != BASELINE][: _MAX_STYLES - 1]

    earlier = [name for family in board.families for name in best(family[0].new_voices_first[0])]
    order = list(dict.fromkeys(earlier + best(ranking)))
    styles = {BASELINE: 0}
    for name in sorted(best(ranking), key=order.index):
        wishes = [order.index(name) + 1, *range(_MAX_STYLES)]
        styles[name] = next(s for s in wishes if s < _MAX_STYLES and s not in styles.values())
    return styles


def _scale(ranking: Ranking) -> int:
    return 100 if wording.metric(ranking.metric).in_percent else 1


def _point(x: float, entry: Entry, ranking: Ranking) -> Point:
    scale = _scale(ranking)
    low, high = entry.interval or (entry.value, entry.value)
    return Point(x, scale * entry.value, scale * low, scale * high)


def _series(
    placed: Sequence[tuple[float, Entry]], ranking: Ranking, styles: dict[str, int]
) -> list[Series]:
    return [
        Series(name, styles.get(name), sorted(_point(x, entry, ranking) for x, entry in members))
        for name, members in grouped(placed, lambda item: system_name(item[1].row)).items()
    ]


def _one_per_system(x: float, entries: Sequence[Entry]) -> list[tuple[float, Entry]]:
    return [(x, entry) for entry in front_ends(entries).values()]


def _log_axis(
    values: Sequence[float], marks: dict[float, str]
) -> tuple[Callable[[float], float], list[tuple[float, str]]]:
    """Where a value lies, and up to five ticks. Zero gets a place of its own on the left."""
    positive = [value for value in values if value > 0] or [1]
    low = max((mark for mark in marks if mark <= min(positive)), default=min(marks))
    high = min((mark for mark in marks if mark >= max(positive)), default=max(marks))
    inside = [mark for mark in marks if low <= mark <= high]
    ticks = [(math.log10(mark), marks[mark]) for mark in inside[:: math.ceil(len(inside) / 5)]]
    zero = math.log10(low) - max(0.3, math.log10(high / low) / 3)
    if min(values) <= 0:
        ticks.insert(0, (zero, "none"))
    return lambda value: math.log10(value) if value > 0 else zero, ticks


def _cost_and_size(ranking: Ranking, styles: dict[str, int]) -> Iterator[Plot]:
    entries = ranking.entries
    hardware = {run.result["environment"]["hardware"] for entry in entries for run in entry.runs}
    label, y_label = wording.metric(ranking.metric).label, wording.heading(ranking.metric)
    timed = f"Timed on {len(hardware)} different machines, so costs are only roughly comparable."
    if len(hardware) == 1:
        timed = f"Timed on {min(hardware)}."
    sizes = [entry.parameters for entry in entries]
    for name, values, marks, x_label, note in (
        ("cost", [entry.seconds for entry in entries], _TIME_TICKS, "Time for one run", timed),
        ("size", sizes, _SIZE_TICKS, "Upstream parameters", "The head is not counted."),
    ):
        place, ticks = _log_axis(values, marks)
        series = _series(list(zip(map(place, values), entries, strict=True)), ranking, styles)
        title, caption = f"{label} against {name}", f"On {ranking.split}. {note}"
        yield Plot(name, title, caption, f"{x_label} (log scale)", y_label, ticks, series, False)


def _across_splits(benchmark: Benchmark, styles: dict[str, int]) -> Iterator[Plot]:
    if len(benchmark.rankings) < 2:
        return
    ticks, placed = [], []
    for x, ranking in enumerate(benchmark.rankings):
        facts = ranking.facts
        voices = f"heard {ranking.heard}" if ranking.heard else facts["speakers"] and "new voices"
        kind = f"{facts['domain']}\n{voices}" if voices else facts["domain"]
        ticks.append((x, f"{ranking.split}\n{kind}"))
        placed += _one_per_system(x, ranking.entries)
    if not placed:
        return
    main = benchmark.rankings[0]
    caption = "Each front-end on every test split, with the settings that did best on dev."
    y_label, series = wording.heading(main.metric), _series(placed, main, styles)
    yield Plot("domains", "Seen against unseen domain", caption, "", y_label, ticks, series, True)


def _across_heads(ranking: Ranking, styles: dict[str, int]) -> Iterator[Plot]:
    plain = [entry for entry in ranking.entries if not entry.row.is_fused]
    by_head = grouped(plain, lambda entry: setting_text(entry.row.settings.get("head")))
    heads = sorted(by_head, key=lambda head: (head != "linear", head))
    placed = [item for x, head in enumerate(heads) for item in _one_per_system(x, by_head[head])]
    series = _series(placed, ranking, styles)
    values = [{point.x: point.value for point in each.points} for each in series]
    orders = [
        {np.sign(a[x] - b[x]) for x in shared}
        for a, b in combinations(values, 2)
        if len(shared := a.keys() & b.keys()) > 1
    ]
    if not orders:
        return
    swaps = sum({-1, 1} <= order for order in orders)
    answer = "Yes: no two front-ends change places."
    if swaps:
        answer = (
            f"Not wholly: {swaps:,} of {wording.counted(len(orders), 'pair')} of front-ends change "
            "places. A swap within the intervals may be noise."
        )
    title, y_label = "Does the order survive another head?", wording.heading(ranking.metric)
    caption = f"{answer} On {ranking.split}."
    yield Plot("heads", title, caption, "Head", y_label, list(enumerate(heads)), series, True)


def _across_training_sets(
    benchmark: Benchmark, board: Board, styles: dict[str, int]
) -> Iterator[Plot]:
    for ranking in benchmark.rankings:
        alike = [
            (other, theirs)
            for other in board.benchmarks
            for theirs in other.rankings
            if _scale_key(other, theirs) == _scale_key(benchmark, ranking)
        ]
        by_size = grouped(alike, lambda pair: 60 * pair[0].train_minutes)
        if len(by_size) < 2 or alike[0][1] is not ranking:
            continue
        place, ticks = _log_axis(list(by_size), _TIME_TICKS)
        sized = {size: pairs[0][1].entries for size, pairs in by_size.items()}
        placed = [
            item
            for size, entries in _with_one_head(sized).items()
            for item in _one_per_system(place(size), entries)
        ]
        if not placed:
            continue
        yield Plot(
            f"scale-{ranking.id}",
            f"How much training data? ({ranking.split})",
            "Along a curve, the test clips, head and layers stay the same.",
            "Training audio (log scale)",
            wording.heading(ranking.metric),
            ticks,
            _series(placed, ranking, styles),
            True,
        )


def _with_one_head(by_size: dict[float, list[Entry]]) -> dict[float, list[Entry]]:
    """Keep each front-end's head and layers that were run at most sizes; dev breaks a tie."""

    def recipe(entry: Entry) -> str:
        return setting_text([entry.row.settings.get(key) for key in ("head", "layers")])

    def shortfall(members: list[tuple[float, Entry]]) -> tuple[int, float]:
        losses = [dev_loss(entry.row.runs) for _, entry in members]
        return -len({size for size, _ in members}), float(np.mean(losses))

    sized = [(size, entry) for size, entries in by_size.items() for entry in entries]
    kept: dict[float, list[Entry]] = {size: [] for size in by_size}
    for members in grouped(sized, lambda item: system_name(item[1].row)).values():
        recipes = grouped(members, lambda item: recipe(item[1]))
        for size, entry in min(recipes.values(), key=shortfall):
            kept[size].append(entry)
    return kept


def _scale_key(benchmark: Benchmark, ranking: Ranking) -> tuple[str, ...]:
    corpus, decision = benchmark.result["data"]["name"], benchmark.result["task"]["decision"]
    return corpus, decision, ranking.metric, ranking.summary["grouping"]


def _attribution(ranking: Ranking) -> Iterator[HeatMap]:
    rows = [(entry.name, *found) for entry in ranking.entries if (found := mean_shares(entry.row))]
    rows = [row for row in rows if len(row[1]) > 1]
    if rows:
        caption = (
            "Each hidden state's share of the integrated gradients, in percent. "
            "A negative share, in orange, counts against the true language."
        )
        caption += f" The best {_MAX_ROWS} rows." * (len(rows) > _MAX_ROWS)
        yield HeatMap("layers", "Which layers earn it?", caption, rows[:_MAX_ROWS])
