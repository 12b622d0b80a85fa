"""A selection's rows in memory, as Arrow or pandas: all at once, or a piece at a time."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pyarrow as pa

from evalkit.core.errors import InputError, suggest
from evalkit.store import schema
from evalkit.store.encoding import coded_columns, decode_columns
from evalkit.store.engine import execute, relation
from evalkit.store.filters import Match
from evalkit.store.selection import IN_ORDER, Selection
from evalkit.store.snapshot import ROW_BITS, Snapshot
from evalkit.store.sql import identifier, literal
from evalkit.store.views import POSITION

# pandas' own types for these have no missing value: counts would turn into floats.
_NULLABLE = {pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}
_ALWAYS_FITS = 2000
# Peak bytes of memory for each byte of text: it is sorted and copied, and JSON becomes dicts.
_GROWTH = {schema.TEXT: 3, schema.JSON: 12}


def select_list(rows: Selection, columns: list[str] | None) -> str:
    """SQL for the chosen columns, or for all that users see."""
    known = rows.columns()
    for name in columns or ():
        if name not in known:
            raise InputError(f"There is no column {name!r}. {suggest(name, known)}")
    return ", ".join(map(identifier, columns or known))


def load(rows: Selection, columns: list[str] | None = None, *added: str) -> pa.Table:
    """Every row in order, with any columns that `added` gives as SQL, and `json_fields`."""
    select = ", ".join([select_list(rows, columns), *added])
    _refuse_too_many(rows, columns)
    rows = rows.with_columns(*(columns or rows.columns()), POSITION)
    return rows.query(f"select {select}, json_fields from rows order by {IN_ORDER}")


def _refuse_too_many(rows: Selection, columns: list[str] | None) -> None:
    most = rows.store.read(lambda now: now.most_rows(rows.stored_table))
    if most < _ALWAYS_FITS or (count := rows.count()) < _ALWAYS_FITS:
        return
    stored = rows.stored.shown
    sizes = [
        f"coalesce(strlen({name}), 0) * {_GROWTH[stored[name]]}"
        for name in columns or stored
        if stored.get(name) in _GROWTH
    ]
    # A probe of the stored rows, since one of the selection could need its joins.
    probe = f"select avg(size) from (select {' + '.join(sizes) or 0} as size from rows limit 5000)"
    text_bytes = rows.everything().query(probe)
    needed = count * (text_bytes[0][0].as_py() + 32 * len(columns or rows.columns()))
    if needed > (free := free_memory()):
        raise InputError(
            f"These {count:,} rows would need about {needed / 1e9:,.1f} GB of memory, and "
            f"{free / 1e9:,.1f} GB is free. Narrow them with where(), take a sample(n), name fewer "
            "columns as in df(['model', 'cost']), or go through batches()."
        )


def free_memory() -> int:
    """The bytes that this process could still use, within its container's limit if it has one."""
    import psutil

    free = int(psutil.virtual_memory().available)
    with suppress(OSError, ValueError):
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        return min(free, limit - int(psutil.Process().memory_info().rss))
    return free


def as_pandas(table: pa.Table) -> pd.DataFrame:
    """Arrow as pandas, with counts and flags that can be missing."""
    frame: pd.DataFrame = table.to_pandas(types_mapper=_NULLABLE.get)
    return frame


def to_frame(table: pa.Table) -> pd.DataFrame:
    """Stored rows as a DataFrame of the values that were given: a dict is a dict, 1 is 1."""
    frame = as_pandas(table.drop_columns(["json_fields"]))
    for name, values in decode_columns(table, coded_columns(table)).items():
        frame[name] = pd.Series(values, dtype=object)
    return frame


_PIECE_ROWS = 300_000
_PIECE_BYTES = 150 << 20
_FIRST_ROWS, _BATCH_BYTES = 200, 24 << 20


def in_pieces(
    rows: Selection,
    columns: list[str] | None,
    added: Sequence[str],
    size: int = 10_000,
    piece_rows: int = _PIECE_ROWS,
) -> Iterator[pa.RecordBatch]:
    """The rows, in order of time within a piece, and pieces as they were added.

    Args:
        rows: The rows.
        columns: The columns to read; by default all that users see.
        added: SQL for more columns.
        size: The most rows in a batch.
        piece_rows: The most in a piece. Files do not tell how long rows are whose text repeats.
    """
    select = ", ".join([select_list(rows, columns), *added])
    sql = f"select {select} from rows order by {IN_ORDER}"
    rows = rows.with_columns(*(columns or rows.columns()), POSITION)
    with rows.held(sql) as now:
        table = rows.stored
        for piece in [now] if table.is_derived else _pieces(now, table.name, piece_rows):
            yield from relation(now.db, *rows.compile(piece, sql)).to_arrow_reader(size)


def by_rank(
    rows: Selection, select: str, ids: Sequence[str], end: Callable[[], int]
) -> Iterator[pa.Table | pa.RecordBatch]:
    """Some rows, a few megabytes at a time and roughly in the order of their ids.

    Args:
        rows: The rows, with the columns that `select` reads.
        select: A select list.
        ids: Those of the rows to read, the most wanted first.
        end: How many of them are still wanted, which may fall as they are read.
    """
    listed, sql = rows.everything().narrow(Match("id", list(ids))), f"select {select} from rows"
    if rows.stored.is_derived:
        yield from listed.with_columns(*rows.declared).batches(sql, size=_FIRST_ROWS)
        return
    whole, table = rows.everything().with_columns(*rows.declared, POSITION), rows.stored_table
    ranks, size = {row_id: rank for rank, row_id in enumerate(ids)}, _FIRST_ROWS
    with whole.held(sql) as now:
        finding = listed.with_columns(POSITION).compile(now, f"select id, {POSITION} from rows")
        spans = _spans(now, table, _BATCH_BYTES)
        starts = [
            min((i << ROW_BITS) + span.start for i, span in one.items()) for one in spans if one
        ]
        pieces = defaultdict(list)
        found = execute(now.db, *finding).fetchall()
        for rank, position in sorted((ranks[row_id], position) for row_id, position in found):
            pieces[bisect_right(starts, position)].append((rank, position))
        for waiting in pieces.values():
            while wanted := [position for rank, position in waiting[:size] if rank < end()]:
                del waiting[:size]
                query = whole.compile(now.at_positions(table, wanted), sql)
                yield (batch := relation(now.db, *query).to_arrow_table())
                # A file does not tell how long its rows are: a text that repeats is stored once.
                size = min(_BATCH_BYTES * len(wanted) // (batch.nbytes + 1) + 1, 4 * size, 5000)


def _pieces(now: Snapshot, table: str, most_rows: int) -> list[Snapshot]:
    if len(pieces := _spans(now, table, _PIECE_BYTES, most_rows)) == 1:
        return [now]
    between = "file_row_number >= {0.start} and file_row_number < {0.stop}".format
    return [now.part(table, {i: between(span) for i, span in piece.items()}) for piece in pieces]


def _spans(
    now: Snapshot, table: str, most_bytes: int, most_rows: int = _PIECE_ROWS
) -> list[dict[int, range]]:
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
            if count and (count + group_rows > most_rows or size + group_bytes > most_bytes):
                pieces.append({})
                count = size = 0
            first = pieces[-1][index].start if index in pieces[-1] else start
            start, count, size = start + group_rows, count + group_rows, size + group_bytes
            pieces[-1][index] = range(first, start)
    return pieces
