"""Streaming whole rows with their metrics in bounded memory, by joining a piece at a time.

One join would hold every row's metrics at once: gigabytes at ten million rows.
"""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from evalkit.store.engine import relation
from evalkit.store.frames import select_list
from evalkit.store.selection import IN_ORDER, Selection
from evalkit.store.snapshot import Snapshot
from evalkit.store.sql import literal
from evalkit.store.views import POSITION

_PIECE_ROWS = 300_000
_PIECE_BYTES = 150 << 20


def in_pieces(
    rows: Selection, columns: list[str] | None, added: Sequence[str], size: int = 10_000
) -> Iterator[pa.RecordBatch]:
    """The rows, in order of time within a piece, and pieces as they were added.

    Args:
        rows: The rows.
        columns: The columns to read; by default all that users see.
        added: SQL for more columns.
        size: The most rows in a batch.
    """
    select = ", ".join([select_list(rows, columns), *added])
    sql = f"select {select} from rows order by {IN_ORDER}"
    rows = rows.with_columns(*(columns or rows.columns()), POSITION)
    with rows.held(sql) as now:
        for piece in [now] if rows.stored.is_derived else _pieces(now, rows.stored_table):
            yield from relation(now.db, *rows.compile(piece, sql)).to_arrow_reader(size)


def _pieces(now: Snapshot, table: str) -> list[Snapshot]:
    """Runs of row groups, of one file or of several."""
    pieces: list[dict[int, range]] = [{}]
    count = size = 0
    for index, pattern in enumerate(now.patterns(table)):
        start = 0
        groups = now.db.execute(f"""
            select any_value(row_group_num_rows), sum(total_uncompressed_size)
            from parquet_metadata({literal(pattern)})
            group by row_group_id order by row_group_id""")
        for group_rows, group_bytes in groups.fetchall():
            if count and (count + group_rows > _PIECE_ROWS or size + group_bytes > _PIECE_BYTES):
                pieces.append({})
                count = size = 0
            first = pieces[-1][index].start if index in pieces[-1] else start
            start, count, size = start + group_rows, count + group_rows, size + group_bytes
            pieces[-1][index] = range(first, start)
    if len(pieces) == 1:
        return [now]
    between = "file_row_number >= {0.start} and file_row_number < {0.stop}".format
    return [now.part(table, {i: between(span) for i, span in piece.items()}) for piece in pieces]
