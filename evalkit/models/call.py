"""One call to a model: the one place that knows the order of single-flight, cache, budget and log.

evalkit's own calls (`caller.py`) and the application's (`capture.py`) both drive a `Call`:

    for pending in call.admission():     # before each attempt
        wait for pending
    if call.hit: use call.hit
    else: call.sending(); send it; call.finish(...), call.retry(...) or call.fail(...)
"""

import hashlib
import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from evalkit.core.errors import BudgetError, StopError, describe
from evalkit.core.stamps import new_id, now
from evalkit.core.values import to_json, to_text
from evalkit.models.budget import Budget, Hold, Size, unpriced
from evalkit.models.cache import Cache, encode_request, may_share
from evalkit.models.prices import Price, Usage, batch_price, find_price, terms_in
from evalkit.models.privacy import Privacy
from evalkit.models.providers import read_exchange
from evalkit.models.providers.provider import Exchange, Json, Provider
from evalkit.store.cache import Entry

log = logging.getLogger("evalkit")
CANCELLED = "Cancelled before the reply came."
LogTable = Literal["logs", "evaluator_logs"]


class LogSink(Protocol):
    """Where logs go: a workspace, or something that passes them on to one."""

    def append(self, **tables: Sequence[Mapping[str, Any]]) -> None:
        """Add rows, by table."""


def write_logs(sink: LogSink, tables: Mapping[str, Sequence[Mapping[str, Any]]]) -> None:
    """Store logs, or warn: the replies have been paid for, and somebody is waiting for them."""
    try:
        sink.append(**tables)
    except Exception as error:
        log.warning(
            "A %s was not logged: %s", "step" if "steps" in tables else "call", describe(error)
        )


@dataclass(eq=False, kw_only=True)
class CallGroup:
    """The calls behind one result: what they share, and what they add up to, from any thread.

    A cached reply counts as the original call did.

    Attributes:
        salt: What a cached reply must match besides the request, such as the scenario.
        label: The name of the variant that makes the calls.
        metadata: Stored with each log.
        hits: How many of the `calls` the cache answered.
        cost: Like `tokens_in` and `tokens_out`, None if no call was answered or any call's
            share is unknown.
        cost_source: "reported" if the provider gave every share of the cost, else "computed".
        extra_ms: What to add to the time on the clock: the original time of cached replies,
            less the time spent queueing for the budget or for an identical call.
        last: The call that ended last, embeddings aside.
        stopped: The StopError that a call raised, even if the user's code swallowed it.
    """

    sink: LogSink
    cache: Cache | None
    budget: Budget
    salt: Sequence[Any]
    result_id: str | None = None
    table: LogTable = "logs"
    label: str = ""
    metadata: Mapping[str, Any] | None = None

    calls: int = 0
    hits: int = 0
    cost: float | None = None
    tokens_in: int | None = None
    tokens_out: int | None = None
    cost_source: str | None = None
    extra_ms: float = 0.0
    last: Exchange | None = None
    stopped: StopError | None = None

    def __post_init__(self) -> None:
        self._lock = threading.RLock()
        self._keys: set[bytes] = set()
        self._summed = False
        self._in_flight = 0
        self._counted_until = 0.0

    def claim_key(self, route: str, payload: bytes) -> bytes:
        """A request's cache key. Its repeats within the result each get another."""
        digest = hashlib.sha256(to_json([route, self.salt]).encode() + payload).digest()[:20]
        with self._lock:
            keys = (b"%b%d" % (digest, number) for number in itertools.count())
            key = next(key for key in keys if key not in self._keys)
            self._keys.add(key)
        return key

    def release_key(self, key: bytes) -> None:
        """Give back the key of a request that left nothing in the cache, for its retry."""
        self._keys.discard(key)

    def call_started(self, queued_ms: float) -> None:
        """Note that a call is in flight."""
        with self._lock:
            if not self._in_flight:
                self._counted_until = time.perf_counter()
                self.extra_ms -= queued_ms
            self._in_flight += 1

    def call_ended(self) -> float:
        """The time that a call added. Calls side by side share theirs, so that it adds up."""
        with self._lock:
            self._in_flight -= 1
            since, self._counted_until = self._counted_until, time.perf_counter()
            return (self._counted_until - since) * 1000

    def add(self, exchange: Exchange, cost: float | None, replayed_ms: float | None = None) -> None:
        """Count a call that has ended. One from the cache has the time that it first took."""
        is_embedding = exchange.api.request_type == "embeddings"
        with self._lock:
            self.calls += 1
            self.hits += replayed_ms is not None
            self.extra_ms += replayed_ms or 0.0
            if exchange.error or not is_embedding:
                self.last = exchange
            if exchange.error and exchange.status != 200:
                return  # It generated nothing, so the sums of the others still stand.
            usage = exchange.usage
            tokens_out = 0 if is_embedding else usage.tokens_out
            shares = {"cost": cost, "tokens_in": usage.tokens_in, "tokens_out": tokens_out}
            for name, share in shares.items():
                total = getattr(self, name) if self._summed else 0
                setattr(self, name, None if total is None or share is None else total + share)
            reported = cost == exchange.reported_cost and self.cost_source != "computed"
            self.cost_source = None if self.cost is None else "reported" if reported else "computed"
            self._summed = True


@dataclass(frozen=True, kw_only=True)
class Route:
    """Where a request goes, and who sends it.

    Attributes:
        url: Without credentials.
        provider: What logs call the seller, whose prices apply.
        routing: A digest of what else decides the answer, such as a gateway's header.
        key_digest: Stands for the request's API keys.
        label: What tells this caller from others that send the same request with another key.
    """

    api: Provider
    url: str
    provider: str
    routing: str = ""
    key_digest: str = ""
    label: str = ""
    prices: Mapping[str, Price] | None = None


class Hit(NamedTuple):
    """A reply from the cache, and its text as the server sent it."""

    exchange: Exchange
    text: str


@dataclass(eq=False)
class Call:
    """One call, with all its attempts, from before it is sent until it is logged.

    Attributes:
        sink: Where its log goes.
        group: The result that it belongs to. With none, the call is only logged.
        columns: More columns for its log, such as `event_id` and `metadata`.
        may_cache: Whether the group's cache may answer it and keep its reply.
        accept: Raises for a reply that must be neither served from the cache nor kept in it.
        batch: Whether it goes through a batch API, at that price.
        hit: The reply, once `admission` has found it in the cache.
        cost: What it cost or, for a hit, what the original call did. `duration_ms` likewise.
        row: Its log, once it has one.
    """

    sink: LogSink
    group: CallGroup | None
    route: Route
    request: Json
    columns: Mapping[str, Any] = field(default_factory=dict)
    privacy: Privacy | None = None
    may_cache: bool = True
    accept: Callable[[Exchange], object] | None = None
    batch: bool = False

    def __post_init__(self) -> None:
        self.log_id = new_id()
        self.created_at = now()
        self.attempts = 0
        self.hit: Hit | None = None
        self.cost: float | None = None
        self.duration_ms: float | None = 0.0
        self.has_ended = False
        self._started = time.perf_counter()
        self._hold: Hold | None = None
        self._settled: Exchange | None = None
        self._earlier_cost = 0.0
        self._leads = False
        self._cache: Cache | None = None
        if group := self.group:
            self.payload = encode_request(self.request)
            self._key = group.claim_key(self.route.url + self.route.routing, self.payload)
            self._entry_key = self._key
            self._asker = f"{self.route.key_digest} {self.route.label}"
            # These depend on state that the server keeps, or change it.
            is_stateful = self.request.get("conversation") or self.request.get("background")
            self._cache = group.cache if self.may_cache and not is_stateful else None

    def admission(self, *, may_wait: bool = True) -> Iterator[Future[Any]]:
        """What to wait for, in turn, before an attempt. Afterwards, `hit` may hold the reply.

        Args:
            may_wait: False where waiting would block the very calls that are waited for.

        Raises:
            BudgetError: Here or from a future, if the attempt may not be made.
        """
        if self.group is None:
            return
        if self._cache and not self.attempts:
            # Were two identical requests both sent, each result would go on from its own reply,
            # and a rerun could replay only one of them.
            self._leads, first = self._cache.join(self._key)
            if first and may_wait:
                yield first
            if found := self._lookup():
                self._replay(*found, queued_ms=self.elapsed_ms() if first else 0.0)
                return
        if self.group.budget.limit is not None:
            yield self._reserve(self.group.budget, may_wait)

    @property
    def key(self) -> bytes:
        """What stands for its request, route and case, in any process."""
        return self._key

    def peek(self) -> Exchange | None:
        """The cached reply, if there is one. It ends the call, and leaves no trace."""
        found = self._lookup()
        self._end(cached=False)
        return found[0] if found else None

    def sending(self) -> None:
        """Note that an attempt starts."""
        self.attempts += 1
        if self.attempts == 1:
            queued_ms, self._started = self.elapsed_ms(), time.perf_counter()
            if self.group:
                self.group.call_started(queued_ms)

    def elapsed_ms(self) -> float:
        """The time since the request was first sent."""
        return (time.perf_counter() - self._started) * 1000

    def retry(self, failed: Exchange) -> None:
        """Note a failed attempt that another will follow, which needs money of its own."""
        self._earlier_cost += self._settle(failed)[0] or 0.0

    def finish(
        self,
        exchange: Exchange,
        text: str | None,
        duration_ms: float | None,
        ttft_ms: float | None = None,
        *,
        is_logged: bool = False,
    ) -> None:
        """Log how the last attempt ended, and cache its `text` if that is given and sound.

        A reply from a batch has no duration. If an earlier process fetched it and it `is_logged`,
        it is logged again as a hit is, so that its cost is counted once.

        Raises:
            Exception: Whatever `accept` raises. The call is logged all the same.
        """
        self.duration_ms, waited_ms = duration_ms, 0.0
        self.cost, source = self._settle(exchange)
        if self.group:
            waited_ms = self.group.call_ended()
            self.group.add(exchange, self.cost)
        spent = self.cost if not self._earlier_cost else self._earlier_cost + (self.cost or 0.0)
        measured = {"cost": spent, "cost_source": source, "duration_ms": duration_ms}
        if is_logged:
            measured |= {"cost": 0.0, "cost_source": None}
        row = self._row(exchange, cached=is_logged, ttft_ms=ttft_ms, **measured)
        write_logs(self.sink, {self._table: [row]})
        cached = False
        try:
            if exchange.error is None and self.accept:
                self.accept(exchange)
            # The cache must not hold what the log may not.
            is_whole = row["response"] == exchange.logged_body
            if self._cache and text and is_whole and _is_sound(exchange):
                entry = Entry(text, self.cost, duration_ms, waited_ms, self._asker)
                self._cache.put(self._entry_key, entry, self.log_id, row["result_id"])
                cached = True
        finally:
            self._end(cached)

    def fail(self, error: BaseException) -> None:
        """End a call on an error, unless it has ended. One that was never sent leaves no log."""
        if self.group and isinstance(error, StopError):
            self.group.stopped = error
        if self.has_ended:
            return
        if self.attempts:
            self.finish(self.no_reply(error), None, self.elapsed_ms())
        else:
            self._release_hold(0.0, Usage())
            self._end(cached=False)

    def no_reply(self, why: BaseException | str, *, unreachable: bool = False) -> Exchange:
        """An attempt that got no response, as an exchange."""
        exchange = read_exchange(self.request, None, None, self.route.url, self.route.api)
        if isinstance(why, BaseException):
            why = describe(why) if isinstance(why, Exception) else CANCELLED
        exchange.error, exchange.transient, exchange.unreachable = why, True, unreachable
        return exchange

    def read(self, text: str, status: int) -> Exchange:
        """A response to this call's request."""
        return read_exchange(self.request, text, status, self.route.url, self.route.api)

    def step_aside(self) -> None:
        """Let the calls that wait for this one go ahead, as it may not end for a long time."""
        self._release_waiters()
        if self.group and self._hold:
            self.group.budget.assume(self._hold)

    @property
    def _table(self) -> LogTable:
        return self.group.table if self.group else "logs"

    def _lookup(self) -> tuple[Exchange, Entry] | None:
        entry = self._cache.get(self._key) if self._cache else None
        if self._cache and entry and not may_share(entry.asker, self._asker):
            self._entry_key = hashlib.sha256(self._key + self.route.label.encode()).digest()[:20]
            entry = self._cache.get(self._entry_key)
        if entry is None or not _is_sound(exchange := self.read(entry.response, 200)):
            return None
        self.cost, self.duration_ms = entry.cost, entry.duration_ms
        if self.cost is None or self.route.prices:  # The user may have given a price since.
            route, was_batched = self.route, entry.duration_ms is None
            self.cost = exchange.cost(route.provider, self.created_at, route.prices, was_batched)[0]
        try:
            if self.accept:
                self.accept(exchange)
        except Exception:  # It has grown stricter since the reply was kept.
            return None
        return exchange, entry

    def _replay(self, exchange: Exchange, entry: Entry, queued_ms: float) -> None:
        """Log a hit as free, and give its original cost and time to the result."""
        assert self.group and self._cache
        self.hit = Hit(exchange, entry.response)
        row = self._row(exchange, cached=True, cost=0.0, cost_source=None)
        if entry.asker is None:  # It goes to the first who asks, so that no other key shares it.
            entry = entry._replace(asker=self._asker)
            self._cache.put(self._entry_key, entry, self.log_id, row["result_id"])
        self._end(cached=True)
        self.group.add(exchange, self.cost, replayed_ms=entry.waited_ms - queued_ms)
        self._cache.link(self._entry_key, self.log_id, row["result_id"])
        write_logs(self.sink, {self._table: [row]})

    def _reserve(self, budget: Budget, may_wait: bool) -> Future[None]:
        route, terms = self.route, terms_in(self.request, self.batch)
        model = route.api.requested_model(self.request, route.url)
        price = find_price(model, route.provider, self.created_at, terms, route.prices)
        if price is None:
            raise BudgetError(unpriced(model))
        price = batch_price(price) if self.batch else price
        self._hold = Hold(str(model), price, Size.of(route.api, self.request), self.batch)
        return budget.reserve(self._hold, may_wait)

    def _settle(self, exchange: Exchange) -> tuple[float | None, str | None]:
        """Count an attempt against the budget, and return its cost and the source of that."""
        if exchange is self._settled:  # Its retry was never made.
            self._release_hold(0.0, Usage())
            return None, None
        self._settled = exchange
        route = self.route
        cost, source = exchange.cost(route.provider, self.created_at, route.prices, self.batch)
        usage = exchange.usage
        if self._hold and usage.tokens_out is None and exchange.output:
            usage = Usage(tokens_out=len((to_text(exchange.output) or "").encode()))
        # An attempt that timed out may have been billed. One that was turned away was not.
        refused = exchange.unreachable or (exchange.status or 0) >= 400
        refused |= self.batch and exchange.status is None  # Nor was one that expired.
        self._release_hold(0.0 if cost is None and refused else cost, usage)
        return cost, source

    def _release_hold(self, cost: float | None, usage: Usage) -> None:
        if self.group:
            self.group.budget.settle(self._hold, cost, usage)
            self._hold = None

    def _end(self, cached: bool) -> None:
        self.has_ended = True
        if self.group and not cached and self.may_cache:
            self.group.release_key(self._key)
        self._release_waiters()

    def _release_waiters(self) -> None:
        if self._leads and self._cache:
            self._leads = False
            self._cache.leave(self._key)

    def _row(self, exchange: Exchange, **measured: Any) -> dict[str, Any]:
        group = self.group
        metadata = {**((group and group.metadata) or {}), **self.columns.get("metadata", {})}
        row = {
            **exchange.columns(),
            **self.columns,
            **measured,
            "id": self.log_id,
            "created_at": self.created_at,
            "provider": self.route.provider,
            "attempts": self.attempts,
            "result_id": group and group.result_id,
            "metadata": metadata or None,
        }
        self.row = self.privacy.apply(row) if self.privacy else row
        return self.row


def _is_sound(exchange: Exchange) -> bool:
    """Whether a reply may be cached. An error never is, nor a reply whose result would be one."""
    return exchange.error is None and exchange.cut_off_error is None
