"""A cache that spares large metrics their join by id, which takes seconds at ten million rows.

For each file of a table it keeps a file with the newest value of one metric, row for row. It is
made from the Parquet alone, so it can be thrown away at any time.
"""

import functools
import json
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock
from numpy.typing import NDArray

from evalkit.core.interrupts import raise_if_interrupted
from evalkit.store import parts, schema
from evalkit.store.catalog import Column
from evalkit.store.documents import file_stem
from evalkit.store.engine import Connection
from evalkit.store.folder import Folder
from evalkit.store.jobs import BulkDatabase
from evalkit.store.listing import Files, Listing
from evalkit.store.sql import literal

# Below this many values, the join takes a tenth of a second.
LEAST_VALUES = 500_000
_SLOW_TO_MAKE = 1_000_000
_FOLDER, _INDEX = "aligned", "index.json"
_DAMAGE = (OSError, ValueError, TypeError, AttributeError, LookupError)


class _Index(NamedTuple):
    """The metrics files that were read, and for each file of the table, its file of values."""

    sources: Sequence[str] = ()
    files: Mapping[str, str] = {}


class AlignedMetrics:
    """One workspace's cache, which this machine's processes share."""

    def __init__(self, folder: Folder, metrics: Listing, bulk_database: BulkDatabase) -> None:
        self._folder = folder
        self._metrics = metrics
        self._bulk_database = bulk_database
        self._root = folder.state_dir / _FOLDER
        self._pruned_for: Mapping[str, Files] = {}
        self._put_off: set[str] = set()

    def files(
        self, table: str, names: Sequence[str], metric: str, column: Column, *, at_once: bool
    ) -> list[Path] | None:
        """A metric's file for each of a table's files, or none if it must be joined by id.

        Making a whole cache takes as long as two or three joins. So unless it is wanted `at_once`,
        the first call gives None: join this time, and ask again afterwards.
        """
        if column.size < LEAST_VALUES:
            return []
        # With the fields, so that a release never reads files that another laid out differently.
        key = file_stem(" ".join([table, metric, *FIELDS]))
        for home in (self._folder.writers_state_dir / _FOLDER / key, self._root / key):
            index = _read(home)
            if index.sources == column.files and index.files.keys() >= set(names):
                return [home / index.files[name] for name in names]
        if not (at_once or index.files or key in self._put_off) and column.size >= _SLOW_TO_MAKE:
            self._put_off.add(key)
            return None
        try:
            with self._lock():
                index = self._update(home, table, metric, names, column)
        except (OSError, duckdb.Error, pa.ArrowException):
            raise_if_interrupted()
            # The join by id needs no room on disk, and names a damaged file if that was the cause.
            return []
        return [home / index.files[name] for name in names]

    def prune(self, live: Mapping[str, Files]) -> None:
        """Remove the values of files that are gone, which another machine may have deleted from."""
        if live != self._pruned_for:
            self._pruned_for = live
            names = set[str]().union(*live.values())
            with suppress(*_DAMAGE):
                for index in self._root.glob(f"*/{_INDEX}"):
                    for name, file in json.loads(index.read_bytes())[1].items():
                        if name not in names:
                            (index.parent / Path(file).name).unlink(missing_ok=True)

    def clear(self) -> None:
        """Remove everything, once any update that is under way has ended."""
        with self._lock():
            shutil.rmtree(self._root, ignore_errors=True)

    def _lock(self) -> FileLock:
        return FileLock(self._root.with_suffix(".lock"))

    def _update(
        self, home: Path, table: str, metric: str, names: Sequence[str], column: Column
    ) -> _Index:
        old = _read(home)
        # Values only ever arrive. If a file has gone without a successor, no copy can be trusted.
        accounted_for = set[str]().union(*map(self._metrics.replaces, column.files))
        trusted = old.files if accounted_for.issuperset(old.sources) else {}
        files = {name: trusted[name] for name in names if name in trusted}
        home.mkdir(parents=True, exist_ok=True)
        with self._bulk_database() as (db, scratch):
            aligner, draft = Aligner(db, self._folder, table, metric), scratch / "draft"
            if files and (arrived := [name for name in column.files if name not in old.sources]):
                for name in aligner.touched(list(files), arrived):
                    del files[name]
            if stale := [name for name in names if name not in files]:
                for name in aligner.write(stale, column.files, draft):
                    files[name] = parts.final_name(parts.new_stem(), draft)
                    draft.replace(home / files[name])
            index = _Index(column.files, files)
            (scratch / _INDEX).write_text(json.dumps(index), "utf-8")
            (scratch / _INDEX).replace(home / _INDEX)
        for path in set(home.glob("*.parquet")) - {home / name for name in files.values()}:
            path.unlink()
        return index


def _read(home: Path) -> _Index:
    """What the cache holds, less whatever is damaged."""
    with suppress(*_DAMAGE):
        sources, files = json.loads((home / _INDEX).read_bytes())
        sound = {
            name: file
            for name, file in files.items()
            if (home / file).exists() and _is_sound(home / file, (home / file).stat().st_mtime_ns)
        }
        return _Index(list(sources), sound)
    return _Index()


@functools.lru_cache(maxsize=10_000)
def _is_sound(path: Path, modified: int) -> bool:
    with path.open("rb") as file:
        return parts.is_intact(path.name, file)


FIELDS = [*schema.METRIC_FIELDS, "created_at"]
_TEXTS = [name for name in FIELDS if schema.METRICS.columns[name] == schema.TEXT]
_CHUNK_ROWS = 2 * parts.GROUP_ROWS
_NO_VALUE = -1
_WRITING = {"compression": "zstd", "store_schema": False, "write_statistics": False}


def is_value_of(table: str, metric: str) -> str:
    """SQL for whether a row of `metrics` is of this table's metric."""
    return f"row_table = '{table}' and metric = {literal(metric)}"


@dataclass(frozen=True)
class Aligner:
    """One metric of one table."""

    db: Connection
    folder: Folder
    table: str
    metric: str

    def touched(self, names: Sequence[str], sources: Sequence[str]) -> list[str]:
        """Those of the table's files that have a row with a value in these metrics files."""
        rows, values = self.folder.scan(self.table, names), self.folder.scan("metrics", sources)
        found = self.db.execute(f"""select distinct file_index from {rows}
            where id in (select row_id from {values} where {self._ours})""")
        return [names[index] for (index,) in found.fetchall()]

    def write(self, names: Sequence[str], sources: Sequence[str], draft: Path) -> Iterator[str]:
        """Write the values for each of the table's files to `draft`, and then yield its name."""
        with ExitStack() as stack:
            values = _Values(stack.enter_context(self.folder.open(f"metrics/{n}")) for n in sources)
            # Only numbers go through the join: with the texts, it takes four times as long.
            self.db.execute(f"""create temp table matches as
                select r.file_index::int as file, r.file_row_number as row,
                    ({values.file_starts})[m.file_index::int + 1] + m.file_row_number as value
                from {self.folder.scan(self.table, names)} as r
                join {self.folder.scan("metrics", sources)} as m on row_id = id where {self._ours}
                order by file, row, m.created_at""")
            for number, name in enumerate(names):
                with self.folder.open(f"{self.table}/{name}") as file:
                    count = pq.read_metadata(file).num_rows
                with pq.ParquetWriter(draft, values.nothing.schema, **_WRITING) as writer:
                    for start in range(0, count, _CHUNK_ROWS):
                        newest = self._newest(number, start, min(start + _CHUNK_ROWS, count))
                        writer.write_table(values.take(newest), parts.GROUP_ROWS)
                yield name

    def _newest(self, file: int, start: int, stop: int) -> NDArray[np.int64]:
        found = self.db.sql(f"""select row, value from matches
            where file = {file} and row >= {start} and row < {stop}""").fetchnumpy()
        newest = np.full(stop - start, _NO_VALUE)
        newest[found["row"] - start] = found["value"]  # Of a row's several values, the last stays.
        return newest

    @property
    def _ours(self) -> str:
        return is_value_of(self.table, self.metric)


class _Values:
    """The rows of some metrics files, numbered through all of them."""

    def __init__(self, files: Iterable[pa.NativeFile]) -> None:
        self._groups: list[tuple[pq.ParquetFile, int]] = []
        self._starts = [0]
        self.file_starts = []
        for file in files:
            reader = pq.ParquetFile(file, read_dictionary=_TEXTS)
            self.file_starts.append(self._starts[-1])
            for group in range(reader.num_row_groups):
                self._groups.append((reader, group))
                self._starts.append(self._starts[-1] + reader.metadata.row_group(group).num_rows)
        # DuckDB marks a column as required in a file where it cannot be NULL.
        fields = (reader.schema_arrow.field(name).with_nullable(True) for name in FIELDS)
        self.nothing = pa.Table.from_pylist([{}], pa.schema(fields))

    def take(self, numbers: NDArray[np.int64]) -> pa.Table:
        """These rows in this order, with NULL in every field for `_NO_VALUE`."""
        groups = np.searchsorted(self._starts, numbers, side="right") - 1
        found, places, size = [self.nothing], np.zeros_like(numbers), 1
        for group in np.flatnonzero(np.bincount(groups[groups >= 0])):
            wanted = np.flatnonzero(groups == group)
            reader, index = self._groups[group]
            rows = reader.read_row_group(index, FIELDS, use_threads=False)
            found.append(rows.take(numbers[wanted] - self._starts[group]).cast(self.nothing.schema))
            places[wanted] = np.arange(size, size := size + len(wanted))
        return pa.concat_tables(found).take(places)
