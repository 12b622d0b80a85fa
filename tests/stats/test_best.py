import numpy as np
import pytest

from evalkit.stats.best import CaseScores
from evalkit.stats.estimate import PASS_FAIL


def draw(seed, rates, cases=150):
    return (np.random.default_rng(seed).random((len(rates), cases)) < np.c_[rates]).astype(float)


@pytest.mark.parametrize("count", [2, 5])
def test_equal_variants_seldom_give_a_lone_winner_or_lose_a_given_one(count):
    beaten = [
        CaseScores(draw(seed, [0.6] * count), PASS_FAIL, True, [False] * count).beaten(range(count))
        for seed in range(600)
    ]
    # 5%, and two standard errors of the simulation.
    assert np.mean([len(each) == count - 1 for each in beaten]) < 0.068
    assert np.mean([0 in each for each in beaten]) < 0.068


def test_variants_with_no_case_in_common_are_compared_unpaired():
    values = draw(0, [0.9, 0.3])
    values[0, :75] = values[1, 75:] = np.nan
    assert CaseScores(values, PASS_FAIL, True, [False] * 2).beaten([0, 1]) == {1: 0}
    assert CaseScores(values, PASS_FAIL, False, [False] * 2).beaten([0, 1]) == {0: 1}
