"""A log or a result as the conversation that a person would read."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from evalkit.core.values import plain, to_text
from evalkit.display.formats import counted

_NAME_LETTERS = 200


@dataclass(frozen=True)
class ToolCall:
    """A tool's name, and its arguments as text."""

    name: str
    arguments: str


@dataclass(frozen=True)
class Turn:
    """One message. `role` is as recorded: system, user, assistant, tool or any other."""

    role: str
    text: str
    tool_calls: list[ToolCall] = field(default_factory=list)


def readable(value: Any) -> str:
    """Text as it is, nothing as an empty text, and any other value as indented JSON."""
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(plain(value), indent=2, ensure_ascii=False)


def clipped(value: Any, limit: int) -> str:
    """A value as text. A long one keeps its start and its end, where the answer tends to be."""
    text = readable(plain(value))
    gap = f"\n[… {len(text) - limit:,} characters left out …]\n"
    if len(text) <= limit + len(gap):
        return text
    return text[: limit // 2] + gap + text[len(text) - limit // 2 :]


def as_asked(value: Any) -> str:
    """An input as text, with a line for each turn if it is a conversation."""
    turns = _input(value)
    return "\n".join(
        turn.text if len(turns) == 1 else f"{turn.role}: {turn.text}" for turn in turns
    )


def last_asked(value: Any) -> str:
    """What tells an input from others at a glance. Conversations tend to begin alike."""
    asked = [turn.text for turn in _conversation(value) if turn.role == "user"]
    return asked[-1] if asked else to_text(value) or ""


def abridged(turns: Sequence[Turn], most: int) -> list[Turn]:
    """A conversation that, if it has more than `most` turns, loses its middle."""
    half = most // 2
    if len(turns) <= most:
        return list(turns)
    gap = Turn("…", f"[{counted(len(turns) - 2 * half, 'turn')} left out]")
    return [*turns[:half], gap, *turns[-half:]]


def turn_records(turns: Sequence[Turn], limit: int) -> list[dict[str, Any]]:
    """Turns as plain data for a page, with each text clipped to `limit`."""
    return [
        {
            "role": clipped(turn.role, _NAME_LETTERS),
            "text": clipped(turn.text, limit),
            "tool_calls": [
                {
                    "name": clipped(call.name, _NAME_LETTERS),
                    "arguments": clipped(call.arguments, limit),
                }
                for call in turn.tool_calls
            ],
        }
        for turn in turns
    ]


def transcript(row: Mapping[str, Any]) -> list[Turn]:
    """The turns of a decoded log or result: what was sent, then the answer."""
    turns = _conversation(row.get("messages")) or _request(row) or _input(row.get("input"))
    shown = [call for turn in turns for call in turn.tool_calls]
    calls = [call for call in map(_tool_call, _listed(row.get("tool_calls"))) if call not in shown]
    answer = Turn("assistant", readable(row.get("output")), calls or _response_calls(row))
    # A result's `messages` may already end with its answer.
    if row.get("messages") and turns and any(_says(turn, answer.text) for turn in turns[-2:]):
        answer = Turn("assistant", "", answer.tool_calls)
    return [*turns, answer] if answer.text or answer.tool_calls else turns


def _says(turn: Turn, text: str) -> bool:
    return turn.role == "assistant" and turn.text == text


def _input(value: Any) -> list[Turn]:
    return _conversation(value) or ([] if value is None else [Turn("user", readable(value))])


def _request(row: Mapping[str, Any]) -> list[Turn]:
    body = _parsed(row.get("request"))
    if not isinstance(body, dict):
        return []
    turns = _conversation(body.get("messages")) or _input(body.get("input"))
    system = body.get("instructions") or body.get("system")
    return [Turn("system", _content(system)), *turns] if system and turns else turns


def _response_calls(row: Mapping[str, Any]) -> list[ToolCall]:
    body = _parsed(row.get("response"))
    if not isinstance(body, dict):
        return []
    choices = [
        item.get("message") for item in _listed(body.get("choices")) if _has(item, "message")
    ]
    replies = _conversation(choices[:1]) or _conversation(body.get("output"))
    return [call for turn in replies or _conversation([body]) for call in turn.tool_calls]


def _conversation(messages: Any) -> list[Turn]:
    """The turns of a list of chat messages or Responses items; none for any other value."""
    items = messages if isinstance(messages, list) else []
    if not any(_has(item, "role") or _has(item, "call_id") for item in items):
        return []
    return [_turn(item) for item in items]


def _turn(item: Any) -> Turn:
    if not isinstance(item, dict):
        return Turn("user", readable(item))
    if item.get("type") == "function_call":
        return Turn("assistant", "", [_tool_call(item)])
    if item.get("type") == "function_call_output":
        return Turn("tool", _content(item.get("output")))
    if "role" not in item:
        return Turn(str(item.get("type", "user")), readable(item))
    content = item.get("content")
    calls = _listed(item.get("tool_calls")) + list(filter(_is_tool_use, _listed(content)))
    return Turn(str(item["role"]), _content(content), [_tool_call(call) for call in calls])


def _content(content: Any) -> str:
    if not isinstance(content, list):
        return readable(content)
    return "\n".join(_part(part) for part in content if not _is_tool_use(part))


def _part(part: Any) -> str:
    if not _has(part, "type"):
        return readable(part)
    # Images and audio are named, not shown: they are megabytes of base64, or a remote address.
    return _content(part.get("text", part.get("content", f"[{part['type']}]")))


def _tool_call(call: Any) -> ToolCall:
    if _has(call, "function"):
        call = call["function"]
    if not _has(call, "name"):
        return ToolCall(call, "") if isinstance(call, str) else ToolCall("tool", readable(call))
    given = (call[key] for key in ("arguments", "args", "input", "kwargs") if key in call)
    return ToolCall(str(call["name"]), readable(_parsed(next(given, None))))


def _is_tool_use(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "tool_use"


def _has(value: Any, key: str) -> bool:
    return isinstance(value, dict) and key in value


def _listed(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [] if value is None else [value]


def _parsed(value: Any) -> Any:
    """The value that a text holds as JSON, or the text itself: bodies are often cut short."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value
