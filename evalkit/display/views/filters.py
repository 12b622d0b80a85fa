"""The filter controls: which there are, and what each one asks of `where`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from evalkit.analysis.columns import has_cases
from evalkit.core.errors import InputError, suggest
from evalkit.store import filters, schema
from evalkit.store.selection import Selection
from evalkit.store.sql import identifier

Kind = Literal["choice", "number", "time", "text", "pair"]

MOST_VALUES = 50
_PRESENCE = ("missing", "present")
_OPERATORS: dict[Kind, tuple[str, ...]] = {
    "choice": ("is", "is_not", "contains"),
    "number": ("gt", "ge", "lt", "le", "between", "is", "is_not", *_PRESENCE),
    "time": ("ge", "lt", "between", "is", "is_not"),
    "text": ("contains", "is", "is_not", *_PRESENCE),
    "pair": ("is", "is_not"),
}
_ENTRIES = {
    "metadata_key": "unnest(json_keys(metadata))",
    "metadata_value": "unnest(metadata ->> '$.*')",
    "tags": "unnest(tags)",
}
LABELS = {
    "id": "ID",
    "event_id": "Event ID",
    "result_id": "Result ID",
    "created_at": "Time (UTC)",
    "success": "Status",
    "duration_ms": "Duration (ms)",
    "ttft_ms": "First token (ms)",
    "cost": "Cost ($)",
    "metadata": "Metadata pair",
}


@dataclass(frozen=True)
class Field:
    """Something to filter on.

    Attributes:
        name: The keyword that `where` takes.
        label: Its name on screen.
        kind: Which control it gets.
        operators: The tests on offer, the default first.
        names: If it has only a few values, each with its name on screen.
        quick: Whether it has a button of its own.
    """

    name: str
    label: str
    kind: Kind
    operators: Sequence[str]
    names: Sequence[tuple[Any, str]] = ()
    quick: bool = False


_NAMES: dict[str, list[tuple[Any, str]]] = {
    "success": [(True, "success"), (False, "error")],
    "cached": [(True, "yes"), (False, "no")],
    "feedback": [(1, "thumbs up"), (-1, "thumbs down"), (None, "none")],
}
_CHOICES = ("provider", "model", "request_type", "execution", "target", "prompt", "run", *_ENTRIES)
_QUICK_FOR_LOGS = ("success", "provider", "model", "feedback", "created_at")
_QUICK_FOR_RESULTS = ("execution", "model", "prompt", "scenario", "tags")
_QUICK_METRICS = 3
_LEFT_TO_SQL = ("params", "retrieved", "tool_calls", "messages", "expected_tool_calls")


def label_of(rows: Selection, name: str) -> str:
    """A column's name on screen. A metric keeps the name that its owner gave it."""
    ours = name in rows.stored.columns or name in _ENTRIES
    return LABELS.get(name, name.replace("_", " ").capitalize()) if ours else name


def fields(rows: Selection) -> dict[str, Field]:
    """Every filter that these rows offer, the commonest first."""
    metrics = rows.definitions()
    usual = _QUICK_FOR_RESULTS if has_cases(rows) else _QUICK_FOR_LOGS
    quick = [*usual, *list(metrics)[:_QUICK_METRICS]]
    types = rows.columns() | dict.fromkeys(["metadata_key", "metadata_value"], schema.TEXT)
    order = dict.fromkeys([*quick, *metrics, "metadata", "metadata_key", "metadata_value", *types])

    def field(name: str) -> Field:
        names = _NAMES.get(name, [])
        ways = {(way.kind, way.higher_is_better) for way in metrics.get(name, [])}
        if ways in ({("pass_fail", True)}, {("pass_fail", False)}):
            good = int(("pass_fail", True) in ways)
            names = [(good, "pass"), (1 - good, "fail"), (None, "no value")]
        is_label = name in metrics and types[name] == schema.TEXT
        kind = _kind(name, types[name], bool(names) or is_label)
        operators = _OPERATORS[kind]
        if names or name == "tags":
            operators = ("is", "is_not")
        elif name.endswith("id") and kind == "text":
            operators = ("is", "is_not", "contains", *_PRESENCE)
        return Field(name, label_of(rows, name), kind, operators, names, name in quick)

    return {name: field(name) for name in order if name not in _LEFT_TO_SQL}


def _kind(name: str, sql_type: str, few_values: bool) -> Kind:
    if few_values or name in _CHOICES:
        return "choice"
    kinds: dict[str, Kind] = {schema.JSON: "pair", schema.TIME: "time", schema.TEXT: "text"}
    return kinds.get(sql_type, "number")


def apply(rows: Selection, chosen: Sequence[Mapping[str, Any]]) -> Selection:
    """The rows that pass filters from the page, each a `field`, an `operator` and its `values`."""
    known = fields(rows) if chosen else {}
    for one in chosen:
        field = _find(known, one["field"])
        rows = rows.matching({field.name: _wanted(field, one["operator"], one["values"])})
    return rows


def commonest(rows: Selection, name: str, search: str = "") -> list[tuple[Any, int]]:
    """The values of a field that most rows have, with their counts."""
    field = _find(fields(rows), name)
    found = rows.with_columns(field.name).query(
        f"""select value, count(*)
        from (select {_ENTRIES.get(field.name, identifier(field.name))} as value from rows)
        where $search = '' or contains(lower(value::varchar), lower($search))
        group by value order by 2 desc, 1 limit {MOST_VALUES}""",
        {"search": search},
    )
    return list(zip(*(column.to_pylist() for column in found.columns), strict=True))


def _find(known: Mapping[str, Field], name: str) -> Field:
    if name not in known:
        raise InputError(f"There is no column {name!r} to filter on. {suggest(name, known)}")
    return known[name]


def _wanted(field: Field, operator: str, values: Sequence[Any]) -> Any:
    if operator not in field.operators:
        raise InputError(f"{field.label} has no test {operator!r}.")
    if operator in _PRESENCE:
        return None if operator == "missing" else filters.ne(None)
    if field.kind == "number":
        values = [_number(field, value) for value in values]
    if operator not in ("is", "is_not"):
        return filters.Filter(operator, tuple(values))
    if field.kind == "pair":
        values = [{values[0]: values[1]}]
    wanted = values[0] if len(values) == 1 else list(values)
    return wanted if operator == "is" else filters.ne(wanted)


def _number(field: Field, text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise InputError(f"{field.label} takes a number, not {text!r}.")
    return int(number) if number.is_integer() and abs(number) < 2**53 else number
