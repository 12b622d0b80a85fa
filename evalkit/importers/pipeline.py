"""One import, from its sources to the workspace: read, map, convert, deduplicate, publish."""

import dataclasses
import functools
import re
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import pandas as pd

from evalkit.core import stamps
from evalkit.core.errors import InputError
from evalkit.core.interrupts import raise_if_interrupted
from evalkit.core.metric import Definition
from evalkit.core.progress import progress
from evalkit.importers import corrections, logs, results, scores
from evalkit.importers.cells import SourceTable
from evalkit.importers.context import (
    FileRecord,
    ImportContext,
    ImportOptions,
    Problems,
    Reading,
    scan,
)
from evalkit.importers.files import PathLike, check_gzip, find_files, is_gzip
from evalkit.importers.formats import (
    chosen_format,
    cloudflare,
    export,
    known_formats,
    openrouter,
    recognize,
)
from evalkit.importers.formats.format import KEY_MARK, Format, FormatReader
from evalkit.importers.frames import ArrowFrame, as_dataframe
from evalkit.importers.json_tables import unwrapped
from evalkit.importers.mapping import ColumnMapping, map_columns
from evalkit.importers.names import looks_like_results
from evalkit.importers.parts import Converted, ScratchFiles
from evalkit.importers.tables import (
    Outline,
    Source,
    name_of,
    read_table,
    use_placed_table,
    use_table,
)
from evalkit.store.selection import Selection
from evalkit.store.snapshot import Snapshot
from evalkit.store.staging import Stage, staging
from evalkit.store.store import Store
from evalkit.store.views import POSITION

ImportSource = (
    PathLike
    | Sequence[PathLike]
    | pd.DataFrame
    | ArrowFrame
    | Sequence[Mapping[str, Any]]
    | Mapping[str, Any]
)
_FEW_ROWS = 5000
_SMALL_FILE_BYTES = 1 << 17
_ROWS = {"logs": logs.log_rows, "steps": logs.step_rows, "results": results.result_rows}


@dataclass
class ImportOutcome:
    """What an import did.

    Attributes:
        table: "logs", "results" or "steps".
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
        self.ctx = ImportContext(stage.db, stage.folder, options, problems)
        # The user's arguments are about the table that was asked for, and not about the others.
        self._beside = dataclasses.replace(self.ctx, options=ImportOptions(prices=options.prices))
        self._files = ScratchFiles(self.ctx)
        self.outcome = ImportOutcome(table, skipped=problems.skipped, notes=problems.notes)
        self._datasets: list[tuple[str, Sequence[Mapping[str, Any]], dict[str, Any]]] = []
        self._definitions: dict[str, Definition] = {}
        self._store = store
        self._stage = stage
        self._parts: dict[str, list[Converted]] = defaultdict(list)
        self._positions: dict[tuple[str, ...], list[tuple[int]]] = {}

    def add_table(self, sources: Sequence[Source]) -> None:
        """Convert a file of rows, a DataFrame, or files that are written alike."""
        asked = self.outcome.table

        def convert(table: SourceTable) -> None:
            into = table.exported or asked
            if into == "sessions":
                raise InputError(
                    f"{table.name} is an export of sessions, which are worked out from logs. "
                    "Export and import their logs."
                )
            if into not in (asked, "steps"):
                raise InputError(f"{table.name} is an export of {into}. Use import_{into}.")
            self._convert(self.ctx if into == asked else self._beside, into, table)
            format = f"OpenRouter {table.format}" if table.meant else table.format
            self.outcome.sources |= dict.fromkeys(map(name_of, sources), format)

        read = functools.partial(_read, self.ctx, asked, sources)
        if len(sources) == 1:
            with self.ctx.naming(name_of(sources[0])):
                return use_table(self.ctx, read, convert)
        try:  # Planning the query takes longer than running it on a small file.
            with self.ctx.one_thread(_are_small(sources)):
                return convert(read(Reading.QUICK))
        except (duckdb.Error, InputError):
            raise_if_interrupted()
        # Each half is tried by itself, which ends at the files that need a slower reading.
        self.add_table(sources[: len(sources) // 2])
        return self.add_table(sources[len(sources) // 2 :])

    def add_format(self, format: Format, paths: Sequence[Source]) -> None:
        """Convert what a format finds in some files."""
        ctx, asked, title = self.ctx, self.outcome.table, format.title or format.name
        name = name_of(paths[0]) + (f" and {len(paths) - 1} more" if len(paths) > 1 else "")
        if asked == "results" and format.holds != "results":
            raise InputError(f"{name}: {title} files hold logs. Use import_logs.")
        reader = FormatReader(ctx, paths, takes_results=asked == "results")
        with ctx.naming(name):
            try:
                format.read(reader)
                tables = {into: rows.table(name, title) for into, rows in reader._tables.items()}
            finally:
                for rows in reader._tables.values():
                    rows.close()
            for into, table in tables.items():
                table = table if format.matches_columns else dataclasses.replace(table, known={})
                convert = functools.partial(
                    self._convert, ctx if into == asked else self._beside, into
                )
                use_placed_table(ctx, table, convert)
        self._datasets += reader._datasets
        self.outcome.sources |= dict.fromkeys(map(name_of, paths), title)
        if not (asked in reader._tables or ctx.problems.skipped or reader._datasets):
            ctx.problems.note(f"{name} holds no {'model calls' if asked == 'logs' else asked}.")

    def _convert(self, ctx: ImportContext, into: str, table: SourceTable) -> None:
        kind = "logs" if into == "evaluator_logs" else into
        mapping = map_columns(ctx, table, kind)
        rows = _ROWS[kind](ctx, mapping)
        rows = self._files.taken_out(
            into, rows, {*mapping.fields, *ctx.options.defaults, "metadata"}
        )
        is_staged = into == self.outcome.table == "logs" and not mapping.scored and table.files == 1
        if is_staged:  # Most logs need no second pass.
            path = self._stage.write(
                into, rows, unique=["id"], complete=True, is_short=table.has_short_rows
            )
        else:
            path = ctx.save(rows)
        self._definitions |= table.definitions
        self._parts[into].append(Converted.of(mapping, path, ctx.options, is_staged))
        if into == self.outcome.table:
            self._describe(mapping)
        if into == "results" and mapping.table.known is None and not mapping.scores:
            scores.note_unread(ctx, mapping)

    def publish(self) -> ImportOutcome:
        """Add everything to the workspace."""
        outcome, ctx = self.outcome, self.ctx
        # From here on, a long list of values is one of stored rows, and is better joined.
        ctx.db.execute("SET disabled_optimizers = 'common_subexpressions'")
        final_results, staged = None, {}
        if parts := self._parts.get("results"):
            final_results = staged["results"] = self._stage_results(parts)
            outcome.replaced = self._count_replaced(final_results)
        for table in ("logs", "evaluator_logs"):
            if parts := self._parts.get(table):
                staged[table] = self._stage_logs(table, parts, final_results)
        if parts := self._parts.get("steps"):
            self._stage_steps(parts, final_results)
        self._stage.add_files(self._files.found())
        read = [part.path for part in self._parts[outcome.table]]
        [count] = ctx.row(f"SELECT count(*) FROM {scan(read)}") if read else [0]
        with self._stage.stored() as now:
            for table, rows in staged.items():
                exported = any(part.exported for part in self._parts[table])
                if stored := self._stored_among(now, table, rows):
                    corrections.correct(ctx, self._stage, now, table, rows, stored, exported)
            counts = self._stage.publish()
        outcome.added = counts[outcome.table].added
        outcome.duplicates += count - outcome.added
        outcome.beside = {
            table: done.added
            for table, done in counts.items()
            if done.added and table not in (outcome.table, "feedback")
        }
        for dataset in self._datasets:
            self._save_dataset(*dataset)
        return outcome

    def _save_dataset(
        self, name: str, filters: Sequence[Mapping[str, Any]], origin: dict[str, Any]
    ) -> None:
        documents, note = self._store.documents, self.ctx.problems.note
        existing = documents.get("datasets", name)
        if existing and not (origin and origin.items() <= existing.items()):
            return note(f"The dataset {name!r} was left out: another has that name.")
        try:
            rows = functools.reduce(Selection.matching, filters, Selection(self._store, "logs"))
        except (LookupError, TypeError, ValueError) as error:
            return note(f"The dataset {name!r} was left out, as a filter does not fit: {error}")
        documents.put("datasets", name, rows.dump() | origin | {"saved_at": stamps.now()})
        return self.outcome.datasets.append(name)

    def _stage_results(self, parts: list[Converted]) -> str:
        with self._stage.stored() as now:
            rows = results.settle_results(self.ctx, parts, now)
        self._stage.write("results", rows, unique=["id"])
        self._stage_metrics("results", parts, rows)
        if any(part.has_runs for part in parts):
            runs = results.run_rows(self.ctx, rows)
            self._stage.write("runs", runs, unique=results.SAME_RECORD)
        return rows

    def _stage_logs(self, table: str, parts: list[Converted], linked: str | None) -> str:
        read = f"SELECT * FROM {scan([part.path for part in parts])}"
        with self._stage.stored() as now:
            among = functools.partial(self._stored_among, now, table, read)
            logs.refuse_clashes_with(self.ctx, parts, among)
            stored = self._files.comparable(table, now.stored(table)) if now.files[table] else None
            settled = logs.settle_logs(self.ctx, parts, stored)
        rows = settled or read
        if self.outcome.table == "results":
            rows = _linked(rows, linked)
        if settled or not all(part.is_staged for part in parts):
            for part in parts:
                self._stage.discard(part.path)
            self._stage.write(table, rows, unique=["id"])
        self._stage_metrics(table, parts, rows)
        return rows

    def _stored_among(self, now: Snapshot, table: str, rows: str) -> str | None:
        """SQL for stored rows that include all with the ids of these, if there are any."""
        if not now.files[table]:
            return None
        # Ids first, so that only the row groups that hold one have their text unpacked.
        if (asked := (rows, *now.files[table])) not in self._positions:
            self._positions[asked] = self.ctx.db.execute(f"""
                SELECT {POSITION} FROM {now.with_positions(table)}
                SEMI JOIN ({rows}) USING (id) LIMIT {_FEW_ROWS}""").fetchall()
        if 0 < len(found := self._positions[asked]) < _FEW_ROWS:
            now = now.at_positions(table, [position for (position,) in found])
        return self._files.comparable(table, now.stored(table)) if found else None

    def _stage_steps(self, parts: list[Converted], linked: str | None) -> None:
        rows = logs.settle_steps(self.ctx, parts)
        if self.outcome.table == "results":
            rows = _linked(rows, linked)
        self._stage.write("steps", rows, unique=["id"])
        self._stage_metrics("steps", parts, rows)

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
    metrics, items = scores.declared(options.metrics), _items(source, table, options)
    with staging(store) as stage:
        table = table or _table_for(stage, options, items[0])
        if table == "steps" and items[1:]:  # They come along with any other table.
            table = _table_for(stage, options, items[-1])
        store.check_metric_names(metrics, table)
        pipeline = Pipeline(store, stage, table, options)
        count = sum(len(sources) for sources, _ in items)
        # One file needs no bar, which takes time to load.
        with progress("Importing", count, "files") if count > 1 else nullcontext() as bar:
            for sources, format in sorted(items, key=lambda item: item.format is not None):
                if format:
                    pipeline.add_format(format, sources)
                else:
                    pipeline.add_table(sources)
                if bar is not None:
                    bar.update(len(sources))
            with pipeline.ctx.naming(name_of(items[0].sources[0])):
                outcome = pipeline.publish()
    if outcome.metrics:
        store.prepare(table, outcome.metrics)
    return outcome


class _Item(NamedTuple):
    """Sources that are read together, with their format if they are no plain tables."""

    sources: list[Source]
    format: Format | None


def _items(given: Any, table: str | None, options: ImportOptions) -> list[_Item]:
    """The files of each format, and each run of plain tables that are written alike."""
    chosen = None if options.format is None else chosen_format(options.format)
    # Such SQL gives each file values of its own.
    by_file = re.search(
        r"(?i)filename|\bover\b|select", " ".join(filter(None, options.columns.values()))
    )
    items, last = list[_Item](), None
    for source in _sources(
        given, [chosen] if chosen else [] if options.format else known_formats()
    ):
        found = chosen or recognize(source, options, table)
        if isinstance(found, Outline):
            same = items[-1:] if found.layout and found == last and not by_file else []
        else:
            same = [item for item in items if item.format is found]
        if same:
            same[0].sources.append(source)
        else:
            items.append(_Item([source], None if isinstance(found, Outline) else found))
        last = found
    return items


def _sources(given: Any, formats: Sequence[Format]) -> Sequence[Source]:
    if isinstance(given, Mapping):  # Such as the dict that Azure's evaluate() returns.
        rows = [row.value for row in unwrapped(FileRecord(dict(given), "the dict"))]
        given = given if rows == [given] else rows
    if isinstance(given, list | tuple) and given and all(isinstance(x, Mapping) for x in given):
        given = pd.DataFrame(given, dtype=object)
    if isinstance(given := as_dataframe(given), pd.DataFrame):
        if len(formats) == 1 and not formats[0].has_columns(list(map(str, given.columns))):
            raise InputError(f"The format {formats[0].name!r} reads files. Save the rows as one.")
        return [given]
    paths = find_files(given, [ending for format in formats for ending in format.endings])
    for path in filter(is_gzip, paths):
        check_gzip(path)
    return paths


def _read(
    ctx: ImportContext, into: str | None, sources: Sequence[Source], reading: Reading
) -> SourceTable:
    """A table, with what is known of its columns if evalkit or a gateway wrote it."""
    table = read_table(ctx, sources, reading)
    if ctx.options.format:
        return table
    if (known := export.recognize(table)) or into == "results":
        return known or table
    return cloudflare.recognize(table) or openrouter.recognize(ctx, table) or table


def _table_for(stage: Stage, options: ImportOptions, item: _Item) -> str:
    if item.format:
        return item.format.holds
    source = item.sources[0]
    ctx = ImportContext(
        stage.db, Path(tempfile.mkdtemp(dir=stage.folder)), options, Problems(skip=True)
    )
    with ctx.naming(name_of(source)):
        table = use_table(ctx, functools.partial(_read, ctx, None, [source]), lambda table: table)
    if table.exported:
        return "logs" if table.exported == "sessions" else table.exported
    names = [*table.columns, *options.columns, *options.defaults]
    scored = table.known is None and bool(options.metrics)
    return "results" if scored or looks_like_results(names) else "logs"


def _are_small(sources: Sequence[Source]) -> bool:
    sizes = [source.stat().st_size for source in sources if isinstance(source, Path)]
    return sum(sizes) < len(sizes) * _SMALL_FILE_BYTES


def _linked(rows: str, results: str | None) -> str:
    """SQL for logs or steps with the id that their result was given, in place of its key."""
    results = results or "SELECT '' AS source_id, '' AS id"
    ids = f"SELECT source_id, min(id) AS id FROM ({results}) GROUP BY source_id"
    is_key = f"starts_with(own.result_id, '{KEY_MARK}')"
    return f"""SELECT own.* REPLACE (if({is_key}, result.id, own.result_id) AS result_id)
        FROM ({rows}) AS own LEFT JOIN ({ids}) AS result ON own.result_id = result.source_id"""
