import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy import stats

from evalkit.stats.signs import Changes


def changes_of(values):
    values = np.array(values, float)
    return Changes(sum(values > 0), sum(values < 0), values.sum(), values @ values, values[:200])


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([-4, -2, -1, -0.5, 0.5, 1, 3]), min_size=2, max_size=9))
def test_the_sign_flip_test_equals_scipys_over_all_flips(values):
    for direction, side in {1: "greater", -1: "less"}.items():
        exact = stats.permutation_test(
            [values], np.sum, permutation_type="samples", alternative=side
        )
        assert changes_of(values).flip_p(direction) == approx(exact.pvalue)


def test_many_equal_changes_give_the_binomial_test():
    changes = changes_of([1] * 140 + [-1] * 170)
    assert changes.flip_p(-1) == approx(stats.binom.cdf(140, 310, 0.5), rel=0.01)
    assert changes.sign_p() == approx(stats.binomtest(140, 310).pvalue)
