"""One page of logs or results, as the cells of a table."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from evalkit.analysis.columns import has_cases
from evalkit.analysis.groups import VARIANT
from evalkit.core.metric import Definition
from evalkit.core.values import to_text
from evalkit.display.formats import MISSING, shorten, shown, unit_of
from evalkit.display.scores import FIELDS, call_failed, stored_score
from evalkit.display.transcript import last_asked
from evalkit.display.views import payload
from evalkit.display.views.filters import label_of
from evalkit.display.views.payload import Payload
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


def read(
    rows: Selection, sort: str, descending: bool, page: int, alike: Collection[str]
) -> Payload:
    """The columns and the cells of a page, without the columns in which all rows are `alike`."""
    # Nearly all of a page's time goes into decompressing text, so the unused is not read.
    unread = [name for name in _NEVER_SHOWN if name in rows.columns() and name != sort]
    found = decode(rows.page(sort, descending, PAGE_SIZE, page * PAGE_SIZE, blank=unread))
    metrics = dict(list(rows.definitions().items())[:_MOST_METRICS])
    measured = measurements(rows, [row["id"] for row in found])
    types = rows.columns()
    filled = _filled(found, measured) - set(alike)
    names = [name for name in _columns(rows, list(metrics)) if name in filled or name == sort]

    def cell(row: Row, name: str) -> Payload:
        if name in metrics:
            return payload.pill(stored_score(row, name, measured[row["id"]].get(name, {})))
        return _cell(row, name)

    return {
        "columns": [_header(rows, name, types[name], metrics.get(name)) for name in names],
        "rows": [{"id": row["id"], "cells": [cell(row, name) for name in names]} for row in found],
    }


def measurements(rows: Selection, ids: Sequence[str]) -> dict[str, dict[str, Row]]:
    """For each id, the newest measurement of each metric that it has."""
    measured: dict[str, dict[str, Row]] = {row_id: {} for row_id in ids}
    if ids and rows.definitions():
        found = rows.store.sql(
            f"""select row_id, metric, {", ".join(FIELDS)} from metrics
            where row_id in (select unnest($ids)) order by created_at""",
            {"ids": list(ids)},
        )
        for one in found.to_pylist():
            measured[one["row_id"]][one["metric"]] = one
    return measured


def _columns(rows: Selection, metrics: list[str]) -> list[str]:
    if has_cases(rows):
        return [
            "scenario",
            *VARIANT,
            "input",
            "output",
            *metrics,
            "duration_ms",
            "cost",
            "feedback",
        ]
    usage = ["duration_ms", "tokens_total", "cost"]
    return ["created_at", "success", "model", "input", "output", *metrics, *usage, "feedback"]


def _filled(found: Sequence[Row], measured: Mapping[str, Mapping[str, Row]]) -> set[str]:
    """The columns in which some row of the page has something to show."""
    filled = {name for row in found for name, value in row.items() if value is not None}
    filled |= {name for one in measured.values() for name in one}
    return filled | ({"output", "success"} if "error" in filled else set())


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
    if name in schema.ANY_VALUE and value is not None:
        value = last_asked(value) if name == "input" else to_text(value)
    return {"text": shorten(shown(value, unit_of(name)), _CELL_LETTERS)}


def _status(row: Row) -> Payload:
    if call_failed(row):
        code = row["status_code"]
        return {"text": str(code) if code and code >= 400 else "error", "tone": "bad"}
    if row["cached"]:
        return {"text": "cached", "tone": "plain"}
    return {"text": "ok", "tone": "good"} if row["success"] else {"text": MISSING}
