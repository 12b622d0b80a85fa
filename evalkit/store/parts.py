"""The immutable Parquet files of a table: their names, and how they are read and written.

A name is `part-<time>-<random>[-merged]-<crc32>.parquet`. The footer of a merged file lists under
`replaces` every file whose rows it took over. The live files are those that no footer names.
"""

import functools
import glob
import json
import os
import re
import time
import zlib
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from evalkit.core.stamps import now
from evalkit.store import schema
from evalkit.store.engine import Connection, Params, execute
from evalkit.store.sql import literal

# A glob over an empty folder fails, so each table has a file with all its columns and no rows.
EMPTY = "part-0.parquet"
GROUP_ROWS = 122_880  # As in DuckDB's own files. It reads one row group on each thread.
_GROUP_BYTES = 7 << 20  # Of rows from the buffer, unpacked.
NAME = re.compile(
    r"(?P<stem>part-(?P<time>[0-9a-f]{14})-[0-9a-f]{12}(?P<merged>-merged)?)"
    r"-(?P<crc>[0-9a-f]{8})\.parquet"
)


def new_stem(replacing: Collection[str] = ()) -> str:
    """A name that no workspace has used. A merged file sorts where its oldest input did."""
    random = os.urandom(6).hex()
    if replacing:
        return f"part-{min(replacing).split('-')[1]}-{random}-merged"
    return f"part-{time.time_ns() // 1000:014x}-{random}"


def _checksum(file: BinaryIO) -> str:
    crc = 0
    while chunk := file.read(1 << 20):
        crc = zlib.crc32(chunk, crc)
    return f"{crc:08x}"


def final_name(stem: str, draft: Path) -> str:
    """The name under which a finished draft is published."""
    with draft.open("rb") as file:
        return f"{stem}-{_checksum(file)}.parquet"


def add_to_batch(draft: Path, batch: Path, table: str, replaces: Collection[str]) -> None:
    """Move a finished draft into a folder of files that are to be published together."""
    batch.mkdir(exist_ok=True)
    draft.rename(batch / f"{table}.{final_name(new_stem(replaces), draft)}")


def is_intact(name: str, file: BinaryIO) -> bool:
    """Whether a file's content matches the checksum that ends its name."""
    return name.endswith(f"-{_checksum(file)}.parquet")


def scan(patterns: Iterable[str], table: str | None = None) -> str:
    """SQL that reads files. With a `table` they have all its columns, however old they are.

    Naming the columns takes longer than a small query does, so a snapshot does it only if a file
    may lack some.
    """
    # Without this, a folder `model=x` would overwrite that column.
    options = "hive_partitioning = false"
    if table in schema.TABLES and schema.TABLES[table].added:
        fields = (
            f"'{name}': {{name: '{name}', type: '{kind.replace(schema.JSON, schema.TEXT)}', "
            "default_value: null}"
            for name, kind in schema.TABLES[table].columns.items()
        )
        options += f", schema = map {{{', '.join(fields)}}}"
    return f"read_parquet([{', '.join(map(literal, patterns))}], {options})"


def scan_local(path: Path) -> str:
    """SQL that reads one file of this machine."""
    return scan([glob.escape(str(path))])


class RowWriter:
    """One file of encoded rows. It is packed as they come, so that few are in memory at a time."""

    def __init__(self, table: str) -> None:
        self._columns = schema.TABLES[table].arrow
        self._packed = pa.BufferOutputStream()
        self._writer = pq.ParquetWriter(
            self._packed,
            self._columns,
            compression="zstd",
            compression_level=_level(table),
            data_page_size=_GROUP_BYTES,  # Text that repeats is only noticed within a page.
            store_schema=False,
        )
        self._group: list[pa.StructArray] = []

    def add(self, rows: list[dict[str, object]]) -> None:
        """Add rows, which may lack columns."""
        if sum(piece.nbytes for piece in self._group) > _GROUP_BYTES:
            self._write_group()
        self._group.append(pa.array(rows, pa.struct(self._columns)))

    def save(self, draft: Path) -> None:
        """End the file, and write it."""
        self._write_group()
        self._writer.close()
        draft.write_bytes(self._packed.getvalue())

    def _write_group(self) -> None:
        self._writer.write_table(pa.Table.from_struct_array(pa.chunked_array(self._group)))
        self._group = []


def _level(table: str | None) -> int:
    # Long prompts repeat each other, and level 3 looks back four times as far as level 1.
    return 3 if table in schema.with_ids() else 1


def no_rows(table: str) -> bytes:
    """A file with all of a table's columns and no rows."""
    return _empty_file(schema.TABLES[table].arrow)


@functools.cache
def _empty_file(columns: pa.Schema) -> bytes:
    file = pa.BufferOutputStream()
    pq.write_table(columns.empty_table(), file, store_schema=False)
    return bytes(file.getvalue())


def write_metrics(metrics: pa.Table, draft: Path) -> None:
    """Write metrics, in a third of DuckDB's time if their texts are dictionary arrays already."""
    columns = {}
    for field in schema.METRICS.arrow:
        if field.name not in metrics.column_names:
            value = now() if field.name == "created_at" else None
            column = pa.repeat(pa.scalar(value, field.type), len(metrics))
        elif getattr((column := metrics[field.name]).type, "value_type", None) != pa.string():
            column = column.cast(field.type)
        if field.type == pa.float64():
            column = pc.if_else(pc.is_finite(column), column, None)
        columns[field.name] = column
    pq.write_table(
        pa.table(columns),
        draft,
        row_group_size=GROUP_ROWS,
        use_dictionary=[name for name in columns if name != "row_id"],
        compression="zstd",
        store_schema=False,
    )


def write_query(
    db: Connection,
    sql: str,
    draft: Path,
    params: Params | None = None,
    replaces: Collection[str] = (),
    row_group_mb: int = 64,
    table: str | None = None,
) -> int:
    """Write what a query selects, perhaps rows of a `table`, and return how many rows that was."""
    # The limit in bytes bounds memory when rows hold long conversations.
    options = f"format parquet, compression zstd, compression_level {_level(table)}"
    options += f", row_group_size_bytes '{row_group_mb}MB'"
    if replaces:
        options += f", kv_metadata {{replaces: {literal(json.dumps(sorted(replaces)))}}}"
    copy = f"copy ({sql}\n) to {literal(str(draft))} ({options})"
    [(count,)] = execute(db, copy, params).fetchall()
    return int(count)


def read_replaces(file: pa.NativeFile) -> frozenset[str]:
    """The names that a merged file's footer lists."""
    return frozenset(json.loads(pq.read_metadata(file).metadata[b"replaces"]))
