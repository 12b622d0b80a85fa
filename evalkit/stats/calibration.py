"""Correcting a judge's mean with people's labels.

Labels on random rows go through PPI++. Labels that were chosen by the judge's verdicts, as when
failures are read first, are weighed by how common each verdict is (post-stratification). Labels
that were drawn with known, unequal chances are weighed by those within each verdict.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from evalkit.stats.clusters import Sums, effective
from evalkit.stats.critical import around, critical, student
from evalkit.stats.estimate import ALPHA, Estimate, Floats, Integers, Sample, Scale
from evalkit.stats.means import cluster_padding, mean_estimate, padded_at_ends

_MOST_VERDICTS = 12  # A judge with more values than this has its scores cut into ranges.


class Draw(NamedTuple):
    """How some labelled rows were drawn, at random within strata.

    Attributes:
        weights: How many rows each stands for.
        strata: The stratum of each.
        counts: For each, how many labels its stratum has, be they among these rows or not.
    """

    weights: Floats
    strata: Integers
    counts: Integers


@dataclass(frozen=True)
class Strata:
    """Rows grouped by the judge's verdict, and where the labelled ones fall.

    Attributes:
        labelled: The stratum of each labelled row.
        shares: Each stratum's share of all rows.
        judged: The judge's mean in each.
        looks_random: Whether random rows could well have fallen as the labelled ones did.
    """

    labelled: Integers
    shares: Floats
    judged: Floats
    looks_random: bool

    @classmethod
    def of(
        cls,
        values: Floats,
        rows: Integers,
        weights: Floats,
        passed: NDArray[np.bool_],
        labelled: Floats,
        nominal: bool = False,
        is_drawn: bool = False,
    ) -> Self:
        """The strata of a judge's values.

        Args:
            values: Each value that it gave, in order.
            rows: How many rows have each.
            weights: What those rows weigh in a mean.
            passed: Whether each passes.
            labelled: The values of the labelled rows.
            nominal: Whether the values are the codes of labels.
            is_drawn: Whether a `Draw` will say how the labels were chosen. Few ranges then do.
        """
        starts = fine = values
        if len(values) > _MOST_VERDICTS and not nominal:
            ranges = 4 if is_drawn else 10
            cuts = np.searchsorted(
                np.cumsum(rows), rows.sum() * np.arange(ranges) / ranges, "right"
            )
            starts = np.union1d(values[cuts], values[1:][passed[1:] != passed[:-1]][:1])
            # Labels that crowd one end of a range would speak for all of it.
            crowded = np.quantile(labelled, np.arange(1, 6) / 6, method="higher")
            fine = starts if is_drawn else np.union1d(starts, crowded)

        def place(some: Floats, starts: Floats) -> Integers:
            return np.maximum(np.searchsorted(starts, some, "right") - 1, 0)

        seen = np.bincount(place(labelled, starts), minlength=len(starts))
        is_random = _could_be_random(seen, np.bincount(place(values, starts), rows).astype(int))
        sizes, totals = (np.bincount(place(values, fine), w) for w in (weights, weights * values))
        return cls(place(labelled, fine), sizes / sizes.sum(), totals / sizes, is_random)

    def split(self, draw: Draw) -> "Strata":
        """These strata cut by those of a draw, whose weights say how large each part is."""
        pairs = np.column_stack([self.labelled, draw.strata])
        parts, labelled = np.unique(pairs, axis=0, return_inverse=True)
        whole, empty = parts[:, 0], np.flatnonzero(self.counts == 0)
        totals = np.bincount(self.labelled, draw.weights)[whole]
        within = np.bincount(labelled.ravel(), draw.weights) / totals
        shares = np.append(self.shares[whole] * within, self.shares[empty])
        return Strata(labelled.ravel(), shares, self.judged[np.append(whole, empty)], False)

    def beside(self, share: float, judged: float) -> "Strata":
        """These strata and one more, of a share of all rows that had no chance of a label."""
        shares = np.append(self.shares * (1 - share), share)
        return Strata(self.labelled, shares, np.append(self.judged, judged), False)

    @property
    def counts(self) -> Integers:
        """How many rows of each stratum are labelled."""
        return np.bincount(self.labelled, minlength=len(self.shares))

    @property
    def unlabelled(self) -> float:
        """The share of the rows that are in a stratum without a label."""
        return float(self.shares[self.counts == 0].sum())

    @property
    def weights(self) -> Floats:
        """The share of all rows that each labelled row stands for."""
        return self.shares[self.labelled] / self.counts[self.labelled]


def _could_be_random(seen: Integers, rows: Integers) -> bool:
    """Pearson's test, against drawn samples, since rare verdicts make its usual tail wrong."""
    rows = np.maximum(rows, seen)
    if len(rows) == 1 or seen.sum() == rows.sum():
        return True
    expected = rows * seen.sum() / rows.sum()
    draws = np.random.default_rng(0).multivariate_hypergeometric(rows, seen.sum(), size=1000)
    distances = ((np.vstack([seen, draws]) - expected) ** 2 / expected).sum(axis=1)
    return bool(np.mean(distances >= distances[0] - 1e-9) > ALPHA)


def stratified_mean(
    human: Floats,
    clusters: NDArray[Any],
    strata: Strata,
    scale: Scale,
    guesses: Floats,
    n: int,
    draw: Draw | None = None,
    anytime: bool = False,
) -> Estimate:
    """The mean that people would give, from their mean in each stratum.

    A stratum with no label may lie anywhere on the scale, and the interval allows for that.

    Args:
        human: The labels.
        clusters: The case or cluster of each.
        strata: The strata.
        scale: The labels' scale.
        guesses: For each stratum, the value that stands in the estimate if it has no label.
        n: How many independent rows the judge scored.
        draw: How the labels were drawn, if their chances were unequal.
        anytime: Whether the number of rows depended on their values.
    """
    of_shares = 0.0
    if draw:
        whole, strata = strata, strata.split(draw)
        guesses = np.append(np.zeros(strata.labelled.max() + 1), guesses[whole.counts == 0])
        of_shares = _variance_from_shares(human, whole, strata, draw)
    counts, known = strata.counts, strata.counts > 0
    means = np.where(
        known, np.bincount(strata.labelled, human, len(known)) / counts.clip(1), guesses
    )
    value, residuals = float(strata.shares @ means), human - means[strata.labelled]
    if strata.unlabelled and not scale.bounded:
        return Estimate(value)
    between = float(strata.shares @ (means - value) ** 2) / n + of_shares

    errors = Sums.of(residuals * strata.weights * len(human), clusters).sample()
    independent = effective(errors, cluster_padding(scale))
    pooled = float(residuals @ residuals) / max(len(human) - known.sum(), 1)
    squares = np.bincount(strata.labelled, residuals**2, len(known))[known]
    shares, means, counts = strata.shares[known], means[known], counts[known]
    # Two pseudo-labels go where a label moves the mean most.
    leverage = shares**2 / counts
    padding = 2 * leverage / leverage.sum() if scale.bounded else np.zeros(len(shares))
    middle = (scale.low + scale.high) / 2 if scale.bounded else 0.0
    centre = variance = 0.0
    for share, mean, count, spread, pad in zip(
        shares, means, counts, squares, padding, strict=True
    ):
        own = count * independent.n / len(human)
        padded = (own * mean + pad * middle) / (own + pad)
        # Its own mean takes one degree of freedom from a stratum, which the others make up.
        total = own * ((spread + pooled) / count + (mean - padded) ** 2)
        total += pad and pad * (scale.span**2 / 4 + (middle - padded) ** 2)
        centre += share * padded
        variance += share**2 * total / (own + pad) ** 2
    if not variance + between:
        return Estimate(value)
    reach = critical(len(human), min(max(1 / leverage.sum(), 2), independent.df), anytime)
    ends = (strata.unlabelled and strata.unlabelled * end for end in (scale.low, scale.high))
    (least, most), se = ends, math.sqrt(variance + between)

    def limits(alpha: float) -> tuple[float, float]:
        low, high = centre + least - reach(alpha) * se, centre + most + reach(alpha) * se
        return min(max(low, scale.low), value), max(min(high, scale.high), value)

    return Estimate(value, limits)


def _variance_from_shares(human: Floats, whole: Strata, parts: Strata, draw: Draw) -> float:
    """What the mean's variance gains because the parts' shares are estimates.

    It is 0 where each of the draw's strata lies whole within one verdict.
    """
    weights = parts.weights

    def own_mean(strata: Strata) -> Floats:
        sums, totals = (np.bincount(strata.labelled, w) for w in (weights * human, weights))
        return sums[strata.labelled] / totals[strata.labelled]

    pulls = weights * (own_mean(parts) - own_mean(whole))
    totals = np.bincount(draw.strata, pulls)[draw.strata]
    return max(float(pulls @ (pulls - totals / draw.counts)), 0.0)


def random_labels_needed(rate: float, width: float) -> int:
    """About how many random labels give a rate an interval of this width."""
    return round(rate * (1 - rate) * (2 * student(math.inf, ALPHA) / width) ** 2)


def calibrated_mean(
    human: Sample,
    judge: Sample,
    covariance: float,
    unlabelled: Sample,
    human_scale: Scale,
    judge_scale: Scale,
    anytime: bool = False,
) -> Estimate:
    """The mean that people would give if they scored every case, from labels on random ones.

    Args:
        human: The human scores of the labelled cases.
        judge: The judge's scores of the same cases.
        covariance: The population covariance of those two.
        unlabelled: The judge's scores of all other cases.
        human_scale: The scale of the human scores.
        judge_scale: The scale of the judge's.
        anytime: Whether the number of rows depended on their values.
    """
    everywhere = judge.plus(unlabelled)
    if human.n < 2 or unlabelled.n == 0 or not everywhere.varies:
        return mean_estimate(human, human_scale, anytime)

    bounded = human_scale.bounded and judge_scale.bounded
    full_trust = human_scale.span / judge_scale.span if bounded else 1.0
    weight = covariance / ((1 + human.n / unlabelled.n) * everywhere.variance)
    weight = min(max(weight, 0.0), full_trust)
    if weight == 0:
        return mean_estimate(human, human_scale, anytime)

    variance = human.variance - 2 * weight * covariance + weight**2 * judge.variance
    independent = effective(human, cluster_padding(human_scale))
    residuals = Sample(independent.n, human.mean - weight * judge.mean, max(variance, 0.0))
    if bounded:
        # A few labels may not have met the judge's worst mistake in either direction.
        low = human_scale.low - weight * judge_scale.high
        high = human_scale.high - weight * judge_scale.low
        centre, se = padded_at_ends(residuals, replace(human_scale, low=low, high=high))
    else:
        centre, se = residuals.mean, math.sqrt(residuals.variance / max(residuals.n - 1, 1))
    others = effective(unlabelled, 0.0)
    se = math.hypot(se, weight * math.sqrt(unlabelled.variance / others.n))

    def possible(value: float) -> float:
        return min(max(value + weight * unlabelled.mean, human_scale.low), human_scale.high)

    df = min(human.n + (1 if bounded else -1), independent.df)
    reach = critical(human.n, df, anytime)
    limits = around(possible(centre), se, reach, human_scale.low, human_scale.high)
    return Estimate(possible(residuals.mean), limits if se > 0 else None)
