"""How far raters agree: kappa, Krippendorff's alpha and correlations."""

import math
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from evalkit.stats.critical import student
from evalkit.stats.estimate import Estimate

Floats = NDArray[np.float64]
Correlation = Literal["pearson", "spearman", "kendall"]
DRAWS = 2000


def cohens_kappa(table: NDArray[Any]) -> Estimate:
    """Agreement beyond chance, from a square table of counts. Undefined if one label is all."""
    if table.sum() == 0 or table.diagonal().max() == table.sum():
        return Estimate()
    random = np.random.default_rng(0)
    draws = [_kappa(random.gamma(table + 1 / table.size)) for _ in range(DRAWS)]
    return _from_draws(_kappa(table), draws)


def _kappa(table: NDArray[Any]) -> float:
    shares = table / table.sum()
    chance = shares.sum(axis=0) @ shares.sum(axis=1)
    return float((shares.trace() - chance) / (1 - chance))


def krippendorffs_alpha(ratings: Floats, counts: NDArray[Any], nominal: bool) -> Estimate:
    """Agreement among any number of raters, with gaps allowed.

    Args:
        ratings: A row for each pattern of ratings and a column for each rater, NaN for no rating.
        counts: How many cases have each pattern.
        nominal: Whether the ratings are codes of labels, not scores whose distance counts.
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
    draws = [alpha(random.gamma(np.append(counts, 0.5))) for _ in range(DRAWS)]
    return _from_draws(alpha(np.append(counts, 0.0)), draws)


def _from_draws(value: float, draws: list[float]) -> Estimate:
    def limits(alpha: float) -> tuple[float, float]:
        low, high = np.clip(np.quantile(draws, [alpha / 2, 1 - alpha / 2]), -1, 1)
        return min(float(low), value), max(float(high), value)

    return Estimate(value, limits)


def correlation(first: Floats, second: Floats, method: Correlation) -> Estimate:
    """A correlation, with an interval on Fisher's z scale. Kendall's is tau-b."""
    from scipy import stats

    n = len(first)
    if n < 2 or np.ptp(first) == 0 or np.ptp(second) == 0:
        return Estimate()
    measure = {"pearson": stats.pearsonr, "spearman": stats.spearmanr, "kendall": stats.kendalltau}
    r = float(measure[method](first, second).statistic)
    if n < 5:
        return Estimate(r)
    variances = {
        "pearson": 1 / (n - 3),
        "spearman": (1 + r**2 / 2) / (n - 3),
        "kendall": 0.437 / (n - 4),
    }
    # A perfect correlation has an infinite z, and would get an interval of no width.
    z = math.atanh(math.copysign(1 - 1 / n, r) if 1 - abs(r) < 1e-9 else r)

    def limits(alpha: float) -> tuple[float, float]:
        margin = student(math.inf, alpha) * math.sqrt(variances[method])
        return min(math.tanh(z - margin), r), max(math.tanh(z + margin), r)

    return Estimate(r, limits)
