"""A user's function, called with what it asks for by parameter name."""

import functools
import inspect
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any

from evalkit.core.case import Case
from evalkit.core.concurrency import in_main_thread, in_task, in_thread
from evalkit.core.errors import CallError, InputError, suggest
from evalkit.core.message import read_messages, to_chat
from evalkit.core.output import USAGE_FIELDS, Output
from evalkit.core.values import plain, to_json
from evalkit.models.providers import read_reply_object

CASE_FIELDS = ("input", "scenario", "context", "goal", "tags", "metadata")
ANSWER_KEYS = ("expected", "expected_tool_calls")
# The attribute that holds the answer, in what a framework's agent returns.
_FINAL_ANSWERS = {
    ("pydantic_ai.run", "AgentRunResult"): "output",
    ("agents.result", "RunResult"): "final_output",
    ("agents.result", "RunResultStreaming"): "final_output",
}


class Stopwatch:
    """Adds up the time spent inside its `with` blocks."""

    def __init__(self) -> None:
        self._earlier = 0.0
        self._since: float | None = None

    def __enter__(self) -> None:
        self._since = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self._earlier, self._since = self.seconds, None

    @property
    def seconds(self) -> float:
        """The time so far."""
        since = self._since
        return self._earlier + (0.0 if since is None else time.perf_counter() - since)

    def left_of(self, limit: float | None) -> float | None:
        """What is left of a limit. It is never zero, which to an alarm would mean no limit."""
        return None if limit is None else max(limit - self.seconds, 1e-3)


class Target:
    """The function under test.

    Attributes:
        name: The function's own name.
        is_async: Whether it runs on the event loop and not on a thread.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise InputError(
                f"target= takes a function, not {function!r:.80}. To call a model, pass models=."
            )
        self._function = function
        inner: Any = function
        while isinstance(inner, functools.partial):
            inner = inner.func
        self.name: str = getattr(inner, "__name__", type(inner).__name__)
        self.is_async = any(
            inspect.iscoroutinefunction(form) or inspect.isasyncgenfunction(form)
            for form in (inner, type(inner).__call__)
        )
        parameters = inspect.signature(function).parameters.values()
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._parameters = {
            p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
        }
        # What a partial has bound is the user's choice, and is not ours to overwrite.
        self._bound = set(function.keywords) if isinstance(function, functools.partial) else set()

    def asks_for(self, name: str) -> bool:
        """Whether the function would be given a value of this name."""
        return name not in self._bound and (self._takes_all or name in self._parameters)

    def needs(self, name: str) -> bool:
        """Whether the function has a parameter of this name with no default."""
        parameter = self._parameters.get(name)
        return parameter is not None and parameter.default is parameter.empty

    def check(self, cases: Sequence[Case], offered: Sequence[str]) -> None:
        """Refuse a parameter that neither the cases nor the names in `offered` can fill."""
        keys = dict.fromkeys(key for case in cases for key in case.metadata)
        known = [name for name in (*CASE_FIELDS, *offered, *keys) if name not in ANSWER_KEYS]
        for name in filter(self.needs, self._parameters):
            if name in known:
                continue
            if name in ANSWER_KEYS:
                mend = "a target never sees the answer. Use it in an evaluator."
            elif name in ("model", "prompt"):
                mend = f"the run has none. Pass {name}s=[...]."
            else:
                mend = (
                    "no case has such a field. Parameters are filled by name, and a case's "
                    f"question is `input`. {suggest(name, known)}"
                )
            raise InputError(f"The target {self.name} asks for `{name}`, but {mend}")

    async def call(
        self, values: Mapping[str, Any], stopwatch: Stopwatch, timeout: float | None, alone: bool
    ) -> Output:
        """Call the function with those of the values that it asks for.

        Args:
            values: What is on offer, by name.
            stopwatch: Runs while the function does, but not while it waits for a thread.
            timeout: The most seconds that the stopwatch may show.
            alone: Whether no other call is under way, so that it can have the main thread.

        Raises:
            Overdue: If it took longer.
        """
        bound = self._bind(values)

        def blocking() -> Any:
            with stopwatch:
                return _drained(bound())

        if self.is_async:
            returned = bound()
        else:
            on_thread = in_main_thread if alone else in_thread
            returned = await on_thread(blocking, stopwatch.left_of(timeout))
        if isinstance(returned, Awaitable | AsyncIterator):
            returned = await in_task(_awaited(returned, stopwatch), stopwatch.left_of(timeout))
        return as_output(returned)

    def _bind(self, values: Mapping[str, Any]) -> Callable[[], Any]:
        arguments = {name: None for name in self._parameters if self.needs(name)}
        for name, value in values.items():
            if value is not None and self.asks_for(name) and name not in ANSWER_KEYS:
                arguments[name] = copied(value)
        positional = [
            arguments.pop(name, parameter.default)
            for name, parameter in self._parameters.items()
            if parameter.kind is parameter.POSITIONAL_ONLY
        ]
        return functools.partial(self._function, *positional, **arguments)


def case_values(case: Case) -> dict[str, Any]:
    """All that a target may see of a case."""
    fields = {name: getattr(case, name) for name in CASE_FIELDS}
    return {**case.metadata, **fields, "tags": list(case.tags)}


def as_output(returned: Any) -> Output:
    """What a target returned, as it is now, and known to be storable."""
    if answer := _FINAL_ANSWERS.get((type(returned).__module__, type(returned).__name__)):
        returned = getattr(returned, answer)
    if isinstance(returned, str):
        return Output(returned)
    given = returned if isinstance(returned, Output) else _read_reply(returned)
    given = given or _read_agent_state(returned) or Output(returned)
    if not isinstance(given.metadata, Mapping | None):
        raise InputError(f"An output's metadata must be a dict, not {given.metadata!r:.80}.")
    for name in USAGE_FIELDS:
        amount = plain(getattr(given, name))
        if amount is not None and not (type(amount) in (int, float) and amount >= 0):
            raise InputError(f"An output's {name} must be a number from 0, not {amount!r:.80}.")
        if amount and name != "cost" and amount % 1:
            raise InputError(f"An output's {name} must be a whole number, not {amount!r}.")
    parts = {
        name: _drained(part) if name == "output" else list(part)
        for name, part in vars(given).items()
        if isinstance(part, Iterator)
    }
    parts = vars(given) | parts
    to_json(parts)
    return Output(**copied(parts))


def _read_reply(returned: Any) -> Output | None:
    """The answer in an SDK's reply, in its message, or in its stream's chunks."""
    if (reply := read_reply_object(returned)) is None:
        return None
    if error := reply.error or reply.cut_off_error:
        raise CallError(error)
    return Output(reply.text or reply.refusal or "", tool_calls=reply.tools_used)


def _read_agent_state(returned: Any) -> Output | None:
    """The answer in what a LangGraph agent returns. A state with other fields is the user's own."""
    if not (isinstance(returned, dict) and returned.keys() <= {"messages", "structured_response"}):
        return None
    turns = returned.get("messages")
    if not (isinstance(turns, list) and turns and (last := _read_reply(turns[-1]))):
        return None
    answer = returned.get("structured_response", last.output)
    return Output(answer, messages=to_chat(read_messages(plain(turns))))


def copied(value: Any) -> Any:
    """A value with lists and dicts of its own, so that a target's edits reach no other result."""
    if type(value) is dict:
        return {key: copied(item) for key, item in value.items()}
    if type(value) is list:
        return [copied(item) for item in value]
    return value


def _drained(returned: Any) -> Any:
    """A streamed answer in one piece. Until it is read, the target has not done its work."""
    if not isinstance(returned, Iterator):
        return returned
    pieces = [piece for piece in returned if piece is not None]
    return "".join(pieces) if all(isinstance(piece, str) for piece in pieces) else pieces


async def _awaited(returned: Any, stopwatch: Stopwatch) -> Any:
    with stopwatch:
        if isinstance(returned, Awaitable):
            returned = await returned
        if isinstance(returned, AsyncIterator):
            returned = iter([piece async for piece in returned])
        return _drained(returned)
