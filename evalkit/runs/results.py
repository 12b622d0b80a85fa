"""The row that records one case, run once by one variant."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from evalkit.core.case import Case
from evalkit.core.credentials import without_credentials
from evalkit.core.message import ChatMessage
from evalkit.core.output import Output
from evalkit.core.thoughts import without_thoughts
from evalkit.core.values import Row, plain
from evalkit.models.caller import Scope
from evalkit.models.capture import CLOSED_EARLY
from evalkit.models.providers.provider import Exchange
from evalkit.runs.failures import failure_text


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
        "metadata": {**case_metadata, **_public(answer.metadata or {})},
    }


def with_transcript(answer: Output, scope: Scope) -> Output:
    """An answer with the tool calls and messages of its calls, where it gives none of its own."""
    if not scope.calls or answer.messages is not None:
        return answer
    tool_calls = scope.transcript.tool_calls if answer.tool_calls is None else answer.tool_calls
    return replace(answer, tool_calls=tool_calls, messages=scope.transcript.messages)


def usage_columns(scope: Scope, duration_ms: float | None) -> Row:
    """What the answer took, with the cache's replies at their original cost."""
    return {
        "id": scope.result_id,
        "duration_ms": duration_ms,
        "tokens_in": scope.tokens_in,
        "tokens_out": scope.tokens_out,
        "cost": scope.cost,
        "cost_source": scope.cost_source,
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
    return Output(text, tool_calls=reply.tool_calls, messages=[*messages, reply.message])
