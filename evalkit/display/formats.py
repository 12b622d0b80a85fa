"""Numbers and names as people read them: with their unit, and no longer than they need be."""

import math
import numbers
import re
from collections import Counter
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any, Literal

import numpy as np
import pandas as pd

from evalkit.core.values import is_missing, to_text
from evalkit.display.diff import shared_start

Unit = Literal["dollars", "ms", "percent", "tokens", "p", "number"]

MISSING = "–"
MINUS = "−"
LONGEST_NAME = 120

# A word with the signs after it. A version such as 3.1 is one word.
_WORD = re.compile(r"(?:[^\W_]|(?<=\d)\.(?=\d))+[\W_]*|[\W_]+")
_OWNER = re.compile(r"(?<!\S)(?:[\w.@…-]+/)+(?=[^\s/])")

_MEASURED: dict[str, Unit] = {"cost": "dollars", "thumbs_up": "percent"}
_STATISTICS: dict[str, Unit] = {
    **dict.fromkeys(("pass_rate", "error_rate", "win_rate", "response_rate", "share"), "percent"),
    **dict.fromkeys(("p", "q"), "p"),
}


def unit_of(name: str, kind: str | None = None) -> Unit:
    """The unit of a metric of some kind, or of a column of logs or results.

    No name makes a metric a percentage: `speaking_rate` may well be 140.
    """
    if kind == "pass_fail":
        return "percent"
    if name in _MEASURED:
        return _MEASURED[name]
    if name.endswith("_ms"):
        return "ms"
    if name.endswith(("_cost", "_usd")):
        return "dollars"
    return "tokens" if name.startswith("tokens_") else "number"


def units_of(table: pd.DataFrame) -> dict[str, Unit]:
    """The unit of each metric of a summary or a comparison."""
    measures = table.attrs.get("measures", {})
    return {name: unit_of(name, measure["kind"]) for name, measure in measures.items()}


def statistic_unit(name: str) -> Unit:
    """The unit of a column or a fact that evalkit works out, such as `pass_rate`."""
    return _STATISTICS.get(name) or unit_of(name)


def quantity(value: Any, unit: Unit = "number", *, signed: bool = False) -> str:
    """A number with its unit, such as `$0.000042`, `1.25 s` or `87.5%`.

    Args:
        value: The number. A missing one gives a dash.
        unit: What it measures.
        signed: Whether it is a difference, which shows its sign, and percentages as points.
    """
    if is_missing(value):
        return MISSING
    sign = MINUS if value < 0 else "+" if signed and value > 0 else ""
    size = abs(value)
    if not math.isfinite(size):
        return f"{sign}∞"
    match unit:
        case "dollars":
            text = f"${size:,.2f}" if size >= 1 else f"${_dollar_fraction(size)}"
        case "ms":
            text = f"{_significant(size / 1000)} s" if size >= 999.5 else f"{_significant(size)} ms"
        case "percent":
            text = _percentage(size) + (" pts" if signed else "%")
        case "p":
            text = "<0.001" if size < 0.001 else f"{size:.3f}"
        case _:
            text = _significant(size)
    return sign + text


def interval(low: Any, high: Any, unit: Unit = "number", *, signed: bool = False) -> str:
    """The two ends of an interval, such as `81.0% to 92.4%`."""
    if is_missing(low) and is_missing(high):
        return MISSING
    ends = (quantity(end, unit, signed=signed) for end in (low, high))
    return " to ".join(ends).replace(" pts to", " to")


def shown(value: Any, unit: Unit = "number") -> str:
    """Any value as text: numbers with their unit, times in UTC, flags as yes or no."""
    if is_missing(value):
        return MISSING
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, numbers.Real):
        return quantity(value, unit)
    if isinstance(value, datetime):
        return f"{value.astimezone(UTC) if value.tzinfo else value:%Y-%m-%d %H:%M:%S}"
    return to_text(value) or ""


def counted(count: int, noun: str) -> str:
    """A count with its noun, such as `1 case` or `1,200 cases`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def noun_of(table: str) -> str:
    """What one row of a stored table is called where it is counted."""
    return "call" if table.endswith("logs") else table.removesuffix("s")


def shorten(text: str, limit: int) -> str:
    """Text on one line of at most `limit` characters, without terminal control codes."""
    line = " ".join(text[: limit * 8].split())
    line = "".join(letter if letter.isprintable() else "\ufffd" for letter in line)
    return line if len(line) <= limit and len(text) <= limit * 8 else line[: limit - 1] + "…"


def short_names(names: Iterable[object], limit: int) -> list[str]:
    """Names that, if any is longer than `limit`, lose what does not tell them apart.

    That is the words that all begin or end with, and then owners such as `meta-llama/`. The rest
    stays even if it is still too long, up to `LONGEST_NAME`. No two come out alike.
    """
    given = [str(name) for name in names]
    texts = {name: shorten(name, 20 * LONGEST_NAME) for name in given}
    for cut in (_without_shared_words, _without_owners):
        if max(map(len, texts.values()), default=0) > limit:
            shorter = cut(list(texts.values()))
            if len(set(shorter)) == len(set(texts.values())):
                texts = dict(zip(texts, shorter, strict=True))
    others, seen = set(texts.values()), Counter[str]()
    for name, text in texts.items():
        text = _around_difference(text, others) if len(text) > LONGEST_NAME else text
        seen[text] += 1  # Only names that differ in spaces or control codes come to this.
        texts[name] = text if seen[text] == 1 else f"{text} ({seen[text]})"
    return [texts[name] for name in given]


def _without_shared_words(names: list[str]) -> list[str]:
    """The words that all begin or end with go, but for one; in each part of `model / prompt`."""
    if len(names) == 1:
        return names
    parts = [name.split(" / ") for name in names]
    if {len(own) for own in parts} == {len(parts[0])} != {1}:
        cut = [_without_shared_words(list(column)) for column in zip(*parts, strict=True)]
        return [" / ".join(own) for own in zip(*cut, strict=True)]
    words = [_WORD.findall(name) for name in names]
    head = min(shared_start(words[0], own) for own in words)
    tail = min(shared_start(words[0][head:][::-1], own[head:][::-1]) for own in words)

    def last_of(run: list[str]) -> str:
        return f"…{run[-1]}" if len("".join(run[:-1])) > 4 else "".join(run)

    return [
        last_of(own[:head]) + "".join(own[head : len(own) - tail]) + last_of(own[len(own) - tail :])
        for own in words
    ]


def _without_owners(names: list[str]) -> list[str]:
    return [_OWNER.sub("", name) for name in names]


def _around_difference(name: str, names: set[str]) -> str:
    """A name's two ends, and the stretch where it parts from the name most like it."""
    third = LONGEST_NAME // 3 - 1
    parting = max((shared_start(name, other) for other in names - {name}), default=0)
    start = max(third, min(parting - third // 2, len(name) - 2 * third))
    middle = name[start : start + third]
    return f"{name[:third]}{'…' * (start > third)}{middle}…{name[-third:]}"


def _significant(size: float) -> str:
    if size >= 1e15 or 0 < size < 1e-9:
        return f"{size:.3g}"
    if size >= 100:
        return f"{size:,.0f}"
    return np.format_float_positional(float(size), precision=3, fractional=False, trim="-")


def _dollar_fraction(size: float) -> str:
    text = _significant(size)
    return f"{size:.2f}" if size and len(text) < len("0.00") else text


def _percentage(share: float) -> str:
    # One failure in a million must not read as none, nor as all passing.
    if 0 < share < 0.0005:
        return "<0.1"
    if 0.9995 <= share < 1:
        return ">99.9"
    return f"{share * 100:,.1f}"
