"""Deciding, while a run goes on, that its comparison is clear."""

import random
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from evalkit.core.case import Case
from evalkit.core.errors import InputError
from evalkit.core.values import Row
from evalkit.runs.case import Outcome
from evalkit.runs.variants import Variant
from evalkit.stats.estimate import PASS_FAIL, Scale
from evalkit.stats.sequential import ConfidenceSequence

_NEEDS_BOUNDS = (
    "until_clear=True needs a metric that is pass/fail or has a scale. Add an evaluator such as "
    "ek.ExactMatch(), or declare the scale of yours: @ek.evaluator(scale=(0, 1))."
)


def shuffled(cases: Sequence[Case], seed: int) -> list[Case]:
    """The cases in a random order that the seed fixes, so that a rerun finds its calls cached."""
    order = sorted(cases, key=lambda case: case.scenario)
    random.Random(seed).shuffle(order)
    return order


class EarlyStop:
    """Compares each variant with the first, on the first bounded metric.

    It counts only the unbroken stretch of finished cases from the start, since the answers that
    come first are not a random sample.

    Attributes:
        metric: The name of the metric that decides, once a result has shown it.
    """

    def __init__(self, variants: Sequence[Variant], repeats: int, evaluators: int) -> None:
        if len(variants) < 2:
            raise InputError(
                "until_clear=True stops once a comparison is clear, so it needs two models or "
                "prompts or more. The first is the baseline."
            )
        if not evaluators:
            raise InputError(_NEEDS_BOUNDS)
        self.metric: str | None = None
        self._variants = variants
        self._repeats = repeats
        self._names: set[str] = set()
        self._worst = 0.0
        self._waiting: dict[int, list[tuple[Variant, Outcome]]] = defaultdict(list)
        self._counted = 0
        # For each candidate: over the scored results, and with every error as the worst score.
        self._sequences: dict[tuple[Variant, bool], ConfidenceSequence] = {}

    def add(self, position: int, variant: Variant, outcome: Outcome) -> None:
        """Take a result of the case at this position in the order."""
        self._names.update(outcome.by_metric)
        if self.metric is None:
            self._choose_metric(outcome.metrics)
        self._waiting[position].append((variant, outcome))
        per_case = len(self._variants) * self._repeats
        while self.metric and len(self._waiting[self._counted]) == per_case:
            self._count(self._waiting.pop(self._counted))
            self._counted += 1

    def is_clear(self) -> bool:
        """Whether every variant is surely better or surely worse, however its errors count."""
        candidates = self._variants[1:]
        comparisons = len(candidates) * len(self._names)

        def settled(variant: Variant) -> bool:
            scored, strict = self._sequences[variant, False], self._sequences[variant, True]
            agree = scored.differences.mean * strict.differences.mean > 0
            return agree and scored.is_clear(comparisons) and strict.is_clear(comparisons)

        return self.metric is not None and all(map(settled, candidates))

    def _choose_metric(self, metrics: Sequence[Row]) -> None:
        for row in metrics:
            if row.get("value") is None and row.get("label") is None:
                return  # Its kind may not be known yet, and it would come before the others.
            if row["kind"] in ("pass_fail", "bounded"):
                self._decide_on(row)
                return
        if metrics:
            raise InputError(_NEEDS_BOUNDS)

    def _decide_on(self, row: Row) -> None:
        scale = PASS_FAIL
        if row["kind"] == "bounded":
            scale = Scale("bounded", row["scale_low"], row["scale_high"])
        self.metric = row["metric"]
        self._worst = scale.low if row["higher_is_better"] else scale.high
        self._sequences = {
            (variant, strict): ConfidenceSequence(scale)
            for variant in self._variants[1:]
            for strict in (False, True)
        }

    def _count(self, results: Sequence[tuple[Variant, Outcome]]) -> None:
        for (variant, strict), sequence in self._sequences.items():
            baseline = self._scores(results, self._variants[0], strict)
            candidate = self._scores(results, variant, strict)
            if baseline and candidate:
                sequence.add(fmean(candidate) - fmean(baseline), averaged=self._repeats > 1)

    def _scores(
        self, results: Sequence[tuple[Variant, Outcome]], variant: Variant, strict: bool
    ) -> list[float]:
        rows = (outcome.by_metric.get(str(self.metric)) for by, outcome in results if by is variant)
        scores = []
        for row in rows:
            if row is None or row.get("error"):
                scores += [self._worst] * strict
            elif row.get("value") is not None:
                scores.append(row["value"])
        return scores
