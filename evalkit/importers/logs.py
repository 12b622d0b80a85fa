"""Mapped rows into logs: what a source leaves out, ids, repeats and costs."""

from collections.abc import Sequence

from evalkit.core.errors import InputError
from evalkit.core.values import to_json
from evalkit.importers import numbers
from evalkit.importers.convert import convert
from evalkit.importers.costs import count_in_metadata, with_costs
from evalkit.importers.mapping import FIELDS, ColumnMapping, Source
from evalkit.importers.names import folded
from evalkit.importers.parts import Part, amended, indexes, may_repeat
from evalkit.importers.tables.table import Cell, Work, scan
from evalkit.importers.usage import find_usage
from evalkit.store.schema import JSON, TEXT
from evalkit.store.snapshot import Snapshot
from evalkit.store.sql import literal
from evalkit.store.views import POSITION

_MADE = "row-"
_FAILED = (
    "(.*[ _-])?(error|errored|failed|failure)([ _:-].*)?|time(d[ _-]?)?out|cancell?ed|aborted"
    "|rate[ _-]?limit(ed)?|too many requests|throttled|rejected|blocked|denied|unauthorized"
    "|forbidden|expired|incomplete|pending|queued|running|in[ _-]progress"
)
_LEADING_CODE = r"^(?:http )?([1-5]\d\d)\b"
_FEW_REPEATS = 5000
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
    content = f"json_array({', '.join(FIELDS['logs'])})" if has_ids else _content(work, mapping)
    filled = {
        "id": f"coalesce(id, '{_MADE}' || left(md5({content}), 24))",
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
    entries = [f"{literal(name)} || ':' || {_canonical(cells[name])}" for name in sorted(cells)]
    defaults = literal(to_json(work.options.defaults, sort_keys=True))
    return f"concat_ws(chr(31), {', '.join([defaults, *entries])})"


def _canonical(cell: Cell) -> str:
    """A value spelled alike whether it came from CSV, JSON or a DataFrame."""
    text = cell.text
    nested = f"WHEN left({cell.json}, 1) = '{{' THEN json_normalize({cell.json})::VARCHAR"
    return f"""CASE {nested if cell.type == JSON or cell.nested else ""}
        WHEN {text} LIKE '____-__-__%' AND strlen({text}) < 40
        THEN coalesce(epoch_us(try_cast({text} AS TIMESTAMPTZ))::VARCHAR, {text})
        WHEN {text} IN ('True', 'TRUE', 'False', 'FALSE') THEN lower({text})
        WHEN ends_with({text}, '.0') THEN ({text})[:-3] ELSE nullif({text}, '') END"""


def settle_logs(work: Work, parts: Sequence[Part]) -> str | None:
    """SQL for the final logs of an import, or None if its parts need no change.

    Equal rows of one file are numbered, so that all count and a grown file adds only its new
    ones. An id that is still repeated is one call, which is kept once.
    """
    files = scan([part.path for part in parts])
    repeats = may_repeat(work, files, "id")
    rows = f"SELECT *, file_index, file_row_number, id AS new_id, true AS keep FROM {files}"
    if repeats:
        _refuse_clashes_within(work, parts)
        rows = f"""WITH counted AS (
                SELECT *, file_index, file_row_number,
                    row_number() OVER (PARTITION BY id, file_index ORDER BY file_row_number) AS nth,
                    if(nth > 1 AND starts_with(id, '{_MADE}') AND length(id) = {len(_MADE) + 24},
                        id || '-' || nth, id) AS new_id
                FROM {files}
            )
            SELECT *, row_number() OVER (PARTITION BY new_id ORDER BY file_index, nth) = 1 AS keep
            FROM counted"""
    billed = f"success AND cached IS NOT TRUE AND file_index IN {indexes(parts, exported=False)}"
    written = count_in_metadata("tokens_cache_write")
    priced = with_costs(work, f"SELECT *, {written} AS tokens_cache_write FROM ({rows})", billed)
    if not repeats and not priced:
        return None
    new = {"id": "new_id"} | ({"cost": "new_cost", "cost_source": "new_source"} if priced else {})
    return amended(work, [part.path for part in parts], priced or rows, new)


def _given_ids(parts: Sequence[Part]) -> str | None:
    """SQL for the rows whose ids come from a table of the user's own, so may not be unique."""
    paths = [part.path for part in parts if part.unsure_ids]
    return f"(SELECT * FROM {scan(paths)} WHERE NOT starts_with(id, '{_MADE}'))" if paths else None


def _refuse_clashes_within(work: Work, parts: Sequence[Part]) -> None:
    if given := _given_ids(parts):
        repeated = f"SELECT id FROM {given} GROUP BY id HAVING count(*) > 1"
        _refuse_clashes(work, parts, f"FROM {given} WHERE id IN ({repeated})", "another row")


def refuse_clashes_with(work: Work, parts: Sequence[Part], now: Snapshot, table: str) -> None:
    """Stop at a row that has a stored log's id but is another call. It would be dropped."""
    if not (given := _given_ids(parts)):
        return
    # Ids first, so that only the row groups that hold a repeat have their text unpacked.
    found = work.db.execute(f"""SELECT {POSITION} FROM {now.with_positions(table)}
        SEMI JOIN {given} USING (id) LIMIT {_FEW_REPEATS}""").fetchall()
    if not found:
        return
    stored = now.stored(table)
    if len(found) < _FEW_REPEATS:
        stored = now.at_positions(table, [position for (position,) in found]).stored(table)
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
