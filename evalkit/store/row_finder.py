"""Which table has the row with an id, fast enough to be asked in a loop.

A query takes about 20 ms. So the newest rows are looked for in the buffer, and once calls come
in a loop, the digests of each file's ids are kept in memory, at 8 bytes a row.
"""

import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakKeyDictionary

import duckdb
import numpy as np
from numpy.typing import NDArray

from evalkit.core.errors import NotFoundError
from evalkit.core.interrupts import raise_if_interrupted
from evalkit.store import tombstones
from evalkit.store.engine import connect
from evalkit.store.labels import row_digest
from evalkit.store.selection import Selection
from evalkit.store.sessions import SESSION_OF_LOG
from evalkit.store.store import Store

# An id that several tables have means the row of the first.
_TABLES = ("results", "logs", "evaluator_logs", "steps", "sessions")
_LOOP_GAP_SECONDS, _LOOP_CALLS = 0.05, 2


@dataclass
class _Memory:
    digests: dict[tuple[str, str], NDArray[np.int64]] = field(default_factory=dict)
    last_query: float = 0.0
    queries_in_a_row: int = 0


_memories: WeakKeyDictionary[Store, _Memory] = WeakKeyDictionary()


def tables_of(store: Store, ids: Collection[str]) -> dict[str, str]:
    """The stored table of each id. Raises if no row has one of them."""
    memory = _memories.setdefault(store, _Memory())
    is_soon = time.monotonic() - memory.last_query < _LOOP_GAP_SECONDS
    if len(ids) == 1:
        [row_id] = ids
        in_loop = bool(memory.digests) or (is_soon and memory.queries_in_a_row >= _LOOP_CALLS)
        if table := _in_buffer(store, row_id) or (in_loop and _in_files(store, memory, row_id)):
            return {row_id: table}
    found = _by_query(store, set(ids))
    memory.queries_in_a_row = memory.queries_in_a_row * is_soon + 1
    memory.last_query = time.monotonic()
    return found


def _in_buffer(store: Store, row_id: str) -> str | None:
    """For feedback on a call that has just been logged."""
    with store.disk_errors():
        waiting = store.buffer.newest_with(row_id)
    return next((t for t in _TABLES for row in waiting.get(t, ()) if row["id"] == row_id), None)


def _in_files(store: Store, memory: _Memory, row_id: str) -> str | None:
    """It goes by this process's last listing, so a row that it misses may still exist."""
    digest, folder = row_digest(row_id), store.folder
    for table in _TABLES:
        holder = "logs" if table == "sessions" else table
        live = store.listings[holder].live
        for name in live:
            if (known := memory.digests.get((table, name))) is None:
                if (known := _read_digests(store, table, holder, name)) is None:
                    return None
                kept = {k: v for k, v in memory.digests.items() if k[0] != table or k[1] in live}
                memory.digests = kept | {(table, name): known}
            place = known.searchsorted(digest)
            if place < len(known) and known[place] == digest:
                # Deleting a row takes its file away.
                return (
                    table if folder.is_shared or Path(folder.root, holder, name).exists() else None
                )
    return None


def _read_digests(store: Store, table: str, holder: str, name: str) -> NDArray[np.int64] | None:
    with suppress(duckdb.Error, OSError), connect() as db:
        store.folder.attach(db)
        key = SESSION_OF_LOG if table == "sessions" else "id"
        ids = f"select {key} as key from {store.folder.scan(holder, [name])}"
        found = db.sql(f"select {tombstones.digest('key')} as d from ({ids}) where key is not null")
        return np.sort(np.asarray(found.fetchnumpy()["d"], np.int64))
    raise_if_interrupted()
    return None  # It was merged away or is damaged, which a query deals with.


def _by_query(store: Store, wanted: set[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    live = store.flush()
    for table in _TABLES:
        if wanted and live.get(table, live["logs"]):
            rows = Selection(store, table).everything().matching({"id": sorted(wanted)})
            found |= dict.fromkeys(rows.query("select id from rows")["id"].to_pylist(), table)
            wanted -= found.keys()
    if wanted:
        raise NotFoundError(
            f"No row has the id {min(wanted)!r}. Take one from a dataset's `id` column."
        )
    return found
