"""LiteLLM's standard logging payloads, and the rows of its spend log."""

from pathlib import Path

from evalkit.core.values import Row, parsed, present
from evalkit.importers.formats.format import Format, FormatReader
from evalkit.importers.formats.values import elapsed_ms, instant
from evalkit.models.providers import read_exchange

_KEPT = ("model_group", "request_tags", "end_user", "user", "team_id", "session_id")
_COUNTS = {
    "tokens_in": "prompt_tokens",
    "tokens_out": "completion_tokens",
    "tokens_total": "total_tokens",
}


class LiteLLM(Format):
    """A log for each payload or row."""

    name = "litellm"
    title = "LiteLLM"

    def recognizes(self, first: Row, path: Path) -> bool:
        return {"call_type", "startTime"} <= (_page(first) or [first])[0].keys()

    def read(self, reader: FormatReader) -> None:
        for whole in reader.records():
            for record in list(whole.parts(_page(whole.value), "row")) or [whole]:
                with reader.reading(record):
                    reader.add_log(_log(record.value))


def _page(document: Row) -> list[Row]:
    page = document.get("data")
    return page if isinstance(page, list) and page and isinstance(page[0], dict) else []


def _log(record: Row) -> Row:
    # The spend log holds JSON in strings, "{}" for text that was not kept, and "None".
    metadata = parsed(record.get("metadata")) or {}
    messages, response = parsed(record.get("messages")), parsed(record.get("response"))
    request = present(**record.get("model_parameters") or {}, messages=messages)
    if isinstance(sent := parsed(record.get("proxy_server_request")), dict) and not messages:
        request = sent.get("body", sent)
    call = read_exchange(request, response if isinstance(response, dict) else None)
    failure = record.get("error_information") or metadata.get("error_information") or {}
    failed = record.get("status") == "failure"
    code = str(failure.get("error_code"))
    start = instant(record["startTime"])
    first_token = instant(record.get("completionStartTime")) if record.get("stream") else None
    return call.columns() | {
        "id": record.get("id") or record["request_id"],
        "event_id": record.get("trace_id"),
        "created_at": start,
        "provider": record.get("custom_llm_provider"),
        "model": record["model"],
        "request_type": "embeddings"
        if "embedding" in record["call_type"]
        else call.api.request_type,
        "success": not failed,
        "status_code": int(code) if failed and code.isdigit() else None,
        "error": (record.get("error_str") or failure.get("error_message")) if failed else None,
        "cached": str(record.get("cache_hit")).lower() == "true",
        # Its own response_time stops at the first token of a stream.
        "duration_ms": elapsed_ms(start, instant(record.get("endTime"))),
        "ttft_ms": elapsed_ms(start, first_token),
        **{
            ours: record.get(theirs) or call.usage.columns()[ours] or record.get(theirs)
            for ours, theirs in _COUNTS.items()
        },
        "cost": record.get("response_cost", record.get("spend")),
        "output": response if isinstance(response, str) else call.output,
        "metadata": _metadata(record, metadata) or None,
    }


def _metadata(record: Row, metadata: Row) -> Row:
    kept = present(
        **{key: parsed(record.get(key)) for key in _KEPT},
        team=metadata.get("user_api_key_team_alias"),
        key_alias=metadata.get("user_api_key_alias"),
    )
    own: Row = (metadata.get("requester_metadata") or {}) | (
        metadata.get("spend_logs_metadata") or {}
    )
    return kept | {key: value for key, value in own.items() if key != "headers"}
