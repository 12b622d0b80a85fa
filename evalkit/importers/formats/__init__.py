"""Other tools' formats, one to a file, and how a file's format is recognized."""

from pathlib import Path

from evalkit.importers.formats import export
from evalkit.importers.formats.format import Format
from evalkit.importers.tables.table import Table


def recognize_file(path: Path, encoding: str | None) -> Format | None:
    """The format that needs a reader of its own, or None if the file is a table of rows."""
    return None


def recognize_table(table: Table, into: str | None) -> Table:
    """The table, with what is known of its columns if it has a known format."""
    return export.recognize(table, into) or table
