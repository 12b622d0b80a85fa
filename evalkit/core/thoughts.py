"""Tells a model's thoughts from its answer, where a reply holds both in one text."""

import json
import re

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
_WORD_BEFORE = re.compile(r"[^\W\d] $")
_WORD_AFTER = re.compile(r" [a-z]|[.,;:?!](?:\s|$)")


def without_thoughts(text: str) -> str:
    """A reply's answer: its text without what `<think>` and the like enclose.

    Thoughts that are never closed run to the end. Those that are only closed run from the start,
    as when the chat template opened them. A text with no thoughts comes back as it is.

    >>> without_thoughts("<think>Oslo? No.</think> Bergen")
    'Bergen'
    """
    if "<" not in text and "THINK]" not in text and "◁" not in text:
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
