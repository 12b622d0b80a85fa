"""Mapped rows into results: cases' names and versions, iterations, ids, costs and runs."""

import dataclasses
import json
from collections.abc import Sequence

from evalkit.core.case import CONTENT_FIELDS, content_text
from evalkit.core.errors import InputError
from evalkit.core.files import MARK
from evalkit.core.stamps import new_run_id, now
from evalkit.core.values import to_json
from evalkit.importers.cells import SqlValue
from evalkit.importers.context import ImportContext, scan
from evalkit.importers.convert import convert
from evalkit.importers.corrections import comparable
from evalkit.importers.costs import count_in_metadata, with_costs
from evalkit.importers.credentials import without_credentials
from evalkit.importers.mapping import (
    FIELDS,
    FIRST_FIELDS,
    ColumnMapping,
    find_usage,
    without_padding,
)
from evalkit.importers.parts import (
    Converted,
    amended,
    facts_of,
    indexes,
    numbered,
    source_file,
)
from evalkit.store import schema
from evalkit.store.engine import may_repeat
from evalkit.store.schema import TEXT
from evalkit.store.selection import Selection
from evalkit.store.snapshot import Snapshot
from evalkit.store.sql import identifier, literal

_DIGITS = 16  # Of the digest in a case's name or version.
_VARIANT = "execution, target, model, prompt"
KEY = f"{_VARIANT}, scenario, iteration"
_NOT_TELLING = ("id", "run", "metadata", "cost_source", *KEY.split(", "))


def result_rows(ctx: ImportContext, mapping: ColumnMapping) -> str:
    """SQL for a table's results, with `scores`, `digest`, `source_id` and `run_details`."""
    if mapping.table.known is None:
        find_usage(ctx, mapping)
    if (unpadded := without_padding(mapping)) is None:
        return f"SELECT *, NULL::VARCHAR AS padded_name FROM ({_converted(ctx, mapping)})"
    # An id is of the row as its file has it, so what goes into one is taken first, with padding.
    own = [*map(identifier, ctx.types(mapping.table.sql))]
    rows = f"""SELECT {", ".join(own)}, digest AS __digest, scenario AS padded_name
        FROM ({_converted(ctx, mapping, *own)})"""
    unpadded.table = dataclasses.replace(mapping.table, sql=rows)
    return f"""SELECT * EXCLUDE (__digest) REPLACE (__digest AS digest)
        FROM ({_converted(ctx, unpadded, "__digest", "padded_name")})"""


def _converted(ctx: ImportContext, mapping: ColumnMapping, *kept: str) -> str:
    rows = convert(ctx, mapping)

    def side(name: str) -> str:
        return mapping.side.get(name, SqlValue("NULL", TEXT)).text

    filled = {
        "execution": f"coalesce(execution, {side('usual_execution')}, 'Default')",
        "cost_source": "coalesce(cost_source, if(cost IS NULL, NULL, 'reported'))",
    }
    if mapping.table.exported:
        del filled["cost_source"]
    else:
        filled["case_version"] = f"coalesce(case_version, {_version(ctx, mapping)})"
    names = [*FIELDS["results"], "json_fields", "scores", *mapping.origin]
    columns = ", ".join([*(f"{filled.get(name, name)} AS {name}" for name in names), *kept])
    beside = ", ".join(f"{side(name)} AS {name}" for name in ("source_id", "run_details"))
    content = [name for name in FIRST_FIELDS["results"] if name not in ("metadata", "iteration")]
    values = "list_sort([(s.metric, s.value, s.label, s.error) FOR s IN scores])"
    digest = f"md5(json_array({', '.join(content)}, json_normalize(metadata), {values}))"
    # Rows that share only an expected answer, such as "yes", are not one case.
    named = f"'case-' || left(md5(case_version), {_DIGITS})"
    named = f"CASE WHEN coalesce(input, goal, context) IS NOT NULL THEN {named} END"
    return f"""SELECT * REPLACE (coalesce(scenario, {named}) AS scenario), {digest} AS digest
        FROM (SELECT {columns}, {beside} FROM ({rows}))"""


def _version(ctx: ImportContext, mapping: ColumnMapping) -> str:
    """SQL for the `case_version` of a row, which is NULL if it has no content.

    Python, which takes ten times as long, sees only the values that are not plain text.
    """
    names = [n for n in CONTENT_FIELDS if n in mapping.fields or n in ctx.options.defaults]
    if not names:
        return "NULL"
    texts = dict.fromkeys(CONTENT_FIELDS, "''")
    for name in names:
        # `expected_tool_calls` is always JSON, and `json_fields` lists which of the others are.
        is_json = f"list_contains(json_fields, '{name}')" if name in schema.ANY_VALUE else "true"
        respelled = ctx.function(_content_text, name, f"({is_json})::VARCHAR")
        is_special = f"{name} NOT NULL AND ({is_json} OR contains({name}, '{MARK}'))"
        texts[name] = f"if({is_special}, {respelled}, coalesce({name}, ''))"
    version = f"left(md5(concat_ws(chr(31), {', '.join(texts.values())})), {_DIGITS})"
    return f"CASE WHEN coalesce({', '.join(names)}) IS NOT NULL THEN {version} END"


def _content_text(text: str, is_json: str) -> str:
    return content_text(json.loads(text) if text and is_json == "true" else text)


def settle_results(ctx: ImportContext, parts: Sequence[Converted], snapshot: Snapshot) -> str:
    """SQL for the final results of an import. Repeats are numbered in the order of their file.

    Args:
        ctx: The import.
        parts: Its converted results.
        snapshot: The workspace.
    """
    paths = [part.path for part in parts]
    exported = f"file_index IN {indexes(parts, exported=True)}"
    shift = _first_iteration_shift(ctx, parts)
    # Ranking every row is the slowest step, so each is done only if some row needs it.
    unnamed, unnumbered = ctx.row(
        f"SELECT count(*) > count(scenario), count(*) > count(iteration) FROM {scan(paths)}"
    )
    file, rows = source_file(parts), f"(SELECT *, file_index, file_row_number FROM {scan(paths)})"
    if unnamed:
        rows = f"""(SELECT * REPLACE (
            coalesce(scenario, 'row-' || left(digest, 16) || '-' || copy_number) AS scenario
        ) FROM {numbered(ctx, rows, f"{file}, digest", "copy_number")})"""
        rows = _with_known_names(ctx, rows, snapshot)
    rows = numbered(ctx, rows, f"{file}, {KEY}", "nth") if unnumbered else rows
    made = "concat_ws('-', digest, coalesce(padded_name, scenario), iteration)"
    keys = ctx.new_name()
    ctx.db.execute(f"""CREATE TEMP TABLE {keys} AS WITH numbered AS (
            SELECT * EXCLUDE (iteration), iteration IS NULL AS unnumbered,
                coalesce(iteration + if({exported}, 0, {shift}), {"nth" if unnumbered else "NULL"})
                AS iteration
            FROM {rows}
        )
        SELECT coalesce(id, left(md5({made}), 26)) AS id,
            coalesce(run, {literal(new_run_id())}) AS run, {KEY}, id IS NOT NULL AS had_id,
            case_version, unnumbered,
            {file}, file_row_number, provider, created_at, {schema.RESULTS.failed} AS failed,
            tokens_in, tokens_out, {count_in_metadata("tokens_cached")} AS tokens_cached,
            {count_in_metadata("tokens_cache_write")} AS tokens_cache_write,
            NULL::BIGINT AS tokens_reasoning, cost, cost_source
        FROM numbered""")
    _release_borrowed_ids(ctx, keys, snapshot)
    _refuse_clashes(ctx, parts, f"(FROM {keys} WHERE NOT {exported})")
    first = "row_number() OVER (PARTITION BY id ORDER BY file_index, file_row_number) = 1"
    repeats = may_repeat(ctx.db, keys, "id")
    rows = f"SELECT *, {first if repeats else 'true'} AS keep FROM {keys}"
    # A source but no cost: its calls were priced one by one, and one has an unpriced model.
    priced = with_costs(ctx, rows, f"NOT failed AND cost_source IS NULL AND NOT {exported}")
    new = {name: name for name in ("id", "run", "scenario", "iteration")}
    new |= {"cost": "new_cost", "cost_source": "new_source"} if priced else {}
    final = amended(ctx, paths, priced or rows, new, in_order=not (priced or repeats))
    # An export of history holds several runs of one case, of which the latest must stay current.
    [order] = ctx.row(f"SELECT list(DISTINCT run ORDER BY run) FROM {keys}")
    ctx.db.execute(f"DROP TABLE {keys}")
    later = f"list_position([{', '.join(map(literal, order or ['']))}], run)"
    return f"""SELECT * REPLACE (if(cost IS NULL, NULL, cost_source) AS cost_source),
            '{now().isoformat()}'::TIMESTAMPTZ + to_microseconds({later}) AS stored_at
        FROM ({final})"""


def _with_known_names(ctx: ImportContext, rows: str, snapshot: Snapshot) -> str:
    """SQL for rows in which a stored result that came again with more columns keeps its name.

    A row with no case is named from all its values, so one more would make it another result. It
    is the same if it agrees in each column that the earlier import had. Each is matched once.
    """
    is_unnamed = f"regexp_full_match(scenario, 'row-[0-9a-f]{{{_DIGITS}}}-[0-9]+')"
    earlier = f"""FROM {snapshot.stored("results")} WHERE {is_unnamed}
        AND execution IN (SELECT execution FROM {rows})"""
    if not ctx.row(f"SELECT 1 {earlier} LIMIT 1"):
        return rows
    kinds = {name: schema.RESULTS.columns[name] for name in FIRST_FIELDS["results"]}
    facts = facts_of(
        {n: comparable(n, kind) for n, kind in kinds.items() if n not in _NOT_TELLING}
        | {"cost": "if(cost_source = 'computed', NULL, round(cost, 10))"}
    )
    scores = """[{name: '#' || s.metric, value: hash(s.value, s.label)} FOR s IN scores
        IF coalesce(s.value::VARCHAR, s.label) IS NOT NULL]"""
    own = f"""md5(json_array({_VARIANT})) AS variant, scenario,
        list_sort(list_concat({facts}, {scores})) AS facts"""
    nth = "row_number() OVER (PARTITION BY variant, names, content"
    found = ctx.new_name()
    ctx.db.execute(f"""CREATE TEMP TABLE {found} AS WITH
        news AS (SELECT {own}, file_index, file_row_number FROM {rows} WHERE {is_unnamed}),
        olds AS (
            SELECT {own}, run FROM (SELECT * {earlier}) LEFT JOIN (
                SELECT row_id AS id, list(DISTINCT {{metric: metric, value: value, label: label}})
                    AS scores
                FROM {snapshot.stored("metrics")} WHERE row_table = 'results'
                    AND metric IN (SELECT unnest(scores).metric FROM {rows}) GROUP BY row_id
            ) USING (id)
            QUALIFY row_number() OVER (PARTITION BY variant, scenario ORDER BY stored_at DESC) = 1
        ),
        layouts AS (
            SELECT variant, run, list_sort(list(DISTINCT f.name)) AS names
            FROM (SELECT variant, run, unnest(facts) AS f FROM olds) GROUP BY variant, run
        ),
        free AS (
            SELECT variant, names, hash(facts) AS content, scenario AS known,
                {nth} ORDER BY scenario) AS nth
            FROM olds ANTI JOIN news USING (variant, scenario) JOIN layouts USING (variant, run)
        ),
        offered AS (
            SELECT *, hash(list_filter(facts, lambda f: list_contains(names, f.name))) AS content,
                {nth} ORDER BY file_index, file_row_number) AS nth
            FROM news ANTI JOIN olds USING (variant, scenario)
            JOIN (SELECT DISTINCT variant, names FROM layouts) USING (variant)
        )
        SELECT file_index, file_row_number, arg_max(known, len(names)) AS known
        FROM offered JOIN free USING (variant, names, content, nth) GROUP BY ALL""")
    # The rows are numbered and amended by position, and a join does not keep their order.
    names = f"""SELECT known FROM (SELECT file_index, file_row_number FROM {rows})
        LEFT JOIN {found} USING (file_index, file_row_number)
        ORDER BY file_index, file_row_number"""
    return f"""(SELECT * EXCLUDE (known) REPLACE (coalesce(known, scenario) AS scenario)
        FROM {rows} POSITIONAL JOIN ({names}))"""


def _release_borrowed_ids(ctx: ImportContext, keys: str, snapshot: Snapshot) -> None:
    """Give a new id to a row that was copied from a result and made part of another variant."""
    if not ctx.row(f"SELECT 1 FROM {keys} WHERE had_id LIMIT 1"):
        return
    key = f"md5(json_array({KEY}))"
    ctx.db.execute(f"""UPDATE {keys} SET id = left(md5({keys}.id || {key}), 26) FROM (
            SELECT id, arg_min(key, position) AS owner FROM (
                SELECT id, {key} AS key, (file_index::BIGINT << 40) + file_row_number AS position
                FROM {keys}
                UNION ALL SELECT id, {key}, -1 FROM {snapshot.stored("results")}
                WHERE id IN (SELECT id FROM {keys} WHERE had_id)
            ) GROUP BY id
        ) AS first WHERE {keys}.id = first.id AND {key} <> owner""")


def _first_iteration_shift(ctx: ImportContext, parts: Sequence[Converted]) -> int:
    """1 if the source counts iterations from 0."""
    first, last = ctx.row(f"""SELECT min(iteration), max(iteration)
        FROM {scan([part.path for part in parts])}
        WHERE file_index IN {indexes(parts, exported=False)}""")
    if first != 0:
        return 0
    if last == 0:
        # The file of the next trial would hold only 1, and would replace these.
        raise InputError(
            f"{parts[0].name}: every row has iteration 0, and ours count from 1. Add 1 in each "
            "file of the kind, as in columns={'iteration': 'trial + 1'}."
        )
    ctx.problems.note("The source counts iterations from 0, so 1 was added to each.")
    return 1


def _refuse_clashes(ctx: ImportContext, parts: Sequence[Converted], keys: str) -> None:
    """Stop where rows would hide one another, or different cases would pass for repeats."""
    if mixed := ctx.row(f"""SELECT min(file_index), scenario FROM {keys} WHERE unnumbered
            GROUP BY {source_file(parts)}, {_VARIANT}, scenario
            HAVING min(case_version) <> max(case_version) LIMIT 1"""):
        raise InputError(
            f"{parts[mixed[0]].name}: the scenario {mixed[1]!r} names cases with different "
            "content. Build a name that tells them apart, as in columns={'scenario': "
            "\"task || '-' || id\"}, or pass columns={'scenario': None} to name them from their "
            "content. Nothing was imported."
        )
    hiding = f"""SELECT min(file_index), max(file_index), scenario, iteration
        FROM {keys} GROUP BY {KEY} HAVING min(id) <> max(id) LIMIT 1"""
    if may_repeat(ctx.db, keys, KEY) and (clash := ctx.row(hiding)):
        first, last, scenario, iteration = clash
        files = " and ".join(dict.fromkeys((parts[first].name, parts[last].name)))
        raise InputError(
            f"{files}: two different rows are iteration {iteration} of the scenario {scenario!r} "
            "for the same execution, target, model and prompt. Map the column that tells them "
            "apart, as in columns={'model': ...} or columns={'execution': "
            "'parse_filename(filename, true)'}. Nothing was imported."
        )
    for index, part in enumerate(parts):
        if part.unsure_target and not ctx.row(f"""SELECT 1 FROM {keys} WHERE file_index = {index}
                GROUP BY scenario HAVING min(target) <> max(target) LIMIT 1"""):
            [several] = ctx.row(f"SELECT min(target) <> max(target) FROM {scan([part.path])}")
            if several:
                raise InputError(
                    f"{part.name}: the column 'target' could hold the expected answers or name "
                    "the application that was run. Pass columns={'expected': 'target'} or "
                    "columns={'target': 'target'}."
                )


# What results take along of their run: that it was free to stop early, or did not finish.
#
# Without that, their intervals would be too narrow elsewhere, or a part would pass for the whole.

_VARIANT_OF_RUN = ("run", "execution", "target", "model", "prompt")
_CARRIED = ("finished", "planned", "git_commit", "details", "started_at")
# A record is stored unless the workspace knows as much of the run already.
SAME_RECORD = (*_VARIANT_OF_RUN, "finished")


def run_details_column(rows: Selection) -> str | None:
    """SQL for the column `run_details`, if any of the rows is of such a run."""
    if rows.stored_table != "results":
        return None
    runs = rows.store.sql(f"""select {", ".join(_VARIANT_OF_RUN + _CARRIED)} from runs
        where not finished or (details ->> 'until_clear') = 'true'""").to_pylist()
    if not runs:
        return None
    present = set(rows.query("select distinct run from rows")["run"].to_pylist())
    cases = []
    for run in (run for run in runs if run["run"] in present):
        same = " and ".join(
            f"{name} is null" if run[name] is None else f"{name} = {literal(run[name])}"
            for name in _VARIANT_OF_RUN
        )
        record = {name: run[name] for name in _CARRIED}
        record["details"] = json.loads(run["details"] or "{}")
        cases.append(f"when {same} then {literal(to_json(record))}")
    return f"case {' '.join(cases)} end" if cases else None


def run_rows(ctx: ImportContext, results: str) -> str:
    """SQL for the rows of the runs table, from a query for results with `run_details`."""
    key = ", ".join(_VARIANT_OF_RUN)
    shape = literal(to_json({name: schema.RUNS.columns[name] for name in _CARRIED}))
    public = without_credentials(ctx, "run_details", "run_details")
    records = f"""SELECT {key}, unnest(json_transform({public}, {shape}))
        FROM (SELECT DISTINCT {key}, run_details FROM ({results}) WHERE run_details IS NOT NULL)"""
    # An import replaces only the results that it repeats, so the run is not whole here. It is dated
    # so that the run's own last record stays the latest, should that be merged in.
    return f"""SELECT *, false AS whole, started_at + to_microseconds(finished::INT) AS created_at
        FROM ({records})"""
