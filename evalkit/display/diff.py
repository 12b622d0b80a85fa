"""The words that differ between two texts."""

import difflib
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_TOKEN = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+|\s+|.")
# Matching takes quadratic time. Beyond this many tokens, the stretch that differs is marked whole.
_MOST_TOKENS = 3000


class Piece(NamedTuple):
    """A stretch of one text, and whether the other text lacks it."""

    text: str
    changed: bool


class Diff(NamedTuple):
    """Two texts in pieces. Joined, the pieces of each side give that text back."""

    old: list[Piece]
    new: list[Piece]


def word_diff(old: str, new: str) -> Diff:
    """Mark the words of `old` that were removed and the words of `new` that were added."""
    before, after = _TOKEN.findall(old), _TOKEN.findall(new)
    changed_before, changed_after = [True] * len(before), [True] * len(after)
    for start_before, start_after, size in _matches(before, after):
        changed_before[start_before : start_before + size] = [False] * size
        changed_after[start_after : start_after + size] = [False] * size
    return Diff(_pieces(before, changed_before), _pieces(after, changed_after))


def _matches(before: list[str], after: list[str]) -> list[tuple[int, int, int]]:
    """The runs of tokens that both lists have: where each starts in either list, and its size."""
    head = shared_start(before, after)
    tail = shared_start(before[head:][::-1], after[head:][::-1])
    matches = [(0, 0, head), (len(before) - tail, len(after) - tail, tail)]
    old, new = before[head : len(before) - tail], after[head : len(after) - tail]
    if max(len(old), len(new)) <= _MOST_TOKENS:
        matcher = difflib.SequenceMatcher(str.isspace, old, new, autojunk=False)
        matches += [(head + a, head + b, size) for a, b, size in matcher.get_matching_blocks()]
    return matches


def shared_start(first: Sequence[str], second: Sequence[str]) -> int:
    """How many letters, or words, two texts begin with in common."""
    differing = (place for place, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def _pieces(tokens: list[str], changed: list[bool]) -> list[Piece]:
    # A space between two changed words joins them, so that a rewritten phrase reads as one.
    for place in range(1, len(tokens) - 1):
        if tokens[place].isspace() and changed[place - 1] and changed[place + 1]:
            changed[place] = True
    runs = itertools.groupby(zip(tokens, changed, strict=True), key=lambda pair: pair[1])
    return [Piece("".join(token for token, _ in run), flag) for flag, run in runs]
