"""Each watched metric over time, with a mark where it changed."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from evalkit.analysis.drift import MetricShift, MetricShifts, Stream, moment
from evalkit.display.charts import theme
from evalkit.display.charts.figure import Figure
from evalkit.display.charts.theme import Panel, PlotTrace, arrange
from evalkit.display.formats import counted, quantity
from evalkit.display.topics import heading_of, levels, shift_sentence, unit_of_measure

_MOST_POINTS, _FEWEST_UNITS, _MOST_PANELS, _MOST_WRITTEN = 60, 20, 6, 3


def drift(shifts: MetricShifts) -> Figure:
    """A panel for each stream that moved or, if none did, for each that was watched."""
    if not shifts.streams:
        return theme.empty("Drift", " ".join(shifts.notes) or "Nothing moved.")
    moved = list({id(shift.stream): shift.stream for shift in shifts.found}.values())
    streams = moved or shifts.streams
    own = [[m for m in shifts.found if m.stream is one] for one in streams[:_MOST_PANELS]]
    subtitle = "Points are means of like numbers of rows. Lines are the means between changes."
    if len(streams) > len(own):
        subtitle += f" The first {len(own)} of {len(streams)}."
    figure = arrange(
        list(map(_panel, streams, own)),
        "Drift" if moved else "No drift found",
        subtitle,
        height=240 if len(own) == 1 else 150,
        width=theme.PAGE,
        columns=1,
        shared_rows=False,
        footer=56,
    )
    for panel, found in enumerate(own):
        mark(figure, panel, [(_place(shift.stream, shift.start), shift) for shift in found])
    return figure


def mark(figure: Figure, panel: int, shifts: Sequence[tuple[Any, MetricShift]]) -> None:
    """Draw a line across one of a figure's panels where each change began, with its size."""
    number = panel + 1 if panel else ""
    axes = {"xref": f"x{number}", "yref": f"y{number} domain"}
    look = {"color": theme.BAD, "dash": "dash", "width": 1.5}
    for x, shift in shifts:
        figure.add_shape(type="line", x0=x, x1=x, y0=0, y1=1, line=look, **axes)
        figure.add_annotation(
            text=theme.label(" → ".join(levels(shift))) if len(shifts) <= _MOST_WRITTEN else "▾",
            hovertext=theme.label(shift_sentence(shift), 60, 4),
            font={"color": theme.BAD, "size": 12},
            x=x,
            y=1,
            yanchor="bottom",
            showarrow=False,
            **axes,
        )


def _place(stream: Stream, unit: int) -> Any:
    """When a unit ended or, for rows without a time, how many rows came before it."""
    return moment(stream.ends[unit]) or int(stream.sizes[:unit].sum())


def _panel(stream: Stream, shifts: Sequence[MetricShift]) -> Panel:
    count, unit = len(stream.sizes), unit_of_measure(stream.measure)
    edges = np.linspace(0, count, max(1, min(_MOST_POINTS, count // _FEWEST_UNITS)) + 1)
    parts = list(pairwise(edges.astype(int)))
    points: PlotTrace = {
        "type": "scatter",
        "mode": "markers",
        "x": [_place(stream, (start + end) // 2) for start, end in parts],
        "y": [stream.mean(*part) for part in parts],
        "marker": {"color": theme.tint(theme.GOOD, 0.5), "size": 7},
        "hovertext": [
            theme.hover(
                quantity(stream.mean(start, end), unit),
                counted(int(stream.sizes[start:end].sum()), "row"),
            )
            for start, end in parts
        ],
        "hoverinfo": "text",
    }
    lines = [
        {
            "type": "scatter",
            "mode": "lines",
            "x": [_place(stream, start), _place(stream, min(end, count - 1))],
            "y": [stream.mean(start, end)] * 2,
            "line": {"color": theme.GOOD, "width": 2},
            "hoverinfo": "skip",
        }
        for start, end in pairwise([0, *(shift.start for shift in shifts), count])
    ]
    x = {"showgrid": False, "showline": True, "zeroline": False}
    y = theme.axis(unit, "mean") | {"nticks": 6, "zeroline": False}
    return Panel(heading_of(stream.measure), "", [points, *lines], x, y)
