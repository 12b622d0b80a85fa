"""One workspace's tables, for any number of threads and processes.

One lock covers flushing, merging and listing. Appends and queries run without it.
"""

import functools
import os
import re
import shutil
import sqlite3
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import duckdb
import pyarrow as pa
from filelock import FileLock

from evalkit.core.errors import EvalkitError, InputError, WorkspaceError, suggest
from evalkit.core.files import sources as file_sources
from evalkit.core.interrupts import interruptible, raise_if_interrupted
from evalkit.store import catalog, files, layout, long_inputs, schema, sqlite
from evalkit.store.aligned import AlignedMetrics
from evalkit.store.buffer import Buffer, flush_soon
from evalkit.store.catalog import Catalog
from evalkit.store.deletion_plan import Deletion
from evalkit.store.documents import Documents, file_stem
from evalkit.store.encoding import encode
from evalkit.store.engine import Connection, Params, bounded_database, connect
from evalkit.store.inventory import Inventory
from evalkit.store.jobs import Jobs
from evalkit.store.listing import Files
from evalkit.store.screening import Screen
from evalkit.store.snapshot import ReplacedCache, Snapshot
from evalkit.store.views import VIEWS, Needs

T = TypeVar("T")


@functools.cache
def _lock(path: Path, pid: int) -> FileLock:
    # By process, because a fork may not use its parent's.
    return FileLock(path, poll_interval=0.002)


@functools.cache
def _background_turn(path: Path, pid: int) -> threading.Lock:
    # Flushes in the background queue here, asleep. At the workspace's lock they would keep polling.
    return threading.Lock()


class Store:
    """The workspace at a path. The arguments are those of `evalkit.open`."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        create: bool = True,
        read_only: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.folder = layout.locate(path, read_only, storage_options or {})
        self.path = self.folder.root
        self.state_dir = self.folder.state_dir
        self.read_only = self.folder.read_only
        self.documents = Documents(self.folder, self.disk_errors, self.writing)
        self.buffer = Buffer(self.state_dir / "buffer.sqlite", self.lock)
        self.jobs = Jobs(self.state_dir / "jobs")
        self._inventory = Inventory(self.folder, self.buffer, self.bulk_database)
        self.listings = self._inventory.listings
        self._replaced: ReplacedCache = {}
        self._is_closed = False
        self._aligned = AlignedMetrics(self.folder, self.listings["metrics"], self.bulk_database)
        self.screen = Screen(self.folder, self.buffer, self._unscreened_deletion, self.scrub)
        self._checked_names: dict[str, set[str]] = {table: set() for table in schema.TABLES}
        with self.disk_errors():
            self._open(create)
        file_sources.add(self)

    def _open(self, create: bool) -> None:
        exists = layout.exists(self.folder)
        if not exists and (self.read_only or not create):
            advice = self.folder.advice if self.folder.is_shared else "Check the path."
            raise WorkspaceError(f"There is no workspace at {self.path}. {advice}")
        if not exists:
            layout.refuse_foreign_files(self.folder)
        self.state_dir.mkdir(parents=True, exist_ok=True)
        ignored = self.state_dir / ".gitignore"
        if not ignored.exists() or not ignored.stat().st_size:  # Its writing was cut short.
            ignored.write_bytes(b"*\n")
        if not exists:
            with self.lock():
                if not layout.exists(self.folder):
                    layout.create(self.folder)
                self.flush()

    def lock(self) -> AbstractContextManager[Any]:
        """The workspace's lock. A thread that holds it may take it again."""
        return _lock(self.state_dir / "lock", os.getpid())

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Hold the lock and keep out other machines, so that nobody else replaces a file."""
        with self.disk_errors(), self.lock(), self.folder.exclusive():
            yield

    @contextmanager
    def writing(self, *, exclusive: bool = False) -> Iterator[None]:
        """Hold the lock in order to write, with a full disk or the like as our own error."""
        self.refuse_read_only()
        with self.disk_errors(), self.exclusive() if exclusive else self.lock():
            yield

    def refuse_read_only(self) -> None:
        """Raise if nothing may be written."""
        if self.read_only:
            raise WorkspaceError(f"{self.path} is read-only. To write, open a copy of it.")

    def append(self, **tables: Iterable[Mapping[str, Any]]) -> None:
        """Add rows, by table, in one transaction that survives the death of this process."""
        self.refuse_read_only()
        rows = {
            table: [encode(table, row) | mark for row, mark in map(long_inputs.marked, batch)]
            for table, batch in tables.items()
        }
        found = [f for table in rows for row in rows[table] for f in files.take_out(table, row)]
        if found:
            rows[files.FOLDER] = list(files.for_buffer(found))
        for row in rows.get("metrics", ()):
            if row["metric"] not in self._checked_names[row["row_table"]]:
                self.check_metric_names([row["metric"]], row["row_table"])
        try:
            self.buffer.append(rows)
        except Exception:
            with self.disk_errors():  # Not around the call, of which it would be a tenth.
                raise
        self._is_closed = False
        flush_soon(self._flush_if_still_there)

    def close(self) -> None:
        """Flush, and close the buffer and the caches until they are next needed."""
        self._is_closed = True  # Or the flush that is already arranged would open them again.
        try:
            self.flush()
        except BaseException:
            self._is_closed = False
            raise
        sqlite.close_all(self.state_dir)

    def read_file(self, sha256: str) -> bytes | None:
        """The bytes of a file that a row refers to, if this workspace has it."""
        with suppress(WorkspaceError, OSError):  # Another workspace may have it.
            if (data := files.read(self.folder, sha256)) is not None:
                return data
            self.flush()
            return files.read(self.folder, sha256)
        return None

    @interruptible
    def check_metric_names(self, names: Iterable[str], table: str = "results") -> None:
        """Refuse metric names that could not be columns of a table."""
        names, table = list(names), schema.SOURCES[table]
        if not self._checked_names[table].issuperset(names):
            # Rows must reach the buffer even when they cannot get any further for now.
            with suppress(WorkspaceError):
                self.flush()
            known = [*self._inventory.catalog[table], *self._checked_names[table]]
            catalog.check_names(names, table, known)
            self._checked_names[table].update(names)

    @contextmanager
    def bulk_database(self) -> Iterator[tuple[Connection, Path]]:
        """A DuckDB for bulk work on the workspace's files, and a scratch folder."""
        with self.scratch() as scratch, bounded_database(scratch) as db:
            self.folder.attach(db)
            yield db, scratch

    def scratch(self) -> AbstractContextManager[Path]:
        """A temporary folder on the workspace's own disk."""
        self.jobs.sweep()
        return self.jobs.scratch()

    @contextmanager
    def alive(self, token: str) -> Iterator[None]:
        """Mark a job as running for as long as this process is inside the block."""
        with self.jobs.alive(token), self.folder.announce(file_stem(token)):
            yield

    def is_alive(self, token: str) -> bool:
        """Whether a process is inside `alive(token)`."""
        return self.jobs.is_alive(token) or self.folder.is_running_elsewhere(file_stem(token))

    def flush(self) -> dict[str, Files]:
        """Bring the Parquet files and `views.sql` up to date, and return the live files."""
        if not self.folder.is_shared:  # On S3 it would cost every query a request.
            self._refuse_removed()
        # A reader's lock is its own, and no writer may flush between these listings.
        with self.exclusive() if self.read_only else self.writing():
            live = self._inventory.refresh()
            while not self._inventory.is_pinned and self.screen.apply(live):
                live = self._inventory.refresh(drain=False)
            self._aligned.prune(live)
            return live

    def catalog(self) -> catalog.Catalog:
        """The metrics that each table has."""
        self.flush()
        return self._inventory.catalog

    @contextmanager
    def snapshot(self, cursor: Connection | None = None) -> Iterator[Snapshot]:
        """The workspace as it is now. Without the lock, use `read`, which outlives a merge."""
        with self.lock():
            live, metrics = self.flush(), self._inventory.catalog
        with nullcontext(cursor) if cursor else connect() as db:
            self.folder.attach(db)
            yield Snapshot(self.folder, live, metrics, db, self._replaced, self._aligned)

    @contextmanager
    def pinned_snapshot(self, cursor: Connection | None = None) -> Iterator[Snapshot]:
        """A snapshot whose files stay live throughout, even if rows arrive and are flushed."""
        with self.exclusive(), self.snapshot(cursor) as now, self._inventory.pinned():
            try:
                yield now
            except duckdb.Error:
                self.verify(now.files)
                raise

    def read(self, query: Callable[[Snapshot], T], cursor: Connection | None = None) -> T:
        """Call a function that queries a snapshot, again if a merge took files from under it."""
        with self.snapshot(cursor) as snapshot:
            try:
                found = query(snapshot)
                for table, metric in snapshot.put_off:
                    flush_soon(functools.partial(self._prepare_if_idle, table, metric))
                return found
            except duckdb.Error as error:
                raise_if_interrupted()
                if not snapshot.has_lost_files(self.flush()):
                    raise self.diagnose(error, snapshot) from None
        # Holding the lock this time: a slow reader could lose every race against a busy writer.
        with self.exclusive():
            return self.read(query, cursor)

    def prepare(self, table: str, metrics: Iterable[str]) -> None:
        """Do now the work that the first query of these metrics would do, if they are large."""
        needs = Needs(tuple(metrics), feedback=False)
        self.read(
            lambda now: replace(now, needs_cache=True).with_metrics(schema.SOURCES[table], needs)
        )

    def _prepare_if_idle(self, table: str, metric: str) -> None:
        """Make a cache while the user reads the first answer, unless the program is ending."""
        if threading.main_thread().is_alive():
            with suppress(EvalkitError):  # The next query will say what is wrong.
                self.prepare(table, [metric])

    def sql(self, sql: str, params: Params | None = None) -> pa.Table:
        """Run a query over the workspace's views."""
        return self.read(lambda now: now.sql(sql, params).to_arrow_table())

    def diagnose(self, error: duckdb.Error, snapshot: Snapshot) -> InputError:
        """The error to raise for a failed query, having made sure that no file is to blame."""
        mistakes = (duckdb.ParserException, duckdb.BinderException, duckdb.CatalogException)
        if not isinstance(error, mistakes):
            self._refuse_removed()
            self.verify(snapshot.files)
        return explain(error, {table: snapshot.catalog[table] for table in snapshot.tables_named})

    def verify(self, live: Mapping[str, Files]) -> None:
        """Raise an error that names the first damaged one of these files."""
        raise_if_interrupted()
        with self.disk_errors():
            for table, names in live.items():
                for name in names:
                    self.listings[table].verify(name)

    @contextmanager
    def _unscreened_deletion(self) -> Iterator[Deletion]:
        with (
            self._inventory.pinned(),
            self.bulk_database() as (db, scratch),
            self.pinned_snapshot(db) as now,
        ):
            yield Deletion(now, self.listings, scratch)

    def scrub(self) -> None:
        """Remove every leftover that may still hold deleted text. The caller holds the lock."""
        self.buffer.database.scrub()
        self._aligned.clear()
        self.jobs.sweep()
        (self.state_dir / "draft").unlink(missing_ok=True)
        for leftovers in ("merging", "catalog"):
            shutil.rmtree(self.state_dir / leftovers, ignore_errors=True)

    def _refuse_removed(self) -> None:
        with self.disk_errors():
            if not layout.exists(self.folder):
                raise WorkspaceError(f"{self.path} has been moved or removed. Open it again.")

    def _flush_if_still_there(self) -> None:
        # A workspace that was moved took its buffer along, and one that was removed stays so.
        with _background_turn(self.state_dir, os.getpid()):
            is_there = not self._is_closed and self.buffer.database.path.exists()
            if is_there and not self.buffer.is_empty():
                self.flush()

    @contextmanager
    def disk_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error, duckdb.IOException) as error:
            if type(error) is sqlite3.DatabaseError:  # Its subclasses are for other faults.
                raise WorkspaceError(
                    f"{self.buffer.database.path} is damaged. It holds only the rows of the last "
                    "seconds before the fault. Move buffer.sqlite* away to go on without them."
                ) from error
            raise WorkspaceError(
                f"Cannot use the workspace at {self.path}. {self.folder.advice} Nothing stored "
                f"is lost, and buffered rows are kept. The cause: {error}"
            ) from error


def explain(error: duckdb.Error, catalog: Catalog) -> InputError:
    """A failed query as our own error, with the nearest names for a misspelt one."""
    # DuckDB quotes the failing line, which is mostly SQL that the user never wrote.
    message = str(error).split("\n\nLINE ")[0]
    if column := re.search(r'Referenced column "?(.+?)"? (?:was )?not found', message):
        known = {
            name: None
            for table, metrics in catalog.items()
            for name in (*schema.TABLES[table].shown, *metrics)
            if name != column[1]
        }
        hint = f"{suggest(column[1], known)} " if known else ""
        return InputError(
            f"There is no column {column[1]!r} here. {hint}In SQL, text goes in single quotes."
        )
    if table := re.search(r'Table with name "?(.+?)"? does not exist', message):
        return InputError(f"There is no table {table[1]!r}. {suggest(table[1], VIEWS)}")
    if re.search("Can only (delete from|update) base table|is not an? table", message):
        return InputError(
            "SQL only reads a workspace. To change it, use dataset.delete(), ws.label(), "
            "ws.feedback() or ws.import_logs()."
        )
    return InputError(f"The query failed. {message}")
