"""Which charts a benchmark gets, and what their captions may claim."""

import re
from collections.abc import Iterator, Sequence

from ..comparison.board import Benchmark, Board, slug
from ..comparison.overall import front_end_name, stands_for_front_end
from ..comparison.ranking import Entry, Ranking
from . import axes, lines, wording
from .axes import COSTS, Cost
from .conditions import condition_charts
from .curves import curve_charts
from .heat_maps import heat_maps
from .heat_maps import shares as shares
from .shapes import MAX_FOREST_ROWS, Forest, Plot, Series, best_of
from .shapes import Chart as Chart


def benchmark_charts(benchmark: Benchmark, board: Board) -> Iterator[Chart]:
    main = benchmark.new_voices_first[0]
    styles = axes.styles(main, board)
    is_main = any(family[0] is benchmark for family in board.families)
    if is_main and len(main.entries) > 1:
        yield from _cost_and_size(main, styles)
        yield from _across_splits(benchmark, styles)
    yield from _across_heads(main, styles)
    yield from heat_maps(benchmark)
    yield from condition_charts(benchmark, styles)
    yield from curve_charts(benchmark, board, styles)


def ranking_chart(benchmark: Benchmark, ranking: Ranking) -> Forest:
    shown = ranking.entries[:MAX_FOREST_ROWS]
    rows = [(e.name, axes.point(0, e.value, e.interval, ranking.metric)) for e in shown]
    label = f"{wording.heading(ranking.metric)}, with its 95% interval"
    label += f" (only {too_few})" if (too_few := ranking.summary["too_few"]) else ""
    levels = [
        (name, axes.scale(ranking.metric) * value) for name, value in ranking.baselines.items()
    ]
    title, cut = (
        f"{benchmark.title}: {ranking.label}",
        best_of(len(shown), len(ranking.entries), "rows"),
    )
    return Forest(ranking.id, title, "", label, rows, levels, cut=cut)


def _cost_and_size(ranking: Ranking, styles: dict[str, int]) -> Iterator[Plot]:
    """Where some rows' MACs were not counted, the time that all rows have is drawn too."""
    entries = [entry for entry in ranking.entries if entry.seconds is not None]
    if not entries[1:]:
        return
    hardware = {run.result["environment"]["hardware"] for entry in entries for run in entry.runs}
    timed = f"Timed on {len(hardware)} different machines, so only roughly comparable."
    if len(hardware) == 1:
        timed = f"Timed on {min(hardware)}, whose load moves it."
    used = "Counted in the layers and the head that are used."

    def plot(name: str, cost: Cost, note: str) -> Plot:
        values = _counted(entries, cost)
        place, ticks = axes.log_axis(list(values.values()), cost.marks)
        series = [
            Series(
                e.name,
                styles.get(front_end_name(e.row)),
                [axes.point(place(x), e.value, e.interval, ranking.metric)],
            )
            for e, x in values.items()
        ]
        lacking = len(ranking.entries) - len(values)
        cut = f"Left out for want of a count: {wording.counted(lacking, 'row')}." * bool(lacking)
        title = f"{wording.metric(ranking.metric).label} against {name}"
        labels = f"{cost.label} (log scale)", wording.heading(ranking.metric)
        caption = " ".join([f"On {ranking.label}. {note}", *cost.cautions(list(values))])
        return Plot(slug(name), title, caption, *labels, ticks, series, False, cut=cut)

    macs = _counted(entries, COSTS["cost"])
    if macs:
        yield plot("cost", COSTS["cost"], used)
    if len(macs) < len(entries):
        yield plot("time" if macs else "cost", COSTS["time"], timed)
    yield plot("size", COSTS["size"], used)


def _counted(entries: Sequence[Entry], cost: Cost) -> dict[Entry, float]:
    """The entries that have this count, if there are two to compare."""
    counts = {entry: count for entry in entries if (count := cost.of(entry)) is not None}
    return counts if len(counts) > 1 else {}


def _across_splits(benchmark: Benchmark, styles: dict[str, int]) -> Iterator[Plot]:
    """A split's tick and the title name only what differs between the splits."""
    rankings = benchmark.rankings
    domains, voices = [r.facts["domain"] for r in rankings], list(map(_voices, rankings))
    differing = [own for own in (domains, voices) if len(set(own)) > 1]
    ticks = [
        (float(x), "\n".join(filter(None, [ranking.label, *(own[x] for own in differing)])))
        for x, ranking in enumerate(rankings)
    ]
    if drawn := lines.across_splits([(x, e) for x, r in enumerate(rankings) for e in r.entries]):
        title = "Across the test splits"
        if domains in differing:
            title = " against ".join(dict.fromkeys(domains)).capitalize()
        caption = "A line is one row of a front-end. No test score has a say in which."
        y_label, series = (
            wording.heading(rankings[0].metric),
            axes.joined(drawn, rankings[0], styles),
        )
        yield Plot("domains", title, caption, "", y_label, ticks, series, True, has_names=True)


def _voices(ranking: Ranking) -> str:
    if ranking.heard:
        return f"heard {ranking.heard}"
    return "unaudited" if ranking.is_unaudited else "new voices" * bool(ranking.facts["speakers"])


def _across_heads(ranking: Ranking, styles: dict[str, int]) -> Iterator[Plot]:
    plain = [e for e in ranking.entries if "upstream" in e.result and stands_for_front_end(e.row)]
    heads = sorted(set(map(lines.head_name, plain)), key=lambda head: (head != "linear", head))
    drawn = lines.across_heads([(heads.index(lines.head_name(entry)), entry) for entry in plain])
    if not any(orders := lines.orders(drawn)):
        return
    places = sorted({x for line in drawn for x in line.entries})
    drawn = [
        line._replace(entries={places.index(x): entry for x, entry in line.entries.items()})
        for line in drawn
    ]
    ticks = [
        (float(n), re.sub(r" (head_options\.)?", "\n", heads[int(x)])) for n, x in enumerate(places)
    ]
    total = len({front_end_name(entry.row) for entry in plain})
    caption = (
        f"{_answer(orders, ranking)} On {ranking.label}, for the {len(drawn):,} of {total:,} "
        "front-ends that were run with several heads and otherwise the same settings."
    )
    title, y_label = "Does the order survive another head?", wording.heading(ranking.metric)
    series = axes.joined(drawn, ranking, styles)
    yield Plot("heads", title, caption, "Head", y_label, ticks, series, True, has_names=True)


def _answer(orders: lines.Orders, ranking: Ranking) -> str:
    if not ranking.is_tested:
        too_few = ranking.summary["too_few"]
        return f"Not known, with only {too_few}." if too_few else "Not known: no gap can be tested."
    pairs = f"of {wording.counted(sum(orders), 'pair')} of front-ends"
    unknown = f" {orders.unknown:,} {pairs}: too close to call under some head."
    if orders.reversed:
        return f"No: {orders.reversed:,} {pairs} change places." + unknown * bool(orders.unknown)
    if orders.unknown:
        return f"No two are shown to change places.{unknown}"
    return "Yes, for those drawn: every gap is real, and in one direction."
