"""The spans in OTLP JSON, in Tempo's exports and in Jaeger's."""

import base64
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from evalkit.importers.context import Location, Problems
from evalkit.importers.files import Document
from evalkit.importers.formats.format import Json


@dataclass
class Span:
    """One span, with its times in nanoseconds. `scope` names the library that wrote it."""

    trace: str
    id: str
    parent: str
    name: str
    scope: str
    service: str | None
    start: int
    end: int
    error: str | None
    attributes: Json
    place: Location


def holds_spans(document: Json) -> bool:
    """Whether a JSON object is in one of the three containers."""
    match document.get("trace", document):
        case {"resourceSpans": list()} | {"batches": [{"resource": _}, *_]}:
            return True
        case {"traceID": _, "spans": _} | {"data": [{"traceID": _, "spans": _}, *_]}:
            return True
    return False


def read_spans(document: Document, problems: Problems) -> Iterator[Span]:
    """The spans of one JSON object."""
    content = document.value.get("trace", document.value)
    with problems.reading(document.place):
        if "resourceSpans" in content or "batches" in content:
            listed, convert = _otlp_spans(content), _otlp
        else:
            listed, convert = _jaeger_spans(content), _jaeger
        for number, (span, scope, service) in enumerate(listed, 1):
            place = document.place.at(f"span {number}")
            with problems.reading(place):
                yield convert(span, scope, service, place)


def _otlp_spans(content: Json) -> Iterator[tuple[Json, str, str | None]]:
    for batch in content.get("resourceSpans") or content.get("batches") or ():
        resource = _attributes((batch.get("resource") or {}).get("attributes"))
        for group in batch.get("scopeSpans") or batch.get("instrumentationLibrarySpans") or ():
            scope = group.get("scope") or group.get("instrumentationLibrary") or {}
            for span in group.get("spans") or ():
                yield span, scope.get("name", ""), resource.get("service.name")


def _otlp(span: Json, scope: str, service: str | None, place: Location) -> Span:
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
        place=place,
    )


def _attributes(pairs: list[Json] | None) -> Json:
    return {pair["key"]: _value(pair.get("value") or {}) for pair in pairs or ()}


def _value(wrapped: Json) -> Any:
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


def _jaeger_spans(content: Json) -> Iterator[tuple[Json, str, str | None]]:
    for trace in content.get("data", [content]):
        for span in trace["spans"]:
            process = (trace.get("processes") or {}).get(span.get("processID"), {})
            yield span, "", process.get("serviceName")


def _jaeger(span: Json, scope: str, service: str | None, place: Location) -> Span:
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
        place=place,
    )
