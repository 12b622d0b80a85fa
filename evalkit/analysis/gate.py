"""Whether a comparison lets a change through, and if not, why."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real

from evalkit.analysis import statistics
from evalkit.analysis.compare import Evidence
from evalkit.analysis.contrasts import Contrast
from evalkit.analysis.measures import Measure
from evalkit.analysis.sides import Side
from evalkit.analysis.tallies import tally
from evalkit.core.errors import InputError, suggest, whole_number
from evalkit.stats.estimate import ALPHA
from evalkit.stats.verdicts import Decision, holm

ByMetric = float | Mapping[str, float] | None

_ONLY_BROKEN = 4  # So many broken cases, with none fixed, fail whatever a test says.
_MOST_NAMED = 10
_SLACK = 1e-9  # A share that is exactly at its limit is within it, however it was rounded.


def why_nothing(sides: Sequence[Side]) -> str:
    """Why a comparison has no rows."""
    if not sides:
        return "Nothing was compared: there are no rows."
    if len(sides) == 1:
        columns = " and ".join(sides[0].values)
        return f"Nothing was compared: {sides[0].label} is the only {columns} in these rows."
    return "Nothing was compared: the rows have no metric, cost, duration or feedback."


def why_stale(side: Side) -> str:
    """What to say of a variant whose newest run left no current results."""
    return (
        f"{side.label} has a later run that did not finish; these results are from the run before "
        "it. Run it again to the end."
    )


def corrections(evidence: Evidence) -> list[str]:
    """A sentence for each candidate that ran cases with a corrected expected answer."""
    said = {}
    for contrast in evidence.contrasts:
        if names := contrast.coverage.corrected:
            more = f" and {len(names) - _MOST_NAMED:,} more" * (len(names) > _MOST_NAMED)
            said[contrast.side.label] = (
                f"Left out, since {contrast.side.label} expects another answer than "
                f"{evidence.baseline} did: {', '.join(names[:_MOST_NAMED])}{more}."
            )
    return list(said.values())


@dataclass(frozen=True)
class Gate:
    """The limits that a candidate must keep. `Comparison.check` describes them."""

    tolerance: ByMetric = None
    max_errors: float = 0
    max_broken: int | None = None
    at_least: ByMetric = None

    def __post_init__(self) -> None:
        if not isinstance(self.max_errors, Real) or not 0 <= self.max_errors < 1:
            raise InputError(
                "max_errors is the share of a candidate's rows that may be errors, such as 0.005 "
                f"for one in 200, not {self.max_errors!r}."
            )
        if self.max_broken is not None:
            whole_number("max_broken", self.max_broken, least=0)

    def problems(self, evidence: Evidence) -> list[str]:
        """A sentence for each fault, in the order of the candidates."""
        if not evidence.contrasts:
            return [why_nothing(evidence.pairing.sides)]
        tolerances = _tolerances(self.tolerance, evidence.measures)
        below = list(_below_floors(evidence, _floors(self.at_least, evidence.measures)))
        losses = holm([_loss_p(contrast) for contrast in evidence.contrasts])
        findings = list(zip(evidence.findings, losses, strict=True))
        broken = {} if self.max_broken is None else _broken(evidence)
        found: list[str] = []
        for side in evidence.pairing.sides[1:]:
            own = [finding for finding in findings if finding[0][0].side is side]
            found += self._of_candidate(evidence, side, [contrast for (contrast, _), _ in own])
            for (contrast, decision), loss_p in own:
                found += self._of_metric(evidence, contrast)
                if contrast.measure.label is None:
                    tolerance = tolerances.get(contrast.metric)
                    found += _of_loss(evidence, contrast, decision, loss_p, tolerance)
                    found += self._of_broken(evidence, contrast, broken)
            found += [sentence for whose, sentence in below if whose is side]
        return found

    def _of_candidate(
        self, evidence: Evidence, side: Side, contrasts: Sequence[Contrast]
    ) -> Iterator[str]:
        baseline, runs = evidence.baseline, evidence.runs
        if not any(c.estimate.value is not None and c.measure.label is None for c in contrasts):
            yield f"Nothing was compared between {side.label} and {baseline} that has a verdict."
        failures, rows = side.total("failures"), side.total("rows")
        if self._too_many(failures, side):
            yield f"{side.label} has errors in {failures:,} of its {rows:,} rows{self._allowed}."
        if lacking := max((contrast.coverage.lacking for contrast in contrasts), default=0):
            yield (
                f"{side.label} is missing {lacking:,} of the cases of {baseline}. A case whose "
                "input was edited is another case."
            )
        if runs.is_stale(side.cells):
            yield why_stale(side)
        if not_run := runs.not_run_by_any_variant(side.cells):
            yield f"{side.label} is from a partial run, with {not_run:,} of its results not run."

    def _of_metric(self, evidence: Evidence, contrast: Contrast) -> Iterator[str]:
        side, metric, seen = contrast.side, contrast.metric, contrast.coverage
        name, baseline, expected = side.label, evidence.baseline, contrast.measure.expected
        if seen.errors > side.total("failures") and self._too_many(seen.errors, side):
            yield (
                f"{name} has errors on {metric}: {seen.errors:,} of its rows could not be "
                f"scored{self._allowed}."
            )
        needed = evidence.asked or (expected and seen.baseline_scored)
        if expected and seen.unscored:
            yield f"{name} is missing {metric} on {seen.unscored:,} of the cases of {baseline}."
        elif contrast.estimate.value is None and needed:
            yield f"Nothing was compared between {name} and {baseline} on {metric}."

    def _of_broken(
        self, evidence: Evidence, contrast: Contrast, counts: Mapping[tuple[str, str], int]
    ) -> Iterator[str]:
        measure = contrast.measure
        if self.max_broken is None or not (measure.expected or measure.scale.bounded):
            return
        name, metric = contrast.side.label, contrast.metric
        if not contrast.paired:
            yield f"max_broken cannot be checked for {name} on {metric}: no case is on both sides."
        elif (broken := counts[name, metric]) > self.max_broken:
            yield (
                f"{name} broke {broken:,} of the cases of {evidence.baseline} on {metric}, and "
                f"max_broken is {self.max_broken:,}."
            )

    def _too_many(self, errors: int, side: Side) -> bool:
        return errors > self.max_errors * side.total("rows") * (1 + _SLACK)

    @property
    def _allowed(self) -> str:
        return f", and max_errors allows {100 * self.max_errors:g}%" if self.max_errors else ""


def not_ruled_out(evidence: Evidence) -> list[str]:
    """What a pass leaves open: how large a loss is possible, and what was not put to the test."""
    said = []
    for contrast, decision in evidence.findings:
        name, metric = contrast.side.label, contrast.metric
        if contrast.measure.label is not None or decision.diff is None:
            continue
        if (loss := _greatest_loss(contrast, decision)) == math.inf:
            said.append(f"There is too little data to rule out any loss in {metric} for {name}.")
        elif loss > 0:
            size = _size(loss, contrast.measure)
            said.append(f"A loss of up to {size} in {metric} is not ruled out for {name}.")
        else:
            said.append(f"Any loss in {metric} is ruled out for {name}.")
    for side in evidence.pairing.sides[1:]:
        counts = {
            "failures": "are errors",
            "cached": "came from the cache, and were not asked again",
        }
        said += [
            f"Of the {side.total('rows'):,} rows of {side.label}, {side.total(count):,} {what}."
            for count, what in counts.items()
            if side.total(count)
        ]
    return said + corrections(evidence)


def _loss_p(contrast: Contrast) -> float | None:
    """The p-value of a one-sided test for a loss, where pairs allow one and some case changed."""
    measure, seen = contrast.measure, contrast.differences
    if seen is None or measure.label is not None or not (seen.changes.rises or seen.changes.falls):
        return None
    down = -1 if measure.higher_is_better else 1
    if measure.statistic:
        return contrast.estimate.one_sided_p(down)
    if seen.changes.total * down <= 0:
        return 1.0
    p = seen.changes.flip_p(down)
    if seen.uneven and measure.scale.kind == "pass_fail":
        # Against the mean of many tries, one try of a case that mostly fails is mostly a fall.
        p = max(p, contrast.estimate.one_sided_p(down))
    return p


def _of_loss(
    evidence: Evidence,
    contrast: Contrast,
    decision: Decision,
    loss_p: float | None,
    tolerance: float | None,
) -> Iterator[str]:
    name, metric, measure = contrast.side.label, contrast.metric, contrast.measure
    worse, seen = f"{name} is worse than {evidence.baseline} on {metric}", _seen(measure, decision)
    fixed, broken = _fixed_and_broken(contrast)
    if decision.verdict == "worse":
        yield f"{worse}: {seen}."
    elif loss_p is not None and loss_p <= ALPHA:
        yield (
            f"{worse}: {contrast.losses:,} {evidence.pairing.units.noun}s got worse and "
            f"{contrast.wins:,} better, a loss that chance does not explain (one-sided p = "
            f"{loss_p:.2g}). The difference is {seen}."
        )
    elif measure.scale.kind == "pass_fail" and broken >= _ONLY_BROKEN and not fixed:
        yield f"{name} broke {broken:,} cases of {evidence.baseline} on {metric}, and fixed none."
    elif tolerance is not None and _greatest_loss(contrast, decision) > tolerance:
        why = f"{seen}. More cases would narrow the interval"
        if decision.low is None:
            why = "there are too few differing values for an interval"
        size = _size(tolerance, measure)
        yield f"A loss of more than {size} in {metric} is not ruled out for {name}: {why}."


def _fixed_and_broken(contrast: Contrast) -> tuple[int, int]:
    """Of a pass/fail metric. With repeats, a case must change in more than half of them."""
    if (seen := contrast.differences) is None:
        return 0, 0
    counts = seen.large_rises, seen.large_falls
    return counts if contrast.measure.higher_is_better else counts[::-1]


def _broken(evidence: Evidence) -> dict[tuple[str, str], int]:
    """The cases that passed and now fail or, if nothing says what passes, that score worse."""
    counts, scores = {}, []
    for contrast in (each for each in evidence.contrasts if each.paired):
        measure, key = contrast.measure, (contrast.side.label, contrast.metric)
        if measure.scale.kind == "pass_fail" or measure.classes:
            counts[key] = _fixed_and_broken(contrast)[1]
        else:
            counts[key] = contrast.losses or 0
            scores += [contrast] * bool(measure.passed)
    if scores:
        pairing, measures, numbers = evidence.together(scores)
        with pairing.pairs([each.as_pass_fail(str(each.passed)) for each in measures]) as pairs:
            differences = pairs.differences()
        for contrast, (candidate, index) in zip(scores, numbers, strict=True):
            if (seen := differences[candidate][index]).sample.n:
                counts[contrast.side.label, contrast.metric] = seen.large_falls
    return counts


def _below_floors(evidence: Evidence, floors: Mapping[str, float]) -> Iterator[tuple[Side, str]]:
    """Each candidate that is under a floor, on all its cases and with its errors as failures."""
    if not floors:
        return
    measures = [evidence.measures[metric] for metric in floors]
    rows, by, units = evidence.rows, evidence.by, evidence.pairing.units
    tallies = tally(rows, by, measures, units)
    observed = {m.name: statistics.by_group(rows, by, units, m) for m in measures if m.statistic}
    for contrast in evidence.contrasts:
        side, metric, measure = contrast.side, contrast.metric, contrast.measure
        if metric not in floors:
            continue
        own, floor = tallies[side.key][list(floors).index(metric)], floors[metric]
        value = own.sample.mean if own.sample.n else None
        if measure.statistic:
            value = statistics.with_errors_worst(measure, observed[metric].get(side.key))
        is_rate = measure.scale.kind == "pass_fail"
        if is_rate and value is not None:
            value = own.pass_rate if own.judged else value * own.scored / (own.scored + own.errors)
        sign = 1 if is_rate or measure.higher_is_better else -1
        if value is None or sign * (floor - value) > _SLACK * abs(floor):
            what = f"{metric}'s pass rate" if is_rate else metric
            lacking = "too many errors" if own.errors else "no value"
            seen = lacking if value is None else f"{value:.4g}"
            yield side, f"{side.label} has {seen} for {what}, and at_least asks for {floor:g}."


def _greatest_loss(contrast: Contrast, decision: Decision) -> float:
    if decision.low is None or decision.high is None:
        return math.inf
    return -decision.low if contrast.measure.higher_is_better else decision.high


def _size(loss: float, measure: Measure) -> str:
    return f"{_number(100 * loss)} points" if measure.scale.kind == "pass_fail" else _number(loss)


def _number(value: float, sign: str = "") -> str:
    return format(value, f"{sign},.0f" if 1000 <= abs(value) < math.inf else f"{sign}.3g")


def _seen(measure: Measure, decision: Decision) -> str:
    factor, unit = (100, " points") if measure.scale.kind == "pass_fail" else (1, "")
    diff, low, high = (
        _number(factor * (each or 0), "+") for each in (decision.diff, decision.low, decision.high)
    )
    return f"{diff}{unit}" + f" (95% interval {low} to {high})" * (decision.low is not None)


def _by_metric(
    given: ByMetric, measures: Mapping[str, Measure], usual: Sequence[str], advice: str
) -> Mapping[str, float]:
    """A limit for each metric that has one. A lone number is for the `usual` ones."""
    if given is None:
        return {}
    limits = given if isinstance(given, Mapping) else dict.fromkeys(usual, given)
    limits = {getattr(metric, "name", metric): size for metric, size in limits.items()}
    for metric, size in limits.items():
        if metric not in measures:
            raise InputError(f"{metric!r} was not compared. {suggest(metric, set(measures))}")
        if not isinstance(size, Real) or not math.isfinite(size):
            raise InputError(f"{advice}, not {size!r}.")
    return limits


def _tolerances(tolerance: ByMetric, measures: Mapping[str, Measure]) -> Mapping[str, float]:
    advice = "A tolerance is the size of a loss, such as 0.02"
    tolerances = _by_metric(tolerance, measures, list(measures), advice)
    for metric, size in tolerances.items():
        if size < 0:
            raise InputError(f"{advice}, not {size!r}.")
        if size >= (span := measures[metric].scale.span):
            raise InputError(
                f"A tolerance of {size:g} proves nothing of {metric!r}, which cannot lose more "
                f"than {span:g}. It is in the metric's own units: 2 points of a rate is 0.02. A "
                "dict gives each metric its own."
            )
    return tolerances


def _floors(at_least: ByMetric, measures: Mapping[str, Measure]) -> Mapping[str, float]:
    scores = [
        metric
        for metric, measure in measures.items()
        if measure.label is None and (measure.higher_is_better or measure.scale.kind == "pass_fail")
    ]
    floors = _by_metric(at_least, measures, scores, "at_least is a number, such as 0.9")
    if at_least is not None and not floors:
        raise InputError(
            "No compared metric is better when higher. Name the one that at_least is for, with "
            f"the worst value that it may have, as in at_least={{{next(iter(measures))!r}: ...}}."
        )
    for metric, floor in floors.items():
        scale = measures[metric].scale
        if not scale.low <= floor <= scale.high:
            raise InputError(
                f"at_least={floor:g} is outside the scale of {metric!r}, which is {scale.low:g} to "
                f"{scale.high:g}. A rate of 90% is 0.9. A dict gives each metric its own."
            )
    return floors
