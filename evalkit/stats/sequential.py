"""Stopping a comparison as soon as it is clear, without raising the rate of false alarms."""

from dataclasses import dataclass

from evalkit.stats.differences import paired_difference
from evalkit.stats.estimate import ALPHA, Sample, Scale

FIRST_LOOK = 10  # The sequence is asymptotic, so it is not trusted on fewer cases.


@dataclass
class ConfidenceSequence:
    """A running paired comparison of one candidate with the baseline, on one bounded metric.

    Attributes:
        scale: The metric's declared scale.
        differences: The moments of the differences so far.
    """

    scale: Scale
    differences: Sample = Sample(0)  # noqa: RUF009 (a Sample is frozen)

    def add(self, difference: float, averaged: bool = False) -> None:
        """Take the next case's candidate minus baseline, in an order fixed before the run."""
        self.differences = self.differences.plus(Sample(1, difference, averaged=averaged))

    def is_clear(self, comparisons: int = 1) -> bool:
        """Whether the interval leaves out zero, with 5% split among so many comparisons."""
        if self.differences.n < FIRST_LOOK:
            return False
        estimate = paired_difference(self.differences, self.scale, anytime=True)
        return estimate.sign(ALPHA / comparisons) != 0
