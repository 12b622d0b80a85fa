"""How far raters agree: kappa, Krippendorff's alpha and correlations."""

import math
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from evalkit.stats.critical import student
from evalkit.stats.estimate import Estimate

Floats = NDArray[np.float64]
Correlation = Literal["pearson", "spearman", "kendall"]
_DRAWS, _RESAMPLES, _LARGEST_RESAMPLE = 2000, 150, 2000


def cohens_kappa(table: NDArray[Any]) -> Estimate:
    """Agreement beyond chance, from a square table of counts. Undefined if one label is all."""
    if table.sum() == 0 or table.diagonal().max() == table.sum():
        return Estimate()
    random = np.random.default_rng(0)
    draws = [_kappa(random.gamma(table + 1 / table.size)) for _ in range(_DRAWS)]
    return _from_draws(_kappa(table), draws)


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
        independent: The share of the cases that are not repeats of another.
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

    random = np.random.default_rng(0)
    draws = [alpha(random.gamma(np.append(independent * counts, 0.5))) for _ in range(_DRAWS)]
    return _from_draws(alpha(np.append(counts, 0.0)), draws)


def _from_draws(value: float, draws: list[float]) -> Estimate:
    def limits(alpha: float) -> tuple[float, float]:
        low, high = np.clip(np.quantile(draws, [alpha / 2, 1 - alpha / 2]), -1, 1)
        return min(float(low), value), max(float(high), value)

    return Estimate(value, limits)


def correlation(
    first: Floats, second: Floats, method: Correlation, independent: float = 1.0
) -> Estimate:
    """A correlation, with an interval on Fisher's z scale. Kendall's is tau-b.

    `independent` is the share of the pairs that are not repeats of another.
    """
    n, r = round(independent * len(first)), _correlate(first, second, method)
    if r is None or n < 5:
        return Estimate(r)

    def fisher(r: float) -> float:
        # A perfect correlation has an infinite z, and would get an interval of no width.
        return math.atanh(math.copysign(1 - 1 / n, r) if 1 - abs(r) < 1e-9 else r)

    # The usual variances assume normal scores. Ratings with many ties vary more than that.
    usual = {
        "pearson": 1 / (n - 3),
        "spearman": (1 + r**2 / 2) / (n - 3),
        "kendall": 0.437 / (n - 4),
    }
    size = min(n, _LARGEST_RESAMPLE)
    order = np.lexsort((first, second))
    picks = order[np.random.default_rng(0).integers(len(first), size=(_RESAMPLES, size))]
    again = (_correlate(first[pick], second[pick], method) for pick in picks)
    resampled = float(np.var([fisher(value or 0.0) for value in again])) * size / n
    z, se = fisher(r), math.sqrt(max(usual[method], resampled))

    def limits(alpha: float) -> tuple[float, float]:
        margin = student(math.inf, alpha) * se
        return min(math.tanh(z - margin), r), max(math.tanh(z + margin), r)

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
