"""Every use of another library's private names, of the garbage collector, or of asyncio's insides.

Each is here because the library offers no public way to do it, and each has a contract test in
`tests/core/test_internals.py` that fails when a new release changes what it relies on.
"""

import asyncio
import contextlib
import functools
import gc
import sys
from collections.abc import Callable, Iterator
from typing import IO, Any, cast

# asyncio


@contextlib.contextmanager
def loop_set_aside(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """Have this thread's running loop count as not running, so that `asyncio.run` works in it."""
    # Its task too: a thread can be within only one, and another loop's would never start.
    if task := asyncio.current_task(loop):
        asyncio._leave_task(loop, task)
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(loop)
        if task:
            asyncio._enter_task(loop, task)


# httpx


async def close_idle_connections() -> None:
    """Close the kept-alive connections of every async httpx client, which includes the SDKs'.

    A connection works only on the loop that opened it, but a client offers it to any loop. Its
    next request then opens a new one. The client may be hidden anywhere in the user's code, so
    the connections are found through the garbage collector.
    """
    modules = filter(None, map(sys.modules.get, ("httpcore2", "httpcore")))
    kinds = tuple(m.AsyncHTTP11Connection for m in modules if hasattr(m, "AsyncHTTP11Connection"))
    for found in gc.get_referrers(*kinds) if kinds else ():
        if type(found) in kinds and found.is_idle():
            with contextlib.suppress(RuntimeError):  # Its loop is closed, and so it is dead anyway.
                await found.aclose()


# aiohttp

AIOHTTP_SEND = "_request"  # The method of a session that all its public ones call.


def aiohttp_middlewares(session: Any) -> tuple[Any, ...]:
    """A session's own middlewares, which those of a request would otherwise replace."""
    return tuple(session._middlewares or ())


def aiohttp_reader() -> Any:
    """An empty body for a response, to be fed by hand."""
    from aiohttp import StreamReader
    from aiohttp.base_protocol import BaseProtocol

    class NoConnection(BaseProtocol):
        connected = True

        def resume_reading(self, *_: Any, **__: Any) -> None: ...

    loop = asyncio.get_running_loop()
    return StreamReader(NoConnection(loop), limit=sys.maxsize >> 2, loop=loop)


def aiohttp_response(request: Any, content_type: str, body: bytes) -> Any:
    """A response with status 200 that came from no server."""
    from types import SimpleNamespace

    from aiohttp import ClientResponse
    from multidict import CIMultiDict, CIMultiDictProxy

    no_timer: Any = None
    nothing_sent: Any = SimpleNamespace(output_size=0)
    response = ClientResponse(
        request.method,
        request.url,
        writer=None,
        continue100=None,
        timer=no_timer,
        request_info=request.request_info,
        traces=[],
        loop=asyncio.get_running_loop(),
        session=request.session,
        stream_writer=nothing_sent,
    )
    response.status, response.reason, response.content = 200, "OK", aiohttp_reader()
    response._headers = CIMultiDictProxy(CIMultiDict({"content-type": content_type}))
    response._raw_headers = ()
    response.content.feed_data(body)
    response.content.feed_eof()
    return response


# openpyxl


def sheet_xml(sheet: Any) -> IO[bytes]:
    """The XML of a sheet of a workbook that was opened read-only, as a newly opened file."""
    return cast(IO[bytes], sheet._get_source())


# The OpenAI and Anthropic SDKs


def raw_stream(reply: Any) -> Any:
    """The stream inside one of the SDKs' `.stream()` helpers, or else the reply itself."""
    return getattr(reply, "_raw_stream", reply)


def is_default_http_client(item: object) -> bool:
    """Whether this is the HTTP client that an SDK made for itself, and can make again."""
    kind = type(item)
    is_sdks = kind.__module__ in ("openai._base_client", "anthropic._base_client")
    return is_sdks and kind.__name__ in ("SyncHttpxClientWrapper", "AsyncHttpxClientWrapper")


# Google's SDK


def gemini_copy(client: Any, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> Any:
    """A `google.genai.Client` on the same connections, with each call and its retries wrapped."""
    original = getattr(client, "_evalkit_original", client)
    api, copied = _borrowing_copy(original._api_client), _borrowing_copy(original)
    api._request, api._async_request = wrap(api._request), wrap(api._async_request)
    copied._api_client, copied._evalkit_original = api, original
    copied._models, copied._aio = type(original.models)(api), _borrower(original.aio.__class__)(api)
    return copied


def _borrowing_copy(item: Any) -> Any:
    copied: Any = object.__new__(_borrower(item.__class__))
    vars(copied).update(vars(item))
    return copied


@functools.cache
def _borrower(kind: type) -> type:
    """A subclass that leaves the connections open when it is collected, as they are not its own."""
    return type(kind.__name__, (kind,), {"__del__": lambda _: None, "__module__": kind.__module__})
