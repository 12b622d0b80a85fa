import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy import stats
from statsmodels.stats.proportion import confint_proportions_2indep
from statsmodels.stats.weightstats import DescrStatsW

from evalkit.stats.differences import paired_difference, unpaired_difference
from evalkit.stats.estimate import PASS_FAIL, Sample, Scale
from evalkit.stats.means import mean_estimate

STARS, OPEN = Scale("bounded", 1, 5), Scale("unbounded")
SCALES = [PASS_FAIL, Scale("bounded", 0, 1), OPEN]
SCORES = [5, 4, 5, 3, 4, 4, 2, 5, 5, 3, 4, 1]
flags = st.lists(st.sampled_from([0, 1]), min_size=1, max_size=40)


def rate(passes, n):
    return Sample.of([1] * passes + [0] * (n - passes))


def changes(fixed, broken, n):
    return Sample.of([1] * fixed + [-1] * broken + [0] * (n - fixed - broken))


@pytest.mark.parametrize(("passes", "n"), [(0, 1), (1, 1), (0, 20), (7, 20), (20, 20), (286, 1319)])
def test_a_pass_rate_gets_wilsons_interval(passes, n):
    expected = stats.binomtest(passes, n).proportion_ci(method="wilson")
    assert mean_estimate(rate(passes, n), PASS_FAIL).interval() == approx(tuple(expected))


def test_a_bounded_score_is_padded_with_both_ends():
    padded = [*SCORES, 1, 5]
    expected = stats.t.interval(0.95, 13, np.mean(padded), stats.sem(padded, ddof=0))
    estimate = mean_estimate(Sample.of(SCORES), STARS)
    assert estimate.interval() == approx(expected)
    assert estimate.value == approx(np.mean(SCORES))


def test_a_symmetric_unbounded_mean_gets_the_t_interval():
    values = [1, 4, 5, 6, 9]
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert mean_estimate(Sample.of(values), OPEN).interval() == approx(tuple(expected))


def test_a_skewed_mean_gets_the_limits_that_solve_halls_transformation():
    values = np.random.default_rng(0).lognormal(size=30)
    skew = stats.skew(values, bias=False)
    ends = np.array(mean_estimate(Sample.of(values), OPEN).interval())
    u = (values.mean() - ends) / values.std(ddof=1)
    transformed = math.sqrt(30) * (u + skew * u**2 / 3 + skew**2 * u**3 / 27 + skew / 180)
    assert transformed == approx(stats.t.ppf([0.975, 0.025], 29))


def test_paired_rates_get_bonett_and_prices_interval():
    assert paired_difference(changes(8, 2, 30), PASS_FAIL).interval() == approx(
        (-0.0145, 0.3895), abs=5e-5
    )


def test_paired_scores_are_padded_with_half_a_swing_each_way():
    differences = [1, 0, 2, -1, 0, 1, 1, 0]
    padded = DescrStatsW([*differences, -4, 0, 4], weights=[1] * 8 + [0.5, 1, 0.5])
    expected = stats.t.interval(0.95, 9, padded.mean, padded.std / math.sqrt(10))
    assert paired_difference(Sample.of(differences), STARS).interval() == approx(expected)


def test_paired_unbounded_values_get_the_paired_t_test():
    before, after = np.random.default_rng(1).normal(size=(2, 15))
    expected = stats.ttest_rel(after, before)
    estimate = paired_difference(Sample.of(after - before), OPEN)
    assert estimate.interval() == approx(tuple(expected.confidence_interval()))
    assert estimate.p == approx(expected.pvalue)


@pytest.mark.parametrize(
    ("old", "new"), [((48, 80), (56, 70)), ((0, 10), (0, 20)), ((0, 5), (5, 5))]
)
def test_unpaired_rates_get_newcombes_interval(old, new):
    expected = confint_proportions_2indep(*new, *old, method="newcomb")
    assert unpaired_difference(rate(*old), rate(*new), PASS_FAIL).interval() == approx(expected)


def test_unpaired_unbounded_values_get_welchs_test():
    old, new = [3, 9, 4, 7, 12], SCORES
    expected = stats.ttest_ind(new, old, equal_var=False)
    estimate = unpaired_difference(Sample.of(old), Sample.of(new), OPEN)
    assert estimate.interval() == approx(tuple(expected.confidence_interval()))
    assert estimate.p == approx(expected.pvalue)


def test_unpaired_scores_get_welchs_test_on_padded_sides():
    old, new = [2, 3, 1, 2, 1, 5], [*SCORES, 1, 5]
    expected = stats.ttest_ind_from_stats(
        np.mean(new), np.std(new), len(new), np.mean(old), np.std(old), len(old), equal_var=False
    )
    estimate = unpaired_difference(Sample.of(old[:-2]), Sample.of(SCORES), STARS)
    assert estimate.p == approx(expected.pvalue)


@pytest.mark.parametrize("scale", SCALES)
def test_no_rows_give_no_estimate(scale):
    for estimate in (
        mean_estimate(Sample(0), scale),
        paired_difference(Sample(0), scale),
        unpaired_difference(Sample(0), rate(1, 3), scale),
    ):
        assert (estimate.value, estimate.p, *estimate.interval()) == (None,) * 4


@pytest.mark.parametrize("values", [[0.3], [0.3] * 5, [0.1 + 0.2, 0.3, 0.3]])
def test_equal_unbounded_values_give_no_interval(values):
    sample = Sample.of(values)
    assert mean_estimate(sample, OPEN).interval() == (None, None)
    assert paired_difference(sample, OPEN).interval() == (None, None)
    assert unpaired_difference(sample, sample, OPEN).interval() == (None, None)


@given(flags, flags, st.sampled_from(SCALES), st.booleans())
def test_intervals_have_width_hold_the_estimate_and_agree_with_p(old, new, scale, anytime):
    differences = Sample.of(b - a for a, b in zip(old, new, strict=False))
    for estimate in (
        mean_estimate(Sample.of(new), scale, anytime),
        paired_difference(differences, scale, anytime),
        unpaired_difference(Sample.of(old), Sample.of(new), scale, anytime),
    ):
        low, high = estimate.interval()
        if low is None:
            assert not scale.bounded
            continue
        assert low < high
        assert low <= estimate.value <= high
        assert (estimate.p < 0.05) == (low > 0 or high < 0)


@given(flags, flags)
def test_samples_join_and_part_like_their_values(first, second):
    both = Sample.of(first).plus(Sample.of(second))
    assert (both.mean, both.variance) == approx((np.mean(first + second), np.var(first + second)))
    rest = both.minus(Sample.of(first))
    assert (rest.n, rest.mean, rest.variance) == approx(
        (len(second), np.mean(second), np.var(second))
    )
