"""OpenAI's APIs, which many other providers and gateways speak too."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from evalkit.core.files import File
from evalkit.core.message import (
    ChatMessage,
    Link,
    Message,
    Part,
    Text,
    Thought,
    ToolCall,
    ToolResult,
    chat_part,
    read_input,
    read_messages,
    read_parts,
)
from evalkit.core.values import to_text
from evalkit.models.prices import Usage, count
from evalkit.models.providers.provider import (
    BROKEN_STREAM,
    Exchange,
    Json,
    Provider,
    function_of,
    with_cap_as,
)

UNFINISHED = ("queued", "in_progress")  # The states of a response that runs in the background.


def read_usage(usage: Json) -> Usage:
    """The `usage` object of a chat, Responses or embeddings reply."""
    sent = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    made = usage.get("completion_tokens_details") or usage.get("output_tokens_details") or {}
    hits = usage.get("prompt_cache_hit_tokens", usage.get("cache_read_input_tokens"))
    return Usage(
        tokens_in=count(usage.get("prompt_tokens", usage.get("input_tokens"))),
        tokens_out=count(usage.get("completion_tokens", usage.get("output_tokens"))),
        tokens_total=count(usage.get("total_tokens")),
        cached=count(sent.get("cached_tokens", hits)),
        cache_write=count(sent.get("cache_write_tokens", usage.get("cache_creation_input_tokens"))),
        reasoning=count(made.get("reasoning_tokens")),
        audio_in=count(sent.get("audio_tokens")),
        audio_out=count(made.get("audio_tokens")),
    ).reconciled()


class _OpenAI(Provider):
    default_url = "https://api.openai.com/v1"
    variables = ("OPENAI_BASE_URL", "OPENAI_CUSTOM_HEADERS")
    key_variables = ("OPENAI_API_KEY",)

    def headers(self, key: str, environment: Mapping[str, str]) -> dict[str, str | None]:
        return {
            "authorization": key and f"Bearer {key}",
            "openai-organization": environment.get("OPENAI_ORG_ID"),
            "openai-project": environment.get("OPENAI_PROJECT_ID"),
        }

    def read_reply(self, exchange: Exchange) -> None:
        body = exchange.body
        exchange.answered_by, exchange.billing = body.get("model"), body
        if usage := body.get("usage") or (body.get("x_groq") or {}).get("usage"):
            exchange.usage = read_usage(usage)
            if isinstance(usage.get("cost"), int | float):
                # With the user's own key, OpenRouter's `cost` is only its fee.
                own_key = (usage.get("cost_details") or {}) if usage.get("is_byok") else {}
                exchange.reported_cost = usage["cost"] + (
                    own_key.get("upstream_inference_cost") or 0.0
                )


class Chat(_OpenAI):
    """Chat completions."""

    name = "openai"
    path = re.compile(r"/chat/completions$")

    def is_request(self, request: Json) -> bool:
        return "messages" in request

    def recognizes(self, request: Json, reply: Json) -> bool:
        return "choices" in reply and "prompt" not in request

    def conversation(self, request: Json) -> list[Message]:
        return read_input(request.get("messages"))

    def input(self, request: Json) -> Any:
        return _lone_text(request.get("messages"))

    def has_unseen_input(self, request: Json) -> bool:
        return "web_search_options" in request or "data_sources" in request

    def read_reply(self, exchange: Exchange) -> None:
        super().read_reply(exchange)
        for choice in (exchange.body.get("choices") or ())[:1]:
            message = choice.get("message") or {"content": choice.get("text")}
            exchange.refusal = message.get("refusal") or None
            turn = {"content": None, **message, "role": "assistant", "refusal": None}
            if audio := message.get("audio"):
                turn["content"] = turn["content"] or audio.get("transcript")
            exchange.answer = read_messages([turn])[0]
            if choice.get("error") and exchange.error is None:
                exchange.fail(choice["error"])
            exchange.finish(choice.get("finish_reason"))

    def merge_stream(self, events: Sequence[Json], done: bool) -> dict[str, Any]:
        body: dict[str, Any] = {}
        choices: dict[int, dict[str, Any]] = {}
        for chunk in events:
            # The newest value wins: usage is a running total wherever it is sent more than once.
            body.update((key, value) for key, value in chunk.items() if value)
            for part in chunk.get("choices") or ():
                index = part.get("index") or 0
                _extend_choice(choices.setdefault(index, {"index": index, "message": {}}), part)
        for choice in choices.values():
            if calls := choice["message"].get("tool_calls"):
                choice["message"]["tool_calls"] = [call for _, call in calls]
        body.pop("obfuscation", None)
        body.update(object="chat.completion", choices=[choices[i] for i in sorted(choices)])
        finished = choices and all(choice.get("finish_reason") for choice in choices.values())
        if not (done or finished):
            body.setdefault("error", {"message": BROKEN_STREAM})
        return body

    def is_token(self, event: Json) -> bool:
        match event:
            case {"choices": [{"delta": dict(delta)}, *_]}:
                return any(piece for key, piece in delta.items() if key != "role")
            case {"choices": [{"text": piece}, *_]}:
                return bool(piece)
        return False

    def request(
        self, model: str, messages: Sequence[ChatMessage], params: Json
    ) -> tuple[str, dict[str, Any]]:
        return "/chat/completions", {**params, "model": model, "messages": list(messages)}


class Completions(Chat):
    """The older completions of a prompt, which are only read."""

    name = request_type = "completions"
    path = re.compile(r"/completions$")
    default_url = ""

    def is_request(self, request: Json) -> bool:
        return "prompt" in request

    def recognizes(self, request: Json, reply: Json) -> bool:
        return "prompt" in request and "input" not in request

    def conversation(self, request: Json) -> list[Message]:
        return read_input(request.get("prompt"))

    def input(self, request: Json) -> Any:
        return request.get("prompt")


class Embeddings(_OpenAI):
    """Embeddings, which any model with `api="openai"` or `"responses"` can be asked for."""

    name = request_type = "embeddings"
    path = re.compile(r"/embeddings$")
    default_url = ""

    def is_request(self, request: Json) -> bool:
        return "input" in request

    def recognizes(self, request: Json, reply: Json) -> bool:
        return "data" in reply or "embed" in str(request.get("model"))

    def conversation(self, request: Json) -> list[Message]:
        return []

    def input(self, request: Json) -> Any:
        return request.get("input")

    def read_reply(self, exchange: Exchange) -> None:
        super().read_reply(exchange)
        if exchange.usage.tokens_total is None:
            exchange.usage = replace(exchange.usage, tokens_total=exchange.usage.tokens_in)

    def vectors(self, exchange: Exchange) -> list[list[float]]:
        """The vectors of a reply, in the order of the texts."""
        items = sorted(exchange.body["data"], key=lambda item: item.get("index") or 0)
        return [item["embedding"] for item in items]


class Responses(_OpenAI):
    """The Responses API."""

    name = request_type = "responses"
    path = re.compile(r"/responses$")

    def is_request(self, request: Json) -> bool:
        return "model" in request or isinstance(request.get("prompt"), Mapping)

    def recognizes(self, request: Json, reply: Json) -> bool:
        is_event = str(reply.get("type")).startswith("response.")
        return is_event or "output" in reply or "input" in request

    def conversation(self, request: Json) -> list[Message]:
        return read_input(self.input(request))

    def input(self, request: Json) -> Any:
        given = request.get("input", request.get("prompt"))
        if not request.get("instructions"):
            return _lone_text(given)
        turns = [{"role": "user", "content": given}] if isinstance(given, str) else given or []
        return [{"role": "system", "content": request["instructions"]}, *turns]

    def has_unseen_input(self, request: Json) -> bool:
        hosted = any(
            t.get("type") not in ("function", "custom") for t in request.get("tools") or ()
        )
        return hosted or "prompt" in request

    def continues(self, request: Json) -> str | None:
        return to_text(request.get("previous_response_id") or request.get("conversation"))

    def read_reply(self, exchange: Exchange) -> None:
        super().read_reply(exchange)
        body, parts = exchange.body, list[Part]()
        items = body.get("output") or ()
        has_final = any(item.get("phase") == "final_answer" for item in items)
        for item in items:
            content = item["content"] if item.get("type") == "message" else [item]
            said = read_parts([part for part in content if part.get("type") != "refusal"])
            if item.get("phase") == "commentary" and has_final:
                said = [Thought(part.text) if isinstance(part, Text) else part for part in said]
            parts += said
            exchange.refusal = "".join(p.get("refusal") or "" for p in content) or exchange.refusal
        exchange.answer = Message("assistant", tuple(parts))
        if searches := sum(item.get("type") == "web_search_call" for item in items):
            exchange.usage = replace(exchange.usage, web_searches=searches)
        if body.get("status") == "completed":
            exchange.finish("tool_calls" if exchange.answer.tool_calls else "stop")
        elif body.get("status") in ("failed", "cancelled"):
            exchange.error = exchange.error or f"The response ended as {body['status']}."
        else:
            exchange.finish((body.get("incomplete_details") or {}).get("reason"))

    def merge_stream(self, events: Sequence[Json], done: bool) -> dict[str, Any]:
        body: dict[str, Any] = {}
        pieces, items = [], []
        for event in events:
            if "response" in event:
                error = event["response"].get("error") or body.get("error")
                body = {**event["response"], "error": error}
            elif event.get("type") == "response.output_text.delta":
                pieces.append(event["delta"])
            elif event.get("type") == "response.output_item.done":
                items.append(event["item"])
            elif event.get("type") == "error" or event.get("error"):
                body["error"] = event.get("error") or event
        if body.get("status") in (None, *UNFINISHED):
            content = [{"type": "output_text", "text": "".join(pieces)}]
            body["output"] = [{"type": "message", "content": content}] if pieces else []
            body["error"] = body.get("error") or {"message": BROKEN_STREAM}
        elif not body.get("output"):  # Some servers do not repeat the items at the end.
            body["output"] = items
        return body

    def is_token(self, event: Json) -> bool:
        return str(event.get("type")).endswith(".delta") and bool(event.get("delta"))

    def request(
        self, model: str, messages: Sequence[ChatMessage], params: Json
    ) -> tuple[str, dict[str, Any]]:
        body = with_cap_as("max_output_tokens", params)
        if tools := body.get("tools"):
            # The chat API's tools are not strict unless they say so, and this API's are.
            body["tools"] = [
                {"type": "function", "strict": False, **f} if (f := function_of(tool)) else tool
                for tool in tools
            ]
        if chosen := function_of(body.get("tool_choice")):
            body["tool_choice"] = {"type": "function", **chosen}
        if wanted := body.pop("response_format", None):
            flat = {"type": wanted["type"], **wanted.get("json_schema", {})}
            body["text"] = {**body.get("text", {}), "format": flat}
        if effort := body.pop("reasoning_effort", None):
            body["reasoning"] = {**body.get("reasoning", {}), "effort": effort}
        items = [item for message in read_messages(messages) for item in self._items(message)]
        return "/responses", {**body, "model": model, "input": items}

    def _items(self, message: Message) -> Iterator[dict[str, Any]]:
        for result in message.parts_of(ToolResult):
            output = self._content([Text(result.text), *result.files]) if result.files else None
            yield {
                "type": "function_call_output",
                "call_id": result.call_id,
                "output": output or result.text,
            }
        if message.role != "tool" and (message.files or message.text is not None):
            content = self._content(message.parts) if message.files else message.text
            yield {"role": message.role, "content": content}
        for call in message.tool_calls:
            arguments = to_text(call.arguments) or "{}"
            yield {
                "type": "function_call",
                "call_id": call.id,
                "name": call.name,
                "arguments": arguments,
            }

    def _content(self, parts: Sequence[Part]) -> list[dict[str, Any]]:
        content = []
        for part in (chat_part(part) for part in parts if isinstance(part, Text | File | Link)):
            match part:
                case {"text": text}:
                    content.append({"type": "input_text", "text": text})
                case {"image_url": {"url": url}}:
                    content.append({"type": "input_image", "image_url": url, "detail": "auto"})
                case {"file": {"file_data": url}} if not url.startswith("data:"):
                    content.append({"type": "input_file", "file_url": url})
                case {"file": file}:
                    content.append({"type": "input_file", **file})
                case _:
                    raise self.refuse("audio")
        return content


def _lone_text(messages: Any) -> Any:
    match messages:
        case [{"role": "user", "content": str(text)}]:
            return text
    return messages


def _extend_choice(choice: dict[str, Any], part: Json) -> None:
    message = choice["message"]
    for key, piece in (part.get("delta") or {"content": part.get("text")}).items():
        if key == "tool_calls":
            for call in piece or ():
                _extend_tool_call(message.setdefault("tool_calls", []), call)
        elif key == "function_call" and piece:
            _extend_function(message.setdefault(key, {}), piece)
        elif key == "audio" and piece:
            said = message.get(key, {}).get("transcript", "") + (piece.get("transcript") or "")
            message[key] = {**message.get(key, {}), **piece, "transcript": said}
        elif key in ("content", "refusal", "reasoning", "reasoning_content"):
            if isinstance(piece, list):  # Mistral streams parts, among them its thoughts.
                piece = Message("assistant", tuple(read_parts(piece))).text
            if isinstance(piece, str):
                message[key] = message.get(key, "") + piece
        elif piece is not None:
            message[key] = piece
    choice.update((key, part[key]) for key in ("finish_reason", "error") if part.get(key))


def _extend_tool_call(calls: list[tuple[int | None, dict[str, Any]]], piece: Json) -> None:
    """Add a piece to its call. Some servers give every call the index 0, or none, or no id."""
    index, id, function = piece.get("index"), piece.get("id"), piece.get("function") or {}
    alike = [call for at, call in reversed(calls) if at == index]
    latest = alike[0] if alike and (index is not None or not id) else None
    call = next((call for call in alike if id and call["id"] == id), latest)
    if call and function.get("name") and call["function"]["name"]:
        # Others repeat the name in every piece, so a name alone does not begin a call.
        so_far = ToolCall("", call["function"]["arguments"] or None).parsed_arguments
        is_next = isinstance(so_far, dict) and (
            function.get("arguments") or id not in (None, "", call["id"])
        )
        if is_next or function["name"] != call["function"]["name"]:
            call = None
    if call is None:
        calls.append((index, call := {"id": id, "type": "function", "function": {}}))
    _extend_function(call["function"], function)


def _extend_function(function: dict[str, Any], piece: Json) -> None:
    function["name"] = piece.get("name") or function.get("name", "")
    function["arguments"] = function.get("arguments", "") + (piece.get("arguments") or "")
