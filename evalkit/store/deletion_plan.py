"""Choosing what a deletion takes along, and writing the files that lack it.

The choice is kept in tables on a snapshot's cursor: `marked`, with the `id` and `row_table` of
rows, and `emptied`, with each `run` that has no results left.
"""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path

from evalkit.core.interrupts import raise_if_interrupted
from evalkit.store import files, parts, schema, tombstones
from evalkit.store.engine import Params, execute
from evalkit.store.folder import batch_path
from evalkit.store.listing import Listing
from evalkit.store.sessions import SESSION_OF_LOG
from evalkit.store.snapshot import Snapshot

# The metadata key by which a call that outlives its result can still be traced to its case.
CLEANED_SCENARIO = "cleaned_scenario"
# The one that lists the rows whose texts a call holds, if it was made for several.
QUOTED_ROWS = "quoted_rows"
CALLS = ("logs", "evaluator_logs")


def is_marked(table: str, row_id: str = "id") -> str:
    """SQL for whether an id is that of a row of this table which is to go."""
    return f"({row_id} in (select id from marked where row_table = '{table}'))"


class Deletion:
    """A deletion in the making. None of the snapshot's files may be replaced meanwhile.

    Attributes:
        scratch: A folder for drafts.
        conditions: For each table, SQL for whether a row is to go.
    """

    def __init__(self, now: Snapshot, listings: Mapping[str, Listing], scratch: Path) -> None:
        self.now = now
        self.scratch = scratch
        self._listings = listings
        self._batch, self._draft = scratch / "deletion", scratch / "deletion-draft"
        self._numbers = itertools.count()
        of_marked_row = "(row_id, row_table) in (select id, row_table from marked)"
        self.conditions = dict.fromkeys(schema.stored(), "false") | {
            **{table: is_marked(table) for table in schema.with_ids()},
            "metrics": of_marked_row,
            "feedback": of_marked_row,
            "runs": "run in (select run from emptied where run is not null)",
        }
        self.run("create temp table marked (id varchar, row_table varchar)")
        self.run("create temp table emptied (run varchar)")

    def run(self, sql: str, params: Params | None = None) -> int:
        """Run a statement that makes or fills a table, and return how many rows it added."""
        counts = execute(self.now.db, sql, params).fetchall()
        return int(counts[0][0]) if counts else 0

    def staying(self, table: str) -> str:
        """SQL for the rows of a table that are not to go."""
        return f"(from {self.now.stored(table)} where ({self.conditions[table]}) is not true)"

    def add_exactly(self, table: str, rows: str, params: Params | None = None) -> int:
        """A query's stored rows, but not others that share their ids. Returns how many."""
        key, content = tombstones.key(table), f"hash({tombstones.content(table)})"
        name = f"exactly_{next(self._numbers)}"
        count = self.run(
            f"create temp table {name} as select {key}, {content} from ({rows})", params
        )
        if count:
            self.conditions[table] += f" or ({key}, {content}) in (from {name})"
        return count

    def add_calls(self) -> None:
        """The calls that produced or judged the marked rows, which hold their text."""
        self.run(f"""insert into marked select id, 'logs' from {self.now.stored("logs")}
            where {is_marked("results", "result_id")}""")
        self.add_steps()
        self.add_judges_calls()

    def add_steps(self) -> None:
        """Those of marked results and logs, and of events and sessions that keep no log."""
        logs, goes = self.now.stored("logs"), is_marked("logs")
        emptied = "select {} as key from {} where key is not null group by key having bool_and({})"
        self.run(f"""insert into marked select key, 'sessions'
            from ({emptied.format(SESSION_OF_LOG, logs, goes)})""")
        self.run(f"""insert into marked select id, 'steps' from {self.now.stored("steps")}
            where not {is_marked("steps")} and ({is_marked("results", "result_id")}
                or {is_marked("logs", "log_id")} or result_id is null and (
                    {is_marked("sessions", "session_id")}
                    or event_id in ({emptied.format("event_id", logs, goes)})))""")

    def add_judges_calls(self) -> None:
        """Each names the row that it judged, and any that it was compared with."""
        quoting = f"""select id, unnest(metadata ->> '$.{QUOTED_ROWS}[*]') as quoted
            from {self.now.stored("evaluator_logs")} where contains(metadata, '{QUOTED_ROWS}')"""
        calls = f"""insert into marked select id, 'evaluator_logs'
            from {self.now.stored("evaluator_logs")} where not {is_marked("evaluator_logs")} and (
                result_id in (select id from marked)
                or {is_marked("results", "(metadata ->> 'other_result_id')")}
                or id in (select id from ({quoting}) where quoted in (select id from marked)))"""
        while self.run(calls):  # A judge's call may have been judged in turn.
            pass

    def add_gone(self, rows: str) -> None:
        """Those of a query's `id` and `row_table` that no row will have, for what they leave."""
        for table in schema.with_ids():
            self.run(f"""insert into marked select distinct id, row_table from ({rows})
                anti join {self.staying(table)} using (id) where row_table = '{table}'""")

    def add_deleted(self, stored_tombstones: str, ids: str, reach: int) -> int:
        """What was deleted before, under a query's `id`s, and what has been said of it since.

        Call it for `ROW_AND_CALLS` first. It returns how many deleted rows it found.
        """
        in_force = f"from ({tombstones.in_force(stored_tombstones, ids)}) where reach = {reach}"
        if not self.run(f"create or replace temp table met as {in_force}"):
            return 0
        count = 0
        for table in schema.stored():
            met = f"(from met where row_table = '{table}')"
            if self.count(met):
                count += self.add_exactly(
                    table, tombstones.rows_of(met, table, self.now.stored(table))
                )
        self.add_gone("from met")
        if reach == tombstones.ROW_AND_CALLS:
            self.add_calls()
        return count

    def count(self, rows: str, condition: str = "true") -> int:
        """How many of some rows meet a condition."""
        return self.run(f"select count(*) from {rows} where {condition}")

    def counts(self) -> dict[str, int]:
        """How many rows would go from each table that users see."""
        shown = {t: self.conditions[t] for t in (*schema.with_ids(), "metrics", "feedback")}
        return {table: self.count(self.now.stored(table), sql) for table, sql in shown.items()}

    def ids(self) -> Iterator[str]:
        """The ids of the logs and results that would go."""
        for batch in self.now.db.sql("select id from marked").to_arrow_reader(100_000):
            yield from batch["id"].to_pylist()

    def files(self) -> set[str]:
        """The hashes of the images and other files that only rows which are to go refer to."""
        if not (stored := files.stored(self.now.folder)):
            return set()
        going = {
            t: f"(from {self.now.stored(t)} where {sql})" for t, sql in self.conditions.items()
        }
        if theirs := stored.intersection(files.referred_to(self.now.db, going)):
            staying = {table: self.staying(table) for table in self.conditions}
            theirs -= files.referred_to(self.now.db, staying).keys()
        return theirs

    def prompt_versions(self) -> list[str]:
        """The versions of prompts that only results which are to go were run with."""
        found = self.now.db.execute(f"""select prompt_version from {self.now.stored("results")}
            where prompt_version is not null group by 1 having bool_and({is_marked("results")})""")
        return [version for (version,) in found.fetchall()]

    def write(self, table: str, rows: str, replaces: frozenset[str] = frozenset()) -> None:
        """Write a file that is to be published with the deletion."""
        if (
            parts.write_query(self.now.db, rows, self._draft, replaces=replaces, table=table)
            or replaces
        ):
            parts.add_to_batch(self._draft, self._batch, table, replaces)

    def write_tombstones(self, reach: int) -> None:
        """Record the rows that are to go."""
        going = (
            tombstones.for_rows(table, f"{self.now.stored(table)} where {condition}", reach)
            for table, condition in self.conditions.items()
            if self.count(self.now.stored(table), condition)
        )
        if rows := " union all ".join(going):
            self.write(schema.TOMBSTONES, rows)

    def tag_calls(self) -> None:
        """Add the name of their case to the calls of marked results, for calls that are to stay."""
        self.run(f"""create temp table marks as select id as result_id,
                json_object('{CLEANED_SCENARIO}', any_value(scenario)) as mark
            from {self.now.stored("results")} where {is_marked("results")} group by id""")
        marked = "if(mark is null, metadata, json_merge_patch(coalesce(metadata, '{}'), mark))"
        is_orphaned = "result_id in (select result_id from marks)"
        for table in (*CALLS, "steps"):
            for file, replaces in self._files_with(table, is_orphaned):
                calls = f"""select c.* replace ({marked}::varchar as metadata) from {file} as c
                    left join marks using (result_id) order by c.file_row_number"""
                self.write(table, calls, replaces)

    def publish(self) -> list[str]:
        """Remove the rows, all at once or not at all, and return the paths of the new files."""
        for sha256 in self.files():  # First: once the rows are gone, nothing leads to them.
            self.now.folder.remove(f"{files.FOLDER}/{sha256}")
        for table, condition in self.conditions.items():
            for file, replaces in self._files_with(table, condition):
                self.write(table, f"from {file} where ({condition}) is not true", replaces)
        if not self._batch.exists():
            return []
        paths = list(map(batch_path, self._batch.iterdir()))
        raise_if_interrupted()
        self.now.folder.publish(self._batch)
        return paths

    def _files_with(self, table: str, condition: str) -> Iterator[tuple[str, frozenset[str]]]:
        """SQL for each file that has such rows, and what a file in its place must replace."""
        listing = self._listings[table]
        for name in self.now.files[table]:
            file = self.now.folder.scan(table, [name])
            if self.count(file, condition):
                listing.verify(name)
                yield file, listing.replaces(name)
