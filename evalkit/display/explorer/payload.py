"""The pieces that replies are made of, cut to a size that is quick to send."""

import html
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from evalkit.core.values import is_missing
from evalkit.display import theme
from evalkit.display.figure import CONFIG, Figure
from evalkit.display.formats import MISSING, shown
from evalkit.display.transcript import Turn, readable

Payload = dict[str, Any]

_MARGIN_ABOVE = 8


def clip(value: Any, limit: int) -> str:
    """A value as text, which says so if it had to be cut short."""
    text = "" if is_missing(value) else readable(value)
    if len(text) <= limit:
        return text
    return f"{text[:limit]}\n… and {len(text) - limit:,} more characters"


def turns(conversation: Sequence[Turn], budget: int) -> list[Payload]:
    """A conversation in about `budget` characters. A very long one loses its middle."""
    most = budget // 300
    if len(conversation) > most:
        gap = Turn("…", f"{len(conversation) - most:,} turns are left out here.")
        conversation = [*conversation[: most // 2], gap, *conversation[-(most // 2) :]]
    texts = [turn.text for turn in conversation]
    texts += [call.arguments for turn in conversation for call in turn.tool_calls]
    limit = _fair_share(list(map(len, texts)), budget)
    return [
        {
            "role": clip(turn.role, 100),
            "text": clip(turn.text, limit),
            "tool_calls": [
                {"name": clip(call.name, 200), "arguments": clip(call.arguments, limit)}
                for call in turn.tool_calls
            ],
        }
        for turn in conversation
    ]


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
    return [
        {"value": value, "label": "(none)" if value is None else str(value)} for value in values
    ]


def score(value: Any, passed: bool | None, *, pass_fail: bool, error: bool = False) -> Payload:
    """One row's value of a metric, as text and a tone."""
    if error:
        return {"text": "error", "tone": "bad"}
    if is_missing(value):
        return {"text": MISSING}
    text = ("pass" if passed else "fail") if pass_fail and passed is not None else shown(value)
    return {"text": clip(text, 200), "tone": {True: "good", False: "bad", None: None}[passed]}


def chart(
    figure: Figure,
) -> Payload:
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
    given: Mapping[str, Any] = {name: value for name, value in keywords.items() if value}
    parts = [*map(repr, arguments), *(f"{name}={value!r}" for name, value in given.items())]
    return f"{function}({', '.join(parts)})"
