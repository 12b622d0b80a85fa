"""Scores of the words that an answer shares with its references, from 0 to 1.

All five read text alike: without case or punctuation, and character by character in scripts
that put no spaces between words. A list in `expected` is several references.
"""

import functools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from evalkit.core.errors import InputError
from evalkit.core.metric import Metric
from evalkit.evaluators.protocol import Score, preload
from evalkit.evaluators.text import as_text, normalized, references

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LETTER = rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]"
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
_TOKEN = (
    rf"(?V1)[{_UNSPACED}]\p{{M}}*"
    rf"|(?:(?<!{_LETTER})-(?=\d))?{_LETTER}+(?:(?<=\d)[.,](?=\d){_LETTER}+)*"
    r"|\p{S}"
)


def tokens(text: str) -> list[str]:
    """The words, numbers and symbols of a text; its punctuation only if it has nothing else."""
    folded = _THOUSANDS.sub("", normalized(text, ignore_case=True))
    return _tokenizer().findall(folded) or folded.split()


@dataclass(kw_only=True, eq=False)
class _Overlap(Score):
    threshold: float | None = 0.5

    version = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        preload("sacrebleu", "rapidfuzz.distance")

    def __call__(self, output: Any, expected: Any) -> float | Metric:
        wanted = [words for words in map(tokens, references(expected)) if words]
        answer = tokens(as_text(output))
        if not answer:
            return Metric(0, reason="The answer is empty.")
        if not wanted:
            return Metric(None, reason="`expected` is empty.")
        return 1.0 if answer in wanted else min(self._overlap(answer, wanted), 1.0)

    def _overlap(self, answer: list[str], wanted: list[list[str]]) -> float:
        raise NotImplementedError


class Bleu(_Overlap):
    """Sentence BLEU up to 4-grams, by sacreBLEU, with its smoothing and effective order."""

    def _overlap(self, answer: list[str], wanted: list[list[str]]) -> float:
        return _sacrebleu_score("BLEU", answer, wanted)


class Chrf(_Overlap):
    """The F-score of character n-grams up to 6, with recall weighed twice, by sacreBLEU."""

    def _overlap(self, answer: list[str], wanted: list[list[str]]) -> float:
        return _sacrebleu_score("CHRF", answer, wanted)


class Gleu(_Overlap):
    """The lower of the precision and recall of 1- to 4-grams, against the best reference."""

    def _overlap(self, answer: list[str], wanted: list[list[str]]) -> float:
        found = _ngrams(answer, 1, 2, 3, 4)
        counts = (_ngrams(reference, 1, 2, 3, 4) for reference in wanted)
        return max((found & grams).total() / max(found.total(), grams.total()) for grams in counts)


class F1(_Overlap):
    """The harmonic mean of the precision and recall of words, against the best reference."""

    def _overlap(self, answer: list[str], wanted: list[list[str]]) -> float:
        return max(_ngram_f1(answer, reference, 1) for reference in wanted)


@dataclass(eq=False)
class Rouge(_Overlap):
    """The ROUGE F-score against the best reference, without stemming.

    Attributes:
        n: "L" for the longest common subsequence, or the length of the n-grams.
    """

    n: int | str = "L"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.n != "L" and not (isinstance(self.n, int) and self.n > 0):
            raise InputError(f'Rouge takes "L" or a length such as 1 or 2, not {self.n!r}.')

    def _overlap(self, answer: list[str], wanted: list[list[str]]) -> float:
        from rapidfuzz.distance import Indel

        if isinstance(self.n, int):
            return max(_ngram_f1(answer, reference, self.n) for reference in wanted)
        # Indel similarity is twice the common subsequence over the two lengths: the F-score.
        return max(Indel.normalized_similarity(answer, reference) for reference in wanted)


def _ngrams(words: Sequence[str], *sizes: int) -> Counter[tuple[str, ...]]:
    return Counter(tuple(words[i : i + n]) for n in sizes for i in range(len(words) - n + 1))


def _ngram_f1(answer: list[str], reference: list[str], size: int) -> float:
    found, wanted = _ngrams(answer, size), _ngrams(reference, size)
    return 2 * (found & wanted).total() / max(found.total() + wanted.total(), 1)


def _sacrebleu_score(metric: str, answer: list[str], wanted: list[list[str]]) -> float:
    scored = _sacrebleu(metric).sentence_score(" ".join(answer), [" ".join(w) for w in wanted])
    return float(scored.score) / 100


@functools.cache
def _sacrebleu(metric: str) -> Any:
    from sacrebleu.metrics.bleu import BLEU
    from sacrebleu.metrics.chrf import CHRF

    return BLEU(tokenize="none", effective_order=True) if metric == "BLEU" else CHRF()


@functools.cache
def _tokenizer() -> Any:
    import regex

    return regex.compile(_TOKEN)
