"""Calling an evaluator: the only place where one meets a row."""

import asyncio
import contextlib
import functools
import inspect
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice, repeat, starmap
from types import CoroutineType
from typing import Any

import duckdb
import pyarrow as pa

from evalkit.core.concurrency import in_main_thread, in_thread, run_sync
from evalkit.core.errors import InputError
from evalkit.core.failures import failure_text
from evalkit.core.thoughts import answer_only, each_without_thoughts, turns_without_thoughts
from evalkit.core.values import Row, clean_text, is_missing, plain, to_text
from evalkit.evaluators.expression import Sql
from evalkit.evaluators.judge import Dialect, DryJudge, Judge
from evalkit.evaluators.protocol import REQUIRED, Evaluator, extends_built_in, is_built_in
from evalkit.evaluators.readings import BadValueError, split
from evalkit.evaluators.source import instructions_of
from evalkit.models.budget import CallEstimate
from evalkit.models.caller import DEFAULT_CONCURRENCY, LocalCaller, Scope
from evalkit.models.model import Model
from evalkit.runs.scoring.expressions import bound_expression, first_line
from evalkit.runs.scoring.traces import decode_batch, traced_inputs
from evalkit.runs.targets import copied
from evalkit.store import schema
from evalkit.store.encoding import decode_columns

# How long a batch may keep its values before it hands them on to be stored.
HAND_OVER_SECONDS = 0.5
_MOST_WAITING_THREADS = 1000
# An evaluator that runs a model's code may meet exit().
_FAILURES = (Exception, SystemExit)
# The inputs that hold a model's words. A reference does if it was once an output.
_WITHOUT_THOUGHTS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("output", "previous_output", "expected"), answer_only),
    "messages": turns_without_thoughts,
}


@dataclass(frozen=True)
class Failure:
    """Stands for the return value of an evaluator that could not score a row."""

    error: str


@dataclass(frozen=True)
class Skipped:
    """Stands for the return value of an evaluator, on a row that lacks what it needs."""

    reason: str


CALL_FAILED = Failure("Not scored, because the call failed.")
CUT_OFF = Failure("Not scored, because the reply reached its limit of tokens before any answer.")


class BoundEvaluator:
    """An evaluator with the columns that it reads and its judge.

    Each way of calling it gives what the evaluator returned, a `Failure` or `Skipped`, and raises
    `StopError` if the budget is spent or the judge cannot be reached.

    Args:
        evaluator: The evaluator.
        table: The stored table of the rows.
        columns: The rows' columns, with their types.
        model: Its judge, if it asks for one.
        dialect: What the judge's endpoint refuses.
        concurrency: How many rows a plain function may work on at once; by default one.

    Attributes:
        inputs: The names that it reads from a row, with their defaults.
        columns: The columns that hold them. A case's own fields are in `metadata`.
        traced: Those of them that come from a row's steps.
        needs: What a row must have to get a value: one input of each group.
        waits: Whether it spends its time waiting, and so runs on many rows at once.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        table: str,
        columns: Mapping[str, str],
        model: Model | None,
        dialect: Dialect,
        concurrency: int | None,
    ) -> None:
        self.evaluator = evaluator
        self.model = model
        self._table = table
        self._dialect = dialect
        self._function = evaluator.function
        self._is_async = _is_async(self._function)
        self._is_built_in = is_built_in(evaluator)
        self._extends_built_in = extends_built_in(evaluator)
        self._expression = None
        inputs = evaluator.inputs()
        if isinstance(evaluator, Sql):
            self._expression = bound_expression(evaluator, columns)
            inputs = dict.fromkeys(self._expression.columns)
        elif self._extends_built_in:
            # A user's metric called `tools` or `relevant` is not the field that a built-in means.
            columns = schema.TABLES[table].columns
        if "**" in inputs:
            inputs = dict.fromkeys(schema.TABLES[table].shown) | inputs
        self.inputs = {name: inputs[name] for name in inputs if name not in ("judge", "**")}
        stored = schema.TABLES[table]
        self.traced = [n for n in self.inputs if n in traced_inputs(table) and n not in columns]
        added = [
            n for n in self.inputs if n in stored.added and columns.get(n) == stored.columns[n]
        ]
        # Users had these names for fields of their own before they were ours, so theirs come first.
        self._own_first = {*self.traced, *added} if not self._expression else set()
        sources = [name if name in columns else "metadata" for name in self.inputs]
        self.columns = list(dict.fromkeys(sources + ["metadata"] * bool(self._own_first)))
        self.needs = evaluator.needs()
        # A log without output is an embedding, or one whose text was not kept: no empty answer.
        reads_log = table != "results" and "output" in self.inputs and not self._expression
        if reads_log and (model or self._extends_built_in):
            self.needs = [("output",), *self.needs]
        # A plain function may not be safe in threads, so it sees one row at a time unless told.
        threaded = not (self._is_built_in or self._expression) and (concurrency or 1) > 1
        self.waits = self._is_async or model is not None or threaded
        self._turns = asyncio.Semaphore(concurrency or (DEFAULT_CONCURRENCY if model else 1))
        self._pace: contextlib.AbstractAsyncContextManager[None] = contextlib.nullcontext()

    def expect_all_rows(self, concurrency: int) -> None:
        """Get ready for all rows at once, as under `batch=True`. Only a judge needs them so."""
        if self.model:
            self._turns = asyncio.Semaphore(_MOST_WAITING_THREADS)
        elif self._is_async:
            self._pace = asyncio.Semaphore(concurrency)

    def call(self, row: Row, scope: Scope | None) -> Any:
        """Call it on this thread, if it does not wait."""
        if self._expression:
            answers = {n: strip(row[n]) for n, strip in _WITHOUT_THOUGHTS.items() if n in row}
            try:
                return self._expression.on_row(self._table, {**row, **answers})
            except duckdb.Error as error:
                return Failure(first_line(error))
        arguments = self._arguments(row)
        if skipped := self._lacking(arguments):
            return skipped
        try:
            value = _settled(self._function(**arguments), self.evaluator.name)
        except _FAILURES as error:
            return _failure(error, scope)
        if scope and scope.stopped:
            raise scope.stopped
        return value

    async def acall(self, row: Row, scope: Scope | None) -> Any:
        """Call it without holding up the event loop, and so others' durations."""
        if self._expression:
            return self.call(row, scope)
        arguments = self._arguments(row)
        if skipped := self._lacking(arguments):
            return skipped
        if self.model and scope:
            arguments["judge"] = Judge(self.model, scope, self._dialect, not self._is_async)
        try:
            async with self._pace:
                value = _settled(await self._await(arguments), self.evaluator.name)
        except _FAILURES as error:
            return _failure(error, scope)
        if scope and scope.stopped:
            raise scope.stopped
        return value

    def call_batch(
        self,
        batch: pa.RecordBatch,
        caller: LocalCaller,
        keep: Callable[[pa.Array, list[Any]], None],
    ) -> None:
        """Like `call`, for stored rows. `keep` gets ids and their values, even if interrupted."""
        ids = batch["id"]
        if self._expression:
            found, errors = self._expression.on_batch(self._without_thoughts(batch))
            values = found.to_pylist()
            for index, error in errors.items():
                values[index] = Failure(error)
            keep(ids, values)
            return
        columns = self._argument_columns(batch)
        function = self._by_position(checks_needs=self._may_lack(columns))
        pending = zip(*columns.values(), strict=True) if columns else repeat((), len(ids))
        row_ids = iter(() if self._is_built_in else ids.to_pylist())
        done = 0
        while done < len(ids):
            values = []
            try:
                if self._is_built_in:
                    self._call_built_in(function, pending, values)
                else:
                    self._call_for_a_while(
                        function, zip(row_ids, pending, strict=False), caller, values
                    )
            finally:
                keep(ids.slice(done, len(values)), values)
            done += len(values)

    def names_read(self) -> list[str]:
        """Its inputs, less the columns that `**` brings it if it never looks at those."""
        asked = self.evaluator.inputs()
        code = getattr(inspect.unwrap(self._function), "__code__", None)
        if "**" in asked and code is not None:
            rest = inspect.getargs(code).varkw
            used = (step.argval for step in instructions_of(code))
            if not any(rest == name or (isinstance(name, tuple) and rest in name) for name in used):
                return [name for name in self.inputs if name in asked]
        return list(self.inputs)

    def rows_of(self, batch: pa.RecordBatch) -> list[dict[str, Any]]:
        """Stored rows for `acall`, with only the columns that it and its scope read."""
        wanted = {"id", "scenario", "iteration", *self.columns, *self.traced}
        columns = decode_batch(batch, [name for name in batch.column_names if name in wanted])
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def arguments_by_id(self, batch: pa.RecordBatch) -> dict[str, Row]:
        """What it would be given for each stored row that has what it needs."""
        given = {row["id"]: self._arguments(row) for row in self.rows_of(batch)}
        return {row_id: each for row_id, each in given.items() if not self._lacking(each)}

    async def estimate(self, row: Row, scope: Scope) -> CallEstimate:
        """The calls that its judge would make for a row."""
        if self.model is None or self._lacking(arguments := self._arguments(row)):
            return CallEstimate()
        judge = DryJudge(self.model, scope, self._dialect, not self._is_async)
        scope.dry = True
        try:
            with scope:
                await self._await(arguments | {"judge": judge})
        except _FAILURES as error:
            # A user's function may not make sense of a stand-in reply. Our own refusals stand.
            if isinstance(error, InputError):
                raise
        if scope.stopped:
            raise InputError(
                f"A dry run cannot estimate {self.evaluator.name!r}, which calls a client of its "
                "own. Make that call through `judge`, or leave this evaluator out of the dry run."
            )
        return judge.estimate

    def _arguments(self, row: Row) -> dict[str, Any]:
        """For each input: a column, else a key of the metadata, else the default."""
        metadata = row.get("metadata") or {}
        return {
            name: self._argument(name, self._chosen(name, row, metadata)) for name in self.inputs
        }

    def _chosen(self, name: str, row: Row, metadata: Row) -> Any:
        is_own = name not in row or (name in self._own_first and name in metadata)
        return metadata.get(name) if is_own else row[name]

    def _argument(self, name: str, value: Any) -> Any:
        if type(value) is not str:
            # A built-in gets what will be stored, so that scoring it again gives the same.
            value = plain(value) if self._extends_built_in else copied(value)
            if is_missing(value):
                return _absent(name, self.inputs[name])
        return _WITHOUT_THOUGHTS[name](value) if name in _WITHOUT_THOUGHTS else value

    def _argument_columns(self, batch: pa.RecordBatch) -> dict[str, list[Any]]:
        """`_arguments` for many rows, as a list for each input."""
        stored = decode_batch(
            batch, [n for n in (*self.columns, *self.traced) if n in batch.schema.names]
        )
        columns = {}
        for name in self.inputs:
            values = stored.get(name) or [None] * len(batch)
            if is_own := name not in stored or name in self._own_first:
                pairs = zip(stored["metadata"], values, strict=True)
                values = [own.get(name, value) if own else value for own, value in pairs]
            kinds = set(map(type, values))
            if kinds == {str}:
                values = each_without_thoughts(values) if name in _WITHOUT_THOUGHTS else values
            elif kinds != {int} and (kinds != {float} or is_own):
                values = list(map(self._argument, repeat(name), values))
            columns[name] = values
        return columns

    def _without_thoughts(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """A batch in which the columns that an expression reads hold no thoughts."""
        names = [name for name in self.columns if name in _WITHOUT_THOUGHTS]
        for name, values in decode_columns(batch, names).items():
            answers = list(map(_WITHOUT_THOUGHTS[name], values))
            if answers != values:
                texts = pa.array(map(to_text, answers), pa.string())
                batch = batch.set_column(batch.column_names.index(name), name, texts)
        return batch

    def _lacking(self, arguments: Row) -> Skipped | None:
        for group in self.needs:
            if all(arguments.get(name) is None for name in group):
                return Skipped(f"The row has no {' or '.join(group)}.")
        return None

    def _may_lack(self, columns: Mapping[str, list[Any]]) -> bool:
        return any(None in columns.get(name, [None]) for group in self.needs for name in group)

    def _by_position(self, checks_needs: bool) -> Callable[..., Any]:
        """The function, taking its inputs in order, which is much quicker than by name."""
        names = list(self.inputs)
        declared = inspect.signature(self._function, follow_wrapped=False).parameters.values()
        in_order = [each.name for each in declared if each.kind is each.POSITIONAL_OR_KEYWORD]
        if in_order[: len(names)] == names and not checks_needs:
            return self._function

        def by_name(*values: Any) -> Any:
            arguments = dict(zip(names, values, strict=True))
            return (checks_needs and self._lacking(arguments)) or self._function(**arguments)

        return by_name

    def _call_built_in(
        self, function: Callable[..., Any], rows: Iterator[tuple[Any, ...]], values: list[Any]
    ) -> None:
        """Like `_call_for_a_while`, for one that makes no call to be logged under its row."""
        due, size = time.monotonic() + HAND_OVER_SECONDS, 1
        while True:
            before = len(values)
            try:
                values.extend(starmap(function, islice(rows, size)))  # It keeps those it has got.
            except _FAILURES as error:
                values.append(_failure(error, None))
            if len(values) == before or time.monotonic() > due:
                return
            size = min(2 * size, 128)

    def _call_for_a_while(
        self,
        function: Callable[..., Any],
        rows: Iterator[tuple[str | None, tuple[Any, ...]]],
        caller: LocalCaller,
        values: list[Any],
    ) -> None:
        """Add to `values` until it is time to hand them on."""
        clock, name = time.monotonic, self.evaluator.name
        due = clock() + HAND_OVER_SECONDS
        while True:
            # A scope costs more than a quick function does, so one serves until a call is made.
            with caller.scope(table="evaluator_logs") as scope:
                for scope.result_id, arguments in rows:
                    try:
                        value = function(*arguments)
                        if value is not True and value is not False:
                            value = _settled(value, name)
                    except _FAILURES as error:
                        value = _failure(error, scope)
                    if scope.stopped:
                        raise scope.stopped
                    values.append(value)
                    if clock() > due:
                        return
                    if scope.calls:
                        break
                else:
                    return

    async def _await(self, arguments: Row) -> Any:
        call = functools.partial(self._function, **arguments)
        if self._is_async or (self._is_built_in and not self.evaluator.blocks):
            value = call()
        else:
            async with self._turns:
                value = await (in_thread(call) if self.waits else in_main_thread(call, None))
        return await value if type(value) is CoroutineType else value


def error_text(error: BaseException) -> str:
    """What the `error` column says of an evaluator's failure."""
    text = str(error) if isinstance(error, BadValueError) else failure_text(error)
    return clean_text(text)[:2000]


def _settled(value: Any, name: str) -> Any:
    """A return value that can be graded later: a generator is run, and a dict is copied.

    Raises:
        BadValueError: If it holds several values without names.
    """
    if type(value) is float:
        return value
    if type(value) is CoroutineType:  # From a lambda around an async function.
        value = run_sync(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple | Iterator):
        split(value := list(value), name)
    return value


def _failure(error: BaseException, scope: Scope | None) -> Failure:
    if scope and (stop := scope.stop_cause(error)):
        raise stop
    return Failure(error_text(error))


def _is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def _absent(name: str, default: Any) -> Any:
    if default is not REQUIRED:
        return default
    return {} if name == "metadata" else [] if name == "tags" else None
