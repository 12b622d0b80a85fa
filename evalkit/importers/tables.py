"""Choosing the reader that presents a source as a table, and a slower one if that fails."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from evalkit.core.errors import InputError
from evalkit.core.interrupts import raise_if_interrupted
from evalkit.core.values import Row
from evalkit.importers.cells import SourceTable, unpadded
from evalkit.importers.context import (
    FileRecord,
    ImportContext,
    ImportOptions,
    Reading,
    UnknownColumnError,
    scan,
)
from evalkit.importers.convert import stray_row_checks
from evalkit.importers.files import (
    first_object,
    is_gzip,
    json_records,
    kind_of,
    layout,
    reading,
)
from evalkit.importers.json_tables import is_tidy, read_objects, rows_key
from evalkit.importers.mapping import ColumnMapping
from evalkit.importers.text_tables import csv_layout, read_delimited, read_excel
from evalkit.importers.typed_tables import FRAME, read_frame, read_parquet

_Used = TypeVar("_Used")
Source = Path | pd.DataFrame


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
    return FRAME if isinstance(source, pd.DataFrame) else str(source)


@dataclasses.dataclass(frozen=True)
class Outline:
    """What the start of a source shows.

    Attributes:
        names: Its columns, as far as they are seen.
        first: Its first JSON object, if it has any.
        layout: How it is written, if DuckDB can read it together with others of the same outline.
    """

    names: tuple[str, ...] = ()
    first: Row = dataclasses.field(default_factory=dict, compare=False)
    layout: object = None


def outline(source: Source, options: ImportOptions) -> Outline:
    """A quick look at a source."""
    if isinstance(source, pd.DataFrame):
        return Outline(tuple(map(str, source.columns)))
    match kind_of(source, options.encoding):
        case "text":
            table = csv_layout(source, options)
            names = tuple(name.strip() for name in table.header)
            return Outline(names, layout=(table, is_gzip(source)) if table.is_tidy else None)
        case "json":
            first, shape = first_object(source, options.encoding), layout(source, options.encoding)
            rows = first[key][0] if (key := rows_key(first)) else first
            tidy = is_tidy(source, options.encoding, first)
            return Outline(tuple(rows), first, (shape, is_gzip(source)) if tidy else None)
        case "parquet" if not is_gzip(source):
            with reading(source, pa.ArrowException):
                return Outline(tuple(pq.read_schema(source).names))
    return Outline()


def read_table(ctx: ImportContext, sources: Sequence[Source], reading: Reading) -> SourceTable:
    """The rows of a file or a DataFrame, or of files that share an outline with a layout."""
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
