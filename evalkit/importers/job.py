"""One import, from its sources to the workspace. It lands whole or not at all."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import duckdb

from evalkit.core.interrupts import raise_if_interrupted
from evalkit.core.metric import Definition
from evalkit.importers import corrections, logs, results, run_details, scores
from evalkit.importers.cloudflare.datasets import save_datasets
from evalkit.importers.expressions import UnknownColumnError
from evalkit.importers.mapping import ColumnMapping, map_columns
from evalkit.importers.options import Options
from evalkit.importers.parts import Part
from evalkit.importers.problems import Problems
from evalkit.importers.tables.table import Reading, Table, Work, scan
from evalkit.store.selection import Selection
from evalkit.store.staging import Stage
from evalkit.store.store import Store


@dataclass
class Outcome:
    """What an import did.

    Attributes:
        table: "logs" or "results".
        added: How many rows were new.
        duplicates: How many were in the workspace already, or came twice.
        replaced: How many earlier results are no longer current.
        sources: The format of each file.
        mapping: What became of the columns, as pairs of ours and the source's.
        metrics: The names of the metrics.
        higher_is_better: The direction of each metric that has numbers.
        datasets: The names of the datasets that were saved.
        beside: How many new rows went to other tables.
        skipped: The file, place and problem of each bad row.
        notes: What else the user should know.
    """

    table: str
    added: int = 0
    duplicates: int = 0
    replaced: int = 0
    sources: dict[str, str] = field(default_factory=dict)
    mapping: list[tuple[str, str]] = field(default_factory=list)
    metrics: list[str] = field(default_factory=list)
    higher_is_better: dict[str, bool] = field(default_factory=dict)
    datasets: list[str] = field(default_factory=list)
    beside: dict[str, int] = field(default_factory=dict)
    skipped: list[tuple[str, str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Job:
    """Gathers tables for a workspace, then publishes them together."""

    def __init__(self, store: Store, stage: Stage, table: str, options: Options) -> None:
        problems = Problems(options.skip_bad_rows)
        # This optimizer would hoist the rarely needed branches out of each CASE.
        stage.db.execute("SET disabled_optimizers = 'common_subexpressions'")
        self.work = Work(stage.db, stage.folder, options, problems)
        self.outcome = Outcome(table, skipped=problems.skipped, notes=problems.notes)
        self.datasets: list[dict[str, Any]] = []
        self._definitions: dict[str, Definition] = {}
        self._store = store
        self._stage = stage
        self._parts: dict[str, list[Part]] = defaultdict(list)

    def add(self, read: Callable[[Reading], Table], reading: Reading = Reading.QUICK) -> Table:
        """Convert a source, given a function that reads it.

        The reading without places is several times as fast. If it meets anything that it cannot
        take, the other reading either copes or names the place.
        """
        table = None
        try:
            table = read(reading)
            self.add_table(table, self.outcome.table, self.work)
        except (duckdb.Error, UnknownColumnError) as error:
            raise_if_interrupted()
            unknown = isinstance(error, UnknownColumnError)
            if table and table.sampled and (unknown or "has unknown key" in str(error)):
                return self.add(read, Reading.ALL_KEYS)
            if unknown or reading is Reading.PLACED or (table and table.placed):
                raise
            return self.add(read, Reading.PLACED)
        return table

    def add_table(self, table: Table, into: str, work: Work) -> None:
        """Convert rows for one of the workspace's tables."""
        mapping = map_columns(work, table, "results" if into == "results" else "logs")
        if into == "results":
            path = work.save(results.result_rows(work, mapping))
        elif mapping.scored or into != self.outcome.table:
            path = work.save(logs.log_rows(work, mapping))
        else:  # Most logs need no second pass, so these are staged at once.
            path = self._stage.write(
                into, logs.log_rows(work, mapping), unique=["id"], complete=True
            )
        self._definitions |= table.definitions
        self._parts[into].append(Part.of(mapping, path, work.options))
        if into == self.outcome.table:
            self._describe(mapping)
        if into == "results" and mapping.table.known is None and not mapping.scores:
            scores.note_unread(work, mapping)

    def publish(self) -> Outcome:
        """Add everything to the workspace."""
        outcome, work = self.outcome, self.work
        final_results, staged = None, {}
        if parts := self._parts.get("results"):
            final_results = staged["results"] = self._stage_results(parts)
            outcome.replaced = self._count_replaced(final_results)
        for table in ("logs", "evaluator_logs"):
            if parts := self._parts.get(table):
                staged[table] = self._stage_logs(table, parts, final_results)
        read = [part.path for part in self._parts[outcome.table]]
        [count] = work.row(f"SELECT count(*) FROM {scan(read)}") if read else [0]
        with self._stage.stored() as now:
            for table, rows in staged.items():
                exported = any(part.exported for part in self._parts[table])
                corrections.correct(work, self._stage, now, table, rows, exported=exported)
            counts = self._stage.publish()
        outcome.added = counts[outcome.table].added
        outcome.duplicates += count - outcome.added
        outcome.beside = {
            table: done.added
            for table, done in counts.items()
            if done.added and table not in (outcome.table, "feedback")
        }
        outcome.datasets = save_datasets(self._store, self.datasets, work.problems)
        return outcome

    def _stage_results(self, parts: list[Part]) -> str:
        with self._stage.stored() as now:
            given = f"SELECT id FROM {scan([part.path for part in parts])}"
            self.work.db.execute(f"""CREATE TEMP TABLE earlier AS
                SELECT id, {results.KEY} FROM {now.stored("results")} WHERE id IN ({given})""")
        rows = results.settle_results(self.work, parts, "earlier")
        self._stage.write("results", rows, unique=["id"])
        self._stage_metrics("results", parts, rows)
        if any(part.has_runs for part in parts):
            runs = run_details.run_rows(self.work, rows)
            self._stage.write("runs", runs, unique=run_details.SAME_RECORD)
        return rows

    def _stage_logs(self, table: str, parts: list[Part], linked: str | None) -> str:
        with self._stage.stored() as now:
            logs.refuse_clashes_with(self.work, parts, now, table)
            stored = now.stored(table) if now.files[table] else None
            settled = logs.settle_logs(self.work, parts, stored)
        rows = settled or f"SELECT * FROM {scan([part.path for part in parts])}"
        if table != self.outcome.table:
            rows = _linked(rows, linked)
        if settled or table != self.outcome.table or any(part.scored for part in parts):
            for part in parts:
                self._stage.discard(part.path)
            self._stage.write(table, rows, unique=["id"])
        self._stage_metrics(table, parts, rows)
        return rows

    def _stage_metrics(self, table: str, parts: list[Part], rows: str) -> None:
        if not any(part.scored for part in parts):
            return
        stored = Selection(self._store, table).definitions()
        for name, definition in self._definitions.items():
            stored[name] = [definition]
        long, directions = scores.metric_rows(self.work, rows, table, stored)
        self.outcome.higher_is_better |= directions
        if long:
            path = self._stage.write("metrics", long, unique=scores.SAME_SCORE)
            self._restore_definitions(path)
            names = self.work.row(
                f"SELECT list(DISTINCT metric ORDER BY metric) FROM {scan([path])}"
            )
            self.outcome.metrics += names[0]

    def _restore_definitions(self, staged: Path) -> None:
        with self._stage.stored() as now:
            if again := scores.defined_back(self.work, staged, now.stored("metrics")):
                self._stage.write("metrics", again)

    def _count_replaced(self, rows: str) -> int:
        same = " AND ".join(
            f"rows.{n} IS NOT DISTINCT FROM new.{n}" for n in results.KEY.split(", ")
        )
        with self._stage.stored() as now:
            if not now.files["results"]:
                return 0
            self.work.db.execute(f"""CREATE TEMP TABLE arriving AS SELECT {results.KEY}
                FROM ({rows}) ANTI JOIN {now.stored("results")} USING (id)""")
            count = f"SELECT count(*) FROM rows SEMI JOIN arriving AS new ON {same}"
            sql, _ = Selection(self._store, "results").compile(now, count)
            return int(self.work.row(sql)[0])

    def _describe(self, mapping: ColumnMapping) -> None:
        known = mapping.table.known is not None
        pairs = [
            (ours, source.name + (f" × {source.factor:g}" if source.factor != 1 else ""))
            for ours, source in (mapping.fields | mapping.scores).items()
            if not (known and ours == source.name)
        ]
        pairs += [(ours, "defaults=") for ours in self.work.options.defaults]
        pairs += [("metadata", name) for name in mapping.extras if not known]
        self.outcome.mapping += [pair for pair in pairs if pair not in self.outcome.mapping]


def _linked(rows: str, linked: str | None) -> str:
    """SQL for logs whose `result_id` is the id that their result was given, not the source's."""
    if linked is None:
        return f"SELECT * REPLACE (NULL AS result_id) FROM ({rows})"
    ids = f"SELECT source_id, min(id) AS id FROM ({linked}) GROUP BY source_id"
    return f"""SELECT log.* REPLACE (result.id AS result_id) FROM ({rows}) AS log
        LEFT JOIN ({ids}) AS result ON log.result_id = result.source_id"""
