import numpy as np
import polars as pl
import pytest
from scipy import stats
from scipy.special import expit

from lidbench.leaderboard.record import storage
from lidbench.tasks.metrics import METRICS, compute_metrics, jackknife, statistics
from lidbench.tasks.metrics.scores import Scores

from .synthetic import LANGUAGES, clip_table, made_up_scores


def accuracy(group, *correct_by_seed):
    ones = np.ones(len(group))
    found = [statistics.leave_one_out(group, 0 * group, hit, ones) for hit in correct_by_seed]
    return statistics.estimate(found, len(group), is_proportion=True)


def speakers(rng, unequal):
    sizes = np.ceil(rng.lognormal(2.5, 1, 30)).astype(int) if unequal else 20
    return np.repeat(np.arange(30), sizes)


@pytest.mark.parametrize(
    ("unequal", "logit", "seed_spread", "lowest"),
    [(False, 1.5, 0, 0.92), (False, 3.5, 0, 0.92), (False, 1.5, 0.3, 0.92),
     (True, 1.5, 0, 0.90), (True, 3.5, 0, 0.90), (True, 1.5, 0.3, 0.90)],
)  # fmt: skip
def test_intervals_cover_the_truth_with_30_speakers(unequal, logit, seed_spread, lowest):
    rng, covered = np.random.default_rng(0), []
    truth = stats.norm(logit, np.hypot(1, seed_spread)).expect(expit)
    for _ in range(1000):
        group = speakers(rng, unequal)
        voices, seeds = rng.normal(logit, 1, 30)[group], rng.normal(0, seed_spread, 3)
        hits = [
            rng.random(len(group)) < expit(voices + s) for s in seeds[: 3 if seed_spread else 1]
        ]
        low, high = statistics.interval(accuracy(group, *hits))
        covered.append(low <= truth <= high)
    assert lowest <= np.mean(covered) <= 0.98


@pytest.mark.parametrize("unequal", [False, True])
def test_equal_systems_rarely_differ_and_unequal_ones_do(unequal):
    rng, p = np.random.default_rng(1), []
    for _ in range(500):
        group = speakers(rng, unequal)
        voices, systems = rng.normal(1.5, 1, 30), []
        for advantage in (0, 0, 1.5):
            own = (voices + advantage + rng.normal(0, 0.5, 30))[group]
            hits = [rng.random(len(group)) < expit(own + s) for s in rng.normal(0, 0.1, 3)]
            systems.append(accuracy(group, *hits))
        p.append(statistics.differences(systems).p[0, 1:])
    false_alarms, power = (np.array(p) < 0.05).mean(axis=0)
    assert 0.015 <= false_alarms <= 0.07
    assert power > 0.9


def test_a_mean_gets_the_textbook_interval_and_paired_test():
    a, b = np.random.default_rng(2).normal(size=(2, 25))
    group, estimates = np.arange(25), []
    for values in (a, b):
        value, left_out = statistics.leave_one_out(group, 0 * group, values, np.ones(25))
        estimates.append(statistics.estimate([(value, left_out)], 25, is_proportion=False))
    tests, paired = statistics.differences(estimates), stats.ttest_rel(a, b)
    assert statistics.interval(estimates[0]) == pytest.approx(
        stats.ttest_1samp(a, 0).confidence_interval()
    )
    assert tests.p[0, 1] == pytest.approx(paired.pvalue)
    assert tests.difference[0, 1] + tests.margin[0, 1] == pytest.approx(
        paired.confidence_interval().high
    )


@pytest.mark.parametrize(("only_a", "only_b"), [(4, 0), (7, 0), (30, 15), (20, 20)])
def test_clip_pairs_agree_with_exact_mcnemar(only_a, only_b):
    a, b = np.ones((2, 1000), bool)
    b[:only_a], a[100 : 100 + only_b] = False, False
    p = statistics.differences([accuracy(np.arange(1000), hit) for hit in (a, b)]).p[0, 1]
    assert p == pytest.approx(stats.binomtest(only_a, only_a + only_b).pvalue, abs=0.01)


def test_a_perfect_score_still_has_an_interval():
    low, high = statistics.interval(accuracy(np.arange(200), np.ones(200)))
    wilson = stats.binomtest(200, 200).proportion_ci(method="wilson")
    assert (low, high) == pytest.approx(wilson, abs=1e-3)


def test_seeds_that_disagree_widen_the_interval():
    luck, group = np.random.default_rng(3).random(600), np.arange(600) // 20
    steady, erratic = (
        np.ptp(statistics.interval(accuracy(group, *(luck < level for level in levels))))
        for levels in ((0.8, 0.8, 0.8), (0.7, 0.8, 0.9))
    )
    assert erratic > 3 * steady


def test_holm_and_rank_ranges_by_hand():
    p = np.array([[1, 0.04, 0.01], [0.04, 1, 0.03], [0.01, 0.03, 1]])
    adjusted = statistics.holm(p)
    np.testing.assert_allclose(adjusted, [[1, 0.06, 0.03], [0.06, 1, 0.06], [0.03, 0.06, 1]])
    assert statistics.rank_ranges(adjusted) == [(1, 2), (1, 3), (2, 3)]


@pytest.mark.parametrize(
    "metric", ["accuracy", "uar", "macro_f1", "cavg", "cprimary", "multiclass_cllr"]
)
def test_the_jackknife_equals_scoring_without_each_speaker(metric):
    # In 7 speakers, three are alone in their language; the costs need every language to stay.
    clips = clip_table(90, 7 if METRICS[metric].is_proportion else 12)
    table = storage.score_table(clips, made_up_scores(clips, 1.0), LANGUAGES)
    group = table["speaker"].rank("dense").to_numpy().astype(int) - 1
    value, left_out = jackknife(metric, Scores(table, LANGUAGES), group)
    assert value == pytest.approx(compute_metrics(table, LANGUAGES)[metric])
    without = [compute_metrics(table.filter(group != g), LANGUAGES) for g in np.unique(group)]
    assert left_out == pytest.approx([metrics[metric] for metrics in without])


@pytest.mark.parametrize(
    ("num_speakers", "recordings", "expected"),
    [(10, 60, ("speakers", 10, None)), (9, 60, ("clips", 60, "9 speakers")),
     (0, 20, ("recordings", 20, None)), (0, 1, ("clips", 60, "1 recording")),
     (0, 60, ("clips", 60, None))],
)  # fmt: skip
def test_what_is_resampled(num_speakers, recordings, expected):
    clips = clip_table(60, num_speakers, content=pl.Series(np.arange(60) % recordings).cast(str))
    groups = Scores(clips, LANGUAGES).groups()
    assert (groups.unit, len(set(groups.index)), groups.too_few) == expected


def test_three_clips_to_none_prove_nothing():
    tests = statistics.differences([accuracy(np.arange(3), np.full(3, hit)) for hit in (1, 0)])
    assert tests.p[0, 1] == pytest.approx(stats.binomtest(3, 3).pvalue)
    assert tests.difference[0, 1] - tests.margin[0, 1] <= 0
