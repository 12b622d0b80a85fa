"""A log or a result as the conversation that a person would read."""

import json
from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from contextlib import suppress
from typing import Any

from evalkit.core.files import File
from evalkit.core.message import (
    Link,
    Message,
    Part,
    Text,
    Thought,
    ToolCall,
    ToolResult,
    Unknown,
    read_messages,
    read_parts,
    split_files,
)
from evalkit.core.thoughts import split_thoughts
from evalkit.core.values import Row, plain, to_text
from evalkit.display.formats import counted
from evalkit.models.providers import read_exchange

# The files that a page has been told of, by their reference, for when it asks for one's bytes.
ShownFiles = MutableMapping[str, File]

_NAME_LETTERS, _LEAST_TURN_LETTERS, _MOST_FILES = 200, 300, 20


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


def transcript(row: Row) -> list[Message]:
    """The turns of a decoded row: what was sent, then the answer."""
    if "parent_id" in row and row["kind"] != "model":  # A step, in which nobody speaks.
        return [as_turn(name, row[name]) for name in ("input", "output") if row[name] is not None]
    sent, reply = _exchange(row)
    recorded = read_messages(row.get("messages"))
    turns = list(map(_thoughts_apart, recorded or sent or asked(row.get("input"))))
    # What an application sent to its model need not hold all that the application was given.
    if recorded and (given := asked(row.get("input"))[-1:]) and not _holds(recorded, given[0]):
        turns.insert(0, Message("input", given[0].parts))
    *earlier, answer = answered(row.get("output"))
    turns += earlier
    # A result's `messages` may already hold its answer and its calls.
    known = [part for turn in turns[-2:] if turn.role == "assistant" for part in turn.parts]
    said = any(turn.role == "assistant" and turn.text == answer.text for turn in turns[-2:])
    parts = [*([] if answer.thoughts else reply.parts_of(Thought)), *answer.parts]
    parts = [part for part in parts if not (recorded and (said or part in known))]
    made = read_messages([{"role": "assistant", "tool_calls": row.get("tool_calls")}])
    shown = [_same_call(call) for turn in (*recorded, answer) for call in turn.tool_calls]
    calls = made[0].tool_calls or reply.tool_calls
    unshown = tuple(call for call in calls if _same_call(call) not in shown)
    if unshown and recorded and turns[-1].role == "assistant" and said:  # They led to the answer.
        return [*turns[:-1], Message("assistant", unshown), turns[-1]]
    parts += unshown
    return [*turns, Message("assistant", tuple(parts))] if parts else turns


def asked(value: Any) -> list[Message]:
    """An input as turns."""
    return read_messages(value) or ([] if value is None else [as_turn("user", value)])


def answered(value: Any) -> list[Message]:
    """An output as turns, of which there is at least one. It may be tool calls, or hold some."""
    given = _parsed(value) if isinstance(value, str) and value[:1] in ("[", "{") else value
    if isinstance(given, dict | list):
        items = given if isinstance(given, list) else [given]
        turns = read_messages(items) or [Message("assistant", tuple(read_parts(items)))]
        last = turns[-1]
        if last.role == "assistant" and (last.tool_calls or last.thoughts or len(turns) > 1):
            return list(map(_thoughts_apart, turns))
    return [_thoughts_apart(as_turn("assistant", value))]


def as_turn(role: str, value: Any) -> Message:
    """Any value as one turn: its text, or its JSON indented, and the files in it."""
    parts = [] if value is None else split_files(value)
    if parts and isinstance(value, dict | list) and isinstance(first := parts[0], Text):
        parts[0] = Text(readable(_parsed(first.text)))
    return Message(role, tuple(parts))


def as_text(turn: Message) -> str:
    """A turn without its thoughts, with a line for each tool call and file."""
    calls = (f"{call.name}({to_text(call.parsed_arguments) or ''})" for call in turn.tool_calls)
    files = (f"[{file.media_type}]" for file in turn.files)
    return "\n".join(filter(None, [_words(turn), *files, *calls]))


def as_asked(value: Any) -> str:
    """An input as text, with a line for each turn if it is a conversation."""
    turns = asked(value)
    return "\n".join(f"{turn.role}: " * (len(turns) > 1) + as_text(turn) for turn in turns)


def last_asked(value: Any) -> str:
    """What tells an input from others at a glance. Conversations tend to begin alike."""
    turns = asked(value)
    return "".join(map(as_text, [turn for turn in turns if turn.role == "user"][-1:] or turns[-1:]))


def last_answered(value: Any) -> str:
    """An output as text, without thoughts."""
    return as_text(answered(value)[-1])


def turn_records(
    turns: Sequence[Message], budget: int, files: ShownFiles, longest: int = 40_000
) -> list[dict[str, Any]]:
    """A conversation as plain data of about `budget` characters. A long one loses its middle."""
    if (half := budget // _LEAST_TURN_LETTERS // 2) < len(turns) / 2:
        gap = Message("…", (Text(f"[{counted(len(turns) - 2 * half, 'turn')} left out]"),))
        turns = [*turns[:half], gap, *turns[-half:]]
    limit = _fair_share([len(text) for turn in turns for text in _texts(turn)], budget)
    return [turn_record(turn, min(limit, longest), files) for turn in turns]


def turn_record(turn: Message, limit: int, files: ShownFiles) -> dict[str, Any]:
    """A turn as plain data, with each text clipped to `limit`, and without what it lacks."""
    words, thoughts, *arguments = (clipped(text, limit) for text in _texts(turn))
    names = (clipped(call.name, _NAME_LETTERS) for call in turn.tool_calls)
    result = next(iter(turn.parts_of(ToolResult)), ToolResult(""))
    extras = {
        "thoughts": thoughts,
        "tool_calls": [{"name": n, "arguments": a} for n, a in zip(names, arguments, strict=True)],
        "files": file_records(turn.files, files),
        "name": clipped(result.name, _NAME_LETTERS),
        "failed": result.is_error,
    }
    record = {"role": clipped(turn.role, _NAME_LETTERS), "text": words}
    return record | {name: value for name, value in extras.items() if value}


def file_records(found: Iterable[File | Link], files: ShownFiles) -> list[dict[str, str]]:
    """Files as plain data, which names their bytes but does not hold them."""
    records = []
    for file in list(dict.fromkeys(found))[:_MOST_FILES]:
        if isinstance(file, Link):
            records.append({"type": file.media_type, "url": clipped(file.url, 2 * _NAME_LETTERS)})
        else:
            files[file.reference] = file
            records.append({"type": file.media_type, "reference": file.reference})
    return records


def _exchange(row: Row) -> tuple[list[Message], Message]:
    """The turns of a log's request, and its reply. Stored bodies are often cut short, or absent."""
    request, response = _parsed(row.get("request")), row.get("response")
    request = request if isinstance(request, dict) else None
    if not (request or response):
        return [], Message("assistant")
    exchange = read_exchange(request, response)
    with suppress(AttributeError, LookupError, TypeError, ValueError, NotImplementedError):
        return exchange.api.conversation(exchange.request), exchange.answer
    return [], exchange.answer


def _thoughts_apart(turn: Message) -> Message:
    """A model's turn, with any thoughts that it wrote into its text as parts of their own."""
    if turn.role != "assistant" or not (text := turn.text):
        return turn
    thoughts, answer = split_thoughts(text)
    if answer == text:
        return turn
    others: list[Part] = [part for part in turn.parts if not isinstance(part, Text)]
    return Message(turn.role, (Thought(thoughts), Text(answer), *others))


def _holds(turns: Sequence[Message], turn: Message) -> bool:
    files = {file for other in turns for file in other.files}
    return files >= {*turn.files} and any((turn.text or "") in (one.text or "") for one in turns)


def _same_call(call: ToolCall) -> tuple[str, Any]:
    return call.name, call.parsed_arguments


def _words(turn: Message) -> str:
    unknown = (f"[{part.kind}] {to_text(part.raw)}" for part in turn.parts_of(Unknown))
    return "\n".join(filter(None, [turn.text, *unknown]))


def _texts(turn: Message) -> Iterator[str]:
    yield from (_words(turn), turn.thoughts)
    yield from (readable(call.parsed_arguments) for call in turn.tool_calls)


def _fair_share(lengths: list[int], budget: int) -> int:
    """The length to which the longest texts must be cut for all to fit."""
    for place, length in enumerate(sorted(lengths)):
        if length > (share := budget // (len(lengths) - place)):
            return share
        budget -= length
    return max(lengths, default=0)


def _parsed(value: Any) -> Any:
    """The value that a text holds as JSON, or the text itself."""
    with suppress(ValueError, TypeError, RecursionError):
        return json.loads(value)
    return value
