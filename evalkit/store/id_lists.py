"""The files that list the rows of an evaluation, or of a dataset that was saved from one.

Files never change, so a list that loses the ids of deleted rows is written under another name:
`<name>.parquet` becomes `<name>.<random>.parquet`. Documents keep the first name.
"""

import os
from collections import defaultdict

import duckdb

from evalkit.core.interrupts import raise_if_interrupted
from evalkit.store import parts, schema, tombstones
from evalkit.store.deletion_plan import Deletion
from evalkit.store.folder import Folder

_KINDS = ("datasets", "evaluations")


def files(folder: Folder, path: str) -> list[str]:
    """The files that hold a list now. Combined copies of a workspace may each have brought one."""
    return _by_list(folder, path.partition("/")[0]).get(path, [])


def scan(folder: Folder, path: str) -> str:
    """SQL for a list's column `id`."""
    return parts.scan(map(folder.pattern, files(folder, path) or [path]))


def remove_deleted(plan: Deletion, stored_tombstones: str) -> None:
    """Take out of every list the ids of deleted rows, where users chose them."""
    for kind in _KINDS:
        for path, holders in _by_list(plan.now.folder, kind).items():
            try:
                _remove_from(plan, stored_tombstones, path, holders)
            except duckdb.Error:  # A damaged list must not fail every query. `check` reports it.
                raise_if_interrupted()


def _remove_from(plan: Deletion, stored_tombstones: str, path: str, holders: list[str]) -> None:
    folder, draft = plan.now.folder, plan.scratch / "ids"
    listed = parts.scan(map(folder.pattern, holders))
    own = f"select id from {listed} where not {tombstones.is_generated('id')}"
    deleted = f"select id from ({tombstones.in_force(stored_tombstones, own)})"
    in_use = "".join(f" except select id from {plan.staying(table)}" for table in schema.with_ids())
    fill = "create or replace temp table unlisted as"
    if plan.run(f"{fill} {deleted}") and plan.run(f"{fill} from unlisted {in_use}"):
        kept = f"select distinct id from {listed} anti join unlisted using (id)"
        parts.write_query(plan.now.db, kept, draft)
        folder.put(draft, f"{path.removesuffix('.parquet')}.{os.urandom(6).hex()}.parquet")
        for holder in holders:
            folder.remove(holder)


def _by_list(folder: Folder, kind: str) -> dict[str, list[str]]:
    lists = defaultdict(list)
    for name in sorted(folder.sizes(kind)):
        if name.endswith(".parquet") and not name.startswith("."):
            lists[f"{kind}/{name.partition('.')[0]}.parquet"].append(f"{kind}/{name}")
    return lists
