"""What an evaluator returned, as rows of the metrics table."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, count
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from evalkit.core.metric import Definition, Kind, Metric
from evalkit.core.values import clean_text
from evalkit.evaluators.identity import same_name
from evalkit.evaluators.protocol import Evaluator
from evalkit.evaluators.readings import BadValueError, grade, graded, reinterpreted, split
from evalkit.runs.scoring.bound import Failure, Skipped, error_text
from evalkit.store import schema

Interpret = Callable[[Metric], Metric | None]

# A metric has one kind. Where a function returns several, the strongest wins: beside numbers a
# bool is 0 or 1, and beside either a label is an error.
_STRENGTH = {None: 0, "label": 1, "pass_fail": 2, "unbounded": 3, "bounded": 3}
# The values that are graded once, however many rows have them.
_REPEATING = {bool, int, float, str, type(None), Failure, Skipped}
_HEADING = 6  # The fields of a record that describe its metric.


class MetricRecord(NamedTuple):
    """A row of the metrics table, but for the row that it is about."""

    metric: str
    evaluator: str
    higher_is_better: bool
    kind: Kind | None = None
    scale_low: float | None = None
    scale_high: float | None = None
    value: float | None = None
    label: str | None = None
    passed: bool | None = None
    rating: str | None = None
    reason: str | None = None
    error: str | None = None


_SCHEMA = pa.schema([schema.METRICS.arrow.field(name) for name in MetricRecord._fields])


class Unscored(NamedTuple):
    """A row that got no value at a time when more of its evaluator's metrics could still show.

    Attributes:
        error: The evaluator's error, or None if it returned None.
        known: How many of the metrics were known then.
    """

    row_id: str
    error: str | None
    known: int


class Grader:
    """Keeps an evaluator's metrics whole, though their names and kinds may only show with time.

    Args:
        evaluator: The evaluator.
        identity: Its text for `metrics.evaluator`.
        interpret: The user's last word on each metric.
        claim: Called with each new name, to refuse it.
        stored: The table's metrics, from which it learns what it has returned before.
        rescoring: Whether rows may hold values from an earlier version of the evaluator.

    Attributes:
        blanks: For each of its metrics so far, a record with no value.
        mixed: The metrics of which some records have been given too weak a kind.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        identity: str,
        interpret: Interpret | None,
        claim: Callable[[str], None],
        stored: Mapping[str, Sequence[Definition]],
        rescoring: bool,
    ) -> None:
        self.evaluator = evaluator
        self.identity = identity
        self.blanks: dict[str, MetricRecord] = {}
        self.mixed: set[str] = set()
        self._interpret = interpret
        self._claim = claim
        self._verdicts: dict[bool, list[MetricRecord]] = {}
        self._unscored: list[Unscored] = []
        declared = evaluator.metric_names()
        self._is_open = declared is None or interpret is not None
        self._declared_kind = None if interpret else evaluator.kind()
        for name in declared or ():
            self._blank(name)
        for name, definitions in stored.items():
            ours = [d for d in definitions if d.evaluator == identity]
            if ours and (self._is_open or name in self.blanks):
                best = max(ours, key=lambda definition: _STRENGTH[definition.kind])
                self.blanks[name] = self._blank(name)._replace(
                    kind=best.kind,
                    scale_low=best.scale_low,
                    scale_high=best.scale_high,
                    higher_is_better=best.higher_is_better,
                )
            elif rescoring and self._is_open and self._was_ours(name, definitions):
                self._blank(name)

    def grade(self, row_id: str, value: Any) -> list[MetricRecord]:
        """The records for a return value. A metric that it leaves out is missing, never stale."""
        if type(value) is bool and not self._is_open and self._declared_kind == "pass_fail":
            # The common case, in which each of the two values need be graded only once.
            if value not in self._verdicts:
                self._verdicts[value] = self._records(value)
            return self._verdicts[value]
        records = self._records(value)
        self._note_unscored(row_id, value, len(records))
        return records

    def grade_batch(self, table: str, ids: pa.Array, values: list[Any]) -> pa.Table:
        """`grade` for many rows, as a table of metrics."""
        kinds = set(map(type, values))
        distinct, codes = _distinct(values, kinds)
        found = list(map(self._records, distinct))
        if self._is_open and kinds & {Failure, type(None)}:
            for row_id, value, code in zip(ids.to_pylist(), values, codes, strict=True):
                self._note_unscored(row_id, value, len(found[code]))
        sizes = np.fromiter(map(len, found), np.int32, len(found))
        if not (sizes == 1).all():  # Each row is repeated, once for each of its records.
            rows = np.repeat(np.arange(len(ids)), sizes[codes])
            nth = np.arange(len(rows)) - np.searchsorted(rows, rows)
            ids, codes = ids.take(rows), (sizes.cumsum() - sizes)[codes[rows]] + nth
        return metrics_table(table, ids, list(chain.from_iterable(found)), codes)

    def reconcile(self) -> Iterator[tuple[str, MetricRecord]]:
        """The records of rows without a value, under the names that only later rows showed."""
        unscored, self._unscored = self._unscored, []
        if unscored and not self.blanks:
            self._blank(self.evaluator.name)
        blanks = list(self.blanks.values())
        for row_id, error, known in unscored:
            for blank in blanks[known:]:
                yield row_id, blank._replace(error=error)

    def conformed(self, record: MetricRecord) -> MetricRecord:
        """A record of a weaker kind than its metric's, in the metric's kind."""
        blank = self.blanks[record.metric]
        if record.value is None:
            found = "pass or fail" if blank.kind == "pass_fail" else "numbers"
            text = (record.label or "")[:80]
            return blank._replace(error=f"Got the text {text!r}, where other rows got {found}.")
        low, high = blank.scale_low, blank.scale_high
        if low is not None and high is not None and not low <= record.value <= high:
            return blank._replace(
                error=f"{bool(record.value)} is outside the scale {low:g} to {high:g}."
            )
        # Numbers pass only by a threshold; a pass rate over just the bools would mislead.
        passed = None if self.evaluator.threshold is None else record.passed
        return blank._replace(value=record.value, passed=passed, reason=record.reason)

    def _records(self, value: Any) -> list[MetricRecord]:
        if type(value) is float and (record := self._plain_number(value)):
            return [record]
        if isinstance(value, Skipped):
            return [blank._replace(reason=value.reason) for blank in self.blanks.values()]
        if isinstance(value, Failure):
            return [blank._replace(error=value.error) for blank in self.blanks.values()]
        metrics = split(value, self.evaluator.name) if value is not None else {}
        given = [self._record(name, metric) for name, metric in metrics.items()]
        return list((self.blanks | {record.metric: record for record in given}).values())

    def _note_unscored(self, row_id: str, value: Any, known: int) -> None:
        if isinstance(value, Failure) and self._is_open:
            self._unscored.append(Unscored(row_id, value.error, known))
        elif value is None and not known:
            self._unscored.append(Unscored(row_id, None, known))

    def _plain_number(self, value: float) -> MetricRecord | None:
        """A shorter way for the common case of a function that is declared to return numbers."""
        evaluator = self.evaluator
        blank = self.blanks.get(evaluator.name)
        if self._is_open or blank is None:
            return None
        if blank.kind != ("bounded" if evaluator.scale else "unbounded"):
            return None
        try:
            passed, rating = grade(
                value, evaluator.scale, evaluator.threshold, blank.higher_is_better
            )
        except BadValueError:
            return None
        return MetricRecord._make((*blank[:_HEADING], value, None, passed, rating, None, None))

    def _was_ours(self, name: str, definitions: Sequence[Definition]) -> bool:
        if definitions:
            return same_name(definitions[0].evaluator, self.evaluator)
        return name == self.evaluator.name  # It has only ever failed.

    def _blank(self, name: str) -> MetricRecord:
        if name not in self.blanks:
            self._claim(name)
            low, high = self.evaluator.scale or (None, None)
            higher = bool(self.evaluator.higher_is_better)
            self.blanks[name] = MetricRecord(
                name, self.identity, higher, self._declared_kind, low, high
            )
        return self.blanks[name]

    def _record(self, name: str, metric: Metric) -> MetricRecord:
        try:
            if self._declared_kind == "pass_fail" and metric.value in (0, 1):
                metric = replace(metric, value=bool(metric.value))
            metric = graded(metric, name, self.evaluator)
            if self._interpret and metric.value is not None:
                metric = reinterpreted(metric, self._interpret(metric), self.evaluator)
        except Exception as error:
            return self._blank(name)._replace(error=error_text(error))
        blank = self._blank(metric.name or name)
        reason = metric.reason and clean_text(metric.reason)
        if metric.value is None:
            return blank._replace(passed=metric.passed, rating=metric.rating, reason=reason)
        kind = _kind_of(metric)
        low, high = metric.scale or (None, None)
        heading = (blank.metric, self.identity, bool(metric.higher_is_better), kind, low, high)
        if isinstance(metric.value, str):
            value, label = None, clean_text(metric.value)
        else:
            value, label = float(metric.value), None
        record = MetricRecord(*heading, value, label, metric.passed, metric.rating, reason)
        if _STRENGTH[kind] < _STRENGTH[blank.kind]:
            return self.conformed(record)
        if _STRENGTH[kind] > _STRENGTH[blank.kind]:
            if blank.kind is not None:
                self.mixed.add(blank.metric)
            self.blanks[blank.metric] = MetricRecord(*heading)
            self._verdicts.clear()
        return record


def metrics_table(
    table: str, ids: pa.Array, records: Sequence[MetricRecord], codes: Any
) -> pa.Table:
    """Rows of the metrics table: for each id, the record at its code. Each text is held once."""
    zeros = np.zeros(len(ids), np.int32)

    def constant(text: Any) -> pa.Array:
        return pa.DictionaryArray.from_arrays(zeros, [text], safe=False)

    columns = {"row_id": ids, "row_table": constant(table)}
    for index, field in enumerate(_SCHEMA):
        values = pa.array(map(itemgetter(index), records), field.type, size=len(records))
        if field.type != pa.string():
            columns[field.name] = values.take(codes)
            continue
        texts = values.dictionary_encode()
        if not len(texts.dictionary):
            columns[field.name] = pa.nulls(len(ids), texts.type)
        elif len(texts.dictionary) == 1 and not texts.null_count:
            columns[field.name] = constant(records[0][index])
        else:
            columns[field.name] = texts.take(codes)
    return pa.table(columns)


def _distinct(values: list[Any], kinds: set[type]) -> tuple[list[Any], Any]:
    """The values that differ, and for each value its place among those."""
    if kinds == {bool}:
        first = values[0]
        differs = np.frombuffer(bytes(values), np.bool_) != first
        return [first, not first] if differs.any() else [first], differs.astype(np.int32)
    keys = values
    if len(kinds) > 1 or not kinds <= _REPEATING:  # By type too, since True equals 1.
        keys = [
            (type(value), value) if type(value) in _REPEATING else id(value) for value in values
        ]
    distinct = dict(zip(keys, values, strict=True))
    place = dict(zip(distinct, count(), strict=False))
    return list(distinct.values()), np.fromiter(map(place.__getitem__, keys), np.int32, len(keys))


def _kind_of(metric: Metric) -> Kind:
    if isinstance(metric.value, str):
        return "label"
    if metric.scale is not None:
        return "bounded"
    return "pass_fail" if isinstance(metric.value, bool) else "unbounded"
