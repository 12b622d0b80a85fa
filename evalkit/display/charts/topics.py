"""The shares of topics or of failure modes, as bars with their intervals."""

from evalkit.analysis.row_groups import RowGroups
from evalkit.display.charts import frames, theme
from evalkit.display.charts.figure import Figure
from evalkit.display.formats import counted, interval, quantity

_MOST_BARS = 20


def shares(groups: RowGroups, title: str, noun: str, colour: str) -> Figure:
    """A bar for each of the largest groups. `noun` is what one of their rows is called."""
    if not groups.found:
        return theme.empty(title, f"There are no {noun}s to group.")
    rows = frames.records(groups.df().head(_MOST_BARS))
    down, places = theme.rows_of([row["topic"] for row in rows], theme.PAGE), list(range(len(rows)))
    bars = {
        "type": "bar",
        "orientation": "h",
        "x": [row["share"] for row in rows],
        "y": places,
        "width": 0.6,
        "marker": {"color": theme.tint(colour, 0.45)},
        "error_x": frames.whiskers(rows, "share", colour),
        "hovertext": [
            theme.hover(
                row["topic"],
                f"{counted(row['n'], noun)}, {quantity(row['share'], 'percent')}",
                f"95% interval: {interval(row['low'], row['high'], 'percent')}",
                *row["examples"],
            )
            for row in rows
        ],
        "hoverinfo": "text",
    }
    subtitle = f"Shares of {counted(groups.grouped, noun)}, with 95% intervals."
    if len(rows) < len(groups.found):
        subtitle += f" The largest {len(rows)} of {len(groups.found):,}."
    return theme.figure(
        [bars],
        title,
        subtitle,
        height=theme.HEADER + 72 + len(rows) * down.pitch,
        xaxis=theme.axis("percent", "share") | {"rangemode": "tozero"},
        yaxis=down.axis,
    )
