"""Intervals for the difference between two variants, candidate minus baseline."""

import math

from evalkit.stats.critical import around, critical
from evalkit.stats.estimate import ROUNDING, Estimate, Limits, Sample, Scale
from evalkit.stats.means import padded, padded_at_ends, wilson

_FEWEST_STEADY = 6  # With fewer, a sign test cannot reach 5%.
_FAR_TAIL = 0.001  # Below this error rate, a normal approximation promises too much.


def paired_difference(differences: Sample, scale: Scale, anytime: bool = False) -> Estimate:
    """The mean difference on shared cases: Bonett-Price for a rate, padded if bounded, else t.

    Args:
        differences: Candidate minus baseline, one value for each case.
        scale: The metric's declared scale.
        anytime: Give a confidence sequence, which stays valid however often one looks.
    """
    n = differences.n
    if n == 0:
        return Estimate()
    df: float
    if scale.bounded:
        centre, se = padded(differences, 0.0, paired_padding(scale))
        df = math.inf if scale.kind == "pass_fail" and not differences.averaged else n + 1
    elif differences.varies:
        centre, se, df = differences.mean, math.sqrt(differences.variance / (n - 1)), n - 1
    else:
        return _steady(differences.mean, n, anytime)
    reach = critical(n, df, anytime)
    limits = around(centre, se, reach, -scale.span, scale.span)
    if scale.kind == "pass_fail" and not differences.averaged:
        changed = round(n * (differences.variance + differences.mean**2))
        limits = _no_surer_than_signs(limits, changed)
    return Estimate(differences.mean, limits)


def paired_padding(scale: Scale) -> float:
    """The sum of squares of the pseudo-differences. A graded score rarely swings end to end."""
    if scale.kind == "pass_fail":
        return 2.0
    return scale.span**2 if scale.bounded else 0.0


def unpaired_difference(
    baseline: Sample, candidate: Sample, scale: Scale, anytime: bool = False
) -> Estimate:
    """The difference of means on different cases: Newcombe for rates, otherwise Welch."""
    if baseline.n == 0 or candidate.n == 0:
        return Estimate()
    if scale.kind == "pass_fail" and not (baseline.averaged or candidate.averaged):
        return _newcombe(baseline, candidate, anytime)
    value, smaller = candidate.mean - baseline.mean, min(baseline.n, candidate.n)
    if not scale.bounded and (smaller < 2 or not (baseline.varies or candidate.varies)):
        apart = abs(value) > ROUNDING * abs(baseline.mean)
        return _steady(value, smaller, anytime) if apart else Estimate(0.0)
    old, old_se, old_df = _welch_side(baseline, scale)
    new, new_se, new_df = _welch_side(candidate, scale)
    se = math.hypot(old_se, new_se)
    df = 1 / ((old_se / se) ** 4 / old_df + (new_se / se) ** 4 / new_df)
    reach = critical(smaller, df, anytime)
    return Estimate(value, around(new - old, se, reach, -scale.span, scale.span))


def _no_surer_than_signs(limits: Limits, changed: int) -> Limits:
    """Reach zero at error rates below the chance that all the changed cases go one way."""
    least = min(2.0 ** (1 - changed), _FAR_TAIL)

    def widened(alpha: float) -> tuple[float, float]:
        low, high = limits(alpha)
        return (low, high) if alpha >= least else (min(low, 0.0), max(high, 0.0))

    return widened


def _steady(difference: float, n: int, anytime: bool) -> Estimate:
    """One and the same difference in every case, as when a prompt grows by 500 tokens.

    There is no spread for t. The interval allows for the share of opposite cases that `n` could
    have missed, so it leaves out zero exactly when the sign test does.
    """
    if n < _FEWEST_STEADY or difference == 0:
        return Estimate(difference)
    looks = n * (n + 1) if anytime else 1  # These shares of the error rate add up to 1 over all n.

    def limits(alpha: float) -> tuple[float, float]:
        reach = 2 * abs(difference) * (1 - (alpha / looks / 2) ** (1 / n))
        return difference - reach, difference + reach

    return Estimate(difference, limits)


def _welch_side(sample: Sample, scale: Scale) -> tuple[float, float, int]:
    """One side's centre, standard error and degrees of freedom."""
    if scale.bounded:
        return *padded_at_ends(sample, scale), sample.n + 1
    return sample.mean, math.sqrt(sample.variance / (sample.n - 1)), sample.n - 1


def _newcombe(baseline: Sample, candidate: Sample, anytime: bool) -> Estimate:
    old, new = baseline.mean, candidate.mean
    reach = critical(min(baseline.n, candidate.n), math.inf, anytime)

    def limits(alpha: float) -> tuple[float, float]:
        old_low, old_high = wilson(baseline, reach)(alpha)
        new_low, new_high = wilson(candidate, reach)(alpha)
        return (
            new - old - math.hypot(new - new_low, old_high - old),
            new - old + math.hypot(new_high - new, old - old_low),
        )

    return Estimate(new - old, limits)
