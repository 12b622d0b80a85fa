"""An application's OpenTelemetry spans, stored as steps and logs as they end.

An imported trace is whole, but here each span must be settled when it ends. That works because
the innermost record of a call ends first. It becomes the log, and later ones find that it has.
"""

import contextlib
import functools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from opentelemetry import trace as otel
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor

from evalkit.core.credentials import without_credentials
from evalkit.core.errors import describe
from evalkit.core.sessions import session_in
from evalkit.core.values import Row, plain
from evalkit.models import spans, steps
from evalkit.models.call import LogSink, write_logs
from evalkit.models.caller import Scope
from evalkit.models.context import LogContext, Logging, current_context, scope_now
from evalkit.models.privacy import Privacy
from evalkit.models.providers import CHAT, EMBEDDINGS
from evalkit.models.providers.provider import Exchange
from evalkit.models.spans import Span
from evalkit.models.steps import Enclosing, Trace

log = logging.getLogger("evalkit")
_MOST_OPEN, _MOST_CALLS = 100_000, 1000


@dataclass(eq=False)
class _LoggedCall:
    """A call that has a log, or will have one when it ends.

    Attributes:
        span: What is known of it. Its `end` is 0 while it is under way.
        log: The log's `id`, `model` and `output`.
        has_step: Whether a step stands for it. If not, its span's step will.
        lacks_text: Whether it was only counted, so that its span's text is all there is.
        when_ended: Stores that step, if the span ended first.
    """

    span: Span
    result_id: str | None
    log: Row
    has_step: bool
    lacks_text: bool = False
    when_ended: Callable[[], None] | None = None


@dataclass(eq=False)
class _OpenSpan:
    """A span that has started. It is an `Enclosing`, as an `ek.step` is.

    Attributes:
        call: The latest call that was logged within it, with no tool or agent between.
        held: Logs that were only counted, and wait for the text that this span may have.
        text: That text, once the span has ended.
    """

    source: ReadableSpan
    how: Logging
    context: LogContext
    trace: Trace
    parent: Enclosing | None
    parent_id: str | None
    id: str
    started: float = field(default_factory=time.perf_counter)
    has_steps: bool = False
    call: _LoggedCall | None = None
    held: list[Row] | None = field(default_factory=list)
    text: Row = field(default_factory=dict)

    def append(self, **tables: Sequence[Mapping[str, Any]]) -> None:
        """Hold a call's log, as its `LogSink`, until the span or its result ends."""
        scope = self.trace.scope
        assert scope
        with _lock:
            if self.held is not None and scope in scope.caller.answering:
                self.held += map(dict, tables[scope.table])
                scope.open_calls.add(self)
                return
        scope.sink.append(**{scope.table: [{**row, **self.text} for row in tables[scope.table]]})

    def step_aside(self) -> None:
        """Nothing waits for it."""

    def close(self) -> None:
        """Store the logs that it holds."""
        with _lock:
            held, self.held = self.held, None
        if held and (scope := self.trace.scope):
            scope.open_calls.discard(self)
            held[-1] |= self.text
            write_logs(scope.sink, {scope.table: held})


# These are shared, so that a span is stored once even if a notebook adds a processor twice.
_lock = threading.RLock()
_open: dict[tuple[int, int], _OpenSpan] = {}
_recent: deque[_LoggedCall] = deque(maxlen=_MOST_CALLS)


class StepProcessor(SpanProcessor):
    """What `ws.span_processor()` returns."""

    def __init__(self, how: Logging) -> None:
        self._how = how
        self._is_on = True
        steps.clients[how] = None
        steps.tracing[:] = [_Tracing()]

    def on_start(self, span: Any, parent_context: Any = None) -> None:
        """Note whose a span is, which only the code that starts it can tell."""
        if not self._is_on:
            return
        with _harmless():
            read, scope, context = _read(span), scope_now(), current_context.get()
            above = _find(span.parent)
            parent, trace = steps.place(above, context, scope)
            if trace is None:
                # Many results may be made under one span, and each is a trace of its own.
                own = scope.result_id if scope and above else None
                trace = Trace(context.event_id or own or read.trace, context.session_id, scope)
            has_ended = span.parent and not (above or span.parent.is_remote)
            parent_id = parent.id if parent else read.parent_step_id if has_ended else None
            started = _OpenSpan(span, self._how, context, trace, parent, parent_id, read.step_id)
            with _lock:
                _open[span.context.trace_id, span.context.span_id] = started
                if len(_open) > _MOST_OPEN:  # Some never end.
                    del _open[next(iter(_open))]

    def on_end(self, span: ReadableSpan) -> None:
        """Store its step, and its log if it is a call that has none yet."""
        with _harmless():
            with _lock:
                ended = _open.pop((span.context.trace_id, span.context.span_id), None)
            if ended:
                try:
                    _store(ended, _read(span))
                finally:
                    ended.close()

    def shutdown(self) -> None:
        """Take no more spans."""
        self._is_on = False
        steps.clients.pop(self._how, None)

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        """Every span that has ended is stored already."""
        return True

    def __repr__(self) -> str:
        return "StepProcessor()"


class _Tracing:
    """What `ek.step` and the calls that evalkit sees over HTTP need to know of spans."""

    def current(self) -> Enclosing | None:
        return _find(otel.get_current_span().get_span_context())

    def sending(self, parent: Enclosing | None, scope: Scope | None) -> "_HttpCall":
        return _HttpCall(parent, scope)


class _HttpCall:
    """A call that evalkit logs by itself, so that no span of it must become a second log."""

    def __init__(self, parent: Enclosing | None, scope: Scope | None) -> None:
        span = Span("", "", "", "", spans.HTTP, None, time.time_ns(), 0, None, {})
        self._within = None
        if isinstance(parent, _OpenSpan) and (around := _read(parent.source)).is_call:
            self._within = parent
            span.also_seen_by.add(around.library)
        self.needs_step = parent is not None and self._within is None
        unknown = dict.fromkeys(("id", "model", "output"))
        self._call = _LoggedCall(span, scope.result_id if scope else None, unknown, self.needs_step)
        _tell_ancestors(parent, self._call)

    def named(self, log_id: str | None) -> None:
        self._call.log["id"] = log_id
        if log_id is None and self._call.when_ended:
            self._call.when_ended()

    def holding(self, sink: LogSink) -> LogSink:
        self._call.lacks_text = self._within is not None
        return self._within or sink

    def ended(self, log: Row) -> None:
        call = self._call
        call.log |= {"model": log["model"], "output": log["output"]}
        call.span.attributes = {
            "gen_ai.request.model": log["model"],
            "gen_ai.usage.input_tokens": log["tokens_in"],
            "gen_ai.usage.output_tokens": log["tokens_out"],
        }
        with _lock:
            call.span.end = time.time_ns()
            _recent.append(call)
        if call.when_ended:
            with _harmless():
                call.when_ended()
            call.when_ended = None


def _find(context: otel.SpanContext | None) -> _OpenSpan | None:
    found = _open.get((context.trace_id, context.span_id)) if context else None
    if found and found.trace.session_id is None:  # It may have been set since the span started.
        found.trace.session_id = _read(found.source).session
    return found


def _tell_ancestors(parent: Enclosing | None, call: _LoggedCall) -> None:
    while isinstance(parent, _OpenSpan) and not _read(parent.source).parts_calls:
        parent.call, parent = call, parent.parent


def _store(ended: _OpenSpan, span: Span) -> None:
    if span.is_transport and not ended.has_steps:
        return
    if ended.parent:
        ended.parent.has_steps = True
    trace = ended.trace
    trace.session_id = trace.session_id or span.session
    call = (
        (ended.call or _same_call(span, trace.scope) or _log(ended, span)) if span.is_call else None
    )
    if call is None or call.has_step:
        _store_step(ended, span, None)
        return
    call.has_step = True
    if call.lacks_text:
        log = _private(ended, spans.log_of(span, None))
        ended.text = {"input": log["input"], "output": log["output"]}
    with _lock:
        if call.log["id"] and not call.span.end:
            call.when_ended = functools.partial(_store_step, ended, span, call)
            return
    _store_step(ended, span, call)


def _store_step(ended: _OpenSpan, span: Span, call: _LoggedCall | None) -> None:
    log = call.log | ended.text if call and call.log["id"] else None
    step = spans.step_of(span, log)
    step |= {name: without_credentials(plain(step[name])) for name in ("input", "output", "error")}
    step |= _own_columns(ended, step) | {"parent_id": ended.parent_id}
    if log:  # Its output is the log's, but its error is the span's, which may quote more.
        step["error"] = ended.how.privacy.apply_to_step(step | {"log_id": None})["error"]
    ended.trace.record(step, ended.how)


def _same_call(span: Span, scope: Scope | None) -> _LoggedCall | None:
    """The logged call that a span describes again, though it was not made within the span."""
    with _lock:
        for call in reversed(_recent):
            if call.span.end < span.start:
                break
            is_ours = call.result_id == (scope and scope.result_id)
            if is_ours and spans.is_same_call(call.span, span):
                call.span.also_seen_by.add(span.library)
                return call
    return None


def _log(ended: _OpenSpan, span: Span) -> _LoggedCall:
    """Log a call that only its span shows, and count it for its result."""
    how, scope = ended.how, ended.trace.scope
    prices = {**((scope and scope.prices) or {}), **how.prices}
    if how.provider:
        span = replace(span, attributes={**span.attributes, "gen_ai.provider.name": how.provider})
    row = spans.log_of(span, prices)
    if row["model"] in prices and row["success"]:  # The user's own come first, as for any call.
        row |= {"cost": prices[row["model"]].cost(span.usage), "cost_source": "computed"}
    row = _private(ended, row) | {"cached": False, "attempts": 1}
    row |= {"result_id": scope and scope.result_id}
    if scope:
        exchange = Exchange(EMBEDDINGS if row["request_type"] == "embeddings" else CHAT, {})
        exchange.usage, exchange.error = span.usage, row["error"]
        exchange.reported_cost = row["cost"] if row["cost_source"] == "reported" else None
        scope.add(exchange, row["cost"])
        scope.budget.settle(None, row["cost"], span.usage)
    write_logs(scope.sink if scope else how.sink, {scope.table if scope else "logs": [row]})
    for ids in ended.context.id_lists:
        ids.append(row["id"])
    log = {name: row[name] for name in ("id", "model", "output")}
    call = _LoggedCall(span, row["result_id"], log, has_step=False)
    _tell_ancestors(ended.parent, call)
    with _lock:
        _recent.append(call)
    return call


def _private(ended: _OpenSpan, log: Row) -> Row:
    """A span's log as it may be stored."""
    privacy = ended.how.privacy
    texts = {"input": log["input"], "output": log["output"]}
    texts = privacy.apply_to_step(plain(texts) | {"error": without_credentials(log["error"])})
    return log | texts | _own_columns(ended, log)


def _own_columns(ended: _OpenSpan, row: Row) -> Row:
    """The trace, session and metadata of a span's step or log."""
    how, context, attributes = ended.how, ended.context, row["metadata"]
    if how.privacy != Privacy():  # Any attribute may hold what was said.
        attributes = {k: attributes[k] for k in ("span", "service", "agent") if k in attributes}
    metadata = {**without_credentials(plain(attributes)), **how.metadata, **context.metadata}
    session = context.session_id or row["session_id"] or ended.trace.session_id
    return {
        "event_id": ended.trace.id,
        "session_id": session or session_in(metadata),
        "metadata": metadata or None,
    }


def _read(span: ReadableSpan) -> Span:
    said = spans.text_in((event.name, event.attributes or {}) for event in span.events)
    attributes, status = said | dict(span.attributes or {}), span.status
    is_ok = status.status_code is otel.StatusCode.OK
    exception = None if is_ok else spans.exception_in(e.attributes or {} for e in span.events)
    failed = status.status_code is otel.StatusCode.ERROR or "error.type" in attributes
    why = status.description or exception or str(attributes.get("error.type", "Error"))
    service = span.resource.attributes.get("service.name")
    return Span(
        trace=f"{span.context.trace_id:032x}",
        id=f"{span.context.span_id:016x}",
        parent=f"{span.parent.span_id:016x}" if span.parent else "",
        name=span.name,
        library=span.instrumentation_scope.name if span.instrumentation_scope else "",
        service=None if not service or str(service).startswith("unknown_service") else str(service),
        start=span.start_time or 0,
        end=span.end_time or 0,
        error=why if failed else None,
        attributes=attributes,
        exception=exception,
    )


@contextlib.contextmanager
def _harmless() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("A span was not stored: %s", describe(error))
