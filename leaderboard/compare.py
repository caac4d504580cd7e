"""The paired comparison of two runs on the clips that both were scored on."""

from pathlib import Path
from typing import Any

from .. import UserError
from . import statistics
from .record import UNRANKED_SPLITS, Result, ranking_metric, read_scores
from .runs import read_checked_result
from .scores import Scores


def compare(run_a: Path, run_b: Path) -> dict[str, dict[str, Any]]:
    """By split, A minus B on A's ranking metric: `difference`, its 95% `interval`, and `p`.

    One run on each side says nothing about seeds; the leaderboard's tests include them.
    """
    a, b = read_checked_result(run_a), read_checked_result(run_b)
    metric = ranking_metric(a)
    splits_of_b = {fingerprint: split for split, fingerprint in _fingerprints(b).items()}
    trained = [name for name in a["data"]["languages"] if name in b["data"]["languages"]]
    comparison = {}
    for split, fingerprint in _fingerprints(a).items():
        if fingerprint not in splits_of_b:
            continue
        split_of_b = (
            split if _fingerprints(b).get(split) == fingerprint else splits_of_b[fingerprint]
        )
        pair = [
            Scores(read_scores(run_dir, name), result["data"]["languages"]).ranked(trained)
            for run_dir, result, name in ((run_a, a, split), (run_b, b, split_of_b))
        ]
        if not pair[0].table["audio_key"].equals(pair[1].table["audio_key"]):
            raise UserError(
                f"The '{split}' scores of {run_a} and {run_b} should cover the same clips, "
                "but do not. Repeat the run whose scores were changed."
            )
        if len(pair[0].table):
            comparison[split] = _paired(pair, metric) | {"better": a["task"]["metrics"][metric]}
    if not comparison:
        raise UserError(
            f"{run_a} and {run_b} share no test split with the same clips and a language that "
            "both were trained on (for transcription, the same references too). "
            "Compare runs made on the same evaluation data."
        )
    return comparison


def _fingerprints(result: Result) -> dict[str, str]:
    splits = result["data"]["splits"]
    return {s: splits[s]["fingerprint"] for s in result["metrics"] if s not in UNRANKED_SPLITS}


def _paired(pair: list[Scores], metric: str) -> dict[str, Any]:
    # Only one of the two manifests may name speakers: the coarser grouping is the careful one.
    groups = min((side.groups() for side in pair), key=lambda g: (g.index.max(), not g.too_few))
    estimates = []
    for side in pair:
        if (jackknife := side.jackknife(metric, groups.index)) is None:
            raise UserError(
                f"These runs do not both hold '{metric}' for each clip, so they cannot be paired "
                "on it. Compare runs of the same task."
            )
        value, left_out = jackknife
        estimates.append(statistics.estimate(metric, [value], [left_out], len(side.table)))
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
    }
