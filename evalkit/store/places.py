"""Where a selection's rows are, so that another machine can read just those.

Such a reader cannot take the workspace's lock, so it never lists files. It is told which to read,
and what the rows' metrics and feedback are.
"""

import functools
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evalkit.store import layout
from evalkit.store.engine import connect, relation
from evalkit.store.filters import Match
from evalkit.store.folder import Folder
from evalkit.store.selection import Selection
from evalkit.store.snapshot import ROW_BITS
from evalkit.store.sql import identifier
from evalkit.store.views import POSITION

_PLACE_ROWS = 100_000
_READ_ROWS = 2048


class UnreadableError(Exception):
    """A file has been merged away, or this machine cannot reach it."""


@dataclass(frozen=True)
class Place:
    """Some rows of one file.

    Attributes:
        rows: Each one's `id`, its `POSITION` in the file, and the columns that the file lacks.
    """

    file: str
    rows: pa.Table

    def __len__(self) -> int:
        return len(self.rows)

    def part(self, start: int, size: int) -> "Place":
        """Some of the rows, as a copy: a slice would be pickled with all that it was cut from."""
        return Place(self.file, self.rows.take(np.arange(start, min(start + size, len(self)))))


def places(rows: Selection, columns: Iterable[str]) -> Generator[Place]:
    """The places of the rows as they are now, for a reader that wants these columns."""
    in_files = rows.stored.columns.keys() - {"feedback"}
    joined = sorted(set(columns) - in_files)
    sql = f"select {', '.join(['id', POSITION, *map(identifier, joined)])} from rows"
    rows = rows.with_columns(POSITION, *joined)
    with rows.held(sql) as now:
        select, params = rows.compile(now, sql)
        # A reader of scattered rows unpacks all between them. Only a join scatters them widely;
        # otherwise it is enough to sort each batch, which keeps memory flat.
        needs = rows.needs(now)
        if needs.named or needs.feedback or (rows.table == "results" and now.replaced()):
            select += f" order by {POSITION}"
        names = list(now.files[rows.stored_table])
        for unsorted in relation(now.db, select, params).to_arrow_reader(_PLACE_ROWS):
            batch = unsorted.sort_by(POSITION)
            files, numbers = np.divmod(batch[POSITION].to_numpy(), 1 << ROW_BITS)
            found = pa.table(batch).set_column(1, POSITION, pa.array(numbers))
            for index in np.unique(files):
                yield Place(f"{rows.stored_table}/{names[index]}", found.filter(files == index))


def relocated(rows: Selection, place: Place) -> list[Place]:
    """Where the rows of a place are now, less any that have been deleted."""
    ids = Match("id", place.rows["id"].to_pylist())
    same = rows.everything().narrow(ids)
    return list(places(same, place.rows.drop_columns(POSITION).column_names))


@dataclass(frozen=True)
class Source:
    """A workspace's files, as any machine can open them. `options` may hold credentials."""

    path: str
    options: Mapping[str, Any]

    @classmethod
    def of(cls, rows: Selection) -> "Source":
        """The files that hold a selection."""
        return cls(rows.store.path, rows.store.folder.options)

    def read(self, place: Place, sql: str) -> Iterator[pa.RecordBatch]:
        """A query with one answer for each of `rows`, which are those of a place.

        Raises:
            UnreadableError: Perhaps after some batches, if not every row could be read.
        """
        first, last = pc.min_max(place.rows[POSITION]).as_py().values()
        given = [name for name in place.rows.column_names if name not in ("id", POSITION)]
        stored = "f.* exclude (feedback)" if "feedback" in given else "f.*"
        table, _, name = place.file.partition("/")
        count = 0
        try:
            with connect() as db:
                self._folder.attach(db)
                db.register("place", place.rows)
                file = self._folder.scan(table, [name])
                query = f"""with rows as not materialized (
                    select {", ".join([stored, *(f"p.{identifier(name)}" for name in given)])}
                    from {file} as f join place as p on p.{POSITION} = f.file_row_number
                    where f.file_row_number between {first} and {last}
                ) {sql}"""
                for batch in db.sql(query).to_arrow_reader(_READ_ROWS):
                    count += len(batch)
                    yield batch
        except (duckdb.Error, pa.ArrowException, OSError) as error:
            raise UnreadableError(str(error).partition("\n")[0]) from None
        if count != len(place):
            raise UnreadableError(f"{place.file} gave {count:,} of {len(place):,} rows.")

    @functools.cached_property
    def _folder(self) -> Folder:
        return layout.locate(self.path, True, self.options)
