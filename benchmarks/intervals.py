"""How often intervals cover the truth, and equal systems get a winner, on made-up test sets.

    python benchmarks/intervals.py [TEST_SETS]

Voices have effects of deviation 1 in logits, of which 0.3 or 0.7 is particular to the system.

Accuracy is 60, 78 or 96%. Unequal voices have log-normal numbers of clips, with a sigma of 1, and
the others have 40. Voices that are not named are spread over 2 to 30 languages, and the others over
5. Each case has 2,000 test sets, and each line gives the worst of its cases.

                                      lowest coverage   most false winners
    voices   speakers                 equal   unequal      equal   unequal
         5   named                    96.2%     98.0%       3.9%      2.8%
         5   named in half of clips   96.4%     98.0%       4.0%      2.8%
         5   not named                96.0%     98.3%       3.9%      2.9%
         9   named                    95.2%     95.8%       4.7%      3.6%
         9   named in half of clips   97.9%     98.5%       4.8%      3.0%
         9   not named                95.0%     96.3%       3.9%      3.2%
        30   named                    95.5%     94.7%       3.8%      5.0%
        30   named in half of clips  100.0%     99.7%       4.7%      4.1%
        30   not named                95.6%     94.8%       4.7%      4.9%

Every language has the same accuracy here. Where languages differ and are the unit, the interval
includes that difference, and is wider than new voices alone would make it.
"""

import itertools
import sys
from functools import cache
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy import optimize, stats
from scipy.special import expit

from lidbench.tasks.metrics import statistics
from lidbench.tasks.metrics.groups import voice_groups

ACCURACIES, PARTICULAR = (0.6, 0.78, 0.96), (0.3, 0.7)
LANGUAGES = {5: (2, 5), 9: (2, 5, 9), 30: (2, 5, 10, 30)}
"""Over how many languages each number of voices is spread."""


class Rates(NamedTuple):
    coverage: float
    false_winners: float


def simulate(
    voices: int, languages: int, named: float, is_unequal: bool, test_sets: int
) -> dict[tuple[float, float], Rates]:
    """By accuracy and particular effect. `named` is the share of clips that name their speaker."""
    rng = np.random.default_rng([voices, languages, round(100 * named), is_unequal])
    outcomes = {case: [] for case in itertools.product(ACCURACIES, PARTICULAR)}
    for _ in range(test_sets):
        sizes = np.ceil(rng.lognormal(3.2, 1, voices)).astype(int) if is_unequal else 40
        voice = np.repeat(np.arange(voices), sizes)
        speaker = pl.Series(voice).scatter(np.flatnonzero(rng.random(len(voice)) >= named), None)
        groups = voice_groups(pl.DataFrame({"speaker": speaker, "language": voice % languages}))
        for (accuracy, particular), found in outcomes.items():
            shared = rng.normal(_logit(accuracy), (1 - particular**2) ** 0.5, voices)
            logits = (shared + rng.normal(0, particular, (2, voices)))[:, voice]
            pair = [
                statistics.estimate(
                    [statistics.leave_one_out(groups.index, 0 * voice, hits)], groups.sizes, True
                )
                for hits in rng.random(logits.shape) < expit(logits)
            ]
            covered = [low <= accuracy <= high for low, high in map(statistics.interval, pair)]
            found.append((sum(covered) / 2, statistics.differences(pair).p[0, 1] < 0.05))
    return {case: Rates(*np.mean(found, axis=0)) for case, found in outcomes.items()}


@cache
def _logit(accuracy: float) -> float:
    """The mean logit that gives this accuracy over all voices."""
    return optimize.brentq(lambda mean: stats.norm(mean).expect(expit) - accuracy, -9, 9)


def main(test_sets: int) -> None:
    print("| voices | speakers | clips a voice | lowest coverage | most false winners |")
    print("|---|---|---|---|---|")
    naming = {"named": 1.0, "half of the clips": 0.5, "not named": 0.0}
    for voices, (label, named), is_unequal in itertools.product(
        LANGUAGES, naming.items(), (False, True)
    ):
        rates = [
            found
            for languages in (LANGUAGES[voices] if named == 0 else [5])
            for found in simulate(voices, languages, named, is_unequal, test_sets).values()
        ]
        coverage, false = min(r.coverage for r in rates), max(r.false_winners for r in rates)
        sizes = "unequal" if is_unequal else "40"
        print(f"| {voices} | {label} | {sizes} | {coverage:.1%} | {false:.1%} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 2000)
