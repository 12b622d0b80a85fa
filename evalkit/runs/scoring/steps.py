"""Calling one evaluator on one row."""

import asyncio
import functools
import inspect
from collections.abc import Callable, Mapping
from types import CoroutineType
from typing import Any

from evalkit.core.errors import InputError
from evalkit.core.loop import run_sync
from evalkit.core.values import is_missing, plain
from evalkit.evaluators.judge import Dialect, DryJudge, Judge
from evalkit.evaluators.protocol import REQUIRED, Evaluator, is_built_in
from evalkit.models.budget import Estimate
from evalkit.models.caller import DEFAULT_CONCURRENCY, Scope
from evalkit.models.model import Model
from evalkit.runs.scoring.records import Record, Recorder, error_text
from evalkit.runs.targets import copied
from evalkit.runs.threads import in_main_thread, in_thread

Row = Mapping[str, Any]

CALL_FAILED = "Not scored, because the call failed."
# An evaluator that runs a model's code may meet exit().
_FAILURES = (Exception, SystemExit)


class Step:
    """An evaluator, bound to the columns that it reads and to its judge.

    Attributes:
        inputs: The names that it reads from a row, with their defaults.
        needs: What a row must have to get a value: one input of each group.
        waits: Whether it spends its time waiting, and so runs on many rows at once.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        recorder: Recorder,
        inputs: Row,
        model: Model | None,
        dialect: Dialect,
        concurrency: int | None,
    ) -> None:
        self.evaluator = evaluator
        self.recorder = recorder
        self.inputs = dict(inputs)
        self.model = model
        self._function = evaluator.function
        self.needs = evaluator.needs()
        self._dialect = dialect
        self._is_async = _is_async(self._function)
        self._is_built_in = is_built_in(evaluator)
        # A plain function may not be safe in threads, so it sees one row at a time unless told.
        threaded = not self._is_built_in and (concurrency or 1) > 1
        self.waits = self._is_async or model is not None or threaded
        limit = concurrency or (DEFAULT_CONCURRENCY if model else 1)
        self._turns = asyncio.Semaphore(limit)

    def score(self, row: Row, scope: Scope | None) -> list[Record]:
        """Score a row on this thread, for a step that does not wait."""
        arguments = self._arguments(row)
        if self.needs and (lacking := self._lacking(arguments)):
            return self.recorder.skipped(lacking)
        try:
            value = self._function(**arguments)
            if type(value) is CoroutineType:  # From a lambda around an async function.
                value = run_sync(value)
        except _FAILURES as error:
            return self._failed(row, scope, error)
        if scope and scope.stopped:
            raise scope.stopped
        return self.recorder.returned(row["id"], value)

    async def ascore(self, row: Row, scope: Scope | None) -> list[Record]:
        """Score a row without holding up the event loop, and so others' durations."""
        arguments = self._arguments(row)
        if lacking := self._lacking(arguments):
            return self.recorder.skipped(lacking)
        if self.model and scope:
            arguments["judge"] = Judge(self.model, scope, self._dialect, not self._is_async)
        try:
            value = await self._call(arguments)
        except _FAILURES as error:
            return self._failed(row, scope, error)
        if scope and scope.stopped:
            raise scope.stopped
        return self.recorder.returned(row["id"], value)

    async def estimate(self, row: Row, scope: Scope) -> Estimate:
        """The calls that its judge would make for a row."""
        arguments = self._arguments(row)
        if self.model is None or self._lacking(arguments):
            return Estimate()
        judge = DryJudge(self.model, scope, self._dialect, not self._is_async)
        scope.dry = True
        try:
            with scope:
                await self._call(arguments | {"judge": judge})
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
        arguments = {}
        for name, default in self.inputs.items():
            value = row[name] if name in row else (row.get("metadata") or {}).get(name)
            if type(value) is not str:
                # A built-in gets what will be stored, so that scoring it again gives the same.
                value = plain(value) if self._is_built_in else copied(value)
                value = _absent(name, default) if is_missing(value) else value
            arguments[name] = value
        return arguments

    def _lacking(self, arguments: Row) -> str | None:
        for group in self.needs:
            if all(arguments.get(name) is None for name in group):
                return f"The row has no {' or '.join(group)}."
        return None

    async def _call(self, arguments: Row) -> Any:
        call = functools.partial(self._function, **arguments)
        if self._is_async or self._is_built_in:
            value = call()
        else:
            async with self._turns:
                value = await (in_thread(call) if self.waits else in_main_thread(call, None))
        return await value if type(value) is CoroutineType else value

    def _failed(self, row: Row, scope: Scope | None, error: BaseException) -> list[Record]:
        if scope and (stop := scope.stop_cause(error)):
            raise stop
        return self.recorder.failed(row["id"], error_text(error))


def _is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def _absent(name: str, default: Any) -> Any:
    if default is not REQUIRED:
        return default
    return {} if name == "metadata" else [] if name == "tags" else None
