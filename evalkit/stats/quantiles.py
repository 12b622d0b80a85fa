"""Intervals for a quantile, from order statistics, and for the difference between two."""

import math
from typing import NamedTuple

import numpy as np

from evalkit.stats.clusters import Sums, effective
from evalkit.stats.critical import critical
from evalkit.stats.estimate import PASS_FAIL, Estimate, Floats, Integers, Scale
from evalkit.stats.means import cluster_padding


class Values(NamedTuple):
    """Single values, each with the number of its cluster. Paired sides share those numbers."""

    values: Floats
    clusters: Integers


def quantile_estimate(data: Values, q: float, scale: Scale, anytime: bool = False) -> Estimate:
    """The quantile `q`. Too few values leave an end of its interval at the end of the scale."""
    if not len(data.values):
        return Estimate()
    from scipy.stats import binom

    ordered = np.sort(data.values)
    value = float(np.quantile(ordered, q))
    above = Sums.of((data.values > value).astype(float), data.clusters).sample()
    independent = effective(above, cluster_padding(PASS_FAIL))
    n, reach = independent.n, critical(independent.n, independent.df, anytime)
    step = len(ordered) / n

    def limits(alpha: float) -> tuple[float, float]:
        tail = max(math.erfc(reach(alpha) / math.sqrt(2)) / 2, 1e-300)
        below, beyond = binom.ppf(tail, n, [q, 1 - q])
        low = ordered[math.floor((below - 1) * step)] if below else min(scale.low, ordered[0])
        high = ordered[-1 - math.floor((beyond - 1) * step)] if beyond else scale.high
        return min(float(low), value), max(float(high), value)

    return Estimate(value, limits)


def quantile_difference(
    old: Values, new: Values, q: float, scale: Scale, paired: bool, anytime: bool = False
) -> Estimate:
    """The candidate's quantile minus the baseline's, from the margins of the two.

    If paired, they shrink as far as the same cases lie beyond the quantile on both sides.
    """
    before, after = (quantile_estimate(side, q, scale, anytime) for side in (old, new))
    if before.value is None or after.value is None or not (before.limits and after.limits):
        return Estimate()
    was, now, of_old, of_new = before.value, after.value, before.limits, after.limits
    shrink = math.sqrt(1 - _correlation(old, new, was, now)) if paired else 1.0

    def limits(alpha: float) -> tuple[float, float]:
        (old_low, old_high), (new_low, new_high) = of_old(alpha), of_new(alpha)
        return (
            now - was - shrink * math.hypot(now - new_low, old_high - was),
            now - was + shrink * math.hypot(new_high - now, was - old_low),
        )

    return Estimate(now - was, limits)


def _correlation(old: Values, new: Values, was: float, now: float) -> float:
    """That of the clusters' counts beyond each side's quantile, padded with two that differ."""
    size = max(old.clusters.max(), new.clusters.max()) + 1

    def residuals(side: Values, quantile: float) -> Floats:
        above = side.values > quantile
        return np.bincount(side.clusters, above - above.mean(), size).astype(float)

    first, second = residuals(old, was), residuals(new, now)
    return max(float(first @ second) / math.sqrt((first @ first + 2) * (second @ second + 2)), 0.0)
