"""JSON objects as rows. Every cell stays JSON, so that "1" and 1 are told apart."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from evalkit.core.values import clean_text
from evalkit.importers.files import is_gzip, path_sql
from evalkit.importers.options import MAX_COLUMNS, MAX_ROW_BYTES
from evalkit.importers.problems import TOO_DEEP, Place
from evalkit.importers.tables.documents import Document, documents, first_object, layout
from evalkit.importers.tables.table import Reading, Table, Work, cells
from evalkit.store.schema import JSON
from evalkit.store.sql import identifier, literal

_SAMPLE_ROWS = 4096


class Spool:
    """A scratch file that gathers objects into a table."""

    def __init__(self, work: Work) -> None:
        self._problems = work.problems
        self._path = work.folder / f"{work.new_name()}.jsonl"
        self._keys: dict[str, str] = {}
        self._lines: list[str] = []
        self._size = self._longest = 0

    def add(self, record: dict[str, Any], place: Place) -> None:
        """Add one row."""
        row = {"__file": place.file, "__place": place.within}
        for key, value in record.items():
            row[self._keys.get(key) or self._keys.setdefault(key, f"__{len(self._keys)}")] = value
        try:
            line = clean_text(json.dumps(row, ensure_ascii=False, default=str))
        except RecursionError:
            return self._problems.report(place, TOO_DEEP)
        if len(line) > MAX_ROW_BYTES:
            return self._problems.report(place, f"it is over {MAX_ROW_BYTES >> 20} MiB, the limit.")
        self._lines.append(line + "\n")
        self._size += len(line)
        self._longest = max(self._longest, len(line))
        if self._size > 1 << 22:
            self._flush()
        return None

    def table(self, name: str, format: str) -> Table:
        """The rows that were added."""
        self._flush()
        columns = cells(name, [clean_text(key) for key in self._keys], [JSON] * len(self._keys))
        types = "".join(f", {cell.sql}: 'JSON'" for cell in columns.values())
        sql = f"""SELECT * FROM read_json({path_sql(self._path)}, format = 'newline_delimited',
            columns = {{__file: 'VARCHAR', __place: 'VARCHAR'{types}}}, records = true,
            hive_partitioning = false, maximum_object_size = {4 * self._longest + 1024})"""
        return Table(name, format, sql, columns, placed=True)

    def _flush(self) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.writelines(self._lines)
        self._lines, self._size = [], 0


def read_objects(work: Work, path: Path, reading: Reading) -> Table:
    """A JSON file: through DuckDB if it is tidy, and object by object if places are asked for."""
    shape, first = layout(path, work.options.encoding), first_object(path, work.options.encoding)
    format = "JSON Lines" if shape == "lines" else "JSON"
    placed = reading is Reading.PLACED
    if placed or work.options.encoding or shape == "documents" or _rows_key(first) or not first:
        spool = Spool(work)
        for document in documents(path, work.options.encoding, work.problems):
            for value, place in _unwrapped(document):
                spool.add(value, place)
        return spool.table(str(path), format)
    file = f"""{path_sql(path)}, hive_partitioning = false,
        format = {literal("array" if shape == "array" else "newline_delimited")},
        compression = '{"gzip" if is_gzip(path) else "uncompressed"}'"""
    # DuckDB fails on meeting a key that its sample lacks, provided that the query reads every
    # column, as `convert` does. With types it is quicker, but drops such keys or rounds fractions.
    rows = f"""read_json({file}, records = true, maximum_depth = 1, sample_size = {_SAMPLE_ROWS},
        geojson = false, field_appearance_threshold = 0, map_inference_threshold = {MAX_COLUMNS})"""
    names = list(work.types(f"FROM {rows}"))
    sampled = reading is Reading.QUICK and not _may_be_renamed(names)
    if not sampled:
        names = _all_keys(work, file)
        types = ", ".join(f"{identifier(name)}: 'JSON'" for name in names)
        rows = f"read_json({file}, records = true, columns = {{{types}}})"
    columns = cells(str(path), names, [JSON] * len(names))
    values = (f"{identifier(name)}::{cell.type} AS {cell.sql}" for name, cell in columns.items())
    sql = f"SELECT {', '.join(values)} FROM {rows}"
    return Table(str(path), format, sql, columns, sampled=sampled)


def _may_be_renamed(names: list[str]) -> bool:
    """Whether a name may be DuckDB's own: beside `model`, it calls the key `Model` `Model_1`."""
    lowered = {name.lower() for name in names}
    return any(name.endswith("_1") and name.removesuffix("_1") in lowered for name in lowered)


def _all_keys(work: Work, file: str) -> list[str]:
    orders = f"SELECT DISTINCT json_keys(json) AS keys FROM read_json_objects({file})"
    keys = f"SELECT unnest(keys) AS key, generate_subscripts(keys, 1) AS place FROM ({orders})"
    [found] = work.row(f"""SELECT list(key ORDER BY place, key)
        FROM (SELECT key, min(place) AS place FROM ({keys}) GROUP BY key)""")
    return list(found)


_ROW_KEYS = ("data", "rows", "records", "items", "results", "logs", "cases", "examples", "outputs")


def _rows_key(value: dict[str, Any]) -> str | None:
    """The key of the rows in a document that only wraps them, such as {"data": [...]}."""
    keys = [
        key
        for key in _ROW_KEYS
        if isinstance(rows := value.get(key), list)
        and rows
        and all(isinstance(row, dict) for row in rows)
    ]
    return keys[0] if len(keys) == 1 and "input" not in value else None


def _unwrapped(document: Document) -> Iterator[Document]:
    key = None if document.place.within else _rows_key(document.value)
    if key is None:
        yield document
        return
    for number, row in enumerate(document.value[key], 1):
        yield Document(row, document.place.at(f"row {number} of {key!r}"))
