"""Scoring stored rows: reading them in batches, and storing their metrics as they come."""

import time
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evalkit.analysis.columns import metadata_keys
from evalkit.core.concurrency import outside_callers_loop, run_sync
from evalkit.core.errors import EvalkitError, InputError, warn
from evalkit.core.progress import progress
from evalkit.core.values import Row
from evalkit.models.batch import MOST_WAITING
from evalkit.models.budget import CallEstimate
from evalkit.models.caller import LocalCaller
from evalkit.models.hooks import watching
from evalkit.models.model import Model
from evalkit.runs.cluster import Engine, uses_ray
from evalkit.runs.scoring.batches import Keep, call_batch, scope_of, select_sql
from evalkit.runs.scoring.bound import CALL_FAILED
from evalkit.runs.scoring.grading import Interpret, metrics_table
from evalkit.runs.scoring.scorer import Scorer
from evalkit.runs.scoring.traces import any_traced, with_traces
from evalkit.store import schema
from evalkit.store.selection import Selection
from evalkit.store.sql import identifier
from evalkit.store.staging import staging
from evalkit.store.views import field

_BATCH_BYTES = 8 << 20
_BATCH_API_BYTES = 200 << 20  # Each read waits for its replies, which may take a day.
_MOST_BATCH_ROWS = 100_000
_READ_ROWS = 2048
_PUBLISH_SECONDS = 5
_PUBLISH_ROWS = 400_000
_DRY_RUN_ROWS = 1000


def evaluate(
    rows: Selection,
    scorer: Scorer,
    caller: LocalCaller,
    engine: Engine = "local",
    strict: bool = False,
) -> list[str]:
    """Score rows, store their metrics, and return the metrics' names.

    If it is interrupted, or stopped by the budget, what has been scored is kept. A row on which an
    evaluator fails keeps the score that it had, under the identity of the evaluator that gave it.

    Raises:
        EvalkitError: If `strict`, and rows are left with another evaluator's scores.
    """
    score_rows = _score_here
    # Workers read one file each, which neither sessions nor a row's steps are confined to.
    if uses_ray(engine) and not (rows.stored.is_derived or _needs_steps(rows, scorer)):
        from evalkit.runs.cluster.rows import score_on_ray

        score_rows = score_on_ray
    if caller.batches:
        prepare_for_batches(scorer, caller, engine)
    caller.check(scorer.models)
    if not scorer.evaluators:
        return []
    total = rows.count() * len(scorer.evaluators)
    with progress("Scoring", total, "scores") as bar:
        publisher, errors = _Publisher(rows), _Errors(rows)

        def keep(index: int, ids: pa.Array, values: list[Any]) -> None:
            metrics = scorer.graders[index].grade_batch(scorer.table, ids, values)
            publisher.add(errors.hold_back(metrics))
            if caller.calls:
                bar.set_postfix_str(caller.spending(), refresh=False)
            bar.update(len(ids))

        def show(status: str) -> None:
            bar.set_postfix_str(status, refresh=False)
            bar.update(0)

        if caller.batches:
            bar.miniters, caller.batches.show = 0, show
        try:
            score_rows(rows, scorer, caller, keep)
        except BaseException as error:
            if caller.batches:
                caller.batches.stop(error)
            raise
        finally:
            with closing(publisher):
                if late := [pair for grader in scorer.graders for pair in grader.reconcile()]:
                    ids, records = zip(*late, strict=True)
                    table = metrics_table(scorer.table, pa.array(ids), records, np.arange(len(ids)))
                    publisher.add(errors.hold_back(table))
                for table in errors.release():
                    publisher.add(table)
            errors.count(pa.Table.from_pylist(scorer.finish()))
            rows.store.flush()
    if caller.batches:
        caller.batches.finish()
    errors.report(scorer, strict)
    return scorer.names


def prepare_for_batches(scorer: Scorer, caller: LocalCaller, engine: Engine) -> None:
    """Let all rows wait for their judges at once, so that their calls go in one batch."""
    if uses_ray(engine):
        raise InputError("batch=True leaves the work to the provider, so leave out engine='ray'.")
    for evaluator in scorer.evaluators:
        evaluator.expect_all_rows(caller.limits.concurrency)


def _score_here(rows: Selection, scorer: Scorer, caller: LocalCaller, keep: Keep) -> None:
    all_at_once = caller.batches and scorer.uses_models
    batches = _read_batches(rows, scorer, _BATCH_API_BYTES if all_at_once else None)
    with watching(), outside_callers_loop(), closing(batches):
        for batch in batches:
            jobs = min(len(batch) * len(scorer.evaluators), MOST_WAITING)
            call_batch(scorer, batch, caller, keep, jobs if all_at_once else scorer.concurrency)


def estimate(rows: Selection, scorer: Scorer, caller: LocalCaller) -> CallEstimate:
    """The calls that `evaluate` would make, from a sample of the rows if there are many."""
    count = rows.count()
    sample = rows if count <= _DRY_RUN_ROWS else rows.sample(_DRY_RUN_ROWS)

    async def add_up(batch: pa.RecordBatch) -> CallEstimate:
        succeeded = batch.filter(pc.invert(batch["_failed"]))
        each = [
            await evaluator.estimate(row, scope_of(caller, row))
            for evaluator in scorer.evaluators
            for row in (evaluator.rows_of(succeeded) if evaluator.model else ())
        ]
        return sum(each, CallEstimate())

    batches = _read_batches(sample, scorer) if scorer.uses_models else ()
    with watching():
        total = sum((run_sync(add_up(batch)) for batch in batches), CallEstimate())
    return total * max(count / _DRY_RUN_ROWS, 1)


def arguments_by_id(rows: Selection, scorer: Scorer) -> dict[str, Row]:
    """What a scorer's first evaluator would be given for each row that it can score."""
    batches = (batch.filter(pc.invert(batch["_failed"])) for batch in _read_batches(rows, scorer))
    found = map(scorer.evaluators[0].arguments_by_id, batches)
    return {row_id: arguments for each in found for row_id, arguments in each.items()}


def scorer_for(
    rows: Selection,
    evaluators: Iterable[Any],
    judge: Model | str | None = None,
    interpret: Interpret | None = None,
    concurrency: int | None = None,
) -> Scorer:
    """A scorer whose evaluators will find what they ask for in these rows."""
    scorer = Scorer(rows.store, evaluators, judge, interpret, rows.table, concurrency, True)

    def exists(condition: str, name: str = "error") -> bool:
        sql = f"select 1 from rows where {condition} limit 1"
        return bool(len(rows.with_columns(name).query(sql, {"key": name})))

    def has(name: str) -> bool:
        if name in scorer.columns and exists(f"{identifier(name)} is not null", name):
            return True
        if name in scorer.columns and name not in rows.stored.added:
            return False
        is_own = exists("list_contains(json_keys(metadata), $key)", name)
        return is_own or (name in scorer.traced and any_traced(rows, name))

    if scorer.evaluators and exists(f"not {schema.TABLES[scorer.table].failed}"):
        scorer.check_inputs(has, lambda: metadata_keys(rows), "row")
    return scorer


def _needs_steps(rows: Selection, scorer: Scorer) -> bool:
    return any(any_traced(rows, name) for name in scorer.traced)


def _scorable(rows: Selection, scorer: Scorer) -> Selection:
    return rows.with_columns(*(name for each in scorer.evaluators for name in each.columns))


def _read_batches(
    rows: Selection, scorer: Scorer, most_bytes: int | None = None
) -> Generator[pa.RecordBatch]:
    """The rows for `call_batch`, in batches of about equal bytes whatever their texts' length."""
    pieces: list[pa.RecordBatch] = []
    size = count = 0
    traced = scorer.traced if _needs_steps(rows, scorer) else set()
    most_rows = _READ_ROWS if traced else _MOST_BATCH_ROWS  # Their steps may be far larger.

    def joined() -> pa.RecordBatch:
        batch = pa.concat_batches(pieces)
        return with_traces(rows.store, scorer.table, batch, traced) if traced else batch

    for piece in _scorable(rows, scorer).batches(select_sql(scorer), size=_READ_ROWS):
        pieces.append(piece)
        size, count = size + piece.get_total_buffer_size(), count + len(piece)
        if size >= (most_bytes or _BATCH_BYTES) or count >= most_rows:
            yield joined()
            pieces, size, count = [], 0, 0
    if pieces:
        yield joined()


class _Errors:
    """The evaluators' errors, which must not replace scores, and which the user is told of.

    A row whose own call failed is no evaluator's error.
    """

    def __init__(self, rows: Selection) -> None:
        self._rows = rows.everything()
        self._has_scores = [name for name, ways in self._rows.definitions().items() if ways]
        self._held: list[pa.Table] = []
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        self._kept: dict[str, Counter[str | None]] = {}  # By metric, and by whose scores they are.
        self._reached: set[str] = set()  # The evaluators that ran on some row without an error.
        self._answered: set[str] = set()  # Those that gave a value, or said why not.

    def count(self, metrics: pa.Table) -> pa.ChunkedArray | None:
        """Take in rows of the metrics table, and say which are errors, if any are."""
        if not len(metrics):
            return None
        evaluators, errors = metrics["evaluator"], metrics["error"].cast(pa.string())
        answered = failed = pc.fill_null(pc.not_equal(errors, CALL_FAILED.error), False)
        for name in ("value", "label", "reason"):
            answered = pc.or_(answered, metrics[name].is_valid())
        self._answered.update(evaluators.filter(answered).unique().to_pylist())
        self._reached.update(evaluators.filter(errors.is_null()).unique().to_pylist())
        names = metrics["metric"].filter(failed).cast(pa.string()).to_pylist()
        for name, error in zip(names, errors.filter(failed).to_pylist(), strict=True):
            self._counts[name] += 1
            self._examples.setdefault(name, error)
        return failed if names else None

    def hold_back(self, metrics: pa.Table) -> pa.Table:
        """Count rows of the metrics table, and return those that can replace no score."""
        if (failed := self.count(metrics)) is None or not self._has_scores:
            return metrics
        scored = pc.is_in(metrics["metric"].cast(pa.string()), pa.array(self._has_scores))
        self._held.append(metrics.filter(held := pc.and_(failed, scored)))
        return metrics.filter(pc.invert(held))

    def release(self) -> Iterator[pa.Table]:
        """The errors that were held back, of the rows that turn out to have no score."""
        if not self._held:
            return
        held = pa.concat_tables(self._held)
        names = held["metric"].cast(pa.string())
        for name in names.unique().to_pylist():
            errors = held.filter(pc.equal(names, name))
            value, label, evaluator = (
                field(name, part) for part in ("value", "label", "evaluator")
            )
            scored = self._rows.with_columns(value, label, evaluator).query(
                f"""select id, {evaluator} as evaluator from rows
                where id in (select unnest($ids::varchar[]))
                    and ({value} is not null or {label} is not null)""",
                {"ids": errors["row_id"].to_pylist()},
            )
            self._kept[name] = Counter(scored["evaluator"].to_pylist())
            yield errors.filter(pc.invert(pc.is_in(errors["row_id"], scored["id"])))

    def report(self, scorer: Scorer, strict: bool) -> None:
        """Warn of the evaluators that failed, or gave nothing."""
        for grader in scorer.graders:
            if grader.identity in self._reached - self._answered:
                warn(
                    f"{grader.evaluator.name!r} gave no value on any row. Does it lack a `return`?"
                )
        identities = {grader.identity for grader in scorer.graders}
        for name, count in self._counts.items():
            failed = f"{count:,} row{'s' * (count > 1)}"
            first = f"The first: {self._examples[name]}"
            if not (kept := self._kept.get(name)):
                message = f"{name!r} has an error in place of a value on {failed}. {first}"
            elif others := sorted(each or "an import" for each in kept.keys() - identities):
                message = (
                    f"{name!r} failed on {failed}. {kept.total():,} of them still show the scores "
                    f"that {' and '.join(others)} gave, which are not this evaluator's. {first}"
                )
                if strict:
                    raise EvalkitError(message)
            else:
                message = (
                    f"{name!r} failed on {failed}. {kept.total():,} of them keep the scores that "
                    f"it gave them before. {first}"
                )
            warn(message)


class _Publisher:
    """Stores metrics every few seconds while scoring goes on."""

    def __init__(self, rows: Selection) -> None:
        self._store = rows.store
        # Noted before they are read, so that a session which goes on meanwhile is left unscored.
        is_sessions = rows.table == "sessions"
        self._sessions = rows.query("select id, calls_digest from rows") if is_sessions else None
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
        metrics = pa.concat_tables(tables)
        if (known := self._sessions) is not None:
            seen = known["calls_digest"].take(pc.index_in(metrics["row_id"], known["id"]))
            metrics = metrics.append_column("calls_digest", seen.fill_null(0))
        with staging(self._store, is_light=True) as stage:
            stage.write("metrics", metrics)
            stage.publish()
