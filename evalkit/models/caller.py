"""What the calls of one run share: the cache, the budget, and a channel to each model."""

import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, Literal

from evalkit.core.errors import InputError, whole_number
from evalkit.core.values import several
from evalkit.models.budget import Budget, unpriced
from evalkit.models.channel import Channel
from evalkit.models.exchange import write_logs
from evalkit.models.model import Model, as_model
from evalkit.models.scope import Scope
from evalkit.store.cache import Cache
from evalkit.store.store import Store

DEFAULT_CONCURRENCY = 16


class Caller:
    """The settings and running totals of one run's model calls.

    Args:
        store: Where calls are logged, and where the cache lives.
        cache: Whether to serve and keep replies.
        cache_ttl: How long a reply may be served; None for ever.
        caching_keys: Values that a cached reply must also match, such as an index's version.
        budget_usd: The most to spend.
        concurrency: The most calls in flight to one model; None for the default.
        timeout: The seconds that one attempt may take.
        retries: How often to repeat a call after a 5xx or a timeout. A 429 gets twice as many.

    Attributes:
        calls: The calls that have ended, including `hits` in the cache.
        retried: The attempts that were repeats.
        has_worked: Whether the user's function has got through any case.
        in_flight: By cache key, a future that is done when the call for that key has ended.
    """

    def __init__(
        self,
        store: Store,
        *,
        cache: bool = True,
        cache_ttl: timedelta | None = timedelta(days=14),
        caching_keys: Iterable[Any] = (),
        budget_usd: float | None = None,
        concurrency: int | None = None,
        timeout: float | None = 600,
        retries: int = 4,
    ) -> None:
        if cache_ttl is not None and not isinstance(cache_ttl, timedelta):
            raise InputError(f"cache_ttl takes a timedelta, or None for ever, not {cache_ttl!r}.")
        concurrency = DEFAULT_CONCURRENCY if concurrency is None else concurrency
        self.store = store
        self.cache = Cache(store.state_dir, cache_ttl) if cache else None
        self.budget = Budget(budget_usd)
        self.calls = self.hits = self.retried = 0
        self.has_worked = False
        self.in_flight: dict[bytes, Future[None]] = {}
        self._unwritten_hits: list[tuple[bytes, str, dict[str, Any]]] = []
        self._hits_lock = threading.Lock()
        self.caching_keys = several(caching_keys)
        self.channel_settings = (whole_number("concurrency", concurrency), timeout, retries)
        self._channels: dict[int | str, Channel] = {}

    def check(self, models: Iterable[Model | str]) -> None:
        """Refuse, before any call, a model with no key, or with no price under a budget."""
        for given in models:
            channel = self.channel(given)
            channel.open()
            model = channel.model
            if self.budget.limit is not None and model.find_price() is None:
                raise InputError(unpriced(model.name))

    def scope(
        self,
        scenario: str | None = None,
        iteration: int | None = 1,
        result_id: str | None = None,
        table: Literal["logs", "evaluator_logs"] = "logs",
        caching_keys: Iterable[Any] = (),
        metadata: Mapping[str, Any] | None = None,
    ) -> Scope:
        """The calls of one result, which are logged in `table` with `result_id` and `metadata`."""
        salt = [scenario, iteration or 1, *self.caching_keys, *several(caching_keys)]
        return Scope(self, salt, result_id, table, metadata)

    def count(self, attempts: int) -> None:
        """Count a call that has ended. One that took no attempt was a hit in the cache."""
        self.calls += 1
        self.hits += attempts == 0
        self.retried += max(attempts - 1, 0)

    def spending(self) -> str:
        """The dollars so far, for a progress bar. Empty if unknown, which is not the same as 0."""
        spent = self.budget.spent
        if not spent and self.calls > self.hits:
            return ""
        return f"${spent:,.{2 if spent >= 1 else 4}f}"

    def join(self, key: bytes) -> tuple[bool, Future[Any] | None]:
        """Whether a call is the first in flight with its key, and what it must wait for."""
        mine: Future[None] = Future()
        mine.set_running_or_notify_cancel()  # So that no waiter can cancel it for the others.
        first = self.in_flight.setdefault(key, mine)
        return (True, None) if first is mine else (False, first)

    def leave(self, key: bytes) -> None:
        """Let the calls that wait for the first one with this key go ahead."""
        self.in_flight.pop(key).set_result(None)

    def queue_hit(self, key: bytes, table: str, row: dict[str, Any]) -> None:
        """Keep the log of a hit in the cache until `write_hits`."""
        with self._hits_lock:
            self._unwritten_hits.append((key, table, row))

    def write_hits(self) -> None:
        """Store the queued logs together, and link them to their cached replies."""
        with self._hits_lock:
            hits, self._unwritten_hits = self._unwritten_hits, []
        if hits and self.cache:
            self.cache.link([(key, row["id"], row["result_id"]) for key, _, row in hits])
            tables: dict[str, list[dict[str, Any]]] = {}
            for _, table, row in hits:
                tables.setdefault(table, []).append(row)
            write_logs(self.store, tables)

    def channel(self, model: Model | str) -> Channel:
        """The channel to a model."""
        # By identity, since equal models may have different keys. The channel keeps it alive.
        key = model if isinstance(model, str) else id(model)
        if key not in self._channels:
            self._channels[key] = Channel(as_model(model), *self.channel_settings)
        return self._channels[key]
