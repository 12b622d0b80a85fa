"""One result or log as the plain data that a report holds, with long texts cut."""

from collections.abc import Iterator, Sequence
from typing import Any

from evalkit.core.values import plain
from evalkit.display.charts.frames import variant_name
from evalkit.display.formats import counted, quantity, shown, unit_of
from evalkit.display.transcript import Turn, readable, transcript
from evalkit.store.views import field

Record = dict[Any, Any]

MOST_LETTERS, MOST_TURNS = 4000, 60
_METRIC_FIELDS = ("value", "label", "passed", "reason", "error", "kind")
_AS_STORED = ("id", "execution", "scenario", "iteration", "status", "tags", "duration_ms", "cost")
_TEXTS = ("input", "output", "expected", "error", "context", "retrieved", "metadata")


def metric_columns(metrics: Sequence[str]) -> dict[str, str]:
    """The aliases, with their SQL, under which `record_of` expects a row's metrics."""
    return {
        f"metric_{index}_{name}": field(metric, name)
        for index, metric in enumerate(metrics)
        for name in _METRIC_FIELDS
    }


def record_of(row: Record, setup: Sequence[str], metrics: Sequence[str]) -> Record:
    """A decoded row, without the fields in which it has nothing."""
    record = {name: row.get(name) for name in _AS_STORED}
    record |= {name: clipped(row[name]) for name in _TEXTS if row.get(name) not in (None, {})}
    spent = (name for name in ("duration_ms", "cost") if row[name] is not None)
    time = [f"{shown(row['created_at'])} UTC"] if row["created_at"] else []
    record |= {
        "variant": variant_name(row, setup) if setup else None,
        "facts": " · ".join([*time, *(quantity(row[name], unit_of(name)) for name in spent)]),
        "metrics": list(_metrics(row, metrics)),
        "transcript": _transcript(row),
    }
    return {name: value for name, value in record.items() if value not in (None, [])}


def clipped(value: Any, limit: int = MOST_LETTERS) -> str:
    """A value as text. A long one keeps its start and its end, where the answer tends to be."""
    text = readable(plain(value))
    gap = f"\n[… {len(text) - limit:,} characters left out …]\n"
    if len(text) <= limit + len(gap):
        return text
    return text[: limit // 2] + gap + text[-(limit // 2) :]


def _transcript(row: Record) -> list[Record]:
    """The conversation, if there is more to it than the input and the output."""
    turns = transcript(row)
    exchange = [Turn("user", readable(row["input"])), Turn("assistant", readable(row["output"]))]
    if turns in (exchange, exchange[:1], exchange[1:]):
        return []
    if (extra := len(turns) - MOST_TURNS) > 0:
        gap = Turn("…", f"[{counted(extra, 'turn')} left out]")
        turns = [*turns[: MOST_TURNS // 2], gap, *turns[-(MOST_TURNS // 2) :]]
    return [
        {
            "role": turn.role,
            "text": clipped(turn.text),
            "tool_calls": [
                {"name": call.name, "arguments": clipped(call.arguments)}
                for call in turn.tool_calls
            ],
        }
        for turn in turns
    ]


def _metrics(row: Record, metrics: Sequence[str]) -> Iterator[Record]:
    for index, name in enumerate(metrics):
        value, label, passed, reason, error, kind = (
            row[f"metric_{index}_{part}"] for part in _METRIC_FIELDS
        )
        if label is not None:
            value = text = clipped(label, 200)
        elif kind == "pass_fail" and passed is not None:
            text = "pass" if passed else "fail"
        else:
            text = quantity(value, unit_of(name))
        if value is not None or error is not None:
            record = {"name": name, "value": value, "text": text, "passed": passed}
            record |= {"reason": reason and clipped(reason), "error": error and clipped(error)}
            yield {key: part for key, part in record.items() if part is not None}
