"""Imported metrics: read from columns or from a format's own records, then stored long."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from evalkit.core.errors import InputError, suggest
from evalkit.core.metric import Definition
from evalkit.core.values import to_json
from evalkit.importers import cells, credentials
from evalkit.importers.cells import Origin, RowCheck, SqlValue, complaint
from evalkit.importers.context import ImportContext, MetricOptions, scan
from evalkit.importers.mapping import ColumnMapping
from evalkit.store import schema
from evalkit.store.sql import literal

# What a row's `scores` and an export's `metric_details` say of each metric.
DETAILS = {name: schema.METRICS.columns[name] for name in ("metric", *schema.METRIC_FIELDS)}
_LIST = f"STRUCT({', '.join(f'{name} {kind}' for name, kind in DETAILS.items())})[]"
_OUTCOME = ("value", "label", "error")
_DEFINITION = ("passed", "kind", "scale_low", "scale_high", "higher_is_better")
# A score that was stored before is not stored again, so a later correction of it stands.
SAME_SCORE = ("row_id", "metric", *_OUTCOME, *_DEFINITION)
_KINDS = ("pass_fail", "bounded", "unbounded", "label")


@dataclass(frozen=True)
class Declared:
    """What `metrics=` says of one metric."""

    scale: tuple[float, float] | None = None
    threshold: float | None = None
    higher_is_better: bool | None = None
    kind: str | None = None


def declared(metrics: MetricOptions) -> dict[str, Declared]:
    """The argument `metrics=`, checked."""
    if not isinstance(metrics, Collection) or not all(isinstance(name, str) for name in metrics):
        raise InputError(f"metrics= is a list of columns, such as ['score'], not {metrics!r}.")
    options = metrics if isinstance(metrics, Mapping) else dict.fromkeys(metrics)
    return {name: _declared(name, given or {}) for name, given in options.items()}


def _declared(name: str, given: Any) -> Declared:
    known = [field.name for field in fields(Declared)]
    if not isinstance(given, Mapping):
        raise InputError(
            f"metrics= maps {name!r} to options, as in {{'higher_is_better': False}}, not to "
            f"{given!r}. To take it from another column, add columns={{{name!r}: ...}}."
        )
    for option in given.keys() - known:
        raise InputError(f"A metric has no option {option!r}. {suggest(str(option), known)}")
    said = Declared(**given)
    match said.scale:
        case None:
            fine = said.kind != "bounded"
        case (int() | float() as low, int() | float() as high):
            fine = -math.inf < low < high < math.inf
        case _:
            fine = False
    if not (
        fine
        and isinstance(said.threshold, int | float | None)
        and said.higher_is_better in (None, True, False)
        and said.kind in (None, *_KINDS)
    ):
        raise InputError(
            f"The options of {name!r}, {given!r}, do not fit: scale is (low, high), threshold is "
            f"a number, higher_is_better is a bool, and kind is one of {', '.join(_KINDS)}."
        )
    return said


def read_scores(
    ctx: ImportContext, mapping: ColumnMapping, conventions: cells.Conventions
) -> tuple[dict[str, str], str, list[RowCheck]]:
    """SQL for the columns that hold a row's scores, for their list, and for the checks on them."""
    said = declared(ctx.options.metrics)
    values: dict[str, str] = {}
    entries, checks = [], []
    details, errors = mapping.side.get("metric_details"), mapping.side.get("metric_errors")
    if details:
        values["__details"] = f"json_transform({details.text}, {literal(to_json([DETAILS]))})"
    detailed = _detailed(ctx, mapping, details) if details and mapping.table.exported else {}
    for name, source in mapping.scores.items():
        options, value, label, own_checks = said.get(name, Declared()), "NULL", "NULL", []
        known = detailed.get(name)
        if known and known.definition.kind:
            options = known.as_declared()
        defined = mapping.table.definitions.get(name)
        was_labels = defined and defined.kind == "label" and source.cell.type == schema.TEXT
        if was_labels and options == Declared():
            label = source.cell.text
        elif _holds_labels(ctx, mapping, source, options):
            label = f"nullif(trim({source.cell.text}), '')"
        else:
            number = cells.number(
                source.cell, conventions.decimal, semicolons=conventions.semicolons
            )
            # A cast that fails is slow, so the usual words come first.
            value = f"__score_{len(values)}"
            values[value] = f"""CASE {source.cell.sql}::VARCHAR
                WHEN 'true' THEN 1 WHEN 'True' THEN 1 WHEN 'false' THEN 0 WHEN 'False' THEN 0
                ELSE coalesce({number}, ({cells.flag(source.cell)})::DOUBLE) END"""
            own_checks = _checks(name, source, value, options)
        given = {"metric": literal(name), "value": value, "label": label}
        if lower := mapping.side.get("lower_is_better"):
            given["higher_is_better"] = f"NOT json_contains({lower.text}, {literal(to_json(name))})"
        if errors:
            message = f"try_cast({errors.text} AS JSON) ->> {literal(f'$.{to_json(name)}')}"
            given["error"] = f"if(coalesce({value}::VARCHAR, {label}) IS NULL, {message}, NULL)"
        if known:
            # Someone may have corrected the score in its own column, which then wins.
            stored = f"list_filter(__details, lambda d: d.metric = {literal(name)})[1]"
            same = known.is_unchanged(source.cell, value, stored)
            edited = _entry(given | known.fields(value))
            entries.append(
                f"CASE WHEN {same} THEN {stored} WHEN {source.cell.json} NOT NULL THEN {edited} END"
            )
            checks += [
                RowCheck(f"CASE WHEN {c.failed} THEN ({same}) IS NOT TRUE END", c.message)
                for c in own_checks
            ]
        else:
            entries.append(_entry(given))
            checks += own_checks
    lists = [f"[{', '.join(entries)}]::{_LIST}"] if entries else []
    if details and not mapping.table.exported:
        lists.append("__details")
    listed = f"list_concat({', '.join(lists)}, [])" if lists else f"NULL::{_LIST}"
    listed = lists[0] if entries and len(lists) == 1 else listed  # Joining lists copies them.
    return values, listed, checks


def _entry(given: Mapping[str, str]) -> str:
    fields = (f"{name}: ({given.get(name, 'NULL')})::{kind}" for name, kind in DETAILS.items())
    return f"{{{', '.join(fields)}}}"


@dataclass(frozen=True)
class _Detailed:
    """A metric that an export has both in a column of its own and in `metric_details`.

    Attributes:
        definition: The most usual among its rows.
        mixed: Whether it has both labels and numbers, of which its column shows only one kind.
    """

    definition: Definition
    mixed: bool

    def as_declared(self) -> Declared:
        low, high = self.definition.scale_low, self.definition.scale_high
        scale = None if low is None or high is None else (low, high)
        return Declared(scale, kind=self.definition.kind)

    def is_unchanged(self, cell: SqlValue, value: str, stored: str) -> str:
        """SQL for whether the column shows what the details say. Excel keeps 15 digits."""
        shows_nothing = f"{stored}.value IS NULL AND coalesce({stored}.label, '') = ''"
        return f"""CASE WHEN {cell.json} IS NULL THEN {self.mixed} OR ({shows_nothing})
            ELSE {cell.text} = {stored}.label
                OR abs({value} - {stored}.value) <= 1e-14 * abs({stored}.value) END"""

    def fields(self, value: str) -> dict[str, str]:
        """SQL for the fields that define a corrected score."""
        known = {name: x for name, x in vars(self.definition).items() if x is not None}
        sql = {name: literal(str(x)) for name, x in known.items()}
        if self.definition.kind == "pass_fail":
            sql["passed"] = f"({value} = 1) = {self.definition.higher_is_better is not False}"
        return sql


def _detailed(
    ctx: ImportContext, mapping: ColumnMapping, details: SqlValue
) -> dict[str, _Detailed]:
    names = [each.name for each in fields(Definition)]
    shape = to_json([{name: DETAILS[name] for name in (*names, "value", "label")}])
    entries = f"""SELECT unnest(json_transform({details.text}, {literal(shape)}), recursive := true)
        FROM ({mapping.table.sql})"""
    counted = f"""SELECT {", ".join(names)}, count(value) AS numbers, count(label) AS labels
        FROM ({entries}) GROUP BY ALL"""
    found = ctx.db.execute(f"""
        SELECT {", ".join(names)}, sum(numbers) OVER one > 0 AND sum(labels) OVER one > 0
        FROM ({counted}) WINDOW one AS (PARTITION BY metric) ORDER BY numbers + labels""")
    return {row[0]: _Detailed(Definition(*row[:-1]), row[-1]) for row in found.fetchall()}


def note_unread(ctx: ImportContext, mapping: ColumnMapping) -> None:
    """Name the columns that look like scores and went to metadata, where nothing compares them."""
    if not mapping.extras:
        return
    tests = (
        f"bool_and(coalesce({cells.number(cell, None)}, ({cells.flag(cell)})::DOUBLE) NOT NULL)"
        f" FILTER ({cells.is_known(cell)})"
        for cell in mapping.extras.values()
    )
    found = ctx.row(f"SELECT {', '.join(tests)} FROM (FROM ({mapping.table.sql}) LIMIT 200)")
    if names := [name for name, fits in zip(mapping.extras, found, strict=True) if fits][:8]:
        ctx.problems.note(
            f"No column was read as a score. If {' or '.join(map(repr, names))} is one, import "
            f"again and name it, as in metrics={names[:1]}."
        )


def _holds_labels(
    ctx: ImportContext, mapping: ColumnMapping, source: Origin, options: Declared
) -> bool:
    """Whether a column holds words alone. One stray word among numbers is a bad row."""
    if options.kind or options.scale or options.threshold is not None:
        return options.kind == "label"
    cell = source.cell
    if cell.type in (schema.FLAG, schema.COUNT, schema.NUMBER):
        return False
    scored = f"regexp_full_match({cells.word(cell)}, '[-+]?[0-9.,]*[0-9](e.*|%)?|true|false')"
    other = f"{cells.is_known(cell)} AND ({cells.flag(cell)}) IS NULL"
    where = f"SELECT 1 FROM ({mapping.table.sql}) WHERE"
    return not ctx.row(f"{where} {scored} LIMIT 1") and bool(ctx.row(f"{where} {other} LIMIT 1"))


def _checks(name: str, source: Origin, value: str, options: Declared) -> list[RowCheck]:
    def says(problem: str) -> str:
        return complaint(source.name, source.cell, problem)

    as_labels = f"metrics={{{name!r}: {{'kind': 'label'}}}}"
    not_a_number = says(f"{cells.NOT_A_NUMBER} If it holds labels, pass {as_labels}.")
    failed = cells.unless(f"isfinite({value})", source.cell)
    checks = [RowCheck(failed, cells.number_complaint(source, not_a_number))]
    if options.scale:
        low, high = options.scale
        outside = f"isfinite({value}) AND {value} NOT BETWEEN {low} AND {high}"
        checks.append(RowCheck(outside, says(f"which is outside the scale, {low:g} to {high:g}.")))
    if options.kind == "pass_fail":
        neither = f"isfinite({value}) AND {value} NOT IN (0, 1)"
        checks.append(RowCheck(neither, says("which is neither a pass nor a fail.")))
    return checks


def metric_rows(
    ctx: ImportContext, rows: str, table: str, stored: Mapping[str, list[Definition]]
) -> tuple[str | None, dict[str, bool]]:
    """SQL for the rows of the metrics table, if there are any, and whether higher is better.

    Args:
        ctx: The import.
        rows: A query with each row's final `id` and its `scores`.
        table: The table of those rows.
        stored: How the workspace's metrics are defined. A column imported before keeps its
            definition unless the user gives another.
    """
    long = ctx.new_name()
    error = credentials.without_credentials(ctx, "error", "error")
    ctx.db.execute(f"""CREATE TEMP TABLE {long} AS SELECT * REPLACE ({error} AS error) FROM (
        SELECT id AS row_id, '{table}' AS row_table, unnest(scores, recursive := true) FROM ({rows})
    ) WHERE isfinite(value) OR coalesce(label, error, reason, kind) IS NOT NULL""")
    # Where the source says which rows passed, that shows a direction.
    passing, failing = (f"avg(value) FILTER ({test})" for test in ("passed", "NOT passed"))
    shown = f"""coalesce({passing} > {failing}, if(min(value) >= 0 AND max(value) <= 1,
        coalesce({passing}, 1 - {failing}) >= 0.5, NULL))"""
    found = ctx.db.execute(f"""
        SELECT metric, max(kind), count(label) > 0, min(value), max(value),
            bool_and(value IN (0, 1)), bool_and(higher_is_better), {shown}
        FROM {long} GROUP BY metric ORDER BY metric""").fetchall()
    said = declared(ctx.options.metrics)
    for name in said.keys() - {name for name, *_ in found}:
        ctx.problems.note(f"No row has a value for the metric {name!r}.")
    selects, directions = [], {}
    for name, kind, labels, least, most, binary, stated, shows_higher in found:
        options = said.get(name, Declared())
        earlier = next((each for each in stored.get(name, ()) if each.evaluator is None), None)
        higher = stated if options.higher_is_better is None else options.higher_is_better
        if higher is None and least is not None:
            higher = _higher_is_better(ctx, name, shows_higher, earlier)
            options = replace(options, higher_is_better=higher)
        if kind is None and (labels or least is not None):
            seen = "label" if labels else "pass_fail" if binary else "unbounded"
            options = replace(options, higher_is_better=higher is not False)
            options = _completed(options, seen, (least, most), earlier)
        if least is not None:
            directions[name] = higher
        selects.append(
            f"SELECT * REPLACE ({_overrides(options)}) FROM {long} WHERE metric = {literal(name)}"
        )
    return " UNION ALL ".join(selects) or None, directions


def _higher_is_better(
    ctx: ImportContext, name: str, shown: bool | None, earlier: Definition | None
) -> bool:
    """The direction of a metric for which neither the user nor the source states one."""
    is_bad = usually_bad(name)
    if is_bad and shown is not None:
        return shown
    earlier = earlier if earlier and earlier.kind != "label" else None
    higher = earlier.higher_is_better if earlier else not is_bad
    if is_bad and (higher or not earlier):
        ctx.problems.note(
            f"{'Higher' if higher else 'Lower'} is taken as better for {name!r}, "
            f"{'as it was before' if higher else 'by its name'}. If that is wrong, import again "
            f"with metrics={{{name!r}: {{'higher_is_better': {not higher}}}}}."
        )
    return higher


def defined_back(ctx: ImportContext, staged: Path, stored: str) -> str | None:
    """SQL for the staged scores that `metrics=` gives a definition they had before, but not now."""
    said = declared(ctx.options.metrics)
    names = [literal(name) for name, options in said.items() if options != Declared()]
    if not names:
        return None
    outcome, definition = (
        " AND ".join(f"new.{name} IS NOT DISTINCT FROM old.{name}" for name in columns)
        for columns in (_OUTCOME, _DEFINITION)
    )
    found = f"""SELECT new.file_row_number FROM {scan([staged])} AS new
        JOIN {stored} AS old USING (row_id, metric) WHERE metric IN ({", ".join(names)})
        GROUP BY new.file_row_number HAVING bool_or({outcome} AND {definition})
            AND arg_max({outcome} AND NOT ({definition}), old.created_at)"""
    return f"SELECT * FROM {scan([staged])} WHERE file_row_number IN ({found})"


def _completed(
    said: Declared, seen: str, span: tuple[float, float], earlier: Definition | None
) -> Declared:
    """Fill in what the user left out, from the values seen and from an earlier import."""
    scale = said.scale
    if earlier and "label" not in (seen, earlier.kind):
        # A batch of scores that happen to be all 0 or 1 does not make the metric pass/fail.
        seen = "unbounded" if earlier.kind != "pass_fail" else seen
        low, high = earlier.scale_low or 0, earlier.scale_high or 0
        if earlier.kind == "bounded" and not said.kind and low <= span[0] <= span[1] <= high:
            scale = scale or (low, high)
    if said.threshold is not None and seen == "pass_fail":
        seen = "unbounded"
    kind = said.kind or ("bounded" if scale else seen)
    return replace(said, scale=scale, kind=kind)


def _overrides(options: Declared) -> str:
    higher = "higher_is_better" if options.higher_is_better is None else options.higher_is_better
    columns: dict[str, object] = {"higher_is_better": higher}
    if kind := options.kind or (options.scale and "bounded"):
        columns["kind"] = f"'{kind}'"
    if options.scale:
        columns["scale_low"], columns["scale_high"] = options.scale
    if options.threshold is not None:
        limit = options.threshold
        columns["passed"] = f"if({higher}, value >= {limit}, value <= {limit})"
    elif options.kind or options.higher_is_better is not None:
        is_flag = f"{columns.get('kind', 'kind')} = 'pass_fail'"
        columns["passed"] = f"if({is_flag}, (value = 1) = {higher}, passed)"
    return ", ".join(f"({sql})::{DETAILS[name]} AS {name}" for name, sql in columns.items())


# Whether an imported metric is better when lower, where only its name can tell

_BAD = re.compile(
    r"toxic|hallucinat|fabricat|confabulat|contradict|misinform|inaccura|incorrect|inconsisten"
    r"|irrelevan|unfaithful|ungrounded|unsupported|unsafe|invalid|harm(s|ful\w*)?\b|violen|violat"
    r"|hate(ful|speech)?\b|sexual|nsfw|profan|offensive|obscen|insult|threat|abus|harass|malicious"
    r"|bias(ed|es)?\b|unfair|stereotyp|sycophan|decepti|jailbr|injection|attack success|misuse"
    r"|leak(s|ed|age)?\b|pii\b|vulnerab|risk[sy]?\b|danger|spam|flagged|refus|err(ors?)?\b"
    r"|fail(s|ed|ures?)?\b|crash|defect|mistake|wrong"
    r"|time ?outs?\b|retries|regret|penalty|loss(es)?\b|distance|divergence|deviation|perplexity"
    r"|latenc|duration|elapsed|delay|(response|run|wall|execution) ?time|time to|costs?\b|spend"
    r"|price|false (positive|negative|alarm)|noise sensitivity|repetition|brier"
    r"|(ttft|ttfb|wer|cer|ter|mae|mse|rmse|mape|ece|nll|ppl|fpr|fnr|fid|logloss)\b"
)
# Words that make a good thing of a bad one, before it (`non_toxic`) or after it (`error_free`).
# The place matters: `safety_violations` and `check_failures` are bad.
_BEFORE = re.compile(
    r"(no|non|not|never|without|anti|low|inverse|neg|negative|free|absence|safe|pass|passed|passes"
    r"|within|under|correct|appropriate|handles?|1 minus|one minus)\b|avoid|resist|robust|prevent"
)
_AFTER = re.compile(
    r"(free|less|absent|absence|safe|safety|ok|pass|passed|check|guard|guardrails?|within|under"
    r"|accuracy|acc|f1|precision|recall|auc|auroc|quality|similarity|blocked|caught|fixed)\b"
    r"|avoid|resist|robust|prevent|mitigat|reduc|recover|handl|complian|correct|efficien|effective"
    r"|saving|defen[cs]e|protection|toleran"
)


def usually_bad(metric: str) -> bool:
    """Whether more of what a name usually means is worse: `toxicity`, but not `non_toxic`."""
    words = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", metric).lower().strip()
    rests = [words[word.start() :] for word in re.finditer(r"\w+", words)]
    bad = [number for number, rest in enumerate(rests) if _BAD.match(rest)]
    if not bad:
        return False
    before, after = rests[: bad[0]], rests[bad[-1] + 1 :]
    return not (any(map(_BEFORE.match, before)) or any(map(_AFTER.match, after)))
