"""Mapped rows into logs: what a source leaves out, ids, repeats and costs."""

from collections.abc import Sequence

from evalkit.core.errors import InputError
from evalkit.core.values import to_json
from evalkit.importers import numbers
from evalkit.importers.convert import convert
from evalkit.importers.corrections import with_new_keys
from evalkit.importers.costs import count_in_metadata, with_costs
from evalkit.importers.mapping import FIELDS, FIRST_FIELDS, ColumnMapping, Source
from evalkit.importers.names import folded
from evalkit.importers.parts import (
    MADE,
    Part,
    amended,
    canonical,
    indexes,
    is_made,
    may_repeat,
    stored_among,
)
from evalkit.importers.same_calls import find_same_calls
from evalkit.importers.tables.table import Cell, Work, scan
from evalkit.importers.usage import find_usage
from evalkit.store.schema import TEXT
from evalkit.store.snapshot import Snapshot
from evalkit.store.sql import literal

_FAILED = (
    "(.*[ _-])?(error|errored|failed|failure)([ _:-].*)?|time(d[ _-]?)?out|cancell?ed|aborted"
    "|rate[ _-]?limit(ed)?|too many requests|throttled|rejected|blocked|denied|unauthorized"
    "|forbidden|expired|incomplete|pending|queued|running|in[ _-]progress"
)
_LEADING_CODE = r"^(?:http )?([1-5]\d\d)\b"
# What two records of one call cannot disagree about.
_IDENTITY = {
    "created_at": "epoch_ms(created_at) // 1000",
    **{name: name for name in ("model", "tokens_in", "tokens_out")},
    "duration_ms": "round(duration_ms)",
    **{name: f"if(json_fields IS NULL, md5({name}), NULL)" for name in ("input", "output")},
}


def log_rows(work: Work, mapping: ColumnMapping) -> str:
    """SQL for a table's logs, with their `scores`. Equal rows still share an id."""
    spare = {folded(name): cell for name, cell in mapping.extras.items()}
    status = Cell("NULL", TEXT)
    if mapping.table.known is None:
        find_usage(work, mapping)
        _find_output(work, mapping)
        status = spare.get("status", status)
    said = numbers.word(status)
    code = f"""coalesce(status_code, try_cast({status.text} AS BIGINT),
        try_cast(regexp_extract({said}, '{_LEADING_CODE}', 1) AS BIGINT))"""
    failed = f"""error IS NOT NULL OR {code} >= 400 OR {said} IN {numbers.NO}
        OR ({said} <> 'no error' AND regexp_full_match({said}, '{_FAILED}'))"""
    # A known format hardly ever lacks an id, and planning the thorough digest takes time.
    has_ids = mapping.table.known is not None and "id" in mapping.fields
    content = (
        f"json_array({', '.join(FIRST_FIELDS['logs'])})" if has_ids else _content(work, mapping)
    )
    filled = {
        "id": f"coalesce(id, '{MADE}' || left(md5({content}), 24))",
        "status_code": code,
        "success": f"coalesce(success, ({failed}) IS NOT TRUE)",
        "tokens_total": "coalesce(tokens_total, tokens_in + tokens_out)",
        "cost_source": "CASE WHEN cost IS NOT NULL THEN coalesce(cost_source, 'reported') END",
    }
    if mapping.table.exported:
        filled = {"id": filled["id"]}
    names = [*FIELDS["logs"], "json_fields", "scores"]
    columns = ", ".join(f"{filled.get(name, name)} AS {name}" for name in names)
    return f"SELECT {columns} FROM ({convert(work, mapping)})"


def _find_output(work: Work, mapping: ColumnMapping) -> None:
    """Look for the output inside `response`."""
    taken = {*mapping.fields, *work.options.columns}
    if "response" in mapping.fields and "output" not in taken:
        response = mapping.fields["response"]
        text = response.cell.text
        answer = f"""CASE WHEN NOT (starts_with({text}, '{{') AND json_valid({text})) THEN {text}
            ELSE coalesce(({text}) ->> '$.choices[0].message.content',
                {"NULL" if "request" in taken else text}) END"""
        mapping.fields["output"] = Source(Cell(answer, TEXT), response.name)


def _content(work: Work, mapping: ColumnMapping) -> str:
    """SQL for a row as its source has it, so that another mapping does not make it a new row."""
    cells = {folded(name): cell for name, cell in mapping.table.columns.items()}
    cells |= {f"={name}": cell for name, cell in mapping.constants.items()}
    entries = [f"{literal(name)} || ':' || {canonical(cells[name])}" for name in sorted(cells)]
    defaults = literal(to_json(work.options.defaults, sort_keys=True))
    return f"concat_ws(chr(31), {', '.join([defaults, *entries])})"


def settle_logs(work: Work, parts: Sequence[Part], stored: str | None) -> str | None:
    """SQL for the final logs of an import, or None if its parts need no change.

    Equal rows of one file are numbered, so that all count and a grown file adds only its new
    ones. A known call that comes with other columns gets the id that it has. An id that is still
    repeated is one call, which is kept once.

    Args:
        work: The import.
        parts: Its converted logs.
        stored: SQL for the workspace's logs, if it has any.
    """
    files = scan([part.path for part in parts])
    repeats = may_repeat(work, files, "id")
    rows = f"SELECT *, file_index, file_row_number, id AS new_id FROM {files}"
    if repeats:
        _refuse_clashes_within(work, parts)
        nth = "row_number() OVER (PARTITION BY id, file_index ORDER BY file_row_number)"
        numbered = f"""SELECT file_index, file_row_number, id || '-' || {nth} AS same_id
            FROM {files} WHERE {is_made("id")} AND length(id) = {len(MADE) + 24}
            QUALIFY {nth} > 1"""
        work.db.execute(f"CREATE OR REPLACE TEMP TABLE numbered AS {numbered}")
        rows = _with_ids(rows, "numbered")
    if same := find_same_calls(work, parts, rows, stored):
        rows = _with_ids(rows, same)
        [count] = work.row(f"SELECT count(*) FROM {same}")
        work.problems.note(
            f"{count:,} of the rows are known calls with other columns: they have the same time, "
            "and agree in all that both have. They were not added again."
        )
    if is_merged := (repeats or same) and may_repeat(work, f"({rows})", "new_id"):
        rows = _merged(work, rows)
    else:
        rows = f"SELECT *, true AS keep FROM ({rows})"
    billed = f"success AND cached IS NOT TRUE AND file_index IN {indexes(parts, exported=False)}"
    written = count_in_metadata("tokens_cache_write")
    priced = with_costs(work, f"SELECT *, {written} AS tokens_cache_write FROM ({rows})", billed)
    if not (repeats or same or priced):
        return None
    new = {"id": "new_id"}
    if is_merged:
        new |= {"cost": "cost", "cost_source": "cost_source", "feedback": "feedback"}
        new |= {"metadata": "more_metadata"}
    if priced:
        new |= {"cost": "new_cost", "cost_source": "new_source"}
    return amended(work, [part.path for part in parts], priced or rows, new)


def _with_ids(rows: str, ids: str) -> str:
    return f"""SELECT log.* REPLACE (coalesce(same_id, new_id) AS new_id)
        FROM ({rows}) AS log LEFT JOIN {ids} USING (file_index, file_row_number)"""


def _merged(work: Work, rows: str) -> str:
    """SQL that keeps the first row of each call, with the last cost and thumb that it was given."""
    place = "(file_index::BIGINT << 40) + file_row_number"
    repeated = f"SELECT new_id FROM ({rows}) GROUP BY new_id HAVING count(*) > 1"
    work.db.execute(f"""CREATE OR REPLACE TEMP TABLE merged AS
        SELECT new_id, min({place}) AS first_place, arg_max(feedback, {place}) AS last_feedback,
            arg_max(cost, {place}) AS last_cost,
            arg_max(cost_source, {place}) FILTER (cost IS NOT NULL) AS last_source,
            min(cost) <> max(cost) OR min(feedback) <> max(feedback) AS is_changed,
            arg_min_null(metadata, {place}) AS first_metadata,
            arg_max(metadata, {place}) AS last_metadata
        FROM ({rows}) WHERE new_id IN ({repeated}) GROUP BY new_id""")
    if count := work.row("SELECT count(*) FROM merged WHERE is_changed")[0]:
        work.problems.note(
            f"{count:,} of the calls came again with another cost or feedback. The last was taken."
        )
    return f"""SELECT log.* REPLACE (coalesce(last_feedback, feedback) AS feedback,
            coalesce(last_cost, cost) AS cost, coalesce(last_source, cost_source) AS cost_source),
        {with_new_keys("first_metadata", "last_metadata")} AS more_metadata,
        coalesce({place} = first_place, true) AS keep
        FROM ({rows}) AS log LEFT JOIN merged USING (new_id)"""


def _given_ids(parts: Sequence[Part]) -> str | None:
    """SQL for the rows whose ids come from a table of the user's own, so may not be unique."""
    paths = [part.path for part in parts if part.unsure_ids]
    return f"(SELECT * FROM {scan(paths)} WHERE NOT {is_made('id')})" if paths else None


def _refuse_clashes_within(work: Work, parts: Sequence[Part]) -> None:
    if given := _given_ids(parts):
        repeated = f"SELECT id FROM {given} GROUP BY id HAVING count(*) > 1"
        _refuse_clashes(work, parts, f"FROM {given} WHERE id IN ({repeated})", "another row")


def refuse_clashes_with(work: Work, parts: Sequence[Part], now: Snapshot, table: str) -> None:
    """Stop at a row that has a stored log's id but is another call. It would be dropped."""
    if not (given := _given_ids(parts)) or not (stored := stored_among(work, now, table, given)):
        return
    shared = f"id IN (SELECT id FROM {given} SEMI JOIN {stored} USING (id))"
    both = f"FROM {given} WHERE {shared} UNION ALL BY NAME FROM {stored} WHERE {shared}"
    _refuse_clashes(work, parts, both, "a log in the workspace")


def _refuse_clashes(work: Work, parts: Sequence[Part], rows: str, other: str) -> None:
    differs = " ".join(
        f"WHEN min(hash({sql})) FILTER ({sql} IS NOT NULL) <> max(hash({sql})) "
        f"FILTER ({sql} IS NOT NULL) THEN '{name}'"
        for name, sql in _IDENTITY.items()
    )
    clash = work.row(f"""SELECT id, CASE {differs} END AS differs FROM ({rows})
        GROUP BY id HAVING differs IS NOT NULL LIMIT 1""")
    if clash:
        holder = next(
            part.name
            for part in reversed(parts)
            if work.row(f"SELECT 1 FROM {scan([part.path])} WHERE id = {literal(clash[0])}")
        )
        raise InputError(
            f"{holder}: the row with the id {clash[0]!r} shares it with {other}, yet their "
            f"{clash[1]} differs. If the column does not identify calls, pass "
            "columns={'id': None}, which keeps it in metadata. Nothing was imported."
        )
