"""How the interval of a label queue's mean has narrowed."""

from typing import Any

import pandas as pd

from evalkit.display.charts import theme
from evalkit.display.charts.figure import Figure
from evalkit.display.formats import Unit, counted, interval, quantity


def progress_chart(metric: str, progress: pd.DataFrame, unit: Unit) -> Figure:
    """The mean as a line, and its interval as a band, against the number of labels."""
    title, steps = f"{metric}, as the labels came in", progress.dropna()
    if steps.empty:
        return theme.empty(title, "There is no mean yet. Label some rows of queue.next().")
    count, mean, low, high = (steps[name].tolist() for name in ("labelled", "mean", "low", "high"))
    band: dict[str, Any] = {
        "x": count + count[::-1],
        "y": high + low[::-1],
        "mode": "lines",
        "fill": "toself",
    }
    band |= {"fillcolor": theme.tint(theme.PALETTE[0], 0.18), "line": {"width": 0}}
    hover = [
        theme.hover(counted(n, "label"), f"{quantity(value, unit)} ({interval(a, b, unit)})")
        for n, value, a, b in zip(count, mean, low, high, strict=True)
    ]
    line: dict[str, Any] = {
        "x": count,
        "y": mean,
        "mode": "lines+markers",
        "hovertext": hover,
        "hoverinfo": "text",
    }
    line |= {"line": {"color": theme.PALETTE[0], "width": 2}, "marker": {"size": 5}}
    return theme.figure(
        [{"type": "scatter", "hoverinfo": "skip", **trace} for trace in (band, line)],
        title,
        f"The mean of all rows, with its 95% interval: now {interval(low[-1], high[-1], unit)}.",
        height=320,
        xaxis=theme.axis("number", "labels"),
        yaxis=theme.axis(unit, theme.label(metric)),
    )
