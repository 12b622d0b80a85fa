"""What a worker has in place of the workspace, the cache and the budget: ways to ask a `Desk`."""

import itertools
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from typing import Any, NoReturn, cast

from evalkit.core.errors import ClusterError
from evalkit.models.budget import Budget, Hold
from evalkit.models.caller import Caller
from evalkit.models.prices import Price
from evalkit.runs.cluster.link import Link
from evalkit.store.cache import Cache, Entry
from evalkit.store.store import Store


class RemoteStore:
    """Takes the logs of calls, which is all that `ws.client` needs of a workspace."""

    def __init__(self, link: Link, number: int, path: str) -> None:
        self.path = path
        self._link = link
        self._number = number

    def append(self, **tables: list[dict[str, Any]]) -> None:
        self._link.tell("log", self._number, tables)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise ClusterError(
            "On a Ray worker, a workspace can only log calls, through ws.client(). Read what the "
            "function needs beforehand, as in table = dataset.df(), and let it use that."
        )


class RemoteCaller(Caller):
    """Makes calls from this worker, within the driver's budget and through its cache."""

    def __init__(self, link: Link, store: RemoteStore, cache: bool, **settings: Any) -> None:
        super().__init__(cast(Store, store), cache=False, **settings)
        self.budget = _RemoteBudget(link, self.budget.limit)
        self._link = link
        self._replies = _RemoteCache(link)
        self.cache = cast(Cache, self._replies) if cache else None

    def count(self, attempts: int) -> None:
        self._link.tell("count", attempts)

    def join(self, key: bytes) -> tuple[bool, Future[Any] | None]:
        leads, twin = super().join(key)
        if leads:
            # The reply comes along, so that looking it up will not hold up the calls in flight.
            twin = self._replies.coming[key] = self._link.ask("join", key)
        return leads, twin

    def leave(self, key: bytes) -> None:
        self._replies.coming.pop(key, None)
        self._link.tell("leave", key)
        super().leave(key)


class _RemoteCache:
    def __init__(self, link: Link) -> None:
        self.coming: dict[bytes, Future[Entry | None]] = {}
        self._link = link

    def get(self, key: bytes) -> Entry | None:
        entry = self.coming.pop(key, None)
        return (entry if entry and entry.done() else self._link.ask("get", key)).result()

    def put(self, key: bytes, entry: Entry, log_id: str, result_id: str | None) -> None:
        self._link.tell("put", key, entry, log_id, result_id)

    def link(self, uses: Iterable[tuple[bytes, str, str | None]]) -> None:
        self._link.tell("link", list(uses))


class _RemoteBudget(Budget):
    def __init__(self, link: Link, limit: float | None) -> None:
        super().__init__(limit)
        self._link = link
        self._counter = itertools.count(1)
        self._numbers: dict[Hold | None, int] = {}

    def hold(
        self, request: Mapping[str, Any], price: Price | None, *, generates: bool, may_wait: bool
    ) -> Hold:
        number = next(self._counter)
        granted = self._link.ask("hold", number, request, price, generates, may_wait)
        hold = Hold("", cast(Price, price), 0, None, granted)  # The driver has the real one.
        self._numbers[hold] = number
        return hold

    def assume(self, hold: Hold) -> None:
        self._link.tell("assume", self._numbers.get(hold))

    def settle(self, hold: Hold | None, cost: float | None, tokens_out: int | None = None) -> None:
        self._link.tell("settle", self._numbers.pop(hold, None), cost, tokens_out)
