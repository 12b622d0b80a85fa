"""The model APIs that evalkit knows, and the reading of any call that was made to one of them."""

import functools
import json
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

from evalkit.core.errors import InputError, suggest
from evalkit.core.message import read_messages
from evalkit.models.prices import Usage
from evalkit.models.providers.anthropic import Anthropic
from evalkit.models.providers.anthropic import read_usage as _anthropic_usage
from evalkit.models.providers.bedrock import Bedrock
from evalkit.models.providers.gemini import Gemini
from evalkit.models.providers.openai import Chat, Completions, Embeddings, Responses
from evalkit.models.providers.openai import read_usage as _openai_usage
from evalkit.models.providers.provider import ERROR_LENGTH, Exchange, Json, Provider, error_message

CHAT, EMBEDDINGS = Chat(), Embeddings()
# In the order in which they are tried on a URL or a body.
PROVIDERS = (CHAT, Anthropic(), Gemini(), Bedrock(), EMBEDDINGS, Completions(), Responses())

_DATA_LINE = re.compile(r"^data: ?([^\r\n]*)", re.MULTILINE)
_SDKS = ("openai.", "anthropic.", "google.genai.", "litellm.", "langchain_core.messages.")


def provider_named(api: str) -> Provider:
    """The provider that `ek.Model(api=...)` names."""
    callable_ones = {provider.name: provider for provider in PROVIDERS if provider.default_url}
    if not isinstance(api, str) or api not in callable_ones:
        raise InputError(f"There is no api {api!r}. {suggest(str(api), callable_ones)}")
    return callable_ones[api]


@functools.lru_cache(maxsize=256)
def provider_at(url: str) -> Provider | None:
    """The provider whose requests a URL takes, or None if it is for something else."""
    path = "/" + urlsplit(url).path.strip("/")
    return next((provider for provider in PROVIDERS if provider.path.search(path)), None)


def read_exchange(
    request: Json | None,
    response: Json | Sequence[Json] | str | None,
    status: int | None = None,
    url: str | None = None,
    api: Provider | None = None,
) -> Exchange:
    """Read a call from its bodies, either of which may be missing.

    Args:
        request: The request's JSON.
        response: The response's JSON; a stream's events; or the text of either.
        status: The HTTP status.
        url: Where it was sent.
        api: Its provider; by default that is told from the URL or else from the bodies.
    """
    request = request or {}
    body, events = _parsed(response)
    api = api or (provider_at(url) if url else None)
    api = api or _recognize(request, events[0] if events else body)
    exchange = Exchange(api, request, body, status, url, streamed=events is not None)
    try:
        exchange.requested_model = api.requested_model(request, url or "")
        if events is not None:
            done = isinstance(response, str) and "[DONE]" in _DATA_LINE.findall(response[-64:])
            exchange.body = api.merge_stream(events, done)
        if error := exchange.body.get("error"):
            exchange.fail(error)
        api.read_reply(exchange)
    except (
        AttributeError,
        LookupError,
        TypeError,
        ValueError,
        RecursionError,
        NotImplementedError,
    ):
        exchange.error = f"The reply is not in its API's format: {str(response)[:ERROR_LENGTH]}"
    if status is not None and status >= 300:
        detail = error_message(exchange.body.get("error") or exchange.body or "")
        exchange.error = f"HTTP {status}: {detail}" if detail else f"HTTP {status}"
    return exchange


def read_reply_object(value: Any) -> Exchange | None:
    """What an SDK's reply, its message, or a list of its stream's chunks says; else None."""
    chunks = value if type(value) is list else None
    last = chunks[-1] if chunks else value
    if not (type(last).__module__.startswith(_SDKS) and hasattr(last, "model_dump")):
        return None
    if chunks and all(type(each).__name__ == "AIMessageChunk" for each in chunks):
        return read_reply_object(functools.reduce(operator.add, chunks))  # LangChain's own way.
    dumped = [
        each.model_dump(mode="json", by_alias=True, exclude_none=True, warnings=False)
        for each in chunks or [value]
        if hasattr(each, "model_dump")
    ]
    first = dumped[0]
    if "data" not in first and any(provider.recognizes({}, first) for provider in PROVIDERS):
        return read_exchange(None, dumped if chunks else first)
    if not chunks and "message" in first and "finish_reason" in first:  # One of a reply's choices.
        return read_exchange(None, {"choices": dumped})
    if (
        chunks
        and type(last).__module__.startswith("anthropic.")
        and type(last).__name__.endswith("Block")
    ):
        dumped, chunks = [{"role": "assistant", "content": dumped}], None  # A reply's `content`.
    turns = [] if chunks else read_messages(dumped)
    if turns and turns[-1].role == "assistant":
        return Exchange(CHAT, {}, answer=turns[-1])
    return None


def read_output(value: Any) -> Any:
    """A log's `output`, from what a tracing tool kept: a reply, its messages, or anything else."""
    if isinstance(value, Mapping):
        if "choices" in value or "candidates" in value or isinstance(value.get("output"), list):
            return read_exchange(None, value).output
        turn = value["content"] if isinstance(value.get("content"), Mapping) else value
        turns = read_messages([turn])
    else:
        turns = read_messages(value)
    answer = next((turn for turn in reversed(turns) if turn.role == "assistant"), None)
    if answer is None:
        return None if value == [] else value
    return Exchange(CHAT, {}, answer=answer).output


def read_usage(usage: Json) -> Usage:
    """Any provider's object of token counts, found without the rest of its reply."""
    if "promptTokenCount" in usage:
        return read_exchange(None, {"usageMetadata": usage}).usage
    if "inputTokens" in usage:
        return read_exchange(None, {"stopReason": None, "usage": usage}).usage
    caches = not usage.keys().isdisjoint(("cache_read_input_tokens", "cache_creation_input_tokens"))
    counts_apart = caches and usage.keys().isdisjoint(("prompt_tokens", "input_tokens_details"))
    return _anthropic_usage(usage) if counts_apart else _openai_usage(usage)


def is_stream(text: str) -> bool:
    """Whether a response body is a stream of server-sent events."""
    return text.lstrip().startswith(("data:", "event:", ":"))


def read_events(text: str) -> list[Json]:
    """The events of a stream, less its end mark and any line that was cut off."""
    events = map(_json, _DATA_LINE.findall(text))
    return [event for event in events if isinstance(event, dict)]


def _parsed(response: Any) -> tuple[Json, Sequence[Json] | None]:
    """A response as a body, or as the events of a stream."""
    if isinstance(response, str):
        if is_stream(response):
            return {}, read_events(response)
        if not response.strip():  # Some servers send blank lines while they queue a request.
            return {"error": {"message": "The reply was empty.", "type": "timeout"}}, None
        text, response = response, _json(response)
        if not isinstance(response, dict | list):
            return {"error": f"The reply is not JSON: {text!r}"}, None
    match response:
        case None:
            return {}, None
        case Mapping():
            return response, None
        case [{"error": _} as wrapped]:  # Google puts its errors in a list.
            return wrapped, None
        case [Mapping(), *_]:
            return {}, response
    return {"error": json.dumps(response)}, None


def _recognize(request: Json, reply: Json) -> Provider:
    return next((each for each in PROVIDERS if each.recognizes(request, reply)), CHAT)


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
