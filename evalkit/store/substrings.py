"""SQL that finds a text in a value, also where JSON spells it with escapes.

JSON may be a whole value, part of one, cut short, or nested in a string of other JSON, as a tool
call's arguments are. So nothing is parsed: a pattern matches each spelling, and it runs only on the
few rows that a plain search leaves in doubt.
"""

import re
import string
from collections.abc import Callable
from typing import Any

Bind = Callable[[Any], str]

_UNESCAPED = re.compile(r"[A-Za-z0-9 ]+")  # No writer of JSON escapes these.
_SHORT = {'"': '"', "\\": "\\", "/": "/", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
# Skips whole characters, so that a match cannot start within an escape.
_SKIP = r"(?:[^\\]|\\u....|\\[^u])*"
_ESCAPED_QUOTE = r'\\(?:"|u0022)'
_MAY_START_IN_AN_ESCAPE = re.compile(r"[0-9a-fA-Fnrtu][^\\]*")
_LONGEST = 500  # A pattern for a much longer text would be too large to compile.


def holds(value: str, text: str, bind: Bind) -> str:
    """SQL for whether the SQL `value` has this text in it."""
    found = f"contains({value}, {bind(text)})"
    pieces = [text[start : start + _LONGEST] for start in range(0, len(text), _LONGEST)]
    if _MAY_START_IN_AN_ESCAPE.fullmatch(text):
        # In JSON, \u2019 does not hold "2019", nor a line break before "ice" "nice".
        escapes = [f"\\{text}", *["\\u"] * (text[0] in string.hexdigits)]
        doubt = " or ".join(f"contains({value}, {bind(escape)})" for escape in escapes)
        whole = bind(f"(?s)^{_SKIP}{_spellings(pieces[0], nested=False)}")
        found = f"""case when not {found} then false when not ({doubt}) then true
            else regexp_matches({value}, {whole}) or not json_valid({value}) end"""
    if not text or _UNESCAPED.fullmatch(text):
        return f"({found})"
    longest = max(_UNESCAPED.findall(text), key=len, default="")
    escape = "\\u" if _SHORT.keys().isdisjoint(text) else "\\"
    patterns = (
        f'(?s)"{_SKIP}{_spellings(piece, nested=False)}'
        f"|{_ESCAPED_QUOTE}.*{_spellings(piece, nested=True)}"
        for piece in pieces
    )
    matches = " and ".join(f"regexp_matches({value}, {bind(pattern)})" for pattern in patterns)
    # CASE, because DuckDB is free to reorder an AND.
    return f"""(case when not contains({value}, {bind(longest)}) then false when {found} then true
        when contains({value}, {bind(escape)}) then {matches} else false end)"""


def _spellings(text: str, *, nested: bool) -> str:
    """A pattern for a text within a JSON string. Each level of nesting adds backslashes."""
    backslash = r"\\+" if nested else r"\\"

    def spelled(char: str) -> str:
        if _UNESCAPED.match(char):
            return char
        units = re.findall("....", char.encode("utf-16-be").hex())
        forms = ["".join(f"{backslash}u(?i:{unit})" for unit in units)]
        if short := _SHORT.get(char):
            forms.append(backslash + re.escape(short))
        if char != "\\":
            forms.append(f"\\x{{{ord(char):x}}}")
        return f"(?:{'|'.join(forms)})"

    return "".join(map(spelled, text))
