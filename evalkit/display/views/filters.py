"""The filter controls: which there are, and what each one asks of `where`."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, Literal

import pandas as pd

from evalkit.core.errors import InputError, suggest
from evalkit.core.stamps import now
from evalkit.core.values import to_text
from evalkit.store import filters, schema
from evalkit.store.selection import Selection
from evalkit.store.sql import identifier

ControlKind = Literal["choice", "number", "time", "text", "pair"]

_MOST_VALUES, _SAMPLED, _SUGGESTED_LETTERS, _MOST_DOTS = 50, 5000, 200, 4
_PRESENCE = ("missing", "present")
_OPERATORS: dict[ControlKind, tuple[str, ...]] = {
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
    "session_id": "Session ID",
    "parent_id": "Parent ID",
    "log_id": "Log ID",
    "created_at": "Time (UTC)",
    "success": "Status",
    "duration_ms": "Duration (ms)",
    "ttft_ms": "First token (ms)",
    "cost": "Cost ($)",
    "metadata": "Metadata pair",
}


@dataclass(frozen=True)
class FilterField:
    """Something to filter on.

    Attributes:
        name: The keyword that `where` takes.
        label: Its name on screen.
        kind: Which control it gets.
        operators: The tests on offer, the default first.
        names: If it has only a few values, each with its name on screen.
        quick: Whether it has a button of its own.
        suggests: Whether what is typed into it gets suggestions.
    """

    name: str
    label: str
    kind: ControlKind
    operators: Sequence[str]
    names: Sequence[tuple[Any, str]] = ()
    quick: bool = False
    suggests: bool = False


_NAMES: dict[str, list[tuple[Any, str]]] = {
    "success": [(True, "success"), (False, "error")],
    "cached": [(True, "yes"), (False, "no")],
    "feedback": [(1, "thumbs up"), (-1, "thumbs down"), (None, "none")],
}
_CHOICES = (
    "kind",
    "name",
    "provider",
    "model",
    "request_type",
    "execution",
    "target",
    "prompt",
    "run",
    *_ENTRIES,
)
_QUICK = {
    "results": ("execution", "model", "prompt", "scenario", "tags"),
    "steps": ("kind", "name", "error", "created_at"),
    "sessions": ("turns", "errors", "feedback", "created_at"),
}
_QUICK_FOR_LOGS = ("success", "provider", "model", "feedback", "created_at")
_QUICK_METRICS = 3
_LEFT_TO_SQL = ("params", "retrieved", "tool_calls", "messages", "expected_tool_calls")


def label_of(rows: Selection, name: str) -> str:
    """A column's name on screen. A metric keeps the name that its owner gave it."""
    ours = name in rows.stored.columns or name in _ENTRIES
    return LABELS.get(name, name.replace("_", " ").capitalize()) if ours else name


def fields(rows: Selection) -> dict[str, FilterField]:
    """Every filter that these rows offer, the commonest first."""
    metrics = rows.definitions()
    usual = _QUICK.get(rows.stored_table, _QUICK_FOR_LOGS)
    quick = [*usual, *list(metrics)[:_QUICK_METRICS]]
    types = rows.columns() | dict.fromkeys(["metadata_key", "metadata_value"], schema.TEXT)
    order = dict.fromkeys([*quick, *metrics, "metadata", "metadata_key", "metadata_value", *types])

    def field(name: str) -> FilterField:
        names = _NAMES.get(name, [])
        ways = {(way.kind, way.higher_is_better) for way in metrics.get(name, [])}
        if ways in ({("pass_fail", True)}, {("pass_fail", False)}):
            good = int(("pass_fail", True) in ways)
            names = [(good, "pass"), (1 - good, "fail"), (None, "no value")]
        is_label = name in metrics and types[name] == schema.TEXT
        is_choice = bool(names) or is_label or (name in _CHOICES and name not in metrics)
        kind = _kind(types[name], is_choice)
        operators = _OPERATORS[kind]
        if names or name == "tags":
            operators = ("is", "is_not")
        elif name.endswith("id") and kind == "text":
            operators = ("is", "is_not", "contains", *_PRESENCE)
        long = name in (*schema.ANY_VALUE, "request", "response", "id")
        suggests = kind in ("pair", "text", "choice") and not long
        return FilterField(
            name, label_of(rows, name), kind, operators, names, name in quick, suggests
        )

    return {name: field(name) for name in order if name not in _LEFT_TO_SQL}


def _kind(sql_type: str, is_choice: bool) -> ControlKind:
    if is_choice:
        return "choice"
    kinds: dict[str, ControlKind] = {schema.JSON: "pair", schema.TIME: "time", schema.TEXT: "text"}
    return kinds.get(sql_type, "number")


def apply(rows: Selection, chosen: Sequence[Mapping[str, Any]]) -> Selection:
    """The rows that pass filters from the page, each a `field`, an `operator` and its `values`."""
    known = fields(rows) if chosen else {}
    for one in chosen:
        field = _find(known, one["field"])
        rows = rows.matching({field.name: _wanted(rows, field, one["operator"], one["values"])})
    return rows


def commonest(rows: Selection, name: str, search: str, key: str | None) -> list[tuple[Any, int]]:
    """The values of a field that most rows have, with their counts. Of pairs: keys, or a key's."""
    field, search = _find(fields(rows), name), search.strip()
    if field.kind == "pair":
        return _commonest_pairs(rows, field.name, search, key and key.strip())
    found = rows.with_columns(field.name).query(
        f"""select value, count(*)
        from (select {_ENTRIES.get(field.name, identifier(field.name))} as value from rows)
        where $search = '' or contains(lower(value::varchar), lower($search))
        group by value order by 2 desc, 1 limit {_MOST_VALUES}""",
        {"search": search},
    )
    return list(zip(*(column.to_pylist() for column in found.columns), strict=True))


def _commonest_pairs(
    rows: Selection, column: str, search: str, key: str | None
) -> list[tuple[Any, int]]:
    """From the first rows that could hold a match, since unpacking all would take seconds."""
    clues = [(search if key is None else key).rpartition(".")[2], search if key else ""]
    clues = [clue.lower() if re.fullmatch(r"[ -!#-\[\]-~]*", clue) else "" for clue in clues]
    sampled = rows.with_columns(column).query(
        f"""select text, count(*) from (
            select {identifier(column)}::varchar as text from rows
            where contains(lower(text), $first) and contains(lower(text), $second) limit {_SAMPLED}
        ) group by text""",
        {"first": clues[0], "second": clues[1]},
    )
    counts = Counter[str]()
    for text, count in zip(*(values.to_pylist() for values in sampled.columns), strict=True):
        for path, value in _leaves(json.loads(text)):
            found = path if key is None else to_text(value) if path == key else None
            if found and len(found) <= _SUGGESTED_LETTERS and search.lower() in found.lower():
                counts[found] += count
    return sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))[:_MOST_VALUES]


def _leaves(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict):
        yield ".".join(path), value
        return
    for key, inner in value.items():
        yield from _leaves(inner, (*path, key))


def _find(known: Mapping[str, FilterField], name: str) -> FilterField:
    if name not in known:
        raise InputError(f"There is no column {name!r} to filter on. {suggest(name, known)}")
    return known[name]


def _wanted(rows: Selection, field: FilterField, operator: str, values: Sequence[Any]) -> Any:
    """What `where` must be given. What was typed is taken as it was surely meant."""
    if operator not in field.operators:
        raise InputError(f"{field.label} has no test {operator!r}.")
    if operator in _PRESENCE:
        return None if operator == "missing" else filters.ne(None)
    if field.kind == "time":
        periods = sorted(_period(rows, text) for text in values)
        start, end = periods[0][0], max(end for _, end in periods)
        values = [start] if operator in ("ge", "lt") else [start, end]
        if operator in ("is", "is_not"):
            values = [filters.between(start, end)]
    elif field.kind == "number":
        values = sorted(_number(field, value) for value in values)
    elif field.kind == "pair":
        key, wanted = values[0], _one_or_any(_meanings(values[1]))
        values = [pair for text in _trimmed_or_not(key) for pair in _nestings(text, wanted)]
    elif operator == "contains":
        values = _trimmed_or_not(values[0])[:1]
    elif field.kind == "text":
        values = _trimmed_or_not(values[0])
    if operator not in ("is", "is_not"):
        return filters.Filter(operator, tuple(values))
    return _one_or_any(values) if operator == "is" else filters.ne(_one_or_any(values))


def _one_or_any(values: Sequence[Any]) -> Any:
    return values[0] if len(values) == 1 else list(values)


def _trimmed_or_not(text: str) -> list[str]:
    """A space at either end is usually a slip, but the rows may have it too."""
    return list(dict.fromkeys([text.strip() or text, text]))


def _meanings(text: str) -> list[Any]:
    """The values in metadata that a typed text may stand for."""
    found: list[Any] = [*_trimmed_or_not(text)]
    word = text.strip().lower()
    if word in ("true", "false"):
        return [word == "true", *dict.fromkeys([word.capitalize(), *found])]
    if word in ("none", "null"):
        return [None, *found]
    if re.fullmatch(r"-?(0|[1-9]\d{0,14})(\.\d+)?", word):
        return [json.loads(word), *found[1:]]
    return found


def _nestings(key: str, wanted: Any) -> list[dict[str, Any]]:
    """The pairs that a key may mean, as each dot may be a level or one of its own characters."""
    dots = [place for place, letter in enumerate(key) if letter == "."]
    splits = dots if len(dots) <= _MOST_DOTS else dots[:1]
    inner = ((key[:dot], pair) for dot in splits for pair in _nestings(key[dot + 1 :], wanted))
    return [{key: wanted}, *({outer: pair} for outer, pair in inner)]


def _period(rows: Selection, typed: str) -> tuple[str, str]:
    """The first and the last instant of a day, a minute or whatever a text names, in UTC."""
    text = typed.strip()
    with suppress(ValueError):
        if (instant := datetime.fromisoformat(text)).tzinfo:
            return (instant.astimezone(UTC).replace(tzinfo=None).isoformat(),) * 2
    # 02/03/2026 is one day in Europe and another in the US.
    if re.search(r"\d", text) and not re.match(r"\d\d?[-/.]\d", text):
        if not re.search(r"\d{4}", text):
            newest = rows.everything().query("select max(created_at) from rows")[0][0].as_py()
            text = f"{(newest or now()).year} {text}"
        with suppress(ValueError, OverflowError):
            period = pd.Period(text)
            start, end = (one.start_time.to_pydatetime() for one in (period, period + 1))
            return start.isoformat(), (end - timedelta(microseconds=1)).isoformat()
    raise InputError(
        f"{typed!r} is not clear as a time. Write it as 2026-03-02 or 2026-03-02 14:30."
    )


def _number(field: FilterField, text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise InputError(f"{field.label} takes a number, not {text!r}.")
    return int(number) if number.is_integer() and abs(number) < 2**53 else number
