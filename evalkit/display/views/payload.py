"""The pieces that replies are made of, cut to a size that is quick to send."""

import html
from collections.abc import Iterable
from typing import Any

from evalkit.analysis.sides import UNNAMED
from evalkit.display.charts import theme
from evalkit.display.charts.figure import CONFIG, Figure

Payload = dict[str, Any]

_MARGIN_ABOVE = 8


def page_within(page: int, total: int, size: int) -> int:
    """The page asked for or, if rows have gone since, the last."""
    return max(0, min(page, (total - 1) // size))


def options(values: Iterable[Any]) -> list[Payload]:
    """Values as the entries of a drop-down."""
    return [{"value": value, "label": UNNAMED if value is None else str(value)} for value in values]


def chart(figure: Figure) -> Payload:
    """A figure for a panel, whose own header shows the title and the subtitle."""
    drawn = figure.to_dict()
    layout = drawn["layout"]
    heading = layout.pop("title")
    spare = theme.HEADER - _MARGIN_ABOVE
    layout["margin"]["t"] -= spare
    layout["height"] -= spare
    return {
        "title": html.unescape(heading["text"]),
        "note": html.unescape(heading["subtitle"]["text"].replace("<br>", " ")),
        "data": drawn["data"],
        "layout": layout,
        "config": CONFIG | {"responsive": False, "showTips": False},
    }


class Code(str):
    """Python, which `call` writes as it is."""

    def __repr__(self) -> str:
        return str(self)


def call(function: str, *arguments: object, **keywords: Any) -> str:
    """Python that calls a function. Keywords that are None, False or empty are left out."""
    given = {name: value for name, value in keywords.items() if value}
    parts = [*map(repr, arguments), *(f"{name}={value!r}" for name, value in given.items())]
    return f"{function}({', '.join(parts)})"
