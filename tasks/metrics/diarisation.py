"""The diarisation error rate, with no collar and with overlapping turns counted."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ..rttm import Turn

RATES = ("der", "language_error", "missed", "false_alarm")


def diarisation_error(reference: Sequence[Turn], found: Sequence[Turn]) -> dict[str, float]:
    """`RATES`, as shares of the reference's `seconds`, of which there must be some.

    `der` first pairs the two sides' languages as well as can be. `language_error` goes by name.
    """
    from scipy.optimize import linear_sum_assignment  # slow to import, and metrics are not

    edges = np.unique([time for turn in (*reference, *found) for time in turn[:2]])
    names = sorted({turn.language for turn in (*reference, *found)})
    truth, answer = (_activity(turns, names, edges) for turns in (reference, found))
    lengths, surplus = np.diff(edges), answer.sum(axis=0) - truth.sum(axis=0)
    seconds, shared = truth.sum(axis=0) @ lengths, (truth * lengths) @ answer.T
    missed, false_alarm = (-surplus).clip(0) @ lengths, surplus.clip(0) @ lengths
    paired = shared[linear_sum_assignment(shared, maximize=True)].sum()
    errors = seconds + false_alarm - paired, seconds + false_alarm - shared.trace()
    rates = (float(max(0, each) / seconds) for each in (*errors, missed, false_alarm))
    return dict(zip(RATES, rates, strict=True)) | {"seconds": float(seconds)}


def pooled(errors: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Of several recordings together."""
    errors = list(errors)
    seconds = sum(each["seconds"] for each in errors)
    rates = {name: sum(each[name] * each["seconds"] for each in errors) / seconds for name in RATES}
    return rates | {"seconds": seconds}


def _activity(turns: Sequence[Turn], names: list[str], edges: np.ndarray) -> np.ndarray:
    """`(languages, stretches between edges)`."""
    active = np.zeros((len(names), len(edges) - 1))
    for start, end, language in turns:
        active[names.index(language), slice(*np.searchsorted(edges, [start, end]))] = 1
    return active
