"""Correcting a judge's mean with a random sample of human labels (PPI++)."""

import math
from dataclasses import replace

from evalkit.stats.critical import around, critical
from evalkit.stats.estimate import Estimate, Sample, Scale
from evalkit.stats.means import mean_estimate, padded_at_ends


def calibrated_mean(
    human: Sample,
    judge: Sample,
    covariance: float,
    unlabelled: Sample,
    human_scale: Scale,
    judge_scale: Scale,
) -> Estimate:
    """The mean that people would give if they scored every case, on their scale.

    Args:
        human: The human scores of the labelled cases.
        judge: The judge's scores of the same cases.
        covariance: The population covariance of those two.
        unlabelled: The judge's scores of all other cases.
        human_scale: The scale of the human scores.
        judge_scale: The scale of the judge's.
    """
    everywhere = judge.plus(unlabelled)
    if human.n < 2 or unlabelled.n == 0 or not everywhere.varies:
        return mean_estimate(human, human_scale)

    bounded = human_scale.bounded and judge_scale.bounded
    full_trust = human_scale.span / judge_scale.span if bounded else 1.0
    weight = covariance / ((1 + human.n / unlabelled.n) * everywhere.variance)
    weight = min(max(weight, 0.0), full_trust)
    if weight == 0:
        return mean_estimate(human, human_scale)

    variance = human.variance - 2 * weight * covariance + weight**2 * judge.variance
    residuals = Sample(human.n, human.mean - weight * judge.mean, max(variance, 0.0))
    if bounded:
        # A few labels may not have met the judge's worst mistake in either direction.
        low = human_scale.low - weight * judge_scale.high
        high = human_scale.high - weight * judge_scale.low
        centre, se = padded_at_ends(residuals, replace(human_scale, low=low, high=high))
    else:
        centre, se = residuals.mean, math.sqrt(residuals.variance / (human.n - 1))
    se = math.hypot(se, weight * math.sqrt(unlabelled.variance / unlabelled.n))

    def possible(value: float) -> float:
        return min(max(value + weight * unlabelled.mean, human_scale.low), human_scale.high)

    reach = critical(human.n, human.n + (1 if bounded else -1), anytime=False)
    limits = around(possible(centre), se, reach, human_scale.low, human_scale.high)
    return Estimate(possible(residuals.mean), limits if se > 0 else None)
