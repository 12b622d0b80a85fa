"""Rows of Python values into the stored types, and back.

Everything is checked on the way in: one bad row in the buffer would fail every later flush.
"""

import json
import math
import operator
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from evalkit.core.errors import InputError
from evalkit.core.files import PREFIX, with_files
from evalkit.core.stamps import EPOCH, now
from evalkit.core.values import clean_text, is_missing, to_json, to_text
from evalkit.store import schema

_MICROSECOND = timedelta(microseconds=1)
_NEVER_MISSING = {int, bool, list, dict, datetime}
JSON_COLUMNS = frozenset(
    name
    for table in schema.TABLES.values()
    for name, kind in table.columns.items()
    if kind == schema.JSON
)


def _count(value: Any) -> int:
    whole = int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)
    if abs(whole) >= 2**63:
        raise OverflowError
    return whole


def _number(value: Any) -> float | None:
    # One NaN makes a mean NaN, and filters disagree about it.
    return float(value) if math.isfinite(value) else None


def _flag(value: Any) -> bool:
    if value not in (True, False):
        raise TypeError
    return bool(value)


def _micros(value: datetime) -> int:
    return ((value if value.tzinfo else value.replace(tzinfo=UTC)) - EPOCH) // _MICROSECOND


def _tags(value: Any) -> list[str]:
    return [clean_text(str(tag)) for tag in ([value] if isinstance(value, str) else value)]


_BY_TYPE: dict[str, Callable[[Any], Any]] = {
    schema.TEXT: to_text,
    schema.JSON: to_json,
    schema.TAGS: _tags,
    schema.TIME: _micros,
    schema.FLAG: _flag,
    schema.COUNT: _count,
    schema.NUMBER: _number,
}


def encode(table: str, row: Mapping[str, Any]) -> dict[str, Any]:
    """A row in JSON's types, which `schema.TABLES[table].arrow` is sure to accept."""
    kinds = schema.TABLES[table].columns
    if not row.keys() <= kinds.keys():
        unknown = next(name for name in row if name not in kinds)
        raise InputError(f"The {table} table has no column {unknown!r}.")
    encoded: dict[str, Any] = {}
    for name, value in row.items():
        # Nearly all values are None or plain text, and this runs for every logged call.
        if value is None:
            continue
        if type(value) is str:
            if kinds[name] is schema.TEXT and value.isascii():
                encoded[name] = value
                continue
        elif type(value) not in _NEVER_MISSING and is_missing(value):
            continue
        try:
            encoded[name] = _BY_TYPE[kinds[name]](value)
        except (TypeError, OverflowError, AttributeError):
            kind = kinds[name]
            raise InputError(f"{table}.{name} holds {kind} values, not {value!r}.") from None
        if name in schema.ANY_VALUE and not isinstance(value, str):
            encoded.setdefault("json_fields", []).append(name)
    for name in schema.TABLES[table].required:
        if name not in encoded:
            raise InputError(f"A row of {table} needs a value for {name}.")
    if "created_at" not in encoded:
        encoded["created_at"] = _micros(now())
    if "stored_at" in kinds and "stored_at" not in encoded:
        encoded["stored_at"] = _micros(now())
    return encoded


def decode_columns(rows: pa.Table | pa.RecordBatch, names: list[str]) -> dict[str, list[Any]]:
    """Some columns as lists of the Python values that were given: a dict is a dict, 1 is 1."""
    marks = []
    if "json_fields" in rows.column_names and rows["json_fields"].null_count < len(rows):
        marks = rows["json_fields"].to_pylist()
    columns = {}
    for name in names:
        values = rows[name].to_pylist()
        if name in JSON_COLUMNS and rows[name].type == pa.string():
            values = [text and _from_json(text) for text in values]
        elif name in schema.ANY_VALUE:
            if _has_files(rows[name]):
                values = with_files(values)
            if marks:
                values = [
                    _from_json(text) if fields and name in fields and type(text) is str else text
                    for text, fields in zip(values, marks, strict=True)
                ]
        columns[name] = values
    return columns


def _from_json(text: str) -> Any:
    value = json.loads(text) if text else text
    return with_files(value) if PREFIX in text else value


def _has_files(column: pa.Array | pa.ChunkedArray) -> bool:
    """Whether any value of a column is itself a file."""
    return column.type == pa.string() and bool(pc.any(pc.starts_with(column, PREFIX)).as_py())


def coded_columns(rows: pa.Table) -> list[str]:
    """The columns whose values are not just the text that is stored."""
    marked = rows["json_fields"].combine_chunks().flatten().unique().to_pylist()
    return [
        name
        for name in rows.column_names
        if name in (*JSON_COLUMNS, *marked, "tags")
        or (name in schema.ANY_VALUE and _has_files(rows[name]))
    ]


def decode(rows: pa.Table | pa.RecordBatch) -> list[dict[str, Any]]:
    """Rows as dicts of the values that were given. Select `json_fields` along with the text."""
    names = [name for name in rows.column_names if name != "json_fields"]
    columns = decode_columns(rows, names).values()
    if not names:
        return [{} for _ in range(len(rows))]
    return [dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]
