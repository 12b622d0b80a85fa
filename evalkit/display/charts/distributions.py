"""A histogram for each variant, counted in DuckDB, with its percentiles."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from evalkit.analysis.label_weights import evenly_labelled
from evalkit.analysis.measures import measure_of
from evalkit.core.errors import InputError
from evalkit.core.values import Row
from evalkit.display.charts import theme
from evalkit.display.charts.figure import Figure
from evalkit.display.charts.frames import caveat, known, named_sql, records
from evalkit.display.formats import Unit, counted, quantity, unit_of
from evalkit.store.selection import Selection

_MOST_ROWS, _BINS = 40, 60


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


def histogram_of(
    rows: Selection, column: str, by: Sequence[str] = (), *, include_errors: bool = False
) -> Histogram:
    """The spread of a numeric column or metric. As in a summary, failed calls are only counted."""
    measure = measure_of(rows, column, include_errors)
    if measure.scale.kind == "label":
        raise InputError(f"{column!r} holds labels, not numbers. plot.scores() shows their shares.")
    evenly_labelled(rows, [column])
    rows = rows.with_columns(*by, *measure.columns)
    source = named_sql(rows, by, {"x": measure.value, "bad": measure.error})
    groups = rows.query(f"""
        select variant, count(x) as n, count_if(bad)::bigint as errors, count(*) over () as groups,
            min(x) as least, min(x) filter (x > 0) as least_positive, max(x) as most,
            coalesce(bool_and(x = floor(x)), true) as whole,
            coalesce(quantile_cont(x, [0.5, 0.95, 0.99]), [null, null, null]) as percentiles
        from ({source}) group by variant having n + errors > 0
        order by n + errors desc, variant limit {_MOST_ROWS}""").to_pandas()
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


_MARKS = {"p50": "circle", "p95": "diamond", "p99": "line-ns"}


def distribution(histogram: Histogram, width: int = theme.PAGE) -> Figure:
    """A histogram for each variant on one axis, beside a table of its percentiles."""
    title = f"Distribution of {histogram.column}"
    if histogram.groups.empty:
        return theme.empty(title, f"No row has a value for {histogram.column}. Widen the filter.")
    unit = unit_of(histogram.column)
    groups = records(histogram.groups)
    names = [group["variant"] for group in groups]
    colours, on_phone = theme.colours(names), width <= theme.PHONE
    down = theme.rows_of(names, width, [_in_brief(group, unit) for group in groups])
    pitch = max(down.pitch, min(64, 360 // len(names)), 150 // len(names))
    # Where a row's histogram stands and how tall it grows, in rows.
    floor, tallest = (10 / pitch, 18 / pitch) if on_phone else (0.36, 0.8)
    shapes = [
        _ridge(place + floor, tallest, group, histogram.edges, colours[group["variant"]])
        for place, group in enumerate(groups)
    ]
    marks = [_marks(name, groups, floor, unit, list(map(colours.get, names))) for name in _MARKS]

    x = theme.axis(unit, histogram.column) | {
        "domain": [0, 1 if on_phone else 0.58],
        "zeroline": False,
    }
    x["nticks"] = 4 if on_phone else 7
    if histogram.logarithmic:
        x |= theme.logarithmic(histogram.edges[0], histogram.edges[-1])
    if on_phone:  # Or plotly would widen the axis to keep the names clear of the data.
        ends = [histogram.edges[0], histogram.edges[-1]]
        x["range"] = list(map(math.log10, ends)) if histogram.logarithmic else ends
    headings = {
        "domain": [0.6, 1],
        "range": [-0.5, 4.5],
        "side": "top",
        "tickvals": list(range(5)),
        "ticktext": ["● p50", "◆ p95", "| p99", "n", "errors"],
        "ticklabelstandoff": 0,
        "tickangle": 0,
        "showgrid": False,
        "zeroline": False,
        "fixedrange": True,
    }
    subtitle = "Each row is scaled to its own peak."
    subtitle += " The axis is logarithmic." if histogram.logarithmic else ""
    subtitle += f" Not shown: {counted(histogram.left_out, 'smaller group')}." * bool(
        histogram.left_out
    )
    return theme.figure(
        [*shapes, *marks, *[_table(groups, unit)] * (not on_phone)],
        title,
        subtitle,
        height=theme.HEADER + 20 + 60 + pitch * len(names),
        margin={"l": 8, "r": 8, "t": theme.HEADER + 20, "b": 60},
        xaxis=x,
        xaxis2=headings,
        yaxis=down.axis,
    )


def _ridge(
    floor: float, tallest: float, group: Row, edges: Sequence[float], colour: str
) -> dict[str, Any]:
    peak = max(*group["counts"], 1)
    # A bin that holds anything stays visible, so that rare outliers do not vanish.
    heights = [count and max(0.02, tallest * count / peak) for count in group["counts"]]
    return {
        "type": "scatter",
        "mode": "lines",
        "name": theme.label(group["variant"]),
        "x": [edge for edge in edges for _ in range(2)],
        "y": [floor, *(floor - height for height in heights for _ in range(2)), floor],
        "fill": "toself",
        "fillcolor": theme.tint(colour, 0.55),
        "line": {"color": colour, "width": 0},
        "hoveron": "fills",
        "text": theme.hover(group["variant"], f"n = {group['n']:,}", caveat(group)),
        "hoverinfo": "text",
    }


def _marks(
    name: str, groups: Sequence[Row], floor: float, unit: Unit, colours: Sequence[Any]
) -> dict[str, Any]:
    return {
        "type": "scatter",
        "mode": "markers",
        "name": name,
        "x": [known(group[name]) for group in groups],
        "y": [place + floor for place in range(len(groups))],
        "marker": {
            "symbol": _MARKS[name],
            "size": 9 if name == "p99" else 7,
            "color": colours,
            "line": {"color": colours, "width": 2},
        },
        "hovertext": [
            theme.hover(g["variant"], f"{name}: {quantity(g[name], unit)}") for g in groups
        ],
        "hoverinfo": "text",
    }


def _in_brief(group: Row, unit: Unit) -> str:
    """A row of the table, for where there is no room for one."""
    parts = [f"{name} {quantity(group[name], unit)}" for name in ("p50", "p95")]
    return theme.label(" · ".join(filter(None, [*parts, f"n = {group['n']:,}", caveat(group)])))


def _table(groups: Sequence[Row], unit: Unit) -> dict[str, Any]:
    def cells(group: Row) -> list[str]:
        errors = f"<b>{group['errors']:,}</b>" if group["errors"] else "0"
        return [*(theme.label(quantity(group[x], unit)) for x in _MARKS), f"{group['n']:,}", errors]

    return {
        "type": "scatter",
        "mode": "text",
        "xaxis": "x2",
        "x": [*range(5)] * len(groups),
        "y": [index // 5 for index in range(5 * len(groups))],
        "text": [text for group in groups for text in cells(group)],
        "textfont": {"size": 12},
        "hoverinfo": "skip",
    }
