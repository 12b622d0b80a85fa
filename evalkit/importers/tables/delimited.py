"""CSV and TSV."""

import contextlib
import csv
import dataclasses
import gzip
import io
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from evalkit.core.errors import InputError
from evalkit.importers.files import is_gzip, open_text, path_sql, reading, suffix
from evalkit.importers.options import MAX_ROW_BYTES
from evalkit.importers.problems import Place, Problems
from evalkit.importers.tables import grid
from evalkit.importers.tables.table import Table, Work
from evalkit.store.sql import literal

_HEAD_CHARACTERS = 1 << 18
_PROBE_EVERY_BYTES, _PROBE_BYTES = 8 << 20, 2 << 20


def read_delimited(work: Work, path: Path, *, placed: bool) -> Table:
    """A text table: through DuckDB if it is tidy, and line by line if places are asked for."""
    options, file = work.options, str(path)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    with open_text(path, options.encoding) as text:
        start = text.read(_HEAD_CHARACTERS)
    if "\0" in start[:2]:
        raise InputError(f"{path} is not UTF-8 text. If it is UTF-16, pass encoding='utf-16-le'.")
    usual = "\t,;|" if suffix(path) in (".tsv", ".tab") else ",;\t|"
    delimiter = options.delimiter or max(usual, key=lambda mark: _regularity(_head(start, mark)))
    head = _head(start, delimiter)
    at = grid.find_header(file, head)
    line, header = head[at]
    spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    format = "TSV" if delimiter == "\t" else "CSV"
    untidy = spaced or line > 1 or grid.lines_of_units(head[at + 1 :])
    if placed or untidy or options.encoding or _has_a_huge_line(path):
        with open_text(path, options.encoding) as text:
            lines = _lines(file, text, delimiter, spaced, work.problems)
            table = grid.load_grid(work, file, format, lines, padded=False)
    else:
        columns = grid.header_cells(file, header)
        types = ", ".join(f"{cell.sql}: 'VARCHAR'" for cell in columns.values())
        rows = f"""read_csv({path_sql(path)}, columns = {{{types}}}, delim = {literal(delimiter)},
            header = true, auto_detect = false, quote = '"', escape = '"', comment = '',
            hive_partitioning = false, compression = '{"gzip" if is_gzip(path) else "none"}')"""
        trimmed = " OR ".join(f"trim({cell.sql}) <> ''" for cell in columns.values())
        # Trimming is slow, and most rows start with a plain character.
        any_value = f"if(__0 BETWEEN '!' AND '~', true, {trimmed})"
        table = Table(file, format, f"SELECT * FROM {rows} WHERE {any_value}", columns)
    return dataclasses.replace(table, semicolons=delimiter == ";")


def _has_a_huge_line(path: Path) -> bool:
    """Whether a line has many megabytes. At a file's end, DuckDB drops one of 32 MB in silence."""
    with reading(path), (gzip.open if is_gzip(path) else open)(path, "rb") as file:
        for offset in itertools.count(_PROBE_EVERY_BYTES, _PROBE_EVERY_BYTES):
            file.seek(offset)
            probe = file.read(_PROBE_BYTES)
            if len(probe) < _PROBE_BYTES or not (b"\n" in probe or b"\r" in probe):
                break
    return len(probe) == _PROBE_BYTES


def _head(start: str, delimiter: str) -> list[grid.Line]:
    rows = csv.reader(io.StringIO(start, newline=""), delimiter=delimiter)
    head: list[grid.Line] = []
    with contextlib.suppress(csv.Error):
        head.extend(enumerate(itertools.islice(rows, grid.HEAD_ROWS), 1))
    return head


def _regularity(head: list[grid.Line]) -> tuple[int, int]:
    """How many rows a delimiter splits into one number of fields, and that number."""
    widths = Counter(len(row) for _, row in head if len(row) > 1)
    return max(((rows, width) for width, rows in widths.items()), default=(0, 0))


def _lines(
    file: str, text: Iterable[str], delimiter: str, spaced: bool, problems: Problems
) -> Iterator[grid.Line]:
    rows = csv.reader(text, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    while True:
        line = rows.line_num + 1
        try:
            yield line, next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            span = f"line {line}" if line == rows.line_num else f"lines {line} to {rows.line_num}"
            mend = (
                f"The limit is {MAX_ROW_BYTES >> 20} MiB."
                if "limit" in str(error)
                else "A quote is unmatched, or the file is truncated."
            )
            problems.report(Place(file, span), f"it is not valid CSV ({error}). {mend}")
