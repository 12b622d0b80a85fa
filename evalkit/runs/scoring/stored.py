"""Scoring stored rows: reading them in batches, and storing their metrics as they come."""

import time
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from evalkit.analysis.columns import metadata_keys
from evalkit.core.loop import outside_callers_loop, run_sync
from evalkit.core.progress import progress
from evalkit.models.budget import Estimate
from evalkit.models.caller import LocalCaller
from evalkit.models.model import Model
from evalkit.runs.cluster import Engine, uses_ray
from evalkit.runs.forgetting import following_deletions
from evalkit.runs.scoring.batches import Keep, scope_of, score_batch, select_sql
from evalkit.runs.scoring.records import Interpret
from evalkit.runs.scoring.scorer import Scorer
from evalkit.runs.scoring.troubles import Troubles
from evalkit.store import schema
from evalkit.store.encoding import decode
from evalkit.store.selection import Selection
from evalkit.store.sql import identifier
from evalkit.store.store import Store

_BATCH_BYTES = 8 << 20
_MOST_BATCH_ROWS = 100_000
_READ_ROWS = 2048
_PUBLISH_SECONDS = 5
_PUBLISH_ROWS = 400_000
_DRY_RUN_ROWS = 1000


def evaluate(
    rows: Selection, scorer: Scorer, caller: LocalCaller, engine: Engine = "local"
) -> list[str]:
    """Score rows, store their metrics, and return the metrics' names.

    If it is interrupted, or stopped by the budget, what has been scored is kept.
    """
    score_rows = _score_here
    if uses_ray(engine):
        from evalkit.runs.cluster.rows import score_on_ray

        score_rows = score_on_ray
    caller.check(scorer.models)
    if not scorer.steps:
        return []
    total = rows.count() * len(scorer.steps)
    with following_deletions(rows.store), progress("Scoring", total, "scores") as bar:
        publisher, troubles = _Publisher(rows.store), Troubles()

        def keep(metrics: pa.Table, done: int) -> None:
            publisher.add(metrics)
            troubles.note(metrics)
            if caller.calls:
                bar.set_postfix_str(caller.spending(), refresh=False)
            bar.update(done)

        try:
            score_rows(rows, scorer, caller, keep)
        finally:
            publisher.close()
            troubles.note(pa.Table.from_pylist(scorer.finish()))
            rows.store.flush()
    troubles.warn(scorer)
    return scorer.names


def _score_here(rows: Selection, scorer: Scorer, caller: LocalCaller, keep: Keep) -> None:
    with outside_callers_loop(), closing(_read_batches(rows, scorer)) as batches:
        for batch in batches:
            score_batch(scorer, batch, caller, keep, scorer.concurrency)


def estimate(rows: Selection, scorer: Scorer, caller: LocalCaller) -> Estimate:
    """The calls that `evaluate` would make, from a sample of the rows if there are many."""
    count = rows.count()
    sample = rows if count <= _DRY_RUN_ROWS else rows.sample(_DRY_RUN_ROWS)

    async def add_up(batch: pa.RecordBatch) -> Estimate:
        succeeded = decode(batch.filter(pc.invert(batch["_failed"])))
        each = [await scorer.estimate(row, scope_of(caller, row)) for row in succeeded]
        return sum(each, Estimate())

    batches = sample.batches(select_sql(scorer)) if scorer.uses_models else ()
    total = sum((run_sync(add_up(batch)) for batch in batches), Estimate())
    return total * max(count / _DRY_RUN_ROWS, 1)


def scorer_for(
    rows: Selection,
    evaluators: Iterable[Any],
    judge: Model | str | None = None,
    interpret: Interpret | None = None,
    concurrency: int | None = None,
) -> Scorer:
    """A scorer whose evaluators will find what they ask for in these rows."""
    scorer = Scorer(rows.store, evaluators, judge, interpret, rows.table, concurrency, True)

    def exists(condition: str, key: str = "") -> bool:
        return bool(len(rows.query(f"select 1 from rows where {condition} limit 1", {"key": key})))

    def has(name: str) -> bool:
        if name in scorer.columns:
            return exists(f"{identifier(name)} is not null")
        return exists("list_contains(json_keys(metadata), $key)", name)

    if scorer.steps and exists(f"not {schema.TABLES[scorer.table].failed}"):
        scorer.check_inputs(has, lambda: metadata_keys(rows), "row")
    return scorer


def _read_batches(rows: Selection, scorer: Scorer) -> Generator[pa.RecordBatch]:
    """The rows for `score_batch`, in batches of about equal bytes whatever their texts' length."""
    pieces: list[pa.RecordBatch] = []
    size = count = 0
    in_sql = all(step.evaluator.sql() for step in scorer.steps)  # Few texts are read, then.
    for piece in rows.batches(select_sql(scorer), size=_READ_ROWS * (4 if in_sql else 1)):
        pieces.append(piece)
        size, count = size + piece.get_total_buffer_size(), count + len(piece)
        if size >= _BATCH_BYTES or count >= _MOST_BATCH_ROWS:
            yield pa.concat_batches(pieces)
            pieces, size, count = [], 0, 0
    if pieces:
        yield pa.concat_batches(pieces)


class _Publisher:
    """Stores metrics every few seconds while scoring goes on."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._tables: list[pa.Table] = []
        self._due = time.monotonic() + _PUBLISH_SECONDS
        self._thread = ThreadPoolExecutor(1, "evalkit-writer")
        self._publishing: Future[None] | None = None

    def add(self, metrics: pa.Table) -> None:
        self._tables.append(metrics)
        if time.monotonic() > self._due or sum(map(len, self._tables)) >= _PUBLISH_ROWS:
            self._start_publishing()

    def close(self) -> None:
        """Store all that has been added."""
        with self._thread:
            self._start_publishing()
            self._wait()

    def _start_publishing(self) -> None:
        self._wait()  # So that memory stays bounded if the disk is the slower.
        if any(map(len, self._tables)):
            self._publishing = self._thread.submit(self._publish, self._tables)
        self._tables = []
        self._due = time.monotonic() + _PUBLISH_SECONDS

    def _wait(self) -> None:
        if self._publishing is not None:
            self._publishing.result()

    def _publish(self, tables: list[pa.Table]) -> None:
        with self._store.staging() as stage:
            stage.write("metrics", pa.concat_tables(tables))
            stage.publish()
