"""Reading the tables that `analysis` makes."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from evalkit.core.values import is_missing
from evalkit.display.formats import Unit, counted, interval, quantity, shown, unit_of

Row = dict[Any, Any]
NO_ROWS = "Nothing to draw. Widen the filter, or add a metric with evaluate()."


def by_columns(summary: pd.DataFrame) -> list[str]:
    """The columns that a summary is grouped by."""
    before = summary.columns[: list(summary.columns).index("metric")]
    return [name for name in before if name not in ("label", "evaluator")]


def variant_name(row: Row, by: Sequence[str]) -> str:
    """What a row's group is called."""
    keys = (row[name] for name in by if not is_missing(row[name]))
    name = " / ".join(shown(key) if isinstance(key, bool) else str(key) for key in keys)
    return name or ("(none)" if by else "all")


def by_measure(summary: pd.DataFrame) -> dict[str, list[Row]]:
    """A summary's rows, under the heading of each thing that was measured in one way."""
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in summary.to_dict("records"):
        parts = (row.get(name) for name in ("metric", "label", "evaluator"))
        groups.setdefault(tuple(None if is_missing(x) else x for x in parts), []).append(row)
    judged_twice = {a for a, b, c in groups for x, y, z in groups if (a, b) == (x, y) and c != z}
    return {
        metric
        + ("" if label is None else f": {label}")
        + (f" by {evaluator or 'import'}" if metric in judged_twice else ""): rows
        for (metric, label, evaluator), rows in groups.items()
    }


def direction(summary: pd.DataFrame, row: Row) -> str:
    """A reminder for the metrics on which less is more."""
    measure = summary.attrs.get("measures", {}).get(row["metric"], {})
    usual = unit_of(row["metric"]) not in ("dollars", "ms", "tokens")
    higher = row.get("higher_is_better", measure.get("higher_is_better", usual))
    return "" if higher else "lower is better"


def row_unit(row: Row, units: Mapping[str, Unit]) -> Unit:
    """The unit of a row's mean. That of a label is its share."""
    return unit_of(row["metric"], units) if is_missing(row.get("label")) else "percent"


def described(row: Row, unit: Unit) -> list[str]:
    """A summary row, as the lines of a tooltip."""
    return [
        f"{row['metric']}: {quantity(row['mean'], unit)}",
        f"95% interval: {interval(row['low'], row['high'], unit)}",
        ", ".join(filter(None, [f"n = {row['n']:,}", caveat(row)])),
        f"{row['missing']:,} missing" if row.get("missing") else "",
    ]


def caveat(row: Row) -> str:
    """What a row's number leaves out, which a chart must not hide."""
    errors, not_run = (known(row.get(name)) for name in ("errors", "not_run"))
    parts = [errors and counted(int(errors), "error"), not_run and f"{not_run:,.0f} not run"]
    return ", ".join(part for part in parts if part)


def known(value: Any) -> float | None:
    """A number that can be drawn, or None."""
    return None if is_missing(value) or abs(value) == float("inf") else float(value)


def whiskers(rows: Sequence[Row], centre: str, colour: str) -> dict[str, Any]:
    """Plotly's error bars for rows that have `low` and `high`."""

    def reach(row: Row, end: str) -> float | None:
        middle, far = known(row[centre]), known(row[end])
        return None if middle is None or far is None else abs(far - middle)

    return {
        "array": [reach(row, "high") for row in rows],
        "arrayminus": [reach(row, "low") for row in rows],
        "color": colour,
        "thickness": 2,
        "width": 3,
    }
