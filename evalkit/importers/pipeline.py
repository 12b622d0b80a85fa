"""One import, from its sources to the workspace: read, map, convert, deduplicate, publish."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import duckdb
import pandas as pd

from evalkit.core.errors import InputError
from evalkit.core.interrupts import raise_if_interrupted
from evalkit.core.metric import Definition
from evalkit.core.progress import progress
from evalkit.core.stamps import now
from evalkit.importers import corrections, logs, results, scores
from evalkit.importers.cells import Reading, SourceTable
from evalkit.importers.context import ImportContext, ImportOptions, Problems, scan
from evalkit.importers.files import PathLike, check_gzip, find_files, is_gzip
from evalkit.importers.formats import recognize_file, recognize_table
from evalkit.importers.formats.cloudflare import USUAL
from evalkit.importers.formats.format import Format, Row
from evalkit.importers.mapping import ColumnMapping, UnknownColumnError, map_columns
from evalkit.importers.names import looks_like_results
from evalkit.importers.parts import Converted
from evalkit.importers.tables import ObjectTable, read_frame, read_table
from evalkit.store import filters
from evalkit.store.selection import Selection
from evalkit.store.staging import Stage
from evalkit.store.store import Store

# Importing whatever a source holds, by recognizing each file's format

ImportSource = PathLike | Sequence[PathLike] | pd.DataFrame | Sequence[Mapping[str, Any]]


@dataclass
class ImportOutcome:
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


class Pipeline:
    """Gathers tables for a workspace, then publishes them together."""

    def __init__(self, store: Store, stage: Stage, table: str, options: ImportOptions) -> None:
        problems = Problems(options.skip_bad_rows)
        # This optimizer would hoist the rarely needed branches out of each CASE.
        stage.db.execute("SET disabled_optimizers = 'common_subexpressions'")
        self.ctx = ImportContext(stage.db, stage.folder, options, problems)
        self.outcome = ImportOutcome(table, skipped=problems.skipped, notes=problems.notes)
        self.datasets: list[dict[str, Any]] = []
        self._definitions: dict[str, Definition] = {}
        self._store = store
        self._stage = stage
        self._parts: dict[str, list[Converted]] = defaultdict(list)

    def add(
        self, read: Callable[[Reading], SourceTable], reading: Reading = Reading.QUICK
    ) -> SourceTable:
        """Convert a source, given a function that reads it.

        The reading without places is several times as fast. If it meets anything that it cannot
        take, the other reading either copes or names the place.
        """
        table = None
        try:
            table = read(reading)
            self.add_table(table, self.outcome.table, self.ctx)
        except (duckdb.Error, UnknownColumnError) as error:
            raise_if_interrupted()
            unknown = isinstance(error, UnknownColumnError)
            if table and table.sampled and (unknown or "has unknown key" in str(error)):
                return self.add(read, Reading.ALL_KEYS)
            if unknown or reading is Reading.PLACED or (table and table.placed):
                raise
            return self.add(read, Reading.PLACED)
        return table

    def add_table(self, table: SourceTable, into: str, ctx: ImportContext) -> None:
        """Convert rows for one of the workspace's tables."""
        mapping = map_columns(ctx, table, "results" if into == "results" else "logs")
        if into == "results":
            path = ctx.save(results.result_rows(ctx, mapping))
        elif mapping.scored or into != self.outcome.table:
            path = ctx.save(logs.log_rows(ctx, mapping))
        else:  # Most logs need no second pass, so these are staged at once.
            path = self._stage.write(
                into, logs.log_rows(ctx, mapping), unique=["id"], complete=True
            )
        self._definitions |= table.definitions
        self._parts[into].append(Converted.of(mapping, path, ctx.options))
        if into == self.outcome.table:
            self._describe(mapping)
        if into == "results" and mapping.table.known is None and not mapping.scores:
            scores.note_unread(ctx, mapping)

    def publish(self) -> ImportOutcome:
        """Add everything to the workspace."""
        outcome, ctx = self.outcome, self.ctx
        final_results, staged = None, {}
        if parts := self._parts.get("results"):
            final_results = staged["results"] = self._stage_results(parts)
            outcome.replaced = self._count_replaced(final_results)
        for table in ("logs", "evaluator_logs"):
            if parts := self._parts.get(table):
                staged[table] = self._stage_logs(table, parts, final_results)
        read = [part.path for part in self._parts[outcome.table]]
        [count] = ctx.row(f"SELECT count(*) FROM {scan(read)}") if read else [0]
        with self._stage.stored() as now:
            for table, rows in staged.items():
                exported = any(part.exported for part in self._parts[table])
                corrections.correct(ctx, self._stage, now, table, rows, exported=exported)
            counts = self._stage.publish()
        outcome.added = counts[outcome.table].added
        outcome.duplicates += count - outcome.added
        outcome.beside = {
            table: done.added
            for table, done in counts.items()
            if done.added and table not in (outcome.table, "feedback")
        }
        outcome.datasets = save_datasets(self._store, self.datasets, ctx.problems)
        return outcome

    def _stage_results(self, parts: list[Converted]) -> str:
        with self._stage.stored() as now:
            given = f"SELECT id FROM {scan([part.path for part in parts])}"
            self.ctx.db.execute(f"""CREATE TEMP TABLE earlier AS
                SELECT id, {results.KEY} FROM {now.stored("results")} WHERE id IN ({given})""")
        rows = results.settle_results(self.ctx, parts, "earlier")
        self._stage.write("results", rows, unique=["id"])
        self._stage_metrics("results", parts, rows)
        if any(part.has_runs for part in parts):
            runs = results.run_rows(self.ctx, rows)
            self._stage.write("runs", runs, unique=results.SAME_RECORD)
        return rows

    def _stage_logs(self, table: str, parts: list[Converted], linked: str | None) -> str:
        with self._stage.stored() as now:
            logs.refuse_clashes_with(self.ctx, parts, now, table)
            stored = now.stored(table) if now.files[table] else None
            settled = logs.settle_logs(self.ctx, parts, stored)
        rows = settled or f"SELECT * FROM {scan([part.path for part in parts])}"
        if table != self.outcome.table:
            rows = _linked(rows, linked)
        if settled or table != self.outcome.table or any(part.scored for part in parts):
            for part in parts:
                self._stage.discard(part.path)
            self._stage.write(table, rows, unique=["id"])
        self._stage_metrics(table, parts, rows)
        return rows

    def _stage_metrics(self, table: str, parts: list[Converted], rows: str) -> None:
        if not any(part.scored for part in parts):
            return
        stored = Selection(self._store, table).definitions()
        for name, definition in self._definitions.items():
            stored[name] = [definition]
        long, directions = scores.metric_rows(self.ctx, rows, table, stored)
        self.outcome.higher_is_better |= directions
        if long:
            path = self._stage.write("metrics", long, unique=scores.SAME_SCORE)
            self._restore_definitions(path)
            names = self.ctx.row(
                f"SELECT list(DISTINCT metric ORDER BY metric) FROM {scan([path])}"
            )
            self.outcome.metrics += names[0]

    def _restore_definitions(self, staged: Path) -> None:
        with self._stage.stored() as now:
            if again := scores.defined_back(self.ctx, staged, now.stored("metrics")):
                self._stage.write("metrics", again)

    def _count_replaced(self, rows: str) -> int:
        same = " AND ".join(
            f"rows.{n} IS NOT DISTINCT FROM new.{n}" for n in results.KEY.split(", ")
        )
        with self._stage.stored() as now:
            if not now.files["results"]:
                return 0
            self.ctx.db.execute(f"""CREATE TEMP TABLE arriving AS SELECT {results.KEY}
                FROM ({rows}) ANTI JOIN {now.stored("results")} USING (id)""")
            count = f"SELECT count(*) FROM rows SEMI JOIN arriving AS new ON {same}"
            sql, _ = Selection(self._store, "results").compile(now, count)
            return int(self.ctx.row(sql)[0])

    def _describe(self, mapping: ColumnMapping) -> None:
        known = mapping.table.known is not None
        pairs = [
            (ours, source.name + (f" × {source.factor:g}" if source.factor != 1 else ""))
            for ours, source in (mapping.fields | mapping.scores).items()
            if not (known and ours == source.name)
        ]
        pairs += [(ours, "defaults=") for ours in self.ctx.options.defaults]
        pairs += [("metadata", name) for name in mapping.extras if not known]
        self.outcome.mapping += [pair for pair in pairs if pair not in self.outcome.mapping]


def import_source(
    store: Store, source: ImportSource, table: str | None, options: ImportOptions
) -> ImportOutcome:
    """Import into "logs" or "results", or with None, into whichever the source holds."""
    metrics = scores.declared(options.metrics)
    items = _items(source)
    formats = [_recognize(item, options) for item in items]
    with store.staging() as stage:
        if table is None:
            scratch = ImportContext(stage.db, stage.folder / "peek", options, Problems(skip=True))
            table = _table_for(scratch, items[0], formats[0])
        store.check_metric_names(metrics, table)
        pipeline = Pipeline(store, stage, table, options)
        by_format = defaultdict(list)
        with _counting(len(items)) as count:
            for item, format in zip(items, formats, strict=True):
                if format:
                    by_format[format].append(Path(_name(item)))
                    continue
                with pipeline.ctx.naming(_name(item)):
                    read = pipeline.add(functools.partial(_read, pipeline.ctx, table, item))
                pipeline.outcome.sources[read.name] = read.format
                count(1)
            for format, paths in by_format.items():
                _add_format(pipeline, format, paths)
                count(len(paths))
            with pipeline.ctx.naming(_name(items[0])):
                outcome = pipeline.publish()
    if outcome.metrics:
        store.prepare(table, outcome.metrics)
    return outcome


def add_rows(pipeline: Pipeline, name: str, format: Format, rows: Iterable[Row]) -> None:
    """Add what a format's reader found. The user's arguments apply to the table asked for."""
    ctx, asked = pipeline.ctx, pipeline.outcome.table
    spools: dict[str, ObjectTable] = defaultdict(lambda: ObjectTable(ctx))
    for table, values, place in rows:
        if table == "datasets":
            pipeline.datasets.append(values)
        elif table == "repeats":
            pipeline.outcome.duplicates += 1
        elif asked == "results" or table != "results":
            kept = {key: value for key, value in values.items() if value is not None}
            if asked != "results":
                kept.pop("result_id", None)
            spools[table].add(kept, place)
    beside = dataclasses.replace(ctx, options=ImportOptions(prices=ctx.options.prices))
    for table, spool in spools.items():
        found = spool.table(name, format.name)
        found = found if format.open_ended else dataclasses.replace(found, known={})
        pipeline.add_table(found, table, ctx if table == asked else beside)
    if asked not in spools and not ctx.problems.skipped and not pipeline.datasets:
        ctx.problems.note(f"{name} holds no {'results' if asked == 'results' else 'model calls'}.")


def _items(source: Any) -> list[Path | pd.DataFrame]:
    if isinstance(source, list | tuple) and source and all(isinstance(x, Mapping) for x in source):
        return [pd.DataFrame(source, dtype=object)]
    return [source] if isinstance(source, pd.DataFrame) else [*find_files(source)]


@contextmanager
def _counting(files: int) -> Iterator[Callable[[int], object]]:
    """A function that reports files as done. One file needs no bar, which takes time to load."""
    if files == 1:
        yield lambda _: None
        return
    with progress("Importing", files, "files") as bar:
        yield bar.update


def _add_format(pipeline: Pipeline, format: Format, paths: list[Path]) -> None:
    name = str(paths[0]) + (f" and {len(paths) - 1} more" if len(paths) > 1 else "")
    if pipeline.outcome.table == "results" and format.table != "results":
        raise InputError(f"{name}: {format.name} files hold logs. Use import_logs.")
    with pipeline.ctx.naming(name):
        add_rows(pipeline, name, format, format.read(paths, pipeline.ctx))
    pipeline.outcome.sources |= dict.fromkeys(map(str, paths), format.name)


def _recognize(item: Path | pd.DataFrame, options: ImportOptions) -> Format | None:
    if isinstance(item, pd.DataFrame):
        return None
    if is_gzip(item):
        check_gzip(item)
    return recognize_file(item, options.encoding)


def _read(
    ctx: ImportContext, into: str | None, item: Path | pd.DataFrame, reading: Reading
) -> SourceTable:
    if isinstance(item, pd.DataFrame):
        return recognize_table(read_frame(ctx, item, placed=reading is Reading.PLACED), into)
    return recognize_table(read_table(ctx, item, reading), into)


def _table_for(ctx: ImportContext, item: Path | pd.DataFrame, format: Format | None) -> str:
    if format:
        return format.table
    ctx.folder.mkdir()
    with ctx.naming(_name(item)):
        try:
            table = _read(ctx, None, item, Reading.QUICK)
        except duckdb.Error:
            table = _read(ctx, None, item, Reading.PLACED)
    names = [*table.columns, *ctx.options.columns, *ctx.options.defaults]
    scored = table.known is None and bool(ctx.options.metrics)
    return "results" if scored or looks_like_results(names) else "logs"


def _name(item: Path | pd.DataFrame) -> str:
    return "The DataFrame" if isinstance(item, pd.DataFrame) else str(item)


# One import, from its sources to the workspace. It lands whole or not at all


def _linked(rows: str, linked: str | None) -> str:
    """SQL for logs whose `result_id` is the id that their result was given, not the source's."""
    if linked is None:
        return f"SELECT * REPLACE (NULL AS result_id) FROM ({rows})"
    ids = f"SELECT source_id, min(id) AS id FROM ({linked}) GROUP BY source_id"
    return f"""SELECT log.* REPLACE (result.id AS result_id) FROM ({rows}) AS log
        LEFT JOIN ({ids}) AS result ON log.result_id = result.source_id"""


# Cloudflare's saved filters as saved datasets

GATEWAY = "cloudflare_gateway"  # The key in the metadata of a pulled log.
_COLUMNS = {
    "tokens": "tokens_total",
    "duration": "duration_ms",
    "metadata.key": "metadata_key",
    "metadata.value": "metadata_value",
}
_ORDERINGS = {"lt": filters.lt, "gt": filters.gt, "contains": filters.contains}


def save_datasets(store: Store, given: Iterable[dict[str, Any]], problems: Problems) -> list[str]:
    """Save each dataset under its name, and return the names. The user's own are never replaced."""
    saved = []
    for dataset in given:
        name = str(dataset.get("name") or dataset.get("id"))
        try:
            rows = _selection(store, dataset)
        except (LookupError, TypeError, ValueError) as error:
            problems.note(f"The dataset {name!r} was left out, as a filter does not fit: {error}")
            continue
        origin = {"cloudflare_id": dataset.get("id") or name}
        existing = store.documents.get("datasets", name)
        if existing and not origin.items() <= existing.items():
            problems.note(f"The dataset {name!r} was left out: another has that name.")
            continue
        store.documents.put("datasets", name, rows.dump() | origin | {"saved_at": now()})
        saved.append(name)
    return saved


def _selection(store: Store, dataset: dict[str, Any]) -> Selection:
    rows = Selection(store, "logs")
    if gateway := dataset.get("gateway_id"):
        # Only a pull knows a log's gateway, so logs from files count as any gateway's.
        rows = rows.where(metadata={GATEWAY: [gateway, None]})
    for given in dataset["filters"]:
        key, operator = given["key"], given["operator"]
        values = given["value"] if isinstance(given["value"], list) else [given["value"]]
        wanted: Any = [_value(key, value) for value in values]
        if operator not in ("eq", "neq"):
            wanted = [_ORDERINGS[operator](value) for value in wanted]
        if key in USUAL and any(_is_usual(key, operator, value) for value in values):
            wanted.append(None)  # The usual value is not stored.
        wanted = wanted[0] if len(wanted) == 1 else wanted
        wanted = filters.ne(wanted) if operator == "neq" else wanted
        if key in USUAL:
            key, wanted = "metadata", {key: wanted}
        rows = rows.matching({_COLUMNS.get(key, key): wanted})
    return rows


def _is_usual(key: str, operator: str, value: Any) -> bool:
    return str(value) in str(USUAL[key]) if operator == "contains" else bool(value == USUAL[key])


def _value(key: str, value: Any) -> Any:
    if key in ("success", "cached"):
        return str(value).lower() in ("true", "1")
    return (int(value or 0) or None) if key == "feedback" else value
