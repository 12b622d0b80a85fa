"""Small multiples: a panel for each metric, each with a scale of its own."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from evalkit.display import theme
from evalkit.display.figure import Figure

MAX_PANELS = 12
_HEADING, _GUTTER = 28, 0.06


@dataclass(frozen=True)
class Panel:
    """One small chart, as plotly's dicts."""

    heading: str
    aside: str
    traces: Sequence[Mapping[str, Any]]
    x: Mapping[str, Any]
    y: Mapping[str, Any]


def arrange(
    panels: Sequence[Panel],
    title: str,
    subtitle: str,
    *,
    height: int,
    columns: int = 3,
    shared_rows: bool = True,
    footer: int = 64,
    **layout: Any,
) -> Figure:
    """Lay panels out in even rows.

    Args:
        panels: The panels, in reading order.
        title: The figure's title.
        subtitle: The line under it.
        height: The pixels that each panel's data needs.
        columns: The most panels side by side.
        shared_rows: Whether all have one vertical axis, so that only the first shows its labels.
        footer: The pixels under each panel, for its axis.
        layout: More of plotly's layout.
    """
    if len(panels) > MAX_PANELS:
        subtitle += f" First {MAX_PANELS} of {len(panels)} metrics; choose with metrics=."
        panels = panels[:MAX_PANELS]
    rows = math.ceil(len(panels) / columns)
    columns = math.ceil(len(panels) / rows)
    pitch = _HEADING + height + footer
    inner = rows * pitch - footer
    gutter = _GUTTER if shared_rows else 2 * _GUTTER
    width = (1 - gutter * (columns - 1)) / columns

    traces: list[dict[str, Any]] = []
    headings = []
    for index, panel in enumerate(panels):
        row, column = divmod(index, columns)
        left = column * (width + gutter)
        top = 1 - (row * pitch + _HEADING) / inner
        number = index + 1 if index else ""
        x, y = f"x{number}", f"y{number}"
        traces += [{**trace, "xaxis": x, "yaxis": y} for trace in panel.traces]
        layout[f"xaxis{number}"] = {**panel.x, "anchor": y, "domain": [left, min(1, left + width)]}
        layout[f"yaxis{number}"] = {
            **panel.y,
            "anchor": x,
            "domain": [max(0, top - height / inner), top],
            "showticklabels": not (shared_rows and column),
        }
        headings.append(_heading(panel, left, top, letters=84 // columns))
    return theme.figure(
        traces,
        title,
        subtitle,
        height=theme.HEADER + inner + footer,
        margin={"l": 8 if shared_rows else 80, "r": 16, "t": theme.HEADER, "b": footer},
        annotations=headings,
        **layout,
    )


def _heading(panel: Panel, left: float, top: float, letters: int) -> dict[str, Any]:
    aside = f"  {panel.aside}" if len(panel.heading) + len(panel.aside) < letters + 6 else ""
    return {
        "text": f"<b>{theme.label(panel.heading, letters)}</b>{aside}",
        "xref": "paper",
        "yref": "paper",
        "x": left,
        "y": top,
        "xanchor": "left",
        "yanchor": "bottom",
        "yshift": 3,
        "borderpad": 0,
        "showarrow": False,
    }
