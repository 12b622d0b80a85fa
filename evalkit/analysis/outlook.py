"""What an unclear comparison could have shown, and what it would take to settle it."""

import math
from statistics import NormalDist
from typing import NamedTuple

from evalkit.analysis.contrasts import Contrast
from evalkit.stats import power
from evalkit.stats.critical import sequential
from evalkit.stats.differences import paired_padding

_WORTH_CHASING = 0.2  # A difference below this share of what is detectable is mostly noise.


class Outlook(NamedTuple):
    """The smallest difference in view, and the units on each side that `goal` would take."""

    detectable: float
    goal: float
    needed: int


def outlook(contrast: Contrast, alpha: float) -> Outlook | None:
    """Plan for the difference that was seen or, if that is next to none, for half of what shows."""
    seen, scale = abs(contrast.estimate.value or 0.0), contrast.measure.scale
    if contrast.estimate.limits is None:
        return None
    # Unequal sides tell as much as two equal ones of their harmonic mean.
    n = round(len(contrast.samples) / sum(1 / sample.n for sample in contrast.samples))
    observed = sum(sample.variance for sample in contrast.samples)
    padding = paired_padding(scale)

    def variance(difference: float) -> float:
        # Two rates cannot differ without disagreeing on at least that share of the cases.
        flips = scale.kind == "pass_fail" and not contrast.samples[0].averaged
        return max(observed, difference * (1 - difference)) if flips else observed

    used = 2 * NormalDist().cdf(-sequential(n, alpha)) if contrast.anytime else alpha
    detectable = 0.0
    for _ in range(20):
        detectable = min(power.detectable(n, variance(detectable), padding, used), scale.span)
    if not 0 < detectable < math.inf:
        return None
    goal = seen if _WORTH_CHASING * detectable < seen < detectable else detectable / 2
    return Outlook(detectable, goal, power.sample_size(goal, variance(goal), padding, alpha))
