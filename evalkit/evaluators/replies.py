"""Finding what a helper model has to say amid its prose."""

import json
import re
from collections.abc import Iterator
from typing import Any

# What models call a reason, and what other tools have taught people to call it.
REASON_KEYS = ("reason", "reasoning", "explanation", "rationale", "comment")

_OBJECT_START = re.compile(r'\{\s*"')
_ESCAPE = re.compile(r'(\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})|\\')
_MOST_OBJECTS = 1000


def objects_with(key: str, text: str) -> Iterator[tuple[dict[str, Any], bool]]:
    """The outermost JSON objects in a text that have a key, and whether each is the whole text."""
    text = _ESCAPE.sub(lambda found: found[1] or r"\\", text)  # Models leave LaTeX unescaped.
    decoder, end = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=False), 0
    for _ in range(_MOST_OBJECTS):
        if not (start := _OBJECT_START.search(text, end)):
            return
        try:
            found, end = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError):
            end = start.end()
            continue
        fields = {name.lower(): value for name, value in found.items()}
        if key in fields and len(fields) == len(found):
            yield fields, end - start.start() == len(text)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):  # A quotation that broke out of the reason does this.
        raise ValueError("A key is repeated.")
    return dict(pairs)
