"""Readers that present a file or a DataFrame as a table in DuckDB, with every value as typed."""

import contextlib
import csv
import dataclasses
import gzip
import io
import itertools
import json
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime, time
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from xml.etree.ElementTree import iterparse

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pydantic_core

from evalkit.core.errors import InputError, suggest
from evalkit.core.interrupts import raise_if_interrupted
from evalkit.core.metric import Definition
from evalkit.core.values import Row, clean_text, is_missing, plain, to_json
from evalkit.importers.cells import SourceTable, SqlValue, named_cells, read_by_duckdb, unpadded
from evalkit.importers.context import (
    MAX_COLUMNS,
    MAX_ROW_BYTES,
    PIECE_BYTES,
    TOO_DEEP,
    FileRecord,
    ImportContext,
    ImportOptions,
    Problems,
    UnknownColumnError,
    in_small_pieces,
    path_sql,
    row_place,
    scan,
    scratch_writer,
)
from evalkit.importers.convert import stray_row_checks
from evalkit.importers.files import (
    check_unpacked_size,
    first_object,
    is_gzip,
    json_records,
    kind_of,
    layout,
    open_text,
    reading,
    suffix,
)
from evalkit.importers.frames import with_named_index
from evalkit.importers.mapping import ColumnMapping
from evalkit.importers.names import is_usual_name
from evalkit.store.schema import JSON, TEXT, TIME
from evalkit.store.sql import identifier, literal

_Used = TypeVar("_Used")
Source = Path | pd.DataFrame


class Reading(Enum):
    """The ways to read a file, from the quickest to the one that copes with most."""

    QUICK = auto()
    ALL_KEYS = auto()  # The keys of JSON objects are taken from every row, not from the first.
    PLACED = auto()  # Python reads it, and each row says where it is.


def use_table(
    ctx: ImportContext,
    read: Callable[[Reading], SourceTable],
    use: Callable[[SourceTable], _Used],
) -> _Used:
    """Read a source in the quickest way that works for what is to be done with it.

    Where a query fails, the next way either copes, or names the bad row.
    """
    table = None
    for way in (Reading.QUICK, Reading.ALL_KEYS):
        try:
            table = read(way)
            if table.placed:
                break
            return _within_memory(ctx, table, use)
        except (duckdb.Error, UnknownColumnError) as error:
            raise_if_interrupted()
            if not (table and table.sampled):
                if isinstance(error, UnknownColumnError):
                    raise
                break
    if table and table.placed:
        return use_placed_table(ctx, table, use)
    table = dataclasses.replace(read(Reading.PLACED), reports=True)
    return _within_memory(ctx, table, use)


def use_placed_table(
    ctx: ImportContext, table: SourceTable, use: Callable[[SourceTable], _Used]
) -> _Used:
    """Use rows that say where they are. Looking for bad ones takes a pass, so it comes second."""
    try:
        return _within_memory(ctx, table, use)
    except duckdb.Error:
        raise_if_interrupted()
        return _within_memory(ctx, dataclasses.replace(table, reports=True), use)


def _within_memory(
    ctx: ImportContext, table: SourceTable, use: Callable[[SourceTable], _Used]
) -> _Used:
    """Use a table. If its rows prove too long, cut it in pieces, and then lift the limit."""
    with contextlib.suppress(duckdb.OutOfMemoryException), ctx.one_thread(table.in_pieces):
        return use(table)
    with ctx.one_thread():
        with contextlib.suppress(duckdb.OutOfMemoryException):
            if not table.in_pieces:
                types, rows = ctx.types(table.sql), ctx.db.sql(table.sql).to_arrow_reader(128)
                casts = ", ".join(f"{name}::{kind} AS {name}" for name, kind in types.items())
                path = ctx.save_in_pieces(rows, rows.schema)
                table = dataclasses.replace(table, sql=f"SELECT {casts} FROM {scan([path])}")
                return use(table)
        ctx.db.execute("RESET memory_limit")
        return use(table)


def name_of(source: Source) -> str:
    """What messages call it."""
    return "the DataFrame" if isinstance(source, pd.DataFrame) else str(source)


@dataclasses.dataclass(frozen=True)
class Outline:
    """What the start of a source shows.

    Attributes:
        names: Its columns, as far as they are seen.
        first: Its first JSON object, if it has any.
        dialect: How it is written, if DuckDB can read it together with others of the same outline.
    """

    names: tuple[str, ...] = ()
    first: Row = dataclasses.field(default_factory=dict, compare=False)
    dialect: object = None


def outline(source: Source, options: ImportOptions) -> Outline:
    """A quick look at a source."""
    if isinstance(source, pd.DataFrame):
        return Outline(tuple(map(str, source.columns)))
    match kind_of(source, options.encoding):
        case "text":
            dialect = _dialect(source, options)
            names = tuple(name.strip() for name in dialect.header)
            return Outline(names, dialect=(dialect, is_gzip(source)) if dialect.is_tidy else None)
        case "json":
            first, shape = first_object(source, options.encoding), layout(source, options.encoding)
            rows = first[key][0] if (key := _rows_key(first)) else first
            is_tidy = first and not (key or options.encoding or shape == "documents")
            return Outline(tuple(rows), first, (shape, is_gzip(source)) if is_tidy else None)
        case "parquet" if not is_gzip(source):
            with reading(source, pa.ArrowException):
                return Outline(tuple(pq.read_schema(source).names))
    return Outline()


def read_table(ctx: ImportContext, sources: Sequence[Source], reading: Reading) -> SourceTable:
    """The rows of a file or a DataFrame, or of files that share an outline with a dialect."""
    path, placed = sources[0], reading is Reading.PLACED
    if isinstance(path, pd.DataFrame):
        return read_frame(ctx, path, placed=placed)
    paths = [source for source in sources if isinstance(source, Path)]
    match kind := kind_of(path, ctx.options.encoding):
        case "text":
            return read_delimited(ctx, paths, placed=placed)
        case "json":
            return read_objects(ctx, paths, reading)
        case "parquet" if not is_gzip(path):
            return read_parquet(ctx, path, placed=placed)
        case "excel" if not is_gzip(path):
            return read_excel(ctx, path)
    cause = f"is {kind}, not" if kind not in ("parquet", "excel") else "cannot be read as"
    raise InputError(f"{path} {cause} a table. Use CSV, JSON, Parquet or .xlsx.")


def records_in(ctx: ImportContext, source: Source) -> Iterator[FileRecord]:
    """A JSON file's objects, or another table's rows as dicts. CSV holds only text."""
    if isinstance(source, Path) and kind_of(source, ctx.options.encoding) == "json":
        yield from json_records(source, ctx.options.encoding, ctx.problems)
        return
    table = read_table(ctx, [source], Reading.PLACED)
    cells = ", ".join(unpadded(cell).json for cell in table.columns.values())
    checks = stray_row_checks(ColumnMapping(table, "results"))
    stray = "".join(f"WHEN {check.failed} THEN {check.message} " for check in checks)
    found = f"SELECT __place, CASE {stray}WHEN false THEN '' END, {cells} FROM ({table.sql})"
    for place, problem, *texts in ctx.db.execute(found).fetchall():
        values = (text and json.loads(text) for text in texts)
        if problem:
            ctx.problems.report(table.name, place, problem)
        else:
            yield FileRecord(dict(zip(table.columns, values, strict=True)), table.name, place)


def _files_sql(paths: Sequence[Path]) -> tuple[str, str]:
    """SQL for a list of files, and for the column that tells them apart if there are several."""
    listed = ", ".join(map(path_sql, paths))
    return f"[{listed}]", ", file_index AS __origin" * (len(paths) > 1)


# Rows of text cells, as text tables and workbooks both have them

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


class _Dialect(NamedTuple):
    delimiter: str
    header: tuple[str, ...]
    spaced: bool
    is_tidy: bool


def _dialect(path: Path, options: ImportOptions) -> _Dialect:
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
    return _Dialect(delimiter, tuple(header), spaced, not (untidy or _has_a_huge_line(path)))


def read_delimited(ctx: ImportContext, paths: Sequence[Path], *, placed: bool) -> SourceTable:
    """A text table: through DuckDB if it is tidy, and line by line if places are asked for."""
    path, file = paths[0], str(paths[0])
    delimiter, header, spaced, is_tidy = _dialect(path, ctx.options)
    format = "TSV" if delimiter == "\t" else "CSV"
    if placed or not is_tidy:
        with open_text(path, ctx.options.encoding) as text:
            lines = _csv_lines(file, text, delimiter, spaced, ctx.problems)
            table = load_grid(ctx, file, format, lines, padded=False)
    else:
        columns, (files, origin) = header_cells(file, header), _files_sql(paths)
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
    with sheet._get_source() as source:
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


# JSON objects as rows. Every cell stays JSON, so that "1" and 1 are told apart

_SAMPLE_ROWS = 4096


class ObjectTable:
    """A scratch file that gathers objects into a table."""

    def __init__(self, ctx: ImportContext) -> None:
        self._problems = ctx.problems
        self._path = ctx.folder / f"{ctx.new_name()}.parquet"
        self._writer = scratch_writer(self._path, pa.schema({"line": pa.binary()}))
        self._keys: dict[str, str] = {}
        self._not_times: set[str] = set()
        self._lines: list[bytes] = []
        self._size = 0

    def add(self, values: Row, file: str, place: str) -> None:
        """Add one row, unless it is empty."""
        row = {"__file": file, "__place": place}
        for key, value in values.items():
            if type(value) is datetime:
                value = str(value)
            else:
                self._not_times.add(key)
            row[self._keys.get(key) or self._keys.setdefault(key, f"__{len(self._keys)}")] = value
        if all(value is None for value in values.values()):
            return None
        try:
            line = _json_line(row)
        except RecursionError:
            return self._problems.report(file, place, TOO_DEEP)
        if len(line) > 3 * MAX_ROW_BYTES:  # A log holds its request's text twice.
            return self._problems.report(file, place, f"it is over {MAX_ROW_BYTES >> 20} MiB.")
        self._lines.append(line)
        self._size += len(line)
        if self._size > PIECE_BYTES:
            self._flush()
        return None

    def table(self, name: str, format: str) -> SourceTable:
        """The rows that were added."""
        self._flush()
        self._writer.close()
        pa.default_memory_pool().release_unused()  # What one huge row took would stay reserved.
        kinds = [JSON if key in self._not_times else TIME for key in self._keys]
        cells = named_cells(name, [clean_text(key) for key in self._keys], kinds)
        columns = {key: read_by_duckdb(cell) for key, cell in cells.items()}
        shape = {"__file": TEXT, "__place": TEXT} | {c.sql: c.type for c in columns.values()}
        row = f"json_transform(decode(line), {literal(to_json(shape))})"
        sql = f"SELECT row.* FROM (SELECT {row} AS row FROM {scan([self._path])})"
        return SourceTable(
            name, format, sql, columns, placed=True, in_pieces=True, has_empty_rows=False
        )

    def _flush(self) -> None:
        self._writer.write_table(pa.table({"line": pa.array(self._lines, pa.binary())}))
        self._lines, self._size = [], 0


def _json_line(row: Row) -> bytes:
    try:  # On long texts this takes a fifth of the standard library's time.
        return pydantic_core.to_json(row, fallback=plain)
    except ValueError:  # Half of a surrogate pair, or very deep nesting.
        return clean_text(json.dumps(row, ensure_ascii=False, default=plain)).encode()


def read_objects(ctx: ImportContext, paths: Sequence[Path], reading: Reading) -> SourceTable:
    """A JSON file: through DuckDB if it is tidy, and object by object if places are asked for."""
    path, (files, origin) = paths[0], _files_sql(paths)
    shape = layout(path, ctx.options.encoding)
    format = "JSON Lines" if shape == "lines" else "JSON"
    if reading is Reading.PLACED or not outline(path, ctx.options).dialect:
        objects = ObjectTable(ctx)
        for record in json_records(path, ctx.options.encoding, ctx.problems):
            for row in unwrapped(record):
                objects.add(*row)
        return objects.table(str(path), format)
    file = f"""{files}, hive_partitioning = false,
        format = {literal("array" if shape == "array" else "newline_delimited")},
        compression = '{"gzip" if is_gzip(path) else "uncompressed"}'"""
    # DuckDB fails on meeting a key that its sample lacks, provided that the query reads every
    # column, as `convert` does. With types it is quicker, but drops such keys or rounds fractions.
    rows = f"""read_json({file}, records = true, maximum_depth = 1, sample_size = {_SAMPLE_ROWS},
        geojson = false, field_appearance_threshold = 0, map_inference_threshold = {MAX_COLUMNS})"""
    names = list(ctx.types(f"FROM {rows}"))
    sampled = reading is Reading.QUICK and not _may_be_renamed(names)
    if not sampled:
        names = _all_keys(ctx, file)
        types = ", ".join(f"{identifier(name)}: 'JSON'" for name in names)
        rows = f"read_json({file}, records = true, columns = {{{types}}})"
    columns = named_cells(str(path), names, [JSON] * len(names))
    values = (f"{identifier(name)}::{cell.type} AS {cell.sql}" for name, cell in columns.items())
    sql = f"SELECT {', '.join(values)}{origin} FROM {rows}"
    return SourceTable(str(path), format, sql, columns, sampled=sampled, files=len(paths))


def _may_be_renamed(names: list[str]) -> bool:
    """Whether a name may be DuckDB's own: beside `model`, it calls the key `Model` `Model_1`."""
    lowered = {name.lower() for name in names}
    return any(name.endswith("_1") and name.removesuffix("_1") in lowered for name in lowered)


def _all_keys(ctx: ImportContext, file: str) -> list[str]:
    orders = f"SELECT DISTINCT json_keys(json) AS keys FROM read_json_objects({file})"
    keys = f"SELECT unnest(keys) AS key, generate_subscripts(keys, 1) AS place FROM ({orders})"
    [found] = ctx.row(f"""SELECT list(key ORDER BY place, key)
        FROM (SELECT key, min(place) AS place FROM ({keys}) GROUP BY key)""")
    return list(found)


_ROW_KEYS = ("data", "rows", "records", "items", "results", "logs", "cases", "examples", "outputs")


def _rows_key(value: dict[str, Any]) -> str | None:
    """The key of the rows in a document that only wraps them, such as {"data": [...]}."""
    keys = [
        key
        for key in _ROW_KEYS
        if isinstance(rows := value.get(key), list)
        and rows
        and all(isinstance(row, dict) for row in rows)
    ]
    return keys[0] if len(keys) == 1 and "input" not in value else None


def unwrapped(record: FileRecord) -> Iterator[FileRecord]:
    """The rows of a document that wraps them or lists them under `columns`, else the record."""
    match record:
        case FileRecord({"columns": list(names), "data": [list(), *_] as rows}, file, ""):
            for row in record.parts(rows, "row"):
                if not isinstance(row.value, list) or len(row.value) != len(names):
                    raise InputError(f"{file}, {row.place}: it has not one value for each column.")
                yield row._replace(value=dict(zip(map(str, names), row.value, strict=True)))
            return
    key = None if record.place else _rows_key(record.value)
    if key is None:
        yield record
        return
    for number, row in enumerate(record.value[key], 1):
        yield record.part(row, f"row {number} of {key!r}")


# Parquet files and DataFrames, whose columns come with types

DEFINITIONS = "evalkit_metrics"  # The entry of `attrs` in which a dataset's frame has them.
_MICROSECONDS = {"s": 1_000_000, "ms": 1000, "us": 1, "ns": 1e-3}
_AS_OBJECTS = (pd.CategoricalDtype, pd.PeriodDtype, pd.IntervalDtype, pd.SparseDtype)


def read_parquet(ctx: ImportContext, path: Path, *, placed: bool) -> SourceTable:
    """A Parquet file."""
    with reading(path, duckdb.Error, pa.ArrowException), path.open("rb") as handle:
        file = pq.ParquetFile(handle, buffer_size=PIECE_BYTES, pre_buffer=False)
        schema, groups = file.schema_arrow, map(file.metadata.row_group, range(file.num_row_groups))
        is_long = any(_are_long(each.num_rows, each.total_byte_size) for each in groups)
        batches = file.iter_batches(32, use_threads=False)
        rows = scan([ctx.save_in_pieces(batches, schema) if is_long else path])
        # Parquet has no type for a timedelta: only Arrow's note says what its numbers count.
        spans = ", ".join(
            f"to_microseconds(({name} * {_MICROSECONDS[field.type.unit]})::BIGINT) AS {name}"
            for field in schema
            if pa.types.is_duration(field.type) and (name := identifier(field.name))
        )
        rows = f"(SELECT * REPLACE ({spans}) FROM {rows})" if spans else rows
        types = ctx.types(f"FROM {rows}")
    table = _typed_table(str(path), "Parquet", rows, list(types), types, placed)
    return dataclasses.replace(table, in_pieces=is_long)


def _are_long(rows: int, size: int) -> bool:
    """Whether as many of some rows as DuckDB takes at once are too much."""
    return size * 2048 > 16 * PIECE_BYTES * max(rows, 2048)


def read_frame(ctx: ImportContext, frame: pd.DataFrame, *, placed: bool) -> SourceTable:
    """A DataFrame, with any named index."""
    definitions = {name: Definition(**x) for name, x in frame.attrs.get(DEFINITIONS, {}).items()}
    frame = with_named_index(frame)
    arrays = {f"c{n}": _array(frame.iloc[:, n]) for n in range(frame.shape[1])}
    name = ctx.new_name()
    whole = pa.table(arrays or {"c0": []})
    if is_long := _are_long(len(whole), whole.nbytes):
        whole = pa.Table.from_batches(in_small_pieces(whole.to_batches()))
    ctx.db.register(name, whole)
    names = [str(column) for column in frame.columns]
    table = _typed_table(
        name_of(frame), "DataFrame", name, names, ctx.types(f"FROM {name}"), placed
    )
    return dataclasses.replace(table, definitions=definitions, in_pieces=is_long)


def _array(column: "pd.Series[Any]") -> pa.Array:
    if isinstance(column.dtype, _AS_OBJECTS) or column.dtype.kind == "c":
        column = column.astype(object)
    if column.dtype != object:
        return pa.array(column, from_pandas=True)
    # Arrow would give every dict all the keys of the others, and refuse mixed types.
    values = [None if is_missing(value) else value for value in column]
    if all(isinstance(value, str | None) for value in values):
        return pa.array([value and clean_text(value) for value in values], pa.string())
    return pa.array([None if value is None else to_json(value) for value in values], pa.json_())


def _typed_table(
    name: str, format: str, rows: str, names: list[str], types: dict[str, str], placed: bool
) -> SourceTable:
    kinds = [TEXT if kind == '"NULL"' else kind for kind in types.values()]
    values = [
        f"{identifier(column)}{f'::{kind}' if kind in (TEXT, JSON) else ''} AS __{n}"
        for n, (column, kind) in enumerate(zip(types, kinds, strict=True))
    ]
    if placed:
        values.append(f"{literal(name)} AS __file, 'row ' || row_number() OVER () AS __place")
    sql = f"SELECT {', '.join(values)} FROM {rows}"
    return SourceTable(name, format, sql, named_cells(name, names, kinds), placed)
