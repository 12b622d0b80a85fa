"""The pieces that replies are made of, cut to a size that is quick to send."""

import html
from collections.abc import Iterable, Sequence
from typing import Any

from evalkit.analysis.sides import UNNAMED
from evalkit.display.charts import theme
from evalkit.display.charts.figure import CONFIG, Figure
from evalkit.display.scores import Score
from evalkit.display.transcript import Turn, abridged, turn_records

Payload = dict[str, Any]

_MARGIN_ABOVE, _LEAST_TURN_LETTERS = 8, 300


def turns(conversation: Sequence[Turn], budget: int) -> list[Payload]:
    """A conversation in about `budget` characters."""
    kept = abridged(conversation, budget // _LEAST_TURN_LETTERS)
    texts = [turn.text for turn in kept]
    texts += [call.arguments for turn in kept for call in turn.tool_calls]
    return turn_records(kept, _fair_share(list(map(len, texts)), budget))


def _fair_share(lengths: list[int], budget: int) -> int:
    """The length to which the longest texts must be cut for all to fit."""
    for place, length in enumerate(sorted(lengths)):
        if length > (share := budget // (len(lengths) - place)):
            return share
        budget -= length
    return max(lengths, default=0)


def page_within(page: int, total: int, size: int) -> int:
    """The page asked for or, if rows have gone since, the last."""
    return max(0, min(page, (total - 1) // size))


def options(values: Iterable[Any]) -> list[Payload]:
    """Values as the entries of a drop-down."""
    return [{"value": value, "label": UNNAMED if value is None else str(value)} for value in values]


def pill(score: Score) -> Payload:
    """A score as text and a tone."""
    tones = {True: "good", False: "bad", None: None}
    return {"text": score.text, "tone": "bad" if score.error else tones[score.passed]}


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
        "note": html.unescape(heading["subtitle"]["text"]),
        "data": drawn["data"],
        "layout": layout,
        "config": CONFIG | {"displayModeBar": False, "responsive": False, "showTips": False},
    }


def call(function: str, *arguments: object, **keywords: Any) -> str:
    """Python that calls a function. Keywords that are None, False or empty are left out."""
    given = {name: value for name, value in keywords.items() if value}
    parts = [*map(repr, arguments), *(f"{name}={value!r}" for name, value in given.items())]
    return f"{function}({', '.join(parts)})"
