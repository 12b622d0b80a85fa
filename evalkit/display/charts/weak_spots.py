"""Slices of the cases, each beside the rest."""

import pandas as pd

from evalkit.display import theme
from evalkit.display.charts import frames
from evalkit.display.charts.frames import Row, known
from evalkit.display.figure import Figure
from evalkit.display.formats import counted, quantity

_MOST_SLICES = 40


def slices(table: pd.DataFrame, title: str = "Where it does worse") -> Figure:
    """A row for each slice, in the table's order, with its interval.

    The table has `slice`, `n`, `mean`, `low` and `high` of one `metric`. Where it has `rest`, the
    other cases' mean is drawn too, and the slices are taken to be the ones that a search found.
    """
    if table.empty:
        if not (tested := table.attrs.get("tested")):
            return theme.empty(title, "Nothing to slice by. Give the cases tags or metadata.")
        return theme.empty(title, f"Of {counted(tested, 'slice')}, none does clearly worse.")
    rows, searched = table.head(_MOST_SLICES).to_dict("records"), "rest" in table
    metric, unit = rows[0]["metric"], frames.row_unit(table, rows[0])
    names = [row["slice"] for row in rows]
    places = list(range(len(rows)))
    colour = theme.BAD if searched else theme.GOOD

    def tooltip(row: Row) -> str:
        rest = f"the rest: {quantity(row['rest'], unit)}" if searched else ""
        return theme.hover(row["slice"], *frames.described(row, unit), rest)

    points = {
        "type": "scatter",
        "mode": "markers",
        "name": "the slice",
        "x": [known(row["mean"]) for row in rows],
        "y": places,
        "marker": {"color": colour, "size": 10},
        "error_x": frames.whiskers(rows, "mean", colour),
        "hovertext": [tooltip(row) for row in rows],
        "hoverinfo": "text",
    }
    rest = {
        "type": "scatter",
        "mode": "markers",
        "name": "the rest",
        "x": [known(row.get("rest")) for row in rows],
        "y": places,
        "marker": {
            "color": theme.NEUTRAL,
            "size": 8,
            "symbol": "circle-open",
            "line": {"width": 2},
        },
        "hoverinfo": "skip",
    }
    figures = {
        "type": "scatter",
        "mode": "text",
        "xaxis": "x2",
        "x": [0] * len(rows),
        "y": places,
        "text": [
            f"<b>{theme.label(quantity(row['mean'], unit))}</b>  n = {row['n']:,}  "
            + frames.caveat(row)
            for row in rows
        ],
        "textposition": "middle right",
        "cliponaxis": False,
        "hoverinfo": "skip",
    }
    subtitle = "Means with 95% intervals, worst first."
    if searched:
        subtitle = "Slices that do clearly worse, with 95% intervals. A ring marks the other cases."
        subtitle += " Any error counts as a failure." * table.attrs.get("errors_fail", False)
    if len(table) > len(rows):
        subtitle += f" The first {len(rows)} of {len(table):,}."
    return theme.figure(
        [*([rest] if searched else []), points, figures],
        title,
        subtitle,
        height=theme.HEADER + 8 + 60 + len(rows) * theme.row_height(names),
        margin={"l": 8, "r": 16, "t": theme.HEADER + 8, "b": 60},
        xaxis=theme.axis(unit, metric) | {"domain": [0, 0.7], "nticks": 7},
        xaxis2={"domain": [0.73, 1], "range": [0, 1], "visible": False, "fixedrange": True},
        yaxis=theme.rows_axis(names),
    )
