"""Rows of text cells, as text tables and workbooks both have them."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from evalkit.core.errors import InputError
from evalkit.importers.names import is_usual_name
from evalkit.importers.problems import Place, row_place
from evalkit.importers.tables.table import Cell, Table, Work, cells, scan
from evalkit.store.schema import TEXT
from evalkit.store.sql import literal

Line = tuple[int, list[str]]
HEAD_ROWS = 50
_BATCH_ROWS = 10_000
_MOST_LINES_OF_UNITS = 2  # Some files have one for units and one for types.
_UNIT_WORD = (
    r"[mµμun]s|m?secs?|(milli|micro|nano)?seconds?|millis|min(ute)?s?|hours?|[kmg]b|bytes|percent"
    r"|usd|eur|gbp|dollars?|cents|tok(en)?s?|chars|characters|words|count|points|pts|units?|utc"
    r"|(free )?text|str(ing)?|int(eger)?|float|double|number|numeric|bool(ean)?|json|date(time)?"
    r"|timestamp|iso[ -]?8601|yes/no|y/n|true/false|pass/fail|(yyyy|dd|mm|hh)[-/.:ymdhst ]+"
    r"|[$€£¥%#]|-+|[–—]"
)
_UNIT = re.compile(rf"(in )?({_UNIT_WORD})((/| per )\w+( \w+)?)?", re.IGNORECASE)
# "(ms)", "[1-5]" or "(in seconds)", but neither "(A)" nor a JSON list.
_IN_BRACKETS = re.compile(r"[(\[]([a-z][a-z /-]{1,28}|s|\d+ ?(-|–|\.\.|to) ?\d+)[)\]]")
_NUMBER = re.compile(r"[-+$€£]?[\d.,]*\d(e[-+]?\d+)?%?", re.IGNORECASE)
_NO_VALUE = ("", "na", "n/a", "#n/a", "nan", "null", "none")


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


def lines_of_units(below_header: Sequence[Line]) -> list[int]:
    """The lines right under the header that give the columns' units or types, such as `ms`."""
    rows = [(line, [cell.strip() for cell in row]) for line, row in below_header if filled(row)]
    for count in range(min(_MOST_LINES_OF_UNITS, len(rows)), 0, -1):
        data = [row for _, row in rows[count:]]
        # Where the rows below look the same, units are what the file is about.
        if all(_gives_units(row, data) for _, row in rows[:count]) and not (
            data and _gives_units(data[0], data[1:])
        ):
            return [line for line, _ in rows[:count]]
    return []


def _gives_units(row: Sequence[str], data: Sequence[Sequence[str]]) -> bool:
    """Whether each cell is empty, a usual unit, or a short word above a column of numbers."""
    has_unit = has_word = has_gap = False
    for index, cell in enumerate(row):
        below = [each[index] for each in data if each[index:] and each[index]]
        is_numeric = bool(below) and all(map(_NUMBER.fullmatch, below))
        if _UNIT.fullmatch(cell.strip("()[] ")) or _IN_BRACKETS.fullmatch(cell):
            has_unit = True
        elif cell.lower() in _NO_VALUE:
            has_gap |= bool(below) and not is_numeric
        elif is_numeric and len(cell) <= 12 and not _NUMBER.fullmatch(cell):
            has_word = True
        else:
            return False
    return has_unit or (has_word and has_gap)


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
    units = lines_of_units(head[at + 1 :])
    for line in units:
        work.problems.report(
            Place(file, f"line {line}"),
            "it is a row of units, which would be counted as data. Delete it. The header can "
            "give a unit, as in 'Latency (s)'.",
        )
    below = itertools.chain((each for each in head[at + 1 :] if each[0] not in units), lines)
    rows = _whole_rows(work, file, below, len(columns), padded)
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
