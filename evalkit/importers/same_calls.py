"""Recognizing calls that were exported again with other columns, and so have other ids.

An id that evalkit makes is a digest of the whole row. Two rows are the same call all the same if
they have the same time and agree in every column that both have. Each row is matched once, so
equal rows still all count.
"""

from collections.abc import Sequence

from evalkit.importers.parts import Part, canonical, is_made, metadata_entries
from evalkit.importers.tables.table import Cell, Work
from evalkit.store.schema import JSON
from evalkit.store.sql import literal

# What tells calls apart. A thumb does not, since it may come later, nor a cost that we computed.
_TELLING = {
    **{name: name for name in ("input", "output", "request", "response")},
    **{name: name for name in ("tokens_in", "tokens_out")},
    "duration_ms": "round(duration_ms, 3)",
    "cost": "if(cost_source = 'computed', NULL, round(cost, 10))",
}
_COMPARED = {
    **_TELLING,
    **{name: name for name in ("event_id", "provider", "model", "request_type", "status_code")},
    **{name: name for name in ("error", "cached", "ttft_ms", "tokens_cached", "tokens_reasoning")},
    "id": f"if({is_made('id')}, NULL, id)",
}
_ROW_NUMBERS = ("column 1", "Unnamed: 0")  # pandas' index, which shifts from export to export.


def find_same_calls(work: Work, parts: Sequence[Part], rows: str, stored: str | None) -> str | None:
    """A table with the `same_id` of each `file_index` and `file_row_number` that is a known call.

    Args:
        work: The import.
        parts: Its converted logs.
        rows: A query for those, with `new_id`, `file_index` and `file_row_number`.
        stored: SQL for the workspace's logs, if it has any.

    Returns:
        The table's name, or None if no row is a known call under another id.
    """
    groups: dict[frozenset[str], list[int]] = {}
    for index, part in enumerate(parts):
        groups.setdefault(part.columns, []).append(index)
    found = work.new_name()
    work.db.execute(f"""CREATE TEMP TABLE {found}
        (file_index BIGINT, file_row_number BIGINT, same_id VARCHAR)""")
    # Files with the same columns give a call the same id, so only unlike files are compared.
    known = [f"SELECT * FROM {stored}"] if stored else []
    earlier: list[int] = []
    for indexes in groups.values():
        before = f"""SELECT * REPLACE (new_id AS id) FROM ({rows})
            ANTI JOIN {found} USING (file_index, file_row_number) WHERE file_index IN {earlier}"""
        if olds := known + [before] * bool(earlier):
            new = f"SELECT * REPLACE (new_id AS id) FROM ({rows}) WHERE file_index IN {indexes}"
            _match(work, new, " UNION ALL BY NAME ".join(olds), found)
        earlier += indexes
    return found if work.row(f"SELECT 1 FROM {found} LIMIT 1") else None


def _match(work: Work, new: str, old: str, found: str) -> None:
    # Narrow columns first: most imports share no time with the workspace, or only known ids.
    [timed] = work.row(f"""CREATE OR REPLACE TEMP TABLE times AS
        SELECT created_at, bool_or({is_made("id")}) AS made
        FROM ({new}) ANTI JOIN ({old}) USING (id) WHERE created_at IS NOT NULL GROUP BY ALL""")
    candidates = f"""SELECT * FROM ({old}) JOIN times USING (created_at)
        ANTI JOIN ({new}) USING (id) WHERE made OR {is_made("id")}"""
    if not timed or not work.row(f"SELECT 1 FROM ({candidates}) LIMIT 1"):
        return
    [names] = work.row(
        f"SELECT list(DISTINCT f.name) FROM (SELECT unnest({_facts()}) AS f FROM ({new}))"
    )
    # A body says the same as its text, and may be spelled in another way.
    spelled_out = [
        body
        for body, text in (("request", "input"), ("response", "output"))
        if text in (names or ())
    ]
    shared = [name for name in names or () if name not in spelled_out]
    if not shared:
        return
    facts = f"list_filter({_facts()}, lambda f: f.name IN [{', '.join(map(literal, shared))}])"
    # A model and a time alone make the same call only if one side has no more to go by.
    telling = f"len(list_intersect(names, {[*_TELLING]})) > 0"
    has_no_more = f"coalesce({', '.join(f'({sql})::VARCHAR' for sql in _TELLING.values())}) IS NULL"
    enough = "true" if _TELLING.keys().isdisjoint(shared) else f"{telling} OR has_no_more"
    work.db.execute(f"""CREATE OR REPLACE TEMP TABLE olds AS
        SELECT id, created_at, [f.name FOR f IN facts] AS names, hash(facts) AS content
        FROM (SELECT id, created_at, {facts} AS facts, {has_no_more} AS has_no_more
            FROM ({candidates}))
        WHERE len(facts) > 0 AND ({enough}) GROUP BY ALL""")
    work.db.execute(f"""CREATE OR REPLACE TEMP TABLE news AS
        SELECT id, created_at, min((file_index, file_row_number)) AS place, first(facts) AS facts
        FROM (SELECT *, {facts} AS facts FROM ({new}) ANTI JOIN ({old}) USING (id)
            SEMI JOIN olds USING (created_at))
        GROUP BY id, created_at""")
    work.db.execute("CREATE OR REPLACE TEMP TABLE pairs (id VARCHAR, same_id VARCHAR)")
    # A row may fit known calls that lack different columns. It takes one, and frees the rest.
    while work.row(_PAIR_UP)[0]:
        work.db.execute("""DELETE FROM olds WHERE id IN (SELECT same_id FROM pairs);
            DELETE FROM news WHERE id IN (SELECT id FROM pairs)""")
    work.db.execute(f"""INSERT INTO {found}
        SELECT file_index, file_row_number, same_id FROM ({new}) JOIN pairs USING (id)""")


_PAIR_UP = """INSERT INTO pairs WITH offered AS (
        SELECT id, created_at, names, place,
            hash(list_filter(facts, lambda f: list_contains(names, f.name))) AS content
        FROM news JOIN (SELECT DISTINCT created_at, names FROM olds) USING (created_at)
    )
    SELECT new.id, arg_max(old.id, len(names))
    FROM (
        SELECT *, row_number() OVER (PARTITION BY created_at, names, content ORDER BY place) AS nth
        FROM offered
    ) AS new JOIN (
        SELECT *, row_number() OVER (PARTITION BY created_at, names, content ORDER BY id) AS nth
        FROM olds
    ) AS old USING (created_at, names, content, nth)
    GROUP BY new.id"""


def _facts() -> str:
    """SQL for the name and the hash of each value of a log, those in its metadata included."""
    columns = ", ".join(
        f"if(({sql}) IS NULL, NULL, {{name: '{name}', value: hash({sql})}})"
        for name, sql in _COMPARED.items()
    )
    value = canonical(Cell("entry.value", JSON))
    entries = f"""[{{name: '.' || entry.key, value: hash({value})}}
        FOR entry IN {metadata_entries("metadata")}
        IF entry.key NOT IN {_ROW_NUMBERS} AND ({value}) IS NOT NULL]"""
    return f"list_sort([f FOR f IN list_concat([{columns}], {entries}) IF f IS NOT NULL])"
