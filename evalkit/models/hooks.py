"""Seeing the application's HTTP requests, by wrapping methods of the libraries that send them.

The wrappers are in place only while something needs them: a capture, a run, or one call of a
`ws.client`. Requests that do not ask a model go straight through.

- httpx's `send` and aiohttp's sessions show each attempt, whichever SDK makes it.
- The OpenAI and Anthropic SDKs' `request` shows where a call with all its retries ends.
- Threads and pools are given the result, and the step, of whoever hands them work.
"""

import asyncio
import contextlib
import functools
import importlib
import importlib.util
import inspect
import sys
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from types import TracebackType
from typing import Any, Self, TypeVar

from evalkit.core import internals
from evalkit.core.concurrency import result_of, running_loop
from evalkit.core.errors import InputError, StopError
from evalkit.models.caller import current_scope
from evalkit.models.capture import Body, Watch, polled
from evalkit.models.context import Logging, captures
from evalkit.models.endpoint import accounted
from evalkit.models.prices import price_list
from evalkit.models.providers import is_stream, provider_at
from evalkit.models.steps import clients, current_step

Client = TypeVar("Client")
Method = Callable[..., Any]
# What a thread or a pool is given along with its work.
CARRIED: list[ContextVar[Any]] = [current_scope, current_step]


# Putting the wrappers in place

_lock = threading.RLock()
_users = _modules_seen = 0
_installed: dict[tuple[type, str], tuple[Method | None, Method]] = {}


def _wrappers() -> Iterator[tuple[type, str, Callable[[Method], Method]]]:
    """Each method to wrap, of the libraries that have been imported."""
    for module, names, method, wrap in _TARGETS:
        for name in names if module in sys.modules else ():
            if owner := getattr(sys.modules[module], name, None):
                yield owner, method, wrap


def load_http_libraries() -> None:
    """Import what an SDK may send with, so that one that is imported later is seen too."""
    for name in ("httpx2", "httpx", "aiohttp"):
        if name not in sys.modules and importlib.util.find_spec(name):
            importlib.import_module(name)


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """Keep the wrappers in place within the block. Blocks may nest and overlap."""
    global _users, _modules_seen
    with _lock:
        is_current = _users and len(sys.modules) == _modules_seen  # Each case of a run comes here.
        _users, _modules_seen = _users + 1, len(sys.modules)
        for owner, method, wrap in () if is_current else _wrappers():
            if (owner, method) not in _installed:
                original = getattr(owner, method)
                wrapper: Method = functools.wraps(original)(wrap(original))
                _installed[owner, method] = vars(owner).get(method), wrapper
                setattr(owner, method, wrapper)
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            for (owner, method), (own, wrapper) in list(_installed.items()) if not _users else ():
                # If another tool has wrapped ours since, ours stays, and lets everything through.
                if vars(owner).get(method) is wrapper:
                    setattr(owner, method, own) if own else delattr(owner, method)
                    del _installed[owner, method]


class Capture:
    """Logs the model calls of every SDK in this process, from `ws.capture()` until it is stopped.

    As a `with` block, it stops at the block's end.
    """

    def __init__(self, how: Logging) -> None:
        price_list()  # Loaded now: later it would add to the time of the calls in flight.
        load_http_libraries()
        self._how = how
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(watching())
        captures.append(how)
        self._stack.callback(captures.remove, how)

    def stop(self) -> None:
        """Stop logging, and put the libraries back as they were.

        >>> capture = ws.capture()
        >>> capture.stop()
        """
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return "Capturing calls to models." if self._how in captures else "Stopped capturing."


# One call of an SDK, with all its retries


class _Stopped(BaseException):
    """Carries a StopError through an SDK, which would take any Exception for a fault to retry."""


@dataclass
class _SdkCall:
    """A `with` block around an SDK's call. `how` is that of a `ws.client`."""

    how: Logging | None
    watch: Watch | None = None
    result: Any = None

    def __enter__(self) -> Self:
        outer = _sdk_call.get()
        self.how = self.how or (outer.how if outer else None)
        self._token = _sdk_call.set(self)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        _sdk_call.reset(self._token)
        stop = error.args[0] if isinstance(error, _Stopped) else None
        if self.watch:
            self.watch.sdk_returned(self.result, stop or error)
        if stop:
            raise stop from None


_sdk_call: ContextVar[_SdkCall | None] = ContextVar("evalkit_sdk_call", default=None)


def _around_call(request: Method, how: Logging | None = None) -> Method:
    in_place = watching if how else contextlib.nullcontext

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with in_place(), _SdkCall(how) as call:
            call.result = request(*args, **kwargs)
        return call.result

    async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
        with in_place(), _SdkCall(how) as call:
            call.result = await request(*args, **kwargs)
        return call.result

    return async_wrapper if inspect.iscoroutinefunction(request) else wrapper


def logging_client(client: Client, how: Logging) -> Client:
    """A logging copy of an SDK's client. If that one logs too, these settings replace its own."""
    sdks = {kind.__module__.partition(".")[0] for kind in type(client).__mro__}
    price_list()  # Loaded now: later it would add to the time of the calls in flight.
    copy: Any
    if not sdks.isdisjoint(("openai", "anthropic")) and hasattr(client, "with_options"):
        copy = _sdk_copy(client, how)
    elif "google" in sdks and hasattr(client, "aio"):
        copy = internals.gemini_copy(client, functools.partial(_around_call, how=how))
    else:
        raise InputError(
            "ws.client takes a client of the openai, anthropic or google-genai package, such as "
            f"OpenAI(), not a {type(client).__name__}. For any other, call ws.capture()."
        )
    copy._evalkit_logging = how
    if how.scope is None:
        clients[how] = None
    logged: Client = copy
    return logged


def logging_of(client: object) -> Logging | None:
    """How a client logs, if it is a `ws.client`."""
    return vars(client).get("_evalkit_logging") if hasattr(client, "__dict__") else None


def _sdk_copy(client: Any, how: Logging, **options: Any) -> Any:
    copy = type(client).copy(client, **options)
    copy._evalkit_logging = how
    copy.copy = copy.with_options = lambda **options: _sdk_copy(copy, how, **options)
    copy.request = _around_call(copy.request, how)
    return copy


# One attempt


def _watch_for(method: str, url: str, headers: Any, content: Callable[[], bytes]) -> Watch | None:
    if method != "POST" or accounted.get() or provider_at(url) is None:
        return None
    call = _sdk_call.get()
    if call and call.watch:
        return call.watch
    try:
        watch = Watch.of(call.how if call else None, url, dict(headers.items()), content())
    except RuntimeError:  # httpx's error for a body that is streamed, which no SDK's call has.
        return None
    if call and watch:
        call.watch, watch.awaits_sdk = watch, True
    return watch


@contextlib.contextmanager
def _attempt(watch: Watch) -> Iterator[None]:
    """Around the waiting and the sending. A library under this one must not count it again."""
    token = accounted.set(True)
    try:
        yield
    except BaseException as error:
        watch.raised(error)
        if isinstance(error, StopError) and watch.awaits_sdk:
            raise _Stopped(error) from None
        raise
    finally:
        accounted.reset(token)


def _content_type(text: str) -> str:
    return "text/event-stream" if is_stream(text) else "application/json"


def _around_httpx(send: Method) -> Method:
    def watch_for(request: Any) -> Watch | None:
        return _watch_for(
            request.method, str(request.url), request.headers, lambda: request.content
        )

    def wrapper(client: Any, request: Any, **options: Any) -> Any:
        if (watch := watch_for(request)) is None:
            return _unwatched(request, send(client, request, **options))
        with _attempt(watch):
            # Blocking an event loop would also stop the calls that are waited for.
            for pending in watch.admission(may_wait=running_loop() is None):
                result_of(pending)
            if watch.call.hit:
                return _cached_response(request, watch.call.hit.text)
            watch.sending()
            response = send(client, request, **options)
        return _tapped(response, watch.receive(response.status_code))

    async def async_wrapper(client: Any, request: Any, **options: Any) -> Any:
        if (watch := watch_for(request)) is None:
            return _unwatched(request, await send(client, request, **options))
        with _attempt(watch):
            for pending in watch.admission(may_wait=True):
                await asyncio.wrap_future(pending)
            if watch.call.hit:
                return _cached_response(request, watch.call.hit.text)
            watch.sending()
            response = await send(client, request, **options)
        return _tapped(response, watch.receive(response.status_code))

    return async_wrapper if inspect.iscoroutinefunction(send) else wrapper


def _unwatched(request: Any, response: Any) -> Any:
    polled(request.url.path, lambda: response.content)
    return response


def _cached_response(request: Any, text: str) -> Any:
    # An SDK runs on httpx2 or on httpx, and wants a response of the request's own library.
    library = sys.modules[type(request).__module__.partition(".")[0]]
    headers = {"content-type": _content_type(text)}
    response = library.Response(200, headers=headers, text=text, request=request)
    response.elapsed = timedelta(0)
    return response


def _tapped(response: Any, body: Body) -> Any:
    """Copy an httpx response to `body` as the application reads it, holding no byte back."""
    if response.is_closed:
        body.end(rest=response.content)
        return response
    read, close = response.iter_bytes, response.close
    async_read, async_close = response.aiter_bytes, response.aclose
    # A response closes itself on reading its last bytes, before it hands them over.
    is_reading = False

    @contextlib.contextmanager
    def reading() -> Iterator[None]:
        nonlocal is_reading
        is_reading = True
        try:
            yield
        except BaseException as error:
            body.end(error=error)
            raise
        finally:
            is_reading = False

    def iter_bytes(chunk_size: int | None = None) -> Iterator[bytes]:
        chunks = read(chunk_size)
        while True:
            with reading():
                chunk = next(chunks, None)
            if chunk is None:
                return body.end(rest=b"")
            body.feed(chunk)
            yield chunk

    async def aiter_bytes(chunk_size: int | None = None) -> AsyncIterator[bytes]:
        async with contextlib.aclosing(async_read(chunk_size)) as chunks:
            while True:
                with reading():
                    chunk = await anext(chunks, None)
                if chunk is None:
                    body.end(rest=b"")
                    return
                body.feed(chunk)
                yield chunk

    def closing(close: Method) -> Any:
        if not is_reading:
            dropped.detach()
            body.end()
        return close()

    response.iter_bytes, response.close = iter_bytes, functools.partial(closing, close)
    response.aiter_bytes, response.aclose = aiter_bytes, functools.partial(closing, async_close)
    dropped = weakref.finalize(response, _end_dropped, body)
    return response


def _end_dropped(body: Body) -> None:
    if body.has_ended:
        return
    if threading.main_thread().is_alive():
        # The garbage collector may have stopped this thread anywhere, even within a write.
        threading.Thread(target=body.end).start()
    else:
        body.end()


def _around_aiohttp(send: Method) -> Method:
    def wrapper(session: Any, method: str, url: Any, **options: Any) -> Any:
        if not accounted.get() and (provider_at(str(url)) or "/responses/" in str(url)):
            given = options.get("middlewares")
            own = internals.aiohttp_middlewares(session) if given is None else given
            options["middlewares"] = (*own, _aiohttp_middleware)
        return send(session, method, url, **options)

    return wrapper


async def _aiohttp_middleware(request: Any, send: Method) -> Any:
    content = await request.body.as_bytes() if request.body else b""
    watch = _watch_for(request.method, str(request.url), request.headers, lambda: content)
    if watch is None:
        return await send(request)
    with _attempt(watch):
        for pending in watch.admission(may_wait=True):
            await asyncio.wrap_future(pending)
        if hit := watch.call.hit:
            return internals.aiohttp_response(request, _content_type(hit.text), hit.text.encode())
        watch.sending()
        response = await send(request)
    source, response.content = response.content, internals.aiohttp_reader()
    copying = asyncio.create_task(
        _pass_on(source, response.content, watch.receive(response.status))
    )
    _copying.add(copying)
    copying.add_done_callback(_copying.discard)
    return response


_copying: set[asyncio.Task[None]] = set()  # The loop holds its tasks only weakly.


async def _pass_on(source: Any, reader: Any, body: Body) -> None:
    """Move an aiohttp response's bytes to the reader that the application has, and to `body`."""
    try:
        while chunk := await source.readany():
            body.feed(chunk)
            reader.feed_data(chunk)
    except Exception as error:
        # If the reader has failed already, it is the application that closed the response.
        body.end(error=None if reader.exception() else error)
        reader.set_exception(error)
    else:
        body.end(rest=None if reader.exception() else b"")
        reader.feed_eof()
    finally:
        body.end()


# Threads and pools


def _carrying(function: Method) -> Method:
    """A function that runs, on any thread, with the values that `CARRIED` has now."""
    values = [(variable, variable.get()) for variable in CARRIED]

    def carried(*args: Any, **kwargs: Any) -> Any:
        tokens = [(variable, variable.set(value)) for variable, value in values]
        try:
            return function(*args, **kwargs)
        finally:
            for variable, token in tokens:
                variable.reset(token)

    return carried


def _around_start(start: Method) -> Method:
    def wrapper(thread: Any) -> Any:
        if any(variable.get() for variable in CARRIED):
            thread.run = _carrying(thread.run)
        return start(thread)

    return wrapper


def _around_submit(submit: Method) -> Method:
    def wrapper(pool: Any, *args: Any, **kwargs: Any) -> Any:
        return submit(pool, *map(_carrying, args[:1]), *args[1:], **kwargs)

    return wrapper


_POOL_METHODS = ("apply_async", "map", "map_async", "starmap", "starmap_async", "imap")
_TARGETS: list[tuple[str, tuple[str, ...], str, Callable[[Method], Method]]] = [
    ("httpx2", ("Client", "AsyncClient"), "send", _around_httpx),
    ("httpx", ("Client", "AsyncClient"), "send", _around_httpx),
    ("aiohttp", ("ClientSession",), internals.AIOHTTP_SEND, _around_aiohttp),
    ("openai", ("OpenAI", "AsyncOpenAI"), "request", _around_call),
    ("anthropic", ("Anthropic", "AsyncAnthropic"), "request", _around_call),
    ("threading", ("Thread",), "start", _around_start),
    ("concurrent.futures.thread", ("ThreadPoolExecutor",), "submit", _around_submit),
    *(
        ("multiprocessing.pool", ("ThreadPool",), method, _around_submit)
        for method in (*_POOL_METHODS, "imap_unordered")
    ),
]
