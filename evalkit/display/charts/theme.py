"""One look for every chart: colours, labels, axes, and the frame around one or several panels."""

import html
import math
import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from evalkit.display.charts.figure import Figure
from evalkit.display.formats import Unit, shorten

# Okabe and Ito's palette for colour-blind readers, less its black and yellow, each of which
# vanishes on one of the two backgrounds. The blue is a little lighter, for dark pages.
PALETTE = ("#147BC0", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00")
DASHES = ("solid", "dash", "dot", "dashdot", "longdash")
SYMBOLS = ("circle", "diamond", "square", "triangle-up", "cross")
GOOD, BAD, NEUTRAL = PALETTE[0], PALETTE[5], "#8a9099"
VERDICTS = {"better": GOOD, "worse": BAD, "unclear": NEUTRAL}

# A figure cannot know what page it will land on. So it has no background, and its text is the
# grey that has the same contrast, above 4 to 1, against white and against near black.
INK = "#757b86"
GRID, RULE, CLEAR = "rgba(128,134,144,0.18)", "rgba(128,134,144,0.6)", "rgba(0,0,0,0)"
FONT = '-apple-system, BlinkMacSystemFont, "Segoe UI", Helvetica, Arial, sans-serif'
HEADER, LABEL_LETTERS = 60, 36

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
_WORD = re.compile(r"[^\W_]+[\W_]*|[\W_]+")
_LONGEST_NAME = 2000
_assigned: dict[str, str] = {}


def colours(names: Iterable[str]) -> dict[str, str]:
    """A colour for each variant, which it keeps in every chart that this process draws.

    A new name gets the colour that is rarest beside it, and then rarest overall. The last two,
    which are the most like others, wait for a chart that needs them.
    """
    wanted = sorted(set(names))
    beside = Counter(_assigned[name] for name in wanted if name in _assigned)
    overall = Counter(_assigned.values())
    for name in wanted:
        if name not in _assigned:
            chosen = min(PALETTE, key=lambda c: (beside[c], c in PALETTE[-2:], overall[c]))
            _assigned[name] = chosen
            beside[chosen] += 1
            overall[chosen] += 1
    return {name: _assigned[name] for name in wanted}


def strokes(names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """The `line` and `marker` of each variant. Those that share a colour differ in shape."""
    seen: Counter[str] = Counter()
    styles = {}
    for name, colour in colours(names).items():
        turn = seen[colour] % len(DASHES)
        seen[colour] += 1
        styles[name] = {
            "line": {"color": colour, "width": 2, "dash": DASHES[turn]},
            "marker": {"color": colour, "size": 7, "symbol": SYMBOLS[turn]},
        }
    return styles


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


def labels(names: Iterable[object], width: int = LABEL_LETTERS, lines: int = 2) -> list[str]:
    """A label for each name, no two alike. If any is too long, what all share is cut first."""
    wholes = [shorten(str(name), _LONGEST_NAME) for name in names]
    if len(wholes) > 1 and max(map(len, wholes)) > width * lines:
        shared = set.intersection(*(set(_WORD.findall(whole)) for whole in wholes))
        wholes = [_without(shared, whole) for whole in wholes]
    seen: Counter[str] = Counter()
    texts = []
    for whole in wholes:
        text = label(whole, width, lines)
        seen[text] += 1
        texts.append(text if seen[text] == 1 else f"{text} ({seen[text]})")
    return texts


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


def rows_axis(names: Sequence[object]) -> dict[str, Any]:
    """A vertical axis with the names from top to bottom, at positions 0, 1, 2..."""
    return {
        "tickvals": list(range(len(names))),
        "ticktext": labels(names),
        "range": [len(names) - 0.5, -0.5],
        "showgrid": False,
        "zeroline": False,
        "fixedrange": True,
    }


def row_height(names: Sequence[object]) -> int:
    """The pixels that a row needs for the tallest of these names."""
    tall = any("<br>" in text for text in labels(names))
    return 38 if tall else 32 if len(names) <= 12 else 24


def figure(
    traces: Sequence[Any], title: str, subtitle: str = "", *, height: int = 380, **layout: Any
) -> Figure:
    """A figure in the theme. The title and subtitle are plain text; the rest is plotly's."""
    heading = {
        "text": label(title, 80),
        "subtitle": {"text": label(subtitle, 150)},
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
        "margin": {"l": 80, "r": 16, "t": HEADER + 8, "b": 64},
        "showlegend": False,
    }
    return Figure(data=list(traces), layout=frame | layout)


def empty(title: str, advice: str) -> Figure:
    """What stands in for a chart that has nothing to show, and says what to do about it."""
    note = {"text": label(advice, 70, 3), "showarrow": False, "font": {"size": 13}}
    hidden = {"visible": False}
    centred = note | {"xref": "paper", "yref": "paper", "x": 0.5, "y": 0.5}
    margin = {"l": 8, "r": 8, "t": 40, "b": 16}
    return figure(
        [], title, height=160, margin=margin, xaxis=hidden, yaxis=hidden, annotations=[centred]
    )


def _wrapped(text: str, width: int, lines: int) -> list[str]:
    """Break at spaces if that fits, else at hyphens too, else anywhere."""
    for at_hyphens in (False, True):
        rows = textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=at_hyphens)
        if len(rows) <= lines and all(len(row) <= width for row in rows):
            return rows
    return [text[start : start + width] for start in range(0, len(text), width)]


def _without(shared: set[str], name: str) -> str:
    """A name with each long run of shared words cut down to its last."""
    parts = []
    for is_shared, group in groupby(_WORD.findall(name), shared.__contains__):
        *run, last = group
        parts.append(f"…{last}" if is_shared and len("".join(run)) > 4 else "".join([*run, last]))
    return "".join(parts)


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
    return figure(
        traces,
        title,
        subtitle,
        height=HEADER + inner + footer,
        margin={"l": 8 if shared_rows else 80, "r": 16, "t": HEADER, "b": footer},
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
