"""How far raters agree: kappa, Krippendorff's alpha and correlations.

Each takes `independent`, the share of the rated rows that are not repeats of another.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from evalkit.stats.critical import student
from evalkit.stats.estimate import Estimate, Floats

Correlation = Literal["pearson", "spearman", "kendall"]
_DRAWS, _RESAMPLES, _LARGEST_RESAMPLE = 2000, 150, 2000


def cohens_kappa(table: NDArray[Any], independent: float = 1.0) -> Estimate:
    """Agreement beyond chance, from a square table of counts. Undefined if one label is all."""
    if table.sum() == 0 or table.diagonal().max() == table.sum():
        return Estimate()
    return _resampled(_kappa, table, 1 / table.size, independent)


def _kappa(table: NDArray[Any]) -> float:
    shares = table / table.sum()
    chance = shares.sum(axis=0) @ shares.sum(axis=1)
    return float((shares.trace() - chance) / (1 - chance))


def krippendorffs_alpha(
    ratings: Floats, counts: NDArray[Any], nominal: bool, independent: float = 1.0
) -> Estimate:
    """Agreement among any number of raters, with gaps allowed.

    Args:
        ratings: A row for each pattern of ratings and a column for each rater, NaN for no rating.
        counts: How many cases have each pattern.
        nominal: Whether the ratings are codes of labels, not scores whose distance counts.
        independent: The share of the rows that are not repeats.
    """
    usable = (~np.isnan(ratings)).sum(axis=1) > 1
    ratings, counts = ratings[usable], counts[usable]
    levels = np.unique(ratings[~np.isnan(ratings)])
    if len(levels) < 2:
        return Estimate()
    # Half a case of utter disagreement keeps the interval open when the raters always agree.
    clash = np.full(ratings.shape[1], np.nan)
    clash[:2] = levels[0], levels[-1]
    ratings = np.vstack([ratings, clash])
    rated = ~np.isnan(ratings)

    # With labels as one-hot points, both kinds of disagreement are squared distances.
    if nominal:
        points = (ratings[..., None] == levels).astype(float)
    else:
        points = np.where(rated, ratings - levels.mean(), 0.0)[..., None]
    sizes, sums, squares = rated.sum(axis=1), points.sum(axis=1), (points**2).sum(axis=(1, 2))
    within = (sizes * squares - (sums**2).sum(axis=1)) / (sizes - 1)

    def alpha(weights: Floats) -> float:
        total = weights @ sizes
        between = total * (weights @ squares) - ((weights @ sums) ** 2).sum()
        return float(1 - (total - 1) * (weights @ within) / between)

    prior = np.append(np.zeros(len(counts)), 0.5)
    return _resampled(alpha, np.append(counts, 0.0), prior, independent)


def _resampled(
    statistic: Callable[[Floats], float], counts: Floats, prior: Floats | float, independent: float
) -> Estimate:
    """A statistic of counts, with an interval from seeded Dirichlet draws of their shares."""
    value = statistic(counts)

    @cache
    def draws() -> list[float]:
        random, weights = np.random.default_rng(0), independent * counts + prior
        return [statistic(random.gamma(weights)) for _ in range(_DRAWS)]

    def limits(alpha: float) -> tuple[float, float]:
        low, high = np.clip(np.quantile(draws(), [alpha / 2, 1 - alpha / 2]), -1, 1)
        return min(float(low), value), max(float(high), value)

    return Estimate(value, limits)


def correlation(
    first: Floats, second: Floats, method: Correlation, independent: float = 1.0
) -> Estimate:
    """A correlation, with an interval on Fisher's z scale. Kendall's is tau-b."""
    n, r = round(independent * len(first)), _correlate(first, second, method)
    if r is None or n < 5:
        return Estimate(r)
    if_normal = {
        "pearson": 1 / (n - 3),
        "spearman": (1 + r**2 / 2) / (n - 3),
        "kendall": 0.437 / (n - 4),
    }

    def fisher(r: float) -> float:
        # A perfect correlation has an infinite z, and would get an interval of no width.
        return math.atanh(math.copysign(1 - 1 / n, r) if 1 - abs(r) < 1e-9 else r)

    @cache
    def variance() -> float:
        # Ratings with many ties vary more than normal scores would, which resampling shows.
        size, in_order = min(n, _LARGEST_RESAMPLE), np.lexsort((first, second))
        picks = np.random.default_rng(0).choice(in_order, size=(_RESAMPLES, size))
        again = [fisher(_correlate(first[pick], second[pick], method) or 0.0) for pick in picks]
        return max(if_normal[method], float(np.var(again)) * size / n)

    def limits(alpha: float) -> tuple[float, float]:
        margin = student(math.inf, alpha) * math.sqrt(variance())
        return min(math.tanh(fisher(r) - margin), r), max(math.tanh(fisher(r) + margin), r)

    return Estimate(r, limits)


def _correlate(first: Floats, second: Floats, method: Correlation) -> float | None:
    from scipy.stats import kendalltau, rankdata

    if len(first) < 2 or np.ptp(first) == 0 or np.ptp(second) == 0:
        return None
    if method == "kendall":
        return float(kendalltau(first, second).statistic)
    if method == "spearman":
        first, second = rankdata(first), rankdata(second)
    return float(np.corrcoef(first, second)[0, 1])
