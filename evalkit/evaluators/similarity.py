"""Closeness in meaning, by an embedding model."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from evalkit.core.metric import Metric
from evalkit.evaluators.judge import Judge
from evalkit.evaluators.protocol import Score
from evalkit.evaluators.text import as_text, references
from evalkit.models.model import Model


@dataclass(eq=False)
class SemanticSimilarity(Score):
    """The cosine between the embeddings of the output and of the nearest reference, at least 0.

    What counts as close differs from model to model, so there is no default threshold.

    Attributes:
        model: The embedding model.
    """

    model: Model | str = "text-embedding-3-small"

    def own_model(self) -> Model | str:
        return self.model

    async def __call__(self, output: Any, expected: Any, judge: Judge) -> float | Metric:
        answer, wanted = as_text(output), [text for text in references(expected) if text.strip()]
        if not answer.strip():
            return Metric(0, passed=False, reason="The answer is empty.")
        if not wanted:
            return Metric(None, reason="`expected` is empty.")
        vectors = np.array(await judge.embed([answer, *wanted]), dtype=float)
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
        if not lengths.all():
            raise ValueError("The model returned an embedding of all zeros.")
        directions = vectors / lengths
        return float(np.clip((directions[1:] @ directions[0]).max(), 0, 1).round(12))
