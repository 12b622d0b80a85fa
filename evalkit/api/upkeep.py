"""Merging, cleaning and checking a workspace."""

import os
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

from evalkit.api.base import WorkspaceBase
from evalkit.api.copies import documents_holding
from evalkit.api.removal import Removal
from evalkit.core.errors import WorkspaceError
from evalkit.display.cards import Card, Displayable
from evalkit.display.formats import counted
from evalkit.runs.retention import outdated
from evalkit.store import deletion, manifest
from evalkit.store.cache import SqliteCache
from evalkit.store.checking import find_problems
from evalkit.store.combining import combine
from evalkit.store.store import Store


@dataclass(frozen=True, repr=False)
class Merged(Displayable):
    """What a merge brought in.

    Attributes:
        added: The new logs and results.
        duplicates: The logs and results that were here already.
        conflicts: Saved things that both workspaces have under one name. Ours were kept.
        deleted: The logs and results that were left out, because they were deleted here.
        left_out: Saved things that were left out, because they hold text of those rows.
    """

    added: int
    duplicates: int
    conflicts: list[str]
    deleted: int
    left_out: list[str]

    def _card(self) -> Card:
        notes = [f"Both have {name}, and they differ. Ours was kept." for name in self.conflicts]
        if self.deleted:
            notes.append(
                f"Left out: {counted(self.deleted, 'row')} deleted here. Only an import brings "
                "deleted rows back."
            )
        notes += [f"Left out: {name}, which holds text of deleted rows." for name in self.left_out]
        facts = {"added": self.added, "duplicates": self.duplicates}
        return Card("Merged", facts=facts, notes=notes)


class Upkeep(WorkspaceBase):
    """Keeping a workspace whole and small."""

    def merge(self, other: "str | os.PathLike[str] | WorkspaceBase") -> Merged:
        """Bring in another workspace, such as main's results or a shard. It is safe to repeat.

        Rows, metrics, feedback and saved things come along; the response cache does not.
        Rows that were deleted here stay deleted, and the other's deletions delete nothing here.
        """
        theirs = other._store if isinstance(other, WorkspaceBase) else Store(other, create=False)
        combined = combine(self._store, theirs, partial(documents_holding, theirs))
        logs, results = combined.rows["logs"], combined.rows["results"]
        added, duplicates = logs.added + results.added, logs.duplicates + results.duplicates
        return Merged(added, duplicates, combined.conflicts, combined.deleted, combined.left_out)

    def clean(
        self,
        *,
        replaced: bool = False,
        keep_executions: int | None = None,
        orphans: bool = False,
        dry_run: bool = False,
    ) -> Removal:
        """Drop expired cache entries and, only when asked, old results. Logs always stay.

        Before it removes any result, it prints what will go.

        Args:
            replaced: Also remove the results that later runs have replaced.
            keep_executions: Also remove the results of all but this many executions, those
                written to last.
            orphans: Also remove the metrics, feedback and judges' calls of rows that are gone,
                and accept the loss of missing files. `check` reports both.
            dry_run: Only say what would go.
        """
        store, cache = self._store, SqliteCache(self._store.state_dir)
        old = outdated(store, replaced=replaced, keep_executions=keep_executions)

        def remove(*, dry_run: bool) -> Removal:
            counts, replies = Counter[str](), 0
            if old.rows:
                with deletion.planning(store, dry_run=dry_run) as plan:
                    deletion.add_rows(plan, old.rows)
                    counts.update(plan.counts())
                    if not dry_run:
                        deletion.carry_out(store, plan, calls_stay=True)
            if orphans:
                with deletion.planning(store, dry_run=dry_run) as plan:
                    plan.add_gone(deletion.orphans(store, plan.now))
                    plan.add_judges_calls()
                    counts.update(plan.counts())
                    if not dry_run:
                        replies = cache.forget(plan.ids())
                        deletion.carry_out(store, plan)
                        manifest.forget_missing(store.folder, store.listings)
            replies += cache.expired() if dry_run else cache.drop_expired()
            return Removal(
                dry_run, **dict[str, Any](counts), cached_replies=replies, executions=old.executions
            )

        if not dry_run:
            store.refuse_read_only()
            if old.rows or orphans:
                print(remove(dry_run=True))
        return remove(dry_run=dry_run)

    def check(self) -> None:
        """Verify that every file is there and whole. An error lists what is wrong."""
        if problems := find_problems(self._store):
            raise WorkspaceError("\n".join(problems))
