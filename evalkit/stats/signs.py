"""Tests on the signs of paired changes, which assume nothing of their sizes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

MOST_LISTED = 200
_STEPS = 840  # Sizes are rounded to this many steps, which is exact for halves up to eighths.


@dataclass(frozen=True)
class Changes:
    """The paired changes that are not zero, one for each independent case or cluster.

    Attributes:
        rises: How many are above zero.
        falls: How many are below.
        total: Their sum.
        squares: The sum of their squares.
        listed: The changes themselves, if there are at most MOST_LISTED.
    """

    rises: int = 0
    falls: int = 0
    total: float = 0.0
    squares: float = 0.0
    listed: Sequence[float] = ()

    def sign_p(self) -> float:
        """The two-sided p-value of the sign test: are rises as likely as falls?"""
        from scipy.special import bdtr

        return min(1.0, 2 * float(bdtr(min(self.rises, self.falls), self.rises + self.falls, 0.5)))

    def flip_p(self, direction: int) -> float:
        """The chance of a total as far up (1) or down (-1), if each change could as well be its
        opposite. That is the sign-flip test, which is exact for two runs of one system.
        """
        count, seen = self.rises + self.falls, direction * self.total
        if not count:
            return 1.0
        if count > MOST_LISTED:
            spread = math.sqrt(self.squares)
            return NormalDist().cdf((spread / math.sqrt(count) - seen) / spread)
        changes = direction * np.array(self.listed)
        sizes = np.rint(_STEPS * np.abs(changes) / np.abs(changes).max()).astype(int)
        sizes //= np.gcd.reduce(sizes)
        against = int(sizes[changes < 0].sum())
        # The chance of each sum, up to the one that was seen, of the sizes that go the other way.
        chances = np.zeros(against + 1)
        chances[0] = 1
        for size in sizes[sizes > 0]:
            chances[size:] += chances[:-size].copy()
            chances /= 2
        return float(chances.sum())
