"""Rows of text cells, as text tables and workbooks both have them."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from evalkit.core.errors import InputError
from evalkit.importers.names import is_usual_name
from evalkit.importers.problems import row_place
from evalkit.importers.tables.table import Cell, Table, Work, cells, scan
from evalkit.store.schema import TEXT
from evalkit.store.sql import literal

Line = tuple[int, list[str]]
HEAD_ROWS = 50
_BATCH_ROWS = 10_000


def filled(row: Sequence[str]) -> int:
    """How many of a row's cells hold something."""
    return sum(bool(cell.strip()) for cell in row)


def find_header(file: str, head: Sequence[Line]) -> int:
    """The index of the header among the first rows. Titles and comments above it are sparser."""
    rows = {
        index: row
        for index, (_, row) in enumerate(head)
        if filled(row) and not re.match(r"#\s*\S|sep=", row[0])
    }
    if not rows:
        raise InputError(f"{file} is empty: it has no header and no rows.")
    most = max(map(filled, rows.values()))
    # pandas leaves the first cell of the header empty, above its index.
    full = next(
        index
        for index, row in rows.items()
        if filled(row) > most / 2 or (not row[0] and filled(row) == most - 1)
    )
    # A sparser row is still the header if only it has names that we know.
    named = (index for index in (full, *range(full)) if any(map(is_usual_name, head[index][1])))
    return next(named, full)


def header_cells(file: str, header: Sequence[str]) -> dict[str, Cell]:
    """The columns under a header. One without a name is called by its number."""
    names = [name.strip() or f"column {number}" for number, name in enumerate(header, 1)]
    return cells(file, names, [TEXT] * len(names))


def load_grid(work: Work, file: str, format: str, lines: Iterator[Line], *, padded: bool) -> Table:
    """Copy rows to a scratch file, each with its place.

    Args:
        padded: Whether a short row ends in empty cells, as in a workbook, or was cut off.
    """
    head = list(itertools.islice(lines, HEAD_ROWS))
    at = find_header(file, head)
    if any(filled(row) for _, row in head[:at]):
        work.problems.note(f"The header is on line {head[at][0]}; what is above it was left out.")
    columns = header_cells(file, head[at][1])
    rows = _whole_rows(work, file, itertools.chain(head[at + 1 :], lines), len(columns), padded)
    names = [*(cell.sql for cell in columns.values()), "__place"]
    schema = pa.schema([(name, pa.string()) for name in names])
    path = work.folder / f"{work.new_name()}.parquet"
    with pq.ParquetWriter(path, schema) as writer:
        while batch := list(itertools.islice(rows, _BATCH_ROWS)):
            writer.write_table(pa.table(list(zip(*batch, strict=True)), schema=schema))
    values = ", ".join(f"nullif({name}, '') AS {name}" for name in names)
    sql = f"SELECT {values}, {literal(file)} AS __file FROM {scan([path])}"
    return Table(file, format, sql, columns, placed=True)


def _whole_rows(
    work: Work, file: str, lines: Iterable[Line], width: int, padded: bool
) -> Iterator[list[str]]:
    with_values = ((line, row) for line, row in lines if "".join(row).strip())
    for number, (line, row) in enumerate(with_values, 1):
        place = row_place(file, number, line)
        if (len(row) < width and not padded) or filled(row[width:]):
            mend = "A value that holds the delimiter needs quotes."
            work.problems.report(
                place,
                f"it has {len(row)} field{'s' * (len(row) > 1)} where the header has {width}. "
                + (mend if len(row) > width else "The file may be truncated."),
            )
        else:
            yield [*row[:width], *[""] * (width - len(row)), place.within]
