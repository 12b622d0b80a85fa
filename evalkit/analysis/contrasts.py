"""One candidate against the baseline on one measure: the evidence, before any verdict."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import NormalDist
from typing import NamedTuple

from evalkit.analysis.columns import has_cases
from evalkit.analysis.measures import Measure
from evalkit.analysis.pairing import Coverage, Differences, Pairing, Pairs
from evalkit.analysis.provenance import Provenance
from evalkit.analysis.sides import Side, require_same_mix
from evalkit.analysis.tallies import Tally, tally
from evalkit.stats import power
from evalkit.stats.critical import sequential
from evalkit.stats.differences import paired_difference, paired_padding, unpaired_difference
from evalkit.stats.estimate import ALPHA, Estimate, Sample


@dataclass(frozen=True)
class Contrast:
    """What was seen of one candidate and measure.

    Attributes:
        side: The candidate.
        measure: The measure.
        estimate: The candidate minus the baseline.
        samples: The differences if paired, and otherwise the baseline's and the candidate's values.
        baseline_mean: The baseline's mean, on the paired cases if there are any.
        mean: The candidate's.
        wins: The paired cases that improved.
        losses: The paired cases that got worse.
        coverage: What could not be paired.
        anytime: Whether a run was free to stop early.
        ignoring_errors: The estimate before it was stretched to allow for errors, if it was.
    """

    side: Side
    measure: Measure
    estimate: Estimate
    samples: Sequence[Sample]
    baseline_mean: float | None
    mean: float | None
    coverage: Coverage
    anytime: bool
    wins: int | None = None
    losses: int | None = None
    ignoring_errors: Estimate | None = None

    @property
    def paired(self) -> bool:
        """Whether the sides were compared case by case."""
        return len(self.samples) == 1

    @property
    def n(self) -> int:
        """The pairs or, if unpaired, the candidate's units."""
        return self.samples[-1].n

    @property
    def metric(self) -> str:
        """The measure's name, with its label if it is a label's share."""
        name, label = self.measure.name, self.measure.label
        return name if label is None else f"{name}={label}"


def contrasts(
    pairing: Pairing, measures: Sequence[Measure], runs: Provenance, cluster: str | None
) -> list[Contrast]:
    """Each candidate on each measure: paired if it shares any case with the baseline."""
    rows, (baseline, *candidates) = pairing.rows, pairing.sides
    tests = len(candidates) * len(measures)
    anytime = [runs.looked_early([*baseline.cells, *side.cells]) for side in pairing.sides]
    found: dict[int, list[Contrast]] = {}
    coverage: dict[int, list[Coverage]] = {}
    if has_cases(rows):
        with pairing.pairs(measures) as pairs:
            coverage = pairs.coverage()
            for number, differences in pairs.differences().items():
                if coverage[number][0].shared:
                    found[number] = []
                    for i, measure in enumerate(measures):
                        seen = _paired(
                            pairing.sides[number],
                            measure,
                            differences[i],
                            coverage[number][i],
                            anytime[number],
                        )
                        worst = partial(_paired_with_errors, seen, pairs, number, i)
                        found[number].append(_allowing_for_errors(seen, worst, tests))

    if len(found) < len(candidates):
        cells = [cell for side in pairing.sides for cell in side.cells]
        tallies = tally(rows, list(baseline.values), measures, cells, cluster=cluster)
        for number, side in enumerate(candidates, start=1):
            if number in found:
                continue
            if mixed := pairing.strata[number - 1]:
                require_same_mix(baseline, side, mixed)
            found[number] = []
            for i, measure in enumerate(measures):
                old, new = tallies[baseline.key][i], tallies[side.key][i]
                counts = coverage[number][i] if coverage else Coverage()
                seen = _unpaired(side, measure, old, new, counts, anytime[number])
                worst = partial(_unpaired_with_errors, seen, old, new)
                found[number].append(_allowing_for_errors(seen, worst, tests))
    return [contrast for number in sorted(found) for contrast in found[number]]


def _paired(
    side: Side, measure: Measure, seen: Differences, coverage: Coverage, anytime: bool
) -> Contrast:
    wins, losses = (
        (seen.rises, seen.falls) if measure.higher_is_better else (seen.falls, seen.rises)
    )
    return Contrast(
        side=side,
        measure=measure,
        estimate=paired_difference(seen.sample, measure.scale, anytime),
        samples=[seen.sample],
        baseline_mean=seen.baseline_mean,
        mean=seen.mean,
        coverage=coverage,
        anytime=anytime,
        wins=wins,
        losses=losses,
    )


def _unpaired(
    side: Side, measure: Measure, old: Tally, new: Tally, coverage: Coverage, anytime: bool
) -> Contrast:
    counts = replace(
        coverage,
        errors=new.errors,
        baseline_errors=old.errors,
        baseline_scored=old.scored,
        present=old.present or new.present,
    )
    return Contrast(
        side=side,
        measure=measure,
        estimate=unpaired_difference(old.sample, new.sample, measure.scale, anytime),
        samples=[old.sample, new.sample],
        baseline_mean=old.sample.mean if old.sample.n else None,
        mean=new.sample.mean if new.sample.n else None,
        coverage=counts,
        anytime=anytime,
    )


def _allowing_for_errors(seen: Contrast, worst: Callable[[], Estimate], tests: int) -> Contrast:
    """Keep a variant from leading only because it failed where it would have scored badly.

    A lead must also hold with every error taken as a bad value. If it might not, the interval is
    stretched to cover both readings, so that it still agrees with the p-value and the verdict.
    """
    lead = seen.estimate.sign(ALPHA)
    leads = (lead > 0) == seen.measure.higher_is_better
    errors = seen.coverage.errors if leads else seen.coverage.baseline_errors
    if not lead or not errors or seen.measure.scores_errors or seen.measure.label is not None:
        return seen
    other = worst()
    if other.sign(ALPHA / tests) == lead:
        return seen
    return replace(seen, estimate=seen.estimate.covering(other), ignoring_errors=seen.estimate)


def _bad_value(measure: Measure, sides: Sequence[Sample]) -> float:
    """The scale's worst end or, without one, three standard deviations beyond either mean."""
    if measure.scale.bounded:
        return measure.scale.low if measure.higher_is_better else measure.scale.high
    if measure.higher_is_better:
        return min(side.mean - 3 * math.sqrt(side.variance) for side in sides)
    return max(side.mean + 3 * math.sqrt(side.variance) for side in sides)


def _paired_with_errors(seen: Contrast, pairs: Pairs, candidate: int, index: int) -> Estimate:
    bad = _bad_value(seen.measure, pairs.spread(candidate, index))
    differences = pairs.with_errors_as(candidate, index, bad)
    return paired_difference(differences, seen.measure.scale, seen.anytime)


def _unpaired_with_errors(seen: Contrast, old: Tally, new: Tally) -> Estimate:
    bad = _bad_value(seen.measure, seen.samples)
    before, after = (
        side.sample.plus(Sample(math.ceil(side.errors * side.sample.n / side.scored), bad))
        for side in (old, new)
    )
    return unpaired_difference(before, after, seen.measure.scale, seen.anytime)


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
