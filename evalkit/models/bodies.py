"""Reading the request and response bodies of OpenAI-compatible APIs."""

import functools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any
from urllib.parse import urlsplit

from evalkit.core.credentials import body_without_credentials
from evalkit.core.thoughts import without_thoughts
from evalkit.models.estimate import CAPS
from evalkit.models.prices import Price, find_price
from evalkit.models.streams import is_stream, merge_stream
from evalkit.models.usage import Usage

_REQUEST_TYPES = {
    "/chat/completions": "chat",
    "/responses": "responses",
    "/embeddings": "embeddings",
    "/completions": "completions",
}
_SNAPSHOT = re.compile(r"-(\d{4}-\d\d-\d\d|\d{8}|\d{4})$")
_ERROR_LENGTH = 2000
CUT_OFF_REASONS = ("length", "content_filter")
# Other APIs' words for the same endings, which gateways pass on.
_FINISH_REASONS = {
    **dict.fromkeys(("max_tokens", "max_output_tokens", "model_length"), "length"),
    **dict.fromkeys(("safety", "recitation", "prohibited_content"), "content_filter"),
}


@dataclass(slots=True)
class Call:
    """What the two bodies of one call say.

    Attributes:
        model: The model that answered. A dated snapshot of the requested model goes by the
            requested name, so that its failed calls, which name no snapshot, count against it.
        input: The text of a lone user message, else the whole conversation.
        body: The response, with a stream merged into one reply.
    """

    request: Mapping[str, Any]
    body: Mapping[str, Any]
    request_type: str
    status: int | None = None
    model: str | None = None
    input: Any = None
    text: str | None = None
    refusal: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    finish_reason: str | None = None
    error: str | None = None
    usage: Usage = field(default_factory=Usage)
    reported_cost: float | None = None

    @property
    def output(self) -> Any:
        """The text, else the refusal, else the tool calls."""
        return self.text or self.refusal or self.tool_calls or self.text

    @property
    def cut_off_error(self) -> str | None:
        """If the token limit or a filter ended the reply before any answer, an error that says so.

        The call itself succeeded, but there is nothing to score.
        """
        if self.finish_reason not in CUT_OFF_REASONS or self.refusal or self.tool_calls:
            return None
        if without_thoughts(self.text or "").strip():
            return None
        if self.finish_reason == "content_filter":
            return "The reply was cut off before any answer by the provider's content filter."
        cap = next((name for name in CAPS if self.request.get(name)), None)
        if cap is None:
            return (
                "The reply was cut off before any answer by the token limit. Set a higher "
                "max_completion_tokens than the server's own, or shorten the input."
            )
        if self.request[cap] == 1:  # One token is asked for on purpose, and may be a blank.
            return None
        return (
            f"The reply was cut off before any answer by {cap}={self.request[cap]}. "
            "Raise it: a model's reasoning counts against it too."
        )

    def cost(
        self,
        provider: str | None,
        at: datetime | None = None,
        prices: Mapping[str, Price] | None = None,
    ) -> tuple[float | None, str | None]:
        """The cost and its source: the user's prices, else the provider's word, else the list."""
        answered = str(self.body.get("model") or "")
        price = None
        if prices:
            names = (answered, self.model or "", self.request.get("model", ""))
            price = next((prices[name] for name in names if name in prices), None)
        if price is None:
            if self.reported_cost is not None:
                return self.reported_cost, "reported"
            tier = self.body.get("service_tier")
            price = find_price(answered, provider, at, tier) or find_price(
                self.model, provider, at, tier
            )
        cost = price.cost(self.usage) if price else None
        return cost, None if cost is None else "computed"

    def columns(self) -> dict[str, Any]:
        """The columns of a log that the bodies decide."""
        response = self.body
        if self.request_type == "embeddings":  # Vectors would be most of the workspace.
            response = {key: value for key, value in response.items() if key != "data"}
        return {
            "model": self.model,
            "request_type": self.request_type,
            "success": self.error is None,
            "status_code": self.status,
            "error": self.error,
            "tokens_in": self.usage.tokens_in,
            "tokens_out": self.usage.tokens_out,
            "tokens_total": self.usage.tokens_total,
            "tokens_cached": self.usage.cached,
            "tokens_reasoning": self.usage.reasoning,
            "cost": self.reported_cost,
            "cost_source": None if self.reported_cost is None else "reported",
            "input": self.input,
            "output": self.output,
            "request": body_without_credentials(self.request) or None,
            "response": body_without_credentials(response) or None,
        }


@functools.lru_cache(maxsize=256)
def request_type_of(url: str) -> str | None:
    """The kind of model call that a URL takes, or None if it is for something else."""
    path = urlsplit(url).path.rstrip("/")
    return next((kind for end, kind in _REQUEST_TYPES.items() if path.endswith(end)), None)


def read_call(
    request: Mapping[str, Any] | None,
    response: Mapping[str, Any] | str | None,
    status: int | None = None,
    url: str | None = None,
) -> Call:
    """Read a call from its bodies, either of which may be missing.

    Args:
        request: The request's JSON.
        response: The response's JSON, or its text, which may be a stream of events.
        status: The HTTP status.
        url: Where it was sent. Without it, the kind of call is told from the bodies.
    """
    request = request or {}
    call = Call(request, {}, (url and request_type_of(url)) or "", status, request.get("model"))
    try:
        call.body = _read_body(response)
        call.request_type = call.request_type or _guess_type(request, call.body)
        call.input = _read_input(request, call.request_type)
        _read_reply(call)
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
        call.error = f"The reply is not in the OpenAI format: {str(response)[:_ERROR_LENGTH]}"
    if status is not None and status >= 300:
        detail = _message(call.body.get("error") or call.body or "")
        call.error = f"HTTP {status}: {detail}" if detail else f"HTTP {status}"
    return call


def _read_body(response: Mapping[str, Any] | str | None) -> Mapping[str, Any]:
    if not isinstance(response, str):
        return response or {}
    if is_stream(response):
        return merge_stream(response)
    try:
        body = json.loads(response)
    except ValueError:
        return {"error": f"The reply is not JSON: {response!r}"}
    return body if isinstance(body, dict) else {"error": response}


def _guess_type(request: Mapping[str, Any], body: Mapping[str, Any]) -> str:
    if "data" in body or "embed" in str(request.get("model")):
        return "embeddings"
    if "output" in body or "input" in request:
        return "responses"
    return "completions" if "prompt" in request else "chat"


def _read_input(request: Mapping[str, Any], request_type: str) -> Any:
    given = request.get("messages", request.get("input", request.get("prompt")))
    if request_type == "responses" and request.get("instructions"):
        turns = [{"role": "user", "content": given}] if isinstance(given, str) else given or []
        return [{"role": "system", "content": request["instructions"]}, *turns]
    match given:
        case [{"role": "user", "content": str(text)}]:
            return text
    return given


def _read_reply(call: Call) -> None:
    body = call.body
    answered = body.get("model")
    if isinstance(answered, str) and answered and _SNAPSHOT.sub("", answered) != call.model:
        call.model = answered
    if usage := body.get("usage") or (body.get("x_groq") or {}).get("usage"):
        call.usage = Usage.of(usage, call.model)
        if isinstance(usage.get("cost"), int | float):
            call.reported_cost = float(usage["cost"])
    if error := body.get("error"):
        call.error = _message(error)
    if call.request_type == "embeddings":
        if call.usage.tokens_total is None:
            call.usage = replace(call.usage, tokens_total=call.usage.tokens_in)
    elif call.request_type == "responses":
        _read_items(call)
    elif body.get("choices"):
        _read_choice(call, body["choices"][0])


def _read_choice(call: Call, choice: Mapping[str, Any]) -> None:
    message = choice.get("message") or {"content": choice.get("text")}
    content = message.get("content")
    if isinstance(content, list):
        content = "".join(part["text"] for part in content if part.get("type") == "text")
    call.text = content
    call.refusal = message.get("refusal") or None
    call.tool_calls = message.get("tool_calls") or None
    call.finish_reason = _finish_reason(choice.get("finish_reason"))
    if choice.get("error") or call.finish_reason == "error":
        call.error = call.error or _message(choice.get("error") or "The model stopped in error.")


def _read_items(call: Call) -> None:
    items = call.body.get("output") or ()
    parts = [p for item in items if item.get("type") == "message" for p in item["content"]]
    texts = [part["text"] for part in parts if part.get("type") == "output_text"]
    call.text = "".join(texts) if texts else None
    call.refusal = "".join(part.get("refusal") or "" for part in parts) or None
    call.tool_calls = [
        {
            "id": item.get("call_id"),
            "type": "function",
            "function": {"name": item["name"], "arguments": item.get("arguments")},
        }
        for item in items
        if item.get("type") == "function_call"
    ] or None
    if call.body.get("status") == "completed":
        call.finish_reason = "tool_calls" if call.tool_calls else "stop"
    elif details := call.body.get("incomplete_details"):
        call.finish_reason = _finish_reason(details.get("reason"))
    if call.body.get("status") in ("failed", "cancelled"):
        call.error = call.error or f"The response ended as {call.body['status']}."


def _finish_reason(given: object) -> str | None:
    return _FINISH_REASONS.get(given.lower(), given) if isinstance(given, str) else None


def _message(error: Any) -> str:
    if isinstance(error, Mapping) and (text := error.get("message") or error.get("detail")):
        code = error.get("code")
        error = f"{text} ({code})" if code and isinstance(code, str) else text
    return (error if isinstance(error, str) else json.dumps(error))[:_ERROR_LENGTH]
