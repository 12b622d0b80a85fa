"""One page of logs or results, as the cells of a table."""

from collections.abc import Mapping, Sequence
from typing import Any

from evalkit.analysis.columns import has_cases
from evalkit.core.metric import Definition
from evalkit.core.values import to_text
from evalkit.display.explorer import payload
from evalkit.display.explorer.fields import label_of
from evalkit.display.explorer.payload import Payload
from evalkit.display.formats import MISSING, shorten, shown, unit_of
from evalkit.display.transcript import transcript
from evalkit.store import schema
from evalkit.store.encoding import decode
from evalkit.store.selection import Selection

PAGE_SIZE = 15
_MOST_METRICS = 20
_CELL_LETTERS = 160
_HEADERS = {
    "duration_ms": "Duration",
    "cost": "Cost",
    "tokens_total": "Tokens",
    "feedback": "Rated",
}
_NEVER_SHOWN = ("request", "response", "metadata", "messages", "context", "retrieved")
_MARKS = {1: "up", -1: "down"}

Row = dict[str, Any]


def read(rows: Selection, sort: str, descending: bool, page: int) -> Payload:
    """The columns and the cells of a page."""
    # Nearly all of a page's time goes into decompressing text, so the unused is not read.
    unread = [name for name in _NEVER_SHOWN if name in rows.columns() and name != sort]
    found = decode(rows.page(sort, descending, PAGE_SIZE, page * PAGE_SIZE, blank=unread))
    metrics = dict(list(rows.definitions().items())[:_MOST_METRICS])
    measured = measurements(rows, [row["id"] for row in found], list(metrics))
    types = rows.columns()
    names = _columns(rows, list(metrics), found, measured, sort)

    def cell(row: Row, name: str) -> Payload:
        if name in metrics:
            # As in a summary, a result whose call failed is an error, whatever is stored.
            failure = {"error": row["error"]} if has_cases(rows) and row["error"] else {}
            return metric_cell(measured[row["id"]].get(name, {}) | failure)
        return _cell(row, name)

    return {
        "columns": [_header(rows, name, types[name], metrics.get(name)) for name in names],
        "rows": [{"id": row["id"], "cells": [cell(row, name) for name in names]} for row in found],
    }


def measurements(
    rows: Selection, ids: Sequence[str], metrics: Sequence[str]
) -> dict[str, dict[str, Row]]:
    """For each id, the newest value, reason and error of each metric that it has."""
    measured: dict[str, dict[str, Row]] = {row_id: {} for row_id in ids}
    if ids and metrics:
        found = rows.store.sql(
            """select row_id, metric, value, label, passed, reason, error, kind from metrics
            where row_id in (select unnest($ids)) order by created_at""",
            {"ids": list(ids)},
        )
        for one in found.to_pylist():
            measured[one["row_id"]][one["metric"]] = one
    return measured


def metric_cell(measurement: Mapping[str, Any]) -> Payload:
    """A stored metric as text and a tone."""
    kind = measurement.get("kind")
    return payload.score(
        measurement.get("label" if kind == "label" else "value"),
        measurement.get("passed"),
        pass_fail=kind == "pass_fail",
        error=measurement.get("error") is not None,
    )


def _columns(
    rows: Selection,
    metrics: list[str],
    found: Sequence[Row],
    measured: Mapping[str, Mapping[str, Row]],
    sort: str,
) -> list[str]:
    if has_cases(rows):
        names = ["scenario", "execution", "target", "model", "prompt", "output", *metrics]
        names += ["duration_ms", "cost", "feedback"]
    else:
        names = ["created_at", "success", "model", "input", "output", *metrics]
        names += ["duration_ms", "tokens_total", "cost", "feedback"]
    filled = {name for row in found for name, value in row.items() if value is not None}
    filled |= {name for one in measured.values() for name in one}
    filled |= {"output"} if "error" in filled else set()
    return [name for name in names if name in filled or name == sort]


def _header(
    rows: Selection, name: str, sql_type: str, ways: Sequence[Definition] | None
) -> Payload:
    kinds = {schema.TIME: "time", schema.TEXT: "text", schema.FLAG: "text"}
    pills = name == "feedback" or (ways and ways[0].kind == "pass_fail")
    return {
        "name": name,
        "label": _HEADERS.get(name) or label_of(rows, name),
        "kind": "text" if pills else kinds.get(sql_type, "number"),
    }


def _cell(row: Row, name: str) -> Payload:
    value = row[name]
    if name == "success":
        return _status(row)
    if name == "feedback":
        return {"text": f"thumbs {_MARKS[value]}", "mark": _MARKS[value]} if value in _MARKS else {}
    if name == "output" and row["error"] is not None:
        return {"text": shorten(row["error"], _CELL_LETTERS), "tone": "bad"}
    if name == "input" and isinstance(value, list):
        # Conversations tend to begin alike. What tells them apart is the last thing asked.
        asked = [turn.text for turn in transcript({"input": value}) if turn.role == "user"]
        value = asked[-1] if asked else value
    if name in schema.ANY_VALUE:
        value = to_text(value)
    return {"text": shorten(shown(value, unit_of(name)), _CELL_LETTERS)}


def _status(row: Row) -> Payload:
    if row["success"] is False or (row["success"] is None and row["error"] is not None):
        code = row["status_code"]
        return {"text": str(code) if code and code >= 400 else "error", "tone": "bad"}
    if row["cached"]:
        return {"text": "cached", "tone": "plain"}
    return {"text": "ok", "tone": "good"} if row["success"] else {"text": MISSING}
