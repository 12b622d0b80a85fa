"""DuckDB, set up so that it stays in memory, in UTC and off the network."""

import functools
import os
import re
import tempfile
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
from numpy.typing import NDArray

from evalkit.core.errors import InputError

Connection = duckdb.DuckDBPyConnection
Params = Mapping[str, Any]


_only_folders: list[str] = []


def confine(folders: Iterable[str]) -> None:
    """From now on, let no query of this process read or write a file outside these folders."""
    with connect() as db:
        _only_folders.extend(f"{folder.rstrip('/')}/" for folder in folders)
        _confine(db)


def _confine(db: Connection) -> None:
    # DuckDB lets nothing undo these two. Its own folder for spilling stays allowed.
    db.execute("set global allowed_directories = $folders", {"folders": _only_folders})
    db.execute("set global enable_external_access = false").complete()


def new_database(**settings: Any) -> Connection:
    """A DuckDB of its own, whose tables and settings reach no other query."""
    config: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        # Otherwise a misspelt table name could read a Python variable of that name.
        "python_enable_replacements": False,
        "temp_directory": f"{tempfile.gettempdir()}/evalkit-{os.urandom(8).hex()}",
    }
    db = duckdb.connect(config=config | settings)
    # A plain SET would not reach cursors. Our files never change, so their footers can be kept.
    db.execute("set global TimeZone = 'UTC'; set global parquet_metadata_cache = true")
    if _only_folders:
        _confine(db)
    return _quiet(db)


def bounded_database(scratch: Path) -> Connection:
    """A DuckDB for bulk work, which spills to a folder what does not fit in a gigabyte."""
    db = new_database(temp_directory=f"{scratch}/spill", memory_limit="1GB")
    # Each thread needs about 125 MB that it cannot spill.
    db.execute("set threads = least(current_setting('threads'), 8)").complete()
    return db


@functools.cache
def _shared_database(pid: int) -> tuple[Connection, threading.Lock]:
    # By process, because an inherited connection hangs in a fork. The cache also keeps the
    # parent's referenced there: closing it would crash the child.
    return new_database(), threading.Lock()


def connect() -> Connection:
    """A cursor for one thread. Threads that share one get each other's rows."""
    db, lock = _shared_database(os.getpid())
    with lock:
        cursor = db.cursor()
    return _quiet(cursor)


def _quiet(db: Connection) -> Connection:
    # In a notebook, DuckDB would draw a bar of its own beside ours.
    db.execute("set enable_progress_bar = false").complete()
    return db


def execute(db: Connection, sql: str, params: Params | None = None) -> Connection:
    """Run a statement, for its effect or for `fetchall`."""
    return db.execute(sql, _used(sql, params))


def relation(db: Connection, sql: str, params: Params | None = None) -> duckdb.DuckDBPyRelation:
    """A query whose rows can be fetched as Arrow or pandas without a copy."""
    rows = db.sql(sql, params=_used(sql, params) or None)
    # DuckDB gives None for a statement that selects nothing, such as COPY.
    return rows if rows is not None else db.sql("select true as done")


def hashes(db: Connection, rows: str, columns: str) -> NDArray[np.uint64]:
    """The hash of some columns for each of these rows, in their order."""
    return np.asarray(db.sql(f"select hash({columns}) as h from {rows}").to_arrow_table()["h"])


def may_repeat(db: Connection, rows: str, columns: str) -> bool:
    """Whether two rows may be equal in some columns. If not, they need no grouping or ranking."""
    # Sorting takes half the time of count(distinct), and eight bytes a row.
    ordered = np.sort(hashes(db, rows, columns))
    return bool((ordered[1:] == ordered[:-1]).any())


def _used(sql: str, params: Params | None) -> dict[str, Any]:
    if params is not None and not isinstance(params, Mapping):
        raise InputError("Name each parameter, as in sql('... where cost > $least', {'least': 1}).")
    # DuckDB refuses spare parameters.
    named = set(re.findall(r"\$(\w+)", sql)) if params else ()
    return {name: value for name, value in (params or {}).items() if name in named}
