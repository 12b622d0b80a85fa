"""Filters such as `ek.gt(2000)`, the conditions that `where` makes of them, and their SQL.

A condition is plain data that can be saved and shown. In its SQL every value is bound, and none is
pasted in.
"""

import keyword
import re
import string
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from typing import Any

import duckdb

from evalkit.core.errors import InputError, suggest
from evalkit.core.values import clean_text, is_missing, plain, to_text
from evalkit.store import schema
from evalkit.store.sql import identifier


@dataclass(frozen=True, repr=False)
class Filter:
    """A test of one column's value."""

    operator: str
    operands: tuple[Any, ...]

    def __repr__(self) -> str:
        return f"ek.{self.operator}({', '.join(map(repr, self.operands))})"


def gt(value: Any) -> Filter:
    """Greater than, or later than.

    >>> ws.logs.where(cost=ek.gt(0.01))
    """
    return Filter("gt", (value,))


def ge(value: Any) -> Filter:
    """At least.

    >>> ws.logs.where(created_at=ek.ge("2026-12-01"))
    """
    return Filter("ge", (value,))


def lt(value: Any) -> Filter:
    """Less than, or earlier than.

    >>> ws.logs.where(created_at=ek.lt("2026-01-01"))
    """
    return Filter("lt", (value,))


def le(value: Any) -> Filter:
    """At most.

    >>> ws.logs.where(tokens_out=ek.le(5))
    """
    return Filter("le", (value,))


def between(low: Any, high: Any) -> Filter:
    """From `low` to `high`, both included.

    >>> ws.logs.where(duration_ms=ek.between(500, 2000))
    """
    return Filter("between", (low, high))


def contains(text: str) -> Filter:
    """Holds exactly this text somewhere, however JSON escapes it. On `tags`: has this tag.

    >>> ws.logs.where(input=ek.contains("refund"))
    """
    return Filter("contains", (text,))


def ne(value: Any) -> Filter:
    """Every row that `value`, which may be a list or another filter, would not match.

    So it keeps missing values, unless `value` is None.

    >>> ws.steps.where(error=ek.ne(None))
    """
    return Filter("ne", (value,))


_DEEPEST = 20
_SYMBOLS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}


@dataclass(frozen=True)
class Match:
    """A column has a value, has any of a list, or passes a filter."""

    column: str
    wanted: Any
    description: str | None = None  # For people, where the values would tell them nothing.


@dataclass(frozen=True)
class Expression:
    """A condition in SQL."""

    sql: str


@dataclass(frozen=True)
class Listed:
    """A row's id is in a Parquet file of the workspace."""

    path: str
    description: str


Condition = Match | Expression | Listed


def expression(sql: object) -> Expression:
    """A condition in SQL, which must be one expression and nothing more."""
    if not isinstance(sql, str):
        raise InputError(
            f"A filter is SQL text or column=value, as in where(cost=ek.gt(1)); got {sql!r}."
        )
    try:
        duckdb.SQLExpression(clean_text(sql))
    except duckdb.Error as error:
        raise InputError(
            f"{sql!r} is not a SQL condition, such as \"model = 'small' and cost > 1\". Text goes "
            f"in single quotes. {str(error).splitlines()[0]}"
        ) from None
    return Expression(clean_text(sql))


def normalize(wanted: Any, depth: int = 0) -> Any:
    """What a column is to match, in JSON's types and filters alone, with times as ISO text."""
    if depth > _DEEPEST:
        raise InputError(f"A filter may be nested {_DEEPEST} levels deep. Flatten this one.")
    if isinstance(wanted, str):
        return clean_text(wanted)
    if is_missing(wanted):
        return None
    if isinstance(wanted, float):
        return float(wanted) if plain(wanted) is not None else str(wanted)
    if isinstance(wanted, Filter):
        return Filter(wanted.operator, tuple(normalize(x, depth + 1) for x in wanted.operands))
    if isinstance(wanted, Mapping):
        return {clean_text(str(key)): normalize(x, depth + 1) for key, x in wanted.items()}
    if isinstance(wanted, date | datetime) or getattr(wanted, "ndim", None) == 0:
        return plain(wanted)
    if hasattr(wanted, "__iter__"):
        return [normalize(item, depth + 1) for item in wanted]
    if callable(wanted):
        raise InputError(
            "A filter cannot be a Python function. Write it in SQL, or make it an evaluator."
        )
    return plain(wanted)


def dump(condition: Condition) -> dict[str, Any]:
    """A condition as JSON data."""
    match condition:
        case Match(column, wanted, description):
            described = {"description": description} if description else {}
            return {"column": column, "wanted": _dump_value(wanted), **described}
        case Expression(sql):
            return {"sql": sql}
        case Listed(path, description):
            return {"path": path, "description": description}


def load(data: Mapping[str, Any]) -> Condition:
    """The condition that `dump` wrote."""
    if "column" in data:
        return Match(data["column"], _load_value(data["wanted"]), data.get("description"))
    return expression(data["sql"]) if "sql" in data else Listed(**data)


def _dump_value(wanted: Any) -> Any:
    if isinstance(wanted, Filter):
        return {wanted.operator: _dump_value(list(wanted.operands))}
    if isinstance(wanted, dict):
        return {"pairs": {key: _dump_value(item) for key, item in wanted.items()}}
    return [_dump_value(item) for item in wanted] if isinstance(wanted, list) else wanted


def _load_value(data: Any) -> Any:
    if not isinstance(data, dict):
        return [_load_value(item) for item in data] if isinstance(data, list) else data
    [(operator, content)] = data.items()
    if operator == "pairs":
        return {key: _load_value(item) for key, item in content.items()}
    return Filter(operator, tuple(_load_value(content)))


def in_words(condition: Condition) -> str:
    """A condition as people read it."""
    match condition:
        case Match(column, wanted, description):
            return description or _match_in_words(column, wanted)
        case Expression(sql):
            return f"({sql})"
        case Listed(_, description):
            return description


def _match_in_words(column: str, wanted: Any) -> str:
    match wanted:
        case None:
            return f"{column} is missing"
        case Filter("ne", (None,)):
            return f"{column} is present"
        case Filter("ne", (list() | dict() | Filter() as inner,)):
            return f"not ({_match_in_words(column, inner)})"
        case Filter("ne", (value,)):
            return f"{column} ≠ {value!r}"
        case Filter("between", (low, high)):
            return f"{low!r} ≤ {column} ≤ {high!r}"
        case Filter(operator, (value,)):
            return f"{column} {_SYMBOLS.get(operator, operator)} {value!r}"
        case dict():
            return " and ".join(_match_in_words(f"{column}.{k}", v) for k, v in wanted.items())
        case list() if len(wanted) > 8:
            return f"{column} is one of {len(wanted):,} values"
        case list():
            return f"{column} is one of {wanted!r}"
    return f"{column} = {wanted!r}"


def in_code(condition: Condition) -> str:
    """A condition as the argument of `where` that makes it."""
    match condition:
        case Match(column, wanted) if column.isidentifier() and not keyword.iskeyword(column):
            return f"{column}={wanted!r}"
        case Match(column, wanted):
            return f"**{ {column: wanted}!r}"
        case Expression(sql):
            return repr(sql)
        case Listed(_, description):
            return f"...  # {description!r}\n"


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


_SIGNS = {"gt": ">", "ge": ">=", "lt": "<", "le": "<="}
ENTRIES = {"metadata_key": "json_keys(metadata)", "metadata_value": "(metadata ->> '$.*')"}
_THUMBS = {"up": 1, "down": -1, "none": None}
# The text of a JSON value, which compares as a number wherever it is given one.
_LOOSE = "loose"
_EXPECTED = {
    schema.TIME: "a datetime, a date or ISO text such as '2026-03-01T10:00'",
    schema.FLAG: "True or False",
    schema.COUNT: "a number",
    schema.NUMBER: "a number",
}


def predicate(
    match: Match, columns: Mapping[str, str], bind: Bind, added: Collection[str] = ()
) -> str:
    """SQL for a match on one of `columns`, which maps names to types.

    For a column that is `added`, a row's metadata key of that name is matched in its place.
    """
    name, wanted = match.column, match.wanted
    if name in added and columns.get(name) in (schema.TEXT, schema.FLAG):
        in_metadata = predicate(Match("metadata", {name: wanted}), columns, bind)
        is_flags = columns[name] == schema.FLAG and isinstance(wanted, str)
        in_column = "false" if is_flags else predicate(match, columns, bind)
        return f"if(json_exists(metadata, '/{name}'), {in_metadata}, {in_column})"
    if name in ENTRIES:
        return _Compiler(name, bind).any_entry(ENTRIES[name], _LOOSE, wanted)
    if name not in columns:
        raise InputError(f"There is no column {name!r}. {suggest(name, [*columns, *ENTRIES])}")
    compiler = _Compiler(name, bind)
    if columns[name] == schema.TAGS:
        return compiler.any_entry(name, schema.TAGS, wanted)
    return compiler.test(identifier(name), columns[name], wanted)


class _Compiler:
    def __init__(self, column: str, bind: Bind) -> None:
        self._column = column
        self._bind = bind

    def any_entry(self, entries: str, kind: str, wanted: Any) -> str:
        match wanted:
            case Filter("ne", (inner,)):
                return _negate(self.any_entry(entries, kind, inner))
            case None:
                return f"coalesce(len({entries}), 0) = 0"
            case list() if None in wanted:
                return _any(self.any_entry(entries, kind, item) for item in wanted)
        test = self.test("entry", kind, wanted)
        return f"len(list_filter({entries}, lambda entry: {test})) > 0"

    def test(self, sql: str, kind: str, wanted: Any) -> str:
        if self._column == "feedback" and isinstance(wanted, str):
            wanted = _THUMBS.get(wanted, wanted)
        if self._column == "feedback" and isinstance(wanted, int | float) and abs(wanted) != 1:
            raise self._unfit(kind, wanted)
        if self._column == "metadata" and kind == schema.JSON and isinstance(wanted, str):
            raise InputError(
                f"metadata takes pairs, as in metadata={{'app': {wanted!r}}}. To match a key or a "
                "value alone, use metadata_key= or metadata_value=."
            )
        match wanted:
            case None if kind == schema.JSON:
                return f"coalesce({sql}, '{{}}') in ('{{}}', '[]')"
            case None:
                return f"{sql} is null"
            case list() if kind == schema.TEXT and all(isinstance(x, str | int) for x in wanted):
                texts = self._bind([to_text(item) for item in wanted])
                return f"{sql} in (select unnest({texts}::varchar[]))"
            case list():
                return _any(self.test(sql, kind, item) for item in wanted)
            case dict() if kind in (schema.JSON, _LOOSE, schema.TEXT):
                return self._pairs(sql, wanted)
            case Filter("ne", (inner,)):
                return _negate(self.test(sql, kind, inner))
            case Filter("between", (low, high)):
                lower, upper = (
                    self._compare(sql, kind, *end) for end in ((">=", low), ("<=", high))
                )
                return f"({lower} and {upper})"
            case Filter("contains", (tag,)) if kind == schema.TAGS:
                return self.test(sql, kind, tag)
            case Filter("contains", (str() | int() | float() as part,)) if kind not in _EXPECTED:
                return holds(sql, str(to_text(part)), self._bind)
            case Filter(operator, (value,)) if operator in _SIGNS:
                return self._compare(sql, kind, _SIGNS[operator], value)
            case str() if kind == schema.TIME and (day := _day(wanted)):
                start, end = self._bind(day), self._bind(day + timedelta(days=1))
                return f"({sql} >= {start} and {sql} < {end})"
        return self._compare(sql, kind, "=", wanted)

    def _pairs(self, sql: str, pairs: Mapping[str, Any]) -> str:
        # A JSON pointer, in which dots, quotes and stars are a key's own characters.
        pointers = {"/" + key.replace("~", "~0").replace("/", "~1"): x for key, x in pairs.items()}
        document = sql if sql == '"metadata"' else f"try_cast({sql} as json)"
        tests = [
            self.test(f"({document} ->> {self._bind(pointer)})", _LOOSE, wanted)
            for pointer, wanted in pointers.items()
        ]
        return f"({' and '.join(tests) or 'true'})"

    def _compare(self, sql: str, kind: str, sign: str, value: Any) -> str:
        if not isinstance(value, str | int | float):
            raise self._unfit(kind, value)
        if kind in _EXPECTED:
            return f"{sql} {sign} {self._bind(self._typed(kind, value))}"
        if isinstance(value, str | bool):
            return f"{sql} {sign} {self._bind(to_text(value))}"
        if sign == "=" and isinstance(value, int):
            # As text, since a double cannot tell large ids apart.
            return f"{sql} in ({self._bind(str(value))}, {self._bind(f'{value}.0')})"
        return f"try_cast({sql} as double) {sign} {self._bind(value)}"

    def _typed(self, kind: str, value: str | float) -> Any:
        try:
            if kind == schema.TIME:
                return _instant(value)
            if kind != schema.FLAG:
                return value if type(value) is int else float(value)
        except (TypeError, ValueError):
            raise self._unfit(kind, value) from None
        if value not in (True, False):
            raise self._unfit(kind, value)
        return bool(value)

    def _unfit(self, kind: str, value: Any) -> InputError:
        expected = _EXPECTED.get(kind, "text or a number")
        if self._column == "feedback":
            expected = "1 or 'up', -1 or 'down', or None"
        return InputError(f"{self._column} cannot be compared with {value!r}. Give {expected}.")


def _instant(text: Any) -> datetime:
    moment = datetime.fromisoformat(text)
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


def _day(text: str) -> datetime | None:
    try:
        return _instant(date.fromisoformat(text).isoformat())
    except ValueError:
        return None


def _negate(test: str) -> str:
    return f"not coalesce({test}, false)"


def _any(tests: Iterable[str]) -> str:
    return f"({' or '.join(tests) or 'false'})"
