import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy import stats
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.power import NormalIndPower

from evalkit.core.errors import InputError
from evalkit.stats.critical import sequential
from evalkit.stats.differences import paired_difference
from evalkit.stats.estimate import PASS_FAIL, Sample, Scale
from evalkit.stats.power import cases_needed, detectable
from evalkit.stats.sequential import ConfidenceSequence
from evalkit.stats.slicing import worse_than_rest
from evalkit.stats.verdicts import decide, decide_together, holm


def changes(fixed, broken, n=60):
    differences = Sample.of([1] * fixed + [-1] * broken + [0] * (n - fixed - broken))
    return paired_difference(differences, PASS_FAIL)


def test_holm_agrees_with_statsmodels_and_skips_what_was_not_tested():
    p_values = [0.01, 0.04, 0.03, 0.005, 0.7]
    *adjusted, untested = holm([*p_values, None])
    assert adjusted == approx(multipletests(p_values, method="holm")[1])
    assert untested is None


@given(st.lists(st.tuples(st.integers(0, 25), st.integers(0, 10)), min_size=1, max_size=6))
def test_interval_p_and_verdict_never_disagree(counts):
    decisions, _ = decide_together([changes(*pair) for pair in counts], [True] * len(counts))
    for decision in decisions:
        assert (decision.p < 0.05) == (decision.verdict != "unclear")
        assert (decision.low > 0) == (decision.verdict == "better")
        assert (decision.high < 0) == (decision.verdict == "worse")


def test_a_verdict_is_read_in_the_metrics_direction():
    assert decide(changes(20, 1)).verdict == "better"
    assert decide(changes(20, 1), higher_is_better=False).verdict == "worse"


def test_cases_needed_agrees_with_a_normal_power_analysis():
    expected = NormalIndPower().solve_power(0.1, power=0.9, alpha=0.05 / 3, ratio=0)
    assert cases_needed(2, sd=20, power=0.9, comparisons=3) == approx(expected, abs=1)


def test_the_cases_needed_give_the_promised_power():
    n = cases_needed(0.05, disagreement=0.2)
    runs = np.random.default_rng(0).multinomial(n, [0.125, 0.075, 0.8], size=1000)
    assert np.mean([changes(b, c, n).sign() == 1 for b, c, _ in runs]) == approx(0.8, abs=0.04)
    assert detectable(n, 0.2 - 0.05**2, 2, 0.05) == approx(0.05, abs=1e-4)


@pytest.mark.parametrize(
    ("difference", "options", "cause"),
    [
        (0, {"sd": 1}, "difference of 0"),
        ("5%", {"sd": 1}, "takes numbers"),
        (0.05, {"sd": 1, "scale": 5}, "lowest and the highest"),
        (0.05, {}, "disagreement="),
        (0.05, {"sd": 1, "disagreement": 0.2}, "one of"),
        (5, {"disagreement": 0.2}, "five points is 0.05"),
        (0.05, {"sd": 1, "power": 80}, "power"),
    ],
)
def test_cases_needed_refuses_what_it_cannot_plan(difference, options, cause):
    with pytest.raises(InputError, match=cause):
        cases_needed(difference, **options)


def test_the_sequence_boundary_is_where_a_normal_mixture_reaches_twenty_to_one():
    n, rho = 80, 0.03968
    total = sequential(n, 0.05) * np.sqrt(n)
    mixed = stats.norm.pdf(total, scale=np.sqrt(n + rho * n**2))
    assert mixed / stats.norm.pdf(total, scale=np.sqrt(n)) == approx(20, rel=1e-3)


def stops(differences):
    sequence = ConfidenceSequence(PASS_FAIL)
    return any(sequence.add(d) or sequence.is_clear() for d in differences.tolist())


@pytest.mark.slow
def test_looking_after_every_case_rarely_raises_a_false_alarm_and_finds_a_gain():
    random = np.random.default_rng(0)
    assert sum(map(stops, random.choice([1, -1, 0], (100, 300), p=[0.1, 0.1, 0.8]))) <= 5
    assert sum(map(stops, random.choice([1, -1, 0], (20, 300), p=[0.25, 0.05, 0.7]))) == 20


@pytest.mark.parametrize(("higher", "side"), [(True, "less"), (False, "greater")])
def test_a_slice_of_rates_gets_fishers_test(higher, side):
    part, rest = Sample.of([1] * 9 + [0] * 11), Sample.of([1] * 80 + [0] * 20)
    expected = stats.fisher_exact([[9, 11], [80, 20]], alternative=side).pvalue
    assert worse_than_rest(part, rest, PASS_FAIL, higher) == approx(expected)


@pytest.mark.parametrize(("higher", "side"), [(True, "less"), (False, "greater")])
def test_a_slice_of_scores_gets_welchs_test(higher, side):
    part, rest = [1, 3, 2, 5], [4, 6, 3, 8, 7]
    expected = stats.ttest_ind(part, rest, equal_var=False, alternative=side).pvalue
    found = worse_than_rest(Sample.of(part), Sample.of(rest), Scale("unbounded"), higher)
    assert found == approx(expected)
