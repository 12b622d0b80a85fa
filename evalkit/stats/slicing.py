"""Testing whether a slice of the cases does worse than the rest."""

from collections.abc import Sequence

from evalkit.stats.differences import unpaired_difference
from evalkit.stats.estimate import Sample, Scale


def worse_than_rest(part: Sample, rest: Sample, scale: Scale, higher_is_better: bool) -> float:
    """A one-sided p-value: Fisher's exact test for a plain rate, otherwise Welch's."""
    if scale.kind == "pass_fail" and not (part.averaged or rest.averaged):
        from scipy.stats import hypergeom

        ones = round(part.n * part.mean)
        by_chance = (part.n + rest.n, ones + round(rest.n * rest.mean), part.n)
        if higher_is_better:
            return float(hypergeom.cdf(ones, *by_chance))
        return float(hypergeom.sf(ones - 1, *by_chance))
    gap = unpaired_difference(rest, part, scale)
    if gap.p is None:
        return 1.0
    worse = gap.sign(1.0) == (-1 if higher_is_better else 1)
    return gap.p / 2 if worse else 1 - gap.p / 2


def false_discovery_rates(p_values: Sequence[float]) -> list[float]:
    """Benjamini and Hochberg's q-values."""
    from scipy.stats import false_discovery_control

    return [float(q) for q in false_discovery_control(p_values)]
