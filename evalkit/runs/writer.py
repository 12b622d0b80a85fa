"""Storing results as they finish."""

import asyncio

from evalkit.runs.results import Outcome
from evalkit.store.store import Store


class Writer:
    """Commits together the results that finish in one turn of the event loop.

    No result waits for a later one. But the cache answers many in a turn, and a transaction for
    each would be a good part of their cost.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._waiting: list[tuple[Outcome, asyncio.Future[None]]] = []

    async def write(self, outcome: Outcome) -> None:
        """Return once the result is durable. It is stored even if this is cancelled."""
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._commit)
        stored = loop.create_future()
        self._waiting.append((outcome, stored))
        await stored

    def _commit(self) -> None:
        batch, self._waiting = self._waiting, []
        waiters = [stored for _, stored in batch if not stored.cancelled()]
        try:
            self._store.append(
                results=[outcome.result for outcome, _ in batch],
                metrics=[row for outcome, _ in batch for row in outcome.metrics],
            )
        except Exception as error:
            for stored in waiters:
                stored.set_exception(error)
        else:
            for stored in waiters:
                stored.set_result(None)
