"""A source's rows as SQL, and the scratch space that readers share."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any

import duckdb

from evalkit.core.errors import InputError, WorkspaceError
from evalkit.core.metric import Definition
from evalkit.importers.files import path_sql
from evalkit.importers.options import MAX_COLUMNS, Options
from evalkit.importers.problems import Problems
from evalkit.store.schema import JSON, TEXT
from evalkit.store.sql import literal


class Reading(Enum):
    """The ways to read a file, from the quickest to the one that copes with most."""

    QUICK = auto()
    ALL_KEYS = auto()  # The keys of JSON objects are taken from every row, not from the first.
    PLACED = auto()  # Each row says where it is, and bad ones are reported one by one.


@dataclass(frozen=True)
class Cell:
    """SQL for one value of a row, its type, and the column that holds its text, if one does."""

    sql: str
    type: str
    text_column: str | None = None

    @property
    def nested(self) -> bool:
        """Whether the type is a list, a struct or a map."""
        return self.type.endswith("]") or self.type.startswith(("STRUCT", "MAP", "VARIANT"))

    @property
    def text(self) -> str:
        """SQL for text as it is, and for anything else as JSON would spell it."""
        if self.type == JSON:
            return self.text_column or f"({self.sql} ->> '$')"
        return self.json if self.nested else f"{self.sql}::VARCHAR"

    @property
    def json(self) -> str:
        """SQL for the value as JSON text. NaN, which JSON lacks, is missing."""
        if self.type == TEXT:
            return f"to_json({self.sql})::VARCHAR"
        encoded = f"{self.sql if self.type == JSON else f'to_json({self.sql})'}::VARCHAR"
        lacking = "('null', 'NaN', 'Infinity', '-Infinity')"
        return f"CASE WHEN {encoded} NOT IN {lacking} THEN {encoded} END"

    @property
    def structured(self) -> str:
        """SQL that tells whether the value is something other than text."""
        return "false" if self.type == TEXT else f"(NOT starts_with({self.json}, '\"'))"


@dataclass(frozen=True)
class Table:
    """The rows of a file or a DataFrame.

    Attributes:
        name: What messages call it.
        format: What the summary calls its format.
        sql: A query for the rows. If `placed`, they have the columns __file and __place too.
        columns: Each of its columns, by the name that the source gives it.
        placed: Whether the rows say where they are. Fast readers do not.
        semicolons: Whether it was saved where 1.234 may mean a thousand and more.
        sampled: Whether its columns were taken from the first rows alone.
        known: In a known format, which of its columns is which of ours. Nothing is guessed then.
        exported: Whether evalkit wrote it, so that its rows are to be kept as they are.
        definitions: How its metrics were defined in the dataset that it came from.
    """

    name: str
    format: str
    sql: str
    columns: dict[str, Cell]
    placed: bool = False
    semicolons: bool = False
    sampled: bool = False
    known: dict[str, str] | None = None
    exported: bool = False
    definitions: dict[str, Definition] = field(default_factory=dict)


@dataclass
class Work:
    """What the steps of one import share."""

    db: duckdb.DuckDBPyConnection
    folder: Path
    options: Options
    problems: Problems
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def new_name(self) -> str:
        """A name for a scratch table or file."""
        return f"scratch_{next(self._numbers)}"

    def row(self, sql: str) -> tuple[Any, ...]:
        """The one row of a query, which is empty if it has none."""
        return next(iter(self.db.execute(sql).fetchall()), ())

    def types(self, sql: str) -> dict[str, str]:
        """The columns of a query, with their types."""
        return {name: kind for name, kind, *_ in self.db.execute(f"DESCRIBE {sql}").fetchall()}

    @contextmanager
    def naming(self, source: object) -> Iterator[None]:
        """Turn what DuckDB says of a source into our own error."""
        try:
            yield
        except (duckdb.Error, OSError) as error:
            cause = str(error).partition("\n")[0]
            unwritten = isinstance(error, duckdb.IOException) and str(self.folder) in cause
            if unwritten or isinstance(error, OSError):
                raise WorkspaceError(
                    f"{source} was not imported, as {self.folder} cannot be written: {cause}. "
                    "Nothing stored is lost. Check that the disk has room."
                ) from error
            raise InputError(f"{source} could not be imported: {cause:.500}") from error

    def save(self, sql: str) -> Path:
        """Write a query's rows to a scratch file, in order."""
        path = self.folder / f"{self.new_name()}.parquet"
        self.db.execute(f"COPY ({sql}) TO {literal(str(path))} (ROW_GROUP_SIZE_BYTES '32MB')")
        return path


def scan(paths: Sequence[Path]) -> str:
    """SQL that reads Parquet files. It can be asked for file_index and file_row_number."""
    files = ", ".join(map(path_sql, paths))
    return f"read_parquet([{files}], hive_partitioning = false, union_by_name = true)"


def cells(file: str, names: Sequence[str], types: Sequence[str]) -> dict[str, Cell]:
    """Name the cells __0, __1 and so on, so that no name of the source's can clash with ours."""
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{file} has {len(names):,} columns; the limit is {MAX_COLUMNS:,}.")
    for name, uses in Counter(names).most_common(1):
        if uses > 1:
            raise InputError(f"{file} has {uses} columns named {name!r}. Rename all but one.")
    return {name: Cell(f"__{n}", types[n]) for n, name in enumerate(names)}
