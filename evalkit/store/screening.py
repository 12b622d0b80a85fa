"""Keeping deleted rows deleted, by screening each new file against the tombstones.

Rows come back with a git merge, a restored backup or another machine's buffer. Metrics and judges'
calls arrive for rows that were deleted while they were being scored.
"""

import sqlite3
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager, suppress

import duckdb
import pyarrow as pa

from evalkit.core.errors import WorkspaceError
from evalkit.core.interrupts import raise_if_interrupted
from evalkit.store import id_lists, parts, schema, tombstones
from evalkit.store.buffer import Buffer
from evalkit.store.cache import SqliteCache
from evalkit.store.deletion_plan import CALLS, Deletion
from evalkit.store.engine import connect
from evalkit.store.folder import Folder
from evalkit.store.listing import Files
from evalkit.store.schema import TOMBSTONES


class Screen:
    """Screens one workspace. Every method needs its lock.

    Args:
        folder: The workspace's files.
        buffer: Remembers for this machine's processes which files have been screened together.
        planning: Gives an empty deletion, on files that are not screened first.
        scrub: Removes the leftovers in the state folder.
    """

    def __init__(
        self,
        folder: Folder,
        buffer: Buffer,
        planning: Callable[[], AbstractContextManager[Deletion]],
        scrub: Callable[[], None],
    ) -> None:
        self._folder = folder
        self._buffer = buffer
        self._planning = planning
        self._scrub = scrub
        self._screened: set[str] = set()
        self._trusted: set[str] = set()

    def trust(self, paths: Iterable[str]) -> None:
        """Note the files that a deletion has just published, which need no search."""
        self._trusted = set(paths)

    def apply(self, files: Mapping[str, Files]) -> bool:
        """Remove what the live files should not hold, and say whether to list them again."""
        if not files[TOMBSTONES] or _paths(files) == self._screened:
            return False
        self._screened = self._buffer.files("screened")
        if not self._changed_tombstones(files) and not self._may_hold_deleted(files):
            self._remember(_paths(files))
            return False
        with self._planning() as plan:
            published = self._remove_deleted(plan)
            self._remember(_paths(plan.now.files).union(published))
        return True

    def _remove_deleted(self, plan: Deletion) -> list[str]:
        files, stored = plan.now.files, plan.now.stored(TOMBSTONES)
        ids = named_ids(self._folder, self._unscreened(files))
        returned = plan.add_deleted(stored, ids, tombstones.ROW_AND_CALLS)
        gone_with_calls = list(plan.ids())
        returned += plan.add_deleted(stored, ids, tombstones.ROW)
        if self._folder.read_only:
            if returned:
                raise WorkspaceError(
                    f"{self._folder.root} combines copies of one workspace, and holds rows that "
                    "one of them deleted. Open it once with permission to write, and evalkit will "
                    "remove them."
                )
            return []
        has_rows = bool(returned or (plan.count("marked") and any(plan.counts().values())))
        # The leftovers first: after a kill, it is the rows that show that there is work to do.
        if has_rows or self._changed_tombstones(files):
            self._forget_replies(plan, gone_with_calls)
            id_lists.remove_deleted(plan, stored)
            self._scrub()
        return plan.publish() if has_rows else []

    def _forget_replies(self, plan: Deletion, gone: list[str]) -> None:
        cache = SqliteCache(self._folder.state_dir)
        plan.now.db.register("users", pa.table({"id": pa.array(cache.users(), pa.string())}))
        in_force = tombstones.in_force(plan.now.stored(TOMBSTONES), "from users")
        deleted = f"select id from ({in_force}) where reach = {tombstones.ROW_AND_CALLS}"
        if ids := gone + [row_id for (row_id,) in plan.now.db.execute(deleted).fetchall()]:
            cache.forget(ids)

    def _may_hold_deleted(self, files: Mapping[str, Files]) -> bool:
        """A quick look, which takes no lease and is all that most new files need."""
        ids = named_ids(self._folder, self._unscreened(files))
        stored = self._folder.scan(TOMBSTONES, files[TOMBSTONES])
        matches = f"from ({ids}) semi join {stored} on key_digest = {tombstones.digest('id')}"
        try:
            with connect() as db:
                self._folder.attach(db)
                return bool(db.execute(f"{matches} limit 1").fetchall())
        except duckdb.Error:  # The full search outlasts a merge, and names a damaged file.
            raise_if_interrupted()
            return True

    def _changed_tombstones(self, files: Mapping[str, Files]) -> set[str]:
        # One that has gone, as on another git branch, may have been what let a row stay.
        changed = _paths(files) ^ self._screened
        return {path for path in changed if path.startswith(f"{TOMBSTONES}/")}

    def _unscreened(self, files: Mapping[str, Files]) -> dict[str, list[str]]:
        is_news = self._changed_tombstones(files) - self._trusted
        known = set() if is_news else self._screened | self._trusted
        return {t: [n for n in files[t] if f"{t}/{n}" not in known] for t in schema.stored()}

    def _remember(self, paths: set[str]) -> None:
        self._screened, self._trusted = paths, set()
        with suppress(sqlite3.Error):  # On a full disk, they will be screened again.
            self._buffer.set_files("screened", paths)


def named_ids(folder: Folder, files: Mapping[str, Collection[str]]) -> str:
    """SQL for the `id` of each row that some files hold, or say something of. Ids may repeat."""
    queries = ["select null::varchar as id where false"]
    for table in schema.stored():
        if files[table]:
            # Every file has these columns, and naming a table's newer ones is slow to plan.
            rows = parts.scan(folder.pattern(f"{table}/{name}") for name in files[table])
            queries.append(f"select {tombstones.key(table)} from {rows}")
            queries += [tombstones.owners_of_calls(table, rows)] * (table in (*CALLS, "steps"))
    return " union all ".join(queries)


def _paths(files: Mapping[str, Files]) -> set[str]:
    return {f"{table}/{name}" for table, names in files.items() for name in names}
