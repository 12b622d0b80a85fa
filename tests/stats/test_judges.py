import itertools

import numpy as np
import pytest
import statsmodels.api as sm
from pytest import approx
from scipy import stats
from statsmodels.stats import inter_rater

from evalkit.core.errors import InputError
from evalkit.stats.agreement import cohens_kappa, correlation, krippendorffs_alpha
from evalkit.stats.calibration import calibrated_mean
from evalkit.stats.estimate import Sample, Scale
from evalkit.stats.ranking import Preference, bradley_terry, head_to_head
from evalkit.stats.reliability import pass_at_k, pass_hat_k

_ = np.nan
# The worked example of Krippendorff's "Computing Krippendorff's Alpha-Reliability" (2011).
RATINGS = np.array(
    [
        [1, 2, 3, 3, 2, 1, 4, 1, 2, _, _, _],
        [1, 2, 3, 3, 2, 2, 4, 1, 2, 5, _, 3],
        [_, 3, 3, 3, 2, 3, 4, 2, 2, 5, 1, _],
        [1, 2, 3, 3, 2, 4, 4, 1, 2, 5, 1, _],
    ]
).T


def test_kappa_agrees_with_statsmodels():
    table = np.array([[200, 50, 10], [100, 150, 20], [0, 30, 90]])
    expected, kappa = inter_rater.cohens_kappa(table), cohens_kappa(table)
    assert kappa.value == approx(expected.kappa)
    assert kappa.interval() == approx((expected.kappa_low, expected.kappa_upp), abs=0.006)


@pytest.mark.parametrize(("nominal", "expected"), [(True, 0.743), (False, 0.849)])
def test_alpha_agrees_with_krippendorffs_example(nominal, expected):
    assert krippendorffs_alpha(RATINGS, np.ones(12), nominal).value == approx(expected, abs=5e-4)


def test_perfect_agreement_keeps_an_open_interval():
    values = np.arange(10.0)
    for estimate in (
        cohens_kappa(np.diag([5, 5])),
        krippendorffs_alpha(np.array([[0.0, 0], [1, 1]]), np.array([5, 5]), nominal=True),
        correlation(values, values, "spearman"),
    ):
        low, high = estimate.interval()
        assert low < 0.8
        assert high == estimate.value == approx(1)


def test_agreement_on_a_single_label_is_undefined():
    assert cohens_kappa(np.array([[9]])).value is None
    assert krippendorffs_alpha(np.ones((1, 2)), np.array([9]), nominal=True).value is None
    assert correlation(np.ones(9), np.arange(9.0), "pearson").value is None


def test_pearsons_interval_agrees_with_scipy():
    x, noise = np.random.default_rng(0).normal(size=(2, 400))
    expected = stats.pearsonr(x, x + noise).confidence_interval()
    assert correlation(x, x + noise, "pearson").interval() == approx(tuple(expected), abs=0.01)


def test_calibration_agrees_with_ppi_worked_on_the_raw_values():
    random = np.random.default_rng(0)
    truth = random.normal(size=500)
    judged = truth + 1 + random.normal(size=500)
    y, f, others = truth[:50], judged[:50], judged[50:]
    covariance = np.cov(y, f, ddof=0)[0, 1]
    weight = covariance / ((1 + 50 / 450) * judged.var())
    centre = (y - weight * f).mean() + weight * others.mean()
    se = np.hypot(stats.sem(y - weight * f), stats.sem(weight * others, ddof=0))

    scale = Scale("unbounded")
    found = calibrated_mean(Sample.of(y), Sample.of(f), covariance, Sample.of(others), scale, scale)
    assert found.value == approx(centre)
    assert found.interval() == approx(stats.t.interval(0.95, 49, centre, se))


@pytest.mark.parametrize(("passes", "k"), [*itertools.product(range(6), [1, 3, 5])])
def test_reliability_agrees_with_counting_subsets(passes, k):
    subsets = list(itertools.combinations([True] * passes + [False] * (5 - passes), k))
    assert pass_at_k(passes, 5, k) == approx(np.mean([any(tries) for tries in subsets]))
    assert pass_hat_k(passes, 5, k) == approx(np.mean([all(tries) for tries in subsets]))


def test_bradley_terry_agrees_with_a_binomial_regression():
    records = {"ab": (14, 6), "bc": (12, 9), "ac": (10, 0)}
    matches = [
        Preference((pair, case), *pair, float(case < won))
        for pair, (won, lost) in records.items()
        for case in range(won + lost)
    ]
    # With strengths that sum to zero, c's is minus the other two.
    design = [[1, -1], [1, 2], [2, 1]]
    fit = sm.GLM(np.array([*records.values()]) + 0.5, design, family=sm.families.Binomial()).fit()
    a, b, c = bradley_terry(matches)
    assert (a.variant, b.variant, c.variant, a.wins, a.matches) == ("a", "b", "c", 24, 30)
    assert (a.strength, b.strength) == approx(fit.params)
    assert (a.low, a.high) == approx(fit.conf_int()[0], rel=1e-4)


def test_showing_a_pair_in_both_orders_does_not_narrow_its_interval():
    once = [Preference(case, "a", "b", float(case % 3 > 0)) for case in range(30)]
    swapped = [Preference(match.case, "b", "a", 1 - match.score) for match in once]
    assert bradley_terry(once + swapped) == bradley_terry(once)


def test_ranking_intervals_hold_when_one_case_feeds_every_pair():
    random = np.random.default_rng(0)
    covered = []
    for qualities in random.normal(size=(60, 30, 5)):
        matches = [
            Preference(case, str(a), str(b), float(quality[a] > quality[b]))
            for case, quality in enumerate(qualities)
            for a, b in itertools.combinations(range(5), 2)
        ]
        covered += [standing.low <= 0 <= standing.high for standing in bradley_terry(matches)]
    assert np.mean(covered) > 0.91


def test_variants_that_never_met_cannot_be_ranked():
    with pytest.raises(InputError, match="never met"):
        bradley_terry([Preference(1, "a", "b", 1), Preference(1, "c", "d", 0)])


def test_ties_narrow_a_ranking_as_they_do_a_sign_test():
    def ranked(wins, losses):
        scores = [1] * wins + [0] * losses + [0.5] * (100 - wins - losses)
        matches = [Preference(case, "new", "old", score) for case, score in enumerate(scores)]
        first, second = bradley_terry(matches)
        return first.low > second.high, head_to_head(matches)["new", "old"].verdict

    assert ranked(16, 2) == (True, "better")  # The sign test gives 0.001.
    assert ranked(4, 0) == ranked(57, 43) == (False, "unclear")  # It gives 0.125 and 0.19.
