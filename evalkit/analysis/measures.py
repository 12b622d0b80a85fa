"""What can be summarized, as SQL over a selection's rows: stored metrics and numeric columns."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from evalkit.analysis.columns import has_any, has_cases, of_files, require_name, trimmed
from evalkit.analysis.evaluator_records import scoring_again
from evalkit.core.errors import InputError, suggest
from evalkit.core.metric import Definition
from evalkit.core.thoughts import THOUGHT_MARKS, without_thoughts
from evalkit.stats.estimate import PASS_FAIL, Scale
from evalkit.store import schema
from evalkit.store.label_pooling import HUMAN
from evalkit.store.selection import Selection
from evalkit.store.snapshot import Snapshot
from evalkit.store.sql import identifier, literal
from evalkit.store.topics import are_topics
from evalkit.store.views import field

ERROR_RATE = "error_rate"
NEVER = "false"
OTHER_LABELS = "(other)"
MOST_LABELS = 100
MOST_CLASSES = 1000
_CUT_OFF = "in ('length', 'content_filter')"
_SPENT = ("cost", "duration_ms", "ttft_ms")
_DEFINING = ("kind", "scale_low", "scale_high", "higher_is_better", "evaluator")


@dataclass(frozen=True)
class Percentile:
    """A percentile of single calls, for the `metrics` of a summary or a comparison.

    >>> ws.logs.compare(metrics=ek.Percentile("duration_ms", 95))

    Attributes:
        column: A numeric column or metric.
        q: Which percentile, such as 50 for the median.
    """

    column: str
    q: float

    def __post_init__(self) -> None:
        require_name(self.column)
        if not isinstance(self.q, Real) or not 1 <= self.q < 100:
            raise InputError(f"A percentile is from 1 to below 100, such as 95, not {self.q!r}.")

    @property
    def name(self) -> str:
        """What tables call it, such as `p95_duration_ms`. The name can stand for it."""
        return f"p{self.q:g}_{self.column}"


@dataclass(frozen=True)
class MacroF1:
    """The mean F1 of the classes, for the `metrics` of a summary or a comparison.

    An error lowers the recall of its case's class. A case's repeats share one vote.

    >>> ws.results.compare(metrics=ek.MacroF1())

    Attributes:
        metric: The label metric to check against `expected`, or "output". By default the only
            label metric or, if there is none, the output.
    """

    metric: str | None = None

    @property
    def name(self) -> str:
        """What tables call it: `macro_f1`, then any metric's name. The name can stand for it."""
        return "macro_f1" if self.metric is None else f"macro_f1_{self.metric}"


@dataclass(frozen=True)
class Measure:
    """One way in which rows were measured.

    Attributes:
        name: The metric's or the column's name.
        scale: The values that it can take.
        higher_is_better: The direction in which verdicts are read.
        value: SQL for a row's number, or for its label; NULL if it has none.
        error: SQL for whether the row counts as an error.
        own_error: SQL for whether it is the evaluator's error, and not only the call's.
        passed: SQL for whether the value passed; NULL if nothing says.
        reason: SQL for the evaluator's reason, or its error.
        evaluator: What sets it apart from the other measures of its name, if there are any.
        label: The label whose share this is.
        expected: Whether every row should have it, as it should an evaluator's metric.
        sampled: Whether people give it, to some rows only.
        volunteered: Whether users choose to give it, as they do a thumb.
        scores_errors: Whether failed calls keep their values.
        columns: What its SQL reads, for `Selection.with_columns`.
        statistic: What is reported of the values, if not their mean.
        classes: For a classifier, SQL for a row's expected and predicted class.
    """

    name: str
    scale: Scale
    higher_is_better: bool
    value: str
    error: str = NEVER
    own_error: str = NEVER
    passed: str | None = None
    reason: str = "null::varchar"
    evaluator: str | None = None
    label: str | None = None
    expected: bool = False
    sampled: bool = False
    volunteered: bool = False
    scores_errors: bool = False
    columns: tuple[str, ...] = ()
    statistic: Percentile | MacroF1 | None = None
    classes: tuple[str, str] | None = None

    def as_pass_fail(self, test: str) -> "Measure":
        """The share of the measured rows for which a condition holds."""
        value = f"if({self.value} is not null, ({test})::double, null)"
        return replace(self, scale=PASS_FAIL, higher_is_better=True, value=value)

    def with_errors_as_failures(self) -> "Measure":
        """This measure as a pass rate reads it. A score has no failing value, and is unchanged."""
        if self.scale.kind != "pass_fail":
            return self
        failure = int(not self.higher_is_better)
        value = f"if({self.error}, {failure}, {self.value})"
        return replace(self, value=value, scores_errors=True)


def listed(names: str | Iterable[str]) -> list[str]:
    """One name or several, as a list without repeats."""
    given = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    for name in given:
        require_name(name)
    return list(dict.fromkeys(given))


def with_measures(rows: Selection, *measures: Measure) -> Selection:
    """The rows, for queries that hold the SQL of these measures."""
    return rows.with_columns(*(name for measure in measures for name in measure.columns))


def failed(rows: Selection) -> str:
    """SQL, never NULL, for whether a row's call failed."""
    return rows.stored.failed


def cut_off(rows: Selection) -> str:
    """SQL for whether the token limit or a filter ended a row's answer, which still counts."""
    if not of_files(rows, _any_cut_off):
        return NEVER
    return f"if(finish_reason {_CUT_OFF}, not {failed(rows)}, false)"


def _any_cut_off(now: Snapshot, table: schema.Table) -> bool:
    return has_any(now, table, "finish_reason", _CUT_OFF)


def choices(
    rows: Selection,
    metrics: str | Sequence[str] | None,
    by: Sequence[str],
    reported: Sequence[str] = (),
) -> list[list[str]]:
    """The metrics asked for or, without any, the lists to try until one has values.

    Args:
        rows: The rows.
        metrics: Those that were asked for.
        by: The grouping columns. A metric says nothing of groups that it defines.
        reported: Columns to show beside the stored metrics.
    """
    if metrics is not None:
        return [listed(metrics)]
    usage = [["cost", "duration_ms", "thumbs_up"], ["tokens_in", "tokens_out"]]
    own = {*rows.stored.columns, *(["thumbs_up"] if "feedback" in rows.stored.columns else [])}
    usage = [[name for name in names if name in own] for names in usage]
    metrics_of_rows = rows.definitions().items()
    # Topics say what was asked, and not how it went.
    stored = [name for name, ways in metrics_of_rows if name not in by and not are_topics(ways)]
    return [names for names in ([*stored, *reported], *usage) if names]


def describe_measures(measures: Iterable[tuple[str, Measure]]) -> dict[str, dict[str, Any]]:
    """What a table's reader needs to know of its metrics, as plain data.

    Of unlike measures under one name, it says only what holds for all.
    """
    described: dict[str, dict[str, Any]] = {}
    for name, measure in measures:
        scale = measure.scale
        low, high = (scale.low, scale.high) if scale.bounded else (None, None)
        values = {"kind": scale.kind, "low": low, "high": high}
        known = described.setdefault(name, values | {"higher_is_better": measure.higher_is_better})
        if not values.items() <= known.items():
            known |= {"kind": "unbounded", "low": None, "high": None}
        if known["higher_is_better"] != measure.higher_is_better:
            known["higher_is_better"] = None
    return described


def measures_of(
    rows: Selection, name: str, include_errors: bool = False, *, every_failure: bool = False
) -> list[Measure]:
    """The measures behind a name: several if these rows were measured in unlike ways.

    Args:
        rows: The rows.
        name: A metric or a numeric column.
        include_errors: Whether failed calls keep their cost, duration and tokens.
        every_failure: Whether a failed result is an error even outside the sample that was scored.
    """
    require_name(name)
    stored = rows.definitions()
    if name not in stored:
        return _statistic(rows, name, include_errors) or [_column(rows, name, include_errors)]
    definitions = stored[name]
    if len(definitions) > 1:
        definitions = _definitions_in_use(rows, name) or definitions[:1]
    if common := _common(definitions or [Definition(name, "pass_fail")]):
        measures = [_stored(rows, common)]
    else:
        measures = [_one_of_several(rows, definition, definitions) for definition in definitions]
    can_fail = any(measure.error != NEVER for measure in measures)
    if can_fail and not every_failure and (outside := _outside_sample(rows, name)):
        seen = field(name, "created_at")
        return [
            replace(m, error=f"({m.error} and not {outside})", columns=(*m.columns, seen))
            for m in measures
        ]
    return measures


def measure_of(
    rows: Selection, name: str, include_errors: bool = False, *, every_failure: bool = False
) -> Measure:
    """The one measure behind a name. Raises if the rows were measured in unlike ways."""
    first, *others = measures_of(rows, name, include_errors, every_failure=every_failure)
    if others:
        ways = " and by ".join(str(measure.evaluator) for measure in (first, *others))
        raise InputError(
            f"{name!r} was measured by different evaluators or judges: by {ways}. Their scores "
            "cannot be pooled or compared. An edit, another judge or a new release of evalkit "
            "makes another evaluator. Choose other metrics=, or score all the rows with one:\n"
            f"{scoring_again(rows, name)}"
        )
    return first


def either(measures: Sequence[Measure]) -> Measure:
    """Measures on one scale as one, which takes each row's value from whichever has it."""

    def joined(parts: Iterable[str | None], how: str) -> str:
        return how.join(str(part) for part in parts)

    return replace(
        measures[0],
        value=f"coalesce({joined((measure.value for measure in measures), ', ')})",
        passed=f"coalesce({joined((measure.passed for measure in measures), ', ')})",
        error=f"({joined((measure.error for measure in measures), ' or ')})",
        own_error=f"({joined((measure.own_error for measure in measures), ' or ')})",
        evaluator=joined((measure.evaluator for measure in measures), " and "),
    )


def main_metric(rows: Selection, metric: str | None, *kinds: str) -> str:
    """The metric asked for or, without one, the only one of these kinds that the rows have."""
    if metric is not None:
        return metric
    names = [
        name
        for name, definitions in rows.definitions().items()
        if any(way.kind in kinds for way in definitions) and not are_topics(definitions)
    ]
    if len(names) > 1:
        names = [name for name in names if _definitions_in_use(rows, name)]
    if len(names) > 1:
        raise InputError(f"Name the metric to use: one of {', '.join(map(repr, names))}.")
    if not names:
        kind = kinds[0].replace("_", "/") if len(kinds) == 1 else "numeric"
        raise InputError(f"These rows have no {kind} metric. Add one with dataset.evaluate([...]).")
    return names[0]


def label_shares(rows: Selection, measure: Measure) -> list[Measure]:
    """A pass/fail measure for each label, commonest first, with the rarest taken together."""
    rows = with_measures(rows, measure)
    found = rows.query(f"""select {measure.value} from rows where {measure.value} is not null
        group by 1 order by count(*) desc, 1 limit {MOST_LABELS + 1}""")[0].to_pylist()
    tests = {label: f"{measure.value} = {literal(label)}" for label in found[:MOST_LABELS]}
    if len(found) > MOST_LABELS:
        tests[OTHER_LABELS] = f"{measure.value} not in ({', '.join(map(literal, tests))})"
    shares = [replace(measure.as_pass_fail(test), label=label) for label, test in tests.items()]
    return shares or [measure.as_pass_fail("false")]


def classifier(rows: Selection, metric: str | None) -> Measure:
    """Whether a result's label is the expected one: a metric's, or else the output itself."""
    if not has_cases(rows):
        raise InputError("Logs have no `expected` to check labels against. Use results.")
    kinds = {
        way.kind for ways in rows.definitions().values() if not are_topics(ways) for way in ways
    }
    if metric == "output" or (metric is None and "label" not in kinds):
        label = Measure("output", Scale("label"), True, _answer(rows), error=failed(rows))
    else:
        label = measure_of(rows, main_metric(rows, metric, "label"))
    if label.scale.kind != "label":
        raise InputError(f"{label.name!r} holds no labels. Name a label metric, or 'output'.")
    expected, predicted = trimmed("expected"), trimmed(label.value)
    right = f"if({label.error}, 0, ({predicted} = {expected})::double)"
    return replace(
        label,
        scale=Scale("bounded", 0.0, 1.0),
        higher_is_better=True,
        value=f"if(expected is not null, {right}, null)",
        passed=None,
        expected=True,
        scores_errors=True,
        columns=(*label.columns, "expected"),
        classes=(expected, predicted),
    )


def _answer(rows: Selection) -> str:
    """SQL for the output less any thoughts, which are told apart in Python."""
    marked = " or ".join(f"contains(output, {literal(mark)})" for mark in THOUGHT_MARKS)
    found = rows.with_columns("output").query(
        f"select distinct output, hash(output) as digest from rows where {marked}"
    )
    digests = defaultdict(list)
    for row in found.to_pylist():
        if (answer := without_thoughts(row["output"])) != row["output"]:
            digests[answer].append(f"{row['digest']}::ubigint")
    if len(digests) > MOST_CLASSES:
        raise InputError(
            f"The outputs hold over {MOST_CLASSES:,} different answers, which is too many for "
            "classes. Name a label metric that takes the class out of each."
        )
    cases = (f"when hash(output) in ({', '.join(d)}) then {literal(a)}" for a, d in digests.items())
    return f"(case {' '.join(cases)} else output end)" if digests else "output"


def _statistic(rows: Selection, name: str, include_errors: bool) -> list[Measure]:
    """The measures behind the name of a Percentile or a MacroF1, if it is one."""
    if found := re.fullmatch(r"macro_f1(?:_(.+))?", name):
        return [replace(classifier(rows, found[1]), name=name, statistic=MacroF1(found[1]))]
    if not (found := re.fullmatch(r"p(\d\d?(?:\.\d+)?)_(.+)", name)):
        return []
    percentile = Percentile(found[2], float(found[1]))
    measures = measures_of(rows, percentile.column, include_errors)
    if any(m.statistic or m.scale.kind in ("label", "pass_fail") for m in measures):
        raise InputError(f"{percentile.column!r} has no percentiles. Name a score or a number.")
    return [replace(m, name=name, passed=None, statistic=percentile) for m in measures]


def _column(rows: Selection, name: str, include_errors: bool) -> Measure:
    if name in ("thumbs_up", "feedback"):
        thumb = Measure(
            name,
            Scale("bounded", -1, 1),
            True,
            "feedback::double",
            sampled=True,
            volunteered=True,
            columns=("feedback",),
        )
        up = "(feedback > 0)"
        return thumb if name == "feedback" else replace(thumb.as_pass_fail(up), passed=up)
    if name == ERROR_RATE:
        test = "(errors > 0)" if rows.table == "sessions" else failed(rows)
        return Measure(name, PASS_FAIL, False, f"{test}::double", passed=f"(not {test})")
    columns = schema.COMMON | rows.stored.shown
    usable = [
        c for c, kind in columns.items() if kind in (schema.NUMBER, schema.COUNT, schema.FLAG)
    ]
    if name not in usable:
        known = [*rows.definitions(), *usable, "thumbs_up", ERROR_RATE]
        raise InputError(f"{name!r} is no metric or numeric column. {suggest(str(name), known)}")
    value = f"{identifier(name)}::double"
    if columns[name] == schema.FLAG:
        return Measure(name, PASS_FAIL, True, value, passed=identifier(name))
    if name not in _SPENT and not name.startswith("tokens_"):
        return Measure(name, Scale("unbounded"), False, value)
    # A call that failed fast is not fast or cheap.
    if not include_errors:
        value = f"if({failed(rows)}, null, {value})"
    scale = Scale("unbounded", low=0.0)
    return Measure(name, scale, False, value, error=failed(rows), scores_errors=include_errors)


def _stored(rows: Selection, definition: Definition, ours: str | None = None) -> Measure:
    """A stored metric as a measure; with `ours`, only on the rows that meet that condition."""
    name, by_person = definition.metric, definition.evaluator == HUMAN
    stored = field(name, "label" if definition.kind == "label" else "value")
    # Metrics with no errors of their own get the same SQL, which queries then work out once.
    flawless = by_person or "error" in rows.store.catalog()[rows.stored_table][name].absent
    own_error = NEVER if flawless else f"({field(name, 'error')} is not null)"
    if by_person:
        error = NEVER
    elif rows.stored_table == "results":
        error = f"({own_error} or {failed(rows)})"
    else:
        # Often only a sample of the logs is scored, and the failures outside it are not its own.
        error = f"({own_error} or {stored} is not null and {failed(rows)})"
    value = f"if({error}, null, {stored})"
    if ours:
        value = f"if({ours}, {value}, null)"
        error, own_error = f"({ours} and {error})", f"({ours} and {own_error})"

    read = ("passed", "error", "reason", *(_DEFINING if ours else ()))
    passed: str = field(name, "passed")
    if definition.kind == "pass_fail":
        passed = f"coalesce({passed}, nullif({stored}, 0.5) = {int(definition.higher_is_better)})"
    return Measure(
        name=name,
        scale=Scale.of(definition),
        higher_is_better=definition.higher_is_better,
        value=value,
        error=error,
        own_error=own_error,
        passed=f"if({value} is not null, {passed}, null)",
        reason=f"coalesce({field(name, 'error')}, {field(name, 'reason')})",
        expected=not by_person,
        sampled=by_person,
        columns=(stored, *(field(name, part) for part in read)),
    )


def _outside_sample(rows: Selection, name: str) -> str | None:
    """SQL for the results that a metric passed over along with some that worked, if any failed.

    Set against only a sample of the answers, all the failures would sink a pass rate.
    """
    if not has_cases(rows):
        return None
    seen = f"({field(name, 'created_at')} is not null)"
    # Cheap questions first, as nearly always one of them settles it.
    for test in (failed(rows), f"not {failed(rows)} and not {seen}"):
        if not len(rows.query(f"select 1 from rows where {test} limit 1")):
            return None
        rows = rows.with_columns(field(name, "created_at"), field(name, "evaluator"))
    variant = "hash(run, execution, target, model, prompt)"
    # An import's empty cells leave no record, so there only a variant with no score at all tells.
    found = rows.query(f"""select {variant} from rows group by 1
        having bool_or({failed(rows)} and not {seen}) and bool_or(not {failed(rows)} and not {seen})
            and (count({field(name, "evaluator")}) > 0 or not bool_or({seen}))""")[0].to_pylist()
    listing = ", ".join(f"{key}::ubigint" for key in sorted(found))
    return f"(not {seen} and {variant} in ({listing}))" if found else None


def _definitions_in_use(rows: Selection, name: str) -> list[Definition]:
    columns = ", ".join(f"{field(name, part)} as {part}" for part in _DEFINING)
    rows = rows.with_columns(*(field(name, part) for part in ("value", "label", *_DEFINING)))
    found = rows.query(f"""select distinct {columns} from rows
        where {field(name, "value")} is not null or {field(name, "label")} is not null
        order by all""")
    definitions = (
        Definition(name, **row | {"higher_is_better": row["higher_is_better"] is not False})
        for row in found.to_pylist()
    )
    return list(dict.fromkeys(definitions))


def _common(definitions: Sequence[Definition]) -> Definition | None:
    """One definition that covers all, if they differ only in how much they declare."""
    evaluators = {definition.evaluator for definition in definitions} - {None}
    if len(evaluators) > 1 or len({d.higher_is_better for d in definitions}) > 1:
        return None
    scales = {Scale.of(definition) for definition in definitions}
    ranges = {(scale.low, scale.high) for scale in scales if scale.bounded}
    if len(ranges) > 1 or (len(scales) > 1 and Scale("label") in scales):
        return None
    # An import of a score that happened to hold only 0 and 1 was taken for pass/fail.
    widest = max(definitions, key=lambda d: (d.kind == "unbounded", d.kind == "bounded"))
    only_one = len({definition.evaluator for definition in definitions}) == 1
    return widest if only_one else replace(widest, evaluator=None)


def _one_of_several(
    rows: Selection, definition: Definition, among: Sequence[Definition]
) -> Measure:
    name, scale = definition.metric, Scale.of(definition)
    evaluator = "null" if definition.evaluator is None else literal(definition.evaluator)
    alike = [
        f"{field(name, 'kind')} = '{definition.kind}'",
        f"coalesce({field(name, 'higher_is_better')}, true) = {definition.higher_is_better}",
    ]
    if definition.kind == "bounded":
        alike += [f"{field(name, 'scale_low')} = '{scale.low}'"]
        alike += [f"{field(name, 'scale_high')} = '{scale.high}'"]
    # An error may not know the kind of value that it would have had.
    ours = f"""({field(name, "evaluator")} is not distinct from {evaluator}
        and coalesce({" and ".join(alike)}, true))"""

    title = definition.evaluator or "an import"
    if sum(other.evaluator == definition.evaluator for other in among) > 1:
        values = f"{scale.low:g} to {scale.high:g}" if scale.bounded else definition.kind
        title += f" ({values}, {'higher' if definition.higher_is_better else 'lower'} is better)"
    return replace(_stored(rows, definition, ours), evaluator=title)
