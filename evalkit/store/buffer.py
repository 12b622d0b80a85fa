"""The crash-safe buffer where single rows wait to become Parquet, and the timer that empties it."""

import atexit
import json
import logging
import os
import sqlite3
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, suppress
from pathlib import Path
from typing import Any, Literal

import pydantic_core

from evalkit.core.interrupts import interruptible
from evalkit.core.values import clean_text
from evalkit.store import long_inputs
from evalkit.store.parts import new_stem
from evalkit.store.sqlite import Database

Rows = Mapping[str, list[dict[str, Any]]]
FileList = Literal["searched", "screened"]

# These bound the memory of a flush, however long the backlog. A claim is held packed, and only a
# piece of it as Python's values. A smaller claim would make files that have to be merged.
_CLAIM_BYTES, _PIECE_BYTES = 32 << 20, 2 << 20
_MOST_UNUSED_BYTES = 1 << 20
# SQLite writes everything twice, and takes four times as long as a plain file does. So a payload
# of this length goes to a file named by its `seq`, and `pending.rows` holds just the length.
_LONG_BYTES = 64 << 10
_LENGTH = "iif(typeof(rows) = 'integer', rows, length(rows))"
# SQLite writes a long row a page at a time, and a short one as a whole page.
_PAGE_BYTES = 8192
# Some builds of SQLite overwrite all that is deleted. `Database.scrub` does that when it matters.
_SCHEMA = """
    pragma secure_delete = off;
    pragma wal_autocheckpoint = 500;
    create table if not exists pending (seq integer primary key autoincrement, rows blob not null);
    create table if not exists claim (stem text not null, last_seq integer not null);
    create table if not exists searched (one integer primary key, paths text not null);
    create table if not exists screened (one integer primary key, paths text not null);
"""


class Buffer:
    """Encoded rows by table, kept in SQLite."""

    def __init__(self, path: Path, lock: Callable[[], AbstractContextManager[Any]]) -> None:
        self.database = Database(path, _SCHEMA, lock, _PAGE_BYTES)

    def append(self, rows: Rows) -> None:
        """Add rows of any tables in one transaction."""
        payload = pydantic_core.to_json(rows)  # Four times as fast as `json` on long texts.
        if len(payload) < _LONG_BYTES:
            self.database.execute("insert into pending (rows) values (?)", (payload,))
        else:
            self._append_long(payload)

    @interruptible
    def _append_long(self, payload: bytes) -> None:
        with self.database.connection() as db, db:
            db.execute("begin immediate")
            added = db.execute("insert into pending (rows) values (?)", (len(payload),))
            (folder := _long_folder(self.database.path)).mkdir(exist_ok=True)
            (folder / str(added.lastrowid)).write_bytes(payload)

    def is_empty(self) -> bool:
        """Whether no row is waiting."""
        return self._newest() == 0

    def newest_with(self, text: str) -> Rows:
        """The rows of those of the last few appends that are still waiting and have this value."""
        with self.database.connection() as db:
            found = db.execute(
                "select seq, rows from pending order by seq desc limit 16"
            ).fetchall()
        payloads = (_payload(self.database.path, *each) for each in found)
        wanted = pydantic_core.to_json(clean_text(text))
        return by_table(payload for payload in payloads if wanted in payload)

    def drain(self, write: Callable[[str, Iterable[Rows]], None]) -> None:
        """Hand all that is pending to `write(stem, pieces)`.

        The caller holds the workspace's lock. After a crash `write` gets the same batch again.
        """
        newest, last_seq = self._newest(), 0
        while last_seq < newest:
            stem, last_seq = self._claim()
            write(stem, self._read(last_seq))
            self._release(last_seq)
        self._remove_spent_files()
        if newest:
            with suppress(sqlite3.Error):  # On a full disk, the space is used again later.
                self._shrink()

    def files(self, kind: FileList) -> set[str]:
        """The files known to double no row, or to hold no deleted one.

        A restored buffer takes these lists back in time too.
        """
        with self.database.connection() as db:
            found = db.execute(f"select paths from {kind}").fetchall()
        return set(json.loads(found[0][0]) if found else ())

    def set_files(self, kind: FileList, paths: set[str]) -> None:
        """Replace such a list."""
        with self.database.connection() as db:
            db.execute(f"replace into {kind} values (1, ?)", (json.dumps(sorted(paths)),))

    def _newest(self) -> int:
        with self.database.connection() as db:
            [(newest,)] = db.execute("select coalesce(max(seq), 0) from pending")
        return int(newest)

    def _claim(self) -> tuple[str, int]:
        with self.database.connection() as db:
            if unfinished := db.execute("select stem, last_seq from claim").fetchall():
                return unfinished[0][0], unfinished[0][1]
            size = last_seq = 0
            sizes = db.execute(f"select seq, {_LENGTH} from pending order by seq limit 100000")
            for seq, length in sizes.fetchall():
                size, last_seq = size + length, seq
                if size > _CLAIM_BYTES:
                    break
            stem = new_stem()
            # The claim must be on disk before the files that it names.
            db.execute("pragma synchronous=full")
            db.execute("insert into claim values (?, ?)", (stem, last_seq))
            db.execute("pragma synchronous=normal")
            return stem, last_seq

    def _read(self, last_seq: int) -> Iterator[Rows]:
        # By their sizes, as a cursor that is left early has read one more payload for nothing.
        sizes = self._select(f"seq, {_LENGTH}", 0, last_seq)
        after = size = 0
        for seq, length in sizes:
            size += length
            if size >= _PIECE_BYTES or seq == sizes[-1][0]:
                found = self._select("seq, rows", after, seq)
                yield by_table(_payload(self.database.path, *each) for each in found)
                after, size = seq, 0

    def _select(self, columns: str, after: int, last: int) -> list[Any]:
        query = f"select {columns} from pending where seq > ? and seq <= ? order by seq"
        with self.database.connection() as db:
            return db.execute(query, (after, last)).fetchall()

    def _remove_spent_files(self) -> None:
        """Those that were flushed, and those of an append that never ended."""
        if paths := list(_long_folder(self.database.path).glob("*")):
            with self.database.connection() as db, db:
                db.execute("begin immediate")  # So that no append is under way.
                long = db.execute("select seq from pending where typeof(rows) = 'integer'")
                waiting = {str(seq) for (seq,) in long}
                for path in (path for path in paths if path.name not in waiting):
                    with suppress(PermissionError):  # Windows, while another process reads it.
                        path.unlink(missing_ok=True)

    def _shrink(self) -> None:
        """Give back the disk that a backlog took, unless rows are still pouring in."""
        with self.database.connection() as db:
            unused, size = (
                db.execute(f"pragma {name}").fetchall()[0][0]
                for name in ("freelist_count", "page_count")
            )
            page_bytes = db.execute("pragma page_size").fetchall()[0][0]
        if unused * page_bytes > _MOST_UNUSED_BYTES > (size - unused) * page_bytes:
            self.database.scrub()

    def _release(self, last_seq: int) -> None:
        with self.database.connection() as db, db:
            db.execute("begin immediate")
            db.execute("delete from pending where seq <= ?", (last_seq,))
            db.execute("delete from claim")


def _long_folder(database: Path) -> Path:
    return database.with_name("long-rows")


def _payload(database: Path, seq: int, stored: bytes | int) -> bytes:
    """What was appended. It is no rows if a power cut has taken its file, or left zeros in it."""
    if not isinstance(stored, int):
        return stored
    with suppress(FileNotFoundError):
        payload = (_long_folder(database) / str(seq)).read_bytes()
        if len(payload) == stored and b"\0" not in payload:
            return payload
    return b"{}"


def peek(path: Path) -> dict[str | None, list[bytes]]:
    """What waits in a buffer that we may only read, by the stem of its claim if it has one.

    The caller keeps the writers from flushing, and so from opening the buffer.
    """
    # With no write-ahead log, nobody has it open, and SQLite must not try to make one.
    mode = "mode=ro" if Path(f"{path}-wal").exists() else "immutable=1"
    waiting = defaultdict(list)
    with closing(sqlite3.connect(f"{path.as_uri()}?{mode}", uri=True, timeout=60)) as db:
        query = (
            "select stem, seq, rows from pending left join claim on seq <= last_seq order by seq"
        )
        for stem, seq, stored in db.execute(query):
            waiting[stem].append(_payload(path, seq, stored))
    return waiting


def by_table(payloads: Iterable[bytes]) -> Rows:
    """The rows of some appends."""
    rows: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for payload in payloads:
        for table, batch in pydantic_core.from_json(payload).items():
            for row in batch:
                long_inputs.restore(row)
            rows[table] += batch
    return rows


_DELAY_SECONDS = 2.0
_RETRY_SECONDS = 30.0
_timers: dict[Callable[[], None], threading.Timer] = {}
_running: set[threading.Thread] = set()


def flush_soon(flush: Callable[[], None], delay: float = _DELAY_SECONDS) -> None:
    """Have `flush` called shortly, unless that is already arranged."""
    arranged = _timers.get(flush)
    if arranged is None or not arranged.is_alive():  # An interrupt can keep one from starting.
        timer = _timers[flush] = threading.Timer(delay, _run, [flush])
        timer.daemon = True
        timer.start()


def _run(flush: Callable[[], None]) -> None:
    _running.add(threading.current_thread())
    _timers.pop(flush, None)
    try:
        flush()
    except Exception as error:
        # Nobody is there to catch it, and the rows are safe.
        logging.getLogger("evalkit").warning("Rows are waiting in the buffer: %s", error)
        if threading.main_thread().is_alive():
            flush_soon(flush, _RETRY_SECONDS)
    finally:
        _running.discard(threading.current_thread())


@atexit.register
def _flush_at_exit() -> None:
    for flush, timer in list(_timers.items()):
        timer.cancel()
        _run(flush)
    # A thread that is still inside DuckDB or Arrow would abort the interpreter's shutdown.
    for thread in list(_running):
        thread.join()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_timers.clear)
    os.register_at_fork(after_in_child=_running.clear)
