"""A dataset as a file, from which an import makes equal rows."""

import csv
import dataclasses
import gzip
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from typing import IO, Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from evalkit.core.errors import InputError
from evalkit.core.files import MARK, File, to_inline
from evalkit.core.values import to_json
from evalkit.importers.files import PathLike, is_gzip, suffix
from evalkit.importers.formats.export import FORMULA
from evalkit.importers.results import run_details_column
from evalkit.importers.typed_tables import DEFINITIONS
from evalkit.store import files
from evalkit.store.encoding import decode
from evalkit.store.frames import in_pieces, select_list
from evalkit.store.schema import METRIC_FIELDS, TEXT
from evalkit.store.selection import Selection
from evalkit.store.sql import identifier, literal
from evalkit.store.views import field

_ROWS_WITH_FILES = 64
_BATCH_BYTES, _GROUP_BYTES = 4 << 20, 32 << 20
_SHEET_ROWS, _CELL_CHARACTERS = 1_048_575, 32_767
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")
# What XML cannot hold or would change, and text that looks like the escape for it.
_ESCAPED_IN_XML = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def export(rows: Selection, path: PathLike) -> Path:
    """Write the rows in the format that the path's ending names, whole or not at all."""
    return write_whole(path, lambda draft: _WRITERS[suffix(draft)](rows, draft))


def write_whole(path: PathLike, write: Callable[[Path], None]) -> Path:
    """Like `replace_file`, for a path whose ending must be that of an export."""
    target = Path(path).expanduser()
    writer = _WRITERS.get(suffix(target))
    if writer is None or (is_gzip(target) and writer in (_parquet, _excel)):
        raise InputError(
            f"Cannot export to {target.name!r}. End the name in {', '.join(_WRITERS)}; "
            "text formats may also end in .gz."
        )
    return replace_file(target, write)


def replace_file(target: Path, write: Callable[[Path], object]) -> Path:
    """Have a function write a draft with the same ending, and then put that in a file's place."""
    draft = target.with_name(f".{os.urandom(4).hex()}-{target.name}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            write(draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"{target} cannot be written: {error.strerror or error}.") from None
    return target


def _batches(rows: Selection, *extra: str) -> Iterator[pa.RecordBatch]:
    """The rows, with their files in base64, so that the export needs nothing beside it."""
    size = _batch_rows(rows)
    for batch in in_pieces(_whole(rows), None, extra, size, piece_rows=30 * size):
        names = [
            name
            for name in files.columns(rows.stored_table)
            if pc.any(pc.match_substring_regex(batch[name], MARK)).as_py()
        ]
        if not names:
            yield batch
            continue
        for start in range(0, len(batch), _ROWS_WITH_FILES):
            piece = batch.slice(start, _ROWS_WITH_FILES)
            for name in names:
                texts = [text and to_inline(text) for text in piece[name].to_pylist()]
                at = piece.schema.get_field_index(name)
                piece = piece.set_column(at, piece.field(at), pa.array(texts, piece[name].type))
            yield piece


def _batch_rows(rows: Selection) -> int:
    """How many rows make a batch of a few megabytes, going by the first that are stored."""
    if rows.stored.is_derived:
        return 100
    sizes = (f"coalesce(strlen({name}), 0)" for name in files.columns(rows.stored_table))
    first = f"select {' + '.join(sizes)} as size from rows limit 500"
    size = rows.everything().query(f"select avg(size) from ({first})")[0][0].as_py()
    return int(_BATCH_BYTES // ((size or 0) + 400)) + 1


def _whole(rows: Selection) -> Selection:
    """The rows, for a query of all their columns and of `_details`."""
    fields = (field(metric, name) for metric in rows.definitions() for name in METRIC_FIELDS)
    return rows.with_columns(*rows.columns(), *fields)


def _select(rows: Selection, *extra: str) -> str:
    return ", ".join([select_list(rows, None), *extra])


def _details(rows: Selection) -> list[str]:
    """SQL for the columns with what those of a row leave out about its metrics and its run."""
    entries = []
    for metric in rows.definitions():
        # Joined text is three times as fast as a struct that is stripped of its nulls.
        fields = (
            f"""if({value} is null, null, ',"{name}":' || to_json({value})::varchar)"""
            for name in METRIC_FIELDS
            if (value := field(metric, name))
        )
        scored = " or ".join(
            f"{field(metric, n)} is not null" for n in ("value", "label", "error", "reason", "kind")
        )
        start = literal(f'{{"metric":{to_json(metric)}')
        entries.append(f"case when {scored} then concat({start}, {', '.join(fields)}, '}}') end")
    joined = f"'[' || concat_ws(',', {', '.join(entries)}) || ']'"
    details = {"metric_details": entries and joined, "run_details": run_details_column(rows)}
    return [f"{sql} as {name}" for name, sql in details.items() if sql]


def _types(rows: Selection, *, empty_texts: bool) -> list[str]:
    """SQL for the columns that list a row's values that are not text, and those that are ""."""
    texts = [name for name, kind in rows.stored.shown.items() if kind == TEXT]
    names = ", ".join(f"if({name} = '', '{name}', null)" for name in texts)
    listed = {"json_fields": "json_fields"}
    if empty_texts:
        listed["empty_fields"] = f"string_split(nullif(concat_ws(',', {names}), ''), ',')"
    return [
        f"{sql} as {name}"
        for name, sql in listed.items()
        if rows.query(f"select 1 from rows where {sql} is not null limit 1")
    ]


def frame_columns(rows: Selection) -> tuple[Selection, dict[str, str]]:
    """What a DataFrame needs beside our columns, so that its import changes no verdict.

    Returns:
        The rows to query, and SQL for each of those columns.
    """
    metrics = rows.store.catalog()[rows.stored_table]
    fields = [field(name, "error") for name in metrics if "error" not in metrics[name].absent]
    entries = [f"{literal(f'{to_json(f.metric)}:')} || to_json({f})::varchar" for f in fields]
    errors = f"'{{' || nullif(concat_ws(',', {', '.join(entries)}), '') || '}}'"
    added = {"metric_errors": entries and errors, "run_details": run_details_column(rows)}
    columns = {name: sql for name, sql in added.items() if sql and name not in metrics}
    return rows.with_columns(*fields), columns


def with_definitions(frame: pd.DataFrame, rows: Selection) -> pd.DataFrame:
    """A DataFrame with the kind, scale and direction of its metrics among its `attrs`."""
    if known := {
        name: dataclasses.asdict(newest[0]) | {"evaluator": None}
        for name, newest in rows.definitions().items()
        if newest and name in frame
    }:
        frame.attrs[DEFINITIONS] = known
    return frame


def _parquet(rows: Selection, path: Path) -> None:
    extra = [*_details(rows), *_types(rows, empty_texts=False)]
    schema = _whole(rows).query(f"select {_select(rows, *extra)} from rows limit 0").schema
    # With a small dictionary, Arrow soon gives up on one for texts that hardly repeat.
    options = {"compression": "zstd", "dictionary_pagesize_limit": 1 << 16}
    with (
        path.open("wb") as file,
        pq.ParquetWriter(file, schema, **options) as writer,
        ThreadPoolExecutor(1) as thread,
    ):
        written = thread.submit(lambda: None)
        for group in _row_groups(_batches(rows, *extra)):  # Read while the last is written.
            written.result()
            written = thread.submit(writer.write_table, group)
        written.result()


def _row_groups(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    group, size = [], 0
    for batch in batches:
        group.append(batch)
        if (size := size + batch.nbytes) > _GROUP_BYTES:
            yield pa.Table.from_batches(group)
            group, size = [], 0
    if group:
        yield pa.Table.from_batches(group)


def _json_lines(rows: Selection, path: Path) -> None:
    with open_text(path, "utf-8") as file:
        extra = [*_details(rows), "json_fields"]
        for batch in _batches(rows, *extra):
            for row in decode(batch):
                for name in ("metric_details", "run_details"):
                    if row.get(name):
                        row[name] = json.loads(row[name])
                file.write(json.dumps(row, ensure_ascii=False, default=_in_json) + "\n")


def _in_json(value: datetime | File) -> str:
    return value.isoformat() if isinstance(value, datetime) else value.reference


def _csv(rows: Selection, path: Path) -> None:
    write_csv(_grid(rows, [*_details(rows), *_types(rows, empty_texts=True)]), path)


def write_csv(grid: Iterable[Sequence[Any]], path: Path) -> None:
    """Write rows of cells, of which none runs as a formula."""

    def guarded(value: Any) -> Any:
        runs = isinstance(value, str) and re.match(FORMULA, value) and not _NUMBER.fullmatch(value)
        return f"'{value}" if runs else value

    # Without the byte-order mark, Excel reads the text in a legacy encoding.
    with open_text(path, "utf-8-sig") as file:
        writer = csv.writer(file, delimiter="\t" if suffix(path) == ".tsv" else ",")
        writer.writerows(map(guarded, row) for row in grid)


def _excel(rows: Selection, path: Path) -> None:
    extra = [*_details(rows), *_types(rows, empty_texts=True)]
    _refuse_too_much_for_excel(rows, extra)
    write_sheet(rows.table, _grid(rows, extra), path)


def write_sheet(name: str, grid: Iterable[Sequence[Any]], path: Path) -> None:
    """Write a header and rows of cells as an Excel file."""
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    book = Workbook(write_only=True)
    sheet = book.create_sheet(name)
    sheet.freeze_panes = "A2"

    def cell(value: Any) -> Any:
        if isinstance(value, datetime):
            return value.replace(tzinfo=None)  # Excel has no zones. These are in UTC.
        if not isinstance(value, str):
            return value
        if len(value) > _CELL_CHARACTERS:
            raise InputError(
                f"A cell in Excel holds {_CELL_CHARACTERS:,} characters, and a value in these rows "
                f"takes {len(value):,}. Export to .csv, .jsonl or .parquet."
            )
        text = WriteOnlyCell(sheet, "")
        # Set directly: openpyxl would make =1+1 a formula and #N/A an error, and cut long text.
        text._value = _ESCAPED_IN_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", value)  # type: ignore[attr-defined]
        return text

    for row in grid:
        sheet.append([cell(value) for value in row])
    book.save(path)


def _refuse_too_much_for_excel(rows: Selection, extra: list[str]) -> None:
    rows, table = _whole(rows), f"(select {_select(rows, *extra)} from rows)"
    texts = [
        each.name for each in rows.query(f"from {table} limit 0").schema if each.type == "string"
    ]
    longest = ", ".join(f"max(length({identifier(name)}))" for name in texts)
    [count, *lengths] = (
        column[0].as_py()
        for column in rows.query(f"select count(*), {longest} from {table}").columns
    )
    others = "or export to .csv, .jsonl or .parquet."
    if count > _SHEET_ROWS:
        raise InputError(
            f"A sheet holds {_SHEET_ROWS:,} rows, not {count:,}. Filter them, {others}"
        )
    for name, length in zip(texts, lengths, strict=True):
        if length and length > _CELL_CHARACTERS:
            shorter = f"length({identifier(name)}) < 32000"
            mend = f" with .where({shorter!r})" if name in rows.columns() else ""
            raise InputError(
                f"A cell in Excel holds {_CELL_CHARACTERS:,} characters, and {name} has up to "
                f"{length:,}. Leave such rows out{mend}, {others}"
            )


def _grid(rows: Selection, extra: list[str]) -> Iterator[list[Any]]:
    """The header, then each row, with what is not a plain value as JSON."""
    yield _whole(rows).query(f"select {_select(rows, *extra)} from rows limit 0").column_names
    for batch in _batches(rows, *extra):
        for row in zip(*(column.to_pylist() for column in batch.columns), strict=True):
            yield [to_json(value) if isinstance(value, list) else value for value in row]


def open_text(path: Path, encoding: str) -> IO[str]:
    """A text file to write, gzipped if its name says so."""
    if is_gzip(path):
        return gzip.open(path, "wt", encoding=encoding, newline="", compresslevel=6)
    return path.open("w", encoding=encoding, newline="")


_WRITERS: dict[str, Callable[[Selection, Path], None]] = {
    ".parquet": _parquet,
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".csv": _csv,
    ".tsv": _csv,
    ".xlsx": _excel,
}
