"""The words that differ between two texts."""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_TOKEN = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+|\s+|.")
# Matching keeps a bit for each pair of words. A longer stretch that differs is marked whole.
_MOST_TOKENS = 20_000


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
    head, tail = _shared_ends(before, after)
    middles = before[head : len(before) - tail], after[head : len(after) - tail]
    words = _shared_words(*middles) if max(map(len, middles)) <= _MOST_TOKENS else []
    # Between two shared words, the texts share no more than what they begin and end with.
    stops = [(-1, -1), *((head + a, head + b) for a, b in words), (len(before), len(after))]
    changed_before, changed_after = [False] * len(before), [False] * len(after)
    for (a, b), (next_a, next_b) in itertools.pairwise(stops):
        head, tail = _shared_ends(before[a + 1 : next_a], after[b + 1 : next_b])
        for changed, start, end in ((changed_before, a, next_a), (changed_after, b, next_b)):
            for place in range(start + 1 + head, end - tail):
                changed[place] = True
    return Diff(_pieces(before, changed_before), _pieces(after, changed_after))


def shared_start(first: Sequence[str], second: Sequence[str]) -> int:
    """How many letters, or words, two texts begin with in common."""
    differing = (place for place, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def _shared_ends(first: list[str], second: list[str]) -> tuple[int, int]:
    head = shared_start(first, second)
    return head, shared_start(first[head:][::-1], second[head:][::-1])


def _shared_words(before: list[str], after: list[str]) -> list[tuple[int, int]]:
    """The places in both lists of a longest common subsequence of their words.

    This is the bit-parallel method. difflib takes cubic time on repetitive text, which is what a
    model that loops writes: half a minute for 1,500 words.
    """
    places: defaultdict[str, int] = defaultdict(int)
    for place, token in enumerate(after):
        if not token.isspace():
            places[token] |= 1 << place
    # Bit b of rows[a] is 0 where after[b] makes the subsequence shared with before[:a] longer.
    everything = (1 << len(after)) - 1
    rows = [everything]
    for token in before:
        matches = rows[-1] & places[token]
        rows.append(((rows[-1] + matches) | (rows[-1] - matches)) & everything)

    pairs = []
    a, b = len(before) - 1, len(after) - 1
    while a >= 0 and b >= 0:
        if places[before[a]] >> b & 1:
            pairs.append((a, b))
            a, b = a - 1, b - 1
        elif rows[a + 1] >> b & 1:
            b -= 1
        else:
            a -= 1
    return pairs[::-1]


def _pieces(tokens: list[str], changed: list[bool]) -> list[Piece]:
    runs = itertools.groupby(zip(tokens, changed, strict=True), key=lambda pair: pair[1])
    return [Piece("".join(token for token, _ in run), flag) for flag, run in runs]
