"""Scenarios as a tree, split at the dots in their names, with what passed under each branch."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from evalkit.analysis.columns import key_columns, select_list
from evalkit.analysis.label_weights import evenly_labelled
from evalkit.analysis.measures import Measure, failed, measures_of, with_measures
from evalkit.store.selection import Selection
from evalkit.store.sql import literal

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
        children: The nodes below, those that lost the most first, and then those that fail most.
        left_out: How many more children it has than are listed.
        is_branch: Whether it has any.
    """

    path: str
    outcomes: dict[tuple[Any, ...], Outcomes] = field(default_factory=dict)
    children: list["Node"] = field(default_factory=list)
    left_out: int = 0
    is_branch: bool = False

    @property
    def name(self) -> str:
        """The last part of the path."""
        return self.path.rpartition(".")[2]

    def payload(self, groups: Sequence[tuple[Any, ...]]) -> dict[str, Any]:
        """It and the nodes below as plain data, in which a group goes by its place in `groups`."""
        places = {key: place for place, key in enumerate(groups)}

        def of(node: Node) -> dict[str, Any]:
            counts = [[places[key], *vars(part).values()] for key, part in node.outcomes.items()]
            return vars(node) | {"outcomes": counts, "children": list(map(of, node.children))}

        return of(self)


def group_sql(depth: int) -> str:
    """SQL for the path of a result's scenario, down to some depth."""
    return f"array_to_string(string_split(coalesce(scenario, ''), '.')[:{depth:d}], '.')"


def group_condition(path: str) -> str:
    """SQL for whether a result is of the scenario with this path, or of one below it."""
    return f"starts_with(scenario || '.', {literal(f'{path}.')})"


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
    sample of the answers, all the failures would sink the rate. Nor does one that
    only has a queue's label, since a queue asks more often about failures.
    """
    columns = rows.store.catalog()[rows.stored_table]
    even = evenly_labelled(rows, [m.name for m in measures if m.sampled], asked=False)
    return _any_of(
        f"{m.passed} is not null or {m.error}"
        for m in measures
        if not m.sampled or m.name in even
        if m.scale.kind == "pass_fail" or "passed" not in columns[m.name].absent
    )


def _any_of(tests: Iterable[str]) -> str:
    return " or ".join(tests) or "false"


def scenario_tree(
    rows: Selection,
    by: Sequence[str] = ("execution",),
    *,
    metrics: Sequence[str] | None = None,
    executions: Sequence[str] = (),
    listed: Mapping[str, int] | None = None,
    limit: int = 100_000,
) -> Node:
    """The root of the results' tree.

    Args:
        rows: Results.
        by: The columns whose groups are counted apart.
        metrics: The metrics that decide whether a result passed; by default all.
        executions: Their names, oldest first. A case has lost as much as its pass rate in the last
            that ran it is below its mean in all.
        listed: For the only nodes whose children are wanted, how many of those.
        limit: The most nodes, of which upper levels are kept first. What is left out still counts
            in the nodes above it.
    """
    keys, measures = key_columns(rows, by), _measures(rows, metrics)
    facts = {
        "name": "coalesce(scenario, '')",
        "age": "coalesce(list_position($executions::varchar[], execution), 0)",
        "setup": "hash(execution, target, model, prompt)",
        "status": _status(rows, measures),
        "counts": _judged(rows, measures),
    }
    groups = "".join(f"{key}, " for key in keys)
    wanted = "true" if listed is None else "depth = 0 or parent in (select unnest($open))"
    most = "peers" if listed is None else "coalesce($sizes[list_position($open, parent)], 1)"
    sql = f"""
        with cases as materialized (
            select {groups} name, age, setup, count_if(status = 'passed') as passed,
                count_if(status = 'failed') as failed, count_if(status = 'error') as errors,
                count_if(status = 'unscored') as unscored, count_if(counts) as judged,
                count_if(counts and status = 'passed') / nullif(judged, 0) as share
            from (select {select_list(keys | facts)} from rows) group by all
        ), scenarios as (
            select name, string_split(name, '.') as parts, sum(bad) as bad,
                greatest(avg(rate) - arg_max(rate, age), 0) as lost
            from (
                select name, age, sum(failed + errors) as bad, avg(share) as rate
                from cases group by all
            ) group by name
        ), branches as materialized (
            select name, bad, lost, depth, depth < least(len(parts), {MOST_LEVELS}) as is_branch,
                coalesce(array_to_string(parts[:depth], '.'), '') as path,
                coalesce(array_to_string(parts[:greatest(depth - 1, 0)], '.'), '') as parent
            from (select *, unnest(range(least(len(parts), {MOST_LEVELS}) + 1)) as depth
                from scenarios)
            where {wanted}
        ), kept as (
            select depth, path, parent, bool_or(is_branch) as is_branch,
                round(sum(lost), 6) as loss, sum(bad) as faults,
                count(*) over (partition by depth, parent) as peers
            from branches group by depth, path, parent
            qualify row_number() over (
                partition by depth, parent order by loss desc, faults desc, path) <= {most}
            order by depth, loss desc, faults desc, path limit {limit + 1:d}
        )
        select depth, path, kept.parent, kept.is_branch, peers, {groups}
            sum(passed)::bigint, sum(failed)::bigint, sum(errors)::bigint, sum(unscored)::bigint,
            count_if(judged > 0)::bigint, coalesce(sum(share), 0)
        from kept join branches using (depth, path) join cases using (name)
        group by depth, path, kept.parent, kept.is_branch, peers, {groups} loss, faults
        order by depth, loss desc, faults desc, path"""
    sizes = listed or {}
    params = {"executions": list(executions), "open": list(sizes), "sizes": list(sizes.values())}
    found = with_measures(rows, *measures).with_columns(*by).query(sql, params)

    nodes = {(0, ""): Node("", is_branch=True)}
    for row in zip(*(column.to_pylist() for column in found.columns), strict=True):
        depth, path, above, is_branch, peers, *rest = row
        if (depth, path) not in nodes:
            if not (parent := nodes.get((depth - 1, above))):  # It is inside a closed branch.
                continue
            nodes[depth, path] = Node(path, is_branch=is_branch)
            parent.children.append(nodes[depth, path])
            parent.left_out = peers - len(parent.children)
        nodes[depth, path].outcomes[tuple(rest[: len(keys)])] = Outcomes(*rest[len(keys) :])
    return nodes[0, ""]
