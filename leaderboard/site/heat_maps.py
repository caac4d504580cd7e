"""Attribution as charts of rows by hidden states."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..comparison.board import Benchmark
from ..comparison.overall import front_end_name
from ..comparison.ranking import Entry, Ranking
from ..record.schema import attributed_splits
from .shapes import MAX_ROWS, HeatMap, best_of


def heat_maps(benchmark: Benchmark) -> Iterator[HeatMap]:
    main = benchmark.new_voices_first[0]
    for ranking in benchmark.new_voices_first:
        yield from _attribution(ranking, is_main=ranking is main)
    yield from _voices(main)


def shares(attributions: Sequence[float]) -> list[float]:
    """Signed parts of the summed absolute attribution."""
    return (np.array(attributions) / (np.abs(attributions).sum() or 1)).tolist()


def _attribution(ranking: Ranking, is_main: bool) -> Iterator[HeatMap]:
    rows = [row for entry in ranking.entries if (row := _mean_shares(entry, is_main))]
    if rows:
        caption = (
            f"Each hidden state's share of the integrated gradients on {ranking.label}, "
            "in percent. A negative share, in orange, counts against the true language."
        )
        caption += f" Training has heard some of its {ranking.heard}." * bool(ranking.heard)
        cut = best_of(MAX_ROWS, len(rows), "rows")
        name, title = "layers" + f"-{ranking.id}" * (not is_main), "Which layers earn it?"
        yield HeatMap(name, f"{title} ({ranking.label})", caption, rows[:MAX_ROWS], cut=cut)


def _mean_shares(entry: Entry, takes_pooled: bool) -> tuple[str, list[int], list[float]] | None:
    """Over the attributed seeds. Older files are drawn only for want of others, and marked."""
    found = [run.attribution for run in entry.runs if run.attribution]
    found = [each for each in found if "by_split" in each] or found
    if not found or len(states := found[0]["states"]) < 2:
        return None
    name, split = entry.name, entry.key.name
    if "by_split" not in found[0]:
        is_pooled = takes_pooled and len(found[0]["splits"]) > 1
        name += " (splits pooled, zero baseline)" if is_pooled else " (zero baseline)"
        split = ", ".join(found[0]["splits"]) if is_pooled else split
    parts = (attributed_splits(each).get(split) for each in found if each["states"] == states)
    per_seed = [shares(own) for part in parts if part and (own := part["integrated_gradients"])]
    return (name, states, np.mean(per_seed, axis=0).tolist()) if per_seed else None


def _voices(ranking: Ranking) -> Iterator[HeatMap]:
    """The probe does not depend on the head, so one row stands for each front-end."""
    rows = {}
    for entry in ranking.entries:
        for found in (run.attribution for run in entry.runs if run.attribution):
            if (probe := found.get("speaker_probe")) and found["states"][1:]:
                gains = (np.array(probe["accuracies"]) - probe["chance"]) / (1 - probe["chance"])
                row = entry.name, found["states"], gains.clip(min=0).tolist()
                rows.setdefault(front_end_name(entry.row), row)
    if rows:
        caption = (
            "How well each hidden state tells a voice from others of its language: "
            "0 is chance and 100 is always."
        )
        shown, cut = [*rows.values()][:MAX_ROWS], best_of(MAX_ROWS, len(rows), "front-ends")
        yield HeatMap("voices", "Which layers know the voice?", caption, shown, cut=cut)
