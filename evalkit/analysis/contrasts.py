"""One candidate against the baseline on one measure: the evidence, before any verdict."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import NormalDist
from typing import NamedTuple

from evalkit.analysis import statistics
from evalkit.analysis.columns import has_cases
from evalkit.analysis.measures import Measure
from evalkit.analysis.pairing import Coverage, Differences, Pairing, Pairs
from evalkit.analysis.provenance import Provenance
from evalkit.analysis.sides import Side, require_same_mix
from evalkit.analysis.tallies import Tally, tally
from evalkit.stats import power
from evalkit.stats.clusters import effective
from evalkit.stats.critical import sequential
from evalkit.stats.differences import (
    change_of_raters,
    paired_difference,
    paired_padding,
    unpaired_difference,
)
from evalkit.stats.estimate import ALPHA, Estimate, Sample


@dataclass(frozen=True)
class Contrast:
    """What was seen of one candidate and measure.

    Attributes:
        side: The candidate.
        measure: The measure.
        estimate: The candidate minus the baseline.
        samples: The differences if paired, and otherwise the baseline's and the candidate's values.
        n: The pairs or, if unpaired, the candidate's cases or rows.
        baseline_n: The baseline's.
        baseline_mean: The baseline's mean or other statistic, on the paired cases if there are any.
        mean: The candidate's.
        coverage: What could not be paired.
        anytime: Whether a run was free to stop early.
        differences: What the paired cases did.
        response_rates: For thumbs, the shares of the baseline's and the candidate's rows with one.
        ignoring_errors: The estimate before it was stretched to allow for errors, if it was.
        ignoring_raters: The estimate before it was stretched to allow for who gave thumbs.
    """

    side: Side
    measure: Measure
    estimate: Estimate
    samples: Sequence[Sample]
    n: int
    baseline_n: int
    baseline_mean: float | None
    mean: float | None
    coverage: Coverage
    anytime: bool
    differences: Differences | None = None
    response_rates: tuple[float, float] | None = None
    ignoring_errors: Estimate | None = None
    ignoring_raters: Estimate | None = None

    @property
    def paired(self) -> bool:
        """Whether the sides were compared case by case."""
        return self.differences is not None

    @property
    def wins(self) -> int | None:
        """The paired cases that improved."""
        if (seen := self.differences) is None:
            return None
        return seen.rises if self.measure.higher_is_better else seen.falls

    @property
    def losses(self) -> int | None:
        """The paired cases that got worse."""
        if (seen := self.differences) is None:
            return None
        return seen.falls if self.measure.higher_is_better else seen.rises

    @property
    def metric(self) -> str:
        """The measure's name, with its label if it is a label's share."""
        name, label = self.measure.name, self.measure.label
        return name if label is None else f"{name}={label}"


def contrasts(pairing: Pairing, measures: Sequence[Measure], runs: Provenance) -> list[Contrast]:
    """Each candidate on each measure: paired if it shares any case with the baseline."""
    rows, (baseline, *candidates) = pairing.rows, pairing.sides
    tests = len(candidates) * len(measures)
    anytime = [runs.looked_early([*baseline.cells, *side.cells]) for side in pairing.sides]
    for side, mixed in zip(candidates, pairing.strata, strict=True):
        # A race leaves few pairs just where the sides differ most, so pooling would hide that.
        if mixed and any(runs.dropped_after([cell]) for cell in (*baseline.cells, *side.cells)):
            require_same_mix(baseline, side, mixed)
    found: dict[int, list[Contrast]] = {}
    coverage: dict[int, list[Coverage]] = {}

    def finished(seen: Contrast, worst: Callable[[], Estimate]) -> Contrast:
        if seen.measure.statistic:
            seen, worst = _of_statistic(seen, replace(pairing, sides=[baseline, seen.side]))
        return _allowing_for_errors(seen, worst, tests)

    if has_cases(rows):
        with pairing.pairs(measures) as pairs:
            coverage = _setting_aside_corrections(pairing, pairs.coverage())
            for number, counted in coverage.items():
                if runs.one_race([*baseline.cells, *pairing.sides[number].cells]):
                    coverage[number] = [replace(each, lacking=0, added=0) for each in counted]
            for number, differences in pairs.differences().items():
                if coverage[number][0].shared:
                    found[number] = []
                    for i, measure in enumerate(measures):
                        parts = (differences[i], coverage[number][i], anytime[number])
                        seen = _paired(pairing, pairing.sides[number], measure, *parts)
                        worst = partial(_paired_with_errors, seen, pairs, number, i)
                        found[number].append(finished(seen, worst))

    if len(found) < len(candidates) or any(measure.volunteered for measure in measures):
        tallies = tally(rows, list(baseline.values), measures, pairing.units)
        for number, side in enumerate(candidates, start=1):
            both = list(zip(measures, tallies[baseline.key], tallies[side.key], strict=True))
            if number not in found:
                if mixed := pairing.strata[number - 1]:
                    require_same_mix(baseline, side, mixed)
                found[number] = []
                for i, (measure, old, new) in enumerate(both):
                    counts = coverage[number][i] if coverage else Coverage()
                    seen = _unpaired(pairing, side, measure, old, new, counts, anytime[number])
                    worst = partial(_unpaired_with_errors, seen, old, new)
                    found[number].append(finished(seen, worst))
            for i, (measure, old, new) in enumerate(both):
                if measure.volunteered:
                    found[number][i] = _allowing_for_raters(found[number][i], old, new)
    return [contrast for number in sorted(found) for contrast in found[number]]


def _setting_aside_corrections(
    pairing: Pairing, coverage: dict[int, list[Coverage]]
) -> dict[int, list[Coverage]]:
    """A case whose expected answer was corrected has no pair, and yet is not missing."""
    edited = [n for n, [one, *_] in coverage.items() if one.shared and one.lacking and one.added]
    corrected = pairing.corrected() if edited else {}

    def without(seen: Coverage, names: Sequence[str]) -> Coverage:
        lacking, added = (max(count - len(names), 0) for count in (seen.lacking, seen.added))
        return replace(seen, lacking=lacking, added=added, corrected=names)

    return coverage | {n: [without(c, corrected.get(n, ())) for c in coverage[n]] for n in edited}


def _paired(
    pairing: Pairing,
    side: Side,
    measure: Measure,
    seen: Differences,
    coverage: Coverage,
    anytime: bool,
) -> Contrast:
    return Contrast(
        side=side,
        measure=measure,
        estimate=paired_difference(seen.sample, measure.scale, anytime),
        samples=[seen.sample],
        n=pairing.units.count(seen.sample),
        baseline_n=pairing.units.count(seen.sample),
        baseline_mean=seen.baseline_mean,
        mean=seen.mean,
        coverage=coverage,
        anytime=anytime,
        differences=seen,
    )


def _unpaired(
    pairing: Pairing,
    side: Side,
    measure: Measure,
    old: Tally,
    new: Tally,
    coverage: Coverage,
    anytime: bool,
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
        n=pairing.units.count(new.sample),
        baseline_n=pairing.units.count(old.sample),
        baseline_mean=old.sample.mean if old.sample.n else None,
        mean=new.sample.mean if new.sample.n else None,
        coverage=counts,
        anytime=anytime,
    )


def _of_statistic(seen: Contrast, pair: Pairing) -> tuple[Contrast, Callable[[], Estimate]]:
    """A contrast of means as one of its measure's statistic, and that with errors as bad values."""
    measure = seen.measure
    sides: Sequence[statistics.Observations | None]
    if seen.paired:
        sides = statistics.paired(pair, measure)
    else:
        groups = statistics.by_group(pair.rows, list(seen.side.values), pair.units, measure)
        sides = [groups.get(side.key) for side in pair.sides]
    before, after = (statistics.estimate(measure, side).value for side in sides)
    difference = partial(statistics.difference, measure, sides, seen.paired, seen.anytime)
    seen = replace(seen, estimate=difference(), baseline_mean=before, mean=after)
    return seen, partial(difference, errors_worst=True)


def _allowing_for_raters(seen: Contrast, old: Tally, new: Tally) -> Contrast:
    """Keep thumbs from giving a verdict that a change in who gives them could explain."""
    seen = replace(seen, response_rates=(old.response_rate, new.response_rate))
    if seen.paired or not (old.scored and new.scored):
        return seen

    def responses(side: Tally) -> Sample:
        together = side.sample.clusters.size if side.sample.clusters else 1
        return Sample(round(side.sample.n / side.response_rate / together), side.response_rate)

    if not (share := change_of_raters(responses(old), responses(new))):
        return seen
    span = seen.measure.scale.span
    stretched = seen.estimate.stretched(share * span, span)
    return replace(seen, estimate=stretched, ignoring_raters=seen.estimate)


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

    def with_errors(side: Tally) -> Sample:
        errors = Sample(math.ceil(side.errors * side.sample.n / side.scored), bad)
        return replace(side.sample.plus(errors), clusters=side.sample.clusters)

    return unpaired_difference(with_errors(old), with_errors(new), seen.measure.scale, seen.anytime)


class Outlook(NamedTuple):
    """The smallest difference in view, and the `n` on each side that `goal` would take."""

    detectable: float
    goal: float
    needed: int


def outlook(contrast: Contrast, alpha: float) -> Outlook | None:
    """Plan for a round difference that is out of reach: 5 points of a rate, or else 2, 1, 0.5…

    The difference that was seen is no guide, since in an unclear comparison it is mostly noise.
    """
    scale = contrast.measure.scale
    if contrast.estimate.limits is None or contrast.measure.statistic:
        return None
    samples = [effective(sample, 0.0) for sample in contrast.samples]
    # Unequal sides tell as much as two equal ones of their harmonic mean.
    n = round(len(samples) / sum(1 / sample.n for sample in samples))
    padding = paired_padding(scale)
    # A small pilot may not have met the cases that change most.
    observed = sum(sample.variance for sample in samples) + padding / 2 / (n + 2)

    def variance(difference: float) -> float:
        # Two rates cannot differ without disagreeing on at least that share of the cases.
        flips = scale.kind == "pass_fail" and not contrast.samples[0].averaged
        return max(observed, difference * (1 - difference)) if flips else observed

    def reach(alpha: float) -> float:
        found = 0.0
        for _ in range(20):
            found = min(power.detectable(n, variance(found), padding, alpha), scale.span)
        return found

    detectable = reach(2 * NormalDist().cdf(-sequential(n, alpha)) if contrast.anytime else alpha)
    if not 0 < detectable < math.inf:
        return None
    usual = (scale.span if scale.bounded else abs(contrast.baseline_mean or 0)) / 20
    goal = _round_down(min(usual or math.inf, 0.8 * reach(alpha)))
    per_independent = (contrast.n / samples[-1].n + contrast.baseline_n / samples[0].n) / 2
    needed = power.sample_size(goal, variance(goal), padding, alpha) * per_independent
    return Outlook(detectable, goal, math.ceil(needed))


def _round_down(size: float) -> float:
    """To 1, 2 or 5 times a power of ten."""
    decade = 10.0 ** math.floor(math.log10(size) + 1e-9)
    return next(step * decade for step in (5, 2, 1) if step * decade <= size * (1 + 1e-6))
