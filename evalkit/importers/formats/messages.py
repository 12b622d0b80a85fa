"""Other tools' chat messages as OpenAI's, which is the form that evaluators and models read."""

from collections.abc import Iterator
from typing import Any

from evalkit.core.values import to_text
from evalkit.models.providers import read_exchange

Message = dict[str, Any]

_CALLS = ("tool_call", "tool-call", "tool_use", "functionCall", "function_call")
_RESULTS = ("tool_call_response", "tool-result", "tool_result", "functionResult")
_NOT_SAID = ("reasoning", "thinking", "usage")


def chat(messages: Any) -> Any:
    """A list of messages in OpenAI's form. Anything else stays as it is."""
    if not (isinstance(messages, list) and all(isinstance(item, dict) for item in messages)):
        return messages
    return [converted for message in messages for converted in _converted(message)]


def as_input(messages: Any) -> Any:
    """A conversation as an input: the text of a lone user message, else the whole."""
    return read_exchange({"messages": chat(messages)}, None).input or None


def as_output(messages: Any) -> Any:
    """What the assistant said last: its text, else its tool calls."""
    replies = chat([messages] if isinstance(messages, dict) and "role" in messages else messages)
    for reply in reversed(replies if isinstance(replies, list) else []):
        if isinstance(reply, dict) and reply.get("role") in ("assistant", "model"):
            return reply.get("content") or reply.get("tool_calls") or reply.get("content")
    return None if messages == [] else messages


def tool_calls(messages: list[Message]) -> list[Message] | None:
    """The tools that were called in a conversation in OpenAI's form, in order."""
    return [call for message in messages for call in message.get("tool_calls", ())] or None


def _converted(message: Message) -> Iterator[Message]:
    if "role" not in message:
        yield message
        return
    content = message.get("parts", message.get("contents", message.get("content")))
    parts = [_part(part) for part in content] if isinstance(content, list) else []
    calls = [*(message.get("tool_calls") or ()), *(p for p in parts if p.get("type") in _CALLS)]
    results = [part for part in parts if part.get("type") in _RESULTS]
    if isinstance(content, list):
        content = _content([p for p in parts if p.get("type") not in (*_CALLS, *_RESULTS)])
    if content is not None or calls or not results:
        converted = {"role": message["role"], "content": content}
        if calls:
            converted["tool_calls"] = list(map(_call, calls))
        if message.get("tool_call_id"):
            converted["tool_call_id"] = message["tool_call_id"]
        yield converted
    for result in results:
        answer = _first(result, "response", "result", "output", "content")
        yield {"role": "tool", "tool_call_id": _call_id(result), "content": to_text(answer)}


def _part(part: Any) -> Message:
    if not isinstance(part, dict):
        return {"type": "text", "text": to_text(part)}
    kind = part.get("$type", part.get("type", "text" if "text" in part else None))
    if kind in ("text", "input_text", "output_text"):
        return {"type": "text", "text": _first(part, "text", "content")}
    return {**{key: value for key, value in part.items() if key != "$type"}, "type": kind}


def _content(parts: list[Message]) -> Any:
    """Text, or the parts themselves if some are pictures or of a kind that we do not know."""
    said = [part for part in parts if part["type"] not in _NOT_SAID]
    if any(part["type"] != "text" for part in said):
        return said
    return "".join(part["text"] or "" for part in said) if said else None


def _call(call: Message) -> Message:
    function = call.get("function")
    named = function if isinstance(function, dict) else call
    name = _first(named, "name", "toolName", "function")
    arguments = to_text(_first(named, "arguments", "input", "args"))
    return {
        "id": _call_id(call),
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


def _call_id(part: Message) -> Any:
    return _first(part, "callId", "call_id", "toolCallId", "tool_use_id", "id")


def _first(part: Message, *keys: str) -> Any:
    return next((part[key] for key in keys if part.get(key) is not None), None)
