"""A workspace's files at one moment, and a cursor for querying them."""

import glob
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import duckdb
import pyarrow as pa

from evalkit.store import current, parts, script
from evalkit.store.catalog import Catalog
from evalkit.store.engine import Connection, Params, relation
from evalkit.store.folder import Folder
from evalkit.store.listing import SMALL_BYTES, Files
from evalkit.store.views import POSITION, mentions

ROW_BITS = 40

# The ids of replaced results, by the files from which they were worked out.
ReplacedCache = dict[tuple[str, ...], pa.Table]


@dataclass
class Snapshot:
    """Live files and their metrics. It is short-lived: a merge may remove the files."""

    folder: Folder
    files: Mapping[str, Files]
    catalog: Catalog
    db: Connection
    replaced_cache: ReplacedCache
    copies: dict[str, str] = field(default_factory=dict)

    def stored(self, table: str) -> str:
        """SQL for every stored row of a table."""
        paths = [f"{table}/{name}" for name in self.files[table] or [parts.EMPTY]]
        return parts.scan(self.copies.get(path) or self.folder.pattern(path) for path in paths)

    def with_positions(self, table: str) -> str:
        """Like `stored`, with each row's position."""
        position = f"(file_index::bigint << {ROW_BITS}) + file_row_number"
        return f"(select *, {position} as {POSITION} from {self.stored(table)})"

    def at_positions(self, table: str, positions: list[int], columns: str) -> str:
        """SQL for the rows at some positions, which reads only the row groups that hold them."""
        names = list(self.files[table])
        by_file = defaultdict(list)
        for position in positions:
            index, row = divmod(position, 1 << ROW_BITS)
            by_file[index].append(row)
        selects = [
            f"""select {columns}, {index << ROW_BITS} + file_row_number as {POSITION}
            from {parts.scan([self.folder.pattern(f"{table}/{names[index]}")])}
            where file_row_number in ({", ".join(map(str, rows))})"""
            for index, rows in by_file.items()
        ]
        nothing = f"select {columns}, {POSITION} from {self.with_positions(table)} where false"
        return " union all ".join(selects) or nothing

    def replaced(self) -> str | None:
        """The name of a table of replaced results' ids, or None if there are none."""
        key = (*self.files["results"], *self.files["runs"])
        ids = self.replaced_cache.get(key)
        if ids is None:
            sql = current.replaced(self.stored("results"), self.stored("runs"))
            ids = self.db.sql(sql).to_arrow_table()
            self.replaced_cache.clear()
            self.replaced_cache[key] = ids
        if not len(ids):
            return None
        self.db.register("_replaced", ids)
        return "_replaced"

    def create_views(self, sql: str) -> None:
        """Give the cursor those of the workspace's views that a query names."""
        lists_tables = any(mentions(sql, word) for word in ("show", "information_schema"))
        for name in script.VIEWS:
            if lists_tables or mentions(sql, name):
                replaced = self.replaced() if name == "results" else None
                query = script.view(name, self.stored, replaced, self.catalog)
                self.db.execute(f"create or replace temp view {name} as {query}")

    def sql(self, sql: str, params: Params | None = None) -> duckdb.DuckDBPyRelation:
        """A query over the workspace's views."""
        self.create_views(sql)
        return relation(self.db, sql, params)

    def keep(self, tables: list[str], scratch: Path) -> None:
        """Copy the files that a merge might remove, for a reader that cannot start again."""
        for table in tables:
            for name, size in self.files[table].items():
                if size < SMALL_BYTES:
                    copy = scratch / f"{table}-{name}"
                    self.folder.download(f"{table}/{name}", copy)
                    self.copies[f"{table}/{name}"] = glob.escape(str(copy))
