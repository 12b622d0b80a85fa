"""Verifying a workspace: every byte of its tables, and that they fit together."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from evalkit.core.errors import EvalkitError
from evalkit.store import files, id_lists, manifest, parts, schema
from evalkit.store.case_sets import CASE_SETS, CaseLog
from evalkit.store.deletion import orphans
from evalkit.store.label_queues import QueueRecord
from evalkit.store.listing import damaged
from evalkit.store.merge import DOCUMENT_KINDS
from evalkit.store.store import Store


def find_problems(store: Store) -> list[str]:
    """What is wrong, a sentence for each; empty if the workspace is sound."""
    with suppress(EvalkitError):  # It finishes what a kill left half done. Faults are listed below.
        store.flush()
    with store.exclusive():
        problems = list(_file_problems(store))
        if not problems:
            problems += _caught(partial(_check_manifest, store))
        if not problems:
            problems += _caught(partial(_check_rows, store))
        if not problems:
            problems += _missing_files(store)
    for kind in DOCUMENT_KINDS:
        problems += _caught(partial(store.documents.all, kind))
    if not problems:
        problems += _caught(partial(QueueRecord.all, store))
        for name in store.documents.all(CASE_SETS):
            problems += _caught(partial(CaseLog.read, store, name))
        problems += _evaluation_problems(store)
    return problems


def _file_problems(store: Store) -> Iterator[str]:
    # An older workspace that has only been read lacks the newer tables, and so do its views.
    views = store.folder.read("views.sql") or b""
    for table, listing in store.listings.items():
        names = store.folder.sizes(table)
        if f"'{table}/part-".encode() in views and parts.EMPTY not in names:
            yield (
                f"{table}/{parts.EMPTY} is missing, so other files may be too. Restore the folder "
                "from a backup, or copy that file from a new workspace."
            )
        for name in sorted(names):
            if parts.NAME.fullmatch(name):
                yield from _caught(partial(listing.verify, name))
            elif name.endswith(".parquet") and name != parts.EMPTY and not name.startswith("."):
                yield f"{table}/{name} is not one of evalkit's files. Move it out, then import it."


def _check_manifest(store: Store) -> None:
    if lost := manifest.missing(store.folder, store.listings):
        raise EvalkitError(
            "".join(f"{path} is missing.\n" for path in lost)
            + "Restore it from a backup, or accept the loss with ws.clean(orphans=True)."
        )
    if not store.read_only:
        with suppress(OSError):  # A full disk is no fault of the files.
            manifest.write(store.folder, store.listings)


def _check_rows(store: Store) -> None:
    with store.pinned_snapshot() as now:
        for table in schema.with_ids():
            query = f"select id from {now.stored(table)} group by id having count(*) > 1 limit 1"
            for (row_id,) in now.db.execute(query).fetchall():
                raise EvalkitError(
                    f"Some unlike {table} share an id, such as {row_id!r}, so they share metrics. "
                    "That happens when files are copied between workspaces by hand: take those "
                    "out, and import their rows with ids of their own."
                )
        for row_id, table in now.db.execute(f"{orphans(store, now)} limit 1").fetchall():
            raise EvalkitError(
                f"There are metrics or feedback for {table} that are gone, such as {row_id!r}, "
                f"so a file of {table}/ may be missing. Restore the folder from a backup, or "
                "accept the loss with ws.clean(orphans=True)."
            )


def _missing_files(store: Store) -> Iterator[str]:
    with store.pinned_snapshot() as now:
        wanted = files.referred_to(now.db, {table: now.stored(table) for table in schema.stored()})
    for sha256 in sorted(wanted):
        if files.read(store.folder, sha256) is None:
            yield f"{files.FOLDER}/{sha256} is missing or damaged. Restore it from a backup."


def _evaluation_problems(store: Store) -> Iterator[str]:
    for name, record in store.documents.all("evaluations").items():
        if record["status"] == "completed":
            present = store.documents.attachments("evaluations", name)
            for path in (entry["path"] for entry in record["datasets"]):
                if not id_lists.files(store.folder, path):
                    yield f"{path}, which lists the rows of {name!r}, is missing. Restore it."
            for path in present:
                try:
                    with store.folder.open(path) as file:
                        pq.read_table(file)
                except (pa.ArrowException, OSError):
                    yield str(damaged(store.folder, path))


def _caught(check: Callable[[], object]) -> list[str]:
    try:
        check()
    except EvalkitError as error:
        return [str(error)]
    return []
