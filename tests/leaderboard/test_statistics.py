import runpy
from pathlib import Path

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
    return statistics.estimate(found, np.bincount(group), is_proportion=True)


def speakers(rng, unequal):
    sizes = np.ceil(rng.lognormal(2.5, 1, 30)).astype(int) if unequal else 20
    return np.repeat(np.arange(30), sizes)


@pytest.mark.parametrize(
    ("voices", "languages", "named", "is_unequal"),
    [(5, 5, 1, False), (9, 5, 1, True), (30, 5, 1, True), (30, 10, 0.5, False),
     (5, 2, 0, True), (9, 9, 0, False), (30, 30, 0, True)],
)  # fmt: skip
@pytest.mark.slow(after=3)
def test_intervals_cover_and_equal_systems_get_no_winner(voices, languages, named, is_unequal):
    script = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "intervals.py"))
    rates = script["simulate"](voices, languages, named, is_unequal, test_sets=120)
    coverage, false_winners = np.mean(list(rates.values()), axis=0)
    assert coverage >= 0.92
    assert false_winners <= 0.06


def test_500_voices_get_wilsons_interval_at_the_jackknifes_sample_size():
    rng = np.random.default_rng(0)
    sizes = np.ceil(rng.lognormal(2.5, 1, 500)).astype(int)
    group = np.repeat(np.arange(500), sizes)
    hits = rng.random(len(group)) < expit(rng.normal(1.5, 1, 500))[group]
    without = (hits.sum() - np.bincount(group, hits)) / (len(hits) - sizes)
    size = hits.var() / (499 * without.var())
    expected = statistics.wilson(hits.mean(), size, stats.t.ppf(0.975, 499))
    assert statistics.interval(accuracy(group, hits)) == pytest.approx(expected)


@pytest.mark.parametrize(("unequal", "logit"), [(False, 1.5), (True, 1.5)])
def test_intervals_cover_the_truth_over_seeds_too(unequal, logit, seed_spread=0.3):
    rng, covered = np.random.default_rng(0), []
    truth = stats.norm(logit, np.hypot(1, seed_spread)).expect(expit)
    for _ in range(1000):
        group = speakers(rng, unequal)
        voices, seeds = rng.normal(logit, 1, 30)[group], rng.normal(0, seed_spread, 3)
        hits = [rng.random(len(group)) < expit(voices + s) for s in seeds]
        low, high = statistics.interval(accuracy(group, *hits))
        covered.append(low <= truth <= high)
    assert 0.92 <= np.mean(covered) <= 0.98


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


def holm(p):
    return np.minimum(p * statistics._holm_factors(p), 1)


def test_holm_and_rank_ranges_by_hand():
    p = np.array([[1, 0.04, 0.01], [0.04, 1, 0.03], [0.01, 0.03, 1]])
    adjusted = holm(p)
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


def groups_of(*clips):
    """From `language:speaker`, where the speaker may be missing."""
    rows = [(clip[0], clip[2:] or None) for clip in clips]
    table = pl.DataFrame(rows, {"language": pl.String, "speaker": pl.String}, orient="row")
    found = Scores(table, LANGUAGES).groups()
    return found.index.tolist(), found.unit, found.too_few


def test_what_is_resampled():
    assert groups_of("a:x", "b:x", "a:y") == ([0, 0, 1], "speakers", "2 speakers")
    assert groups_of(*"abcdea") == ([0, 1, 2, 3, 4, 0], "languages", None)
    assert groups_of("a", "a") == ([0, 0], "languages", "1 language")
    # The unnamed clip may be x's, and x also speaks b.
    index, unit, _ = groups_of("a", "a:x", "b:x", "b:y", "a:z")
    assert (index, unit) == ([0, 0, 0, 1, 0], "speakers and languages")
    # One stray clip neither costs a language its speakers nor counts as another.
    assert groups_of("a", *(f"a:{n}" for n in range(30))) == ([0, *range(30)], "speakers", None)
    assert groups_of("a", *["a:w", "a:x", "a:y", "a:z"] * 8)[2] == "4 speakers"


@pytest.mark.parametrize("seed", range(20))
def test_no_voice_is_split_however_many_clips_lose_their_names(seed):
    rng = np.random.default_rng(seed)
    voice = rng.integers(12, size=100)
    language = np.where(voice == 0, rng.integers(6, size=100), voice % 6)
    is_named = (voice == 0) | (rng.random(100) < rng.choice([0, 0.5, 1], 6)[language])
    clips = [f"{x}:{v}" if n else str(x) for x, v, n in zip(language, voice, is_named, strict=True)]
    index = np.array(groups_of(*clips)[0])
    assert all(len(set(index[voice == v])) <= 1 for v in range(12))


@pytest.mark.parametrize("voices", [1, 2, 3, 4])
def test_no_gap_is_real_on_under_five_voices(voices):
    group, luck = np.arange(4000) % voices, np.random.default_rng(0).random(4000)
    good, poor = (accuracy(group, luck < level) for level in (0.95, 0.2))
    tests = statistics.differences([good, poor])
    assert tests.p[0, 1] > 0.1
    assert tests.margin[0, 1] >= tests.difference[0, 1]
    assert statistics.interval(good)[0] < 0.5


def test_a_margin_is_below_its_gap_just_when_the_corrected_test_says_so():
    rng, group = np.random.default_rng(0), np.arange(600) // 20
    systems = [accuracy(group, rng.random(600) < level) for level in np.linspace(0.6, 0.8, 48)]
    plain, corrected = (statistics.differences(systems, flag) for flag in (False, True))
    np.testing.assert_allclose(corrected.p, holm(plain.p))
    assert ((plain.p < 0.05) & (corrected.p >= 0.05)).any() and (corrected.p < 0.05).any()
    assert (corrected.margin > plain.margin)[corrected.p < 0.05].all()
    for tests in (plain, corrected):
        assert ((tests.margin < abs(tests.difference)) == (tests.p < 0.05)).all()


def test_beating_a_system_beats_those_that_it_beats():
    p = np.array([[1, 0.01, 0.2], [0.01, 1, 0.01], [0.2, 0.01, 1]])
    assert statistics.rank_ranges(p) == [(1, 1), (2, 2), (3, 3)]


def test_three_clips_to_none_prove_nothing():
    tests = statistics.differences([accuracy(np.arange(3), np.full(3, hit)) for hit in (1, 0)])
    assert tests.p[0, 1] == pytest.approx(stats.binomtest(3, 3).pvalue)
    assert tests.difference[0, 1] - tests.margin[0, 1] <= 0


def test_a_sum_of_perfect_scores_on_few_voices_is_not_certain():
    perfect = statistics.estimate([(1.0, np.ones(5))], 100, is_proportion=True)
    total = statistics.weighted_sum(1.0, [perfect], np.ones(1), np.arange(5))
    assert statistics.interval(total)[0] == pytest.approx(statistics.interval(perfect)[0])
    assert statistics.interval(total)[0] < 0.97
