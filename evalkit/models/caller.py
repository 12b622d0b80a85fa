"""The model calls of one run (`Caller`) and of one of its results (`Scope`)."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar, Token
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Generic, Protocol, Self, TypeVar

from evalkit.core.errors import EndpointError, InputError, StopError, whole_number
from evalkit.core.values import Row, several
from evalkit.models.batch import Batches
from evalkit.models.batch_apis import batch_api
from evalkit.models.budget import Budget, CallEstimate, SharedBudget, Size, unpriced
from evalkit.models.cache import Cache
from evalkit.models.call import Call, CallGroup, LogSink, LogTable, write_logs
from evalkit.models.endpoint import Endpoint, is_transient
from evalkit.models.errors import CHECK_SERVER, fatal_advice
from evalkit.models.model import Model, as_model, as_response_format
from evalkit.models.prices import Price, batch_price
from evalkit.models.providers import EMBEDDINGS
from evalkit.models.providers.provider import Exchange, Json, Provider
from evalkit.models.transcript import Transcript
from evalkit.store.cache import SqliteCache
from evalkit.store.store import Store

DEFAULT_CONCURRENCY = 16
Messages = Sequence[Json]
B = TypeVar("B", bound=Budget, covariant=True)

current_scope: ContextVar["Scope | None"] = ContextVar("evalkit_scope", default=None)


@dataclass(frozen=True)
class CallLimits:
    """How a run's own calls are made.

    Attributes:
        concurrency: The most calls in flight to one model.
        timeout: The seconds that one attempt may take.
        retries: How often to repeat a call after a 5xx or a timeout. A 429 gets twice as many.
    """

    concurrency: int = DEFAULT_CONCURRENCY
    timeout: float | None = 600
    retries: int = 4


@dataclass(slots=True)
class Reply:
    """A model's answer. From the cache, it has the cost and duration of the original call.

    Attributes:
        parsed: What the caller's `parse` function made of it.
    """

    exchange: Exchange
    cost: float | None
    duration_ms: float | None
    cached: bool
    log_id: str
    parsed: Any = None

    @property
    def text(self) -> str | None:
        """The answer's words."""
        return self.exchange.text


class OpenCall(Protocol):
    """An application's stream or background response that has not ended."""

    def step_aside(self) -> None:
        """Let the calls that wait for this one go ahead."""

    def close(self) -> None:
        """Log it as far as it has got."""


class Caller(Generic[B]):
    """What the calls of one run share: the log, the cache, the budget and the endpoints.

    It is itself the `LogSink` of those calls, and counts them on their way.

    Attributes:
        caching_keys: Values that a cached reply must also match, such as an index's version.
        calls: The calls that have ended, including `hits` in the cache.
        retried: The attempts that were repeats.
        has_worked: Whether the user's function has got through any case.
        batches: What sends evalkit's own calls, if they go through batch APIs.
        answering: The scopes whose `with` block is under way.
    """

    def __init__(
        self,
        sink: LogSink,
        cache: Cache | None,
        budget: B,
        limits: CallLimits,
        caching_keys: Iterable[Any] = (),
    ) -> None:
        self.sink = sink
        self.cache = cache
        self.budget = budget
        self.limits = limits
        self.caching_keys = several(caching_keys)
        self.calls = self.hits = self.retried = 0
        self.has_worked = False
        self.batches: Batches | None = None
        self.answering: set[Scope] = set()
        self._endpoints: dict[int | str, Endpoint] = {}
        self._unwritten_hits: dict[str, list[Mapping[str, Any]]] = {}
        self._lock = threading.Lock()

    def check(self, models: Iterable[Model | str]) -> None:
        """Refuse, before any call, a model with no key, or with no price under a budget."""
        for endpoint in map(self.endpoint, models):
            endpoint.open()
            if self.batches:
                batch_api(endpoint.model)
            if self.budget.limit is not None and endpoint.model.find_price() is None:
                raise InputError(unpriced(endpoint.model.name))

    def scope(
        self,
        scenario: str | None = None,
        iteration: int | None = 1,
        result_id: str | None = None,
        table: LogTable = "logs",
        caching_keys: Iterable[Any] = (),
        metadata: Mapping[str, Any] | None = None,
    ) -> "Scope":
        """The calls of one result, which are logged in `table` with `result_id` and `metadata`."""
        return Scope(
            caller=self,
            sink=self,
            cache=self.cache,
            budget=self.budget,
            salt=[scenario, iteration or 1, *self.caching_keys, *several(caching_keys)],
            result_id=result_id,
            table=table,
            metadata=metadata,
        )

    def append(self, **tables: Sequence[Mapping[str, Any]]) -> None:
        """Count logs and pass them on. Those of hits in the cache wait for `write_hits`."""
        calls = [row for table in ("logs", "evaluator_logs") for row in tables.get(table, ())]
        with self._lock:
            self.calls += len(calls)
            self.hits += sum(row["cached"] for row in calls)
            self.retried += sum(max(row["attempts"] - 1, 0) for row in calls)
            if calls and all(row["cached"] for row in calls):
                for table, rows in tables.items():
                    self._unwritten_hits.setdefault(table, []).extend(rows)
                return
        self.sink.append(**tables)

    def write_hits(self) -> None:
        """Store the logs of hits together. A transaction for each would be most of their cost."""
        with self._lock:
            tables, self._unwritten_hits = self._unwritten_hits, {}
        if tables:
            if self.cache:
                self.cache.write_links()
            write_logs(self.sink, tables)

    def spending(self: "Caller[SharedBudget]") -> str:
        """The dollars so far, for a progress bar. Empty if unknown, which is not the same as 0."""
        spent = self.budget.spent
        if not spent and self.calls > self.hits:
            return ""
        return f"${spent:,.{2 if spent >= 1 else 4}f}"

    def endpoint(self, model: Model | str) -> Endpoint:
        """The endpoint of a model."""
        # By identity, since equal models may have different keys. The endpoint keeps it alive.
        key = model if isinstance(model, str) else id(model)
        if key not in self._endpoints:
            self._endpoints[key] = Endpoint(as_model(model), **vars(self.limits))
        return self._endpoints[key]


LocalCaller = Caller[SharedBudget]


def new_caller(
    store: Store,
    *,
    sink: LogSink | None = None,
    cache: bool = True,
    cache_ttl: timedelta | None = timedelta(days=14),
    caching_keys: Iterable[Any] = (),
    budget_usd: float | None = None,
    concurrency: int | None = None,
    timeout: float | None = 600,
    retries: int = 4,
    batch: bool = False,
) -> LocalCaller:
    """A caller that uses a workspace's cache, and logs there unless it is given a `sink`.

    The other arguments are those of `run`.
    """
    if cache_ttl is not None and not isinstance(cache_ttl, timedelta):
        raise InputError(f"cache_ttl takes a timedelta, or None for ever, not {cache_ttl!r}.")
    concurrency = DEFAULT_CONCURRENCY if concurrency is None else concurrency
    caller = Caller(
        sink or store,
        SqliteCache(store.state_dir, cache_ttl) if cache else None,
        SharedBudget(budget_usd),
        CallLimits(whole_number("concurrency", concurrency), timeout, retries),
        caching_keys,
    )
    caller.batches = Batches(store) if batch else None
    return caller


@dataclass(eq=False, kw_only=True)
class Scope(CallGroup):
    """Makes calls for one result, and adds them up. `Caller.scope` makes one.

    Within `with scope:`, the application's own calls belong to it too.

    Attributes:
        prices: For the application's calls, where it gives none of its own.
        dry: Whether it belongs to a dry run, in which the application may send nothing.
        transcript: What the application's calls said.
        steps: The rows of `steps` that it made, as they ended.
        credentials: The keys that they sent, which an error may quote.
    """

    caller: Caller[Budget]
    prices: Mapping[str, Price] | None = None
    dry: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.open_calls: set[OpenCall] = set()
        self.transcript = Transcript()
        self.steps: list[Row] = []
        self.credentials: set[str] = set()
        self._tokens: list[Token[Scope | None]] = []

    def __enter__(self) -> Self:
        self._tokens.append(current_scope.set(self))
        self.caller.answering.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        current_scope.reset(self._tokens.pop())
        if not self._tokens:
            self.caller.answering.discard(self)
            while self.open_calls:
                self.open_calls.pop().close()

    async def chat(
        self,
        model: Model | str,
        messages: Messages,
        parse: Callable[[Exchange], Any] | None = None,
        **params: Any,
    ) -> Reply:
        """Ask a model, or the cache.

        Args:
            model: Its own parameters win over `params`.
            messages: The conversation.
            parse: Gives `Reply.parsed`. If it raises, the reply is not cached.
            **params: Other fields of the request.

        Raises:
            CallError: This call failed.
            StopError: No further call should be made.
        """
        endpoint = self.caller.endpoint(model)
        path, request = _chat_request(endpoint.model, messages, params)
        return await self._ask(endpoint, endpoint.model.api, path, request, parse)

    async def embed(self, model: Model | str, texts: Sequence[str]) -> list[list[float]]:
        """The embedding of each text, in one call."""
        endpoint = self.caller.endpoint(model)
        request = _embeddings_request(endpoint.model, texts)
        reply = await self._ask(endpoint, EMBEDDINGS, "/embeddings", request, EMBEDDINGS.vectors)
        return list(reply.parsed)

    def peek(self, model: Model | str, messages: Messages, **params: Any) -> Exchange | None:
        """The cached reply to a chat request, if there is one. Nothing is sent or logged."""
        endpoint = self.caller.endpoint(model)
        path, request = _chat_request(endpoint.model, messages, params)
        return Call(self.sink, self, endpoint.route(endpoint.model.api, path), request).peek()

    def estimate(
        self, model: Model | str, messages: Messages, expect_out: int | None = None, **params: Any
    ) -> CallEstimate:
        """What `chat` would take, if the reply were `expect_out` tokens long."""
        if self.peek(model, messages, **params):
            return CallEstimate(cached=1)
        model = self.caller.endpoint(model).model
        _, request = _chat_request(model, messages, params)
        return Size.of(model.api, request).estimate(self._price(model), expect_out)

    def estimate_embedding(self, model: Model, texts: Sequence[str]) -> CallEstimate:
        """What `embed` would take."""
        return Size.of(EMBEDDINGS, _embeddings_request(model, texts)).estimate(self._price(model))

    def _price(self, model: Model) -> Price | None:
        price = model.find_price()
        return batch_price(price) if price and self.caller.batches else price

    def stop_cause(self, error: BaseException | None) -> StopError | None:
        """Why the run must stop, if it must, after the user's function returned or raised."""
        self.caller.has_worked |= error is None
        if self.stopped or error is None:
            return self.stopped
        if isinstance(error, StopError):
            return error
        if self.last is None or self.last.error is None:
            return None
        advice = fatal_advice(self.last, has_worked=self.caller.has_worked)
        if advice := CHECK_SERVER if self.last.unreachable else advice:
            where = f"{self.last.model!r} at {self.last.url}"
            return EndpointError(
                f"Stopped, because {where} cannot be used. {self.last.error}\n{advice}"
            )
        return None

    async def _ask(
        self,
        endpoint: Endpoint,
        api: Provider,
        path: str,
        request: Json,
        parse: Callable[[Exchange], Any] | None,
    ) -> Reply:
        parsed = []
        accept = (lambda exchange: parsed.append(parse(exchange))) if parse else None
        batches, route = self.caller.batches, endpoint.route(api, path)
        call = Call(self.sink, self, route, request, accept=accept, batch=bool(batches))
        try:
            exchange = await (batches.ask if batches else _attempts)(call, endpoint, path)
        except BaseException as error:
            call.fail(error)
            raise
        if call.hit:
            try:
                await asyncio.sleep(0)  # Other tasks add their hits, and all are stored together.
            finally:
                self.caller.write_hits()
        cached = call.hit is not None
        return Reply(exchange, call.cost, call.duration_ms, cached, call.log_id, *parsed[-1:])


async def _attempts(call: Call, endpoint: Endpoint, path: str) -> Exchange:
    """Try until there is a good reply or no point in going on. It all makes one log."""
    failed, duration_ms = None, 0.0
    try:
        while True:
            for pending in call.admission():
                await asyncio.wrap_future(pending)
            if call.hit:
                endpoint.succeeded()
                return call.hit.exchange
            async with endpoint.throttle:
                if endpoint.dead:
                    raise EndpointError(endpoint.dead)
                endpoint.open()
                call.sending()
                failed, started = None, time.perf_counter()
                response = await endpoint.post(path, call.payload)
                duration_ms = (time.perf_counter() - started) * 1000
                if response.status is None:
                    exchange = call.no_reply(response.text, unreachable=response.unreachable)
                else:
                    exchange = call.read(response.text, response.status)
                if exchange.error is None and not exchange.has_answer:
                    exchange.error = f"The reply holds no answer: {response.text[:500]}"
                if exchange.error is None:
                    endpoint.succeeded()
                    endpoint.throttle.lift()
                    break
                failed = exchange
                if is_transient(response, failed):
                    endpoint.throttle.lower(started)
                pause = endpoint.pause_before_retry(response, failed, call.attempts)
                call.retry(failed)
            await asyncio.sleep(pause)
    except BaseException:
        if failed:
            call.finish(failed, None, duration_ms)
        raise
    call.finish(exchange, response.text, duration_ms)
    return exchange


def _chat_request(model: Model, messages: Messages, params: Json) -> tuple[str, dict[str, Any]]:
    params = {**params, **model.fields}
    if "response_format" in params:
        params["response_format"] = as_response_format(params["response_format"])
    return model.api.request(model.name, list(map(dict, messages)), params)


def _embeddings_request(model: Model, texts: Sequence[str]) -> Json:
    if model.api.name not in ("openai", "responses"):
        raise model.api.refuse("a request for embeddings")
    return {**model.fields, "model": model.name, "input": list(texts)}
