"""Bulk writes that land whole or not at all."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import duckdb
import pyarrow as pa

from evalkit.core.files import File
from evalkit.core.interrupts import raise_if_interrupted
from evalkit.core.stamps import now
from evalkit.store import files, parts, schema, tombstones
from evalkit.store.engine import Connection, Params, bounded_database, connect, execute
from evalkit.store.snapshot import Snapshot
from evalkit.store.store import Store


class Published(NamedTuple):
    """How many staged rows of a table were new, and how many were already stored."""

    added: int = 0
    duplicates: int = 0


@dataclass
class _Draft:
    table: str
    path: Path
    count: int
    unique: Sequence[str]
    replaces: Collection[str]

    def scan(self) -> str:
        return parts.scan_local(self.path)


class Stage:
    """Rows on their way into a workspace.

    Attributes:
        db: A DuckDB with bounded memory, for the queries that `write` is given.
        folder: A scratch folder.
    """

    def __init__(self, store: Store, db: Connection, folder: Path) -> None:
        self.db = db
        self.folder = folder
        self._store = store
        self._drafts: list[_Draft] = []
        self._files: list[File] = []
        self._numbers = itertools.count()

    def write(
        self,
        table: str,
        source: str | pa.Table | pa.RecordBatchReader,
        params: Params | None = None,
        *,
        unique: Sequence[str] = (),
        replaces: Collection[str] = (),
        complete: bool = False,
        is_short: bool = False,
    ) -> Path:
        """Stage the rows of a query or of Arrow data, and return the Parquet file that holds them.

        Args:
            table: The stored table. Columns that the source lacks are NULL.
            source: SQL for `db`, or Arrow data.
            params: The query's named parameters.
            unique: Rows that equal a stored row in these columns are not published.
            replaces: Stored files whose place these rows take.
            complete: Whether the query has every column, which spares planning it twice.
            is_short: Whether the rows have no long texts, so that light compression will do.
        """
        path = self.folder / f"draft-{next(self._numbers)}.parquet"
        if isinstance(source, pa.Table) and table == "metrics" and not replaces:
            parts.write_metrics(source, path)
            self._drafts.append(_Draft(table, path, len(source), unique, replaces))
            return path
        if not isinstance(source, str):
            self.db.register("_staged", source)
            given, source = source.schema.names, "select * from _staged"
        elif complete:
            given = list(schema.TABLES[table].columns)
        else:
            given = [row[0] for row in execute(self.db, f"describe {source}", params).fetchall()]
        columns = ", ".join(
            _conform(table, name, name in given) for name in schema.TABLES[table].columns
        )
        select = f"select {columns} from ({source}\n)"
        count = parts.write_query(
            self.db, select, path, params, replaces, table=None if is_short else table
        )
        self._drafts.append(_Draft(table, path, count, unique, replaces))
        return path

    def amend(self, now: Snapshot, table: str, changes: str) -> None:
        """Stage new values for stored rows, by replacing their files. Publish while `now` holds.

        Args:
            now: What `stored` gave.
            table: The stored table.
            changes: A query with an `id` and some columns, in which NULL changes nothing.
        """
        names = [row[0] for row in self.db.execute(f"describe {changes}").fetchall()]
        replaced = ", ".join(f"coalesce(new.{n}, old.{n}) as {n}" for n in names if n != "id")
        listing = self._store.listings[table]
        for name in now.files[table]:
            file = now.folder.scan(table, [name])
            if self.db.execute(f"from ({changes}) semi join {file} using (id) limit 1").fetchall():
                listing.verify(name)
                # Only ids are joined and sorted: whole rows would take memory for all their text.
                parts.write_query(
                    self.db,
                    f"""select new.* from {file} as old left join ({changes}) as new using (id)
                        order by old.file_row_number""",
                    narrow := self.folder / f"changes-{next(self._numbers)}.parquet",
                )
                rows = f"""select old.* replace ({replaced})
                    from {file} as old positional join {parts.scan_local(narrow)} as new"""
                self.write(table, rows, replaces=listing.replaces(name))

    def add_files(self, referred_to: Iterable[File]) -> None:
        """Stage the images and other files that staged rows refer to."""
        self._files += referred_to

    def discard(self, path: Path) -> None:
        """Take back what `write` staged. The file can still be read."""
        self._drafts = [draft for draft in self._drafts if draft.path != path]

    @contextmanager
    def stored(self) -> Iterator[Snapshot]:
        """The workspace's rows, for queries on `db`. Nothing else is published meanwhile."""
        with self._store.pinned_snapshot(self.db) as snapshot:
            yield snapshot

    def publish(self, *, restores: bool = True) -> dict[str, Published]:
        """Add all that was staged to the workspace, and return the counts for each table.

        Args:
            restores: Whether rows that were deleted are meant to come back, as in an import.
        """
        counts = dict.fromkeys(schema.stored(), Published())
        batch, wanted = self.folder / "batch", dict[str, File]()
        with self.stored() as now:
            for draft in self._drafts:
                duplicates = self._drop_duplicates(draft, now.stored(draft.table))
                added = 0 if draft.replaces else draft.count - duplicates
                before = counts[draft.table]
                counts[draft.table] = Published(
                    before.added + added, before.duplicates + duplicates
                )
                if added and draft.table == "metrics":
                    self._check_metric_names(draft)
                if restores and added and draft.table != "metrics":
                    self._take_back_tombstones(draft, now, batch)
                if added or draft.replaces:
                    if self._files:  # Those of rows that were stored already are not wanted.
                        wanted |= files.referred_to(self.db, {draft.table: draft.scan()})
                    parts.add_to_batch(draft.path, batch, draft.table, draft.replaces)
            self._drafts = []
            raise_if_interrupted()
            if batch.exists():
                files.write(self._store.folder, [f for f in self._files if f.sha256 in wanted])
                self._store.folder.publish(batch)
                self._store.flush()
        return counts

    def _take_back_tombstones(self, draft: _Draft, now: Snapshot, batch: Path) -> None:
        if not now.files[schema.TOMBSTONES]:
            return
        taken = tombstones.taken_back(now.stored(schema.TOMBSTONES), draft.table, draft.scan())
        if parts.write_query(self.db, taken, self.folder / "tombstones"):
            parts.add_to_batch(self.folder / "tombstones", batch, schema.TOMBSTONES, ())

    def _drop_duplicates(self, draft: _Draft, stored: str) -> int:
        if not draft.unique or not draft.count:
            return 0
        # Only the first column cannot be NULL, and only plain equality lets DuckDB skip row groups.
        key, *rest = draft.unique
        same = " and ".join(
            [f"new.{key} = old.{key}", *(f"new.{n} is not distinct from old.{n}" for n in rest)]
        )
        [(duplicates,)] = self.db.execute(f"""
            create or replace temp table _duplicates as select new.file_row_number as number
            from {draft.scan()} as new semi join {stored} as old on {same}""").fetchall()
        if 0 < duplicates < draft.count:
            rest_of_rows = f"""select * from {draft.scan()}
                where file_row_number not in (select number from _duplicates)"""
            draft.path = draft.path.with_suffix(".new")
            parts.write_query(self.db, rest_of_rows, draft.path, table=draft.table)
        return int(duplicates)

    def _check_metric_names(self, draft: _Draft) -> None:
        by_table = f"select row_table, list(distinct metric) from {draft.scan()} group by 1"
        for table, names in self.db.execute(by_table).fetchall():
            self._store.check_metric_names(names, table)


@contextmanager
def staging(store: Store, *, is_light: bool = False) -> Iterator[Stage]:
    """A stage for a bulk write. What is not published is thrown away.

    One that `is_light` only stores Arrow data, and is spared the start of a database of its own.
    """
    store.refuse_read_only()
    with store.scratch() as scratch, connect() if is_light else bounded_database(scratch) as db:
        store.folder.attach(db)
        try:
            yield Stage(store, db, scratch)
        except duckdb.IOException as error:
            # Failing to read the user's own file is not the workspace's fault.
            with store.disk_errors() if str(scratch) in str(error) else nullcontext():
                raise


def _conform(table: str, name: str, is_given: bool) -> str:
    kind = schema.TABLES[table].columns[name]
    if not is_given:
        stamped = name == "stored_at" or (name == "created_at" and table in ("metrics", "feedback"))
        sql = f"'{now().isoformat()}'" if stamped else "null"
    elif kind == schema.NUMBER:
        sql = f"if(isfinite({name}::double), {name}::double, null)"
    else:
        # The cast to JSON checks the text: one bad value would fail every query of the column.
        sql = f"{name}::json" if kind == schema.JSON else name
    return f"{sql}::{schema.TEXT if kind == schema.JSON else kind} as {name}"
