"""The record of deleted rows, by which they stay deleted when another copy still has them.

A tombstone holds two digests and no text, since even an id may be someone's name. Tombstones are
only ever added, so any two copies' records can be put together. An import takes one back by adding
it again with a lower `reach`; that undoes only the deletions that the importer knew of.

Stored tombstones depend on `key`, `content`, `digest` and `is_generated`, so those
must never change.
"""

from evalkit.core.stamps import now
from evalkit.store import schema

# How far a tombstone reaches: the row with its metrics, and also the calls made for it.
NOTHING, ROW, ROW_AND_CALLS = 0, 1, 2
_CONTENT = {
    "metrics": "row_table, metric, created_at",
    "feedback": "row_table, created_at",
    "runs": "execution, target, model, prompt, created_at",
}
_GENERATED = r"[0-9a-f]{26}(-[0-9a-f]{8})?|row-[0-9a-f]{24}(-\d+)?"


def key(table: str) -> str:
    """The column with the id of a table's row, or of the row or run that it is about."""
    return schema.TABLES[table].required[0]


def content(table: str) -> str:
    """SQL for what tells a copy of a row from another row with the same key."""
    columns = schema.TABLES[table].content or _CONTENT.get(table, "created_at")
    return columns.replace("created_at", "epoch_us(created_at)")


def digest(text: str) -> str:
    """SQL for 60 bits of a text's MD5. DuckDB's own `hash` may change between its releases."""
    return f"('0x' || left(md5({text}), 15))::bigint"


def is_generated(row_id: str) -> str:
    """SQL for whether evalkit made an id, which then is unique and holds nobody's text."""
    return f"regexp_full_match({row_id}, '{_GENERATED}')"


def content_digest(table: str) -> str:
    """SQL for the second digest of a table's row."""
    found = digest(f"json_array({content(table)})::varchar")
    return f"if({is_generated('id')}, 0, {found})" if key(table) == "id" else found


def for_rows(table: str, rows: str, reach: int) -> str:
    """SQL for the tombstones of some of a table's rows."""
    return f"""select '{table}' as row_table, {digest(key(table))} as key_digest,
        {content_digest(table)} as content_digest,
        '{now().isoformat()}'::timestamptz as deleted_at, {reach}::bigint as reach from {rows}"""


def in_force(stored: str, ids: str) -> str:
    """SQL for the tombstones of a query's `id`s that no import has taken back, with that `id`."""
    return f"""select id, row_table, key_digest, content_digest, deleted_at, min(reach) as reach
        from {stored} join ({ids}) on key_digest = {digest("id")}
        group by all having min(reach) > {NOTHING}"""


def rows_of(found: str, table: str, rows: str) -> str:
    """SQL for those of a table's rows that have one of the tombstones that `in_force` found."""
    # Ids first, so that only their rows' texts are digested.
    return f"""with named as materialized (
            from {rows} where {key(table)} in (select id from {found}))
        from named
        where ({key(table)}, {content_digest(table)}) in (select id, content_digest from {found})"""


def taken_back(stored: str, table: str, rows: str) -> str:
    """SQL for the tombstones that let rows which are being imported stay."""
    columns = "row_table, key_digest, content_digest, deleted_at"
    keys = f"select {key(table)} as id from {rows}"
    imported = (
        f"select {key(table)}, {content_digest(table)} from ({rows_of('found', table, rows)})"
    )
    found = f"from ({in_force(stored, keys)}) where row_table = '{table}'"
    own = f"""(with found as materialized ({found})
        select {columns}, {NOTHING}::bigint as reach from found
        where (id, content_digest) in ({imported}))"""
    if table not in ("logs", "evaluator_logs", "steps"):
        return own
    # Calls may be imported without the deleted rows for which they were made.
    owners = in_force(stored, owners_of_calls(table, rows))
    return f"{own} union all select {columns}, {ROW} from ({owners}) where reach > {ROW}"


def owners_of_calls(table: str, calls: str) -> str:
    """SQL for the `id` of each row that some calls produced or judged."""
    owners = f"select result_id as id from {calls} where result_id is not null"
    compared = f"select metadata ->> 'other_result_id' from {calls}"
    return f"{owners} union all {compared}" if table == "evaluator_logs" else owners
