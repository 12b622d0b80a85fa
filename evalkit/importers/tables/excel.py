"""Excel workbooks. Cells become text, so that a sheet gives what its CSV would."""

import itertools
import warnings
import zipfile
from collections.abc import Iterator
from datetime import datetime, time
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import iterparse

from evalkit.core.errors import InputError, suggest
from evalkit.importers.files import check_unpacked_size, reading
from evalkit.importers.problems import Place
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
            lines = _shown_lines(work, str(path), sheets[name])
            return grid.load_grid(work, str(path), "Excel", lines, padded=True)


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


def _shown_lines(work: Work, file: str, sheet: Any) -> Iterator[grid.Line]:
    """A sheet's rows, each with the values of the merged cells that reach down into it."""
    merges, uncomputed = _merges_and_uncomputed(sheet)
    reaching: dict[int, tuple[int, str]] = {}
    for number, row in _lines(sheet):
        if grid.filled(row):
            for column, (last_row, text) in reaching.items():
                if number <= last_row:
                    row.extend([""] * (column + 1 - len(row)))
                    row[column] = text
        for column, last_row in merges.get(number, {}).items():
            reaching[column] = last_row, row[column] if column < len(row) else ""
        if number in uncomputed:
            work.problems.report(
                Place(file, f"cell {uncomputed[number]}"),
                "it is a formula with no stored value. Open the workbook in a spreadsheet "
                "program and save it, which computes the values.",
            )
        else:
            yield number, row


def _merges_and_uncomputed(sheet: Any) -> tuple[dict[int, dict[int, int]], dict[int, str]]:
    """What openpyxl does not tell when it streams a sheet.

    Returns:
        By row, the last row of each column's merged cell, and a formula that has no value.
    """
    from openpyxl.utils import coordinate_to_tuple, range_boundaries

    merges: dict[int, dict[int, int]] = {}
    uncomputed: dict[int, str] = {}
    with sheet._get_source() as source:
        for _, element in iterparse(source):
            tag = element.tag.rpartition("}")[2]
            if tag == "mergeCell":
                column, row, _, last_row = range_boundaries(element.attrib["ref"])
                if column and row and last_row:
                    merges.setdefault(row, {})[column - 1] = last_row
            elif tag == "c" and element.find("{*}f") is not None:
                # A formula that gave empty text has the type "str".
                is_computed = element.findtext("{*}v") or element.get("t") == "str"
                if not is_computed and (name := element.get("r")):
                    uncomputed.setdefault(coordinate_to_tuple(name)[0], name)
            elif tag == "row":
                element.clear()
    return merges, uncomputed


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
    if isinstance(value, datetime) and value.time() == time.min:  # Excel has no type for dates.
        return value.date().isoformat()
    return unescape(value) if isinstance(value, str) else str(value)
