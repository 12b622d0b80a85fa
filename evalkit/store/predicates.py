"""`column=value` as SQL, with every value bound and none pasted in."""

from collections.abc import Collection, Iterable, Mapping
from datetime import UTC, date, datetime, timedelta
from typing import Any

from evalkit.core.errors import InputError, suggest
from evalkit.core.values import to_text
from evalkit.store import schema
from evalkit.store.conditions import Match
from evalkit.store.filters import Filter
from evalkit.store.sql import identifier
from evalkit.store.substrings import Bind, holds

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
