"""Scenarios as a tree, split at the dots in their names, with what passed under each branch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from evalkit.analysis.columns import key_columns, select_list
from evalkit.analysis.measures import Measure, failed, measures_of, with_measures
from evalkit.store.selection import Selection

MOST_LEVELS = 8


@dataclass(frozen=True)
class Outcomes:
    """How some results turned out.

    Attributes:
        passed: The results on which some metric passed, and none failed or broke.
        failed: Those on which a metric failed.
        errors: Those whose call failed, or on which an evaluator broke and nothing failed.
        unscored: Those of which no metric says whether it passed.
        cases: The cases that have a result that counts in the pass rate.
        cases_passed: The sum of each such case's share of passes.
    """

    passed: int = 0
    failed: int = 0
    errors: int = 0
    unscored: int = 0
    cases: int = 0
    cases_passed: float = 0

    @property
    def results(self) -> int:
        """How many results there are."""
        return self.passed + self.failed + self.errors + self.unscored

    @property
    def pass_rate(self) -> float | None:
        """The share that passed. Repeats are averaged first, and an error is not a pass."""
        return self.cases_passed / self.cases if self.cases else None

    @classmethod
    def total(cls, parts: Iterable["Outcomes"]) -> "Outcomes":
        """The outcomes of several groups together."""
        return cls(*map(sum, zip(*(vars(part).values() for part in parts), strict=True)))


@dataclass
class Node:
    """A scenario, or the start that several share.

    Attributes:
        path: The name up to here; empty for the root.
        outcomes: For each group, by its values of the `by` columns, all results under this node.
        children: The nodes below, those with the most failures and errors first.
        left_out: How many more children it has than are listed.
    """

    path: str
    outcomes: dict[tuple[Any, ...], Outcomes] = field(default_factory=dict)
    children: list["Node"] = field(default_factory=list)
    left_out: int = 0

    @property
    def name(self) -> str:
        """The last part of the path."""
        return self.path.rpartition(".")[2]


def status_sql(rows: Selection, metrics: Sequence[str] | None = None) -> tuple[Selection, str]:
    """The rows to query, and SQL for how each turned out: passed, failed, error or unscored."""
    measures = _measures(rows, metrics)
    return with_measures(rows, *measures), _status(rows, measures)


def _measures(rows: Selection, metrics: Sequence[str] | None) -> list[Measure]:
    stored = rows.definitions()
    names = [name for name in (stored if metrics is None else metrics) if name in stored]
    return [measure for name in names for measure in measures_of(rows, name)]


def _status(rows: Selection, measures: Sequence[Measure]) -> str:
    return f"""case
        when {failed(rows)} then 'error'
        when {_any_of(f"not {m.passed}" for m in measures)} then 'failed'
        when {_any_of(m.error for m in measures)} then 'error'
        when {_any_of(f"{m.passed}" for m in measures)} then 'passed'
        else 'unscored' end"""


def _judged(rows: Selection, measures: Sequence[Measure]) -> str:
    """SQL for whether a result counts in the pass rate, as it does in that of some metric.

    A failed call does not if it lies outside the sample that was scored: set against only a
    sample of the answers, all the failures would sink the rate.
    """
    columns = rows.store.catalog()[rows.stored_table]
    return _any_of(
        f"{m.passed} is not null or {m.error}"
        for m in measures
        if m.scale.kind == "pass_fail" or "passed" not in columns[m.name].absent
    )


def _any_of(tests: Iterable[str]) -> str:
    return " or ".join(tests) or "false"


def scenario_tree(
    rows: Selection,
    by: Sequence[str] = ("execution",),
    *,
    metrics: Sequence[str] | None = None,
    limit: int = 1000,
) -> Node:
    """The root of the results' tree.

    Args:
        rows: Results.
        by: The columns whose groups are counted apart.
        metrics: The metrics that decide whether a result passed; by default all.
        limit: The most nodes. Upper levels are kept first, then the nodes that fail most. What is
            left out still counts in the nodes above it.
    """
    keys, measures = key_columns(rows, by), _measures(rows, metrics)
    facts = {
        "name": "coalesce(scenario, '')",
        "setup": "hash(execution, target, model, prompt)",
        "status": _status(rows, measures),
        "counts": _judged(rows, measures),
    }
    groups = "".join(f"{key}, " for key in keys)
    found = (
        with_measures(rows, *measures)
        .with_columns(*by)
        .query(f"""
        with cases as (
            select {groups} name, setup, count_if(status = 'passed') as passed,
                count_if(status = 'failed') as failed, count_if(status = 'error') as errors,
                count_if(status = 'unscored') as unscored, count_if(counts) as judged
            from (select {select_list(keys | facts)} from rows) group by all
        ), branches as (
            select {groups} passed, failed, errors, unscored, judged,
                string_split(name, '.') as parts,
                unnest(range(least(len(parts), {MOST_LEVELS}) + 1)) as depth
            from cases
        ), nodes as materialized (
            select {groups} depth, coalesce(array_to_string(parts[:depth], '.'), '') as path,
                sum(passed)::bigint as passed, sum(failed)::bigint as failed,
                sum(errors)::bigint as errors, sum(unscored)::bigint as unscored,
                count_if(judged > 0)::bigint as cases,
                coalesce(sum(passed / nullif(judged, 0)), 0) as cases_passed
            from branches group by all
        ), kept as (
            select depth, path, sum(failed + errors) as bad,
                count(*) over (partition by depth, regexp_replace(path, '\\.?[^.]*$', '')) as peers
            from nodes group by depth, path order by depth, bad desc, path limit {limit + 1:d}
        )
        select depth, path, peers, {groups} passed, failed, errors, unscored, cases, cases_passed
        from nodes join kept using (depth, path) order by depth, bad desc, path""")
    )

    nodes = {(0, ""): Node("")}
    for depth, path, peers, *rest in zip(*(c.to_pylist() for c in found.columns), strict=True):
        if (depth, path) not in nodes:
            parent = nodes[depth - 1, path.rpartition(".")[0]]
            nodes[depth, path] = Node(path)
            parent.children.append(nodes[depth, path])
            parent.left_out = peers - len(parent.children)
        nodes[depth, path].outcomes[tuple(rest[: len(keys)])] = Outcomes(*rest[len(keys) :])
    return nodes[0, ""]
