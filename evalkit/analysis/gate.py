"""The reasons for which a comparison must not let a change through."""

import math
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real

from evalkit.analysis.compare import Evidence
from evalkit.analysis.contrasts import Contrast
from evalkit.analysis.provenance import Provenance
from evalkit.analysis.sides import Side
from evalkit.core.errors import InputError, suggest
from evalkit.stats.estimate import Scale
from evalkit.stats.verdicts import Decision

Finding = tuple[Contrast, Decision]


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


def problems(evidence: Evidence, tolerance: float | Mapping[str, float] | None) -> list[str]:
    """A sentence for each fault, in the order of the candidates."""
    sides, findings, runs, asked = (
        evidence.pairing.sides,
        evidence.findings,
        evidence.runs,
        evidence.asked,
    )
    if not findings:
        return [why_nothing(sides)]
    tolerances = _tolerances(tolerance, {c.metric: c.measure.scale for c, _ in findings})
    baseline = sides[0].label
    found: list[str] = []
    for side in sides[1:]:
        own = [finding for finding in findings if finding[0].side is side]
        found += _of_candidate(side, baseline, [contrast for contrast, _ in own], runs)
        for contrast, decision in own:
            found += _of_metric(contrast, baseline, asked)
            if contrast.measure.label is None:
                found += _of_verdict(contrast, decision, baseline, tolerances.get(contrast.metric))
    return found


def _of_candidate(
    side: Side, baseline: str, contrasts: Sequence[Contrast], runs: Provenance
) -> Iterator[str]:
    if not any(c.estimate.value is not None and c.measure.label is None for c in contrasts):
        yield f"Nothing was compared between {side.label} and {baseline} that has a verdict."
    if failures := sum(cell.failures for cell in side.cells):
        rows = sum(cell.rows for cell in side.cells)
        yield f"{side.label} has errors in {failures:,} of its {rows:,} rows."
    if lacking := max((contrast.coverage.lacking for contrast in contrasts), default=0):
        yield (
            f"{side.label} is missing {lacking:,} of the cases of {baseline}. A case whose content "
            "was edited is another case."
        )
    if runs.is_stale(side.cells):
        yield why_stale(side)
    if not_run := runs.not_run_by_any_variant(side.cells):
        yield f"{side.label} is from a partial run, with {not_run:,} of its results not run."


def _of_metric(contrast: Contrast, baseline: str, asked: bool) -> Iterator[str]:
    name, metric, seen = contrast.side.label, contrast.metric, contrast.coverage
    if seen.errors > sum(cell.failures for cell in contrast.side.cells):
        yield f"{name} has errors on {metric}: {seen.errors:,} of its rows could not be scored."
    expected = contrast.measure.expected
    if expected and seen.unscored:
        yield f"{name} is missing {metric} on {seen.unscored:,} of the cases of {baseline}."
    elif contrast.estimate.value is None and (asked or (expected and seen.baseline_scored)):
        yield f"Nothing was compared between {name} and {baseline} on {metric}."


def _of_verdict(
    contrast: Contrast, decision: Decision, baseline: str, tolerance: float | None
) -> Iterator[str]:
    name, metric = contrast.side.label, contrast.metric
    if decision.low is None or decision.high is None:
        if tolerance is not None:
            yield (
                f"A loss of more than {tolerance:g} in {metric} is not ruled out for {name}: "
                "there are too few differing values for an interval."
            )
        return
    seen = f"{decision.diff:+.3g} (95% interval {decision.low:+.3g} to {decision.high:+.3g})"
    is_rate = contrast.measure.scale.kind == "pass_fail"
    if is_rate and decision.diff is not None:
        diff, low, high = (100 * each for each in (decision.diff, decision.low, decision.high))
        seen = f"{diff:+.3g} points (95% interval {low:+.3g} to {high:+.3g})"
    loss = -decision.low if contrast.measure.higher_is_better else decision.high
    if decision.verdict == "worse":
        yield f"{name} is worse than {baseline} on {metric}: {seen}."
    elif tolerance is not None and loss > tolerance:
        size = f"{100 * tolerance:g} points" if is_rate else f"{tolerance:g}"
        yield (
            f"A loss of more than {size} in {metric} is not ruled out for {name}: {seen}. "
            "More cases would narrow the interval."
        )


def _tolerances(
    tolerance: float | Mapping[str, float] | None, metrics: Mapping[str, Scale]
) -> Mapping[str, float]:
    if tolerance is None:
        return {}
    tolerances = tolerance if isinstance(tolerance, Mapping) else dict.fromkeys(metrics, tolerance)
    for metric, size in tolerances.items():
        if metric not in metrics:
            raise InputError(f"{metric!r} was not compared. {suggest(metric, set(metrics))}")
        if not isinstance(size, Real) or not 0 <= size < math.inf:
            raise InputError(f"A tolerance is the size of a loss, such as 0.02, not {size!r}.")
        if size >= (span := metrics[metric].span):
            raise InputError(
                f"A tolerance of {size:g} proves nothing of {metric!r}, which cannot lose more "
                f"than {span:g}. It is in the metric's own units: 2 points of a rate is 0.02. A "
                "dict gives each metric its own."
            )
    return tolerances
