"""Scoring an Arrow batch of rows into Arrow tables of metrics. Nothing here reads or stores."""

import time
from collections.abc import Callable, Iterator, Mapping
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evalkit.core.loop import run_sync
from evalkit.models.caller import DEFAULT_CONCURRENCY, LocalCaller, Scope
from evalkit.runs.schedule import work_through
from evalkit.runs.scoring.expressions import Expression
from evalkit.runs.scoring.records import Record
from evalkit.runs.scoring.scorer import Scorer
from evalkit.runs.scoring.steps import CALL_FAILED, Step
from evalkit.store import schema
from evalkit.store.encoding import decode
from evalkit.store.sql import identifier

# Takes some metrics, and how many pairs of a row and an evaluator they complete.
Keep = Callable[[pa.Table, int], None]

_HAND_OVER_SECONDS = 0.5
_RECORD_SCHEMA = pa.schema([schema.METRICS.arrow.field(name) for name in Record._fields])


def select_sql(scorer: Scorer) -> str:
    """The query over `rows` that gives `score_batch` its columns.

    Checks that have SQL are answered here, so that texts leave DuckDB only for the rows that
    are left to Python.
    """
    checks = {step: sql for step in scorer.steps if (sql := _own_sql(scorer, step))}
    wanted: dict[str, list[str]] = {"id": ["true"], "json_fields": ["true"]}
    if scorer.table == "results" and any(step.waits for step in scorer.steps):
        wanted |= {"scenario": ["true"], "iteration": ["true"]}
    for step in scorer.steps:
        when = f"{_answer_column(scorer, step)} is null" if step in checks else "true"
        for name in scorer.columns_read(step):
            wanted.setdefault(name, []).append(when)
    answers = {_answer_column(scorer, step): sql for step, sql in checks.items()}
    answers["_failed"] = schema.TABLES[scorer.table].failed
    inner = [*map(identifier, wanted), *(f"{sql} as {name}" for name, sql in answers.items())]
    outer = [
        f"if({' or '.join(when)}, {identifier(name)}, null) as {identifier(name)}"
        for name, when in wanted.items()
    ]
    return f"select {', '.join([*outer, *answers])} from (select {', '.join(inner)} from rows)"


def score_batch(
    scorer: Scorer, batch: pa.RecordBatch, caller: LocalCaller, keep: Keep, concurrency: int | None
) -> None:
    """Score the rows of `select_sql`, handing metrics to `keep` as they come, even if interrupted.

    Args:
        scorer: The evaluators.
        batch: The rows.
        caller: For calls to models.
        keep: Takes the metrics, as tables with the metrics table's columns.
        concurrency: How many rows to work on at once. By default 16 for evaluators that wait,
            while plain functions run one row at a time on this thread.
    """
    sheet = Sheet(scorer.table, keep)
    try:
        if batch["_failed"].true_count:
            for row_id in batch["id"].filter(batch["_failed"]).to_pylist():
                for step in scorer.steps:
                    sheet.add(row_id, step.recorder.failed(row_id, CALL_FAILED))
            batch = batch.filter(pc.invert(batch["_failed"]))
        for step in scorer.steps:
            if not step.waits and len(rest := _score_in_sql(scorer, step, batch, sheet)):
                _score_in_turn(step, _rows_for(scorer, step, rest), caller, sheet)
        if waiting := [step for step in scorer.steps if step.waits]:
            rows = zip(*(_rows_for(scorer, step, batch) for step in waiting), strict=True)
            jobs = (job for versions in rows for job in zip(waiting, versions, strict=True))
            _score_at_once(jobs, caller, sheet, concurrency or DEFAULT_CONCURRENCY)
    finally:
        sheet.hand_over()


def scope_of(caller: LocalCaller, row: Mapping[str, Any]) -> Scope:
    """The scope of the calls that score a row. It is a run's, so that they share the cache."""
    return caller.scope(row.get("scenario"), row.get("iteration"), row["id"], "evaluator_logs")


def _rows_for(scorer: Scorer, step: Step, batch: pa.RecordBatch) -> list[dict[str, Any]]:
    """A batch as Python values, with only the columns that one evaluator reads."""
    names = {"id", "scenario", "iteration", "json_fields", *scorer.columns_read(step)}
    return decode(batch.select([name for name in batch.column_names if name in names]))


def _own_sql(scorer: Scorer, step: Step) -> str | None:
    reads_columns = scorer.columns_read(step) == list(step.inputs)
    return step.evaluator.sql() if reads_columns and not step.waits else None


def _answer_column(scorer: Scorer, step: Step) -> str:
    return f"_answer_{scorer.steps.index(step)}"


def _score_in_sql(
    scorer: Scorer, step: Step, batch: pa.RecordBatch, sheet: "Sheet"
) -> pa.RecordBatch:
    """Score the rows that SQL can, and return the others."""
    if step in scorer.expressions:
        _score_expression(scorer.expressions[step], step, batch, sheet)
        return batch.slice(0, 0)
    if _answer_column(scorer, step) not in batch.column_names:
        return batch
    answers = batch[_answer_column(scorer, step)]
    sheet.add_values(step, batch["id"].filter(answers.is_valid()), answers.drop_null())
    return batch.filter(answers.is_null())


def _score_expression(
    expression: Expression, step: Step, batch: pa.RecordBatch, sheet: "Sheet"
) -> None:
    values, errors = expression.on_batch(batch)
    ids = batch["id"]
    if errors:
        for index, error in errors.items():
            sheet.add(ids[index].as_py(), step.recorder.failed(ids[index].as_py(), error))
        scored = np.setdiff1d(np.arange(len(ids)), list(errors))
        ids, values = ids.take(scored), values.take(scored)
    sheet.add_values(step, ids, values)


def _score_in_turn(
    step: Step, rows: list[dict[str, Any]], caller: LocalCaller, sheet: "Sheet"
) -> None:
    # A scope costs more than a quick function does, so one serves until a call is made in it.
    pending = iter(rows)
    while True:
        with caller.scope(table="evaluator_logs") as scope:
            for row in pending:
                scope.result_id = row["id"]
                sheet.add(row["id"], step.score(row, scope))
                if scope.calls:
                    break
            else:
                return


def _score_at_once(
    jobs: Iterator[tuple[Step, dict[str, Any]]], caller: LocalCaller, sheet: "Sheet", workers: int
) -> None:
    async def score(job: tuple[Step, dict[str, Any]]) -> None:
        step, row = job
        with scope_of(caller, row) as scope:
            sheet.add(row["id"], await step.ascore(row, scope))

    run_sync(work_through(jobs, score, workers))


class Sheet:
    """Collects records. Most repeat, so each is kept once, and rows point at it."""

    def __init__(self, table: str, keep: Keep) -> None:
        self._table = table
        self._keep = keep
        self._start()

    def add(self, row_id: str, records: list[Record]) -> None:
        """Add one evaluator's records for one row."""
        for record in records:
            self._ids.append(row_id)
            self._codes.append(self._distinct.setdefault(record, len(self._distinct)))
        self._done += 1
        if time.monotonic() > self._due:
            self.hand_over()

    def add_values(self, step: Step, ids: pa.Array, values: pa.Array) -> None:
        """Add an evaluator's value for each of many rows, grading each distinct value once."""
        encoded = values.dictionary_encode(null_encoding="encode")
        found = [step.recorder.returned("", value) for value in encoded.dictionary.to_pylist()]
        if all(len(records) == 1 for records in found):
            self._keep(self._as_table(ids, [only for [only] in found], encoded.indices), len(ids))
            return
        for row_id, code in zip(ids.to_pylist(), encoded.indices.to_pylist(), strict=True):
            self.add(row_id, found[code])

    def hand_over(self) -> None:
        """Give `keep` what has been added."""
        ids, records, codes, done = self._ids, list(self._distinct), self._codes, self._done
        self._start()
        if done:
            count = min(len(ids), len(codes))  # An interrupt may have come between the two.
            indices = pa.array(codes[:count], pa.int32())
            self._keep(self._as_table(pa.array(ids[:count], pa.string()), records, indices), done)

    def _start(self) -> None:
        self._ids: list[str] = []
        self._codes: list[int] = []
        self._distinct: dict[Record, int] = {}
        self._done = 0
        self._due = time.monotonic() + _HAND_OVER_SECONDS

    def _as_table(self, ids: pa.Array, records: list[Record], codes: pa.Array) -> pa.Table:
        zeros = np.zeros(len(ids), np.int32)

        def constant(text: Any) -> pa.Array:
            return pa.DictionaryArray.from_arrays(zeros, [text], safe=False)

        columns = {"row_id": ids, "row_table": constant(self._table)}
        for index, field in enumerate(_RECORD_SCHEMA):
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
