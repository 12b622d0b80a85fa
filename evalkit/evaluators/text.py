"""Reading answers and references as text, and the texts on which SQL and Python agree."""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from evalkit.core.errors import InputError
from evalkit.core.values import to_text

Extract = str | re.Pattern[str] | Callable[[str], Any]

# DuckDB and Python agree on what is a letter, a digit, a space and a capital in this range: ASCII,
# and the dashes and curly quotes that models are fond of. Other text is left to Python.
_PLAIN = r"[\t\n\r -~\x{2010}-\x{2027}]*"


def as_text(value: Any) -> str:
    """Text as it is, no answer as "", and anything else as JSON."""
    if type(value) is str:
        return value
    # One gap in a DataFrame's column of whole numbers turns them all into floats.
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return to_text(value, sort_keys=True) or ""


def as_texts(value: Any) -> list[str]:
    """The items of a list, or else the one value, as text."""
    return [as_text(item) for item in (value if isinstance(value, list | tuple) else [value])]


def parse_cell(text: str) -> Any:
    """The list or dict in a spreadsheet's cell: JSON, or Python's spelling, which pandas writes.

    Raises:
        ValueError: If it is neither.
    """
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        value = ast.literal_eval(text.strip())
        # Python would also read NumPy's ['a' 'b'], as ['ab'].
        if "".join(repr(value).split()) == "".join(text.split()):
            return value
    raise ValueError(f'Cannot read {text[:80]!r}. Write it as JSON, such as ["a", "b"].')


def listed(expected: Any, of: type = str) -> list[Any] | None:
    """The items of a list that came as text from a spreadsheet, if all are of one type.

    By default they must be texts, since "[1, 2, 3]" is more often one answer than three.
    """
    if isinstance(expected, str) and expected.startswith("["):
        with suppress(ValueError):
            items = parse_cell(expected)
            if isinstance(items, list) and all(isinstance(item, of) for item in items):
                return items
    return None


def references(expected: Any) -> list[str]:
    """The acceptable answers. Text that spells a list of texts stands for itself and for each."""
    if isinstance(expected, bool):
        return [as_text(expected), str(expected)]
    return as_texts(expected) + (listed(expected) or [])


def compiled(pattern: Any, flags: int = 0) -> re.Pattern[str]:
    """A user's regular expression, or an error that says what is wrong with it."""
    try:
        if isinstance(pattern, re.Pattern):
            return re.compile(pattern.pattern, pattern.flags | flags)
        return re.compile(pattern, flags)
    except (re.error, TypeError, RecursionError, OverflowError) as error:
        raise InputError(f"{pattern!r} is not a regular expression: {error}.") from None


def checked_extract(extract: Extract | None) -> Extract | None:
    """An `extract` option, ready for `extracted`."""
    return extract if extract is None or callable(extract) else compiled(extract)


def extracted(extract: Extract | None, text: str) -> str | None:
    """The answer within a text: what a function returns, or a pattern's last match.

    Of a pattern with groups, it is the first group that took part. None if there is no answer.
    """
    if extract is None:
        return text
    if callable(extract):
        found = extract(text)
        return None if found is None else as_text(found)
    matches = [match for match in re.finditer(extract, text) if match[0]]
    if not matches:
        return None
    return next((group for group in matches[-1].groups() if group is not None), matches[-1][0])


def sql_is_text(*columns: str) -> str:
    """SQL that is true where these columns hold text, and not another value as JSON."""
    return " and ".join(f"list_contains(json_fields, '{name}') is not true" for name in columns)


def sql_is_plain(*expressions: str) -> str:
    """SQL that is true where case, spaces and word boundaries mean what they do in Python."""
    return " and ".join(f"regexp_full_match({text}, '{_PLAIN}')" for text in expressions)
