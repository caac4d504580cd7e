"""The paired comparison of two runs on the clips that both were scored on."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import polars as pl

from ... import UserError
from ...tasks.metrics import jackknife, metric_named, statistics
from ...tasks.metrics.scores import PAIRED_BY, Scores
from ..record.schema import SplitFacts
from ..record.storage import UNRANKED_SPLITS, Result, read_result, read_scores


def compare(run_a: Path, run_b: Path) -> dict[str, dict[str, Any]]:
    """By split, A minus B: `difference`, its 95% `interval`, and `p`.

    The metric is the first of A's, then of B's, that both hold for each clip. One run on each side
    says nothing about seeds; the leaderboard's tests include them.
    """
    a, b = read_result(run_a), read_result(run_b)
    metrics = a["task"]["metrics"] | b["task"]["metrics"] | a["task"]["metrics"]
    comparison = {}
    try:
        for split in _test_splits(a):
            if pair := _same_clips(a, b, split):
                comparison[split] = _paired(pair, metrics)
    except (pl.exceptions.PolarsError, TypeError, ValueError) as error:
        fault = str(error).partition("\n")[0]
        raise UserError(
            f"The scores of {run_a} or {run_b} are damaged ({fault}). Repeat that run."
        ) from error
    if not comparison:
        raise UserError(
            f"{run_a} and {run_b} share no test split with the same clips and a language that "
            "both were trained on. Compare runs made on the same evaluation data."
        )
    return comparison


def _test_splits(result: Result) -> dict[str, SplitFacts]:
    splits = result["data"]["splits"]
    return {name: splits[name] for name in result["metrics"] if name not in UNRANKED_SPLITS}


def _same_clips(a: Result, b: Result, split: str) -> list[Scores] | None:
    """A's scores and B's, if B has these clips under any name.

    The clips themselves decide, since a transcribed split's fingerprint also covers its texts.
    """
    facts, own = a["data"]["splits"][split], _scores(a, split)
    trained = [name for name in a["data"]["languages"] if name in b["data"]["languages"]]
    for name, other in sorted(_test_splits(b).items(), key=lambda item: item[0] != split):
        if other["clips"] != facts["clips"]:
            continue
        pair = [own, _scores(b, name)]
        if own.table.select(PAIRED_BY).equals(pair[1].table.select(PAIRED_BY)):
            if any(side.classifies for side in pair):
                in_set = pl.col("language").is_in(trained)
                pair = [Scores(side.table.filter(in_set), side.languages) for side in pair]
            return pair if len(pair[0].table) else None
        if other["fingerprint"] == facts["fingerprint"]:
            raise UserError(
                f"The '{split}' scores of {a['run_dir']} and {b['run_dir']} should cover the same "
                "clips, but do not. Repeat the run whose scores were changed."
            )
    return None


def _scores(result: Result, split: str) -> Scores:
    table = read_scores(Path(result["run_dir"]), split)
    return Scores(table.sort(*PAIRED_BY, "id"), result["data"]["languages"])


def _paired(pair: list[Scores], metrics: Mapping[str, str]) -> dict[str, Any]:
    # Only one of the two manifests may name speakers: the coarser grouping is the careful one.
    groups = min((side.groups() for side in pair), key=lambda g: (g.index.max(), not g.too_few))
    references = [side.table.get_column("reference", default=pl.Series()) for side in pair]
    for metric in metrics:
        jackknives = [found for side in pair if (found := jackknife(metric, side, groups.index))]
        if len(jackknives) == 2 and (metric != "cer" or references[0].equals(references[1])):
            break
    else:
        raise UserError(
            f"These runs do not both hold {' or '.join(metrics)} for each clip (for CER, against "
            "the same references), so they cannot be paired. Compare runs of the same task."
        )
    is_proportion = metric_named(metric).is_proportion
    estimates = [statistics.estimate([own], len(groups.index), is_proportion) for own in jackknives]
    tests = statistics.differences(estimates)
    difference, margin = float(tests.difference[0, 1]), float(tests.margin[0, 1])
    return {
        "metric": metric,
        "a": estimates[0].value,
        "b": estimates[1].value,
        "difference": difference,
        "interval": [difference - margin, difference + margin],
        "p": float(tests.p[0, 1]),
        "n": estimates[0].clips,
        "resampled": groups.unit,
        "groups": len(estimates[0].influence),
        "these_voices_only": groups.too_few is not None,
        "better": metrics[metric],
    }
