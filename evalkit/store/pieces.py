"""Streaming whole rows with their metrics in bounded memory, by joining a piece at a time.

One join would hold every row's metrics at once: gigabytes at ten million rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from evalkit.store import parts
from evalkit.store.engine import relation
from evalkit.store.selection import IN_ORDER, Selection
from evalkit.store.snapshot import ROW_BITS, Snapshot
from evalkit.store.sql import literal
from evalkit.store.views import POSITION

_PIECE_ROWS = 300_000
_PIECE_BYTES = 150 << 20


def in_pieces(rows: Selection, select: str, size: int = 10_000) -> Iterator[pa.RecordBatch]:
    """Some columns of the rows: in order of time within a piece, and pieces as they were added."""
    sql = f"select {select} from rows order by {IN_ORDER}"
    with rows.held(sql) as now:
        pieces = _pieces(now, rows.stored_table)
        for source in pieces:
            part = now if len(pieces) == 1 else _Piece.of(now, rows.stored_table, source)
            yield from relation(now.db, *rows.compile(part, sql)).to_arrow_reader(size)


def _pieces(now: Snapshot, table: str) -> list[str]:
    """SQL for the rows of each piece, which is a run of row groups of one file or of several."""
    pieces: list[dict[str, range]] = [{}]
    count = size = 0
    for name in now.files[table]:
        path = f"{table}/{name}"
        pattern, start = now.copies.get(path) or now.folder.pattern(path), 0
        groups = now.db.execute(f"""
            select any_value(row_group_num_rows), sum(total_uncompressed_size)
            from parquet_metadata({literal(pattern)})
            group by row_group_id order by row_group_id""")
        for group_rows, group_bytes in groups.fetchall():
            if count and (count + group_rows > _PIECE_ROWS or size + group_bytes > _PIECE_BYTES):
                pieces.append({})
                count = size = 0
            first = pieces[-1][pattern].start if pattern in pieces[-1] else start
            start, count, size = start + group_rows, count + group_rows, size + group_bytes
            pieces[-1][pattern] = range(first, start)
    return [
        " union all ".join(
            f"""select *, {index << ROW_BITS} + file_row_number as {POSITION}
            from {parts.scan([pattern])}
            where file_row_number >= {span.start} and file_row_number < {span.stop}"""
            for index, (pattern, span) in enumerate(piece.items())
        )
        for piece in pieces
    ]


@dataclass(kw_only=True)
class _Piece(Snapshot):
    """A snapshot in which a selection sees only some rows. Its SQL conditions still see all."""

    whole: Snapshot
    table: str
    source: str

    @classmethod
    def of(cls, whole: Snapshot, table: str, source: str) -> "_Piece":
        return cls(**vars(whole), whole=whole, table=table, source=f"({source})")

    def stored(self, table: str) -> str:
        if table == self.table:
            return self.source
        ours = f"row_id in (select id from {self.source})"
        return f"(select * from {self.whole.stored(table)} where {ours})"

    def with_positions(self, table: str) -> str:
        return self.source

    def replaced(self) -> str | None:
        return self.whole.replaced()

    def create_views(self, sql: str) -> None:
        self.whole.create_views(sql)
