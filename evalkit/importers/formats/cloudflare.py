"""Cloudflare AI Gateway: files of logs, and saved replies of its API."""

import dataclasses
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from evalkit.core.values import Row, parsed, to_json, to_text
from evalkit.importers.cells import SourceTable, SqlValue
from evalkit.importers.context import FileRecord
from evalkit.importers.formats.format import Format, FormatReader
from evalkit.models.providers import read_exchange, read_output
from evalkit.store import filters
from evalkit.store.schema import JSON, TEXT
from evalkit.store.sql import literal

NAME = "Cloudflare AI Gateway"
# These go to metadata only where they differ from the usual, so that it stays the user's own.
USUAL = {
    "path": "chat/completions",
    "step": 0,
    "custom_cost": False,
    "collect_log_payload": True,
    "model_type": "text",
    "request_content_type": "application/json",
    "response_content_type": "application/json",
}
_TELLING = ("path", "step", "custom_cost", "model_type", "request_content_type")


def _is_log(names: Collection[str]) -> bool:
    return {"id", "provider", "duration"} <= set(names) and any(key in names for key in _TELLING)


def recognize(table: SourceTable) -> SourceTable | None:
    """The table with its columns known, if its rows are logs as the API lists them."""
    if not _is_log(table.columns):
        return None
    unusual = ", ".join(
        f"{_unless_usual(cell, USUAL[name])} AS {cell.sql}"
        for name, cell in table.columns.items()
        if name in USUAL
    )
    return dataclasses.replace(
        table,
        format=f"{NAME} {table.format}",
        sql=f"SELECT * REPLACE ({unusual}) FROM ({table.sql})",
        known={"duration_ms": "duration", "request": "request_head", "response": "response_head"},
    )


def _unless_usual(cell: SqlValue, usual: object) -> str:
    # A spreadsheet saves false as FALSE.
    compared = {JSON: f"{cell.sql}::VARCHAR", TEXT: f"lower({cell.sql})"}.get(cell.type, cell.sql)
    spelled = to_json(usual) if cell.type == JSON else to_text(usual) or ""
    return f"CASE WHEN {compared} <> {literal(spelled)} THEN {cell.sql} END"


class Cloudflare(Format):
    """Saved replies and logs with bodies. Plain rows of logs are a table, which is faster."""

    name = "cloudflare"
    title = NAME

    def recognizes(self, first: Row, path: Path) -> bool:
        is_reply = isinstance(first.get("success"), bool) and "model" not in first
        if is_reply and (first["success"] is False and "errors" in first):
            return True
        if is_reply and isinstance(result := first.get("result"), list | dict):
            item = next(iter(result), None) if isinstance(result, list) else result
            return item is None or (
                isinstance(item, dict) and ("filters" in item or "provider" in item)
            )
        return _is_log(first) and not first.keys().isdisjoint(("request_head", "response_head"))

    def read(self, reader: FormatReader) -> None:
        logs: dict[str, Row] = {}
        listed = []
        for record in _items(reader):
            with reader.reading(record):
                if "filters" in record.value:
                    add_dataset(reader, record.value)
                else:  # A log's detail has more than its row in a list.
                    logs.setdefault(record.value["id"], {}).update(record.value)
                    listed.append(record)
        for record in listed:
            with reader.reading(record):
                reader.add_log(log(logs[record.value["id"]]))


def _items(reader: FormatReader) -> Iterator[FileRecord]:
    for record in reader.records():
        reply = record.value
        if "provider" in reply:
            yield record
        elif not reply.get("success"):
            reader.reject(record, f"it is an error reply: {reply.get('errors')!s:.300}.")
        elif isinstance(result := reply.get("result"), list):
            yield from record.parts(result, "result")
        else:
            yield record._replace(value=result or {})


def log(item: Row) -> Row:
    """A log of the API by our names, with its text if it came with whole bodies."""
    row = {
        key: value for key, value in item.items() if "_head" not in key and value != USUAL.get(key)
    }
    row["duration_ms"] = row.pop("duration", None)
    request, response = (
        parsed(item.get(f"{side}_head")) or None for side in ("request", "response")
    )
    whole_reply = item.get("response_head_complete", True)
    call = read_exchange(
        _innermost(request), response if whole_reply else None, url=item.get("path")
    )
    if call.usage.tokens_in and not (row.get("tokens_in") or row.get("cached")):
        row |= call.usage.columns() | {"cost": row.get("cost") or None}  # It counted none itself.
    return row | {
        "request": request,
        "response": call.body
        if isinstance(response, str) and not call.error and call.body
        else response,
        "input": call.input,
        "output": call.output or _other_output(response),
        "error": call.error if item.get("success") is False and whole_reply else None,
        "finish_reason": call.finish_reason,
        "tokens_cached": call.usage.cached,
        "tokens_reasoning": call.usage.reasoning,
    }


def _innermost(request: Any) -> Row | None:
    """The provider's own request. The universal endpoint wraps it, alone or in a list."""
    first = request[0] if isinstance(request, list) and request else request
    if isinstance(first, dict) and isinstance(first.get("query"), dict):
        return dict(first["query"])
    return first if isinstance(first, dict) else None


def _other_output(response: Any) -> Any:
    """The answer in a bare message, or in a reply of Workers AI."""
    match response:
        case {"role": "assistant"}:
            return read_output(response)
        case {"response": text} | {"result": {"response": text}}:
            return text
    return None


# Saved filters

GATEWAY = "cloudflare_gateway"  # The key in the metadata of a pulled log.
_COLUMNS = {
    "tokens": "tokens_total",
    "duration": "duration_ms",
    "metadata.key": "metadata_key",
    "metadata.value": "metadata_value",
}
_ORDERINGS = {"lt": filters.lt, "gt": filters.gt, "contains": filters.contains}


def add_dataset(reader: FormatReader, dataset: Row) -> None:
    """Add one of Cloudflare's datasets, which are saved filters, or note why it does not fit."""
    name = str(dataset.get("name") or dataset.get("id"))
    try:
        wanted = list(map(_filter, dataset["filters"]))
    except (LookupError, TypeError, ValueError) as error:
        reader.note(f"The dataset {name!r} was left out, as a filter does not fit: {error}")
        return
    if gateway := dataset.get("gateway_id"):
        # Only a pull knows a log's gateway, so logs from files count as any gateway's.
        wanted.insert(0, {"metadata": {GATEWAY: [gateway, None]}})
    reader.add_dataset(name, wanted, {"cloudflare_id": dataset.get("id") or name})


def _filter(given: Row) -> Row:
    key, operator = str(given["key"]), given["operator"]
    values = given["value"] if isinstance(given["value"], list) else [given["value"]]
    wanted: Any = [_value(key, value) for value in values]
    if operator not in ("eq", "neq"):
        wanted = [_ORDERINGS[operator](value) for value in wanted]
    if key in USUAL and any(_is_usual(key, operator, value) for value in values):
        wanted.append(None)  # The usual value is not stored.
    wanted = wanted[0] if len(wanted) == 1 else wanted
    wanted = filters.ne(wanted) if operator == "neq" else wanted
    return {"metadata": {key: wanted}} if key in USUAL else {_COLUMNS.get(key, key): wanted}


def _is_usual(key: str, operator: str, value: Any) -> bool:
    return str(value) in str(USUAL[key]) if operator == "contains" else bool(value == USUAL[key])


def _value(key: str, value: Any) -> Any:
    if key in ("success", "cached"):
        return str(value).lower() in ("true", "1")
    return (int(value or 0) or None) if key == "feedback" else value
