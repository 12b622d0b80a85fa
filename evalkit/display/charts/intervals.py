"""Scores and differences, as bars with their intervals."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from evalkit.core.values import is_missing
from evalkit.display import theme
from evalkit.display.charts import frames
from evalkit.display.charts.frames import Row, known
from evalkit.display.charts.panels import Panel, arrange
from evalkit.display.figure import Figure
from evalkit.display.formats import Unit, interval, quantity, unit_of, units_of

# The share of a panel's width that is kept free for each letter of the figures beside its bars.
_ROOM_PER_LETTER = 0.008


def scores(summary: pd.DataFrame, units: Mapping[str, Unit] | None = None) -> Figure:
    """Each variant's mean and interval, in a panel for each metric.

    A bar's `customdata` is its variant, its metric, and then the values of the `by` columns.
    """
    if summary.empty:
        return theme.empty("Scores", frames.NO_ROWS)
    units = units_of(summary) | dict(units or {})
    by = frames.by_columns(summary)
    summary, names, cut = frames.first_variants(summary, by)
    colours = theme.colours(names)
    measures = frames.by_measure(summary)
    columns = _columns(len(measures), names)

    def panel(heading: str, rows: list[Row]) -> Panel:
        unit = frames.row_unit(rows[0], units)
        for row in rows:
            name = frames.variant_name(row, by)
            row["drawn"] = {
                "name": name,
                "colour": colours[name],
                "text": _with_caveat(quantity(row["mean"], unit), row),
                "hover": theme.hover(name, *frames.described(row, unit)),
                "keys": [name, row["metric"], *(row[column] for column in by)],
            }
        scale = summary.attrs.get("measures", {}).get(rows[0]["metric"], {})
        ends = [0, 1.05] if unit == "percent" else [0, scale.get("high")]
        x = theme.axis(unit, "mean") | _reach(rows, "mean", ends, columns)
        if unit == "percent":
            x["tickvals"] = [0, 0.25, 0.5, 0.75, 1] if columns == 1 else [0, 0.5, 1]
        traces = _bars(rows, "mean", names)
        aside = frames.direction(summary, rows[0])
        return Panel(heading, aside, traces, x, theme.rows_axis(names))

    return arrange(
        [panel(heading, rows) for heading, rows in measures.items()],
        f"Scores by {frames.in_words(by)}" if by else "Scores",
        f"Means with 95% intervals.{cut}",
        height=len(names) * theme.row_height(names),
        columns=columns,
        barmode="overlay",
    )


def differences(
    comparison: pd.DataFrame, units: Mapping[str, Unit] | None = None, baseline: str | None = None
) -> Figure:
    """Each variant's difference from the baseline, coloured and labelled by its verdict.

    A bar's `customdata` is its variant and its metric.
    """
    title = "Difference from " + ("the baseline" if baseline is None else baseline)
    if comparison.empty:
        return theme.empty(
            title, "Nothing was compared. It takes two variants that share a metric."
        )
    comparison, names, cut = frames.first_variants(comparison, ["variant"])
    measures = frames.by_measure(comparison)
    columns = min(2, _columns(len(measures), names))

    def panel(heading: str, rows: list[Row]) -> Panel:
        unit = unit_of(rows[0]["metric"], units_of(comparison) | dict(units or {}))
        for row in rows:
            change = quantity(row["diff"], unit, signed=True)
            # A shift in the share of a label is neither better nor worse.
            row["verdict"] = word = row["verdict"] if row["verdict"] in theme.VERDICTS else ""
            verdict = f"<b>{word}</b>" if word in ("better", "worse") else word
            row["drawn"] = {
                "name": str(row["variant"]),
                "colour": theme.VERDICTS.get(word, theme.NEUTRAL),
                "text": _with_caveat(change, row, verdict),
                "hover": theme.hover(row["variant"], *_compared(row, unit)),
                "keys": [row["variant"], row["metric"]],
            }
        x = theme.axis(unit, "difference", signed=True) | _reach(rows, "diff", [0], columns)
        aside = frames.direction(comparison, rows[0])
        return Panel(heading, aside, _bars(rows, "diff", names), x, theme.rows_axis(names))

    return arrange(
        [panel(heading, rows) for heading, rows in measures.items()],
        title,
        f"Intervals hold together at 95%. One that crosses zero leaves the verdict unclear.{cut}",
        height=len(names) * theme.row_height(names),
        columns=columns,
        barmode="overlay",
    )


def _columns(panels: int, names: Sequence[str]) -> int:
    most = 2 if panels == 4 or max(map(len, names)) > 24 else 3
    return min(panels, most)


def _with_caveat(number: str, row: Row, verdict: str = "") -> str:
    caveat = frames.caveat(row)
    return " ".join(filter(None, [theme.label(number), verdict, caveat and f"({caveat})"]))


def _compared(row: Row, unit: Unit) -> list[str]:
    before, after = (quantity(row[name], unit) for name in ("baseline_mean", "mean"))
    return [
        f"{row['metric']}: {before} → {after} {row['verdict']}",
        f"interval: {interval(row['low'], row['high'], unit, signed=True)}",
        f"n = {row['n']:,}",
        "" if is_missing(row["wins"]) else f"{row['wins']:,} better, {row['losses']:,} worse",
        frames.caveat(row),
    ]


def _bars(rows: Sequence[Row], centre: str, names: Sequence[str]) -> list[dict[str, Any]]:
    places = {name: place for place, name in enumerate(names)}
    bars = [
        {
            "type": "bar",
            "orientation": "h",
            "name": theme.label(drawn["name"]),
            "x": [known(row[centre])],
            "y": [places[drawn["name"]]],
            "width": 0.58,
            "marker": {"color": drawn["colour"], "opacity": 0.55, "line": {"width": 0}},
            "error_x": frames.whiskers([row], centre, drawn["colour"]),
            "customdata": [drawn["keys"]],
            "hovertext": drawn["hover"],
            "hoverinfo": "text",
        }
        for row in rows
        for drawn in [row["drawn"]]
    ]
    # The figures are clickable too, since a bar near zero is too thin to hit.
    figures = {
        "type": "scatter",
        "mode": "text",
        "x": [max(0, *_ends(row, centre), 0) for row in rows],
        "y": [places[row["drawn"]["name"]] for row in rows],
        "text": [f"  {row['drawn']['text']}" for row in rows],
        "textposition": "middle right",
        "customdata": [row["drawn"]["keys"] for row in rows],
        "hovertext": [row["drawn"]["hover"] for row in rows],
        "hoverinfo": "text",
        "cliponaxis": False,
    }
    return [*bars, figures]


def _ends(row: Row, centre: str) -> list[float]:
    return [x for name in (centre, "low", "high") if (x := known(row[name])) is not None]


def _reach(
    rows: Sequence[Row], centre: str, ends: Sequence[float | None], columns: int
) -> dict[str, Any]:
    """A range that holds `ends`, every interval, and the figure to the right of each."""
    values = [x for row in rows for x in _ends(row, centre)] + [x for x in ends if x is not None]
    low, high = min(values), max(values)
    low -= 0.04 * (high - low) if low < 0 else 0
    for row in rows:
        letters = len(row["drawn"]["text"].replace("<b>", "").replace("</b>", "")) + 2
        room = min(0.7, letters * _ROOM_PER_LETTER * columns)
        high = max(high, low + (max(0, *_ends(row, centre), 0) - low) / (1 - room))
    return {
        "range": [low, high if high > low else low + 1],
        "nticks": (8, 5, 3)[columns - 1],
        "tickangle": 0,
    }
