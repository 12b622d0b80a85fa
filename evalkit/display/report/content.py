"""What a report says, whatever its format."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import pandas as pd

from evalkit.analysis.columns import has_cases
from evalkit.analysis.compare import Evidence, compare
from evalkit.analysis.gate import why_nothing
from evalkit.analysis.groups import grouped, survey, usual_columns, varying
from evalkit.analysis.measures import listed, measures_of
from evalkit.analysis.summary import summarize
from evalkit.core.errors import InputError, NotFoundError, whole_number
from evalkit.core.stamps import now
from evalkit.core.values import Names, is_missing
from evalkit.display.cards import Card
from evalkit.display.executions import in_time_order, predecessors, shared_setup
from evalkit.display.formats import counted, noun_of, shown, statistic_unit, units_of
from evalkit.display.totals import totals, totals_sql
from evalkit.display.views.scenarios import Node, Outcomes, scenario_tree
from evalkit.stats.estimate import ROUNDING
from evalkit.store.selection import Selection

# The tree holds a count for each node and variant, so more variants leave room for fewer nodes.
_MOST_NODES, _MOST_COUNTS = 3000, 30_000
_ONLY_IF_ANY = ("unscored", "unpriced")


@dataclass(frozen=True)
class Report:
    """The numbers of a report.

    Attributes:
        title: Its heading.
        created_at: When it was made.
        rows: The rows that it covers.
        count: How many those are.
        scope: What they are, in words.
        metrics: The metrics that were asked for, or None for all.
        setup: The columns besides the execution in which variants differ.
        variants: How many variants the latest execution has; for logs, how many models.
        headline: The totals of the latest execution, or of all logs.
        executions: A row of totals for each execution, oldest first; empty for logs.
        summary: Each variant's means.
        comparisons: The comparisons that could be made.
        tree: The scenarios, counted by execution and setup; None for logs.
        notes: Why something was not compared.
    """

    title: str
    created_at: datetime
    rows: Selection
    count: int
    scope: str
    metrics: list[str] | None
    setup: list[str]
    variants: int
    headline: dict[str, Any]
    executions: pd.DataFrame
    summary: pd.DataFrame
    comparisons: list[Evidence]
    tree: Node | None
    notes: list[str]

    @property
    def latest(self) -> str | None:
        """The name of the newest execution."""
        return self.executions["execution"].iloc[-1] if len(self.executions) else None

    def facts(self) -> dict[str, str]:
        """The headline's known totals, as words."""
        return {
            name.removesuffix("_ms").replace("_", " "): shown(value, statistic_unit(name))
            for name, value in self.headline.items()
            if not is_missing(value) and (value or name not in _ONLY_IF_ANY)
        }

    def subject(self) -> str:
        """What the headline's totals are of, where that is not simply all the rows."""
        together = f"{self.variants} variants together" if self.variants > 1 else ""
        latest = f"Latest execution: {self.latest}" if len(self.executions) > 1 else ""
        return ", ".join(filter(None, [latest, together]))

    def summary_card(self, max_rows: int) -> Card:
        """The summary as a table, newest execution first, without columns that say nothing."""
        table = self.summary
        if "execution" in table:
            age = {name: -place for place, name in enumerate(self.executions["execution"])}
            table = table.sort_values("execution", key=lambda names: names.map(age), kind="stable")
        if not ((table["pass_rate"] - table["mean"].fillna(-1)).abs() > ROUNDING).any():
            table = table.drop(columns="pass_rate")  # It only repeats the mean.
        table = without_blanks(table, "missing", "errors")
        return Card("Scores", table, units=units_of(self.summary), max_rows=max_rows)

    def executions_card(self, max_rows: int) -> Card:
        """The executions as a table, newest first."""
        table = without_blanks(self.executions[::-1], "cost", *_ONLY_IF_ANY)
        return Card("Executions", table, max_rows=max_rows)


def gather(
    rows: Selection, *, last: int, by: Names, baseline: Any, metrics: Names, title: str
) -> Report:
    """Work out a report's numbers. `Dataset.report` describes the arguments."""
    last = whole_number("last", last)
    filtered = f", where {rows.describe()}" if rows.conditions else ""
    started = in_time_order(rows) if has_cases(rows) else {}
    # A baseline that was asked for is covered however old it is.
    names = [name for name in started if name in list(started)[-last:] or name == baseline]
    if len(names) < len(started):
        rows = rows.matching({"execution": names})
    cells = survey(rows, usual_columns(rows))
    count = sum(cell.rows for cell in cells)
    setup = [name for name in varying(rows, cells) if name != "execution"]
    newest = [cell for cell in cells if not names or cell.values["execution"] == names[-1]]
    wanted = None if metrics is None else listed(metrics)

    tree, executions = None, pd.DataFrame(columns=["execution"])
    if names:
        groups = ["execution", *setup]
        limit = min(_MOST_NODES, _MOST_COUNTS // len(grouped(cells, groups)))
        tree = scenario_tree(rows, groups, metrics=wanted, executions=names, limit=limit)
        executions = _executions(rows, tree, {name: started[name] for name in names})
        headline = executions.drop(columns=["execution", "started"]).to_dict("records")[-1]
    else:
        headline = _log_totals(rows)

    comparisons, notes = _comparisons(rows, names, by, baseline, wanted)
    return Report(
        title=title,
        created_at=now(),
        rows=rows,
        count=count,
        scope=_scope(rows, count, names, len(started)) + filtered,
        metrics=wanted,
        setup=setup,
        variants=len(grouped(newest, setup)),
        headline={str(name): value for name, value in headline.items()},
        executions=executions,
        summary=summarize(rows, None if has_cases(rows) else by, wanted),
        comparisons=comparisons,
        tree=tree,
        notes=notes,
    )


def heading(report: Report, comparison: Evidence) -> str:
    """What a comparison is of, and in which executions if the report has several."""
    variants = comparison.variants
    text = f"{variants[0] if len(variants) == 1 else f'{len(variants)} variants'} against "
    text += str(comparison.baseline)
    if "execution" in comparison.by or len(report.executions) < 2:
        return text
    first, *others = {
        c.values["execution"] for side in comparison.pairing.sides for c in side.cells
    }
    return f"{text}, over {len(others) + 1} executions" if others else f"{text}, in {first}"


def _comparisons(
    rows: Selection, executions: Sequence[str], by: Names, baseline: Any, metrics: list[str] | None
) -> tuple[list[Evidence], list[str]]:
    """What was asked for or else, what the newest execution changed and how its variants differ.

    Returns:
        The comparisons, and notes on what was not compared.
    """
    if by is not None or baseline not in (None, *executions[:-1]):
        asked = _asked(rows, executions, by, baseline, metrics)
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
        if earlier := [baseline] if baseline else predecessors(rows, newest, executions):
            pair = rows.matching({"execution": [earlier[0], newest]})
            shared, left_out = shared_setup(list(grouped(survey(pair), ["execution"]).values()))
            notes += left_out
            attempt(pair.matching(shared), "execution", earlier[0])
        else:
            notes.append(f"No earlier execution shares a scenario with {newest}.")
        rows = rows.matching({"execution": newest})
    attempt(rows)
    return [comparison for comparison in found if comparison.contrasts], list(dict.fromkeys(notes))


def _asked(
    rows: Selection, executions: Sequence[str], by: Names, baseline: Any, metrics: list[str] | None
) -> Evidence:
    """Variants are compared in the newest execution that has them, and not over all together."""
    across = baseline in executions or {"execution", "run"} & set(listed(by or ()))
    for name in () if across or len(executions) < 2 else reversed(executions):
        with suppress(NotFoundError):  # It did not run the baseline.
            found = compare(rows.matching({"execution": name}), by, baseline, metrics)
            if found.contrasts:
                return found
    return compare(rows, by, baseline, metrics)


def without_blanks(table: pd.DataFrame, *columns: str) -> pd.DataFrame:
    """A table without those of some columns that hold only missing values, or only zero counts."""
    blank = [
        name
        for name in columns
        if name in table
        and (table[name].isna().all() or (table[name].dtype.kind == "i" and not table[name].any()))
    ]
    return table.drop(columns=blank)


def _scope(rows: Selection, count: int, names: Sequence[str], executions: int) -> str:
    if not names:
        return counted(count, noun_of(rows.stored_table).replace("call", "log"))
    if executions == 1:
        return f"{counted(count, 'result')} of the execution {names[0]}"
    some = f"the last {len(names)} of " if len(names) < executions else ""
    return f"{counted(count, 'result')} from {some}{counted(executions, 'execution')}"


def _executions(rows: Selection, tree: Node, started: dict[str, datetime]) -> pd.DataFrame:
    spending = totals_sql(rows, "cost", "unpriced")
    spent = rows.query(f"select execution, {spending} from rows group by execution")
    costs = {row.pop("execution"): row for row in spent.to_pylist()}
    records = []
    for name, time in started.items():
        total = Outcomes.total(part for key, part in tree.outcomes.items() if key[0] == name)
        counts = {
            kind: getattr(total, kind) for kind in ("results", "failed", "errors", "unscored")
        }
        records.append(
            {"execution": name, "started": time, "pass_rate": total.pass_rate}
            | counts
            | costs.get(name, {})
        )
    return pd.DataFrame(records)


def _log_totals(rows: Selection) -> dict[Any, Any]:
    names = ("rows", "errors", "cost", "unpriced", "median_and_p95_ms", "tokens_in", "tokens_out")
    found = totals(rows, *names)
    return {
        f"{noun_of(rows.stored_table)}s": found["rows"],
        "error_rate": found["errors"] / found["rows"]
        if found["rows"] and "error" in rows.stored.columns
        else None,
        "cost": found["cost"],
        "unpriced": found["unpriced"],
        "median_duration_ms": (found["median_and_p95_ms"] or [None])[0],
        "tokens_in": found["tokens_in"],
        "tokens_out": found["tokens_out"],
    }
