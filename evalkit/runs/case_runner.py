"""Running one case once, and scoring it. Nothing here schedules cases or stores results."""

import asyncio
import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from evalkit.core.case import Case
from evalkit.core.errors import InputError
from evalkit.core.message import ChatMessage
from evalkit.core.output import Output
from evalkit.core.stamps import new_result_id, now
from evalkit.models.caller import LocalCaller, Scope
from evalkit.models.hooks import load_http_libraries, watching
from evalkit.models.model import Model
from evalkit.runs.clients import ScenarioClient
from evalkit.runs.conversation import Conversation, SimulatedUser
from evalkit.runs.failures import raised_at
from evalkit.runs.results import (
    Outcome,
    Row,
    answer_columns,
    case_columns,
    reply_as_output,
    result_error,
    usage_columns,
    with_transcript,
)
from evalkit.runs.scoring.scorer import Scorer
from evalkit.runs.targets import Stopwatch, Target, case_values
from evalkit.runs.threads import Overdue
from evalkit.runs.variants import Variant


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
        self.scorer.check_cases(cases, retrieves=any(variant.target for variant in variants))
        models = [*self.scorer.models, *(v.model for v in variants if v.target is None)]
        if self.user is not None:
            models.append(self.user.model)
            for case in cases:
                self.user.for_case(case)
        if any(variant.target for variant in variants):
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
        scope, users, judges = new_scope(), new_scope("evaluator_logs"), new_scope("evaluator_logs")
        scope.label, scope.prices = variant.name, variant.prices
        attempt = _Attempt(variant, case, iteration, scope, self._timeout, alone=turn is not None)
        async with turn or contextlib.nullcontext():
            answer, failure = await self._answer(attempt, users)
        result = {
            **self.known_columns(variant, case, iteration),
            **answer_columns(answer, case.metadata),
            **usage_columns(scope, attempt.duration_ms),
            "created_at": started,
            "error": result_error(answer, failure, scope),
        }
        values = await self.scorer.acall(result, judges)
        place = None if failure is None else raised_at(failure)
        dollars = sum(calls.cost or 0.0 for calls in (scope, users, judges))
        return Outcome(result, [], place, dollars), values

    def known_columns(self, variant: Variant, case: Case, iteration: int) -> Row:
        """The columns of a result that do not depend on the answer."""
        tags = self._labels.get("tags", ())
        return {
            **self._labels,
            **variant.columns,
            **case_columns(case, tags),
            "iteration": iteration,
        }

    async def _answer(
        self, attempt: "_Attempt", users: Scope
    ) -> tuple[Output, BaseException | None]:
        answer = Output(None)
        failure: BaseException | None = None
        conversation = Conversation()
        try:
            if self.user is None:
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
            return conversation.output(attempt.scope.transcript.tool_calls), failure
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
