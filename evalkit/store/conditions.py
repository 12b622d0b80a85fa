"""A selection's conditions: plain data that can be saved, shown and turned into SQL."""

import keyword
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date, datetime
from typing import Any

import duckdb

from evalkit.core.errors import InputError
from evalkit.core.values import clean_text, is_missing, plain
from evalkit.store.filters import Filter

_DEEPEST = 20
_SIGNS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}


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
            return f"{column} {_SIGNS.get(operator, operator)} {value!r}"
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
