"""A copy of the user's OpenAI client that logs its calls.

The SDK has no middleware, so two methods are wrapped on the copy: `request`, which is one call
with all its retries, and `_send_request`, which is one attempt. The copy shares the original's
HTTP client, and so its connections, proxy and certificates.
"""

import asyncio
import contextlib
import functools
import os
import re
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, TypeVar

import openai

from evalkit.core.errors import InputError
from evalkit.models.prices import price_list
from evalkit.models.scope import Scope
from evalkit.models.watch import Settings, Watch

Client = TypeVar("Client", bound=openai.OpenAI | openai.AsyncOpenAI)
# The environment variables that a client reads as it is made.
_SETTING = re.compile(r"^OPENAI_|^SSL_|_proxy$", re.IGNORECASE)
_watch: ContextVar[Watch] = ContextVar("evalkit_watch")


def logging_client(client: Client, settings: Settings) -> Client:
    """A logging copy of a client. If that one logs too, these settings replace its own."""
    if not isinstance(client, openai.OpenAI | openai.AsyncOpenAI):
        raise InputError(
            "A logging client is made from an OpenAI(), AsyncOpenAI(), AzureOpenAI() or "
            f"AsyncAzureOpenAI(), not from a {type(client).__name__}."
        )
    price_list()  # Loaded now: later it would add to the time of the calls in flight.
    logged: Client = _copy(client, settings)
    return logged


def pinned_client(client: Any, scope: Scope) -> Any:
    """A logging client whose calls belong to a scope. One that logs already keeps its settings."""
    client = _default_client() if client is None else client
    settings = getattr(client, "_evalkit_settings", None) or Settings(scope.caller.store)
    return logging_client(client, replace(settings, scope=scope))


def _default_client() -> openai.OpenAI:
    """One `OpenAI()` for all results: a new one would add its setup to each result's duration."""
    variables = tuple((name, os.environ[name]) for name in os.environ if _SETTING.search(name))
    if _client_for(os.getpid(), variables).is_closed():
        _client_for.cache_clear()
    return _client_for(os.getpid(), variables)


@functools.lru_cache(maxsize=1)
def _client_for(pid: int, variables: object) -> openai.OpenAI:
    client = openai.OpenAI()
    client.chat.completions  # noqa: B018  # The SDK imports these on first use, which is slow.
    return client


def _copy(client: Any, settings: Settings, **options: Any) -> Any:
    copy = type(client).copy(client, **options)
    copy._evalkit_settings = settings
    copy.copy = copy.with_options = lambda **options: _copy(copy, settings, **options)
    hook = _hook_async if isinstance(copy, openai.AsyncOpenAI) else _hook
    hook(copy, settings)
    return copy


@contextlib.contextmanager
def _watching(settings: Settings) -> Iterator[Watch]:
    watch = Watch(settings)
    token = _watch.set(watch)
    try:
        yield watch
    except BaseException as error:
        watch.raised(error)
        raise
    finally:
        _watch.reset(token)


def _hook(client: Any, settings: Settings) -> None:
    call, send = client.request, client._send_request

    def request(*args: Any, **kwargs: Any) -> Any:
        with _watching(settings) as watch:
            result = call(*args, **kwargs)
        watch.returned(result)
        return result

    def send_request(request: Any, **kwargs: Any) -> Any:
        watch = _watch.get(None) or Watch(settings)
        # Blocking an event loop would also stop the calls that are waited for.
        may_wait = asyncio._get_running_loop() is None
        if (twin := watch.begin(request)) and may_wait:
            twin.result()
        if (cached := watch.cached(request)) is not None:
            return cached
        if granted := watch.reserve(may_wait=may_wait):
            granted.result()
        watch.sending()
        response = send(request, **kwargs)
        watch.received(response)
        return response

    client.request, client._send_request = request, send_request


def _hook_async(client: Any, settings: Settings) -> None:
    call, send = client.request, client._send_request

    async def request(*args: Any, **kwargs: Any) -> Any:
        with _watching(settings) as watch:
            result = await call(*args, **kwargs)
        watch.returned(result)
        return result

    async def send_request(request: Any, **kwargs: Any) -> Any:
        watch = _watch.get(None) or Watch(settings)
        if twin := watch.begin(request):
            await asyncio.wrap_future(twin)
        if (cached := watch.cached(request)) is not None:
            return cached
        if granted := watch.reserve(may_wait=True):
            await asyncio.wrap_future(granted)
        watch.sending()
        response = await send(request, **kwargs)
        watch.received(response)
        return response

    client.request, client._send_request = request, send_request
