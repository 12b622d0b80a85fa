"""Cloudflare AI Gateway: files of logs, and saved replies of its API."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from evalkit.core.values import to_json, to_text
from evalkit.importers.cells import SourceTable, SqlValue
from evalkit.importers.context import ImportContext
from evalkit.importers.files import Document
from evalkit.importers.formats.format import Format, Json, Row, parsed, read_documents
from evalkit.importers.formats.messages import as_input, as_output
from evalkit.models.providers import read_exchange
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


def _recognizes(first: Json) -> bool:
    is_reply = isinstance(first.get("success"), bool) and "model" not in first
    if is_reply and (first["success"] is False and "errors" in first):
        return True
    if is_reply and isinstance(result := first.get("result"), list | dict):
        item = next(iter(result), None) if isinstance(result, list) else result
        return item is None or (
            isinstance(item, dict) and ("filters" in item or "provider" in item)
        )
    return _is_log(first) and "request_head" in first


def _read(paths: Sequence[Path], ctx: ImportContext) -> Iterator[Row]:
    logs: dict[str, Document] = {}
    for item, place in _items(paths, ctx):
        with ctx.problems.reading(place):
            if "filters" in item:
                yield Row("datasets", item, place)
            elif (earlier := logs.get(item["id"])) is None:
                logs[item["id"]] = Document(item, place)
            else:  # A log's detail has more than its row in a list.
                earlier.value.update(item)
                yield Row("repeats", {}, place)
    for item, place in logs.values():
        with ctx.problems.reading(place):
            yield Row("logs", log(item), place)


def _items(paths: Sequence[Path], ctx: ImportContext) -> Iterator[Document]:
    for reply, place in read_documents(paths, ctx):
        if "provider" in reply:
            yield Document(reply, place)
        elif not reply.get("success"):
            ctx.problems.report(place, f"it is an error reply: {reply.get('errors')!s:.300}.")
        elif isinstance(result := reply.get("result"), list):
            yield from (Document(item, place.at(f"result {n}")) for n, item in enumerate(result, 1))
        else:
            yield Document(reply.get("result") or {}, place)


def log(item: Json) -> Json:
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
    return row | {
        "request": request,
        "response": call.body
        if isinstance(response, str) and not call.error and call.body
        else response,
        "input": _input(_innermost(request)) or call.input,
        "output": call.output or _other_output(response),
        "error": call.error if item.get("success") is False and whole_reply else None,
        "tokens_cached": call.usage.cached,
        "tokens_reasoning": call.usage.reasoning,
    }


def _innermost(request: Any) -> Json | None:
    """The provider's own request. The universal endpoint wraps it, alone or in a list."""
    first = request[0] if isinstance(request, list) and request else request
    if isinstance(first, dict) and isinstance(first.get("query"), dict):
        return dict(first["query"])
    return first if isinstance(first, dict) else None


def _input(request: Json | None) -> Any:
    """The conversation of a request to Anthropic or Google."""
    match request:
        case {"system": system, "messages": list(messages)}:
            return as_input([{"role": "system", "content": system}, *messages])
        case {"contents": list(turns)}:
            return as_input([{"role": "user", **turn} for turn in turns])
    return None


def _other_output(response: Any) -> Any:
    """The answer of Anthropic, Google or Workers AI."""
    match response:
        case {"role": "assistant", "content": list()}:
            return as_output(response)
        case {"candidates": [{"content": dict(message)}, *_]}:
            return as_output({"role": "model", **message})
        case {"response": text} | {"result": {"response": text}}:
            return text
    return None


CLOUDFLARE = Format(NAME, "logs", _recognizes, _read)
