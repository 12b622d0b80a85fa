"""Conversations: the one reader of every usual shape, and the chat form in which they are kept.

`read_messages` turns any provider's, framework's or data set's turns into `Message`s with typed
parts. `to_chat` writes those as OpenAI's chat messages, which is what results store, what targets
and evaluators are given, and what each `Provider` makes its request from.
"""

import dataclasses
import itertools
import json
import mimetypes
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, TypeVar

from evalkit.core.errors import InputError
from evalkit.core.files import PREFIX, STARTS, File, file_of_image, is_image
from evalkit.core.values import plain, to_text

ChatMessage = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Text:
    """Words. `cache_control` is Anthropic's mark for the end of a prefix to cache."""

    text: str
    cache_control: Any = None


@dataclass(frozen=True, slots=True)
class Thought:
    """A model's reasoning."""

    text: str


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A tool that the model asks the application to run.

    Attributes:
        arguments: As they were given: a value, JSON text, or None if they were not.
    """

    name: str
    arguments: Any = None
    id: str | None = None

    @property
    def parsed_arguments(self) -> Any:
        """The arguments as a value. Text that is not JSON stays text."""
        if not isinstance(self.arguments, str):
            return plain(self.arguments)
        try:
            return json.loads(self.arguments or "{}")
        except (ValueError, RecursionError):
            return self.arguments

    def to_chat(self) -> dict[str, Any]:
        """The call as an item of a chat message's `tool_calls`."""
        function = {"name": self.name, "arguments": to_text(self.arguments)}
        return {"id": self.id, "type": "function", "function": function}


@dataclass(frozen=True, slots=True)
class ToolResult:
    """What a tool returned, as text, and any files with it."""

    text: str
    call_id: str | None = None
    name: str | None = None
    is_error: bool = False
    files: tuple["File | Link", ...] = ()


@dataclass(frozen=True, slots=True)
class Link:
    """A file that the provider is to fetch, by its URL."""

    url: str
    media_type: str


@dataclass(frozen=True, slots=True)
class Unknown:
    """A part that only its own provider understands, such as a search that the server ran."""

    kind: str
    raw: Any


Part = Text | Thought | ToolCall | ToolResult | File | Link | Unknown
_Kind = TypeVar("_Kind")


@dataclass(frozen=True, slots=True)
class Message:
    """One turn. Its role is system, developer, user, assistant or tool, unless it had another."""

    role: str
    parts: tuple[Part, ...] = ()

    def parts_of(self, kind: type[_Kind]) -> list[_Kind]:
        """Its parts of one type."""
        return [part for part in self.parts if isinstance(part, kind)]

    @property
    def text(self) -> str | None:
        """What it says, or what its tool returned, without thoughts; None if it has no words."""
        texts = [part.text for part in self.parts if isinstance(part, Text | ToolResult)]
        # A model's pieces are of one text, and have their own spaces. Others' are paragraphs.
        return ("" if self.role == "assistant" else "\n").join(texts) if texts else None

    @property
    def thoughts(self) -> str:
        """The reasoning that came with it."""
        return "\n\n".join(part.text for part in self.parts_of(Thought) if part.text)

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The tools that it calls."""
        return self.parts_of(ToolCall)

    @property
    def files(self) -> list[File | Link]:
        """Its images, documents and audio, with those that a tool returned."""
        within = [file for result in self.parts_of(ToolResult) for file in result.files]
        return [*(part for part in self.parts if isinstance(part, File | Link)), *within]

    @property
    def is_system(self) -> bool:
        """Whether it holds instructions, and is no turn of the conversation."""
        return self.role in ("system", "developer")


# Reading

_ROLES = {
    **dict.fromkeys(("human", "user", "humanmessage", "request", "prompter"), "user"),
    **dict.fromkeys(("ai", "gpt", "model", "bot", "chatbot", "assistant"), "assistant"),
    **dict.fromkeys(
        ("aimessage", "aimessagechunk", "response", "chatgpt", "bard", "bing"), "assistant"
    ),
    **dict.fromkeys(("tool", "function", "observation", "toolmessage"), "tool"),
    **dict.fromkeys(("system", "systemmessage"), "system"),
}
_SPEAKER_AND_WORDS = tuple(
    itertools.product(("from", "speaker", "author", "sender"), ("content", "text", "utterance"))
)
_CALLS = frozenset(
    {"tool_call", "tool-call", "tool_use", "function_call", "functionCall", "custom_tool_call"}
    | {"function"}
)
_RESULTS = frozenset(
    {
        *("tool_result", "tool-result", "tool-return", "tool_call_response", "functionResult"),
        *("function_call_output", "custom_tool_call_output"),
    }
)
_TEXTS = frozenset({"text", "input_text", "output_text", "summary_text", "user-prompt", "refusal"})
_THOUGHTS = frozenset({"thinking", "reasoning", "reasoning_text"})
_FILES = frozenset(
    {"image", "image_url", "input_image", "file", "input_file", "document", "blob", "uri"}
    | {"audio", "input_audio", "video", "data"}
)
# Gemini and Bedrock have no `type`: a part is a dict with one of these keys.
_KIND_BY_KEY = {
    **dict.fromkeys(("functionCall", "function_call", "toolUse"), "tool_call"),
    **dict.fromkeys(("functionResponse", "function_response", "toolResult"), "tool_result"),
    **dict.fromkeys(("inlineData", "inline_data", "fileData", "file_data"), "file"),
    **{"image": "image", "document": "document", "video": "video", "audio": "audio"},
    "reasoningContent": "reasoning",
}
_ARGUMENTS = ("arguments", "args", "input", "kwargs", "parameters")
_CALL_ID = ("call_id", "callId", "tool_call_id", "toolCallId", "tool_use_id", "toolUseId", "id")
_SOURCE = ("url", "uri", "fileUri", "file_uri", "file_url", "file_data", "data", "bytes", "base64")
_FILE_KEYS = ("image_url", "input_audio", "file", "source", "inlineData", "inline_data")
_MEDIA_TYPE = ("media_type", "mediaType", "mime_type", "mimeType")


def read_messages(value: Any) -> list[Message]:
    """The turns of a conversation in any usual shape; none if the value is not one.

    It reads OpenAI's chat messages and Responses items; Anthropic's, Gemini's and Bedrock's turns;
    LangChain's, pydantic-ai's, OpenTelemetry's, Vercel's, Inspect's and Microsoft's messages; and
    ShareGPT's. Each may be a dict or that library's own object.
    """
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        return []
    if type(value) is list and all(map(_is_just_text, value)):  # Most are, and every call is read.
        return [Message(turn["role"], (Text(turn["content"]),)) for turn in value]
    turns = list(map(_as_turn, value if isinstance(value, Sequence) else plain(value) or ()))
    known = [turn for turn in turns if _role_of(turn) or _is_item(turn)]
    if not known or not all(isinstance(t, Mapping) for t in turns):
        return []
    if len(known) < len(turns) and not all(_role_of(turn) or "type" in turn for turn in turns):
        return []
    messages: list[Message] = []
    after_item = False  # The Responses API lists the pieces of one answer as items of their own.
    for turn in turns:
        is_item = _role_of(turn) is None
        try:
            read = list(_read_turn(turn))
        except InputError:
            raise
        except (AttributeError, LookupError, TypeError, ValueError):
            read = [Message(_role_of(turn) or "assistant", (Unknown("turn", turn),))]
        for message in read:
            follows = messages and messages[-1].role == message.role == "assistant"
            if follows and (is_item or after_item):
                message = Message("assistant", messages.pop().parts + message.parts)
            messages.append(message)
        after_item = is_item
    return messages


def read_input(value: Any) -> list[Message]:
    """A case's input as turns: a conversation as it is, else one turn of the user's."""
    if value is None:
        return []
    return read_messages(value) or [Message("user", tuple(split_files(value)))]


def read_parts(content: Any) -> list[Part]:
    """The parts of one turn's content."""
    if content is None:
        return []
    if isinstance(content, list | tuple):
        return [part for item in content for part in _read_part(_as_dict(item))]
    return list(_read_part(content)) if _is_part(content) else split_files(content)


def read_tool_call(call: Any) -> ToolCall:
    """A tool call in any usual shape, or just a tool's name.

    Raises:
        ValueError: If it has no name.
    """
    if isinstance(call, str):
        return ToolCall(call)
    call = _as_dict(call)
    if not isinstance(call, Mapping):
        raise ValueError(f"A tool call needs a `name`: {to_text(call)!s:.200}")
    wrapped = (call.get(key) for key in ("function", "custom", *_KIND_BY_KEY))
    named = next((item for item in map(_as_dict, wrapped) if isinstance(item, Mapping)), call)
    name = _first(named, "name", "toolName", "tool_name", "function")
    if not isinstance(name, str):
        raise ValueError(f"A tool call needs a `name`: {to_text(call)!s:.200}")
    call_id = _first(call, *_CALL_ID) or _first(named, *_CALL_ID)
    return ToolCall(name, _first(named, *_ARGUMENTS), call_id)


def split_files(value: Any) -> list[Part]:
    """Any value as text and files. A list of the two keeps its order.

    Of other values the text is their JSON, with `[file 1]` and so on for the files that follow it.
    """
    if type(value) is str and not value.startswith(STARTS):
        return [Text(value)]
    if file := _as_file(value):
        return [file]
    if isinstance(value, list | tuple) and any(map(_is_file_part, value)):
        return read_parts(value)
    files: list[File | Link] = []
    return [Text(to_text(mark_files(value, files)) or ""), *files]


def mark_files(value: Any, files: list[File | Link]) -> Any:
    """A value with `[file 1]` and so on in place of its files, which are added to a list."""
    found: File | Link | None = _as_file(value)
    if isinstance(value, Mapping) and (keys := [key for key in _FILE_KEYS if key in value]):
        kind = str(value.get("type") or keys[0])
        is_part = value.keys() <= {*keys, "type", "cache_control", "detail", "filename"}
        if is_part and (kind in _FILES or kind in _KIND_BY_KEY):
            found = _read_file(kind, value)
    if found:
        files += [found] * (found not in files)
        return f"[file {files.index(found) + 1}]"
    if isinstance(value, Mapping):
        return {key: mark_files(item, files) for key, item in value.items()}
    return [mark_files(item, files) for item in value] if isinstance(value, list | tuple) else value


def _as_file(value: Any) -> File | None:
    if isinstance(value, str):
        return File.of(value) if value.startswith(STARTS) else None
    if isinstance(value, bytes | bytearray):
        raise InputError(
            "Bytes cannot be sent to a model as they are. Wrap them in ek.File(...), or decode "
            "them if they are text."
        )
    if is_image(value):
        return file_of_image(value)
    return File(value) if isinstance(value, PurePath) else File.of(value)


def _is_file_part(item: Any) -> bool:
    if isinstance(item, Mapping):
        return _is_part(item) and item.get("type") in _FILES and _read_file("", item) is not None
    return isinstance(item, File | PurePath | bytes) or is_image(item) or _is_reference(item)


def _is_reference(value: Any) -> bool:
    return isinstance(value, str) and _as_file(value) is not None


def _is_part(value: Any) -> bool:
    return (
        isinstance(value, Mapping)
        and isinstance(value.get("type"), str)
        and (value["type"] in _TEXTS or value["type"] in _FILES)
    )


def _as_dict(value: Any) -> Any:
    """A library's own object as the dict that it stands for, with its fields not yet converted."""
    if isinstance(value, dict | str | File):
        if isinstance(value, dict) and isinstance(value.get("kwargs"), dict) and "lc" in value:
            return {"type": value["id"][-1], **value["kwargs"]}  # LangChain's serialized form.
        return value
    if hasattr(value, "model_dump"):
        return value.model_dump(exclude_none=True)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    return value


def _is_just_text(turn: Any) -> bool:
    return (
        type(turn) is dict
        and turn.get("role") in ("system", "user", "assistant")
        and type(content := turn.get("content")) is str
        and not content.startswith(STARTS)
        and (len(turn) == 2 or sum(value not in (None, []) for value in turn.values()) == 2)
    )


def _as_turn(value: Any) -> Any:
    match value:
        case [str(role), str(content)] if role in ("system", "human", "user", "ai", "assistant"):
            return {"role": role, "content": content}  # LangChain's pairs.
    return _as_dict(value)


def _role_of(turn: Any) -> str | None:
    if not isinstance(turn, Mapping):
        return None
    if isinstance(role := turn.get("role"), str):
        # A table of people has roles too. Only a known role may come with nothing to say.
        says = not turn.keys().isdisjoint(("content", "parts", "contents", "tool_calls"))
        if says and role.lower() in ("agent", "customer"):  # As A2A and help desks have it.
            return "assistant" if role.lower() == "agent" else "user"
        return _ROLES.get(role.lower(), role if says or role == "developer" else None)
    for key, content in (
        ("from", "value"),
        *_SPEAKER_AND_WORDS,
        ("type", "content"),
        ("type", "data"),
        ("kind", "parts"),
    ):
        if isinstance(turn.get(key), str) and content in turn:
            role = turn[key].strip().lower()
            return "assistant" if (key, role) == ("from", "function_call") else _ROLES.get(role)
    return "user" if turn.keys() == {"parts"} else None  # Gemini needs no role for one turn.


def _is_item(turn: Any) -> bool:
    """Whether it is a tool call or its result in the Responses API, which have no role."""
    return isinstance(turn, Mapping) and "call_id" in turn and "type" in turn


def _read_turn(turn: Mapping[str, Any]) -> Iterator[Message]:
    role = _role_of(turn)
    if role is None:
        role, parts = "assistant", list(_read_part(turn))
    elif turn.get("from") == "function_call":
        parts = [read_tool_call(ToolCall("", turn["value"]).parsed_arguments)]
    else:
        if isinstance(turn.get("data"), Mapping):  # LangChain's `messages_to_dict`.
            turn = turn["data"]
        yield from _system_prompts(turn)
        parts = _parts_of_turn(role, turn)
    # Anthropic, Gemini and Bedrock put tools' results in a turn of the user's.
    groups = itertools.groupby(parts, lambda part: isinstance(part, ToolResult))
    for is_result, group in groups if parts else [(False, iter(parts))]:
        if is_result:
            yield from (Message("tool", (result,)) for result in group)
        else:
            yield Message(role, tuple(group))


def _system_prompts(turn: Mapping[str, Any]) -> Iterator[Message]:
    """pydantic-ai keeps them among the parts of the user's turn."""
    for part in map(_as_dict, turn["parts"] if "kind" in turn and "parts" in turn else ()):
        if part.get("part_kind") == "system-prompt":
            yield Message("system", (Text(part["content"]),))


def _parts_of_turn(role: str, turn: Mapping[str, Any]) -> list[Part]:
    content = _first(turn, "parts", "contents", "content", "value", "text", "message", "utterance")
    parts = read_parts(content)
    if role == "tool" and not any(isinstance(part, ToolResult) for part in parts):
        return [_tool_result(content, turn)]
    if isinstance(thought := _first(turn, "reasoning_content", "reasoning"), str):
        parts.insert(0, Thought(thought))
    if refusal := turn.get("refusal"):
        parts.append(Text(str(refusal)))
    listed = _first(turn, "tool_calls", "toolCalls", "function_call")
    calls = [_call_or_unknown(call) for call in _listed(listed)]
    # LangChain lists an Anthropic model's calls both in the content and beside it.
    within = {part.id for part in parts if isinstance(part, ToolCall)} - {None}
    return parts + [call for call in calls if getattr(call, "id", None) not in within]


def _read_part(part: Any) -> Iterator[Part]:
    if not isinstance(part, Mapping):
        yield from split_files(part)
        return
    kind, body = _first(part, "$type", "type", "part_kind"), part
    if not isinstance(kind, str):
        key = next((key for key in _KIND_BY_KEY if isinstance(part.get(key), Mapping)), None)
        if key is not None:
            kind, body = _KIND_BY_KEY[key], part[key]
        elif "data" in part and _first(part, *_MEDIA_TYPE):
            kind = "file"
        elif isinstance(part.get("text"), str):
            kind = "thinking" if part.get("thought") else "text"
        else:
            yield from split_files(part["json"] if part.keys() == {"json"} else part)
            return
    if kind in _TEXTS:
        said = _first(body, "text", "content", "refusal")
        if isinstance(said, str):
            yield Text(said, part.get("cache_control"))
        else:
            yield from read_parts(said)
    elif kind in _THOUGHTS:
        yield _thought(body)
    elif kind in _CALLS:
        yield _call_or_unknown(part)
    elif kind in _RESULTS:
        yield _tool_result(_first(body, "response", "result", "output", "content"), body)
    elif kind in _FILES and (file := _read_file(kind, body)):
        yield file
    elif kind not in ("system-prompt", "usage"):
        yield Unknown(kind, part)


def _thought(body: Mapping[str, Any]) -> Thought:
    body = body.get("reasoningText") or body
    said = _first(body, "thinking", "reasoning", "text", "content", "summary") or body.get(
        "summary"
    )
    if not isinstance(said, str):
        said = "\n\n".join(
            part.text for part in read_parts(said) if isinstance(part, Text | Thought)
        )
    return Thought(said)


def _call_or_unknown(call: Any) -> ToolCall | Unknown:
    try:
        return read_tool_call(call)
    except ValueError:
        return Unknown("tool_call", call)


def _tool_result(content: Any, body: Mapping[str, Any]) -> ToolResult:
    items = content if isinstance(content, list) else []
    # A tool's own list of records is one value, and not a list of parts.
    are_parts = any(
        _is_part(item) or _is_file_part(item) or _is_bedrock_part(item) for item in items
    )
    parts = read_parts(content) if are_parts else [] if content is None else split_files(content)
    return ToolResult(
        "\n".join(part.text for part in parts if isinstance(part, Text)),
        _first(body, *_CALL_ID),
        _first(body, "name", "toolName", "tool_name"),
        is_error=bool(_first(body, "is_error", "isError", "error"))
        or body.get("status") == "error",
        files=tuple(part for part in parts if isinstance(part, File | Link)),
    )


def _is_bedrock_part(item: Any) -> bool:
    return isinstance(item, Mapping) and len(item) == 1 and item.keys() < {"text", "json", "image"}


def _read_file(kind: str, part: Mapping[str, Any]) -> File | Link | None:
    """The file in a part, whose fields may be one level down, under its type or `source`."""
    kind = kind or part["type"]
    inner = _first(part, kind, "source", "image_url", "file")
    fields = {**part, **inner} if isinstance(inner, Mapping) else {**part, "url": inner}
    source = _first(fields, *_SOURCE, "content")
    media_type = _first(fields, *_MEDIA_TYPE)
    if media_type is None and (ending := fields.get("format")):
        media_type = mimetypes.guess_type(f"file.{ending}")[0]
    if isinstance(source, str) and "://" in source[:12]:
        usual = "image/*" if "image" in kind else "application/pdf"
        return Link(source, media_type or mimetypes.guess_type(source)[0] or usual)
    if fields.get("type") == "text":  # Anthropic's plain documents are not in base64.
        source = str(source).encode()
    return File.of(source, media_type) or (None if isinstance(source, str) else _as_file(source))


def _first(fields: Mapping[str, Any], *keys: str) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def _listed(value: Any) -> Sequence[Any]:
    if value is None or isinstance(value, Mapping | str):
        return [value] if value else []
    return list(value) if isinstance(value, Iterable) else [value]


# Writing


def to_chat(messages: Iterable[Message], *, thoughts: bool = True) -> list[ChatMessage]:
    """Turns as OpenAI's chat messages, with any reasoning under `reasoning_content`."""
    return [_chat_message(message, thoughts) for message in messages]


def as_chat(value: Any) -> list[ChatMessage]:
    """A case's input as chat messages to send. Those that are in that form stay as they are."""
    if not (messages := read_messages(value)):
        return to_chat(read_input("" if value is None else value))
    turns = list(map(_as_turn, value))
    if not all(map(_is_chat_message, turns)):
        return to_chat(messages, thoughts=False)
    # Parquet and the SDK's objects fill a turn's absent fields with None, which APIs refuse.
    return [
        {k: v for k, v in turn.items() if v is not None or k == "content"} for turn in plain(turns)
    ]


def _is_chat_message(turn: Mapping[str, Any]) -> bool:
    def is_chat_part(part: Any) -> bool:
        if not (isinstance(part, Mapping) and isinstance(kind := part.get("type"), str)):
            return False
        if kind in ("image_url", "input_audio", "file"):
            return (
                isinstance(part.get(kind), Mapping) and PREFIX not in str(plain(part[kind]))[:400]
            )
        return (
            kind in ("text", "refusal")
            or kind not in _TEXTS | _THOUGHTS | _CALLS | _RESULTS | _FILES
        )

    content, calls = turn.get("content"), _listed(turn.get("tool_calls"))
    return (
        turn.get("role") in ("system", "developer", "user", "assistant", "tool", "function")
        and turn.keys().isdisjoint(("parts", "contents"))
        and all(isinstance(call, Mapping) and "args" not in call for call in calls)
        and (
            content is None
            or (isinstance(content, str) and not _is_reference(content))
            or (not isinstance(content, Mapping) and all(map(is_chat_part, _listed(content))))
        )
    )


def to_input(messages: Sequence[Message]) -> Any:
    """A conversation as an `input` column holds it: a lone question is just its text."""
    match messages:
        case [Message("user", (Text(text, _),))]:
            return text
    return to_chat(messages) or None


def new_tool_calls(messages: Any, input: Any = None) -> list[ToolCall]:
    """The tool calls in a conversation, less those of the turns that the case began with."""
    calls = [call for message in read_messages(messages) for call in message.tool_calls]
    for earlier in (call for message in read_messages(input) for call in message.tool_calls):
        same = (
            c
            for c in calls
            if (c.name, c.parsed_arguments) == (earlier.name, earlier.parsed_arguments)
        )
        if found := next(same, None):
            calls.remove(found)
    return calls


def chat_part(part: Part) -> dict[str, Any]:
    """Text or a file as a part of a chat message's content."""
    match part:
        case Text(text, mark):
            return {"type": "text", "text": text, **({"cache_control": mark} if mark else {})}
        case Unknown(_, raw):
            return dict(plain(raw)) if isinstance(raw, Mapping) else chat_part(Text(str(raw)))
    assert isinstance(part, File | Link)
    family, _, subtype = part.media_type.partition("/")
    if family == "audio" and isinstance(part, File):
        audio = {"data": part.base64(), "format": "mp3" if subtype == "mpeg" else subtype}
        return {"type": "input_audio", "input_audio": audio}
    if family == "text" and isinstance(part, File):  # The chat API takes no such file as a file.
        return chat_part(Text(part.data.decode(errors="replace")))
    url = part.url if isinstance(part, Link) else part.data_url()
    if family == "image":
        return {"type": "image_url", "image_url": {"url": url}}
    name = f"file{mimetypes.guess_extension(part.media_type) or ''}"
    return {"type": "file", "file": {"filename": name, "file_data": url}}


def _chat_message(message: Message, thoughts: bool) -> ChatMessage:
    if (
        len(message.parts) == 1
        and type(part := message.parts[0]) is Text
        and not part.cache_control
    ):
        return {"role": message.role, "content": part.text}  # Most are, and every call has two.
    chat: ChatMessage = {"role": message.role}
    said: list[Part] = [p for p in message.parts if not isinstance(p, Thought | ToolCall)]
    if results := message.parts_of(ToolResult):
        chat["tool_call_id"] = results[0].call_id
        said = [Text(results[0].text), *results[0].files]
    if all(isinstance(part, Text) and not part.cache_control for part in said):
        chat["content"] = message.text
    else:
        chat["content"] = list(map(chat_part, said))
    if thoughts and message.thoughts:
        chat["reasoning_content"] = message.thoughts
    if calls := message.tool_calls:
        chat["tool_calls"] = [call.to_chat() for call in calls]
    return chat
