"""A SQLite database that threads, processes and forks can share."""

import os
import sqlite3
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from evalkit.core.interrupts import interruptible

_databases: "weakref.WeakSet[Database]" = weakref.WeakSet()
_paused: "list[Database]" = []


class Database:
    """One connection for each process, opened on first use.

    Args:
        path: The database's file.
        schema: Statements that create its tables if they do not exist.
        lock: Held while opening: processes that create a database at once fail despite a timeout.
        page_bytes: The size of its pages, if it is new.
    """

    def __init__(
        self,
        path: Path,
        schema: str,
        lock: Callable[[], AbstractContextManager[Any]],
        page_bytes: int = 4096,
    ) -> None:
        self.path = path
        self._schema = schema
        self._lock = lock
        self._page_bytes = page_bytes
        self._mutex = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        _databases.add(self)

    @contextmanager
    def connection(self) -> Iterator[sqlite3.Connection]:
        """The connection, for this thread alone. Each statement commits unless one says BEGIN."""
        while True:
            with self._mutex:
                if self._connection is not None:
                    yield self._connection
                    return
            # The lock comes before the mutex here, as it does in a flush.
            with self._lock(), self._mutex:
                self._connection = self._connection or self._open()

    def execute(self, sql: str, values: tuple[Any, ...]) -> None:
        """Run one statement. Unlike `connection`, no interrupt can leave this holding the mutex."""
        with self._mutex:
            if self._connection is not None:
                self._connection.execute(sql, values)
                return
        self._open_and_execute(sql, values)

    @interruptible
    def _open_and_execute(self, sql: str, values: tuple[Any, ...]) -> None:
        with self.connection() as db:
            db.execute(sql, values)

    def close(self) -> None:
        """Close the connection. The next use opens another."""
        with self._mutex:
            if self._connection is not None:
                self._connection.close()
                self._connection = None

    def scrub(self) -> None:
        """Overwrite what deleted rows have left in the free pages and the write-ahead log."""
        with self.connection() as db:
            db.execute("vacuum")
            db.execute("pragma wal_checkpoint(truncate)")

    def _open(self) -> sqlite3.Connection:
        db = sqlite3.connect(self.path, timeout=60, isolation_level=None, check_same_thread=False)
        try:
            db.execute(f"pragma page_size={self._page_bytes}")
            db.executescript(f"pragma journal_mode=wal; pragma synchronous=normal; {self._schema}")
        except sqlite3.Error:
            db.close()
            raise
        return db


def close_all(folder: Path) -> None:
    """Close this process's connections to the databases in a folder."""
    for database in list(_databases):
        if database.path.parent == folder:
            database.close()


def _close_before_fork() -> None:
    # A child would inherit SQLite's belief that it holds the parent's file locks, and the parent,
    # on closing, could then remove a write-ahead log that the child is still writing.
    for database in list(_databases):
        database._mutex.acquire()
        _paused.append(database)
        database.close()


def _resume_after_fork() -> None:
    while _paused:
        _paused.pop()._mutex.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_close_before_fork,
        after_in_parent=_resume_after_fork,
        after_in_child=_resume_after_fork,
    )
