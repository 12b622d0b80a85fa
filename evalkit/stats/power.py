"""What a number of cases can show, and how many cases a difference takes."""

import math
from numbers import Real
from statistics import NormalDist

from evalkit.core.errors import InputError
from evalkit.stats.differences import paired_padding
from evalkit.stats.estimate import ALPHA, PASS_FAIL, Scale

POWER = 0.8


def cases_needed(
    difference: float,
    *,
    disagreement: float | None = None,
    sd: float | None = None,
    scale: tuple[float, float] | None = None,
    power: float = POWER,
    comparisons: int = 1,
) -> int:
    """How many cases a paired comparison needs to show a difference.

    Give `disagreement` for a pass/fail metric, or `sd` for any other.

    Args:
        difference: The smallest true difference that matters; 0.05 is five points of a pass rate.
        disagreement: The share of cases that one variant passes and the other fails.
        sd: The standard deviation of the differences between the variants, case by case.
        scale: The lowest and highest possible score, if the metric declares them.
        power: The chance of a clear verdict, if the difference is real.
        comparisons: The number of candidates times the number of metrics.

    Example:
        >>> cases_needed(0.05, disagreement=0.2)
        631
    """
    ends = scale if isinstance(scale, tuple | list) else [scale]
    optional = [number for number in (disagreement, sd, *ends) if number is not None]
    for number in (difference, power, comparisons, *optional):
        if not isinstance(number, Real):
            raise InputError(f"cases_needed takes numbers, not {number!r}: five points is 0.05.")
    if scale is not None and (len(ends) != 2 or not scale[0] < scale[1]):
        raise InputError(f"scale is the lowest and the highest score, as in (1, 5), not {scale!r}.")
    if not 0 < abs(difference) < math.inf:
        raise InputError(f"No number of cases shows a difference of {difference}. Try 0.05.")
    if not 0.5 <= power < 1:
        raise InputError(f"power must be at least 0.5 and below 1, not {power}.")
    if comparisons < 1:
        raise InputError(f"comparisons must be at least 1, not {comparisons}.")
    if disagreement is not None and sd is None:
        if not abs(difference) <= disagreement <= 1:
            raise InputError(
                f"disagreement must lie between the difference ({abs(difference)}) and 1, not "
                f"{disagreement}. Both are shares: five points is 0.05."
            )
        variance, declared = disagreement - difference**2, PASS_FAIL
    elif sd is not None and disagreement is None:
        if not 0 < sd < math.inf:
            raise InputError(f"sd must be above 0, not {sd}.")
        variance, declared = sd**2, Scale("bounded", *scale) if scale else Scale("unbounded")
    else:
        raise InputError(
            "Say how much the variants differ case by case, with one of disagreement= (the share "
            "of cases that only one passes; 0.2 is a fair guess) and sd= (for a score)."
        )
    return sample_size(difference, variance, paired_padding(declared), ALPHA / comparisons, power)


def sample_size(
    difference: float, variance: float, padding: float, alpha: float, power: float = POWER
) -> int:
    """The cases at which `difference` is just detectable."""
    k = _squared_reach(alpha, power)
    root = math.sqrt((k * variance) ** 2 + 4 * k * padding * difference**2)
    return max(2, math.ceil((k * variance + root) / (2 * difference**2)))


def detectable(n: int, variance: float, padding: float, alpha: float) -> float:
    """The smallest true difference that n cases show four times in five."""
    return math.sqrt(_squared_reach(alpha, POWER) * (variance + padding / n) / n)


def _squared_reach(alpha: float, power: float) -> float:
    normal = NormalDist()
    return (normal.inv_cdf(1 - alpha / 2) + normal.inv_cdf(power)) ** 2
