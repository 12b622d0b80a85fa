"""Running evaluators' SQL, on a batch of rows or on one."""

import functools
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from evalkit.core.errors import InputError, suggest
from evalkit.core.interrupts import raise_if_interrupted
from evalkit.evaluators.expression import Sql
from evalkit.store.encoding import encode
from evalkit.store.engine import Connection, connect
from evalkit.store.sql import identifier

# Each takes a query of its own.
_EXPLAINED_ERRORS = 20
_MICROS = "make_timestamptz(?::bigint)"


class BoundExpression(NamedTuple):
    """SQL, and the types of the columns that it reads."""

    sql: str
    columns: Mapping[str, str]

    def on_batch(self, batch: pa.RecordBatch) -> tuple[pa.Array, dict[int, str]]:
        """Its value for each row, and by position, the errors of the rows on which it fails."""
        with suppress(duckdb.Error):
            return self._values(self.sql, batch), {}
        # In a struct, so that a failure can be told from a NULL.
        tried = self._values(f"try({{value: {self.sql}}})", batch)
        failed = pc.indices_nonzero(tried.is_null()).to_pylist()
        errors = dict.fromkeys(failed, "The expression failed on this row.")
        for index in failed[:_EXPLAINED_ERRORS]:
            try:
                self._values(self.sql, batch.slice(index, 1))
            except duckdb.Error as error:
                errors[index] = first_line(error)
        return tried.field(0), errors

    def on_row(self, table: str, row: Mapping[str, Any]) -> Any:
        """Its value for a row of Python values, read as they will be once stored."""
        stored = encode(table, {"id": ""} | {name: row.get(name) for name in self.columns})
        # A stored time is a count of microseconds.
        source = _typed(self.columns, lambda name: _MICROS if name == "created_at" else "?")
        values = [stored.get(name) for name in self.columns]
        return _cursor().execute(f"select {self.sql} from ({source})", values).fetchall()[0][0]

    def _values(self, sql: str, batch: pa.RecordBatch) -> pa.Array:
        query = f"select {sql} from ({_typed(self.columns, identifier)} from batch)"
        db = _cursor()
        db.register("batch", batch)
        try:
            return db.sql(query).to_arrow_table()[0].combine_chunks()
        finally:
            db.unregister("batch")
            raise_if_interrupted()


def bound_expression(evaluator: Sql, columns: Mapping[str, str]) -> BoundExpression:
    """A user's expression, once it is known to give one bool, number or label for each row."""
    named = {name.lower() for name in evaluator.inputs()}
    used = {name: kind for name, kind in columns.items() if name.lower() in named}
    sql = f"({evaluator.expression}\n)"
    try:
        # WHERE refuses aggregates and windows, whose values would depend on the batch.
        query = f"select {sql} from ({_typed(used, lambda _: 'null')}) where {sql} is null"
        [kind] = map(str, _cursor().sql(query).types)
    except duckdb.Error as error:
        raise InputError(_explained(evaluator, str(error), columns)) from None
    if kind.startswith(("DECIMAL", "HUGEINT", "UHUGEINT")):
        return BoundExpression(f"{sql}::double", used)
    if kind not in ("BOOLEAN", "VARCHAR", "FLOAT", "DOUBLE") and not kind.endswith(
        ("INT", "INTEGER")
    ):
        raise InputError(
            f"{evaluator!r} gives {kind}, but a metric is a boolean, a number or text. "
            "Cast it, as in (metadata->>'stars')::double."
        )
    return BoundExpression(sql, used)


def first_line(error: duckdb.Error) -> str:
    """What went wrong, without DuckDB's excerpt of a query that the user never wrote."""
    return str(error).partition("\n")[0][:500]


def _typed(columns: Mapping[str, str], source: Callable[[str], str]) -> str:
    """A select list that gives each column its name and type. There may be none."""
    casts = (f"{source(name)}::{kind} as {identifier(name)}" for name, kind in columns.items())
    return f"select {', '.join([*casts, 'null'])}"


def _explained(evaluator: Sql, error: str, columns: Mapping[str, str]) -> str:
    if "WHERE clause cannot" in error or "UNNEST" in error:
        return f"{evaluator!r} must be about one row. For aggregates and windows, use ws.sql()."
    known = {name.lower() for name in columns}
    for name in evaluator.inputs():
        if name.lower() not in known and f'"{name}"' in error:
            return f"{evaluator!r} reads {name!r}, which is not a column. {suggest(name, columns)}"
    return f"{evaluator!r} cannot run. {error.splitlines()[0]}"


def _cursor() -> Connection:
    return _thread_cursor(os.getpid(), threading.get_ident())


@functools.lru_cache(maxsize=64)
def _thread_cursor(pid: int, thread: int) -> Connection:
    return connect()
