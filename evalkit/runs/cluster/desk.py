"""The driver's side of one worker's model calls: the budget, the cache and the logs."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from evalkit.models.budget import Hold
from evalkit.models.caller import Caller
from evalkit.models.exchange import write_logs
from evalkit.models.prices import Price
from evalkit.store.cache import Entry
from evalkit.store.store import Store


class Desk:
    """Does for a worker what `stand_ins` ask, and remembers what to undo if the worker dies.

    Args:
        caller: The run's own.
        stores: The workspaces that the worker may log to, which it knows by position.
    """

    def __init__(self, caller: Caller, stores: Sequence[Store]) -> None:
        self._caller = caller
        self._stores = stores
        self._holds: dict[int, Hold] = {}
        self._leading: set[bytes] = set()

    def close(self) -> None:
        """Let others go ahead of the worker's open calls, which may have been paid for."""
        # The newest first: those that still wait must not be granted what the others give back.
        for number in reversed(list(self._holds)):
            self.settle(number, None, None)
        for key in list(self._leading):
            self.leave(key)

    def log(self, store: int, tables: Mapping[str, list[dict[str, Any]]]) -> None:
        write_logs(self._stores[store], tables)

    def count(self, attempts: int) -> None:
        self._caller.count(attempts)

    def hold(
        self,
        number: int,
        request: Mapping[str, Any],
        price: Price | None,
        generates: bool,
        may_wait: bool,
    ) -> Future[None]:
        hold = self._caller.budget.hold(request, price, generates=generates, may_wait=may_wait)
        self._holds[number] = hold
        return hold.granted

    def assume(self, number: int) -> None:
        if hold := self._holds.get(number):
            self._caller.budget.assume(hold)

    def settle(self, number: int, cost: float | None, tokens_out: int | None) -> None:
        self._caller.budget.settle(self._holds.pop(number, None), cost, tokens_out)

    def join(self, key: bytes) -> Future[Entry | None] | Entry | None:
        """The cached reply, once no other worker has this call in flight."""
        _, twin = self._caller.join(key)
        if twin is None:
            self._leading.add(key)
            return self.get(key)
        entry: Future[Entry | None] = Future()
        twin.add_done_callback(lambda _: entry.set_result(self.get(key)))
        return entry

    def leave(self, key: bytes) -> None:
        if key in self._leading:
            self._leading.remove(key)
            self._caller.leave(key)

    def get(self, key: bytes) -> Entry | None:
        assert self._caller.cache
        return self._caller.cache.get(key)

    def put(self, key: bytes, entry: Entry, log_id: str, result_id: str | None) -> None:
        assert self._caller.cache
        self._caller.cache.put(key, entry, log_id, result_id)

    def link(self, uses: list[tuple[bytes, str, str | None]]) -> None:
        assert self._caller.cache
        self._caller.cache.link(uses)
