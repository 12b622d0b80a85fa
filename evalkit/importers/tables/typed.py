"""Parquet files and DataFrames, whose columns come with types."""

import dataclasses
from pathlib import Path
from typing import Any

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from evalkit.core.metric import Definition
from evalkit.core.values import clean_text, is_missing, to_json
from evalkit.importers.files import path_sql, reading
from evalkit.importers.tables.table import Table, Work, cells
from evalkit.store.schema import JSON, TEXT
from evalkit.store.sql import identifier, literal

DEFINITIONS = "evalkit_metrics"  # The entry of `attrs` in which a dataset's frame has them.
_MICROSECONDS = {"s": 1_000_000, "ms": 1000, "us": 1, "ns": 1e-3}
_AS_OBJECTS = (pd.CategoricalDtype, pd.PeriodDtype, pd.IntervalDtype, pd.SparseDtype)


def read_parquet(work: Work, path: Path, *, placed: bool) -> Table:
    """A Parquet file."""
    rows = f"read_parquet({path_sql(path)}, hive_partitioning = false)"
    with reading(path, duckdb.Error, pa.ArrowException):
        schema = pq.read_schema(path)
        # Parquet has no type for a timedelta: only Arrow's note says what its numbers count.
        spans = ", ".join(
            f"to_microseconds(({name} * {_MICROSECONDS[field.type.unit]})::BIGINT) AS {name}"
            for field in schema
            if pa.types.is_duration(field.type) and (name := identifier(field.name))
        )
        rows = f"(SELECT * REPLACE ({spans}) FROM {rows})" if spans else rows
        types = work.types(f"FROM {rows}")
    return _table(str(path), "Parquet", rows, list(types), types, placed)


def with_named_index(frame: pd.DataFrame) -> pd.DataFrame:
    """A DataFrame with its index among its columns, if that has a name."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return frame.reset_index(levels) if levels else frame


def read_frame(work: Work, frame: pd.DataFrame, *, placed: bool) -> Table:
    """A DataFrame, with any named index."""
    definitions = {name: Definition(**x) for name, x in frame.attrs.get(DEFINITIONS, {}).items()}
    frame = with_named_index(frame)
    arrays = {f"c{n}": _array(frame.iloc[:, n]) for n in range(frame.shape[1])}
    name = work.new_name()
    work.db.register(name, pa.table(arrays or {"c0": []}))
    names = [str(column) for column in frame.columns]
    table = _table("the DataFrame", "DataFrame", name, names, work.types(f"FROM {name}"), placed)
    return dataclasses.replace(table, definitions=definitions)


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


def _table(
    name: str, format: str, rows: str, names: list[str], types: dict[str, str], placed: bool
) -> Table:
    kinds = [TEXT if kind == '"NULL"' else kind for kind in types.values()]
    values = [
        f"{identifier(column)}{f'::{kind}' if kind in (TEXT, JSON) else ''} AS __{n}"
        for n, (column, kind) in enumerate(zip(types, kinds, strict=True))
    ]
    if placed:
        values.append(f"{literal(name)} AS __file, 'row ' || row_number() OVER () AS __place")
    sql = f"SELECT {', '.join(values)} FROM {rows}"
    return Table(name, format, sql, cells(name, names, kinds), placed)
