"""What the footers of a workspace's files say, so that a query can leave out needless work."""

import math
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from evalkit.store import schema
from evalkit.store.folder import Folder

_MOST_KEPT = 5000


class _Footer(NamedTuple):
    columns: list[str]
    rows: int
    unpacked_bytes: int


# For all workspaces, since no two different files ever have one name.
_known: dict[str, _Footer] = {}


def are_current(folder: Folder, table: str, names: Iterable[str]) -> bool:
    """Whether some of a table's files are known to have just the columns that it has today."""
    wanted = list(schema.TABLES[table].columns)
    return all((found := _footer(folder, table, n)) and found.columns == wanted for n in names)


def most_rows(folder: Folder, table: str, names: Iterable[str]) -> float:
    """How many rows some of a table's files hold, or infinity if that is not known."""
    footers = (_footer(folder, table, name) for name in names)
    return sum(found.rows if found else math.inf for found in footers)


def unpacked_bytes(folder: Folder, table: str, name: str) -> int | None:
    """A file's size before it was compressed, if that is known."""
    return found.unpacked_bytes if (found := _footer(folder, table, name)) else None


def _footer(folder: Folder, table: str, name: str) -> _Footer | None:
    # On S3 it would cost a request. A file that cannot be read is left for the query to report.
    if (path := f"{table}/{name}") not in _known and not folder.is_shared:
        if len(_known) > _MOST_KEPT:
            _known.clear()
        with suppress(OSError, ValueError, pa.ArrowException), folder.open(path) as file:
            reader = pq.ParquetFile(file)
            groups = map(reader.metadata.row_group, range(reader.num_row_groups))
            size = sum(group.total_byte_size for group in groups)
            _known[path] = _Footer(reader.schema_arrow.names, reader.metadata.num_rows, size)
    return _known.get(path)
