"""The headline figures and the chart above a table of rows."""

from collections.abc import Mapping
from typing import Any

from evalkit.analysis.columns import has_cases
from evalkit.analysis.measures import failed
from evalkit.core.errors import InputError
from evalkit.display import theme
from evalkit.display.explorer import payload
from evalkit.display.explorer.payload import Payload
from evalkit.display.formats import MISSING, counted, quantity
from evalkit.display.plots import Plots
from evalkit.store.selection import Selection

OVER_TIME = ("traffic", "errors", "cost")
_HEIGHT = 170


def chart(rows: Selection, name: str) -> Payload:
    """What a method of `dataset.plot` draws. Dragging across a chart over time filters by time."""
    try:
        drawn = payload.chart(getattr(Plots(rows), name)())
    except InputError as error:  # The table below it is still of use.
        return payload.chart(theme.empty(name.capitalize(), str(error)))
    layout = drawn["layout"]
    if name in OVER_TIME and drawn["data"]:
        layout |= {"height": _HEIGHT, "dragmode": "zoom", "showlegend": True}
        layout["margin"]["b"] = 40
        layout["yaxis"]["fixedrange"] = True
        del layout["xaxis"]["title"]
        drawn["note"] += " Times are UTC; drag across to filter."
    return drawn


def tiles(rows: Selection) -> list[Payload]:
    """The headline figures. Failed calls count in what was spent, but not in the durations."""
    bad = failed(rows)
    counts = "count(distinct scenario)" if has_cases(rows) else "count_if(cached)"
    [totals] = rows.query(f"""select count(*) as rows, {counts} as part, count_if({bad}) as errors,
            quantile_cont(if({bad}, null, duration_ms), [0.5, 0.95]) as durations,
            sum(cost) as cost, count_if(cost is null and not {bad}) as unpriced,
            sum(tokens_in) as tokens_in, sum(tokens_out) as tokens_out,
            count_if(feedback > 0) as up, count(feedback) as rated
        from rows""").to_pylist()
    return _tiles(totals, has_cases(rows)) if totals["rows"] else []


def _tiles(totals: Mapping[str, Any], results: bool) -> list[Payload]:
    count, part, errors, unpriced, up, rated = (
        int(totals[name] or 0) for name in ("rows", "part", "errors", "unpriced", "up", "rated")
    )
    median, p95 = totals["durations"] or (None, None)
    tokens_in, tokens_out = (_compact(totals[name]) for name in ("tokens_in", "tokens_out"))
    figures = [
        ("Results", f"{count:,}", f"on {counted(part, 'case')}")
        if results
        else ("Calls", f"{count:,}", f"{part:,} cached"),
        ("Errors", quantity(errors / count, "percent"), f"{errors:,} failed"),
        ("Median duration", quantity(median, "ms"), f"p95 {quantity(p95, 'ms')}"),
        (
            "Cost",
            quantity(totals["cost"], "dollars"),
            f"{unpriced:,} of unknown cost" if unpriced else "in all",
        ),
        ("Tokens out", tokens_out, f"{tokens_in} in"),
        ("Thumbs up", quantity(up / rated if rated else None, "percent"), f"of {rated:,} rated"),
    ]
    return [{"label": label, "value": value, "note": note} for label, value, note in figures]


def _compact(count: int | None) -> str:
    if count is None:
        return MISSING
    for size, suffix in ((10**9, "B"), (10**6, "M")):
        if count >= size:
            return f"{count / size:,.1f}{suffix}"
    return f"{count:,}"
