"""The History view: each metric over executions, and pass rates by scenario."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from evalkit.analysis.groups import SETUP, Key, grouped
from evalkit.display.charts.frames import variant_name
from evalkit.display.charts.plots import Plots, lines_of
from evalkit.display.executions import counterparts, predecessors
from evalkit.display.formats import short_names
from evalkit.display.views import payload
from evalkit.display.views.payload import Payload
from evalkit.display.views.scenarios import group_condition, scenario_tree
from evalkit.display.views.scope import View, ViewScope, Within, drop_downs, narrowed
from evalkit.store.selection import Selection

_SPANS = (10, 30, 100)
_MOST_VARIANT_COLUMNS, _FIRST_LISTED, _COLUMN_LETTERS = 40, 40, 12
_NO_RESULTS = (
    "No results yet",
    'Run some cases with ws.execution("v1").run(...). Each execution becomes a point in time here.',
)


@dataclass(frozen=True)
class HistoryState:
    """What the view shows.

    Attributes:
        metric: One metric, or None for all.
        last: How many executions, counted from the newest.
        within: The target, model and prompt to which the results are narrowed.
        expanded: The paths of the tree's open branches.
        listed: For those of them that show more children than at first, how many.
    """

    metric: str | None = None
    last: int = _SPANS[1]
    within: Within = field(default_factory=dict)
    expanded: Sequence[str] = ()
    listed: Mapping[str, int] = field(default_factory=dict)


def selection(scope: ViewScope, state: HistoryState) -> Selection:
    """The results of the executions on screen."""
    rows = narrowed(scope.results, state.within)
    executions = scope.executions(rows)
    if len(executions) <= state.last:
        return rows
    return rows.matching({"execution": executions[-state.last :]})


def code(scope: ViewScope, state: HistoryState) -> str:
    """Python for the trend."""
    trend = payload.call("rows.plot.trend", metrics=state.metric, over="execution")
    return f"rows = {scope.code(selection(scope, state))}\n{trend}"


def trend(scope: ViewScope, state: HistoryState) -> Payload:
    """The controls, and each metric over the executions."""
    if not (cells := scope.cells(scope.results)):
        return {"advice": _NO_RESULTS}
    metrics = [*scope.results.definitions(), "cost", "duration_ms"]
    rows, count = selection(scope, state), len(scope.executions(scope.results))
    spans = [{"value": span, "label": f"Last {span}"} for span in _SPANS]
    return {
        "metrics": [{"value": None, "label": "All"}, *payload.options(metrics)],
        "spans": spans + [{"value": count, "label": f"All {count:,}"}] * (count > _SPANS[-1]),
        "within": drop_downs(cells, SETUP, state.within),
        "figure": payload.chart(Plots(rows, scope.width).trend(state.metric, over="execution")),
        "single": len(scope.executions(rows)) == 1,
    }


def tree(scope: ViewScope, state: HistoryState) -> Payload | None:
    """The open part of the scenario tree, with a column for each execution."""
    rows = selection(scope, state)
    if not (executions := scope.executions(rows)):
        return None
    cells = scope.cells(rows)
    varying = [name for name in SETUP if len(grouped(cells, [name])) > 1]
    by: list[str] = ["execution"]
    keys: list[Key] = [(name,) for name in executions]
    each = grouped(cells, ["execution"]).values()
    pooled = [name for name in varying if any(len(grouped(own, [name])) > 1 for own in each)]
    note = f"Every {' and '.join(pooled)} together. " * bool(pooled)
    if len(executions) == 1 and 1 < len(grouped(cells, varying)) <= _MOST_VARIANT_COLUMNS:
        by, keys, note = varying, sorted(grouped(cells, varying), key=str), ""
    metrics = [state.metric] if state.metric in rows.definitions() else None
    listed = {path: int(state.listed.get(path, _FIRST_LISTED)) for path in ("", *state.expanded)}
    root = scope.remember(
        ("tree", rows.dump(), by, metrics, listed),
        lambda: scenario_tree(rows, by, metrics=metrics, executions=executions, listed=listed),
    )
    note += f"Passes on {state.metric}." if metrics else "A result passes if no metric fails."
    names = [variant_name(dict(zip(by, key, strict=True)), by) for key in keys]
    in_time_order = by == ["execution"]
    return {
        "note": note + " ▼ marks a fall," * in_time_order + " ✕ marks errors.",
        "in_time_order": in_time_order,
        "root": root.payload(keys),
        "columns": [
            {"label": name, "short": short, "groups": [place]}
            | {"step": {"execution": name} if in_time_order else {"by": by, "variant": name}}
            for place, (name, short) in enumerate(
                zip(names, short_names(names, _COLUMN_LETTERS), strict=True)
            )
        ],
    }


def step(
    scope: ViewScope,
    state: HistoryState,
    execution: str | None = None,
    metric: str | None = None,
    line: str | None = None,
    group: str = "",
    by: Sequence[str] = (),
    variant: str | None = None,
) -> Payload:
    """Where a click leads: the view, its state, and why, if that is not a comparison.

    Args:
        scope: What is explored.
        state: The History view's state.
        execution: The execution that was clicked, to set against the one before it.
        metric: The metric of the point.
        line: The name of the point's variant.
        group: The scenario or the group of scenarios of a cell of the tree.
        by: In place of `execution`, where the tree's columns are variants: what tells them apart.
        variant: The one that was clicked.
    """
    metric = metric or state.metric
    chosen: Payload = {"group": group, "metric": metric}
    chosen["metrics"] = [] if metric in (None, *scope.results.definitions()) else [metric]
    if execution is None:
        within = {**state.within, "execution": scope.executions(selection(scope, state))}
        return {
            "view": "compare",
            "state": chosen | {"by": by, "within": within, "variant": variant},
        }

    wanted = {name: values[0] for name, values in state.within.items() if values}
    wanted |= _variant_of(scope, state, execution, line)
    columns, key = list(wanted), tuple(wanted.values())
    # Not within the filter: the execution before may have had another name for the same prompt.
    ran = grouped(scope.cells(scope.results), ["execution"])
    for earlier in predecessors(scope.results, execution, scope.executions(scope.results)):
        old = counterparts(ran[earlier,], ran[execution,], columns).get(key)
        if old is not None:
            pairs = zip(columns, old, key, strict=True)
            chosen["within"] = {name: list(dict.fromkeys(both)) for name, *both in pairs}
            sides = {"by": ["execution"], "baseline": earlier, "candidates": [execution]}
            return {"view": "compare", "state": chosen | sides}

    values = {"execution": execution, **wanted}.items()
    filters = [{"field": name, "operator": "is", "values": [value]} for name, value in values]
    return {
        "view": "results",
        "state": {"filters": filters, "sql": group_condition(group) if group else ""},
        "notice": f"Nothing before {execution} ran this, so there is no change to show.",
    }


def _variant_of(
    scope: ViewScope, state: HistoryState, execution: str, line: str | None
) -> dict[str, Any]:
    """The target, model and prompt behind a point of the trend."""
    rows = selection(scope, state)
    by = lines_of(rows) if line else []
    for cell in scope.cells(rows):
        if (
            cell.values["execution"] == execution
            and by
            and variant_name(dict(cell.values), by) == line
        ):
            return {name: cell.values[name] for name in by if name in SETUP}
    return {}


VIEW = View(HistoryState, (trend, tree, step), code, selection)
