"""Keeping a workspace's live files in order, and knowing what they hold."""

import base64
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from evalkit.core.errors import WorkspaceError, warn
from evalkit.core.interrupts import raise_if_interrupted
from evalkit.store import files, manifest, parts, schema
from evalkit.store.buffer import Buffer, Rows, by_table, peek
from evalkit.store.catalog import Catalog, CatalogReader
from evalkit.store.engine import Connection
from evalkit.store.folder import Folder
from evalkit.store.jobs import BulkDatabase
from evalkit.store.listing import Files, Listing, merge_small_files, update
from evalkit.store.views import script


class Inventory:
    """The files of every table.

    Attributes:
        catalog: Their metrics, as of the last refresh.
    """

    def __init__(self, folder: Folder, buffer: Buffer, bulk_database: BulkDatabase) -> None:
        self._folder = folder
        self._buffer = buffer
        self.listings = {table: Listing(folder, table) for table in schema.folders()}
        self._doubles = Doubles(folder, self.listings, buffer, bulk_database)
        self._catalog_reader = CatalogReader(folder)
        self.catalog = self._catalog_reader.read({})
        self._scripted: Catalog | None = None
        self._puts_entered = 0
        self._waiting: dict[str | None, list[bytes]] = {}
        self._pinning_pid: int | None = None  # Not a flag, which a fork would inherit.

    def refresh(self, *, drain: bool = True) -> dict[str, Files]:
        """Write what is buffered, and return the live files. The caller keeps writers out."""
        if self._folder.read_only:
            if drain and not self.is_pinned and not self._folder.is_shared:
                self._overlay_buffer()
        elif drain:
            self._buffer.drain(self._write_batch)
        return self._list_or_blame()

    @property
    def is_pinned(self) -> bool:
        """Whether this process is within `pinned`."""
        return self._pinning_pid == os.getpid()

    @contextmanager
    def pinned(self) -> Iterator[None]:
        """Keep refreshes from replacing files. The caller holds the lock."""
        before, self._pinning_pid = self._pinning_pid, os.getpid()
        try:
            yield
        finally:
            self._pinning_pid = before

    def _write_batch(self, stem: str, pieces: Iterable[Rows]) -> None:
        draft, writers = self._folder.state_dir / "draft", dict[str, parts.RowWriter]()
        for piece in pieces:
            files.write_buffered(self._folder, piece.get(files.FOLDER, ()))
            for table in filter(piece.get, schema.stored()):
                writers[table] = writers.get(table) or parts.RowWriter(table)
                writers[table].add(piece[table])
        tables = [table for table in schema.stored() if table in writers]
        is_linked = {"metrics", "feedback"} & {*tables} and {*schema.with_ids()} & {*tables}
        with self._folder.writing_batch(stem) if is_linked else nullcontext():
            for table in tables:
                if not self._has_whole_file(table, stem):
                    writers.pop(table).save(draft)
                    self._folder.put(draft, f"{table}/{parts.final_name(stem, draft)}")

    def _overlay_buffer(self) -> None:
        """Show a reader the rows in the writers' buffer, through files in its own state folder."""
        folder = self._folder
        path = folder.writers_state_dir / self._buffer.database.path.name
        try:
            waiting = peek(path) if path.exists() else {}
        except (OSError, sqlite3.Error) as error:
            waiting = {}
            warn(f"Any rows that are waiting in {path} are left out, as it cannot be read: {error}")
        if waiting == self._waiting and waiting.keys() <= {None}:
            return
        overlay, draft = {}, folder.state_dir / "draft"
        for claimed, payloads in waiting.items():
            stem = claimed or parts.new_stem()
            for table, rows in by_table(payloads).items():
                if table == files.FOLDER:
                    for file in rows:
                        copy = overlay[f"{table}/{file['sha256']}"] = (
                            folder.state_dir / file["sha256"]
                        )
                        copy.write_bytes(base64.b64decode(file["base64"]))
                elif rows and not any(name.startswith(stem) for name in folder.sizes(table)):
                    (writer := parts.RowWriter(table)).add(rows)
                    writer.save(draft)
                    name = parts.final_name(stem, draft)
                    overlay[f"{table}/{name}"] = draft.replace(folder.state_dir / f"{table}.{name}")
        outdated, folder.overlay, self._waiting = folder.overlay, overlay, waiting
        folder.written.update(overlay)
        for copy in set(outdated.values()) - set(overlay.values()):
            copy.unlink()

    def _write_empty_files(self) -> None:
        """Give each table the file from which `views.sql` takes columns that no other has yet."""
        for name in schema.stored():
            table, path = schema.TABLES[name], f"{name}/{parts.EMPTY}"
            stored = self._folder.read(path)
            if not stored or pq.read_schema(pa.BufferReader(stored)).names != table.arrow.names:
                self._folder.write(path, parts.no_rows(name))

    def _has_whole_file(self, table: str, stem: str) -> bool:
        """Whether an earlier try wrote this file of a batch. What is not whole is removed."""
        for name in self._folder.sizes(table):
            if name.startswith(stem):
                with suppress(FileNotFoundError, WorkspaceError):
                    self.listings[table].verify(name)
                    return True
                self._folder.remove(f"{table}/{name}")
        return False

    def _list_or_blame(self) -> dict[str, Files]:
        try:
            return self._list()
        except (FileNotFoundError, duckdb.Error):
            raise_if_interrupted()
            # Another machine's merge took a file from under us, or one is damaged.
            with self._folder.exclusive():
                update(self._folder, self.listings)
                for name in self.listings["metrics"].live:
                    self.listings["metrics"].verify(name)
                return self._list()

    def _list(self) -> dict[str, Files]:
        update(self._folder, self.listings)
        if not self.is_pinned:
            self._doubles.remove()  # First: a merge would hide doubles inside a file of our own.
            merge_small_files(self._folder, self.listings)
        self._doubles.remember()
        # Only after a write, so that reading a workspace from before the manifest changes nothing.
        if self._folder.puts != self._puts_entered:
            manifest.write(self._folder, self.listings)
            self._puts_entered = self._folder.puts
        live = {table: listing.live for table, listing in self.listings.items()}
        self.catalog = self._catalog_reader.read(live["metrics"])
        if self.catalog is not self._scripted and not self._folder.read_only:
            text = script(self.catalog).encode()
            if self._folder.read("views.sql") != text:
                self._write_empty_files()
                self._folder.write("views.sql", text)
            self._scripted = self.catalog
        return live


class Doubles:
    """Searches one workspace. Every method needs its lock.

    Metrics, feedback and runs need no search: of their equal rows, queries take only one.
    """

    def __init__(
        self,
        folder: Folder,
        listings: Mapping[str, Listing],
        buffer: Buffer,
        bulk_database: BulkDatabase,
    ) -> None:
        self._folder = folder
        self._listings = listings
        self._buffer = buffer
        self._bulk_database = bulk_database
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
        with self._bulk_database() as (db, scratch):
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
                parts.write_query(db, kept, scratch / "draft", replaces=replaces, table=table)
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
