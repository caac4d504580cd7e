"""Whether a gap that the board calls real on half of a split's speakers holds on the other half.

    python benchmarks/halvings.py RUNS [SPLIT [HALVINGS]]

Each half is written out as run folders of its own, and ranked as `lidbench leaderboard` ranks it.

The figures below are for 20 halvings of 506 speakers of Common Voice in 30 languages. Four
front-ends have three seeds each, and the six single layers of whisper-base-trim have one.

                                                   on the other half:
    rows                     gaps   called real   other sign   real the other way
    Four front-ends           240           239            0                    0
    With the layers         1,800         1,260            4                    0
    The same, uncorrected   1,800         1,379           11                    0

The four changes of sign are between layers that lie 2.4 and 3.0 points apart on the whole split.
"""

import itertools
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

from lidbench.leaderboard.comparison.board import load_board
from lidbench.leaderboard.comparison.ranking import Entry
from lidbench.leaderboard.record import storage
from lidbench.tasks.metrics import compute_metrics, statistics


def rank_half(entries: list[Entry], speakers: list[str]) -> dict[tuple[str, str], dict[str, bool]]:
    """For each row and each one behind it, whether the gap is real with and without correction."""
    with TemporaryDirectory() as folder:
        for number, run in enumerate(run for entry in entries for run in entry.runs):
            split, result = entries[0].key.name, run.result.copy()
            table = storage.read_scores(run.folder, split).filter(pl.col("speaker").is_in(speakers))
            scores = storage.scores_of(result, table)
            result["metrics"] = {split: compute_metrics(table, scores.languages, scores.priors)}
            storage.write_run(Path(folder, str(number)), result, {split: table})
        ranked = load_board([Path(folder)]).benchmarks[0].rankings[0].entries
    estimates = [entry.estimate for entry in ranked if entry.estimate]
    board, alone = (statistics.differences(estimates, flag).p < 0.05 for flag in (True, False))
    return {
        (a.name, b.name): {"board": board[i, j], "compare": alone[i, j]}
        for (i, a), (j, b) in itertools.combinations(enumerate(ranked), 2)
        if a.rank < b.rank
    }


def main(runs: str, split: str = "test", halvings: str = "20") -> None:
    ranking = next(r for r in load_board([Path(runs)]).benchmarks[0].rankings if r.split == split)
    entries = [entry for entry in ranking.entries if not entry.row.is_fused]
    named = storage.read_scores(entries[0].runs[0].folder, split)["speaker"].drop_nulls()
    speakers, counts = named.unique().sort().to_list(), Counter()
    for seed in range(int(halvings)):
        parts = np.array_split(np.random.default_rng(seed).permutation(speakers), 2)
        halves = [rank_half(entries, part.tolist()) for part in parts]
        for one, other in itertools.permutations(halves):
            for (a, b), calls in one.items():
                for by in (by for by, is_real in calls.items() if is_real):
                    counts[by, "real"] += 1
                    counts[by, "behind"] += (b, a) in other
                    counts[by, "opposite"] += (b, a) in other and other[b, a][by]
    pairs = len(entries) * (len(entries) - 1) * int(halvings)
    print(f"{len(entries)} rows, {len(speakers)} speakers, {pairs:,} gaps")
    for by in ("board", "compare"):
        print(
            f"{by}: {counts[by, 'real']:,} called real; on the other half, {counts[by, 'behind']} "
            f"have the other sign and {counts[by, 'opposite']} are called real the other way"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
