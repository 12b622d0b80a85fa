"""The cases that did better or worse than their baseline."""

import math
from collections import defaultdict
from collections.abc import Sequence

from evalkit.analysis.compare import Evidence
from evalkit.analysis.contrasts import Contrast
from evalkit.display.formats import quantity, unit_of
from evalkit.display.report.records import MOST_LETTERS, Record
from evalkit.display.scores import compared_score
from evalkit.display.transcript import clipped

# Each pair of a variant and a metric costs a query.
_MOST_CONTRASTS, _MOST_SAMPLED, _MOST_IMPROVEMENTS = 24, 3, 200


def count_regressions(comparisons: Sequence[Evidence]) -> int:
    """How many pairs of a case and a metric got worse."""
    return sum(contrast.losses or 0 for one in comparisons for contrast in _moved(one))


def changes_by_result(comparisons: Sequence[Evidence], most: int) -> dict[str, list[Record]]:
    """For the id of each result that moved, how it did, up to `most` changes in all."""
    moved = [
        (index, comparison, contrast)
        for index, comparison in enumerate(comparisons)
        for contrast in _moved(comparison)
    ][:_MOST_CONTRASTS]
    changes = defaultdict(list)
    for place, (index, comparison, contrast) in enumerate(moved):
        # The cases come as the worse, those with errors, and then the better.
        wanted = (contrast.losses or 0) + min(contrast.wins or 0, _MOST_IMPROVEMENTS)
        wanted += contrast.coverage.errors + contrast.coverage.baseline_errors
        limit = min(wanted, most // (len(moved) - place))
        most -= limit
        cases = comparison.cases(contrast.side.label, contrast.metric, limit=limit)
        for case in cases[cases["change"].isin(["worse", "better"])].to_dict("records"):
            changes[case["id"]].append(
                {name: case[name] for name in ("variant", "metric", "change", "baseline_value")}
                | {
                    name: clipped(case[name], MOST_LETTERS)
                    for name in ("baseline_output", "baseline_reason")
                }
                | {"comparison": index, "baseline": comparison.baseline}
                | {"text": _movement(comparison, case)}
            )
    return changes


def some_regressions(comparison: Evidence, most: int) -> list[Record]:
    """The largest regressions behind the worst verdicts, each result once, with a `change`."""
    worst = [contrast for contrast in _moved(comparison) if contrast.losses][:_MOST_SAMPLED]
    found: dict[str, Record] = {}
    for place, contrast in enumerate(worst, start=1):
        cases = comparison.cases(contrast.side.label, contrast.metric, "worse", limit=most)
        for case in cases.to_dict("records"):
            if len(found) < math.ceil(most * place / len(worst)):
                change = f"{case['metric']}: {_movement(comparison, case)}"
                found.setdefault(case["id"], case | {"change": change})
    return list(found.values())


def _moved(comparison: Evidence) -> list[Contrast]:
    """The paired contrasts in which some case moved: `worse` verdicts, then the most losses."""
    ranked = sorted(
        comparison.findings,
        key=lambda found: (found[1].verdict != "worse", -(found[0].losses or 0)),
    )
    return [c for c, _ in ranked if c.measure.label is None and (c.losses or c.wins)]


def _movement(comparison: Evidence, case: Record) -> str:
    """How a case's value moved, such as `pass → fail` or `4 → 2`."""
    measure = comparison.measures[case["metric"]]
    ends = (case["baseline_value"], case["value"])
    if not set(ends) <= {0, 1}:  # They may be means of repeats.
        return " → ".join(quantity(end, unit_of(measure.name, measure.scale.kind)) for end in ends)
    return " → ".join(compared_score(measure, end).text for end in ends)
