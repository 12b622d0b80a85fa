"""A stream of server-sent events, put together into the reply that it spells out."""

import json
import re
from typing import Any

CUT_OFF = "The stream ended before the reply was complete."
_DATA_LINE = re.compile(r"^data: ?([^\r\n]*)", re.MULTILINE)


def is_stream(text: str) -> bool:
    """Whether a response body is a stream of events."""
    return text.lstrip().startswith(("data:", "event:", ":"))


def merge_stream(text: str) -> dict[str, Any]:
    """The body that the same call would have returned unstreamed.

    It has an `error` if the stream reports one or stops early.
    """
    lines = _DATA_LINE.findall(text)
    events = [event for line in lines if (event := _read_event(line))]
    if any(str(event.get("type")).startswith("response.") for event in events):
        return _merge_response(events)
    return _merge_chat(events, done="[DONE]" in lines)


def has_token(text: str) -> bool:
    """Whether a stream so far holds anything generated: text, reasoning or a tool call."""
    return any(_is_token(_read_event(line)) for line in _DATA_LINE.findall(text))


def _is_token(event: dict[str, Any]) -> bool:
    match event:
        case {"type": str(kind), "delta": piece}:
            return kind.endswith(".delta") and bool(piece)
        case {"choices": [{"delta": dict(delta)}, *_]}:
            return any(piece for key, piece in delta.items() if key != "role")
        case {"choices": [{"text": piece}, *_]}:
            return bool(piece)
    return False


def _read_event(line: str) -> dict[str, Any]:
    try:
        event = json.loads(line)
    except ValueError:  # The end marker, or a line that was cut off.
        return {}
    return event if isinstance(event, dict) else {}


def _merge_response(events: list[dict[str, Any]]) -> dict[str, Any]:
    body: dict[str, Any] = {}
    pieces = []
    for event in events:
        if "response" in event:
            body = {
                **event["response"],
                "error": event["response"].get("error") or body.get("error"),
            }
        elif event.get("type") == "response.output_text.delta":
            pieces.append(event["delta"])
        elif event.get("type") == "error" or event.get("error"):
            body["error"] = event.get("error") or event
    if body.get("status") in (None, "queued", "in_progress"):
        content = [{"type": "output_text", "text": "".join(pieces)}]
        body["output"] = [{"type": "message", "content": content}] if pieces else []
        body["error"] = body.get("error") or {"message": CUT_OFF}
    return body


def _merge_chat(chunks: list[dict[str, Any]], *, done: bool) -> dict[str, Any]:
    body: dict[str, Any] = {}
    choices: dict[int, dict[str, Any]] = {}
    for chunk in chunks:
        # The newest value wins: usage is a running total wherever it is sent more than once.
        body.update((key, value) for key, value in chunk.items() if value)
        for part in chunk.get("choices") or ():
            index = part.get("index") or 0
            _extend_choice(choices.setdefault(index, {"index": index, "message": {}}), part)
    for choice in choices.values():
        if calls := choice["message"].get("tool_calls"):
            choice["message"]["tool_calls"] = list(calls.values())
    body.pop("obfuscation", None)
    body.update(object="chat.completion", choices=[choices[index] for index in sorted(choices)])
    finished = choices and all(choice.get("finish_reason") for choice in choices.values())
    if not (done or finished):
        body.setdefault("error", {"message": CUT_OFF})
    return body


def _extend_choice(choice: dict[str, Any], part: dict[str, Any]) -> None:
    message = choice["message"]
    for key, piece in (part.get("delta") or {"content": part.get("text")}).items():
        if key == "tool_calls":
            for call in piece or ():
                _extend_tool_call(message.setdefault("tool_calls", {}), call)
        elif key in ("content", "refusal", "reasoning", "reasoning_content"):
            if isinstance(piece, str):
                message[key] = message.get(key, "") + piece
        elif piece is not None:
            message[key] = piece
    choice.update((key, part[key]) for key in ("finish_reason", "error") if part.get(key))


def _extend_tool_call(calls: dict[Any, dict[str, Any]], piece: dict[str, Any]) -> None:
    call = calls.setdefault(
        piece.get("index", piece.get("id")),
        {"id": piece.get("id"), "type": "function", "function": {"name": "", "arguments": ""}},
    )
    function = piece.get("function") or {}
    call["function"]["name"] = function.get("name") or call["function"]["name"]
    call["function"]["arguments"] += function.get("arguments") or ""
