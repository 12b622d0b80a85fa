"""What a report says, whatever its format."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import pandas as pd

from evalkit.analysis.columns import has_cases
from evalkit.analysis.comparing import compare
from evalkit.analysis.comparison import Comparison
from evalkit.analysis.grouping import SETUP, grouped, survey, varying
from evalkit.analysis.measures import failed, listed, measures_of
from evalkit.analysis.summary import summarize
from evalkit.core.errors import InputError
from evalkit.core.stamps import now
from evalkit.core.values import is_missing
from evalkit.display import verdicts
from evalkit.display.aggregates import in_time_order
from evalkit.display.formats import counted, shown, unit_of, units_of
from evalkit.display.tables import Card
from evalkit.display.tree import Node, Outcomes, scenario_tree
from evalkit.store.selection import Selection

Names = str | Sequence[str] | None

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
    comparisons: list[Comparison]
    tree: Node | None
    notes: list[str]

    @property
    def latest(self) -> str | None:
        """The name of the newest execution."""
        return self.executions["execution"].iloc[-1] if len(self.executions) else None

    def facts(self) -> dict[str, str]:
        """The headline's known totals, as words."""
        return {
            name.removesuffix("_ms").replace("_", " "): shown(value, unit_of(name))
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
        table = without_blanks(table, "pass_rate", "missing", "errors")
        return Card("Scores", table, units=units_of(self.summary), max_rows=max_rows)

    def executions_card(self, max_rows: int) -> Card:
        """The executions as a table, newest first."""
        table = without_blanks(self.executions[::-1], "cost", *_ONLY_IF_ANY)
        return Card("Executions", table, max_rows=max_rows)


def gather(
    rows: Selection, *, last: int, by: Names, baseline: Any, metrics: Names, title: str
) -> Report:
    """Work out a report's numbers. `Dataset.report` describes the arguments."""
    if not isinstance(last, int) or last < 1:
        raise InputError(f"last= is a number of executions, 1 or more, not {last!r}.")
    filtered = f", where {rows.describe()}" if rows.conditions else ""
    started = in_time_order(rows) if has_cases(rows) else {}
    # A baseline that was asked for is covered however old it is.
    names = [name for name in started if name in list(started)[-last:] or name == baseline]
    if len(names) < len(started):
        rows = rows.matching({"execution": names})
    cells = survey(rows)
    count = sum(cell.rows for cell in cells)
    setup = [name for name in varying(rows, cells) if name != "execution"]
    newest = [cell for cell in cells if not names or cell.values["execution"] == names[-1]]
    wanted = None if metrics is None else listed(metrics)

    tree, executions = None, pd.DataFrame(columns=["execution"])
    if names:
        groups = ["execution", *setup]
        limit = min(_MOST_NODES, _MOST_COUNTS // len(grouped(cells, groups)))
        tree = scenario_tree(rows, groups, metrics=wanted, limit=limit)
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


def heading(comparison: Comparison) -> str:
    """What a comparison is of."""
    if len(comparison.variants) == 1:
        return f"{comparison.variants[0]} against {comparison.baseline}"
    return f"{len(comparison.variants)} variants against {comparison.baseline}"


def ranked_verdicts(comparison: Comparison) -> list[tuple[str, str]]:
    """Each verdict with its sentence: what got worse, then what got better, then the rest."""
    words = comparison.df()["verdict"].fillna("shift")
    pairs = zip(words, verdicts.sentences(comparison), strict=True)
    return sorted(pairs, key=lambda pair: (pair[0] != "worse", pair[0] != "better"))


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
        return counted(count, "result" if has_cases(rows) else "log")
    if executions == 1:
        return f"{counted(count, 'result')} of the execution {names[0]}"
    some = f"the last {len(names)} of " if len(names) < executions else ""
    return f"{counted(count, 'result')} from {some}{counted(executions, 'execution')}"


def _executions(rows: Selection, tree: Node, started: dict[str, datetime]) -> pd.DataFrame:
    spent = rows.query(f"select execution, {_spending(rows)} from rows group by execution")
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


def _spending(rows: Selection) -> str:
    """SQL for the total cost and, if there is one, for how many successful calls it leaves out."""
    unknown = f"count_if(cost is null and not {failed(rows)})::bigint"
    return f"sum(cost) as cost, if(count(cost) > 0, {unknown}, 0) as unpriced"


def _log_totals(rows: Selection) -> dict[Any, Any]:
    [totals] = rows.query(f"""select count(*) as calls, avg({failed(rows)}::int) as error_rate,
        {_spending(rows)},
        median(duration_ms) filter (not {failed(rows)}) as median_duration_ms,
        sum(tokens_in)::bigint as tokens_in, sum(tokens_out)::bigint as tokens_out
        from rows""").to_pylist()
    return dict(totals)


def _comparisons(
    rows: Selection, executions: Sequence[str], by: Names, baseline: Any, metrics: list[str] | None
) -> tuple[list[Comparison], list[str]]:
    """What was asked for or else, what the newest execution changed and how its variants differ."""
    if by is not None or baseline not in (None, *executions[:-1]):
        asked = compare(rows, by, baseline, metrics)
        return [asked] if asked.contrasts else [], []

    found: list[Comparison] = []
    notes: list[str] = []

    def attempt(part: Selection, columns: Names = None, first: str | None = None) -> None:
        # One metric whose judge changed must not cost the reader all the others.
        names = metrics or list(part.definitions())
        unlike = [name for name in names if len(measures_of(part, name)) > 1]
        notes.extend(f"{name} is not compared: different evaluators scored it." for name in unlike)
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
