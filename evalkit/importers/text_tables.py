"""CSV, TSV and workbooks as tables in DuckDB, with every cell as typed."""

import contextlib
import csv
import dataclasses
import gzip
import io
import itertools
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, time
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import iterparse

import pyarrow as pa

from evalkit.core.errors import InputError, suggest
from evalkit.core.internals import sheet_xml
from evalkit.importers.cells import SourceTable, SqlValue, named_cells
from evalkit.importers.context import (
    MAX_ROW_BYTES,
    PIECE_BYTES,
    ImportContext,
    ImportOptions,
    Problems,
    files_sql,
    row_place,
    scan,
)
from evalkit.importers.files import (
    check_unpacked_size,
    is_gzip,
    open_text,
    reading,
    suffix,
)
from evalkit.importers.names import is_usual_name
from evalkit.store.schema import TEXT
from evalkit.store.sql import literal

Line = tuple[int, list[str]]
HEAD_ROWS = 50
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
    return sum(map(bool, map(str.strip, row)))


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
    rows = [(line, list(map(str.strip, row))) for line, row in below_header if filled(row)]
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


def header_cells(file: str, header: Sequence[str]) -> dict[str, SqlValue]:
    """The columns under a header. One without a name is called by its number."""
    names = [name.strip() or f"column {number}" for number, name in enumerate(header, 1)]
    return named_cells(file, names, [TEXT] * len(names))


def load_grid(
    ctx: ImportContext, file: str, format: str, lines: Iterator[Line], *, padded: bool
) -> SourceTable:
    """Copy rows to a scratch file, each with its place.

    Args:
        padded: Whether a short row ends in empty cells, as in a workbook, or was cut off.
    """
    head = list(itertools.islice(lines, HEAD_ROWS))
    at = find_header(file, head)
    if any(filled(row) for _, row in head[:at]):
        ctx.problems.note(f"The header is on line {head[at][0]}; what is above it was left out.")
    columns = header_cells(file, head[at][1])
    units = lines_of_units(head[at + 1 :])
    for line in units:
        ctx.problems.report(
            file,
            f"line {line}",
            "it is a row of units, which would be counted as data. Delete it. The header can "
            "give a unit, as in 'Latency (s)'.",
        )
    below = itertools.chain((each for each in head[at + 1 :] if each[0] not in units), lines)
    rows = _whole_rows(ctx, file, below, len(columns), padded)
    names = [*(cell.sql for cell in columns.values()), "__place"]
    schema = pa.schema([(name, pa.string()) for name in names])
    batches = (pa.record_batch(list(zip(*x, strict=True)), schema) for x in _in_lists(rows))
    path = ctx.save_in_pieces(batches, schema)
    values = ", ".join(f"nullif({name}, '') AS {name}" for name in names)
    sql = f"SELECT {values}, {literal(file)} AS __file FROM {scan([path])}"
    return SourceTable(file, format, sql, columns, placed=True, in_pieces=True)


def _in_lists(rows: Iterable[list[str]]) -> Iterator[list[list[str]]]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        if (size := size + sum(map(len, row))) > PIECE_BYTES:
            yield batch
            batch, size = [], 0
    yield from [batch] * bool(batch)


def _whole_rows(
    ctx: ImportContext, file: str, lines: Iterable[Line], width: int, padded: bool
) -> Iterator[list[str]]:
    with_values = ((line, row) for line, row in lines if "".join(row).strip())
    for number, (line, row) in enumerate(with_values, 1):
        place = row_place(number, line)
        if (len(row) < width and not padded) or filled(row[width:]):
            mend = "A value that holds the delimiter needs quotes."
            ctx.problems.report(
                file,
                place,
                f"it has {len(row)} field{'s' * (len(row) > 1)} where the header has {width}. "
                + (mend if len(row) > width else "The file may be truncated."),
            )
        else:
            yield [*row[:width], *[""] * (width - len(row)), place]


# CSV and TSV

_HEAD_CHARACTERS = 1 << 18
_PROBE_EVERY_BYTES, _PROBE_BYTES = 8 << 20, 2 << 20


class CsvLayout(NamedTuple):
    """How a text table is written. DuckDB can read one that is tidy."""

    delimiter: str
    header: tuple[str, ...]
    spaced: bool
    is_tidy: bool


def csv_layout(path: Path, options: ImportOptions) -> CsvLayout:
    """What the start of a text table shows."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    with open_text(path, options.encoding) as text:
        start = text.read(_HEAD_CHARACTERS)
    if "\0" in start[:2]:
        raise InputError(f"{path} is not UTF-8 text. If it is UTF-16, pass encoding='utf-16-le'.")
    usual = "\t,;|" if suffix(path) in (".tsv", ".tab") else ",;\t|"
    marks = options.delimiter or [mark for mark in usual if mark in start] or usual[0]
    heads = {mark: _head(start, mark) for mark in marks}
    delimiter = max(heads, key=lambda mark: _regularity(heads[mark]))
    if not (options.delimiter or _regularity(heads[delimiter])[0]):
        delimiter = usual[0]
    head = heads.get(delimiter) or _head(start, delimiter)
    at = find_header(str(path), head)
    line, header = head[at]
    spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    untidy = spaced or line > 1 or lines_of_units(head[at + 1 :]) or options.encoding
    return CsvLayout(delimiter, tuple(header), spaced, not (untidy or _has_a_huge_line(path)))


def read_delimited(ctx: ImportContext, paths: Sequence[Path], *, placed: bool) -> SourceTable:
    """A text table: through DuckDB if it is tidy, and line by line if places are asked for."""
    path, file = paths[0], str(paths[0])
    delimiter, header, spaced, is_tidy = csv_layout(path, ctx.options)
    format = "TSV" if delimiter == "\t" else "CSV"
    if placed or not is_tidy:
        with open_text(path, ctx.options.encoding) as text:
            lines = _csv_lines(file, text, delimiter, spaced, ctx.problems)
            table = load_grid(ctx, file, format, lines, padded=False)
    else:
        columns, (files, origin) = header_cells(file, header), files_sql(paths)
        types = ", ".join(f"{cell.sql}: 'VARCHAR'" for cell in columns.values())
        rows = f"""read_csv({files}, columns = {{{types}}}, delim = {literal(delimiter)},
            header = true, auto_detect = false, quote = '"', escape = '"', comment = '',
            hive_partitioning = false, compression = '{"gzip" if is_gzip(path) else "none"}')"""
        joined = f"concat({', '.join(cell.sql for cell in columns.values())})"
        # Trimming is slow, and most rows start with a plain character.
        any_value = f"if(__0 BETWEEN '!' AND '~', true, trim({joined}) <> '')"
        sql = f"SELECT *{origin} FROM {rows} WHERE {any_value}"
        table = SourceTable(file, format, sql, columns, files=len(paths))
    return dataclasses.replace(table, semicolons=delimiter == ";")


def _has_a_huge_line(path: Path) -> bool:
    """Whether a line has many megabytes. At a file's end, DuckDB drops one of 32 MB in silence."""
    with reading(path), (gzip.open if is_gzip(path) else open)(path, "rb") as file:
        for offset in itertools.count(_PROBE_EVERY_BYTES, _PROBE_EVERY_BYTES):
            file.seek(offset)
            probe = file.read(_PROBE_BYTES)
            if len(probe) < _PROBE_BYTES or not (b"\n" in probe or b"\r" in probe):
                break
    return len(probe) == _PROBE_BYTES


def _head(start: str, delimiter: str) -> list[Line]:
    rows = csv.reader(io.StringIO(start, newline=""), delimiter=delimiter)
    head: list[Line] = []
    with contextlib.suppress(csv.Error):
        head.extend(enumerate(itertools.islice(rows, HEAD_ROWS), 1))
    return head


def _regularity(head: list[Line]) -> tuple[int, int]:
    """How many rows a delimiter splits into one number of fields, and that number."""
    widths = Counter(len(row) for _, row in head if len(row) > 1)
    return max(((rows, width) for width, rows in widths.items()), default=(0, 0))


def _csv_lines(
    file: str, text: Iterable[str], delimiter: str, spaced: bool, problems: Problems
) -> Iterator[Line]:
    rows = csv.reader(text, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    while True:
        line = rows.line_num + 1
        try:
            yield line, next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            span = f"line {line}" if line == rows.line_num else f"lines {line} to {rows.line_num}"
            problems.report(
                file,
                span,
                f"it is not valid CSV ({error}). A quote is unmatched, the file is truncated, or a "
                f"value is over {MAX_ROW_BYTES >> 20} MiB.",
            )


# Excel workbooks. Cells become text, so that a sheet gives what its CSV would


def read_excel(ctx: ImportContext, path: Path) -> SourceTable:
    """The sheet that was asked for, or the only one that holds a table."""
    import openpyxl

    # SyntaxError is the base of the XML parsers' errors.
    with reading(path, KeyError, ValueError, SyntaxError), path.open("rb") as file:
        check_unpacked_size(path, sum(entry.file_size for entry in zipfile.ZipFile(file).filelist))
        with warnings.catch_warnings(action="ignore"):  # About styles and other ornaments.
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheets = {sheet.title: sheet for sheet in book.worksheets}
            name = ctx.options.sheet or _only_table(path, sheets)
            if name not in sheets:
                raise InputError(f"{path} has no sheet {name!r}. {suggest(str(name), sheets)}")
            if len(sheets) > 1:
                ctx.problems.note(f"Of the sheets of {path.name}, {name!r} was read.")
            lines = _shown_lines(ctx, str(path), sheets[name])
            return load_grid(ctx, str(path), "Excel", lines, padded=True)


def _only_table(path: Path, sheets: dict[str, Any]) -> str:
    wide_rows = {
        name: sum(filled(row) > 1 for _, row in itertools.islice(_sheet_lines(sheet), HEAD_ROWS))
        for name, sheet in sheets.items()
    }
    tables = [name for name, rows in wide_rows.items() if rows > 1]
    if len(tables) > 1:
        raise InputError(
            f"{path} has tables on the sheets {', '.join(map(repr, tables))}. "
            f"Choose one, as in sheet={tables[0]!r}."
        )
    return next(iter(tables or sheets))


def _shown_lines(ctx: ImportContext, file: str, sheet: Any) -> Iterator[Line]:
    """A sheet's rows, each with the values of the merged cells that reach down into it."""
    merges, uncomputed = _merges_and_uncomputed(sheet)
    reaching: dict[int, tuple[int, str]] = {}
    for number, row in _sheet_lines(sheet):
        if filled(row):
            for column, (last_row, text) in reaching.items():
                if number <= last_row:
                    row.extend([""] * (column + 1 - len(row)))
                    row[column] = text
        for column, last_row in merges.get(number, {}).items():
            reaching[column] = last_row, row[column] if column < len(row) else ""
        if number in uncomputed:
            ctx.problems.report(
                file,
                f"cell {uncomputed[number]}",
                "it is a formula with no stored value. Open the workbook in a spreadsheet "
                "program and save it, which computes the values.",
            )
        else:
            yield number, row


def _merges_and_uncomputed(sheet: Any) -> tuple[dict[int, dict[int, int]], dict[int, str]]:
    """What openpyxl does not tell when it streams a sheet.

    Returns:
        By row, the last row of each column's merged cell, and a formula that has no value.
    """
    from openpyxl.utils import coordinate_to_tuple, range_boundaries

    merges: dict[int, dict[int, int]] = {}
    uncomputed: dict[int, str] = {}
    with sheet_xml(sheet) as source:
        for _, element in iterparse(source):
            tag = element.tag.rpartition("}")[2]
            if tag == "mergeCell":
                column, row, _, last_row = range_boundaries(element.attrib["ref"])
                if column and row and last_row:
                    merges.setdefault(row, {})[column - 1] = last_row
            elif tag == "c" and element.find("{*}f") is not None:
                # A formula that gave empty text has the type "str".
                is_computed = element.findtext("{*}v") or element.get("t") == "str"
                if not is_computed and (name := element.get("r")):
                    uncomputed.setdefault(coordinate_to_tuple(name)[0], name)
            elif tag == "row":
                element.clear()
    return merges, uncomputed


def _sheet_lines(sheet: Any) -> Iterator[Line]:
    sheet.reset_dimensions()  # Some writers state a wrong size, and rows beyond it would be lost.
    for number, row in enumerate(sheet.iter_rows(values_only=True), 1):
        yield number, [_cell_text(value) for value in row]


def _cell_text(value: object) -> str:
    from openpyxl.utils.escape import unescape

    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, datetime) and value.time() == time.min:  # Excel has no type for dates.
        return value.date().isoformat()
    return unescape(value) if isinstance(value, str) else str(value)
