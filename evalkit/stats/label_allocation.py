"""Sharing labels out among strata, so that the interval of their mean is narrow.

This is Neyman's allocation: in proportion to a stratum's size times its standard deviation.
"""

import numpy as np

from evalkit.stats.estimate import Floats, Integers

# A stratum that has shown no mistake so far must not be starved of the labels that would find one.
_IN_PROPORTION = 0.3
# Before any label, each stratum is taken to hold mistakes on this share of all rows, so that a
# rare verdict is the less trusted. That guess weighs as much as so many labels.
_MISTAKES, _GUESS_WEIGHT = 0.05, 20


def allocate(
    sizes: Integers, taken: Integers, labelled: Integers, squares: Floats, count: int
) -> list[int]:
    """The stratum of each of the next rows to label, as far as there are rows left.

    Args:
        sizes: How many rows each stratum has.
        taken: How many of them have been chosen.
        labelled: How many of those have a label.
        squares: The sum of squared deviations of those labels, on a scale from 0 to 1.
        count: How many rows to choose.
    """
    shares, taken = sizes / sizes.sum(), taken.copy()
    wrong = np.minimum(_MISTAKES / shares, 0.5)
    variances = (squares + _GUESS_WEIGHT * wrong * (1 - wrong)) / (labelled + _GUESS_WEIGHT)
    neyman = shares * np.sqrt(variances)
    wanted = _IN_PROPORTION * shares + (1 - _IN_PROPORTION) * neyman / neyman.sum()
    chosen = []
    for _ in range(min(count, int((sizes - taken).sum()))):
        # Each stratum gets one first: without a label, it could lie anywhere on the scale.
        need = np.where(taken == 0, 2 + wanted, wanted / (taken + 0.5))
        chosen.append(int(np.argmax(np.where(taken < sizes, need, -1))))
        taken[chosen[-1]] += 1
    return chosen
