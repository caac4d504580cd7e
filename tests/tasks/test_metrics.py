from itertools import combinations

import numpy as np
import pytest
from scipy.special import log_softmax, logsumexp
from sklearn import metrics as sk

from lidbench.tasks.metrics import detection
from lidbench.tasks.metrics.classification import classification


def random_scores(seed, trained=6, present=5, size=240):
    """Unbalanced languages, of which one is never tested; odd seeds have many tied scores."""
    rng = np.random.default_rng(seed)
    truth = rng.choice(present, size, p=rng.dirichlet([8] * present))
    logits = 1.5 * np.eye(trained)[truth] + rng.normal(size=(size, trained))
    scores = log_softmax(2 * logits, axis=1)
    return truth, np.round(scores * 2) / 2 if seed % 2 else scores


def plain_ratios(scores):
    columns = range(scores.shape[1])
    others = [logsumexp(np.delete(scores, i, axis=1), axis=1) for i in columns]
    return scores - np.column_stack(others) + np.log(len(columns) - 1)


def plain_cavg(truth, ratios, beta, threshold):
    present, accepted = np.unique(truth), ratios > threshold
    return np.mean(
        [
            1 - accepted[truth == t, t].mean()
            + beta * np.mean([accepted[truth == u, t].mean() for u in present if u != t])
            for t in present
        ]
    )  # fmt: skip


def sklearn_eer(is_target, scores):
    false_alarm, hit, _ = sk.roc_curve(is_target, scores, drop_intermediate=False)
    return np.interp(1, false_alarm + hit, false_alarm)


@pytest.mark.parametrize("seed", range(3))
def test_classification_matches_sklearn(seed):
    truth, scores = random_scores(seed)
    predicted, present = scores.argmax(axis=1), {"labels": np.unique(truth), "average": "macro"}
    found = classification(np.r_[truth, -1], np.r_[predicted, 0], list("abcdef"))
    assert (found["n"], found["out_of_set"]) == (len(truth), 1)
    assert found["accuracy"] == pytest.approx(sk.accuracy_score(truth, predicted))
    assert found["macro_f1"] == pytest.approx(sk.f1_score(truth, predicted, **present))
    assert found["uar"] == pytest.approx(sk.recall_score(truth, predicted, **present))


def test_worked_example():
    # With three languages the ratio is ln(2p / (1 - p)): accepted above 1/3, or 9/11 at beta 9.
    truth = np.array([0, 0, 1, 2])
    scores = np.log([[0.9, 0.05, 0.05], [0.3, 0.62, 0.08], [0.45, 0.5, 0.05], [0.05, 0.1, 0.85]])
    found = detection.detection_metrics(truth, scores)
    # Half of language 0 is missed and taken for 1, and all of language 1 is also taken for 0.
    assert found["cavg"] == pytest.approx((0.5 * 0.5 + 0.25 * 0.5 + 0.25 * 1) / 3)
    assert found["cprimary"] == pytest.approx((2 * found["cavg"] + (0.5 + 1) / 3) / 2)
    assert found["min_cavg"] == pytest.approx((0.25 * 0.5 + 0.25 * 1) / 3)
    assert found["eer"] == pytest.approx(0.25)
    assert found["ece"] == pytest.approx((0.1 + 0.62 + 0.5 + 0.15) / 4)
    assert detection.pair_costs(truth, scores)[0] == (0, 1, 0.25, 0.25)


def test_scores_that_say_nothing_cost_chance():
    found = detection.detection_metrics(np.arange(8) % 4, np.log(np.full((8, 4), 0.25)))
    expected = {"cavg": 0.5, "min_cavg": 0.5, "eer": 0.5, "cllr": 1, "multiclass_cllr": 2, "ece": 0}
    assert {name: found[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(4))
def test_detection_matches_the_formulas_and_sklearn(seed):
    truth, scores = random_scores(seed)
    found, ratios = (
        detection.detection_metrics(truth, scores),
        detection.log_likelihood_ratios(scores),
    )
    np.testing.assert_allclose(ratios, plain_ratios(scores), atol=1e-9)
    costs = [plain_cavg(truth, ratios, beta, np.log(beta)) for beta in (1, 9)]
    assert found["cavg"] == pytest.approx(costs[0] / 2)
    assert found["cprimary"] == pytest.approx(np.mean(costs))
    lowest = min(plain_cavg(truth, ratios, 1, threshold) for threshold in np.unique(ratios))
    assert found["min_cavg"] == pytest.approx(lowest / 2)

    is_target, trials = np.eye(5)[truth].ravel(), ratios[:, :5].ravel()
    assert found["eer"] == pytest.approx(sklearn_eer(is_target, trials))
    balance = 1 / np.bincount(is_target.astype(int))[is_target.astype(int)]
    nats = sk.log_loss(is_target, 1 / (1 + np.exp(-trials)), sample_weight=balance)
    assert found["cllr"] == pytest.approx(nats / np.log(2))


def test_multiclass_cllr_is_the_balanced_log_loss():
    truth, scores = random_scores(0)
    balance = 1 / np.bincount(truth)[truth]
    nats = sk.log_loss(truth, np.exp(scores), labels=range(6), sample_weight=balance)
    found = detection.detection_metrics(truth, scores)
    assert found["multiclass_cllr"] == pytest.approx(nats / np.log(2))


def test_ratios_of_a_certain_system_stay_exact():
    scores = np.array([[0, -900.0, -2000], [-60, -1e-26, -70]])
    np.testing.assert_allclose(detection.log_likelihood_ratios(scores), plain_ratios(scores))


@pytest.mark.parametrize("seed", range(4))
def test_pair_costs_are_the_24_worst_by_minimum(seed):
    truth, scores = random_scores(seed, trained=11, present=10, size=600)
    expected = {}
    for i, j in combinations(range(10), 2):
        rows = np.isin(truth, (i, j))
        is_first, margin = truth[rows] == i, scores[rows, i] - scores[rows, j]
        false_alarm, hit, _ = sk.roc_curve(is_first, margin)
        right = [sk.balanced_accuracy_score(is_first, says) for says in (margin > 0, margin >= 0)]
        expected[i, j] = (1 - np.mean(right), ((false_alarm + 1 - hit) / 2).min())
    found = detection.pair_costs(truth, scores)
    worst = sorted((minimum for _, minimum in expected.values()), reverse=True)[:24]
    assert [pair.minimum for pair in found] == pytest.approx(worst)
    for first, second, *costs in found:
        assert costs == pytest.approx(expected[first, second])


@pytest.mark.parametrize("seed", range(2))
def test_out_of_set_rejection_matches_sklearn(seed):
    truth, scores = random_scores(seed)
    truth[:60], scores[:60] = -1, scores[:60] - 0.5
    found, top = detection.detection_metrics(truth, scores), scores.max(axis=1)
    assert found["out_of_set_auroc"] == pytest.approx(sk.roc_auc_score(truth >= 0, top))
    assert found["out_of_set_eer"] == pytest.approx(sklearn_eer(truth >= 0, top))
    assert found["cavg"] == detection.detection_metrics(truth[60:], scores[60:])["cavg"]


def test_rejection_keeps_95_percent_of_the_trained_languages():
    found = detection.rejection(np.arange(101.0), np.array([1, 4.5, 5, 50]))
    assert found["out_of_set_rejected"] == 0.5


def test_one_language_or_none_defines_no_detection_cost():
    scores = np.log([[0.8, 0.2], [0.4, 0.6]])
    assert set(detection.detection_metrics(np.array([0, 0]), scores)) == {"ece", "multiclass_cllr"}
    assert detection.detection_metrics(np.array([-1, -1]), scores) == {}
