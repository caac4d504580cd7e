"""Detection and calibration metrics of language recognition, from stored scores.

`scores` is (clips, trained languages) of log-probabilities, read as log-likelihoods, and `truth`
indexes its columns. Only the languages present in `truth` are targets and non-targets.
"""

from typing import NamedTuple

import numpy as np

_CALIBRATION_BINS = 15
_LRE11_PAIRS = 24
_KEPT_IN_SET = 0.95


class PairCost(NamedTuple):
    first: int
    second: int
    actual: float
    minimum: float


class CalibrationBin(NamedTuple):
    clips: int
    confidence: float
    accuracy: float


def detection_metrics(truth: np.ndarray, scores: np.ndarray) -> dict[str, float]:
    """Every scalar metric that these clips define. A `truth` of -1 is an untrained language."""
    in_set = truth >= 0
    metrics: dict[str, float] = {}
    if not in_set.any():
        return metrics
    if not in_set.all():
        metrics |= rejection(scores[in_set].max(axis=1), scores[~in_set].max(axis=1))
    truth, scores = truth[in_set], scores[in_set]
    bins = calibration_bins(truth, scores)
    metrics["ece"] = sum(b.clips * abs(b.accuracy - b.confidence) for b in bins) / len(truth)
    metrics["multiclass_cllr"] = _balanced_mean(clip_bits(truth, scores), truth)
    if len(np.unique(truth)) < 2:
        return metrics

    ratios, is_target = trials(truth, scores)
    targets, others = ratios[is_target], ratios[~is_target]
    nats = np.logaddexp(0, -targets).mean() + np.logaddexp(0, others).mean()
    return metrics | {
        "cavg": _balanced_mean(clip_cavg(ratios, is_target), truth),
        "min_cavg": _minimum_cavg(ratios, is_target),
        "cprimary": _balanced_mean(clip_cprimary(ratios, is_target), truth),
        "eer": equal_error_rate(targets, others),
        "cllr": float(nats / (2 * np.log(2))),
    }


def log_likelihood_ratios(scores: np.ndarray) -> np.ndarray:
    """Each language against the mean likelihood of all the others."""
    rows, top = np.arange(len(scores)), scores.argmax(axis=1)
    rest = scores.copy()
    rest[rows, top] = -np.inf
    # The top language is set aside: subtracted from the total, it would leave rounding noise.
    second = rest.max(axis=1)
    log_rest = second + np.log(np.exp(rest - second[:, None]).sum(axis=1))
    relative = scores - scores[rows, top][:, None]
    likelihoods = np.exp(relative)
    others = likelihoods.sum(axis=1, keepdims=True) - likelihoods
    others[rows, top] = 1
    ratios = relative - np.log(others)
    ratios[rows, top] = scores[rows, top] - log_rest
    return ratios + np.log(scores.shape[1] - 1)


def trials(truth: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ratio of each clip for each present language, and which of these are target trials."""
    present = np.unique(truth)
    return log_likelihood_ratios(scores)[:, present], truth[:, None] == present


def clip_cavg(ratios: np.ndarray, is_target: np.ndarray) -> np.ndarray:
    """Each clip's cost; the classic Cavg is their mean within, then over, languages."""
    return _clip_cost(ratios, is_target, beta=1) / 2


def clip_cprimary(ratios: np.ndarray, is_target: np.ndarray) -> np.ndarray:
    """The same for Cprimary of LRE 2017 and 2022."""
    return (_clip_cost(ratios, is_target, beta=1) + _clip_cost(ratios, is_target, beta=9)) / 2


def clip_bits(truth: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """The same for the multiclass Cllr."""
    return -scores[np.arange(len(truth)), truth] / np.log(2)


def equal_error_rate(targets: np.ndarray, others: np.ndarray) -> float:
    """Where the miss rate meets the false-alarm rate, interpolating along the ROC curve."""
    targets, others = np.sort(targets), np.sort(others)
    thresholds = np.unique(targets)

    def share_rejected(scores: np.ndarray) -> np.ndarray:
        # The curve bends only just below and just above a target's score.
        corners = [scores.searchsorted(thresholds, side) for side in ("left", "right")]
        return np.r_[0, np.column_stack(corners).ravel() / len(scores), 1]

    miss = share_rejected(targets)
    return float(np.interp(1, miss + share_rejected(others), miss))


def pair_costs(truth: np.ndarray, scores: np.ndarray) -> list[PairCost]:
    """The 24 language pairs with the worst minimum cost, as in LRE 2011, worst first."""
    present, truth, sizes = np.unique(truth, return_inverse=True, return_counts=True)
    by_language = np.split(scores[:, present][truth.argsort()], sizes.cumsum()[:-1])
    # margins[i][j] is sorted s_i - s_j over the clips of language i.
    margins = [np.sort(own[:, i] - own.T, axis=1) for i, own in enumerate(by_language)]
    missed = np.array([((m < 0) + (m == 0) / 2).mean(axis=1) for m in margins])
    firsts, seconds = np.triu_indices(len(present), k=1)
    actual = (missed + missed.T)[firsts, seconds] / 2
    worst: list[PairCost] = []
    for pair in np.argsort(-actual, kind="stable"):
        # The minimum never exceeds the actual cost, so no later pair can enter.
        if len(worst) == _LRE11_PAIRS and actual[pair] <= worst[-1].minimum:
            break
        i, j = firsts[pair], seconds[pair]
        own, other = margins[i][j], margins[j][i]
        costs = own.searchsorted(own) / len(own) + other.searchsorted(-own, "right") / len(other)
        cost = PairCost(
            int(present[i]), int(present[j]), float(actual[pair]), float(min(costs.min(), 1) / 2)
        )
        worst = sorted([*worst, cost], key=lambda cost: -cost.minimum)[:_LRE11_PAIRS]
    return worst


def calibration_bins(truth: np.ndarray, scores: np.ndarray) -> list[CalibrationBin]:
    """The occupied bins, of equal width, of the top language's probability."""
    confidence, correct = np.exp(scores.max(axis=1)), scores.argmax(axis=1) == truth
    bins = np.searchsorted(np.linspace(0, 1, _CALIBRATION_BINS + 1)[1:-1], confidence)
    return [
        CalibrationBin(int(rows.sum()), float(confidence[rows].mean()), float(correct[rows].mean()))
        for rows in bins == np.unique(bins)[:, None]
    ]


def rejection(in_set: np.ndarray, out_of_set: np.ndarray) -> dict[str, float]:
    """How well the top language's score tells trained languages from untrained ones."""
    ordered = np.sort(out_of_set)
    beaten = (ordered.searchsorted(in_set, "left") + ordered.searchsorted(in_set, "right")) / 2
    threshold = np.quantile(in_set, 1 - _KEPT_IN_SET, method="lower")
    return {
        "out_of_set_auroc": float(beaten.mean() / len(ordered)),
        "out_of_set_eer": equal_error_rate(in_set, out_of_set),
        "out_of_set_rejected": float((out_of_set < threshold).mean()),
    }


def _clip_cost(ratios: np.ndarray, is_target: np.ndarray, beta: float) -> np.ndarray:
    accepted = ratios > np.log(beta)
    false_alarms = (accepted & ~is_target).sum(axis=1)
    return ~accepted[is_target] + beta * false_alarms / (ratios.shape[1] - 1)


def _minimum_cavg(ratios: np.ndarray, is_target: np.ndarray) -> float:
    """The classic Cavg at the best threshold shared by all languages."""
    thresholds = np.append(np.unique(ratios[is_target]), np.inf)
    cost = np.zeros(len(thresholds))
    for column, clips in enumerate(is_target.T):
        own = ratios[clips]
        targets = np.sort(own[:, column])
        others = np.sort(np.delete(own, column, axis=1), axis=None)
        cost += targets.searchsorted(thresholds) / len(targets)
        cost += 1 - others.searchsorted(thresholds) / len(others)
    return float(cost.min() / (2 * ratios.shape[1]))


def _balanced_mean(values: np.ndarray, truth: np.ndarray) -> float:
    sizes = np.bincount(truth)
    return float((values / sizes[truth]).sum() / np.count_nonzero(sizes))
