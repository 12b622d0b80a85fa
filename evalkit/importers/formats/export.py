"""evalkit's own exports, and the DataFrames that datasets give."""

import dataclasses

from evalkit.core.errors import InputError
from evalkit.importers.tables.table import Cell, Table
from evalkit.store import schema

# What a spreadsheet would run as a formula. CSV exports put an apostrophe before it.
FORMULA = r"'*[=+\-@\t\r]"


def recognize(table: Table, into: str | None) -> Table | None:
    """The table marked as an export, if it has every column of logs or of results."""
    for holds in ("logs", "results"):
        if schema.shown_columns(holds).keys() <= table.columns.keys():
            if into not in (None, holds):
                raise InputError(f"{table.name} is an export of {holds}. Use import_{holds}.")
            columns = table.columns
            if table.format in ("CSV", "TSV"):
                columns = {name: _unguarded(cell) for name, cell in columns.items()}
            format = f"evalkit {table.format}"
            return dataclasses.replace(
                table, format=format, columns=columns, known={}, exported=True
            )
    return None


def _unguarded(cell: Cell) -> Cell:
    pattern = f"^'({FORMULA})".replace("'", "''")
    return Cell(f"regexp_replace({cell.sql}, '{pattern}', '\\1')", cell.type)
