"""Keeping which rows a selection held at one moment."""

from dataclasses import replace

from evalkit.core.stamps import new_id
from evalkit.store import parts
from evalkit.store.documents import file_stem
from evalkit.store.filters import Listed
from evalkit.store.selection import Selection
from evalkit.store.snapshot import Snapshot
from evalkit.store.store import Store


def freeze(rows: Selection, path: str) -> int:
    """Write the rows' ids to a file in the workspace, and return how many there are."""
    with rows.store.scratch() as scratch:

        def write(now: Snapshot) -> int:
            sql, params = rows.compile(now, "select id from rows")
            return parts.write_query(now.db, sql, scratch / "ids", params)

        count = rows.store.read(write)
        with rows.store.writing():
            rows.store.folder.put(scratch / "ids", path)
    return count


def with_own_lists(rows: Selection, kind: str, name: str) -> Selection:
    """The same rows, for a document that must outlive the evaluation that listed them."""
    conditions = list(rows.conditions)
    for index, condition in enumerate(conditions):
        if isinstance(condition, Listed):
            path = f"{kind}/{file_stem(name)}-{new_id()}.parquet"
            freeze(replace(rows, conditions=(condition,)), path)
            conditions[index] = replace(condition, path=path)
    return replace(rows, conditions=tuple(conditions))


def thaw(store: Store, table: str, path: str, description: str) -> Selection:
    """The rows whose ids `freeze` wrote, even results that have since been replaced."""
    return Selection(store, table).everything().narrow(Listed(path, description))
