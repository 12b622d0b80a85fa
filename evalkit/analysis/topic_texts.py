"""What is read of a row to group it, and the words that tell one group from the others."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from evalkit.core.message import Message, Text, read_messages, split_files
from evalkit.core.thoughts import without_thoughts
from evalkit.store.topics import digest

_LONGEST_TEXT, _LONGEST_EMBEDDED = 4000, 1200
_TEXTS_FOR_TEMPLATE = 2000
_NAME_WORDS, _TEXTS_FOR_NAME = 3, 300
_SENTENCE_END = re.compile(r"\s*\n\s*|(?<=[.!?:])\s+|(?<=[。！？：])")
# Ids and amounts differ from row to row, and say nothing of the subject.
_NUMBER = re.compile(r"\b(?:[0-9a-f-]{8,}(?<=\d)|[0-9a-f-]{16,})\b|\d+(?:[.,:/-]\d+)*")
_ADDRESS = re.compile(r"\S+@\S+|\w+://\S+")
_WORD = re.compile(r"(?<![\w'’])[^\W\d_]{2,24}(?![\w'’])")
_THE_ANSWER = re.compile(
    r"(?i)^(?:the |this )?(?:answer|response|reply|output|assistant|model|agent|it)(?: is| was)? "
)
_STOP_WORDS = frozenset(
    """a about after again all also am an and any are as at be been before being but by can could
    did do does doing for from get getting got had has have having he hello help her here hey hi him
    his how if in into is it its just know like me might much my need no not now of on one or our
    out please she should so some still tell than thank thanks that the their them then there these
    they this those to too up us very want was way we were what when where which while who why will
    with would yet you your""".split()  # noqa: SIM905
)


def own_words(value: Any, role: str = "user") -> str:
    """What one side said in a conversation, or else the texts within a value, without files."""
    if turns := read_messages(value):
        said = [_words_of(turn) for turn in turns if turn.role == role]
        return clipped("\n".join(dict.fromkeys(filter(None, said))), _LONGEST_TEXT)
    return clipped(without_thoughts("\n".join(_texts_in(value))).strip(), _LONGEST_TEXT)


def _words_of(turn: Message) -> str:
    return "\n".join(part.text for part in turn.parts_of(Text)).strip()


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping) and "type" in value and isinstance(value.get("text"), str):
        yield value["text"]
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield own_words(item)
    elif value is not None:
        yield from (part.text for part in split_files(value) if isinstance(part, Text))


def clipped(text: str, most: int) -> str:
    """A text without its middle, if it is longer than so many characters."""
    return text if len(text) <= most else f"{text[: most // 2]}\n…\n{text[-most // 2 :]}"


def template_of(texts: Collection[str]) -> list[str]:
    """The digests of the sentences that a template put around some texts.

    They are those that nearly all have and, since there may be several templates, the whole lines
    and the headings that many have.
    """
    some = list(dict.fromkeys(map(without_numbers, list(texts)[:_TEXTS_FOR_TEMPLATE])))
    pieces = Counter(piece for text in some for piece in set(_SENTENCE_END.split(text)))
    lines = Counter(line.strip() for text in some for line in set(text.splitlines()))
    lines |= Counter({piece: n for piece, n in pieces.items() if piece.endswith(":")})
    nearly_all, many = max(0.8 * len(some), 10), max(0.2 * len(some), 50)
    found = {piece for piece, count in pieces.items() if count >= nearly_all}
    found.update(*(_SENTENCE_END.split(line) for line, count in lines.items() if count >= many))
    return sorted(map(digest, found - {""}))


def without_template(text: str, template: Collection[str]) -> str:
    """What a text has of its own, short enough to embed. One that has nothing else stays whole."""
    if template:
        pieces = filter(None, _SENTENCE_END.split(text))
        text = " ".join(p for p in pieces if digest(without_numbers(p)) not in template) or text
    return clipped(text, _LONGEST_EMBEDDED)


def without_numbers(text: str) -> str:
    """A text in which every number and id is the same."""
    return _NUMBER.sub("#", text)


def without_subject(reason: str, asked: str) -> str:
    """A reason less what it calls the answer, and any few words that it took from the question."""
    taken = _words(reason) & _words(clipped(asked, _LONGEST_EMBEDDED))
    reason = _without(reason, taken) if 2 * len(taken) <= len(_words(reason)) else reason
    return _THE_ANSWER.sub("", reason).strip() or reason


def without_fillings(texts: Collection[str]) -> dict[str, str]:
    """Each of some distinct texts, less what was filled into a form of words that others share.

    Embeddings would group "X is too long" with "X is wrong", and not with "Y is too long".
    """
    forms, varying = _forms(list(texts)), []
    for form in forms:
        held = Counter(word for text in form for word in _words(text))
        varying.append({word: count for word, count in held.items() if 2 * count <= len(form)})
    uses = Counter(word for counts in varying for word in counts)
    found = {text: text for text in texts}
    for form, counts in zip(forms, varying, strict=True):
        # A word that varies in one form alone, among few others, may be what the text is about.
        fillings = {w for w, n in counts.items() if uses[w] > 1 or (n == 1 and len(form) > 5)}
        found |= {text: _without(text, fillings) for text in form}
    return found


def _forms(texts: Sequence[str]) -> list[list[str]]:
    """The sets of three or more texts that have at least half of their words in common."""
    words = [set(_WORD.findall(text.lower())) for text in texts]
    holders = defaultdict(list)
    for place, own in enumerate(words):
        for word in own:
            holders[word].append(place)
    places = {word: np.array(found) for word, found in holders.items()}
    sizes, is_free, forms = np.array(list(map(len, words))), np.ones(len(texts), bool), []
    for place, own in enumerate(words):
        if own and is_free[place]:
            shared = np.bincount(np.concatenate([places[w] for w in own]), minlength=len(texts))
            alike = np.flatnonzero(is_free & (2 * shared >= sizes + len(own) - shared))
            is_free[alike] = False
            forms += [[texts[each] for each in alike.tolist()]] * (len(alike) >= 3)
    return forms


def _without(text: str, words: Collection[str]) -> str:
    return " ".join(_WORD.sub(lambda m: "" if m[0].lower() in words else m[0], text).split())


def telling_words(groups: Sequence[Sequence[str]]) -> list[str]:
    """For each group of distinct texts, the words that are common in it and rare in the others."""
    shares = []
    for texts in (group[:_TEXTS_FOR_NAME] for group in groups):
        counts = Counter(word for text in texts for word in _words(text))
        # A word of one text alone may be somebody's name, and says little of the rest.
        shared = {word: count for word, count in counts.items() if count > 1} or counts
        shares.append({word: count / len(texts) for word, count in shared.items()})
    overall = Counter[str]()
    for own in shares:
        overall.update(own)

    def name(own: Mapping[str, float]) -> str:
        weights = {w: share * math.log1p(len(groups) / overall[w]) for w, share in own.items()}
        stems: dict[str, str] = {}
        for word in sorted(weights, key=lambda word: (-weights[word], word)):
            stems.setdefault(word.removesuffix("s")[:5], word)
        return ", ".join(list(stems.values())[:_NAME_WORDS]) or "topic"

    return list(map(name, shares))


def _words(text: str) -> set[str]:
    return set(_WORD.findall(_ADDRESS.sub(" ", text).lower())) - _STOP_WORDS
