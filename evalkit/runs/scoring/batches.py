"""Calling evaluators on an Arrow batch of stored rows. Nothing here reads or stores."""

import functools
import time
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from evalkit.core.concurrency import run_sync, work_through
from evalkit.core.thoughts import without_thoughts
from evalkit.core.values import Row
from evalkit.models.caller import DEFAULT_CONCURRENCY, LocalCaller, Scope
from evalkit.runs.scoring.bound import CALL_FAILED, CUT_OFF, HAND_OVER_SECONDS
from evalkit.runs.scoring.scorer import Scorer
from evalkit.runs.scoring.traces import link_columns
from evalkit.store import schema
from evalkit.store.sql import identifier

# Takes an evaluator's place in the scorer, some rows' ids, and what it returned for each.
Keep = Callable[[int, pa.Array, list[Any]], None]


def select_sql(scorer: Scorer) -> str:
    """The query over `rows` that gives `call_batch` its columns."""
    names = ["id", "json_fields", *(name for each in scorer.evaluators for name in each.columns)]
    if scorer.table == "results" and any(each.waits for each in scorer.evaluators):
        names += ["scenario", "iteration"]
    names += link_columns(scorer.table) if scorer.traced else []
    columns = ", ".join(map(identifier, dict.fromkeys(names)))
    if "output" in names and scorer.columns.get("finish_reason") == schema.TEXT:
        columns += ", coalesce(finish_reason = 'length', false) as _cut_off"
    return f"select {columns}, {schema.TABLES[scorer.table].failed} as _failed from rows"


def call_batch(
    scorer: Scorer, batch: pa.RecordBatch, caller: LocalCaller, keep: Keep, concurrency: int | None
) -> None:
    """Call the evaluators on rows of `select_sql`. `keep` gets the values, even if interrupted.

    Args:
        scorer: The evaluators.
        batch: The rows.
        caller: For calls to models.
        keep: Takes the values, as they come.
        concurrency: How many rows to work on at once. By default 16 for evaluators that wait,
            while plain functions run one row at a time on this thread.
    """
    for find, failure in ((itemgetter("_failed"), CALL_FAILED), (_never_answered, CUT_OFF)):
        if (marks := find(batch)) is not None and marks.true_count:
            failed = batch["id"].filter(marks)
            for index in range(len(scorer.evaluators)):
                keep(index, failed, [failure] * len(failed))
            batch = batch.filter(pc.invert(marks))
    for index, evaluator in enumerate(scorer.evaluators):
        if not evaluator.waits and len(batch):
            evaluator.call_batch(batch, caller, functools.partial(keep, index))
    if any(evaluator.waits for evaluator in scorer.evaluators):
        _call_side_by_side(scorer, batch, caller, keep, concurrency or DEFAULT_CONCURRENCY)


def _never_answered(batch: pa.RecordBatch) -> pa.BooleanArray | None:
    """Which rows reached the limit of tokens before any answer, if any reached it."""
    if "_cut_off" not in batch.schema.names or not batch["_cut_off"].true_count:
        return None
    rows = zip(batch["_cut_off"].to_pylist(), batch["output"].to_pylist(), strict=True)
    return pa.array(is_cut and not without_thoughts(text or "").strip() for is_cut, text in rows)


def scope_of(caller: LocalCaller, row: Row) -> Scope:
    """The scope of the calls that score a row. It is a run's, so that they share the cache."""
    return caller.scope(row.get("scenario"), row.get("iteration"), row["id"], "evaluator_logs")


def _call_side_by_side(
    scorer: Scorer, batch: pa.RecordBatch, caller: LocalCaller, keep: Keep, workers: int
) -> None:
    rows = {i: each.rows_of(batch) for i, each in enumerate(scorer.evaluators) if each.waits}
    done: dict[int, dict[str, Any]] = {}
    due = time.monotonic() + HAND_OVER_SECONDS

    def hand_over() -> None:
        nonlocal due
        while done:
            index, values = done.popitem()
            keep(index, pa.array(list(values), pa.string()), list(values.values()))
        due = time.monotonic() + HAND_OVER_SECONDS

    async def call(job: tuple[int, dict[str, Any]]) -> None:
        index, row = job
        with scope_of(caller, row) as scope:
            value = await scorer.evaluators[index].acall(row, scope)
        done.setdefault(index, {})[row["id"]] = value
        if time.monotonic() > due:
            hand_over()

    jobs = ((index, rows[index][place]) for place in range(len(batch)) for index in rows)
    try:
        run_sync(work_through(jobs, call, workers))
    finally:
        hand_over()
