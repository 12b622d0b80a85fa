"""Streaming whole rows with their metrics in bounded memory, by joining a piece at a time.

One join would hold every row's metrics at once: gigabytes at ten million rows.
"""

from collections.abc import Iterator

import pyarrow as pa

from evalkit.store.engine import relation
from evalkit.store.selection import IN_ORDER, Selection
from evalkit.store.snapshot import Snapshot
from evalkit.store.sql import literal

_PIECE_ROWS = 300_000
_PIECE_BYTES = 150 << 20


def in_pieces(rows: Selection, select: str, size: int = 10_000) -> Iterator[pa.RecordBatch]:
    """Some columns of the rows: in order of time within a piece, and pieces as they were added."""
    sql = f"select {select} from rows order by {IN_ORDER}"
    with rows.held(sql) as now:
        for piece in _pieces(now, rows.stored_table):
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
