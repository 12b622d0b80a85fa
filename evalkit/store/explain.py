"""DuckDB's errors in the words of the workspace."""

import re

import duckdb

from evalkit.core.errors import InputError, suggest
from evalkit.store import schema
from evalkit.store.catalog import Catalog
from evalkit.store.script import VIEWS


def explain(error: duckdb.Error, catalog: Catalog) -> InputError:
    """A failed query as our own error, with the nearest names for a misspelt one."""
    # DuckDB quotes the failing line, which is mostly SQL that the user never wrote.
    message = str(error).split("\n\nLINE ")[0]
    if column := re.search(r'Referenced column "?(.+?)"? (?:was )?not found', message):
        known = {
            name: None
            for table, metrics in catalog.items()
            for name in (*schema.TABLES[table].shown, *metrics)
            if name != column[1]
        }
        hint = f"{suggest(column[1], known)} " if known else ""
        return InputError(
            f"There is no column {column[1]!r} here. {hint}In SQL, text goes in single quotes."
        )
    if table := re.search(r'Table with name "?(.+?)"? does not exist', message):
        return InputError(f"There is no table {table[1]!r}. {suggest(table[1], VIEWS)}")
    if re.search("Can only (delete from|update) base table|is not an? table", message):
        return InputError(
            "SQL only reads a workspace. To change it, use dataset.delete(), ws.label(), "
            "ws.feedback() or ws.import_logs()."
        )
    return InputError(f"The query failed. {message}")
