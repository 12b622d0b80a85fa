"""`Format`, by which evalkit reads another tool's files, and what a format is given to do so."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO, Any, ClassVar, Literal

from evalkit.core.errors import InputError, describe
from evalkit.core.values import Row, present
from evalkit.importers.context import TOO_DEEP, FileRecord, ImportContext
from evalkit.importers.files import first_object, open_text
from evalkit.importers.json_tables import ObjectTable, unwrapped
from evalkit.importers.tables import Source, name_of, records_in
from evalkit.store import schema

KEY_MARK = "key:"  # How a `result_id` starts until its result has an id.


class Format:
    """How to read the files of another tool. Subclass it, set `name` and write `read`.

    >>> class Acme(ek.Format):
    ...     name = "acme"
    ...
    ...     def read(self, reader):
    ...         for record in reader.records():
    ...             with reader.reading(record):
    ...                 reader.add_log({"input": record.value["q"], "output": record.value["a"]})
    >>> ws.import_logs("calls.jsonl", format=Acme)

    A package offers one to every import by an entry point in the group `evalkit.formats`.

    Attributes:
        name: What `format=` calls it.
        title: What an import's summary calls it; by default its name.
        holds: Whether its files are of "logs" or of "results", which may bring logs along.
        endings: Those of files that only this format has, such as ".eval".
        matches_columns: Whether its rows may have the user's own fields, to be matched by name as
            a table's columns are. Otherwise a key that is no column of ours goes to metadata.
    """

    name: ClassVar[str]
    title: ClassVar[str] = ""
    holds: ClassVar[Literal["logs", "results"]] = "logs"
    endings: ClassVar[tuple[str, ...]] = ()
    matches_columns: ClassVar[bool] = False

    def recognizes(self, first: Row, path: Path) -> bool:
        """Whether a file has this format, given its first JSON object, or `{}` if it has none."""
        return False

    def has_columns(self, names: Collection[str]) -> bool:
        """Whether a table with these columns has this format, be it a file or a DataFrame."""
        return False

    def read(self, reader: "FormatReader") -> None:
        """Add what is in all the import's files of this format."""
        raise InputError(f"The format {self.name!r} has no method read(self, reader). Write one.")


class FormatReader:
    """The files that a `Format` is to read, and the means to add their rows to the import.

    Rows are dicts by the names of our columns. They are checked, priced, stripped of credentials
    and told from known rows as a table's are.

    A score is a dict with a `metric` and a `value`, which is a bool, a number or a label. It may
    have `passed`, `rating`, `reason`, `error`, `scale`, `higher_is_better`, `evaluator` and `kind`.
    A `kind` of None is decided from all the metric's values, as for a table's column.

    Attributes:
        paths: The files.
        prices: The user's own prices, by model.
        options: The import's other arguments, such as `columns` and `defaults`.
    """

    def __init__(
        self, ctx: ImportContext, sources: Sequence[Source], *, takes_results: bool
    ) -> None:
        self.paths = [source for source in sources if isinstance(source, Path)]
        self.prices = ctx.options.prices or {}
        self.options = ctx.options
        self._ctx = ctx
        self._sources = sources
        self._takes_results = takes_results
        self._record = FileRecord(None, name_of(sources[0]))
        self._tables: dict[str, ObjectTable] = defaultdict(lambda: ObjectTable(ctx))
        self._datasets: list[tuple[str, Sequence[Mapping[str, Any]], Row]] = []

    def records(self, *paths: Path) -> Iterator[FileRecord]:
        """The objects in some files, by default in all: each line, item, row or whole document."""
        for source in paths or self._sources:
            yield from records_in(self._ctx, source)

    def tables(self) -> Iterator[list[FileRecord]]:
        """The rows of each file, also where a JSON document wraps them, as in {"rows": [...]}."""
        for source in self._sources:
            yield [row for record in records_in(self._ctx, source) for row in unwrapped(record)]

    def first(self, path: Path) -> Row:
        """A JSON file's first object."""
        return first_object(path, self._ctx.options.encoding)

    def open(self, path: Path) -> AbstractContextManager[IO[str]]:
        """A file's text, gzipped or not, in the encoding that the user gave."""
        return open_text(path, self._ctx.options.encoding)

    @contextmanager
    def reading(self, record: FileRecord) -> Iterator[None]:
        """A block in which rows come from this record, and a missing or odd field makes it bad."""
        outer, self._record = self._record, record
        try:
            yield
        except InputError:
            raise
        except RecursionError:
            self.reject(record, TOO_DEEP)
        except KeyError as error:
            self.reject(record, f"the field {error} is missing.")
        except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError) as error:
            self.reject(record, f"it is not shaped as this format is ({describe(error):.200}).")
        finally:
            self._record = outer

    def reject(self, record: FileRecord, problem: str) -> None:
        """Stop the import at a bad record, or list the record if bad rows are being skipped."""
        self._ctx.problems.report(str(record.file), record.place, problem)

    def note(self, sentence: str) -> None:
        """Add a sentence to the import's summary."""
        self._ctx.problems.note(sentence)

    def add_log(self, row: Row, scores: Iterable[Row] = (), *, by_evaluator: bool = False) -> None:
        """Add a call to a model, made by the application or else `by_evaluator`.

        Its `result_id` is the `key` of its result, if it has one.
        """
        table = schema.TABLES["evaluator_logs" if by_evaluator else "logs"]
        self._add(table, row | {"metric_details": _details(scores) or None})

    def add_result(
        self,
        row: Row,
        scores: Iterable[Row] = (),
        *,
        key: str | None = None,
        usual_execution: str | None = None,
    ) -> None:
        """Add an output with its scores.

        Args:
            row: Its columns.
            scores: Its metrics.
            key: What its logs and steps give as their `result_id`.
            usual_execution: Its execution, unless the user names one in `defaults=`.
        """
        if self._takes_results:
            beside = {"source_id": key and f"{KEY_MARK}{key}", "usual_execution": usual_execution}
            self._add(schema.RESULTS, row | beside | {"metric_details": _details(scores)})

    def add_step(self, row: Row, scores: Iterable[Row] = ()) -> None:
        """Add what an agent, a tool or a retriever did. Its `id` must be no log's or result's."""
        self._add(schema.STEPS, row | {"metric_details": _details(scores) or None})

    def add_dataset(self, name: str, filters: Sequence[Mapping[str, Any]], origin: Row) -> None:
        """Save the logs that pass some filters, each the keywords of one `where`, under a name.

        It replaces a dataset of that name only if that was saved with the same `origin`.
        """
        self._datasets.append((name, filters, origin))

    def _add(self, table: schema.Table, row: Row) -> None:
        values = {str(name): value for name, value in row.items() if value is not None}
        if (key := values.pop("result_id", None)) is not None and self._takes_results:
            values["result_id"] = f"{KEY_MARK}{key}"
        self._tables[table.name].add(values, str(self._record.file), self._record.place)


def metric_name(name: str) -> str:
    """Another tool's name for a metric in snake case, and apart from our columns' names."""
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", unicodedata.normalize("NFKC", str(name)))
    snake = re.sub(r"\W+", "_", words).strip("_").lower() or "metric"
    taken = {*schema.LOGS.reserved, *schema.RESULTS.reserved, "metadata_key", "metadata_value"}
    return f"{snake}_score" if snake in taken else snake


def _details(scores: Iterable[Row]) -> list[Row]:
    """A row's scores by the columns of the metrics table. A name that repeats gets a number."""
    named: dict[str, Row] = {}
    for score in scores:
        given = dict(score)
        metric, value = metric_name(given.pop("metric")), given.pop("value", None)
        low, high = given.pop("scale", None) or (None, None)
        entry: Row = {"scale_low": low, "scale_high": high}
        if isinstance(value, str):
            entry |= {"kind": "label", "label": value, "higher_is_better": True}
        elif value is not None:
            kind = "pass_fail" if isinstance(value, bool) else "unbounded"
            entry |= {"kind": kind if low is None else "bounded", "value": float(value)}
        names = (metric, *(f"{metric}_{number}" for number in range(2, len(named) + 3)))
        name = next(name for name in names if name not in named)
        named[name] = present(**entry | given, metric=name)
    return list(named.values())
