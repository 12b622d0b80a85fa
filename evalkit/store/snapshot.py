"""A workspace's files at one moment, and a cursor for querying them."""

import glob
import math
import shutil
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import duckdb
import pyarrow as pa

from evalkit.store import footers, parts, schema, views
from evalkit.store.aligned import FIELDS, AlignedMetrics, is_value_of
from evalkit.store.catalog import Catalog
from evalkit.store.engine import Connection, Params, may_repeat, relation
from evalkit.store.folder import Folder
from evalkit.store.listing import SMALL_BYTES, Files
from evalkit.store.sessions import sessions
from evalkit.store.sql import literal
from evalkit.store.views import POSITION, Needs, Stored, columns_mentioned, mentions

ROW_BITS = 40

# With fewer results than this, a query gains nothing by setting a few executions apart.
_MANY_RESULTS = 50_000
_MOST_KNOWN = 100


@dataclass
class Known:
    """What has been worked out from one set of files, for some executions or, under (), for all."""

    replaced: dict[tuple[str, ...], pa.Table] = field(default_factory=dict)
    sizes: dict[tuple[str, ...], int] = field(default_factory=dict)


ReplacedCache = dict[tuple[str, ...], Known]  # By the files of results and runs.


@dataclass
class Snapshot:
    """Live files and their metrics. It is short-lived: a merge may remove the files."""

    folder: Folder
    files: Mapping[str, Files]
    catalog: Catalog
    db: Connection
    replaced_cache: ReplacedCache
    aligned_cache: AlignedMetrics
    copies: dict[str, str] = field(default_factory=dict)
    aligned_files: dict[tuple[str, str], list[Path]] = field(default_factory=dict)
    tables_named: set[str] = field(default_factory=set)  # For the hints of an error.
    needs_cache: bool = False  # Whether a large metric must be cached now, and not joined.
    put_off: set[tuple[str, str]] = field(default_factory=set)  # Those that were joined.
    scored_once: dict[tuple[str, str], bool] = field(default_factory=dict)

    def patterns(self, table: str) -> list[str]:
        """What DuckDB must be given to read each of a table's files."""
        if not self.files[table]:
            return [glob.escape(str(self.folder.no_rows(table)))]
        paths = [f"{table}/{name}" for name in self.files[table]]
        return [self.copies.get(path) or self.folder.pattern(path) for path in paths]

    def stored(self, table: str) -> str:
        """SQL for every stored row of a table."""
        if table == "sessions":
            return f"({sessions(self.with_positions('logs'), self.stored('feedback'), POSITION)})"
        return self._scan(self.patterns(table), table)

    def most_rows(self, table: str) -> float:
        """A number that a table's rows do not exceed, found without a query."""
        table = "logs" if table == "sessions" else table
        return footers.most_rows(self.folder, table, self.files[table])

    def with_positions(self, table: str) -> str:
        """Like `stored`, with each row's position."""
        if schema.TABLES[table].is_derived:
            return self.stored(table)
        return self._positioned(self.patterns(table), table)

    def with_metrics(self, table: str, needs: Needs) -> Stored:
        """A table's rows, with those of the needed metrics that are large and need no pivot."""
        self.tables_named.add(table)
        found = {metric: files for metric in needs.named if (files := self._aligned(table, metric))}
        zipped = self._can_zip(needs)
        with_positions = POSITION in needs.hidden or (found and not zipped)
        rows = self.with_positions(table) if with_positions else self.stored(table)
        single = [metric for metric in needs.named if self._joins_as_it_is(table, metric)]
        if not (found or single):
            return Stored(rows)
        columns, joins = "", ""
        for number, metric in enumerate([*found, *single]):
            a = f"a{number}"
            columns += "".join(f"{a}.{name} as {views.field(metric, name)}, " for name in FIELDS)
            if metric in single:
                joins += f" left join {self._values(table, metric)} as {a} on {a}.row_id = r.id"
            elif zipped:
                joins += f" positional join {parts.scan(found[metric])} as {a}"
            else:
                joins += f" left join {self._positioned(found[metric])} as {a} using ({POSITION})"
        if found and zipped:
            # DuckDB takes a positional join for empty, and would hash all its rows in a later join.
            # This adds no row, but lends it the table's size.
            joins += f" union all by name from {self.stored(table)} where file_row_number < 0"
        # The ids come late, as a query that needs no column of a union reads its first.
        return Stored(f"(select {columns} r.* from {rows} as r{joins})", [*found, *single])

    def part(self, table: str, rows: Mapping[int, str]) -> "Snapshot":
        """Some rows of a table: for the index of a file, a condition on `file_row_number`."""
        return _Part(**vars(self), whole=self, table=table, rows=rows)

    def at_positions(self, table: str, positions: Iterable[int]) -> "Snapshot":
        """The part that has these rows, for which only the row groups that hold them are read."""
        by_file = defaultdict(list)
        for position in positions:
            index, row = divmod(position, 1 << ROW_BITS)
            by_file[index].append(str(row))
        return self.part(
            table, {i: f"file_row_number in ({', '.join(rows)})" for i, rows in by_file.items()}
        )

    def of_executions(self, names: Iterable[str]) -> "Snapshot":
        """A snapshot for a query of these executions, which years of others do not slow down."""
        names, known = tuple(sorted(names)), self._known()
        if not names or not _MANY_RESULTS < (total := self.most_rows("results")) < math.inf:
            return self
        part = _Executions(**vars(self), whole=self, names=names)
        if (size := known.sizes.get(names)) is None:
            [(size,)] = self.db.execute(f"select count(*) from {part.stored('results')}").fetchall()
            known.sizes[names] = size
        return part if size < total / 10 else self

    def replaced(self) -> str | None:
        """The name of a table of replaced results' ids, or None if there are none."""
        return self._replaced((), "_replaced")

    def _replaced(self, executions: tuple[str, ...], name: str) -> str | None:
        if not self.files["results"]:
            return None
        known = self._known().replaced
        if (ids := known.get((), known.get(executions))) is None:
            ids = known[executions] = self._find_replaced()
        if not len(ids):
            return None
        self.db.register(name, ids)
        return name

    def _known(self) -> Known:
        key = (*self.files["results"], *self.files["runs"])
        if (known := self.replaced_cache.get(key)) is None or len(known.sizes) > _MOST_KNOWN:
            self.replaced_cache.clear()
            known = self.replaced_cache[key] = Known()
        return known

    def create_views(self, sql: str) -> None:
        """Give the cursor those of the workspace's views that a query names."""

        def rows(table: str) -> Stored:
            metrics = self.catalog[table]
            needs = Needs.of(columns_mentioned(sql, metrics), table, metrics)
            return self.with_metrics(table, needs)

        lists_tables = any(mentions(sql, word) for word in ("show", "information_schema"))
        for name in views.VIEWS:
            if lists_tables or mentions(sql, name):
                replaced = self.replaced() if name == "results" else None
                query = views.view(name, self.stored, rows, replaced, self.catalog)
                self.db.execute(f"create or replace temp view {name} as {query}")

    def sql(self, sql: str, params: Params | None = None) -> duckdb.DuckDBPyRelation:
        """A query over the workspace's views."""
        self.create_views(sql)
        return relation(self.db, sql, params)

    def keep_cache(self, scratch: Path) -> None:
        """Copy the cached metrics that have been used, for a reader that cannot start again."""
        for key, paths in self.aligned_files.items():
            try:
                self.aligned_files[key] = [Path(shutil.copy(path, scratch)) for path in paths]
            except OSError:  # Updated meanwhile, or the disk is full.
                self.aligned_files[key] = []

    def keep(self, tables: list[str], scratch: Path) -> None:
        """Copy the files that a merge might remove, for such a reader."""
        for table in tables:
            for name, size in self.files[table].items():
                if size < SMALL_BYTES:
                    copy = scratch / f"{table}-{name}"
                    self.folder.download(f"{table}/{name}", copy)
                    self.copies[f"{table}/{name}"] = glob.escape(str(copy))

    def has_lost_files(self, live: Mapping[str, Files]) -> bool:
        """Whether any of its files has been replaced, or the cache updated from under it."""
        cached = (path for paths in self.aligned_files.values() for path in paths)
        is_replaced = any(self.files[table].keys() - live[table].keys() for table in live)
        return is_replaced or not all(path.exists() for path in cached)

    def _find_replaced(self) -> pa.Table:
        # In two steps, since the first nearly always settles it and the second is slow to plan.
        results = self.stored("results")
        contested = self.db.sql(views.contested(results)).to_arrow_table()
        if not len(contested):
            return contested
        self.db.register("_contested", contested)
        sql = views.replaced(results, self.stored("runs"), "from _contested")
        return self.db.sql(sql).to_arrow_table()

    def _aligned(self, table: str, metric: str) -> list[str]:
        if (column := self.catalog[table].get(metric)) is None or table not in self.files:
            return []
        if column.is_pooled:  # The cache knows only each row's newest value.
            return []
        if (table, metric) not in self.aligned_files:
            names = list(self.files[table])
            found = self.aligned_cache.files(table, names, metric, column, at_once=self.needs_cache)
            if found is None:
                self.put_off.add((table, metric))
            self.aligned_files[table, metric] = found or []
        return [glob.escape(str(path)) for path in self.aligned_files[table, metric]]

    def _joins_as_it_is(self, table: str, metric: str) -> bool:
        """Whether a large metric that has no cache yet has at most one value for each row.

        Finding each row's newest value takes longer than this check and the join together.
        """
        if (key := (table, metric)) in self.put_off and key not in self.scored_once:
            self.scored_once[key] = not may_repeat(self.db, self._values(table, metric), "row_id")
        return self.scored_once.get(key, False)

    def _values(self, table: str, metric: str) -> str:
        # Not `stored`, which a part narrows: parts share `scored_once` with the whole.
        values = self._scan(self.patterns("metrics"), "metrics")
        return f"(from {values} where {is_value_of(table, metric)})"

    def _can_zip(self, needs: Needs) -> bool:
        # Reading files side by side is five times as fast as a join on numbers, but it runs on one
        # thread and filters last, so it would unpack the text of every row.
        return not needs.text

    def _scan(self, patterns: list[str], table: str | None) -> str:
        if table in schema.TABLES and schema.TABLES[table].added:
            table = None if footers.are_current(self.folder, table, self.files[table]) else table
        return parts.scan(patterns, table)

    def _positioned(self, patterns: list[str], table: str | None = None) -> str:
        position = f"(file_index::bigint << {ROW_BITS}) + file_row_number"
        return f"(select *, {position} as {POSITION} from {self._scan(patterns, table)})"


@dataclass(kw_only=True)
class _Part(Snapshot):
    """A snapshot in which a selection sees only some rows. Its SQL conditions still see all."""

    whole: Snapshot
    table: str
    rows: Mapping[int, str]

    def stored(self, table: str) -> str:
        source = self.with_positions(self.table)
        if table == self.table:
            return source
        return f"(from {self.whole.stored(table)} where row_id in (select id from {source}))"

    def replaced(self) -> str | None:
        return self.whole.replaced()

    def of_executions(self, names: Iterable[str]) -> Snapshot:
        return self

    def create_views(self, sql: str) -> None:
        self.whole.create_views(sql)

    def _joins_as_it_is(self, table: str, metric: str) -> bool:
        return False  # The pivot reads only the values of these rows.

    def _can_zip(self, needs: Needs) -> bool:
        return False

    def _positioned(self, patterns: list[str], table: str | None = None) -> str:
        selects = (
            f"""select *, {index << ROW_BITS} + file_row_number as {POSITION}
            from {self._scan([patterns[index]], table)} where {condition}"""
            for index, condition in (self.rows or {0: "false"}).items()
        )
        return f"({' union all '.join(selects)})"


@dataclass(kw_only=True)
class _Executions(Snapshot):
    """A snapshot in which a selection sees only the results of a few executions."""

    whole: Snapshot
    names: tuple[str, ...]

    def stored(self, table: str) -> str:
        rows = self.whole.stored(table)
        if table == "metrics":
            return f"(from {rows} where row_id in (select id from {self.stored('results')}))"
        return self._theirs(rows) if table == "results" else rows

    def with_positions(self, table: str) -> str:
        return self._theirs(self.whole.with_positions(table))

    def replaced(self) -> str | None:
        return self._replaced(self.names, "_replaced_in_executions")

    def _aligned(self, table: str, metric: str) -> list[str]:
        return []  # A fresh clone, as in CI, would first have to cache the values of all.

    def _theirs(self, results: str) -> str:
        return f"(from {results} where execution in ({', '.join(map(literal, self.names))}))"
