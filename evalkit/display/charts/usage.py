"""Traffic, cost and errors over time."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from evalkit.display import theme
from evalkit.display.aggregates import Timeline
from evalkit.display.charts.frames import Row, known
from evalkit.display.figure import Figure
from evalkit.display.formats import Unit, counted, quantity

_OTHERS = "all others"
_LENGTHS = {"week": 604_800, "day": 86_400, "hour": 3600, "minute": 60, "second": 1}


def traffic(timeline: Timeline) -> Figure:
    """The number of calls in each stretch of time, stacked by variant."""
    bars = _stacked(timeline, "calls", lambda row: counted(row["calls"], "call"))
    total = f"{counted(timeline.table['calls'].sum(), 'call')} in all."
    return _over_time(timeline, bars, "Traffic", total, "number", "calls")


def cost(timeline: Timeline) -> Figure:
    """What was spent in each stretch of time, on failed calls too, stacked by variant."""
    table = timeline.table
    if len(table) and table["cost"].isna().all():
        return theme.empty("Cost", "None of these calls has a known cost.")
    bars = _stacked(timeline, "cost", lambda row: quantity(row["cost"], "dollars"))
    total = f"{quantity(table['cost'].sum(), 'dollars')} in all"
    unpriced = table["unpriced"].sum()
    total += f", leaving out {counted(unpriced, 'call')} of unknown cost." if unpriced else "."
    return _over_time(timeline, bars, "Cost", total, "dollars", "cost")


def errors(timeline: Timeline) -> Figure:
    """The share of each variant's calls that failed in each stretch of time."""

    def words(row: Row) -> str:
        return f"{row['errors']:,} of {counted(row['calls'], 'call')} failed"

    lines = []
    for trace, rows in _series(timeline, words):
        rates = [row["errors"] / row["calls"] for row in rows]
        line = {"color": trace["marker"]["color"], "width": 1.5}
        marker = trace["marker"] | {"size": 5}
        lines.append(trace | {"mode": "lines+markers", "y": rates, "line": line, "marker": marker})
    total = words(timeline.table[["errors", "calls"]].sum().to_dict()) + "."
    figure = _over_time(timeline, lines, "Errors", total, "percent", "error rate")
    if not timeline.table["errors"].any():
        figure.layout.yaxis.range = [-0.002, 0.05]
    return figure


def _series(timeline: Timeline, words: Callable[[Row], str]) -> list[tuple[Row, list[Row]]]:
    table = timeline.table
    colours = theme.colours(table["variant"].dropna())
    legend = dict(zip(colours, theme.labels(colours, lines=1), strict=True))
    series = []
    for variant, part in table.groupby("variant", sort=False, dropna=False):
        rows = part.to_dict("records")
        name = str(variant) if variant in colours else _OTHERS
        trace = {
            "type": "scatter",
            "name": legend.get(name, _OTHERS),
            "x": [row["time"] + timeline.step / 2 for row in rows],
            "marker": {"color": colours.get(name, theme.NEUTRAL)},
            "hovertext": [theme.hover(name, f"from {row['time']} UTC", words(row)) for row in rows],
            "hoverinfo": "text",
        }
        series.append((trace, rows))
    return series


def _stacked(timeline: Timeline, column: str, words: Callable[[Row], str]) -> list[Row]:
    bar = {"type": "bar", "width": 0.85 * (timeline.step / timedelta(milliseconds=1))}
    return [
        trace
        | bar
        | {"y": [known(row[column]) for row in rows]}
        | {"marker": trace["marker"] | {"line": {"width": 0}, "opacity": 0.85}}
        for trace, rows in _series(timeline, words)
    ]


def _over_time(
    timeline: Timeline, traces: Sequence[Any], title: str, total: str, unit: Unit, measure: str
) -> Figure:
    if timeline.table.empty:
        return theme.empty(title, "No row has a time. Widen the filter, or import created_at.")
    undated = f" Not shown: {counted(timeline.undated, 'row')} with no time." * bool(
        timeline.undated
    )
    times = timeline.table["time"]
    # At least a dozen steps wide, so that a lone bar is not a wall.
    slack = max(timedelta(0), 11 * timeline.step - (times.max() - times.min())) / 2
    span = [times.min() - slack, times.max() + timeline.step + slack]
    return theme.figure(
        traces,
        f"{title} per {_length(timeline.step)}",
        total + undated,
        height=340,
        barmode="stack",
        showlegend=len(traces) > 1,
        legend={"traceorder": "normal"},
        xaxis={"type": "date", "range": span, "showgrid": False, "title": {"text": "time (UTC)"}},
        yaxis=theme.axis(unit, measure) | {"rangemode": "tozero", "nticks": 6},
    )


def _length(step: timedelta) -> str:
    seconds = round(step.total_seconds())
    name = next(name for name, length in _LENGTHS.items() if seconds % length == 0)
    return counted(seconds // _LENGTHS[name], name).removeprefix("1 ")
