"""Calling one evaluator on one row."""

import asyncio
import functools
import inspect
import time
from collections.abc import Callable, Mapping
from typing import Any

from evalkit.core.values import is_missing
from evalkit.evaluators.judge import Dialect, Judge
from evalkit.evaluators.protocol import REQUIRED, Evaluator
from evalkit.models.model import Model
from evalkit.models.scope import Scope
from evalkit.runs.scoring_records import Record, Recorder, error_text

CALL_FAILED = "Not scored, because the call failed."
# A function that takes longer leaves the event loop, where it would add to others' durations.
_QUICK_SECONDS = 0.001


class Step:
    """An evaluator, bound to the columns that it reads and to its judge.

    Attributes:
        inputs: The names that it reads from a row, with their defaults.
        waits: Whether it spends its time waiting, and so should run on many rows at once.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        recorder: Recorder,
        inputs: Mapping[str, Any],
        model: Model | None,
        dialect: Dialect,
        concurrency: int | None,
    ) -> None:
        self.evaluator = evaluator
        self.recorder = recorder
        self.inputs = dict(inputs)
        self.model = model
        self.function = evaluator.function
        self.is_async = _is_async(self.function)
        self.waits = self.is_async or model is not None
        self._needs = evaluator.needs()
        self._dialect = dialect
        self._is_quick = False
        # A plain function may not be safe in threads, so it sees one row at a time unless told.
        self._threads = asyncio.Semaphore(concurrency or (1000 if model else 1))

    def arguments(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """Its arguments from a row: a column, else a key of the metadata, else the default."""
        arguments = {}
        for name, default in self.inputs.items():
            value = row[name] if name in row else (row.get("metadata") or {}).get(name)
            if type(value) is not str:
                value = _absent(name, default) if is_missing(value) else _copied(value)
            arguments[name] = value
        return arguments

    def lacking(self, arguments: Mapping[str, Any]) -> list[Record] | None:
        """Missing values, if the row lacks something that the evaluator needs."""
        for group in self._needs:
            if all(arguments.get(name) is None for name in group):
                return self.recorder.skipped(f"The row has no {' or '.join(group)}.")
        return None

    def score(self, row: Mapping[str, Any], scope: Scope | None) -> list[Record]:
        """Score a row on this thread. Only for a step that does not wait."""
        arguments = self.arguments(row)
        if self._needs and (records := self.lacking(arguments)) is not None:
            return records
        try:
            value = self.function(**arguments)
        except Exception as error:
            return self._failure(row, scope, error)
        if scope and scope.stopped:
            raise scope.stopped
        return self.recorder.returned(row["id"], value)

    async def ascore(self, row: Mapping[str, Any], scope: Scope | None) -> list[Record]:
        """Score a row without holding up the event loop."""
        arguments = self.arguments(row)
        if (records := self.lacking(arguments)) is not None:
            return records
        if self.model and scope:
            arguments["judge"] = self.judge(scope)
        try:
            value = await self.call(arguments)
        except Exception as error:
            return self._failure(row, scope, error)
        if scope and scope.stopped:
            raise scope.stopped
        return self.recorder.returned(row["id"], value)

    def judge(self, scope: Scope, cls: type[Judge] = Judge) -> Any:
        """What it gets as `judge` for one row."""
        assert self.model is not None
        return cls(self.model, scope, self._dialect, blocking=not self.is_async)

    async def call(self, arguments: Mapping[str, Any]) -> Any:
        """What the evaluator returns, wherever it has to run."""
        if self.is_async:
            return await self.function(**arguments)
        call = functools.partial(self._timed, arguments)
        if self._is_quick and not self.model:
            value = call()
        else:
            async with self._threads:
                value = await asyncio.to_thread(call)
        # Such as a lambda around an async function.
        return await value if inspect.isawaitable(value) else value

    def _timed(self, arguments: Mapping[str, Any]) -> Any:
        started = time.perf_counter()
        try:
            return self.function(**arguments)
        finally:
            self._is_quick = time.perf_counter() - started < _QUICK_SECONDS

    def _failure(
        self, row: Mapping[str, Any], scope: Scope | None, error: Exception
    ) -> list[Record]:
        if scope and (stop := scope.stop_cause(error)):
            raise stop
        return self.recorder.failed(row["id"], error_text(error))


def call_failed(row: Mapping[str, Any]) -> bool:
    """Whether the row's own call failed, so that there is nothing to score."""
    return row.get("error") is not None or row.get("success") is False


def _is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def _absent(name: str, default: Any) -> Any:
    if default is not REQUIRED:
        return default
    return {} if name == "metadata" else [] if name == "tags" else None


def _copied(value: Any) -> Any:
    """A copy of lists and dicts, so that no evaluator changes what is stored or others see."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return [_copied(item) for item in value] if type(value) is list else value
