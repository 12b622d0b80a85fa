"""Verifying a workspace: every byte of its tables, and that they fit together."""

from collections.abc import Callable, Iterator
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from evalkit.core.errors import EvalkitError
from evalkit.store import parts, schema
from evalkit.store.combining import DOCUMENT_KINDS
from evalkit.store.listing import damaged
from evalkit.store.store import Store


def find_problems(store: Store) -> list[str]:
    """What is wrong, a sentence for each; empty if the workspace is sound."""
    with store.still():
        problems = list(_file_problems(store))
        if not problems:
            problems += _caught(partial(_check_rows, store))
    for kind in DOCUMENT_KINDS:
        problems += _caught(partial(store.documents.all, kind))
    if not problems:
        problems += _evaluation_problems(store)
    return problems


def _file_problems(store: Store) -> Iterator[str]:
    for table, listing in store.listings.items():
        names = store.folder.sizes(table)
        if parts.EMPTY not in names:
            yield (
                f"{table}/{parts.EMPTY} is missing, so other files may be too. Restore the folder "
                "from a backup, or copy that file from a new workspace."
            )
        for name in sorted(names):
            if parts.NAME.fullmatch(name):
                yield from _caught(partial(listing.verify, name))
            elif name.endswith(".parquet") and name != parts.EMPTY and not name.startswith("."):
                yield f"{table}/{name} is not one of evalkit's files. Move it out, then import it."


def _check_rows(store: Store) -> None:
    with store.fixed() as now:
        for table in set(schema.SOURCES.values()):
            query = f"select id from {now.stored(table)} group by id having count(*) > 1 limit 1"
            for (row_id,) in now.db.execute(query).fetchall():
                raise EvalkitError(
                    f"Some unlike {table} share an id, such as {row_id!r}, so they share metrics. "
                    "That happens when files are copied between workspaces by hand: take those "
                    "out, and import their rows with ids of their own."
                )
            notes = " union all ".join(
                f"select row_id from {now.stored(kind)} where row_table = '{table}'"
                for kind in ("metrics", "feedback")
            )
            query = f"from ({notes}) anti join {now.stored(table)} on row_id = id limit 1"
            for (row_id,) in now.db.execute(query).fetchall():
                raise EvalkitError(
                    f"There are metrics or feedback for {table} that are gone, such as {row_id!r}, "
                    f"so a file of {table}/ may be missing. Restore the folder from a backup. "
                    "If the rows were deleted, as in another copy, ws.clean(orphans=True) mends it."
                )


def _evaluation_problems(store: Store) -> Iterator[str]:
    for name, record in store.documents.all("evaluations").items():
        if record["status"] == "completed":
            present = store.documents.attachments("evaluations", name)
            for path in {entry["path"] for entry in record["datasets"]}.difference(present):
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
