"""Excel workbooks. Cells become text, so that a sheet gives what its CSV would."""

import itertools
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from evalkit.core.errors import InputError, suggest
from evalkit.importers.files import check_unpacked_size, reading
from evalkit.importers.tables import grid
from evalkit.importers.tables.table import Table, Work


def read_excel(work: Work, path: Path) -> Table:
    """The sheet that was asked for, or the only one that holds a table."""
    import openpyxl

    # SyntaxError is the base of the XML parsers' errors.
    with reading(path, KeyError, ValueError, SyntaxError), path.open("rb") as file:
        check_unpacked_size(path, sum(entry.file_size for entry in zipfile.ZipFile(file).filelist))
        with warnings.catch_warnings(action="ignore"):  # About styles and other ornaments.
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheets = {sheet.title: sheet for sheet in book.worksheets}
            name = work.options.sheet or _only_table(path, sheets)
            if name not in sheets:
                raise InputError(f"{path} has no sheet {name!r}. {suggest(str(name), sheets)}")
            if len(sheets) > 1:
                work.problems.note(f"Of the sheets of {path.name}, {name!r} was read.")
            return grid.load_grid(work, str(path), "Excel", _lines(sheets[name]), padded=True)


def _only_table(path: Path, sheets: dict[str, Any]) -> str:
    wide_rows = {
        name: sum(
            grid.filled(row) > 1 for _, row in itertools.islice(_lines(sheet), grid.HEAD_ROWS)
        )
        for name, sheet in sheets.items()
    }
    tables = [name for name, rows in wide_rows.items() if rows > 1]
    if len(tables) > 1:
        raise InputError(
            f"{path} has tables on the sheets {', '.join(map(repr, tables))}. "
            f"Choose one, as in sheet={tables[0]!r}."
        )
    return next(iter(tables or sheets))


def _lines(sheet: Any) -> Iterator[grid.Line]:
    sheet.reset_dimensions()  # Some writers state a wrong size, and rows beyond it would be lost.
    for number, row in enumerate(sheet.iter_rows(values_only=True), 1):
        yield number, [_text(value) for value in row]


def _text(value: object) -> str:
    from openpyxl.utils.escape import unescape

    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return unescape(value) if isinstance(value, str) else str(value)
