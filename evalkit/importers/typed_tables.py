"""Parquet files and DataFrames, whose columns come with types, as tables in DuckDB."""

import dataclasses
from pathlib import Path
from typing import Any

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from evalkit.core.metric import Definition
from evalkit.core.values import clean_text, is_missing, to_json
from evalkit.importers.cells import SourceTable, named_cells
from evalkit.importers.context import (
    PIECE_BYTES,
    ImportContext,
    in_small_pieces,
    scan,
)
from evalkit.importers.files import (
    reading,
)
from evalkit.importers.frames import with_named_index
from evalkit.store.schema import JSON, TEXT
from evalkit.store.sql import identifier, literal

FRAME = "the DataFrame"  # What messages call one.
DEFINITIONS = "evalkit_metrics"  # The entry of `attrs` in which a dataset's frame has them.
_MICROSECONDS = {"s": 1_000_000, "ms": 1000, "us": 1, "ns": 1e-3}
_AS_OBJECTS = (pd.CategoricalDtype, pd.PeriodDtype, pd.IntervalDtype, pd.SparseDtype)


def read_parquet(ctx: ImportContext, path: Path, *, placed: bool) -> SourceTable:
    """A Parquet file."""
    with reading(path, duckdb.Error, pa.ArrowException), path.open("rb") as handle:
        file = pq.ParquetFile(handle, buffer_size=PIECE_BYTES, pre_buffer=False)
        schema = file.schema_arrow
        groups = list(map(file.metadata.row_group, range(file.num_row_groups)))
        is_short = all(each.total_byte_size < 2000 * each.num_rows for each in groups)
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
    return dataclasses.replace(table, in_pieces=is_long, has_short_rows=is_short)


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
    if is_long := _are_long(len(whole), whole.get_total_buffer_size()):
        whole = pa.Table.from_batches(in_small_pieces(whole.to_batches()))
    ctx.db.register(name, whole)
    names = [str(column) for column in frame.columns]
    table = _typed_table(FRAME, "DataFrame", name, names, ctx.types(f"FROM {name}"), placed)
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
