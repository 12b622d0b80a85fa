"""The History view: each metric over executions, and pass rates by scenario."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from evalkit.analysis.groups import SETUP, Cell, Key, grouped
from evalkit.display.charts.frames import variant_name
from evalkit.display.charts.plots import Plots
from evalkit.display.formats import quantity
from evalkit.display.transcript import clipped
from evalkit.display.views import payload, variants, within
from evalkit.display.views.payload import Payload
from evalkit.display.views.scenarios import Node, Outcomes, scenario_tree
from evalkit.display.views.scope import Scope
from evalkit.store.selection import Selection

_SPANS = (10, 30, 100)
_TREE_COLUMNS, _TREE_NODES, _CHILDREN_SHOWN = 6, 5000, 40
_NO_RESULTS = (
    "No results yet",
    'Run some cases with ws.execution("v1").run(...). Each execution becomes a point in time here.',
)


@dataclass(frozen=True)
class State:
    """What the view shows.

    Attributes:
        metric: One metric, or None for all.
        last: How many executions, counted from the newest.
        within: The target, model and prompt to which the results are narrowed.
        expanded: The paths of the tree's open branches.
    """

    metric: str | None = None
    last: int = _SPANS[1]
    within: Mapping[str, Sequence[Any] | None] = field(default_factory=dict)
    expanded: Sequence[str] = ()


def selection(scope: Scope, state: State) -> Selection:
    """The results of the executions on screen."""
    rows = within.narrowed(scope.results, state.within)
    executions = within.executions_of(scope, rows)
    if len(executions) <= state.last:
        return rows
    return rows.matching({"execution": executions[-state.last :]})


def code(scope: Scope, state: State) -> str:
    """Python for the trend."""
    trend = payload.call("rows.plot.trend", metrics=_metrics(state), over="execution")
    return f"rows = {selection(scope, state).code()}\n{trend}"


def trend(scope: Scope, state: State) -> Payload:
    """The controls, and each metric over the executions."""
    if not (cells := within.cells_of(scope, scope.results)):
        return {"advice": _NO_RESULTS}
    metrics = [*scope.results.definitions(), "cost", "duration_ms"]
    rows = selection(scope, state)
    return {
        "metrics": [{"value": None, "label": "All"}, *payload.options(metrics)],
        "spans": [{"value": span, "label": f"Last {span}"} for span in _SPANS],
        "within": within.drop_downs(cells, SETUP, state.within),
        "figure": payload.chart(Plots(rows).trend(_metrics(state), over="execution")),
        "single": len(within.executions_of(scope, rows)) == 1,
    }


def tree(scope: Scope, state: State) -> Payload | None:
    """The open part of the scenario tree, with a column for each of the newest executions."""
    rows = selection(scope, state)
    if not (executions := within.executions_of(scope, rows)):
        return None
    cells = within.cells_of(scope, rows)
    varying = _varying(cells)
    by, columns = ["execution"], [(name,) for name in executions[-_TREE_COLUMNS:]]
    note = f"Every {' and '.join(varying)} together. " if varying else ""
    if len(executions) == 1 and 1 < len(grouped(cells, varying)) <= _TREE_COLUMNS:
        by, columns, note = varying, sorted(grouped(cells, varying), key=str), ""
    elif len(executions) > _TREE_COLUMNS:
        rows = rows.matching({"execution": executions[-_TREE_COLUMNS:]})
    metrics = [state.metric] if state.metric in rows.definitions() else None
    root = scope.remember(
        ("tree", rows.dump(), by, metrics),
        lambda: scenario_tree(rows, by, metrics=metrics, limit=_TREE_NODES),
    )
    passing = f"Passes on {state.metric}." if metrics else "A result passes if no metric fails."
    return {
        "note": note + passing,
        "columns": [[str(part) for part in key if part is not None] for key in columns],
        "nodes": [_node(root, 0, columns, ()), *_below(root, 0, columns, state.expanded)],
    }


def step(scope: Scope, state: State, execution: str, metric: str, line: str) -> Payload:
    """The state of the Compare view that sets a point against the one before it on its line."""
    cells = within.cells_of(scope, selection(scope, state))
    varying = _varying(cells)
    narrowing = dict(state.within)
    for key in grouped(cells, varying):
        if variant_name(dict(zip(varying, key, strict=True)), varying) == line:
            narrowing |= {name: [value] for name, value in zip(varying, key, strict=True)}
    executions = within.executions_of(scope, within.narrowed(scope.results, narrowing))
    place = max(1, executions.index(execution))
    return asdict(
        variants.State(
            by=["execution"],
            baseline=executions[place - 1],
            candidates=executions[place : place + 1],
            metrics=[] if metric in scope.results.definitions() else [metric],
            within=narrowing,
            metric=metric,
        )
    )


def _metrics(state: State) -> list[str] | None:
    return None if state.metric is None else [state.metric]


def _varying(cells: Sequence[Cell]) -> list[str]:
    return [name for name in SETUP if len(grouped(cells, [name])) > 1]


def _below(
    parent: Node, depth: int, columns: Sequence[Key], expanded: Sequence[str]
) -> Iterator[Payload]:
    for child in parent.children[:_CHILDREN_SHOWN]:
        yield _node(child, depth, columns, expanded)
        if child.path in expanded:
            yield from _below(child, depth + 1, columns, expanded)
    if more := parent.left_out + len(parent.children[_CHILDREN_SHOWN:]):
        name = f"and {more:,} more, which fail no more often"
        yield {"name": name, "kind": "more", "depth": depth, "rates": [{} for _ in columns]}


def _node(node: Node, depth: int, columns: Sequence[Key], expanded: Sequence[str]) -> Payload:
    outcomes = [node.outcomes.get(key, Outcomes()) for key in columns]
    is_root = not node.path and bool(node.children)
    return {
        "name": "All scenarios" if is_root else clipped(node.name, 200) or "(unnamed)",
        "path": node.path,
        "kind": "root" if is_root else "branch" if node.children or node.left_out else "case",
        "depth": depth,
        "expanded": node.path in expanded,
        "rates": [
            {
                "text": quantity(one.pass_rate, "percent"),
                "share": one.pass_rate,
                "hint": f"{one.passed:,} passed, {one.failed:,} failed, {one.errors:,} errors",
            }
            for one in outcomes
        ],
    }


ACTIONS = (trend, tree, step)
