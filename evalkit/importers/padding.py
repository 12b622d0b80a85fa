"""Parquet and Arrow give each dict of a column the keys of all the others, with nulls."""

import dataclasses
from typing import Any

import duckdb

from evalkit.core.values import to_json
from evalkit.importers.mapping import ColumnMapping
from evalkit.importers.tables.table import Cell
from evalkit.store.schema import JSON
from evalkit.store.sql import literal


def without_padding(mapping: ColumnMapping) -> ColumnMapping | None:
    """The mapping with such nulls left out of its values, or None if it can have none."""
    fields = {
        name: each._replace(cell=unpadded(each.cell)) for name, each in mapping.fields.items()
    }
    extras = {name: unpadded(cell) for name, cell in mapping.extras.items()}
    if (fields, extras) == (mapping.fields, mapping.extras):
        return None
    return dataclasses.replace(mapping, fields=fields, extras=extras)


def unpadded(cell: Cell) -> Cell:
    """A cell that holds structs as JSON without their nulls. Any other stays as it is."""
    if not (cell.nested and "STRUCT(" in cell.type):
        return cell
    return Cell(f"({_json(cell.sql, duckdb.sqltype(cell.type), 0)})::JSON", JSON)


def _json(value: str, kind: Any, depth: int) -> str:
    """SQL for the JSON text of a value of this DuckDB type. It is NULL if the value is."""
    if kind.id in ("list", "array") and "STRUCT(" in str(kind):
        item = _json(f"item_{depth}", dict(kind.children)["child"], depth + 1)
        items = f"list_transform({value}, lambda item_{depth}: coalesce({item}, 'null'))"
        return f"'[' || array_to_string({items}, ',') || ']'"
    if kind.id != "struct":
        return f"to_json({value})::VARCHAR"
    entries, members = [], dict(kind.children)
    for number, (name, member) in enumerate(members.items(), 1):
        text = _json(f"struct_extract_at({value}, {number})", member, depth)
        # A key that is null in every row pads nothing, and a message always has its content.
        if member.id == "null" or (name == "content" and "role" in members):
            text = f"coalesce({text}, 'null')"
        entries.append(f"{literal(f'{to_json(name)}:')} || {text}")
    return f"if({value} IS NULL, NULL, '{{' || concat_ws(',', {', '.join(entries)}) || '}}')"
