"""What every model API has in common: a `Provider` to read and write it, and an `Exchange`."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, ClassVar

from evalkit.core.credentials import body_without_credentials
from evalkit.core.errors import InputError
from evalkit.core.message import (
    ChatMessage,
    Message,
    Part,
    Text,
    ToolCall,
    Unknown,
    read_tool_call,
    to_chat,
    to_input,
)
from evalkit.core.thoughts import without_thoughts
from evalkit.models.prices import Price, Usage, batch_price, find_price, terms_in

Json = Mapping[str, Any]
CUT_OFF_REASONS = ("length", "content_filter")
BROKEN_STREAM = "The stream ended before the reply was complete."
ERROR_LENGTH = 2000
# Each of these is one API's name for the most tokens that a reply may have.
CAP_NAMES = ("max_completion_tokens", "max_output_tokens", "max_tokens")

# `finish_reason` has OpenAI's words, so that one filter serves every provider.
_FINISH_REASONS = {
    **dict.fromkeys(("end_turn", "stop_sequence", "eos"), "stop"),
    **dict.fromkeys(("tool_use", "function_call", "tool_call", "tool-calls"), "tool_calls"),
    **dict.fromkeys(("max_tokens", "max_output_tokens", "model_length"), "length"),
    "model_context_window_exceeded": "length",
    **dict.fromkeys(("safety", "recitation", "blocklist", "spii", "refusal"), "content_filter"),
    **dict.fromkeys(("prohibited_content", "model_armor", "image_safety"), "content_filter"),
    **dict.fromkeys(("content_filtered", "guardrail_intervened", "sensitive"), "content_filter"),
}
# The server, and not the model, ended these generations.
_BROKEN_OFF = ("error", "aborted", "abort", "insufficient_system_resource", "network_error")
_PASSING_FAULT = re.compile(r"overloaded|server_error|api_error|rate_limit|timeout|unavailable")
_SNAPSHOT = re.compile(r"-(\d{4}-\d\d-\d\d|\d{8}|\d{4})$")
_MCP = ("mcp_call", "mcp_tool_use")
# The tools of the Responses API that the application runs, though they are no functions.
_BUILT_IN = ("shell_call", "local_shell_call", "apply_patch_call", "computer_call")
_NO_ANSWER = Message("assistant")


class Provider:
    """One model API: how its requests, replies, streams, usage and errors are written.

    To read an API, a subclass sets `path` and overrides the methods under "Reading". To be called
    through `ek.Model(api=...)`, it also has a `default_url` and overrides those under "Calling".

    Attributes:
        name: What `api=` calls it.
        request_type: What logs call its requests.
        path: Found in the path of a URL that takes its requests.
        default_url: The base URL of the API's maker, as the maker's own SDK takes it.
        variables: The environment variables of that SDK: for the base URL, and for custom headers.
        key_variables: Those for the key, in order of precedence.
        default_cap: The limit on a reply's tokens that is sent if none is given, where one must be.
    """

    name: ClassVar[str]
    request_type: ClassVar[str] = "chat"
    path: ClassVar[re.Pattern[str]]
    default_url: ClassVar[str] = ""
    variables: ClassVar[tuple[str, str]] = ("", "")
    key_variables: ClassVar[tuple[str, ...]] = ()
    default_cap: ClassVar[int | None] = None

    # Reading

    def is_request(self, request: Json) -> bool:
        """Whether a body that was posted to its `path` asks a model for something."""
        raise NotImplementedError

    def recognizes(self, request: Json, reply: Json) -> bool:
        """Whether bodies are surely this API's. `reply` may be the first event of a stream."""
        raise NotImplementedError

    def requested_model(self, request: Json, url: str) -> str | None:
        """The name of the model that was asked for."""
        return request.get("model")

    def conversation(self, request: Json) -> list[Message]:
        """The turns that a request sends, its instructions first."""
        raise NotImplementedError

    def input(self, request: Json) -> Any:
        """What a log's `input` holds: the text of a lone question, else the conversation."""
        return to_input(self.conversation(request))

    def cap(self, request: Json) -> tuple[str, int] | None:
        """The field by which a request limits its reply, and the tokens that it allows."""
        name = next((name for name in CAP_NAMES if isinstance(request.get(name), int)), None)
        return (name, request[name]) if name and request[name] > 0 else None

    def choices(self, request: Json) -> int:
        """How many answers a request asks for."""
        return int(request.get("n") or 1)

    def continues(self, request: Json) -> str | None:
        """The id of a reply or a conversation that the server holds, and this request adds to."""
        return None

    def has_unseen_input(self, request: Json) -> bool:
        """Whether the server may add input of its own, such as the results of a web search."""
        return False

    def read_reply(self, exchange: "Exchange") -> None:
        """Fill in the answer, the usage and the finish reason from `exchange.body`."""
        raise NotImplementedError

    def merge_stream(self, events: Sequence[Json], done: bool) -> dict[str, Any]:
        """The body that the same call would have returned unstreamed.

        It has an `error` if the stream reports one or stops early. `done` is OpenAI's end mark.
        """
        raise NotImplementedError

    def is_token(self, event: Json) -> bool:
        """Whether an event of a stream holds anything generated."""
        return False

    # Calling

    def headers(self, key: str, environment: Mapping[str, str]) -> dict[str, str | None]:
        """The headers that the maker's SDK would send with this key, which may be empty."""
        raise NotImplementedError

    def request(
        self, model: str, messages: Sequence[ChatMessage], params: Json
    ) -> tuple[str, dict[str, Any]]:
        """The path under the base URL, and the body, that put chat messages to a model.

        `params` may be this API's own fields, or the chat API's, which are then translated.
        """
        raise NotImplementedError

    def refuse(self, what: str) -> InputError:
        """The error for something that this API cannot be sent."""
        return InputError(f"The {self.name} API cannot be sent {what}. Use another api=.")


@dataclass(slots=True)
class Exchange:
    """What the request and the reply of one call say.

    Attributes:
        api: The provider that read them.
        body: The reply, with a stream merged into one.
        answered_by: The exact name of the model in the reply.
        answer: The model's turn.
        error: Why the call failed, if it did.
        transient: Whether a failure inside a successful response may pass if it is tried again.
        unreachable: Whether no connection could be made at all.
        other_usage: Tokens that are billed beside `usage`, each with the name of their model.
        billing: The part of the reply that says on what terms it was billed, such as its tier.
    """

    api: Provider
    request: Json
    body: Json = field(default_factory=dict)
    status: int | None = None
    url: str | None = None
    streamed: bool = False
    requested_model: str | None = None
    answered_by: str | None = None
    answer: Message = _NO_ANSWER
    refusal: str | None = None
    finish_reason: str | None = None
    error: str | None = None
    transient: bool = False
    unreachable: bool = False
    usage: Usage = field(default_factory=Usage)
    other_usage: Sequence[tuple[str | None, Usage]] = ()
    reported_cost: float | None = None
    billing: Json = field(default_factory=dict)

    @property
    def model(self) -> str | None:
        """The model that answered.

        A dated snapshot of the requested model goes by the requested name, so that its failed
        calls, which name no snapshot, count against it.
        """
        answered, requested = self.answered_by, self.requested_model
        is_other = isinstance(answered, str) and _SNAPSHOT.sub("", answered) not in ("", requested)
        return answered if is_other else requested

    @property
    def input(self) -> Any:
        """The text of a lone question, else the whole conversation."""
        try:
            return self.api.input(self.request)
        except (AttributeError, LookupError, TypeError, ValueError):
            return None  # The request is not what its API takes, and the reply says so.

    @property
    def text(self) -> str | None:
        """The answer's words."""
        return self.answer.text

    @property
    def has_answer(self) -> bool:
        """Whether the reply holds anything that a model made, even an empty text."""
        return self.answer is not _NO_ANSWER or bool(self.body.get("data"))

    @property
    def tool_calls(self) -> list[dict[str, Any]] | None:
        """The tools that the application is to run, in the chat API's form."""
        return [call.to_chat() for call in self.answer.tool_calls] or None

    @property
    def tools_used(self) -> list[dict[str, Any]] | None:
        """`tool_calls`, and among them those of a shell or the like, and those made over MCP."""
        parts = (_as_call(x) if isinstance(x, Unknown) else x for x in self.answer.parts)
        return [part.to_chat() for part in parts if isinstance(part, ToolCall)] or None

    @property
    def output(self) -> Any:
        """The text, else the refusal, else the tool calls."""
        text = self.text
        return text or self.refusal or self.tool_calls or text

    @property
    def message(self) -> ChatMessage:
        """The answer, or the refusal, as the next turn of the conversation."""
        refusal = (Text(self.refusal),) if self.refusal and not self.text else ()
        return to_chat([Message("assistant", self.answer.parts + refusal)])[0]

    @property
    def cut_off_error(self) -> str | None:
        """If the token limit or a filter ended the reply before any answer, an error that says so.

        The call itself succeeded, but there is nothing to score.
        """
        if self.finish_reason not in CUT_OFF_REASONS or self.refusal or self.answer.tool_calls:
            return None
        if without_thoughts(self.text or "").strip():
            return None
        opening = "The reply was cut off before any answer by"
        if self.finish_reason == "content_filter":
            return f"{opening} the provider's content filter."
        name, tokens = self.api.cap(self.request) or (None, self.usage.tokens_out)
        if tokens == 1 and (name or not self.request):  # Asked for on purpose, and may be a blank.
            return None
        if name is None:
            return f"{opening} the token limit. Set a higher max_tokens, or shorten the input."
        return f"{opening} {name}={tokens}. Raise it: a model's reasoning counts against it too."

    def finish(self, reason: object) -> None:
        """Take the provider's word for why the generation ended."""
        if isinstance(reason, str) and reason:
            self.finish_reason = finish_reason(reason)
            if self.finish_reason in _BROKEN_OFF and self.error is None:
                self.error, self.transient = f"The server broke off the reply: {reason}.", True

    def fail(self, error: Any) -> None:
        """Take the `error` object of a reply, which may have come with status 200."""
        self.error = error_message(error)
        details = error if isinstance(error, Mapping) else {}
        code = str(details.get("code"))
        if code.isdecimal() and len(code) == 3:
            self.transient = is_transient_status(int(code))
        else:
            kind = f"{code} {details.get('type')} {details.get('status')}".lower()
            self.transient = self.error == BROKEN_STREAM or bool(_PASSING_FAULT.search(kind))

    def cost(
        self,
        provider: str | None,
        at: datetime | None = None,
        prices: Mapping[str, Price] | None = None,
        batch: bool = False,
    ) -> tuple[float | None, str | None]:
        """The cost and its source: the user's prices, else the provider's word, else the list."""
        names = [name for name in (self.answered_by, self.requested_model) if isinstance(name, str)]
        price = next((prices[name] for name in names if name in prices), None) if prices else None
        if price is None and self.reported_cost is not None:
            return self.reported_cost, "reported"
        terms = terms_in(self.billing, batch)

        def charge(price: Price | None, usage: Usage) -> float | None:
            return (batch_price(price) if batch else price).cost(usage) if price else None

        for name in (*names[:1], self.model):
            price = price or find_price(name, provider, at, terms)
        cost = charge(price, self.usage)
        for model, usage in self.other_usage:
            other = find_price(model, provider, at, terms, prices) if model else price
            share = charge(other, usage)
            cost = None if cost is None or share is None else cost + share
        return cost, None if cost is None else "computed"

    def columns(self) -> dict[str, Any]:
        """The columns of a log that the bodies decide."""
        return {
            "model": self.model,
            "request_type": self.api.request_type,
            "success": self.error is None,
            "status_code": self.status,
            "error": self.error,
            **self.usage.columns(),
            "cost": self.reported_cost,
            "cost_source": None if self.reported_cost is None else "reported",
            "finish_reason": self.finish_reason,
            "input": self.input,
            "output": self.output,
            "request": body_without_credentials(self.request) or None,
            "response": body_without_credentials(self.logged_body) or None,
        }

    @property
    def logged_body(self) -> Json:
        """The reply without its vectors, which would be most of a workspace."""
        if self.api.request_type != "embeddings":
            return self.body
        return {k: v for k, v in self.body.items() if k not in ("data", "embedding", "embeddings")}


def finish_reason(word: str) -> str:
    """Any provider's word for why a generation ended, as OpenAI's."""
    return _FINISH_REASONS.get(word.lower(), word.lower())


def is_transient_status(status: int) -> bool:
    """Whether an HTTP status is the endpoint's fault, so that the same request may yet succeed."""
    return status in (408, 409, 429) or status >= 500


def error_message(error: Any) -> str:
    """An `error` object in words, with the cause that a gateway passes on from behind it."""
    if isinstance(error, Mapping) and (text := error.get("message") or error.get("detail")):
        code, behind = error.get("code"), error.get("metadata")
        if isinstance(behind, Mapping) and behind.get("raw"):
            text = f"{text}: {error_message(behind['raw'])}"
        error = f"{text} ({code})" if code and isinstance(code, str) else text
    return (error if isinstance(error, str) else json.dumps(error))[:ERROR_LENGTH]


def function_of(tool: Any) -> Json | None:
    """The name, description and parameters of a tool, if it is in the chat API's form."""
    function = tool.get("function") if isinstance(tool, Mapping) else None
    return function if isinstance(function, Mapping) else None


def with_cap_as(name: str, params: Json) -> dict[str, Any]:
    """Parameters with the limit on a reply's tokens under one API's name for it."""
    return {name if key in CAP_NAMES else key: value for key, value in params.items()}


def _as_call(part: Unknown) -> Part | None:
    if part.kind in _BUILT_IN:
        given = next(filter(None, map(part.raw.get, ("action", "actions", "operation"))), None)
        return ToolCall(part.kind.removesuffix("_call"), given, part.raw.get("call_id"))
    return read_tool_call(part.raw) if part.kind in _MCP and part.raw.get("name") else None
