"""How many standard errors an interval reaches to each side."""

import math
from collections.abc import Callable
from functools import partial

from evalkit.stats.estimate import ALPHA, Bounds

Critical = Callable[[float], float]

# Stored runs are read with these values, and a sequence is only valid if they never change.
TIGHTEST_AT = 200
_RHO = (-2 * math.log(ALPHA) + math.log(1 - 2 * math.log(ALPHA))) / TIGHTEST_AT


def student(df: float, alpha: float) -> float:
    """The two-sided quantile of Student's t, which is the normal's when `df` is infinite."""
    from scipy.special import stdtrit

    return abs(float(stdtrit(df, alpha / 2)))


def sequential(n: int, alpha: float) -> float:
    """The boundary of an asymptotic confidence sequence: it holds at every n at once."""
    return math.sqrt((1 + 1 / (n * _RHO)) * (math.log1p(n * _RHO) - 2 * math.log(alpha)))


def critical(n: int, df: float, anytime: bool) -> Critical:
    """The reach for a sample whose size was fixed ahead or, if `anytime`, chosen by looking."""
    if anytime:
        return lambda alpha: max(sequential(n, alpha), student(df, alpha))
    return partial(student, df)


def around(centre: float, se: float, reach: Critical, low: float, high: float) -> Bounds:
    """A symmetric interval, clipped to what is possible."""

    def limits(alpha: float) -> tuple[float, float]:
        margin = reach(alpha) * se
        return max(centre - margin, low), min(centre + margin, high)

    return limits
