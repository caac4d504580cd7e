"""Among readings: which are best on test, and which dev would choose."""

from collections.abc import Hashable, Sequence

import numpy as np

from ...tasks.metrics import statistics
from .curves import ordered
from .readings import Reading
from .rows import grouped
from .stops import BUDGET_KEYS, dev_choice


def best(rivals: Sequence[Reading]) -> list[Reading]:
    """Of one place: those that no other is shown to beat, by a ranking's test. None if untested."""
    estimates = [each.estimate for each in rivals if each.estimate]
    has_few = any(not each.ranking or each.ranking.summary["too_few"] for each in rivals)
    if has_few or len(estimates) < max(2, len(rivals)):
        return []
    sign = -1 if rivals[0].higher_is_better else 1
    order = np.argsort([sign * each.value for each in rivals], kind="stable")
    tests = statistics.differences([estimates[number] for number in order], is_corrected=True)
    ranges = statistics.rank_ranges(tests.p)
    return [rivals[number] for number, (first, _) in zip(order, ranges, strict=True) if first == 1]


def alternatives(readings: Sequence[Reading], key: str | None) -> list[list[Reading]]:
    """The groups in which a choice is dev's to make, each of one place.

    They are a system's values of the key, or without a key a front-end's settings. Upstreams are
    what the test is for, unless they were selected among or form a series, as checkpoints do.
    """

    def group(reading: Reading) -> Hashable:
        return reading.place, str(reading.system) if key else reading.stop.row.front_end

    if key in BUDGET_KEYS:
        return []
    if key == "upstream":
        series = max(ordered(each.stop.value for each in readings), key=len, default={})
        readings = [
            each for each in readings if each.stop.value in series or key in each.stop.row.chosen
        ]
    unfused = (each for each in readings if not each.stop.row.is_fused)
    return [own for own in grouped(unfused, group).values() if own[1:]]


def dev_choices(groups: Sequence[Sequence[Reading]]) -> set[Reading]:
    """One of each group of `alternatives` in which dev can choose."""
    chosen = [dev_choice([each.stop for each in own]) for own in groups]
    pairs = zip(groups, chosen, strict=True)
    return {each for own, stop in pairs for each in own if each.stop is stop}
