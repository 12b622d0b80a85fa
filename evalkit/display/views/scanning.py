"""Running a costly filter once, for the several queries behind the figures above a table."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import pyarrow as pa

from evalkit.store.conditions import Match
from evalkit.store.engine import Connection, Params, relation
from evalkit.store.selection import Selection

_KEPT = (
    *("created_at", "provider", "model", "success", "error", "cached"),
    *("duration_ms", "cost", "tokens_in", "tokens_out", "feedback"),
)


@dataclass(frozen=True)
class _Scanned(Selection):
    """Logs whose queries read a copy in memory. They may name only the columns that it keeps."""

    db: Connection = field(kw_only=True)

    def query(self, sql: str, params: Params | None = None) -> pa.Table:
        return relation(self.db, sql, params).to_arrow_table()


@contextmanager
def scanned_once(logs: Selection) -> Iterator[Selection]:
    """The same logs, for queries on their time, model, status, duration, cost and feedback.

    A filter on text, metadata or anything joined takes longer than such a query itself, so then
    the matching rows are copied out first. With a cheap filter, the copy would be the slower way.
    """
    cheap = set(_KEPT) - {"feedback"}
    if all(isinstance(one, Match) and one.column in cheap for one in logs.conditions):
        yield logs
        return
    with logs.with_columns(*_KEPT).scratch(f"select {', '.join(_KEPT)} from rows") as db:
        db.execute("create temp view rows as from scratch")
        yield _Scanned(logs.store, logs.table, logs.conditions, db=db)
