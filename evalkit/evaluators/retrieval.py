"""Scores of the documents that were retrieved, against those known to be relevant.

A case lists these in `relevant`, or else in `expected`: ids or texts, or a dict from each to its
grade. A retrieved document is an id, a text, or a dict with an `id` or a `text`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from evalkit.core.errors import whole_number
from evalkit.core.metric import Metric
from evalkit.evaluators.protocol import Score
from evalkit.evaluators.text import as_text, normalized, parse_cell, unpadded

_KEYS = ("id", "text", "content", "page_content")


@dataclass(eq=False)
class _AtK(Score):
    k: int | None = None

    version = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.k is not None:
            self.k = whole_number("k", self.k)

    def needs(self) -> list[tuple[str, ...]]:
        return [("retrieved",), ("relevant", "expected")]

    def __call__(
        self, retrieved: Any, relevant: Any = None, expected: Any = None
    ) -> float | Metric:
        documents = _parsed(expected if relevant is None else relevant)
        if relevant is None and not isinstance(documents, list | tuple | set | Mapping):
            raise ValueError(
                "`expected` is one answer, not a list of documents. "
                "List the relevant documents in the case's field `relevant`."
            )
        grades = _grades(documents)
        if not grades:
            return Metric(None, reason="No document is relevant to this case.")
        unfound = dict(grades)
        gains = []
        for document in _as_list(_parsed(retrieved))[: self.k]:
            # A document counts once, however often it was retrieved.
            name = next((name for name in _names(document) if name in unfound), None)
            gains.append(0.0 if name is None else unfound.pop(name))
        return self._score(gains, sorted(grades.values(), reverse=True))

    def _score(self, gains: list[float], ideal: list[float]) -> float:
        raise NotImplementedError


class Precision(_AtK):
    """The share of the first `k` places that hold a relevant document; without `k`, of all."""

    def _score(self, gains: list[float], ideal: list[float]) -> float:
        return sum(map(bool, gains)) / (self.k or len(gains) or 1)


class Recall(_AtK):
    """The share of the relevant documents that are among the first `k`."""

    def _score(self, gains: list[float], ideal: list[float]) -> float:
        return sum(map(bool, gains)) / len(ideal)


class Mrr(_AtK):
    """1 over the rank of the first relevant document, or 0 if none is among the first `k`."""

    def _score(self, gains: list[float], ideal: list[float]) -> float:
        return next((1 / rank for rank, gain in enumerate(gains, 1) if gain), 0.0)


class Ndcg(_AtK):
    """The discounted gain of the first `k` documents, as a share of the best order's."""

    def _score(self, gains: list[float], ideal: list[float]) -> float:
        return min(_discounted(gains) / _discounted(ideal[: self.k]), 1.0)


def _discounted(gains: list[float]) -> float:
    return sum(gain / math.log2(rank + 1) for rank, gain in enumerate(gains, 1))


def _parsed(documents: Any) -> Any:
    """Documents as they were given, unless they are a list or a dict in a spreadsheet's cell."""
    text = documents.strip() if isinstance(documents, str) else ""
    return parse_cell(text) if text[:1] + text[-1:] in ("[]", "{}") else documents


def _as_list(documents: Any) -> list[Any]:
    return list(documents) if isinstance(documents, list | tuple | set) else [documents]


def _name(value: Any) -> str:
    return normalized(as_text(value))


def _names(document: Any) -> list[str]:
    match document:
        case [found, float()]:  # With its score, as vector stores return it.
            return [_name(document), *_names(found)]
    if not isinstance(document, Mapping):
        return [_name(document)]
    names = [_name(document[key]) for key in _KEYS if document.get(key) is not None]
    if not names:
        raise ValueError(f"A document needs `id` or `text`, but one has only {list(document)}.")
    return names


def _grades(relevant: Any) -> dict[str, float]:
    if isinstance(relevant, Mapping):
        graded = unpadded(dict(relevant)).items()
        return {_name(name): float(grade) for name, grade in graded if grade > 0}
    return {_names(document)[0]: 1.0 for document in _as_list(relevant)}
