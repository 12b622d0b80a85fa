"""Removing rows from the disk, by publishing files that replace those which held them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import duckdb

from evalkit.store import doomed, parts, schema
from evalkit.store.snapshot import Snapshot
from evalkit.store.staging import Stage
from evalkit.store.store import Store

# A job that makes this folder in its scratch folder gets the ids of every deletion in it.
NOTICES = "deleted"
# The metadata key by which a call that outlives its result can still be traced to its case.
CLEANED_SCENARIO = "cleaned_scenario"


@dataclass(frozen=True)
class Deletion:
    """A deletion in the making. The functions of `doomed` add rows to it, through `now`."""

    store: Store
    now: Snapshot
    _stage: Stage

    def counts(self) -> dict[str, Any]:
        """How many rows would go from each table that users see."""
        tables = (table for table in doomed.CONDITIONS if table != "runs")
        return {t: self._count(self.now.stored(t), doomed.CONDITIONS[t]) for t in tables}

    def ids(self) -> Iterator[str]:
        """The ids of the logs and results that would go."""
        for batch in self.now.db.sql("select id from doomed").to_arrow_reader(100_000):
            yield from batch["id"].to_pylist()

    def notify(self, *, calls_stay: bool) -> None:
        """Tell the jobs that asked for `NOTICES` which rows are about to go."""
        for folder in self.store.jobs.find(NOTICES):
            draft = self._stage.folder / "notice"
            parts.write_query(
                self.now.db, f"select *, {calls_stay} as calls_stay from doomed", draft
            )
            draft.rename(folder / f"{parts.new_stem()}.parquet")

    def carry_out(self, *, calls_stay: bool = False) -> None:
        """Remove the rows with their metrics and feedback, all at once or not at all."""
        for table, condition in doomed.CONDITIONS.items():
            if not (calls_stay and table in ("logs", "evaluator_logs")):
                self._remove(table, condition)
        if calls_stay:
            self._mark_calls()
        self.store.scrub()  # Before as well: after a kill in between, nobody would know to do it.
        self._stage.publish()
        self.store.scrub()

    def _remove(self, table: str, condition: str) -> None:
        for file, replaces in self._files_with(table, condition):
            kept = f"select {', '.join(schema.TABLES[table].columns)} from {file}"
            self._stage.write(table, f"{kept} where ({condition}) is not true", replaces=replaces)

    def _mark_calls(self) -> None:
        self.now.db.execute(f"""create temp table marks as select id as result_id,
                json_object('{CLEANED_SCENARIO}', any_value(scenario)) as mark
            from {self.now.stored("results")} where {doomed.is_doomed("results")}
            group by id""").complete()
        marked = "if(mark is null, metadata, json_merge_patch(coalesce(metadata, '{}'), mark))"
        is_orphaned = "result_id in (select result_id from marks)"
        for table in ("logs", "evaluator_logs"):
            for file, replaces in self._files_with(table, is_orphaned):
                calls = f"""select c.* replace ({marked}::varchar as metadata) from {file} as c
                    left join marks using (result_id) order by c.file_row_number"""
                self._stage.write(table, calls, replaces=replaces)

    def _files_with(self, table: str, condition: str) -> Iterator[tuple[str, frozenset[str]]]:
        """SQL for each file that has such rows, and what a file in its place must replace."""
        listing = self.store.listings[table]
        for name in self.now.files[table]:
            file = self.now.folder.scan(table, [name])
            if self._count(file, condition):
                listing.verify(name)
                yield file, listing.replaces(name)

    def _count(self, rows: str, condition: str) -> int:
        [(count,)] = self.now.db.execute(
            f"select count(*) from {rows} where {condition}"
        ).fetchall()
        return int(count)


@contextmanager
def planning(store: Store, *, dry_run: bool = False) -> Iterator[Deletion]:
    """An empty deletion, during which no file changes. A dry run needs no right to write."""
    if not dry_run:
        store.refuse_read_only()
    with store.workbench() as (db, scratch), store.fixed(db) as now:
        doomed.begin(now)
        try:
            yield Deletion(store, now, Stage(store, db, scratch))
        except duckdb.Error as error:
            if isinstance(error, duckdb.IOException):
                raise
            raise store.diagnose(error, now) from None
