"""Converted rows, and the images and other files in them, in scratch space."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import pandas as pd
import pyarrow as pa

from evalkit.core import files
from evalkit.core.errors import NotFoundError
from evalkit.importers.cells import SqlValue, canonical
from evalkit.importers.context import ImportContext, ImportOptions, scan
from evalkit.importers.mapping import ColumnMapping
from evalkit.store.engine import hashes
from evalkit.store.files import columns as file_columns
from evalkit.store.schema import ANY_VALUE, JSON
from evalkit.store.sql import literal

MADE = "row-"  # How an id starts that evalkit made for a log.
_ROW_NUMBERS = ("column 1", "Unnamed: 0")  # pandas' index, which shifts from export to export.


@dataclass(frozen=True)
class Converted:
    """The converted rows of one table.

    Attributes:
        name: The source, as messages call it.
        path: The Parquet file.
        columns: The names of the source's columns.
        files: How many files it joins. If several, its rows have an `__origin`.
        is_staged: Whether the file can be published as it is.
        scored: Whether the rows have metrics.
        has_runs: Whether the rows may have `run_details`.
        exported: Whether evalkit wrote the source, so that nothing is to be filled in.
        read_from_bodies: Whether a format read its columns from requests and responses.
        unsure_ids: Whether the ids come from a column that nothing vouches for.
        unsure_target: Whether `target` was taken by its name from a table with no `expected`.
    """

    name: str
    path: Path
    columns: frozenset[str]
    files: int
    is_staged: bool
    scored: bool
    has_runs: bool
    exported: bool
    read_from_bodies: bool
    unsure_ids: bool
    unsure_target: bool

    @classmethod
    def of(
        cls, mapping: ColumnMapping, path: Path, options: ImportOptions, is_staged: bool
    ) -> Self:
        """The part that holds a mapped table's rows."""
        table, fields = mapping.table, mapping.fields
        guessed_target = "target" in fields and "target" not in options.columns
        return cls(
            table.name + f" or one of the {table.files - 1:,} files after it" * (table.files > 1),
            path,
            frozenset(table.columns),
            table.files,
            is_staged,
            mapping.scored,
            "run_details" in mapping.side,
            bool(table.exported),
            read_from_bodies={"response", "request_type", "success"} <= table.columns.keys(),
            unsure_ids=table.known is None and "id" in fields,
            unsure_target=table.known is None and guessed_target and "expected" not in fields,
        )


def indexes(parts: Sequence[Converted], *, exported: bool) -> str:
    """SQL for the `file_index` values of the parts that are exports, or of those that are not."""
    chosen = [index for index, part in enumerate(parts) if part.exported == exported]
    return f"({', '.join(map(str, chosen or [-1]))})"


def source_file(parts: Sequence[Converted]) -> str:
    """SQL for the columns that tell which of the user's files a row is from."""
    return "file_index" + ", __origin" * any(part.files > 1 for part in parts)


def numbered(ctx: ImportContext, rows: str, columns: str, name: str) -> str:
    """SQL for rows in their order, with a column that counts from 1 among those equal in some.

    A window takes five times as long, and loses the order.
    """
    keys = pd.Series(hashes(ctx.db, rows, columns))
    table = ctx.new_name()
    ctx.db.register(table, pa.table({name: keys.groupby(keys, sort=False).cumcount() + 1}))
    return f"(FROM {rows} POSITIONAL JOIN {table})"


def amended(
    ctx: ImportContext,
    paths: Sequence[Path],
    changes: str,
    columns: Mapping[str, str],
    *,
    in_order: bool = False,
) -> str:
    """SQL for the rows of files in their order, with some dropped and some columns replaced.

    Joining or sorting whole rows would take memory for all their text.

    Args:
        ctx: The import.
        paths: Parquet files.
        changes: A query with `file_index`, `file_row_number` and `keep` for every row.
        columns: For each column to replace, the column of `changes` that replaces it if not NULL.
        in_order: Whether `changes` is sure to be in the order of the files.
    """
    replaced = ", ".join(
        f"coalesce(new.{source}, old.{name}) AS {name}" for name, source in columns.items()
    )
    narrow = ctx.new_name()
    ctx.db.execute(f"""CREATE TEMP TABLE {narrow} AS SELECT keep, {", ".join(columns.values())}
        FROM ({changes}) {"" if in_order else "ORDER BY file_index, file_row_number"}""")
    return f"""SELECT old.* REPLACE ({replaced})
        FROM {scan(paths)} AS old POSITIONAL JOIN {narrow} AS new WHERE new.keep"""


def is_made(id: str) -> str:
    """SQL for whether evalkit made a log's id, as its source had none."""
    return f"starts_with({id}, '{MADE}')"


def metadata_entries(metadata: str) -> str:
    """SQL for a list of the `key` and the JSON `value` of each entry."""
    return f"map_entries(try_cast(({metadata})::JSON AS MAP(VARCHAR, JSON)))"


def facts_of(compared: Mapping[str, str]) -> str:
    """SQL for the name and the hash of some values of a row, and of each in its metadata."""
    columns = ", ".join(
        f"if(({sql}) IS NULL, NULL, {{name: '{name}', value: hash({sql})}})"
        for name, sql in compared.items()
    )
    value = canonical(SqlValue("entry.value", JSON))
    entries = f"""[{{name: '.' || entry.key, value: hash({value})}}
        FOR entry IN {metadata_entries("metadata")}
        IF entry.key NOT IN {_ROW_NUMBERS} AND ({value}) IS NOT NULL]"""
    return f"list_sort([f FOR f IN list_concat([{columns}], {entries}) IF f IS NOT NULL])"


def _may_hold_files(text: str) -> str:
    """SQL for whether a text needs `files.to_references`. The slow pattern is tried last."""
    return f"""CASE WHEN strlen({text}) < {files.SHORTEST} THEN false
        WHEN contains({text}, ';base64,') OR contains({text}, '{files.MARK}') THEN true
        WHEN strlen({text}) > 60 AND contains({text}, '"')
        THEN regexp_matches({text}, {literal(files.MAY_BE_BARE)}) END"""


class ScratchFiles:
    """The files that an import's rows held in base64. They wait on disk, as there may be many."""

    def __init__(self, ctx: ImportContext) -> None:
        self._ctx = ctx
        self._references: set[str] = set()
        files.sources.add(self)

    def taken_out(self, table: str, rows: str, given: Collection[str]) -> str:
        """SQL for rows with a reference for each file in the columns that were `given`."""
        replaced = []
        for name in (name for name in file_columns(table) if name in given):
            is_json = f"list_contains(json_fields, '{name}')" if name in ANY_VALUE else "true"
            public = self._ctx.function(self._take_out, name, f"({is_json})::VARCHAR")
            replaced.append(f"if({_may_hold_files(name)}, {public}, {name}) AS {name}")
        return f"SELECT * REPLACE ({', '.join(replaced)}) FROM ({rows})" if replaced else rows

    def comparable(self, table: str, stored: str) -> str:
        """SQL for stored rows as they would be imported now. Older ones hold their files."""
        if not self._references:
            return stored
        return f"({self.taken_out(table, f'FROM {stored}', file_columns(table))})"

    def found(self) -> list[files.File]:
        """All that were taken out."""
        return [file for reference in self._references if (file := files.File.of(reference))]

    def read_file(self, sha256: str) -> bytes | None:
        """The bytes of one of them."""
        path = self._ctx.folder / sha256
        return path.read_bytes() if path.exists() else None

    def _take_out(self, text: str, is_json: str | None) -> str:
        text, found = files.to_references(text, is_json == "true")
        for file in (file for file in found if file.reference not in self._references):
            with suppress(NotFoundError):  # A reference to a file that is nowhere stays text.
                draft = self._ctx.folder / self._ctx.new_name()
                draft.write_bytes(file.data)
                draft.replace(self._ctx.folder / file.sha256)
                self._references.add(file.reference)
        return text
