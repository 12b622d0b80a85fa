"""Keeping each row single when files arrive by copying, as from a git merge or a restored backup.

evalkit's own writes never double a row, so only files that this machine has not met are searched.
"""

import sqlite3
from collections.abc import Mapping
from contextlib import suppress

import duckdb

from evalkit.core.errors import WorkspaceError
from evalkit.store import parts, schema
from evalkit.store.buffer import Buffer
from evalkit.store.engine import Connection
from evalkit.store.folder import Folder
from evalkit.store.jobs import Workbench
from evalkit.store.listing import Listing, update


class Doubles:
    """Searches one workspace. Every method needs its lock.

    Metrics, feedback and runs need no search: of their equal rows, queries take only one.
    """

    def __init__(
        self, folder: Folder, listings: Mapping[str, Listing], buffer: Buffer, workbench: Workbench
    ) -> None:
        self._folder = folder
        self._listings = listings
        self._buffer = buffer
        self._workbench = workbench
        self._searched: set[str] = set()

    def remove(self) -> None:
        """Rewrite any files that hold the same rows, so that only the first still does."""
        if not self._suspects() <= self._searched:
            # Not added to what we knew: files that were never live together, as on two git
            # branches, have not been searched together.
            self._searched = self._buffer.files("searched")
        unknown = self._suspects() - self._searched - self._folder.written
        for table in {path.partition("/")[0] for path in unknown}:
            with self._folder.exclusive():
                update(self._folder, self._listings)
                names = list(self._listings[table].live)
                if len(names) > 1:
                    self._search(table, names)
                    update(self._folder, self._listings)
                self._folder.written.update(f"{table}/{name}" for name in names)

    def remember(self) -> None:
        """Tell this machine's other processes which files need no search."""
        if self._folder.written:
            live = {f"{t}/{name}" for t in schema.with_ids() for name in self._listings[t].live}
            self._searched = (self._searched | self._folder.written) & live
            self._folder.written.clear()
            with suppress(sqlite3.Error):  # On a full disk, they will search again.
                self._buffer.set_files("searched", self._searched)

    def _suspects(self) -> set[str]:
        # On S3 most files are other machines', and only a lease that ran out can double rows.
        return {
            f"{table}/{name}"
            for table in schema.with_ids()
            for listing in [self._listings[table]]
            for name in (listing.overlapping if self._folder.is_shared else listing.live)
        }

    def _search(self, table: str, names: list[str]) -> None:
        listing = self._listings[table]
        with self._workbench() as (db, scratch):
            try:
                holders = _find_copies(db, table, self._folder.scan(table, names))
            except duckdb.Error:
                for name in names:
                    listing.verify(name)
                raise
            if not holders:
                return
            if self._folder.read_only:
                raise WorkspaceError(
                    f"{self._folder.root} combines copies of one workspace, and holds some {table} "
                    "twice. Open it once with permission to write, and evalkit will mend that."
                )
            batch = scratch / "batch"
            # The first holder is rewritten too. Otherwise two copies that each kept another one
            # would, once combined, have replaced both.
            for index in holders:
                listing.verify(names[index])
                kept = f"""from {self._folder.scan(table, [names[index]])} where file_row_number
                    not in (select row from copies where file = {index} and nth > 1)"""
                replaces = listing.replaces(names[index])
                parts.write_query(db, kept, scratch / "draft", replaces=replaces)
                parts.add_to_batch(scratch / "draft", batch, table, replaces)
            self._folder.publish(batch)


def _find_copies(db: Connection, table: str, rows: str) -> list[int]:
    """Fill the table `copies`, and return the files that hold any. Unlike rows are not copies."""
    repeated = f"select hash(id) from {rows} group by 1 having count(*) > 1"
    if db.execute(f"create temp table repeated as {repeated}").fetchall() == [(0,)]:
        return []
    same = f"partition by id, hash({schema.TABLES[table].content})"
    db.execute(f"""create temp table copies as select file_index as file, file_row_number as row,
            row_number() over ({same} order by file_index, file_row_number) as nth
        from {rows} where hash(id) in (from repeated) qualify count(*) over ({same}) > 1""")
    return [index for (index,) in db.execute("select distinct file from copies").fetchall()]
