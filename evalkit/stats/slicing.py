"""Testing whether a slice of the cases does worse than the rest."""

from collections.abc import Sequence

from evalkit.stats.clusters import effective
from evalkit.stats.differences import unpaired_difference
from evalkit.stats.estimate import Sample, Scale
from evalkit.stats.means import cluster_padding


def worse_than_rest(part: Sample, rest: Sample, scale: Scale, higher_is_better: bool) -> float:
    """A one-sided p-value: Fisher's exact test for a plain rate, otherwise Welch's."""
    direction = -1 if higher_is_better else 1
    if scale.kind != "pass_fail" or part.averaged or rest.averaged:
        return unpaired_difference(rest, part, scale).one_sided_p(direction)
    from scipy.stats import hypergeom

    ones = round(part.n * part.mean)
    by_chance = (part.n + rest.n, ones + round(rest.n * rest.mean), part.n)
    p = hypergeom.cdf(ones, *by_chance) if higher_is_better else hypergeom.sf(ones - 1, *by_chance)
    if part.clusters or rest.clusters:
        # Newcombe's interval is too sure of a slice that is only one or two clusters.
        fewer = (effective(sample, cluster_padding(scale)) for sample in (part, rest))
        exact = worse_than_rest(next(fewer), next(fewer), scale, higher_is_better)
        p = max(p, exact, unpaired_difference(rest, part, scale).one_sided_p(direction))
    return float(p)


def false_discovery_rates(p_values: Sequence[float]) -> list[float]:
    """Benjamini and Hochberg's q-values."""
    from scipy.stats import false_discovery_control

    return [float(q) for q in false_discovery_control(p_values)]
