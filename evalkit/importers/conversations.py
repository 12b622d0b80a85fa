"""The conversations among cases. The assistant's last turn is the answer, and is never sent."""

import ast
import dataclasses
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from evalkit.core.message import Message, ToolCall, ToolResult, read_messages, to_chat
from evalkit.core.thoughts import without_thoughts
from evalkit.core.values import plain, to_text

# The fields that hold the turns in fine-tuning files and in requests.
FIELDS = ("messages", "conversations", "contents", "conversation")
_SYSTEM_FIELDS = ("system", "systemInstruction", "system_instruction")
_CHAT_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_MAY_BE_TURNS = re.compile(r"""\s*[\[{(].*?["'](role|from|type|parts|speaker|human)["']""", re.S)


class Conversation(NamedTuple):
    """A conversation that was found in a value.

    Attributes:
        turns: As chat messages. Those that came in that form are kept as they were given.
        converted: Whether it came in another form.
        beside: The other entries of a dict that wrapped it.
    """

    turns: list[Any]
    converted: bool
    beside: Mapping[str, Any]

    def with_system(self, fields: Mapping[str, Any]) -> "Conversation":
        """With the instructions that some formats keep beside the turns, if it has none."""
        given = next((fields[name] for name in _SYSTEM_FIELDS if name in fields), None)
        if not to_text(given) or read_messages(self.turns[:1])[0].is_system:
            return self
        given = (isinstance(given, str) and _parsed(given)) or given
        content = given.get("parts") if isinstance(given, Mapping) else given
        system = to_chat(read_messages([{"role": "system", "content": content}]))
        return self._replace(turns=[*system, *self.turns])

    def split(self) -> tuple[list[Any], list[Message]]:
        """The turns that ask, and those of the assistant with which it ends."""
        asked = len(self.turns)
        while asked and read_messages([self.turns[asked - 1]])[0].role == "assistant":
            asked -= 1
        # A lone greeting answers nothing.
        return (
            (self.turns[:asked], read_messages(self.turns[asked:])) if asked else (self.turns, [])
        )

    @property
    def is_marked_as_prefill(self) -> bool:
        """Whether its last turn is one to go on from, as DeepSeek, Mistral and Kimi mark it."""
        last = self.turns[-1]
        return isinstance(last, Mapping) and True in (last.get("prefix"), last.get("partial"))


def find_conversation(value: Any) -> Conversation | None:
    """The conversation in a value of any usual shape: also wrapped, or as JSON text."""
    turns, beside = _unwrapped(value)
    if not (messages := read_messages(turns)):
        return None
    if all(map(_is_chat_message, turns)):
        return Conversation(list(turns), not _is_same(turns, value), beside)
    if any(message.role == "user" and message.parts for message in messages):
        return Conversation(to_chat(_with_call_ids(messages), thoughts=False), True, beside)
    return None


def unreadable_turn(value: Any) -> Any:
    """Of a value that is no conversation only because of some turn, that turn. Else None."""
    turns = [turn for turn in _unwrapped(value)[0] if isinstance(turn, Mapping)]
    # Records of other things have roles and senders too, but nothing that an assistant says.
    said = [(turn, next(iter(read_messages([turn])), None)) for turn in turns]
    if any(message and message.role == "assistant" and message.text for _, message in said):
        return next((turn for turn, message in said if not (message and message.parts)), None)
    return None


def answer_of(reply: list[Message]) -> tuple[str | None, list[dict[str, Any]] | None]:
    """What the assistant's turns say last, without thoughts, and the tools that they call."""
    texts = [text for message in reply if (text := without_thoughts(message.text or "")).strip()]
    calls = [
        {"name": call.name, "arguments": call.parsed_arguments}
        for message in reply
        for call in message.tool_calls
    ]
    return texts[-1] if texts else None, calls or None


def _parsed(text: str) -> Any:
    if _MAY_BE_TURNS.match(text):
        # pandas writes a list to a CSV file as Python does.
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(text.strip())
    return None


def _unwrapped(value: Any) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """The list in a value that may be of turns, and the other entries of a dict around it."""
    beside = {}
    if isinstance(value, str):
        value = _parsed(value)
    if isinstance(value, Mapping):
        # Beside other entries, a `conversation` is more likely a thing to ask about.
        names = FIELDS[:-1] if len(value) > 1 else (*FIELDS, "turns", "chat", "dialog", "dialogue")
        name = next((name for name in names if name in value), None)
        beside = {key: item for key, item in value.items() if name and key != name}
        value = value[name] if name else [value] if "role" in value else None
    if isinstance(value, np.ndarray) and value.dtype.kind == "O":  # A list that was in Parquet.
        value = plain(value)
    if not isinstance(value, list | tuple):
        return [], beside
    if value and all(
        isinstance(each, list) and each and not isinstance(each[0], str) for each in value
    ):
        # One list within a list, or several with only questions, as in BFCL.
        turns = list(itertools.chain(*value))
        if len(value) == 1 or all(message.role != "assistant" for message in read_messages(turns)):
            return turns, beside
    return value, beside


def _is_chat_message(turn: Any) -> bool:
    fields = turn if isinstance(turn, Mapping) else plain(turn)
    return (
        isinstance(fields, Mapping)
        and fields.get("role") in _CHAT_ROLES
        and all(fields.get(other) is None for other in ("parts", "contents", "text", "message"))
    )


def _is_same(turns: Any, given: Any) -> bool:
    return turns is given or (isinstance(given, np.ndarray) and turns == plain(given))


def _with_call_ids(messages: list[Message]) -> Iterator[Message]:
    """ShareGPT and Gemini pair a tool's call and its result by order. The chat API needs ids."""
    numbers, unanswered = itertools.count(1), []
    for message in messages:
        parts = []
        for part in message.parts:
            ids = {}
            if isinstance(part, ToolCall) and part.id is None:
                ids["id"] = f"call_{next(numbers)}"
                unanswered.append(ids["id"])
            elif isinstance(part, ToolResult) and part.call_id is None and unanswered:
                ids["call_id"] = unanswered.pop(0)
            parts.append(dataclasses.replace(part, **ids) if ids else part)  # type: ignore[type-var]
        yield Message(message.role, tuple(parts))
