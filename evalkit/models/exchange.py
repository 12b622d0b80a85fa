"""The bookkeeping of one call: its place in the cache, its hold on the budget, and its log."""

import logging
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from evalkit.core.errors import describe
from evalkit.core.stamps import new_id, now
from evalkit.core.values import to_json
from evalkit.models.bodies import Call, read_call
from evalkit.models.budget import Hold
from evalkit.models.cache import Entry
from evalkit.models.prices import Price, find_price

if TYPE_CHECKING:
    from evalkit.models.scope import Scope
    from evalkit.store.store import Store

log = logging.getLogger("evalkit")


def encode_request(request: Mapping[str, Any]) -> bytes:
    """A request as it is sent and hashed. The order of a schema's fields matters, so it stays."""
    return to_json(dict(sorted(request.items()))).encode()


@dataclass(eq=False)
class Exchange:
    """One call, from before it is sent until it is logged.

    Attributes:
        scope: The result that the call belongs to. With none, the call is only logged.
        edit: Changes the log's row before it is stored.
    """

    store: "Store"
    scope: "Scope | None"
    url: str
    request: Mapping[str, Any]
    provider: str
    prices: Mapping[str, Price] | None = None
    edit: Callable[[dict[str, Any]], dict[str, Any]] | None = None

    def __post_init__(self) -> None:
        self.log_id = new_id()
        self.created_at = now()
        self.payload = encode_request(self.request)
        self.attempts = 0
        self.cost: float | None = None
        self.duration_ms = 0.0
        self._key = self.scope.claim_key(self.url, self.payload) if self.scope else b""
        self._hold: Hold | None = None
        self._waited_ms = 0.0
        self._started = self._queued = time.perf_counter()

    def lookup(self) -> Entry | None:
        """The cached reply, if there is one."""
        cache = self.scope and self.scope.caller.cache
        return cache.get(self._key) if cache else None

    def replay(self, entry: Entry) -> Call:
        """Log a cached reply as free, and give its original cost and time to the result."""
        assert self.scope and self.scope.caller.cache
        call = read_call(self.request, entry.response, 200, self.url)
        self.cost, self.duration_ms = entry.cost, entry.duration_ms
        if self.cost is None or self.prices:  # The user may have given a price since.
            self.cost = call.cost(self.provider, self.created_at, self.prices)[0]
        self.scope.caller.cache.link(self._key, self.log_id, self.scope.result_id)
        self.scope.add(call, self.cost, replayed_ms=entry.waited_ms)
        self._log(call, cached=True, cost=0.0, cost_source=None, attempts=0)
        return call

    def reserve(self) -> Future[None] | None:
        """If there is a budget, a future that is done when the call may start."""
        if self.scope is None or self.scope.caller.budget.limit is None:
            return None
        model, tier = self.request.get("model"), self.request.get("service_tier")
        price = find_price(model, self.provider, self.created_at, tier, self.prices)
        generates = not self.url.endswith("/embeddings")
        self._hold = self.scope.caller.budget.hold(self.request, price, generates=generates)
        return self._hold.granted

    def start_attempt(self) -> float:
        """Note that the request is being sent, and return the time."""
        self._started = time.perf_counter()
        self.attempts += 1
        if self.scope and self.attempts == 1:
            self.scope.call_started(queued_ms=(self._started - self._queued) * 1000)
        return self._started

    def elapsed_ms(self) -> float:
        """The time since the latest attempt started."""
        return (time.perf_counter() - self._started) * 1000

    def free_budget(self, cost: float | None, tokens_out: int | None = None) -> None:
        """Give back the call's hold on the budget, counting `cost` as spent."""
        if self.scope:
            self.scope.caller.budget.settle(self._hold, cost, tokens_out)
            self._hold = None

    def finish(self, call: Call, duration_ms: float, ttft_ms: float | None = None) -> None:
        """Log how the call ended, and add it to the budget and the result."""
        self.duration_ms = duration_ms
        self.cost, source = call.cost(self.provider, self.created_at, self.prices)
        if self.scope:
            refused = call.status is not None and call.status >= 400
            self.free_budget(0.0 if refused else self.cost, call.usage.tokens_out)
            self._waited_ms = self.scope.call_ended(self.attempts)
            self.scope.add(call, self.cost)
        self._log(
            call,
            cached=False,
            cost=self.cost,
            cost_source=source,
            duration_ms=duration_ms,
            ttft_ms=ttft_ms,
            attempts=self.attempts,
        )

    def fail(self, error: BaseException | str) -> None:
        """End a call that got no response. One that was never sent leaves no log."""
        if self.attempts:
            call = read_call(self.request, None, None, self.url)
            call.error = error if isinstance(error, str) else describe(error)
            self.finish(call, self.elapsed_ms())
        else:
            self.free_budget(0.0)

    def keep(self, response: str) -> None:
        """Cache the reply."""
        if self.scope and self.scope.caller.cache:
            entry = Entry(response, self.cost, self.duration_ms, self._waited_ms)
            self.scope.caller.cache.put(self._key, entry, self.log_id, self.scope.result_id)

    def discard(self) -> None:
        """Leave the call's place in the cache to the next identical request: its retry."""
        if self.scope:
            self.scope.release_key(self._key)

    def _log(self, call: Call, **measured: Any) -> None:
        row = {
            **call.columns(),
            **measured,
            "id": self.log_id,
            "created_at": self.created_at,
            "provider": self.provider,
            "result_id": self.scope and self.scope.result_id,
            "metadata": self.scope and self.scope.metadata,
        }
        try:
            row = self.edit(row) if self.edit else row
            self.store.append(**{self.scope.table if self.scope else "logs": [row]})
        except Exception as error:
            # The reply has been paid for, and the application is waiting for it.
            log.warning("A call to %s was not logged: %s", call.model, describe(error))
