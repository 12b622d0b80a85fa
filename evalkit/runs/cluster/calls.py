"""A worker's model calls, which use the driver's log, cache, budget and files.

The worker has a `LogSink`, a `Cache`, a `Budget` and a `FileSource` that pass everything over its
link. On the driver, a `WorkerCalls` for each worker does what they ask.
"""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NoReturn, Protocol

from evalkit.core.errors import ClusterError, NotFoundError
from evalkit.core.files import REFERENCE, File, sources
from evalkit.core.values import to_json
from evalkit.models.budget import Hold
from evalkit.models.call import write_logs
from evalkit.models.caller import Caller, CallLimits, LocalCaller
from evalkit.models.prices import Usage
from evalkit.store.cache import Entry, InFlight
from evalkit.store.store import Store

Tables = Mapping[str, Sequence[Mapping[str, Any]]]


class Driver(Protocol):
    """A worker's way to call the methods of its `WorkerCalls`."""

    def tell(self, method: str, *args: Any) -> None: ...

    def ask(self, method: str, *args: Any) -> Future[Any]: ...


def remote_caller(
    link: Driver,
    has_cache: bool,
    limit: float | None,
    limits: CallLimits,
    caching_keys: Sequence[Any],
) -> Caller["RemoteBudget"]:
    """What the driver's caller becomes on a worker."""
    cache = RemoteCache(link) if has_cache else None
    return Caller(RemoteLog(link, None), cache, RemoteBudget(link, limit), limits, caching_keys)


class RemoteLog:
    """Takes logs for the driver's caller or, by its number, for a workspace that was sent along.

    That is all that `ws.client` needs of a workspace.
    """

    def __init__(self, link: Driver, number: int | None, path: str = "") -> None:
        self.path = path
        self._link = link
        self._number = number

    def append(self, **tables: Sequence[Mapping[str, Any]]) -> None:
        self._link.tell("log", self._number, tables, files_in(tables.get("steps")))

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise ClusterError(
            "On a Ray worker, a workspace can only log calls, through ws.client(). Read what the "
            "function needs beforehand, as in table = dataset.df(), and let it use that."
        )


class RemoteFiles:
    """The files of the driver's workspaces."""

    def __init__(self, link: Driver) -> None:
        self._link = link

    def read_file(self, sha256: str) -> bytes | None:
        data: bytes | None = self._link.ask("read_file", sha256).result()
        return data


def files_in(value: Any) -> list[File]:
    """The files that a value refers to. The driver lacks those that were made on a worker."""
    found = []
    for reference in {match[0] for match in REFERENCE.finditer(to_json(value))}:
        with suppress(NotFoundError):
            if file := File.of(reference):
                found.append(File(file.data, file.media_type))
    return found


class RemoteCache(InFlight):
    """The driver's cache."""

    def __init__(self, link: Driver) -> None:
        super().__init__()
        self._link = link
        self._coming: dict[bytes, Future[Entry | None]] = {}

    def join(self, key: bytes) -> tuple[bool, Future[Any] | None]:
        leads, first = super().join(key)
        if leads:
            # The reply comes along, so that looking it up will not hold up the calls in flight.
            first = self._coming[key] = self._link.ask("join", key)
        return leads, first

    def leave(self, key: bytes) -> None:
        self._coming.pop(key, None)
        self._link.tell("leave", key)
        super().leave(key)

    def get(self, key: bytes) -> Entry | None:
        entry = self._coming.pop(key, None)
        return (entry if entry and entry.done() else self._link.ask("get", key)).result()

    def put(self, key: bytes, entry: Entry, log_id: str, result_id: str | None) -> None:
        self._link.tell("put", key, entry, log_id, result_id)

    def link(self, key: bytes, log_id: str, result_id: str | None) -> None:
        self._link.tell("link", key, log_id, result_id)

    def write_links(self) -> None:
        """The driver writes them with the logs that follow."""


class RemoteBudget:
    """The driver's budget."""

    def __init__(self, link: Driver, limit: float | None) -> None:
        self.limit = limit
        self._link = link

    def reserve(self, hold: Hold, may_wait: bool) -> Future[None]:
        return self._link.ask("reserve", hold, may_wait)

    def assume(self, hold: Hold) -> None:
        self._link.tell("assume", hold)

    def settle(self, hold: Hold | None, cost: float | None, usage: Usage) -> None:
        self._link.tell("settle", hold, cost, usage)


class WorkerCalls:
    """The driver's side of one worker's calls. It remembers what to undo if the worker dies.

    Args:
        caller: The run's own.
        stores: The workspaces that the worker may log to, which it knows by position.
    """

    def __init__(self, caller: LocalCaller, stores: Sequence[Store]) -> None:
        self._caller = caller
        self._stores = stores
        self._holds: list[Hold] = []
        self._leading: set[bytes] = set()
        self.assume = caller.budget.assume
        if caller.cache:
            self._cache = cache = caller.cache
            self.get, self.put, self.link = cache.get, cache.put, cache.link

    def close(self) -> None:
        """Let others go ahead of the worker's open calls, which may have been paid for."""
        # The newest first: those that still wait must not be granted what the others give back.
        for hold in self._holds[::-1]:
            self.settle(hold, None, Usage())
        for key in list(self._leading):
            self.leave(key)

    def read_file(self, sha256: str) -> bytes | None:
        found = (source.read_file(sha256) for source in list(sources))
        return next((data for data in found if data is not None), None)

    def log(self, store: int | None, tables: Tables, files: Sequence[File]) -> None:
        """Store rows. The store finds the bytes of `files` for as long as those are held."""
        write_logs(self._caller if store is None else self._stores[store], tables)
        self._caller.write_hits()

    def reserve(self, hold: Hold, may_wait: bool) -> Future[None]:
        self._holds.append(hold)
        return self._caller.budget.reserve(hold, may_wait)

    def settle(self, hold: Hold | None, cost: float | None, usage: Usage) -> None:
        if hold in self._holds:
            self._holds.remove(hold)
        self._caller.budget.settle(hold, cost, usage)

    def join(self, key: bytes) -> Future[Entry | None] | Entry | None:
        """The cached reply, once no other worker has this call in flight."""
        _, first = self._cache.join(key)
        if first is None:
            self._leading.add(key)
            return self.get(key)
        entry: Future[Entry | None] = Future()
        first.add_done_callback(lambda _: entry.set_result(self.get(key)))
        return entry

    def leave(self, key: bytes) -> None:
        if key in self._leading:
            self._leading.remove(key)
            self._cache.leave(key)
