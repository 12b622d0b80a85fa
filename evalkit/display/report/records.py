"""One result or log as the plain data that a report holds, with long texts cut."""

from collections.abc import Iterator, Sequence
from typing import Any

from evalkit.display.charts.frames import variant_name
from evalkit.display.formats import quantity, shorten, shown, unit_of
from evalkit.display.scores import FIELDS, stored_score
from evalkit.display.transcript import (
    Turn,
    abridged,
    clipped,
    last_asked,
    readable,
    transcript,
    turn_records,
)
from evalkit.store.views import field

Record = dict[Any, Any]

MOST_LETTERS, _MOST_TURNS, _ASKED_LETTERS = 4000, 60, 200
_AS_STORED = ("id", "execution", "scenario", "iteration", "status", "tags", "duration_ms", "cost")
_TEXTS = ("input", "output", "expected", "error", "context", "retrieved", "metadata")


def metric_columns(metrics: Sequence[str]) -> dict[str, str]:
    """The aliases, with their SQL, under which `record_of` expects a row's metrics."""
    return {
        f"metric_{index}_{name}": field(metric, name)
        for index, metric in enumerate(metrics)
        for name in FIELDS
    }


def record_of(row: Record, setup: Sequence[str], metrics: Sequence[str]) -> Record:
    """A decoded row, without the fields in which it has nothing."""
    record = {name: row.get(name) for name in _AS_STORED}
    record |= {
        name: clipped(row[name], MOST_LETTERS) for name in _TEXTS if row.get(name) not in (None, {})
    }
    spent = (name for name in ("duration_ms", "cost") if row[name] is not None)
    time = [f"{shown(row['created_at'])} UTC"] if row["created_at"] else []
    record |= {
        "variant": variant_name(row, setup) if setup else None,
        "facts": " · ".join([*time, *(quantity(row[name], unit_of(name)) for name in spent)]),
        "asked": _asked(row["input"]),
        "metrics": list(_metrics(row, metrics)),
        "transcript": _transcript(row),
    }
    return {name: value for name, value in record.items() if value not in (None, [])}


def _asked(value: Any) -> str | None:
    """The last question of a conversation. Any other input speaks for itself."""
    return shorten(last_asked(value), _ASKED_LETTERS) if isinstance(value, list) else None


def _transcript(row: Record) -> list[Record]:
    """The conversation, if there is more to it than the input and the output."""
    turns = transcript(row)
    exchange = [Turn("user", readable(row["input"])), Turn("assistant", readable(row["output"]))]
    if turns in (exchange, exchange[:1], exchange[1:]):
        return []
    return turn_records(abridged(turns, _MOST_TURNS), MOST_LETTERS)


def _metrics(row: Record, metrics: Sequence[str]) -> Iterator[Record]:
    for index, name in enumerate(metrics):
        stored = {part: row[f"metric_{index}_{part}"] for part in FIELDS}
        if all(stored[part] is None for part in ("value", "label", "error")):
            continue
        score = stored_score(row, name, stored)
        record: Record = {"name": name, "text": score.text}
        if score.error:
            record["error"] = clipped(stored["error"] or "The call failed.", MOST_LETTERS)
        else:
            record["value"] = stored["value"] if stored["label"] is None else score.text
            record["passed"] = score.passed
            record["reason"] = stored["reason"] and clipped(stored["reason"], MOST_LETTERS)
        yield {key: part for key, part in record.items() if part is not None}
