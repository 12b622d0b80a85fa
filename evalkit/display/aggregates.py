"""Counts by time and by size, reduced in DuckDB to the few rows that a chart draws."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

import numpy as np
import pandas as pd

from evalkit.analysis.columns import key_columns, select_list
from evalkit.analysis.measures import failed, measure_of
from evalkit.core.errors import InputError
from evalkit.store.selection import Selection
from evalkit.store.views import POSITION

MOST_ROWS = 40
MOST_SERIES = 6
_BINS, _BUCKETS, _MOST_BUCKETS = 60, 90, 2000
_STEPS = ("1s", "5s", "15s", "1min", "5min", "15min", "1h", "3h", "6h", "1D", "7D", "28D", "364D")


@dataclass(frozen=True)
class Timeline:
    """What happened in each stretch of time.

    Attributes:
        table: `time`, `variant`, `calls`, `errors`, `cost` and `unpriced`, the calls with no cost.
            `variant` is missing on the rows that stand for all the smaller groups.
        step: The length of a stretch.
        undated: The rows that have no time, and are not in the table.
    """

    table: pd.DataFrame
    step: timedelta
    undated: int


@dataclass(frozen=True)
class Histogram:
    """How a column's values are spread in each group.

    Attributes:
        column: The column or metric.
        groups: `variant`, `n`, `errors`, `p50`, `p95`, `p99`, and `counts`, one for each bin.
        edges: The bins' boundaries.
        logarithmic: Whether the bins grow by a factor. The first then also holds any zeros.
        left_out: How many smaller groups are not in `groups`.
    """

    column: str
    groups: pd.DataFrame
    edges: Sequence[float]
    logarithmic: bool
    left_out: int


def in_time_order(rows: Selection, column: str = "execution") -> dict[str, datetime]:
    """Each value of a column with the time of its first row: oldest first, else as added."""
    [key] = key_columns(rows, [column]).values()
    time = "coalesce(created_at, stored_at)" if rows.stored_table == "results" else "created_at"
    found = rows.query(f"""select key, min(time)
        from (select {key} as key, {time} as time, {POSITION} as place from rows)
        group by key order by min(time), min(place)""")
    return dict(zip(*(values.to_pylist() for values in found.columns), strict=True))


def timeline(
    rows: Selection, by: Sequence[str] = (), every: str | timedelta | None = None
) -> Timeline:
    """Calls, errors and spending over time, for the largest groups and for the rest together."""
    [extent] = rows.query("""select epoch(max(created_at)) - epoch(min(created_at)) as span,
        count(*) - count(created_at) as undated from rows""").to_pylist()
    step = _step(timedelta(seconds=extent["span"] or 0), every)
    facts = {"time": "epoch_us(created_at)", "bad": failed(rows), "spent": "cost"}
    # Weeks start on a Monday, as 5 January 1970 was.
    monday, micros = 4 * 86_400_000_000, step // timedelta(microseconds=1)
    table = rows.query(f"""
        with counted as (
            select variant, floor((time - {monday}) / {micros})::bigint as bucket,
                count(*) as calls, count_if(bad) as errors, sum(spent) as cost,
                count_if(spent is null and not bad) as unpriced
            from ({_named(rows, by, facts)}) where time is not null group by all
        ), largest as (
            select variant from counted group by variant
            order by sum(calls) desc, variant limit {MOST_SERIES}
        )
        select make_timestamp(bucket * {micros} + {monday}) as time, largest.variant,
            sum(calls)::bigint as calls, sum(errors)::bigint as errors, sum(cost) as cost,
            sum(unpriced)::bigint as unpriced
        from counted left join largest on counted.variant = largest.variant
        group by all order by largest.variant nulls last, time""")
    return Timeline(table.to_pandas(), step, extent["undated"])


def histogram(
    rows: Selection, column: str, by: Sequence[str] = (), *, include_errors: bool = False
) -> Histogram:
    """The spread of a numeric column or metric. As in a summary, failed calls are only counted."""
    measure = measure_of(rows, column, include_errors)
    if measure.scale.kind == "label":
        raise InputError(f"{column!r} holds labels, not numbers. plot.scores() shows their shares.")
    source = _named(rows, by, {"x": measure.value, "bad": measure.error})
    groups = rows.query(f"""
        select variant, count(x) as n, count_if(bad)::bigint as errors, count(*) over () as groups,
            min(x) as least, min(x) filter (x > 0) as least_positive, max(x) as most,
            coalesce(bool_and(x = floor(x)), true) as whole,
            coalesce(quantile_cont(x, [0.5, 0.95, 0.99]), [null, null, null]) as percentiles
        from ({source}) group by variant having n + errors > 0
        order by n + errors desc, variant limit {MOST_ROWS}""").to_pandas()
    if not groups["n"].sum():
        return Histogram(column, groups.iloc[:0], [], False, 0)
    groups[["p50", "p95", "p99"]] = np.stack(groups["percentiles"].tolist())
    edges, logarithmic = _edges(groups)
    bins = len(edges) - 1
    scaled = (
        "ln(greatest(x, $low) / $low) / ln($high / $low)"
        if logarithmic
        else "(x - $low) / ($high - $low)"
    )
    found = rows.query(
        f"""select variant, least(floor({scaled} * {bins}), {bins - 1})::int as bin, count(*) as n
        from ({source}) where x is not null and variant in (select unnest($names)) group by all""",
        {"low": edges[0], "high": edges[-1], "names": groups["variant"].tolist()},
    )
    counts = {name: [0] * bins for name in groups["variant"]}
    for row in found.to_pylist():
        # A row that arrived between the two queries may lie below the first bin.
        counts[row["variant"]][max(0, row["bin"])] += row["n"]
    groups["counts"] = pd.Series(list(counts.values()))
    table = groups.sort_values("variant")[["variant", "n", "errors", "p50", "p95", "p99", "counts"]]
    return Histogram(column, table, edges, logarithmic, groups["groups"][0] - len(groups))


def variant_sql(keys: Sequence[str]) -> str:
    """SQL for the name of a group, from the SQL of its keys."""
    if not keys:
        return "'all'"
    texts = ", ".join(f"{key}::varchar" for key in keys)
    return f"coalesce(nullif(concat_ws(' / ', {texts}), ''), '(none)')"


def _named(rows: Selection, by: Sequence[str], facts: dict[str, str]) -> str:
    keys = key_columns(rows, by)
    return f"""select {variant_sql(list(keys))} as variant, {", ".join(facts)}
        from (select {select_list(keys | facts)} from rows)"""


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


def _edges(groups: pd.DataFrame) -> tuple[list[float], bool]:
    least, most = groups["least"].min(), groups["most"].max()
    if groups["whole"].all() and most - least < _BINS:
        return np.arange(least - 0.5, most + 1).tolist(), False
    if least == most:
        return [least - abs(least) / 20, most + abs(most) / 20], False
    # Few values in many bins show only noise.
    bins = min(_BINS, max(12, round(3 * math.sqrt(groups["n"].max()))))
    typical = groups["p50"].min()
    if least >= 0 and 0 < typical < most / 8:
        start = max(groups["least_positive"].min(), typical / 1000)
        return np.geomspace(start, most, bins + 1).tolist(), True
    if groups["whole"].all():
        # Whole widths, or some bins would hold more possible values than their neighbours.
        width = math.ceil((most - least + 1) / bins)
        return np.arange(least - 0.5, most + width, width).tolist(), False
    return np.linspace(least, most, bins + 1).tolist(), False
