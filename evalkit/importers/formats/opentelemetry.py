"""Traces in OTLP JSON, in Tempo's exports and in Jaeger's."""

import base64
import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from evalkit.core.values import Row, parsed
from evalkit.importers.context import FileRecord
from evalkit.importers.formats.format import Format, FormatReader
from evalkit.models.spans import (
    Span,
    ancestors,
    exception_in,
    innermost_calls,
    keep_call,
    log_of,
    step_of,
    text_in,
)

_Events = dict[tuple[str, str], list[tuple[str, Row]]]  # Names and fields, by trace and span.
_EVALUATION = "gen_ai.evaluation.name"


class OpenTelemetry(Format):
    """A step for each span, and a log for each call to a model."""

    name = "opentelemetry"
    title = "OpenTelemetry"

    def recognizes(self, first: Row, path: Path) -> bool:
        match first.get("trace", first):
            case (
                {"resourceSpans": list()}
                | {"resourceLogs": list()}
                | {"batches": [{"resource": _}, *_]}
            ):
                return True
            case {"traceID": _, "spans": _} | {"data": [{"traceID": _, "spans": _}, *_]}:
                return True
        return False

    def read(self, reader: FormatReader) -> None:
        traces: dict[str, dict[str, FileRecord]] = defaultdict(dict)
        events: _Events = defaultdict(list)
        for whole in reader.records():
            with reader.reading(whole):
                content = whole.value.get("trace", whole.value)
                for trace, id, name, fields in _otlp_events(content):
                    events[trace, id].append((name, fields))
                is_otlp = not content.keys().isdisjoint(
                    ("resourceSpans", "resourceLogs", "batches")
                )
                listed = _otlp_spans(content) if is_otlp else _jaeger_spans(content)
                for record in whole.parts(listed, "span"):
                    with reader.reading(record):
                        span = (_otlp if is_otlp else _jaeger)(*record.value)
                        traces[span.trace][span.id] = record._replace(value=span)
        calls = _calls(reader, traces, events)
        for records in traces.values():
            with reader.reading(next(iter(records.values()))):
                _add_trace(reader, records, events, calls)


def _calls(
    reader: FormatReader, traces: dict[str, dict[str, FileRecord]], events: _Events
) -> Collection[str]:
    """The ids of the logs, one for each call to a model. Spans gain the text of their events."""
    found: list[FileRecord] = []
    for records in traces.values():
        with reader.reading(next(iter(records.values()))):
            spans: dict[str, Span] = {id: record.value for id, record in records.items()}
            for span in spans.values():
                span.attributes = {**text_in(events[span.trace, span.id]), **span.attributes}
            found += [records[call.id] for call in innermost_calls(spans)]
    kept: dict[str, Span] = {}
    for record in sorted(found, key=lambda each: (each.value.end, -each.value.start)):
        with reader.reading(record):
            keep_call(kept, record.value)
    return kept


def _add_trace(
    reader: FormatReader, records: dict[str, FileRecord], events: _Events, calls: Collection[str]
) -> None:
    spans: dict[str, Span] = {id: record.value for id, record in records.items()}
    kept: set[str] = set()
    for span in spans.values():
        if not (span.is_transport or span.id in kept):
            kept |= {span.id, *(above.id for above in ancestors(span, spans))}
    sessions = {span.session for span in spans.values()} - {None}
    only_session = sessions.pop() if len(sessions) == 1 else None
    for span in sorted(map(spans.__getitem__, kept), key=lambda span: (span.start, span.id)):
        with reader.reading(records[span.id]):
            named = (each.session for each in itertools.chain([span], ancestors(span, spans)))
            own = {"session_id": only_session or next(filter(None, named), None)}
            log = log_of(span, reader.prices) | own if span.log_id in calls else None
            step = step_of(span, log) | own
            scores = [
                _score(each) for _, each in events[span.trace, span.id] if _EVALUATION in each
            ]
            if log:
                reader.add_log(log, scores)
            step |= {} if span.parent in spans else {"parent_id": None}
            reader.add_step(step, () if log else scores)


def _score(event: Row) -> Row:
    value = event.get("gen_ai.evaluation.score.value", event.get("gen_ai.evaluation.score.label"))
    score = {"metric": event[_EVALUATION], "reason": event.get("gen_ai.evaluation.explanation")}
    error = event.get("error.type")
    return score | ({"error": error} if error else {"value": value})


def _otlp_events(content: Row) -> Iterator[tuple[str, str, str, Row]]:
    """The trace, span, name and fields of each GenAI event, in a span or a log record."""
    listed = [
        (span, event) for span, *_ in _otlp_spans(content) for event in span.get("events") or ()
    ]
    for batch in content.get("resourceLogs") or ():
        for group in batch.get("scopeLogs") or ():
            listed += [(record, record) for record in group.get("logRecords") or ()]
    for owner, event in listed:
        attributes = _attributes(event.get("attributes"))
        name = event.get("eventName") or attributes.get("event.name") or event.get("name", "")
        if owner.get("spanId") and any(key.startswith("gen_ai.") for key in (name, *attributes)):
            body = parsed(_value(event.get("body") or {}))
            fields = attributes | body if isinstance(body, dict) else attributes
            yield _hexadecimal(owner["traceId"]), _hexadecimal(owner["spanId"]), name, fields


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
    events = (_attributes(event.get("attributes")) for event in span.get("events") or ())
    exception = None if status.get("code") in (1, "STATUS_CODE_OK") else exception_in(events)
    why = status.get("message") or exception or attributes.get("error.type", "Error")
    return Span(
        trace=_hexadecimal(span["traceId"]),
        id=_hexadecimal(span["spanId"]),
        parent=_hexadecimal(span.get("parentSpanId") or ""),
        name=span.get("name", ""),
        library=scope,
        service=service,
        start=int(span["startTimeUnixNano"]),
        end=int(span["endTimeUnixNano"]),
        error=why if failed else None,
        exception=exception,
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
    tags = _tags(span.get("tags"))
    events = (_tags(event.get("fields")) for event in span.get("logs") or ())
    exception = None if tags.get("otel.status_code") == "OK" else exception_in(events)
    failed = tags.get("error") in (True, "true") or tags.get("otel.status_code") == "ERROR"
    return Span(
        trace=span["traceID"],
        id=span["spanID"],
        parent=next((link["spanID"] for link in span.get("references") or ()), ""),
        name=span.get("operationName", ""),
        library=tags.get("otel.scope.name") or tags.get("otel.library.name") or scope,
        service=service,
        start=int(span["startTime"]) * 1000,
        end=(int(span["startTime"]) + int(span["duration"])) * 1000,
        error=(tags.get("otel.status_description") or exception or "Error") if failed else None,
        exception=exception,
        attributes=tags,
    )


def _tags(pairs: list[Row] | None) -> Row:
    return {pair["key"]: pair.get("value") for pair in pairs or ()}
