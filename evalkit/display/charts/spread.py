"""A distribution for each variant, with its percentiles."""

from collections.abc import Sequence
from typing import Any

from evalkit.display import theme
from evalkit.display.aggregates import Histogram
from evalkit.display.charts.frames import Row, caveat, known
from evalkit.display.figure import Figure
from evalkit.display.formats import Unit, counted, quantity, unit_of

_MARKS = {"p50": "circle", "p95": "diamond", "p99": "line-ns"}
# Where a row's histogram stands and how tall it grows, in rows.
_FLOOR, _TALLEST = 0.36, 0.8


def distribution(histogram: Histogram) -> Figure:
    """A histogram for each variant on one axis, beside a table of its percentiles."""
    title = f"Distribution of {histogram.column}"
    if histogram.groups.empty:
        return theme.empty(title, f"No row has a value for {histogram.column}. Widen the filter.")
    unit = unit_of(histogram.column)
    groups = histogram.groups.to_dict("records")
    names = [group["variant"] for group in groups]
    colours = theme.colours(names)
    shapes = [
        _ridge(place, group, histogram.edges, colours[group["variant"]])
        for place, group in enumerate(groups)
    ]
    marks = [_marks(name, groups, unit, list(map(colours.get, names))) for name in _MARKS]

    x = theme.axis(unit, histogram.column) | {"domain": [0, 0.58], "zeroline": False, "nticks": 7}
    if histogram.logarithmic:
        x |= theme.logarithmic(histogram.edges[0], histogram.edges[-1])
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
    pitch = max(theme.row_height(names), min(64, 360 // len(names)), 150 // len(names))
    return theme.figure(
        [*shapes, *marks, _table(groups, unit)],
        title,
        subtitle,
        height=theme.HEADER + 20 + 60 + pitch * len(names),
        margin={"l": 8, "r": 8, "t": theme.HEADER + 20, "b": 60},
        xaxis=x,
        xaxis2=headings,
        yaxis=theme.rows_axis(names),
    )


def _ridge(place: int, group: Row, edges: Sequence[float], colour: str) -> dict[str, Any]:
    floor, peak = place + _FLOOR, max(*group["counts"], 1)
    # A bin that holds anything stays visible, so that rare outliers do not vanish.
    heights = [count and max(0.02, _TALLEST * count / peak) for count in group["counts"]]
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


def _marks(name: str, groups: Sequence[Row], unit: Unit, colours: Sequence[Any]) -> dict[str, Any]:
    return {
        "type": "scatter",
        "mode": "markers",
        "name": name,
        "x": [known(group[name]) for group in groups],
        "y": [place + _FLOOR for place in range(len(groups))],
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
