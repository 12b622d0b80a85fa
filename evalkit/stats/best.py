"""Which of several variants may be the best, from their scores on each case.

A variant is out once any other is surely better. Of K variants, each of those one-sided tests is
made at 5% / K. So the best is put out with a chance under 5%, as only K - 1 tests can do that. And
K equal variants lose at most 5% of K - 1 on average, so that all but one are out with a chance of
at most 5%.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from evalkit.stats.clusters import Sums
from evalkit.stats.critical import student
from evalkit.stats.differences import paired_difference, unpaired_difference
from evalkit.stats.estimate import ALPHA, Estimate, Floats, Integers, Sample, Scale
from evalkit.stats.sequential import FIRST_LOOK

GROWTH = 0.05  # Each round of a race adds this share of the cases before it.
_FEWEST_RESULTS = 20  # Of a round, so that enough calls are under way at once.


@dataclass(frozen=True)
class CaseScores:
    """A metric's values, with a row for each variant and a column for each case.

    Attributes:
        values: NaN where a variant has none.
        anytime: For each variant, whether the number of its cases depended on their values.
        clusters: For each case, a number that those share which belong together.
    """

    values: Floats
    scale: Scale
    higher_is_better: bool
    anytime: Sequence[bool]
    clusters: Integers | None = None

    def sample(self, values: Floats) -> Sample:
        """The moments of one value for each case, less those that are missing."""
        known = ~np.isnan(values)
        values = values[known]
        if self.clusters is None or not len(values):
            sample = Sample.of(values)
        else:
            sample = Sums.of(values, self.clusters[known]).sample()
        return replace(sample, averaged=self.scale.kind == "pass_fail" and bool((values % 1).any()))

    def difference(self, variant: int, other: int) -> Estimate:
        """A variant minus another, on the cases that they share or, with none, on all."""
        anytime = self.anytime[variant] or self.anytime[other]
        pairs = self.sample(self.values[variant] - self.values[other])
        if not pairs.n:
            sides = self.sample(self.values[other]), self.sample(self.values[variant])
            return unpaired_difference(*sides, self.scale, anytime)
        estimate = paired_difference(pairs, self.scale, anytime)
        return Estimate(estimate.value) if anytime and pairs.n < FIRST_LOOK else estimate

    def beaten(self, among: Sequence[int]) -> dict[int, int]:
        """Those of some variants that cannot be the best, each with one that is surely better."""
        alpha = 2 * ALPHA / max(len(self.values), 2)
        up = 1 if self.higher_is_better else -1
        values, found = up * self.values[list(among)], {}
        for variant, own in zip(among, values, strict=True):
            leads = _standard_scores(values - own)
            # No interval is narrower than the plain normal one, so the rest need no closer look.
            for place in np.argsort(-leads)[: (leads >= student(np.inf, alpha)).sum()]:
                if self.difference(among[place], variant).sign(alpha) == up:
                    found[variant] = among[place]
                    break
        # Pairs that share different cases can beat one another in a circle.
        return found if len(found) < len(among) else {}

    def ranked(self, variants: Sequence[int]) -> list[int]:
        """Some variants, the leader first: by the cases that all of them have, if there are any."""
        known = ~np.isnan(self.values)
        scored = [variant for variant in variants if known[variant].any()]
        shared = known[scored].all(0)
        values = self.values[:, shared] if shared.any() else self.values
        down = -1 if self.higher_is_better else 1
        scored.sort(key=lambda variant: down * float(np.nanmean(values[variant])))
        return scored + [variant for variant in variants if variant not in scored]


def round_size(done: int, contenders: int, growth: float = GROWTH) -> int:
    """How many cases the next round of a race has, after so many."""
    return max(FIRST_LOOK - done, math.ceil(_FEWEST_RESULTS / contenders), int(done * growth))


def _standard_scores(differences: Floats) -> Floats:
    """Each row's mean in standard errors. A row with no values gets infinity."""
    known = ~np.isnan(differences)
    n, filled = known.sum(1), np.where(known, differences, 0.0)
    with np.errstate(divide="ignore", invalid="ignore"):
        mean = filled.sum(1) / n
        variance = np.maximum((filled**2).sum(1) / n - mean**2, 0.0)
        return np.where(n == 0, np.inf, np.where(mean > 0, mean / np.sqrt(variance / n), 0.0))
