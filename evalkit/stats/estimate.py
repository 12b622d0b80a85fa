"""What every method takes (a sample's moments and its scale) and gives (an estimate)."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from evalkit.core.metric import Definition, Kind

ALPHA = 0.05
ROUNDING = 1e-12  # Values that differ by less than this share of their size are equal.

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Bounds = Callable[[float], tuple[float, float]]


@dataclass(frozen=True)
class Scale:
    """The values that a metric can take. Its kind picks the method."""

    kind: Kind
    low: float = -math.inf
    high: float = math.inf

    @classmethod
    def of(cls, definition: Definition) -> Self:
        """The scale that a stored metric declares."""
        if definition.kind == "pass_fail":
            return cls("pass_fail", 0.0, 1.0)
        if definition.scale_low is None or definition.scale_high is None:
            return cls("label" if definition.kind == "label" else "unbounded")
        return cls(definition.kind, definition.scale_low, definition.scale_high)

    @property
    def span(self) -> float:
        """The distance between the ends."""
        return self.high - self.low

    @property
    def bounded(self) -> bool:
        """Whether both ends are known."""
        return math.isfinite(self.span)


PASS_FAIL = Scale("pass_fail", 0.0, 1.0)


@dataclass(frozen=True)
class Clusters:
    """How a sample's values belong together, as the calls of a session do.

    Attributes:
        count: How many independent clusters there are.
        size: The size of the cluster that a value is in, on average over the values.
        variance: The cluster-robust variance of the sample's mean.
    """

    count: int
    size: float
    variance: float


@dataclass(frozen=True)
class Sample:
    """The moments of some values, one for each case or log.

    Attributes:
        n: How many values there are.
        mean: Their mean.
        variance: Their population variance.
        skewness: Their sample skewness.
        averaged: Whether any value is itself a mean, as of a case's repeats.
        clusters: How the values belong together; None if they are independent.
        df: The most degrees of freedom that an interval may assume.
    """

    n: int
    mean: float = 0.0
    variance: float = 0.0
    skewness: float = 0.0
    averaged: bool = False
    clusters: Clusters | None = None
    df: float = math.inf

    @classmethod
    def of(cls, values: Iterable[float], averaged: bool = False) -> Self:
        """The moments of values that are in memory."""
        array = np.fromiter(values, float)
        n = len(array)
        if n == 0:
            return cls(0)
        mean, variance = float(array.mean()), float(array.var())
        skewness = 0.0
        if n > 2 and variance > 0:
            third = float((((array - mean) / math.sqrt(variance)) ** 3).mean())
            skewness = third * math.sqrt(n * (n - 1)) / (n - 2)
        return cls(n, mean, variance, skewness, averaged)

    @property
    def varies(self) -> bool:
        """Whether the values differ by more than rounding."""
        return self.n > 1 and math.sqrt(self.variance) > ROUNDING * abs(self.mean)

    def plus(self, other: "Sample") -> "Sample":
        """The size, mean and variance of both samples together."""
        n = self.n + other.n
        if n == 0:
            return self
        gap = other.mean - self.mean
        squares = self.n * self.variance + other.n * other.variance + gap**2 * self.n * other.n / n
        mean = self.mean + gap * other.n / n
        return Sample(n, mean, max(squares / n, 0.0), averaged=self.averaged or other.averaged)

    def minus(self, part: "Sample") -> "Sample":
        """The size, mean and variance of what is left when a part is taken out."""
        return self.plus(Sample(-part.n, part.mean, part.variance))


@dataclass(frozen=True)
class Estimate:
    """A number, with its interval at any level.

    Attributes:
        value: The raw estimate, or None without data.
        limits: The interval for an error rate, or None where the data cannot support one.
    """

    value: float | None = None
    limits: Bounds | None = None

    def interval(self, alpha: float = ALPHA) -> tuple[float, float] | tuple[None, None]:
        """The interval that misses the truth with probability `alpha`."""
        return (None, None) if self.limits is None else self.limits(alpha)

    def sign(self, alpha: float = ALPHA) -> int:
        """1 if the interval lies above zero, -1 if below, and otherwise 0."""
        if self.limits is None:
            return 0
        low, high = self.limits(alpha)
        return (low > 0) - (high < 0)

    @cached_property
    def p(self) -> float | None:
        """The error rate at which the interval touches zero, so that the two cannot disagree."""
        if self.limits is None:
            return None
        if not self.sign(1.0):
            return 1.0
        touches, excludes = math.log(1e-100), 0.0
        for _ in range(52):
            middle = (touches + excludes) / 2
            if self.sign(math.exp(middle)):
                excludes = middle
            else:
                touches = middle
        return math.exp(excludes)

    def one_sided_p(self, direction: int) -> float:
        """The p-value of the claim that the truth lies above zero (1) or below it (-1)."""
        if self.p is None:
            return 1.0
        return self.p / 2 if self.sign(1.0) == direction else 1 - self.p / 2

    def stretched(self, margin: float, span: float) -> "Estimate":
        """This difference with its interval longer at both ends, up to the span of its scale."""
        if (ours := self.limits) is None:
            return self

        def limits(alpha: float) -> tuple[float, float]:
            low, high = ours(alpha)
            return max(low - margin, -span), min(high + margin, span)

        return Estimate(self.value, limits)

    def covering(self, other: "Estimate") -> "Estimate":
        """This estimate, with its interval stretched to hold another's too."""
        ours, theirs = self.limits, other.limits
        if ours is None or theirs is None:
            return Estimate(self.value)

        def limits(alpha: float) -> tuple[float, float]:
            ends = (*ours(alpha), *theirs(alpha))
            return min(ends), max(ends)

        return Estimate(self.value, limits)
