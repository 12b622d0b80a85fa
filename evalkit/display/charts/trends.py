"""Each metric from one execution to the next."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from evalkit.core.values import is_missing
from evalkit.display.charts import frames, theme
from evalkit.display.charts.figure import Figure
from evalkit.display.charts.frames import Row, known
from evalkit.display.charts.theme import Panel, arrange
from evalkit.display.formats import Unit

_MAX_TICKS, _LEGEND_ROW = 12, 20


def trend(summary: pd.DataFrame, order: Sequence[Any], over: str = "execution") -> Figure:
    """A line for each variant through the values of `over`, in a panel for each metric.

    A point's `customdata` is its value of `over`, its metric and its variant.

    Args:
        summary: A summary that is grouped by `over`, and by whatever tells the lines apart.
        order: The values of `over`, oldest first.
        over: The column along the horizontal axis.
    """
    title = f"Trend by {over}"
    if summary.empty:
        return theme.empty(title, frames.NO_ROWS)
    by = [name for name in frames.by_columns(summary) if name != over]
    summary, names, cut = frames.first_variants(summary, by)
    strokes = theme.strokes(names)
    legend = dict(zip(names, theme.labels(names, lines=1), strict=True))
    places = {step: index for index, step in enumerate(order)}
    measures = frames.by_measure(summary)
    columns = 1 if len(measures) == 1 else 2
    legend_height, rows_of_panels = _LEGEND_ROW * len(names), math.ceil(len(measures) / columns)
    listed: set[str] = set()
    spacing = min(0.05, 0.4 / len(names)) if summary.duplicated([over, "metric"]).any() else 0

    def place(row: Row) -> int:
        return places[None if is_missing(row[over]) else row[over]]

    def line(name: str, rows: list[Row], unit: Unit) -> dict[str, Any]:
        rows = sorted(rows, key=place)
        # Side by side, so that one variant's interval does not hide another's.
        shift = (names.index(name) - (len(names) - 1) / 2) * spacing
        first = name not in listed
        listed.add(name)
        colour = theme.tint(strokes[name]["line"]["color"], 0.55)
        return strokes[name] | {
            "type": "scatter",
            "mode": "lines+markers",
            "name": legend[name],
            "legendgroup": legend[name],
            "showlegend": first,
            "x": [place(row) + shift for row in rows],
            "y": [known(row["mean"]) for row in rows],
            "error_y": frames.whiskers(rows, "mean", colour) | {"width": 0},
            "customdata": [[row[over], row["metric"], name] for row in rows],
            "hovertext": [
                theme.hover(row[over], name if by else "", *frames.described(row, unit))
                for row in rows
            ],
            "hoverinfo": "text",
        }

    longest = min(18, max(len(str(step)) for step in order))
    slanted = min(len(order), _MAX_TICKS) * (longest + 2) > 100 // columns
    x = _steps_axis(order, slanted)

    def panel(heading: str, rows: list[Row]) -> Panel:
        unit = frames.row_unit(summary, rows[0])
        lines: dict[str, list[Row]] = {}
        for row in rows:
            lines.setdefault(frames.variant_name(row, by), []).append(row)
        traces = [line(name, points, unit) for name, points in lines.items()]
        if len(lines) > 1 and len({row[over] for row in rows}) == len(rows):
            traces.insert(0, _thread(traces))
        y = theme.axis(unit, "mean") | {"nticks": 6, "zeroline": False}
        return Panel(heading, frames.direction(summary, rows[0]), traces, x, y)

    return arrange(
        [panel(heading, rows) for heading, rows in measures.items()],
        title,
        f"Means with 95% intervals, oldest first.{cut}",
        height=max(260 if columns == 1 else 190, legend_height // rows_of_panels),
        columns=columns,
        shared_rows=False,
        footer=100 if slanted else 44,
        showlegend=len(names) > 1,
    )


def _thread(traces: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """A line through every point, for a history in which one variant follows another."""
    points = sorted(point for trace in traces for point in zip(trace["x"], trace["y"], strict=True))
    return {
        "type": "scatter",
        "mode": "lines",
        "x": [x for x, _ in points],
        "y": [y for _, y in points],
        "line": {"color": theme.RULE, "width": 1, "dash": "dot"},
        "hoverinfo": "skip",
        "showlegend": False,
    }


def _steps_axis(order: Sequence[Any], slanted: bool) -> dict[str, Any]:
    stride = math.ceil(len(order) / _MAX_TICKS)
    ticks = list(range(len(order) - 1, -1, -stride))[::-1]
    return {
        "tickvals": ticks,
        "ticktext": theme.labels([order[tick] for tick in ticks], 18, 1),
        "tickangle": 40 if slanted else 0,
        "range": [-0.5, len(order) - 0.5],
        "showgrid": False,
        "showline": True,
        "zeroline": False,
    }
