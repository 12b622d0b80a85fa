"""Charts of cells: the model by prompt grid, and the confusion matrix."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from evalkit.analysis.classes import ERROR
from evalkit.analysis.measures import OTHER_LABELS
from evalkit.core.values import Row
from evalkit.display.charts import frames, theme
from evalkit.display.charts.figure import Figure
from evalkit.display.charts.frames import known
from evalkit.display.formats import counted, interval, quantity

_MAX_LABELS, _MAX_UNEXPECTED, _MAX_CELLS = 30, 2, 900
# More columns than this leave no room for a cell's figures, which stay in its tooltip.
_MAX_WRITTEN, _MAX_DETAILED = 14, 6
# Each shade is opaque and comes with its own text colour, so cells read the same on any page.
_SHADES = ("#e8f1f8", "#c3ddef", "#94c4e4", "#1f7ab8", "#0a5a91")
_SCALE = [
    [0, _SHADES[0]],
    [0.35, _SHADES[1]],
    [0.7, _SHADES[2]],
    [0.701, _SHADES[3]],
    [1, _SHADES[4]],
]


def grid(
    summary: pd.DataFrame,
    rows: str = "model",
    columns: str = "prompt",
    width: int = theme.PAGE,
) -> Figure:
    """The summary's first metric, with a cell for each pair of `rows` and `columns`.

    Any other column that the summary is grouped by splits the rows. A cell's `customdata` is its
    values of `rows` and `columns`, and the metric.
    """
    if summary.empty:
        return theme.empty(f"{rows} by {columns}", frames.NO_ROWS)
    by = frames.by_columns(summary)
    (heading, records), *others = frames.by_measure(summary).items()
    remark = f" The first {_MAX_CELLS:,} of {len(records):,} cells." * (len(records) > _MAX_CELLS)
    remark += f" Not shown: {len(others)} more of its labels or judges." * bool(others)
    records = records[:_MAX_CELLS]
    unit = frames.row_unit(summary, records[0])
    across = [name for name in by if name in (columns, f"{columns}_version")]
    down = [name for name in by if name not in across]
    # Shades span the intervals, so that a difference within the noise is a faint one.
    ends = [known(row[name]) for row in records for name in ("low", "high")]
    ends += [frames.with_errors_failing(summary, row) for row in records]
    span = [end for end in ends if end is not None] or [0]
    lower_is_better = frames.direction(summary, records[0])
    worst, best = sorted([min(span), max(span)], reverse=bool(lower_is_better))

    def cell(row: Row) -> Row:
        mean = frames.with_errors_failing(summary, row)
        return {
            "shade": 0 if mean is None or best == worst else (mean - worst) / (best - worst),
            "text": quantity(row["mean"], unit),
            "errors": row["errors"],
            "details": [interval(row["low"], row["high"], unit), frames.caveat(row)],
            "hover": theme.hover(frames.variant_name(row, by), *frames.described(row, unit)),
            "keys": [row[rows], row[columns], row["metric"]],
        }

    cells = {
        (frames.variant_name(row, down), frames.variant_name(row, across)): cell(row)
        for row in records
    }
    subtitle = "Means with 95% intervals. Darker is better" + (
        ", which here is lower." if lower_is_better else "."
    )
    if any(row["errors"] for row in records):
        subtitle += " ✕ marks errors, which are shaded as failures."
    return _matrix(
        cells, f"{heading} by {rows} and {columns}", subtitle + remark, rows, columns, width
    )


def confusion(counts: pd.DataFrame, title: str = "Confusion matrix") -> Figure:
    """Counts with the expected labels as rows and the predicted ones as columns.

    A cell's `customdata` is its expected and its predicted label.
    """
    if counts.empty:
        return theme.empty(title, "Nothing to draw. It takes rows with an expected label.")
    totals = counts.sum(axis="columns")
    labels = counts.index[counts.index.isin(totals[totals > 0].nlargest(_MAX_LABELS).index)]
    # A model's stray answers can be many, and would leave no room for the diagonal.
    strays = counts.loc[labels].drop(columns=[*labels, ERROR], errors="ignore").sum()
    strays = strays[strays > 0].sort_values(ascending=False, kind="stable")
    kept = counts.loc[labels, [*labels, *strays.index[:_MAX_UNEXPECTED]]]
    if len(strays) > _MAX_UNEXPECTED:
        kept[OTHER_LABELS] = counts[strays.index[_MAX_UNEXPECTED:]].sum(axis="columns")
    if ERROR in counts:
        kept[ERROR] = counts[ERROR]
    cells, sizes = {}, totals.to_dict()
    for expected, row in kept.to_dict("index").items():
        for predicted, count in row.items():
            share = count / sizes[expected]
            percentage = quantity(share, "percent")
            cells[str(expected), str(predicted)] = {
                "shade": share,
                "text": f"{count:,}",
                "details": [percentage if count else ""],
                "hover": theme.hover(
                    f"{expected} → {predicted}", f"{count:,}, {percentage} of its row"
                ),
                "keys": [expected, predicted],
            }
    subtitle = "Counts, shaded by their share of each row."
    if left_out := counts.sum().sum() - kept.sum().sum():
        subtitle += f" The commonest {_MAX_LABELS} labels, without {counted(left_out, 'result')}."
    return _matrix(cells, title, subtitle, "expected", "predicted")


def _matrix(
    cells: Mapping[tuple[str, str], Row],
    title: str,
    subtitle: str,
    down: str,
    across: str,
    width: int = theme.PAGE,
) -> Figure:
    rows = list(dict.fromkeys(row for row, _ in cells))
    columns = list(dict.fromkeys(column for _, column in cells))
    page = width / theme.PAGE
    slanted = len(columns) > _MAX_DETAILED * page
    detailed = not slanted and len(rows) <= _MAX_WRITTEN

    def table(key: str) -> list[list[Any]]:
        return [[cells.get((row, column), {}).get(key) for column in columns] for row in rows]

    heatmap = {
        "type": "heatmap",
        "z": table("shade"),
        "zmin": 0,
        "zmax": 1,
        "colorscale": _SCALE,
        "showscale": False,
        "xgap": 3,
        "ygap": 3,
        "customdata": table("keys"),
        "hovertext": table("hover"),
        "hoverinfo": "text",
        "hoverongaps": False,
    }
    roomy = len(columns) <= _MAX_WRITTEN * page
    written = {key: cell for key, cell in cells.items() if roomy or cell.get("errors")}
    figures = {
        "type": "scatter",
        "mode": "text",
        "x": [columns.index(column) for _, column in written],
        "y": [rows.index(row) for row, _ in written],
        "text": [_written(cell, detailed) if roomy else "✕" for cell in written.values()],
        "textfont": {
            "color": ["#fff" if cell["shade"] > 0.7 else "#16324a" for cell in written.values()]
        },
        "hoverinfo": "skip",
    }
    letters = max(10, min(26, int(80 * page / len(columns))))
    names = theme.labels(columns, 26, wrap=False) if slanted else theme.labels(columns, letters)
    plain = {"showgrid": False, "zeroline": False, "fixedrange": True}
    x = plain | {
        "tickvals": list(range(len(columns))),
        "ticktext": names,
        "tickangle": -40 if slanted else 0,
        "range": [-0.5, len(columns) - 0.5],
        # A grid of one or two columns keeps cells of a sensible width.
        "domain": [0, min(1, len(columns) / (3 * page))],
        "title": {"text": theme.label(across)},
    }
    sides = theme.labels(rows, 20 if width <= theme.PHONE else theme.LABEL_LETTERS)
    y = plain | {"tickvals": list(range(len(rows))), "ticktext": sides}
    y |= {"range": [len(rows) - 0.5, -0.5], "title": {"text": theme.label(down) * (page > 0.5)}}
    pitch = max(72 if detailed else 26, 16 * theme.lines_in(sides) + 6)
    footer = 56 + (4 * max(map(len, names)) if slanted else 16 * theme.lines_in(names))
    return theme.figure(
        [heatmap, figures],
        title,
        subtitle,
        height=theme.HEADER + 8 + footer + len(rows) * pitch,
        margin={"l": 8, "r": 16, "t": theme.HEADER + 8, "b": footer},
        xaxis=x,
        yaxis=y,
    )


def _written(cell: Row, detailed: bool) -> str:
    text = theme.label(cell["text"]) + " ✕" * bool(cell.get("errors"))
    if not detailed:
        return text
    small = (f'<span style="font-size:11px">{theme.label(x)}</span>' for x in cell["details"] if x)
    return "<br>".join([f'<b style="font-size:15px">{text}</b>', *small])
