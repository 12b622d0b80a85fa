"""One look for every chart: colours, labels, axes, and the frame around one or several panels."""

import html
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from evalkit.display.charts.figure import Figure
from evalkit.display.formats import Unit, counted, short_names, shorten

PlotTrace = dict[str, Any]

# Okabe and Ito's palette for colour-blind readers, less its black and yellow, each of which
# vanishes on one of the two backgrounds. The blue is a little lighter, for dark pages.
PALETTE = ("#147BC0", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00")
# For a chart of more than six, where any further colour is better than one that is used twice.
_MORE_COLOURS = (
    *("#8E6BD8", "#8A9A1B", "#E0457B", "#17A2B8", "#A8703A", "#5C7CFA", "#4CAF50"),
    *("#C23FC2", "#D62F2F", "#2B7F7F", "#FF7F6B", "#9C5B7B", "#6B7F2B", "#B08FE8"),
)
DASHES = ("solid", "dash", "dot", "dashdot", "longdash", "longdashdot")
SYMBOLS = ("circle", "diamond", "square", "triangle-up", "cross", "star", "triangle-down", "bowtie")
GOOD, BAD, NEUTRAL = PALETTE[0], PALETTE[5], "#8a9099"
VERDICTS = {"better": GOOD, "worse": BAD, "unclear": NEUTRAL}

# A figure cannot know what page it will land on. So it has no background, and its text is the
# grey that has the same contrast, above 4 to 1, against white and against near black.
INK = "#757b86"
GRID, RULE, CLEAR = "rgba(128,134,144,0.18)", "rgba(128,134,144,0.6)", "rgba(0,0,0,0)"
FONT = '-apple-system, BlinkMacSystemFont, "Segoe UI", Helvetica, Arial, sans-serif'
HEADER, LABEL_LETTERS, LETTER_PIXELS = 60, 36, 6.4
# A figure takes the width of its page, but text needs room. So each is laid out for one of these.
WIDTHS = PAGE, HALF_PAGE, PHONE = 900, 600, 320
MAX_PANELS = 12
_HEADING, _GUTTER, _LINE, _LEGEND_LETTERS = 28, 0.06, 16, 44

_AXIS = {
    "gridcolor": GRID,
    "zerolinecolor": RULE,
    "zerolinewidth": 1,
    "linecolor": RULE,
    "automargin": True,
    "ticks": "",
    "ticklabelstandoff": 6,
    "title": {"font": {"size": 12}, "standoff": 8},
}
TEMPLATE = {
    "layout": {
        "paper_bgcolor": CLEAR,
        "plot_bgcolor": CLEAR,
        "colorway": PALETTE,
        "font": {"family": FONT, "size": 13, "color": INK},
        "title": {"font": {"size": 16, "weight": 600}, "subtitle": {"font": {"size": 12}}},
        "xaxis": _AXIS,
        "yaxis": _AXIS,
        "hoverlabel": {
            "bgcolor": "#24292f",
            "bordercolor": "#57606a",
            "font": {"color": "#ffffff", "family": FONT, "size": 12},
            "align": "left",
        },
        "legend": {"tracegroupgap": 0, "font": {"size": 12}},
        "modebar": {"bgcolor": CLEAR, "color": RULE, "activecolor": INK},
    }
}

_UNIT_NAMES = {"dollars": "US dollars", "ms": "ms", "percent": "%", "tokens": "tokens"}
_LONGEST_NAME = 2000
_assigned: dict[str, str] = {}


def colours(names: Iterable[str]) -> dict[str, str]:
    """A colour for each name, which it keeps in later charts unless another there has it too.

    A new name gets the colour that is rarest beside it, and then rarest overall. The palette's
    last two, which are the most like others, wait for a chart that needs them.
    """
    wanted, beside = sorted(set(names)), Counter[str]()
    kept = {_assigned[name]: name for name in reversed(wanted) if name in _assigned}
    beside.update(kept.keys())
    overall = Counter(_assigned.values())
    for name in wanted:
        if name not in kept.values():
            _assigned[name] = chosen = min(
                (*PALETTE, *_MORE_COLOURS),
                key=lambda c: (beside[c], c not in PALETTE, c in PALETTE[-2:], overall[c]),
            )
            beside[chosen] += 1
            overall[chosen] += 1
    return {name: _assigned[name] for name in wanted}


def strokes(variants: Mapping[str, Sequence[str]]) -> tuple[dict[str, PlotTrace], list[PlotTrace]]:
    """Each variant's part of a trace, and the further traces that make up the legend.

    Args:
        variants: For each name, its parts, such as a model and a prompt. Where two parts vary,
            the one with fewer values is shown by shape and the other by colour.
    """
    counts = [len(set(values)) for values in zip(*variants.values(), strict=True)]
    varying = [place for place, count in enumerate(counts) if count > 1]
    shaped = min(reversed(varying), key=counts.__getitem__, default=0)
    crossed = len(varying) > 1 and max(counts) < len(variants) and counts[shaped] <= len(SYMBOLS)
    hues, shapes = {name: name for name in variants}, {}
    if crossed:
        for name, parts in variants.items():
            hues[name] = " / ".join(parts[place] for place in varying if place != shaped)
            shapes[name] = parts[shaped]
    palette, shape_names = colours(hues.values()), sorted(set(shapes.values()))

    def stroke(colour: str, turn: int) -> PlotTrace:
        return {
            "line": {"color": colour, "width": 2, "dash": DASHES[turn % len(DASHES)]},
            "marker": {"color": colour, "size": 7, "symbol": SYMBOLS[turn % len(SYMBOLS)]},
        }

    seen, styles = Counter[str](), {}
    for name, text in zip(variants, labels(variants, _LEGEND_LETTERS), strict=True):
        colour = palette[hues[name]]
        turn = shape_names.index(shapes[name]) if crossed else seen[colour]
        seen[colour] += 1
        legend = {"name": text, "legendgroup": label(hues[name]), "showlegend": not crossed}
        styles[name] = stroke(colour, turn) | legend
    if not crossed:
        return styles, []
    entry = {"type": "scatter", "x": [None], "y": [None], "hoverinfo": "skip"}
    by_colour = [
        entry
        | {"name": text, "legendgroup": label(hue), "mode": "lines"}
        | {"line": {"color": palette[hue], "width": 8}}
        for hue, text in zip(palette, labels(palette, _LEGEND_LETTERS), strict=True)
    ]
    by_shape = [
        entry | stroke(INK, turn) | {"name": text, "mode": "markers"}
        for turn, text in enumerate(labels(shape_names, _LEGEND_LETTERS))
    ]
    return styles, [*by_shape, *by_colour]


def rings(points: Sequence[tuple[Any, Any, int]], side: str = "top center") -> list[PlotTrace]:
    """A trace that rings each point, given with its count of errors, that has any."""
    marked = [point for point in points if point[2] and point[1] is not None]
    if not marked:
        return []
    x, y, errors = zip(*marked, strict=True)
    ring = {
        "type": "scatter",
        # More than a few counts would run into each other, and the tooltips have them too.
        "mode": "markers+text" if len(marked) <= 4 else "markers",
        "name": "has errors",
        "x": x,
        "y": y,
        "marker": {"symbol": "circle-open", "size": 18, "color": BAD, "line": {"width": 2}},
        "text": [counted(count, "error") for count in errors],
        "textposition": side,
        "textfont": {"color": BAD, "size": 12},
        "cliponaxis": False,
        "hoverinfo": "skip",
    }
    return [ring]


def tint(colour: str, opacity: float) -> str:
    """A `#rrggbb` colour that lets the page show through."""
    red, green, blue = bytes.fromhex(colour[1:])
    return f"rgba({red},{green},{blue},{opacity})"


def label(text: object, width: int = 120, lines: int = 1) -> str:
    """Text that plotly shows as typed, on at most so many lines of that width.

    What is cut comes from the middle, since names tend to differ at their ends.
    """
    whole = shorten(str(text), _LONGEST_NAME)
    limit = width * lines
    if len(whole) > limit:
        whole = whole[: limit // 2 - 1] + "…" + whole[-(limit // 2) :]
    # Plotly reads tags, and hands what lies between two dollar signs to MathJax.
    rows = (html.escape(row, quote=False) for row in _wrapped(whole, width, lines))
    return "<br>".join(rows).replace("$", "&#36;")


def visible(markup: str) -> str:
    """The letters that plotly shows of a label."""
    return html.unescape(re.sub("<[^>]*>", "", markup))


def labels(names: Iterable[object], width: int = LABEL_LETTERS, *, wrap: bool = True) -> list[str]:
    """A label for each name, no two alike, on as many lines of that width as it takes."""
    texts = short_names(names, width)
    if not wrap:
        return [label(text, len(text) + 1) for text in texts]
    return [label(text, width, len(text) // width + 2) for text in texts]


def lines_in(texts: Iterable[str]) -> int:
    """How many lines the tallest of some labels has."""
    return 1 + max((text.count("<br>") for text in texts), default=0)


def hover(heading: object, *lines: str) -> str:
    """The text of a tooltip."""
    return "<br>".join([f"<b>{label(heading, 60, 4)}</b>", *(label(x) for x in lines if x)])


def axis(unit: Unit, title: str | None = None, *, signed: bool = False) -> dict[str, Any]:
    """An axis of numbers, whose ticks and title carry the unit."""
    sign = "+" if signed else ""
    formats = {"percent": f"{sign}.2~%", "dollars": f"{sign}$,~r"}
    settings: dict[str, Any] = {"tickformat": formats.get(unit, f"{sign},~r")}
    if signed:
        settings["labelalias"] = {"+0": "0", "+$0": "0"}
    if title is not None:
        name = "percentage points" if signed and unit == "percent" else _UNIT_NAMES.get(unit)
        words = title.removesuffix("_ms") if name else title
        settings["title"] = {"text": label(words, 48) + (f" ({name})" if name else "")}
    return settings


def logarithmic(least: float, most: float) -> dict[str, Any]:
    """What makes an axis logarithmic, with a few round ticks between two positive values."""
    low, high = math.log10(least), math.log10(most)
    decades = range(math.floor(low), math.ceil(high) + 1, math.ceil((high - low) / 6) or 1)
    steps = (1,) if high - low > 3 else (1, 3) if high - low > 1.8 else (1, 2, 5)
    ticks = [float(f"{step}e{decade}") for decade in decades for step in steps]
    return {"type": "log", "tickvals": ticks}


class NameAxis(NamedTuple):
    """A vertical axis with names from top to bottom at 0, 1, 2..., and the pixels of each row."""

    axis: dict[str, Any]
    pitch: int


def rows_of(names: Sequence[object], width: int, notes: Sequence[str] = ()) -> NameAxis:
    """The rows of a chart. On a phone a name stands above its row, with its note, if it has one."""
    texts = labels(names, 48 if width <= PHONE else LABEL_LETTERS)
    places, top = [float(place) for place in range(len(names))], -0.5
    pitch = max(_LINE * lines_in(texts) + 6, 32 if len(names) <= 12 else 24)
    axis: dict[str, Any] = {"showgrid": False, "zeroline": False, "fixedrange": True}
    if width <= PHONE:
        texts = [f"{text}<br>{note}" for text, note in zip(texts, notes, strict=False)] or texts
        pitch = _LINE * lines_in(texts) + 30
        raised = (9 + _LINE / 2 * text.count("<br>") for text in texts)  # Plotly centres the lines.
        places, top = [place - up / pitch for place, up in enumerate(raised)], 14 / pitch - 1
        axis |= {"ticklabelposition": "inside top", "ticklabelstandoff": 0}
        axis |= {"tickfont": {"size": 12, "color": INK}, "ticklabeloverflow": "allow"}
    ends = [len(names) + top, top]
    return NameAxis(axis | {"tickvals": places, "ticktext": texts, "range": ends}, pitch)


def figure(
    traces: Sequence[PlotTrace],
    title: str,
    subtitle: str = "",
    *,
    height: int = 380,
    width: int = PAGE,
    **layout: Any,
) -> Figure:
    """A figure in the theme. The title and subtitle are plain text; the rest is plotly's.

    It grows to hold its legend, which goes below it where `width` leaves no room beside it.
    """
    margin = layout.pop("margin", {"l": 80, "r": 16, "t": HEADER + 8, "b": 64})
    if layout.get("showlegend"):
        listed = [trace["name"] for trace in traces if trace.get("showlegend", True)]
        needed = sum(_LINE * lines_in([name]) + 3 for name in listed) + 12
        if width >= PAGE:
            height = max(height, min(1000, HEADER + 24 + needed + margin["b"]))
        else:
            # Room for a line each. A page that can measure the legend takes back what is spare.
            layout["meta"] = {"legend_pixels": needed}
            below = {"orientation": "h", "xref": "container", "x": 0, "xanchor": "left"}
            below |= {"yref": "container", "y": 0, "yanchor": "bottom", "maxheight": 1}
            layout["legend"] = layout.get("legend", {}) | below
            height, margin = height + needed, margin | {"b": margin["b"] + needed}
    if width <= PHONE:
        margin = margin | {"l": 8}
    heading = {
        "text": label(title),
        "subtitle": {"text": label(subtitle, 150, 2)},
        "xref": "container",
        "x": 0,
        "y": 1 - 26 / height,
        "yanchor": "bottom",
        "pad": {"l": 8},
    }
    frame = {
        "template": TEMPLATE,
        "title": heading,
        "height": height,
        "margin": margin,
        "showlegend": False,
    }
    return Figure(data=list(traces), layout=frame | layout)


def empty(title: str, advice: str) -> Figure:
    """What stands in for a chart that has nothing to show, and says what to do about it."""
    note = {"text": label(advice, 44, 5), "showarrow": False, "font": {"size": 13}}
    hidden = {"visible": False}
    centred = note | {"xref": "paper", "yref": "paper", "x": 0.5, "y": 0.5}
    margin = {"l": 8, "r": 8, "t": 40, "b": 16}
    return figure(
        [], title, height=170, margin=margin, xaxis=hidden, yaxis=hidden, annotations=[centred]
    )


def _wrapped(text: str, width: int, lines: int) -> list[str]:
    """Break at spaces if that fits, else after hyphens and slashes too, else anywhere."""
    for piece in (r"\S+\s*", r"[^-/_\s]*[-/_\s]+|.+"):
        rows = [""]
        for word in re.findall(piece, text):
            if rows[-1] and len(rows[-1] + word.rstrip()) > width:
                rows.append("")
            rows[-1] += word
        rows = [row.rstrip() for row in rows]
        if len(rows) <= lines and all(len(row) <= width for row in rows):
            return rows
    return [text[start : start + width] for start in range(0, len(text), width)]


@dataclass(frozen=True)
class Panel:
    """One small chart, as plotly's dicts."""

    heading: str
    aside: str
    traces: Sequence[PlotTrace]
    x: Mapping[str, Any]
    y: Mapping[str, Any]


def arrange(
    panels: Sequence[Panel],
    title: str,
    subtitle: str,
    *,
    height: int,
    width: int,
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
        width: The pixels that the figure is laid out for.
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
    share = (1 - gutter * (columns - 1)) / columns

    traces: list[dict[str, Any]] = []
    headings = []
    for index, panel in enumerate(panels):
        row, column = divmod(index, columns)
        left = column * (share + gutter)
        top = 1 - (row * pitch + _HEADING) / inner
        number = index + 1 if index else ""
        x, y = f"x{number}", f"y{number}"
        traces += [{**trace, "xaxis": x, "yaxis": y} for trace in panel.traces]
        layout[f"xaxis{number}"] = {**panel.x, "anchor": y, "domain": [left, min(1, left + share)]}
        layout[f"yaxis{number}"] = {
            **panel.y,
            "anchor": x,
            "domain": [max(0, top - height / inner), top],
            "showticklabels": not (shared_rows and column),
        }
        headings.append(_heading(panel, left, top, letters=max(42, width * 84 // PAGE) // columns))
    return figure(
        traces,
        title,
        subtitle,
        height=HEADER + inner + footer,
        margin={"l": 8 if shared_rows else 80, "r": 16, "t": HEADER, "b": footer},
        width=width,
        annotations=headings,
        **layout,
    )


def _heading(panel: Panel, left: float, top: float, letters: int) -> dict[str, Any]:
    aside = f"  {panel.aside}" if len(panel.heading) + len(panel.aside) < letters + 6 else ""
    return {
        "text": f"<b>{label(panel.heading, letters)}</b>{aside}",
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
