"""Tells a model's thoughts from its answer."""

import json
import re
from typing import Any

from evalkit.core.message import read_messages

# A text with none of these has no thoughts.
THOUGHT_MARKS = ("<", "◁", "THINK]")
# These mark thoughts wherever they stand in a reply.
_OPENS = (
    r"<(?:\w+:)?think(?:ing)?>|\[THINK\]|◁think▷|<\|begin_of_thought\|>|<\|START_THINKING\|>"
    r"|<\|channel>thought|(?:<\|start\|>assistant)?<\|channel\|>analysis<\|message\|>"
)
_CLOSES = (
    r"</(?:\w+:)?think(?:ing)?>|\[/THINK\]|◁/think▷|<\|end_of_thought\|>|<\|END_THINKING\|>"
    r"|<channel\|>|(?:<\|start\|>assistant)?<\|channel\|>final<\|message\|>"
)
# These are also ordinary names of XML elements, so they mark thoughts only at a reply's start.
_LEADING = re.compile(
    r"\s*<(thoughts?|reasoning|scratchpad)>.*?(?:</\1>|\Z)", re.IGNORECASE | re.DOTALL
)
_MARK = re.compile(f"{_OPENS}|{_CLOSES}", re.IGNORECASE)
_CLOSE = re.compile(_CLOSES, re.IGNORECASE)
_CODE_OR_MARK = re.compile(
    rf"```.*?```|`[^`\n]*`|(?P<opens>{_OPENS})|(?P<closes>{_CLOSES})", re.IGNORECASE | re.DOTALL
)
# What some models put around the answer that follows their thoughts.
_AROUND_ANSWER = re.compile(
    r"<\|(?:return|end|(?:begin|end)_of_solution|(?:START|END)_RESPONSE)\|>"
)
# Where an assistant's message keeps its reasoning. Only the first name means nothing else.
_THOUGHT_FIELDS = ("reasoning_content", "reasoning", "reasoning_details", "thinking_blocks")
_PART_FIELDS = {
    *("type", "part_kind", "id", "index", "status", "provider_name", "provider_details", "extras"),
    *("text", "content", "summary", "thinking", "reasoning", "reasoningContent", "thought"),
    *("signature", "thoughtSignature", "thought_signature", "encrypted_content", "data"),
}
_WORD_BEFORE = re.compile(r"[^\W\d] $")
_WORD_AFTER = re.compile(r" [a-z]|[.,;:?!](?:\s|$)")


def without_thoughts(text: str) -> str:
    """A reply's answer: its text without what `<think>` and the like enclose.

    Thoughts that are never closed run to the end. Those that are only closed run from the start,
    as when the chat template opened them. A text with no thoughts comes back as it is.

    >>> without_thoughts("<think>Oslo? No.</think> Bergen")
    'Bergen'
    """
    if not _may_think(text):
        return text
    start = 0
    while leading := _LEADING.match(text, start):
        start = leading.end()
    if not start and not _MARK.search(text):
        return text
    kept: list[str] = []
    position = start
    while found := _CODE_OR_MARK.search(text, position):
        position = found.end()
        if found.lastgroup is None or _is_mentioned(found):
            continue
        if _is_json(text[start:]):
            break
        if found.lastgroup == "closes":
            kept.clear()
        else:
            kept.append(text[start : found.start()])
            closed = _CLOSE.search(text, position)
            position = closed.end() if closed else len(text)
        start = position
    if not start:
        return text
    return _AROUND_ANSWER.sub("", "".join([*kept, text[start:]])).strip()


def each_without_thoughts(texts: list[str]) -> list[str]:
    """`without_thoughts` for many texts, of which often none has any."""
    return list(map(without_thoughts, texts)) if _may_think("".join(texts)) else texts


def has_thought_tag(text: str) -> bool:
    """Whether a text holds a tag such as `</think>`, be it only as a quotation."""
    return _MARK.search(text) is not None


def answer_only(value: Any) -> Any:
    """An output of any shape, such as a dict, a message or a list of parts, less its thoughts."""
    if isinstance(value, str):
        return without_thoughts(value)
    if type(value) is list or type(value) is tuple:
        return type(value)(answer_only(item) for item in value if not _is_thought(item))
    if type(value) is dict:
        apart = _THOUGHT_FIELDS if value.get("role") == "assistant" else _THOUGHT_FIELDS[:1]
        return {key: answer_only(item) for key, item in value.items() if key not in apart}
    if hasattr(value, "model_copy") and not isinstance(value, type):  # A pydantic model.
        texts = {name: item for name, item in value if isinstance(item, str)}
        answers = {name: without_thoughts(text) for name, text in texts.items()}
        return value if answers == texts else value.model_copy(update=answers)
    return value


def turns_without_thoughts(messages: Any) -> Any:
    """A conversation in the shape that it has, less the assistant's thoughts."""
    if not isinstance(messages, list | tuple):
        return messages

    def is_others(turn: Any) -> bool:
        return any(message.role != "assistant" for message in read_messages([turn]))

    pairs = ((turn, answer_only(turn)) for turn in messages if not _is_thought(turn))
    return [
        turn if answer is turn or answer == turn or is_others(turn) else answer
        for turn, answer in pairs
    ]


def _may_think(text: str) -> bool:
    return any(map(text.__contains__, THOUGHT_MARKS))


def _is_thought(part: Any) -> bool:
    """Whether an item is a provider's block of reasoning, and no record of the user's own."""
    if type(part) is not dict or not part.keys() <= _PART_FIELDS:
        return False
    kind = part.get("type") or part.get("part_kind")
    is_marked = part.get("thought") is True or "reasoningContent" in part
    return is_marked or kind in ("thinking", "redacted_thinking", "reasoning")


def split_thoughts(text: str) -> tuple[str, str]:
    """A reply's thoughts, without the marks around them, and its answer."""
    if (answer := without_thoughts(text)) == text:
        return "", text
    before, _, after = text.rpartition(answer) if answer else (text, "", "")
    # An answer that thoughts interrupt is not found whole, and then all of the text is kept.
    marks = rf"{_MARK.pattern}|{_AROUND_ANSWER.pattern}|</?(?:thoughts?|reasoning|scratchpad)>"
    return re.sub(marks, "", before + after, flags=re.IGNORECASE).strip(), answer


def _is_mentioned(mark: re.Match[str]) -> bool:
    """Whether the text speaks of a tag: in quotes, or as a word of a sentence."""
    text, (start, end) = mark.string, mark.span()
    before = text[max(start - 2, 0) : start]
    if before[-1:] + text[end : end + 1] in ('""', "''", "“”"):
        return True
    return bool(_WORD_BEFORE.match(before) and _WORD_AFTER.match(text, end))


def _is_json(text: str) -> bool:
    """A tag inside a JSON document is part of one of its values."""
    try:
        return isinstance(json.loads(text), dict | list)
    except (ValueError, RecursionError):
        return False
