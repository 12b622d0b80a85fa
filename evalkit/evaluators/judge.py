"""The model that an evaluator gets through its `judge` parameter."""

from collections.abc import Coroutine, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from evalkit.core.concurrency import run_sync
from evalkit.core.errors import CallError
from evalkit.core.message import as_chat
from evalkit.core.metric import Metric
from evalkit.core.thoughts import without_thoughts
from evalkit.evaluators.protocol import checked_scale
from evalkit.evaluators.verdicts import Question, UnreadableReplyError
from evalkit.models.budget import CallEstimate
from evalkit.models.caller import Scope
from evalkit.models.model import Model

_VERDICT_TOKENS = 80
# The parameters that some endpoints refuse, with words by which they say so.
_OPTIONAL = {"temperature": ["temperature"], "response_format": ["response_format", "schema"]}


@dataclass
class Dialect:
    """What one judge's endpoint has been found to refuse, shared by all its calls."""

    refused: set[str] = field(default_factory=set)
    known: bool = False


class Judge:
    """A judge model. Its calls are cached, budgeted and logged in `evaluator_logs`.

    An async evaluator awaits each method; a plain function just calls it.

    Attributes:
        model: The model.
    """

    def __init__(self, model: Model, scope: Scope, dialect: Dialect, blocking: bool) -> None:
        self.model = model
        self._scope = scope
        self._dialect = dialect
        self._blocking = blocking

    def __call__(self, prompt: str | Sequence[Mapping[str, Any]], **params: Any) -> Any:
        """The text of the reply to a message or a conversation, sent as it is."""
        return self._result(self._text(as_chat(prompt), params))

    def score(
        self,
        criteria: str,
        /,
        *,
        scale: tuple[float, float] | None = None,
        labels: Sequence[str] | None = None,
        **material: Any,
    ) -> Any:
        """A `Metric` with the judge's score and reason. A bad reply is retried once, then raises.

        >>> judge.score("It names the policy.", question="Can I return it?", answer="Yes.")

        Args:
            criteria: What to grade, in plain words.
            scale: The lowest and highest score. Without it or `labels`, the score is a bool.
            labels: The labels to choose from.
            **material: What to show the judge, such as `question=input, answer=output`. It is
                fenced off from the criteria.
        """
        scale = None if scale is None else checked_scale(scale)
        return self._result(self._verdict(Question(criteria, material, scale, labels)))

    def embed(self, texts: Sequence[str]) -> Any:
        """The embedding of each text, if the model is an embedding model.

        >>> first, second = judge.embed(["Too late.", "Not in time."])
        """
        return self._result(self._embed(texts))

    def _result(self, call: Coroutine[Any, Any, Any]) -> Any:
        return run_sync(call) if self._blocking else call

    async def _text(self, messages: Sequence[Mapping[str, Any]], params: dict[str, Any]) -> str:
        reply = await self._scope.chat(self.model, messages, _whole_text, **params)
        return str(reply.parsed)

    async def _embed(self, texts: Sequence[str]) -> list[list[float]]:
        return await self._scope.embed(self.model, texts)

    async def _verdict(self, question: Question) -> Metric:
        try:
            score, reason = await self._ask(question)
        except UnreadableReplyError:
            score, reason = await self._ask(question)
        return Metric(score, reason=reason, scale=question.scale)

    async def _ask(self, question: Question) -> Any:
        messages, params = question.messages(), self._params(question)
        has_tried_again = False
        while True:
            try:
                reply = await self._scope.chat(self.model, messages, question.read, **params)
            except CallError as error:
                if error.status not in (400, 422) or not params:
                    raise
                blamed = [p for p in params if any(word in str(error) for word in _OPTIONAL[p])]
                if not blamed and not has_tried_again:  # Gateways give the odd 400 for no cause.
                    has_tried_again = True
                    continue
                if not blamed and self._dialect.known and self._dialect.refused.isdisjoint(params):
                    raise  # The endpoint has taken them before, so the fault is this row's.
                # If it blames neither, try without both. Only success shows them to be at fault.
                params = {p: value for p, value in params.items() if p not in (blamed or params)}
                continue
            if not reply.cached:
                self._dialect.refused |= _OPTIONAL.keys() - params.keys()
                self._dialect.known = True
            return reply.parsed

    def _params(self, question: Question) -> dict[str, Any]:
        """All that the endpoint may accept, or those with which a reply is in the cache."""
        wanted = {"temperature": 0, "response_format": question.response_format()}
        params = {p: value for p, value in wanted.items() if p not in self._dialect.refused}
        if self._dialect.known:
            return params
        messages = question.messages()
        choices = [params, *({p: value} for p, value in params.items()), {}]
        return next((c for c in choices if self._scope.peek(self.model, messages, **c)), params)


class DryJudge(Judge):
    """Adds up what a judge's calls would take, and answers them with stand-ins."""

    estimate = CallEstimate()

    async def _text(self, messages: Sequence[Mapping[str, Any]], params: dict[str, Any]) -> str:
        self.estimate += self._scope.estimate(self.model, messages, **params)
        cached = self._scope.peek(self.model, messages, **params)
        return without_thoughts((cached and cached.text) or "").strip()

    async def _embed(self, texts: Sequence[str]) -> list[list[float]]:
        self.estimate += self._scope.estimate_embedding(self.model, texts)
        return [[1.0] for _ in texts]

    async def _ask(self, question: Question) -> Any:
        messages, params = question.messages(), self._params(question)
        self.estimate += self._scope.estimate(self.model, messages, _VERDICT_TOKENS, **params)
        return question.any_answer(), ""


def _whole_text(reply: Any) -> str:
    text = without_thoughts(reply.text or "").strip()
    if reply.refusal or reply.finish_reason in ("length", "content_filter") or not text:
        raise UnreadableReplyError("The judge's reply is empty, refused or cut short.")
    return text
