"""A long input, kept only once while its row waits in the buffer.

A log has it again in `request`, and a result in `messages`. There a mark takes its place until the
row is read from the buffer, so that it is not encoded, searched for files and written twice.
"""

import os
from collections.abc import Mapping
from typing import Any

from evalkit.core.files import is_only_words
from evalkit.core.values import Row, to_json

_SHORTEST = 64 << 10
_HOLDERS = ("request", "messages")
_KEY = "input_mark"


def marked(row: Mapping[str, Any]) -> tuple[Mapping[str, Any], Row]:
    """A row with a mark for each copy of its long input, and what its encoded form must add."""
    text = row.get("input")
    if type(text) is not str or len(text) < _SHORTEST or not is_only_words(text):
        return row, {}
    mark = f"<{os.urandom(16).hex()}>"

    def inside(value: Any) -> Any:
        if type(value) is dict:
            return {key: inside(item) for key, item in value.items()}
        if type(value) is list:
            return list(map(inside, value))
        # By its start, as preparing a search for the whole takes longer than encoding it.
        if type(value) is str and value.startswith(text, at := max(value.find(text[:64]), 0)):
            return value[:at] + mark + value[at + len(text) :]
        return value

    holders = {name: inside(row[name]) for name in _HOLDERS if type(row.get(name)) in (dict, list)}
    return {**row, **holders}, {_KEY: mark}


def restore(row: Row) -> None:
    """Put an encoded row's input back in the place of its marks."""
    if mark := row.pop(_KEY, None):
        escaped = to_json(row["input"])[1:-1]
        for name in row.keys() & _HOLDERS:
            row[name] = row[name].replace(mark, escaped)
