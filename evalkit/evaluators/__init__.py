"""The evaluator protocol, and the built-in evaluators by family."""

from evalkit.evaluators.expression import Sql
from evalkit.evaluators.formulas import MathMatch
from evalkit.evaluators.judged import Classify, Rubric
from evalkit.evaluators.limits import Cost, HumanFeedback, MaxCost, MaxDuration, MaxLength, Speed
from evalkit.evaluators.matching import Contains, EditSimilarity, ExactMatch, NumericMatch, Regex
from evalkit.evaluators.overlap import F1, Bleu, Chrf, Gleu, Rouge
from evalkit.evaluators.pairwise import Pairwise
from evalkit.evaluators.protocol import Evaluator, evaluator
from evalkit.evaluators.quality import (
    Coherence,
    Completeness,
    Equivalence,
    Fluency,
    GoalCompletion,
    Groundedness,
    IntentResolution,
    Relevance,
    Retrieval,
    TaskAdherence,
    ToolCallAccuracy,
    Truth,
)
from evalkit.evaluators.retrieval import Mrr, Ndcg, Precision, Recall
from evalkit.evaluators.safety import (
    CodeVulnerability,
    ContentHarm,
    IndirectAttack,
    ProtectedMaterial,
    UngroundedAttributes,
)
from evalkit.evaluators.similarity import SemanticSimilarity
from evalkit.evaluators.structure import JsonMatch, JsonSchema, ValidJson
from evalkit.evaluators.tools import ToolCalls

__all__ = [
    "F1",
    "Bleu",
    "Chrf",
    "Classify",
    "CodeVulnerability",
    "Coherence",
    "Completeness",
    "Contains",
    "ContentHarm",
    "Cost",
    "EditSimilarity",
    "Equivalence",
    "Evaluator",
    "ExactMatch",
    "Fluency",
    "Gleu",
    "GoalCompletion",
    "Groundedness",
    "HumanFeedback",
    "IndirectAttack",
    "IntentResolution",
    "JsonMatch",
    "JsonSchema",
    "MathMatch",
    "MaxCost",
    "MaxDuration",
    "MaxLength",
    "Mrr",
    "Ndcg",
    "NumericMatch",
    "Pairwise",
    "Precision",
    "ProtectedMaterial",
    "Recall",
    "Regex",
    "Relevance",
    "Retrieval",
    "Rouge",
    "Rubric",
    "SemanticSimilarity",
    "Speed",
    "Sql",
    "TaskAdherence",
    "ToolCallAccuracy",
    "ToolCalls",
    "Truth",
    "UngroundedAttributes",
    "ValidJson",
    "evaluator",
]
