"""One row's value of a metric, in words. It passes, fails or is an error as in a summary."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from evalkit.analysis.measures import HUMAN, Measure
from evalkit.display.formats import MISSING, quantity, unit_of
from evalkit.display.transcript import clipped

# The columns of the `metrics` table that `stored_score` reads.
FIELDS = ("value", "label", "passed", "reason", "error", "kind", "higher_is_better", "evaluator")
_LABEL_LETTERS = 200


class Score(NamedTuple):
    """What to show, whether it passed if anything says so, and whether it is an error."""

    text: str
    passed: bool | None = None
    error: bool = False


ERROR = Score("error", error=True)


def call_failed(row: Mapping[str, Any]) -> bool:
    """`store.views.failed_sql`, for a log or result that has been read."""
    success = row.get("success")
    return row["error"] is not None if success is None else not success


def stored_score(row: Mapping[str, Any], name: str, stored: Mapping[str, Any]) -> Score:
    """A row's score, from the `FIELDS` of its newest measurement; none if it was never scored."""
    value, label, passed = (stored.get(field) for field in ("value", "label", "passed"))
    # Often only some logs are scored, and a failed call outside them is no error of the metric.
    expected = "scenario" in row or (value, label) != (None, None)
    by_person = stored.get("evaluator") == HUMAN
    if stored.get("error") is not None or (expected and call_failed(row) and not by_person):
        return ERROR
    if label is not None:
        return Score(clipped(label, _LABEL_LETTERS), passed)
    if value is None:
        return Score(MISSING)
    if stored["kind"] != "pass_fail":
        return Score(quantity(value, unit_of(name)), passed)
    good = stored["higher_is_better"] is not False
    return _pass_fail(value == good if passed is None else passed)


def compared_score(measure: Measure, value: float | None, passed: bool | None = None) -> Score:
    """A row's score, from the value that a comparison gave it."""
    if value is None:
        return ERROR
    if measure.scale.kind != "pass_fail":
        return Score(quantity(value, unit_of(measure.name)), passed)
    if measure.label is not None:
        return Score(measure.label if value else f"not {measure.label}")
    return _pass_fail(value == measure.higher_is_better)


def _pass_fail(passed: bool) -> Score:
    return Score("pass" if passed else "fail", passed)
