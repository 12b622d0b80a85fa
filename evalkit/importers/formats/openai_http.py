"""Recorded exchanges with OpenAI-compatible APIs, bare replies, and saved event streams."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from evalkit.core.credentials import credentials_in, hide_credentials
from evalkit.core.values import to_json
from evalkit.importers.context import MAX_ROW_BYTES, ImportContext, Location
from evalkit.importers.files import Document, open_text, suffix
from evalkit.importers.formats.format import (
    Format,
    Json,
    Row,
    call_columns,
    instant,
    parsed,
    present,
    read_documents,
)
from evalkit.models.prices import provider_of
from evalkit.models.providers import is_stream, read_exchange

_REPLIES = ("chat.completion", "text_completion", "response")
_ENVELOPE = ("method", "url", "status", "request_body", "response_body", "request", "response")
_COUNTS_TOKENS = re.compile(r"[/:](count_tokens|countTokens|count-tokens|input_tokens)\b")
_UNIQUE_ID_LENGTH = 20  # Local servers use short ids, which repeat.


def _recognizes(first: Json) -> bool:
    if first.get("object") in _REPLIES or {"url", "request_body", "response_body"} <= first.keys():
        return True
    request = first.get("request")
    is_call = isinstance(request, dict) and "model" in request and "response" in first
    return is_call and first.keys().isdisjoint(("model", "tokens_in", "prompt_tokens", "cost"))


def _read(paths: Sequence[Path], ctx: ImportContext) -> Iterator[Row]:
    unfinished: dict[str, Json] = {}
    for record, place in _records(paths, ctx):
        with ctx.problems.reading(place):
            exchange = {"response": record} if record.get("object") in _REPLIES else record
            body = parsed(exchange["response_body" if "response_body" in exchange else "response"])
            if isinstance(body, dict) and body.get("object") == "response":
                # A background call is one request, then polls until it is done.
                if body.get("status") in ("queued", "in_progress"):
                    unfinished.setdefault(body["id"], exchange)
                    continue
                exchange = unfinished.pop(body["id"], exchange)
            if not _COUNTS_TOKENS.search(str(exchange.get("url"))):
                yield Row("logs", _log(ctx, exchange, body), place)
    if unfinished:
        ctx.problems.note(
            f"Background calls that had not finished were left out: {len(unfinished)}."
        )


def _records(paths: Sequence[Path], ctx: ImportContext) -> Iterator[Document]:
    for path in paths:
        if suffix(path) != ".sse":
            yield from read_documents([path], ctx)
            continue
        with open_text(path, ctx.options.encoding) as file:
            text = file.read(MAX_ROW_BYTES)
        if is_stream(text) and len(text) < MAX_ROW_BYTES:
            yield Document({"response": re.sub("\r\n?", "\n", text)}, Location(str(path)))
        else:
            limit = f"{MAX_ROW_BYTES >> 20} MiB"
            ctx.problems.report(Location(str(path)), f"it is not a stream of events under {limit}.")


def _log(ctx: ImportContext, exchange: Json, body: Any) -> Json:
    url, status = exchange.get("url"), exchange.get("status")
    request = parsed(exchange.get("request_body", exchange.get("request")))
    if isinstance(status, int) and status >= 400 and body:  # The server may quote the key.
        keys = credentials_in([request, exchange.get("request_headers"), exchange.get("headers")])
        body = parsed(hide_credentials(body if isinstance(body, str) else to_json(body), keys))
    call = read_exchange(request, body, status if isinstance(status, int) else None, url)
    at = instant(call.body.get("created") or call.body.get("created_at"))
    headers = {
        key.lower(): value for key, value in (exchange.get("response_headers") or {}).items()
    }
    reply_id = str(call.body.get("id") or "")
    own = present(
        id=reply_id if len(reply_id) >= _UNIQUE_ID_LENGTH else None,
        # Not the call's duration, which also has the network and any queue.
        server_ms=headers.get("openai-processing-ms"),
        finish_reason=call.finish_reason,
    )
    rest = {k: v for k, v in exchange.items() if k not in _ENVELOPE and not k.endswith("headers")}
    columns = call_columns(ctx, call, provider_of(url) if url else None, at)
    return {key: value for key, value in columns.items() if value is not None} | own | rest


OPENAI_HTTP = Format("OpenAI API", "logs", _recognizes, _read, open_ended=True)
