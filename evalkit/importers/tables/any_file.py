"""Choosing the reader for a file of rows."""

from pathlib import Path

from evalkit.core.errors import InputError
from evalkit.importers.files import is_gzip, kind_of
from evalkit.importers.tables.delimited import read_delimited
from evalkit.importers.tables.excel import read_excel
from evalkit.importers.tables.objects import read_objects
from evalkit.importers.tables.table import Reading, Table, Work
from evalkit.importers.tables.typed import read_parquet


def read_table(work: Work, path: Path, reading: Reading) -> Table:
    """A file's rows."""
    placed = reading is Reading.PLACED
    match kind_of(path, work.options.encoding):
        case "text":
            return read_delimited(work, path, placed=placed)
        case "json":
            return read_objects(work, path, reading)
        case "parquet" if not is_gzip(path):
            return read_parquet(work, path, placed=placed)
        case "excel" if not is_gzip(path):
            return read_excel(work, path)
    raise InputError(f"{path} cannot be read as a table. Use CSV, JSON, Parquet or .xlsx.")
