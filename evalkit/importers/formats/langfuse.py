"""Langfuse traces and observations, as its pages download them and its API lists them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from evalkit.core.credentials import body_without_credentials
from evalkit.importers.context import ImportContext
from evalkit.importers.files import Document
from evalkit.importers.formats.format import (
    Format,
    Json,
    Row,
    elapsed_ms,
    instant,
    parsed,
    present,
    read_documents,
    score,
    total,
    usage_columns,
)
from evalkit.importers.formats.messages import as_input, as_output
from evalkit.models.prices import Usage
from evalkit.models.providers import read_exchange

_CALLS = ("GENERATION", "EMBEDDING")


def _recognizes(first: Json) -> bool:
    return any({"traceId", "startTime", "type"} <= item.keys() for item in _observations(first)[:1])


def _observations(document: Json) -> list[Json]:
    listed = document.get("observations", document.get("data"))
    items = listed if isinstance(listed, list) else [document]
    return [_camel_case(item) for item in items if isinstance(item, dict)]


def _camel_case(item: Json) -> Json:
    # Exports to blob storage spell the keys with underscores.
    return {re.sub("_(.)", lambda gap: gap[1].upper(), key): value for key, value in item.items()}


def _read(paths: Sequence[Path], ctx: ImportContext) -> Iterator[Row]:
    traces: dict[str, Json] = {}
    observations: dict[str, dict[str, Document]] = defaultdict(dict)
    for document, place in read_documents(paths, ctx):
        with ctx.problems.reading(place):
            if "observations" in document:
                trace = document.get("trace", document)
                traces[trace["id"]] = trace
            for item in _observations(document):
                at = place.at(f"observation {item['id']}")
                observations[item["traceId"]][item["id"]] = Document(item, at)
    for trace_id, members in observations.items():
        trace, calls = traces.get(trace_id, {}), _calls(members)
        for item, place in calls:
            with ctx.problems.reading(place):
                # A trace's scores are about its final answer, and count once.
                subjects = {item["id"]}
                if item is calls[-1].value:
                    subjects |= {None, *members.keys() - {call["id"] for call, _ in calls}}
                details = _scores(trace.get("scores") or (), subjects)
                yield Row("logs", _log(ctx, trace, item) | {"metric_details": details}, place)


def _calls(members: dict[str, Document]) -> list[Document]:
    """The generations in order of time, without those that only wrap others."""
    calls = {key: member for key, member in members.items() if member.value.get("type") in _CALLS}
    wrappers = {call.get("parentObservationId") for call, _ in calls.values()}
    leaves = (call for key, call in calls.items() if key not in wrappers)
    return sorted(leaves, key=lambda call: str(call.value.get("endTime") or ""))


def _log(ctx: ImportContext, trace: Json, item: Json) -> Json:
    start = instant(item["startTime"])
    model = item.get("model") or item.get("providedModelName")
    cost = (parsed(item.get("costDetails")) or {}).get("total")
    if cost is None:  # These are 0 where Langfuse knows no price.
        cost = item.get("totalCost") or item.get("calculatedTotalCost") or None
    given = parsed(item.get("input"))
    if isinstance(given, dict):  # The call's arguments.
        given = given.get("messages", body_without_credentials(given))
    return usage_columns(ctx, _usage(item), model, None, start, cost) | {
        "id": item["id"],
        "event_id": item["traceId"],
        "request_type": "embeddings" if item["type"] == "EMBEDDING" else "chat",
        "error": (item.get("statusMessage") or "Error") if item.get("level") == "ERROR" else None,
        "duration_ms": elapsed_ms(start, instant(item.get("endTime"))),
        "ttft_ms": elapsed_ms(start, instant(item.get("completionStartTime"))),
        "input": as_input(given),
        "output": _output(parsed(item.get("output"))),
        "metadata": present(
            name=item.get("name"),
            environment=item.get("environment"),
            prompt=item.get("promptName"),
            prompt_version=item.get("promptVersion"),
            trace=trace.get("name"),
            user=trace.get("userId"),
            session=trace.get("sessionId"),
            tags=trace.get("tags"),
        )
        | _own_metadata(trace)
        | _own_metadata(item),
    }


def _own_metadata(item: Json) -> Json:
    metadata = parsed(item.get("metadata"))
    instrumentation = ("attributes", "resourceAttributes", "scope", "tools")
    entries = metadata.items() if isinstance(metadata, dict) else ()
    return {key: value for key, value in entries if key not in instrumentation}


def _usage(item: Json) -> Usage:
    # Kinds of token are counted apart: `input` leaves out `input_cached_tokens`.
    counts = parsed(item.get("usageDetails")) or item.get("usage") or {}

    def count(pattern: str) -> Any:
        return total(n for key, n in counts.items() if re.search(pattern, key))

    if not count("^(input|output|total)$"):
        return Usage()
    return Usage(
        tokens_in=count("input"),
        tokens_out=count("output"),
        tokens_total=count("^total$"),
        cached=count("cached|cache_read"),
        cache_write=count("cache_creation|cache_write"),
        reasoning=count("reasoning"),
    )


def _output(output: Any) -> Any:
    if isinstance(output, dict) and ("choices" in output or isinstance(output.get("output"), list)):
        return read_exchange(None, output).output
    return as_output(output)


def _scores(scores: Sequence[Json], subjects: set[Any]) -> list[Json] | None:
    newest = {}
    for given in sorted(scores, key=lambda given: str(given.get("timestamp"))):
        if given.get("observationId") in subjects:
            kind, value = given.get("dataType"), given.get("value")
            if kind == "BOOLEAN":
                value = bool(value)
            elif kind in ("CATEGORICAL", "TEXT"):
                value = given.get("stringValue")
            elif value is not None:
                value = float(value)
            entry = score(given["name"], value, reason=given.get("comment"))
            newest[entry["metric"]] = entry
    return list(newest.values()) or None


LANGFUSE = Format("Langfuse", "logs", _recognizes, _read)
