"""Intervals for one variant's mean."""

import math
from functools import partial

from evalkit.stats.clusters import widened
from evalkit.stats.critical import Critical, around, critical
from evalkit.stats.estimate import Bounds, Estimate, Sample, Scale


def mean_estimate(sample: Sample, scale: Scale, anytime: bool = False) -> Estimate:
    """The mean of case values: Wilson for a plain rate, padded if bounded, otherwise Hall.

    Args:
        sample: One value for each case.
        scale: The metric's declared scale.
        anytime: Whether the sample's size depended on its values.
    """
    method = partial(_independent_mean, scale=scale, anytime=anytime)
    return widened(method, [sample], scale, cluster_padding(scale), anytime)


def cluster_padding(scale: Scale) -> float:
    """The sum of squares of half a pseudo-observation at the far end of the scale."""
    return scale.span**2 / 2 if scale.bounded else 0.0


def _independent_mean(sample: Sample, scale: Scale, anytime: bool) -> Estimate:
    n = sample.n
    if n == 0:
        return Estimate()
    if scale.kind == "pass_fail" and not sample.averaged:
        return Estimate(sample.mean, wilson(sample, critical(n, sample.df, anytime)))
    if scale.bounded:
        centre, se = padded_at_ends(sample, scale)
        reach = critical(n, min(n + 1, sample.df), anytime)
        return Estimate(sample.mean, around(centre, se, reach, scale.low, scale.high))
    if not sample.varies:
        return Estimate(sample.mean)
    return Estimate(sample.mean, _hall(sample, scale, critical(n, n - 1, anytime)))


def wilson(sample: Sample, reach: Critical) -> Bounds:
    """Wilson's score interval for a rate."""
    n, rate = sample.n, sample.mean

    def limits(alpha: float) -> tuple[float, float]:
        z = reach(alpha)
        centre = (n * rate + z**2 / 2) / (n + z**2)
        margin = z * math.sqrt(max(n * rate * (1 - rate), 0.0) + z**2 / 4) / (n + z**2)
        # At a rate of 0 or 1, rounding could leave the rate itself outside.
        return max(min(centre - margin, rate), 0.0), min(max(centre + margin, rate), 1.0)

    return limits


def padded(sample: Sample, middle: float, squares: float) -> tuple[float, float]:
    """The centre and standard error once pseudo-observations of weight 2 are added.

    They stand for the rare outcome that a small sample has not met yet.

    Args:
        sample: The real observations.
        middle: The mean of the pseudo-observations.
        squares: Their sum of squared deviations.
    """
    both = sample.plus(Sample(2, middle, squares / 2))
    return both.mean, math.sqrt(both.variance / both.n)


def padded_at_ends(sample: Sample, scale: Scale) -> tuple[float, float]:
    """The centre and standard error with one pseudo-observation at each end of the scale."""
    return padded(sample, (scale.low + scale.high) / 2, scale.span**2 / 2)


def _hall(sample: Sample, scale: Scale, reach: Critical) -> Bounds:
    """Hall's skew-corrected t, since costs and latencies have a long right tail."""
    n, skew = sample.n, sample.skewness
    sd = math.sqrt(sample.variance * n / (n - 1))

    def shift(t: float) -> float:
        if abs(skew) < 1e-6:
            return t / math.sqrt(n)
        return 3 / skew * (math.cbrt(1 + skew * (t / math.sqrt(n) - skew / (6 * n))) - 1)

    def limits(alpha: float) -> tuple[float, float]:
        t = reach(alpha)
        low = sample.mean - sd * shift(t)
        # An import may hold negative costs, such as refunds, which disprove the floor.
        floor = scale.low if sample.mean > scale.low else -math.inf
        return max(low, floor), sample.mean - sd * shift(-t)

    return limits
