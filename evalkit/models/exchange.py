"""The bookkeeping of one call: its place in the cache, its hold on the budget, and its log."""

import hashlib
import logging
import time
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

from evalkit.core.errors import describe
from evalkit.core.stamps import new_id, now
from evalkit.models.bodies import Call, read_call, request_type_of
from evalkit.models.budget import Hold
from evalkit.models.estimate import token_bound
from evalkit.models.keys import encode_request, may_share
from evalkit.models.prices import Price, find_price
from evalkit.models.privacy import Privacy
from evalkit.store.cache import Entry
from evalkit.store.store import Store

if TYPE_CHECKING:
    from evalkit.models.scope import Scope

log = logging.getLogger("evalkit")
CANCELLED = "Cancelled before the reply came."


def write_logs(store: Store, rows_by_table: Mapping[str, list[dict[str, Any]]]) -> None:
    """Store logs, or warn: the replies have been paid for, and somebody is waiting for them."""
    try:
        store.append(**rows_by_table)
    except Exception as error:
        log.warning("A call was not logged: %s", describe(error))


@dataclass(eq=False)
class Exchange:
    """One call, from before it is sent until it is logged.

    Attributes:
        scope: The result that the call belongs to. With none, the call is only logged.
        routing: What else besides the URL and the request decides the answer.
        key_digest: Stands for the request's API keys.
        label: What tells this caller from others that send the same request with another key.
    """

    store: Store
    scope: "Scope | None"
    url: str
    request: Mapping[str, Any]
    _: KW_ONLY
    provider: str
    routing: str = ""
    key_digest: str = ""
    label: str = ""
    prices: Mapping[str, Price] | None = None
    privacy: Privacy | None = None
    metadata: Mapping[str, Any] | None = None
    event_id: str | None = None

    def __post_init__(self) -> None:
        self.log_id = new_id()
        self.created_at = now()
        self.attempts = 0
        self.cost: float | None = None
        self.duration_ms = 0.0
        self._hold: Hold | None = None
        self._waited_ms = 0.0
        self._started = time.perf_counter()
        self._leads = self._queued = False
        self._cache = None
        if self.scope:
            self.payload = encode_request(self.request)
            self._key = self.scope.claim_key(self.url + self.routing, self.payload)
            self._entry_key = self._key
            self._asker = f"{self.key_digest} {self.label}"
            # These depend on state that the server keeps, or change it.
            if not (self.request.get("conversation") or self.request.get("background")):
                self._cache = self.scope.caller.cache

    def twin(self) -> Future[None] | None:
        """If another result's call with this key is in flight, a future to await before `lookup`.

        Were both sent, each would go on from its own reply, and a rerun could replay only one.
        """
        if not (self.scope and self._cache):
            return None
        self._leads, twin = self.scope.caller.join(self._key)
        self._queued = twin is not None
        return twin

    def lookup(self) -> tuple[Call, Entry] | None:
        """The cached reply, if there is a sound one."""
        if self._cache is None:
            return None
        entry = self._cache.get(self._key)
        if entry and not may_share(entry.asker, self._asker):
            self._entry_key = hashlib.sha256(self._key + self.label.encode()).digest()[:20]
            entry = self._cache.get(self._entry_key)
        if entry is None:
            return None
        call = read_call(self.request, entry.response, 200, self.url)
        if call.error or call.cut_off_error:
            return None
        self.cost, self.duration_ms = entry.cost, entry.duration_ms
        if self.cost is None or self.prices:  # The user may have given a price since.
            self.cost = call.cost(self.provider, self.created_at, self.prices)[0]
        return call, entry

    def replay(self, call: Call, entry: Entry) -> None:
        """Queue a hit's log, as free, and give its original cost and time to the result."""
        assert self.scope and self._cache
        queued_ms = self.elapsed_ms() if self._queued else 0.0
        if entry.asker is None:  # It goes to the first who asks, so that no other key shares it.
            entry = entry._replace(asker=self._asker)
            self._cache.put(self._entry_key, entry, self.log_id, self.scope.result_id)
        self._release_twins()
        self.scope.add(call, self.cost, replayed_ms=entry.waited_ms - queued_ms)
        self.scope.caller.count(attempts=0)
        row = self._row(call, cached=True, cost=0.0, cost_source=None, attempts=0)
        self.scope.caller.queue_hit(self._entry_key, self.scope.table, row)

    def reserve(self, *, may_wait: bool = True) -> Future[None] | None:
        """If there is a budget, a future that is done when the call may start."""
        if self.scope is None or self.scope.caller.budget.limit is None:
            return None
        model, tier = self.request.get("model"), self.request.get("service_tier")
        price = find_price(model, self.provider, self.created_at, tier, self.prices)
        generates = request_type_of(self.url) != "embeddings"
        budget = self.scope.caller.budget
        self._hold = budget.hold(self.request, price, generates=generates, may_wait=may_wait)
        return self._hold.granted

    def free_budget(self, cost: float | None, tokens_out: int | None = None) -> None:
        """Give back the call's hold on the budget, counting `cost` as spent."""
        if self.scope:
            self.scope.caller.budget.settle(self._hold, cost, tokens_out)
            self._hold = None

    def step_aside(self) -> None:
        """Let the calls that wait for this one go ahead, as it may not end for a long time."""
        self._release_twins()
        if self.scope and self._hold:
            self.scope.caller.budget.assume(self._hold)

    def start_attempt(self) -> None:
        """Note that the request is being sent."""
        self.attempts += 1
        if self.attempts == 1:
            queued_ms, self._started = self.elapsed_ms(), time.perf_counter()
            if self.scope:
                self.scope.call_started(queued_ms)

    def elapsed_ms(self) -> float:
        """The time since the request was first sent."""
        return (time.perf_counter() - self._started) * 1000

    def finish(self, call: Call, duration_ms: float, ttft_ms: float | None = None) -> None:
        """Log how the call ended, and add it to the budget and the result."""
        if call.cut_off_error:
            self._cache = None  # Its result is an error, and an error is never cached.
        self.duration_ms = duration_ms
        self.cost, source = call.cost(self.provider, self.created_at, self.prices)
        if self.scope:
            refused = self.cost is None and call.status is not None and call.status >= 400
            tokens_out = call.usage.tokens_out
            if tokens_out is None and call.output and self._hold:
                tokens_out = token_bound(call.output)
            self.free_budget(0.0 if refused else self.cost, tokens_out)
            self._waited_ms = self.scope.call_ended()
            self.scope.add(call, self.cost)
            self.scope.caller.count(self.attempts)
        row = self._row(
            call,
            cached=False,
            cost=self.cost,
            cost_source=source,
            duration_ms=duration_ms,
            ttft_ms=ttft_ms,
            attempts=self.attempts,
        )
        write_logs(self.store, {self.scope.table if self.scope else "logs": [row]})

    def fail(self, error: BaseException) -> None:
        """End a call that got no response. One that was never sent leaves no log."""
        if self.attempts:
            call = read_call(self.request, None, None, self.url)
            call.error = describe(error) if isinstance(error, Exception) else CANCELLED
            self.finish(call, self.elapsed_ms())
        else:
            self.free_budget(0.0)

    def keep(self, response: str) -> None:
        """Cache the reply."""
        if self.scope and self._cache:
            entry = Entry(response, self.cost, self.duration_ms, self._waited_ms, self._asker)
            self._cache.put(self._entry_key, entry, self.log_id, self.scope.result_id)
        self._release_twins()

    def discard(self) -> None:
        """Leave the call's place in the cache to the next identical request: its retry."""
        if self.scope:
            self.scope.release_key(self._key)
        self._release_twins()

    def _release_twins(self) -> None:
        if self.scope and self._leads:
            self._leads = False
            self.scope.caller.leave(self._key)

    def _row(self, call: Call, **measured: Any) -> dict[str, Any]:
        scope = self.scope
        row = {
            **call.columns(),
            **measured,
            "id": self.log_id,
            "event_id": self.event_id,
            "created_at": self.created_at,
            "provider": self.provider,
            "result_id": scope and scope.result_id,
            "metadata": {**((scope and scope.metadata) or {}), **(self.metadata or {})} or None,
        }
        stored = self.privacy.apply(row) if self.privacy else row
        whole = row["response"] if call.request_type == "embeddings" else call.body
        if stored["response"] != whole:
            self._cache = None  # The cache must not hold what the log may not.
        return stored
