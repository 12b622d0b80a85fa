"""Which comparisons a report makes."""

from collections.abc import Sequence
from typing import Any

from evalkit.analysis.compare import Evidence, compare
from evalkit.analysis.gate import why_nothing
from evalkit.analysis.groups import SETUP, grouped, survey
from evalkit.analysis.measures import measures_of
from evalkit.analysis.summary import summarize
from evalkit.core.errors import InputError
from evalkit.store.selection import Selection

Names = str | Sequence[str] | None


def heading(comparison: Evidence) -> str:
    """What a comparison is of."""
    if len(comparison.variants) == 1:
        return f"{comparison.variants[0]} against {comparison.baseline}"
    return f"{len(comparison.variants)} variants against {comparison.baseline}"


def comparisons_of(
    rows: Selection, executions: Sequence[str], by: Names, baseline: Any, metrics: list[str] | None
) -> tuple[list[Evidence], list[str]]:
    """What was asked for or else, what the newest execution changed and how its variants differ.

    Returns:
        The comparisons, and notes on what was not compared.
    """
    if by is not None or baseline not in (None, *executions[:-1]):
        asked = compare(rows, by, baseline, metrics)
        return ([asked], []) if asked.contrasts else ([], [why_nothing(asked.pairing.sides)])

    found: list[Evidence] = []
    notes: list[str] = []

    def attempt(part: Selection, columns: Names = None, first: str | None = None) -> None:
        # One metric whose judge changed must not cost the reader all the others.
        names = metrics or list(part.definitions())
        unlike = [name for name in names if len(measures_of(part, name)) > 1]
        notes.extend(f"{name} is not compared: different evaluators scored it." for name in unlike)
        if unlike and not metrics:  # The names are of the whole table, other suites included.
            names = list(summarize(part)["metric"].unique())
        alike = [name for name in names if name not in unlike]
        try:
            found.append(compare(part, columns, first, alike if unlike else metrics))
        except InputError as error:
            notes.append(str(error))

    if len(executions) > 1:
        newest = executions[-1]
        if (older := baseline or _predecessor(rows, executions)) is None:
            notes.append(f"No earlier execution shares a scenario with {newest}.")
        else:
            pair, remarks = _shared(rows.matching({"execution": [older, newest]}))
            notes += remarks
            attempt(pair, "execution", older)
        rows = rows.matching({"execution": newest})
    attempt(rows)
    return [comparison for comparison in found if comparison.contrasts], list(dict.fromkeys(notes))


def _predecessor(rows: Selection, executions: Sequence[str]) -> str | None:
    """The last execution before the newest that ran some of its cases, and so is its like."""
    found = rows.query(
        """select distinct execution from rows
        where scenario in (select scenario from rows where execution = $newest)""",
        {"newest": executions[-1]},
    )["execution"].to_pylist()
    return next((name for name in executions[-2::-1] if name in found), None)


def _shared(rows: Selection) -> tuple[Selection, list[str]]:
    """Two executions' rows without the models or prompts that only one has, if they share any."""
    sides = grouped(survey(rows), ["execution"]).values()
    remarks = []
    for name in SETUP:
        old, new = ({cell.values[name] for cell in cells} for cells in sides)
        if old & new and old != new:
            rows = rows.matching({name: list(old & new)})
            alone = ", ".join(sorted(map(str, old ^ new)))
            remarks.append(f"Only one of the two compared executions ran the {name} {alone}.")
    return rows, remarks
