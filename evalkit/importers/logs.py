"""Mapped rows into logs and steps: what a source leaves out, ids, repeats and costs."""

from collections.abc import Callable, Sequence

from evalkit.core.errors import InputError
from evalkit.core.sessions import session_in
from evalkit.core.values import parsed, to_json, to_text
from evalkit.importers import cells
from evalkit.importers.cells import Origin, SqlValue, canonical
from evalkit.importers.context import ImportContext, scan
from evalkit.importers.convert import convert
from evalkit.importers.corrections import with_new_keys
from evalkit.importers.costs import count_in_metadata, with_costs
from evalkit.importers.mapping import FIELDS, FIRST_FIELDS, ColumnMapping, find_usage
from evalkit.importers.names import folded
from evalkit.importers.parts import (
    MADE,
    Converted,
    amended,
    facts_of,
    indexes,
    is_made,
    source_file,
)
from evalkit.models.providers import read_exchange
from evalkit.models.steps import KINDS
from evalkit.store.engine import may_repeat
from evalkit.store.schema import LOGS, TAGS, TEXT
from evalkit.store.sql import literal

_FAILED = (
    "(.*[ _-])?(error|errored|failed|failure)([ _:-].*)?|time(d[ _-]?)?out|cancell?ed|aborted"
    "|rate[ _-]?limit(ed)?|too many requests|throttled|rejected|blocked|denied|unauthorized"
    "|forbidden|expired|incomplete|pending|queued|running|in[ _-]progress"
)
# A pattern that starts with one rare character is searched for many times as fast.
_SESSION_KEY = '"[^"]{0,16}(?i:(session|conversation|thread|chat)([^a-z]?id)?)" ?:'
_LEADING_CODE = r"^(?:http )?([1-5]\d\d)\b"
# What two records of one call cannot disagree about.
_IDENTITY = {
    "created_at": "epoch_ms(created_at) // 1000",
    **{name: name for name in ("model", "tokens_in", "tokens_out")},
    "duration_ms": "round(duration_ms)",
    **{name: f"if(json_fields IS NULL, md5({name}), NULL)" for name in ("input", "output")},
}


def log_rows(ctx: ImportContext, mapping: ColumnMapping) -> str:
    """SQL for a table's logs, with their `scores`. Equal rows still share an id."""
    spare = {folded(name): cell for name, cell in mapping.extras.items()}
    status = SqlValue("NULL", TEXT)
    if mapping.table.known is None:
        find_usage(ctx, mapping, _find_in_response(ctx, mapping))
        status = spare.get("status", status)
    said = cells.word(status)
    code = f"""coalesce(status_code, try_cast({status.text} AS BIGINT),
        try_cast(regexp_extract({said}, '{_LEADING_CODE}', 1) AS BIGINT))"""
    failed = f"""{LOGS.failed} OR {code} >= 400 OR {said} IN {cells.NO}
        OR ({said} <> 'no error' AND regexp_full_match({said}, '{_FAILED}'))"""
    # A known format hardly ever lacks an id, and planning the thorough digest takes time.
    has_ids = mapping.table.known is not None and "id" in mapping.fields
    own = ", ".join(FIRST_FIELDS["logs"]).replace("result_id", "NULL")
    content = f"json_array({own})" if has_ids else _content(ctx, mapping)
    filled = {
        "id": f"coalesce(id, '{MADE}' || left(md5({content}), 24))",
        "session_id": _session(ctx, mapping),
        "status_code": code,
        "success": f"coalesce(success, ({failed}) IS NOT TRUE)",
        "tokens_total": "coalesce(tokens_total, tokens_in + tokens_out)",
        "cost_source": "CASE WHEN cost IS NOT NULL THEN coalesce(cost_source, 'reported') END",
    }
    if mapping.table.exported:
        filled = {"id": filled["id"]}
    names = [*FIELDS["logs"], "json_fields", "scores", *mapping.origin]
    columns = ", ".join(f"{filled.get(name, name)} AS {name}" for name in names)
    return f"SELECT {columns} FROM ({convert(ctx, mapping)})"


def step_rows(ctx: ImportContext, mapping: ColumnMapping) -> str:
    """SQL for a table's steps, with their `scores`."""
    content = ", ".join(name for name in FIRST_FIELDS["steps"] if name != "result_id")
    filled = {
        "id": f"coalesce(id, 'step-' || left(md5(json_array({content})), 24))",
        "kind": f"if(kind IN {KINDS}, kind, 'other')",
    }
    names = [*FIELDS["steps"], "json_fields", "scores"]
    columns = ", ".join(f"{filled.get(name, name)} AS {name}" for name in names)
    return f"SELECT {columns} FROM ({convert(ctx, mapping)})"


def settle_steps(ctx: ImportContext, parts: Sequence[Converted]) -> str:
    """SQL for the final steps of an import, each once."""
    paths = [part.path for part in parts]
    if not may_repeat(ctx.db, scan(paths), "id"):
        return f"SELECT * FROM {scan(paths)}"
    first = "row_number() OVER (PARTITION BY id ORDER BY file_index, file_row_number) = 1"
    changes = f"SELECT id, file_index, file_row_number, {first} AS keep FROM {scan(paths)}"
    return amended(ctx, paths, changes, {"id": "id"})


def _find_in_response(ctx: ImportContext, mapping: ColumnMapping) -> Origin | None:
    """Look for the output and the finish reason inside `response`, and return its `usage`."""
    taken = {*mapping.fields, *ctx.options.columns}
    if "response" not in mapping.fields or taken >= {"output", "finish_reason", "tokens_in"}:
        return None
    response = mapping.fields["response"]
    text = response.cell.text
    # Python takes ten times as long, so SQL takes the values of OpenAI's chat replies itself.
    chat = "['$.choices[0].message.content', '$.choices[0].finish_reason', '$.usage']"
    found = mapping.add(
        ctx,
        f"""CASE WHEN NOT (starts_with({text}, '{{') AND json_valid({text})) THEN [{text}]
            WHEN contains({text}, '"choices"') THEN ({text}) ->> {chat}
            ELSE {ctx.function(_read_reply, text, gives=TAGS)} END""",
    )
    output = f"{found}[1]" if "request" in taken else f"coalesce({found}[1], {text})"
    for name, sql in (("output", output), ("finish_reason", f"{found}[2]")):
        if name not in taken:
            mapping.fields[name] = Origin(SqlValue(sql, TEXT), response.name)
    has_usage = f"SELECT 1 FROM ({mapping.table.sql}) WHERE {found}[3] NOT NULL LIMIT 1"
    is_wanted = "tokens_in" not in taken and ctx.row(has_usage)
    return Origin(SqlValue(f"{found}[3]", TEXT), response.name) if is_wanted else None


def _read_reply(response: str) -> list[str | None]:
    call = read_exchange(None, response)
    usage = call.body.get("usage") or call.body.get("usageMetadata")
    return [to_text(call.output), call.finish_reason, to_text(usage)]


def _session(ctx: ImportContext, mapping: ColumnMapping) -> str:
    """SQL for a log's session: its own, else one that its metadata or its request names."""
    found = ["session_id"]
    if "session_id" in ctx.options.columns:
        return found[0]
    named = """CASE WHEN contains(metadata, '"session_id"') THEN metadata ->> 'session_id' END"""
    found.append(f"nullif({named}, '')")
    for name in ("metadata", *["request"] * ("request" in mapping.fields)):
        read = ctx.function(_session_in, name)
        found.append(f"CASE WHEN regexp_matches({name}, {literal(_SESSION_KEY)}) THEN {read} END")
    return f"coalesce({', '.join(found)})"


def _session_in(text: str) -> str | None:
    return session_in(fields) if isinstance(fields := parsed(text), dict) else None


def _content(ctx: ImportContext, mapping: ColumnMapping) -> str:
    """SQL for a row as its source has it, so that another mapping does not make it a new row."""
    own = {folded(name): cell for name, cell in mapping.table.columns.items()}
    if mapping.table.known is not None:  # A log is the same with and without its result.
        own.pop("resultid", None)
    own |= {f"={name}": cell for name, cell in mapping.constants.items()}
    entries = [f"{literal(f'{name}:')} || {canonical(own[name])}" for name in sorted(own)]
    defaults = literal(to_json(ctx.options.defaults, sort_keys=True))
    return f"concat_ws(chr(31), {', '.join([defaults, *entries])})"


def settle_logs(ctx: ImportContext, parts: Sequence[Converted], stored: str | None) -> str | None:
    """SQL for the final logs of an import, or None if its parts need no change.

    Equal rows of one file are numbered, so that all count and a grown file adds only its new
    ones. A known call that comes with other columns gets the id that it has. An id that is still
    repeated is one call, which is kept once.

    Args:
        ctx: The import.
        parts: Its converted logs.
        stored: SQL for the workspace's logs, if it has any.
    """
    files = scan([part.path for part in parts])
    repeats = may_repeat(ctx.db, files, "id")
    rows = f"SELECT *, file_index, file_row_number, id AS new_id FROM {files}"
    if repeats:
        _refuse_clashes_within(ctx, parts)
        nth = f"row_number() OVER (PARTITION BY id, {source_file(parts)} ORDER BY file_row_number)"
        numbered = f"""SELECT file_index, file_row_number, id || '-' || {nth} AS same_id
            FROM {files} WHERE {is_made("id")} AND length(id) = {len(MADE) + 24}
            QUALIFY {nth} > 1"""
        ctx.db.execute(f"CREATE OR REPLACE TEMP TABLE numbered AS {numbered}")
        rows = _with_ids(rows, "numbered")
    if same := find_same_calls(ctx, parts, rows, stored):
        rows = _with_ids(rows, same)
        [count] = ctx.row(f"SELECT count(*) FROM {same}")
        ctx.problems.note(
            f"{count:,} of the rows are known calls with other columns: they have the same time, "
            "and agree in all that both have. They were not added again."
        )
    if is_merged := (repeats or same) and may_repeat(ctx.db, f"({rows})", "new_id"):
        rows = _merged(ctx, rows)
    else:
        rows = f"SELECT *, true AS keep FROM ({rows})"
    ours = indexes(parts, exported=True)
    billed = f"NOT {LOGS.failed} AND cached IS NOT TRUE AND file_index NOT IN {ours}"
    written = count_in_metadata("tokens_cache_write")
    priced = with_costs(ctx, f"SELECT *, {written} AS tokens_cache_write FROM ({rows})", billed)
    if not (repeats or same or priced):
        return None
    new = {"id": "new_id"}
    if is_merged:
        new |= {"cost": "cost", "cost_source": "cost_source", "feedback": "feedback"}
        new |= {"metadata": "more_metadata"}
    if priced:
        new |= {"cost": "new_cost", "cost_source": "new_source"}
    return amended(ctx, [part.path for part in parts], priced or rows, new)


def _with_ids(rows: str, ids: str) -> str:
    return f"""SELECT log.* REPLACE (coalesce(same_id, new_id) AS new_id)
        FROM ({rows}) AS log LEFT JOIN {ids} USING (file_index, file_row_number)"""


def _merged(ctx: ImportContext, rows: str) -> str:
    """SQL that keeps the first row of each call, with the last cost and thumb that it was given."""
    place = "(file_index::BIGINT << 40) + file_row_number"
    repeated = f"SELECT new_id FROM ({rows}) GROUP BY new_id HAVING count(*) > 1"
    ctx.db.execute(f"""CREATE OR REPLACE TEMP TABLE merged AS
        SELECT new_id, min({place}) AS first_place, arg_max(feedback, {place}) AS last_feedback,
            arg_max(cost, {place}) AS last_cost,
            arg_max(cost_source, {place}) FILTER (cost IS NOT NULL) AS last_source,
            min(cost) <> max(cost) OR min(feedback) <> max(feedback) AS is_changed,
            arg_min_null(metadata, {place}) AS first_metadata,
            arg_max(metadata, {place}) AS last_metadata
        FROM ({rows}) WHERE new_id IN ({repeated}) GROUP BY new_id""")
    if count := ctx.row("SELECT count(*) FROM merged WHERE is_changed")[0]:
        ctx.problems.note(
            f"{count:,} of the calls came again with another cost or feedback. The last was taken."
        )
    return f"""SELECT log.* REPLACE (coalesce(last_feedback, feedback) AS feedback,
            coalesce(last_cost, cost) AS cost, coalesce(last_source, cost_source) AS cost_source),
        {with_new_keys("first_metadata", "last_metadata")} AS more_metadata,
        coalesce({place} = first_place, true) AS keep
        FROM ({rows}) AS log LEFT JOIN merged USING (new_id)"""


def _given_ids(parts: Sequence[Converted]) -> str | None:
    """SQL for the rows whose ids come from a table of the user's own, so may not be unique."""
    paths = [part.path for part in parts if part.unsure_ids]
    return f"(SELECT * FROM {scan(paths)} WHERE NOT {is_made('id')})" if paths else None


def _refuse_clashes_within(ctx: ImportContext, parts: Sequence[Converted]) -> None:
    if given := _given_ids(parts):
        repeated = f"SELECT id FROM {given} GROUP BY id HAVING count(*) > 1"
        _refuse_clashes(ctx, parts, f"FROM {given} WHERE id IN ({repeated})", "another row")


def refuse_clashes_with(
    ctx: ImportContext, parts: Sequence[Converted], stored_among: Callable[[], str | None]
) -> None:
    """Stop at a row that has a stored log's id but is another call. It would be dropped."""
    if not (given := _given_ids(parts)) or not (stored := stored_among()):
        return
    shared = f"id IN (SELECT id FROM {given} SEMI JOIN {stored} USING (id))"
    both = f"FROM {given} WHERE {shared} UNION ALL BY NAME FROM {stored} WHERE {shared}"
    _refuse_clashes(ctx, parts, both, "a log in the workspace")


def _refuse_clashes(ctx: ImportContext, parts: Sequence[Converted], rows: str, other: str) -> None:
    differs = " ".join(
        f"WHEN min(hash({sql})) FILTER ({sql} IS NOT NULL) <> max(hash({sql})) "
        f"FILTER ({sql} IS NOT NULL) THEN '{name}'"
        for name, sql in _IDENTITY.items()
    )
    clash = ctx.row(f"""SELECT id, CASE {differs} END AS differs FROM ({rows})
        GROUP BY id HAVING differs IS NOT NULL LIMIT 1""")
    if clash:
        holder = next(
            part.name
            for part in reversed(parts)
            if ctx.row(f"SELECT 1 FROM {scan([part.path])} WHERE id = {literal(clash[0])}")
        )
        raise InputError(
            f"{holder}: the row with the id {clash[0]!r} shares it with {other}, yet their "
            f"{clash[1]} differs. If the column does not identify calls, pass "
            "columns={'id': None}, which keeps it in metadata. Nothing was imported."
        )


# Recognizing calls that were exported again with other columns, and so have other ids.
#
# An id that evalkit makes is a digest of the whole row. Two rows are the same call all the same if
# they have the same time and agree in every column that both have. Each row is matched once, so
# equal rows still all count.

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
_FACTS = facts_of(_COMPARED)


def find_same_calls(
    ctx: ImportContext, parts: Sequence[Converted], rows: str, stored: str | None
) -> str | None:
    """A table with the `same_id` of each `file_index` and `file_row_number` that is a known call.

    Args:
        ctx: The import.
        parts: Its converted logs.
        rows: A query for those, with `new_id`, `file_index` and `file_row_number`.
        stored: SQL for the workspace's logs, if it has any.

    Returns:
        The table's name, or None if no row is a known call under another id.
    """
    groups: dict[frozenset[str], list[int]] = {}
    for index, part in enumerate(parts):
        groups.setdefault(part.columns, []).append(index)
    found = ctx.new_name()
    ctx.db.execute(f"""CREATE TEMP TABLE {found}
        (file_index BIGINT, file_row_number BIGINT, same_id VARCHAR)""")
    if stored and (read := [index for index, part in enumerate(parts) if part.read_from_bodies]):
        _match_bodies(ctx, f"FROM ({rows}) WHERE file_index IN {read}", stored, found)
    # Files with the same columns give a call the same id, so only unlike files are compared.
    known = [f"SELECT * FROM {stored}"] if stored else []
    earlier: list[int] = []
    unmatched = f"""SELECT * REPLACE (new_id AS id) FROM ({rows})
        ANTI JOIN {found} USING (file_index, file_row_number)"""
    for members in groups.values():
        before = f"{unmatched} WHERE file_index IN {earlier}"
        if olds := known + [before] * bool(earlier):
            new = f"{unmatched} WHERE file_index IN {members}"
            _match(ctx, new, " UNION ALL BY NAME ".join(olds), found)
        earlier += members
    return found if ctx.row(f"SELECT 1 FROM {found} LIMIT 1") else None


def _match_bodies(ctx: ImportContext, new: str, stored: str, found: str) -> None:
    """Match calls by their bodies, as ids that were made from an earlier reading of them differ."""
    own = (
        """json_normalize(json_merge_patch(coalesce(metadata, '{}'), '{"finish_reason": null}'))"""
    )
    content = f"hash(request, response, status_code, duration_ms, {own})"
    nth = f"{content} AS content, row_number() OVER (PARTITION BY {content} ORDER BY %s) AS nth"
    news = f"(SELECT * FROM ({new}) WHERE new_id NOT IN (SELECT id FROM {stored}))"
    olds = f"""SELECT id, {nth.replace("%s", "id")} FROM {stored} AS old
        SEMI JOIN {news} AS new ON old.created_at IS NOT DISTINCT FROM new.created_at
        WHERE {is_made("id")} AND response IS NOT NULL AND id NOT IN (SELECT new_id FROM ({new}))"""
    ctx.db.execute(f"""INSERT INTO {found} SELECT file_index, file_row_number, id FROM ({olds})
        JOIN (SELECT file_index, file_row_number, {nth.replace("%s", "new_id")} FROM {news})
        USING (content, nth)""")


def _match(ctx: ImportContext, new: str, old: str, found: str) -> None:
    # Times first: most imports share few with the workspace, so most row groups are skipped.
    [timed] = ctx.row(f"""CREATE OR REPLACE TEMP TABLE times AS
        SELECT created_at, bool_or({is_made("id")}) AS made
        FROM ({new}) WHERE created_at IS NOT NULL GROUP BY ALL""")
    candidates = f"""SELECT * FROM ({old}) JOIN times USING (created_at)
        ANTI JOIN ({new}) USING (id) WHERE made OR {is_made("id")}"""
    if not timed or not ctx.row(f"SELECT 1 FROM ({candidates}) LIMIT 1"):
        return
    [names] = ctx.row(
        f"SELECT list(DISTINCT f.name) FROM (SELECT unnest({_FACTS}) AS f FROM ({new}))"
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
    facts = f"list_filter({_FACTS}, lambda f: f.name IN [{', '.join(map(literal, shared))}])"
    # A model and a time alone make the same call only if one side has no more to go by.
    telling = f"len(list_intersect(names, {[*_TELLING]})) > 0"
    has_no_more = f"coalesce({', '.join(f'({sql})::VARCHAR' for sql in _TELLING.values())}) IS NULL"
    enough = "true" if _TELLING.keys().isdisjoint(shared) else f"{telling} OR has_no_more"
    ctx.db.execute(f"""CREATE OR REPLACE TEMP TABLE olds AS
        SELECT id, created_at, [f.name FOR f IN facts] AS names, hash(facts) AS content
        FROM (SELECT id, created_at, {facts} AS facts, {has_no_more} AS has_no_more
            FROM ({candidates}))
        WHERE len(facts) > 0 AND ({enough}) GROUP BY ALL""")
    ctx.db.execute(f"""CREATE OR REPLACE TEMP TABLE news AS
        SELECT id, created_at, min((file_index, file_row_number)) AS place, first(facts) AS facts
        FROM (SELECT *, {facts} AS facts FROM ({new}) ANTI JOIN ({old}) USING (id)
            SEMI JOIN olds USING (created_at))
        GROUP BY id, created_at""")
    ctx.db.execute("CREATE OR REPLACE TEMP TABLE pairs (id VARCHAR, same_id VARCHAR)")
    # A row may fit known calls that lack different columns. It takes one, and frees the rest.
    while ctx.row(_PAIR_UP)[0]:
        ctx.db.execute("""DELETE FROM olds WHERE id IN (SELECT same_id FROM pairs);
            DELETE FROM news WHERE id IN (SELECT id FROM pairs)""")
    ctx.db.execute(f"""INSERT INTO {found}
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
