"""JSON objects as a table in DuckDB. Every cell stays JSON, so that "1" and 1 are told apart."""

import json
from collections.abc import Iterator, Sequence
from contextlib import closing
from datetime import datetime
from pathlib import Path
from typing import Any

import pyarrow as pa
import pydantic_core

from evalkit.core.errors import InputError
from evalkit.core.message import read_messages
from evalkit.core.values import Row, clean_text, plain, to_json
from evalkit.importers.cells import SourceTable, named_cells, read_by_duckdb
from evalkit.importers.context import (
    MAX_COLUMNS,
    MAX_ROW_BYTES,
    PIECE_BYTES,
    TOO_DEEP,
    FileRecord,
    ImportContext,
    Reading,
    files_sql,
    scan,
    scratch_writer,
)
from evalkit.importers.files import (
    first_object,
    is_gzip,
    json_records,
    layout,
)
from evalkit.store.schema import JSON, TEXT, TIME
from evalkit.store.sql import identifier, literal

_SAMPLE_ROWS = 4096


class ObjectTable:
    """A scratch file that gathers objects into a table. Close it, even if reading fails."""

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
        self.close()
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

    def close(self) -> None:
        """Let go of the file, which Windows could not remove otherwise."""
        self._writer.close()

    def _flush(self) -> None:
        self._writer.write_table(pa.table({"line": pa.array(self._lines, pa.binary())}))
        self._lines, self._size = [], 0


def _json_line(row: Row) -> bytes:
    try:  # On long texts this takes a fifth of the standard library's time.
        return pydantic_core.to_json(row, fallback=plain)
    except ValueError:  # Half of a surrogate pair, or very deep nesting.
        return clean_text(json.dumps(row, ensure_ascii=False, default=plain)).encode()


def is_tidy(path: Path, encoding: str | None, first: Row) -> bool:
    """Whether DuckDB can read the rows of a file that starts with this object."""
    return bool(first) and not (encoding or rows_key(first) or layout(path, None) == "documents")


def read_objects(ctx: ImportContext, paths: Sequence[Path], reading: Reading) -> SourceTable:
    """A JSON file: through DuckDB if it is tidy, and object by object if places are asked for."""
    path, (files, origin) = paths[0], files_sql(paths)
    shape = layout(path, ctx.options.encoding)
    format = "JSON Lines" if shape == "lines" else "JSON"
    encoding = ctx.options.encoding
    if reading is Reading.PLACED or not is_tidy(path, encoding, first_object(path, encoding)):
        with closing(ObjectTable(ctx)) as objects:
            for record in json_records(path, encoding, ctx.problems):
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


def rows_key(value: dict[str, Any]) -> str | None:
    """The key of the rows in a document that only wraps them, such as {"data": [...]}."""
    keys = [
        key
        for key in _ROW_KEYS
        if isinstance(rows := value.get(key), list)
        and rows
        and all(isinstance(row, dict) for row in rows)
    ]
    return keys[0] if len(keys) == 1 and "input" not in value else None


def _rows_of_columns(value: dict[str, Any]) -> list[dict[str, Any]]:
    """The rows of a document that holds a table by column, as pandas' `to_json()` writes it."""
    columns = list(value.values())
    if all(isinstance(column, dict) for column in columns):
        indexes = {tuple(column) for column in columns}
        if len(indexes) == 1 and all(str(label).isdecimal() for label in min(indexes)):
            return [{name: value[name][label] for name in value} for label in min(indexes)]
    # One row may have lists too, such as a conversation and the answers that would do.
    is_table = all(isinstance(column, list) and not read_messages(column) for column in columns)
    if is_table and len(columns) > 1 and len(set(map(len, columns))) == 1 and not rows_key(value):
        return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]
    return []


def unwrapped(record: FileRecord) -> Iterator[FileRecord]:
    """The rows of a document that wraps them or holds them by column, else the record."""
    match record:
        case FileRecord({"columns": list(names), "data": [list(), *_] as rows}, file, ""):
            for row in record.parts(rows, "row"):
                if not isinstance(row.value, list) or len(row.value) != len(names):
                    raise InputError(f"{file}, {row.place}: it has not one value for each column.")
                yield row._replace(value=dict(zip(map(str, names), row.value, strict=True)))
            return
    if not record.place and (table := _rows_of_columns(record.value)):
        yield from record.parts(table, "row")
        return
    key = None if record.place else rows_key(record.value)
    if key is None:
        yield record
        return
    for number, row in enumerate(record.value[key], 1):
        yield record.part(row, f"row {number} of {key!r}")
