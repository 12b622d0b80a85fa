"""Posting to one model: the connection, how many at once, when to try again, when to give up.

An SDK spends eight times the CPU on a call that aiohttp does, so one is used only when the user
brings a client.
"""

import asyncio
import atexit
import contextlib
import contextvars
import functools
import inspect
import json
import os
import random
import re
import ssl
import sys
import time
import urllib.request
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from evalkit.core.credentials import credentials_in, hide_credentials
from evalkit.core.errors import CallError, EndpointError, InputError, describe
from evalkit.core.stamps import now
from evalkit.models.call import Route
from evalkit.models.errors import CHECK_SERVER, fatal_advice, is_rate_limit
from evalkit.models.model import Model
from evalkit.models.providers.provider import Exchange, Provider, is_transient_status

FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 20
_LONGEST_RETRY_AFTER_SECONDS = 120
_CONNECT_SECONDS, _SILENCE_SECONDS = 5, 600
# So many calls in a row that use up their retries are an outage, not a run of hard cases.
_OUTAGE_CALLS = 100
# Fewer will do where the fault itself points at the endpoint.
_SUSPECT_CALLS = 8
# Google gives the wait as `retryDelay`, and Groq, OpenAI and Azure in a sentence.
_WAIT_IN_BODY = re.compile(
    r"(?:retryDelay\W+|(?:try again|retry) (?:in|after) )((?:[\d.]+ ?(?:ms|[hms]))+)", re.IGNORECASE
)
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}

# True while a request is sent that is accounted for already, which capture must let through.
accounted: contextvars.ContextVar[bool] = contextvars.ContextVar("evalkit_accounted", default=False)


class Response(NamedTuple):
    """A response or, with no status, the reason why none came."""

    status: int | None
    text: str
    headers: Mapping[str, str] = {}
    unreachable: bool = False


Post = Callable[[str, bytes], Awaitable[Response]]


class Throttle:
    """A limit on calls in flight that halves under strain, and climbs back as calls succeed."""

    def __init__(self, concurrency: int) -> None:
        self.limit = self._ceiling = float(concurrency)
        self._in_flight = 0
        self._lowered_at = 0.0
        self._waiting: deque[asyncio.Future[None]] = deque()

    async def __aenter__(self) -> None:
        if self._in_flight + 1 <= self.limit and not self._waiting:
            self._in_flight += 1
            return
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append(turn)
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():  # The place came at the same moment: pass it on.
                await self.__aexit__()
            raise

    async def __aexit__(self, *_: object) -> None:
        self._in_flight -= 1
        while self._waiting and self._in_flight + 1 <= self.limit:
            turn = self._waiting.popleft()
            if not turn.cancelled():
                self._in_flight += 1
                turn.set_result(None)

    def lower(self, started: float) -> None:
        """Halve the limit, unless it has been halved since the failed call started."""
        if started > self._lowered_at:
            self.limit = max(1.0, min(self.limit, self._in_flight + 1) / 2)
            self._lowered_at = time.perf_counter()

    def lift(self) -> None:
        """Add about one to the limit for each round of calls that succeed."""
        self.limit = min(self._ceiling, self.limit + 1 / self.limit)


class Endpoint:
    """One model's connection and state, for the length of a run.

    Attributes:
        dead: Why no call can succeed, once that is known.
    """

    def __init__(self, model: Model, concurrency: int, timeout: float | None, retries: int) -> None:
        model.find_price()  # Loads the price list now: later it would add to the calls in flight.
        self.model = model
        self.throttle = Throttle(concurrency)
        self.dead: str | None = None
        self._timeout = timeout
        self._retries = retries
        self._routes: dict[str, Route] = {}
        self._post: Post | None = None
        self._answered = False
        self._failures_in_a_row = 0

    def route(self, api: Provider, path: str) -> Route:
        """Where a request to a path under the model's base URL goes."""
        if path not in self._routes:
            model = self.model
            self._routes[path] = Route(
                api=api,
                url=model.endpoint + path,
                provider=model.provider,
                routing=model.routing,
                key_digest=model.key_digest,
                label=model.label,
                prices={model.name: model.price} if model.price else None,
            )
        return self._routes[path]

    def open(self) -> Post:
        """The function that sends requests. It is made on demand: a dry run needs no key."""
        if self._post is None:
            self._post = _transport(self.model)(self.model, self._timeout)
        return self._post

    async def post(self, path: str, body: bytes) -> Response:
        """Make one attempt."""
        token = accounted.set(True)
        try:
            response = await self.open()(path, body)
        except TimeoutError:
            return Response(None, f"Timed out after {self._timeout} s.")
        finally:
            accounted.reset(token)
        return self._without_credentials(response)

    async def request(self, method: str, path: str, **parts: Any) -> Response:
        """Make one request that is no call to the model. Its parts have httpx's names."""
        token = accounted.set(True)
        try:
            send = _request_by_httpx if self.model.client is None else _request_by_client
            return self._without_credentials(await send(self.model, method, path, **parts))
        finally:
            accounted.reset(token)

    def _without_credentials(self, response: Response) -> Response:
        if response.status == 200 and '"error"' not in response.text:
            return response
        model, query = self.model, dict(urllib.parse.parse_qsl(urlsplit(self.model.url).query))
        sent = credentials_in([model.headers, query, model.fields])
        return response._replace(text=hide_credentials(response.text, sent))

    def succeeded(self) -> None:
        """Note a good reply, even one from the cache: a rerun sends only the cases that failed."""
        self._answered = True
        self._failures_in_a_row = 0

    def pause_before_retry(self, response: Response, failed: Exchange, attempts: int) -> float:
        """The seconds to wait after a failed attempt. Raises if there is to be no other."""
        error, status = str(failed.error), response.status
        has_worked = self._answered and self._failures_in_a_row < _SUSPECT_CALLS
        if advice := fatal_advice(failed, has_worked=has_worked):
            raise self._give_up(error, advice)
        if not is_transient(response, failed):
            self._failures_in_a_row += status in (403, 404)
            raise CallError(error, status)
        asked = retry_after(response.headers, response.text)
        if asked > _LONGEST_RETRY_AFTER_SECONDS:
            raise self._give_up(
                error, f"It asks for a wait of {asked:.0f} s: run again after that."
            )
        # A rate limit says nothing against the request, so it is given twice the patience.
        retries = self._retries * (2 if is_rate_limit(failed) else 1)
        if response.unreachable and not self._answered:
            retries = min(retries, 1)
        if attempts <= retries:
            backoff = min(FIRST_PAUSE_SECONDS * 2 ** (attempts - 1), _LONGEST_PAUSE_SECONDS)
            return asked + random.uniform(0, 0.1) if asked else backoff * random.uniform(0.5, 1)
        self._failures_in_a_row += 1
        dead_gateway = not self._answered and status in (502, 503, 504)
        patience = _SUSPECT_CALLS if dead_gateway else _OUTAGE_CALLS
        if response.unreachable or self._failures_in_a_row >= patience:
            raise self._give_up(error, CHECK_SERVER)
        raise CallError(f"{error} (tried {attempts} times)", status, transient=True)

    def _give_up(self, error: str, advice: str) -> EndpointError:
        where = f"{self.model.name!r} at {self.model.endpoint}"
        self.dead = self.dead or f"Stopped, because {where} cannot be used. {error}\n{advice}"
        return EndpointError(self.dead)


def is_transient(response: Response, failed: Exchange) -> bool:
    """Whether a failure is the endpoint's, so that the same request may yet succeed."""
    if (advice := response.headers.get("x-should-retry")) in ("true", "false"):
        return advice == "true"
    if response.status is None or response.status < 300:
        return failed.transient or is_rate_limit(failed)
    return is_transient_status(response.status) or is_rate_limit(failed)


def retry_after(headers: Mapping[str, str], body: str = "") -> float:
    """The seconds that a response asks the client to wait; 0 if it does not say."""
    with contextlib.suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after-ms"]) / 1000)
    with contextlib.suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after"]))
    with contextlib.suppress(KeyError, ValueError, TypeError):
        return max(0.0, (parsedate_to_datetime(headers["retry-after"]) - now()).total_seconds())
    with contextlib.suppress(IndexError, ValueError):
        parts = re.findall(r"([\d.]+) ?(ms|[hms])", _WAIT_IN_BODY.findall(body)[0].lower())
        return sum(float(amount) * _SECONDS[unit] for amount, unit in parts)
    return 0.0


def is_unreachable(error: BaseException | None) -> bool:
    """Whether an error of httpx or aiohttp, or one that it caused, means no connection at all."""
    # By name, since there are three HTTP libraries, and none need be imported for this.
    names = {
        kind.__name__ for each in (error, error and error.__cause__) for kind in type(each).__mro__
    }
    no_connection = {"ConnectError", "ConnectTimeout", "ProxyError", "ClientConnectorError"}
    return not names.isdisjoint({*no_connection, "ConnectionTimeoutError"})


def _transport(model: Model) -> Callable[[Model, float | None], Post]:
    if model.client is not None:
        return _through_client
    # Which hosts a proxy serves is for the SDKs' own HTTP library to say, in all its spellings.
    has_proxy = urllib.request.getproxies().keys() & {"http", "https", "all"}
    return _through_httpx if has_proxy else _through_aiohttp


def _through_aiohttp(model: Model, timeout: float | None) -> Post:
    import aiohttp
    from yarl import URL

    headers = _headers(model)
    tls = _tls_context(_network_settings()) if model.url.startswith("https") else True
    limits = aiohttp.ClientTimeout(total=timeout, sock_connect=_CONNECT_SECONDS)
    url = functools.cache(lambda path: URL(_joined(model.url, path)))

    async def post(path: str, body: bytes) -> Response:
        session = _session(asyncio.get_running_loop())
        try:
            async with session.post(
                url(path), data=body, headers=headers, ssl=tls, timeout=limits
            ) as response:
                text = (await response.read()).decode(errors="replace")
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            reason = getattr(error, "os_error", f"no connection within {_CONNECT_SECONDS} s")
            return Response(None, f"Cannot connect: {reason}", unreachable=True)
        except aiohttp.ClientResponseError as error:  # Its text has the URL, with any password.
            return Response(None, f"{type(error).__name__}: {error.message}")
        except aiohttp.ClientError as error:
            return Response(None, describe(error))
        return Response(response.status, text, response.headers)

    return post


def _through_httpx(model: Model, timeout: float | None) -> Post:
    import httpx2

    headers, settings = _headers(model), _network_settings()

    async def post(path: str, body: bytes) -> Response:
        client = _httpx_client(asyncio.get_running_loop(), settings)
        try:
            async with asyncio.timeout(timeout):
                got = await client.post(_joined(model.url, path), content=body, headers=headers)
        except httpx2.HTTPError as error:
            return Response(None, describe(error), unreachable=is_unreachable(error))
        return Response(got.status_code, got.text, got.headers)

    return post


def _through_client(model: Model, timeout: float | None) -> Post:
    # The class's own copy leaves out the logging of a `ws.client`.
    client = type(model.client).copy(model.client, max_retries=0)
    sdk = sys.modules["anthropic" if model.api.name == "anthropic" else "openai"]
    options = {"headers": model.extra_headers}

    async def post(path: str, body: bytes) -> Response:
        send = functools.partial(
            client.post, path, body=json.loads(body), cast_to=str, options=options
        )
        try:
            async with asyncio.timeout(timeout):
                if inspect.iscoroutinefunction(client.post):
                    return Response(200, await send())
                loop, run = asyncio.get_running_loop(), contextvars.copy_context().run
                return Response(200, await loop.run_in_executor(_threads(os.getpid()), run, send))
        except sdk.APIStatusError as error:
            return Response(error.status_code, error.response.text, error.response.headers)
        except sdk.APIConnectionError as error:
            return Response(None, describe(error), unreachable=is_unreachable(error))

    return post


async def _request_by_httpx(
    model: Model, method: str, path: str, params: Mapping[str, Any] = {}, **parts: Any
) -> Response:
    import httpx2

    client = _httpx_client(asyncio.get_running_loop(), _network_settings())
    url = httpx2.URL(_joined(model.url, path)).copy_merge_params(params)
    headers = {name: value for name, value in _headers(model).items() if name != "content-type"}
    timeout = httpx2.Timeout(_SILENCE_SECONDS, connect=_CONNECT_SECONDS)
    try:
        got = await client.request(method, url, headers=headers, timeout=timeout, **parts)
    except httpx2.HTTPError as error:
        return Response(None, describe(error), unreachable=is_unreachable(error))
    return Response(got.status_code, got.text, got.headers)


async def _request_by_client(model: Model, method: str, path: str, **parts: Any) -> Response:
    client = type(model.client).copy(model.client, max_retries=0)
    sdk = sys.modules["anthropic" if model.api.name == "anthropic" else "openai"]
    options = {"headers": dict(model.extra_headers), "params": parts.get("params", {})}
    given = {"body": parts.get("json", parts.get("data"))} if method == "POST" else {}
    if "files" in parts:
        given["files"] = list(parts["files"].items())
        options["headers"]["Content-Type"] = "multipart/form-data"
    send = functools.partial(
        getattr(client, method.lower()), path, cast_to=str, options=options, **given
    )
    try:
        is_async = inspect.iscoroutinefunction(client.post)
        return Response(200, await (send() if is_async else asyncio.to_thread(send)))
    except sdk.APIStatusError as error:
        return Response(error.status_code, error.response.text, error.response.headers)
    except sdk.APIConnectionError as error:
        return Response(None, describe(error), unreachable=is_unreachable(error))


def _joined(base_url: str, path: str) -> str:
    parts = urlsplit(base_url)
    return parts._replace(path=parts.path.rstrip("/") + path).geturl()


def _headers(model: Model) -> dict[str, str]:
    api, own = model.api, model.headers
    if model.endpoint == api.default_url and not credentials_in(own):
        raise InputError(
            f"There is no key for {model.name!r}. Set {api.key_variables[0]}, or pass api_key= "
            "(and base_url=, for another provider or a local server) to ek.Model."
        )
    if urlsplit(model.url).username:  # This header is then made from the user and the password.
        own.pop("authorization", None)
    values = (*own.values(), *model.extra_headers.values())
    if not all(isinstance(value, str) and value.isprintable() for value in values if value):
        raise InputError(f"The key and headers of {model.name!r} must each be one line of text.")
    return {"content-type": "application/json", "user-agent": "evalkit", **own}


def _network_settings() -> tuple[tuple[str, str], ...]:
    """The variables that decide how to connect. A notebook's user may set them at any time."""
    pattern = re.compile(r"^SSL_CERT_|_proxy$", re.IGNORECASE)
    return tuple(item for item in os.environ.items() if pattern.search(item[0]))


@functools.lru_cache(maxsize=4)
def _tls_context(settings: object) -> ssl.SSLContext:
    """Trusts the certificates that the SDKs do."""
    import httpx2

    return httpx2.create_ssl_context()


@functools.lru_cache(maxsize=4)
def _httpx_client(loop: asyncio.AbstractEventLoop, settings: object) -> Any:
    import httpx2

    timeout = httpx2.Timeout(None, connect=_CONNECT_SECONDS)
    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=100)
    return httpx2.AsyncClient(timeout=timeout, limits=limits, follow_redirects=True)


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


@functools.cache
def _threads(pid: int) -> ThreadPoolExecutor:
    # The loop's own pool has a few threads per core, which would cap the concurrency.
    return ThreadPoolExecutor(256, thread_name_prefix="evalkit-call")
