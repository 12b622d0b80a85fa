"""Cost against quality, with the variants that nothing beats."""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd

from evalkit.core.values import Row
from evalkit.display.charts import frames, theme
from evalkit.display.charts.figure import Figure
from evalkit.display.charts.frames import known
from evalkit.display.formats import counted, quantity, unit_of

_MOST_NAMED = 8


def frontier(tradeoffs: pd.DataFrame, x: str = "cost", width: int = theme.PAGE) -> Figure:
    """Each variant's quality against its mean `cost` or `duration_ms`.

    A point's `customdata` is its variant and the metric.
    """
    metric, by = tradeoffs.attrs["metric"], tradeoffs.attrs["by"]
    title = f"{metric} against {x}"
    column = tradeoffs.attrs["column"]
    rows = [row | {"metric": metric, "mean": row[column]} for row in frames.records(tradeoffs)]
    drawn = [row for row in rows if None not in (known(row[x]), known(row["mean"]))]
    if not drawn:
        return theme.empty(title, f"No variant has both {metric} and a known {x}.")
    unit = frames.row_unit(tradeoffs, drawn[0])
    names = [frames.variant_name(row, by) for row in drawn]
    strokes, legend = theme.strokes(frames.variant_parts(drawn, by))

    def point(row: Row, name: str) -> dict[str, Any]:
        marker = strokes[name]["marker"]
        spent = (f"{c}: {quantity(row[c], unit_of(c))}" for c in ("cost", "duration_ms"))
        symbol = marker["symbol"] + ("" if row["frontier"] else "-open")
        return strokes[name] | {
            "type": "scatter",
            "mode": "markers",
            "x": [row[x]],
            "y": [row["mean"]],
            "marker": marker
            | {"size": 11, "symbol": symbol, "line": {"width": 2 * (not row["frontier"])}},
            "error_y": frames.whiskers([row], "mean", theme.tint(marker["color"], 0.45)),
            "customdata": [[name, metric]],
            "hovertext": theme.hover(name, *frames.described(row, unit), *spent),
            "hoverinfo": "text",
        }

    lower_is_better = bool(frames.direction(tradeoffs, drawn[0]))
    steps = _staircase(drawn, x, -1 if lower_is_better else 1)
    line = {
        "type": "scatter",
        "mode": "lines",
        "name": "frontier",
        "x": [row[x] for row in steps],
        "y": [row["mean"] for row in steps],
        "line": {"shape": "hv", "color": theme.NEUTRAL, "width": 1.5, "dash": "dot"},
        "hoverinfo": "skip",
    }
    least, most = min(row[x] for row in drawn), max(row[x] for row in drawn)
    across = theme.axis(unit_of(x), f"mean {x}") | {
        "nticks": 7 if width > theme.PHONE else 4,
        "zeroline": False,
    }
    if logarithmic := least > 0 and most > 4 * least:
        across |= theme.logarithmic(least, most)
    elif least == most:
        across["range"] = [-most / 10, 2 * most] if most else [-0.001, 0.01]
    else:  # From zero, or a difference of 1% would span the whole chart.
        across["rangemode"] = "tozero"
    subtitle = "The line joins the best buys. A hollow point loses on quality, cost and speed."
    if tradeoffs.attrs["errors_fail"]:
        subtitle += " Errors count as failures."
    if "left_out" in tradeoffs:
        subtitle += " Only the cases that every variant ran count."
    if "case_set" in tradeoffs:
        subtitle += " The variants ran different cases, and one beats only those that ran the same."
    if unknown := len(rows) - len(drawn):
        subtitle += f" No data for {counted(unknown, 'variant')}."
    for row, text in zip(drawn, theme.labels(names, wrap=False), strict=True):
        row["label"] = text
    named, side = [], "top center"
    if width >= theme.PAGE and not legend:
        # No point is on the line's better and cheaper side. Names go there, and counts opposite.
        named = _names(steps, x, logarithmic, below=lower_is_better)
        side = "top right" if lower_is_better else "bottom right"
    rings = theme.rings([(row[x], row["mean"], row["errors"]) for row in drawn], side)
    return theme.figure(
        [line, *map(point, drawn, names), *rings, *legend],
        title,
        subtitle,
        height=420,
        width=width,
        showlegend=True,
        xaxis=across,
        yaxis=theme.axis(unit, f"{metric}, lower is better" if lower_is_better else metric)
        | {"nticks": 7, "zeroline": False},
        annotations=named,
    )


def _staircase(rows: Sequence[Row], x: str, sign: int) -> list[Row]:
    """Of the unbeaten variants, those that are better than every cheaper one."""
    steps: list[Row] = []
    for row in sorted(rows, key=lambda row: (row[x], -sign * row["mean"])):
        if row["frontier"] and (not steps or sign * row["mean"] > sign * steps[-1]["mean"]):
            steps.append(row)
    return steps


def _names(steps: Sequence[Row], x: str, logarithmic: bool, below: bool) -> list[dict[str, Any]]:
    """The names of the points on the line, but for those that would run into the one above."""
    heights = [row["mean"] for row in steps]
    gap = (max(heights, default=0) - min(heights, default=0)) / _MOST_NAMED
    named: list[Row] = []
    for row in reversed(steps):
        if not named or abs(row["mean"] - named[-1]["mean"]) >= gap:
            named.append(row)
    return [
        {
            "text": row["label"],
            "x": math.log10(row[x]) if logarithmic else row[x],
            "y": row["mean"],
            "xanchor": "right",
            "xshift": -6,
            "yanchor": "top" if below else "bottom",
            "yshift": -2 if below else 2,
            "showarrow": False,
            "font": {"size": 12},
        }
        for row in named
    ]
