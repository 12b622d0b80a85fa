"""Bringing the rows and documents of one workspace into another."""

from collections.abc import Callable
from dataclasses import dataclass

from evalkit.core.errors import InputError
from evalkit.store import files, id_lists, parts, schema, tombstones
from evalkit.store.case_sets import CASE_SETS, merge_changes
from evalkit.store.deletion import planning
from evalkit.store.deletion_plan import Deletion
from evalkit.store.label_queues import LABEL_QUEUES, QueueRecord
from evalkit.store.labels import COPIED_RESULTS, LABEL_TIMES, TUNING_LABELS
from evalkit.store.screening import named_ids
from evalkit.store.staging import Published, Stage, staging
from evalkit.store.store import Store

# The columns that make a row the same row in both workspaces.
_IDENTITY = {
    "metrics": ("row_id", "row_table", "metric", "created_at", "labeller"),
    "feedback": ("row_id", "row_table", "created_at"),
    "runs": ("run", "created_at", "execution", "target", "model", "prompt"),
    "logs": ("id",),
    "evaluator_logs": ("id",),
    "steps": ("id",),
    "results": ("id",),
}
# An imported score's time is that of the import. Importing one file on both sides is not news,
# and must not displace a label that was given in between.
_IMPORTED = ("row_id", "row_table", "metric", "value", "label", "error")
_OURS = "our_tombstones"
DOCUMENT_KINDS = (
    CASE_SETS,
    COPIED_RESULTS,
    "datasets",
    "evaluations",
    "evaluators",
    LABEL_QUEUES,
    LABEL_TIMES,
    "optimizations",
    "prompts",
    "prompt_versions",
    "topics",
    TUNING_LABELS,
)


Document = tuple[str, str]  # Its kind and its name.


@dataclass(frozen=True)
class Combined:
    """What a merge did.

    Attributes:
        rows: The counts for each table.
        deleted: How many logs and results were left out, because they were deleted here.
        conflicts: The names that both workspaces use for unlike things.
        left_out: The named things that hold text of those rows.
    """

    rows: dict[str, Published]
    deleted: int
    conflicts: list[str]
    left_out: list[str]


def combine(store: Store, other: Store, holders: Callable[[Deletion], set[Document]]) -> Combined:
    """Add what `other` has and `store` neither has nor has deleted.

    The rows land together or not at all.

    Args:
        store: The workspace that grows.
        other: The one that is only read.
        holders: Finds the documents of `other` that hold the text of a deletion's rows.
    """
    with staging(store) as stage:
        with stage.stored() as ours:  # Not while we hold their lock: they may be merging us.
            if has_deleted := bool(ours.files[schema.TOMBSTONES]):
                stage.db.execute(
                    f"create temp table {_OURS} as from {ours.stored(schema.TOMBSTONES)}"
                )
        with other.pinned_snapshot(stage.db) as theirs:
            other.verify(theirs.files)
            plan = Deletion(theirs, other.listings, stage.folder)
            unwanted = _leave_out_deleted(plan, holders) if has_deleted else set()
            deleted = sum(
                plan.count(theirs.stored(t), plan.conditions[t]) for t in ("logs", "results")
            )
            sources = {table: f"select * from {plan.staying(table)}" for table in _IDENTITY}
            stage.write(
                "metrics", f"{sources['metrics']} where evaluator is null", unique=_IMPORTED
            )
            sources["metrics"] += " where evaluator is not null"
            staged = {
                table: stage.write(table, source, unique=_IDENTITY[table])
                for table, source in sources.items()
            }
        for table in schema.with_ids():
            _refuse_clashes(stage, table, parts.scan_local(staged[table]), other)
        if files.stored(other.folder):
            scans = {table: parts.scan_local(path) for table, path in staged.items()}
            stage.add_files(files.referred_to(stage.db, scans).values())
        rows = stage.publish(restores=False)
    conflicts, left_out = _copy_documents(store, other, unwanted)
    if has_deleted:
        with planning(store) as plan:
            id_lists.remove_deleted(plan, plan.now.stored(schema.TOMBSTONES))
    return Combined(rows, deleted, conflicts, left_out)


def _leave_out_deleted(
    plan: Deletion, holders: Callable[[Deletion], set[Document]]
) -> set[Document]:
    ids = named_ids(plan.now.folder, plan.now.files)
    unwanted = set()
    if plan.add_deleted(_OURS, ids, tombstones.ROW_AND_CALLS):
        unwanted = holders(plan) | {("prompt_versions", each) for each in plan.prompt_versions()}
    plan.add_deleted(_OURS, ids, tombstones.ROW)
    return unwanted


def _refuse_clashes(stage: Stage, table: str, theirs: str, other: Store) -> None:
    digests = f"select id, hash({schema.TABLES[table].content}) as content from"
    with stage.stored() as ours:
        clashes = stage.db.execute(f"""
            select id from ({digests} {theirs}) as a join ({digests} {ours.stored(table)}) as b
            using (id) where a.content <> b.content limit 1""").fetchall()
    if clashes:
        raise InputError(
            f"{other.path} has different {table} under the same ids, such as {clashes[0][0]!r}, so "
            "nothing was merged. Import one side again with ids of its own, as in "
            "columns={'id': \"'east-' || id\"}."
        )


def _copy_documents(
    store: Store, other: Store, unwanted: set[Document]
) -> tuple[list[str], list[str]]:
    conflicts, left_out = [], []
    for queue in QueueRecord.all(other):
        queue.save(store)
    for kind in DOCUMENT_KINDS:
        for name, content in other.documents.all(kind).items() if kind != LABEL_QUEUES else ():
            if kind == CASE_SETS and (kind, name) in unwanted:
                left_out.append(f"{kind}[{name!r}]")
            elif kind == CASE_SETS:
                merge_changes(store, other, name)
            elif (ours := store.documents.get(kind, name)) is not None:
                conflicts += [f"{kind}[{name!r}]"] * (ours != content)
            elif (kind, name) in unwanted:
                left_out.append(f"{kind}[{name!r}]")
            else:
                _copy_attachments(store, other, kind, name)
                store.documents.put(kind, name, content, overwrite=False)
    return conflicts, left_out


def _copy_attachments(store: Store, other: Store, kind: str, name: str) -> None:
    for path in other.documents.attachments(kind, name):
        with store.scratch() as scratch, store.writing():
            other.folder.download(path, scratch / "copy")
            store.folder.put(scratch / "copy", path)
