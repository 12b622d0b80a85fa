"""Values that belong together, such as the calls of a session or the questions on a document.

An interval for such values covers three: the one that takes them as independent, the
cluster-robust t interval, and the usual method on as many independent values as would tell as
much. The last allows for a rare outcome that takes a whole cluster.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from evalkit.stats.critical import around, critical
from evalkit.stats.estimate import Clusters, Estimate, Floats, Sample, Scale

# A variance below this share of the squared mean is the rounding of the sums.
_NOISE = 1e-10


class Sums(NamedTuple):
    """Sums over clusters, of which each has a weight `a` and a weighted total `b`.

    A cluster's weight is its number of values or, if all clusters are to weigh the same, 1.

    Attributes:
        squares: The weighted sum of the squares of single values.
        weights: The sum of the squared weights of single values.
    """

    clusters: float = 0
    a: float = 0
    b: float = 0
    aa: float = 0
    ab: float = 0
    bb: float = 0
    aaa: float = 0
    squares: float = 0
    weights: float = 0

    @classmethod
    def of(cls, values: Floats, clusters: NDArray[Any]) -> Self:
        """The sums of values that are in memory, each with any id of its cluster."""
        codes = np.unique(clusters, return_inverse=True)[1]
        a, b = np.bincount(codes).astype(float), np.bincount(codes, values)
        sums = (a.sum(), b.sum(), a @ a, a @ b, b @ b, (a**3).sum(), values @ values, a.sum())
        return cls(len(a), *map(float, sums))

    def sample(self) -> Sample:
        """The sample that was summed."""
        if round(self.clusters) < 1:
            return Sample(0)
        mean, n, count = self.b / self.a, round(self.a**2 / self.weights), round(self.clusters)
        variance = self.squares / self.a - mean**2
        sample = Sample(n, mean, variance if variance > _NOISE * mean**2 else 0.0)
        if count >= n and math.isclose(self.aa, self.weights):
            return sample
        residuals = max(self.bb - 2 * mean * self.ab + mean**2 * self.aa, 0.0)
        robust = 0.0
        if count > 1 and sample.variance:
            # Residuals are measured from a mean that large clusters pull towards themselves. This
            # is the share of their variance that is left, if a cluster's values move as one.
            left = 1 - 2 * self.aaa / (self.a * self.aa) + self.aa / self.a**2
            robust = residuals / self.a**2 / min(left, 1 - 1 / count)
        return replace(sample, clusters=Clusters(count, n * self.aa / self.a**2, robust))


def effective(sample: Sample, padding: float) -> Sample:
    """As many independent values as tell as much as these, on a bounded scale.

    Args:
        sample: The values.
        padding: The sum of squares of a pseudo-observation that takes its whole cluster along.
            It decides where the values vary too little to show how alike a cluster's are.
    """
    if (clusters := sample.clusters) is None:
        return sample
    alone = sample.n * sample.variance + padding
    design_effect = clusters.size
    if alone and clusters.count > 1:
        design_effect = (sample.n**2 * clusters.variance + padding * clusters.size) / alone
    n = max(1, round(sample.n / max(design_effect, 1)))
    return replace(sample, n=n, clusters=None, df=degrees_of_freedom(sample) or math.inf)


def degrees_of_freedom(sample: Sample) -> int:
    """One less than the number of clusters, of which unequal ones count as fewer."""
    if (clusters := sample.clusters) is None:
        return sample.n - 1
    return min(clusters.count - 1, max(round(sample.n / clusters.size) - 1, 1))


def widened(
    method: Callable[..., Estimate],
    samples: Sequence[Sample],
    scale: Scale,
    padding: float,
    anytime: bool,
) -> Estimate:
    """A method's estimate, with an interval that allows for its samples' clusters.

    Args:
        method: Takes the samples as independent values.
        samples: One sample, or two whose difference is wanted.
        scale: The values that the estimate can take.
        padding: As for `effective`.
        anytime: Whether the samples' sizes depended on their values.
    """
    estimate = method(*samples)
    if estimate.value is None or not any(sample.clusters for sample in samples):
        return estimate
    fewer = (effective(s, padding) if scale.bounded else _as_clusters(s) for s in samples)
    estimate = estimate.covering(method(*fewer))
    parts = [(_variance(sample), degrees_of_freedom(sample)) for sample in samples]
    variance = sum(part for part, _ in parts)
    if not variance or not all(df for _, df in parts):
        return estimate
    df = 1 / sum((part / variance) ** 2 / df for part, df in parts)
    reach = critical(min(sample.n for sample in samples), df, anytime)
    centre = estimate.value or 0.0
    low = scale.low if centre >= scale.low else -math.inf
    robust = around(centre, math.sqrt(variance), reach, low, scale.high)
    return estimate.covering(Estimate(centre, robust))


def _variance(sample: Sample) -> float:
    """The variance of the mean."""
    return sample.clusters.variance if sample.clusters else sample.variance / max(sample.n - 1, 1)


def _as_clusters(sample: Sample) -> Sample:
    """An independent value for each cluster, whose mean is as uncertain as this sample's."""
    if sample.clusters is None:
        return sample
    df = degrees_of_freedom(sample)
    variance = max(sample.clusters.variance, sample.variance / sample.n)
    return Sample(df + 1, sample.mean, variance * df, sample.skewness)
