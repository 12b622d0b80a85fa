"""A copy of the user's OpenAI client that logs its calls.

The SDK has no middleware, so two methods are wrapped on the copy: `request`, which is one call
with all its retries, and `_send_request`, which is one attempt. The copy shares the original's
HTTP client, and so its connections, proxy and certificates.
"""

import asyncio
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, TypeVar

import openai

from evalkit.core.errors import InputError
from evalkit.models.prices import price_list
from evalkit.models.scope import Scope
from evalkit.models.watch import Settings, Watch

Client = TypeVar("Client", bound=openai.OpenAI | openai.AsyncOpenAI)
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
    client = openai.OpenAI() if client is None else client
    settings = getattr(client, "_evalkit_settings", None) or Settings(scope.caller.store)
    return logging_client(client, replace(settings, scope=scope))


def _copy(client: Any, settings: Settings, **options: Any) -> Any:
    copy = type(client).copy(client, **options)
    copy._evalkit_settings = settings
    copy.copy = copy.with_options = lambda **options: _copy(copy, settings, **options)
    hook = _hook_async if isinstance(copy, openai.AsyncOpenAI) else _hook
    hook(copy, settings)
    return copy


def _hook(client: Any, settings: Settings) -> None:
    call, send = client.request, client._send_request

    def request(*args: Any, **kwargs: Any) -> Any:
        watch = Watch(settings)
        token = _watch.set(watch)
        try:
            result = call(*args, **kwargs)
        except BaseException as error:
            watch.raised(error)
            raise
        finally:
            _watch.reset(token)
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
        watch = Watch(settings)
        token = _watch.set(watch)
        try:
            result = await call(*args, **kwargs)
        except BaseException as error:
            watch.raised(error)
            raise
        finally:
            _watch.reset(token)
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
