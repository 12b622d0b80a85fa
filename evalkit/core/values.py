"""Users' Python values in plain forms, which SQLite, Parquet and DuckDB's JSON all accept."""

import contextlib
import dataclasses
import enum
import json
import math
from collections import UserString
from collections.abc import Iterable, Mapping, MappingView, Sequence
from datetime import date, time
from decimal import Decimal
from typing import Any, cast

import pandas as pd
import pyarrow as pa
import pydantic_core

from evalkit.core.errors import InputError
from evalkit.core.files import File, file_of_image, is_image

Row = dict[str, Any]  # Of any table, by the names of its columns.
Names = str | Sequence[str] | None  # Of columns or metrics: one, several, or the usual ones.
_ALREADY_PLAIN = {str, int, bool, type(None)}
_TEXT_LIKE = (bytes, bytearray, UserString)  # Sequences that are one value.
_ENCODERS = {
    sort_keys: json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), sort_keys=sort_keys)
    for sort_keys in (False, True)
}


def clean_text(text: str) -> str:
    """Replace lone surrogates, which UTF-8 cannot hold, with U+FFFD."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def is_missing(value: object) -> bool:
    """Whether a value is one of the spellings of "unknown" in Python and pandas."""
    return (
        value is None
        or value is pd.NA
        or value is pd.NaT
        or (isinstance(value, float) and math.isnan(value))
    )


def several(given: Any) -> tuple[Any, ...]:
    """The items of an argument that takes a list, where one item or None will do too."""
    if type(given) is tuple:
        return given
    if isinstance(given, set | frozenset):
        return tuple(sorted(given, key=repr))  # A set's own order differs between processes.
    if isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping):
        return tuple(given)
    return () if given is None else (given,)


def plain(value: Any) -> Any:
    """The value in JSON's own types. Non-finite numbers become None."""
    # Exact types first: this runs several times for every call to a model.
    if type(value) in _ALREADY_PLAIN:
        return value
    if type(value) is dict:
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, File):
        return value.reference
    if isinstance(value, enum.Enum):
        return plain(value.value)
    if is_missing(value):
        return None
    if isinstance(value, str | int):
        return value
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return plain(dict(value))
    if isinstance(value, set | frozenset):
        return sorted((plain(item) for item in value), key=repr)
    if isinstance(value, date | time):
        return value.isoformat()
    if is_image(value):
        return file_of_image(value).reference
    if hasattr(value, "model_dump"):
        return plain(value.model_dump())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return plain(dataclasses.asdict(value))
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if isinstance(value, pd.DataFrame):  # Its text would leave out the middle of a long one.
        table = value.reset_index(allow_duplicates=True) if any(value.index.names) else value
        return plain(table.to_dict("records"))
    if hasattr(type(value), "__arrow_c_stream__"):  # Such as a frame of polars.
        return plain(pa.chunked_array(value).to_pylist())
    if isinstance(value, Sequence | MappingView) and not isinstance(value, _TEXT_LIKE):
        return plain(list(cast(Iterable[Any], value)))
    return str(value)


def to_json(value: Any, *, sort_keys: bool = False) -> str:
    """Compact JSON text for any value."""
    try:
        if not sort_keys and _is_ordinary(value):
            # The very text that `json` writes, at up to eight times the speed.
            try:
                return pydantic_core.to_json(value).decode()
            except ValueError:  # A lone surrogate, or deep nesting.
                pass
        text = _ENCODERS[sort_keys].encode(plain(value))
    except RecursionError:
        raise InputError(
            "A value contains itself or is nested hundreds of levels deep. Flatten it first."
        ) from None
    return clean_text(text)


def _is_ordinary(value: Any) -> bool:
    """Whether a value is `plain` already, and has no number that is written with an exponent."""
    if type(value) is dict:
        for key, item in value.items():
            if type(key) is not str or not (type(item) in _ALREADY_PLAIN or _is_ordinary(item)):
                return False
        return True
    if type(value) is list:
        return all(map(_is_ordinary, value))
    if type(value) is float:  # Encoders spell exponents differently, and cache keys must not vary.
        return not value or 1e-4 <= abs(value) < 1e16
    return type(value) in _ALREADY_PLAIN


def to_text(value: Any, *, sort_keys: bool = False) -> str | None:
    """Text as it is, and anything else as JSON: the form that a text column shows."""
    if isinstance(value, str):
        return clean_text(value)
    text = to_json(value, sort_keys=sort_keys)
    return None if text == "null" else text


def parsed(value: Any) -> Any:
    """What a text of JSON holds, if that is an object, a list or a string. Else the value."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[", '"')):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def present(**values: Any) -> Row:
    """The entries that hold something."""
    return {key: value for key, value in values.items() if value not in (None, "", [], {})}
