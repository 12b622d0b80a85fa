"""evalkit's own exports, and the DataFrames that datasets give."""

import dataclasses
from collections.abc import Collection, Mapping

from evalkit.importers.cells import SourceTable, SqlValue
from evalkit.importers.mapping import FIRST_FIELDS
from evalkit.store import schema
from evalkit.store.sql import literal

# What a spreadsheet would run as a formula. CSV exports put an apostrophe before it.
FORMULA = r"'*[=+\-@\t\r]"
# An exported case set has these of the columns of results.
_OF_CASES = {"results": ("scenario", "input", "expected", "metadata", "json_fields")}


def recognize(
    table: SourceTable, known: Mapping[str, Collection[str]] = FIRST_FIELDS
) -> SourceTable | None:
    """The table marked as an export, if it has every column of one of our tables."""
    for holds in known:
        if table.columns.keys() >= set(known[holds]):
            columns = dict(table.columns)
            if table.format in ("CSV", "TSV"):
                columns = {name: _unguarded(cell) for name, cell in columns.items()}
            if table.format in ("CSV", "TSV", "Excel", "Parquet"):
                columns = _from_text(columns, schema.TABLES[holds].shown)
            format = f"evalkit {table.format}"
            return dataclasses.replace(
                table, format=format, columns=columns, known={}, exported=holds
            )
    return None


def with_types(table: SourceTable) -> SourceTable:
    """A table to read as cases. If it is an export, its values have the types that they had."""
    if (export := recognize(table) or recognize(table, _OF_CASES)) is None:
        return table
    columns = dict(export.columns)
    if marks := columns.pop("json_fields", None):
        for name in columns.keys() & set(schema.ANY_VALUE):
            columns[name] = _as_json(columns[name], f"contains({marks.text}, {_quoted(name)})")
    return dataclasses.replace(export, columns=columns, known=None, exported=None)


def _from_text(columns: dict[str, SqlValue], kinds: dict[str, str]) -> dict[str, SqlValue]:
    """The cells of a file that holds JSON as text, and may hold an empty text as nothing."""
    empty = columns.pop("empty_fields", None)
    for name, kind in kinds.items():
        if (cell := columns.get(name)) is None:
            continue
        if kind == schema.JSON and cell.type == schema.TEXT:
            columns[name] = _as_json(cell)
        elif kind == schema.TEXT and empty:
            blank = f"if(contains({empty.text}, {_quoted(name)}), '', NULL)"
            columns[name] = SqlValue(f"coalesce({cell.text}, {blank})", schema.TEXT)
    return columns


def _as_json(cell: SqlValue, when: str = "true") -> SqlValue:
    text = cell.text  # Someone may have typed over the JSON.
    return SqlValue(f"if({when} AND json_valid({text}), {text}, {cell.json})::JSON", schema.JSON)


def _quoted(name: str) -> str:
    return literal(f'"{name}"')


def _unguarded(cell: SqlValue) -> SqlValue:
    pattern = f"^'({FORMULA})".replace("'", "''")
    return SqlValue(f"regexp_replace({cell.sql}, '{pattern}', '\\1')", cell.type)
