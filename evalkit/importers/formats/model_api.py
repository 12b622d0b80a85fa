"""Recorded exchanges with any model API that evalkit knows, bare replies, and saved streams."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from evalkit.core.credentials import credentials_in, hide_credentials
from evalkit.core.values import Row, parsed, present, to_json
from evalkit.importers.context import MAX_ROW_BYTES, FileRecord
from evalkit.importers.files import suffix
from evalkit.importers.formats.format import Format, FormatReader
from evalkit.importers.formats.values import instant
from evalkit.models.prices import provider_of
from evalkit.models.providers import is_stream, read_exchange
from evalkit.models.providers.openai import UNFINISHED
from evalkit.models.providers.provider import Exchange

_REPLIES = ("chat.completion", "text_completion", "response")
_ENVELOPE = ("method", "url", "status", "request_body", "response_body", "request", "response")
_COUNTS_TOKENS = re.compile(r"[/:](count_tokens|countTokens|count-tokens|input_tokens)\b")
_UNIQUE_ID_LENGTH = 20  # Local servers use short ids, which repeat.


class ModelApi(Format):
    """A log for each exchange. A call that runs in the background is one, with all its polls."""

    name = "api"
    title = "Model API"
    endings = (".sse",)
    matches_columns = True

    def recognizes(self, first: Row, path: Path) -> bool:
        if _is_reply(first) or {"url", "request_body", "response_body"} <= first.keys():
            return True
        request = first.get("request")
        is_call = isinstance(request, dict) and "model" in request and "response" in first
        return is_call and first.keys().isdisjoint(("model", "tokens_in", "prompt_tokens", "cost"))

    def read(self, reader: FormatReader) -> None:
        unfinished: dict[str, Row] = {}
        for record in _records(reader):
            with reader.reading(record):
                given = {"response": record.value} if _is_reply(record.value) else record.value
                body = parsed(given["response_body" if "response_body" in given else "response"])
                if isinstance(body, dict) and body.get("object") == "response":
                    if body.get("status") in UNFINISHED:
                        unfinished.setdefault(body["id"], given)
                        continue
                    given = unfinished.pop(body["id"], given)
                if not _COUNTS_TOKENS.search(str(given.get("url"))):
                    reader.add_log(_log(reader, given, body))
        if unfinished:
            reader.note(f"Background calls that had not finished were left out: {len(unfinished)}.")


def _is_reply(value: Row) -> bool:
    return value.get("object") in _REPLIES or any(
        keys <= value.keys() for keys in ({"candidates", "usageMetadata"}, {"output", "stopReason"})
    )


def _records(reader: FormatReader) -> Iterator[FileRecord]:
    for path in reader.paths:
        if suffix(path) != ".sse":
            yield from reader.records(path)
            continue
        with reader.open(path) as file:
            text = file.read(MAX_ROW_BYTES)
        record = FileRecord({"response": re.sub("\r\n?", "\n", text)}, str(path))
        if is_stream(text) and len(text) < MAX_ROW_BYTES:
            yield record
        else:
            reader.reject(record, f"it is not a stream of events under {MAX_ROW_BYTES >> 20} MiB.")


def _log(reader: FormatReader, given: Row, body: Any) -> Row:
    url, status = given.get("url"), given.get("status")
    request = parsed(given.get("request_body", given.get("request")))
    if isinstance(status, int) and status >= 400 and body:  # The server may quote the key.
        keys = credentials_in([request, given.get("request_headers"), given.get("headers")])
        body = parsed(hide_credentials(body if isinstance(body, str) else to_json(body), keys))
    call = read_exchange(request, body, status if isinstance(status, int) else None, url)
    headers = {key.lower(): value for key, value in (given.get("response_headers") or {}).items()}
    reply_id = str(call.body.get("id") or "")
    own = present(
        id=reply_id if len(reply_id) >= _UNIQUE_ID_LENGTH else None,
        # Not the call's duration, which also has the network and any queue.
        server_ms=headers.get("openai-processing-ms"),
    )
    rest = {k: v for k, v in given.items() if k not in _ENVELOPE and not k.endswith("headers")}
    return call_columns(reader, call, provider_of(url) if url else None) | own | rest


def call_columns(
    reader: FormatReader, call: Exchange, provider: str | None, *, batch: bool = False
) -> Row:
    """The columns of a log that its bodies decide, with its time and its cost."""
    usage = call.body.get("usage") or {}
    if any(isinstance(count, str) for name, count in usage.items() if name.endswith("_tokens")):
        raise TypeError("its token counts are text, not numbers")
    at = instant(call.body.get("created") or call.body.get("created_at"))
    columns = call.columns() | {"provider": provider, "created_at": at}
    if call.reported_cost is None:
        # The user's own price is what they pay, in a batch too.
        is_halved = batch and call.model not in reader.prices
        columns["cost"], columns["cost_source"] = call.cost(provider, at, reader.prices, is_halved)
    return columns
