"""Traffic, cost and errors over time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import pandas as pd

from evalkit.analysis.columns import has_cases
from evalkit.analysis.measures import failed
from evalkit.core.errors import InputError
from evalkit.core.values import Row
from evalkit.display.charts import theme
from evalkit.display.charts.figure import Figure
from evalkit.display.charts.frames import caveat, known, named_sql, records
from evalkit.display.formats import Unit, counted, noun_of, quantity
from evalkit.store.selection import Selection

_OTHERS = "all others"
_LENGTHS = {"week": 604_800, "day": 86_400, "hour": 3600, "minute": 60, "second": 1}
_MOST_SERIES, _BUCKETS, _MOST_BUCKETS = 6, 90, 2000
_STEPS = ("1s", "5s", "15s", "1min", "5min", "15min", "1h", "3h", "6h", "1D", "7D", "28D", "364D")


@dataclass(frozen=True)
class Timeline:
    """What happened in each stretch of time.

    Attributes:
        table: `time`, `variant`, `calls`, `errors`, `cost` and `unpriced`, the calls with no cost.
            `variant` is missing on the rows that stand for all the smaller groups.
        step: The length of a stretch.
        undated: The rows that have no time, and are not in the table.
        noun: What a row is called.
    """

    table: pd.DataFrame
    step: timedelta
    undated: int
    noun: str


def timeline_of(
    rows: Selection, by: Sequence[str] = (), every: str | timedelta | None = None
) -> Timeline:
    """Calls, errors and spending over time, for the largest groups and for the rest together."""
    [extent] = rows.query("""select epoch(max(created_at)) - epoch(min(created_at)) as span,
        count(*) - count(created_at) as undated from rows""").to_pylist()
    step = _step(timedelta(seconds=extent["span"] or 0), every)
    facts = {"time": "epoch_us(created_at)", "bad": failed(rows), "spent": "cost"}
    # Weeks start on a Monday, as 5 January 1970 was.
    monday, micros = 4 * 86_400_000_000, step // timedelta(microseconds=1)
    table = rows.with_columns(*by).query(f"""
        with counted as (
            select variant, floor((time - {monday}) / {micros})::bigint as bucket,
                count(*) as calls, count_if(bad) as errors, sum(spent) as cost,
                count_if(spent is null and not bad) as unpriced
            from ({named_sql(rows, by, facts)}) where time is not null group by all
        ), largest as (
            select variant from counted group by variant
            order by sum(calls) desc, variant limit {_MOST_SERIES}
        )
        select make_timestamp(bucket * {micros} + {monday}) as time, largest.variant,
            sum(calls)::bigint as calls, sum(errors)::bigint as errors, sum(cost) as cost,
            sum(unpriced)::bigint as unpriced
        from counted left join largest on counted.variant = largest.variant
        group by all order by largest.variant nulls last, time""")
    noun = "call" if has_cases(rows) else noun_of(rows.stored_table)
    return Timeline(table.to_pandas(), step, extent["undated"], noun)


def _step(span: timedelta, every: str | timedelta | None) -> timedelta:
    if every is None:
        steps = [pd.Timedelta(step).to_pytimedelta() for step in _STEPS]
        return next((step for step in steps if span / step <= _BUCKETS), steps[-1])
    advice = 'every= takes a length of time of a second or more, such as "15min", "1h" or "7D"'
    try:
        step = pd.Timedelta(every)
    except ValueError:
        raise InputError(f"{advice}, not {every!r}.") from None
    if not step >= pd.Timedelta(seconds=1):
        raise InputError(f"{advice}, not {every!r}.")
    if span / step > _MOST_BUCKETS:
        raise InputError(
            f"every={every!r} makes {span / step:,.0f} bars, and the limit is {_MOST_BUCKETS:,}. "
            "Choose a longer step, or filter on created_at."
        )
    return step.to_pytimedelta()


def traffic(timeline: Timeline, width: int = theme.PAGE) -> Figure:
    """The number of calls in each stretch of time, stacked by variant."""
    bars = _stacked(timeline, "calls", lambda row: counted(row["calls"], timeline.noun))
    total = f"{counted(timeline.table['calls'].sum(), timeline.noun)} in all."
    return _over_time(
        timeline, bars, "Traffic", total + _failures(timeline), "number", f"{timeline.noun}s", width
    )


def cost(timeline: Timeline, width: int = theme.PAGE) -> Figure:
    """What was spent in each stretch of time, on failed calls too, stacked by variant."""
    table = timeline.table
    if len(table) and table["cost"].isna().all():
        return theme.empty("Cost", f"None of these {timeline.noun}s has a known cost.")
    bars = _stacked(timeline, "cost", lambda row: quantity(row["cost"], "dollars"))
    total = f"{quantity(table['cost'].sum(), 'dollars')} in all"
    unpriced = table["unpriced"].sum()
    total += (
        f", leaving out {counted(unpriced, timeline.noun)} of unknown cost." if unpriced else "."
    )
    return _over_time(timeline, bars, "Cost", total + _failures(timeline), "dollars", "cost", width)


def errors(timeline: Timeline, width: int = theme.PAGE) -> Figure:
    """The share of each variant's calls that failed in each stretch of time."""

    def words(row: Row) -> str:
        return f"{row['errors']:,} of {counted(row['calls'], timeline.noun)} failed"

    lines = []
    for trace, rows in _series(timeline, words):
        rates = [row["errors"] / row["calls"] for row in rows]
        line = {"color": trace["marker"]["color"], "width": 1.5}
        marker = trace["marker"] | {"size": 5}
        lines.append(trace | {"mode": "lines+markers", "y": rates, "line": line, "marker": marker})
    total = words({name: timeline.table[name].sum() for name in ("errors", "calls")}) + "."
    figure = _over_time(timeline, lines, "Errors", total, "percent", "error rate", width)
    if not timeline.table["errors"].any():
        figure.layout.yaxis.range = [-0.002, 0.05]
    return figure


def _series(timeline: Timeline, words: Callable[[Row], str]) -> list[tuple[Row, list[Row]]]:
    table = timeline.table
    colours = theme.colours(table["variant"].dropna())
    legend = dict(zip(colours, theme.labels(colours), strict=True))
    series = []
    for variant, part in table.groupby("variant", sort=False, dropna=False):
        rows = records(part)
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

    def hatching(rows: Sequence[Row]) -> Row:
        shapes = ["/" * bool(row["errors"]) for row in rows]
        return (
            {"pattern": {"shape": shapes, "fillmode": "overlay", "size": 5}} if any(shapes) else {}
        )

    def with_errors(row: Row) -> str:
        return ", ".join(filter(None, [words(row), caveat(row)]))

    return [
        trace
        | bar
        | {"y": [known(row[column]) for row in rows]}
        | {"marker": trace["marker"] | {"line": {"width": 0}, "opacity": 0.85} | hatching(rows)}
        for trace, rows in _series(timeline, with_errors)
    ]


def _failures(timeline: Timeline) -> str:
    count = timeline.table["errors"].sum()
    return f" {counted(count, 'error')}; hatched bars have some." if count else ""


def _over_time(
    timeline: Timeline,
    traces: Sequence[Any],
    title: str,
    total: str,
    unit: Unit,
    measure: str,
    width: int,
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
        width=width,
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
