"""Bringing the rows and documents of one workspace into another."""

from dataclasses import dataclass

from evalkit.core.errors import InputError
from evalkit.store import parts, schema
from evalkit.store.staging import Published, Stage
from evalkit.store.store import Store

# The columns that make a row the same row in both workspaces.
_IDENTITY = {
    "metrics": ("row_id", "row_table", "metric", "created_at"),
    "feedback": ("row_id", "row_table", "created_at"),
    "runs": ("run", "created_at", "execution", "target", "model", "prompt"),
    "logs": ("id",),
    "evaluator_logs": ("id",),
    "results": ("id",),
}
# An imported score's time is that of the import. Importing one file on both sides is not news,
# and must not displace a label that was given in between.
_IMPORTED = ("row_id", "row_table", "metric", "value", "label", "error")
DOCUMENT_KINDS = (
    "datasets",
    "evaluations",
    "evaluators",
    "optimizations",
    "prompts",
    "prompt_versions",
)


@dataclass(frozen=True)
class Combined:
    """What a merge did: rows by table, and the names that both workspaces use for unlike things."""

    rows: dict[str, Published]
    conflicts: list[str]


def combine(store: Store, other: Store) -> Combined:
    """Add what `other` has and `store` lacks. The rows land together or not at all."""
    with store.staging() as stage:
        other.folder.attach(stage.db)
        with other.fixed(stage.db) as theirs:
            other.verify(theirs.files)
            sources = {table: f"select * from {theirs.stored(table)}" for table in _IDENTITY}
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
        rows = stage.publish()
    return Combined(
        rows, [c for kind in DOCUMENT_KINDS for c in _copy_documents(store, other, kind)]
    )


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


def _copy_documents(store: Store, other: Store, kind: str) -> list[str]:
    conflicts = []
    for name, content in other.documents.all(kind).items():
        ours = store.documents.get(kind, name)
        if ours is None:
            _copy_attachments(store, other, kind, name)
            store.documents.put(kind, name, content, overwrite=False)
        elif ours != content:
            conflicts.append(f"{kind}[{name!r}]")
    return conflicts


def _copy_attachments(store: Store, other: Store, kind: str, name: str) -> None:
    for path in other.documents.attachments(kind, name):
        with store.scratch() as scratch, store.writing():
            other.folder.download(path, scratch / "copy")
            store.folder.put(scratch / "copy", path)
