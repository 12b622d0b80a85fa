"""Scores, differences and slices: a row for each, with its interval."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from evalkit.core.values import Row, is_missing
from evalkit.display.charts import frames, theme
from evalkit.display.charts.figure import Figure
from evalkit.display.charts.frames import known
from evalkit.display.charts.theme import Panel, arrange
from evalkit.display.formats import Unit, counted, interval, quantity

_LEAST_PANEL, _GUTTER, _MOST_SLICES = 200, 40, 40


@dataclass(frozen=True)
class _Bar:
    row: Row
    centre: str
    name: str
    colour: str
    text: str
    hover: list[str]
    keys: list[Any]
    with_errors: float | None = None

    @property
    def ends(self) -> list[float]:
        """Zero, and how far the bar and its interval reach."""
        values = (known(self.row[name]) for name in (self.centre, "low", "high"))
        return [0, *(value for value in (*values, self.with_errors) if value is not None)]


def scores(summary: pd.DataFrame, width: int = theme.PAGE) -> Figure:
    """Each variant's mean and interval, in a panel for each metric.

    A bar's `customdata` is its variant, its metric, and then the values of the `by` columns.
    """
    if summary.empty:
        return theme.empty("Scores", frames.NO_ROWS)
    by = frames.by_columns(summary)
    summary, names, cut = frames.first_variants(summary, by)
    strokes, _ = theme.strokes(frames.variant_parts(frames.records(summary), by))
    measures = frames.by_measure(summary)
    down = theme.rows_of(names, width)
    columns, room = _fit(len(measures), down, width, most=3)
    crossed = []

    def bar(row: Row, unit: Unit) -> _Bar:
        name, text = frames.variant_name(row, by), _with_caveat(quantity(row["mean"], unit), row)
        keys = [name, row["metric"], *(row[column] for column in by)]
        colour, lines = strokes[name]["line"]["color"], frames.described(row, unit)
        if (rate := frames.with_errors_failing(summary, row)) == known(row["mean"]):
            return _Bar(row, "mean", name, colour, text, lines, keys)
        crossed.append(name)
        lines.append(f"with errors as failures: {quantity(rate, unit)}")
        return _Bar(row, "mean", name, colour, text, lines, keys, rate)

    def panel(heading: str, rows: list[Row]) -> Panel:
        unit = frames.row_unit(summary, rows[0])
        bars = [bar(row, unit) for row in rows]
        top = frames.measure_of(summary, rows[0]).get("high") or 0
        x = theme.axis(unit, "mean") | _reach(bars, room, 1.05 * (1 if unit == "percent" else top))
        if unit == "percent":
            x["tickvals"] = [0, 0.25, 0.5, 0.75, 1] if room > 2 * _LEAST_PANEL else [0, 0.5, 1]
        elif top in range(2, 11) and x["range"][0] >= 0:
            x["tickvals"] = list(range(int(top) + 1))
        aside = frames.direction(summary, rows[0])
        return Panel(heading, aside, _traces(bars, names, down.pitch), x, down.axis)

    panels = [panel(heading, rows) for heading, rows in measures.items()]
    return arrange(
        panels,
        f"Scores by {frames.in_words(by)}" if by else "Scores",
        f"Means with 95% intervals.{' ✕ counts errors as failures.' * bool(crossed)}{cut}",
        height=len(names) * down.pitch,
        width=width,
        columns=columns,
        barmode="overlay",
    )


def differences(comparison: pd.DataFrame, baseline: str | None, width: int = theme.PAGE) -> Figure:
    """Each variant's difference from the baseline, coloured and labelled by its verdict.

    A bar's `customdata` is its variant and its metric.
    """
    title = "Difference from " + ("the baseline" if baseline is None else baseline)
    if comparison.empty:
        return theme.empty(title, "Nothing was compared. It takes two variants with one metric.")
    comparison, names, cut = frames.first_variants(comparison, ["variant"])
    measures = frames.by_measure(comparison)
    if "baseline_errors" in comparison and (errors := comparison["baseline_errors"].max()):
        cut += f" The baseline has {counted(errors, 'error')}."
    down = theme.rows_of(names, width)
    columns, room = _fit(len(measures), down, width, most=2)

    def bar(row: Row, unit: Unit) -> _Bar:
        # A shift in the share of a label has no verdict.
        verdict = "" if is_missing(row["verdict"]) else row["verdict"]
        word = f"<b>{verdict}</b>" if verdict in ("better", "worse") else verdict
        text = _with_caveat(quantity(row["diff"], unit, signed=True), row, word)
        colour, keys = theme.VERDICTS.get(verdict, theme.NEUTRAL), [row["variant"], row["metric"]]
        return _Bar(row, "diff", row["variant"], colour, text, _compared(row, unit), keys)

    def panel(heading: str, rows: list[Row]) -> Panel:
        unit = frames.row_unit(comparison, rows[0])
        bars = [bar(row, unit) for row in rows]
        x = theme.axis(unit, "difference", signed=True) | _reach(bars, room)
        if unit == "percent":
            low, high = x["range"]
            x |= _in_points(low, high, most=x["nticks"] + 2)
        aside = frames.direction(comparison, rows[0])
        return Panel(heading, aside, _traces(bars, names, down.pitch), x, down.axis)

    return arrange(
        [panel(heading, rows) for heading, rows in measures.items()],
        title,
        f"95% intervals for the whole comparison. One that crosses zero is unclear.{cut}",
        height=len(names) * down.pitch,
        width=width,
        columns=columns,
        barmode="overlay",
    )


def _fit(panels: int, down: theme.NameAxis, width: int, *, most: int) -> tuple[int, float]:
    """How many panels go side by side, and about how many pixels wide each is."""
    lines = (line for text in down.axis["ticktext"] for line in text.split("<br>"))
    names = theme.LETTER_PIXELS * max(len(theme.visible(line)) for line in lines)
    room = width - (names if width > theme.PHONE else 0)
    columns = 1 if width < theme.PAGE else min(panels, most, int(room // (_LEAST_PANEL + _GUTTER)))
    return columns, room / columns - _GUTTER


def _with_caveat(number: str, row: Row, verdict: str = "") -> str:
    caveat = frames.caveat(row)
    return " ".join(filter(None, [theme.label(number), verdict, caveat and f"({caveat})"]))


def _compared(row: Row, unit: Unit) -> list[str]:
    before, after = (quantity(row[name], unit) for name in ("baseline_mean", "mean"))
    errors = row.get("baseline_errors")
    return [
        f"{row['metric']}: {before} → {after}",
        f"interval: {interval(row['low'], row['high'], unit, signed=True)}",
        f"n = {row['n']:,}{frames.in_clusters(row)}",
        "" if is_missing(row["wins"]) else f"{row['wins']:,} better, {row['losses']:,} worse",
        frames.caveat(row),
        f"{counted(errors, 'error')} in the baseline" if errors else "",
    ]


def _traces(bars: Sequence[_Bar], names: Sequence[str], pitch: int) -> list[theme.PlotTrace]:
    places = [names.index(bar.name) for bar in bars]
    tooltips = [theme.hover(bar.name, *bar.hover) for bar in bars]
    # A trace each, because plotly gives all the error bars of a trace one colour.
    shapes = [
        {
            "type": "bar",
            "orientation": "h",
            "name": theme.label(bar.name),
            "x": [known(bar.row[bar.centre])],
            "y": [place],
            "width": min(0.58, 18 / pitch),
            "marker": {"color": bar.colour, "opacity": 0.55, "line": {"width": 0}},
            "error_x": frames.whiskers([bar.row], bar.centre, bar.colour),
            "customdata": [bar.keys],
            "hovertext": tooltip,
            "hoverinfo": "text",
        }
        for bar, place, tooltip in zip(bars, places, tooltips, strict=True)
    ]
    # The figures are clickable too, since a bar near zero is too thin to hit.
    figures = {
        "type": "scatter",
        "mode": "text",
        "x": [max(bar.ends) for bar in bars],
        "y": places,
        "text": [f"  {bar.text}" for bar in bars],
        "textposition": "middle right",
        "customdata": [bar.keys for bar in bars],
        "hovertext": tooltips,
        "hoverinfo": "text",
        "cliponaxis": False,
    }
    crosses = {
        "type": "scatter",
        "mode": "markers",
        "name": "with errors as failures",
        "x": [bar.with_errors for bar in bars],
        "y": places,
        "marker": {"symbol": "x", "size": 11, "color": theme.BAD},
        "cliponaxis": False,
        "hoverinfo": "skip",
    }
    return [*shapes, *[crosses] * any(bar.with_errors is not None for bar in bars), figures]


def _in_points(low: float, high: float, most: int) -> dict[str, Any]:
    """Round ticks in percentage points. Plotly would write +10%, which reads as a tenth more."""
    least = 100 * (high - low) / most
    decade = 10.0 ** math.floor(math.log10(least))
    step = next(size * decade for size in (1, 2, 5, 10) if size * decade >= least)
    ticks = [n * step for n in range(math.ceil(100 * low / step), int(100 * high / step) + 1)]
    ticks = [tick for tick in ticks if abs(tick) <= 100]
    return {
        "tickvals": [tick / 100 for tick in ticks],
        "ticktext": [quantity(tick, signed=True) for tick in ticks],
    }


def _reach(bars: Sequence[_Bar], width: float, top: float = 0) -> dict[str, Any]:
    """A range that holds zero, `top`, every interval, and the figure to the right of each."""
    low = min(end for bar in bars for end in bar.ends)
    high = max(top, *(end for bar in bars for end in bar.ends))
    low -= 0.04 * (high - low) if low < 0 else 0
    for bar in bars:
        letters = len(theme.visible(bar.text)) + 2
        share = min(0.75, letters * theme.LETTER_PIXELS / width)
        high = max(high, low + (max(bar.ends) - low) / (1 - share))
    ticks = max(3, round(width / 85))
    return {"range": [low, high if high > low else low + 1], "nticks": ticks, "tickangle": 0}


def slices(table: pd.DataFrame, title: str = "Where it does worse") -> Figure:
    """A row for each slice, in the table's order, with its interval.

    The table has `slice`, `n`, `mean`, `low` and `high` of one `metric`. Where it has `rest`, the
    other cases' mean is drawn too, and the slices are taken to be the ones that a search found.
    """
    if table.empty:
        if not (tested := table.attrs.get("tested")):
            return theme.empty(title, "Nothing to slice by. Give the cases tags or metadata.")
        return theme.empty(title, f"Of {counted(tested, 'slice')}, none does clearly worse.")
    rows, searched = frames.records(table.head(_MOST_SLICES)), "rest" in table
    metric, unit = rows[0]["metric"], frames.row_unit(table, rows[0])
    names = [row["slice"] for row in rows]
    places, down = list(range(len(rows))), theme.rows_of(names, theme.PAGE)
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
        height=theme.HEADER + 8 + 60 + len(rows) * down.pitch,
        margin={"l": 8, "r": 16, "t": theme.HEADER + 8, "b": 60},
        xaxis=theme.axis(unit, metric) | {"domain": [0, 0.7], "nticks": 7},
        xaxis2={"domain": [0.73, 1], "range": [0, 1], "visible": False, "fixedrange": True},
        yaxis=down.axis,
    )
