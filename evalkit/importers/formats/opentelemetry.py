"""Traces in OTLP JSON, in Tempo's exports and in Jaeger's."""

import base64
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from evalkit.core.values import Row
from evalkit.importers.context import FileRecord
from evalkit.importers.formats.format import Format, FormatReader
from evalkit.models.spans import Span, log_of, model_calls


class OpenTelemetry(Format):
    """A log for each call to a model."""

    name = "opentelemetry"
    title = "OpenTelemetry"

    def recognizes(self, first: Row, path: Path) -> bool:
        match first.get("trace", first):
            case {"resourceSpans": list()} | {"batches": [{"resource": _}, *_]}:
                return True
            case {"traceID": _, "spans": _} | {"data": [{"traceID": _, "spans": _}, *_]}:
                return True
        return False

    def read(self, reader: FormatReader) -> None:
        traces: dict[str, dict[str, FileRecord]] = defaultdict(dict)
        for whole in reader.records():
            with reader.reading(whole):
                content = whole.value.get("trace", whole.value)
                is_otlp = "resourceSpans" in content or "batches" in content
                listed = _otlp_spans(content) if is_otlp else _jaeger_spans(content)
                for record in whole.parts(listed, "span"):
                    with reader.reading(record):
                        span = (_otlp if is_otlp else _jaeger)(*record.value)
                        traces[span.trace][span.id] = record._replace(value=span)
        for records in traces.values():
            with reader.reading(next(iter(records.values()))):
                for call in model_calls({id: record.value for id, record in records.items()}):
                    with reader.reading(records[call.id]):
                        reader.add_log(log_of(call, reader.prices))


def _otlp_spans(content: Row) -> Iterator[tuple[Row, str, str | None]]:
    for batch in content.get("resourceSpans") or content.get("batches") or ():
        resource = _attributes((batch.get("resource") or {}).get("attributes"))
        for group in batch.get("scopeSpans") or batch.get("instrumentationLibrarySpans") or ():
            scope = group.get("scope") or group.get("instrumentationLibrary") or {}
            for span in group.get("spans") or ():
                yield span, scope.get("name", ""), resource.get("service.name")


def _otlp(span: Row, scope: str, service: str | None) -> Span:
    status, attributes = span.get("status") or {}, _attributes(span.get("attributes"))
    failed = status.get("code") in (2, "STATUS_CODE_ERROR") or "error.type" in attributes
    return Span(
        trace=_hexadecimal(span["traceId"]),
        id=_hexadecimal(span["spanId"]),
        parent=_hexadecimal(span.get("parentSpanId") or ""),
        name=span.get("name", ""),
        scope=scope,
        service=service,
        start=int(span["startTimeUnixNano"]),
        end=int(span["endTimeUnixNano"]),
        error=(status.get("message") or attributes.get("error.type", "Error")) if failed else None,
        attributes=attributes,
    )


def _attributes(pairs: list[Row] | None) -> Row:
    return {pair["key"]: _value(pair.get("value") or {}) for pair in pairs or ()}


def _value(wrapped: Row) -> Any:
    match wrapped:
        case {"intValue": number}:
            return int(number)
        case {"arrayValue": array}:
            return [_value(item) for item in array.get("values", ())]
        case {"kvlistValue": pairs}:
            return _attributes(pairs.get("values"))
    return next(iter(wrapped.values()), None)


def _hexadecimal(identifier: str) -> str:
    """An id as tracing tools show it. Protobuf's JSON has it in base64."""
    if re.fullmatch("[0-9a-fA-F]*", identifier):
        return identifier.lower()
    return base64.b64decode(identifier).hex() if identifier.endswith("=") else identifier


def _jaeger_spans(content: Row) -> Iterator[tuple[Row, str, str | None]]:
    for trace in content.get("data", [content]):
        for span in trace["spans"]:
            process = (trace.get("processes") or {}).get(span.get("processID"), {})
            yield span, "", process.get("serviceName")


def _jaeger(span: Row, scope: str, service: str | None) -> Span:
    tags = {tag["key"]: tag.get("value") for tag in span.get("tags") or ()}
    failed = tags.get("error") in (True, "true") or tags.get("otel.status_code") == "ERROR"
    return Span(
        trace=span["traceID"],
        id=span["spanID"],
        parent=next((link["spanID"] for link in span.get("references") or ()), ""),
        name=span.get("operationName", ""),
        scope=tags.get("otel.scope.name") or tags.get("otel.library.name") or scope,
        service=service,
        start=int(span["startTime"]) * 1000,
        end=(int(span["startTime"]) + int(span["duration"])) * 1000,
        error=(tags.get("otel.status_description") or "Error") if failed else None,
        attributes=tags,
    )
