"""Intervals for the difference between two variants, candidate minus baseline."""

import math
from functools import partial

from evalkit.stats.clusters import widened
from evalkit.stats.critical import around, critical
from evalkit.stats.estimate import ROUNDING, Bounds, Estimate, Sample, Scale
from evalkit.stats.means import cluster_padding, padded, padded_at_ends, wilson

_FEWEST_STEADY = 6  # With fewer, a sign test cannot reach 5%.
_RATES_DIFFER = 0.01  # Stricter than a verdict, since a false alarm here costs a true one.
_FAR_TAIL = 0.001  # Below this error rate, a normal approximation promises too much.


def paired_difference(differences: Sample, scale: Scale, anytime: bool = False) -> Estimate:
    """The mean difference on shared cases: Bonett-Price for a rate, padded if bounded, else t.

    Args:
        differences: Candidate minus baseline, one value for each case.
        scale: The metric's declared scale.
        anytime: Give a confidence sequence, which stays valid however often one looks.
    """
    # As in `paired_padding`, a graded score rarely swings end to end, let alone a cluster of them.
    padding = cluster_padding(scale) if scale.kind == "pass_fail" else 0.0
    method = partial(_paired, scale=scale, anytime=anytime)
    return widened(method, [differences], change_scale(scale), padding, anytime)


def change_scale(scale: Scale) -> Scale:
    """The values that a difference on a scale can take."""
    return Scale("bounded", -scale.span, scale.span) if scale.bounded else Scale("unbounded")


def _paired(differences: Sample, scale: Scale, anytime: bool) -> Estimate:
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
    # Few clusters are left to the cluster-robust t. Paying for them here too would cost power.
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
    method, padding = partial(_unpaired, scale=scale, anytime=anytime), cluster_padding(scale)
    return widened(method, [baseline, candidate], change_scale(scale), padding, anytime)


def _unpaired(baseline: Sample, candidate: Sample, scale: Scale, anytime: bool) -> Estimate:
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


def change_of_raters(first: Sample, second: Sample) -> float:
    """From two response rates, the share of one side's raters that the other may lack.

    It is 0 unless the rates clearly differ. Those raters could all have voted the same way.
    """
    fewer, more = sorted((first, second), key=lambda rate: rate.mean)
    gap = _newcombe(fewer, more, anytime=False)
    if not gap.sign(_RATES_DIFFER):
        return 0.0
    return min((gap.interval()[1] or 0.0) / more.mean, 1.0)


def _no_surer_than_signs(limits: Bounds, changed: int) -> Bounds:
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


def _welch_side(sample: Sample, scale: Scale) -> tuple[float, float, float]:
    """One side's centre, standard error and degrees of freedom."""
    if scale.bounded:
        return *padded_at_ends(sample, scale), min(sample.n + 1, sample.df)
    return sample.mean, math.sqrt(sample.variance / (sample.n - 1)), sample.n - 1


def _newcombe(baseline: Sample, candidate: Sample, anytime: bool) -> Estimate:
    old, new = baseline.mean, candidate.mean
    smaller = min(baseline.n, candidate.n)
    of_old, of_new = (wilson(s, critical(smaller, s.df, anytime)) for s in (baseline, candidate))

    def limits(alpha: float) -> tuple[float, float]:
        old_low, old_high = of_old(alpha)
        new_low, new_high = of_new(alpha)
        return (
            new - old - math.hypot(new - new_low, old_high - old),
            new - old + math.hypot(new_high - new, old - old_low),
        )

    return Estimate(new - old, limits)
