"""A page for each ranking that compares any two of its rows, with every pair worked out here."""

import shlex
from collections.abc import Mapping
from functools import partial
from itertools import combinations
from typing import Any

from ..._utils.files import digest
from ...tasks.metrics import statistics
from ..comparison.board import Benchmark, Board
from ..comparison.finding import distinct_names
from ..comparison.ranking import Entry, Ranking
from ..comparison.rows import Row
from . import wording
from .output import SiteFolder
from .rendering import code_digest, render

# Pairs grow with the square of the rows: this many have 44,850.
MAX_PAIRED_ROWS = 300


def write_pair_pages(folder: SiteFolder, board: Board) -> None:
    # `lidbench compare` looks a name up among all runs, and not within one benchmark.
    rows = [row for benchmark in board.benchmarks for row in benchmark.rows]
    typed = dict(zip(rows, distinct_names(rows), strict=True))
    for benchmark in board.benchmarks:
        for ranking in filter(lambda each: each.has_pairs, benchmark.all_rankings):
            shown = [
                (_row(entry, ranking, typed), entry.value, entry.gap and entry.gap.margin)
                for entry in ranking.entries
            ]
            stamp = digest([code_digest(), benchmark.title, ranking.label, ranking.facts, shown])
            page = partial(_page, benchmark, ranking, typed)
            folder.write(f"compare-{ranking.id}.html", page, stamp)


def _page(benchmark: Benchmark, ranking: Ranking, typed: Mapping[Row, str]) -> str:
    entries = ranking.entries[:MAX_PAIRED_ROWS]
    languages = {name: n for name, n in entries[0].splits[0].clips_by_language.items() if n}
    return render(
        "compare.html",
        benchmark=benchmark,
        ranking=ranking,
        entries=entries,
        languages=languages,
        data={"rows": [_row(e, ranking, typed) for e in entries], "pairs": _pairs(ranking)},
    )


def _row(entry: Entry, ranking: Ranking, typed: Mapping[Row, str]) -> dict[str, Any]:
    return {
        "id": entry.row.id,
        "name": wording.printable(entry.name),
        "quoted": shlex.quote(wording.printable(typed[entry.row])),
        "value": wording.number(entry.value, ranking.metric),
        "interval": wording.span(entry.interval, ranking.metric),
        "seeds": len(entry.runs),
        "recall": {name: round(100 * share, 3) for name, share in entry.recall.items()},
    }


def _pairs(ranking: Ranking) -> list[list[str]]:
    """At [a][b - a - 1], a minus b as `compare` gives it: "difference|interval|p|verdict".

    The verdict is an index into `verdicts.of_pairs`.
    """
    estimates = [entry.estimate for entry in ranking.entries[:MAX_PAIRED_ROWS] if entry.estimate]
    tests, metric = statistics.differences(estimates), ranking.metric
    differences, margins, ps = (each.tolist() for each in (tests.difference, tests.margin, tests.p))
    pairs = [[] for _ in estimates]
    for a, b in combinations(range(len(estimates)), 2):
        difference, margin, p = differences[a][b], margins[a][b], ps[a][b]
        span = wording.span((difference - margin, difference + margin), metric)
        verdict = int(p < statistics.ALPHA) + int(ranking.beats[a, b])
        pairs[a].append(
            f"{wording.change(difference, metric)}|{span}|{wording.p_value(p)}|{verdict}"
        )
    return pairs
