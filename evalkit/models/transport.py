"""One HTTP request to a model.

The OpenAI SDK spends eight times the CPU on a call that aiohttp does, so it is used only when
the user brings a client.
"""

import asyncio
import atexit
import functools
import inspect
import json
import os
import ssl
import urllib.request
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from evalkit.core.credentials import credentials_in, hide_credentials
from evalkit.core.errors import InputError, describe
from evalkit.models.model import OPENAI_URL, Model

_CONNECT_SECONDS = 5


class Attempt(NamedTuple):
    """A response, or with no status, the reason why none came."""

    status: int | None
    text: str
    headers: Mapping[str, str] = {}
    unreachable: bool = False


Post = Callable[[str, bytes], Awaitable[Attempt]]


def open_transport(model: Model, timeout: float | None) -> Post:
    """A function that posts a JSON body to a path under the model's base URL."""
    return _direct(model, timeout) if model.client is None else _through_client(model, timeout)


def is_unreachable(error: BaseException | None) -> bool:
    """Whether an SDK's error means that no connection could be made at all."""
    # By name, since the SDK runs on either of two HTTP libraries with the same exceptions.
    cause = getattr(error, "__cause__", None)
    return type(cause).__name__ in ("ConnectError", "ConnectTimeout", "ProxyError")


def _direct(model: Model, timeout: float | None) -> Post:
    import aiohttp
    from yarl import URL

    base, headers = URL(model.url), _headers(model)
    proxy = _proxy(model.endpoint)
    tls = _tls_context() if base.scheme == "https" else True
    limits = aiohttp.ClientTimeout(total=timeout, sock_connect=_CONNECT_SECONDS)
    no_connection = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)

    @functools.cache
    def url(path: str) -> URL:
        return base.with_path(base.path.rstrip("/") + path, keep_query=True)

    async def post(path: str, body: bytes) -> Attempt:
        session = _session(asyncio.get_running_loop())
        try:
            async with session.post(
                url(path), data=body, headers=headers, proxy=proxy, ssl=tls, timeout=limits
            ) as response:
                text = (await response.read()).decode(errors="replace")
        except no_connection as error:
            reason = getattr(error, "os_error", f"no connection within {_CONNECT_SECONDS} s")
            return Attempt(None, f"Cannot connect: {reason}", unreachable=True)
        except TimeoutError:
            return Attempt(None, f"Timed out after {timeout} s.")
        except aiohttp.ClientResponseError as error:  # Its text has the URL, with any password.
            refused = isinstance(error, aiohttp.ClientHttpProxyError)
            return Attempt(None, f"{type(error).__name__}: {error.message}", unreachable=refused)
        except aiohttp.ClientError as error:
            return Attempt(None, describe(error))
        if '"error"' in text or not response.ok:
            text = hide_credentials(text, credentials_in([headers, base.query, model.fields]))
        return Attempt(response.status, text, response.headers)

    return post


def _headers(model: Model) -> dict[str, str]:
    """The headers that the OpenAI SDK would send, from the same environment variables."""
    own = model.headers
    if model.endpoint == OPENAI_URL and "authorization" not in own:
        raise InputError(
            f"There is no key for {model.name!r}. Set OPENAI_API_KEY, or pass api_key= "
            "(and base_url=, for another provider or a local server) to ek.Model."
        )
    if urlsplit(model.url).username:  # aiohttp makes this header from the user and password.
        own.pop("authorization", None)
    given = {
        "content-type": "application/json",
        "user-agent": "evalkit",
        "openai-organization": model.environment.get("OPENAI_ORG_ID"),
        "openai-project": model.environment.get("OPENAI_PROJECT_ID"),
        **own,
    }
    headers = {name: value for name, value in given.items() if value}
    values = (*headers.values(), *model.extra_headers.values())
    if not all(isinstance(value, str) and value.isprintable() for value in values if value):
        raise InputError(f"The key and headers of {model.name!r} must each be one line of text.")
    return headers


def _proxy(url: str) -> str | None:
    # Looked up once: aiohttp's trust_env does it for each call, in a thread.
    parts, proxies = urlsplit(url), urllib.request.getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(parts.netloc):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


@functools.cache
def _tls_context() -> ssl.SSLContext:
    """Trusts the certificates that the SDK does, SSL_CERT_FILE included."""
    import httpx2

    return httpx2.create_ssl_context()


@functools.cache
def _session(loop: asyncio.AbstractEventLoop) -> Any:
    import aiohttp

    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar()
    )
    pid = os.getpid()

    @atexit.register
    def close() -> None:
        if loop.is_running() and os.getpid() == pid:
            asyncio.run_coroutine_threadsafe(session.close(), loop).result(timeout=5)

    return session


def _through_client(model: Model, timeout: float | None) -> Post:
    import openai

    # The class's own copy leaves out the logging of a `ws.client`, which would log calls twice.
    client = type(model.client).copy(model.client, max_retries=0)
    options = {"headers": model.extra_headers}

    async def post(path: str, body: bytes) -> Attempt:
        send = functools.partial(
            client.post, path, body=json.loads(body), cast_to=str, options=options
        )
        try:
            async with asyncio.timeout(timeout):
                if inspect.iscoroutinefunction(client.post):
                    return Attempt(200, await send())
                loop = asyncio.get_running_loop()
                return Attempt(200, await loop.run_in_executor(_threads(os.getpid()), send))
        except openai.APIStatusError as error:
            sent = credentials_in([model.headers, model.fields])
            text = hide_credentials(error.response.text, sent)
            return Attempt(error.status_code, text, error.response.headers)
        except openai.APIConnectionError as error:
            return Attempt(None, describe(error), unreachable=is_unreachable(error))
        except TimeoutError:
            return Attempt(None, f"Timed out after {timeout} s.")

    return post


@functools.cache
def _threads(pid: int) -> ThreadPoolExecutor:
    # The loop's own pool has a few threads per core, which would cap the concurrency.
    return ThreadPoolExecutor(256, thread_name_prefix="evalkit-call")
