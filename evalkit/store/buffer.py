"""The crash-safe buffer in which single rows wait to become Parquet.

A flush first commits a claim: a new file name and the last row that it covers. Whoever flushes
next finishes an open claim under that same name, so a kill at any step neither loses nor doubles.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from evalkit.store.parts import new_stem
from evalkit.store.sqlite import Database

Rows = Mapping[str, list[dict[str, Any]]]

# Bounds the memory of a flush, however long the backlog.
_CLAIM_BYTES = 4 << 20
_SCHEMA = """
    create table if not exists pending (seq integer primary key autoincrement, rows blob not null);
    create table if not exists claim (stem text not null, last_seq integer not null);
    create table if not exists searched (one integer primary key, paths text not null);
"""


class Buffer:
    """Encoded rows by table, kept in SQLite."""

    def __init__(self, path: Path, lock: Callable[[], AbstractContextManager[Any]]) -> None:
        self.database = Database(path, _SCHEMA, lock)

    def append(self, rows: Rows) -> None:
        """Add rows of any tables in one transaction."""
        payload = json.dumps(rows).encode()
        with self.database.connection() as db:
            db.execute("insert into pending (rows) values (?)", (payload,))

    def is_empty(self) -> bool:
        """Whether no row is waiting."""
        return self._newest() == 0

    def drain(self, write: Callable[[str, Rows], None]) -> None:
        """Hand all that is pending to `write(stem, rows)`.

        The caller holds the workspace's lock. After a crash `write` gets the same batch again.
        """
        newest, last_seq = self._newest(), 0
        while last_seq < newest:
            stem, last_seq = self._claim()
            write(stem, self._read(last_seq))
            self._release(last_seq)

    def searched_files(self) -> set[str]:
        """The files known to double no row. A restored buffer takes this list back in time too."""
        with self.database.connection() as db:
            found = db.execute("select paths from searched").fetchall()
        return set(json.loads(found[0][0]) if found else ())

    def set_searched_files(self, paths: set[str]) -> None:
        """Replace that list."""
        with self.database.connection() as db:
            db.execute("replace into searched values (1, ?)", (json.dumps(sorted(paths)),))

    def _newest(self) -> int:
        with self.database.connection() as db:
            [(newest,)] = db.execute("select coalesce(max(seq), 0) from pending")
        return int(newest)

    def _claim(self) -> tuple[str, int]:
        with self.database.connection() as db:
            if unfinished := db.execute("select stem, last_seq from claim").fetchall():
                return unfinished[0][0], unfinished[0][1]
            size = last_seq = 0
            sizes = db.execute("select seq, length(rows) from pending order by seq limit 100000")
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

    def _read(self, last_seq: int) -> Rows:
        with self.database.connection() as db:
            query = "select rows from pending where seq <= ? order by seq"
            payloads = db.execute(query, (last_seq,)).fetchall()
        rows: dict[str, list[dict[str, Any]]] = defaultdict(list)
        for (payload,) in payloads:
            for table, batch in json.loads(payload).items():
                rows[table] += batch
        return rows

    def _release(self, last_seq: int) -> None:
        with self.database.connection() as db, db:
            db.execute("begin immediate")
            db.execute("delete from pending where seq <= ?", (last_seq,))
            db.execute("delete from claim")
