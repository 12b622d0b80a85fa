"""Deleting rows, and the account that is given of it."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from evalkit.api.copies import Copy, find_copies, find_texts
from evalkit.core.errors import InputError, NotFoundError, suggest
from evalkit.core.interrupts import interruptible
from evalkit.display.cards import Card, Displayable
from evalkit.runs.retention import outdated
from evalkit.runs.run import PROMPT_VERSIONS
from evalkit.store import deletion, manifest, text_search, topics
from evalkit.store.cache import SqliteCache
from evalkit.store.selection import Selection
from evalkit.store.store import Store

_COUNTS: tuple[str, ...] = (
    "results",
    "logs",
    "evaluator_logs",
    "steps",
    "files",
    "metrics",
    "feedback",
)
_COUNTS += ("cached_replies",)
_READER = Copy("a copy kept by an evaluate() or batches() that is under way, until it ends")
_ELSEWHERE = Copy(
    "the response cache of any other machine that made these calls, until it next reads"
)


@interruptible
@dataclass(frozen=True, repr=False)
class Removal(Displayable):
    """How many of each thing were removed, or with `dry_run`, would be.

    A dry run of `delete` leaves `cached_replies` as None: they are not counted ahead.
    """

    dry_run: bool
    results: int = 0
    logs: int = 0
    evaluator_logs: int = 0
    steps: int = 0
    files: int = 0
    metrics: int = 0
    feedback: int = 0
    cached_replies: int | None = None
    executions: tuple[str, ...] = ()
    _copies: Sequence[Copy] = ()
    _discarded: Sequence[str] = ()  # The copies that were no rows, in words.
    _search: Callable[[], list[Copy]] = list  # Finds what still holds the filter's texts.

    @property
    def copies(self) -> list[str]:
        """What else in the workspace holds the rows' text, in words."""
        return [copy.words for copy in self._copies]

    def delete_copies(self) -> "Removal":
        """Delete the `copies` too, as a privacy request needs. The outcome lists any that stay.

        >>> ws.logs.where(input=ek.contains("Jane Doe")).delete().delete_copies()
        """
        if self.dry_run:
            raise InputError("This was a dry run. Call delete_copies() on what delete() returns.")
        counts: dict[str, Any] = dict.fromkeys(_COUNTS, 0)
        pending, searches = list(self._copies), [self._search]
        left: dict[str, Copy] = {}
        discarded = []
        # With the copies gone, a text of the filter may turn out to have been theirs alone.
        while pending or (searches and (pending := searches.pop()())):
            copy = pending.pop(0)
            if copy.discard:
                copy.discard()
                discarded.append(copy.words)
            if copy.rows:
                removal = delete_rows(copy.rows, dry_run=False, with_replaced=copy.is_replaced)
                counts = {name: counts[name] + getattr(removal, name) for name in _COUNTS}
                pending += removal._copies
            elif not copy.discard:
                left[copy.words] = copy
        return Removal(False, **counts, _copies=list(left.values()), _discarded=discarded)

    def _card(self) -> Card:
        counts = {name.replace("_", " "): getattr(self, name) for name in _COUNTS}
        facts = {
            k: n for k, n in (counts | {"executions": ", ".join(self.executions)}).items() if n
        }
        title = "Would remove" if self.dry_run else "Removed"
        sentences = [f"Their text is gone from {words}." for words in self._discarded]
        sentences += [f"Their text is also in {words}." for words in self.copies]
        if any(copy.rows or copy.discard for copy in self._copies):
            sentences.append("To remove that too, call .delete_copies() on what delete() returns.")
        title = title if facts or self._discarded else "Nothing to remove"
        return Card(title, facts=facts, sentences=sentences)


def drop_metric(rows: Selection, name: str, *, dry_run: bool) -> Removal:
    """Remove every value that rows have had of a metric, and leave the rows."""
    if name not in rows.definitions():
        raise NotFoundError(
            f"There is no metric {name!r}. {suggest(str(name), rows.definitions())}"
        )
    with deletion.planning(rows.store, dry_run=dry_run) as plan:
        deletion.add_metric(plan, rows, name)
        count = plan.counts()["metrics"]
        if not dry_run:
            deletion.carry_out(rows.store, plan)
            rows.store.scrub()
    if not dry_run:
        topics.forget_unused(rows.store)
    return Removal(dry_run, metrics=count)


def delete_rows(rows: Selection, *, dry_run: bool, with_replaced: bool = False) -> Removal:
    """Remove rows with their calls and cached replies, and say what else holds their text."""
    store = rows.store
    with deletion.planning(store, dry_run=dry_run) as plan:
        deletion.add_rows(plan, rows, with_replaced=with_replaced)
        plan.add_calls()
        counts: dict[str, Any] = plan.counts() | {"files": len(plan.files())}
        copies = find_copies(plan, rows)
        if dry_run:
            return Removal(True, **counts, _copies=copies)
        # These first: once the rows are gone, nothing leads to them.
        cache = SqliteCache(store.state_dir)
        replies = cache.forget(plan.ids())
        if texts := text_search.searched_texts(
            rows.conditions
        ):  # Their rows may be on a git branch.
            replies += cache.forget_replies(partial(text_search.which_hold, texts))
        for version in plan.prompt_versions():
            store.documents.delete(PROMPT_VERSIONS, version)
        deletion.carry_out(store, plan)
        store.scrub()  # Also when no row matched.
    topics.forget_unused(store)
    if any(counts.values()) and store.jobs.find("*part-*.parquet"):
        copies.append(_READER)
    if store.folder.is_shared and (
        counts["evaluator_logs"] or (counts["results"] and counts["logs"])
    ):
        copies.append(_ELSEWHERE)
    search = partial(find_texts, rows)
    return Removal(False, **counts, cached_replies=replies, _copies=copies, _search=search)


def clean(
    store: Store, replaced: bool, keep_executions: int | None, *, orphans: bool, dry_run: bool
) -> Removal:
    """What `Workspace.clean` does."""
    cache = SqliteCache(store.state_dir)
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
