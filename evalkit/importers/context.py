"""What the steps of one import share: its arguments, its bad rows and notes, and scratch space."""

import glob
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from evalkit.core.errors import InputError, WorkspaceError, suggest
from evalkit.models.prices import Price, check_prices
from evalkit.store.schema import TEXT
from evalkit.store.sql import literal

MAX_ROW_BYTES = 64 << 20
MAX_DOCUMENT_BYTES = 1 << 30  # What is read into memory whole: a JSON document, a ZIP entry.
MAX_NESTING = 200
MAX_COLUMNS = 2000
# A packed file may unpack to this many times its size, or to the floor if that is more.
MAX_UNPACK_RATIO, UNPACK_FLOOR_BYTES = 500, 256 << 20

# DuckDB works on up to 2,048 rows at once and keeps dozens of copies of them. It never takes rows
# from two pieces of a Parquet file or of an Arrow table, so small pieces bound its memory.
PIECE_BYTES = 1 << 20

_SCRATCH = "ROW_GROUP_SIZE_BYTES '32MB', DICTIONARY_SIZE_LIMIT 256, WRITE_BLOOM_FILTER false"
_PANDAS_NAMES = {"sep": "delimiter", "sheet_name": "sheet", "dayfirst": "day_first"}

Columns = Mapping[str, str | None]
MetricOptions = str | Sequence[str] | Mapping[str, Mapping[str, Any]]


class Reading(Enum):
    """The ways to read a file, from the quickest to the one that copes with most."""

    QUICK = auto()
    ALL_KEYS = auto()  # The keys of JSON objects are taken from every row, not from the first.
    PLACED = auto()  # Python reads it, and each row says where it is.


class UnknownColumnError(InputError):
    """An argument names a column that the source does not seem to have."""


class Spelling(TypedDict, total=False):
    """The keyword arguments that settle what a file leaves open.

    Attributes:
        encoding: The text's encoding, if it is not UTF-8, such as "cp1252".
        delimiter: What separates the fields of a text table.
        decimal: The decimal mark, "." or ",".
        day_first: Whether 01/02/2026 is the first of February.
        sheet: The name of the workbook's sheet to read.
    """

    encoding: str | None
    delimiter: str | None
    decimal: str | None
    day_first: bool | None
    sheet: str | None


@dataclass(frozen=True)
class ImportOptions:
    """The arguments of one import."""

    format: Any = None  # A `Format`, or the name of one.
    columns: Columns = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    metrics: MetricOptions = ()
    prices: Mapping[str, Price] | None = None
    skip_bad_rows: bool = False
    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    day_first: bool | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.metrics, str):
            object.__setattr__(self, "metrics", [self.metrics])
        elif isinstance(self.metrics, Iterable) and not isinstance(self.metrics, Mapping):
            object.__setattr__(self, "metrics", list(self.metrics))  # Such as a frame's columns.
        if not isinstance(self.columns, Mapping) or not all(
            isinstance(theirs, str | None) for theirs in self.columns.values()
        ):
            raise InputError(
                "columns= maps each of our columns to a column of the file or to SQL, as in "
                "{'tokens_in': 'Prompt Tokens'}. Constants go in defaults=."
            )
        if not isinstance(self.defaults, Mapping):
            raise InputError("defaults= maps our columns to values, as in {'provider': 'acme'}.")
        check_prices(self.prices)
        if self.decimal not in (None, ".", ","):
            raise InputError(f"decimal= is '.' or ',', not {self.decimal!r}.")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise InputError(f"delimiter= is one character, such as ';', not {self.delimiter!r}.")
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError:
            raise InputError(
                f"There is no encoding {self.encoding!r}. Usual ones are 'cp1252' and 'utf-16'."
            ) from None


def checked(arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    """Keyword arguments for `ImportOptions`, refused if one is unknown."""
    known = [option.name for option in fields(ImportOptions)]
    for name in arguments:
        if name not in known:
            ours = _PANDAS_NAMES.get(name)
            hint = f"Pass {ours}= instead." if ours else suggest(name, known)
            raise InputError(f"There is no argument {name}=. {hint}")
    return arguments


TOO_DEEP = f"it is nested more than {MAX_NESTING} levels deep, which is the limit."


class FileRecord(NamedTuple):
    """Something that was read from a file, and where a person would find it.

    Attributes:
        value: What was read, such as a JSON object.
        file: The file's path.
        place: Where it is within the file, such as "row 3"; empty if it is the whole file.
    """

    value: Any
    file: str
    place: str = ""

    def part(self, value: Any, place: str) -> "FileRecord":
        """A record that lies within this one."""
        return FileRecord(value, self.file, f"{self.place}, {place}" if self.place else place)

    def parts(self, values: Iterable[Any], noun: str) -> Iterator["FileRecord"]:
        """The items of a list within this record, as "result 1", "result 2" and so on."""
        return (self.part(value, f"{noun} {number}") for number, value in enumerate(values, 1))


def row_place(row: int, line: int) -> str:
    """A row counted from 1 without the header, and its line in an editor if that differs."""
    return f"row {row}" if row == line else f"row {row} (line {line})"


@dataclass
class Problems:
    """The bad rows of one import, and what else its summary should say."""

    skip: bool | None  # None where skipping is not on offer.
    skipped: list[tuple[str, str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def report(self, file: str, place: str, problem: str) -> None:
        """Stop at a bad row, or list it if bad rows are being skipped."""
        if self.skip:
            self.skipped.append((file, place, problem))
            return
        offer = " Nothing was imported; skip_bad_rows=True imports the other rows."
        where = f"{file}, {place}" if place else file
        raise InputError(f"{where}: {problem}{'' if self.skip is None else offer}")

    def note(self, sentence: str) -> None:
        """Add a sentence to the summary."""
        if sentence not in self.notes:
            self.notes.append(sentence)


@dataclass
class ImportContext:
    """What the steps of one import share."""

    db: duckdb.DuckDBPyConnection
    folder: Path
    options: ImportOptions
    problems: Problems
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def __post_init__(self) -> None:
        # These would hoist the rarely needed branches out of each CASE, and take a time that grows
        # with the square of the number of columns.
        self.db.execute("SET disabled_optimizers = 'common_subexpressions,in_clause'")
        with suppress(duckdb.CatalogException):  # DuckDB does not promise to keep this setting.
            self.db.execute("SET enable_caching_operators = false")  # They would join small pieces.

    def new_name(self) -> str:
        """A name for a scratch table or file."""
        return f"scratch_{next(self._numbers)}"

    def row(self, sql: str) -> tuple[Any, ...]:
        """The one row of a query, which is empty if it has none."""
        return next(iter(self.db.execute(sql).fetchall()), ())

    def types(self, sql: str) -> dict[str, str]:
        """The columns of a query, with their types."""
        return {name: kind for name, kind, *_ in self.db.execute(f"DESCRIBE {sql}").fetchall()}

    def function(self, python: Callable[..., Any], *arguments: str, gives: str = TEXT) -> str:
        """SQL that calls a Python function on texts. It is NULL where the first of them is.

        Rules are written once, in Python, and SQL hands them only the values that need them.
        """

        def on_columns(*columns: pa.ChunkedArray) -> pa.Array:
            # By way of numpy, which makes texts several times as fast as `to_pylist` does.
            rows = list(zip(*(column.to_numpy().tolist() for column in columns), strict=True))
            found = {row: None if row[0] is None else python(*row) for row in set(rows)}
            return pa.array([found[row] for row in rows], result_type)

        # DuckDB counts the parameters in the signature.
        kind = inspect.Parameter.POSITIONAL_ONLY
        parameters = [inspect.Parameter(f"text_{n}", kind) for n in range(len(arguments))]
        vars(on_columns)["__signature__"] = inspect.Signature(parameters)
        name, types = self.new_name(), [TEXT] * len(arguments)
        result_type = pa.string() if gives == TEXT else pa.list_(pa.string())
        create: Any = self.db.create_function
        create(name, on_columns, types, gives, type="arrow", null_handling="special")
        return f"{name}({', '.join(arguments)})"

    @contextmanager
    def naming(self, source: object) -> Iterator[None]:
        """Turn what DuckDB says of a source into our own error."""
        try:
            yield
        except (duckdb.Error, OSError) as error:
            cause = str(error).partition("\n")[0]
            if isinstance(error, OSError | duckdb.IOException):
                raise WorkspaceError(
                    f"{source} was not imported, as it could not be copied to {self.folder}: "
                    f"{cause}. Nothing stored is lost. Check that the disk has room."
                ) from error
            raise InputError(f"{source} could not be imported: {cause:.500}") from error

    @contextmanager
    def one_thread(self, is_wanted: bool = True) -> Iterator[None]:
        """For small pieces, of which several threads would make a row group each, and slowly."""
        [threads] = self.row("SELECT current_setting('threads')")
        self.db.execute(f"SET threads = {1 if is_wanted else threads}")
        try:
            yield
        finally:
            self.db.execute(f"SET threads = {threads}")

    def save(self, sql: str) -> Path:
        """Write a query's rows to a scratch file, in order."""
        path = self.folder / f"{self.new_name()}.parquet"
        self.db.execute(f"COPY ({sql}) TO {literal(str(path))} ({_SCRATCH})")
        return path

    def save_in_pieces(self, batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> Path:
        """Write rows to a scratch file that is read a little at a time."""
        path = self.folder / f"{self.new_name()}.parquet"
        with scratch_writer(path, schema) as writer:
            for piece in in_small_pieces(batches):
                writer.write_batch(piece)
        return path


def scratch_writer(path: Path, schema: pa.Schema) -> pq.ParquetWriter:
    """A writer that spends no time on making a file small."""
    plain: dict[str, Any] = {"use_dictionary": False, "write_statistics": False}
    return pq.ParquetWriter(path, schema, compression="none", **plain)


def in_small_pieces(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """The same rows, in batches of at most `PIECE_BYTES`, or of one row."""
    for batch in batches:
        if len(batch) > 1 and batch.nbytes > PIECE_BYTES:
            yield from in_small_pieces([batch[: len(batch) // 2], batch[len(batch) // 2 :]])
        elif len(batch):
            yield batch


def scan(paths: Sequence[Path]) -> str:
    """SQL that reads Parquet files. It can be asked for file_index and file_row_number."""
    files = ", ".join(map(path_sql, paths))
    return f"read_parquet([{files}], hive_partitioning = false, union_by_name = true)"


def files_sql(paths: Sequence[Path]) -> tuple[str, str]:
    """SQL for a list of files, and for the column that tells them apart if there are several."""
    listed = ", ".join(map(path_sql, paths))
    return f"[{listed}]", ", file_index AS __origin" * (len(paths) > 1)


def path_sql(path: Path) -> str:
    """A path as DuckDB's readers need it: they take every path for a glob."""
    return literal(glob.escape(str(path.resolve())))
