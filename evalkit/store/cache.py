"""The response cache: one SQLite file, shared by executions, threads and processes."""

import functools
import itertools
import logging
import math
import os
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from filelock import FileLock

from evalkit.core.errors import WorkspaceError
from evalkit.core.values import to_json
from evalkit.store.sqlite import Database

T = TypeVar("T")
log = logging.getLogger("evalkit")

# `uses` lets a deleted log or result take its replies with it. It has no index, because it is
# written on every hit and read only on deletion.
_SCHEMA = """
    create table if not exists replies (
        key blob primary key, stored_at real, expires_at real,
        response text, cost real, duration_ms real, waited_ms real
    );
    create table if not exists askers (key blob primary key, asker text) without rowid;
    create table if not exists uses (key blob, log_id text, result_id text);
"""
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class Entry(NamedTuple):
    """A reply, with what the original call took.

    Attributes:
        duration_ms: None if, and only if, the reply came from a batch.
        waited_ms: The time that the call added to its result. It is less than `duration_ms`
            where calls ran side by side.
        asker: Who made the call, as `models.cache.may_share` takes it, if that is known.
    """

    response: str
    cost: float | None
    duration_ms: float | None
    waited_ms: float
    asker: str | None = None


class InFlight:
    """The keys of the calls under way, so that identical ones are made only once."""

    def __init__(self) -> None:
        self._ends: dict[bytes, Future[None] | None] = {}  # None until somebody waits.
        self._joining = threading.RLock()  # A stream that is collected as garbage calls `leave`.

    def join(self, key: bytes) -> tuple[bool, Future[Any] | None]:
        with self._joining:
            if key not in self._ends:
                self._ends[key] = None
                return True, None
            if (end := self._ends[key]) is None:
                end = self._ends[key] = Future()
                end.set_running_or_notify_cancel()  # So that no waiter can cancel it for others.
            return False, end

    def leave(self, key: bytes) -> None:
        with self._joining:
            end = self._ends.pop(key)
        if end:
            end.set_result(None)


class SqliteCache(InFlight):
    """A workspace's replies, by key. If the file cannot be used, every lookup is a miss."""

    def __init__(self, folder: Path, ttl: timedelta | None = None) -> None:
        super().__init__()
        self._file = _file_at(folder / "cache.sqlite")
        self._ttl = math.inf if ttl is None else ttl.total_seconds()
        self._links: deque[tuple[bytes, str, str | None]] = deque()
        self._linking = threading.Lock()
        self._warned = False

    def get(self, key: bytes) -> Entry | None:
        """The reply, unless it has outlived its own time to live or this cache's."""
        moment = time.time()
        rows = self._attempt(
            lambda db: db.execute(
                "select response, cost, duration_ms, waited_ms, asker"
                " from replies left join askers using (key)"
                " where key = ? and expires_at > ? and stored_at > ?",
                (key, moment, moment - self._ttl),
            ).fetchall()
        )
        return Entry(*rows[0]) if rows else None

    def put(self, key: bytes, entry: Entry, log_id: str, result_id: str | None) -> None:
        moment = time.time()

        def write(db: sqlite3.Connection) -> None:
            row = (key, moment, moment + self._ttl, *entry[:4])
            db.execute("begin immediate")
            db.execute("insert or replace into replies values (?, ?, ?, ?, ?, ?, ?)", row)
            db.execute("insert or replace into askers values (?, ?)", (key, entry.asker))
            db.execute("insert into uses values (?, ?, ?)", (key, log_id, result_id))

        self._attempt(write)

    def link(self, key: bytes, log_id: str, result_id: str | None) -> None:
        self._links.append((key, log_id, result_id))

    def write_links(self) -> None:
        with self._linking:
            uses = [self._links.popleft() for _ in range(len(self._links))]

        def write(db: sqlite3.Connection) -> None:
            db.execute("begin immediate")
            db.executemany("insert into uses values (?, ?, ?)", uses)

        self._attempt(write)

    def expired(self) -> int:
        """How many replies have expired."""
        sql = "select count(*) from replies where expires_at <= ?"
        return self._attempt(lambda db: int(db.execute(sql, (time.time(),)).fetchone()[0])) or 0

    def drop_expired(self) -> int:
        """Remove the expired replies from the disk, and return how many there were."""
        return self._drop("expires_at <= ?", time.time())

    def users(self) -> list[str]:
        """The ids of the logs and results that have used a reply."""
        sql = "select log_id from uses union all select result_id from uses"
        return self._attempt(lambda db: [row_id for (row_id,) in db.execute(sql)]) or []

    def forget(self, ids: Iterable[str]) -> int:
        """Remove from the disk the replies that these logs or results used; return how many."""
        listed = "(select value from json_each(?1))"
        return self._drop(
            f"key in (select key from uses where log_id in {listed} or result_id in {listed})",
            to_json(list(ids)),
        )

    def forget_replies(self, choose: Callable[[list[str]], list[bool]]) -> int:
        """Remove the replies that a function picks out of each batch; return how many."""

        def find(db: sqlite3.Connection) -> list[str]:
            keys, replies = [], db.execute("select hex(key), response from replies")
            while batch := replies.fetchmany(1000):
                chosen = choose([response for _, response in batch])
                keys += [key for key, _ in itertools.compress(batch, chosen)]
            return keys

        keys = self._attempt(find)
        listed = "hex(key) in (select value from json_each(?))"
        return self._drop(listed, to_json(keys)) if keys else 0

    def _drop(self, condition: str, value: object) -> int:
        def drop(db: sqlite3.Connection) -> int:
            dropped = db.execute(f"delete from replies where {condition}", (value,)).rowcount
            for table in ("uses", "askers"):
                db.execute(f"delete from {table} where key not in (select key from replies)")
            self._file.database.scrub()
            return dropped

        try:
            return self._file.transact(drop)
        except (sqlite3.Error, OSError) as error:
            raise WorkspaceError(
                f"Cached replies could not be removed from {self._file.path}: {error}. "
                "Try again, or delete that file."
            ) from error

    def _attempt(self, work: Callable[[sqlite3.Connection], T]) -> T | None:
        try:
            return self._file.transact(work)
        except (sqlite3.Error, OSError) as error:
            if not self._warned:
                self._warned = True
                log.warning("The cache %s is out of use: %s", self._file.path, error)
            return None


class _File:
    """The cache's database, started afresh whenever it is found damaged or gone."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.database = Database(path, _SCHEMA, self._lock)
        self._name = str(path)
        self._inode: int | None = None

    def transact(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            return self._run(work)
        except sqlite3.DatabaseError as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF not in _DAMAGED:
                raise
        with self._lock():
            self.database.close()
            if self._inode == self._current_inode():  # Else another process has seen to it.
                log.warning("The cache %s was damaged, and has been started afresh.", self.path)
                for ending in ("-wal", "-shm", ""):
                    Path(f"{self.path}{ending}").unlink(missing_ok=True)
        return self._run(work)

    def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        # The file may have been deleted by hand, or replaced by another process.
        inode = self._current_inode()
        if inode is None or inode != self._inode:
            self.database.close()
            self._inode = inode
        with self.database.connection() as db, db:
            self._inode = self._inode or self._current_inode()
            return work(db)

    def _lock(self) -> FileLock:
        return FileLock(self.path.with_suffix(".lock"))

    def _current_inode(self) -> int | None:
        try:
            return os.stat(self._name).st_ino  # noqa: PTH116  # Twice in every call to a model.
        except FileNotFoundError:
            return None


_file_at = functools.lru_cache(maxsize=8)(_File)
