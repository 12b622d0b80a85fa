"""Stopping a comparison as soon as it is clear, without raising the rate of false alarms."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

import numpy as np

from evalkit.stats.clusters import Sums
from evalkit.stats.differences import paired_difference
from evalkit.stats.estimate import ALPHA, Estimate, Sample, Scale

FIRST_LOOK = 10  # The sequence is asymptotic, so it is not trusted on fewer cases.


@dataclass
class ConfidenceSequence:
    """A running paired comparison of one candidate with the baseline, on one metric.

    Attributes:
        scale: The metric's scale, which must be bounded.
        differences: The moments of the differences so far.
    """

    scale: Scale
    differences: Sample = Sample(0)  # noqa: RUF009 (a Sample is frozen)
    _values: list[float] = field(default_factory=list)
    _clusters: list[int] = field(default_factory=list)
    _numbers: dict[Hashable, int] = field(default_factory=dict)

    def add(self, difference: float, averaged: bool = False, cluster: Hashable = None) -> None:
        """Take the next case's candidate minus baseline, in an order fixed before the run."""
        self.differences = self.differences.plus(Sample(1, difference, averaged=averaged))
        number = len(self._values)
        self._values.append(difference)
        self._clusters.append(
            number if cluster is None else self._numbers.setdefault(cluster, number)
        )

    def is_clear(self, comparisons: int = 1) -> bool:
        """Whether the interval leaves out zero, with 5% split among so many comparisons."""
        return self.is_beyond(0, 1, comparisons) or self.is_beyond(0, -1, comparisons)

    def is_beyond(self, bound: float, direction: int, comparisons: int = 1) -> bool:
        """Whether the interval lies wholly above (1) or below (-1) a bound."""

        def holds(estimate: Estimate) -> bool:
            ends = estimate.interval(ALPHA / comparisons)
            return all(end is not None and direction * (end - bound) > 0 for end in ends)

        sample = self.differences
        if sample.n < FIRST_LOOK or not holds(paired_difference(sample, self.scale, anytime=True)):
            return False
        if not self._numbers:
            return True
        clusters = Sums.of(np.array(self._values), np.array(self._clusters)).sample().clusters
        return holds(
            paired_difference(replace(sample, clusters=clusters), self.scale, anytime=True)
        )
