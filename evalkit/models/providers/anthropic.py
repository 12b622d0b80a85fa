"""Anthropic's Messages API, which Vertex AI and Bedrock's InvokeModel serve too."""

import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from evalkit.core.files import File
from evalkit.core.message import (
    ChatMessage,
    Link,
    Message,
    Part,
    Text,
    ToolCall,
    ToolResult,
    Unknown,
    read_messages,
    read_parts,
)
from evalkit.models.prices import Usage, count
from evalkit.models.providers.provider import (
    BROKEN_STREAM,
    Exchange,
    Json,
    Provider,
    function_of,
    with_cap_as,
)

_MODEL_IN_URL = re.compile(r"/models?/([^/]+?)(?::\w*[rR]awPredict|/invoke)")
_TOOL_CHOICES = {"auto": "auto", "required": "any", "none": "none"}
_DELTAS = {"text_delta": "text", "thinking_delta": "thinking", "signature_delta": "signature"}


class Anthropic(Provider):
    """Messages."""

    name = "anthropic"
    path = re.compile(r"/messages$|:(?:r|streamR)awPredict$|/model/[^/]*anthropic[^/]*/invoke$")
    default_url = "https://api.anthropic.com"
    variables = ("ANTHROPIC_BASE_URL", "ANTHROPIC_CUSTOM_HEADERS")
    key_variables = ("ANTHROPIC_API_KEY",)
    default_cap = 16_000

    def is_request(self, request: Json) -> bool:
        return "messages" in request and ("model" in request or "anthropic_version" in request)

    def recognizes(self, request: Json, reply: Json) -> bool:
        is_reply = reply.get("type") in ("message", "message_start") or "stop_reason" in reply
        return is_reply or (not reply and "messages" in request and "system" in request)

    def requested_model(self, request: Json, url: str) -> str | None:
        in_url = _MODEL_IN_URL.search(url)
        return request.get("model") or (unquote(in_url[1]) if in_url else None)

    def conversation(self, request: Json) -> list[Message]:
        system = read_parts(request.get("system") or None)
        opening = [Message("system", tuple(system))] if system else []
        return opening + read_messages(request.get("messages"))

    def continues(self, request: Json) -> str | None:
        return (request.get("thread") or {}).get("previous_message_id")

    def has_unseen_input(self, request: Json) -> bool:
        tools = request.get("tools") or ()
        return "mcp_servers" in request or any("input_schema" not in tool for tool in tools)

    def read_reply(self, exchange: Exchange) -> None:
        body, usage = exchange.body, exchange.body.get("usage") or {}
        exchange.answered_by = body.get("model")
        exchange.answer = Message("assistant", tuple(read_parts(body.get("content"))))
        exchange.finish(body.get("stop_reason"))
        exchange.usage, exchange.billing = read_usage(usage), usage
        # The top level leaves out what an advisor or a compaction used, but that is billed too.
        exchange.other_usage = [
            (step.get("model"), read_usage(step))
            for step in usage.get("iterations") or ()
            if step.get("type") in ("advisor_message", "compaction")
        ]

    def merge_stream(self, events: Sequence[Json], done: bool) -> dict[str, Any]:
        body: dict[str, Any] = {"usage": {}}
        blocks: dict[int, dict[str, Any]] = {}
        arguments: dict[int, str] = {}
        for event in events:
            match event:
                case {"type": "message_start", "message": message}:
                    body |= message
                case {"type": "content_block_start", "index": index, "content_block": block}:
                    blocks[index] = dict(block)
                case {"index": index, "delta": {"partial_json": piece}}:
                    arguments[index] = arguments.get(index, "") + piece
                case {"index": index, "delta": {"type": kind} as delta} if kind in _DELTAS:
                    name = _DELTAS[kind]
                    blocks[index][name] = (blocks[index].get(name) or "") + delta[name]
                case {"type": "message_delta", "delta": delta}:
                    # These counts are totals so far. They replace the first, and are not added.
                    counts = {k: v for k, v in (event.get("usage") or {}).items() if v is not None}
                    body |= {**delta, "usage": {**body["usage"], **counts}}
                case {"type": "error", "error": error}:
                    body["error"] = error
        for index, text in arguments.items():
            blocks[index]["input"] = ToolCall("", text).parsed_arguments
        body["content"] = list(blocks.values())
        if not body.get("stop_reason"):
            body.setdefault("error", {"message": BROKEN_STREAM})
        return body

    def is_token(self, event: Json) -> bool:
        return event.get("type") == "content_block_delta"

    def headers(self, key: str, environment: Mapping[str, str]) -> dict[str, str | None]:
        token = key or environment.get("ANTHROPIC_AUTH_TOKEN")
        return {
            "authorization": token and f"Bearer {token}",
            "x-api-key": key,  # As earlier SDKs sent it, which other servers of this API expect.
            "anthropic-version": "2023-06-01",
        }

    def request(
        self, model: str, messages: Sequence[ChatMessage], params: Json
    ) -> tuple[str, dict[str, Any]]:
        body = with_cap_as("max_tokens", params)
        thinking = (body.get("thinking") or {}).get("budget_tokens") or 0
        body.setdefault("max_tokens", self.default_cap + thinking)
        if stop := body.pop("stop", None):
            body["stop_sequences"] = [stop] if isinstance(stop, str) else stop
        if tools := body.get("tools"):
            body["tools"] = list(map(_tool, tools))
        if chosen := function_of(choice := body.get("tool_choice")):
            body["tool_choice"] = {"type": "tool", "name": chosen["name"]}
        elif isinstance(choice, str):
            body["tool_choice"] = {"type": _TOOL_CHOICES.get(choice, choice)}
        if wanted := body.pop("response_format", None):
            if "json_schema" not in wanted:
                raise self.refuse("a response_format without a schema")
            schema = {"type": "json_schema", "schema": wanted["json_schema"]["schema"]}
            body["output_config"] = {**body.get("output_config", {}), "format": schema}
        turns: list[dict[str, Any]] = []
        system: list[dict[str, Any]] = []
        for message in read_messages(messages):
            blocks = self._blocks(message.parts)
            role = "assistant" if message.role == "assistant" else "user"
            if message.is_system:
                system += blocks
            elif turns and turns[-1]["role"] == role:  # All of a turn's tool results go together.
                turns[-1]["content"] += blocks
            else:
                turns.append({"role": role, "content": blocks})
        opening = {"system": system} if system else {}
        return "/v1/messages", {**body, **opening, "model": model, "messages": turns}

    def _blocks(self, parts: Sequence[Part]) -> list[dict[str, Any]]:
        return [block for part in parts if (block := self._block(part))]

    def _block(self, part: Part) -> dict[str, Any] | None:
        match part:
            case Text(text, mark) if text:
                return {"type": "text", "text": text, **({"cache_control": mark} if mark else {})}
            case ToolCall(name, _, call_id):
                arguments = part.parsed_arguments or {}
                return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
            case ToolResult(text, call_id, _, is_error, files):
                content = self._blocks([Text(text), *files])
                result = {"type": "tool_result", "tool_use_id": call_id, "content": content}
                return {**result, "is_error": True} if is_error else result
            case File() if part.media_type.startswith("text/"):
                return self._block(Text(part.data.decode(errors="replace")))
            case File() | Link():
                return self._file(part)
            case Unknown(_, dict(raw)):
                return raw
        return None

    def _file(self, file: File | Link) -> dict[str, Any]:
        kind = "image" if file.media_type.startswith("image/") else "document"
        if kind == "document" and file.media_type != "application/pdf":
            raise self.refuse(f"a file of type {file.media_type}")
        if isinstance(file, Link):
            return {"type": kind, "source": {"type": "url", "url": file.url}}
        source = {"type": "base64", "media_type": file.media_type, "data": file.base64()}
        return {"type": kind, "source": source}


def read_usage(usage: Json) -> Usage:
    """A `usage` object. Its `input_tokens` leaves out those of the cache; ours includes them."""
    fresh = count(usage.get("input_tokens"))
    cached = count(usage.get("cache_read_input_tokens"))
    written = count(usage.get("cache_creation_input_tokens"))
    return Usage(
        tokens_in=None if fresh is None else fresh + (cached or 0) + (written or 0),
        tokens_out=count(usage.get("output_tokens")),
        cached=cached,
        cache_write=written,
        cache_write_1h=count((usage.get("cache_creation") or {}).get("ephemeral_1h_input_tokens")),
        reasoning=count((usage.get("output_tokens_details") or {}).get("thinking_tokens")),
        web_searches=count((usage.get("server_tool_use") or {}).get("web_search_requests")),
    ).reconciled()


def _tool(tool: Any) -> Any:
    if (function := function_of(tool)) is None:
        return tool
    schema = function.get("parameters") or {"type": "object", "properties": {}}
    return {**{k: v for k, v in function.items() if k != "parameters"}, "input_schema": schema}
