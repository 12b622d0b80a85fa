"""Imported metrics: read from columns or from a format's own records, then stored long."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from evalkit.core.errors import InputError, suggest
from evalkit.core.metric import Definition
from evalkit.core.values import to_json
from evalkit.importers import cells, credentials, numbers
from evalkit.importers.expressions import Check, complaint
from evalkit.importers.mapping import ColumnMapping, Source
from evalkit.importers.options import Metrics
from evalkit.importers.tables.table import Work, scan
from evalkit.store import schema
from evalkit.store.sql import literal

# What a row's `scores` and an export's `metric_details` say of each metric.
DETAILS = {name: schema.TABLES["metrics"][name] for name in ("metric", *schema.METRIC_FIELDS)}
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


def declared(metrics: Metrics) -> dict[str, Declared]:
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
    work: Work, mapping: ColumnMapping, habits: cells.Habits
) -> tuple[dict[str, str], str, list[Check]]:
    """SQL for the columns that hold a row's scores, for their list, and for the checks on them."""
    said = declared(work.options.metrics)
    values: dict[str, str] = {}
    entries, checks = [], []
    for name, source in mapping.scores.items():
        options, value, label = said.get(name, Declared()), "NULL", "NULL"
        if _holds_labels(work, mapping, source, options):
            label = f"nullif(trim({source.cell.text}), '')"
        else:
            number = numbers.number(source.cell, habits.decimal, semicolons=habits.semicolons)
            # A cast that fails is slow, so the usual words come first.
            value = f"__score_{len(values)}"
            values[value] = f"""CASE {source.cell.sql}::VARCHAR
                WHEN 'true' THEN 1 WHEN 'True' THEN 1 WHEN 'false' THEN 0 WHEN 'False' THEN 0
                ELSE coalesce({number}, ({numbers.flag(source.cell)})::DOUBLE) END"""
            checks += _checks(name, source, value, options)
        given = {"metric": literal(name), "value": value, "label": label}
        if lower := mapping.side.get("lower_is_better"):
            given["higher_is_better"] = f"NOT json_contains({lower.text}, {literal(to_json(name))})"
        entries.append("{" + ", ".join(f"{n}: {given.get(n, 'NULL')}" for n in DETAILS) + "}")
    lists = [f"[{', '.join(entries)}]::{_LIST}"] if entries else []
    if details := mapping.side.get("metric_details"):
        lists.append(f"json_transform({details.text}, {literal(to_json([DETAILS]))})")
    listed = f"list_concat({', '.join(lists)}, [])" if lists else f"NULL::{_LIST}"
    return values, listed, checks


def note_unread(work: Work, mapping: ColumnMapping) -> None:
    """Name the columns that look like scores and went to metadata, where nothing compares them."""
    if not mapping.extras:
        return
    tests = (
        f"bool_and(coalesce({numbers.number(cell, None)}, ({numbers.flag(cell)})::DOUBLE) NOT NULL)"
        f" FILTER ({numbers.is_known(cell)})"
        for cell in mapping.extras.values()
    )
    found = work.row(f"SELECT {', '.join(tests)} FROM (FROM ({mapping.table.sql}) LIMIT 200)")
    if names := [name for name, fits in zip(mapping.extras, found, strict=True) if fits][:8]:
        work.problems.note(
            f"No column was read as a score. If {' or '.join(map(repr, names))} is one, import "
            f"again and name it, as in metrics={names[:1]}."
        )


def _holds_labels(work: Work, mapping: ColumnMapping, source: Source, options: Declared) -> bool:
    """Whether a column holds words alone. One stray word among numbers is a bad row."""
    if options.kind or options.scale or options.threshold is not None:
        return options.kind == "label"
    cell = source.cell
    scored = f"regexp_full_match({numbers.word(cell)}, '[-+]?[0-9.,]*[0-9](e.*|%)?|true|false')"
    other = f"{numbers.is_known(cell)} AND ({numbers.flag(cell)}) IS NULL"
    where = f"SELECT 1 FROM ({mapping.table.sql}) WHERE"
    return not work.row(f"{where} {scored} LIMIT 1") and bool(work.row(f"{where} {other} LIMIT 1"))


def _checks(name: str, source: Source, value: str, options: Declared) -> list[Check]:
    def says(problem: str) -> str:
        return complaint(source.name, source.cell, problem)

    as_labels = f"metrics={{{name!r}: {{'kind': 'label'}}}}"
    not_a_number = says(f"{numbers.NOT_A_NUMBER} If it holds labels, pass {as_labels}.")
    failed = cells.unless(f"isfinite({value})", source.cell)
    checks = [Check(failed, cells.number_complaint(source, not_a_number))]
    if options.scale:
        low, high = options.scale
        outside = f"isfinite({value}) AND {value} NOT BETWEEN {low} AND {high}"
        checks.append(Check(outside, says(f"which is outside the scale, {low:g} to {high:g}.")))
    if options.kind == "pass_fail":
        neither = f"isfinite({value}) AND {value} NOT IN (0, 1)"
        checks.append(Check(neither, says("which is neither a pass nor a fail.")))
    return checks


def metric_rows(
    work: Work, rows: str, table: str, stored: Mapping[str, list[Definition]]
) -> str | None:
    """SQL for the rows of the metrics table, or None if there are none.

    Args:
        work: The import.
        rows: A query with each row's final `id` and its `scores`.
        table: The table of those rows.
        stored: How the workspace's metrics are defined. A column imported before keeps its
            definition unless the user gives another.
    """
    long = work.new_name()
    error = credentials.without_credentials(work, "error", "error IS NOT NULL")
    work.db.execute(f"""CREATE TEMP TABLE {long} AS SELECT * REPLACE ({error} AS error) FROM (
        SELECT id AS row_id, '{table}' AS row_table, unnest(scores, recursive := true) FROM ({rows})
    ) WHERE isfinite(value) OR coalesce(label, error, reason, kind) IS NOT NULL""")
    found = work.db.execute(f"""
        SELECT metric, max(kind), count(label) > 0, min(value), max(value),
            bool_and(value IN (0, 1)), bool_or(NOT higher_is_better)
        FROM {long} GROUP BY metric""").fetchall()
    said = declared(work.options.metrics)
    for name in said.keys() - {name for name, *_ in found}:
        work.problems.note(f"No row has a value for the metric {name!r}.")
    selects = []
    for name, kind, labels, least, most, binary, lower in found:
        options = said.get(name, Declared())
        if kind is None and (labels or least is not None):
            seen = "label" if labels else "pass_fail" if binary else "unbounded"
            if lower and options.higher_is_better is None:
                options = replace(options, higher_is_better=False)
            earlier = (known for known in stored.get(name, ()) if known.evaluator is None)
            options = _completed(options, seen, (least, most), next(earlier, None))
        selects.append(
            f"SELECT * REPLACE ({_overrides(options)}) FROM {long} WHERE metric = {literal(name)}"
        )
    return " UNION ALL ".join(selects) or None


def defined_back(work: Work, staged: Path, stored: str) -> str | None:
    """SQL for the staged scores that `metrics=` gives a definition they had before, but not now."""
    said = declared(work.options.metrics)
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
    scale, higher = said.scale, said.higher_is_better
    if earlier and "label" not in (seen, earlier.kind):
        higher = earlier.higher_is_better if higher is None else higher
        # A batch of scores that happen to be all 0 or 1 does not make the metric pass/fail.
        seen = "unbounded" if earlier.kind != "pass_fail" else seen
        low, high = earlier.scale_low or 0, earlier.scale_high or 0
        if earlier.kind == "bounded" and not said.kind and low <= span[0] <= span[1] <= high:
            scale = scale or (low, high)
    if said.threshold is not None and seen == "pass_fail":
        seen = "unbounded"
    kind = said.kind or ("bounded" if scale else seen)
    return Declared(scale, said.threshold, higher is not False, kind)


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
