"""The steps of an application: what its agents, tools and retrievers did between its calls."""

import contextlib
import functools
import inspect
import time
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, Protocol, Self, TypeVar, cast, get_args, overload

from evalkit.core.credentials import without_credentials
from evalkit.core.errors import InputError, suggest
from evalkit.core.failures import failure_text
from evalkit.core.files import PREFIX
from evalkit.core.sessions import session_in
from evalkit.core.stamps import new_id, now
from evalkit.core.values import Row, plain
from evalkit.models.call import LogSink, write_logs
from evalkit.models.caller import Scope
from evalkit.models.context import (
    LogContext,
    Logging,
    captures,
    check_metadata,
    current_context,
    scope_now,
)

StepKind = Literal["agent", "chain", "tool", "retriever", "model", "other"]
KINDS: tuple[str, ...] = get_args(StepKind)
Function = TypeVar("Function", bound=Callable[..., Any])

current_step: ContextVar["Step | None"] = ContextVar("evalkit_step", default=None)
# How each live `ws.client` or span processor logs, oldest first.
clients: "weakref.WeakKeyDictionary[Logging, None]" = weakref.WeakKeyDictionary()


@dataclass
class Trace:
    """What the steps of one request share.

    Attributes:
        how: How the first call within it was logged, which tells the workspace and the privacy.
    """

    id: str
    session_id: str | None
    scope: Scope | None
    how: Logging | None = None

    def record(self, row: Row, how: Logging | None = None) -> None:
        """Store a step that has ended, if anything is being logged."""
        scope, how = self.scope, how or self._logging()
        if how is None or (scope and (scope.table != "logs" or scope.dry)):
            return  # What an evaluator does is no part of the application.
        metadata = {**how.metadata, **(row.get("metadata") or {})}
        row = how.privacy.apply_to_step(row) | {
            "event_id": row.get("event_id") or self.id,
            "session_id": row.get("session_id") or self.session_id or session_in(metadata),
            "result_id": scope and scope.result_id,
            "metadata": metadata or None,
        }
        if scope:
            scope.steps.append(row)
        write_logs(scope.sink if scope else how.sink, {"steps": [row]})

    def _logging(self) -> Logging | None:
        if known := self.how or next(reversed(captures), None):
            return known
        newest_first = reversed(list(clients))
        if self.scope is None:
            return next(newest_first, None)
        sink = self.scope.caller.sink
        return next((how for how in newest_first if how.sink is sink), None) or Logging(sink)


class Enclosing(Protocol):
    """What steps and calls are made within: an `ek.step`, or a span that is being stored.

    Attributes:
        started: Its `time.perf_counter()`.
        has_steps: Whether any step was made within it.
    """

    id: str
    trace: Trace
    started: float
    has_steps: bool


class TracedCall(Protocol):
    """A call that is being sent, as a span processor follows it.

    Attributes:
        needs_step: False where a span describes the call, and so will be its step.
    """

    needs_step: bool

    def named(self, log_id: str | None) -> None:
        """Take the id of its log, or None if it turns out to have none."""

    def holding(self, sink: LogSink) -> LogSink:
        """Where a log with no text should go, so that it gains the text of the call's span."""

    def ended(self, log: Row) -> None:
        """Take its log."""


class Tracing(Protocol):
    """OpenTelemetry's spans, which `span_processor.py` offers once it is in use."""

    def current(self) -> Enclosing | None:
        """The span that the running code is within."""

    def sending(self, parent: Enclosing | None, scope: Scope | None) -> TracedCall:
        """Follow a call."""


tracing: list[Tracing] = []


def current_span() -> Enclosing | None:
    """The span that the running code is within, if spans are being stored."""
    return tracing[0].current() if tracing else None


def innermost(span: Enclosing | None, scope: Scope | None) -> Enclosing | None:
    """Of the current `ek.step` and a span, the one that began last and is of this result."""
    around = [each for each in (current_step.get(), span) if each and each.trace.scope is scope]
    return max(around, key=lambda each: each.started, default=None)


def place(
    span: Enclosing | None, context: LogContext, scope: Scope | None
) -> tuple[Enclosing, Trace] | tuple[None, None]:
    """The parent and the trace of a step that starts here, unless it starts a trace."""
    parent = innermost(span, scope)
    if parent and context.event_id in (None, parent.trace.id):
        return parent, parent.trace
    return None, None


class Step:
    """One step of an application. `ek.step` makes it.

    Attributes:
        id: Its `id` in `ws.steps`, once it has started.
        output: Set it to what the step came to. A retriever's is its documents, best first.
        error: Set it to mark a failure that raised nothing.
        metadata: Anything else about it.
    """

    def __init__(
        self, name: str | None, kind: str, input: Any, metadata: Mapping[str, Any] | None
    ) -> None:
        self.name = name
        self.kind = kind
        self.input = input
        self.output: Any = None
        self.error: str | None = None
        self.metadata = dict(metadata or {})
        self.has_steps = False

    def __enter__(self) -> Self:
        self._start()
        current_step.set(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        current_step.set(self._outer)  # Not a reset: a generator may end in another context.
        self._end(error)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.__exit__(kind, error, traceback)

    def __call__(self, function: Function) -> Function:
        """A function of which each call is such a step, with its arguments as the input."""
        name = self.name or getattr(function, "__name__", type(function).__name__)
        new_step = _Calls(function, name, self.kind, self.metadata)

        def called(*args: Any, **kwargs: Any) -> Any:
            with new_step(args, kwargs) as step:
                step.output = function(*args, **kwargs)
            return step.output

        async def awaited(*args: Any, **kwargs: Any) -> Any:
            with new_step(args, kwargs) as step:
                step.output = await function(*args, **kwargs)
            return step.output

        # A generator's step is the current one only while the generator itself runs.
        def iterated(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            step, source, sent = new_step(args, kwargs), function(*args, **kwargs), None
            with step._streaming() as pieces, contextlib.closing(source):
                while True:
                    with step._current():
                        try:
                            pieces.append(source.send(sent))
                        except StopIteration as stop:
                            return stop.value
                    sent = yield pieces[-1]

        async def streamed(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
            step, source, sent = new_step(args, kwargs), function(*args, **kwargs), None
            with step._streaming() as pieces:
                async with contextlib.aclosing(source):
                    while True:
                        with step._current():
                            try:
                                pieces.append(await source.asend(sent))
                            except StopAsyncIteration:
                                return
                        sent = yield pieces[-1]

        kinds = {
            inspect.iscoroutinefunction: awaited,
            inspect.isgeneratorfunction: iterated,
            inspect.isasyncgenfunction: streamed,
        }
        wrapper: Any = next((w for is_kind, w in kinds.items() if is_kind(function)), called)
        return cast(Function, functools.wraps(function)(wrapper))

    def __repr__(self) -> str:
        return f"Step({self.name!r}, kind={self.kind!r})"

    def _start(self) -> None:
        if self.name is None:
            raise InputError('A step needs a name, as in `with ek.step("search"):`.')
        self._outer, context, scope = current_step.get(), current_context.get(), scope_now()
        parent, trace = place(current_span(), context, scope)
        if parent:
            parent.has_steps = True
        self.trace = trace or Trace(
            context.event_id or (scope and scope.result_id) or new_id(), context.session_id, scope
        )
        self.id = new_id()
        self._row = {
            "id": self.id,
            "parent_id": parent and parent.id,
            "session_id": context.session_id,
            "created_at": now(),
            "input": _storable(self.input),  # Now, since the step may change what it was given.
            "metadata": context.metadata,
        }
        self.started = time.perf_counter()

    def _end(self, error: BaseException | None) -> None:
        duration_ms = (time.perf_counter() - self.started) * 1000
        if error is not None and not isinstance(error, GeneratorExit):
            self.error = failure_text(error)
        row = self._row | {"name": self.name, "kind": self.kind, "duration_ms": duration_ms}
        row |= {"log_id": None, "output": _storable(self.output), "error": self.error}
        if self.metadata:
            row["metadata"] = {**self._row["metadata"], **check_metadata(self.metadata)}
        self.trace.record(row)

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        token = current_step.set(self)
        try:
            yield
        finally:
            current_step.reset(token)

    @contextlib.contextmanager
    def _streaming(self) -> Iterator[list[Any]]:
        """The whole life of a generator, whose output is what is added to the list."""
        pieces: list[Any] = []
        failure = None
        self._start()
        try:
            yield pieces
        except BaseException as error:
            failure = error
            raise
        finally:
            is_text = self.kind != "retriever" and all(isinstance(p, str) for p in pieces)
            self.output = "".join(pieces) if is_text else pieces
            self._end(failure)


class _Calls:
    """Makes the step for each call of a function."""

    def __init__(
        self, function: Callable[..., Any], name: str, kind: str, metadata: Mapping[str, Any]
    ) -> None:
        self._step = functools.partial(Step, name, kind, metadata=metadata)
        parameters = inspect.signature(function).parameters.values()
        self._names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Step:
        given = dict(zip(self._names, args, strict=False)) | kwargs
        if rest := args[len(self._names) :]:
            given["args"] = rest
        return self._step({name: given[name] for name in given if name not in ("self", "cls")})


@overload
def step(name: Function, /) -> Function: ...
@overload
def step(
    name: str | None = None,
    *,
    kind: StepKind = "other",
    input: Any = None,
    metadata: Mapping[str, Any] | None = None,
) -> Step: ...
def step(
    name: str | Callable[..., Any] | None = None,
    *,
    kind: StepKind = "other",
    input: Any = None,
    metadata: Mapping[str, Any] | None = None,
) -> Any:
    """Record a function's calls, or a block, in `ws.steps`. Steps and calls within it nest.

    A step is stored where calls are: in the workspace of the run or scenario that it is part of,
    else in that of `ws.capture()` or `ws.client()`, and with their privacy. With none, it is not.

    >>> @ek.step(kind="tool")
    ... def lookup(order_id): ...
    >>> with ek.step("search", kind="retriever", input=question) as step:
    ...     step.output = documents

    Args:
        name: By default, the function's.
        kind: One of agent, chain, tool, retriever, model and other.
        input: What a block was given. A function's input is its arguments.
        metadata: Stored with the step.
    """
    if kind not in KINDS:
        raise InputError(f"There is no kind of step {kind!r}. {suggest(str(kind), KINDS)}")
    metadata = metadata and check_metadata(metadata)
    if callable(name):
        return Step(None, kind, None, metadata)(name)
    return Step(name if name is None else str(name), kind, input, metadata)


def model_step(log: Row, parent_id: str | None) -> Row:
    """The step that stands for a logged call. The conversation that was sent stays in the log."""
    return {
        "id": new_id(),
        "parent_id": parent_id,
        "log_id": log["id"],
        "name": log["model"] or "model",
        "kind": "model",
        "input": None,
        **{name: log.get(name) for name in _FROM_LOG},
    }


_FROM_LOG = ("event_id", "session_id", "created_at", "duration_ms", "output", "error", "metadata")


def retrieved_by(steps: Iterable[Row]) -> list[Any] | None:
    """The documents that some steps' retrievers found, in order; None if there was none."""
    found = [s["output"] for s in steps if s["kind"] == "retriever" and s["output"] is not None]
    documents = [item for each in found for item in (each if isinstance(each, list) else [each])]
    return documents if found else None


def tools_called_by(steps: Iterable[Row]) -> list[Row] | None:
    """The calls that some steps' tools got; None if there was none, or their text is not kept."""
    tools = [step for step in steps if step["kind"] == "tool"]
    if not tools or any(tool["input"] is None for tool in tools):
        return None
    return [{"name": tool["name"], "arguments": tool["input"]} for tool in tools]


def _storable(value: Any) -> Any:
    """A value as it is now, without credentials. Of a client or the like, only its type is kept."""
    if value is None or type(value) in (int, float, bool):
        return value
    if type(value) is dict:
        return without_credentials({str(name): _plain(item) for name, item in value.items()})
    return without_credentials(_plain(value))


def _plain(value: Any) -> Any:
    if type(value) in (str, int):
        return value
    with contextlib.suppress(Exception):
        stored = plain(value)
        has_own_text = not isinstance(value, bytes) and any(
            "__str__" in vars(kind) for kind in type(value).__mro__[:-1]
        )
        if has_own_text or not isinstance(stored, str) or stored.startswith(PREFIX):
            return stored
    return f"<{type(value).__name__}>"
