"""A lazy filter over logs or results. It keeps conditions, never file names."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import duckdb
import pyarrow as pa

from evalkit.core.errors import InputError, suggest, whole_number
from evalkit.core.metric import Definition
from evalkit.core.values import several
from evalkit.store import filters, id_lists, schema
from evalkit.store.catalog import Catalog
from evalkit.store.engine import Connection, Params, connect, execute, relation
from evalkit.store.filters import ENTRIES, Bind, Condition, Expression, Listed, Match, predicate
from evalkit.store.snapshot import Snapshot
from evalkit.store.sql import constant, identifier, literal
from evalkit.store.store import Store
from evalkit.store.views import POSITION, Needs, columns_mentioned, mentions, own_columns, wide

# The order in which rows are shown: by time, and without one, as they were added.
IN_ORDER = f"created_at nulls last, {POSITION}"

_LEADING_WITH = re.compile(r"\s*with\s+(recursive\s+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Selection:
    """The rows of `table`, one of `schema.SOURCES`, that meet every condition.

    Attributes:
        declared: What queries of it read; see `with_columns`.
        dataset: If it is the union of datasets, SQL for the name of the one that a row is from.
    """

    store: Store
    table: str
    conditions: tuple[Condition, ...] = ()
    declared: tuple[str, ...] = ()
    dataset: str | None = None

    @property
    def stored_table(self) -> str:
        """The stored table that holds these rows."""
        return schema.SOURCES[self.table]

    @property
    def stored(self) -> schema.Table:
        """The description of that table."""
        return schema.TABLES[self.stored_table]

    def own(self, column: str) -> str:
        """SQL for one of the table's added columns; NULL if a metric has taken its name."""
        is_free = column in own_columns(self.stored_table, self.store.catalog()[self.stored_table])
        return column if is_free else f"null::{self.stored.columns[column]}"

    def with_columns(self, *names: str) -> "Selection":
        """The same rows, for queries that read these columns, metrics' fields or metadata keys.

        Metrics, `feedback` and `POSITION` cost a join or a scan, so a query has them only if they
        are declared here. Declaring a long text lets the store choose a join that suits it.
        """
        return replace(self, declared=(*self.declared, *names))

    def where(self, /, *sql: str, **matches: Any) -> "Selection":
        """Narrow by SQL conditions and by `column=value`."""
        narrowed = self.narrow(*map(filters.expression, sql))
        if sql:
            narrowed.query("select 1 from rows limit 0")  # So that a mistake is reported now.
        return narrowed.matching(matches)

    def matching(self, matches: Mapping[str, Any]) -> "Selection":
        """Narrow by the values of columns or metadata keys, whatever their names."""
        added = [Match(name, filters.normalize(wanted)) for name, wanted in matches.items()]
        columns = self.stored.shown
        if not matches.keys() <= columns.keys() - set(self.stored.added):
            columns = self.columns()
            added = [m if m.column in columns else self._in_metadata(m) for m in added]
        for match in added:
            predicate(match, columns, repr, self.stored.added)  # So that a mistake is reported now.
        return self.narrow(*added)

    def narrow(self, *conditions: Condition) -> "Selection":
        """Narrow by conditions that are known to be sound."""
        return replace(self, conditions=(*self.conditions, *conditions))

    def everything(self) -> "Selection":
        """Every row of the stored table, replaced results too."""
        return Selection(self.store, "history" if self.table == "results" else self.table)

    def sample(self, n: int, seed: int = 0) -> "Selection":
        """Up to `n` random rows. They stay the same when rows or metrics are added later."""
        ids = self.shuffled_ids(n, seed)
        return self.narrow(Match("id", ids, f"the row is in a random sample of {len(ids):,}"))

    def shuffled_ids(self, n: int, seed: int = 0) -> list[str]:
        """The first `n` ids in a random order that depends only on the ids and the seed."""
        n = whole_number("A sample's size", n, least=0)
        sql = f"select id from rows order by hash(id || $seed), id limit {n:d}"
        return list(self.query(sql, {"seed": f"/{seed}"})["id"].to_pylist())

    def columns(self) -> dict[str, str]:
        """The columns that users see, metrics last, with their SQL types."""
        return self._columns(self.store.catalog())

    def definitions(self) -> dict[str, list[Definition]]:
        """Each metric of the whole table, with the ways it was measured, newest first."""
        metrics = self.store.catalog()[self.stored_table]
        return {metric: list(column.definitions) for metric, column in metrics.items()}

    def count(self) -> int:
        """How many rows there are."""
        return int(self.query("select count(*) from rows")[0][0].as_py())

    def query(self, sql: str, params: Params | None = None) -> pa.Table:
        """Run SQL in which `rows` is this selection, with the columns that were declared."""
        return self.store.read(
            lambda now: relation(now.db, *self.compile(now, sql, params)).to_arrow_table()
        )

    @contextmanager
    def scratch(self, sql: str, params: Params | None = None) -> Iterator[Connection]:
        """A cursor on which a query over `rows` is the table `scratch`, to scan the files once."""

        def fill(now: Snapshot) -> None:
            select, bound = self.compile(now, sql, params)
            execute(now.db, f"create or replace temp table scratch as {select}", bound)

        with connect() as db:
            self.store.read(fill, db)
            yield db

    def batches(
        self, sql: str, params: Params | None = None, size: int = 10_000
    ) -> Iterator[pa.RecordBatch]:
        """Like `query`, a batch at a time, from the rows as they were when the first was read."""
        with self.held(sql) as now:
            yield from relation(now.db, *self.compile(now, sql, params)).to_arrow_reader(size)

    @contextmanager
    def held(self, sql: str) -> Iterator[Snapshot]:
        """A snapshot on which a query over `rows` may take its time, whatever is merged."""
        # First without the lock, since bringing the cache of metrics up to date can take seconds.
        self.store.read(lambda now: self.compile(replace(now, needs_cache=True), sql))
        with self.store.scratch() as scratch, ExitStack() as stack:
            with self.store.exclusive():
                now = stack.enter_context(self.store.snapshot())
                self.compile(now, sql)
                now.keep_cache(scratch)  # First: a metric that cannot be kept is joined instead.
                now.keep(self._tables_read(now), scratch)
            try:
                yield now
            except (duckdb.Error, pa.ArrowException, OSError) as error:
                raise self.store.diagnose(duckdb.Error(str(error)), now) from None

    def page(
        self,
        order_by: str | None = None,
        descending: bool = False,
        limit: int = 50,
        offset: int = 0,
        blank: Collection[str] = (),
        more: Sequence[str] = (),
    ) -> pa.Table:
        """Some whole rows, with `json_fields`. Metrics are joined only to those of the page.

        The text columns in `blank` are left NULL: unpacking text is most of a page's cost.
        `more` adds to the select list, and may read the columns that were declared.
        """
        order_by = order_by or "created_at"
        if order_by not in (columns := self.columns()):
            raise InputError(f"There is no column {order_by!r}. {suggest(order_by, columns)}")
        direction = "desc" if descending else "asc"
        # Ties are in the order of `df()`, or its reverse, so that a stable sort of that agrees.
        ties = f"created_at desc nulls first, {POSITION} desc" if descending else IN_ORDER
        order = f"{identifier(order_by)} {direction} nulls last, {ties}"
        shown = ", ".join(
            f"null::varchar as {name}" if name in blank and name != order_by else identifier(name)
            for name in columns
        )
        key = "id" if self.stored.is_derived else POSITION
        first = f"select {key} from rows order by {order} limit {limit:d} offset {offset:d}"
        whole_rows = f"select {', '.join([shown, *more])}, json_fields from rows order by {order}"
        sorting = self.with_columns(order_by, POSITION)
        showing = self.everything().with_columns(*columns, *self.declared, POSITION)

        def read(now: Snapshot) -> pa.Table:
            found = [row[0] for row in execute(now.db, *sorting.compile(now, first)).fetchall()]
            if self.stored.is_derived:
                query = showing.narrow(Match("id", found)).compile(now, whole_rows)
            else:
                query = showing.compile(now.at_positions(self.stored_table, found), whole_rows)
            return relation(now.db, *query).to_arrow_table()

        return self.store.read(read)

    def compile(self, now: Snapshot, sql: str, params: Params | None = None) -> tuple[str, Params]:
        """A query over `rows` as SQL that the snapshot's cursor can run, with its parameters."""
        bound = dict(params or {})

        def bind(value: Any) -> str:
            name = f"filter_{len(bound)}"
            bound[name] = value
            return f"${name}"

        tests = [self._test(now, condition, bind) for condition in self.conditions]
        where = " and ".join(f"({test}\n)" for test in tests) or "true"
        table, needs, now = self.stored_table, self.needs(now), self._narrowest(now)
        replaced = now.replaced() if self.table == "results" else None
        joined = wide(
            table,
            now.with_metrics(table, needs).without(replaced),
            needs,
            now.catalog[table],
            metrics=now.stored("metrics"),
            feedback=now.stored("feedback") if now.files["feedback"] else None,
        )
        known = {name.lower() for name in self._columns(now.catalog)}
        unknown = "".join(
            f", null::{kind} as {name}" for name, kind in schema.COMMON.items() if name not in known
        )
        definition = f"""rows as not materialized (
            select *{unknown} from (select * from ({joined}) where {where}))"""
        if leading := _LEADING_WITH.match(sql):
            return f"{leading[0]}{definition}, {sql[leading.end() :]}", bound
        return f"with {definition} {sql}", bound

    def needs(self, now: Snapshot) -> Needs:
        """What must be joined for the declared columns and for the conditions."""
        names, metrics = list(self.declared), now.catalog[self.stored_table]
        for condition in self.conditions:
            if isinstance(condition, Expression):
                names += columns_mentioned(condition.sql, metrics)
            elif isinstance(condition, Match):
                names.append(condition.column)
                if condition.column in self.stored.added:
                    names.append("metadata")  # Where a key of that name comes first.
        return Needs.of(names, self.stored_table, metrics)

    def condition(self) -> str:
        """All the conditions as one in SQL, such as a user could write, that is never NULL."""
        tests = self.store.read(lambda now: [self._test(now, c, constant) for c in self.conditions])
        joined = " and ".join(f"({test}\n)" for test in tests)
        return f"coalesce({joined}, false)" if tests else "true"

    def describe(self) -> str:
        """The filter in words; empty if there is none."""
        return " and ".join(map(filters.in_words, self.conditions))

    def code(self) -> str:
        """Python that makes this selection from a workspace called `ws`."""
        calls = (f".where({filters.in_code(condition)})" for condition in self.conditions)
        return f"ws.{self.table}{''.join(calls)}"

    def dump(self) -> dict[str, Any]:
        """The selection as JSON data."""
        return {"table": self.table, "conditions": list(map(filters.dump, self.conditions))}

    @classmethod
    def load(cls, store: Store, data: Mapping[str, Any]) -> "Selection":
        """The selection that `dump` wrote."""
        return cls(store, data["table"], tuple(map(filters.load, data["conditions"])))

    def _narrowest(self, now: Snapshot) -> Snapshot:
        for condition in reversed(self.conditions) if self.stored_table == "results" else ():
            if isinstance(condition, Match) and condition.column == "execution":
                names = several(condition.wanted)
                if all(isinstance(name, str) for name in names):
                    return now.of_executions(names)
        return now

    def _columns(self, catalog: Catalog) -> dict[str, str]:
        metrics = catalog[self.stored_table].values()
        types = {
            metric.name: schema.TEXT if metric.is_label else schema.NUMBER for metric in metrics
        }
        return own_columns(self.stored_table, catalog[self.stored_table]) | types

    def _in_metadata(self, match: Match) -> Match:
        """A match on a name that is no column, as one on metadata if any row has such a key."""
        key = match.column.removeprefix("metadata.")
        if key not in ENTRIES:
            having = self.everything().narrow(Match("metadata_key", key))
            if key != match.column or having.query("select 1 from rows limit 1"):
                return Match("metadata", {key: match.wanted})
        return match

    def _test(self, now: Snapshot, condition: Condition, bind: Bind) -> str:
        match condition:
            case Match():
                return predicate(condition, self._columns(now.catalog), bind, self.stored.added)
            case Expression(sql):
                now.create_views(sql)
                return sql
            case Listed(path):
                return f"id in (select id from {id_lists.scan(now.folder, path)})"

    def _tables_read(self, now: Snapshot) -> list[str]:
        if self.stored.is_derived or any(isinstance(c, Expression) for c in self.conditions):
            return schema.stored()
        needs = self.needs(now)
        cached = self._narrowest(now).with_metrics(self.stored_table, needs).metrics
        by_id = now.put_off or set(needs.named) - set(cached)
        joined = {"metrics": by_id, "feedback": needs.feedback}
        return [self.stored_table, *(table for table, needed in joined.items() if needed)]


def rescored(rows: Selection, metrics: Sequence[str], since: datetime) -> Selection:
    """The rows that have just been given these metrics, even if they were chosen by the old values.

    A condition on one of the metrics gives way to one on the time, since ids could be millions.
    """

    def is_outdated(condition: Condition) -> bool:
        if isinstance(condition, Expression):
            return any(mentions(condition.sql, name) for name in metrics)
        return isinstance(condition, Match) and condition.column.lower() in map(str.lower, metrics)

    kept = tuple(condition for condition in rows.conditions if not is_outdated(condition))
    if len(kept) == len(rows.conditions):
        return rows
    scored = (
        f"id in (select row_id from metrics where metric in ({', '.join(map(literal, metrics))}) "
        f"and created_at >= '{since.isoformat()}')"
    )
    return replace(rows, conditions=(*kept, Expression(scored)))
