"""Putting the newest values of one metric in the order of a table's rows."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from evalkit.store import parts, schema
from evalkit.store.engine import Connection
from evalkit.store.folder import Folder
from evalkit.store.sql import literal

FIELDS = [*schema.METRIC_FIELDS, "created_at"]
_TEXTS = [name for name in FIELDS if schema.METRICS.columns[name] == schema.TEXT]
_CHUNK_ROWS = 2 * parts.GROUP_ROWS
_NO_VALUE = -1
_WRITING = {"compression": "zstd", "store_schema": False, "write_statistics": False}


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
        return f"row_table = '{self.table}' and metric = {literal(self.metric)}"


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
