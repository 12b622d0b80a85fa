"""One case, run once by one variant: its answer, its row of `results` and its scores.

Nothing here schedules cases or stores results.
"""

import asyncio
import contextlib
import functools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from evalkit.core.case import Case
from evalkit.core.concurrency import Overdue
from evalkit.core.credentials import without_credentials
from evalkit.core.errors import InputError
from evalkit.core.failures import failure_text, raised_at
from evalkit.core.files import paths_as_files
from evalkit.core.message import ChatMessage, new_tool_calls
from evalkit.core.output import Output
from evalkit.core.stamps import new_result_id, now
from evalkit.core.thoughts import without_thoughts
from evalkit.core.values import Row, plain
from evalkit.models.caller import DEFAULT_CONCURRENCY, LocalCaller, Scope
from evalkit.models.capture import CLOSED_EARLY
from evalkit.models.context import Logging, captures
from evalkit.models.hooks import load_http_libraries, logging_client, logging_of, watching
from evalkit.models.model import Model
from evalkit.models.providers.provider import Exchange
from evalkit.models.steps import retrieved_by, tools_called_by
from evalkit.runs.conversation import Conversation, SimulatedUser
from evalkit.runs.scoring.scorer import Scorer
from evalkit.runs.targets import Stopwatch, Target, case_values
from evalkit.runs.variants import Variant
from evalkit.store.schema import STEPS

# The row that records one case, run once by one variant


@dataclass(frozen=True)
class Outcome:
    """A row of `results` and its rows of `metrics`, as Python values.

    Attributes:
        raised_at: If the result is an error, the line of the user's code that it came from.
        dollars: The known cost of all its calls, a judge's too, as it would be without the cache.
    """

    result: Row
    metrics: list[Row]
    raised_at: str | None = None
    dollars: float = 0.0

    @functools.cached_property
    def by_metric(self) -> dict[str, Row]:
        """The rows of `metrics` by name."""
        return {row["metric"]: row for row in self.metrics}


def case_columns(case: Case, tags: Sequence[str]) -> Row:
    """The columns that come from the case. `tags` are the execution's."""
    return {
        "scenario": case.scenario,
        "case_version": case.version,
        "tags": list(dict.fromkeys((*tags, *case.tags))),
        "input": case.input,
        "expected": case.expected,
        "context": case.context,
        "expected_tool_calls": case.expected_tool_calls,
        "goal": case.goal,
    }


def answer_columns(answer: Output, case_metadata: Mapping[str, Any]) -> Row:
    """The columns that come from the answer."""
    return {
        "output": answer.output,
        "retrieved": answer.retrieved,
        "tool_calls": answer.tool_calls,
        "messages": answer.messages,
        "metadata": {**case_metadata, **(_public(answer.metadata) if answer.metadata else {})},
    }


def with_transcript(answer: Output, scope: Scope) -> Output:
    """An answer with what its calls and steps show, wherever it does not say itself."""
    if not (scope.calls or scope.steps):
        return answer
    steps, tool_calls = steps_of(scope), answer.tool_calls
    if tool_calls is None and not new_tool_calls(answer.messages):
        # An application may run tools that no model asked for in the API's own way.
        asked = scope.transcript.tool_calls
        tool_calls = asked or tools_called_by(steps) or asked
    return replace(
        answer,
        tool_calls=tool_calls,
        messages=scope.transcript.messages if answer.messages is None else answer.messages,
        retrieved=retrieved_by(steps) if answer.retrieved is None else answer.retrieved,
    )


def steps_of(scope: Scope) -> list[Row]:
    """A result's steps in order of start, as they will be stored."""
    ordered = sorted(scope.steps, key=lambda step: step["created_at"])
    return [{name: step.get(name) for name in STEPS.shown} for step in ordered]


def usage_columns(answer: Output, scope: Scope, duration_ms: float | None) -> Row:
    """What the answer took, with the cache's replies at their original cost."""
    return {
        "id": scope.result_id,
        "duration_ms": duration_ms,
        "tokens_in": scope.tokens_in if answer.tokens_in is None else answer.tokens_in,
        "tokens_out": scope.tokens_out if answer.tokens_out is None else answer.tokens_out,
        "cost": scope.cost if answer.cost is None else float(answer.cost),
        "cost_source": scope.cost_source if answer.cost is None else "reported",
        "cached": 0 < scope.hits == scope.calls,
        "finish_reason": scope.last.finish_reason if scope.last else None,
    }


def result_error(answer: Output, failure: BaseException | None, scope: Scope) -> str | None:
    """A result's error: what was raised, or why its last call left it without a whole answer."""
    raised = None if failure is None else failure_text(failure, scope.credentials)
    if (last := scope.last) is None:
        return raised
    cause = last.cut_off_error
    if last.error and last.status == 200 and last.error != CLOSED_EARLY:
        # The SDK raises nothing for these, so the application may have taken half for the whole.
        cause = last.error
        if last.streamed or last.output:
            return raised or cause
    if cause and raised:
        return raised if cause in raised else f"{cause} Then: {raised}"
    return cause if cause and _is_blank(answer.output) else raised


def _is_blank(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_blank, value.values() if isinstance(value, dict) else value))
    return value is None or (isinstance(value, str) and not without_thoughts(value).strip())


def _public(metadata: Mapping[str, Any]) -> Mapping[str, Any]:
    """Metadata without credentials. If it has none, evaluators get its values as they were."""
    public: dict[str, Any] = without_credentials(stored := plain(metadata))
    return metadata if public == stored else public


def reply_as_output(messages: list[ChatMessage], reply: Exchange) -> Output:
    """A model's reply as an answer. One with no text is an empty answer, not a missing one."""
    text = reply.text or reply.refusal or ""
    return Output(text, tool_calls=reply.tools_used, messages=[*messages, reply.message])


# The client that stays with one result, on whichever thread it is used

# The environment variables that a client reads as it is made.
_SETTING = re.compile(r"^OPENAI_|^SSL_|_proxy$", re.IGNORECASE)


class ScenarioClient:
    """An `OpenAI()` whose calls are cached and linked to one result, from any thread.

    Call it to get the same for a client of your own: `scenario.client(OpenAI(base_url=...))`.
    """

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    def __call__(self, client: Any = None) -> Any:
        """A copy of a client that belongs to this result. One that logs keeps its settings.

        >>> claude = scenario.client(anthropic.Anthropic())
        """
        scope = self._scope
        scope.call_started(0.0)
        try:
            client = _default_client() if client is None else client
            how = logging_of(client) or next(reversed(captures), None) or Logging(scope.sink)
            return logging_client(client, replace(how, scope=scope))
        finally:  # Loading the SDK and the prices is our time, not the answer's.
            scope.extra_ms -= scope.call_ended()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._default, name)

    @functools.cached_property
    def _default(self) -> Any:
        return self()


def _default_client() -> Any:
    """One `OpenAI()` for all results: a new one would add its setup to each result's duration."""
    variables = tuple((name, os.environ[name]) for name in os.environ if _SETTING.search(name))
    if _client_for(os.getpid(), variables).is_closed():
        _client_for.cache_clear()
    return _client_for(os.getpid(), variables)


@functools.lru_cache(maxsize=1)
def _client_for(pid: int, variables: object) -> Any:
    import openai

    client = openai.OpenAI()
    client.chat.completions  # noqa: B018  # The SDK imports these on first use, which is slow.
    return client


# Answering a case, and scoring the answer


class CaseRunner:
    """Turns a variant and a case into a scored result. Only its model calls are stored.

    Args:
        caller: The cache and the budget.
        scorer: The evaluators.
        user: Who plays the user, if the cases are conversations.
        judge: The simulated user's model, unless it has its own.
        timeout: The seconds that a target may take over one case.
        labels: The `execution`, `run` and `tags` of every result.
        stores_results: If not, each call names its case, so that a deletion can tell whose it is.
    """

    def __init__(
        self,
        caller: LocalCaller,
        scorer: Scorer,
        user: SimulatedUser | None = None,
        judge: Model | str | None = None,
        timeout: float | None = 600,
        labels: Row | None = None,
        stores_results: bool = True,
    ) -> None:
        if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < 1e8):
            raise InputError(f"timeout takes seconds, or None for no limit, not {timeout!r}.")
        if not isinstance(user, SimulatedUser | None):
            raise InputError(f"user= takes ek.SimulatedUser(...), not {user!r:.80}.")
        if user is not None and user.model is None:
            if judge is None:
                raise InputError(
                    "The simulated user needs a model. Pass judge= to the execution, or give it "
                    "its own: ek.SimulatedUser('gpt-5-mini')."
                )
            user = replace(user, model=judge)
        self.caller = caller
        self.scorer = scorer
        self.user = user
        self._timeout = timeout
        self._labels = labels or {}
        self._stores_results = stores_results

    def check(
        self, variants: Sequence[Variant], cases: Sequence[Case], dry_run: bool = False
    ) -> None:
        """Refuse, before any call, what could only fail. A dry run needs no key and no price."""
        has_target = any(variant.target for variant in variants)
        self.scorer.check_cases(cases, retrieves=has_target, has_steps=has_target)
        models = [*self.scorer.models, *(v.model for v in variants if v.target is None)]
        if self.user is not None:
            models.append(self.user.model)
            for case in cases:
                self.user.for_case(case)
        if has_target:
            load_http_libraries()
        if not dry_run:
            self.caller.check(model for model in models if model is not None)

    async def run(
        self, variant: Variant, case: Case, iteration: int, turn: asyncio.Lock | None = None
    ) -> Outcome:
        """Answer a case and score the answer. A failure of this case alone becomes its `error`.

        Args:
            variant: What answers.
            case: What it answers.
            iteration: Which repeat this is, from 1.
            turn: Held while answering, for a target that takes one case at a time.

        Raises:
            StopError: The budget is spent or the endpoint unusable, so there is no result.
        """
        return self.graded(*await self.run_ungraded(variant, case, iteration, turn))

    def graded(self, outcome: Outcome, values: Sequence[Any]) -> Outcome:
        """An outcome with the metrics of what the evaluators returned."""
        return replace(outcome, metrics=self.scorer.grade(outcome.result["id"], values))

    async def run_ungraded(
        self, variant: Variant, case: Case, iteration: int, turn: asyncio.Lock | None = None
    ) -> tuple[Outcome, list[Any]]:
        """The part of `run` that another process can do, with what each evaluator returned."""
        started = now()  # So that results are listed in the order of their cases.
        named = None if self._stores_results else {"scenario": case.scenario}
        new_scope = functools.partial(
            self.caller.scope,
            case.scenario,
            iteration,
            new_result_id(case.scenario),
            metadata=named,
        )
        # The calls of simulated users and judges are not the application's.
        scope, judges = new_scope(), new_scope("evaluator_logs")
        users = new_scope("evaluator_logs") if self.user else None
        scope.label, scope.prices = variant.name, variant.prices
        attempt = _Attempt(variant, case, iteration, scope, self._timeout, alone=turn is not None)
        async with turn or contextlib.nullcontext():
            answer, failure = await self._answer(attempt, users)
        result = {
            **self.known_columns(variant, case, iteration),
            **answer_columns(answer, case.metadata),
            **usage_columns(answer, scope, attempt.duration_ms),
            "created_at": started,
            "error": result_error(answer, failure, scope),
        }
        values = await self.scorer.acall({**result, "steps": steps_of(scope)}, judges)
        place = None if failure is None else raised_at(failure)
        dollars = (result["cost"] or 0.0) + (judges.cost or 0.0) + ((users and users.cost) or 0.0)
        return Outcome(result, [], place, dollars), values

    def known_columns(self, variant: Variant, case: Case, iteration: int) -> Row:
        """The columns of a result that do not depend on the answer."""
        tags = self._labels.get("tags", ())
        is_text = type(case.input) is str and case.context is None
        if not is_text and (variant.target is None or self.scorer.uses_models):
            # What a model is shown is kept.
            case = replace(
                case, input=paths_as_files(case.input), context=paths_as_files(case.context)
            )
        return {
            **self._labels,
            **variant.columns,
            **case_columns(case, tags),
            "iteration": iteration,
        }

    async def _answer(
        self, attempt: "_Attempt", users: Scope | None
    ) -> tuple[Output, BaseException | None]:
        answer = Output(None)
        failure: BaseException | None = None
        conversation = Conversation()
        try:
            if self.user is None or users is None:
                answer = await attempt.answer(attempt.case.input)
            else:
                await conversation.play(self.user, attempt.case, users, attempt.answer)
        except Overdue:
            failure = TimeoutError(
                f"No answer within {self._timeout:g} s. timeout= sets the limit."
            )
        except (Exception, SystemExit) as error:
            failure = error
        if stop := attempt.scope.stop_cause(failure):
            raise stop
        if self.user is not None:
            answer = conversation.output()
        is_targets = attempt.variant.target is not None
        return with_transcript(answer, attempt.scope) if is_targets else answer, failure


@dataclass
class _Attempt:
    """One variant at work on one case, over one turn or several."""

    variant: Variant
    case: Case
    iteration: int
    scope: Scope
    timeout: float | None
    alone: bool
    duration_ms: float | None = None
    _stopwatch: Stopwatch = field(default_factory=Stopwatch)

    async def answer(self, input: Any, history: list[ChatMessage] | None = None) -> Output:
        if self.variant.target is None:
            return await self._ask_model(self.variant.messages(self.case, history or input))
        return await self._call_target(self.variant.target, input, history)

    async def _ask_model(self, messages: list[ChatMessage]) -> Output:
        assert self.variant.model is not None
        reply = await self.scope.chat(self.variant.model, messages, **self.variant.params)
        if reply.duration_ms is not None:  # A reply from a batch has none.
            self.duration_ms = (self.duration_ms or 0.0) + reply.duration_ms
        return reply_as_output(messages, reply.exchange)

    async def _call_target(
        self, target: Target, input: Any, history: list[ChatMessage] | None
    ) -> Output:
        values = {"iteration": self.iteration, **case_values(self.case), "input": input}
        given = {"model": self.variant.model, "prompt": self.variant.prompt}
        values |= {name: value for name, value in given.items() if value is not None}
        if target.asks_for("messages") and (history or input is not None or self.variant.prompt):
            values["messages"] = self.variant.messages(self.case, history or input)
        if target.needs("client"):
            values.setdefault("client", ScenarioClient(self.scope))
        try:
            with watching(), self.scope:
                return await target.call(values, self._stopwatch, self.timeout, self.alone)
        finally:
            self.duration_ms = max(self._stopwatch.seconds * 1000 + self.scope.extra_ms, 0.0)


def pace(
    variant: Variant, concurrency: int | None, judged: bool
) -> tuple[int, asyncio.Lock | None]:
    """How many cases to have under way, and the lock for a target that takes one at a time.

    A plain function may not be safe in threads. Its judges still work side by side.
    """
    one_at_a_time = variant.target is not None and not variant.target.is_async
    if one_at_a_time and concurrency in (None, 1):
        return DEFAULT_CONCURRENCY if judged and concurrency is None else 1, asyncio.Lock()
    return concurrency or DEFAULT_CONCURRENCY, None
