"""Deciding what becomes of each of a source's columns."""

import dataclasses
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import duckdb

from evalkit.core.errors import InputError, suggest
from evalkit.core.sessions import SESSION_NAMES
from evalkit.core.values import parsed
from evalkit.importers import cells
from evalkit.importers.cells import Origin, RowCheck, SourceTable, SqlValue, complaint, unpadded
from evalkit.importers.context import ImportContext, UnknownColumnError
from evalkit.importers.credentials import credential_columns
from evalkit.importers.names import find_column, folded, recognize
from evalkit.models.providers import read_usage
from evalkit.store import schema
from evalkit.store.schema import JSON, TEXT
from evalkit.store.sql import identifier, literal

FIELDS = {
    "logs": schema.LOGS.shown,
    "results": schema.RESULTS.shown,
    "steps": schema.STEPS.shown,
    "cases": {
        name: schema.RESULTS.columns[name]
        for name in (
            *("scenario", "input", "expected", "context", "expected_tool_calls", "goal"),
            *("tags", "metadata"),
        )
    },
}
# The columns that every export has, and that go into an id. One that is added later changes none.
FIRST_FIELDS = {
    kind: [name for name in schema.TABLES[kind].shown if name not in schema.TABLES[kind].added]
    for kind in ("logs", "results", "steps", "sessions")
}
# In a table of the user's own, columns with these names mean something else.
_OURS_ALONE = ("id", "run", "case_version")
# What exports and the readers of known formats say about a row, beside its columns.
SIDE_COLUMNS = (
    *("metric_details", "metric_errors", "lower_is_better", "run_details", "json_fields"),
    *("usual_execution", "source_id"),
)
_ADDED = {
    "session_id": [name for name in SESSION_NAMES if name.endswith("id")],
    "finish_reason": ["finishreason", "stopreason"],
    "cached": ["cached", "cachehit", "iscached"],
}
_TELLS_NOTHING = {"id", "created_at", "scenario", "tags", "metadata"}


@dataclass
class ColumnMapping:
    """What becomes of a table's columns.

    Attributes:
        table: The table, with the values of the user's SQL added.
        kind: "logs", "results", "steps" or "cases".
        fields: The source of each of our columns that has one.
        scores: The source of each metric.
        extras: The columns that go to metadata.
        credentials: The columns that are left out.
        side: Those of `SIDE_COLUMNS` that a known format has.
        constants: The values of SQL that names no column. They are like defaults.
        cache: The counts of tokens read from and written to a prompt cache.
        cache_is_apart: Whether the source of `tokens_in` leaves those out.
        checks: What makes a row bad.
    """

    table: SourceTable
    kind: str
    fields: dict[str, Origin] = field(default_factory=dict)
    scores: dict[str, Origin] = field(default_factory=dict)
    extras: dict[str, SqlValue] = field(default_factory=dict)
    credentials: dict[str, SqlValue] = field(default_factory=dict)
    side: dict[str, SqlValue] = field(default_factory=dict)
    constants: dict[str, SqlValue] = field(default_factory=dict)
    cache: dict[str, Origin] = field(default_factory=dict)
    cache_is_apart: bool = False
    checks: list[RowCheck] = field(default_factory=list)

    @property
    def scored(self) -> bool:
        """Whether the rows may have metrics."""
        return bool(self.scores) or "metric_details" in self.side

    @property
    def origin(self) -> list[str]:
        """The column that tells the table's files apart, if it has several."""
        return ["__origin"] * (self.table.files > 1)

    def add(self, ctx: ImportContext, sql: str) -> str:
        """Give the table a value that is computed once for each row, and return SQL for it."""
        name = f"__{ctx.new_name()}"
        rows = f"SELECT *, {sql} AS {name} FROM ({self.table.sql})"
        self.table = dataclasses.replace(self.table, sql=rows)
        return name


def map_columns(ctx: ImportContext, table: SourceTable, kind: str) -> ColumnMapping:
    """Follow the user's arguments, then match the other columns by name."""
    ours, options = FIELDS[kind], ctx.options
    _refuse_unknown_names(ctx, table, kind)
    mapping = ColumnMapping(table, kind, extras=dict(table.columns))
    if table.known is not None:
        mapping.side = {n: mapping.extras.pop(n) for n in SIDE_COLUMNS if n in table.columns}
    given = {**table.meant, **options.columns}
    for name, theirs in given.items():
        if theirs is not None:
            sources = mapping.fields if name in ours else mapping.scores
            sources[name] = _follow(ctx, mapping, name, theirs)
    for metric in options.metrics:
        if metric not in mapping.scores:
            _find_metric(mapping, metric)
    unset = [name for name in ours if name not in given]
    for name, (theirs, factor) in _match(ctx, mapping, unset).items():
        mapping.fields[name] = Origin(mapping.extras.pop(theirs), theirs, factor)
    if "expected" in mapping.fields and "expected" in unset and table.known is None:
        _set_assertions_apart(ctx, mapping)
    if table.exported:
        _claim_exported_metrics(ctx, mapping)
    elif table.known is None and kind != "cases":
        _refuse_unrecognized(mapping)
    if kind != "cases" and not table.exported:
        _leave_out_credentials(ctx, mapping)
        if table.known is None:
            _copy_added_columns(mapping, unset)
    return mapping


def _copy_added_columns(mapping: ColumnMapping, unset: list[str]) -> None:
    """Fill the columns that we gained later. Theirs stay in metadata, and never make a row bad."""
    theirs = {folded(name): name for name in mapping.extras}
    for ours in schema.TABLES[mapping.kind].added:
        name = next((theirs[usual] for usual in _ADDED.get(ours, ()) if usual in theirs), None)
        if name and ours in unset:
            cell = mapping.extras[name]
            word = f"CASE WHEN {cells.is_known(cell)} THEN {cell.text} END"
            is_flag = FIELDS[mapping.kind][ours] == schema.FLAG
            read = (
                SqlValue(f"({cells.flag(cell)})", schema.FLAG) if is_flag else SqlValue(word, TEXT)
            )
            mapping.fields[ours] = Origin(read, name)


def _refuse_unknown_names(ctx: ImportContext, table: SourceTable, kind: str) -> None:
    ours, options = FIELDS[kind], ctx.options
    for name, theirs in options.columns.items():
        if name not in ours and name not in options.metrics:
            hint = suggest(str(name), ours)
            if theirs in ours and name in table.columns:
                hint = f"Ours comes first: columns={{{theirs!r}: {name!r}}}."
            raise InputError(f"columns= names {name!r}, which is no column of {kind}. {hint}")
    for name in options.defaults:
        if name not in ours or name == "id":
            hint = suggest(str(name), [other for other in ours if other != "id"])
            raise InputError(
                f"defaults= cannot set {name!r} on {kind}. {hint} "
                "Anything else goes in defaults={'metadata': {...}}."
            )


def _follow(ctx: ImportContext, mapping: ColumnMapping, name: str, theirs: str) -> Origin:
    if column := find_column(theirs, mapping.table.columns):
        mapping.extras.pop(column, None)
        return Origin(mapping.table.columns[column], column)
    mapping.table, cell, named, checks = compute(ctx, mapping.table, name, theirs)
    mapping.checks += checks
    if not named:
        mapping.constants[name] = cell
    # A change of unit uses its column up. Other SQL may take only a part, so the rest is kept.
    is_quantity = FIELDS[mapping.kind].get(name) in (schema.NUMBER, schema.COUNT, schema.TIME)
    if is_quantity and len(named) == 1 and not _reaches_inside(theirs, named[0]):
        mapping.extras.pop(named[0], None)
    return Origin(cell, theirs)


def _reaches_inside(expression: str, column: str) -> bool:
    after = expression.lower().partition(column.lower())[2].lstrip('" ')
    return after.startswith((".", "[", "->")) or "extract" in expression.lower()


def _find_metric(mapping: ColumnMapping, metric: str) -> None:
    table = mapping.table
    if column := find_column(metric, table.columns):
        mapping.scores[metric] = Origin(table.columns[column], column)
        mapping.extras.pop(column, None)
    elif table.known is None:
        raise UnknownColumnError(
            f"{table.name} has no column {metric!r}, which metrics= names. "
            + suggest(metric, table.columns)
        )


def _match(
    ctx: ImportContext, mapping: ColumnMapping, unset: list[str]
) -> dict[str, tuple[str, float]]:
    table, free = mapping.table, mapping.extras
    if table.known is not None:
        names = {name: table.known.get(name, name) for name in unset}
        return {name: (theirs, 1.0) for name, theirs in names.items() if theirs in free}
    if mapping.kind == "results" and not _has_our_ids(ctx, table):
        unset = [name for name in unset if name not in (*_OURS_ALONE, *schema.RESULTS.added)]
    elif mapping.kind == "logs":
        unset = [name for name in unset if name not in schema.LOGS.added]
    found = recognize(table.name, mapping.kind, unset, free)
    if mapping.kind == "results" and not {"input", "scenario"} & {*found, *mapping.fields}:
        if "prompt" in found:
            prompt = found["prompt"][0]
            raise InputError(
                f"{table.name}: the column {prompt!r} could hold each case's input or the name of "
                f"a prompt. Pass columns={{'input': {prompt!r}}} or "
                f"columns={{'prompt': {prompt!r}}}."
            )
        # With an input, `id` may number the rows rather than the cases, which would never pair.
        if "scenario" in unset and (column := find_column("id", free)):
            found["scenario"] = (column, 1.0)
    return found


def _has_our_ids(ctx: ImportContext, table: SourceTable) -> bool:
    """Whether these are results that evalkit made, which logs may refer to by id."""
    if not {"id", "execution", "scenario"} <= table.columns.keys():
        return False
    shaped = f"regexp_full_match({table.columns['id'].text}, '[0-9a-f]{{26}}')"
    return bool(ctx.row(f"SELECT bool_and({shaped}) FROM ({table.sql})")[0])


def _set_assertions_apart(ctx: ImportContext, mapping: ColumnMapping) -> None:
    source = mapping.fields["expected"]
    if mapping.kind == "cases" or source.name == ASSERTION_COLUMN:
        answer, assertion = answer_and_assertion(source.name, source.cell)
        if ctx.row(f"SELECT 1 FROM ({mapping.table.sql}) WHERE {assertion.sql} NOT NULL LIMIT 1"):
            mapping.extras.setdefault(ASSERTION_COLUMN, assertion)
            ctx.problems.note(ASSERTION_NOTE)
        mapping.fields["expected"] = source._replace(cell=answer)


def _leave_out_credentials(
    ctx: ImportContext, mapping: ColumnMapping, *, only_text: bool = False
) -> None:
    """Drop the spare columns that hold credentials. A metric's numbers are none, by any name."""
    spare = {
        name: SqlValue(f"if(try_cast({cell.text} AS DOUBLE) IS NULL, {cell.sql}, NULL)", cell.type)
        for name, cell in mapping.extras.items()
    }
    for name in credential_columns(ctx, mapping.table, spare if only_text else mapping.extras):
        mapping.credentials[name] = mapping.extras.pop(name)
        ctx.problems.note(f"The column {name!r} was left out: credentials are never stored.")


def _claim_exported_metrics(ctx: ImportContext, mapping: ColumnMapping) -> None:
    """What an export has beside our columns are its metrics."""
    _leave_out_credentials(ctx, mapping, only_text=True)
    mapping.scores |= {name: Origin(cell, name) for name, cell in mapping.extras.items()}
    mapping.extras = {}


def _refuse_unrecognized(mapping: ColumnMapping) -> None:
    if mapping.scores or mapping.fields.keys() - _TELLS_NOTHING or not mapping.extras:
        return
    theirs = list(mapping.table.columns)
    listed = ", ".join(repr(name[:40]) for name in theirs[:12]) + (", ..." * (len(theirs) > 12))
    raise UnknownColumnError(
        f"{mapping.table.name}: the format is unknown, and its columns ({listed}) do not look like "
        f"those of {mapping.kind}. Say which is which, as in "
        f"columns={{'output': {theirs[-1][:40]!r}}}."
    )


# The user's SQL over a source's columns.
#
# Columns are read as text, so that 007 stays 007. `secs * 1000` needs a number, so each expression
# gets typed copies of the columns that it names.

_UNBOUND = (duckdb.BinderException, duckdb.CatalogException, duckdb.ParserException)


class Computed(NamedTuple):
    """A table with one more cell, the columns that went into it, and what can go wrong."""

    table: SourceTable
    cell: SqlValue
    named: list[str]
    checks: list[RowCheck]


def compute(ctx: ImportContext, table: SourceTable, ours: str, expression: str) -> Computed:
    """Add an expression's value to a table. `filename` in it is the path of the file."""
    references = {name.lower(): name for name in _references(ctx, expression)}
    named = {
        written: column
        for written in references.values()
        if (column := find_column(written, table.columns))
    }
    constants = {} if "filename" in map(str.lower, named) else {"filename": literal(table.name)}
    readings = {
        written: _typed_readings(ctx, table, table.columns[named[written]]) for written in named
    }
    alias = f"__{ctx.new_name()}"
    failure: Exception | None = None
    for attempt in range(3):
        typed = {written: choices[attempt] for written, choices in readings.items()} | constants
        copies = ", ".join(f"{sql} AS {identifier(name)}" for name, sql in typed.items())
        rows = f"(SELECT *, {copies} FROM ({table.sql}))"
        for value, raised in _forms(expression, guarded=table.reports):
            sql = f"""SELECT * EXCLUDE ({", ".join(map(identifier, typed))}),
                {value} AS {alias}, {raised} AS {alias}_raised FROM {rows}"""
            try:
                cell = SqlValue(alias, ctx.types(sql)[alias])
            except _UNBOUND as error:
                failure = error
                continue
            checks = [
                _number_check(column, table.columns[column], typed[written])
                for written, column in named.items()
                if attempt == 1
            ]
            about = literal(f"the SQL for {ours}, {expression!r}, fails on it. ")
            values = (complaint(c, table.columns[c], "") for c in named.values())
            message = f"rtrim(concat({', '.join([about, *values])}), ', ') || '.'"
            checks.append(RowCheck(f"{alias}_raised", message))
            return Computed(dataclasses.replace(table, sql=sql), cell, [*named.values()], checks)
    unknown = [name for name in references.values() if name not in {*named, *constants}]
    cause = str(failure).partition("\n")[0]
    raise UnknownColumnError(
        f"{table.name}: columns= gives {expression!r} for {ours}, which is neither a column nor "
        f"valid SQL over the columns ({cause}). "
        + suggest(unknown[0] if unknown else expression, table.columns)
    )


def _forms(expression: str, *, guarded: bool) -> Iterator[tuple[str, str]]:
    """SQL for the value, and for whether it raised. TRY refuses some things, such as windows."""
    if guarded:
        yield f"TRY(({expression}\n))", f"TRY(({expression}\n) IS NULL) IS NULL"
    yield f"({expression}\n)", "false"


def _number_check(column: str, cell: SqlValue, reading: str) -> RowCheck:
    failed = f"({reading}) IS NULL AND {cells.is_known(cell)}"
    return RowCheck(failed, complaint(column, cell, cells.NOT_A_NUMBER))


def _references(ctx: ImportContext, expression: str) -> Iterator[str]:
    """Every name in an expression that may be a column's."""
    [tree] = ctx.row(f"SELECT json_serialize_sql({literal(f'SELECT ({expression}{chr(10)})')})")
    nodes: list[Any] = [json.loads(tree)]
    while nodes:
        node = nodes.pop()
        if isinstance(node, dict) and node.get("class") == "COLUMN_REF":
            yield node["column_names"][0]
        elif isinstance(node, dict | list):
            nodes += node.values() if isinstance(node, dict) else node


def _typed_readings(ctx: ImportContext, table: SourceTable, cell: SqlValue) -> tuple[str, str, str]:
    """A column as the type that all its values have, as numbers if it is text, and as it is."""
    if cell.type not in (TEXT, JSON):
        return cell.sql, cell.sql, cell.sql
    text = cell.text
    decimal = ctx.options.decimal or cells.find_decimal(ctx, table, [], [cell])
    number = cells.number(cell, decimal, semicolons=table.semicolons)
    moment = f"CASE WHEN {text} LIKE '____-__-__%' THEN try_cast({text} AS TIMESTAMPTZ) END"
    typed = {
        "whole": f"CASE WHEN regexp_full_match(trim({text}), '0|-?[1-9]\\d*') "
        f"THEN try_cast({text} AS BIGINT) END",
        "number": f"CASE WHEN NOT regexp_matches({text}, '^0\\d|^\\d{{19,}}$') THEN {number} END",
        "flag": f"CASE {cells.word(cell)} WHEN 'true' THEN true WHEN 'false' THEN false END",
        "moment": moment,
    }
    known = f"FILTER ({cells.is_known(cell)})"
    counts = ", ".join(f"count({sql}) {known}" for sql in typed.values())
    nested = f"bool_or({cell.structured} AND left({text}, 1) IN ('{{', '['))"
    total, is_nested, *read = ctx.row(
        f"SELECT count(*) {known}, {nested}, {counts} FROM ({table.sql})"
    )
    if is_nested:
        [shape] = ctx.row(f"SELECT json_group_structure({cell.sql}) FROM ({table.sql})")
        shape = shape.replace(':"UBIGINT"', ':"BIGINT"').replace(':"NULL"', ':"VARCHAR"')
        return f"json_transform({cell.sql}, {literal(shape)})", cell.sql, cell.sql
    fitting = (sql for sql, count in zip(typed.values(), read, strict=True) if count == total > 0)
    best = next(fitting, text)
    return best, number if best == text else best, text


# promptfoo's assertions, such as `icontains: bonjour`, which are checks and not answers

ASSERTION_COLUMN = "__expected"
ASSERTION_NOTE = (
    "promptfoo's assertions are not answers, so they were kept as the field __expected, which an "
    "evaluator can ask for. To use built-in evaluators, put the answers in `expected`."
)

# No answer starts like these, whatever its column is called.
_DISTINCT = (
    r"icontains(-all|-any)?|contains-(all|any|json|sql|xml|html)|starts-with|llm-rubric|g-eval"
    r"|is-(json|sql|xml|html|refusal|valid-[a-z-]+)|model-graded-[a-z]+|answer-relevance|rouge-."
    r"|context-(faithfulness|recall|relevance)|not-(equals|contains|regex)"
)
_ORDINARY = (
    r"contains|equals|regex|similar|javascript|python|ruby|fn|eval|grade|file|webhook|factuality"
    r"|classifier|moderation|guardrails|cost|latency|levenshtein|perplexity|bleu|gleu|meteor|pi"
    r"|trajectory|[a-z]+(-[a-z0-9]+)+"
)
_THRESHOLD = r"(\([\d.]+\))?"
_ANYWHERE = (
    rf"^\s*(not-)?({_DISTINCT}){_THRESHOLD}(:|$)"
    rf'|^\[\s*\{{\s*"type":\s*"(not-)?({_DISTINCT}|contains|equals|regex|similar)"'
)
_IN_ITS_COLUMN = rf"{_ANYWHERE}|^\s*(not-)?({_ORDINARY}){_THRESHOLD}:|\{{\{{.*\}}\}}"
_EQUALS = r"^\s*equals:\s*"


def answer_and_assertion(column: str, cell: SqlValue) -> tuple[SqlValue, SqlValue]:
    """A column of expected answers as two: those that are literal, and the assertions."""
    text, is_promptfoos = cell.text, column == ASSERTION_COLUMN
    literally = f"regexp_replace({text}, {literal(_EQUALS)}, '')" if is_promptfoos else text
    pattern = _IN_ITS_COLUMN if is_promptfoos else _ANYWHERE
    is_assertion = f"regexp_matches({literally}, {literal(pattern)})"
    answer = cell.sql
    if is_promptfoos and cell.type in (TEXT, JSON):
        unwrapped = literally if cell.type == TEXT else f"to_json({literally})"
        answer = f"if({literally} <> {text}, {unwrapped}, {cell.sql})"
    return (
        SqlValue(f"if({is_assertion}, NULL, {answer})", cell.type),
        SqlValue(f"if({is_assertion}, {cell.sql}, NULL)", cell.type),
    )


# Token counts

_COUNTS = ("tokens_in", "tokens_out", "tokens_cached", "tokens_reasoning", "tokens_cache_write")
# Anthropic's names, for counts that its `input_tokens` leaves out.
_CACHE = {
    "tokens_cached": "cache_read_input_tokens",
    "tokens_cache_write": "cache_creation_input_tokens",
}


def find_usage(ctx: ImportContext, mapping: ColumnMapping, in_reply: Origin | None = None) -> None:
    """Add to a mapping the counts in a column `usage`, else in a stored reply's, and a cache's."""
    columns = {folded(name): Origin(cell, name) for name, cell in mapping.table.columns.items()}
    taken, within = {*mapping.fields, *ctx.options.columns}, {}
    usage = columns.get("usage")
    objects = f"FROM ({mapping.table.sql}) WHERE contains({usage.cell.text}, '{{')" if usage else ""
    if not (usage and ctx.row(f"SELECT 1 {objects} LIMIT 1")):
        usage = None if "tokens_in" in taken else in_reply
    if usage:
        counts = mapping.add(ctx, ctx.function(_counts, usage.cell.text, gives=schema.TAGS))
        # A reply is kept as it came, so an odd count in it makes no row bad.
        kind = schema.COUNT if usage is in_reply else TEXT
        within = {
            name: Origin(SqlValue(f"try_cast({counts}[{number}] AS {kind})", kind), usage.name)
            for number, name in enumerate(_COUNTS, 1)
        }
    for name in within:
        if name in FIELDS[mapping.kind] and name not in taken:
            mapping.fields[name] = within[name]
    if "tokens_in" in mapping.fields:
        found = {ours: columns.get(folded(name), within.get(ours)) for ours, name in _CACHE.items()}
        mapping.cache = {name: origin for name, origin in found.items() if origin}
        mapping.cache_is_apart = folded(mapping.fields["tokens_in"].name) == "inputtokens"


def _counts(text: str) -> list[str | None] | None:
    """The `_COUNTS` of a `usage`, as text. One that is no count is given as it was typed."""
    given = parsed(text)
    if not isinstance(given, dict):
        return None
    for name, count in given.items():
        if name.endswith("_tokens") and count is not None and not isinstance(count, dict):
            if not re.fullmatch(r"\d+(\.0)?", str(count)):
                given[name] = None
                if str(count).strip().lower() not in cells.UNKNOWN:
                    return [str(count)] * len(_COUNTS)
            elif isinstance(count, str):
                given[name] = float(count)
    try:
        usage = read_usage(given)
    except (AttributeError, TypeError):
        return [text] * len(_COUNTS)
    counts = (usage.tokens_in, usage.tokens_out, usage.cached, usage.reasoning, usage.cache_write)
    return [None if count is None else str(count) for count in counts]


# Parquet and Arrow give each dict of a column the keys of all the others, with nulls


def without_padding(mapping: ColumnMapping) -> ColumnMapping | None:
    """The mapping with such nulls left out of its values, or None if it can have none."""
    fields = {
        name: each._replace(cell=unpadded(each.cell)) for name, each in mapping.fields.items()
    }
    extras = {name: unpadded(cell) for name, cell in mapping.extras.items()}
    if (fields, extras) == (mapping.fields, mapping.extras):
        return None
    return dataclasses.replace(mapping, fields=fields, extras=extras)
