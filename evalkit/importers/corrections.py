"""What an import says anew about rows that the workspace has: costs, thumbs and metadata."""

from evalkit.importers.cells import SqlValue, canonical
from evalkit.importers.context import ImportContext
from evalkit.importers.parts import metadata_entries
from evalkit.store import schema
from evalkit.store.snapshot import Snapshot
from evalkit.store.staging import Stage

# These follow from other columns, or from the import and not from the row.
_NOT_COMPARED = ("id", "run", "created_at", "tokens_total", "cost_source", "case_version")


def correct(
    ctx: ImportContext,
    stage: Stage,
    now: Snapshot,
    table: str,
    rows: str,
    stored: str,
    exported: bool,
) -> None:
    """Stage the corrections among an import's rows, and note what differs and yet stays.

    Args:
        ctx: The import.
        stage: It must be published while `now` holds, since it may replace files.
        now: The workspace.
        table: Where the rows go.
        rows: A query for them, with their final ids.
        stored: SQL for stored rows that include all with those ids.
        exported: Whether evalkit wrote them, so that a computed cost is as good as stated.
    """
    kinds = {n: kind for n, kind in schema.TABLES[table].shown.items() if n not in _NOT_COMPARED}
    content = ", ".join(f"{name}::{_stored_type(kind)}" for name, kind in kinds.items())
    [count] = ctx.row(f"""CREATE OR REPLACE TEMP TABLE differing AS SELECT id
        FROM (SELECT id, hash({content}) AS content FROM ({rows})) AS new
        JOIN (SELECT id, hash({content}) AS content FROM {stored}) AS old USING (id)
        WHERE new.content <> old.content OR id IN (SELECT row_id FROM {now.stored("feedback")})""")
    if not count:
        return
    added = schema.TABLES[table].added  # A row that was stored before these existed gains them.
    others = [name for name in kinds if name not in ("cost", "feedback", "metadata", *added)]
    compared = [f"if({n} IS NULL, NULL, hash({comparable(n, kinds[n])})) AS {n}" for n in others]
    side = (
        f"SELECT id, cost, cost_source, feedback, metadata, {', '.join([*compared, *added])} FROM"
    )
    gained = "".join(f"if(old.{n} IS NULL, new.{n}, NULL) AS {n}, " for n in added)
    gains = " OR ".join(f"{name} IS NOT NULL" for name in ("metadata", *added))
    # A price list changes, so a cost from it replaces another only if the user gave the prices.
    restated = "old.cost_source = 'computed'" if exported or ctx.options.prices else "false"
    new_cost = f"""new.cost IS NOT NULL AND (old.cost IS NULL OR abs(new.cost - old.cost) > 1e-12
        AND (new.cost_source IS DISTINCT FROM 'computed' OR {restated}))"""
    merged = (
        with_new_keys("old.metadata", "new.metadata") if table != "results" else "NULL::VARCHAR"
    )
    unlike = [
        f"if(new.{n} IS NOT NULL AND new.{n} IS DISTINCT FROM old.{n}, '{n}', NULL)" for n in others
    ]
    unlike.append(f"if({_has_other_values(f'coalesce({merged}, old.metadata)')}, 'metadata', NULL)")
    ctx.db.execute(f"""CREATE OR REPLACE TEMP TABLE corrections AS SELECT id,
            if({new_cost}, new.cost, NULL) AS cost,
            if({new_cost}, new.cost_source, NULL) AS cost_source,
            {gained}{merged} AS metadata,
            new.feedback AS thumb, old.feedback AS imported_thumb,
            [name FOR name IN [{", ".join(unlike)}] IF name IS NOT NULL] AS unlike
        FROM ({side} ({rows}) SEMI JOIN differing USING (id)) AS new
        JOIN ({side} {stored} SEMI JOIN differing USING (id)) AS old USING (id)
        QUALIFY row_number() OVER (PARTITION BY id) = 1""")
    noun = table.rpartition("_")[2]
    costs, keys, stale, names = ctx.row(f"""SELECT count(cost), count(*) FILTER ({gains}),
        count(*) FILTER (len(unlike) > 0), list_sort(list_distinct(flatten(list(DISTINCT unlike))))
        FROM corrections""")
    if costs or keys:
        changed = ", ".join(["id", "cost", "cost_source", "metadata", *added])
        stage.amend(now, table, f"SELECT {changed} FROM corrections WHERE cost NOT NULL OR {gains}")
    taken, refused = _correct_thumbs(ctx, stage, now, table)
    for number, what in (
        (costs, "got a corrected cost"),
        (taken, "got corrected feedback"),
        (keys, "gained metadata or values that they lacked"),
        (refused, "kept feedback that was set later than the source's. ws.feedback changes it"),
        (stale, f"kept their own {', '.join(names or ())}. To replace them, delete them first"),
    ):
        if number:
            ctx.problems.note(f"Of the {noun} that were stored already, {number:,} {what}.")


def with_new_keys(old: str, new: str) -> str:
    """SQL for metadata with the keys that only other metadata has. It is NULL if there are none."""
    added = f"""[entry FOR entry IN {metadata_entries(new)}
        IF entry.value IS NOT NULL AND list_contains(json_keys({old}), entry.key) IS NOT TRUE]"""
    merged = f"json_merge_patch(coalesce({old}, '{{}}'), to_json(map_from_entries({added})))"
    return f"""CASE WHEN {new} IS NOT DISTINCT FROM {old} THEN NULL
        WHEN len({added}) > 0 THEN {merged}::VARCHAR END"""


def _correct_thumbs(ctx: ImportContext, stage: Stage, now: Snapshot, table: str) -> tuple[int, int]:
    """How many thumbs are taken, and how many are not, since the row has had them before.

    So importing a file again never undoes what a person or a later file has set since.
    """
    thumbs = f"""SELECT id AS row_id, thumb AS feedback, '{table}' AS row_table,
            list_contains(list_append(given, imported_thumb), thumb) IS TRUE AS had
        FROM corrections LEFT JOIN (
            SELECT row_id AS id, list(feedback) AS given, arg_max(feedback, created_at) AS latest
            FROM {now.stored("feedback")} WHERE row_table = '{table}' GROUP BY row_id
        ) USING (id) WHERE thumb <> coalesce(latest, imported_thumb, 0)"""
    taken, refused = ctx.row(
        f"SELECT count(*) FILTER (NOT had), count(*) FILTER (had) FROM ({thumbs})"
    )
    if taken:
        stage.write("feedback", f"FROM ({thumbs}) WHERE NOT had")
    return taken, refused


def _has_other_values(old: str) -> str:
    """SQL for whether `new.metadata` has an entry that this metadata lacks or spells otherwise."""

    def spelled(metadata: str) -> str:
        value = canonical(SqlValue("entry.value", schema.JSON))
        return f"[entry.key || ':' || {value} FOR entry IN {metadata_entries(metadata)}]"

    return f"""CASE WHEN new.metadata IS DISTINCT FROM old.metadata
        THEN NOT list_has_all(coalesce({spelled(old)}, []), {spelled("new.metadata")}) END"""


def _stored_type(kind: str) -> str:
    return schema.TEXT if kind == schema.JSON else kind


def comparable(name: str, kind: str) -> str:
    """SQL for a column in the form in which an imported value equals the stored one."""
    if kind == schema.JSON:
        return f"json_normalize({name}::JSON)"
    return f"round({name}, 6)" if kind == schema.NUMBER else name
