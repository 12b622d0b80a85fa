"""Reading answers and references as text, and the one form in which texts are compared."""

import ast
import functools
import json
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from evalkit.core.errors import InputError
from evalkit.core.values import to_text

Extract = str | re.Pattern[str] | Callable[[str], Any]

# A dash is a minus sign only where it begins a number. With one set of characters at its start,
# the pattern skips through a text seven times as fast as it would with a choice there.
_DASH = r"\u2010-\u2013"
_MINUS = re.compile(
    rf"[\u2212\u02d7\u2796\ufe63\uff0d{_DASH}](?:(?<![{_DASH}])|(?<!\w.)(?=[$€£.]?\d))"
)
_WIDTH_FORMS = re.compile(r"[\u3000\uff01-\uffee]+")
# A pattern's parts: a set of characters, one character (with its kana voicing mark), or an escape.
_PATTERN_PART = re.compile(
    r"(\[\^?)(\]?(?:\\.|[^\]\\])*\])|\\?([^\x00-\x7f][\uff9e\uff9f]?)|\\.", re.DOTALL
)


def normalized(text: str, ignore_case: bool = False, *, ignore_width: bool = False) -> str:
    """A text in the form in which every check compares it: composed, and with one minus sign.

    `ignore_case` implies `ignore_width`, by which full-width letters and digits are plain ones.
    Unicode's own NFKC would go too far, as it makes 22 of 2².
    """
    if text.isascii():
        return text.lower() if ignore_case else text
    if ignore_case or ignore_width:
        text = _WIDTH_FORMS.sub(lambda forms: unicodedata.normalize("NFKC", forms[0]), text)
    if ignore_case:
        text = unicodedata.normalize("NFD", text).casefold()
    return _MINUS.sub("-", unicodedata.normalize("NFC", text))


@functools.lru_cache(maxsize=256)
def normalized_pattern(pattern: re.Pattern[str], ignore_width: bool) -> re.Pattern[str]:
    """A pattern that finds in a `normalized` text what it would have found in the original."""

    def plain(character: str) -> str:
        return re.escape(normalized(character, ignore_width=ignore_width))

    def respelled(part: re.Match[str]) -> str:
        if part[1] is None:
            return plain(part[3]) if part[3] else part[0]
        # A set keeps its members, and gains their plain forms.
        ranges = re.findall(r"(?<!-)([^\x00-\x7f])(?:-([^\x00-\x7f])|(?!-[^\]]))", part[2])
        gained = "".join(
            f"{plain(low)}-{plain(high)}" if high else plain(low)
            for low, high in ranges
            if all(plain(end) != re.escape(end) for end in (low, high or low))
            and plain(low).lstrip("\\") <= plain(high or low).lstrip("\\")
        )
        members = "\\" + part[2] if gained and part[2][0] in "]-" else part[2]
        return f"{part[1]}{gained}{members}"

    def unescaped(escape: re.Match[str]) -> str:
        character = chr(int(escape[1], 16)) if escape[1] else ""
        return character if plain(character) != re.escape(character) else escape[0]

    source = re.sub(r"\\u([0-9a-fA-F]{4})|\\.", unescaped, pattern.pattern)
    source = _PATTERN_PART.sub(respelled, unicodedata.normalize("NFC", source))
    return re.compile(source, pattern.flags)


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
    if isinstance(expected, str):
        return [expected, *(listed(expected) or [])]
    return list(dict.fromkeys(as_texts(expected) + as_texts(unpadded(expected))))


def unpadded(value: Any) -> Any:
    """A value as it was before Parquet gave each dict every other row's fields, as nulls."""
    if isinstance(value, float) and value.is_integer():  # pandas makes floats of ints among nulls.
        return int(value)
    if isinstance(value, dict):
        return {key: unpadded(item) for key, item in value.items() if item is not None}
    return [unpadded(item) for item in value] if isinstance(value, list | tuple) else value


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


def extracted(extract: Extract | None, text: str, ignore_width: bool = False) -> str | None:
    """The answer within a text: what a function returns, or a pattern's last match.

    Of a pattern with groups, it is the first group that took part. None if there is no answer.
    """
    if extract is None:
        return text
    text = normalized(text, ignore_width=ignore_width)
    if callable(extract):
        found = extract(text)
        return None if found is None else as_text(found)
    answer, end = None, 0
    for match in normalized_pattern(re.compile(extract), ignore_width).finditer(text):
        group = next((n for n, held in enumerate(match.groups(), 1) if held is not None), 0)
        # A lookahead matches no text, though its group holds some. It also matches again at each
        # place within that, where `(?=(\d+))` would make 8 of 18.
        if match[0] or (match[group] and match.start(group) >= end):
            answer, end = match[group], match.end(group)
    return answer
