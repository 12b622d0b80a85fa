"""The times, counts and conversations of other tools' files, as our columns hold them."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from evalkit.core.message import (
    ChatMessage,
    Part,
    Text,
    Thought,
    ToolCall,
    ToolResult,
    read_messages,
    read_parts,
)
from evalkit.core.values import Row
from evalkit.models.providers import CHAT


def instant(value: str | float | None) -> datetime | None:
    """A time from ISO text or Unix seconds. One without a zone is in UTC."""
    if value is None or value == "":
        return None
    if not isinstance(value, str):
        return datetime.fromtimestamp(value, UTC)
    moment = datetime.fromisoformat(value)
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


def elapsed_ms(start: datetime | None, end: datetime | None) -> float | None:
    """The milliseconds between two times, if both are known."""
    return milliseconds((end - start).total_seconds()) if start and end else None


def milliseconds(seconds: float | None) -> float | None:
    """Seconds as milliseconds."""
    return None if seconds is None else round(float(seconds) * 1000, 6)


def total(counts: Iterable[float | None]) -> Any:
    """The sum of the counts that are known, or None if none is."""
    known = [count for count in counts if count is not None]
    return sum(known) if known else None


def result_messages(turns: Iterable[Row]) -> list[ChatMessage]:
    """Turns as the chat messages of a result.

    Its id and its case's version are digests of this text. So, unlike `to_chat`, this must always
    write the same keys in the same order, and keep a picture or an unknown part as it was given.
    """
    chat: list[ChatMessage] = []
    for turn in turns:
        content = turn.get("contents", turn.get("content"))
        listed = content if isinstance(content, list) else []
        parts = [(given, part) for given in listed for part in read_parts([given])]
        results = [part for _, part in parts if isinstance(part, ToolResult)]
        calls = [call.to_chat() for each in read_messages([turn]) for call in each.tool_calls]
        content = _said(parts) if isinstance(content, list) else content
        if content is not None or calls or not results:
            more = {"tool_calls": calls, "tool_call_id": turn.get("tool_call_id")}
            chat.append({"role": turn["role"], "content": content})
            chat[-1] |= {name: value for name, value in more.items() if value}
        chat += [{"role": "tool", "tool_call_id": r.call_id, "content": r.text} for r in results]
    return chat


def _said(parts: list[tuple[Any, Part]]) -> Any:
    said = [
        {"type": "text", "text": part.text}
        if isinstance(part, Text)
        else {k: v for k, v in given.items() if k != "$type"}
        | {"type": given.get("$type", given.get("type"))}
        for given, part in parts
        if not isinstance(part, Thought | ToolCall | ToolResult)
    ]
    if any(part["type"] != "text" for part in said):
        return said
    return "".join(part["text"] for part in said) if said else None


def result_input(asked: Any) -> Any:
    """A result's `input`: text as it is, the text of a lone question, or else the messages."""
    messages = result_messages(asked) if isinstance(asked, list) else asked
    return CHAT.input({"messages": messages}) or None


def result_output(messages: list[ChatMessage]) -> Any:
    """What the assistant said last: its text, else its tool calls."""
    last = next((each for each in reversed(messages) if each["role"] == "assistant"), None)
    if last is None:
        return messages or None
    return last["content"] or last.get("tool_calls") or last["content"]


def tool_calls(messages: list[ChatMessage]) -> list[Row] | None:
    """The tools that some chat messages call, in order."""
    return [call for message in messages for call in message.get("tool_calls", ())] or None
