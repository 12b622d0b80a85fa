"""Each metric from one execution to the next."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import pandas as pd

from evalkit.analysis.columns import key_text
from evalkit.analysis.drift import MetricShift
from evalkit.core.values import Row, is_missing
from evalkit.display.charts import frames, theme
from evalkit.display.charts.drift import mark
from evalkit.display.charts.figure import Figure
from evalkit.display.charts.frames import known
from evalkit.display.charts.theme import Panel, arrange
from evalkit.display.formats import Unit
from evalkit.display.topics import heading_of

_MAX_TICKS, _TICK_LETTERS, _LEGEND_PIXELS = 12, 18, 250


def trend(
    summary: pd.DataFrame,
    order: Sequence[Any],
    over: str = "execution",
    width: int = theme.PAGE,
    shifts: Sequence[MetricShift] = (),
) -> Figure:
    """A line for each variant through the values of `over`, in a panel for each metric.

    A point's `customdata` is its value of `over`, its metric and its variant.

    Args:
        summary: A summary that is grouped by `over`, and by whatever tells the lines apart.
        order: The values of `over`, oldest first.
        over: The column along the horizontal axis.
        width: The pixels to lay it out for.
        shifts: The changes to mark, if `over` is a period.
    """
    title = f"Trend by {over}"
    if summary.empty:
        return theme.empty(title, frames.NO_ROWS)
    variant = [name for name in frames.by_columns(summary) if name != over]
    by = [name for name in variant if not _is_label_of_step(summary, name, over)]
    summary, names, cut = frames.first_variants(summary, by)
    strokes, legend = theme.strokes(frames.variant_parts(frames.records(summary), by))
    places = {step: index for index, step in enumerate(order)}
    measures = frames.by_measure(summary)
    columns = 1 if len(measures) == 1 or width < theme.PAGE or len(names) > 6 else 2
    listed: set[str] = set()
    spacing = min(0.05, 0.4 / len(names)) if summary.duplicated([over, "metric"]).any() else 0

    def is_first(name: str) -> bool:
        """Whether a legend's entry is still to be made, as panels share one legend."""
        first = name not in listed
        listed.add(name)
        return first

    def place(row: Row) -> int:
        return places[None if is_missing(row[over]) else row[over]]

    def line(name: str, rows: list[Row], unit: Unit) -> dict[str, Any]:
        rows = sorted(rows, key=place)
        # Side by side, so that one variant's interval does not hide another's.
        shift = (names.index(name) - (len(names) - 1) / 2) * spacing
        colour = theme.tint(strokes[name]["line"]["color"], 0.55)
        return strokes[name] | {
            "type": "scatter",
            "mode": "lines+markers",
            "showlegend": strokes[name]["showlegend"] and is_first(name),
            "x": [place(row) + shift for row in rows],
            "y": [known(row["mean"]) for row in rows],
            "error_y": frames.whiskers(rows, "mean", colour) | {"width": 0},
            "customdata": [
                [row[over], row["metric"], frames.variant_name(row, variant)] for row in rows
            ],
            "hovertext": [
                theme.hover(
                    key_text(row[over]),
                    frames.variant_name(row, variant) if variant else "",
                    *frames.described(row, unit),
                )
                for row in rows
            ],
            "hoverinfo": "text",
        }

    beside = _LEGEND_PIXELS if len(names) > 1 and width >= theme.PAGE else 0
    x, footer = _steps_axis(order, (width - beside) // columns)

    def panel(heading: str, rows: list[Row]) -> Panel:
        unit = frames.row_unit(summary, rows[0])
        lines: dict[str, list[Row]] = {}
        for row in rows:
            lines.setdefault(frames.variant_name(row, by), []).append(row)
        traces = [line(name, points, unit) for name, points in lines.items()]
        errors = [row["errors"] for own in lines.values() for row in sorted(own, key=place)]
        xs, ys = ([value for trace in traces for value in trace[axis]] for axis in "xy")
        rings = theme.rings(list(zip(xs, ys, errors, strict=True)))
        groups = [trace["legendgroup"] if legend else "" for trace in traces]
        alike = (
            [t for t, g in zip(traces, groups, strict=True) if g == one] for one in set(groups)
        )
        traces = [*(thread for own in alike for thread in _thread(own)), *traces]
        traces += [ring | {"showlegend": is_first("\0errors")} for ring in rings]
        traces += legend * is_first("\0legend")
        y = theme.axis(unit, "mean") | {"nticks": 6, "zeroline": False}
        return Panel(heading, frames.direction(summary, rows[0]), traces, x, y)

    if summary["errors"].any():
        cut += " A ring marks errors, which count as failures of a pass/fail metric."
    if changes := _where_cases_changed(summary, by, place):
        steps = ", ".join(
            theme.labels([key_text(order[at]) for at in changes[:3]], _TICK_LETTERS, wrap=False)
        )
        cut += f" The cases changed at a dashed line ({steps}{', …' * (len(changes) > 3)})."
    marked = [
        [
            (_period_of(shift, order), shift)
            for shift in shifts
            if heading_of(shift.stream.measure) == h
        ]
        for h in list(measures)[: theme.MAX_PANELS]
    ]
    if any(marked):
        cut += " An orange line marks where drift() finds a change in all the rows together."
    figure = arrange(
        [panel(heading, rows) for heading, rows in measures.items()],
        title,
        f"Means with 95% intervals, oldest first.{cut}",
        height=260 if columns == 1 and width >= theme.PAGE else 190,
        width=width,
        columns=columns,
        shared_rows=False,
        footer=footer,
        showlegend=len(names) > 1,
    )
    axes = {(trace.xaxis or "x", trace.yaxis or "y") for trace in figure.data}
    dashed = {
        "type": "line",
        "y0": 0,
        "y1": 1,
        "line": {"color": theme.NEUTRAL, "dash": "dash", "width": 1},
    }
    marks = (
        dashed | {"xref": x, "yref": f"{y} domain", "x0": at - 0.5, "x1": at - 0.5}
        for x, y in sorted(axes)
        for at in changes
    )
    if changes:
        figure.update_layout(shapes=[*figure.layout.shapes, *marks])
    for index, own in enumerate(marked):
        mark(figure, index, own)
    return figure


def _period_of(shift: MetricShift, order: Sequence[Any]) -> float:
    """Where a change began on the axis. A period reaches half a step to each side of its point."""
    assert shift.started_at is not None
    starts = [start for start in order if start is not None]
    place = max(bisect_right(starts, shift.started_at) - 1, 0)
    length = min((end - start for start, end in pairwise(starts)), default=None)
    within = min((shift.started_at - starts[place]) / length, 1.0) if length else 0.5
    return float(order.index(starts[place]) - 0.5 + within)


def _where_cases_changed(
    summary: pd.DataFrame, by: Sequence[str], place: Callable[[Row], int]
) -> list[int]:
    """The steps at which a line's cases, or the only point's, are not those of the step before."""
    if "case_set" not in summary:
        return []
    lines: dict[str, dict[int, Any]] = {}
    for row in frames.records(summary):
        lines.setdefault(frames.variant_name(row, by), {})[place(row)] = row["case_set"]
    if sum(map(len, lines.values())) == len(set().union(*lines.values())):
        lines = {"": {at: cases for line in lines.values() for at, cases in line.items()}}
    steps = (pair for line in lines.values() for pair in pairwise(sorted(line.items())))
    return sorted({at for (_, before), (at, after) in steps if before != after})


def _is_label_of_step(summary: pd.DataFrame, column: str, over: str) -> bool:
    """Whether a column has a value of its own at each step, as a target named for its build."""
    pairs = summary[[over, column]].drop_duplicates()
    return len(pairs) > 2 and pairs[over].is_unique and pairs[column].is_unique


def _thread(traces: Sequence[theme.PlotTrace]) -> list[theme.PlotTrace]:
    """A line through every point, if these variants follow one another, as after a renaming."""
    points = [point for trace in traces for point in zip(trace["x"], trace["y"], strict=True)]
    if len(traces) == 1 or len({round(x) for x, _ in points}) < len(points):
        return []
    points.sort()
    thread = {
        "type": "scatter",
        "mode": "lines",
        "x": [x for x, _ in points],
        "y": [y for _, y in points],
        "line": {"color": theme.RULE, "width": 1, "dash": "dot"},
        "hoverinfo": "skip",
        "showlegend": False,
    }
    return [thread]


def _steps_axis(order: Sequence[Any], width: int) -> tuple[dict[str, Any], int]:
    """The horizontal axis, whose last step always has a label, and the pixels that it needs."""
    stride = math.ceil(len(order) / min(_MAX_TICKS, width // 40))
    ticks = list(range(len(order) - 1, -1, -stride))[::-1]
    names = theme.labels(list(map(key_text, order)), _TICK_LETTERS, wrap=False)
    longest = theme.LETTER_PIXELS * max(len(theme.visible(names[tick])) for tick in ticks)
    slanted = longest + 20 > 0.8 * width / len(order) * min(stride, 2)
    axis = {
        "tickvals": ticks,
        "ticktext": [names[tick] for tick in ticks],
        # Leaning left, a label cannot run off the right edge, where plotly would hide it.
        "tickangle": -40 if slanted else 0,
        "ticklabeloverflow": "allow",
        "range": [-0.5, len(order) - 0.5],
        "showgrid": False,
        "showline": True,
        "zeroline": False,
    }
    return axis, 44 + round(0.65 * longest) * slanted
