"""The response cache: one SQLite file, shared by executions, threads and processes."""

import logging
import math
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple, TypeVar

from filelock import FileLock

from evalkit.core.errors import WorkspaceError
from evalkit.core.values import to_json

T = TypeVar("T")
log = logging.getLogger("evalkit")

# `uses` lets a deleted log or result take its replies with it. It has no index, because it is
# written on every hit and read only on deletion.
_SCHEMA = """
    pragma journal_mode = wal;
    pragma synchronous = normal;
    pragma secure_delete = on;
    create table if not exists replies (
        key blob primary key, stored_at real, expires_at real,
        response text, cost real, duration_ms real, waited_ms real
    );
    create table if not exists uses (key blob, log_id text, result_id text);
"""
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class Entry(NamedTuple):
    """A reply, with what the original call took.

    Attributes:
        waited_ms: The time that the call added to its result. It is less than `duration_ms`
            where calls ran side by side.
    """

    response: str
    cost: float | None
    duration_ms: float
    waited_ms: float


class _Connection:
    """A process's one connection to a cache file."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.db: sqlite3.Connection | None = None
        self.inode: int | None = None
        self.warned = False


# By process id too: a fork must neither use nor close the connection of its parent.
_connections: dict[tuple[int, Path], _Connection] = {}
_OPEN_FILES = 8


class Cache:
    """Replies by key. If the file cannot be used, every lookup is a miss."""

    def __init__(self, folder: Path, ttl: timedelta | None = None) -> None:
        self._path = Path(folder) / "cache.sqlite"
        self._ttl = math.inf if ttl is None else ttl.total_seconds()

    def get(self, key: bytes) -> Entry | None:
        """The reply, unless it has outlived its own time to live or this cache's."""
        moment = time.time()
        row = self._attempt(
            lambda db: db.execute(
                "select response, cost, duration_ms, waited_ms from replies"
                " where key = ? and expires_at > ? and stored_at > ?",
                (key, moment, moment - self._ttl),
            ).fetchone()
        )
        return Entry(*row) if row else None

    def put(self, key: bytes, entry: Entry, log_id: str, result_id: str | None) -> None:
        """Keep a reply, and note the log and result that it belongs to."""
        moment = time.time()

        def write(db: sqlite3.Connection) -> None:
            row = (key, moment, moment + self._ttl, *entry)
            db.execute("insert or replace into replies values (?, ?, ?, ?, ?, ?, ?)", row)
            db.execute("insert into uses values (?, ?, ?)", (key, log_id, result_id))

        self._attempt(write)

    def link(self, key: bytes, log_id: str, result_id: str | None) -> None:
        """Note another log and result that a reply belongs to."""
        row = (key, log_id, result_id)
        self._attempt(lambda db: db.execute("insert into uses values (?, ?, ?)", row))

    def expired(self) -> int:
        """How many replies have expired."""
        if not self._path.exists():
            return 0
        sql = "select count(*) from replies where expires_at <= ?"
        return self._attempt(lambda db: int(db.execute(sql, (time.time(),)).fetchone()[0])) or 0

    def drop_expired(self) -> int:
        """Remove the expired replies from the disk, and return how many there were."""
        return self._drop("expires_at <= ?", time.time())

    def forget(self, ids: Iterable[str]) -> int:
        """Remove from the disk the replies that these logs or results used; return how many."""
        doomed = "(select value from json_each(?1))"
        return self._drop(
            f"key in (select key from uses where log_id in {doomed} or result_id in {doomed})",
            to_json(list(ids)),
        )

    def _drop(self, condition: str, value: object) -> int:
        def drop(db: sqlite3.Connection) -> int:
            dropped = db.execute(f"delete from replies where {condition}", (value,)).rowcount
            db.execute("delete from uses where key not in (select key from replies)")
            db.commit()
            if dropped:
                db.execute("vacuum")
            # Old pages stay in the write-ahead log until it is cut to nothing.
            if db.execute("pragma wal_checkpoint(truncate)").fetchone()[0]:
                raise sqlite3.OperationalError("another process is reading it")
            return dropped

        try:
            return self._transact(drop) if self._path.exists() else 0
        except (sqlite3.Error, OSError) as error:
            raise WorkspaceError(
                f"Cached replies could not be removed from {self._path}: {error}. "
                "Try again, or delete that file."
            ) from error

    def _attempt(self, work: Callable[[sqlite3.Connection], T]) -> T | None:
        try:
            return self._transact(work)
        except (sqlite3.Error, OSError) as error:
            connection = self._connection()
            if not connection.warned:
                connection.warned = True
                log.warning("The cache %s cannot be used, so calls are paid: %s", self._path, error)
            return None

    def _transact(self, work: Callable[[sqlite3.Connection], T]) -> T:
        connection = self._connection()
        with connection.lock:
            try:
                with self._open(connection) as db:
                    return work(db)
            except sqlite3.DatabaseError as error:
                if getattr(error, "sqlite_errorcode", 0) & 0xFF not in _DAMAGED:
                    raise
            self._discard(connection)
            with self._open(connection) as db:
                return work(db)

    def _connection(self) -> _Connection:
        key = (os.getpid(), self._path)
        if key not in _connections:
            for old in [each for each in list(_connections) if each[0] == key[0]][:-_OPEN_FILES]:
                _close(_connections.pop(old, _Connection()))
        return _connections.get(key) or _connections.setdefault(key, _Connection())

    def _open(self, connection: _Connection) -> sqlite3.Connection:
        # The file may have been deleted by hand, or rebuilt by another process.
        if connection.db is not None and connection.inode == self._inode():
            return connection.db
        _close(connection)
        self._path.parent.mkdir(exist_ok=True)
        # SQLite does not wait for its turn when it switches a new file to write-ahead logging.
        with FileLock(self._path.with_suffix(".lock")):
            connection.db = sqlite3.connect(self._path, timeout=30, check_same_thread=False)
            connection.inode = self._inode()
            try:
                connection.db.executescript(_SCHEMA)
            except sqlite3.Error:
                _close(connection)
                raise
        return connection.db

    def _discard(self, connection: _Connection) -> None:
        log.warning("The cache %s was damaged, and has been started afresh.", self._path)
        _close(connection)
        with FileLock(self._path.with_suffix(".lock")):
            if connection.inode == self._inode():
                for ending in ("-wal", "-shm", ""):
                    Path(f"{self._path}{ending}").unlink(missing_ok=True)

    def _inode(self) -> int | None:
        try:
            return self._path.stat().st_ino
        except FileNotFoundError:
            return None


def _close(connection: _Connection) -> None:
    with connection.lock:
        if connection.db is not None:
            connection.db.close()
            connection.db = None
