"""What a run would take, worked out without calling anything."""

import asyncio

from evalkit.core.case import Case
from evalkit.core.message import ChatMessage, as_chat
from evalkit.core.output import Output
from evalkit.models.budget import CallEstimate
from evalkit.models.caller import Scope
from evalkit.runs.case import CaseRunner, answer_columns, reply_as_output
from evalkit.runs.conversation import SimulatedUser
from evalkit.runs.run import Plan
from evalkit.runs.variants import Variant

# Stand-ins of a usual length for what nobody has said yet.
_REPLY = "word " * 200
_USER_TURN, _USER_TURN_TOKENS = "word " * 40, 50

Stages = dict[str, CallEstimate]


async def estimate_run(plan: Plan, runner: CaseRunner) -> Stages:
    """The calls of each model, of the simulated user and of the judges. A target's are unknown."""
    stages: Stages = {}
    for case in plan.cases:
        for iteration in range(1, plan.repeats + 1):
            for variant in plan.variants:
                if plan.kept.get(variant, case, iteration):
                    continue
                for stage, estimate in (
                    await estimate_result(runner, variant, case, iteration)
                ).items():
                    stages[stage] = stages.get(stage, CallEstimate()) + estimate
        await asyncio.sleep(0)  # Lets an interrupt in.
    return stages


async def estimate_result(
    runner: CaseRunner, variant: Variant, case: Case, iteration: int
) -> Stages:
    """The calls behind one result, by who makes them."""
    scope = runner.caller.scope(case.scenario, iteration)
    if runner.user is None:
        stages, answer = _one_answer(variant, case, scope)
    else:
        stages, answer = _longest_conversation(variant, case, scope, runner.user.for_case(case))
    if runner.scorer.uses_models:
        row = runner.known_columns(variant, case, iteration) | answer_columns(answer, case.metadata)
        stages["judges"] = await runner.scorer.estimate({**row, "id": ""}, scope)
    return stages


def _one_answer(variant: Variant, case: Case, scope: Scope) -> tuple[Stages, Output]:
    if variant.target is not None or variant.model is None:
        return {}, _stand_in(None)
    messages = variant.messages(case, case.input)
    if reply := scope.peek(variant.model, messages, **variant.params):
        return {variant.name: CallEstimate(cached=1)}, reply_as_output(messages, reply)
    estimate = scope.estimate(variant.model, messages, **variant.params)
    return {variant.name: estimate}, Output(_REPLY)


def _longest_conversation(
    variant: Variant, case: Case, scope: Scope, user: SimulatedUser
) -> tuple[Stages, Output]:
    assert user.model is not None
    transcript = [] if case.input is None else as_chat(case.input)
    asking = answering = CallEstimate()
    for _ in range(user.max_turns):
        if not transcript or transcript[-1]["role"] != "user":
            request = user.messages(case.goal, transcript)
            asking += scope.estimate(user.model, request, _USER_TURN_TOKENS)
            transcript.append({"role": "user", "content": _USER_TURN})
        if variant.target is None and variant.model is not None:
            request = variant.messages(case, transcript)
            answering += scope.estimate(variant.model, request, **variant.params)
        transcript.append({"role": "assistant", "content": _REPLY})
    stages = {variant.name: answering} if variant.target is None else {}
    return {**stages, "simulated user": asking}, _stand_in(transcript)


def _stand_in(transcript: list[ChatMessage] | None) -> Output:
    """A target's answer with all that a judge may need, so that none is left out of the count."""
    return Output(_REPLY, retrieved=[_REPLY], tool_calls=[{"name": "tool"}], messages=transcript)
