"""One query that turns a mapped table into our columns, and finds its bad rows."""

from collections.abc import Collection

from evalkit.core.errors import InputError
from evalkit.core.values import to_json
from evalkit.importers import cells, credentials, scores
from evalkit.importers.cells import Conventions, RowCheck, SqlValue
from evalkit.importers.context import ImportContext
from evalkit.importers.mapping import FIELDS, ColumnMapping
from evalkit.models.providers.provider import finish_reason
from evalkit.store import schema
from evalkit.store.sql import literal

_MAY_HOLD_CREDENTIALS = ("request", "response", "params", "metadata", "error")
_MAY_BE_A_URL = ("provider", "model", "target")


def convert(ctx: ImportContext, mapping: ColumnMapping) -> str:
    """SQL for a table's good rows: our columns, `json_fields` and `scores`, beside its own cells.

    If the table `reports`, each bad row is reported now. Otherwise the query fails at the first.
    """
    table, ours = mapping.table, FIELDS[mapping.kind]
    conventions = _conventions(ctx, mapping)
    spare = _spare_values(ctx, mapping)
    texts, read, tidied = {}, {}, {}
    checks = [
        *stray_row_checks(mapping),
        *mapping.checks,
        cells.nesting_check("a column", "__spare"),
    ]
    for name, source in mapping.fields.items():
        kind, cell = ours[name], source.cell
        if kind in (schema.TEXT, schema.JSON, schema.TIME):
            texts[f"__text_{name}"] = cell.text
            source = source._replace(cell=SqlValue(cell.sql, cell.type, f"__text_{name}"))
        read[f"__read_{name}"] = cells.value(name, kind, source, conventions)
        tidied[f"__{name}"] = cells.tidied(name, kind, f"__read_{name}", conventions)
        checks += filter(None, [cells.check(name, kind, source, f"__read_{name}", conventions)])
    for name, source in mapping.cache.items():
        count = cells.value(name, schema.COUNT, source, conventions)
        checks += filter(None, [cells.check("tokens_in", schema.COUNT, source, count, conventions)])
        count = f"try_cast({count} AS BIGINT)"
        if mapping.cache_is_apart:
            tidied["__tokens_in"] += f" + coalesce({count}, 0)"
        if name not in ours:  # Its cost is computed from there.
            spare[to_json(name)] = f"nullif({count}, 0)::VARCHAR"
    entries = ", ".join(f"{literal(f'{key}:')} || {sql}" for key, sql in spare.items())
    read["__spare"] = f"nullif(concat_ws(',', {entries or 'NULL'}), '')"
    values, scored, score_checks = scores.read_scores(ctx, mapping, conventions)
    read |= values
    checks += score_checks

    any_value = " OR ".join(f"{cell.sql} IS NOT NULL" for cell in table.columns.values())
    rows = f"FROM ({table.sql}) WHERE {any_value or 'false'}" if table.has_empty_rows else table.sql
    # Each step is a query of its own, so that what the next uses twice is computed once.
    for step in (texts, read, tidied):
        rows = _extended(rows, step)
    columns = _columns(ctx, mapping) | {"metadata": _metadata(mapping, spare), "scores": scored}
    failed = " OR ".join(f"({check.failed})" for check in checks) or "false"
    if table.reports:
        _report(ctx, rows, checks)
        rows = f"SELECT * FROM ({rows}) WHERE ({failed}) IS NOT TRUE"
    else:
        # In a column, not in a filter, for which DuckDB would read each cell twice.
        columns["metadata"] = f"if({failed}, error('bad row'), {columns['metadata']})"
    rows = _extended(rows, columns)
    return rows if mapping.kind == "cases" else _without_credentials(ctx, mapping, rows)


def _without_credentials(ctx: ImportContext, mapping: ColumnMapping, rows: str) -> str:
    given = {*mapping.fields, *ctx.options.defaults, *["metadata"] * bool(mapping.extras)}
    # What a tool was given is no conversation, and may well be a key.
    also = ("input", "output") if mapping.kind == "steps" and not mapping.table.exported else ()
    names = [name for name in (*_MAY_HOLD_CREDENTIALS, *also) if name in given]
    rows = _extended(rows, {f"__lower_{name}": credentials.searched(name) for name in names})
    rows = _extended(rows, {f"__suspect_{n}": credentials.suspect(f"__lower_{n}") for n in names})
    when = {name: f"__suspect_{name}" for name in names}
    when |= {name: f"contains({name}, '://')" for name in _MAY_BE_A_URL if name in given}
    if mapping.table.exported and mapping.kind == "results" and "metadata" in when:
        # Such a version is of a case with fields of its own, which a run stores as they are.
        when["metadata"] += " AND contains(case_version, '-') IS NOT TRUE"

    # A server may quote, in its error, a key that the row has elsewhere.
    sent = [name for name in ("request", "params", "metadata") if name in names]
    apart = mapping.credentials | _settings(mapping)
    has_keys = " OR ".join([str(bool(apart)), *(f"__suspect_{n}" for n in sent)])
    values = [f"if(json_valid({name}), {name}, NULL)" for name in sent]
    values += [f"json_object({literal(n)}, {c.text})" for n, c in mapping.credentials.items()]
    values += [cell.json for cell in _settings(mapping).values()]
    failed = {"error": "error IS NOT NULL", "response": "contains(lower(response), 'error')"}
    beside = {}
    for name in failed.keys() & when.keys():
        when[name] += f" OR ({failed[name]} AND ({has_keys}))"
        beside[name] = f"'[' || concat_ws(',', {', '.join(values) or 'NULL'}) || ']'"

    public = {
        f"__public_{name}": f"""if({test},
            {credentials.without_credentials(ctx, name, name, beside.get(name))}, {name})"""
        for name, test in when.items()
    }
    replaced = [f"__public_{name} AS {name}" for name in when]
    if "response" in when:  # A reply of an unknown shape is the output, whole.
        is_copy = "starts_with(output, '{') AND output = response"
        replaced.append(f"if({is_copy}, __public_response, output) AS output")
    rows = _extended(rows, public)
    return f"SELECT * REPLACE ({', '.join(replaced)}) FROM ({rows})" if replaced else rows


def _extended(rows: str, columns: dict[str, str]) -> str:
    added = "".join(f", {sql} AS {name}" for name, sql in columns.items())
    return f"SELECT *{added} FROM ({rows})"


def _conventions(ctx: ImportContext, mapping: ColumnMapping) -> Conventions:
    """What the user said of spellings, and once a row has failed, what the values show."""
    table, options, fields = mapping.table, ctx.options, mapping.fields
    decimal, day_first, zero_is_unrated = (
        options.decimal,
        options.day_first,
        table.known is not None,
    )
    if decimal is None and table.known is None and (table.reports or table.semicolons):
        kinds = FIELDS[mapping.kind]
        counts = [s.cell for name, s in fields.items() if kinds[name] == schema.COUNT]
        others = [s.cell for name, s in fields.items() if kinds[name] == schema.NUMBER]
        others += [source.cell for source in mapping.scores.values()]
        decimal = cells.find_decimal(ctx, table, counts, others)
    if table.reports and table.known is None:
        if day_first is None and "created_at" in fields:
            day_first = cells.find_day_first(ctx, table, fields["created_at"].cell)
        if "feedback" in fields:
            said = cells.word(fields["feedback"].cell)
            [zero_is_unrated] = ctx.row(
                f"SELECT bool_or({said} IN ('-1', '-1.0')) OR NOT bool_or({said} IN ('1', '1.0')) "
                f"FROM ({table.sql})"
            )
    exported = bool(table.exported)
    stated = exported or (table.known == {} and mapping.kind != "results")
    return Conventions(decimal, table.semicolons, day_first, zero_is_unrated, exported, stated)


def _columns(ctx: ImportContext, mapping: ColumnMapping) -> dict[str, str]:
    columns, structured = {}, {}
    for name, kind in FIELDS[mapping.kind].items():
        source = mapping.fields.get(name)
        read = f"__{name}" if source else "NULL"
        structured[name] = source.cell.structured if source else "false"
        if name in ctx.options.defaults and name != "metadata":
            default = cells.constant(name, ctx.options.defaults[name])
            structured[name] = f"if({read} IS NULL, {default.cell.structured}, {structured[name]})"
            read = f"coalesce({read}, {_default(ctx, name, kind)})"
        if name == "finish_reason" and source and not mapping.table.exported:
            read = ctx.function(finish_reason, read)
        columns[name] = f"({read})::{schema.TEXT if kind == schema.JSON else kind}"
    marks = {n: structured[n] for n in schema.ANY_VALUE if structured.get(n, "false") != "false"}
    return columns | {"json_fields": _json_fields(mapping, marks)}


def _json_fields(mapping: ColumnMapping, marks: dict[str, str]) -> str:
    if given := mapping.side.get("json_fields"):
        # Someone may have typed over the JSON in a spreadsheet.
        held = [name for name in schema.ANY_VALUE if name in mapping.fields]
        marks = {n: f"""contains({given.text}, '"{n}"') AND json_valid(__{n})""" for n in held}
    if not marks:
        return "NULL::VARCHAR[]"
    names = ", ".join(f"CASE WHEN {test} THEN '{name}' END" for name, test in marks.items())
    return f"string_split(nullif(concat_ws(',', {names}), ''), ',')"


def _default(ctx: ImportContext, name: str, kind: str) -> str:
    given = ctx.options.defaults[name]
    source, conventions = cells.constant(name, given), Conventions(day_first=ctx.options.day_first)
    read = cells.value(name, kind, source, conventions)
    check = cells.check(name, kind, source, f"({read})", conventions)
    if check and ctx.row(f"SELECT {check.failed}")[0]:
        raise InputError(f"defaults= gives {given!r} for {name}, which holds {kind} values.")
    return read


def _spare_values(ctx: ImportContext, mapping: ColumnMapping) -> dict[str, str]:
    """SQL for the JSON of each unmapped column and default, by its key as JSON."""
    defaults = ctx.options.defaults.get("metadata") or {}
    if not isinstance(defaults, dict):
        raise InputError(f"defaults= gives {defaults!r} for metadata, which must be a dict.")
    values = {to_json(str(key)): literal(to_json(value)) for key, value in defaults.items()}
    settings = _settings(mapping)
    for name, cell in mapping.extras.items():
        key = to_json(name)
        if mapping.table.format in TEXT_FORMATS:  # A stray space would split a group in two.
            cell = SqlValue(f"nullif(trim({cell.sql}, ' '), '')", cell.type)
        value = cell.json
        if name in settings:
            # Rows repeat these, so the rule runs once for many, which it cannot on whole metadata.
            public = credentials.without_credentials(ctx, "metadata", value)
            value = f"if(starts_with({value}, '{{'), {public}, {value})"
        values[key] = f"coalesce({value}, {values[key]})" if key in values else value
    return values


def _settings(mapping: ColumnMapping) -> dict[str, SqlValue]:
    """The spare columns that are likely to have credentials within them."""
    extras = {} if mapping.kind == "cases" else mapping.extras
    return {n: cell for n, cell in extras.items() if n.lower().endswith(("headers", "config"))}


def _metadata(mapping: ColumnMapping, spare_keys: Collection[str]) -> str:
    """SQL for one object: the row's own metadata, over the entries in `__spare`."""
    spare = "'{' || __spare || '}'"
    if "metadata" not in mapping.fields:
        return spare
    own = """if(starts_with(__metadata, '{'), __metadata, '{"metadata":' || __metadata || '}')"""
    # Joining text is far cheaper than merging JSON, which is needed only if a key may repeat.
    # Without its first quote, a key is found much faster.
    repeats = "".join(
        f" OR (contains(__metadata, {literal(key[1:])}) AND contains(__spare, {literal(key)}))"
        for key in spare_keys
    )
    return f"""CASE WHEN __metadata IS NULL THEN {spare} WHEN __spare IS NULL THEN {own}
        WHEN NOT starts_with(__metadata, '{{"') OR contains(__metadata, '\\u'){repeats}
        THEN json_merge_patch({spare}, {own})::VARCHAR
        ELSE concat('{{', __spare, ',', substr(__metadata, 2)) END"""


def _report(ctx: ImportContext, rows: str, checks: list[RowCheck]) -> None:
    if not checks:
        return
    cases = " ".join(f"WHEN {check.failed} THEN {check.message}" for check in checks)
    found = ctx.db.execute(f"""
        SELECT * FROM (SELECT __file, __place, CASE {cases} END AS problem FROM ({rows}))
        WHERE problem IS NOT NULL {"" if ctx.problems.skip else "LIMIT 1"}""")
    for file, place, problem in found.fetchall():
        ctx.problems.report(file, place, problem)


# Rows that are not data: totals, a second header, and remarks among cases

TEXT_FORMATS = ("CSV", "TSV", "Excel")
_TOTALS = r"(?i)\pZ*((grand |sub-?)?totals?|sum|average|avg|mean):?\pZ*"
_NUMBER = "[-+$€£%.,0-9eE ]*"


def stray_row_checks(mapping: ColumnMapping) -> list[RowCheck]:
    """The checks that apply to a table. They may name its converted columns, as `__input`."""
    checks = []
    if mapping.table.format in TEXT_FORMATS and len(mapping.table.columns) > 1:
        checks += [_repeated_header(mapping), _totals(mapping)]
    if mapping.kind == "cases" and "input" in mapping.fields:
        empty = " AND ".join(f"__{name} IS NULL" for name in mapping.fields)
        checks.append(
            RowCheck(empty, "'it has no input, nor any other field of a case. Delete it.'")
        )
    return checks


def _repeated_header(mapping: ColumnMapping) -> RowCheck:
    """Files that were joined end to end bring their headers and byte-order marks along."""
    columns = mapping.table.columns
    row = f"[{', '.join(cell.sql for cell in columns.values())}]"
    named = "coalesce(nullif(trim(cell, ' \ufeff'), ''), 'column ' || number)"
    header = f"[{', '.join(map(literal, columns))}]"
    same = f"list_transform({row}, lambda cell, number: {named}) = {header}"
    name, last = [*columns.items()][-1]
    suspect = f"coalesce(contains({last.sql}, {literal(name)}), true)"
    failed = f"CASE WHEN {suspect} THEN {same} END"
    return RowCheck(failed, "'it repeats the header. Delete it.'")


def _totals(mapping: ColumnMapping) -> RowCheck:
    """A label in the first column, or in the second after an empty cell, and then only numbers."""
    first, second, *rest = mapping.table.columns.values()
    label = f"coalesce({first.sql}, {second.sql})"
    figures = [f"if({first.sql} IS NULL, NULL, {second.sql})", *(cell.sql for cell in rest)]
    only_numbers = f"regexp_full_match(concat({', '.join(figures)}), '{_NUMBER}')"
    # "sum" can be a case's input or name, so a row with content must also have an empty cell.
    content = [f"__{name}" for name in ("input", "output", "expected") if name in mapping.fields]
    no_content = f"coalesce({', '.join([*content, 'NULL'])}) IS NULL"
    after = ", ".join(cell.sql for cell in (second, *rest))
    gaps = [f"list_count([{after}]) <= {len(rest)}"] if rest else []
    unlike_data = " OR ".join([*gaps, "false" if mapping.kind == "cases" else no_content])
    failed = f"""CASE WHEN regexp_full_match({label}, '{_TOTALS}')
        THEN {only_numbers} AND ({unlike_data}) END"""
    problem = "it is a row of totals, which would be counted as data. Delete it, or rename it."
    return RowCheck(failed, literal(problem))
