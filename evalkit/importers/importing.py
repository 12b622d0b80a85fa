"""Importing whatever a source holds, by recognizing each file's format."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import pandas as pd

from evalkit.core.errors import InputError
from evalkit.core.progress import progress
from evalkit.importers import scores
from evalkit.importers.files import PathLike, check_gzip, find_files, is_gzip
from evalkit.importers.formats import recognize_file, recognize_table
from evalkit.importers.formats.format import Format, Row
from evalkit.importers.job import Job, Outcome
from evalkit.importers.names import looks_like_results
from evalkit.importers.options import Options
from evalkit.importers.problems import Problems
from evalkit.importers.tables.any_file import read_table
from evalkit.importers.tables.objects import Spool
from evalkit.importers.tables.table import Reading, Table, Work
from evalkit.importers.tables.typed import read_frame
from evalkit.store.store import Store

Source = PathLike | Sequence[PathLike] | pd.DataFrame | Sequence[Mapping[str, Any]]


def import_source(store: Store, source: Source, table: str | None, options: Options) -> Outcome:
    """Import into "logs" or "results", or with None, into whichever the source holds."""
    metrics = scores.declared(options.metrics)
    items = _items(source)
    formats = [_recognize(item, options) for item in items]
    with store.staging() as stage:
        if table is None:
            scratch = Work(stage.db, stage.folder / "peek", options, Problems(skip=True))
            table = _table_for(scratch, items[0], formats[0])
        store.check_metric_names(metrics, table)
        job = Job(store, stage, table, options)
        by_format = defaultdict(list)
        with _counting(len(items)) as count:
            for item, format in zip(items, formats, strict=True):
                if format:
                    by_format[format].append(Path(_name(item)))
                    continue
                with job.work.naming(_name(item)):
                    read = job.add(functools.partial(_read, job.work, table, item))
                job.outcome.sources[read.name] = read.format
                count(1)
            for format, paths in by_format.items():
                _add_format(job, format, paths)
                count(len(paths))
            with job.work.naming(_name(items[0])):
                outcome = job.publish()
    if outcome.metrics:
        store.prepare(table, outcome.metrics)
    return outcome


def add_rows(job: Job, name: str, format: Format, rows: Iterable[Row]) -> None:
    """Add what a format's reader found. The user's arguments apply to the table asked for."""
    work, asked = job.work, job.outcome.table
    spools: dict[str, Spool] = defaultdict(lambda: Spool(work))
    for table, values, place in rows:
        if table == "datasets":
            job.datasets.append(values)
        elif table == "repeats":
            job.outcome.duplicates += 1
        elif asked == "results" or table != "results":
            kept = {key: value for key, value in values.items() if value is not None}
            if asked != "results":
                kept.pop("result_id", None)
            spools[table].add(kept, place)
    beside = dataclasses.replace(work, options=Options(prices=work.options.prices))
    for table, spool in spools.items():
        found = spool.table(name, format.name)
        found = found if format.open_ended else dataclasses.replace(found, known={})
        job.add_table(found, table, work if table == asked else beside)
    if asked not in spools and not work.problems.skipped and not job.datasets:
        work.problems.note(f"{name} holds no {'results' if asked == 'results' else 'model calls'}.")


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


def _add_format(job: Job, format: Format, paths: list[Path]) -> None:
    name = str(paths[0]) + (f" and {len(paths) - 1} more" if len(paths) > 1 else "")
    if job.outcome.table == "results" and format.table != "results":
        raise InputError(f"{name}: {format.name} files hold logs. Use import_logs.")
    with job.work.naming(name):
        add_rows(job, name, format, format.read(paths, job.work))
    job.outcome.sources |= dict.fromkeys(map(str, paths), format.name)


def _recognize(item: Path | pd.DataFrame, options: Options) -> Format | None:
    if isinstance(item, pd.DataFrame):
        return None
    if is_gzip(item):
        check_gzip(item)
    return recognize_file(item, options.encoding)


def _read(work: Work, into: str | None, item: Path | pd.DataFrame, reading: Reading) -> Table:
    if isinstance(item, pd.DataFrame):
        return recognize_table(read_frame(work, item, placed=reading is Reading.PLACED), into)
    return recognize_table(read_table(work, item, reading), into)


def _table_for(work: Work, item: Path | pd.DataFrame, format: Format | None) -> str:
    if format:
        return format.table
    work.folder.mkdir()
    with work.naming(_name(item)):
        try:
            table = _read(work, None, item, Reading.QUICK)
        except duckdb.Error:
            table = _read(work, None, item, Reading.PLACED)
    names = [*table.columns, *work.options.columns, *work.options.defaults]
    scored = table.known is None and bool(work.options.metrics)
    return "results" if scored or looks_like_results(names) else "logs"


def _name(item: Path | pd.DataFrame) -> str:
    return "The DataFrame" if isinstance(item, pd.DataFrame) else str(item)
